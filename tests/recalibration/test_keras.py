from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import bnfold
from bnfold.layers.keras import BatchNorm
from tests.recalibration.reference import EPSILON, error, expected, in_batches, kernels, sorted_data

X = sorted_data()
Y = X[:, 0]
both = pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras", "tf_keras"])


def blocks(api, norm=None):
    for kernel in kernels():
        yield api.layers.Dense(8, use_bias=False, kernel_initializer=lambda shape, dtype=None, kernel=kernel: kernel)
        yield from (
            (norm or api.layers.BatchNormalization)(epsilon=EPSILON),
            api.layers.ReLU(),
            api.layers.Dropout(0.5),
        )


def network(api=keras, norm=None):
    return api.Sequential([api.Input((6,)), *blocks(api, norm)])


def stored(model):
    norms = [layer for layer in model._flatten_layers() if hasattr(layer, "moving_mean")]
    return np.array([(layer.moving_mean.numpy().ravel(), layer.moving_variance.numpy().ravel()) for layer in norms])


def moments(rows):
    return [(rows.mean(0, dtype=float), rows.var(0, dtype=float, ddof=1))]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index::4], Y[index::4]


@both
def test_an_image_generator_is_read_for_one_epoch(api):
    images = X.reshape(-1, 2, 1, 3)
    model = api.Sequential([api.Input((2, 1, 3)), api.layers.BatchNormalization()])
    flow = tf_keras.preprocessing.image.ImageDataGenerator().flow(images, Y)
    fresh, report = bnfold.recalibrate(model, flow)
    assert report.samples == len(X) and error(stored(fresh), moments(X.reshape(-1, 3))) < 1e-5


@both
@pytest.mark.parametrize(
    "data",
    [
        lambda: X,
        lambda: (X, Y),
        lambda: in_batches(X, 1),
        lambda: tf.data.Dataset.from_tensor_slices(({"image": X, "id": Y}, Y, Y)).shuffle(400).batch(33),
        Batches,
    ],
)
def test_data_that_fits_is_done_exactly_in_one_pass(api, data):
    model = network(api)
    fresh, report = bnfold.recalibrate(model, data())
    assert error(stored(fresh), expected(X)) < 1e-5 and report.passes == 1
    assert type(fresh) is type(model) and not stored(model)[:, 0].any()
    assert not any("call" in vars(layer) for layer in (*model.layers, *fresh.layers))


@both
@pytest.mark.parametrize(("exact", "bound"), [(False, 1e-2), (True, 1e-4)])
def test_sorted_data_above_the_budget_streams_to_its_bound(api, exact, bound):
    model = network(api)
    fresh, _ = bnfold.recalibrate(model, X, exact=exact, memory=60_000, inplace=True)
    assert fresh is model and error(stored(model), expected(X)) < bound


@both
@pytest.mark.parametrize("data", [[X[:, :2], X[:, 2:]], ((X[:, :2], X[:, 2:]), Y), {"b": X[:, 2:], "a": X[:, :2]}])
def test_several_inputs_and_nested_models(api, data):
    inputs = [api.Input((2,), name="a"), api.Input((4,), name="b")]
    fresh, _ = bnfold.recalibrate(api.Model(inputs, network(api)(api.layers.Concatenate()(inputs))), data)
    assert error(stored(fresh.layers[-1]), expected(X)) < 1e-5


@both
def test_a_subclassed_model_keeps_its_class_and_takes_forward(api):
    class Own(api.Model):
        def __init__(self):
            super().__init__()
            self.stack = list(blocks(api))

        def call(self, x, training=False):
            for layer in self.stack:
                x = layer(x, training=training)
            return x

    model = Own()
    model(X[:2])
    opaque = [SimpleNamespace(x=x) for x in in_batches(X, 50)]
    for data, forward in (((X, Y), None), (opaque, lambda model, batch: model(batch.x))):
        fresh, _ = bnfold.recalibrate(model, data, forward=forward)
        assert type(fresh) is Own and error(stored(fresh), expected(X)) < 1e-5
    assert not stored(model)[:, 0].any()


@both
def test_sequences_of_different_lengths_count_only_what_is_not_masked(api):
    model = api.Sequential([api.Input((None, 6)), api.layers.Masking(), api.layers.BatchNormalization()])
    sequences = [np.pad(x, ((0, index), (0, 0)))[None] for index, x in enumerate(in_batches(X, 100))]
    assert error(stored(bnfold.recalibrate(model, sequences)[0]), moments(X)) < 1e-5


@both
def test_a_layer_that_runs_at_each_time_step_sees_them_all(api):
    model = api.Sequential([api.Input((4, 6)), api.layers.TimeDistributed(api.layers.BatchNormalization())])
    assert error(stored(bnfold.recalibrate(model, X.reshape(4, 100, 6).swapaxes(0, 1))[0]), moments(X)) < 1e-4


@pytest.mark.parametrize(
    ("api", "axis", "rows"), [(keras, 1, X.reshape(-1, 2, 3).swapaxes(1, 2)), (tf_keras, [1, 2], X)]
)
def test_channels_may_lie_on_any_axes(api, axis, rows):
    model = api.Sequential([api.Input((2, 3)), api.layers.BatchNormalization(axis)])
    fresh, _ = bnfold.recalibrate(model, X.reshape(-1, 2, 3))
    assert error(stored(fresh), moments(rows.reshape(-1, rows.shape[-1]))) < 1e-5


def test_the_training_layer_stays_one():
    fresh, _ = bnfold.recalibrate(network(norm=BatchNorm), X)
    assert isinstance(fresh.layers[1], BatchNorm) and error(stored(fresh), expected(X)) < 1e-5


def test_a_subclass_that_computes_something_else_is_left_and_listed():
    class Rectifying(keras.layers.BatchNormalization):
        def call(self, x):
            return super().call(keras.ops.relu(x))

    _, report = bnfold.recalibrate(keras.Sequential([keras.Input((6,)), Rectifying(name="own"), *blocks(keras)]), X)
    assert [layer.name for layer in report.unchanged] == ["own"] and len(report.layers) == 3


@both
@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([X, X * np.nan], "is NaN"),
        (tf.data.Dataset.from_tensors(X).repeat(), "for ever"),
        ([], "empty"),
        (tuple(np.split(X, 4)), "may be batches"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(api, data, words):
    model = network(api)
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.recalibrate(model, data, inplace=True)
    np.testing.assert_array_equal(stored(model), stored(network(api)))
