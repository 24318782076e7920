import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests.adapters.onnx.building import Net, assert_same, count, fold


def test_missing_epsilon_is_the_default_of_the_spec():
    net = Net()
    gamma, beta, mean, _ = net.statistics(4)
    fold(net.model(net.op("BatchNormalization", net.conv(net.input("n", 4, 8, 8)), gamma, beta, mean, [1e-5] * 4)))


@pytest.mark.parametrize(
    ("opset", "attributes"), [(6, {"is_test": 0}), (9, {"outputs": 5}), (15, {"training_mode": 1, "outputs": 3})]
)
def test_norm_on_batch_statistics_is_kept(opset, attributes):
    net = Net(opset)
    y = net.norm(net.conv(net.input(2, 4, 8, 8)), **attributes)
    (kept,) = bnfold.inspect(net.model(y if isinstance(y, str) else y[0])).kept
    assert "each batch's own statistics" in kept.reason


def test_statistics_for_each_position_fold_into_a_dense_layer_but_not_a_conv():
    def per_position(net, x):
        return net.op("BatchNormalization", x, *(values.reshape(4, 2, 2) for values in net.statistics(16)), spatial=0)

    net = Net(7)
    fold(net.model(net.op("MatMul", net.op("Flatten", per_position(net, net.input("n", 4, 2, 2))), net.random(16, 3))))
    net = Net(7)
    fold(net.model(per_position(net, net.conv(net.input("n", 4, 4, 4)))), kept=1)


def test_float32_statistics_fold_into_a_float16_conv():
    net = Net(dtype=np.float16)
    statistics = [net.constant(values, dtype=np.float32) for values in net.statistics(4)]
    fold(net.model(net.op("BatchNormalization", net.conv(net.input("n", 4, 8, 8)), *statistics)), tolerance=1e-2)


def test_fold_that_would_overflow_float16_is_refused():
    net = Net(dtype=np.float16)
    x = net.op("Mul", net.op("Tanh", net.input("n", 4)), net.op("Tanh", net.input("n", 4)))
    y = net.op("Gemm", net.op("Sub", x, x), net.random(4, 4) * 1e3, net.random(4) * 1e-2)
    fold(net.model(net.op("BatchNormalization", y, [9.0] * 4, [1.0] * 4, [0.0] * 4, [1e-5] * 4)), kept=1)


def test_variances_from_denormal_to_huge_fold():
    net = Net()
    gamma, beta, mean, _ = net.statistics(4)
    y = net.conv(net.input("n", 4, 8, 8))
    fold(net.model(net.op("BatchNormalization", y, gamma, beta, mean, [6e-45, 1e-3, 1.0, 5e7])))


