"""Keras 3 on TensorFlow, through `predict_on_batch`."""

from functools import partial

import keras
import numpy as np

import bnfold
from benchmarks.contest import BATCHES, CEILING, contest

MODELS = ("MobileNetV2", "MobileNetV3Large", "EfficientNetB0", "ResNet50", "ResNet50V2", "DenseNet121")


def images(batch):
    return np.random.default_rng(batch).normal(0, 1, (batch, 224, 224, 3)).astype(np.float32)


def is_norm(layer):
    return isinstance(layer, keras.layers.BatchNormalization)


def build(name):
    """Random weights, gammas of both signs, and the statistics of a batch of noise."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3), classifier_activation=None)
    for norm in filter(is_norm, model.layers):
        size = norm.beta.shape
        if norm.scale:
            norm.gamma.assign(rng.uniform(0.3, 0.8, size) * rng.choice([-1, 1, 1, 1], size))
        norm.beta.assign(rng.normal(0, 0.3, size))
        norm.momentum = 0.0
    model(images(4), training=True)
    return model


def without_norms(model):
    def call(layer, *inputs, **options):
        return inputs[0] if is_norm(layer) else layer(*inputs, **options)

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


def measure(threads, wanted):
    for name in filter(wanted, MODELS):
        model = build(name)
        folded, report = bnfold.fold(model, images(1))
        left = {
            "original": sum(map(is_norm, model.layers)),
            "bnfold": len(report.kept),
            "exhaustive": len(bnfold.inspect(model, exhaustive=True).kept),
        }
        models = {CEILING: without_norms(model), "bnfold": folded}
        for batch in BATCHES:
            x = images(batch)
            models["tune"] = bnfold.fold(model, x, tune=True)[0]
            calls = {label: partial(other.predict_on_batch, x) for label, other in models.items()}
            result = contest(partial(model.predict_on_batch, x), calls)
            yield {"model": name, "batch": batch, "threads": threads, "left": left, **result}
        keras.utils.clear_session()
