"""Published files, and the architectures of Keras Applications."""

import keras
import numpy as np
import pytest
import tf_keras

import bnfold
from tests.adapters.keras.building import assert_same, assign, fold, noise, norms_in, reloaded
from tests.published import published


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mlperf_resnet8.h5", 7),
        ("fer2013_mini_xception.hdf5", 14),
        ("mlperf_streaming_wakeword.h5", 4),
        ("fast_srgan_generator.h5", 19),
    ],
)
def test_keras_2_file_loses_every_norm(name, count, tmp_path):
    model = bnfold.load(published(f"keras/{name}"))
    folded, report = fold(model)
    assert len(report.removed) == count
    assert_same(model, reloaded(tf_keras, folded, tmp_path / name))


def test_keras_2_file_that_keras_3_loads_still_loads_there_once_folded(tmp_path):
    path = published("keras/mlperf_resnet8.h5")
    folded = reloaded(keras, fold(bnfold.load(path))[0], tmp_path / "resnet8.h5")
    assert_same(keras.models.load_model(path, compile=False), folded)


def test_ecg_model_needs_its_custom_layer_then_loses_every_norm(tmp_path):
    path = published("keras/ecg_conv1d.keras")
    with pytest.raises(bnfold.InputError, match=r"needs AttentionLayer.*--import training\.models\.attention"):
        bnfold.load(path)

    class AttentionLayer(keras.layers.Layer):
        """A stand-in with weights of the right shapes."""

        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], shape[-1]))
            self.offset = self.add_weight(shape=shape[-1:])
            self.query = self.add_weight(shape=shape[-1:])

        def call(self, x):
            scores = keras.ops.tanh(x @ self.kernel + self.offset) @ self.query[:, None]
            return keras.ops.sum(x * keras.ops.softmax(scores, axis=1), axis=1)

    model = bnfold.load(path)
    assert len(bnfold.inspect(model, target="ecg.h5").kept) == 2
    folded, report = fold(model)
    assert len(report.removed) == 3
    bnfold.save(folded, tmp_path / "ecg.keras")
    assert_same(model, keras.models.load_model(tmp_path / "ecg.keras", {"AttentionLayer": AttentionLayer}))


def application(name, size):
    """Random weights, gammas of both signs, and the statistics that those weights really give."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    for norm in norms_in(model):
        count, norm.momentum = norm.moving_mean.shape[0], 0.0
        assign(norm.beta, rng.normal(0.5, 0.3, count))
        if norm.scale:
            assign(norm.gamma, rng.uniform(0.3, 0.6, count) * rng.choice([1, 1, -1], count))
    model(noise(model, batch=8), training=True)
    return model


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("ResNet50", 32),
        ("MobileNetV2", 32),
        ("MobileNetV3Small", 32),
        ("EfficientNetB0", 32),
        ("Xception", 71),
        ("InceptionV3", 75),
        ("ResNet50V2", 32),
        ("DenseNet121", 32),
    ],
)
def test_application_loses_every_norm(name, size):
    pre_activation = name in ("ResNet50V2", "DenseNet121")  # With gammas of both signs, these need two-sided clamps.
    fold(application(name, size), tolerance=2e-4, exhaustive=pre_activation)
