"""From recordings and their proof to the graph."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from bnfold import graph
from bnfold.adapters.torch import memory
from bnfold.adapters.torch.arrays import FLOATS
from bnfold.adapters.torch.editable import Editor, Layer
from bnfold.adapters.torch.linear import Weighted, is_plain
from bnfold.adapters.torch.paths import Slot
from bnfold.adapters.torch.proof import Proof
from bnfold.adapters.torch.recording import Op, Recording, Value
from bnfold.adapters.torch.sizes import Sizes
from bnfold.adapters.torch.translate import NORM_TENSORS, Reshaping, Split, arguments_of, translate
from bnfold.graph import Affine, Clamp, Costs, Graph, Identity, NewBias, Node, Opaque, Refusal, Role, Sum, Tensor

COSTS = Costs(one_sided_clamp_pays=True, two_sided_clamp_pays=True)
"""On one CPU thread they take 0.4 to 0.6, and 0.6 to 0.8, of the time of a batch norm and a ReLU in place."""


@dataclass(frozen=True)
class Origin:
    """What a node stands for, and how it is edited."""

    ops: Sequence[Op]
    weighted: Weighted | None = None
    slots: dict[str, Slot] = field(default_factory=dict)
    """The attributes to set. A linear op without them is replaced by a stock layer."""
    layer: Layer | None = None

    @property
    def path(self) -> str:
        return self.ops[0].call.path

    @property
    def rank(self) -> int:
        return len(self.ops[0].inputs[0].shape)


class Reader:
    def __init__(self, model: nn.Module, recording: Recording, proof: Proof) -> None:
        self.model, self.proof = model, proof
        self.graph = Graph(COSTS)
        self.names = _name(recording)
        leaks = {value: proof.leak(value) for value in recording.values}
        overwritten = memory.overwritten(recording.values, leaks)
        self.pinned = {value: refusal for value, leak in leaks.items() if (refusal := leak or overwritten.get(value))}
        self.meanings = {
            op: None if op.in_place and op.outputs[0] in overwritten else translate(op, proof.open_arguments(op))
            for op in recording.ops
        }
        self.editor = Editor(model, recording, self.meanings, proof)
        self.sizes = Sizes(self.meanings, proof)
        self.tensors = {value: self._tensor(value) for value in recording.values}
        layers = [layer for call in recording.calls if call.path and (layer := self.editor.affine_layer(call))]
        whole = {op: layer for layer in layers if self._is_private(layer) for op in layer.ops}
        for op in recording.ops:
            if op not in whole:
                self._add_op(op)
            elif op is whole[op].ops[-1]:
                self._add_layer(whole[op])
        self._list_unread()

    def _tensor(self, value: Value) -> Tensor:
        is_input = value.producer is None
        pinned = None if is_input and not value.is_returned else self.pinned.get(value)
        return Tensor(value.name, self.sizes.shape(value), FLOATS.get(value.dtype), pinned, value)

    def _is_private(self, layer: Layer) -> bool:
        return all(op.outputs[0] not in self.pinned and len(op.outputs[0].readers) == 1 for op in layer.ops[:-1])

    def _add(self, origin: Origin, op: graph.Op, locked: Refusal | None, tie: Hashable = None, **ends: Any) -> Node:
        first, last = origin.ops[0], origin.ops[-1]
        inputs = ends.get("inputs", [self.tensors[value] for value in first.inputs])
        outputs = ends.get("outputs", [self.tensors[value] for value in last.outputs])
        owners = (origin.path, *(slot.module for slot in origin.slots.values()))
        locked = locked or (self.proof.listing(owners) if isinstance(op, Affine | graph.Linear) else None)
        locked = None if isinstance(op, Opaque) else locked
        name = origin.path if origin.layer else self.names[first]
        kind = type(self.editor.modules[name]).__name__ if name == origin.path else first.name or "op"
        return self.graph.add(name, kind, op, inputs, outputs, locked=locked, tie=tie, source=origin)

    def _add_op(self, op: Op) -> None:
        meaning, origin, name = self.meanings[op], Origin([op]), self.names[op]
        in_code = Refusal(f"{name} is written in {op.site.place}, among other ops", "move it into a module of its own")
        if isinstance(meaning, Weighted):
            self._add_linear(op, meaning)
        elif op.name == "recurrent":
            self._add_recurrent(op)
        elif isinstance(meaning, Split):
            for value in op.outputs:
                self._add(origin, self.sizes.part(op, meaning, value), in_code, outputs=[self.tensors[value]])
        elif isinstance(meaning, Reshaping):
            self._add(origin, self.sizes.reshapes[op] or Opaque(), in_code)
        elif isinstance(meaning, Affine) and meaning.statistics:
            is_layer = op.call.path and _holds_statistics(self.editor.modules[op.call.path])
            self._add_norm(origin, meaning, (self.editor.irreplaceable(op.call.path) if is_layer else None) or in_code)
        elif op in self.sizes.unplaced or (isinstance(meaning, Affine) and self._follows_normalising(op)):
            self._add(origin, Opaque(), in_code)
        elif isinstance(meaning, Clamp):
            self._add(
                origin, meaning, self.editor.fixed_clamp(op, name), op.call.path if name == op.call.path else None
            )
        elif isinstance(meaning, Sum) and all(self._can_vanish(value) for value in op.inputs):
            self._add(origin, meaning, None, self.proof.site(op))
        else:
            self._add(origin, meaning or Opaque(), in_code)

    def _follows_normalising(self, op: Op) -> bool:
        """The gamma and beta of a spelled-out layer norm are no batch norm."""
        node = self.tensors[op.inputs[0]].producer
        before = op.inputs[0].producer
        if not node or not before or not isinstance(node.op, Opaque):
            return False
        return isinstance(self.meanings[before], Affine) or any(word in before.name for word in ("div", "mul", "norm"))

    def _can_vanish(self, term: Value) -> bool:
        """A term leaves a sum when a stub returns zero in its place, so it must not be a branch's bare input."""
        node = self.tensors[term].producer
        if node is None or term in self.pinned or len(term.readers) > 1 or isinstance(node.op, Identity):
            return False
        if _is_measured(term) or not self._has_sure_root(term):
            return False
        return not isinstance(node.op, graph.Linear) or self.editor.is_whole_layer(node.source.ops[0])

    def _has_sure_root(self, value: Value) -> bool:
        """Where the term's branch parts from others in the recording, it does so in every call."""
        linear_ops = 0
        while self.proof.is_fork(value):
            meaning = value.producer and self.meanings[value.producer]
            linear_ops += isinstance(meaning, Weighted)
            if (
                not value.producer
                or linear_ops > 1
                or not isinstance(meaning, Identity | graph.Pad | Affine | Weighted)
            ):
                return True
            value = value.producer.inputs[0]
        return False

    def _add_linear(self, op: Op, weighted: Weighted) -> None:
        slots, is_layer, locked = self.editor.slots(op), self.editor.is_whole_layer(op), None
        if "weight" not in slots or ("bias" not in slots and (is_layer or weighted.bias is not None)):
            slots = {}
            locked = None if is_layer else Refusal(f"{self.names[op]} {self.editor.weight_reader(op)}")
        if not self.editor.is_always_linear(self.proof.site(op)):
            locked = Refusal(f"{self.names[op]} is called in different ways")
        tie = slots.get("weight", op.call.path if is_layer else None)
        new_bias = NewBias.IMPOSSIBLE if slots and "bias" not in slots else NewBias.FREE
        linear = weighted.linear(
            len(op.inputs[0].shape), tie or op, new_bias, merges=is_layer and not _is_measured(op.outputs[0])
        )
        self._add(Origin([op], weighted, slots), linear, locked, tie)

    def _add_recurrent(self, op: Op) -> None:
        """The input kernels are linear ops, whose results the rest of the layer reads."""
        path, module = op.call.path, self.editor.modules[op.call.path]
        inputs = [self.tensors[value] for value in op.inputs]
        if op.inputs and op.arguments[:1] == (op.inputs[0],) and self.proof.open_arguments(op) is not None:
            source, gates = inputs.pop(0), []
            for direction in ("", "_reverse")[: 1 + bool(module.bidirectional)]:
                names = {"weight": f"weight_ih_l0{direction}", "bias": f"bias_ih_l0{direction}"}
                slots = {part: Slot(path, name) for part, name in names.items() if name in module._parameters}
                weighted = Weighted(getattr(module, names["weight"]), getattr(module, names["bias"], None), {})
                is_free = len(slots) == 1 + bool(module.bias) and is_plain(weighted.weight)
                is_free &= not any(self.proof.other_use(slot, set()) for slot in slots.values())
                locked = None if is_free else Refusal(f"{path} has weights that are computed or read elsewhere")
                tie, rank = (path, direction), len(op.inputs[0].shape)
                linear = weighted.linear(rank, tie, NewBias.IMPOSSIBLE, merges=False)
                shape = (*[None] * (rank - 1), weighted.channels[1])
                gates.append(Tensor(f"{path} gates{direction}", shape, source.dtype))
                self._add(Origin([op], weighted, slots), linear, locked, tie, inputs=[source], outputs=gates[-1:])
            inputs = gates + inputs
        self._add(Origin([op]), Opaque(), None, inputs=inputs)

    def _add_layer(self, layer: Layer) -> None:
        origin = Origin(layer.ops, layer=layer)
        maps = [meaning for op in layer.ops if isinstance(meaning := self.meanings[op], Affine)]
        locked = self.editor.unremovable(origin.path)
        if len(maps) == 1 and maps[0].statistics:
            self._add_norm(origin, maps[0], locked)
            return
        is_norm = any(each.scale.size > 1 or each.statistics for each in maps) and any(
            each.shift.size > 1 for each in maps
        )
        role = Role.NORM if is_norm else Role.CONSTANT
        whole = functools.reduce(lambda first, second: first.then(second, role), maps[1:], replace(maps[0], role=role))
        scale, shift = (np.array(part) for part in np.broadcast_arrays(whole.scale, whole.shift))
        self._add(origin, Affine(scale, shift, role), locked, origin.path)

    def _add_norm(self, origin: Origin, norm: Affine, locked: Refusal | None) -> None:
        slots = self.editor.slots(origin.ops[0])
        rewritable = len(slots) == len(NORM_TENSORS)
        tie = origin.path if origin.layer else None
        self._add(replace(origin, slots=slots), replace(norm, rewritable=rewritable), locked, tie)

    def _list_unread(self) -> None:
        found: dict[str, Refusal] = {}
        for op, meaning in self.meanings.items():
            if op.name == "batch_norm" and meaning is None:
                name = op.call.path if _holds_statistics(self.editor.modules[op.call.path]) else self.names[op]
                if arguments_of(op).get("training"):
                    found[name] = Refusal(
                        f"{name} uses the statistics of each batch", "let it track running statistics"
                    )
                else:
                    reason = f"{name} may get other statistics or another mode in other calls, in {op.site.place}"
                    found[name] = Refusal(reason, "pass trust_examples=True if the examples show every path")
        read = {node.source.path for node in self.graph.nodes if isinstance(node.op, Affine)}
        read.update(slot.module for node in self.graph.nodes for slot in node.source.slots.values())
        for path, module in self.editor.modules.items():
            if _holds_statistics(module) and path not in found and path not in read:
                never = Refusal(f"no example runs {path}", "add an example that does")
                found[path] = Refusal(f"{path} is not a fixed affine map") if self.editor.calls.get(path) else never
        self.graph.unreadable += found.items()


