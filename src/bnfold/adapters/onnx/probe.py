"""Finding the planner's tensors in a model, and running the nodes between some of them on their own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from bnfold.adapters.onnx import linear, protos
from bnfold.adapters.onnx.analysis import Analysis
from bnfold.adapters.onnx.flat import Flat
from bnfold.adapters.onnx.read import Gates
from bnfold.adapters.onnx.session import Session
from bnfold.errors import CannotRun
from bnfold.graph import Array, Linear, Tensor


class Probe:
    """Sees the values of the given graphs only. `renames` leads from an original's names to this model's."""

    def __init__(self, flat: Flat, renames: Mapping[str, str], graphs: Sequence[GraphProto]) -> None:
        self._flat = flat
        self._renames = renames
        self._producers = {name: node for graph in graphs for node in graph.node for name in node.output if name}
        self._inputs = {value.name for graph in graphs for value in graph.input} - flat.listed

    @cached_property
    def _analysis(self) -> Analysis:
        return Analysis(self._flat)

    def locate(self, tensors: Sequence[Tensor]) -> tuple[dict[Tensor, str], list[NodeProto]]:
        """The name of each tensor in sight, and the nodes to add for those that exist only inside an op."""
        names, added = {}, []
        for tensor in tensors:
            name = tensor.source.output if isinstance(tensor.source, Gates) else tensor.source
            name = self._renames.get(name, name)
            if name not in self._producers and name not in self._inputs:
                continue
            if isinstance(tensor.source, Gates):
                added += self._projection(name)
                name = added[-1].output[0]
            names[tensor] = name
        return names, added

    def _projection(self, output: str) -> list[NodeProto]:
        step = self._analysis.values[output].origin
        assert step is not None
        op = linear.READERS[step.op](step).op
        assert isinstance(op, Linear)
        bias = np.zeros(op.kernel.shape[1]) if op.bias is None else op.bias
        kernel, product, shift, gates = (self._flat.fresh(f"{output} gates") for _ in range(4))
        return [
            _constant(kernel, op.kernel.load()[0].T),
            _constant(shift, bias.astype(op.kernel.dtype)),
            helper.make_node("MatMul", [step.input().name, kernel], [product]),
            helper.make_node("Add", [product, shift], [gates]),
        ]

    def region(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        given, _ = self.locate(sources)
        tapped, added = self.locate(taps)
        if len(tapped) < len(set(taps)) or any(tensor.dtype is None for tensor in given):
            raise CannotRun("a tensor of the region is missing from the model, or of unknown type")
        inputs = {
            name: helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), None)
            for tensor, name in given.items()
        }
        wanted = list(dict.fromkeys(tapped.values()))
        session = Session(self._flat, self._between(set(inputs), wanted, added), list(inputs.values()), wanted)

        def run(arrays: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
            values = session({name: arrays[tensor] for tensor, name in given.items()})
            return {tap: values[name] for tap, name in tapped.items()}

        return run

    def _between(self, given: set[str], wanted: Sequence[str], added: Sequence[NodeProto]) -> list[NodeProto]:
        """The nodes that compute `wanted` from `given`, in no order: ONNX Runtime sorts them."""
        extra = {node.output[0]: node for node in added}
        nodes, seen, pending = [], set(given), list(wanted)
        while pending:
            name = pending.pop()
            if name in seen or name in self._flat.initializers:
                continue
            node = extra.get(name) or self._producers.get(name)
            if node is None:
                raise CannotRun(f"the region also depends on {name!r}")
            if protos.standard_op(node) == "Shape" and (load := self._analysis.values[name].load):
                node = _constant(name, load())
            elif given.intersection(node.output):
                # One part of a split is given, and another is computed.
                node = copy.deepcopy(node)
                node.output[:] = [self._flat.fresh(output) if output in given else output for output in node.output]
            nodes.append(node)
            seen.update(node.output)
            pending += protos.reads(node)
        return nodes


def _constant(name: str, array: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
