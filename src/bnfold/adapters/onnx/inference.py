"""The types of one node's results: onnx's inference, corrected where ONNX Runtime computes another shape."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import OperatorSetIdProto, TypeProto, helper, numpy_helper

from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.step import Step, Unknown, Value
from bnfold.graph import Dim, Shape

_SHAPE_DATA_ELEMENTS = 64
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_LATER_INFERENCE = {
    # Earlier inference misplaces axes that are negative or out of order.
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (range(1, 11), 11)),
    "Concat": (range(4, 11), 11),
    "Slice": (range(10, 11), 11),
    # With `ceil_mode`, earlier inference counts a last window that starts beyond the input, and ONNX Runtime does not.
    **dict.fromkeys(_POOLS, (range(10, 22), 22)),
}
"""The opsets in which an op is inferred as it is in a later one, which takes the same inputs and attributes."""


@functools.cache
def schema(op: str, opset: int, domain: str = "") -> Any:
    """None for an op that this version of onnx does not define, and for an opset newer than it knows."""
    if not 0 < opset <= onnx.defs.onnx_opset_version() or not onnx.defs.has(op, opset, domain):
        return None
    return onnx.defs.get_schema(op, opset, domain)


def infer(step: Step, imports: Sequence[OperatorSetIdProto]) -> dict[str, TypeProto]:
    """For a node without subgraphs. Results of which nothing is known are left out."""
    node, inputs = step.node, [value for value in step.inputs if value is not None]
    if step.op:
        earlier, later = _LATER_INFERENCE.get(step.op, ((), 0))
        definition = schema(step.op, later if step.opset in earlier else step.opset)
    else:
        version = next((entry.version for entry in imports if entry.domain == node.domain), 0)
        definition = schema(node.op_type, version, node.domain)
    if definition is None or any(value.type.WhichOneof("value") is None for value in inputs):
        return {}
    types = {"": TypeProto(), **{value.name: value.type for value in inputs}}
    data = {
        value.name: numpy_helper.from_array(value.load())
        for value in inputs
        if value.load and _may_hold_sizes(step, value)
    }
    found = onnx.shape_inference.infer_node_outputs(definition, node, types, data, opset_imports=list(imports))
    if step.op in _CORRECTIONS:
        with contextlib.suppress(Unknown):
            shape = _CORRECTIONS[step.op](step, protos.shape_of(found.get(node.output[0], TypeProto())))
            found[node.output[0]] = helper.make_tensor_type_proto(step.input().type.tensor_type.elem_type, shape)
    return found


def _may_hold_sizes(step: Step, value: Value) -> bool:
    is_small = value.size is not None and value.size <= _SHAPE_DATA_ELEMENTS
    return is_small and (value.dtype in (np.int32, np.int64) or step.op in ("Resize", "Upsample", "Range"))


def _reshaped(step: Step, inferred: Shape | None) -> Shape | None:
    """onnx gives up where the target holds symbols, or the input does."""
    before = step.input().shape
    try:
        target: list[Dim] = step.attributes.get("shape") or step.contents(1).ravel().tolist()
    except Unknown:
        length = step.input(1).size
        return inferred if length is None or length > _SHAPE_DATA_ELEMENTS else (None,) * length
    if not step.attributes.get("allowzero"):
        target = [(None if before is None else before[axis]) if size == 0 else size for axis, size in enumerate(target)]
    if -1 in target:
        position = target.index(-1)
        target[position] = None if before is None else _quotient(before, target[:position] + target[position + 1 :])
    return tuple(target)


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    symbols = Counter(size for size in whole if not isinstance(size, int))
    symbols.subtract(size for size in part if not isinstance(size, int))
    total, known = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (whole, part))
    if -symbols or not known or total % known:
        return None
    left = list(symbols.elements())
    if not left:
        return total // known
    return left[0] if len(left) == 1 and total == known else None


def _squeezed(step: Step, inferred: Shape | None) -> Shape | None:
    """An empty list of axes squeezes none for onnx, and all for ONNX Runtime."""
    return None if step.parameter("axes", 1) == [] else inferred


def _sliced(step: Step, inferred: Shape | None) -> Shape | None:
    """Going backward to the largest integer takes nothing for onnx, and runs to the start for ONNX Runtime."""
    if inferred is None or min(step.parameter("steps", 4) or [1]) > 0:
        return inferred
    return tuple(None if size == 0 else size for size in inferred)


def _resized(step: Step, inferred: Shape | None) -> Shape | None:
    """onnx multiplies in float64, where 10 times a stored 1.4 falls short of 14."""
    if inferred is None or not (scales := step.scales()):
        return inferred
    shape = list(inferred)
    for axis, scale in zip(step.axes(None, len(shape)) or range(len(shape)), scales, strict=True):
        if isinstance(size := step.shape()[axis], int):
            shape[axis] = int(np.float32(size) * np.float32(scale))
    return tuple(shape)


def _pooled(step: Step, inferred: Shape | None) -> Shape | None:
    """ONNX Runtime works out a pool's automatic padding as if it had no dilation."""
    is_disputed = step.pads_to_same and max(step.attributes.get("dilations") or [1]) > 1
    return _with_space(step, inferred) if is_disputed else inferred


def _transposed(step: Step, inferred: Shape | None) -> Shape | None:
    """onnx drops axes where `output_shape` is below the input's, and adds `output_padding` to automatic sizes."""
    if "output_shape" in step.attributes:
        return _with_space(step, inferred, step.attributes["output_shape"][2 - len(step.shape()) :])
    is_disputed = step.pads_to_same and any(step.attributes.get("output_padding", ()))
    return _with_space(step, inferred) if is_disputed else inferred


def _with_space(step: Step, inferred: Shape | None, sizes: Sequence[Dim] = ()) -> Shape | None:
    """The same batch and channels, with these spatial sizes or else unknown ones."""
    return inferred and (*inferred[:2], *(sizes or [None] * len(step.shape()[2:])))


_CORRECTIONS: dict[str, Callable[[Step, Shape | None], Shape | None]] = {
    "Reshape": _reshaped,
    "Squeeze": _squeezed,
    "Slice": _sliced,
    **dict.fromkeys(("Resize", "Upsample"), _resized),
    **dict.fromkeys(_POOLS, _pooled),
    "ConvTranspose": _transposed,
}
