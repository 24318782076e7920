"""Applying the planner's edits to a copy of a model's working form."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from bnfold.adapters.onnx import linear, protos
from bnfold.adapters.onnx.elementwise import STATISTICS
from bnfold.adapters.onnx.flat import Flat, calls_of, tag
from bnfold.adapters.onnx.read import Site
from bnfold.graph import Affine, Array, Clamp, Edits, NewWeights, Node, Statistics


def write(original: Flat, edits: Edits) -> tuple[Flat, dict[str, str]]:
    """The edited model, and the new name of each value whose place another has taken."""
    writer = _Writer(original.copy(), {tensor.name for tensor in edits.changed})
    for node in sorted(edits.nodes(), key=lambda node: node.position):
        writer.apply(node, edits)
    return writer.flat, writer.finish()


@dataclass(frozen=True)
class _NewConstant:
    array: Array
    replaces: str
    """Empty if the op had no such input."""
    name: str


class _Writer:
    def __init__(self, flat: Flat, changed: set[str]) -> None:
        self.flat = flat
        self._graphs = protos.all_graphs(flat.model.graph)
        self._producers = {name: (node, graph) for graph in self._graphs for node in graph.node for name in node.output}
        self._outputs = {value.name for graph in self._graphs for value in graph.output}
        self._kernels: dict[Hashable, Array] = {}
        self._constants: dict[Hashable, _NewConstant] = {}
        self._inserted: dict[str, list[NodeProto]] = defaultdict(list)
        """The nodes to put before each node, by its first output."""
        self._bypassed: list[NodeProto] = []
        self._changed = changed
        self._suspects: list[str] = []

    def apply(self, node: Node, edits: Edits) -> None:
        site: Site = node.source
        proto, _ = self._producers[protos.first_output(site.step.node)]
        self.flat.touch(proto)
        self._suspects += proto.input
        data = [proto.input[position] for position in site.reading.data]
        if node in edits.weights:
            self._set_weights(proto, site, edits.weights[node])
        if node in edits.statistics:
            self._set_statistics(proto, site, edits.statistics[node])
        if node in edits.clamps:
            self._set_clamp(proto, site, edits.clamps[node])
        if node in edits.terms:
            self._keep(proto, [data[position] for position in edits.terms[node]])
        if node in edits.dropped:
            # It goes as dead code, unless a Shape node still reads it.
            self._suspects += proto.output
        if node in edits.bypassed or (node in edits.dropped and isinstance(node.op, Affine)):
            self._keep(proto, data)

    def _keep(self, proto: NodeProto, inputs: list[str]) -> None:
        proto.input[:] = inputs
        if len(inputs) == 1:
            _become(proto, "Identity")
            del proto.output[1:]
            self._bypassed.append(proto)

    def _set_weights(self, proto: NodeProto, site: Site, new: NewWeights) -> None:
        reading = site.reading
        assert isinstance(reading, linear.Weighted)
        dtype, storage = reading.op.kernel.dtype, reading.storage
        if new.kernel is not None:
            if new.kernel not in self._kernels:
                self._kernels[new.kernel] = new.kernel()
            kernel = storage.from_view(self._kernels[new.kernel])
            self._set_input(proto, storage.position, kernel, "kernel", (new.kernel, storage))
            _reset_factor(proto, "alpha")
        if new.bias is None:
            return
        if reading.bias_shape is not None:
            self._split_off(proto, "Add")
            self._set_input(proto, 1, new.bias.reshape(reading.bias_shape).astype(dtype), "bias")
            return
        position, bias = linear.stored_bias(site.step, reading, new.bias)
        bias = bias.astype(dtype)
        self._set_input(proto, position, bias, "bias", (new, bias.shape, bias.tobytes()))
        _reset_factor(proto, "beta")
        if site.step.op == "Gemm" and site.step.opset < 7:
            others = [attribute for attribute in proto.attribute if attribute.name != "broadcast"]
            protos.replace_all(proto.attribute, [*others, helper.make_attribute("broadcast", 1)])

    def _set_statistics(self, proto: NodeProto, site: Site, new: Statistics) -> None:
        for name, position in STATISTICS.items():
            old = site.step.constant(position)
            values = getattr(new, name).astype(old.dtype)
            if not np.array_equal(values, old):
                self._set_input(proto, position, values, name)

    def _set_clamp(self, proto: NodeProto, site: Site, clamp: Clamp) -> None:
        data = site.step.input(site.reading.data[0])
        bounds = [(op, bound) for op, bound in (("Max", clamp.low), ("Min", clamp.high)) if np.isfinite(bound).any()]
        if not bounds:
            self._keep(proto, [data.name])
        for count, (op, bound) in enumerate(bounds):
            is_relu = op == "Max" and not bound.any()
            if count:
                self._split_off(proto, op)
            else:
                proto.input[:] = [data.name]
                _become(proto, "Relu" if is_relu else op)
            if not is_relu:
                self._set_input(proto, 1, bound.astype(data.dtype), "bound")

    def _split_off(self, proto: NodeProto, op: str) -> None:
        """Move what a node does into a new one before it, and make it a following op that keeps its output."""
        output = proto.output[0]
        first = NodeProto()
        first.CopyFrom(proto)
        first.output[0] = self.flat.fresh(f"{output}_inner")
        self._inserted[output].append(first)
        calls = tuple(calls_of(proto))
        proto.CopyFrom(helper.make_node(op, first.output, [output], self.flat.fresh(f"{protos.label(proto)}_{op}")))
        tag(proto, calls)

    def _set_input(self, proto: NodeProto, position: int, array: Array, role: str, key: Hashable = None) -> None:
        """Uses of one old constant that give the same key share the new one."""
        proto.input.extend([""] * (position + 1 - len(proto.input)))
        old = proto.input[position]
        key = (old, object() if key is None else key)
        if key not in self._constants:
            self._constants[key] = _NewConstant(array, old, self.flat.fresh(old or f"{protos.label(proto)}_{role}"))
        proto.input[position] = self._constants[key].name

    def finish(self) -> dict[str, str]:
        renames = self._skip_identities()
        for graph in reversed(self._graphs):
            nodes = (new for node in graph.node for new in (*self._inserted.get(protos.first_output(node), ()), node))
            protos.replace_all(graph.node, (node for node in nodes if node.op_type))
            protos.replace_all(graph.value_info, (value for value in graph.value_info if value.name not in renames))
        self.flat.rename(renames)
        self._store_constants()
        self.flat.remove_dead(renames.get(name, name) for name in self._suspects)
        return renames

    def _skip_identities(self) -> dict[str, str]:
        """A layer that has absorbed a batch norm gives the batch norm's value, so it takes that value's name."""
        renames: dict[str, str] = {}
        for proto in self._bypassed:
            source, result = proto.input[0], proto.output[0]
            while source in renames:
                source = renames[source]
            producer = self._producers.get(source)
            can_rename = producer is not None and producer[1] is self._producers[result][1]
            if can_rename and source not in self._outputs and (source in self._changed or result in self._outputs):
                renames[source] = result
            elif result in self._outputs:
                continue
            else:
                renames[result] = source
            proto.op_type = ""
        for old, new in reversed(renames.items()):
            renames[old] = renames.get(new, new)
        return renames

    def _store_constants(self) -> None:
        """A new constant takes the place and name of the old one if nothing else reads that."""
        main = self.flat.model.graph
        graphs = protos.all_graphs(main)
        nodes = [node for graph in graphs for node in graph.node]
        in_use = self._outputs.union(*(node.input for node in (*nodes, *self.flat.closed_calls)))
        stored = protos.stored_tensors(*graphs)
        in_place = {}
        for constant in self._constants.values():
            tensor = stored.get(constant.replaces) if constant.replaces else None
            if tensor is None or constant.replaces in in_use or tuple(tensor.dims) != constant.array.shape:
                tensor = main.initializer.add(name=constant.name)
                self._list_as_input(main, tensor, constant.array)
            else:
                in_use.add(constant.replaces)
                in_place[constant.name] = constant.replaces
                if constant.replaces in self._producers:
                    self.flat.touch(self._producers[constant.replaces][0])
            self.flat.weights.store(constant.array, tensor)
        self.flat.rename(in_place)

    def _list_as_input(self, main: GraphProto, tensor: TensorProto, array: Array) -> None:
        if self.flat.listed or self.flat.model.ir_version < 4:
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            main.input.append(helper.make_tensor_value_info(tensor.name, element, array.shape))
            self.flat.listed.add(tensor.name)


def _become(proto: NodeProto, op: str) -> None:
    proto.op_type = op
    del proto.attribute[:]


def _reset_factor(proto: NodeProto, name: str) -> None:
    """Gemm's alpha and beta are part of the weights as the planner sees them."""
    for attribute in proto.attribute:
        if attribute.name == name:
            attribute.f = 1
