"""The working form of a model: functions inlined, every value's name unique, heavy data detached; and the way back."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.weights import ExternalModel, Weights, stubs, where

_CALLS = "bnfold.calls"
"""The metadata key under which an inlined node lists the calls that it came from, outermost first."""


@dataclass
class Flat:
    model: ModelProto
    weights: Weights
    external: ExternalModel | None
    """The model that was opened, unless it was a plain ModelProto."""
    listed: set[str]
    """Initializers that are also inputs only because the exporter lists them all."""
    names: set[str]
    """Every name of a value or node that is taken."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The user's names for values that were renamed because another subgraph has one of the same name."""
    calls: list[NodeProto] = field(default_factory=list)
    opened: set[int] = field(default_factory=set)
    """The calls in which something has changed. They stay inlined, and the others are restored."""
    suffixes: Counter[str] = field(default_factory=Counter)

    @cached_property
    def initializers(self) -> dict[str, TensorProto | SparseTensorProto]:
        """Those of every graph. For use once the model has stopped changing."""
        graphs = protos.all_graphs(self.model.graph)
        sparse = {tensor.values.name: tensor for graph in graphs for tensor in graph.sparse_initializer}
        return {**sparse, **{tensor.name: tensor for graph in graphs for tensor in graph.initializer}}

    @property
    def closed_calls(self) -> list[NodeProto]:
        return [call for number, call in enumerate(self.calls) if number not in self.opened]

    def copy(self) -> Flat:
        return replace(
            self,
            model=copy.deepcopy(self.model),
            weights=Weights(dict(self.weights.sources)),
            listed=set(self.listed),
            names=set(self.names),
            calls=copy.deepcopy(self.calls),
            opened=set(self.opened),
            suffixes=self.suffixes.copy(),
        )

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self.names:
            self.suffixes[wish] += 1
            name = f"{wish}_{self.suffixes[wish]}"
        self.names.add(name)
        return name

    def touch(self, node: NodeProto) -> None:
        self.opened.update(calls_of(node))

    def rename(self, renames: Mapping[str, str]) -> None:
        _rename(self.model.graph, self.calls, renames)

    def remove_dead(self, suspects: Iterable[str]) -> None:
        """Remove those of these values that nothing reads, then what only they read. Older dead code is left."""
        graphs = protos.all_graphs(self.model.graph)
        nodes = [node for graph in graphs for node in graph.node]
        producers = {name: node for node in nodes for name in node.output}
        uses = Counter(name for node in (*nodes, *self.closed_calls) for name in protos.reads(node))
        uses.update(value.name for graph in graphs for value in graph.output)
        uses.update({value.name for graph in graphs for value in graph.input} - self.listed)
        dead: set[str] = set()
        pending = [name for name in suspects if name]
        while pending:
            name = pending.pop()
            if name in dead or uses[name]:
                continue
            if (node := producers.get(name)) is None:
                dead.add(name)
            elif not any(uses[output] for output in node.output):
                self.touch(node)
                dead.update(protos.produced_names([node]))
                inputs = protos.reads(node)
                uses.subtract(inputs)
                pending += inputs
        for graph in reversed(graphs):
            protos.replace_all(graph.node, (node for node in graph.node if protos.first_output(node) not in dead))
            for entries in (graph.input, graph.initializer, graph.value_info):
                protos.replace_all(entries, (entry for entry in entries if entry.name not in dead))

    def restored(self) -> ModelProto:
        """The model as its user should see it, but with its heavy data still detached."""
        model = copy.deepcopy(self.model)
        if self.calls:
            self._restore_calls(model)
        _rename(model.graph, [], self.spellings)
        return model

    def export(self) -> ModelProto | ExternalModel:
        model = self.restored()
        data: dict[str, Any] = {}
        for stub in stubs(model):
            if self.external and not isinstance(self.weights.source(stub), TensorProto):
                location = where(stub)["location"]
                data[location] = self.weights.sources[location]
            else:
                self.weights.embed(stub)
        return replace(self.external, proto=model, data=data) if self.external else model

    def _restore_calls(self, model: ModelProto) -> None:
        graphs = [model.graph]
        for graph in graphs:
            nodes: dict[int | str, NodeProto] = {}
            for position, node in enumerate(graph.node):
                calls = calls_of(node)
                closed = next((call for call in calls if call not in self.opened), None)
                if closed is not None:
                    nodes[closed] = self.calls[closed]
                    continue
                if calls:
                    del node.metadata_props[-1]
                nodes[f"node {position}"] = node
            protos.replace_all(graph.node, nodes.values())
            graphs += [inner for node in graph.node for inner in protos.subgraphs(node)]
        emptied = _called(model, (self.calls[call] for call in self.opened)) - _called(model, model.graph.node)
        # A function that the model never called stays, and so must those that it calls.
        emptied -= _called(model, (node for f in model.functions if function_key(f) not in emptied for node in f.node))
        protos.replace_all(model.functions, (f for f in model.functions if function_key(f) not in emptied))


type FunctionKey = tuple[str, str, str]


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def call_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def tag(node: NodeProto, calls: tuple[int, ...]) -> None:
    if calls:
        node.metadata_props.add(key=_CALLS, value=" ".join(map(str, calls)))


def calls_of(node: NodeProto) -> list[int]:
    tags = node.metadata_props
    return [int(call) for call in tags[-1].value.split()] if tags and tags[-1].key == _CALLS else []


def _called(model: ModelProto, nodes: Iterable[NodeProto]) -> set[FunctionKey]:
    """The functions that these nodes call, directly or through others."""
    functions = {function_key(function): function for function in model.functions}
    found = set()
    pending = protos.all_nodes(nodes)
    while pending:
        key = call_key(pending.pop())
        if key in functions and key not in found:
            found.add(key)
            pending += protos.all_nodes(functions[key].node)
    return found


def _rename(main: GraphProto, calls: Iterable[NodeProto], renames: Mapping[str, str]) -> None:
    def rename(name: str) -> str:
        return renames.get(name, name)

    if not renames:
        return
    for graph in protos.all_graphs(main):
        protos.rename_declared(graph, rename)
    for node in (*protos.all_nodes(main.node), *calls):
        protos.rename_in_node(node, rename)
