"""What can be edited. The model's own code stays as it is, so an edit is a new attribute or a replaced module."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from bnfold.adapters.torch.linear import Weighted
from bnfold.adapters.torch.paths import Site, Slot
from bnfold.adapters.torch.proof import Proof
from bnfold.adapters.torch.recording import Call, Op, Recording, Value
from bnfold.adapters.torch.translate import NORM_TENSORS, Meaning, arguments_of
from bnfold.graph import Affine, Clamp, Pad, Refusal

ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__.lower(): kind
    for kind in (
        nn.ReLU,
        nn.ReLU6,
        nn.LeakyReLU,
        nn.Hardtanh,
        nn.SiLU,
        nn.GELU,
        nn.ELU,
        nn.Mish,
        nn.Hardswish,
        nn.Sigmoid,
        nn.Tanh,
    )
}
"""By the name of the function, less its underscores. Each takes the function's arguments."""


@dataclass(frozen=True)
class Layer:
    """A module that is an affine map, and then perhaps a chain of activations and other layers."""

    ops: list[Op]
    then: list[Op | Call]


class Editor:
    def __init__(
        self, model: nn.Module, recording: Recording, meanings: Mapping[Op, Meaning | None], proof: Proof
    ) -> None:
        self.modules = dict(model.named_modules())
        self.meanings, self.proof = meanings, proof
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for call in recording.calls:
            self.calls[call.path].append(call)
        self.touched: dict[str, list[str]] = defaultdict(list)
        for path, name in proof.facts.touched:
            self.touched[path].append(name)
        self._slots: dict[int, list[Slot]] = defaultdict(list)
        for path, module in self.modules.items():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                self._slots[id(tensor)].append(Slot(path, name))
        self._sites: dict[Slot, set[Site]] = defaultdict(set)
        self._owned = {op: self._find_slots(op, meaning) for op, meaning in meanings.items() if meaning}
        for op, slots in self._owned.items():
            for slot in slots.values():
                self._sites[slot].add(proof.site(op))
        self._companions: dict[Slot, set[Any]] = defaultdict(set)
        for op, slots in self._owned.items():
            for slot in slots.values():
                self._companions[slot].add((op.name, *slots.items()))
        # Asked for each call of a module, of all its calls.
        self.irreplaceable = functools.cache(self._irreplaceable)
        self.unremovable = functools.cache(self._unremovable)
        self.is_only_op = functools.cache(self._is_only_op)
        self.is_always_linear = functools.cache(self._is_always_linear)

    def _find_slots(self, op: Op, meaning: Meaning) -> dict[str, Slot]:
        """The attributes that the op's tensors come from, by parameter; also those that it is given as None."""
        is_norm = isinstance(meaning, Affine) and meaning.statistics
        if not is_norm and not isinstance(meaning, Weighted):
            return {}
        given, slots = arguments_of(op), dict[str, Slot]()
        for name in NORM_TENSORS if is_norm else ("weight", "bias"):
            if given.get(name) is not None:
                candidates = self._slots.get(id(given[name]), [])
            else:
                owner = next(iter(slots.values())).module if slots else op.call.path
                candidates = [Slot(owner, name)] if self.modules[owner]._parameters.get(name, 0) is None else []
            if found := [slot for slot in candidates if self.proof.is_given(op, slot)]:
                slots[name] = min(found, key=lambda slot: slot.module != op.call.path)
        return slots

    def slots(self, op: Op) -> dict[str, Slot]:
        """Those attributes of the op that can be given new values without anything else noticing."""
        return {
            name: slot
            for name, slot in self._owned[op].items()
            if len(self._companions[slot]) == 1 and not self.proof.other_use(slot, self._sites[slot])
        }

    def weight_reader(self, op: Op) -> str:
        """Why the op's weights cannot simply be set, as a predicate."""
        for name, slot in self._owned[op].items():
            if place := self.proof.other_use(slot, self._sites[slot]):
                return f"has its {name} read in {place} too"
        return "has weights that are computed or shared"

    def _is_always_linear(self, site: Site) -> bool:
        return all(isinstance(self.meanings[op], Weighted) for op in self.proof.ops_at[site])

    def _irreplaceable(self, path: str) -> Refusal | None:
        """Why no other module can stand in for this one, even if it does what the recorded calls did."""
        module = self.modules[path]
        if not path:
            return Refusal(f"it is written in {type(module).__name__}'s own code", "move it into a module of its own")
        for name in self.touched.get(path, ()):
            if name.startswith("__") or callable(getattr(module, name, None)):
                use = "type" if name == "__class__" else name
                return Refusal(f"{self.proof.facts.touched[path, name]} uses the {use} of {path}")
        for name in (*module._parameters, *module._buffers):
            if place := self.proof.facts.written.get(Slot(path, name)):
                return Refusal(f"{place} changes the {name} of {path}")
        return self.irregularity(path)

    def irregularity(self, path: str) -> Refusal | None:
        """Why some call of the module may not be the series of steps that its first recorded call was."""
        if not all(call.is_unary for call in self.calls[path]):
            return Refusal(f"{path} is not called with one positional argument")
        if len({tuple(map(_outline, call.steps)) for call in self.calls[path]}) > 1:
            return Refusal(f"{path} does different things in the examples' calls")
        return self.proof.irregularity(path)

    def affine_layer(self, call: Call) -> Layer | None:
        """The call as an affine map and a chain, if it is one."""
        steps = [step for step in call.steps if not is_idle(step)]
        count = next((at for at, step in enumerate(steps) if not self._is_affine(step)), len(steps))
        ops, then = [step for step in steps[:count] if isinstance(step, Op)], steps[count:]
        if not ops or not is_chain(call.argument, steps, call.result):
            return None
        children = self.modules[call.path]._modules.values()
        for step in then:
            if isinstance(step, Call) and not any(self.modules[step.path] is child for child in children):
                return None
            if isinstance(step, Op) and not self._is_activation(step):
                return None
        return Layer(ops, then)

    def _is_affine(self, step: Op | Call) -> bool:
        return isinstance(step, Op) and isinstance(self.meanings[step], Affine)

    def _is_activation(self, op: Op) -> bool:
        return op.name.replace("_", "") in ACTIVATIONS and self.proof.open_arguments(op) == set()

    def _unremovable(self, path: str) -> Refusal | None:
        if refusal := self.irreplaceable(path):
            return refusal
        if not all(map(self.affine_layer, self.calls[path])):
            return Refusal(f"{path} is more than a batch norm in some calls")
        if self.marker(path) is None:
            return Refusal(
                f"{path} has no entry of its own in the state_dict, so a checkpoint would load silently into the "
                "original",
                "register its constants as buffers",
            )
        return None

    def marker(self, path: str) -> str | None:
        """A key of the module's `state_dict` that no other code reads."""
        module = self.modules[path]
        tensors = (*module._buffers.items(), *module._parameters.items())
        unfit = {*module._non_persistent_buffers_set, *self.touched.get(path, ())}
        return next((name for name, tensor in tensors if tensor is not None and name not in unfit), None)

    def is_whole_layer(self, op: Op) -> bool:
        """The op, with any padding before it, is all that its module does, in every call."""
        path = op.call.path
        return not self.irreplaceable(path) and self.is_only_op(path, isinstance(self.meanings[op], Weighted))

    def _is_only_op(self, path: str, is_linear: bool) -> bool:
        kind = Weighted if is_linear else Clamp
        call = self.calls[path][0]
        steps = [step for step in call.steps if not is_idle(step)]
        if not steps or not is_chain(call.argument, steps, call.result):
            return False
        *before, last = steps
        if before and (kind is not Weighted or len(before) > 1 or self.padding(before[0]) is None):
            return False
        return isinstance(last, Op) and all(
            isinstance(self.meanings[op], kind) for op in self.proof.ops_at[self.proof.site(last)]
        )

    def padding(self, step: Op | Call) -> dict[str, Any] | None:
        """The settings of a stock conv that pads like this."""
        pad = self.meanings[step] if isinstance(step, Op) else None
        if not isinstance(step, Op) or not isinstance(pad, Pad) or any(map(any, pad.widths[:2])):
            return None
        conv = self.meanings[step.outputs[0].readers[0]]
        if not isinstance(conv, Weighted) or conv.transposed or conv.weight.ndim == 2:
            return None
        if any(a != b for a, b in pad.widths) or conv.settings.get("padding", 0) not in (
            0,
            (0,) * (len(pad.widths) - 2),
        ):
            return None
        mode = "zeros" if pad.zeros else arguments_of(step)["mode"]
        return {"padding": tuple(before for before, _ in pad.widths[2:]), "padding_mode": mode}

    def fixed_clamp(self, op: Op, name: str) -> Refusal | None:
        if isinstance(self.meanings[op], Clamp) and self.is_whole_layer(op):
            return None
        return Refusal(
            f"{name} is a function call in {op.site.place}, so its bounds cannot change", "call an nn.ReLU there"
        )


def is_idle(step: Op | Call) -> bool:
    """A call that hands on its argument, such as that of `nn.Identity` or of a parametrisation on constants."""
    return isinstance(step, Call) and step.argument is step.result and all(map(is_idle, step.steps))


def is_chain(start: Value | None, steps: Sequence[Op | Call], end: Value | None) -> bool:
    """Each step takes just what the one before it gave."""
    for step in steps:
        inputs, outputs = (step.inputs, step.outputs) if isinstance(step, Op) else ([step.argument], [step.result])
        if start is None or inputs != [start] or len(outputs) != 1 or (isinstance(step, Call) and not step.is_unary):
            return False
        start = outputs[0]
    return start is end and end is not None


def _outline(step: Op | Call) -> Any:
    if isinstance(step, Call):
        return step.path
    return step.site.place, tuple(
        item for item in (*step.arguments, *step.keywords.values()) if isinstance(item, int | float | str)
    )
