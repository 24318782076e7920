"""One operation with what is known around it, as the translators see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from bnfold.adapters.tensorflow.constants import Constants
from bnfold.adapters.tensorflow.operations import Operation, Operations, Ref
from bnfold.adapters.tensorflow.shapes import Spec
from bnfold.graph import Array, Op, Refusal, Shape

FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16)))


class Unknown(Exception):
    """A translator met something that it cannot read exactly, so the operation is opaque."""

    def __init__(self, refusal: Refusal | None = None) -> None:
        self.refusal = refusal


@dataclass(frozen=True)
class Reading:
    """What one output of an operation is."""

    op: Op
    inputs: tuple[Ref, ...]
    detail: Any = None
    """What the writer needs to edit it."""


@dataclass(frozen=True)
class Surroundings:
    operations: Operations
    constants: Constants
    specs: Mapping[Ref, Spec]
    readers: Mapping[Ref, list[Operation]]
    """Those that need a tensor's values, not just its shape."""
    exposed: frozenset[str]
    """Nodes that are outputs, or have control edges, so that no composite may swallow them."""

    def sole_reader(self, operation: Operation) -> Operation | None:
        readers = self.readers.get(operation.output, [])
        return readers[0] if len(readers) == 1 and operation.name not in self.exposed else None

    def shape(self, ref: Ref) -> Shape:
        shape = self.specs.get(ref, Spec()).shape
        if shape is None:
            raise Unknown
        return shape

    def value(self, ref: Ref) -> Array:
        if ref not in self.constants:
            raise Unknown
        return self.constants[ref]

    def integers(self, ref: Ref) -> list[int]:
        return [int(number) for number in self.value(ref).ravel()]

    def axes(self, ref: Ref, rank: int) -> tuple[int, ...]:
        axes = self.integers(ref)
        require(all(-rank <= axis < rank for axis in axes))
        return tuple(axis % rank for axis in axes)

    def operands(self, operation: Operation) -> tuple[Ref, Ref]:
        """Of a binary op, the input that varies and then the constant one, which must not enlarge it."""
        first, second = operation.inputs
        data, fixed = (second, first) if first in self.constants else (first, second)
        value, shape = self.value(fixed), self.shape(data)
        require(value.ndim <= len(shape))
        require(all(size in (1, dim) for size, dim in zip(value.shape[::-1], shape[::-1], strict=False)))
        return data, fixed


def require(condition: object) -> None:
    if not condition:
        raise Unknown


def channel_axis(operation: Operation, rank: int) -> int:
    return 1 if operation["data_format"].startswith(b"NC") and rank > 2 else rank - 1
