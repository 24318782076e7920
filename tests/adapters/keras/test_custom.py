"""The user's own layers and models."""

import keras
import numpy as np
import pytest

import bnfold
from bnfold.layers.keras import BatchNorm
from tests.adapters.keras.building import assert_same, chain, fold, reloaded, trained

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


def part(api, name="part"):
    L = api.layers
    return api.Sequential([L.Dense(4, name="dense"), L.BatchNormalization(name="bn"), L.ReLU()], name=name)


def built(model):
    model(X)
    return trained(model)


def test_norm_subclass_with_an_activation_inside_stays(api, ops):
    class NormAct(api.layers.BatchNormalization):
        def call(self, x, training=None):
            return ops.tanh(super().call(x, training=training))

    _, report = fold(chain(api, (4,), api.layers.Dense(4), NormAct()), kept=1)
    assert "NormAct" in report.kept[0].reason


def test_weight_standardising_conv_is_opaque(api):
    class Standardised(api.layers.Conv1D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, kernel - kernel[:1])

    fold(chain(api, (6, 4), Standardised(4, 3), api.layers.BatchNormalization()), kept=1)


def test_subclass_that_only_sets_options_folds_into_a_stock_layer(api, tmp_path):
    class Conv3(api.layers.Conv1D):
        def __init__(self, filters):
            super().__init__(filters, 3, use_bias=False)

    model = chain(api, (6, 4), Conv3(4), api.layers.BatchNormalization())
    folded, _ = fold(model)
    assert_same(model, reloaded(api, folded, tmp_path / "m.keras"))


def test_layer_tied_to_a_folded_one_keeps_the_old_weights(api, ops):
    class Tied(api.layers.Layer):
        def __init__(self, dense):  # It has no get_config either.
            super().__init__()
            self.held = {"dense": [dense]}

        def call(self, x):
            return ops.matmul(x, ops.transpose(self.held["dense"][0].kernel))

    dense = api.layers.Dense(3)
    fold(chain(api, (4,), dense, api.layers.BatchNormalization(), Tied(dense)))


def test_lambda_in_memory_is_carried_over(api):
    L = api.layers
    fold(chain(api, (4,), L.Lambda(lambda x: x * x), L.Dense(3), L.BatchNormalization()))


def test_training_layer_folds_or_becomes_the_native_one():
    L = keras.layers
    model = chain(keras, (4,), L.Dense(4), BatchNorm(), L.ELU(), BatchNorm(name="stays", scale=False))
    folded, _ = fold(model, kept=1)
    assert type(folded.get_layer("stays")) is L.BatchNormalization


def test_inherited_claim_of_native_inference_is_not_honoured():
    class Shifted(BatchNorm):
        def call(self, inputs, training=None):
            return super().call(inputs, training) + 1

    fold(chain(keras, (4,), keras.layers.Dense(4), Shifted()), kept=1)


def test_subclassed_model_folds_its_functional_parts_and_reports_the_rest(api):
    class Net(api.Model):
        def __init__(self, blocks):
            super().__init__()
            self.blocks, self.dense, self.norm = blocks, api.layers.Dense(4), api.layers.BatchNormalization(name="own")
            self.gain = self.add_weight(name="gain", shape=(), initializer="random_normal")

        def call(self, x, training=None):
            for block in self.blocks:
                x = x + block(x, training=training)
            return self.gain * self.norm(self.dense(x), training=training)

        def describe(self):
            return len(self.blocks)

    model = built(Net([part(api, "a"), part(api, "b")]))
    model.compile("sgd", "mse")
    model.predict_on_batch(X)
    folded, report = fold(model, X, kept=1)
    assert type(folded) is Net
    assert folded.describe() == 2
    assert {entry.name for entry in report.removed} == {"a/bn", "b/bn"}
    assert (report.kept[0].name, "Net" in report.kept[0].reason) == ("own", True)
    folded.gain.assign(0.0)
    assert not folded.predict_on_batch(X).any()
    assert model.predict_on_batch(X).any()
    with pytest.raises(bnfold.InputError, match="example"):
        bnfold.fold(model)


