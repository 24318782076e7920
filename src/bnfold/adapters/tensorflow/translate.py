"""What each of TensorFlow's ops is to the planner. Whatever is not here is opaque."""

import itertools
from collections.abc import Callable

import numpy as np

from bnfold.adapters.tensorflow import norms
from bnfold.adapters.tensorflow.constants import IDENTITIES
from bnfold.adapters.tensorflow.handbuilt import ARITHMETIC
from bnfold.adapters.tensorflow.linear import LAYERS
from bnfold.adapters.tensorflow.operations import Operation
from bnfold.adapters.tensorflow.site import Reading, Surroundings, channel_axis, require
from bnfold.graph import Affine, Array, Clamp, Concat, Identity, Leaky, Mix, Op, Pad, Reshape, Select, Sum, Transpose

_SPLITS = ("Split", "SplitV")
_ONE, _ZERO, _INFINITY = np.ones(()), np.zeros(()), np.array(np.inf)


def translate(operation: Operation, around: Surroundings) -> list[Reading]:
    """One reading for each output that the planner sees. Raises `Unknown`."""
    require(operation.kind in KINDS)
    if operation.kind in _SPLITS:
        return _split(operation, around)
    if operation.kind in _UNARY:
        return [Reading(_UNARY[operation.kind](operation, around), operation.inputs[:1])]
    return [_OTHERS[operation.kind](operation, around)]


def _rank(operation: Operation, around: Surroundings) -> int:
    return len(around.shape(operation.inputs[0]))


def _arithmetic(operation: Operation, around: Surroundings) -> Reading:
    kind = operation.kind
    if not any(ref in around.constants for ref in operation.inputs):
        require(kind in ("Add", "AddV2", "Sub"))
        return Reading(Sum((1.0, -1.0 if kind == "Sub" else 1.0)), operation.inputs)
    data, fixed = around.operands(operation)
    value, is_first = around.value(fixed).astype(np.float64), data == operation.inputs[0]
    if kind in ("RealDiv", "Div"):
        require(is_first and value.all())
        with np.errstate(over="ignore"):
            affine = Affine(1 / value, _ZERO)
    elif kind == "Sub":
        affine = Affine(_ONE, -value) if is_first else Affine(-_ONE, value)
    else:
        affine = Affine(value, _ZERO) if kind == "Mul" else Affine(_ONE, value)
    return Reading(affine, (data,))


def _bias(operation: Operation, around: Surroundings) -> Op:
    rank = _rank(operation, around)
    axis = channel_axis(operation, rank) if operation.kind == "BiasAdd" else rank - 1
    return Affine(_ONE, around.value(operation.inputs[1]).astype(np.float64).reshape(-1, *[1] * (rank - axis - 1)))


def _sum(operation: Operation, around: Surroundings) -> Reading:
    return Reading(Sum((1.0,) * len(operation.inputs)), operation.inputs)


def _bound(operation: Operation, around: Surroundings) -> Reading:
    data, fixed = around.operands(operation)
    value = around.value(fixed).astype(np.float64)
    require(not np.isnan(value).any())
    return Reading(Clamp(value, _INFINITY) if operation.kind == "Maximum" else Clamp(-_INFINITY, value), (data,))


def _clip(operation: Operation, around: Surroundings) -> Op:
    low, high = (around.constants.scalar(ref) for ref in operation.inputs[1:])
    require(low is not None and high is not None and low <= high)
    return Clamp.between(low, high)


def _concat(operation: Operation, around: Surroundings) -> Reading:
    inputs = operation.inputs
    axis, parts = (inputs[0], inputs[1:]) if operation.kind == "Concat" else (inputs[-1], inputs[:-1])
    return Reading(Concat(*around.axes(axis, len(around.shape(parts[0])))), parts)


def _squeeze(operation: Operation, around: Surroundings) -> Op:
    shape = around.shape(operation.inputs[0])
    require(shape and (operation["squeeze_dims"] or None not in shape))
    axes = [axis % len(shape) for axis in operation["squeeze_dims"]]
    return Reshape.squeezing(shape, axes or [axis for axis, size in enumerate(shape) if size == 1])


def _expand(operation: Operation, around: Surroundings) -> Op:
    shape = around.shape(operation.inputs[0])
    return Reshape.unsqueezing(shape, around.axes(operation.inputs[1], len(shape) + 1))


def _pool(operation: Operation, around: Surroundings) -> Op:
    """TensorFlow's average leaves the padding out of its count, so its weights always sum to 1."""
    sizes, strides = operation["ksize"], operation["strides"]
    require(len(sizes) == len(strides) == _rank(operation, around) and operation["padding"] != b"EXPLICIT")
    axes = tuple(axis for axis, steps in enumerate(zip(sizes, strides, strict=True)) if steps != (1, 1))
    return Mix(axes, maximum=operation.kind.startswith("Max"))


def _reduction(operation: Operation, around: Surroundings) -> Op:
    axes = tuple(sorted(set(around.axes(operation.inputs[1], _rank(operation, around)))))
    uneven = "is a sum" if operation.kind == "Sum" else None
    return Mix(axes, operation.kind == "Max", uneven, drops_axes=not operation["keep_dims"])


