"""What a folded model keeps of its original: kind, names, structure and sharing."""

import keras
import numpy as np
import pytest

import bnfold
from tests.adapters.keras.building import assert_same, chain, fold, noise, reloaded, trained


def block(api, name, channels=4):
    L = api.layers
    return api.Sequential(
        [L.Conv2D(channels, 3, padding="same", use_bias=False), L.BatchNormalization(name="bn")], name=name
    )


def names(model):
    return [layer.name for layer in model.layers]


@pytest.mark.parametrize("declared", [True, False])
def test_sequential_stays_sequential(api, declared, tmp_path):
    L = api.layers
    layers = [L.Conv2D(4, 3, name="conv"), L.BatchNormalization(), L.ReLU(name="relu")]
    model = api.Sequential([api.Input((8, 8, 3))] * declared + layers, name="net")
    x = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("float32")
    model(x)
    folded, _ = fold(trained(model), x)
    assert type(folded) is api.Sequential
    assert (folded.name, names(folded)) == ("net", ["conv", "relu"])
    fold(model, x[:1])
    for suffix in (".keras", ".h5"):
        assert_same(model, reloaded(api, folded, tmp_path / f"m{suffix}"), x)


def test_input_and_output_structure_survive(api, tmp_path):
    L = api.layers
    inputs = {"b": api.Input((None, 4), name="b"), "a": api.Input((4,), name="a")}
    outputs = {
        "z": L.BatchNormalization(name="z")(L.Dense(3)(inputs["a"])),
        "y": L.BatchNormalization(name="y")(L.Conv1D(2, 3)(inputs["b"])),
    }
    model = trained(api.Model(inputs, outputs, name="pair"))
    folded, _ = fold(model)
    fold(model, noise(model))
    loaded = reloaded(api, folded, tmp_path / "m.keras")
    assert (loaded.name, loaded.output_names) == ("pair", model.output_names)
    assert tuple(loaded.input["b"].shape) == (None, None, 4)
    assert loaded(noise(model, size=5)).keys() == {"y", "z"}


def test_settings_and_trainable_flags_survive(api):
    L = api.layers
    conv = L.Conv2D(
        4, (3, 2), dilation_rate=2, groups=2, use_bias=False, kernel_regularizer="l2", trainable=False, name="conv"
    )
    folded, _ = fold(chain(api, (9, 9, 4), conv, L.BatchNormalization(), L.Dense(2, name="head")))
    assert folded.get_layer("conv").get_config() == conv.get_config() | {"use_bias": True}
    assert len(folded.trainable_weights) == len(folded.get_layer("head").weights)


def test_training_the_result_leaves_the_original_alone(api):
    L = api.layers
    model = chain(api, (4,), L.Dense(4), L.BatchNormalization(), L.ELU(), L.Dropout(0.1), L.Dense(2))
    before, nodes = model.get_weights(), [len(layer._inbound_nodes) for layer in model.layers]
    folded, _ = fold(model)
    start = folded.get_weights()
    folded.compile("sgd", "mse")
    folded.train_on_batch(noise(model), np.ones((3, 2)))
    assert all(not np.array_equal(old, new) for old, new in zip(start, folded.get_weights(), strict=True))
    assert all(map(np.array_equal, before, model.get_weights(), strict=True))
    assert nodes == [len(layer._inbound_nodes) for layer in model.layers]


def test_folds_cross_the_edges_of_nested_models(api, tmp_path):
    L = api.layers
    inner = api.Sequential([L.BatchNormalization(name="bn")], name="only_a_norm")
    middle = chain(api, (None, None, 4), inner, L.ReLU(), block(api, "block"), L.Conv2D(3, 1))
    model = chain(api, (8, 8, 3), L.Conv2D(4, 1), middle, L.BatchNormalization(name="last"))
    folded, report = fold(model)
    prefix = middle.name
    assert {entry.name for entry in report.removed} == {f"{prefix}/only_a_norm/bn", f"{prefix}/block/bn", "last"}
    assert isinstance(folded.get_layer(prefix).get_layer("block"), api.Sequential)
    for suffix in (".keras", ".h5"):
        assert_same(model, reloaded(api, folded, tmp_path / f"m{suffix}"))


def test_nested_model_called_for_training_keeps_its_norms(api):
    inner = block(api, "block")
    report = bnfold.inspect(chain(api, (8, 8, 3), lambda x: inner(x, training=True)))
    assert "training=True" in report.kept[0].reason


