"""Evaluating the ops with which exporters derive weights and sizes. Any other op's result counts as unknown."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from bnfold.adapters.onnx.step import Step, Unknown, Value
from bnfold.adapters.onnx.weights import is_stub
from bnfold.graph import Array

_EAGER_ELEMENTS = 4096
_LAZY_OPS = 32


def evaluate(step: Step, result: Value) -> None:
    """Fill in what is known of a node's result: at once if it is small, else when it is needed."""
    size, inputs = result.size, [value for value in step.inputs if value is not None]
    if size is None or result.dtype is None or "broadcast" in step.attributes:
        return
    if result.type.tensor_type.elem_type > TensorProto.BFLOAT16:
        return  # Casts to eight bits and fewer saturate, which NumPy's do not.
    small = size <= _EAGER_ELEMENTS
    if step.op == "Shape" and inputs[0].shape is not None:
        start, end = step.attributes.get("start"), step.attributes.get("end")
        _set_sizes(result, np.array(inputs[0].shape[start:end], object))
    elif step.op in _RULES and all(value.load for value in (inputs[:1] if step.op == "CastLike" else inputs)):
        cost = 1 + sum(value.cost for value in inputs)
        if small and cost <= _LAZY_OPS:
            array = _compute(step, result)
            result.load = lambda: array
        # Nothing is made that is larger than what the file holds, or takes long to make again.
        elif cost <= _LAZY_OPS and size <= max(sum(value.size or 0 for value in inputs), 16 * _EAGER_ELEMENTS):
            result.load, result.cost = lambda: _compute(step, result), cost
    elif small and step.op in _MOVES and result.dtype in (np.int32, np.int64):
        _set_sizes(result, _MOVES[step.op](step).reshape(_fixed_shape(result)))


def _compute(step: Step, result: Value) -> Array:
    with np.errstate(all="ignore"):
        array = np.asarray(_RULES[step.op](step)).astype(result.dtype, copy=False)
    shape = _fixed_shape(result)
    return np.broadcast_to(array, shape) if step.op in ("Expand", "ConstantOfShape") else array.reshape(shape)


def _fixed_shape(value: Value) -> list[int]:
    return [size for size in value.shape or () if isinstance(size, int)]


def _set_sizes(result: Value, sizes: Array) -> None:
    if any(isinstance(size, str) for size in sizes.flat):
        result.sizes = sizes
    else:
        fixed = sizes.astype(result.dtype)
        result.load = lambda: fixed


def slices(step: Step) -> dict[int, slice]:
    """What a Slice node takes from each axis."""
    shape = step.shape()
    starts, ends = step.parameter("starts", 1) or [], step.parameter("ends", 2) or []
    axes = step.axes(3, len(shape)) or range(len(starts))
    strides = step.parameter("steps", 4) or [1] * len(starts)
    picks = {}
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if stride < 0:
            size = shape[axis]
            # Going backward, Python, the spec and ONNX Runtime disagree on bounds beyond the far end.
            if end >= 2**31 - 1 or start < -(size if isinstance(size, int) else 1):
                raise Unknown
        picks[axis] = slice(start, end, stride)
    return picks


def _slice(step: Step) -> Array:
    picks = slices(step)
    return step.contents(0)[tuple(picks.get(axis, slice(None)) for axis in range(len(step.shape())))]


def _same(step: Step) -> Array:
    """The elements in order: the result's inferred shape and dtype do the rest."""
    return step.contents(0)


def _fill(step: Step) -> Array:
    if "value" not in step.attributes:
        return np.zeros(())
    if is_stub(step.attributes["value"]):
        raise Unknown
    return numpy_helper.to_array(step.attributes["value"]).reshape(())


def _divide(left: Array, right: Array) -> Array:
    return np.sign(left) * np.sign(right) * (abs(left) // abs(right)) if left.dtype.kind in "iu" else left / right


def _elementwise(function: Callable[..., Any]) -> Callable[[Step], Array]:
    return lambda step: function(*(step.constant(position) for position in range(len(step.inputs))))


def _reduction(function: Callable[..., Any]) -> Callable[[Step], Array]:
    def reduce(step: Step) -> Array:
        axes = step.axes(1, len(step.shape())) or (() if step.attributes.get("noop_with_empty_axes") else None)
        return function(step.constant(0).astype(np.float64), axis=None if axes is None else tuple(axes))

    return reduce


_MOVES: dict[str, Callable[[Step], Array]] = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same),
    "Slice": _slice,
    "Gather": lambda step: np.asarray(np.take(step.contents(0), step.constant(1), step.axis()), _dtype(step)),
    "Concat": lambda step: np.concatenate([step.contents(at) for at in range(len(step.inputs))], step.axis(1)),
}
_RULES: dict[str, Callable[[Step], Array]] = {
    **_MOVES,
    "CastLike": _same,
    "Expand": _same,
    "ConstantOfShape": _fill,
    "Transpose": lambda step: step.constant(0).transpose(step.attributes.get("perm")),
    "Add": _elementwise(np.add),
    "Sub": _elementwise(np.subtract),
    "Mul": _elementwise(np.multiply),
    "Div": _elementwise(_divide),
    "Pow": _elementwise(lambda base, exponent: base.astype(np.float64) ** exponent),
    "Neg": _elementwise(np.negative),
    "Abs": _elementwise(np.abs),
    "Exp": _elementwise(np.exp),
    "Sqrt": _elementwise(np.sqrt),
    "Reciprocal": _elementwise(np.reciprocal),
    "Not": _elementwise(np.logical_not),
    "Equal": _elementwise(np.equal),
    "Where": _elementwise(np.where),
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceL2": _reduction(lambda array, axis: np.sqrt(np.sum(array * array, axis))),
}


def _dtype(step: Step) -> Any:
    return step.input().dtype if step.input().sizes is None else object
