"""A model's steps as the planner's graph."""

from collections.abc import Sequence

from bnfold.adapters.binding import no_such
from bnfold.adapters.keras.bare_ops import op_name
from bnfold.adapters.keras.calls import Body, Call, Slot, is_norm
from bnfold.adapters.keras.library import Library
from bnfold.adapters.keras.locks import locks_of
from bnfold.adapters.keras.norms import why_unreadable
from bnfold.adapters.keras.steps import Step
from bnfold.adapters.protocol import Request
from bnfold.graph import Affine, Costs, Graph, Refusal, Tensor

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
    locks = locks_of(body, steps, request)

    for step in steps:
        call, stage = step.call, step.stage
        inputs = [tensor(slot, "input") for slot in step.inputs]
        if stage is None:
            tensors[step.outputs[0]] = inputs[0]
            continue
        outputs = [tensor(slot, _tensor_name(call, slot, stage.role)) for slot in step.outputs]
        kind = stage.kind or op_name(library, call.layer) or type(call.layer).__name__
        graph.add(call.name, kind, stage.op, inputs, outputs, locked=locks[step], source=step)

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
