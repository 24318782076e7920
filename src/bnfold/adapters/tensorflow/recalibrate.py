"""Recalibrating a TensorFlow graph: sessions run the frozen operations between its batch norms."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import tensorflow as tf

from bnfold.adapters.protocol import Request
from bnfold.adapters.staged import Cut, Operation, Stage, StagedCalibrator, Values, refuse_live_options
from bnfold.adapters.tensorflow import open_model, run
from bnfold.adapters.tensorflow.freeze import Frozen
from bnfold.adapters.tensorflow.model import Model
from bnfold.adapters.tensorflow.operations import Names, Ref, placeholder
from bnfold.graph import Affine
from bnfold.statistics.calibrator import Job


def open_calibrator(model: Any, request: Request, job: Job) -> StagedCalibrator:
    refuse_live_options(job, "a TensorFlow graph")
    subject = open_model(model, request)
    graph, frozen = subject.read([]), subject.frozen
    is_unconditional = run.is_unconditional(frozen)
    cuts, inner = [], []
    for node in graph.nodes:
        if not isinstance(node.op, Affine) or node.op.statistics is None:
            continue
        if not is_unconditional(node.output.source):
            inner.append(node.name)
            continue
        axis = len(node.output.shape or ()) - node.op.scale.ndim
        dtype = np.dtype(np.float32 if "U" in node.source.operation.attrs else node.output.dtype)
        cuts.append(Cut(node, node.op.statistics, str(node.inputs[0].source), str(node.output.source), axis, dtype))
    inputs = [node.name for node in subject.input_nodes.values()]
    compile_stage = partial(_session, subject.opened, frozen, Names(frozen.operations))
    calibrator = StagedCalibrator(subject, graph, inputs, _operations(frozen, is_unconditional), cuts, compile_stage)
    calibrator.skipped |= dict.fromkeys(
        inner, "it lies in a branch that is chosen at run time; feed= can pin the choice"
    )
    return calibrator


def _operations(frozen: Frozen, is_unconditional: Callable[[Ref], bool]) -> list[Operation]:
    """A control edge matters here only within a branch or loop, where it says when a constant exists."""
    nodes = [
        replace(node, controls=()) if is_unconditional(node.output) else node for node in frozen.operations.values()
    ]
    ports = {node.name: {node.name} for node in nodes}
    for ref in (ref for node in nodes for ref in node.inputs):
        ports[ref.node].add(str(ref))
    return [Operation([*map(str, node.inputs), *node.controls], sorted(ports[node.name]), node) for node in nodes]


def _session(model: Model, frozen: Frozen, names: Names, stage: Stage, first: Values) -> Callable[[Values], Values]:
    """There is a stage for each batch norm, so this must cost no more than the stage's own size."""
    stand_ins = {
        name: placeholder(names.fresh("given"), tf.as_dtype(value.dtype).as_datatype_enum)
        for name, value in first.items()
    }
    operations = ChainMap({node.name: node for node in stand_ins.values()}, cast(Any, frozen.operations))
    for node in (operation.source for operation in stage.operations):
        inputs = tuple(stand_ins[str(ref)].output if str(ref) in stand_ins else ref for ref in node.inputs)
        controls = tuple(name for name in node.controls if name not in stand_ins)
        operations[node.name] = replace(node, inputs=inputs, controls=controls)
    call = run.as_frozen(model, replace(frozen, operations=operations), [Ref.parse(name) for name in stage.targets])

    def run_stage(values: Values) -> Values:
        results = call({stand_ins[name].name: value for name, value in values.items()})
        return dict(zip(stage.targets, results, strict=True))

    return run_stage
