"""Applying edits: a copy of the same class, with new weights and some modules replaced."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from bnfold import graph
from bnfold.adapters.torch import blocks, memory, modules, strides
from bnfold.adapters.torch.arrays import FLOATS, to_tensor
from bnfold.adapters.torch.editable import ACTIVATIONS, is_idle
from bnfold.adapters.torch.isolation import duplicate
from bnfold.adapters.torch.layers import WEIGHT_HOOKS
from bnfold.adapters.torch.paths import Slot
from bnfold.adapters.torch.read import Origin, Reader
from bnfold.adapters.torch.recording import Call, Op
from bnfold.adapters.torch.translate import NORM_TENSORS, arguments_of
from bnfold.graph import Array, Edits, NewWeights, Node, Statistics, Tensor

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_ANY_RANK = (graph.Affine, graph.Clamp, graph.Leaky, graph.Identity, graph.Sum)


class Writer:
    def __init__(self, reader: Reader, edits: Edits) -> None:
        self.reader, self.edits, self.editor = reader, edits, reader.editor
        # The reader's model is a private copy, so the result can take over its parameters.
        self.memo: dict[int, Any] = {id(parameter): parameter for parameter in reader.model.parameters()}
        self.values: dict[Slot, torch.Tensor] = {}
        self.stand_ins: dict[str, Callable[[], nn.Module]] = {}
        self.kernels: dict[int, torch.Tensor] = {}

    def write(self) -> nn.Module:
        edits = self.edits
        copying = self._copying()
        needs_rank = _needs_rank(self.reader.graph)
        for node, new in edits.weights.items():
            self._set_weights(node.source, new)
        for node, statistics in edits.statistics.items():
            self._set_statistics(node.source, statistics)
        for path in copying:
            self.stand_ins[path] = lambda path=path: self._out_of_place(path)  # type: ignore[misc]
        for node, clamp in edits.clamps.items():
            self._replace(node, self._clamp, clamp, node.source.path in copying)
        ranked = {node.source.path for node in edits.bypassed if needs_rank(node)} | self.reader.proof.facts.ranked
        norms = [op for node in edits.bypassed for op in node.source.ops if op.name == "batch_norm"]
        contiguous, dense = strides.layouts_needed(norms, list(self.reader.meanings), self.reader.pinned)
        for node in edits.bypassed:
            path = node.source.path
            self._replace(node, self._stub, path in ranked, path in copying or path in dense, path in contiguous)
        sums = [node.source.ops[0] for node in (*edits.terms, *edits.dropped) if isinstance(node.op, graph.Sum)]
        adds_in_place = any(op.in_place for op in sums)
        for node in edits.dropped:
            if node.source.layer or (node.source.weighted and self.editor.is_whole_layer(node.source.ops[0])):
                self._replace(node, self._merged, adds_in_place, needs_rank(node))
        for path, calls in blocks.merged_blocks(self.reader, edits).items():
            self.stand_ins[path] = lambda path=path, calls=calls: self._chain(path, calls)  # type: ignore[misc]
        return self._assemble()

    def _replace(self, node: Node, build: Callable[..., nn.Module], *settings: Any) -> None:
        self.stand_ins[node.source.path] = lambda: build(node.source, *settings)

    def _assemble(self) -> nn.Module:
        originals = self.editor.modules
        for path in sorted(self.stand_ins, key=lambda path: -path.count(".")):  # Parts before what holds them.
            self.memo[id(originals[path])] = self._inherit(path, self.stand_ins[path]())
        model = duplicate(self.reader.model, self.memo)
        for (path, name), tensor in self.values.items():
            if (module := self.memo.get(id(originals[path]))) is not None:
                _set(module, name, tensor, originals[path])
        return model.eval()

    def _inherit(self, path: str, new: nn.Module) -> nn.Module:
        """Give a stand-in the hooks of the module it replaces, and the attributes that other code reads."""
        old = self.editor.modules[path]
        read = [name for name in self.editor.touched.get(path, ()) if hasattr(old, name) and name != "training"]
        if any(hasattr(new, name) and not name.startswith("_") for name in read):
            new = modules.Chain(OrderedDict(folded=new))
        for name in read:
            item = getattr(old, name)
            if isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter):
                new.register_buffer(name, item.detach().clone(), persistent=name in old._buffers)
            else:
                setattr(new, name, copy.deepcopy(item, self.memo))
        for table in _HOOK_TABLES:
            hooks = {key: hook for key, hook in getattr(old, table).items() if not isinstance(hook, WEIGHT_HOOKS)}
            getattr(new, table).update(hooks)
        return new

    def _copying(self) -> set[str]:
        """The modules that must return new memory."""
        clamps = {
            node.source.ops[0]
            for node in self.reader.graph.nodes
            if isinstance(node.op, graph.Clamp) and not node.locked
        }
        bypassed = [
            (node.source.ops[0], node.inputs[0].source, node.output.source)
            for node in sorted(self.edits.bypassed, key=lambda node: node.position)
        ]
        ops = memory.copies_needed(bypassed, self.reader.pinned, self.reader.proof, clamps.__contains__)
        return {op.call.path for op in ops}

    def _set_weights(self, origin: Origin, new: NewWeights) -> None:
        old = origin.weighted
        assert old is not None
        values = {}
        if new.kernel:
            if id(new.kernel) not in self.kernels:
                self.kernels[id(new.kernel)] = old.stored(new.kernel())
            values["weight"] = self.kernels[id(new.kernel)]
        if new.bias is not None:
            values["bias"] = _like(new.bias, old.weight if old.bias is None else old.bias)
        if origin.slots:
            self.values.update((origin.slots[name], tensor) for name, tensor in values.items())
            return
        steps = [step for step in origin.ops[0].call.steps if not is_idle(step)]
        layer = old.stock_layer(**self.editor.padding(steps[0]) or {})
        learns = any(parameter.requires_grad for parameter in self.editor.modules[origin.path].parameters())
        for name, tensor in ({"weight": old.weight, "bias": old.bias} | values).items():
            setattr(layer, name, None if tensor is None else nn.Parameter(tensor.detach(), learns))
        self.stand_ins[origin.path] = lambda: layer

    def _set_statistics(self, origin: Origin, statistics: Statistics) -> None:
        given = arguments_of(origin.ops[0])
        vectors = (statistics.mean, statistics.variance, statistics.gamma, statistics.beta)
        for name, vector in zip(NORM_TENSORS, vectors, strict=True):
            self.values[origin.slots[name]] = _like(vector, given["running_mean" if given.get(name) is None else name])

    def _clamp(self, origin: Origin, clamp: graph.Clamp, copies: bool) -> nn.Module:
        op = origin.ops[0]
        value = op.inputs[0]
        low, high = (
            None if np.isinf(bound).all() else to_tensor(np.array(bound).astype(FLOATS[value.dtype]), value.device)
            for bound in (clamp.low, clamp.high)
        )
        return modules.Clamp(low, high, inplace=op.in_place and not copies)

    def _out_of_place(self, path: str) -> nn.Module:
        clamp = self.reader.meanings[next(op for op in self.editor.calls[path][0].steps if isinstance(op, Op))]
        assert isinstance(clamp, graph.Clamp)
        low, high = float(clamp.low), float(clamp.high)
        return nn.ReLU() if (low, high) == (0, np.inf) else nn.Hardtanh(low, high)

    def _stub(self, origin: Origin, checks_rank: bool, copies: bool, contiguous: bool) -> nn.Module:
        assert origin.layer is not None
        kind = modules.FoldedThen if origin.layer.then else modules.Folded
        stub = kind(origin.rank if checks_rank else 0, copies, contiguous)
        for position, step in enumerate(origin.layer.then):
            if isinstance(step, Call):
                name, layer = step.path.rpartition(".")[2], self._copy(step.path)
            else:
                settings = {key: item for key, item in step.keywords.items() if item is not step.inputs[0]}
                name, layer = step.name, ACTIVATIONS[step.name.replace("_", "")](*step.arguments[1:], **settings)
            stub.add_module(f"{name}{position}" if hasattr(stub, name) else name, layer)
        return self._marked(origin, stub)

    def _merged(self, origin: Origin, in_place: bool, checks_rank: bool) -> nn.Module:
        # A tensor of no size cannot be added to in place, and a number does not script.
        zero = 0 if in_place else torch.zeros((), dtype=origin.ops[-1].outputs[0].dtype)
        return self._marked(origin, modules.Merged(zero, origin.rank if checks_rank else 0))

    def _marked(self, origin: Origin, stub: nn.Module) -> nn.Module:
        if marker := self.editor.marker(origin.path):
            old = getattr(self.editor.modules[origin.path], marker)
            stub.register_buffer(marker, old.new_empty((0,) * (1 + (old.shape == (0,)))))
        return stub

    def _copy(self, path: str) -> nn.Module:
        return duplicate(self.editor.modules[path], self.memo)

    def _chain(self, path: str, parts: Sequence[str]) -> nn.Module:
        """The layers keep their names, so one inside a list gets a chain in the place of the list."""
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for name, group in itertools.groupby(parts, lambda part: part[len(path) + 1 :].partition(".")[0]):
            inner, members = f"{path}.{name}", list(group)
            layers[name] = self._copy(inner) if members == [inner] else self._chain(inner, members)
        return modules.Chain(layers)


def _like(array: Array, tensor: torch.Tensor) -> torch.Tensor:
    return to_tensor(array.astype(FLOATS[tensor.dtype]), tensor.device)


def _set(module: nn.Module, name: str, tensor: torch.Tensor, original: nn.Module) -> None:
    if name in original._parameters:
        learns = any(parameter.requires_grad for parameter in original.parameters(recurse=False))
        tensor = nn.Parameter(tensor, learns)
    setattr(module, name, tensor)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        module.affine = True


def _needs_rank(model: graph.Graph) -> Callable[[Node], bool]:
    """Whether removing an affine map is right for one rank only: some op in its region counts axes from the front."""
    ranked: set[Tensor] = set()
    pending = [
        tensor
        for node in model.nodes
        if not isinstance(node.op, (*_ANY_RANK, graph.Linear, graph.Opaque))
        or (
            isinstance(node.op, graph.Affine)
            and (node.op.statistics or node.op.scale.ndim == len(node.output.shape or ()))
        )
        for tensor in (*node.inputs, *node.outputs)
    ]
    while pending:
        tensor = pending.pop()
        if tensor not in ranked:
            ranked.add(tensor)
            for node in () if tensor.pinned else (tensor.producer, *tensor.readers):
                if node and isinstance(node.op, _ANY_RANK):
                    pending += (*node.inputs, *node.outputs)
    return lambda node: any(tensor in ranked for tensor in (*node.inputs, node.output))
