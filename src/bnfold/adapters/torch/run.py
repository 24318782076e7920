"""Running a model with some inner tensors observed, and running one region of it alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from bnfold.adapters.protocol import Result, Sample
from bnfold.adapters.torch.arrays import named_results, to_array, to_call, to_tensor
from bnfold.adapters.torch.read import Origin
from bnfold.adapters.torch.recording import Call, Value, substitute
from bnfold.adapters.torch.translate import arguments_of
from bnfold.errors import CannotRun
from bnfold.graph import Array, Edits, Node, Opaque, Tensor

type Spots = Mapping[tuple[str, bool], Mapping[int, list[tuple[Tensor, Call]]]]
"""By module and side (true for the result), then by the number of the call."""


def spots(model: nn.Module, taps: Sequence[Tensor], gone: set[str]) -> Spots:
    """Where each tensor passes into or out of a module that the model still has."""
    present = {path for path, _ in model.named_modules()} - gone
    found: dict[tuple[str, bool], dict[int, list[tuple[Tensor, Call]]]] = defaultdict(lambda: defaultdict(list))
    for tensor in taps:
        sightings = tensor.source.seen_at if tensor.source else ()
        for call, is_result in [sighting for sighting in sightings if sighting[0].path in present][:1]:
            found[call.path, is_result][call.number].append((tensor, call))
    return found


def run(model: nn.Module, sample: Sample, watched: Spots) -> Result:
    counts: Counter[tuple[str, bool]] = Counter()
    seen: list[tuple[Tensor, Call, bool, Array]] = []

    def observe(spot: tuple[str, bool], item: Any) -> None:
        if isinstance(item, torch.Tensor):
            seen.extend((*tap, spot[1], to_array(item.clone())) for tap in watched[spot].get(counts[spot], ()))
        counts[spot] += 1

    with ExitStack() as stack:
        for spot in watched:
            module = model.get_submodule(spot[0])
            stack.enter_context(
                module.register_forward_hook(lambda _, __, result, spot=spot: observe(spot, result), prepend=True)
                if spot[1]
                else module.register_forward_pre_hook(lambda _, given, spot=spot: observe(spot, given and given[0]))
            )
        arguments, keywords = to_call(sample)
        result = model(*arguments, **keywords)
    outputs = {
        name: np.array(to_array(item) if isinstance(item, torch.Tensor) else item)
        for name, item in named_results(result)
    }
    # On another path, a module's nth call may be another tensor's.
    taps = {tensor: array for tensor, call, side, array in seen if counts[call.path, side] == call.totals[call.path]}
    return Result(outputs, taps)


def run_region(
    model: nn.Module, edits: Edits | None, given: Mapping[Tensor, Array], taps: Sequence[Tensor], device: torch.device
) -> dict[Tensor, Array]:
    """Make the recorded calls again, on the model's present layers and weights."""
    nodes: set[Node] = set()
    pending = list(taps)
    while pending:
        tensor = pending.pop()
        if tensor not in given and (node := tensor.producer) not in nodes:
            if node is None or isinstance(node.op, Opaque):
                raise CannotRun(f"{tensor.name} cannot be computed on its own")
            nodes.add(node)
            pending += node.inputs
    values = {tensor: to_tensor(np.array(array), device) for tensor, array in given.items()}
    order = sorted(nodes - (edits.dropped if edits else set()), key=lambda node: node.position)
    # A region can span the whole model, so each tensor goes after its last reader.
    last_reader = {tensor: node for node in order for tensor in node.inputs} | dict.fromkeys(taps)
    for node in order:
        if edits and node in edits.terms:
            values[node.output] = torch.stack([values[node.inputs[at]] for at in edits.terms[node]]).sum(0)
        else:
            values[node.output] = _run_node(model, edits, node, [values[tensor].clone() for tensor in node.inputs])
        for tensor in node.inputs:
            if last_reader[tensor] is node:
                values.pop(tensor, None)
    return {tensor: to_array(values[tensor]) for tensor in taps}


def _run_node(model: nn.Module, edits: Edits | None, node: Node, inputs: list[torch.Tensor]) -> torch.Tensor:
    origin: Origin = node.source
    first = origin.ops[0]
    if edits and node in edits.bypassed:
        return inputs[0]
    if edits and node in edits.clamps:
        return model.get_submodule(origin.path).forward(inputs[0])
    current = {name: getattr(model.get_submodule(slot.module), slot.name) for name, slot in origin.slots.items()}
    if origin.weighted and not origin.slots and edits and node in edits.weights:
        layer = [*model.get_submodule(origin.path).modules()][-1]
        current = {"weight": layer.weight, "bias": layer.bias}
    if first.name == "recurrent":
        assert origin.weighted is not None
        weight, bias = current.get("weight", origin.weighted.weight), current.get("bias", origin.weighted.bias)
        return nn.functional.linear(inputs[0], weight, bias)
    if current:
        return first.function(**arguments_of(first) | current | {"input": inputs[0]})
    values = dict(zip(first.inputs, inputs, strict=True))
    for op in origin.ops:
        arguments, keywords = substitute((op.arguments, op.keywords), Value, values.__getitem__)
        result = op.function(*arguments, **keywords)
        values.update(zip(op.outputs, [result] if isinstance(result, torch.Tensor) else result, strict=True))
    return values[node.output.source]
