"""Ops that move, pick, pool or pad values."""

from collections.abc import Callable, Iterable

import numpy as np

from bnfold.adapters.onnx import constants, windows
from bnfold.adapters.onnx.step import Reading, Step, Unknown
from bnfold.graph import Concat, Identity, Mix, Pad, Reshape, Select, Shape, Transpose

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
PIXEL_SHUFFLES = ("DepthToSpace", "SpaceToDepth")


def reshape(step: Step, after: Shape) -> Reading:
    return Reading(Reshape(step.shape(), after))


def split(step: Step, shapes: Iterable[Shape]) -> list[Reading]:
    """One reading for each output."""
    axis, start, readings = step.axis(), 0, []
    for shape in shapes:
        size = shape[axis]
        if not isinstance(size, int):
            return [Reading(Mix((axis,)))] * len(step.node.output)
        readings.append(Reading(Select({axis: slice(start, start + size)})))
        start += size
    return readings


def pixel_shuffle(step: Step, after: Shape) -> list[tuple[Reading, Shape]]:
    """DepthToSpace or SpaceToDepth as the reshape, transpose and reshape that define it, each with its result."""
    before, block = step.shape(), step.attributes["blocksize"]
    deep = before if step.op == "DepthToSpace" else after
    if len(deep) != 4 or not isinstance(deep[1], int):
        raise Unknown
    batch, channels, height, width = deep[0], deep[1] // block**2, *deep[2:]
    wide: Shape = (batch, channels, height, block, width, block)
    order: tuple[int, ...]
    if step.attributes.get("mode") == b"CRD":
        order, narrow = (0, 1, 4, 2, 5, 3), (batch, channels, block, block, height, width)
    else:
        order, narrow = (0, 3, 4, 1, 5, 2), (batch, block, block, channels, height, width)
    first: Shape = narrow
    second = wide
    if step.op == "SpaceToDepth":
        first, second, order = wide, narrow, tuple(np.argsort(order).tolist())
    readings = Reading(Reshape(before, first)), Reading(Transpose(order)), Reading(Reshape(second, after))
    return list(zip(readings, (first, second, after), strict=True))


def _repeat(step: Step) -> Reading:
    """Tile and Expand: each output is a copy of an input from elsewhere along the axes that grow."""
    shape, counts = step.shape(), step.contents(1).ravel().tolist()
    if len(counts) > len(shape) or (step.op == "Tile" and len(counts) < len(shape)):
        raise Unknown
    pairs = enumerate(counts, len(shape) - len(counts))
    grown = (axis for axis, count in pairs if count != 1 and (step.op == "Tile" or count != shape[axis]))
    return Reading(Mix(tuple(grown)))


def _transpose(step: Step) -> Reading:
    rank = len(step.shape())
    order = tuple(step.attributes.get("perm") or reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} is no order of {rank} axes")
    return Reading(Transpose(order))


def _concat(step: Step) -> Reading:
    positions = tuple(range(len(step.inputs)))
    if any(step.is_constant(position) for position in positions):
        raise Unknown
    return Reading(Concat(step.axis(1)), positions)


def _slice(step: Step) -> Reading:
    try:
        return Reading(Select(constants.slices(step)))
    except Unknown:
        rank = len(step.shape())
        return Reading(Mix(tuple(sorted(step.axes(3, rank) or range(rank)))))


def _gather(step: Step) -> Reading:
    axis, rank = step.axis(), len(step.shape(1))
    if rank > 1:
        raise Unknown
    size = step.shape()[axis]
    if rank == 1 and step.is_constant(1) and isinstance(size, int):
        indices = step.constant(1).astype(np.int64)
        if ((indices < -size) | (indices >= size)).any():
            raise ValueError(f"an index is out of range for size {size}")
        return Reading(Select({axis: indices % size}))
    return Reading(Mix((axis,), drops_axes=rank == 0))


def _pool(step: Step) -> Reading:
    if any(step.node.output[1:]):
        raise Unknown
    uneven = None
    # Runtimes differ on whether the overhang of `ceil_mode` counts.
    if step.attributes.get("count_include_pad") and (
        step.attributes.get("ceil_mode") or windows.may_pad(step, step.attributes["kernel_shape"])
    ):
        uneven = "counts its padding"
    return Reading(Mix(tuple(range(2, len(step.shape()))), "Max" in step.op, uneven))


def _reduce(step: Step) -> Reading:
    rank = len(step.shape())
    axes = step.axes(1, rank)
    if not axes and step.attributes.get("noop_with_empty_axes"):
        return Reading(Identity())
    uneven = "is a sum" if step.op == "ReduceSum" else None
    drops_axes = not step.attributes.get("keepdims", 1)
    return Reading(Mix(tuple(sorted(set(axes or range(rank)))), step.op == "ReduceMax", uneven, drops_axes))


def _resize(step: Step) -> Reading:
    shape, attributes = step.shape(), step.attributes
    axes = step.axes(None, len(shape)) or range(len(shape))
    mapping = attributes.get("coordinate_transformation_mode")
    if mapping == b"tf_crop_and_resize":
        raise Unknown  # It fills in a constant outside the input.
    rounds_down = attributes.get("mode", b"nearest") == b"nearest" and b"ceil" not in attributes.get(
        "nearest_mode", b""
    )
    if mapping == b"tf_half_pixel_for_nn" and not rounds_down:
        raise Unknown  # It shifts even the axes that keep their size.
    if "height_scale" in attributes:
        return Reading(Mix((2, 3)))
    if step.optional(3) is not None and step.input(3).size != 0:
        stretches = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        kept = [stretches and size == shape[axis] for axis, size in zip(axes, step.contents(3).tolist(), strict=True)]
    else:
        kept = [scale == 1 for scale in step.scales() or ()]
    return Reading(Mix(tuple(sorted(axis for axis, same in zip(axes, kept, strict=True) if not same))))


def _pad(step: Step) -> Reading:
    rank = len(step.shape())
    zeros = step.attributes.get("mode", b"constant") == b"constant"
    if zeros and any(step.parameter("value", 2) or ()):
        raise Unknown
    amounts = step.parameter("paddings" if step.opset < 2 else "pads", 1)
    if not amounts:
        return Reading(Identity())
    axes = step.axes(3, rank) or range(rank)
    widths = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    if min(amounts) < 0:
        changed = tuple(sorted(axis for axis, width in widths.items() if any(width)))
        return Reading(Mix(changed, uneven="pads with zeros" if zeros and max(amounts) > 0 else None))
    return Reading(Pad(tuple(widths.get(axis, (0, 0)) for axis in range(rank)), zeros))


READERS: dict[str, Callable[[Step], Reading]] = {
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Gather": _gather,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), _reduce),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Pad": _pad,
    **dict.fromkeys(("Tile", "Expand"), _repeat),
}
