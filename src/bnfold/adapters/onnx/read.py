"""Translating an analysed model into the planner's graph, with its subgraphs laid out flat."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from onnx import GraphProto

from bnfold.adapters.onnx import elementwise, layout, linear, protos
from bnfold.adapters.onnx.analysis import Analysis, blaming
from bnfold.adapters.onnx.step import Reading, Step, Unknown, Unreadable, Value
from bnfold.adapters.onnx.weights import FLOATS
from bnfold.graph import Graph, Opaque, Refusal, Tensor

_READERS = {**linear.READERS, **elementwise.READERS, **layout.READERS}
_READS_NO_VALUES = ("Shape", "Size", "Constant")


@dataclass(frozen=True)
class Site:
    """The source of a node of the graph."""

    step: Step
    reading: Reading


@dataclass(frozen=True)
class Gates:
    """The source of a tensor that exists only inside a recurrent op: its input, projected by its input kernel."""

    output: str
    """The op's first output, which identifies it."""


def read(analysis: Analysis, main: GraphProto) -> Graph:
    reader = _Reader(analysis)
    for step in analysis.steps:
        with blaming(step.node):
            reader.translate(step)
    for output in main.output:
        for tensor in reader.tensors([analysis.values[output.name]]):
            tensor.pinned = Refusal(f"{output.name} is an output of the model")
    return reader.graph


class _Reader:
    def __init__(self, analysis: Analysis) -> None:
        self.graph = Graph()
        self._values = analysis.values
        self._tensors: dict[Value, Tensor] = {}

    def tensors(self, values: Sequence[Value | None]) -> list[Tensor]:
        variables = [value for value in values if value is not None and value.load is None]
        for value in variables:
            if value not in self._tensors:
                self._tensors[value] = Tensor(value.name, value.shape, value.dtype, source=value.name)
        return [self._tensors[value] for value in variables]

    def translate(self, step: Step) -> None:
        outputs = [self._values[name] for name in step.node.output if name]
        if step.op in _READS_NO_VALUES or not self.tensors(outputs):
            return
        try:
            if step.op in layout.PIXEL_SHUFFLES:
                self._pixel_shuffle(step, outputs[0])
                return
            readings = self._readings(step, outputs)
        except Unknown as unknown:
            refusal = unknown.refusal if isinstance(unknown, Unreadable) else None
            if step.node.op_type == "BatchNormalization":
                unexplained = Refusal(f"{step.name} is no standard batch norm on a floating-point input")
                self.graph.unreadable.append((step.name, refusal or unexplained))
            results = [self._values[value.name] for graph in protos.subgraphs(step.node) for value in graph.output]
            self._opaque(step, self.tensors([*step.inputs, *results]), outputs, refusal)
            return
        if step.op in linear.RECURRENT:
            self._recurrent(step, readings[0], outputs)
            return
        # Dropout's mask, the one output left over, does not depend on the values.
        for reading, tensor in zip(readings, self.tensors(outputs), strict=False):
            self._add(step, reading, tensor)
        parameters = [value for position, value in enumerate(step.inputs) if position not in readings[0].data]
        for tensor in self.tensors(parameters):
            tensor.pinned = Refusal(f"{step.name} takes {tensor.name} as a parameter")

    def _readings(self, step: Step, outputs: Sequence[Value]) -> list[Reading]:
        if step.op == "BatchNormalization" and step.input().shape is None:
            raise Unreadable(f"the rank of {step.name}'s input is not known", "declare its shape in the model")
        if not step.op or step.input().type.tensor_type.elem_type not in FLOATS:
            raise Unknown
        shapes = [value.shape for value in outputs if value.shape is not None]
        if step.op in _READERS:
            readings = [_READERS[step.op](step)]
        elif step.op in layout.RESHAPES and shapes:
            readings = [layout.reshape(step, shapes[0])]
        elif step.op == "Split" and len(shapes) == len(step.node.output):
            readings = layout.split(step, shapes)
        else:
            raise Unknown
        for position in readings[0].data:
            if step.is_constant(position):
                raise Unreadable(f"{step.name} works on a constant")
            step.shape(position)
        if step.op not in linear.RECURRENT and (not step.node.output[0] or outputs[0].shape is None):
            raise Unknown
        return readings

    def _add(self, step: Step, reading: Reading, output: Tensor) -> None:
        inputs = self.tensors([step.inputs[position] for position in reading.data])
        site = Site(step, reading)
        self.graph.add(step.name, step.op, reading.op, inputs, [output], locked=reading.locked, source=site)

    def _opaque(self, step: Step, inputs: Sequence[Tensor], outputs: Sequence[Value], locked: Refusal | None) -> None:
        self.graph.add(step.name, step.node.op_type, Opaque(), inputs, self.tensors(outputs), locked=locked)

    def _pixel_shuffle(self, step: Step, output: Value) -> None:
        if output.shape is None or step.is_constant(0):
            raise Unknown
        stages = layout.pixel_shuffle(step, output.shape)
        inner = [Tensor(output.name, shape, output.dtype) for _, shape in stages[:-1]]
        chain = [*self.tensors([step.input()]), *inner, *self.tensors([output])]
        for (reading, _), (before, after) in zip(stages, pairwise(chain), strict=True):
            self.graph.add(step.name, step.op, reading.op, [before], [after], source=Site(step, reading))

    def _recurrent(self, step: Step, reading: Reading, outputs: Sequence[Value]) -> None:
        assert isinstance(reading, linear.Weighted)
        shape = (*step.shape()[:2], reading.op.kernel.shape[1])
        gates = Tensor(f"{step.name} gates", shape, step.input().dtype, source=Gates(outputs[0].name))
        self._add(step, reading, gates)
        self._opaque(step, [gates, *self.tensors(step.inputs[1:])], outputs, None)
