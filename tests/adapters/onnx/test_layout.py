import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.adapters.onnx.building import Net, assert_same, fold, noise

OPSETS = range(6, min(onnx.defs.onnx_opset_version(), 25) + 1)
WINDOW = {"kernel_shape": [3, 3]}


def with_parameters(net, op, x, since, attributes=None, **parameters):
    """Parameters are attributes before opset `since`, and inputs from then on."""
    if net.opset < since:
        return net.op(op, x, **parameters, **attributes or {})
    return net.op(op, x, *parameters.values(), **attributes or {})


def resize(net, x, scales, **attributes):
    if net.opset < 10:
        return with_parameters(net, "Upsample", x, 9, attributes, scales=scales)
    return net.op("Resize", x, *[np.zeros(0)] * (net.opset > 10), scales, **attributes)


def split(net, x):
    if net.opset < 13:
        return net.op("Split", x, outputs=2, axis=1, split=[1, 3])
    return net.op("Split", x, [1, 3], outputs=2, axis=1)


def pad(net, x, pads, mode="constant", **value):
    return with_parameters(net, "Pad", x, 11, {"mode": mode}, pads=pads, **value)


def reduce(net, op, x, axes, keepdims=1):
    return with_parameters(net, op, x, 13 if op == "ReduceSum" else 18, {"keepdims": keepdims}, axes=axes)


def squeeze_and_back(net, x):
    wide = with_parameters(net, "Unsqueeze", x, 13, axes=[1, 4])
    return with_parameters(net, "Squeeze", wide, 13, axes=[1, 4])


def shuffle(net, x):
    groups = net.op("Transpose", net.op("Reshape", x, [0, 2, 2, 4, 4]), perm=[0, 2, 1, 3, 4])
    return net.op("Reshape", groups, [0, -1, 4, 4])


