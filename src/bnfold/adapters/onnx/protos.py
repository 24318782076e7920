"""Walking ONNX's protobuf messages. Only nesting is recursed into, and `limits.NESTING_DEPTH` bounds it."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from bnfold.graph import Dim, Shape

STANDARD_DOMAINS = ("", "ai.onnx")
_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def standard_op(node: NodeProto) -> str:
    """The op type, or "" for another domain's op, which may share a standard op's name but not its meaning."""
    return node.op_type if node.domain in STANDARD_DOMAINS else ""


def standard_opset(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def first_output(node: NodeProto) -> str:
    """What identifies a node, as its name is optional."""
    return next((name for name in node.output if name), "")


def label(node: NodeProto) -> str:
    return node.name or first_output(node)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def graphs_in(attribute: AttributeProto) -> list[GraphProto]:
    if attribute.type not in _GRAPH_TYPES:
        return []
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute for graph in graphs_in(attribute)]


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    """A graph and all those nested in it, outer ones first."""
    found = [graph]
    for outer in found:
        found.extend(inner for node in outer.node for inner in subgraphs(node))
    return found


def all_nodes(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """These nodes and all those nested in them, outer ones first."""
    found = list(nodes)
    for outer in found:
        found.extend(node for graph in subgraphs(outer) for node in graph.node)
    return found


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    defaults = (attribute for function in model.functions for attribute in function.attribute_proto)
    for attribute in (*defaults, *(attribute for node in nodes for attribute in node.attribute)):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def given_names(graph: GraphProto) -> list[str]:
    """The values that a graph starts with: its inputs and initializers."""
    tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return list(dict.fromkeys([*(value.name for value in graph.input), *(tensor.name for tensor in tensors)]))


def produced_names(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from the graphs around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {*given_names(graph), *produced_names(graph.node)}
        inner = [*(name for child in graph.node for name in reads(child)), *(value.name for value in graph.output)]
        names += [name for name in inner if name not in own]
    return names


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The tensor that a Constant node holds."""
    if standard_op(node) == "Constant" and len(node.attribute) == 1 and node.attribute[0].HasField("t"):
        return node.attribute[0].t
    return None


def stored_tensors(*graphs: GraphProto) -> dict[str, TensorProto]:
    """The initializers of these graphs and the tensors of their Constant nodes, by the name of each value."""
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    nodes = (node for graph in graphs for node in graph.node)
    return stored | {first_output(node): tensor for node in nodes if (tensor := constant_tensor(node)) is not None}


def rename_in_node(node: NodeProto, rename: Callable[[str], str]) -> None:
    node.input[:] = [rename(name) for name in node.input]
    node.output[:] = [rename(name) for name in node.output]


def rename_declared(graph: GraphProto, rename: Callable[[str], str]) -> None:
    """Rename the values that a graph mentions outside its nodes."""
    sparse_values = (sparse.values for sparse in graph.sparse_initializer)
    entries: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse_values]
    for entry in entries:
        if (name := rename(entry.name)) != entry.name:
            entry.name = name


def copy_fields(source: Any, target: Any, *, skip: Container[str]) -> None:
    """Copy a message but for some fields, which may be too heavy to copy and then clear."""
    for field, value in source.ListFields():
        if field.name in skip:
            continue
        if isinstance(value, bytes) and field.type == field.TYPE_STRING:
            # Protobuf reads text that is not UTF-8, such as a path in an exporter's stack trace, but will not set it.
            setattr(target, field.name, value.decode(errors="replace"))
        elif isinstance(value, str | bytes | int | float):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def replace_all(entries: Any, new: Iterable[Any]) -> None:
    """Set a repeated message field, which protobuf does not let one assign."""
    kept = list(new)
    del entries[:]
    entries.extend(kept)


def dtype_of(value_type: TypeProto) -> np.dtype[Any] | None:
    """None for strings, sequences and whatever else is no tensor of numbers."""
    element = value_type.tensor_type.elem_type
    if element == TensorProto.STRING or element not in helper.get_all_tensor_dtypes():
        return None
    return helper.tensor_dtype_to_np_dtype(element)


def shape_of(value_type: TypeProto) -> Shape | None:
    if not value_type.tensor_type.HasField("shape"):
        return None
    return tuple(_size(dim) for dim in value_type.tensor_type.shape.dim)


def _size(dim: Any) -> Dim:
    # Paddle writes -1 for a dynamic size.
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param) or None


def anonymous(declared: TypeProto) -> TypeProto:
    """Without symbols: nothing makes sizes of one name equal, and some exporters call every dynamic size "?"."""
    if (shape := shape_of(declared)) is None:
        return declared
    sizes = [size if isinstance(size, int) else None for size in shape]
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, sizes)
