"""Changing a model as the user asks before it is read: pinned inputs, other outputs, and branches that this settles."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from bnfold.adapters.binding import conform, no_such
from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.analysis import Analysis
from bnfold.adapters.onnx.flat import Flat, calls_of, tag
from bnfold.adapters.onnx.step import Step
from bnfold.adapters.protocol import Input
from bnfold.errors import InputError


def declared(value: ValueInfoProto) -> Input:
    return Input(value.name, protos.shape_of(value.type), protos.dtype_of(value.type))


def pin_inputs(flat: Flat, feed: Mapping[str, Any]) -> None:
    graph = flat.model.graph
    inputs = {value.name: value for value in graph.input if value.name not in flat.listed}
    for name, given in feed.items():
        if name not in inputs:
            raise no_such("input", name, inputs)
        if protos.dtype_of(inputs[name].type) is None:
            raise InputError(f"the input {name!r} is not a tensor of numbers, so feed cannot pin it")
        default = next((tensor for tensor in graph.initializer if tensor.name == name), None)
        tensor = graph.initializer.add(name=name) if default is None else default
        flat.weights.store(conform(given, declared(inputs[name])).copy(), tensor)
        if flat.model.ir_version < 4:
            flat.listed.add(name)
    protos.replace_all(graph.input, (v for v in graph.input if v.name not in feed or v.name in flat.listed))


def choose_outputs(flat: Flat, names: Sequence[str]) -> None:
    graph = flat.model.graph
    old = {value.name: value for value in graph.output}
    values = Analysis(flat).values
    visible = dict.fromkeys([*protos.given_names(graph), *protos.produced_names(graph.node)])
    chosen = []
    for name in dict.fromkeys(names):
        if name not in visible:
            raise no_such("tensor", name, visible)
        if name not in old and values[name].type.WhichOneof("value") is None:
            raise InputError(f"the type of {name!r} is not known, so it cannot be an output; declare it in the model")
        chosen.append(old.get(name) or helper.make_value_info(name, protos.anonymous(values[name].type)))
    protos.replace_all(graph.output, chosen)
    for node in graph.node:
        if any(name in names for name in node.output):
            flat.touch(node)
    flat.remove_dead(old)


def settle_branches(flat: Flat) -> list[str]:
    """Put the branch that is always taken in the place of each If that holds a batch norm. Returns a note for each."""
    if not any(_holds_norm(node) for node in protos.all_nodes(flat.model.graph.node) if node.op_type == "If"):
        return []
    taken = {protos.first_output(step.node): branch for step in Analysis(flat).steps if (branch := _taken(step))}
    if not taken:
        return []
    notes, suspects = [], []
    for graph in reversed(protos.all_graphs(flat.model.graph)):
        nodes, node_names = [], {node.name for node in graph.node}
        for node in graph.node:
            if (branch := taken.get(protos.first_output(node))) is None:
                nodes.append(node)
                continue
            notes.append(f"{protos.label(node)} always takes its {branch.replace('_', ' ')}, which replaces it")
            flat.touch(node)
            suspects += protos.reads(node)
            body: GraphProto = protos.attributes(node)[branch]
            for inner in body.node:
                if inner.name and inner.name in node_names:
                    inner.name = flat.fresh(inner.name)
                node_names.add(inner.name)
            nodes += body.node
            for result, name in zip(body.output, node.output, strict=False):
                nodes.append(helper.make_node("Identity", [result.name], [name]))
                tag(nodes[-1], tuple(calls_of(node)))
            graph.initializer.extend(body.initializer)
            graph.sparse_initializer.extend(body.sparse_initializer)
            graph.value_info.extend(body.value_info)
        protos.replace_all(graph.node, nodes)
    # Names that two branches shared may now meet.
    flat.spellings = {}
    flat.remove_dead(suspects)
    return notes


def _taken(step: Step) -> str | None:
    condition = step.optional(0)
    if step.op != "If" or condition is None or condition.load is None or condition.size != 1:
        return None
    branch = "then_branch" if condition.load().item() else "else_branch"
    return branch if _holds_norm(step.node) and branch in step.attributes else None


def _holds_norm(node: NodeProto) -> bool:
    return any(inner.op_type == "BatchNormalization" for inner in protos.all_nodes([node]))
