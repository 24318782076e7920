"""A graph's library of functions, and graphs built from operations."""

import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef

from bnfold import limits
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Operations,
    Ref,
    ancestors,
    definition,
    invalid,
    length,
    parse_all,
    serialise,
)
from bnfold.errors import InputError

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
ARGUMENT = "argument"
"""The kind of the operations that stand for a function's arguments in its body."""


@dataclass(frozen=True)
class Body:
    operations: Operations
    arguments: tuple[str, ...]
    results: tuple[Ref, ...]
    effects: tuple[str, ...]
    """Nodes that run although no result needs them."""

    def needed(self) -> dict[str, Operation]:
        return ancestors(self.operations, [*(ref.node for ref in self.results), *self.effects])


class Library:
    """Functions by name. It grows as changed copies are added; a graph that is built takes only those that it calls."""

    def __init__(self, graph_def: Any) -> None:
        self._versions = graph_def.versions
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._names = Names(self._functions)
        self._bodies: dict[str, Body] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    @property
    def producer(self) -> int:
        return int(self._versions.producer)

    def signature(self, name: str) -> Any:
        if name not in self._functions:
            raise invalid(f"it calls a function {name!r} that it does not hold")
        return self._functions[name].signature

    def called_by(self, operation: Operation) -> Iterator[str]:
        if operation.kind in self._functions:
            yield operation.kind
        elif operation.kind != "Const":
            for value in operation.attrs.values():
                yield from (function.name for function in (value.func, *value.list.func) if function.name)

    def renamed_calls(self, operation: Operation, rename: Callable[[str], str]) -> Operation:
        """A copy that calls other functions, and whose attributes are its own to change."""
        attrs = {key: AttrValue() for key in operation.attrs}
        for key, value in attrs.items():
            value.CopyFrom(operation.attrs[key])
            for function in (value.func, *value.list.func):
                if function.name:
                    function.name = rename(function.name)
        return replace(operation, attrs=attrs)

    def reachable(self, operations: Iterable[Operation]) -> list[str]:
        """Every function that some operations may call, callees first."""
        callees: dict[str, list[str]] = {}
        pending = [name for operation in operations for name in self.called_by(operation)]
        while pending:
            if (name := pending.pop()) not in callees:
                callees[name] = [
                    each for inner in self.body(name).operations.values() for each in self.called_by(inner)
                ]
                pending += callees[name]
        try:
            return list(graphlib.TopologicalSorter(callees).static_order())
        except graphlib.CycleError as error:
            raise invalid(f"the function {error.args[1][0]!r} calls itself") from error

    def check_limits(self, operations: Operations) -> None:
        """Refuse a graph that would be too deep or too large once its calls are laid out flat."""
        depths: dict[str, int] = {}
        sizes: dict[str, int] = {}

        def measure(inner: Operations) -> tuple[int, int]:
            called = [name for operation in inner.values() for name in self.called_by(operation)]
            return max((depths[name] + 1 for name in called), default=0), len(inner) + sum(
                map(sizes.__getitem__, called)
            )

        for name in self.reachable(operations.values()):
            depths[name], sizes[name] = measure(self.body(name).operations)
        depth, size = measure(operations)
        limits.check("the depth of the graph's function calls", depth, limits.NESTING_DEPTH)
        limits.check("the number of nodes, with those of each function call,", size, limits.NODES)

    def body(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = self._parse(self.signature(name), self._functions[name])
        return self._bodies[name]

    def add(self, like: str, body: Body, argument_types: dict[int, int], result_types: dict[int, int]) -> str:
        """Store a changed copy of a function, with new types at some positions, and return its name."""
        old, function = self._functions[like], FunctionDef()
        signature = function.signature
        signature.CopyFrom(old.signature)
        signature.name = self._names.fresh(like)
        for arguments, types in ((signature.input_arg, argument_types), (signature.output_arg, result_types)):
            for position, dtype in types.items():
                arguments[position].type = dtype
                arguments[position].ClearField("handle_data")
        for key in old.attr.keys() - {"_input_shapes"}:
            function.attr[key].CopyFrom(old.attr[key])

        def reference(ref: Ref) -> str:
            producer = body.operations[ref.node]
            return ref.node if producer.kind == ARGUMENT else f"{ref.node}:{self._output_names(producer)[ref.port]}"

        for operation in body.needed().values():
            if operation.kind != ARGUMENT:
                serialise(operation, function.node_def.add(), reference)
        function.ret.update(
            {out.name: reference(ref) for out, ref in zip(signature.output_arg, body.results, strict=True)}
        )
        function.control_ret.update({name: name for name in body.effects})
        signature.control_output[:] = body.effects
        self._functions[signature.name] = function
        return str(signature.name)

    def graph_def(self, operations: Operations) -> Any:
        graph_def = tf.compat.v1.GraphDef(versions=self._versions)
        for operation in operations.values():
            serialise(operation, graph_def.node.add())
        if called := self.reachable(operations.values()):
            graph_def.library.function.extend(self._functions[name] for name in called)
        return graph_def

    def _output_names(self, operation: Operation) -> Sequence[str]:
        """Inside a function, a tensor is `node:argument:index`."""
        declared = definition(operation.kind) or self.signature(operation.kind)
        return [f"{out.name}:{index}" for out in declared.output_arg for index in range(length(operation, out))]

    def _parse(self, signature: Any, function: Any) -> Body:
        arguments = tuple(argument.name for argument in signature.input_arg)
        # Ports can be worked out only once every node's attributes are known.
        unlinked = parse_all(function.node_def, Ref)
        ports = {argument: Ref(argument) for argument in arguments}
        for name, operation in unlinked.items():
            if definition(operation.kind) or operation.kind in self:
                ports |= {f"{name}:{out}": Ref(name, port) for port, out in enumerate(self._output_names(operation))}

        def link(text: str) -> Ref:
            if text in ports:
                return ports[text]
            if (producer := unlinked.get(text.partition(":")[0])) and not definition(producer.kind):
                raise unknown_op(producer)
            raise invalid(f"the function {signature.name!r} refers to a tensor {text!r} that it does not hold")

        operations = {argument: Operation(argument, ARGUMENT) for argument in arguments}
        for name, operation in unlinked.items():
            operations[name] = replace(operation, inputs=tuple(link(ref.node) for ref in operation.inputs))
        results = tuple(link(function.ret.get(out.name, out.name)) for out in signature.output_arg)
        effects = tuple(sorted(function.control_ret.values()))
        return Body(operations, arguments, results, effects)


def unknown_op(operation: Operation) -> InputError:
    return InputError(
        f"{operation.name!r} is a {operation.kind}, an op that this TensorFlow does not have; "
        "load the module that registers it with --import"
    )