def _blocks(operation: Operation, around: Surroundings) -> Op:
    """The two ends of a dilated conv only move positions between the batch axis and space."""
    before, after = around.shape(operation.inputs[0]), around.shape(operation.output)
    widths = around.constants.get(operation.inputs[2])
    blocks = enumerate(around.integers(operation.inputs[1]), 1)
    axes = [axis for axis, block in blocks if block > 1 or before[axis] is None or before[axis] != after[axis]]
    may_pad = operation.kind == "SpaceToBatchND" and (widths is None or widths.any())
    return Mix((0, *axes), uneven="pads with zeros" if may_pad else None)


def _tile(operation: Operation, around: Surroundings) -> Op:
    return Mix(tuple(axis for axis, times in enumerate(around.integers(operation.inputs[1])) if times != 1))


def _pad(operation: Operation, around: Surroundings) -> Op:
    require(operation.kind != "PadV2" or around.constants.scalar(operation.inputs[2]) == 0)
    widths = around.integers(operation.inputs[1])
    return Pad(tuple(zip(widths[::2], widths[1::2], strict=True)), zeros=operation.kind != "MirrorPad")


def _crop(operation: Operation, around: Surroundings) -> Op:
    """A slice whose bounds are computed: an axis whose size is known to stay is whole."""
    before, after = around.shape(operation.inputs[0]), around.shape(operation.output)
    return Mix(tuple(axis for axis, size in enumerate(before) if size is None or size != after[axis]))


def _slice(operation: Operation, around: Surroundings) -> Op:
    if not all(ref in around.constants for ref in operation.inputs[1:]):
        return _crop(operation, around)
    spans = enumerate(zip(*map(around.integers, operation.inputs[1:]), strict=True))
    return Select(
        {
            axis: slice(start, None if size < 0 else start + size)
            for axis, (start, size) in spans
            if (start, size) != (0, -1)
        }
    )


def _strided_slice(operation: Operation, around: Surroundings) -> Op:
    require(not (operation["new_axis_mask"] or operation["shrink_axis_mask"]))
    steps = around.integers(operation.inputs[3])
    if not all(ref in around.constants for ref in operation.inputs[1:]):
        require(set(steps) == {1})
        return _crop(operation, around)
    starts, stops = map(around.integers, operation.inputs[1:3])
    picks: dict[int, slice | Array] = {}
    skipped = 0
    for index, step in enumerate(steps):
        start = None if operation["begin_mask"] >> index & 1 else starts[index]
        stop = None if operation["end_mask"] >> index & 1 else stops[index]
        if operation["ellipsis_mask"] >> index & 1:
            skipped = _rank(operation, around) - len(steps)
        elif (start, stop, step) != (None, None, 1):
            picks[index + skipped] = slice(start, stop, step)
    return Select(picks)


def _gather(operation: Operation, around: Surroundings) -> Op:
    indices, shape = around.value(operation.inputs[1]), around.shape(operation.inputs[0])
    require(indices.ndim == 1 and indices.size and not operation["batch_dims"])
    [axis] = around.axes(operation.inputs[2], len(shape))
    size = shape[axis]
    require(indices.min() >= 0 and (not isinstance(size, int) or indices.max() < size))
    return Select({axis: indices})


def _split(operation: Operation, around: Surroundings) -> list[Reading]:
    inputs = operation.inputs
    axis_ref, data = inputs if operation.kind == "Split" else (inputs[2], inputs[0])
    [axis] = around.axes(axis_ref, len(around.shape(data)))
    sizes = [around.shape(operation.output._replace(port=port))[axis] for port in range(operation["num_split"])]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) < len(sizes):
        return [Reading(Mix((axis,)), (data,)) for _ in sizes]
    edges = itertools.pairwise(itertools.accumulate(known, initial=0))
    return [Reading(Select({axis: slice(start, stop)}), (data,)) for start, stop in edges]


_UNARY: dict[str, Callable[[Operation, Surroundings], Op]] = {
    **dict.fromkeys((*IDENTITIES, "EnsureShape", "CheckNumerics"), lambda op, around: Identity()),
    **dict.fromkeys(("BiasAdd", "BiasAddV1"), _bias),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"), _pool),
    **dict.fromkeys(("Mean", "Sum", "Max"), _reduction),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), lambda op, around: Mix((1, 2))),
    **dict.fromkeys(("SpaceToBatchND", "BatchToSpaceND"), _blocks),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    "ClipByValue": _clip,
    "ExpandDims": _expand,
    "GatherV2": _gather,
    "LeakyRelu": lambda op, around: Leaky(np.array(op["alpha"])),
    "Neg": lambda op, around: Affine(-_ONE, _ZERO),
    "Relu": lambda op, around: Clamp.between(0, np.inf),
    "Relu6": lambda op, around: Clamp.between(0, 6),
    "Reshape": lambda op, around: Reshape(around.shape(op.inputs[0]), around.shape(op.output)),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda op, around: Transpose(around.axes(op.inputs[1], _rank(op, around))),
}
_OTHERS: dict[str, Callable[[Operation, Surroundings], Reading]] = {
    **LAYERS,
    **dict.fromkeys((*norms.FUSED, norms.GLOBAL), norms.native),
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Maximum", "Minimum"), _bound),
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    "AddN": _sum,
}
KINDS = frozenset({*_SPLITS, *_UNARY, *_OTHERS})
