"""The steps that must stay as they are, because Keras could not run or load a model without them in the same way."""

from collections.abc import Sequence
from typing import Any

from bnfold.adapters.keras.calls import Body, Call, is_norm
from bnfold.adapters.keras.files import is_h5
from bnfold.adapters.keras.masks import passes_mask, reads_mask
from bnfold.adapters.keras.norms import can_train
from bnfold.adapters.keras.steps import Step
from bnfold.adapters.protocol import Request
from bnfold.graph import Affine, Clamp, Refusal, Sum


def locks_of(body: Body, steps: Sequence[Step], request: Request) -> dict[Step, Refusal | None]:
    calls = list(body.walk())
    locks = _ending_masks(body, steps) | _moving(calls) | (_unsaved(calls) if request.target else {})
    return {
        step: step.stage.locked or locks.get(step.call) or _why_fixed(step, request) for step in steps if step.stage
    }


def _ending_masks(body: Body, steps: Sequence[Step]) -> dict[Call, Refusal]:
    """Arithmetic that drops a mask from the model's input. Without it, the mask would reach a layer that reads it."""
    parts = [part for call in body.walk() for part in call.parts]
    heeded = {slot for each in (body, *parts) for slot in each.outputs if slot.rank == 3}
    locks = {}
    for step in reversed(steps):
        call, leads_on = step.call, not heeded.isdisjoint(step.outputs)
        may_go = step.stage is not None and isinstance(step.stage.op, Affine | Sum)
        drops = step.stage is not None and not passes_mask(call.layer)
        reads = step.stage is not None and not may_go and reads_mask(call.layer)
        if reads or (leads_on and (may_go or not drops)):
            heeded.update(step.inputs)
        if leads_on and may_go and drops and any(slot.open_to_mask for slot in call.inputs):
            locks[call] = Refusal(f"{call.name} drops any mask that comes with the model's input")
    return locks


def _why_fixed(step: Step, request: Request) -> Refusal | None:
    """Why an activation cannot become a per-channel clamp."""
    name = step.call.name
    if not (step.stage and isinstance(step.stage.op, Clamp)):
        return None
    if step.inputs[0].masked:
        return Refusal(f"{name} passes a mask on, which a per-channel clamp would drop")
    if any(slot.open_to_mask for slot in step.call.outputs):
        return Refusal(f"{name} would pass on a mask that came with the model's input, which a clamp would drop")
    if request.target and is_h5(request.target):
        return Refusal(f"{name} would become a per-channel clamp, which an .h5 file cannot hold", "save it as .keras")
    return None


def _moving(calls: Sequence[Call]) -> dict[Call, Refusal]:
    """Calls of a batch norm whose statistics another call changes each time that the model runs."""
    norms = [call for call in calls if is_norm(call.layer)]
    updated = {id(call.layer) for call in norms if call.training and can_train(call.layer)}
    return {
        call: Refusal(
            f"{call.name} is also called with training=True, which keeps moving its statistics",
            "build the model without that argument",
        )
        for call in norms
        if id(call.layer) in updated and not call.training
    }


def _unsaved(calls: Sequence[Call]) -> dict[Call, Refusal]:
    """Calls in the parts that a class builds itself: loading a file would bring their batch norms back."""
    locks: dict[Call, Refusal] = {}
    for call in calls:
        stored = _names_in_config(call.layer) if call.parts else set()
        for part in call.parts:
            if part.owner is not call.layer and part.owner.name not in stored:
                refusal = Refusal(
                    f"{type(call.layer).__name__} builds {part.owner.name} anew each time that it is loaded",
                    "pass it to the constructor and serialise it in get_config, or fold in Python after loading",
                )
                locks |= dict.fromkeys(part.walk(), refusal)
    return locks


def _names_in_config(layer: Any) -> set[str]:
    try:
        pending, names = [layer.get_config()], set()
    except NotImplementedError:
        return set()
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            names |= {value["name"]} if "layers" in value and "name" in value else set()
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif hasattr(value, "get_layer"):
            names.add(value.name)
    return names
