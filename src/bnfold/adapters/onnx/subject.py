"""An ONNX model as the core sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from bnfold.adapters.binding import bind
from bnfold.adapters.onnx import protos, request
from bnfold.adapters.onnx.analysis import Analysis
from bnfold.adapters.onnx.flat import Flat
from bnfold.adapters.onnx.flatten import flatten
from bnfold.adapters.onnx.probe import Probe
from bnfold.adapters.onnx.read import read
from bnfold.adapters.onnx.session import Session
from bnfold.adapters.onnx.weights import ExternalModel
from bnfold.adapters.onnx.write import write
from bnfold.adapters.protocol import LONG_BATCH, Input, Request, Result, Sample, Variant
from bnfold.graph import Array, Edits, Graph, Tensor


def open_model(model: Any, options: Request) -> OnnxSubject:
    flat = flatten(model)
    if options.feed:
        request.pin_inputs(flat, options.feed)
    if options.outputs:
        request.choose_outputs(flat, options.outputs)
    return OnnxSubject(flat, request.settle_branches(flat), {}, opened=model)


class OnnxSubject:
    def __init__(
        self,
        flat: Flat,
        notes: Sequence[str],
        renames: Mapping[str, str],
        opened: ModelProto | ExternalModel | None = None,
    ) -> None:
        self.flat = flat
        self._notes = notes
        self._renames = renames
        self._opened = opened

    @cached_property
    def model(self) -> ModelProto | ExternalModel:
        return self.flat.export() if self._opened is None else self._opened

    @property
    def notes(self) -> Sequence[str]:
        functions = sorted({self.flat.calls[call].op_type for call in self.flat.opened})
        inlined = [f"calls of {', '.join(functions)} that changed are now inlined"] if functions else []
        return [*self._notes, *inlined]

    @property
    def inputs(self) -> Sequence[Input]:
        defaults = {tensor.name for tensor in self.flat.model.graph.initializer}
        return [request.declared(value) for value in self._accepted if value.name not in defaults]

    @property
    def _accepted(self) -> list[ValueInfoProto]:
        """The inputs that a caller may give, those with a default included."""
        return [value for value in self.flat.model.graph.input if value.name not in self.flat.listed]

    def sample(self, example: Any) -> Sample:
        inputs = self.inputs
        if isinstance(example, Mapping):
            names = {*example, *(declared.name for declared in inputs)}
            inputs = [request.declared(value) for value in self._accepted if value.name in names]
        return bind(example, inputs)

    def read(self, samples: Sequence[Sample]) -> Graph:
        return read(Analysis(self.flat), self.flat.model.graph)

    def write(self, edits: Edits) -> OnnxSubject:
        flat, renames = write(self.flat, edits)
        return OnnxSubject(flat, self._notes, renames)

    def runner(self, taps: Sequence[Tensor] = ()) -> Callable[[Sample], Result]:
        graph = self.flat.model.graph
        tapped, added = Probe(self.flat, self._renames, [graph]).locate(taps)
        outputs = [value.name for value in graph.output]
        wanted = list(dict.fromkeys([*outputs, *tapped.values()]))
        inputs = list(map(_with_free_long_batch, self._accepted))
        session = Session(self.flat, [*graph.node, *added], inputs, wanted, pooled=True)

        def run(sample: Sample) -> Result:
            values = session(sample.arrays)
            arrays = dict(pair for name in outputs for pair in _leaves(name, values[name]))
            return Result(arrays, {tap: values[name] for tap, name in tapped.items()})

        return run

    def region_runner(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        return self._probe.region(sources, taps)

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self.flat, self._renames, protos.all_graphs(self.flat.model.graph))

    def timer(self, sample: Sample) -> Callable[[], object]:
        graph = self.flat.model.graph
        outputs = [value.name for value in graph.output]
        session = Session(self.flat, graph.node, self._accepted, outputs, optimised=True, pooled=True)
        return partial(session, sample.arrays)

    def variants(self, sample: Sample) -> Iterator[Variant]:
        """ONNX Runtime chooses its own layouts and kernels when it loads a model."""
        return iter(())


def _with_free_long_batch(value: ValueInfoProto) -> ValueInfoProto:
    batch, *sizes = protos.shape_of(value.type) or [None]
    if not isinstance(batch, int) or batch <= LONG_BATCH:
        return value
    return helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, [None, *sizes])


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """An output's arrays, copied out of the session's pool: it may be a sequence, a map or an absent optional."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key}]", item)
    elif value is not None:
        yield name, np.array(value)
