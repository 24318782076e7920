"""One pass that leaves a graph as it runs at inference: variables frozen, calls inlined, settled branches gone."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from bnfold.adapters.tensorflow.constants import Constants
from bnfold.adapters.tensorflow.dropout import Masks
from bnfold.adapters.tensorflow.functions import ARGUMENT, CALLS, CASES, IFS, Library
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Operations,
    Ref,
    ancestors,
    constant,
    definition,
    dependencies,
    identity,
    invalid,
    output_count,
)
from bnfold.adapters.tensorflow.variables import VARIABLES, Freezer, Handle
from bnfold.graph import Array

_RESULTS = "results"
"""The kind of the operation that ends an inlined body."""


@dataclass(frozen=True)
class Write:
    """An operation that changes frozen variables, and that ran whenever the roots did."""

    operation: Operation
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Flat:
    operations: dict[str, Operation]
    """Producers first. It still holds what only the dead branches and the writes needed."""
    constants: Constants
    writes: list[Write]
    selects: list[tuple[Operation, Ref]]
    """Each SelectV2 that gave way to one of its inputs, with that input."""

    def needed_by(self, roots: Sequence[str]) -> dict[str, Operation]:
        return ancestors(self.operations, [name for name in roots if name in self.operations])


def flatten(
    operations: Operations,
    library: Library,
    roots: Sequence[str],
    values: Mapping[str, Array],
    kept: Container[str] = (),
) -> Flat:
    """`values` replace variables and inputs, by node name. A root in a branch that is not taken is left out.

    `kept` names Selects that stay although their choice is settled.
    """
    flattener = _Flattener(library, Names(operations), values, kept)
    pending = [iter(ancestors(operations, roots, lambda op: [] if op.name in values else dependencies(op)).values())]
    while pending:
        if (operation := next(pending[-1], None)) is None:
            pending.pop()
        elif body := flattener.visit(operation):
            pending.append(body)
    return flattener.flat


class _Flattener:
    def __init__(self, library: Library, names: Names, values: Mapping[str, Array], kept: Container[str]) -> None:
        self.flat = Flat({}, Constants(), [], [])
        self._library, self._names, self._values, self._kept = library, names, values, kept
        self._freezer = Freezer(library)
        self._masks = Masks(self.flat.constants)
        self._handles: dict[Ref, Handle] = {}
        self._aliases: dict[Ref, Ref] = {}
        self._dead: set[str | Ref] = set()
        self._gated: set[str] = set()
        """Nodes downstream of a Switch or Enter that stays."""
        self._awaited: set[str] = set()
        """Nodes to which a control edge means something: they are gated, or they follow from an effect."""

    def visit(self, operation: Operation) -> Iterator[Operation] | None:
        """Take the next operation. If it is a call, return the operations that replace it."""
        if operation.name in self._values:
            if operation.kind in VARIABLES:
                self._handles[operation.output] = Handle.of(operation)
            self._emit(constant(operation.name, self._values[operation.name]))
            return None
        live = [
            port for port, ref in enumerate(operation.inputs) if ref not in self._dead and ref.node not in self._dead
        ]
        is_merge = operation.kind in ("Merge", "RefMerge")
        if self._is_dead(operation, live, is_merge):
            self._dead.add(operation.name)
            return None
        linked = self._link(operation, live)
        if is_merge and len(live) < len(operation.inputs):
            self._merge(linked, live)
        elif linked.kind == _RESULTS:
            self._finish_call(linked)
        elif call := self._callee(linked):
            return self._inline(linked, *call)
        elif any(ref in self._handles for ref in linked.inputs):
            self._freeze(linked)
        else:
            self._simplify(linked)
        return None

    def _is_dead(self, operation: Operation, live: list[int], is_merge: bool) -> bool:
        if is_merge:  # The edge that closes a loop has not been visited, and does not keep it alive.
            return not any(operation.inputs[port].node in self.flat.operations for port in live)
        return len(live) < len(operation.inputs) or any(name in self._dead for name in operation.controls)

    def _link(self, operation: Operation, live: list[int]) -> Operation:
        inputs = tuple(self._aliases.get(operation.inputs[port], operation.inputs[port]) for port in live)
        for ref in inputs:
            producer = self.flat.operations.get(ref.node)
            if producer is None and not operation.kind.endswith("Merge"):
                raise invalid(f"{operation.name!r} reads the end of a loop")
            if producer and ref.port and (count := output_count(producer)) is not None and ref.port >= count:
                raise invalid(f"{operation.name!r} reads {str(ref)!r}, which does not exist")
        controls = tuple(name for name in operation.controls if name in self._awaited)
        if inputs == operation.inputs and controls == operation.controls:
            return operation
        return replace(operation, inputs=inputs, controls=controls)

    def _emit(self, operation: Operation) -> None:
        name, needs = operation.name, dependencies(operation)
        self.flat.operations[name] = operation
        self.flat.constants.add(operation)
        self._masks.add(operation)
        if operation.kind.endswith(("Switch", "Enter")) or not self._gated.isdisjoint(needs):
            self._gated.add(name)
        if name in self._gated or _has_effect(operation) or not self._awaited.isdisjoint(needs):
            self._awaited.add(name)

    def _bypass(self, operation: Operation, source: Ref, port: int = 0) -> None:
        """Readers of one output read `source`. An Identity keeps the name, for as long as anything needs it."""
        self._emit(identity(operation, source, operation["T"]))
        self._aliases[Ref(operation.name, port)] = operation.output if operation.controls else source

    def _simplify(self, operation: Operation) -> None:
        kind, inputs, constants = operation.kind, operation.inputs, self.flat.constants
        if kind in ("Switch", "RefSwitch") and (taken := constants.scalar(inputs[1])) is not None:
            self._dead.add(Ref(operation.name, int(not taken)))
            self._bypass(operation, inputs[0], int(bool(taken)))
        elif kind in ("Select", "SelectV2") and (chosen := self._selected(operation)):
            self._emit(identity(operation, chosen, operation["T"]))
            if kind == "SelectV2":
                self.flat.selects.append((operation, chosen))
        elif source := self._masks.passed_through(operation):
            self._bypass(operation, source)
        else:
            self._emit(operation)

    def _selected(self, operation: Operation) -> Ref | None:
        if operation.name in self._kept or (taken := self.flat.constants.scalar(operation.inputs[0])) is None:
            return None
        chosen = operation.inputs[1 if taken else 2]
        is_broadcast = operation.kind == "SelectV2" and self.flat.constants.scalar(chosen) is not None
        return None if is_broadcast else chosen

    def _merge(self, operation: Operation, live: list[int]) -> None:
        if len(live) > 1:
            self._emit(replace(operation, attrs={**operation.attrs, "N": AttrValue(i=len(live))}))
            return
        self._emit(identity(operation, operation.inputs[0], operation["T"]))
        name = self._names.fresh(f"{operation.name}/index")
        self._emit(
            constant(name, np.array(live[0], np.int32), (operation.name,) if operation.name in self._gated else ())
        )
        self._aliases[Ref(operation.name, 1)] = Ref(name)

    def _freeze(self, operation: Operation) -> None:
        rewritten = self._freezer.rewrite(operation, self._handles, self._names)
        if rewritten is None:  # Nothing awaits it, so it stays only if its value is read.
            self.flat.operations[operation.name] = operation
            variables = tuple(self._handles[ref].variable for ref in operation.inputs if ref in self._handles)
            self.flat.writes.append(Write(operation, variables))
        for each in rewritten or ():
            self._simplify(replace(each, controls=tuple(name for name in each.controls if name in self._awaited)))

    def _callee(self, operation: Operation) -> tuple[str, tuple[Ref, ...]] | None:
        """The one function that an operation is sure to call, and its arguments."""
        kind, inputs = operation.kind, operation.inputs
        if not self._gated.isdisjoint(dependencies(operation)):  # A body's constants would lie outside the loop.
            return None
        if kind in CALLS or kind in self._library:
            return operation["f"].name if kind in CALLS else kind, inputs
        choice = self.flat.constants.scalar(inputs[0]) if kind in IFS or kind in CASES else None
        if choice is None:
            return None
        if kind in IFS:
            return operation["then_branch" if choice else "else_branch"].name, inputs[1:]
        branches = operation["branches"]
        return branches[choice if choice in range(len(branches)) else -1].name, inputs[1:]

    def _inline(self, call: Operation, function: str, arguments: tuple[Ref, ...]) -> Iterator[Operation]:
        body = self._library.body(function)
        if len(arguments) != len(body.arguments):
            raise invalid(f"{call.name!r} calls its function with the wrong number of arguments")
        scope = call.name[: call.name.rfind("/") + 1]
        given = dict(zip(body.arguments, arguments, strict=True))
        inner = [operation for operation in body.needed().values() if operation.kind != ARGUMENT]
        names = {}
        for each in inner:
            plain = scope + each.name.removeprefix(scope)
            names[each.name] = self._names.fresh(f"{call.name}/{each.name}" if plain in self._names else plain)

        def outer(ref: Ref) -> Ref:
            return given.get(ref.node) or Ref(names[ref.node], ref.port)

        for each in inner:
            controls = [outer(Ref(name)).node for name in each.controls]
            controls += call.controls if _has_effect(each) else ()
            if each.kind == "PlaceholderWithDefault":  # Nobody can feed it in there.
                each = identity(each, each.inputs[0], each["dtype"])
            yield replace(each, name=names[each.name], inputs=tuple(map(outer, each.inputs)), controls=tuple(controls))
        types = AttrValue(list={"type": [out.type for out in self._library.signature(function).output_arg]})
        effects = (*call.controls, *(outer(Ref(name)).node for name in body.effects))
        yield Operation(call.name, _RESULTS, tuple(map(outer, body.results)), effects, {"T": types})

    def _finish_call(self, results: Operation) -> None:
        """The call's name now belongs to a node that hands on its results."""
        types = list(results.attrs["T"].list.type)
        for port, ref in enumerate(results.inputs):
            if ref in self._handles:
                types[port] = self._handles[ref].dtype
            if not results.controls or ref in self._handles:
                self._aliases[Ref(results.name, port)] = ref
        if len(types) == 1:
            self._emit(identity(results, results.inputs[0], types[0]))
        elif types:
            self._emit(replace(results, kind="IdentityN", attrs={"T": AttrValue(list={"type": types})}))
        else:
            self._emit(replace(results, kind="NoOp", attrs={}))


def _has_effect(operation: Operation) -> bool:
    declared = definition(operation.kind)
    if declared is None:
        return True
    is_random = "Random" in operation.kind or operation.kind == "TruncatedNormal"
    takes_reference = any(argument.is_ref for argument in declared.input_arg)
    return bool(takes_reference or operation.kind == "PyFuncStateless" or (declared.is_stateful and not is_random))
