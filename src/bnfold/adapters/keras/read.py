"""A model's steps as the planner's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bnfold.adapters.binding import no_such
from bnfold.adapters.keras.bare_ops import op_name
from bnfold.adapters.keras.calls import Body, Call, Slot, is_norm
from bnfold.adapters.keras.files import is_h5
from bnfold.adapters.keras.library import Library
from bnfold.adapters.keras.norms import why_unreadable
from bnfold.adapters.keras.steps import Step
from bnfold.adapters.protocol import Request
from bnfold.graph import Affine, Clamp, Costs, Graph, Refusal, Tensor

# A batch norm costs Keras two passes over the tensor, and a clamp at most two. docs/keras.md has the measurements.
_COSTS = Costs(one_sided_clamp_pays=True)  # On TensorFlow a two-sided clamp gains at batch 1, but loses at batch 8.


def read(library: Library, body: Body, steps: Sequence[Step], request: Request, input_names: Sequence[str]) -> Graph:
    graph = Graph(_COSTS)
    tensors: dict[Slot, Tensor] = {}

    def tensor(slot: Slot, name: str) -> Tensor:
        if slot not in tensors:
            tensors[slot] = Tensor(name, slot.shape, slot.dtype, source=slot)
        return tensors[slot]

    calls = list(body.walk())
    for slot, name in zip(body.inputs, input_names, strict=False):
        tensor(slot, name)
    for part in (part for call in calls for part in call.parts):
        for slot in part.inputs:
            tensor(slot, f"the input of {part.owner.name}")
    locks = _moving(calls) | (_unsaved(calls) if request.target else {})

    for step in steps:
        call, stage = step.call, step.stage
        inputs = [tensor(slot, "input") for slot in step.inputs]
        if stage is None:
            tensors[step.outputs[0]] = inputs[0]
            continue
        outputs = [tensor(slot, _tensor_name(call, slot, stage.role)) for slot in step.outputs]
        kind = stage.kind or op_name(library, call.layer) or type(call.layer).__name__
        locked = stage.locked or locks.get(call) or (_why_fixed(step, request) if isinstance(stage.op, Clamp) else None)
        graph.add(call.name, kind, stage.op, inputs, outputs, locked=locked, source=step)

    readable = {node.source.call for node in graph.nodes if isinstance(node.op, Affine)}
    for call in calls:
        graph.unreadable += call.hidden
        if is_norm(call.layer) and call not in readable:
            graph.unreadable.append((call.name, why_unreadable(call) or Refusal(f"{call.name} also casts its input")))
        for part in call.parts:
            for slot in part.outputs:
                tensors[slot].pinned = Refusal(f"{tensors[slot].name} is an output of {part.owner.name}")
    for name in request.outputs:
        asked = [slot for call in calls if call.name == name for slot in call.outputs]
        if not asked:
            raise no_such("layer", name, (call.name for call in calls))
        for slot in asked:
            tensors[slot].pinned = Refusal(f"the output of {name} was asked for", "leave it out of the outputs")
    for slot in body.outputs:
        tensors[slot].pinned = Refusal(f"{tensors[slot].name} is an output of the model")
    return graph


def _tensor_name(call: Call, slot: Slot, role: str) -> str:
    if slot not in call.outputs:
        return f"{call.name} ({role})"
    return call.name if len(call.outputs) == 1 else f"{call.name}:{call.outputs.index(slot)}"


def _why_fixed(step: Step, request: Request) -> Refusal | None:
    """Why an activation cannot become a per-channel clamp."""
    name = step.call.name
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
    updated = {id(call.layer) for call in norms if call.training and call.layer.trainable}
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