def test_custom_layer_in_a_functional_model_folds_its_parts(api):
    class Residual(api.layers.Layer):
        def __init__(self):
            super().__init__()
            self.branch = part(api)

        def call(self, x):
            return x + self.branch(x)

    twice = Residual()
    fold(chain(api, (4,), twice, Residual(), twice))


def test_part_that_a_method_reaches_into_is_left_alone(api):
    class Net(api.Model):
        def __init__(self):
            super().__init__()
            self.part = part(api)

        def call(self, x):
            return self.part(x)

        def features(self, x):
            return self.part.get_layer("dense")(x)

    model = built(Net())
    folded, report = fold(model, X, kept=1)
    assert "Net.features" in report.kept[0].reason
    np.testing.assert_array_equal(*(keras.ops.convert_to_numpy(each.features(X)) for each in (folded, model)))


def test_part_that_a_closure_calls_is_left_alone(api):
    class Net(api.Model):
        def __init__(self):
            super().__init__()
            self.part = part(api)
            self.step = lambda x: self.part(x)

        def call(self, x):
            return self.step(x)

    _, report = fold(built(Net()), X, kept=1)
    assert "Net.step" in report.kept[0].reason


def test_part_that_is_called_for_training_is_left_alone(api):
    class Net(api.Model):
        def __init__(self):
            super().__init__()
            self.part = part(api)

        def call(self, x):
            return self.part(x, training=True)

    _, report = bnfold.fold(built(Net()), X)
    assert "training=True" in report.kept[0].reason


def test_subclass_with_several_arguments(api):
    class Pair(api.Model):
        def __init__(self):
            super().__init__()
            self.part = part(api)

        def call(self, left, right):
            return self.part(left) - right

    model = Pair()
    model(X, X)
    for example in ((X, X), {"left": X, "right": X}):
        assert len(bnfold.fold(trained(model), example)[1].removed) == 1


def test_functional_subclass_comes_back_as_a_stock_model(api):
    class Backbone(api.Model):
        def __init__(self):
            x = api.Input((4,))
            super().__init__(x, part(api)(x))

    _, report = fold(trained(Backbone()))
    assert any("Backbone" in note for note in report.notes)


@pytest.mark.parametrize("base", ["Model", "Sequential"])
def test_graph_subclass_with_its_own_call_keeps_that_call(api, base):
    class Doubled(getattr(api, base)):
        def __init__(self):
            x = api.Input((4,))
            super().__init__(*([x, part(api)(x)] if base == "Model" else [[x, part(api)]]))

        def call(self, x, training=None, mask=None):
            return 2 * super().call(x, training=training)

    folded, _ = fold(trained(Doubled()), X, kept=1)
    assert isinstance(folded, Doubled)


class BuildsItsPart(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.part = part(keras)

    def call(self, x):
        return self.part(x)


class StoresItsPart(keras.Model):
    def __init__(self, part, **options):
        super().__init__(**options)
        self.part = part

    def call(self, x):
        return self.part(x)

    def get_config(self):
        return {"part": keras.saving.serialize_keras_object(self.part)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["part"]))


def test_part_that_a_class_builds_anew_is_not_folded_for_a_file(tmp_path):
    model, path = built(BuildsItsPart()), tmp_path / "m.keras"
    with pytest.raises(bnfold.InputError, match="loads again"):
        bnfold.save(fold(model, X)[0], path)
    folded, report = fold(model, X, kept=1, target=path)
    assert "anew" in report.kept[0].reason
    bnfold.save(folded, path)
    assert_same(model, bnfold.load(path), X)


def test_part_in_a_config_is_folded_for_a_file(tmp_path):
    model, path = built(StoresItsPart(part(keras))), tmp_path / "m.keras"
    bnfold.save(fold(model, X, target=path)[0], path)
    assert_same(model, bnfold.load(path), X)
