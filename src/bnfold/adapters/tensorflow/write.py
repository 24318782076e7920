"""Applying the planner's edits to a frozen graph, with ops that every TensorFlow since 1.0 has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from bnfold.adapters.tensorflow import norms
from bnfold.adapters.tensorflow.linear import Storage
from bnfold.adapters.tensorflow.operations import Names, Operation, Operations, Ref, constant, identity, typed
from bnfold.adapters.tensorflow.renaming import rename_changed
from bnfold.graph import Array, Clamp, Edits, Linear, NewWeights, Node, Statistics


def write(operations: Operations, edits: Edits) -> tuple[dict[str, Operation], dict[Ref, Ref]]:
    """The edited operations, with those that nothing reads any more; and where each changed tensor went."""
    writer = _Writer(operations)
    for node, weights in edits.weights.items():
        writer.weights(node, weights)
    for node, statistics in edits.statistics.items():
        (writer.hand_built if node.source.detail else writer.native)(node, statistics)
    for node, clamp in edits.clamps.items():
        writer.clamp(node, clamp)
    for node, positions in edits.terms.items():
        writer.terms(node, [node.inputs[position].source for position in positions])
    for node in edits.bypassed:
        writer.terms(node, [node.inputs[0].source])
    return rename_changed(writer.operations, edits)


class _Writer:
    """An edited node's name stays with the operation that gives its result."""

    def __init__(self, operations: Operations) -> None:
        self.operations = dict(operations)
        self._names = Names(operations)
        self._kernels: dict[Callable[[], Array], Ref] = {}
        self._kernels_by_name: dict[str, Ref] = {}

    def weights(self, node: Node, weights: NewWeights) -> None:
        assert isinstance(node.op, Linear)
        operation: Operation = node.source.operation
        storage: Storage = node.source.detail
        if weights.kernel:
            if weights.kernel not in self._kernels:
                self._kernels[weights.kernel] = self._kernel(node, storage.stored(weights.kernel()))
            inputs = list(operation.inputs)
            inputs[storage.position] = self._kernels[weights.kernel]
            operation = replace(operation, inputs=tuple(inputs))
        if operation.kind == "DepthwiseConv2dNative" and operation["padding"] == b"EXPLICIT":
            operation = self._padded_apart(node, operation)
        if weights.bias is None:
            self._put(operation)
            return
        product = self._put(replace(operation, name=self._name(node, operation.kind)))
        [axis], rank = node.op.out_axes, len(node.output.shape or ())
        if axis == rank - 1 and operation.kind == "Conv2D" and node.op.kernel.shape[0] > 1:
            # Without oneDNN, Grappler fuses a BiasAdd into a kernel that refuses groups.
            self._finish(node, "Add", product, self._constant(node, "bias", weights.bias))
        elif axis == rank - 1 or (axis == 1 and rank > 3):
            layout = {} if axis == rank - 1 else {"data_format": AttrValue(s=b"NCHW")}
            self._finish(node, "BiasAdd", product, self._constant(node, "bias", weights.bias), **layout)
        else:
            self._finish(node, "Add", product, self._constant(node, "bias", weights.bias[:, None]))

    def _kernel(self, node: Node, array: Array) -> Ref:
        """Each signature has its own copy of a layer. Those that come out equal share their weights, as before."""
        if twin := self._kernels_by_name.get(node.name):
            stored = self.operations[twin.node].array
            if stored is not None and stored.dtype == node.output.dtype and np.array_equal(stored, array):
                return twin
        self._kernels_by_name[node.name] = self._constant(node, "kernel", array)
        return self._kernels_by_name[node.name]

    def _padded_apart(self, node: Node, conv: Operation) -> Operation:
        """Grappler aborts the process when it fuses a bias into a depthwise conv that has explicit padding."""
        widths = self._constant(node, "widths", np.reshape(conv["explicit_paddings"], (-1, 2)), np.int32)
        attrs = {key: value for key, value in conv.attrs.items() if key != "explicit_paddings"}
        inputs = (self._step(node, "Pad", conv.inputs[0], widths), conv.inputs[1])
        return replace(conv, inputs=inputs, attrs={**attrs, "padding": AttrValue(s=b"VALID")})

    def native(self, node: Node, statistics: Statistics) -> None:
        operation: Operation = node.source.operation
        dtype = np.float32 if "U" in operation.attrs else None
        inputs = [self._constant(node, name, getattr(statistics, name), dtype) for name in norms.parameters(operation)]
        scaled = {"scale_after_normalization": AttrValue(b=True)} if operation.kind == norms.GLOBAL else {}
        self._put(replace(operation, inputs=(operation.inputs[0], *inputs), attrs={**operation.attrs, **scaled}))

    def hand_built(self, node: Node, statistics: Statistics) -> None:
        """As `tf.nn.batch_normalization` spells it, in the old one's scope, so that it reads back by the same name."""
        shape = (-1,) + (1,) * (len(node.output.shape or ()) - node.source.detail.axis - 1)
        gamma, beta, mean, variance = (
            self._constant(node, name, getattr(statistics, name).reshape(shape))
            for name in ("gamma", "beta", "mean", "variance")
        )
        padded = self._step(node, "Add", variance, self._constant(node, "epsilon", np.array(statistics.epsilon)))
        scale = self._step(node, "Mul", self._step(node, "Rsqrt", padded), gamma)
        shift = self._step(node, "Sub", beta, self._step(node, "Mul", mean, scale))
        first = node.source.detail.members[0].name
        is_scoped = first.rpartition("/")[0] == node.source.operation.name.rpartition("/")[0]
        name = self._name(node, "mul") if is_scoped else self._names.fresh(first)
        scaled = self._put(
            Operation(name, "Mul", (node.inputs[0].source, scale), attrs={"T": typed(node.output.dtype)})
        )
        self._finish(node, "Add", scaled, shift)

    def clamp(self, node: Node, clamp: Clamp) -> None:
        steps: list[tuple[str, tuple[Ref, ...]]] = []
        if not clamp.low.any():
            steps.append(("Relu", ()))
        elif np.isfinite(clamp.low).any():
            steps.append(("Maximum", (self._constant(node, "low", clamp.low),)))
        if np.isfinite(clamp.high).any():
            steps.append(("Minimum", (self._constant(node, "high", clamp.high),)))
        *first, (last, bounds) = steps or [("Identity", ())]
        data = node.inputs[0].source
        for kind, others in first:
            data = self._step(node, kind, data, *others)
        self._finish(node, last, data, *bounds)

    def terms(self, node: Node, terms: list[Ref]) -> None:
        if len(terms) == 1:
            self._put(identity(node.source.operation, terms[0], node.output.dtype))
        else:
            self._finish(node, "AddN", *terms, N=AttrValue(i=len(terms)))

    def _put(self, operation: Operation) -> Ref:
        self.operations[operation.name] = operation
        return operation.output

    def _name(self, node: Node, part: str) -> str:
        return self._names.fresh(f"{node.source.operation.name}/{part}")

    def _constant(self, node: Node, part: str, array: Array, dtype: Any = None) -> Ref:
        return self._put(constant(self._name(node, part), array.astype(dtype or node.output.dtype, copy=False)))

    def _step(self, node: Node, kind: str, *inputs: Ref) -> Ref:
        return self._put(Operation(self._name(node, kind), kind, inputs, attrs={"T": typed(node.output.dtype)}))

    def _finish(self, node: Node, kind: str, *inputs: Ref, **attrs: Any) -> None:
        attrs["T"] = typed(node.output.dtype)
        self._put(replace(node.source.operation, kind=kind, inputs=inputs, attrs=attrs))
