"""The type, shape and constant value of everything in a model, found node by node.

Shapes that a file declares for inner values are often stale, so they count only where inference finds no rank.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from bnfold.adapters.onnx import constants, inference, protos
from bnfold.adapters.onnx.flat import Flat
from bnfold.adapters.onnx.step import Step, Unknown, Value
from bnfold.errors import InputError
from bnfold.graph import Shape

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_KEEPS_SHAPE = ("BatchNormalization", "Relu", "LeakyRelu", "Clip", "Identity", "Dropout")
_MALFORMED = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def blaming(node: NodeProto) -> Iterator[None]:
    """Report a node that contradicts its op's definition."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _MALFORMED as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"node {protos.label(node)!r} ({node.op_type}) is invalid: {cause.rstrip('.')}; export the model again"
        ) from error


class Analysis:
    def __init__(self, flat: Flat) -> None:
        self.values: dict[str, Value] = {}
        self.steps: list[Step] = []
        """Producers first, and a subgraph's nodes before the node that holds it."""
        self._flat = flat
        self._opset = protos.standard_opset(flat.model)
        self._symbols = (f"size {number}" for number in itertools.count())
        graphs = protos.all_graphs(flat.model.graph)
        self._declared = {value.name: value.type for graph in graphs for value in (*graph.value_info, *graph.output)}
        self._implied = _implied_shapes(graphs, self._opset)
        self._graph(flat.model.graph, owner=None)

    def _graph(self, graph: GraphProto, owner: Step | None) -> None:
        for tensor in graph.initializer:
            self._hold(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self._define(sparse.values.name, helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims))
        for position, value in enumerate(graph.input):
            if owner is not None:
                self._define(value.name, _body_input(value.type, owner, position))
            elif value.name not in self._flat.listed:
                self._define(value.name, protos.anonymous(value.type))
        for node in graph.node:
            inputs = tuple(self.values[name] if name else None for name in node.input)
            op = protos.standard_op(node)
            step = Step(node, op if inference.schema(op, self._opset) else "", self._opset, inputs)
            for inner in protos.subgraphs(node):
                self._graph(inner, step)
            try:
                with blaming(node):
                    self._node(step)
            except InputError:
                # Exporters guard a Squeeze by an If on the size, so a branch that is never taken may be invalid.
                if owner is None and all(value is None or value.dtype is not None for value in inputs):
                    raise
                step = Step(node, "", self._opset, inputs)
                self._outputs(step, {})
            self.steps.append(step)

    def _node(self, step: Step) -> None:
        node = step.node
        if step.op == "Constant" and len(node.output) == len(node.attribute) == 1:
            tensor = protos.constant_tensor(node)
            if (kind := node.attribute[0].name) in _LITERALS:
                tensor = numpy_helper.from_array(np.array(step.attributes[kind], _LITERALS[kind]))
            if tensor is not None:
                self._hold(node.output[0], tensor)
                return
        if graphs := protos.subgraphs(node):
            self._outputs(step, self._after_subgraphs(step, graphs))
        else:
            self._outputs(step, inference.infer(step, self._flat.model.opset_import))
        if step.op and len(node.output) == 1 and node.output[0]:
            with contextlib.suppress(Unknown):
                constants.evaluate(step, self.values[node.output[0]])

    def _after_subgraphs(self, step: Step, graphs: Sequence[GraphProto]) -> dict[str, TypeProto]:
        """What an If's branches agree on; for a loop's state, what its start and its body agree on."""
        results = [[self.values[value.name] for value in graph.output] for graph in graphs]
        if step.op == "Loop":
            results = [results[0][1:], [value for value in step.inputs[2:] if value is not None]]
        elif step.op != "If":
            return {}
        return {name: _common(*values) for name, *values in zip(step.node.output, *results, strict=False)}

    def _outputs(self, step: Step, found: dict[str, TypeProto]) -> None:
        for name in filter(None, step.node.output):
            value_type = found.get(name, TypeProto())
            if protos.shape_of(value_type) is None and name in self._declared:
                declared = protos.anonymous(self._declared[name])
                if protos.shape_of(declared) is not None or value_type.WhichOneof("value") is None:
                    value_type = declared
            self._define(name, value_type).origin = step

    def _define(self, name: str, value_type: TypeProto) -> Value:
        shape = protos.shape_of(value_type)
        if name in self._implied and value_type.WhichOneof("value") in (None, "tensor_type"):
            implied = self._implied[name]
            element = value_type.tensor_type.elem_type or implied.tensor_type.elem_type
            sizes = protos.shape_of(implied) or ()
            if shape is None or (len(shape) == len(sizes) and not isinstance(shape[1], int)):
                shape = sizes if shape is None else (shape[0], sizes[1], *shape[2:])
                value_type = helper.make_tensor_type_proto(element, shape)
        if shape is not None and None in shape:
            shape = tuple(next(self._symbols) if size is None else size for size in shape)
            value_type = helper.make_tensor_type_proto(value_type.tensor_type.elem_type, shape)
        value = self.values[name] = Value(name, value_type, protos.dtype_of(value_type), shape)
        return value

    def _hold(self, name: str, tensor: TensorProto) -> None:
        value = self._define(name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        if value.dtype is not None and value.size is not None:
            value.load = functools.partial(self._flat.weights.array, tensor)


def _body_input(declared: TypeProto, owner: Step, position: int) -> TypeProto:
    """A loop's state may change size, whatever an exporter saw in the one pass that it traced."""
    shape, start = protos.shape_of(declared), owner.optional(position)
    if owner.op != "Loop" or position < 2 or start is None or declared.WhichOneof("value") not in (None, "tensor_type"):
        return protos.anonymous(declared)
    if shape is None:
        return declared
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, [None] * len(shape))


