"""Turning the users of a variable into users of a constant, in the graph and in the functions that it calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from bnfold.adapters.tensorflow.functions import CALLS, CASES, IFS, WHILES, Library
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Ref,
    constant,
    definition,
    identity,
    invalid,
    typed,
)

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
_CARRIERS = frozenset({"Identity", "Switch", "Enter"})


@dataclass(frozen=True)
class Handle:
    """A tensor that stood for a variable, and now holds its value."""

    variable: str
    dtype: int
    is_resource: bool

    @classmethod
    def of(cls, variable: Operation) -> Handle:
        return cls(variable.name, variable["dtype"], variable.kind == "VarHandleOp")


class Freezer:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._copies: dict[tuple[str, tuple[tuple[int, int], ...]], str | None] = {}

    def rewrite(self, operation: Operation, handles: dict[Ref, Handle], names: Names) -> list[Operation] | None:
        """What replaces an operation that takes a handle; None if it may write. Handles that it passes on are added."""
        taken = {position: handles[ref] for position, ref in enumerate(operation.inputs) if ref in handles}
        handle, kind = next(iter(taken.values())), operation.kind
        if not any(each.is_resource for each in taken.values()):
            declared = definition(kind)
            if not (declared and 0 in taken and declared.input_arg[0].is_ref):
                return [operation]
            kind = kind.removeprefix("Ref")
        if kind in _CARRIERS:
            handles.update({Ref(operation.name, port): handle for port in range(2)})
            return [replace(operation, kind=kind, attrs={**operation.attrs, "T": typed(handle.dtype)})]
        if kind == "ReadVariableOp":
            return [identity(operation, operation.inputs[0], handle.dtype)]
        if kind in ("VarIsInitializedOp", "IsVariableInitialized"):
            return [constant(operation.name, np.array(True), (operation.inputs[0].node,))]
        if kind == "VariableShape":
            return [replace(operation, kind="Shape", attrs={**operation.attrs, "T": typed(handle.dtype)})]
        if kind in ("ResourceGather", "ResourceGatherNd"):
            return _gather(operation, handle, names)
        if kind in CALLS | IFS | CASES | WHILES:
            return self._caller(operation, taken, handles)
        return None

    def _caller(
        self, operation: Operation, taken: Mapping[int, Handle], handles: dict[Ref, Handle]
    ) -> list[Operation] | None:
        skipped = 1 if operation.kind in IFS | CASES else 0  # The predicate is not an argument.
        arguments = {position - skipped: handle for position, handle in taken.items()}
        copies = {name: self._function(name, arguments) for name in self._library.called_by(operation)}
        if None in copies.values():
            return None
        operation = self._library.renamed_calls(operation, lambda name: copies[name] or name)
        attrs = operation.attrs
        for position, handle in arguments.items():
            attrs["T" if operation.kind in WHILES else "Tin"].list.type[position] = handle.dtype
            if operation.kind in WHILES:
                handles[Ref(operation.name, position)] = handle
                if position < len(operation["output_shapes"]):
                    attrs["output_shapes"].list.shape[position].CopyFrom(tf.TensorShape(None).as_proto())
        return [operation]

    def _function(self, name: str, arguments: Mapping[int, Handle]) -> str | None:
        key = (name, tuple((position, handle.dtype) for position, handle in arguments.items()))
        if key not in self._copies:
            self._copies[key] = self._copy_function(name, arguments)
        return self._copies[key]

    def _copy_function(self, name: str, arguments: Mapping[int, Handle]) -> str | None:
        body = self._library.body(name)
        if not all(0 <= position < len(body.arguments) for position in arguments):
            raise invalid(f"the function {name!r} is called with the wrong arguments")
        handles = {Ref(body.arguments[position]): handle for position, handle in arguments.items()}
        names, operations = Names(body.operations), dict(body.operations)
        for operation in body.needed().values():
            if any(ref in handles for ref in operation.inputs):
                if (rewritten := self.rewrite(operation, handles, names)) is None:
                    return None
                operations.update({each.name: each for each in rewritten})
        return self._library.add(
            name,
            replace(body, operations=operations),
            {position: handle.dtype for position, handle in arguments.items()},
            {position: handles[ref].dtype for position, ref in enumerate(body.results) if ref in handles},
        )


def _gather(operation: Operation, handle: Handle, names: Names) -> list[Operation]:
    attrs = {"Tparams": typed(handle.dtype), "Tindices": operation.attrs["Tindices"]}
    if operation.kind == "ResourceGatherNd":
        return [replace(operation, kind="GatherNd", attrs=attrs)]
    # The control edge puts the axis in the same loop as its reader.
    axis = constant(
        names.fresh(f"{operation.name}/axis"), np.array(operation["batch_dims"], np.int32), (operation.inputs[1].node,)
    )
    attrs["Taxis"] = typed(tf.int32)
    if operation["batch_dims"]:
        attrs["batch_dims"] = operation.attrs["batch_dims"]
    return [axis, replace(operation, kind="GatherV2", inputs=(*operation.inputs, axis.output), attrs=attrs)]
