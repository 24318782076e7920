"""Each stock layer is read as what Keras computes."""

import keras
import numpy as np
import pytest

import bnfold
from tests.adapters.keras.building import assert_same, assign, chain, fold, noise, reloaded, trained

IMAGE, SEQUENCE = (8, 8, 4), (6, 4)

# Layers that take a batch norm from either side.
KERNELS = {
    "strided conv": (IMAGE, lambda L: L.Conv2D(6, (3, 2), strides=2, use_bias=False)),
    "pointwise same conv": (IMAGE, lambda L: L.Conv2D(6, 1, strides=2, padding="same")),
    "depthwise 1d": (SEQUENCE, lambda L: L.DepthwiseConv1D(3, depth_multiplier=2, use_bias=False)),
    "separable 1d": (SEQUENCE, lambda L: L.SeparableConv1D(5, 3, depth_multiplier=2)),
    "separable 2d": (IMAGE, lambda L: L.SeparableConv2D(5, 3, strides=2, depth_multiplier=2, use_bias=False)),
    "dense on a sequence": (SEQUENCE, lambda L: L.Dense(5, use_bias=False)),
    "einsum": (SEQUENCE, lambda L: L.EinsumDense("abc,dc->abd", (None, 5))),
    "einsum with an ellipsis": (SEQUENCE, lambda L: L.EinsumDense("...c,cd->...d", 5, bias_axes="d")),
    "einsum into heads": (SEQUENCE, lambda L: L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="d")),
    "einsum from heads": ((6, 2, 3), lambda L: L.EinsumDense("abcd,dce->abe", (None, 5), bias_axes="e")),
    "time distributed conv": ((3, *IMAGE), lambda L: L.TimeDistributed(L.Conv2D(5, 3, use_bias=False))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_absorbs_a_norm_on_each_side(api, name, tmp_path):
    shape, make = KERNELS[name]
    L = api.layers
    model = chain(api, shape, L.BatchNormalization(), make(L), L.BatchNormalization())
    folded, _ = fold(model)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))
    assert_same(model, reloaded(api, folded, tmp_path / "m.h5"))


BORDERS = {
    "causal": (SEQUENCE, lambda L: L.Conv1D(5, 3, padding="causal", dilation_rate=2), "pads with zeros"),
    "separable": (IMAGE, lambda L: L.SeparableConv2D(5, 3, padding="same"), "pads with zeros"),
    "depthwise": (IMAGE, lambda L: L.DepthwiseConv2D(2, padding="same"), "pads with zeros"),
    "transposed 1d": (SEQUENCE, lambda L: L.Conv1DTranspose(5, 3, strides=2, padding="same"), "transposed"),
    "transposed 3d": ((3, 3, 3, 4), lambda L: L.Conv3DTranspose(4, 2, use_bias=False), "transposed"),
}


@pytest.mark.parametrize("name", BORDERS)
def test_conv_with_a_border_takes_only_the_norm_after_it(api, name):
    shape, make, because = BORDERS[name]
    L = api.layers
    _, report = fold(chain(api, shape, L.BatchNormalization(name="before"), make(L), L.BatchNormalization()), kept=1)
    assert report.kept[0].name == "before"
    assert because in report.kept[0].reason


