"""Ops with a kernel: how each stores it, and how that maps to the planner's view and back."""

import math
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from bnfold.adapters.onnx import windows
from bnfold.adapters.onnx.step import Reading, Step, Unknown, Unreadable
from bnfold.graph import Array, Kernel, Linear, NewBias

RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class Storage:
    """The view is the stored kernel reshaped to `split`, transposed by `order` and reshaped to `view`."""

    position: int
    stored: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]
    view: tuple[int, ...]

    def to_view(self, kernel: Array) -> Array:
        return kernel.reshape(self.split).transpose(self.order).reshape(self.view)

    def from_view(self, kernel: Array) -> Array:
        unmerged = kernel.reshape([self.split[axis] for axis in self.order])
        return unmerged.transpose(np.argsort(self.order)).reshape(self.stored)


@dataclass(frozen=True, eq=False)
class Weighted(Reading):
    op: Linear
    _: KW_ONLY
    storage: Storage
    bias_shape: tuple[int, ...] | None = None
    """Set if the op has no bias of its own: the shape in which an Add after it takes one."""


def _dims(step: Step, position: int) -> tuple[int, ...]:
    dims = tuple(size for size in step.weights(position).shape or () if isinstance(size, int))
    if 0 in dims:
        raise Unknown
    return dims


def _kernel(step: Step, storage: Storage, factor: float = 1) -> Kernel:
    weights = step.weights(storage.position)

    def load() -> Array:
        view = storage.to_view(step.constant(storage.position))
        return view if factor == 1 else view.astype(np.float64) * factor

    return Kernel((weights.name, storage, factor), storage.view, np.dtype(weights.dtype), load)


def _bias(step: Step, position: int, shape: tuple[int, ...]) -> Array | None:
    if step.optional(position) is None:
        return None
    if _dims(step, position) != shape:
        raise ValueError(f"its bias has shape {_dims(step, position)}, but its kernel needs {shape}")
    return step.constant(position).astype(np.float64)


def _check_channels(step: Step, position: int, axis: int, channels: int) -> None:
    size = step.shape(position)[axis]
    if isinstance(size, int) and size != channels:
        raise ValueError(f"its input has {size} channels, but its kernel takes {channels}")