def test_nested_model_that_casts_its_input_is_folded_on_its_own(api):
    L = api.layers
    inner = chain(api, (4,), L.Dense(4), L.BatchNormalization())
    fold(chain(api, (4,), L.Dense(4, dtype="float64"), inner))


def test_model_cut_from_the_middle_of_another(api):
    L = api.layers
    whole = chain(api, (4,), L.Dense(4), L.ELU(), L.Dense(4), L.BatchNormalization(), L.ELU(), L.Dense(2))
    fold(api.Model(whole.layers[2].output, whole.layers[5].output))


def test_model_under_a_global_mixed_policy(api):
    api.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = chain(api, (8, 8, 3), block(api, "a"), api.layers.ReLU(), block(api, "b"))
    finally:
        api.mixed_precision.set_global_policy("float32")
    folded, _ = fold(model, tolerance=0.005)
    assert folded.outputs[0].dtype == model.outputs[0].dtype


def test_shared_model_stays_shared_when_its_calls_agree(api, tmp_path):
    left, right, tower = api.Input((8, 8, 3)), api.Input((8, 8, 3)), block(api, "tower")
    model = trained(api.Model([left, right], api.layers.Multiply()([tower(left), tower(right)])))
    folded, _ = fold(model)
    assert len(folded.weights) == 2
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


@pytest.mark.parametrize("nested", [False, True])
def test_shared_layer_is_copied_when_its_calls_differ(api, nested, tmp_path):
    L = api.layers
    shared = L.Dense(4, name="dense")
    shared = api.Sequential([shared], name="tower") if nested else shared
    x = api.Input((4,), name="dense_1")
    outputs = [L.BatchNormalization()(shared(x)), shared(L.ELU()(x)), L.BatchNormalization()(shared(L.ReLU()(x)))]
    model = trained(api.Model(x, outputs))
    folded, _ = fold(model)
    for suffix in (".keras", ".h5"):
        assert_same(model, reloaded(api, folded, tmp_path / f"m{suffix}"))
    outer = chain(api, (4,), model)
    assert_same(outer, reloaded(api, fold(outer)[0], tmp_path / "outer.h5"))


def test_shared_norm_can_go_in_one_place_and_stay_in_another(api):
    norm, x = api.layers.BatchNormalization(), api.Input((4,))
    fold(trained(api.Model(x, [norm(api.layers.Dense(4)(x)), norm(x)])), kept=1)


def test_time_distributed_layers_and_models(api, tmp_path):
    L = api.layers
    frames = [L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), block(api, "block"), L.GlobalAveragePooling2D()]
    model = chain(api, (3, 8, 8, 3), *map(L.TimeDistributed, frames), L.BatchNormalization(), L.GRU(2))
    folded, _ = fold(model)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


def test_branches_in_nested_models_merge(api):
    L = api.layers
    x = api.Input((8, 8, 4))
    y = L.Add()([block(api, "a")(x), block(api, "b")(x), L.BatchNormalization()(x)])
    folded, report = fold(trained(api.Model(x, y)))
    assert report.merged
    assert len(folded.weights) == 2


@pytest.mark.parametrize("size", [7, 8, None])
def test_strided_same_branches_merge_only_where_their_taps_line_up(api, ops, size):
    L = api.layers
    x = api.Input((size, size, 3))
    left, right = (L.BatchNormalization()(L.Conv2D(4, taps, strides=2, padding="same")(x)) for taps in (3, 1))
    model = trained(api.Model(x, left + right))
    folded, report = fold(model)
    assert bool(report.merged) == (size is not None)
    assert_same(model, folded, noise(model, size=9))


def clamp_layers(L):
    return [L.Conv1D(4, 3, activation="relu"), L.BatchNormalization(), L.Conv1D(4, 3, padding="same")]


@pytest.mark.parametrize("form", ["functional", "sequential", "time distributed"])
def test_clamp_survives_a_keras_file(api, form, tmp_path):
    L = api.layers
    if form == "sequential":
        model = trained(api.Sequential([api.Input((8, 3)), *clamp_layers(L)]))
    elif form == "functional":
        model = chain(api, (8, 3), *clamp_layers(L))
    else:
        model = chain(api, (2, 8, 3), *map(L.TimeDistributed, clamp_layers(L)))
    folded, _ = fold(model, exhaustive=True)
    loaded = reloaded(api, folded, tmp_path / "m.keras")
    assert type(loaded) is type(model)
    assert_same(model, loaded)