RECURRENT = {
    "lstm": lambda L: L.LSTM(3),
    "lstm without bias": lambda L: L.LSTM(3, use_bias=False, return_sequences=True, dropout=0.5),
    "gru": lambda L: L.GRU(3, go_backwards=True),
    "gru without bias": lambda L: L.GRU(3, use_bias=False),
    "gru that resets first": lambda L: L.GRU(3, reset_after=False),
    "simple": lambda L: L.SimpleRNN(3, use_bias=False),
    "cell": lambda L: L.RNN(L.LSTMCell(3)),
    "bidirectional": lambda L: L.Bidirectional(L.LSTM(3, return_state=True)),
    "two kinds": lambda L: L.Bidirectional(L.GRU(3), backward_layer=L.LSTM(3, go_backwards=True)),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_input_kernel_absorbs_a_norm(api, name, tmp_path):
    model = chain(api, SEQUENCE, api.layers.BatchNormalization(), RECURRENT[name](api.layers))
    folded, _ = fold(model)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


def test_bidirectional_layer_without_biases_reloads(api, tmp_path):
    L = api.layers
    model = chain(api, SEQUENCE, L.BatchNormalization(), L.Bidirectional(L.GRU(3, use_bias=False)))
    folded, _ = fold(model, kept=0 if api is keras else 1)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


def test_norm_on_a_recurrent_state_stays(api):
    L = api.layers
    sequence, state = api.Input(SEQUENCE), api.Input((3,))
    y = L.GRU(3)(L.BatchNormalization()(sequence), initial_state=L.BatchNormalization(name="on_state")(state))
    _, report = fold(trained(api.Model([sequence, state], y)), kept=1)
    assert report.kept[0].name == "on_state"


def test_stateful_model_keeps_its_state_and_weight_order(api, tmp_path):
    L = api.layers
    x = api.Input(batch_shape=(2, *SEQUENCE))
    recurrent = L.LSTM(3, stateful=True)
    model = trained(api.Model(x, recurrent(L.BatchNormalization()(x))))
    folded, report = bnfold.fold(model)
    assert not report.kept
    assert not np.any(np.array(recurrent.states[0]))
    loaded = reloaded(api, folded, tmp_path / "m.h5")
    assert_same(model, loaded)
    assert_same(model, loaded)


BETWEEN = {
    "same average pool": lambda L: L.AveragePooling2D(3, strides=2, padding="same"),
    "same max pool": lambda L: L.MaxPooling2D(3, strides=2, padding="same"),
    "global max pool": lambda L: L.GlobalMaxPooling2D(),
    "global pool keeping axes": lambda L: L.GlobalAveragePooling2D(keepdims=True),
    "bilinear": lambda L: L.UpSampling2D(2, interpolation="bilinear"),
    "resizing": lambda L: L.Resizing(5, 7),
    "cropping": lambda L: L.Cropping2D(((1, 0), (0, 2))),
    "reshape": lambda L: L.Reshape((-1, 4)),
    "flatten": lambda L: L.Flatten(),
    "flatten channels first": lambda L: L.Flatten(data_format="channels_first"),
    "spatial dropout": lambda L: L.SpatialDropout2D(0.5),
    "noise": lambda L: L.GaussianNoise(1.0),
    "identity": lambda L: L.Identity(),
    "linear": lambda L: L.Activation("linear"),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_norm_passes_through(api, name):
    L = api.layers
    fold(chain(api, IMAGE, L.BatchNormalization(), BETWEEN[name](L), L.Dense(3), signs="positive"))


STOPS = {
    "thresholded relu": lambda L: L.ReLU(threshold=0.3),
    "capped leaky relu": lambda L: L.ReLU(max_value=1.0, negative_slope=0.1),
    "elu": lambda L: L.ELU(),
    "layer norm": lambda L: L.LayerNormalization(),
    "pool along the channels": lambda L: L.AveragePooling2D(2, data_format="channels_first"),
}


@pytest.mark.parametrize("name", STOPS)
def test_norm_stops_at(api, name):
    L = api.layers
    model = chain(api, IMAGE, L.BatchNormalization(), STOPS[name](L), L.Dense(3), signs="positive")
    assert len(bnfold.inspect(model, exhaustive=True).kept) == 1


@pytest.mark.parametrize("make", [lambda L: L.PReLU("random_normal", shared_axes=[1, 2]), lambda L: L.ReLU(None, 0.2)])
def test_scale_crosses_a_leaky_layer(api, make):
    L = api.layers
    x = api.Input(IMAGE)
    h = L.Conv2D(4, 1)(x)
    y = L.Conv2D(3, 3, padding="same")(make(L)(L.BatchNormalization()(h)))
    fold(trained(api.Model(x, [y, L.Dense(2)(h)]), "positive"))


@pytest.mark.parametrize("merge", ["Subtract", "Average"])
def test_norm_after_a_weighted_merge(api, merge):
    L = api.layers
    x = api.Input((4,))
    y = getattr(L, merge)()([L.Dense(3)(x), L.Dense(3)(L.Activation("tanh")(x))])
    fold(trained(api.Model(x, L.BatchNormalization()(y))))


def test_add_of_unequal_ranks_is_not_read_as_numpy_broadcasting(api):
    L = api.layers
    x, v = api.Input((4, 4)), api.Input((4,))
    y = L.BatchNormalization(axis=1)(L.Add()([L.Permute((2, 1))(L.Dense(4)(x)), L.Dense(4)(v)]))
    fold(trained(api.Model([x, v], y)), kept=1)


@pytest.mark.parametrize("epsilon", [1e-3, 1e-5, 1e-8])
def test_each_norm_uses_its_own_epsilon(api, epsilon):
    norm = api.layers.BatchNormalization(epsilon=epsilon)
    model = chain(api, IMAGE, api.layers.Conv2D(4, 3), norm)
    assign(norm.moving_variance, np.full(4, epsilon))
    fold(model)


@pytest.mark.parametrize(("scale", "center"), [(False, True), (True, False), (False, False)])
def test_norm_without_gamma_or_beta(api, scale, center, tmp_path):
    L = api.layers
    fold(chain(api, IMAGE, L.Conv2D(4, 3, use_bias=False), L.BatchNormalization(scale=scale, center=center)))
    pair = chain(api, IMAGE, *(L.BatchNormalization(scale=scale, center=center) for _ in range(2)))
    folded, _ = fold(pair, kept=1)
    assert_same(pair, reloaded(api, folded, tmp_path / "m.h5"))


def test_norm_over_the_length_is_not_taken_for_one_over_equally_many_channels(api):
    fold(chain(api, (4, 4), api.layers.Dense(4), api.layers.BatchNormalization(axis=1)), kept=1)


def test_multiply_along_the_width_is_not_taken_for_a_channel_scale(api):
    along_width = np.arange(1, 5, dtype="float32").reshape(4, 1)
    L = api.layers
    model = chain(api, (4, 4, 4), L.Conv2D(4, 1), lambda x: x * along_width, L.Activation("tanh"))
    folded, report = fold(model)
    assert not report.absorbed
    np.testing.assert_array_equal(folded.get_weights()[0], model.get_weights()[0])


def test_channels_first_bias_goes_on_the_channel_axis():
    L = keras.layers
    conv = L.Conv2D(4, 3, padding="same", use_bias=False, data_format="channels_first")
    pool = L.AveragePooling2D(2, data_format="channels_first")
    fold(chain(keras, (3, 8, 8), conv, pool, L.BatchNormalization(axis=1)))


def test_norm_is_not_folded_across_a_built_in_activation(api):
    L = api.layers
    _, report = fold(chain(api, IMAGE, L.Conv2D(4, 3, activation="tanh"), L.BatchNormalization()), kept=1)
    assert "tanh" in report.kept[0].reason


def test_norm_folds_into_a_layer_with_a_built_in_activation(api):
    fold(chain(api, IMAGE, api.layers.BatchNormalization(), api.layers.SeparableConv2D(4, 3, activation="tanh")))


def test_norm_on_batch_statistics_stays_and_is_not_updated(api):
    norm = api.layers.BatchNormalization()
    model = chain(api, IMAGE, api.layers.Conv2D(4, 3), lambda x: norm(x, training=True))
    mean = np.array(norm.moving_mean)
    folded, report = bnfold.fold(model)
    bnfold.bench(model, folded)
    assert "training=True" in report.kept[0].reason
    np.testing.assert_array_equal(np.array(norm.moving_mean), mean)
    assert_same(model, folded)


def test_frozen_norm_folds_though_called_for_training(api):
    norm = api.layers.BatchNormalization(trainable=False)
    fold(chain(api, IMAGE, api.layers.Conv2D(4, 3), lambda x: norm(x, training=True)))


def test_dropout_left_on_stops_the_shift_but_not_other_folds(api):
    L = api.layers
    dropout = L.Dropout(0.5)
    layers = (L.Dense(4), L.BatchNormalization(), L.Activation("tanh"), L.BatchNormalization(name="late"))
    model = chain(api, (4,), *layers, lambda x: dropout(x, training=True), L.Dense(3))
    folded, report = bnfold.fold(model)
    assert [entry.name for entry in report.kept] == ["late"]
    x = noise(model)
    assert not np.array_equal(folded(x), folded(x))


def test_norm_over_several_axes_or_virtual_batches():
    import tf_keras

    L = tf_keras.layers
    fold(chain(tf_keras, SEQUENCE, L.BatchNormalization(axis=[1, 2]), L.Flatten(), L.Dense(3)))
    fold(chain(tf_keras, SEQUENCE, L.Dense(3), L.BatchNormalization(virtual_batch_size=1)))


def test_renormalising_norm_folds(api):
    fold(chain(api, SEQUENCE, api.layers.Dense(3), api.layers.BatchNormalization(renorm=True)))


def test_input_normalisation_is_absorbed_as_a_constant(api):
    L = api.layers
    adapted = L.Normalization()
    adapted.adapt(np.random.default_rng(0).normal([1, 2, 3, 4], [4, 3, 2, 1], (64, 8, 8, 4)))
    inverted = L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True)
    folded, report = fold(chain(api, IMAGE, L.Rescaling([1, 2, 3, 4], -1), adapted, inverted, L.Conv2D(3, 3)))
    assert not report.removed
    assert report.absorbed
    assert [type(layer).__name__ for layer in folded.layers] == ["InputLayer", "Conv2D"]


def test_rescaling_of_integers_stays(api):
    x = api.Input(IMAGE, dtype="uint8")
    y = api.layers.BatchNormalization()(api.layers.Conv2D(3, 3)(api.layers.Rescaling(1 / 255)(x)))
    fold(trained(api.Model(x, y)), np.random.default_rng(0).integers(0, 255, (2, *IMAGE), dtype="uint8"))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16", "float64"])
def test_dtype_policies_survive(api, policy, tmp_path):
    L = api.layers
    first, last = L.Dense(8, use_bias=False, dtype=policy, name="first"), L.Dense(3, dtype=policy, name="last")
    norms = [L.BatchNormalization(dtype=policy) for _ in range(3)]
    model = chain(api, (4,), norms[0], first, norms[1], L.ReLU(dtype=policy), last, norms[2])
    tolerance = 0.05 if "bfloat" in policy else 0.005 if "16" in policy else 1e-6
    folded, _ = fold(model, tolerance=tolerance)
    loaded = reloaded(api, folded, tmp_path / "m.keras")
    assert loaded.get_layer("first").dtype_policy.name == policy
    assert loaded.outputs[0].dtype == model.outputs[0].dtype
    assert_same(model, loaded, tolerance=tolerance)


def test_fold_that_would_overflow_float16_is_refused(api):
    dense, norm = api.layers.Dense(4, dtype="float16"), api.layers.BatchNormalization(epsilon=1e-12, dtype="float16")
    model = chain(api, (4,), dense, norm)
    assign(norm.moving_variance, np.full(4, 1e-6))
    assign(dense.kernel, np.full((4, 4), 2000))
    assert len(bnfold.inspect(model).kept) == 1


@pytest.mark.parametrize("alter", [lambda dense: dense.quantize("int8"), lambda dense: dense.enable_lora(2)])
def test_computed_kernel_is_left_alone(alter):
    L = keras.layers
    dense = L.Dense(4, name="special")
    model = chain(keras, (4,), L.Dense(4), L.BatchNormalization(), L.ELU(), dense, L.BatchNormalization())
    alter(dense)
    _, report = fold(model, kept=1, tolerance=0.02)
    assert "special" in report.kept[0].reason


def test_spectral_normalisation_is_left_alone():
    L = keras.layers
    fold(chain(keras, (4,), L.SpectralNormalization(L.Dense(4)), L.BatchNormalization()), kept=1)


def test_masks_reach_the_recurrent_layer_after_a_fold(api):
    L = api.layers
    x = api.Input((6,), dtype="int32")
    h = L.Dense(4, activation="relu")(L.Embedding(9, 4, mask_zero=True)(x))
    h = L.ReLU()(L.BatchNormalization()(L.Activation("tanh")(L.BatchNormalization()(h))))
    model = trained(api.Model(x, L.LSTM(3)(h)))
    padded = np.array([[3, 4, 5, 0, 0, 0], [1, 0, 2, 7, 0, 0]], "int32")
    folded, report = bnfold.fold(model, exhaustive=True)
    assert any("mask" in entry.reason for entry in report.kept), str(report)
    assert_same(model, folded, padded)


def test_untouched_layers_of_every_sort_are_copied_whole(api, tmp_path):
    L = api.layers
    lookup = L.IntegerLookup()
    lookup.adapt(np.array([[5, 7, 11]]))
    x = api.Input((4,), dtype="int64")
    h = L.Embedding(8, 4)(lookup(x))
    h = L.LayerNormalization()(L.MultiHeadAttention(2, 3, dropout=0.1)(h, h, use_causal_mask=True))
    model = trained(api.Model(x, L.BatchNormalization()(L.Dense(3)(h))))
    tokens = np.array([[5, 7, 11, 2], [11, 11, 5, 7]])
    folded, _ = fold(model, tokens)
    assert not {id(weight) for weight in model.trainable_weights} & {id(weight) for weight in folded.weights}
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"), tokens)


PADDED = np.array([[3, 4, 5, 0, 0, 0], [1, 0, 2, 7, 0, 0]], "int32")


@pytest.mark.parametrize("holder", ["model", "layer"])
@pytest.mark.parametrize("between", ["relu", "arithmetic"])
def test_mask_made_inside_another_layer_ends_where_it_did(api, holder, between):
    L = api.layers
    # With so many words, generated tokens hold no padding, so verification would not see a lost mask.
    embedding = L.Embedding(50_000, 4, mask_zero=True, embeddings_initializer=api.initializers.RandomNormal(0, 1))

    class Words(L.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = embedding

        def call(self, tokens):
            return self.embedding(tokens)

    x = api.Input((6,), dtype="int32")
    words = Words() if holder == "layer" else api.Sequential([api.Input((6,), dtype="int32"), embedding])
    h = L.BatchNormalization()(L.ELU()(words(x)))
    model = trained(api.Model(x, L.LSTM(3)(L.ReLU()(h) if between == "relu" else h * 2.0 + 1.0)))
    assert_same(model, bnfold.fold(model)[0], PADDED)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_masked_sequential_folds_and_loads_again(api, suffix, tmp_path):
    L = api.layers
    layers = [L.Embedding(9, 4, mask_zero=True), L.Dense(4), L.BatchNormalization(), L.LSTM(3)]
    model = trained(api.Sequential([api.Input((6,), dtype="int32"), *layers]))
    assert_same(model, reloaded(api, fold(model, PADDED)[0], tmp_path / f"m{suffix}"), PADDED)


@pytest.mark.parametrize(("kind", "setting", "signs"), [("LeakyReLU", 0.1, "positive"), ("ReLU", 1.5, "both")])
def test_layer_given_as_an_activation_lets_a_fold_through(api, kind, setting, signs, tmp_path):
    L = api.layers
    activation = getattr(L, kind)(setting)
    layers = [L.BatchNormalization(center=False), L.Conv1D(4, 3, padding="same")]
    model = chain(api, (8, 3), L.Conv1D(4, 3, activation=activation), *layers, signs=signs)
    layers[0].moving_mean.assign(np.zeros(4, "float32"))
    assert_same(model, reloaded(api, fold(model)[0], tmp_path / "m.keras"))


CHANNELS = np.array([0.5, -2, 3, 1.5], "float32")
DROP_A_MASK = {
    "arithmetic": lambda L, x: x * CHANNELS + CHANNELS,
    "rescaling": lambda L, x: L.Rescaling(2.0, 1.0)(x),
    "sum of branches": lambda L, x: L.BatchNormalization()(x) + L.BatchNormalization()(L.Dense(4)(x)),
}


@pytest.mark.filterwarnings("ignore:.*with a mask attached")
@pytest.mark.parametrize("name", DROP_A_MASK)
@pytest.mark.parametrize("reader", ["inside", "behind a dense layer", "after the model"])
def test_mask_from_the_caller_ends_where_it_did(api, name, reader):
    L = api.layers
    recurrent = L.LSTM(3)
    layers = {"inside": [recurrent], "behind a dense layer": [L.Dense(4), recurrent], "after the model": [L.Dense(4)]}
    model = chain(api, SEQUENCE, lambda x: DROP_A_MASK[name](L, x), *layers[reader])
    words = L.Embedding(9, 4, mask_zero=True, embeddings_initializer=api.initializers.RandomNormal(0, 1))
    results = [each(words(PADDED)) for each in (model, bnfold.fold(model)[0])]
    results = [each if recurrent in layers[reader] else recurrent(each) for each in results]
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, results), atol=1e-5)