# name: first opset, channels after, norms kept, and the op on a tensor (2, 4, 4, 4).
CASES = {
    "shuffle": (6, 4, 0, shuffle),
    "squeeze": (6, 4, 0, squeeze_and_back),
    "swap with the channels": (6, 4, 1, lambda net, x: net.op("Transpose", x, perm=[0, 2, 1, 3])),
    "reverse all axes twice": (6, 4, 0, lambda net, x: net.op("Transpose", net.op("Transpose", x))),
    "split and swap": (6, 4, 0, lambda net, x: net.op("Concat", *reversed(split(net, x)), axis=1)),
    "slice": (6, 2, 0, lambda net, x: with_parameters(net, "Slice", x, 10, starts=[-3, 1], ends=[3, 99], axes=[1, 2])),
    "slice without axes": (6, 3, 0, lambda net, x: with_parameters(net, "Slice", x, 10, starts=[0, 1], ends=[2, 9])),
    "slice backward": (10, 2, 0, lambda net, x: net.op("Slice", x, [-1], [-(2**63)], [1], [-2])),
    "gather": (11, 3, 0, lambda net, x: net.op("Gather", x, [-1, 0, 2], axis=-3)),
    "gather one row": (6, 4, 0, lambda net, x: net.op("Gather", x, 1, axis=2)),
    "gather one channel": (6, 4, 1, lambda net, x: net.op("Gather", x, 1, axis=1)),
    "tile in space": (6, 4, 0, lambda net, x: net.op("Tile", x, [1, 1, 2, 3])),
    "tile of the channels": (6, 8, 1, lambda net, x: net.op("Tile", x, [1, 2, 1, 1])),
    "expand": (8, 4, 0, lambda net, x: net.op("Expand", net.op("GlobalAveragePool", x), [4, 3, 3])),
    "cast to the same type": (6, 4, 0, lambda net, x: net.op("Cast", x, to=TensorProto.FLOAT)),
    "padded max pool": (6, 4, 0, lambda net, x: net.op("MaxPool", x, pads=[1] * 4, **WINDOW)),
    "padded average pool": (6, 4, 0, lambda net, x: net.op("AveragePool", x, pads=[1] * 4, **WINDOW)),
    "global max pool": (6, 4, 0, lambda net, x: net.op("GlobalMaxPool", x)),
    "mean over space": (6, 4, 0, lambda net, x: reduce(net, "ReduceMean", x, [2, 3], keepdims=0)),
    "mean over channels": (6, 4, 1, lambda net, x: reduce(net, "ReduceMean", x, [1], keepdims=0)),
    "max over space": (6, 4, 0, lambda net, x: reduce(net, "ReduceMax", x, [3])),
    "sum over space": (6, 4, 1, lambda net, x: reduce(net, "ReduceSum", x, [3])),
    "sum over no axes": (13, 4, 0, lambda net, x: net.op("ReduceSum", x, noop_with_empty_axes=1)),
    "linear resize": (7, 4, 0, lambda net, x: resize(net, x, [1.0, 1.0, 2.0, 1.5], mode="linear")),
    "cubic resize": (11, 4, 0, lambda net, x: resize(net, x, [1.0, 1.0, 2.0, 0.5], mode="cubic")),
    "resize of the channels": (7, 8, 1, lambda net, x: resize(net, x, [1.0, 2.0, 1.0, 1.0])),
    "resize by sizes": (13, 4, 0, lambda net, x: net.op("Resize", x, "", "", [2, 4, 7, 5])),
    "resize of some axes": (18, 4, 0, lambda net, x: net.op("Resize", x, "", "", [7, 5], axes=[3, 2])),
    "edge pad": (6, 4, 0, lambda net, x: pad(net, x, [0, 0, 1, 2, 0, 0, 0, 1], "edge")),
    "wrap pad": (19, 4, 0, lambda net, x: net.op("Pad", x, [1, 2], "", [-1], mode="wrap")),
    "pad of no axes": (18, 4, 0, lambda net, x: net.op("Pad", x, np.zeros(0, np.int64), "", np.zeros(0, np.int64))),
    "pad that crops": (6, 4, 0, lambda net, x: pad(net, x, [0, 0, -1, 0, 0, 0, 0, -1])),
    "zero pad": (6, 4, 1, lambda net, x: pad(net, x, [0, 0, 1, 1] * 2)),
    "pad with a value": (6, 4, 1, lambda net, x: pad(net, x, [0, 0, 1, 1] * 2, value=2.0)),
    "average that counts padding": (
        7,
        4,
        1,
        lambda net, x: net.op("AveragePool", x, auto_pad="SAME_UPPER", count_include_pad=1, **WINDOW),
    ),
    "resize that extrapolates": (
        13,
        4,
        1,
        lambda net, x: net.op(
            "Resize",
            x,
            [0.0, 0, -0.5, 0, 1, 1, 1.5, 1],
            "",
            [2, 4, 6, 6],
            mode="linear",
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_op_is_read_right_in_every_opset(name):
    since, channels, kept, op = CASES[name]
    for opset in OPSETS[OPSETS.index(since) :]:
        net = Net(opset)
        y = op(net, net.conv(net.input(2, 4, 6, 6)))
        fold(net.model(net.norm(y, channels, signs="positive")), kept=kept)


@pytest.mark.parametrize(
    ("attributes", "kept"),
    [({}, 0), ({"nearest_mode": "round_prefer_floor"}, 0), ({"nearest_mode": "ceil"}, 1), ({"mode": "linear"}, 1)],
)
def test_resize_shifted_by_half_a_pixel_keeps_its_channels_apart_only_if_it_rounds_down(attributes, kept):
    net = Net(11)
    x = net.conv(net.input(2, 4, 6, 6))
    y = resize(net, x, [1.0, 1.0, 2.0, 2.0], coordinate_transformation_mode="tf_half_pixel_for_nn", **attributes)
    fold(net.model(net.norm(y)), kept=kept)


def test_max_pool_whose_indices_are_used_stops_a_fold():
    net = Net()
    y, indices = net.op("MaxPool", net.conv(net.input("n", 4, 6, 6)), outputs=2, **WINDOW)
    fold(net.model(net.norm(y, signs="positive"), net.op("Cast", indices, to=TensorProto.FLOAT)), kept=1)


def size_of(net, x, axis):
    return net.op("Unsqueeze", net.op("Gather", net.op("Shape", x), axis), [0])


def test_flatten_by_the_dynamic_batch_size_is_understood():
    net = Net()
    x = net.norm(net.input("n", 4, 2, 2))
    flat = net.op("Reshape", x, net.op("Concat", size_of(net, x, 0), [-1], axis=0))
    fold(net.model(net.op("Gemm", flat, net.random(16, 3))))


def test_reshape_of_dynamic_space_keeps_the_channels_apart():
    net = Net()
    x = net.conv(net.input("n", 4, "height", "width"), size=1)
    target = net.op("Concat", size_of(net, x, 0), size_of(net, x, 1), [-1], axis=0)
    fold(net.model(net.norm(net.op("Reshape", x, target))))


def test_sizes_that_merely_share_a_name_are_not_taken_for_equal():
    net = Net()
    x = net.conv(net.input("?", 4, "?", 1), size=1)
    model = net.model(net.norm(net.op("Reshape", x, net.op("Concat", size_of(net, x, 2), [4, -1], axis=0))))
    arrays = {name: np.resize(array, (2, 4, 3, 1)) for name, array in noise(model).items()}
    assert_same(model, fold(model, kept=1), arrays)


def test_resize_to_another_tensor_s_size_is_understood():
    net = Net()
    x, other = net.conv(net.input("n", 4, 6, 6)), net.input("n", 1, "height", "width")
    sizes = net.op("Concat", net.op("Shape", x, end=2), net.op("Shape", other, start=2), axis=0)
    fold(net.model(net.norm(net.op("Resize", x, "", "", sizes, mode="linear"))))


def test_pads_computed_as_pytorch_exports_them_are_evaluated():
    net = Net()
    zeros = net.op("ConstantOfShape", [4], value=onnx.numpy_helper.from_array(np.zeros(1, np.int64)))
    pairs = net.op("Reshape", net.op("Concat", [1, 1, 2, 2], zeros, axis=0), [-1, 2])
    pads = net.op("Reshape", net.op("Transpose", net.op("Slice", pairs, [-1], [-(2**63) + 1], [0], [-1])), [-1])
    fold(net.model(net.conv(net.op("Pad", net.norm(net.input("n", 4, 6, 6)), pads, mode="reflect"))))


def test_branch_whose_shape_is_read_can_still_be_merged():
    net = Net()
    x = net.input("n", 4, 6, 6)
    small = net.norm(net.conv(x, size=1))
    y = net.op("Add", net.norm(net.conv(x, pads=[1] * 4)), small)
    fold(net.model(net.op("Reshape", y, net.op("Shape", small))))


@pytest.mark.parametrize("sizes", [(2, 4, 4), ("n", "h", "w")])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_a_norm_passes_back_through_depth_to_space(mode, sizes):
    net = Net()
    y = net.conv(net.input(sizes[0], 4, *sizes[1:]), after=12)
    fold(net.model(net.norm(net.op("DepthToSpace", y, blocksize=2, mode=mode), 3)))


@pytest.mark.parametrize("sizes", [(2, 4, 4), ("n", "h", "w")])
def test_a_norm_passes_on_through_space_to_depth(sizes):
    net = Net()
    y = net.op("SpaceToDepth", net.norm(net.input(sizes[0], 2, *sizes[1:]), 2), blocksize=3 if "n" in sizes else 2)
    fold(net.model(net.conv(y, 18 if "n" in sizes else 8, size=1)))


def test_a_norm_that_differs_within_a_block_stays():
    net = Net()
    y = net.op("SpaceToDepth", net.conv(net.input(2, 4, 6, 6)), blocksize=2)
    fold(net.model(net.norm(y, 16)), kept=1)
