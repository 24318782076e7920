import numpy as np
import pytest

from tests.adapters.onnx.building import Net, assert_same, count, fold, noise


@pytest.mark.parametrize("opset", [7, 13])
@pytest.mark.parametrize("bias", [(), (1,), (5,), (1, 5), (1, 1)])
@pytest.mark.parametrize("flip", [0, 1])
def test_gemm_attributes_and_broadcast_biases_are_honoured(opset, bias, flip):
    net = Net(opset)
    kernel = net.random(5, 4) if flip else net.random(4, 5)
    y = net.op("Gemm", net.norm(net.input("n", 4)), kernel, net.random(*bias), alpha=0.3, beta=-2.0, transB=flip)
    fold(net.model(net.norm(y, 5)))


def test_gemm_with_beta_zero_ignores_its_bias():
    net = Net()
    fold(net.model(net.norm(net.op("Gemm", net.input("n", 4), net.random(4, 4), net.random(4), beta=0.0))))


def test_gemm_with_a_transposed_input_takes_channels_from_its_rows():
    net = Net()
    x = net.op("Transpose", net.norm(net.input(4, 4)))
    fold(net.model(net.op("Gemm", x, net.random(4, 4), transA=1)))
    net = Net()
    fold(net.model(net.op("Gemm", net.norm(net.input(4, 4)), net.random(4, 4), transA=1)), kept=1)