def test_arithmetic_on_a_sequence_folds_where_no_layer_would_read_a_mask(api):
    L = api.layers
    _, report = fold(chain(api, SEQUENCE, lambda x: x * CHANNELS + CHANNELS, L.Conv1D(4, 3), L.LSTM(3)))
    assert len(report.removed) == 1


def test_einsum_that_swaps_axes_folds_but_does_not_merge_with_one_that_keeps_them(api):
    L = api.layers
    x = api.Input((4, 4, 3))
    branches = [L.EinsumDense(equation, (4, 4, 5))(x) for equation in ("abcd,de->abce", "abcd,de->acbe")]
    _, report = fold(trained(api.Model(x, L.Add()([L.BatchNormalization()(each) for each in branches]))))
    assert not report.merged


def test_frozen_norm_of_tensorflow_1_in_tf_keras_still_obeys_the_training_flag():
    import tf_keras
    from tf_keras.src.layers.normalization.batch_normalization_v1 import BatchNormalization

    norm = BatchNormalization(trainable=False)
    fold(chain(tf_keras, (4,), tf_keras.layers.Dense(4), lambda x: norm(x, training=True)), kept=1)


@pytest.mark.parametrize("kind", ["AdaptiveAveragePooling2D", "AdaptiveMaxPooling2D"])
def test_norm_passes_through_adaptive_pooling(kind):
    L = keras.layers
    if not hasattr(L, kind):
        pytest.skip("this Keras has no adaptive pooling")
    fold(chain(keras, IMAGE, L.BatchNormalization(), getattr(L, kind)((3, 5)), L.Dense(3), signs="positive"))