def _is_measured(value: Value) -> bool:
    """Other code than its reader's asks for its size, which the zero of a merged branch would not have."""
    return not value.measured_in <= {reader.call for reader in value.readers if reader.name != "add"}


def _holds_statistics(module: nn.Module) -> bool:
    is_instance_norm = isinstance(module, nn.modules.instancenorm._InstanceNorm)
    variance = dict(module._buffers.items()).get("running_var")
    return isinstance(module, nn.modules.batchnorm._BatchNorm) or (
        variance is not None and variance.numel() > 0 and not is_instance_norm
    )


def _name(recording: Recording) -> dict[Op, str]:
    """An op has its module's name if it is the module's main op. A tensor is named after its op."""
    names, taken = {}, Counter[str]()
    for op in recording.ops:
        path, steps = op.call.path, op.call.steps
        is_main = path and (
            len(steps) == 1 or (len(steps) <= 3 and op.name.startswith(("conv", "linear", "batch_norm")))
        )
        names[op] = name = path if is_main else ".".join(filter(None, (path, op.name or "op")))
        for value in op.outputs:
            taken[name] += 1
            value.name = f"the output of {name}" + (f" ({taken[name]})" if taken[name] > 1 else "")
    for value in recording.values:
        value.name = value.name or "a tensor from outside the model"
    return names
