"""Examples, verification, timing and tuning through the Keras adapter."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import bnfold
from bnfold.adapters.keras import open_model
from bnfold.adapters.keras.library import room_for
from bnfold.adapters.protocol import Request
from bnfold.graph import Opaque
from tests.adapters.keras.building import assert_same, assign, chain, fold, noise, trained


def conv_net(api, epsilon=1e-3):
    api.utils.set_random_seed(0)
    L = api.layers
    return chain(api, (None, None, 3), L.Conv2D(4, 3), L.BatchNormalization(epsilon=epsilon), L.ReLU())


def test_examples_may_be_float64_lists_tensors_or_lack_the_batch_axis(api):
    model = conv_net(api)
    x = noise(model)
    for example in (x.astype(np.float64), x[0], [x], x.tolist(), keras.ops.convert_to_tensor(x)):
        assert bnfold.fold(model, example)[1].verification.ok
    with pytest.raises(bnfold.InputError, match="shape"):
        bnfold.fold(model, x[..., :2])


def test_fed_input_is_used_and_stays_an_input(api):
    L = api.layers
    x, gain = api.Input((4,), name="x"), api.Input((1,), name="gain")
    model = trained(api.Model([x, gain], L.Multiply()([L.BatchNormalization()(L.Dense(4)(x)), gain])))
    fold(model, feed={"gain": [2.0]})
    with pytest.raises(bnfold.InputError, match="did you mean 'gain'"):
        bnfold.fold(model, feed={"gian": 1})


def test_unbuilt_model_and_lone_layer_are_refused(api):
    with pytest.raises(bnfold.InputError, match="not built"):
        bnfold.fold(api.Sequential([api.layers.Dense(2)]))
    with pytest.raises(bnfold.InputError, match="not a Keras model"):
        bnfold.fold(api.layers.Dense(2))


def test_negative_variance_is_refused(api):
    model = conv_net(api)
    assign(model.layers[2].moving_variance, -np.ones(4))
    with pytest.raises(bnfold.InputError, match="NaN"):
        bnfold.fold(model)


def test_verify_catches_a_wrong_epsilon_an_unscaled_bias_and_a_wrong_axis(api):
    model = conv_net(api)
    folded, _ = fold(model)
    assert bnfold.verify(model, folded).ok
    assert not bnfold.verify(model, fold(conv_net(api, epsilon=1e-5))[0]).ok
    (kernel, bias, gamma, beta, mean, variance), (good_kernel, good_bias) = model.get_weights(), folded.get_weights()
    scale = gamma / np.sqrt(variance + 1e-3)
    for weights in ([good_kernel, bias + beta - mean * scale], [kernel * scale[:3, None], good_bias]):
        folded.set_weights(weights)
        assert not bnfold.verify(model, folded).ok


def test_each_step_run_alone_gives_what_the_whole_run_shows(api):
    L = api.layers
    layers = (
        L.SeparableConv2D(3, (1, 2), depth_multiplier=2, activation="relu"),
        L.Reshape((4, 9)),
        L.Flatten(data_format="channels_first"),
        L.BatchNormalization(),
    )
    model = chain(api, (4, 4, 2), *layers)
    subject = open_model(model, Request())
    sample = subject.sample(noise(model))
    nodes = [node for node in subject.read([sample]).nodes if not isinstance(node.op, Opaque)]
    result = subject.runner([tensor for node in nodes for tensor in (*node.inputs, node.output)])(sample)
    np.testing.assert_allclose(result.taps[nodes[-1].output], *result.outputs.values(), rtol=1e-5, atol=1e-6)
    for node in nodes:
        values = {tensor: result.taps[tensor] for tensor in node.inputs}
        alone = subject.region_runner(node.inputs, node.outputs)(values)
        np.testing.assert_array_equal(alone[node.output], result.taps[node.output])


def test_xla_variant_is_compiled_and_right_on_other_sizes(api):
    model = conv_net(api)
    subject = open_model(fold(model)[0], Request())
    (variant,) = subject.variants(subject.sample(noise(model)))
    compiled, x = variant.build().model, noise(model, size=7, batch=1)
    assert compiled.jit_compile
    assert not subject.model.jit_compile
    np.testing.assert_allclose(compiled.predict_on_batch(x), model(x), rtol=1e-4, atol=1e-5)


def test_result_predicts_with_xla_if_the_original_did(api):
    model = conv_net(api)
    model.compile(jit_compile=True)
    assert fold(model)[0].jit_compile


def test_tune_verifies_and_times_xla():
    model = conv_net(keras)
    _, report = fold(model, tune=True)
    assert next(trial for trial in report.trials if trial.name == "XLA").speedup


def test_model_deeper_than_the_recursion_limit_folds_and_reloads(tmp_path):
    L = keras.layers
    layers = [L.Dense(2), L.BatchNormalization(), *(L.Identity() for _ in range(sys.getrecursionlimit()))]
    with room_for(len(layers)):
        model = chain(keras, (2,), *layers)
    bnfold.save(fold(model)[0], tmp_path / "deep.keras")
    assert_same(model, bnfold.load(tmp_path / "deep.keras"))


def test_torch_back_end():
    """The back end is fixed at import, so the tests that do not depend on it run again in another process."""
    here = Path(__file__).parent
    files = [str(here / f"test_{name}.py") for name in ("topologies", "layers", "write", "custom", "bare_ops")]
    chosen = "not tf_keras and not virtual_batches and not namespace"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    run = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]