def test_clamp_names_do_not_collide_with_those_of_a_loaded_model(api, ops):
    api.backend.clear_session()
    model = chain(api, (8, 3), *clamp_layers(api.layers), lambda x: ops.minimum(ops.maximum(x, -9.0), 9.0))
    api.backend.clear_session()  # Automatic names start again, as in a new process.
    fold(model, exhaustive=True)


def test_h5_target_keeps_the_norm_that_needs_a_clamp(api, tmp_path):
    model = chain(api, (8, 3), *clamp_layers(api.layers))
    folded, report = fold(model, kept=1, exhaustive=True, target=tmp_path / "m.H5")
    assert ".h5" in report.kept[0].reason
    assert_same(model, reloaded(api, folded, tmp_path / "m.h5"))


def test_saving_a_clamp_as_h5_is_refused(tmp_path):
    folded, report = fold(chain(keras, (8, 3), *clamp_layers(keras.layers)))
    assert any(".h5" in note for note in report.notes)
    with pytest.raises(bnfold.InputError, match=r"m\.h5.*save the model as \.keras"):
        bnfold.save(folded, tmp_path / "m.h5")
    assert not list(tmp_path.iterdir())


def test_layers_named_in_outputs_keep_their_values(api):
    L = api.layers
    layers = [L.Dense(4, name="first"), L.BatchNormalization(), L.Dense(4), L.BatchNormalization(name="bn"), L.ELU()]
    model = chain(api, (4,), *layers)
    folded, _ = fold(model, outputs=["first", "bn"])
    for name in ("first", "bn"):
        assert_same(*(api.Model(each.input, each.get_layer(name).output) for each in (model, folded)))
    with pytest.raises(bnfold.InputError, match="did you mean 'first'"):
        bnfold.fold(model, outputs="frist")


@pytest.mark.parametrize("form", ["functional", "sequential"])
def test_clamp_saved_as_h5_by_keras_itself_never_loads_as_another_model(api, form, tmp_path):
    layers = clamp_layers(api.layers)
    model = (
        chain(api, (8, 3), *layers) if form == "functional" else trained(api.Sequential([api.Input((8, 3)), *layers]))
    )
    path = str(tmp_path / "m.h5")
    fold(model)[0].save(path)
    if api is keras:
        with pytest.raises(TypeError):
            api.models.load_model(path)
    else:
        assert_same(model, api.models.load_model(path))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_nested_model_whose_calls_fold_differently_loads_again(api, suffix, tmp_path):
    L = api.layers
    tower = chain(api, (4,), L.Dense(4), L.ELU(), L.Dense(4), L.ELU(), L.Dense(4))
    x = api.Input((4,))
    norm = L.BatchNormalization()
    model = trained(api.Model(x, [tower(x), norm(tower(L.ELU()(x))), tower(L.Softmax()(x))]))
    folded, _ = fold(model)
    assert sum(isinstance(layer, api.Model) for layer in folded.layers) == 2
    assert_same(model, reloaded(api, folded, tmp_path / f"m{suffix}"))
    outer = chain(api, (4,), model)
    assert_same(outer, reloaded(api, fold(outer)[0], tmp_path / f"outer{suffix}"))


def test_norm_that_another_call_keeps_training_stays(api):
    x, norm = api.Input((4,)), api.layers.BatchNormalization()
    model = trained(api.Model(x, [norm(x, training=True), norm(api.layers.Dense(4)(x))]))
    folded, report = bnfold.fold(model)
    assert not report.removed
    for _ in range(3):
        assert_same(model, folded)


def test_a_mask_that_the_caller_attaches_still_reaches_a_recurrent_layer(api):
    L = api.layers
    x = api.Input((6, 4))
    y = L.Dense(4)(L.ReLU()(L.BatchNormalization()(x)))
    model = trained(api.Model(x, L.LSTM(3)(y)))
    folded = bnfold.fold(model, exhaustive=True)[0]
    masked = L.Embedding(9, 4, mask_zero=True)(np.array([[3, 5, 1, 0, 0, 0]]))
    np.testing.assert_allclose(*(keras.ops.convert_to_numpy(each(masked)) for each in (folded, model)), atol=1e-6)
