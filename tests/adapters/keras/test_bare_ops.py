"""Ops applied straight to symbolic tensors, which `model.layers` omits in Keras 3."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.adapters.keras.building import assert_same, chain, fold, reloaded, trained

CHANNELS = np.array([0.5, -2, 3, 1.5], "float32")


def either(ops, *names):
    return next(getattr(ops, name) for name in names if hasattr(ops, name))


PASSES = {
    "transpose": lambda ops, x: ops.transpose(x, [0, 2, 1, -1 % 4]),
    "reshape": lambda ops, x: ops.reshape(x, (-1, 16, 4)),
    "reshape into the batch": lambda ops, x: ops.reshape(x, (-1, 4)),
    "expand and squeeze": lambda ops, x: ops.squeeze(ops.expand_dims(x, -2), axis=-2),
    "mean": lambda ops, x: either(ops, "reduce_mean", "mean")(x, axis=(1, 2)),
    "max": lambda ops, x: either(ops, "reduce_max", "max")(x, axis=1, keepdims=True),
    "slices": lambda ops, x: x[:, 1:, :, 1::2],
    "concatenate": lambda ops, x: either(ops, "concat", "concatenate")([x, x], axis=-1),
    "sum of two": lambda ops, x: x - ops.transpose(x, [0, 2, 1, 3]) * 2.0,
    "arithmetic": lambda ops, x: -(2.0 - x * CHANNELS) / 3.0,
}


@pytest.mark.parametrize("name", PASSES)
def test_norm_passes_through(api, ops, name, tmp_path):
    L = api.layers
    model = chain(api, (4, 4, 4), L.BatchNormalization(), lambda x: PASSES[name](ops, x), L.Dense(3), signs="positive")
    folded, _ = fold(model)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


STOPS = {
    "sum over space": lambda ops, x: either(ops, "reduce_sum", "sum")(x, axis=1),
    "mean over channels": lambda ops, x: either(ops, "reduce_mean", "mean")(x, axis=-1),
    "pad with ones": lambda ops, x: ops.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]], constant_values=1.0),
    "reciprocal": lambda ops, x: 1.0 / (x + 99.0),
    "square": lambda ops, x: x * x,
    "index": lambda ops, x: x[..., 0],
}


@pytest.mark.parametrize("name", STOPS)
def test_norm_stops_at(api, ops, name):
    L = api.layers
    fold(chain(api, (4, 4, 4), L.BatchNormalization(), lambda x: STOPS[name](ops, x), L.Dense(3)), kept=1)


CLAMPS = {
    "relu": lambda ops, x: ops.nn.relu(x),
    "relu6": lambda ops, x: ops.nn.relu6(x * 4.0),
    "clip": lambda ops, x: either(ops, "clip_by_value", "clip")(x, -0.5, 0.5),
    "maximum": lambda ops, x: ops.maximum(x, CHANNELS / 4),
    "minimum": lambda ops, x: ops.minimum(x, 0.5),
}


@pytest.mark.parametrize("name", CLAMPS)
def test_clamp_takes_new_bounds(api, ops, name):
    L = api.layers
    fold(chain(api, (4,), L.BatchNormalization(), lambda x: CLAMPS[name](ops, x), L.Dense(3)), exhaustive=True)


def test_slice_after_an_ellipsis_is_on_the_last_axis(api):
    fold(chain(api, (4, 4, 4), api.layers.BatchNormalization(), lambda x: x[..., 1:], api.layers.Dense(3)))


def test_function_of_the_same_name_in_another_namespace_is_opaque():
    L = tf_keras.layers
    fold(chain(tf_keras, (4, 4, 4), L.BatchNormalization(), tf.image.transpose, L.Dense(3)), kept=1)


def test_spelled_out_layer_norm_is_no_batch_norm(api, ops):
    def layer_norm(x):
        mean = either(ops, "reduce_mean", "mean")
        centred = x - mean(x, axis=-1, keepdims=True)
        return centred / ops.sqrt(mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * CHANNELS + CHANNELS

    _, report = fold(chain(api, (4,), layer_norm, api.layers.Dense(3)))
    assert not report.removed


def test_functional_batch_normalization_folds():
    x = keras.Input((4, 4))
    variance = np.abs(CHANNELS)
    y = keras.ops.batch_normalization(keras.layers.Dense(4)(x), CHANNELS, variance, -1, CHANNELS, epsilon=0.1)
    _, report = fold(trained(keras.Model(x, keras.ops.tanh(y))))
    assert len(report.removed) == 1


def test_squeeze_with_no_axes_in_tf_keras_is_not_taken_to_keep_them_all():
    L = tf_keras.layers
    x = tf_keras.Input((4, 1), batch_size=4)
    y = L.Dense(3)(tf.squeeze(L.BatchNormalization(axis=1)(x), axis=[]))
    fold(trained(tf_keras.Model(x, y)), kept=1)
