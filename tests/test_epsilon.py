import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from onnx import numpy_helper, parser

import bnfold
from tests.topologies import random_statistics

RNG = np.random.default_rng(0)
X = RNG.normal(0, 1, (4, 8)).astype(np.float32)
LAYERS = [(RNG.normal(0, 0.3, (8, 8)).astype(np.float32), *random_statistics(RNG, 8)) for _ in range(2)]


def recorded(*epsilons):
    x = X.astype(float)
    for (kernel, mean, variance, gamma, beta), epsilon in zip(LAYERS, epsilons * 2, strict=False):
        x = np.maximum((x @ kernel - mean) / np.sqrt(variance.astype(float) + epsilon) * gamma + beta, 0)
    return x.astype(np.float32)


def in_onnx(epsilon, last="Identity(r1)", layers=LAYERS):
    body = "".join(
        f"a{i} = MatMul({x}, k{i}) n{i} = BatchNormalization<epsilon={epsilon:e}>(a{i}, g{i}, b{i}, m{i}, v{i}) "
        f"r{i} = Relu(n{i}) "
        for i, x in enumerate(["x", "r0"])
    )
    header = '<ir_version: 10, opset_import: ["": 17]> net (float[N, 8] x) => (float[N, 8] y)'
    model = parser.parse_model(f"{header} {{ {body} y = {last} }}")
    for i, arrays in enumerate(layers):
        model.graph.initializer.extend(
            map(numpy_helper.from_array, arrays, (f"{name}{i}" for name in "kmvgb"), strict=True)
        )
    return model


def in_torch(epsilon):
    model = torch.nn.Sequential()
    for kernel, *vectors in LAYERS:
        dense, norm = torch.nn.Linear(8, 8, bias=False), torch.nn.BatchNorm1d(8, epsilon)
        tensors = (dense.weight, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        for tensor, values in zip(tensors, (kernel.T, *vectors), strict=True):
            tensor.data.copy_(torch.from_numpy(values))
        model.extend([dense, norm, torch.nn.ReLU()])
    return model.eval()


def in_keras(epsilon):
    model = keras.Sequential([keras.Input((8,))])
    for _ in LAYERS:
        model.add(keras.layers.Dense(8, use_bias=False))
        model.add(keras.layers.BatchNormalization(epsilon=epsilon))
        model.add(keras.layers.ReLU())
    model.set_weights([arrays[at] for arrays in LAYERS for at in (0, 3, 4, 1, 2)])
    return model


def in_tensorflow(epsilon):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (None, 8), "x")
        for kernel, *vectors in LAYERS:
            mean, variance, gamma, beta = map(tf.constant, vectors)
            x = tf.nn.relu(tf.nn.batch_normalization(x @ kernel, mean, variance, beta, gamma, epsilon))
    return graph.as_graph_def()


every_framework = pytest.mark.parametrize("build", [in_onnx, in_torch, in_keras, in_tensorflow])


def example(build):
    return torch.from_numpy(X) if build is in_torch else X


@every_framework
@pytest.mark.parametrize(("ported", "trained"), [(1e-5, 1e-3), (1e-3, 2e-5)])
def test_the_lost_epsilon_is_found(build, ported, trained):
    assert bnfold.find_epsilon(build(ported), example(build), recorded(trained)) == trained


@pytest.mark.parametrize("trained", [1e-5, 1e-6, 3e-4, 1.5e-3, 0.0123, 0.05, 0.5])
def test_any_value_is_found_to_its_digits(trained):
    assert bnfold.find_epsilon(in_onnx(1e-5), X, {"y": recorded(trained)}) == trained


def test_no_epsilon_at_all_comes_out_negligible():
    assert bnfold.find_epsilon(in_onnx(1e-3), X, recorded(0)) <= 1e-8


def test_a_torch_output_may_be_given_as_it_comes():
    x = torch.from_numpy(X)
    assert bnfold.find_epsilon(in_torch(1e-5), x, in_torch(1e-3)(x)) == 1e-3


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        (recorded(1e-3, 1e-2), "no single epsilon"),
        (recorded(1e-3) * 1.001, "no single epsilon"),
        (recorded(1e-3)[:2], r"shapes \[\(2, 8\)\], but the model gives y \(4, 8\)"),
        (recorded(1e-3) * np.nan, "no finite"),
    ],
)
def test_an_output_that_no_value_explains_is_refused(expected, words):
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.find_epsilon(in_onnx(1e-5), X, expected)


def test_an_output_that_ignores_epsilon_gives_no_guess():
    with pytest.raises(bnfold.InputError, match="hardly depends"):
        bnfold.find_epsilon(in_onnx(1e-5, "Sign(r1)"), X, np.sign(recorded(1e-5)))


def test_a_folded_model_is_refused():
    with pytest.raises(bnfold.InputError, match="before folding"):
        bnfold.find_epsilon(bnfold.fold(in_onnx(1e-5))[0], X, recorded(1e-3))


@every_framework
def test_verify_names_the_epsilon_of_a_wrong_fold(build):
    wrong, _ = bnfold.fold(build(1e-5), example(build))
    verification = bnfold.verify(build(1e-3), wrong, *([example(build)] if build is in_torch else []))
    assert not verification.ok and verification.epsilon == 1e-5
    assert "with 1e-05 in place of 0.001" in str(verification)


def test_verify_does_not_blame_epsilon_for_another_fault():
    verification = bnfold.verify(in_onnx(1e-3), in_onnx(1e-3, layers=LAYERS[::-1]))
    assert not verification.ok and verification.epsilon is None and "psilon" not in str(verification)


def test_a_search_that_fails_leaves_the_verdict(monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr("bnfold.epsilon.with_epsilon", exhausted)
    verification = bnfold.verify(in_onnx(1e-3), in_onnx(1e-5))
    assert not verification.ok and verification.epsilon is None


def test_verify_names_the_epsilon_when_the_candidate_has_lost_a_fed_input():
    def scaled(epsilon):
        with tf.Graph().as_default() as graph:
            inner = in_tensorflow(epsilon)
            [y] = tf.import_graph_def(inner, return_elements=[f"{inner.node[-1].name}:0"], name="")
            tf.multiply(y, tf.compat.v1.placeholder(tf.float32, (), "gain"), "y")
        return graph.as_graph_def()

    wrong, _ = bnfold.fold(scaled(1e-5), feed={"gain": 2})
    assert bnfold.verify(scaled(1e-3), wrong, feed={"gain": 2}).epsilon == 1e-5


@pytest.mark.parametrize(("wrong", "found"), [(1e-5, 1e-5), (0.02, None)])
def test_verify_tries_only_the_common_values_once_its_time_is_up(monkeypatch, wrong, found):
    assert bnfold.verify(in_onnx(1e-3), in_onnx(wrong)).epsilon == wrong
    monkeypatch.setattr("bnfold.epsilon._BLAME_SECONDS", -1)
    assert bnfold.verify(in_onnx(1e-3), in_onnx(wrong)).epsilon == found
