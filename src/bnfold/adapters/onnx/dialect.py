"""Restating a model in terms that ONNX Runtime accepts. Only the copy that is run changes, never a result."""

import functools

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, helper

from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.weights import Weights

_OLDEST_OPSET = 7
_DROPPED_IN_OPSET_7 = ("broadcast", "is_test", "consumed_inputs", "output_sequence")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")


def move_to_supported_opset(model: ModelProto) -> None:
    for entry in model.opset_import:
        if entry.domain not in protos.STANDARD_DOMAINS:
            continue
        if entry.version < _OLDEST_OPSET:
            # onnx's own converter needs every size to be fixed and declared.
            for graph in reversed(protos.all_graphs(model.graph)):
                protos.replace_all(graph.node, (new for node in graph.node for new in _in_opset_7(node)))
        # An opset that ONNX Runtime does not know yet changes few ops, and it rejects any use of what is new in them.
        entry.version = min(max(entry.version, _OLDEST_OPSET), _newest_opset())


@functools.cache
def _newest_opset() -> int:
    kernels = ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return max(kernel.version_range[0] for kernel in kernels if not kernel.domain)


def _in_opset_7(node: NodeProto) -> list[NodeProto]:
    attributes = protos.attributes(node)
    axis = attributes.get("axis") if attributes.get("broadcast") else 1 if node.op_type == "PRelu" else None
    dropped = (*_DROPPED_IN_OPSET_7, "axis") if node.op_type in _BROADCASTING else _DROPPED_IN_OPSET_7
    protos.replace_all(node.attribute, (attribute for attribute in node.attribute if attribute.name not in dropped))
    if axis is None:
        return [node]
    # The second operand was aligned from `axis` on. With all axes reversed that is the alignment of later opsets.
    (first, second), output = node.input, node.output[0]
    left, padded, right, result = (f"{output} {part}" for part in ("left", "padded", "right", "reversed"))
    padding = helper.make_node("Unsqueeze" if axis else "Identity", [second], [padded], axes=range(axis) or None)
    return [
        helper.make_node("Transpose", [first], [left]),
        padding,
        helper.make_node("Transpose", [padded], [right]),
        helper.make_node(node.op_type, [left, right], [result], node.name),
        helper.make_node("Transpose", [result], [output]),
    ]


def widen_bfloat16(model: ModelProto, weights: Weights) -> None:
    """Compute in float32 instead, as ONNX Runtime itself does for float16 on a CPU."""
    for tensor in protos.all_tensors(model):
        if tensor.data_type == TensorProto.BFLOAT16:
            weights.store(weights.array(tensor).astype(np.float32), tensor)
    for graph in protos.all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