def _common(first: Value, second: Value) -> TypeProto:
    if not first.type.HasField("tensor_type"):
        return TypeProto()
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = [size if size == other else None for size, other in zip(first.shape, second.shape, strict=True)]
    return helper.make_tensor_type_proto(first.type.tensor_type.elem_type, shape)


def _implied_shapes(graphs: Sequence[GraphProto], opset: int) -> dict[str, TypeProto]:
    """The rank, channels and type that a layer demands of its input: after a custom op, all that is known.

    Only within one graph: a conv in a branch says nothing of the runs that take the other.
    """
    stored = protos.stored_tensors(*graphs)
    implied: dict[str, TypeProto] = {}
    for graph in graphs:
        own = {*protos.given_names(graph), *protos.produced_names(graph.node)}
        for node in reversed(graph.node):
            op = protos.standard_op(node)
            if not node.input or node.input[0] not in own:
                continue
            if op in _KEEPS_SHAPE and protos.first_output(node) in implied:
                implied[node.input[0]] = implied[protos.first_output(node)]
            elif len(node.input) > 1 and (kernel := stored.get(node.input[1])) is not None:
                with blaming(node):
                    if (shape := _demanded(node, list(kernel.dims), opset)) is not None:
                        implied[node.input[0]] = helper.make_tensor_type_proto(kernel.data_type, shape)
    return implied


def _demanded(node: NodeProto, kernel: list[int], opset: int) -> Shape | None:
    op = protos.standard_op(node)
    if op in ("Conv", "ConvTranspose") and len(kernel) > 2:
        channels = kernel[1] * protos.attributes(node).get("group", 1) if op == "Conv" else kernel[0]
        return (None, channels, *[None] * (len(kernel) - 2))
    # From opset 29, Gemm takes any rank.
    if op == "Gemm" and len(kernel) == 2 and opset < 29 and not protos.attributes(node).get("transA"):
        return None, kernel[bool(protos.attributes(node).get("transB"))]
    return None
