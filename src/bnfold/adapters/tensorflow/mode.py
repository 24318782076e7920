"""Finding the input that switches between training and inference, from what each of its values leaves running."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.adapters.tensorflow.constants import IDENTITIES, Constants
from bnfold.adapters.tensorflow.dropout import UNIFORM
from bnfold.adapters.tensorflow.functions import IFS
from bnfold.adapters.tensorflow.inputs import inputs_behind
from bnfold.adapters.tensorflow.norms import uses_batch_statistics, uses_stored_statistics
from bnfold.adapters.tensorflow.operations import Operation, Operations, numpy_dtype, shape_of
from bnfold.graph import Array

_LOGIC = IDENTITIES | {
    "Cast",
    "LogicalNot",
    "LogicalAnd",
    "LogicalOr",
    "Equal",
    "NotEqual",
    "Greater",
    "Less",
    "Squeeze",
}


@dataclass(frozen=True)
class Census:
    """What runs in a graph."""

    on_stored_statistics: frozenset[str]
    on_batch_statistics: int
    noise_sources: int
    nodes: frozenset[str]

    @classmethod
    def of(cls, operations: Operations, constants: Constants) -> Census:
        return cls(
            frozenset(name for name, operation in operations.items() if uses_stored_statistics(operation, constants)),
            sum(uses_batch_statistics(operation, operations, constants) for operation in operations.values()),
            sum(operation.kind in UNIFORM for operation in operations.values()),
            frozenset(operations),
        )

    def is_inference_beside(self, other: Census) -> bool:
        """Stored statistics must take the place of the batch's: an input may also just turn a normalisation off."""
        # Batch renormalisation reads the stored statistics in training too, so their number may not grow.
        mine, theirs = self.on_stored_statistics, other.on_stored_statistics
        reads_stored = len(mine) >= len(theirs) and not mine <= theirs
        return reads_stored and self.on_batch_statistics < other.on_batch_statistics


def flags(operations: Operations) -> list[Operation]:
    """The scalar inputs that choose a branch."""
    predicates = [
        operation.inputs[1 if operation.kind.endswith("Switch") else 0].node
        for operation in operations.values()
        if operation.kind in IFS | {"Switch", "RefSwitch", "Select", "SelectV2"}
    ]
    return [
        flag
        for flag in inputs_behind(operations, predicates, _LOGIC)
        if not shape_of(flag["shape"]) and numpy_dtype(flag["dtype"]) is not None
    ]


def trials(flag: Operation, census: Callable[[Mapping[str, Array]], Census]) -> list[tuple[Array, Census]]:
    """What runs with a flag off, and on."""
    values = [np.array(value, numpy_dtype(flag["dtype"])) for value in (0, 1)]
    return [(value, census({flag.name: value})) for value in values]
