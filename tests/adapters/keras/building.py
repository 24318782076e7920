"""Keras models with non-trivial weights, and an independent check of a folded one."""

import keras
import numpy as np

import bnfold
from tests.topologies import random_statistics


def norms_in(model):
    return [layer for layer in model._flatten_layers() if hasattr(layer, "moving_variance")]


def trained(model, signs="both", seed=0):
    """Give every batch norm statistics, and every bias a value."""
    rng = np.random.default_rng(seed)
    for layer in model._flatten_layers():
        if getattr(layer, "bias", None) is not None:
            assign(layer.bias, rng.normal(0, 0.3, layer.bias.shape))
    for norm in norms_in(model):
        set_statistics(norm, rng, signs)
    return model


def set_statistics(norm, rng, signs):
    values = random_statistics(rng, int(np.prod(norm.moving_mean.shape)), signs)
    for name, value in zip(("moving_mean", "moving_variance", "gamma", "beta"), values, strict=True):
        if getattr(norm, name, None) is not None:
            assign(getattr(norm, name), value)


def assign(variable, value):
    variable.assign(np.reshape(value, variable.shape).astype(getattr(variable.dtype, "name", variable.dtype)))


def noise(model, size=10, batch=3):
    rng = np.random.default_rng(1)
    structure = (
        model.input if hasattr(model, "_nested_inputs") or not hasattr(model, "_functional") else model.inputs[0]
    )
    return keras.tree.map_structure(
        lambda x: rng.normal(size=[x.shape[0] or batch, *(dim or size for dim in x.shape[1:])]).astype("float32"),
        structure,
    )


def outputs_of(model, x):
    outputs = keras.tree.flatten(model(x, training=False))
    return [np.asarray(keras.ops.convert_to_numpy(output), np.float64) for output in outputs]


def assert_same(original, candidate, x=None, tolerance=2e-5):
    x = noise(original) if x is None else x
    for expected, actual in zip(outputs_of(original, x), outputs_of(candidate, x), strict=True):
        assert expected.std() > 0
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def reloaded(api, model, path):
    """Saved by bnfold, loaded by Keras alone."""
    bnfold.save(model, path)
    return api.models.load_model(str(path), compile=False)


def chain(api, shape, *layers, signs="both"):
    x = source = api.Input(shape)
    for layer in layers:
        x = layer(x)
    return trained(api.Model(source, x), signs)


def fold(model, *examples, kept=0, tolerance=2e-5, **options):
    """Fold, and hold the report to the model that comes back."""
    before = [np.array(weight) for weight in model.get_weights()]
    folded, report = bnfold.fold(model, *examples, **options)
    assert len(report.kept) == len(norms_in(folded)) == kept, str(report)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)
    assert_same(model, folded, examples[0] if examples else None, tolerance)
    return folded, report


class Builder:
    """The topology table's builder, for Keras 3 or tf_keras and their bare `ops`."""

    def __init__(self, api, ops):
        self.api, self.layers, self.ops = api, api.layers, ops
        self.rng, self.shared = np.random.default_rng(0), {}
        api.utils.set_random_seed(0)

    def model(self, case):
        outputs = case.build(self)
        return self.api.Model(self.source, list(outputs) if isinstance(outputs, tuple) else outputs)

    def _apply(self, layer, x, name=None):
        layer = self.shared.setdefault(name, layer) if name else layer
        return layer(x)

    def _sized(self, kind, x, suffix=""):
        return getattr(self.layers, f"{kind}{len(x.shape) - 2}D{suffix}")

    def input(self, channels, spatial=(8, 8)):
        self.source = self.api.Input((*spatial, channels))
        return self.source

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, bias=True, name=None):
        if pad and stride > 1:  # "same" would pad unevenly.
            x, pad = self._sized("ZeroPadding", x)(dilation * (kernel // 2))(x), False
        options = {
            "strides": stride,
            "dilation_rate": dilation,
            "padding": "same" if pad else "valid",
            "use_bias": bias,
            "bias_initializer": "random_normal",
        }
        if groups == x.shape[-1]:
            layer = self._sized("DepthwiseConv", x)(kernel, depth_multiplier=channels // groups, **options)
        else:
            layer = self._sized("Conv", x)(channels, kernel, groups=groups, **options)
        return self._apply(layer, x, name)

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        layer = self._sized("Conv", x, "Transpose")
        return layer(channels, kernel, strides=stride, use_bias=bias, bias_initializer="random_normal")(x)

    def dense(self, x, channels, *, bias=True, name=None):
        return self._apply(self.layers.Dense(channels, use_bias=bias, bias_initializer="random_normal"), x, name)

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None):
        y = self._apply(self.layers.BatchNormalization(epsilon=epsilon), x, name)
        set_statistics(y._keras_history[0], self.rng, signs)
        return y

    def hand_norm(self, x):
        mean, variance, gamma, beta = random_statistics(self.rng, x.shape[-1])
        return (x - mean) / np.sqrt(variance + 1e-3) * gamma + beta

    def relu(self, x):
        return self.layers.ReLU()(x)

    def leaky(self, x):
        return self.layers.LeakyReLU(0.1)(x)

    def sigmoid(self, x):
        return self.layers.Activation("sigmoid")(x)

    def dropout(self, x):
        return self.layers.Dropout(0.5)(x)

    def add(self, *xs):
        return self.layers.Add()(list(xs))

    def concat(self, *xs):
        return self.layers.Concatenate()(list(xs))

    def split(self, x):
        return self.ops.split(x, 2, axis=-1)

    def max_pool(self, x):
        return self._sized("MaxPooling", x)(2)(x)

    def avg_pool(self, x):
        return self._sized("AveragePooling", x)(2)(x)

    def global_pool(self, x):
        return self._sized("GlobalAveragePooling", x)()(x)

    def upsample(self, x):
        return self._sized("UpSampling", x)(2)(x)

    def pad(self, x, mode):
        if mode == "zeros":
            return self._sized("ZeroPadding", x)(1)(x)
        return self.ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], mode="reflect" if self.api is keras else "REFLECT")

    def swap(self, x):
        return self.layers.Permute((2, 1, 3))(x)

    def flatten(self, x):
        return self.layers.Flatten()(x)
