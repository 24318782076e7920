"""Making a model's working form, and refusing one whose wiring is broken or whose size is past the limits."""

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from bnfold import limits
from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.flat import Flat, FunctionKey, call_key, function_key, tag
from bnfold.adapters.onnx.weights import FLOATS, ExternalModel, Weights, stubs
from bnfold.errors import InputError

_SUBGRAPH_DEPTH = 30
"""Protobuf parses 100 levels of messages, and each subgraph takes three."""
_VARIADIC_FROM = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Concat", "Einsum", "SequenceConstruct"), 0),
    "Scan": 1,
    "SequenceMap": 1,
    "Loop": 2,
}
"""The input at which an op's list of any length starts."""


def flatten(source: object) -> Flat:
    if not isinstance(source, ModelProto | ExternalModel):
        raise InputError(f"a {type(source).__name__} is not a whole ONNX model; pass the ModelProto")
    external = source if isinstance(source, ExternalModel) else None
    model, data = (source.proto, source.data) if isinstance(source, ExternalModel) else (source, {})
    if not model.graph.output:
        raise InputError("the model's graph has no outputs; export it again")
    if (opset := protos.standard_opset(model)) > defs.onnx_opset_version():
        raise InputError(f"the model's opset, {opset}, is newer than the installed onnx package; upgrade onnx")
    functions = {function_key(function): function for function in model.functions}
    limits.check("the number of nodes", _Sizes(functions).count(model.graph.node), limits.NODES)
    names: set[str] = set()
    for graph in protos.all_graphs(model.graph):
        names.update(protos.given_names(graph), protos.produced_names(graph.node), (node.name for node in graph.node))
    flat = Flat(ModelProto(), Weights(dict(data)), external, _listed(model), names)
    protos.copy_fields(model, flat.model, skip=["graph"])
    _Flattener(flat, functions).graph(model.graph, flat.model.graph, _Scope())
    for stub in stubs(flat.model):
        flat.weights.source(stub)
    return flat


def _listed(model: ModelProto) -> set[str]:
    """Until IR version 4 every initializer had to be an input too, and some exporters still list them all."""
    inputs = {value.name for value in model.graph.input}
    weights = [tensor.name for tensor in model.graph.initializer if tensor.data_type in FLOATS]
    if model.ir_version < 4 or (len(weights) > 1 and inputs.issuperset(weights)):
        return inputs.intersection(tensor.name for tensor in model.graph.initializer)
    return set()


@dataclass
class _Sizes:
    """Counts the nodes that inlining would give without making them, as calls within calls multiply."""

    functions: Mapping[FunctionKey, FunctionProto]
    known: dict[tuple[FunctionKey, int, int], int] = field(default_factory=dict)

    def count(self, nodes: Sequence[NodeProto], depth: int = 0, subgraph_depth: int = 0) -> int:
        limits.check("the nesting depth of subgraphs", subgraph_depth, _SUBGRAPH_DEPTH)
        limits.check("the nesting depth of subgraphs and functions", depth, limits.NESTING_DEPTH)
        total = len(nodes)
        if total > limits.NODES:
            return total
        for node in nodes:
            total += sum(self.count(graph.node, depth + 1, subgraph_depth + 1) for graph in protos.subgraphs(node))
            if (key := call_key(node)) in self.functions:
                if (place := (key, depth, subgraph_depth)) not in self.known:
                    self.known[place] = self.count(self.functions[key].node, depth + 1, subgraph_depth)
                total += self.known[place]
        return total


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str] = field(default_factory=lambda: ChainMap({"": ""}))
    """What each visible value is called in the working form."""
    prefix: str = ""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    calls: tuple[int, ...] = ()

    def rename(self, name: str) -> str:
        return self.names.get(name, name)


