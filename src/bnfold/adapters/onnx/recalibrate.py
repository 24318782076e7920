"""Recalibrating an ONNX model: ONNX Runtime runs the nodes between its batch norms."""

from functools import partial
from typing import Any

from onnx import ValueInfoProto, helper

from bnfold.adapters.onnx import protos
from bnfold.adapters.onnx.elementwise import STATISTICS
from bnfold.adapters.onnx.flat import Flat
from bnfold.adapters.onnx.session import Session
from bnfold.adapters.onnx.subject import open_model
from bnfold.adapters.protocol import Request
from bnfold.adapters.staged import Cut, Operation, Stage, StagedCalibrator, Values, refuse_live_options
from bnfold.graph import Affine
from bnfold.statistics.calibrator import Job


def open_calibrator(model: Any, request: Request, job: Job) -> StagedCalibrator:
    refuse_live_options(job, "an ONNX model")
    subject = open_model(model, request)
    graph = subject.read([])
    operations = [
        Operation(protos.reads(node), list(filter(None, node.output)), node) for node in subject.flat.model.graph.node
    ]
    outermost = {name for operation in operations for name in operation.writes}
    cuts, inner = [], []
    for node in graph.nodes:
        if not isinstance(node.op, Affine) or node.op.statistics is None:
            continue
        if node.output.source not in outermost:
            inner.append(node.name)
            continue
        dtype = node.source.step.constant(STATISTICS["variance"]).dtype
        cuts.append(Cut(node, node.op.statistics, node.inputs[0].source, node.output.source, 1, dtype))
    inputs = [declared.name for declared in subject.inputs]
    calibrator = StagedCalibrator(subject, graph, inputs, operations, cuts, partial(_session, subject.flat))
    calibrator.skipped |= dict.fromkeys(inner, "it lies inside an If, Loop or Scan; feed= can settle an If's condition")
    return calibrator


def _session(flat: Flat, stage: Stage, first: Values) -> Session:
    inputs = [_declared(name, value) for name, value in first.items()]
    return Session(flat, [operation.source for operation in stage.operations], inputs, stage.targets)


def _declared(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