def test_norm_is_not_folded_across_a_cast():
    net = Net()
    y = net.op("Cast", net.op("Cast", net.conv(net.input("n", 4, 8, 8)), to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    fold(net.model(net.norm(y)), kept=1)


def test_constant_along_the_width_is_not_taken_for_a_per_channel_scale():
    net = Net()
    y = net.op("Add", net.op("Mul", net.conv(net.input("n", 4, 6, 6)), net.random(4)), net.random(4))
    model = net.model(y)
    folded, _ = bnfold.fold(model, exhaustive=True)
    assert count(folded, "Mul") == 1
    assert_same(model, folded)


def test_constant_that_enlarges_its_tensor_stays():
    net = Net()
    y = net.op("Mul", net.conv(net.input("n", 4, 6, 6), after=1), net.random(4, 1, 1))
    assert count(fold(net.model(net.conv(y, size=1))), "Mul") == 1


def test_subtraction_from_a_constant_and_negation_change_the_sign():
    net = Net()
    y = net.op("Neg", net.op("Sub", net.random(4, 1, 1), net.conv(net.input("n", 4, 6, 6))))
    assert len(fold(net.model(net.norm(y))).graph.node) == 1


def test_division_of_a_constant_is_no_affine_map():
    net = Net()
    fold(net.model(net.norm(net.op("Div", 2.0, net.conv(net.input("n", 4, 6, 6))))), kept=1)


def test_opset_6_broadcasts_from_the_given_axis():
    def build(opset, shape, **attributes):
        net = Net(opset)
        y = net.op("Mul", net.conv(net.input(2, 4, 6, 6)), net.random(*shape), **attributes)
        return net.model(net.op("Add", y, net.random(*shape), **attributes))

    folded, _ = bnfold.fold(build(6, [4], broadcast=1, axis=1))
    assert len(folded.graph.node) == 1
    assert_same(build(7, [4, 1, 1]), folded)


@pytest.mark.parametrize("op", ["Add", "Sub", "Sum", "Mean"])
def test_norm_folds_through_each_kind_of_sum(op):
    net = Net()
    x = net.input("n", 4, 6, 6)
    fold(net.model(net.norm(net.op(op, net.conv(x), net.conv(net.op("Sin", x))))))


def test_spelled_out_layer_norm_keeps_its_gamma_and_beta():
    net = Net(13)
    x = net.input("n", 4)
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    deviation = net.op("Sqrt", net.op("Add", net.op("ReduceMean", net.op("Pow", centred, 2.0), axes=[-1]), 1e-5))
    y = net.op("Add", net.op("Mul", net.op("Div", centred, deviation), net.random(4)), net.random(4))
    model = net.model(net.op("Gemm", y, net.random(4, 4)))
    assert fold(model) == model


def test_spelled_out_group_norm_keeps_its_gamma_and_beta():
    net = Net()
    x = net.input("n", 4, 6, 6)
    y = net.op("InstanceNormalization", net.op("Reshape", x, [0, 2, -1]), [1.0, 1.0], [0.0, 0.0])
    y = net.op("Add", net.op("Mul", net.op("Reshape", y, net.op("Shape", x)), net.random(4, 1, 1)), net.random(4, 1, 1))
    model = net.model(net.conv(y))
    assert fold(model) == model


def test_spelled_out_gelu_keeps_the_form_that_runtimes_fuse():
    net = Net()
    x = net.op("Gemm", net.input("n", 4), net.random(4, 4))
    gate = net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0)
    model = net.model(net.op("Gemm", net.op("Mul", net.op("Mul", x, gate), 0.5), net.random(4, 4)))
    assert fold(model) == model


ACTIVATIONS = {
    "clip by attributes": (9, lambda net, x: net.op("Clip", x, min=0.0, max=1.5)),
    "clip by inputs": (13, lambda net, x: net.op("Clip", x, -0.5, 1.5)),
    "clip open below": (13, lambda net, x: net.op("Clip", x, "", 1.5)),
    "clip open at the largest number": (9, lambda net, x: net.op("Clip", x, min=0.0, max=3.4028235e38)),
    "max": (13, lambda net, x: net.op("Max", net.random(4, 1, 1), x)),
    "min": (13, lambda net, x: net.op("Min", x, 0.5)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_form_of_clamp_takes_new_bounds(name):
    opset, activation = ACTIVATIONS[name]
    net = Net(opset)
    fold(net.model(net.conv(activation(net, net.norm(net.input("n", 4, 6, 6))))), exhaustive=True)


def test_clamp_is_not_rewritten_where_max_cannot_broadcast():
    net = Net(7)
    fold(net.model(net.conv(net.op("Relu", net.norm(net.input("n", 4, 6, 6))))), exhaustive=True, kept=1)


@pytest.mark.parametrize("op", ["PRelu", "LeakyRelu"])
def test_scale_passes_a_leaky_activation(op):
    net = Net()
    x = net.conv(net.input("n", 4, 6, 6))
    y = net.op(op, net.norm(x, signs="positive"), *[net.random(4, 1, 1)] * (op == "PRelu"))
    fold(net.model(net.conv(y, pads=[1] * 4), net.conv(x)))


def test_dropout_that_is_off_lets_a_norm_through_and_keeps_its_mask():
    net = Net()
    y, mask = net.op("Dropout", net.conv(net.input("n", 4, 6, 6)), 0.5, False, outputs=2)
    fold(net.model(net.norm(y), net.op("Cast", mask, to=TensorProto.FLOAT)))


@pytest.mark.parametrize("mode", ["on", "input"])
def test_dropout_that_may_be_on_stops_a_shift(mode):
    net = Net()
    x = net.conv(net.input("n", 4, 6, 6))
    training = True if mode == "on" else net.input(dtype=bool)
    y = net.norm(net.op("Dropout", net.norm(x, name="before"), 0.5, training), name="after")
    folded, report = bnfold.fold(net.model(y))
    assert [entry.name for entry in report.kept] == ["after"]
    assert report.verification.ok
    assert [attribute.name for node in folded.graph.node for attribute in node.attribute] == ["epsilon"]
