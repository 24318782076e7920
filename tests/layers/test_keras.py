import keras
import numpy as np
import pytest

import bnfold
from bnfold.layers.keras import BatchNorm, Recalibrate, WeightAverage
from tests.layers import reference


def stored(layer):
    return np.stack([layer.moving_mean.numpy(), layer.moving_variance.numpy()])


def train(layer, batches, **options):
    for batch in batches:
        layer(batch, training=True, **options)
    return stored(layer)


def network(norm, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(3), norm, keras.layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    return model


def fit(model, batches, **options):
    x = np.concatenate(batches)
    return model.fit(x, x, batch_size=len(batches[0]), shuffle=False, verbose=0, **options)


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("averaging", ["warmup", "cumulative", "fixed"])
def test_statistics_follow_the_schedule(averaging, unbiased):
    batches, options = reference.batches(12), {"averaging": averaging, "decay": 0.5, "unbiased": unbiased}
    actual = train(BatchNorm(axis=1, **options), batches.swapaxes(2, 3))
    np.testing.assert_allclose(actual, reference.statistics(batches, **options), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_schedule_advances_inside_a_compiled_step(jit_compile):
    batches, layer = reference.batches(6), BatchNorm()
    model = keras.Sequential([keras.Input((5, 3)), layer])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    fit(model, batches)
    np.testing.assert_allclose(stored(layer), reference.statistics(batches), 1e-5)


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_it_reproduces_tensorflow_1(kind):
    trace, layer = reference.trace(kind), BatchNorm(unbiased=False, scale=False)
    layer.build(trace["batches"][0].shape)
    layer.beta.assign(trace["offset"])
    for index, batch in enumerate(trace["batches"]):
        layer.step.assign(trace["iteration"][index])
        values = {"train_output": layer(batch, training=True), "test_output": layer(batch)}
        for key, value in {
            **values,
            "moving_mean": layer.moving_mean,
            "moving_variance": layer.moving_variance,
        }.items():
            reference.assert_recorded(value.numpy(), trace, key, index)


def test_masked_positions_do_not_count():
    batches, mask = reference.batches(3), np.tile(np.arange(5) < 2, (6, 1))
    np.testing.assert_allclose(train(BatchNorm(), batches, mask=mask), reference.statistics(batches[:, :, :2]), 1e-5)


@pytest.mark.parametrize("options", [{"dtype": "mixed_float16"}, {"dtype": "float64"}, {"synchronized": True}])
def test_native_options_work(options):
    batches = reference.batches(3)
    np.testing.assert_allclose(train(BatchNorm(**options), batches), reference.statistics(batches), 1e-3)


def test_a_frozen_layer_does_not_move():
    assert train(BatchNorm(trainable=False), reference.batches(2)).tolist() == [[0] * 3, [1] * 3]


def test_training_resumes_exactly_from_a_file(tmp_path):
    batches, model = reference.batches(8), network(BatchNorm(averaging="cumulative", unbiased=False, decay=0.9))
    fit(model, batches[:4])
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, resumed):
        fit(each, batches[4:])
    assert resumed.layers[1].get_config() == model.layers[1].get_config()
    assert int(resumed.layers[1].step.numpy()) == 8
    np.testing.assert_array_equal(stored(resumed.layers[1]), stored(model.layers[1]))


@pytest.mark.parametrize("route", ["file", "set_weights", "assign"])
def test_native_statistics_survive(route, tmp_path):
    native, layer = keras.layers.BatchNormalization(), BatchNorm()
    source, target = network(native), network(layer)
    native.set_weights([np.full(3, 50)] * 4)
    if route == "file":
        source.save_weights(tmp_path / "native.weights.h5")
        target.load_weights(tmp_path / "native.weights.h5")
    elif route == "set_weights":
        layer.set_weights(native.get_weights())
    else:
        layer.moving_mean.assign(native.moving_mean)
        layer.moving_variance.assign(native.moving_variance)
    np.testing.assert_allclose(train(layer, reference.batches(3)), 50, rtol=0.01)


@pytest.mark.parametrize("option", ["momentum", "renorm"])
def test_options_that_it_would_ignore_are_refused(option):
    with pytest.raises(bnfold.InputError, match=option):
        BatchNorm(**{option: 1})


@pytest.mark.parametrize("scale", [True, False])
def test_it_folds_like_a_native_layer(scale):
    batches, model = reference.batches(3), network(BatchNorm(scale=scale))
    fit(model, batches)
    folded, report = bnfold.fold(model)
    assert len(report.removed) == 1 and not any(isinstance(layer, BatchNorm) for layer in folded.layers)
    np.testing.assert_allclose(folded(batches[0]), model(batches[0]), atol=1e-5)


def true_statistics(model, x):
    kernel, bias = model.layers[0].get_weights()
    rows = x.reshape(-1, 3).astype(float) @ kernel + bias
    return np.stack([rows.mean(0), rows.var(0, ddof=1)])


def test_the_callback_recalibrates_before_validation_and_at_the_end():
    batches, model = reference.batches(4), network(keras.layers.BatchNormalization())
    x = np.concatenate(batches)
    history = fit(model, batches, epochs=2, validation_data=(x, x), callbacks=[Recalibrate(x, validation=True)])
    np.testing.assert_allclose(stored(model.layers[1]), true_statistics(model, x), 1e-5)
    assert history.history["val_loss"][-1] == pytest.approx(model.evaluate(x, x, verbose=0), 1e-4)


def test_the_callback_takes_one_name_to_keep():
    batches, layers = reference.batches(2), [BatchNorm(name="first"), BatchNorm(name="second")]
    callback = Recalibrate(list(batches), keep="*first")
    fit(network(keras.Sequential(layers, name="inner")), batches, callbacks=[callback])
    assert [layer.name for layer in callback.report.layers] == ["inner/second"]


def test_the_callback_refuses_an_unknown_option_before_training():
    with pytest.raises(TypeError, match="exakt"):
        Recalibrate([], exakt=True)


def test_the_callback_leaves_frozen_layers():
    batches, frozen, live = reference.batches(2), keras.layers.BatchNormalization(trainable=False), BatchNorm()
    callback = Recalibrate(list(batches))
    fit(network(keras.Sequential([frozen, live])), batches, callbacks=[callback])
    assert stored(frozen).tolist() == [[0] * 3, [1] * 3]
    assert len(callback.report.layers) == 1


@pytest.mark.parametrize("averaging", ["warmup", "cumulative", "fixed"])
def test_the_weight_average_follows_the_schedule_and_is_recalibrated(averaging):
    batches, model, history = reference.batches(12), network(BatchNorm()), []
    x = np.concatenate(batches)
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: history.append(model.get_weights()[0])
    )
    fit(model, batches, callbacks=[record, WeightAverage(x, averaging=averaging, decay=0.5)])
    np.testing.assert_allclose(model.get_weights()[0], reference.weight_average(history, averaging, 0.5), atol=1e-6)
    np.testing.assert_allclose(stored(model.layers[1]), true_statistics(model, x), 1e-5)
