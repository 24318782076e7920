"""Each op's reading, against TensorFlow's definition of the op and against what TensorFlow computes."""

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold.adapters.protocol import Request
from bnfold.adapters.tensorflow import open_model, translate
from bnfold.adapters.tensorflow.operations import definition
from bnfold.graph import Linear
from tests.adapters.tensorflow.graphs import assert_same, build, fold, kinds, noise_for, run, v1

raw = tf.raw_ops

# The order of inputs that the translators rely on.
INPUTS = {
    "BatchNormWithGlobalNormalization": "t m v beta gamma",
    "BatchToSpaceND": "input block_shape crops",
    "ClipByValue": "t clip_value_min clip_value_max",
    "Concat": "concat_dim values",
    "ConcatV2": "values axis",
    "Conv2DBackpropInput": "input_sizes filter out_backprop",
    "Conv3DBackpropInputV2": "input_sizes filter out_backprop",
    "FusedBatchNorm": "x scale offset mean variance",
    "FusedBatchNormV2": "x scale offset mean variance",
    "FusedBatchNormV3": "x scale offset mean variance",
    "GatherV2": "params indices axis",
    "PadV2": "input paddings constant_values",
    "Slice": "input begin size",
    "SpaceToBatchND": "input block_shape paddings",
    "Split": "split_dim value",
    "SplitV": "value size_splits split_dim",
    "StridedSlice": "input begin end strides",
}

# Attributes that change what an op computes are read; these others do not bear on a per-channel map.
ATTRIBUTES = {
    *("adj_x", "adj_y", "alpha", "batch_dims", "begin_mask", "data_format", "dilations", "ellipsis_mask", "end_mask"),
    *("epsilon", "explicit_paddings", "is_training", "keep_dims", "ksize", "new_axis_mask", "num_split", "padding"),
    *("scale_after_normalization", "shrink_axis_mask", "squeeze_dims", "strides", "transpose_a", "transpose_b"),
    "variance_epsilon",
}
HARMLESS = {
    *("N", "align_corners", "exponential_avg_factor", "grad_a", "grad_b", "grad_x", "grad_y", "half_pixel_centers"),
    *("message", "mode", "shape", "use_cudnn_on_gpu"),
}


@pytest.mark.parametrize(("kind", "names"), INPUTS.items())
def test_inputs_are_in_the_order_that_is_assumed(kind, names):
    assert [argument.name for argument in definition(kind).input_arg] == names.split()


def test_no_translated_op_has_an_attribute_that_was_not_considered():
    found = {attr.name for kind in translate.KINDS for attr in definition(kind).attr if attr.type != "type"}
    assert found == ATTRIBUTES | HARMLESS


def image(b):
    return b.sigmoid(b.input(4))


PASSES_ANY_MAP = {
    "average pool with padding": lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"),
    "bilinear resize": lambda x: tf.image.resize(x, (11, 5)),
    "bilinear resize by corners": lambda x: v1.image.resize_bilinear(x, (11, 5), align_corners=True),
    "mean that keeps its axes": lambda x: tf.reduce_mean(x, -2, keepdims=True),
    "symmetric pad": lambda x: tf.pad(x, [[0, 0], [2, 1], [0, 1], [0, 0]], "SYMMETRIC"),
    "slice of channels": lambda x: tf.slice(x, [0, 1, 0, 1], [-1, 4, -1, 2]),
    "slice with computed bounds": lambda x: tf.slice(x, [0, 0, 0, 0], [tf.shape(x)[0], 5, 8, 4]),
    "reversed channels": lambda x: x[..., ::-1],
    "strided channels": lambda x: x[:, 1:-1, :, -3::2],
    "gathered channels": lambda x: tf.gather(x, [3, 0, 0], axis=-1),
    "uneven split": lambda x: tf.split(x, [1, -1], -1)[1],
    "tile": lambda x: tf.tile(x, [1, 2, 1, 1]),
    "squeeze and expand": lambda x: tf.expand_dims(tf.squeeze(x[:, :1], -3), -2),
    "reshape": lambda x: tf.reshape(x, [-1, 4, 16, 4]),
    "channel shuffle": lambda x: tf.reshape(
        tf.transpose(tf.reshape(x, [-1, 8, 8, 2, 2]), (0, 1, 2, 4, 3)), [-1, 8, 8, 4]
    ),
    "old concat": lambda x: raw.Concat(concat_dim=3, values=[x, x]),
    "negation": lambda x: -x,
    "stop gradient": tf.stop_gradient,
    "checks": lambda x: tf.ensure_shape(tf.debugging.check_numerics(x, ""), [None, 8, 8, 4]),
}


