"""Nodes for which onnx's shape inference gives another shape than ONNX Runtime computes."""

import numpy as np
import pytest
from onnx import helper

import bnfold
from bnfold.adapters.onnx.analysis import Analysis
from bnfold.adapters.onnx.flatten import flatten
from tests.adapters.onnx.building import Net, assert_same, count, noise, run

OVERHANG = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
SAME = {"auto_pad": "SAME_UPPER", "strides": [3, 3]}


def squeeze(net, x, *inputs, **attributes):
    return net.op("Squeeze", net.op("GlobalAveragePool", x), *inputs, **attributes)


def transposed(net, x, **attributes):
    return net.op("ConvTranspose", x, net.random(4, 4, 3, 3), **attributes)


# name: opsets, and the op on a tensor (2, 4, 5, 10).
SETTLED = {
    "max pool that overhangs": ((10, 17, 21, 22), lambda net, x: net.op("MaxPool", x, **OVERHANG)),
    "average that overhangs": ((10, 19, 22), lambda net, x: net.op("AveragePool", x, **OVERHANG)),
    "Lp pool that overhangs": ((18,), lambda net, x: net.op("LpPool", x, **OVERHANG)),
    "squeeze out of order": ((7, 10, 11), lambda net, x: squeeze(net, x, axes=[3, 2])),
    "unsqueeze from the end": ((7, 10, 11), lambda net, x: net.op("Unsqueeze", x, axes=[-1])),
    "concat from the end": ((7, 10, 11), lambda net, x: net.op("Concat", x, x, axis=-1)),
    "slice out of order": ((10, 11), lambda net, x: net.op("Slice", x, [1, 2], [4, 4], [3, 2])),
    "upsample by 1.4": ((7, 8), lambda net, x: net.op("Upsample", x, scales=[1.0, 1.0, 1.4, 1.4])),
    "resize by 1.4": ((13, 19), lambda net, x: net.op("Resize", x, "", [1, 1, 1.4, 1.4])),
    "resize of one axis": ((18,), lambda net, x: net.op("Resize", x, "", [1.4], axes=[-1])),
    "transposed conv that shrinks": ((7, 11, 22), lambda net, x: transposed(net, x, output_shape=[4, 8])),
}
DISPUTED = {
    "squeeze of no axes": ((13, 21), lambda net, x: squeeze(net, x, np.zeros(0, np.int64))),
    "slice backward without end": ((10, 13), lambda net, x: net.op("Slice", x, [-1], [2**63 - 1], [3], [-1])),
    "dilated pool": ((12, 22), lambda net, x: net.op("MaxPool", x, kernel_shape=[2, 2], dilations=[3, 3], **SAME)),
    "transposed conv padded twice": ((10, 22), lambda net, x: transposed(net, x, output_padding=[2, 2], **SAME)),
}


def undeclared(net, output):
    """`Net.model` would declare the shape that onnx infers."""
    return helper.make_model(net.graph(output), opset_imports=[helper.make_opsetid("", net.opset)], ir_version=10)


def computed_shape(opset, op):
    net = Net(opset)
    model = undeclared(net, op(net, net.input(2, 4, 5, 10)))
    return run(model, noise(model))[0].shape


@pytest.mark.parametrize("name", SETTLED | DISPUTED)
def test_each_size_is_the_one_that_is_computed_or_else_unknown(name):
    opsets, op = (SETTLED | DISPUTED)[name]
    for opset in opsets:
        net = Net(opset)
        y = op(net, net.input(2, 4, 5, 10))
        shape, computed = Analysis(flatten(undeclared(net, y))).values[y].shape, computed_shape(opset, op)
        if name in SETTLED:
            assert shape == computed
        elif shape is not None:
            assert all(size == real or isinstance(size, str) for size, real in zip(shape, computed, strict=True))


@pytest.mark.parametrize("name", SETTLED | DISPUTED)
def test_dense_layer_that_fits_the_computed_shape_is_accepted(name):
    opsets, op = (SETTLED | DISPUTED)[name]
    for opset in opsets:
        net = Net(opset)
        x = net.input(2, 4, 5, 10)
        # As PyTorch exports `view(batch, -1)`. Behind a Flatten, ONNX Runtime would itself refuse the model.
        target = net.op("Concat", net.op("Gather", net.op("Shape", x), [0]), [-1], axis=0)
        flat = net.op("Reshape", op(net, net.norm(x, signs="positive")), target)
        dense = net.op("MatMul", flat, net.random(np.prod(computed_shape(opset, op)[1:]), 3))
        model = undeclared(net, net.norm(dense, 3))
        folded, _ = bnfold.fold(model)
        assert count(folded) < 2
        assert_same(model, folded)
