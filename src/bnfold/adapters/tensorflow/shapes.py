"""The shape and dtype of every tensor, by TensorFlow's own inference. It also validates the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from bnfold.adapters.tensorflow.constants import is_weight, without_value
from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Operations,
    Ref,
    definition,
    input_types,
    invalid,
    numpy_dtype,
    placeholder,
)
from bnfold.graph import Shape

SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
"""Ops that do not look at their input's values."""
# Inference runs only forward. These ops fail unless the input at this position has the rank of their output.
_SAME_RANK = {
    **dict.fromkeys(("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative"), 0),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 2),
}
_PREAMBLE = ("Graph execution error", "Detected at node", "Node: ", "  File ", "    ")


@dataclass(frozen=True)
class Spec:
    shape: Shape | None = None
    enum: int = 0
    """TensorFlow's number for its type; 0 if that is unknown."""

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return numpy_dtype(self.enum) if self.enum else None


def imported(graph_def: Any) -> Any:
    graph = tf.Graph()
    try:
        with graph.as_default():
            tf.import_graph_def(graph_def, name="")
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise invalid(first_line(error)) from error
    return graph


def first_line(error: Exception) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    lines = (line for line in text.splitlines() if line.strip() and not line.startswith(_PREAMBLE))
    return next(lines, type(error).__name__).strip()[:300].rstrip(".")


def infer(operations: Operations, library: Library, ranks: Mapping[str, int]) -> dict[Ref, Spec]:
    """`ranks` are for inputs that declare none. Nothing is known of what a custom op returns, but its type."""
    custom = {
        name
        for name, operation in operations.items()
        if not definition(operation.kind) and operation.kind not in library
    }
    names = Names(operations)
    stand_ins: dict[Ref, Operation] = {}
    light: dict[str, Operation] = {}
    for name, operation in operations.items():
        if name in custom:
            continue
        if name in ranks:
            operation = placeholder(name, operation["dtype"], [None] * ranks[name])
        elif is_weight(operation):
            operation = without_value(operation)
        if custom and definition(operation.kind):
            for ref, dtype in zip(operation.inputs, input_types(operation), strict=True):
                if ref.node in custom and ref not in stand_ins:
                    stand_ins[ref] = placeholder(names.fresh(ref.node), dtype)
            inputs = tuple(stand_ins[ref].output if ref in stand_ins else ref for ref in operation.inputs)
            operation = replace(operation, inputs=inputs, controls=tuple(set(operation.controls) - custom))
        light[name] = operation
    light |= {operation.name: operation for operation in stand_ins.values()}
    specs = {
        Ref(node.name, port): Spec(_shape(tensor.shape), tensor.dtype.as_datatype_enum)
        for node in imported(library.graph_def(light)).get_operations()
        for port, tensor in enumerate(node.outputs)
    }
    specs |= {ref: specs[operation.output] for ref, operation in stand_ins.items()}
    for operation in operations.values():
        if operation.kind in _SAME_RANK and specs[data := operation.inputs[_SAME_RANK[operation.kind]]].shape is None:
            result = specs[operation.output].shape
            specs[data] = replace(specs[data], shape=result and (None,) * len(result))
    return specs


def _shape(shape: Any) -> Shape | None:
    return None if shape.rank is None else tuple(shape.as_list())