def _grouped(step: Step) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A conv kernel's dims, and the same with the groups split off the first."""
    dims, groups = _dims(step, 1), step.attributes.get("group", 1)
    if len(dims) < 3 or len(dims) != len(step.shape()) or groups < 1 or dims[0] % groups:
        raise ValueError(f"a kernel of shape {dims} does not fit {groups} group(s) of an input {step.shape()}")
    return dims, (groups, dims[0] // groups, *dims[1:])


def _conv(step: Step) -> Weighted:
    dims, view = _grouped(step)
    _check_channels(step, 0, 1, view[0] * view[2])
    storage = Storage(1, dims, view, tuple(range(len(view))), view)
    border = "pads with zeros" if windows.may_pad(step, dims[2:]) else None
    linear = Linear(_kernel(step, storage), _bias(step, 2, dims[:1]), (1,), (1,), border, windows.exact(step, dims[2:]))
    return Weighted(linear, storage=storage)


def _conv_transpose(step: Step) -> Weighted:
    dims, split = _grouped(step)
    _check_channels(step, 0, 1, dims[0])
    order = (0, 2, 1, *range(3, len(split)))
    storage = Storage(1, dims, split, order, tuple(split[axis] for axis in order))
    bias = _bias(step, 2, (split[0] * split[2],))
    attributes = step.attributes
    is_pointwise = {*dims[2:], *attributes.get("strides", ())} == {1} and not (
        any(attributes.get("output_padding", ())) or "output_shape" in attributes
    )
    border = None if is_pointwise else "is transposed"
    return Weighted(Linear(_kernel(step, storage), bias, (1,), (1,), border), storage=storage)


def _kernel_position(step: Step) -> int:
    """A product may have its weights on either side."""
    if step.is_constant(0):
        return 0
    origin = step.input(1).origin
    if not step.is_constant(1) and origin is not None and not origin.op.startswith("Dequantize"):
        raise Unknown
    return 1


def _matrix(step: Step, position: int, outputs_first: bool) -> Storage:
    dims = _dims(step, position)
    if len(dims) != 2:
        raise Unreadable(f"{step.name} multiplies by weights that are not one matrix")
    order = (0, 1) if outputs_first else (1, 0)
    return Storage(position, dims, dims, order, (1, dims[order[0]], dims[order[1]]))


def _gemm(step: Step) -> Weighted:
    position = _kernel_position(step)
    flips = bool(step.attributes.get("transA")), bool(step.attributes.get("transB"))
    storage = _matrix(step, position, outputs_first=flips[position] == bool(position))
    rank, outputs = len(step.shape(1 - position)), storage.view[1]
    out_axis = rank - 1 if position else 0
    in_axis = out_axis
    if flips[1 - position] and rank > 1:
        in_axis = rank - 2 if position else 1
    _check_channels(step, 1 - position, in_axis, storage.view[2])
    bias = None
    if step.optional(2) is not None:
        dims = _dims(step, 2)
        aligned = (1,) * (rank - len(dims)) + dims
        if math.prod(aligned) != aligned[out_axis]:
            raise Unreadable(f"{step.name} adds a bias that varies along more than its channels")
        beta = step.attributes.get("beta", 1.0)
        bias = np.broadcast_to(step.constant(2).astype(np.float64).ravel(), outputs) * beta if beta else None
    kernel = _kernel(step, storage, step.attributes.get("alpha", 1.0))
    return Weighted(Linear(kernel, bias, (in_axis,), (out_axis,)), (1 - position,), storage=storage)


def _matmul(step: Step) -> Weighted:
    position = _kernel_position(step)
    storage = _matrix(step, position, outputs_first=position == 0)
    rank = len(step.shape(1 - position))
    axis = rank - 1 if position else max(rank - 2, 0)
    _check_channels(step, 1 - position, axis, storage.view[2])
    linear = Linear(_kernel(step, storage), None, (axis,), (axis,), new_bias=_added_bias(step))
    return Weighted(linear, (1 - position,), storage=storage, bias_shape=(-1,) + (1,) * (rank - axis - 1))


def _added_bias(step: Step) -> NewBias:
    """Add broadcasts as NumPy does only from opset 7."""
    return NewBias.EXTRA_OP if step.opset >= 7 else NewBias.IMPOSSIBLE


def _einsum(step: Step) -> Weighted:
    """Each index of the weights must be summed over or new; the input's other indices pass through."""
    equation = step.attributes["equation"].decode().replace(" ", "")
    terms = re.fullmatch(r"([a-zA-Z.]+),([a-zA-Z.]+)->([a-zA-Z.]+)", equation)
    if terms is None or len(step.inputs) != 2:
        raise Unknown
    position = _kernel_position(step)
    weights, data, dims = terms[1 + position], terms[2 - position], _dims(step, position)
    rest = "".join(chr(number) for number in range(len(step.shape(1 - position)) - len(data.replace("...", ""))))
    data, result = data.replace("...", rest), terms[3].replace("...", rest)
    summed, new = [index for index in data if index in weights], [index for index in result if index in weights]
    if not summed or not new or sorted(summed + new) != sorted(set(weights)) or len(weights) != len(dims):
        raise Unknown
    if len(set(data)) != len(data) or set(data) - set(summed) != set(result) - set(new):
        raise Unknown
    sizes = dict(zip(weights, dims, strict=True))
    if any(step.shape(1 - position)[data.index(index)] != sizes[index] for index in summed):
        raise Unknown
    view = (1, math.prod(sizes[index] for index in new), math.prod(sizes[index] for index in summed))
    storage = Storage(position, dims, dims, tuple(weights.index(index) for index in new + summed), view)
    in_axes, out_axes = tuple(map(data.index, summed)), tuple(map(result.index, new))
    linear = Linear(_kernel(step, storage), None, in_axes, out_axes, new_bias=NewBias.EXTRA_OP)
    bias_shape = tuple(sizes.get(index, 1) for index in result[out_axes[0] :])
    return Weighted(linear, (1 - position,), storage=storage, bias_shape=bias_shape)


def _recurrent(step: Step) -> Weighted:
    """Every gate starts from `x @ W.T + Wb`, with Wb the first half of each direction's bias."""
    dims = _dims(step, 1)
    directions, gates, channels = dims
    _check_channels(step, 0, 2, channels)
    storage = Storage(1, dims, dims, (0, 1, 2), (1, directions * gates, channels))
    bias = _bias(step, 3, (directions, 2 * gates))
    linear = Linear(_kernel(step, storage), None if bias is None else bias[:, :gates].ravel(), (2,), (2,))
    return Weighted(linear, storage=storage)


def stored_bias(step: Step, reading: Weighted, bias: Array) -> tuple[int, Array]:
    """The input that takes an op's bias, and a new bias in the shape that it needs."""
    if step.op in RECURRENT:
        directions, gates, _ = reading.storage.stored
        hidden = np.zeros((directions, gates)) if step.optional(3) is None else step.constant(3)[:, gates:]
        return 3, np.concatenate([bias.reshape(directions, gates), hidden], axis=1)
    if reading.storage.position == 0:
        return 2, bias[:, None]
    if step.optional(2) and step.shape(2) == (1, bias.size):
        return 2, bias[None]
    return 2, bias


READERS: dict[str, Callable[[Step], Reading]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Einsum": _einsum,
    **dict.fromkeys(RECURRENT, _recurrent),
}