@pytest.mark.parametrize("between", PASSES_ANY_MAP.values(), ids=PASSES_ANY_MAP)
def test_a_norm_folds_forward_across(between):
    fold(lambda b: b.conv(between(b.norm(image(b))), 3, 1))


STOPS_A_SHIFT = {
    "constant pad": lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=2.0),
    "pool along channels": lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
    "mean along channels": lambda x: tf.reduce_mean(x, 3, keepdims=True),
    "sum": lambda x: tf.reduce_sum(x, 1, keepdims=True),
    "slice at a computed channel": lambda x: tf.slice(x, [0, 0, 0, tf.shape(x)[0] % 2], [-1, -1, -1, 2]),
    "division of a constant": lambda x: 1 / (x * x + 1),
    "cast": lambda x: tf.cast(tf.cast(x, tf.float64), tf.float32),
    "depth to space": lambda x: tf.nn.depth_to_space(x, 2),
    "fake quantisation": lambda x: tf.quantization.fake_quant_with_min_max_args(x),
}


@pytest.mark.parametrize("between", STOPS_A_SHIFT.values(), ids=STOPS_A_SHIFT)
def test_a_norm_stays_before(between):
    fold(lambda b: b.conv(between(b.norm(image(b))), 3, 1), removed=0, kept=1)


def vector_norm(b, x, axis):
    shape = [-1] + [1] * (len(x.shape) - axis - 1)
    mean, variance, gamma, beta = (tf.reshape(part, shape) for part in b.statistics(x.shape[axis]))
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["MatMul", "BatchMatMul"])
@pytest.mark.parametrize("on_left", [False, True])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_a_square_product_takes_norms_on_both_sides(batch, on_left, flip_a, flip_b):
    def body(b):
        x, rank = v1.placeholder(tf.float32, (*batch, 4, 4), "x"), len(batch) + 2
        summed = rank - 2 + flip_b if on_left else rank - 1 - flip_a
        sides = (b.weight(4, 4), vector_norm(b, x, summed))
        y = tf.matmul(*(sides if on_left else sides[::-1]), transpose_a=flip_a, transpose_b=flip_b)
        return vector_norm(b, y, rank - 1 - on_left)

    fold(body, removed=2)


def test_a_norm_over_the_length_of_a_square_sequence_stays():
    fold(lambda b: vector_norm(b, tf.matmul(b.input(4, (4,)), b.weight(4, 4)), 1), removed=0, kept=1)


def test_a_3d_transposed_conv_takes_the_norm_after_it():
    def body(b):
        x = b.input(3, (2, 2, 2))
        return b.norm(tf.nn.conv3d_transpose(x, b.weight(2, 2, 2, 3, 3), (tf.shape(x)[0], 4, 4, 4, 3), 2))

    fold(body)


@pytest.mark.parametrize("size", [8, 9, None])
@pytest.mark.parametrize(
    "convolve",
    [
        tf.nn.atrous_conv2d,
        lambda x, w, rate, padding: tf.nn.depthwise_conv2d(x, w, [1] * 4, padding, dilations=[rate] * 2),
    ],
)
def test_a_dilated_conv_in_blocks_takes_the_norm_after_it(convolve, size):
    folded, _ = fold(lambda b: b.norm(convolve(b.input(3, (size, size)), b.weight(3, 3, 3, 2), 2, "SAME")))
    assert kinds(folded)["SpaceToBatchND"] == 1


def test_a_depthwise_conv_that_pads_itself_still_runs_under_grappler():
    fold(lambda b: b.relu(b.norm(b.conv(b.input(4), 4, stride=2, groups=4, pad=True, bias=False))))


@pytest.mark.parametrize(
    ("size", "stride", "taps", "pads"),
    [
        (8, 1, 3, (1, 1)),
        (8, 2, 3, (0, 1)),
        (9, 2, 3, (1, 1)),
        (8, 2, 2, (0, 0)),
        (8, 3, 4, (1, 1)),
        (None, 1, 4, (1, 2)),
    ],
)
def test_same_padding_is_read_as_tensorflow_applies_it(size, stride, taps, pads):
    def body(b):
        x, kernel = b.input(2, (size, size)), b.weight(taps, taps, 2, 2)
        padded = tf.pad(x, [(0, 0), pads, pads, (0, 0)])
        return tf.nn.conv2d(x, kernel, stride, "SAME"), tf.nn.conv2d(padded, kernel, stride, "VALID")

    graph_def = build(body)
    np.testing.assert_allclose(*run(graph_def, ["y0", "y1"], noise_for(graph_def)), atol=1e-5)
    same = next(node.op for node in open_model(graph_def, Request()).read([]).nodes if isinstance(node.op, Linear))
    assert same.window.pads == (pads, pads)
    assert (same.border is None) == (pads == (0, 0))


