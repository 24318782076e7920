"""Making a graph fit to run for a check: nothing in it reaches outside the process, and its noise is repeatable."""

import itertools
import re
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from bnfold.adapters.tensorflow.functions import ARGUMENT, CALLS, Library, unknown_op
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Operations,
    ancestors,
    constant,
    definition,
    identity,
)
from bnfold.errors import CannotRun

# TensorFlow marks as stateful all that may have an effect, so those ops are refused unless their state is in memory.
_STATE_IN_MEMORY = re.compile(
    r"Variable(V2|Shape)?|Var(HandleOp|IsInitializedOp)|ReadVariableOp|Assign(Add|Sub)?VariableOp|Resource(Gather|Scatter).*"
    r"|(Stateful|Stateless)?(Random|Truncated|Parameterized|Uniform|Standard).*|Multinomial|Rng.*|TensorArray.*|Stack.*"
    r"|(Anonymous|Mutable)*(Dense)?HashTable.*|LookupTable.*|InitializeTable(V2)?|If|Case|While|StatefulPartitionedCall"
    r"|Assert|CheckNumerics(V2)?|Empty|DeepCopy|GuaranteeConst|TemporaryVariable|DisableCopyOnRead|DeviceIndex"
)
# These are not marked so, and yet read files, call Python or the network, wait for ever or end the process.
_UNMARKED_EFFECTS = re.compile(
    r".*(File|PyFunc|Debug|Reader|Vocab|Dataset|Queue|Barrier|Accumulator|Rpc|Send|Recv|CustomCall|XlaLaunch|TPU).*"
    r"|Abort|ImmutableConst|Copy(Host)?|Decode(Proto|Compressed).*|EncodeProto|BatchFunction|Unbatch|_(?!Fused|Mkl).*"
)
_TABLE_FILES = re.compile(r"InitializeTableFromTextFile(V2)?")
_MAKES_NO_PATH = re.compile(
    rf"{ARGUMENT}|(Placeholder|Identity).*|.*(Var|Table).*|.*PartitionedCall|NoOp|Assign|Range|Cast|Size"
)
_REPEATABLE = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


class Defuser:
    def __init__(self, library: Library, config: Any, *, reads_tables: bool = False) -> None:
        """A call runs by settings of its own, not the session's. `config`, unless None, takes their place."""
        self._library, self._config, self._reads_tables = library, config, reads_tables
        self._copies: dict[str, str] = {}
        self._culprits: dict[str, Operation] = {}
        """For each function that cannot be run, an op that it needs."""

    def graph(self, operations: Operations, roots: Sequence[str], skipped: Container[str] = ()) -> dict[str, Operation]:
        """What the roots need, less `skipped` and any effect that is only awaited. Raises `CannotRun` if it is read."""
        needed = ancestors(operations, roots)
        for function in self._library.reachable(needed.values()):
            if function not in self._copies and function not in self._culprits:
                self._function(function)
        safe, culprits = self._defuse(needed, skipped)
        for root in roots:
            if culprit := culprits.get(root):
                if not definition(culprit.kind):
                    raise CannotRun(str(unknown_op(culprit)))
                raise CannotRun(f"bnfold does not run {culprit.name!r}: a {culprit.kind} reaches outside the model")
        return ancestors(safe, roots)

    def _function(self, name: str) -> None:
        body = self._library.body(name)
        safe, culprits = self._defuse(body.needed(), ())
        if culprit := next((culprits[ref.node] for ref in body.results if ref.node in culprits), None):
            self._culprits[name] = culprit
        else:
            effects = tuple(effect for effect in body.effects if effect not in culprits)
            self._copies[name] = self._library.add(name, replace(body, operations=safe, effects=effects), {}, {})

    def _defuse(
        self, ordered: Operations, skipped: Container[str]
    ) -> tuple[dict[str, Operation], dict[str, Operation]]:
        """The operations that may run; and for each other, the op that stops it."""
        safe: dict[str, Operation] = {}
        culprits: dict[str, Operation] = {}
        names = Names(ordered)
        for name, operation in ordered.items():
            if operation.kind == "Print":
                operation = identity(operation, operation.inputs[0], operation["T"])
            if culprit := self._culprit(operation, culprits):
                culprits[name] = culprit
                continue
            if operation.controls:
                controls = tuple(each for each in operation.controls if each not in culprits and each not in skipped)
                operation = replace(operation, controls=controls)
            safe.update({each.name: each for each in self._repeatable(self._calling_copies(operation), names)})
        # A loop's Merge comes before the end of the loop, so what stops that end stops everything.
        if stopped := [culprit for name, culprit in culprits.items() if ordered[name].kind.endswith("NextIteration")]:
            return {}, dict.fromkeys(ordered, stopped[0])
        return safe, culprits

    def _culprit(self, operation: Operation, culprits: dict[str, Operation]) -> Operation | None:
        inherited = [culprits.get(ref.node) for ref in operation.inputs]
        inherited += [self._culprits.get(function) for function in self._library.called_by(operation)]
        return next(filter(None, inherited), None if self._is_harmless(operation.kind) else operation)

    def _is_harmless(self, kind: str) -> bool:
        if kind == ARGUMENT or kind in self._library or (self._reads_tables and _TABLE_FILES.fullmatch(kind)):
            return True
        declared = definition(kind)
        if declared is None or _UNMARKED_EFFECTS.fullmatch(kind):
            return False
        return not declared.is_stateful or bool(_STATE_IN_MEMORY.fullmatch(kind))

    def _calling_copies(self, operation: Operation) -> Operation:
        if not any(self._library.called_by(operation)):
            return operation
        copy = self._library.renamed_calls(operation, self._copies.__getitem__)
        if operation.kind in CALLS and self._config is not None:
            settings = {"config": AttrValue(s=b""), "config_proto": AttrValue(s=self._config.SerializeToString())}
            return replace(copy, attrs={**copy.attrs, **settings})
        return replace(copy, kind=self._copies.get(operation.kind, operation.kind))

    def _repeatable(self, operation: Operation, names: Names) -> list[Operation]:
        if operation.kind not in _REPEATABLE:
            return [operation]
        # One seed for all, as an op's name differs between a function and its inlined copy.
        seed = constant(names.fresh(f"{operation.name}/seed"), np.array([1, 2], np.int64), (operation.inputs[0].node,))
        attrs = {"dtype": operation.attrs["dtype"], "T": operation.attrs["T"], "Tseed": AttrValue(type=seed["dtype"])}
        return [
            seed,
            replace(operation, kind=_REPEATABLE[operation.kind], inputs=(*operation.inputs, seed.output), attrs=attrs),
        ]


def names_only_local_files(initializers: Collection[Operation], library: Library) -> bool:
    """Whether the files from which tables are filled can only be assets or plain paths, rather than URLs."""
    bodies = [library.body(function).needed().values() for function in library.reachable(initializers)]
    for operation in itertools.chain(initializers, *bodies):
        if operation.kind == "Const":
            array = operation.array
            if b"://" in (operation["value"].SerializeToString() if array is None else repr(array.tolist()).encode()):
                return False
        elif not _MAKES_NO_PATH.fullmatch(operation.kind):
            return False
    return True
