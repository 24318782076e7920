"""Convolutions and matrix products, and the one view of their kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bnfold.adapters.tensorflow.operations import Operation, Ref, ancestors, data_dependencies, origin
from bnfold.adapters.tensorflow.site import Reading, Surroundings, Unknown, channel_axis, require
from bnfold.graph import Array, Dim, Kernel, Linear, NewBias, Refusal, Window


@dataclass(frozen=True)
class Storage:
    """How a stored kernel becomes `(groups, out, in, *taps)`: reshape it to `split`, and transpose it by `order`."""

    position: int
    """Among the op's inputs."""
    shape: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]

    def view(self, stored: Array) -> Array:
        return stored.reshape(self.split).transpose(self.order)

    def stored(self, view: Array) -> Array:
        return view.transpose(np.argsort(self.order)).reshape(self.shape)


def _kernel_shape(operation: Operation, position: int, around: Surroundings) -> tuple[int, ...]:
    ref = operation.inputs[position]
    if ref not in around.constants:
        steps = ancestors(around.operations, [ref.node], lambda op: data_dependencies(op)[: op.kind == "Identity"])
        if any("Quant" in step.kind or step.kind == "Dequantize" for step in steps.values()):
            raise Unknown(Refusal(f"{operation.name} is quantised", "fold the model before quantising it"))
        raise Unknown(Refusal(f"{operation.name} has no constant kernel"))
    shape = around.specs[ref].shape
    if shape is None or None in shape:
        shape = around.value(ref).shape
    require(0 not in shape)
    return tuple(int(size or 0) for size in shape)


def _kernel(operation: Operation, storage: Storage, around: Surroundings) -> Kernel:
    ref = origin(around.operations, operation.inputs[storage.position])
    dtype = around.specs[ref].dtype
    if dtype is None:
        raise Unknown
    shape = tuple(storage.split[axis] for axis in storage.order)
    return Kernel((ref, storage.split, storage.order), shape, dtype, lambda: storage.view(around.value(ref)))


def _convolution(operation: Operation, around: Surroundings) -> Reading:
    shape, stored = around.shape(operation.inputs[0]), _kernel_shape(operation, 1, around)
    require(len(shape) == len(stored))
    axis, (*taps, inputs, outputs) = channel_axis(operation, len(shape)), stored
    if operation.kind == "DepthwiseConv2dNative":
        split = (*taps, 1, inputs, outputs)
    else:
        channels = shape[axis]
        groups = channels // inputs if isinstance(channels, int) else 1
        require(groups and outputs % groups == 0)
        split = (*taps, inputs, groups, outputs // groups)
    spatial = [each for each in range(1, len(shape)) if each != axis]
    storage = Storage(1, stored, split, (len(taps) + 1, len(taps) + 2, len(taps), *range(len(taps))))
    strides, dilations = operation["strides"], operation["dilations"]
    require(
        all(len(steps) == len(shape) and steps[0] == steps[axis] == 1 <= min(steps) for steps in (strides, dilations))
    )
    # TensorFlow's kernels for a depthwise conv do not all honour its dilations.
    is_regular = operation.kind != "DepthwiseConv2dNative" or max(dilations) == 1
    pads = [
        _padding(operation, each, shape[each], dilations[each] * (size - 1) + 1)
        for each, size in zip(spatial, taps, strict=True)
    ]
    known = tuple(pad for pad in pads if pad is not None)
    window = Window(tuple(strides[each] for each in spatial), tuple(dilations[each] for each in spatial), known)
    linear = Linear(
        _kernel(operation, storage, around),
        None,
        (axis,),
        (axis,),
        None if all(pad == (0, 0) for pad in pads) else "pads with zeros",
        window if len(known) == len(pads) and is_regular else None,
    )
    return Reading(linear, operation.inputs[:1], storage)


def _padding(operation: Operation, axis: int, size: Dim, reach: int) -> tuple[int, int] | None:
    """Zeros before and after; None if they depend on a size that is unknown."""
    if operation["padding"] == b"EXPLICIT":
        before, after = operation["explicit_paddings"][2 * axis : 2 * axis + 2]
        return before, after
    if operation["padding"] == b"VALID" or reach == 1:
        return 0, 0
    stride = operation["strides"][axis]
    if stride > 1 and not isinstance(size, int):
        return None
    total = max(reach - ((size % stride if isinstance(size, int) else 0) or stride), 0)
    return total // 2, total - total // 2


def _transposed(operation: Operation, around: Surroundings) -> Reading:
    stored = _kernel_shape(operation, 1, around)
    rank = len(stored)
    axis = channel_axis(operation, rank)
    require(len(around.shape(operation.inputs[2])) == rank and around.shape(operation.output)[axis] == stored[-2])
    storage = Storage(1, stored, (1, *stored), (0, rank - 1, rank, *range(1, rank - 1)))
    kernel = _kernel(operation, storage, around)
    return Reading(
        Linear(kernel, None, (axis,), (axis,), "is transposed", None, NewBias.EXTRA_OP), operation.inputs[2:], storage
    )


def _product(operation: Operation, around: Surroundings) -> Reading:
    position = 0 if operation.inputs[0] in around.constants else 1
    data: Ref = operation.inputs[1 - position]
    rank, stored = len(around.shape(data)), _kernel_shape(operation, position, around)
    require(2 <= len(stored) <= rank and math.prod(stored[:-2]) == 1)
    require(around.specs[data].dtype == around.specs[operation.inputs[position]].dtype)
    names = ("transpose_a", "transpose_b") if operation.kind == "MatMul" else ("adj_x", "adj_y")
    # The product sums over the last axis of its left side and the one before last of its right, unless transposed.
    sums_over_last = [operation[names[0]] is False, operation[names[1]] is True]
    storage = Storage(position, stored, (1, *stored[-2:]), (0, 1, 2) if sums_over_last[position] else (0, 2, 1))
    in_axis = rank - 1 if sums_over_last[1 - position] else rank - 2
    is_fused = operation.kind == "MatMul" and position == 1
    linear = Linear(
        _kernel(operation, storage, around),
        None,
        (in_axis,),
        (rank - 2 + position,),
        new_bias=NewBias.FREE if is_fused else NewBias.EXTRA_OP,
    )
    return Reading(linear, (data,), storage)


LAYERS: dict[str, Callable[[Operation, Surroundings], Reading]] = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _transposed),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
}