def test_a_strided_conv_on_unknown_sizes_may_pad():
    _, report = fold(
        lambda b: tf.nn.conv2d(b.norm(b.input(2, (None, None))), b.weight(2, 2, 2, 2), 2, "SAME"), removed=0, kept=1
    )
    assert "pads with zeros" in report.kept[0].reason


@pytest.mark.parametrize(
    "activation",
    [
        tf.nn.relu6,
        lambda x: tf.clip_by_value(x, -1, 1),
        lambda x: raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=2.0),
    ],
)
def test_a_clamp_gets_bounds_for_each_channel(activation):
    folded, _ = fold(lambda b: b.conv(activation(b.norm(image(b))), 3, 1), exhaustive=True)
    assert kinds(folded)["Maximum"]
    assert kinds(folded)["Minimum"]


def test_by_default_only_a_clamp_on_one_side_pays():
    fold(lambda b: b.conv(b.relu(b.norm(image(b), signs="positive")), 3, 1))
    fold(lambda b: b.conv(b.relu(b.norm(image(b))), 3, 1), removed=0, kept=1)


def test_a_scale_crosses_the_leaky_relu_of_tensorflow_1():
    def body(b):
        x = b.conv(b.input(3), 4)
        y = b.norm(x, signs="positive")
        return b.conv(tf.maximum(0.1 * y, y), 4, pad=True), b.conv(x, 2, 1)

    fold(body)


def test_a_kernel_that_is_computed_from_constants_folds():
    def body(b):
        kernel = b.weight(3, 3, 3, 4)
        unit = kernel * tf.math.rsqrt(tf.reduce_sum(tf.square(kernel), (0, 1, 2), keepdims=True))
        return b.norm(tf.nn.conv2d(b.input(3), unit, 1, "VALID"))

    fold(body)


def test_a_kernel_that_a_cast_truncates_is_not_taken_for_a_rounded_one():
    def body(b):
        kernel = tf.cast(raw.Cast(x=b.weight(3, 4), DstT=tf.bfloat16, Truncate=True), tf.float32)
        return b.norm(b.input(3, ()) @ kernel)

    fold(body, removed=0, kept=1)


def test_large_constants_of_every_sort_reach_the_verification():
    """They are fed to its session, if they can be."""

    def body(b):
        awaited, result = b.weight(10, 10), b.weight(10, 10)
        quantised = raw.Dequantize(
            input=tf.constant(np.arange(100).reshape(10, 10), tf.qint8), min_range=0, max_range=1
        )
        parsed = tf.strings.to_number(np.arange(100).reshape(10, 10).astype(str))
        with tf.control_dependencies([awaited]):
            x = b.input(10, ()) @ quantised @ parsed / 1e3
        x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.tanh(b.dense(x, 10))), (0, x))[1]
        return b.norm(b.dense(x, 10)), x @ result

    report = fold(body)[1]
    assert report.verification.inputs
    assert not any("as given" in note for note in report.notes)


def test_a_quantised_kernel_is_left_alone():
    def body(b):
        kernel = tf.quantization.fake_quant_with_min_max_args(b.weight(3, 3, 3, 4))
        return b.norm(tf.nn.conv2d(b.input(3), kernel, 1, "VALID", name="conv"))

    assert "conv is quantised" in fold(body, removed=0, kept=1)[1].kept[0].reason


def test_a_shared_kernel_is_copied_only_where_its_uses_differ():
    def body(b):
        x = b.input(3)
        return b.norm(b.conv(x, 4, name="conv")), b.conv(b.sigmoid(x), 4, name="conv")

    fold(body)


def test_parallel_branches_become_one_conv():
    def body(b):
        x = image(b)
        return b.norm(x) + b.norm(b.conv(x, 4, 1)) + b.norm(b.conv(x, 4, 3, pad=True))

    assert kinds(fold(body, removed=3)[0])["Conv2D"] == 1


def test_an_input_of_unknown_rank_needs_a_shape_or_a_sample():
    original = build(
        lambda b: b.hand_norm(
            tf.matmul(tf.ensure_shape(v1.placeholder(tf.float32, None, "x"), [None, 5]), b.weight(5, 4))
        )
    )
    with pytest.raises(bnfold.InputError, match=r"'x' has an unknown rank.*--shape.*--sample"):
        bnfold.fold(original)
    for folded, report in (bnfold.fold(original, shape=(2, 5)), bnfold.fold(original, np.ones((2, 5)))):
        assert len(report.removed) == 1
        assert folded.node[0].attr["shape"].shape.unknown_rank
        assert_same(original, folded, free={"x": np.ones((7, 5))})
