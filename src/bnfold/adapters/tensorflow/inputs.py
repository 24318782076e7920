"""A graph's placeholders."""

from bnfold.adapters.protocol import Input
from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.operations import (
    Operation,
    Operations,
    ancestors,
    data_dependencies,
    numpy_dtype,
    shape_of,
)

INPUTS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})


def declared_input(operation: Operation, library: Library) -> Input:
    shape = shape_of(operation["shape"])
    # Before version 22, a Placeholder's empty shape meant that it was unknown.
    is_unknown = shape == () and operation.kind == "Placeholder" and library.producer < 22
    dtype = numpy_dtype(operation["dtype"])
    return Input(operation.name, None if is_unknown and dtype is not None else shape, dtype)


def is_setting(operation: Operation) -> bool:
    """A scalar with a default, which nobody has to feed."""
    return operation.kind == "PlaceholderWithDefault" and shape_of(operation["shape"]) == ()


def inputs_behind(operations: Operations, names: list[str], through: frozenset[str]) -> list[Operation]:
    """The inputs that reach some nodes by way of nothing but branches, loops and the given kinds of op."""

    def follow(operation: Operation) -> list[str]:
        if operation.kind in ("Switch", "Enter"):
            return [operation.inputs[0].node]
        return data_dependencies(operation) if operation.kind in through else []

    return [operation for operation in ancestors(operations, names, follow).values() if operation.kind in INPUTS]