@dataclass
class _Flattener:
    flat: Flat
    functions: Mapping[FunctionKey, FunctionProto]
    claimed: set[str] = field(default_factory=set)

    def graph(self, source: GraphProto, target: GraphProto, outer: _Scope) -> None:
        scope = replace(outer, names=outer.names.new_child())
        self._define([*protos.given_names(source), *protos.produced_names(source.node)], scope)
        for value in source.output:
            if not value.name or value.name not in scope.names:
                raise InputError(f"nothing produces the output {value.name!r}; export the model again")
        protos.copy_fields(source, target, skip=["node", "initializer"])
        for tensor in source.initializer:
            self.flat.weights.detach(tensor, target.initializer.add())
        protos.rename_declared(target, scope.rename)
        self._nodes(source.node, target, scope)

    def _define(self, names: Iterable[str], scope: _Scope) -> None:
        own = scope.names.maps[0]
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"the name {name!r} is damaged; download or export the model again")
            if name in own:
                raise InputError(f"the value {name!r} is defined twice; export the model again")
            unique = self.flat.fresh(scope.prefix + name) if scope.prefix or name in self.claimed else name
            if unique != name and not scope.prefix and name not in scope.names:
                self.flat.spellings[unique] = name
            self.claimed.add(unique)
            own[name] = unique

    def _nodes(self, nodes: Sequence[NodeProto], target: GraphProto, scope: _Scope) -> None:
        for node in _in_order(nodes):
            for name in node.input:
                if name not in scope.names:
                    raise InputError(
                        f"node {protos.label(node)!r} reads {name!r}, which nothing produces; export the model again"
                    )
            function = self.functions.get(call_key(node))
            if function is None or protos.subgraphs(node):
                self._copy(node, target.node.add(), scope)
                tag(target.node[-1], scope.calls)
            else:
                self._inline(node, function, target, scope)

    def _copy(self, source: NodeProto, target: NodeProto, scope: _Scope) -> None:
        protos.copy_fields(source, target, skip=["attribute"])
        protos.rename_in_node(target, scope.rename)
        _check_no_gap(target)
        if scope.prefix and source.name:
            target.name = self.flat.fresh(scope.prefix + target.name)
        for written in source.attribute:
            value = scope.arguments.get(written.ref_attr_name) if written.ref_attr_name else written
            if value is None:
                continue
            attribute = target.attribute.add()
            protos.copy_fields(value, attribute, skip=["t", "g", "graphs"])
            if written.ref_attr_name:
                attribute.name = str(written.name)
            if value.HasField("t"):
                self.flat.weights.detach(value.t, attribute.t)
            for graph in protos.graphs_in(value):
                self.graph(graph, attribute.g if value.HasField("g") else attribute.graphs.add(), scope)

    def _inline(self, node: NodeProto, function: FunctionProto, target: GraphProto, outer: _Scope) -> None:
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise InputError(f"node {protos.label(node)!r} does not match its function; export the model again")
        call = NodeProto()
        self._copy(node, call, outer)
        self._import_opsets(function)
        bound = {"": "", **dict.fromkeys(function.input, ""), **dict(zip(function.input, call.input, strict=False))}
        produced = protos.produced_names(function.node)
        results = [(inner, name) for inner, name in zip(function.output, call.output, strict=False) if name]
        returned = {inner: name for inner, name in results if inner in produced}
        scope = _Scope(
            ChainMap(bound | returned),
            prefix=self.flat.fresh(f"{protos.label(call)}/"),
            arguments={attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)},
            calls=(*outer.calls, len(self.flat.calls)),
        )
        self.flat.calls.append(call)
        self._define((name for name in produced if name not in returned), scope)
        self._nodes(function.node, target, scope)
        for inner, name in results:
            if not scope.names.get(inner):
                raise InputError(f"nothing produces the output {inner!r} of {function.name!r}; export the model again")
            if scope.names[inner] != name:
                target.node.append(helper.make_node("Identity", [scope.names[inner]], [name]))
                tag(target.node[-1], scope.calls)

    def _import_opsets(self, function: FunctionProto) -> None:
        imports = self.flat.model.opset_import
        domains = {entry.domain for entry in imports}
        imports.extend(entry for entry in function.opset_import if entry.domain not in domains)


def _check_no_gap(node: NodeProto) -> None:
    """onnx's checks allow an empty name in a list of any length, and ONNX Runtime crashes on one."""
    op = protos.standard_op(node)
    if op in _VARIADIC_FROM and "" in node.input[_VARIADIC_FROM[op] :]:
        raise InputError(f"node {protos.label(node)!r} lacks one of its inputs; export the model again")
    if op == "Split" and "" in node.output:
        raise InputError(f"node {protos.label(node)!r} lacks one of its outputs; export the model again")


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Producers first. The format requires it, but ONNX Runtime does not, and graph editors leave files unsorted."""
    positions = {name: position for position, node in enumerate(nodes) for name in node.output}
    needs = {
        position: [positions[name] for name in protos.reads(node) if name in positions]
        for position, node in enumerate(nodes)
    }
    if all(earlier < position for position, producers in needs.items() for earlier in producers):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        name = protos.label(nodes[error.args[1][0]])
        raise InputError(f"node {name!r} depends on its own output; export the model again") from error
