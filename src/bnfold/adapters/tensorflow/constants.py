"""Which tensors are constants, and their values. NumPy computes them on demand, so reading a graph runs no op of it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from bnfold import limits
from bnfold.adapters.tensorflow.operations import Operation, Ref, ancestors, invalid, numpy_dtype, placeholder
from bnfold.graph import Array

GRAPH_BYTES = 2**31 - 1
"""All that one protobuf, and so one frozen graph, can hold."""
IDENTITIES = frozenset({"Identity", "StopGradient", "PreventGradient", "Snapshot"})
_LARGEST_SETTING = 64

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "AddV2": np.add,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Sub": np.subtract,
}


def _check_size(operation: Operation, shape: Iterable[int], item_bytes: int) -> None:
    limits.check(f"the size in bytes of {operation.name!r}", math.prod(map(int, shape)) * item_bytes, GRAPH_BYTES)


def stored_shape(operation: Operation) -> tuple[int, ...]:
    """A Const's shape. A few bytes can declare a huge one, so it is checked before anything is allocated."""
    if operation.array is not None:
        return operation.array.shape
    tensor = operation["value"]
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    dtype = numpy_dtype(tensor.dtype)
    if tensor.dtype != operation["dtype"] or min(shape, default=0) < 0:
        raise invalid(f"the value of {operation.name!r} has the wrong type or shape")
    _check_size(operation, shape, dtype.itemsize if dtype else 8)
    return shape


def _stored(operation: Operation) -> Array:
    stored_shape(operation)
    return operation.value


def is_weight(operation: Operation) -> bool:
    """A constant too large to hold sizes, axes or scale factors, which are all that shape inference reads."""
    return operation.kind == "Const" and math.prod(stored_shape(operation)) > _LARGEST_SETTING


def without_value(weight: Operation) -> Operation:
    """TensorFlow copies a constant several times on its way into a graph, and a placeholder costs nothing."""
    return replace(placeholder(weight.name, weight["dtype"], stored_shape(weight)), controls=weight.controls)


def _fill(operation: Operation, shape: Array, value: Array) -> Array:
    _check_size(operation, shape, value.itemsize)
    return np.full(shape, value)


def _elementwise(operation: Operation, *values: Array) -> Array:
    _check_size(operation, np.broadcast_shapes(*(value.shape for value in values)), values[0].itemsize)
    return _ELEMENTWISE[operation.kind](*values)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, x, axes: reduce(x, tuple(axes.ravel()), keepdims=op["keep_dims"]).astype(x.dtype)


_EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(IDENTITIES, lambda op, x: x),
    "Cast": lambda op, x: x.astype(tf.as_dtype(op["DstT"]).as_numpy_dtype),
    "ConcatV2": lambda op, *xs: np.concatenate(xs[:-1], int(xs[-1])),
    "Const": _stored,
    "ExpandDims": lambda op, x, axis: np.expand_dims(x, axis.item()),
    "Fill": _fill,
    "Mean": _reduction(np.mean),
    "OnesLike": lambda op, x: np.ones_like(x),
    "Pack": lambda op, *xs: np.stack(xs, op["axis"]),
    "Reshape": lambda op, x, shape: x.reshape(shape),
    "Squeeze": lambda op, x: np.squeeze(x, tuple(op["squeeze_dims"]) or None),
    "Sum": _reduction(np.sum),
    "Transpose": lambda op, x, order: x.transpose(order),
    "ZerosLike": lambda op, x: np.zeros_like(x),
}


class Constants:
    """Add operations producers first. Control edges decide only whether a value is there, so they are ignored."""

    def __init__(self, operations: Iterable[Operation] = ()) -> None:
        self._operations: dict[str, Operation] = {}
        self._values: dict[str, Array] = {}
        for operation in operations:
            self.add(operation)

    def add(self, operation: Operation) -> None:
        if operation.kind == "Cast" and operation["Truncate"]:  # NumPy would round.
            return
        if operation.kind in _EVALUATORS and all(ref in self for ref in operation.inputs):
            self._operations[operation.name] = operation

    def __contains__(self, ref: Ref) -> bool:
        return ref.node in self._operations

    def __getitem__(self, ref: Ref) -> Array:
        if ref.node not in self._values:
            for name, operation in ancestors(self._operations, [ref.node], self._unevaluated).items():
                self._values[name] = self._evaluate(operation)
        return self._values[ref.node]

    def get(self, ref: Ref) -> Array | None:
        return self[ref] if ref.node in self._operations else None

    def scalar(self, ref: Ref) -> Any:
        """The value of a constant of rank 0, as a Python number; otherwise None."""
        value = self.get(ref)
        return value.item() if value is not None and value.ndim == 0 else None

    def _unevaluated(self, operation: Operation) -> list[str]:
        return [ref.node for ref in operation.inputs if ref.node not in self._values]

    def _evaluate(self, operation: Operation) -> Array:
        values = [self._values[ref.node] for ref in operation.inputs]
        try:
            with np.errstate(all="ignore"):
                return np.asarray(_EVALUATORS[operation.kind](operation, *values))
        except (TypeError, ValueError, IndexError) as error:
            raise invalid(f"the constant {operation.name!r} cannot be computed ({error})") from error