@pytest.mark.parametrize(("flip_weights", "flip_input"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_with_weights_on_the_left_folds(flip_weights, flip_input):
    net = Net()
    x = net.norm(net.input(4, 4))
    x = x if flip_input else net.op("Transpose", x)
    y = net.op("Gemm", net.random(4, 4), x, net.random(4, 1), transA=flip_weights, transB=flip_input)
    fold(net.model(net.norm(net.op("Transpose", y))))


@pytest.mark.parametrize("bias", [(4, 1), (4, 4)])
def test_gemm_with_a_bias_for_each_row_keeps_the_norm(bias):
    net = Net()
    y = net.op("Gemm", net.input(4, 4), net.random(4, 4), net.random(*bias))
    fold(net.model(net.norm(y)), kept=1, because="bias that varies")


def test_opset_6_gemm_with_a_whole_bias_is_made_to_broadcast():
    net = Net(6)
    fold(net.model(net.norm(net.op("Gemm", net.input(1, 4), net.random(4, 4), net.random(1, 4)))))


def test_matmul_and_its_separate_bias_stay_two_nodes():
    net = Net()
    y = net.op("Add", net.op("MatMul", net.input("n", 4), net.random(4, 4)), net.random(4))
    assert [node.op_type for node in fold(net.model(net.norm(y))).graph.node] == ["MatMul", "Add"]


def test_norm_over_the_length_is_not_folded_into_a_dense_layer_of_the_same_width():
    net = Net()
    fold(net.model(net.norm(net.op("MatMul", net.input("n", 4, 4), net.random(4, 4)))), kept=1)


def test_norm_between_transposes_folds_into_a_matmul():
    net = Net()
    y = net.op("Transpose", net.op("MatMul", net.input("n", "length", 4), net.random(4, 4)), perm=[0, 2, 1])
    fold(net.model(net.op("Transpose", net.norm(y), perm=[0, 2, 1])))


def test_matmul_with_weights_on_the_left_folds_both_ways():
    net = Net()
    fold(net.model(net.norm(net.op("MatMul", net.random(4, 4), net.norm(net.input("n", 4, 4))))))


@pytest.mark.parametrize(
    ("equation", "weights"),
    [
        ("nchw,oc->nohw", (4, 4)),
        ("nc...,co->no...", (4, 4)),
        ("nchw,wcoh->no", (4, 4, 4, 4)),
        ("nchw,kco->nokhw", (3, 4, 4)),
    ],
)
def test_einsum_folds_both_ways(equation, weights):
    net = Net()
    y = net.op("Einsum", net.norm(net.input("n", 4, 4, 4)), net.random(*weights), equation=equation)
    fold(net.model(net.norm(y)))


def test_einsum_with_a_batch_of_weights_is_left_alone():
    net = Net()
    y = net.op("Einsum", net.input("n", 4, 4), net.random(4, 4, 4), equation="nhc,hco->nho")
    fold(net.model(net.norm(y)), kept=1)


@pytest.mark.parametrize(("groups", "outputs"), [(1, 4), (2, 4), (2, 6), (4, 4), (4, 8)])
@pytest.mark.parametrize("bias", [False, True])
def test_grouped_transposed_conv_is_scaled_on_its_output_axis(groups, outputs, bias):
    net = Net()
    weights = [net.random(4, outputs // groups, 3, 3), *[net.random(outputs)] * bias]
    y = net.op("ConvTranspose", net.input("n", 4, 5, 5), *weights, group=groups, strides=[2, 2], output_padding=[1, 1])
    fold(net.model(net.norm(y, outputs)))


@pytest.mark.parametrize(
    ("size", "side", "attributes", "kept"),
    [
        (3, 8, {"auto_pad": "SAME_UPPER"}, 1),
        (3, "side", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, 1),
        (2, "side", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, 1),
        (2, 8, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, 0),
        (1, "side", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, 0),
        (3, 8, {"auto_pad": "VALID"}, 0),
        (1, 8, {"pads": [0, 0, 0, 1]}, 1),
    ],
)
def test_norm_before_a_conv_goes_only_if_the_conv_never_pads(size, side, attributes, kept):
    net = Net()
    y = net.conv(net.norm(net.input("n", 4, side, side)), size=size, **attributes)
    fold(net.model(y), kept=kept, because="pads with zeros")


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("side", "stride"), [(7, 2), (8, 2), ("side", 1)])
def test_branches_with_automatic_padding_merge(mode, side, stride):
    net = Net()
    x = net.input("n", 4, side, side)
    branches = [net.norm(net.conv(x, size=size, auto_pad=mode, strides=[stride] * 2)) for size in (1, 2, 4)]
    assert count(fold(net.model(net.op("Sum", *branches))), "Conv") == 1


@pytest.mark.parametrize(("side", "verified_at"), [(8, 8), ("side", 9)])
def test_automatic_padding_with_elements_to_spare_merges_with_nothing(side, verified_at):
    """At size 8 ONNX Runtime reads positions 1 and 5 for one conv, and 0 and 4 for the other. At 9 they agree."""
    net = Net()
    x = net.input("n", 4, side, side)
    branches = [net.norm(net.conv(x, size=1, strides=[4, 4], auto_pad=mode)) for mode in ("SAME_UPPER", "VALID")]
    model = net.model(net.op("Add", *branches))
    folded = fold(model, shape=(1, 4, verified_at, verified_at))
    assert_same(model, folded, noise(model, size=8))


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("bias", [False, True])
def test_recurrent_layer_absorbs_the_norm_before_it(op, gates, directions, bias):
    net = Net()
    x = net.op("Transpose", net.norm(net.input("n", 4, "length")), perm=[2, 0, 1])
    weights = [net.random(directions, gates * 5, size) for size in (4, 5)]
    weights += [net.random(directions, 2 * gates * 5)] * bias
    attributes = {"linear_before_reset": 1} if op == "GRU" else {}
    direction = "bidirectional" if directions == 2 else "reverse"
    state = net.op(op, x, *weights, outputs=["", "state"], hidden_size=5, direction=direction, **attributes)[1]
    fold(net.model(state))


def test_weight_norm_is_evaluated_and_goes_with_the_fold():
    net = Net()
    direction = net.constant(net.random(4, 4, 3, 3))
    kernel = net.op("Mul", net.random(4, 1, 1, 1), net.op("Div", direction, net.op("ReduceL2", direction, [1, 2, 3])))
    folded = fold(net.model(net.norm(net.op("Conv", net.input("n", 4, 8, 8), kernel))))
    assert [node.op_type for node in folded.graph.node] == ["Conv"]


def test_weights_behind_identity_and_cast_are_found():
    net = Net()
    kernel = net.op("Cast", net.constant(net.random(4, 4, 3, 3), dtype=np.float16), to=1)
    y = net.op("Conv", net.input("n", 4, 8, 8), net.op("Identity", kernel))
    fold(net.model(net.op("BatchNormalization", y, *(net.op("Identity", values) for values in net.statistics(4)))))


@pytest.mark.parametrize("stored_as_floats", [False, True])
def test_quantised_weights_are_not_edited(stored_as_floats):
    net = Net()
    zero = net.constant(0, dtype=np.int8)
    levels = net.constant(net.random(4, 4, 3, 3) * 100, dtype=np.int8)
    levels = net.op("QuantizeLinear", net.random(4, 4, 3, 3), 0.01, zero) if stored_as_floats else levels
    y = net.op("Conv", net.input("n", 4, 8, 8), net.op("DequantizeLinear", levels, 0.01, zero))
    fold(net.model(net.norm(y)), kept=1, because="is quantised")


@pytest.mark.parametrize("constants", ["initializers", "nodes"])
def test_shared_kernel_is_copied_only_for_uses_that_differ(constants):
    net = Net(constants=constants)
    x, kernel = net.input("n", 4, 8, 8), net.constant(net.random(4, 4, 3, 3), "kernel")
    statistics = [net.constant(values) for values in net.statistics(4)]
    convs = [net.op("Conv", net.op(op, x), kernel) for op in ("Sin", "Cos", "Tanh", "Abs")]
    agreeing = [net.op("BatchNormalization", conv, *statistics) for conv in convs[:2]]
    folded = fold(net.model(*agreeing, net.norm(convs[2]), convs[3]))
    first, second, third, untouched = (node.input[1] for node in folded.graph.node if node.op_type == "Conv")
    assert first == second != third
    assert untouched == "kernel"


def test_kernel_that_is_also_an_output_keeps_its_value():
    net = Net()
    kernel = net.constant(net.random(8, 4, 3, 3))
    fold(net.model(net.norm(net.op("Conv", net.input("n", 4, 8, 8), kernel), 8), kernel))


def test_kernel_tied_to_its_transpose_is_edited_for_each_use():
    net = Net()
    kernel = net.constant(net.random(4, 4))
    hidden = net.op("Tanh", net.norm(net.op("Gemm", net.input("n", 4), kernel)))
    fold(net.model(net.norm(net.op("Gemm", hidden, kernel, transB=1))))


@pytest.mark.parametrize(("strides", "kept"), [([1, 1], 0), ([1, 2], 1)])
def test_a_pointwise_transposed_conv_takes_a_shift_unless_it_leaves_gaps(strides, kept):
    net = Net()
    y = net.op("ConvTranspose", net.norm(net.input("n", 4, 5, 5)), net.random(4, 3, 1, 1), strides=strides)
    fold(net.model(y), kept=kept)
