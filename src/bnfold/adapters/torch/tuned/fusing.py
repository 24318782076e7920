"""Finding the blocks whose every call is one fixed series of ops, and fusing each conv there with what follows it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from bnfold.adapters.torch.layers import user_hooks
from bnfold.adapters.torch.linear import Weighted
from bnfold.adapters.torch.read import Reader
from bnfold.adapters.torch.recording import Call, Op, Value
from bnfold.adapters.torch.tuned.program import Activation, Applied, PackedConv, Program, Step
from bnfold.graph import Clamp, Leaky, Sum

_SMOOTH = {
    "silu": "swish",
    "hardswish": "hardswish",
    "hardsigmoid": "hardsigmoid",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}
_REPLAYED = {*_SMOOTH, "relu", "relu6", "hardtanh", "leaky_relu", "gelu", "add", "iadd", "mul", "imul", "mean"}


@dataclass(eq=False)
class _Item:
    """An op, or the call of a layer that stays a call."""

    step: Op | Call
    inputs: list[Value]
    output: Value
    conv: PackedConv | None = None


def programs(reader: Reader) -> dict[str, Program]:
    """For each block with a conv to pack. Inner blocks get one too, as other methods may call them."""
    series: dict[Call, list[_Item] | None] = {}
    for path in sorted(reader.editor.calls, key=lambda path: -(path.count(".") + bool(path))):
        for call in reader.editor.calls[path]:
            series[call] = _series(reader, call, series)
    found = {}
    for path, (call, *_) in ((path, calls) for path, calls in reader.editor.calls.items() if calls):
        if (items := series[call]) and call.argument and _is_packable(call.argument):
            items = _fused(reader, items)
            if any(item.conv for item in items):
                found[path] = Program(reader.editor.modules[path], _steps(reader, call.argument, items))
    return found


def _series(reader: Reader, call: Call, known: dict[Call, list[_Item] | None]) -> list[_Item] | None:
    """What the call does, with inner calls spelled out where they can be; None if that may not hold for all calls."""
    if reader.editor.irregularity(call.path) or "forward" in vars(reader.editor.modules[call.path]):
        return None
    items = []
    for step in call.steps:
        if isinstance(step, Op):
            if not _can_replay(reader, step):
                return None
            items.append(_Item(step, step.inputs, step.outputs[0]))
        elif not (step.is_unary and step.argument and step.result) or any(user_hooks(reader.editor.modules[step.path])):
            return None
        elif (inner := known.get(step)) is not None:
            items += inner
        else:
            items.append(_Item(step, [step.argument], step.result))
    made = {call.argument}
    for item in items:
        if not made.issuperset(item.inputs):
            return None
        made.add(item.output)
    return items if call.result and call.result is (items[-1].output if items else call.argument) else None


def _can_replay(reader: Reader, op: Op) -> bool:
    if len(op.outputs) != 1 or reader.proof.open_arguments(op) != set():
        return False
    if op.name == "conv2d":
        layer, meaning = reader.editor.modules[op.call.path], reader.meanings[op]
        is_stock = type(layer).forward is nn.Conv2d.forward and layer._parameters.keys() == {"weight", "bias"}
        is_own = isinstance(meaning, Weighted) and meaning.weight is layer.weight and meaning.bias is layer.bias
        return is_stock and is_own and _is_packable(op.inputs[0]) and not isinstance(layer.padding, str)
    others = (*op.arguments[len(op.inputs) :], *op.keywords.values())
    return op.name in _REPLAYED and not any(isinstance(other, Value | torch.Tensor) for other in others)


def _is_packable(value: Value) -> bool:
    return value.dtype is torch.float32 and value.device.type == "cpu" and len(value.shape) == 4


def _fused(reader: Reader, items: list[_Item]) -> list[_Item]:
    """A fused conv runs where the last of its ops did, when the other term of its add is ready."""
    free = {item.step for item in items}
    fused: dict[Op | Call, _Item] = {}
    for item in items:
        if isinstance(item.step, Op) and isinstance(weighted := reader.meanings[item.step], Weighted):
            ops, inputs, activation = _followers(reader, item.step, free)
            free.difference_update(ops)
            layer, window = reader.editor.modules[item.step.call.path], weighted.window()
            assert isinstance(layer, nn.Conv2d)
            geometry = [pads[0] for pads in window.pads], list(window.strides), list(window.dilations), weighted.groups
            fused[ops[-1]] = _Item(ops[-1], inputs, ops[-1].outputs[0], PackedConv(layer, geometry, activation))
    result = [fused.get(item.step, item) for item in items if item.step in free or item.step in fused]
    inside = {item.step for item in items}
    last_reader = {value.aliases[0]: item for item in result for value in item.inputs}
    for item in fused.values():
        if item.conv and len(item.inputs) == 2 and item.inputs[0].aliases is not (aliases := item.inputs[1].aliases):
            is_local = all(value not in reader.pinned and inside.issuperset(value.readers) for value in aliases)
            item.conv.overwrites = is_local and aliases[0].producer in inside and last_reader[aliases[0]] is item
    return result


def _followers(reader: Reader, conv: Op, free: set[Op | Call]) -> tuple[list[Op], list[Value], Activation]:
    """The conv with the add and the activation that alone read it, and what those read."""
    ops, inputs = [conv], list(conv.inputs)

    def following() -> Op | None:
        value = ops[-1].outputs[0]
        if value in reader.pinned or len(value.readers) != 1 or value.readers[0] not in free:
            return None
        return None if any(_is_overwritten(each, ops[-1], value.readers[0]) for each in inputs) else value.readers[0]

    if (add := following()) and _adds_to(reader, add, conv.outputs[0]):
        ops.append(add)
        inputs += [value for value in add.inputs if value is not conv.outputs[0]]
    after = following()
    activation = after and _activation(reader, after)
    if after and activation and (len(ops) == 1 or activation.name == "relu"):  # oneDNN has only ReLU after an add.
        return [*ops, after], inputs, activation
    return ops, inputs, Activation()


def _adds_to(reader: Reader, op: Op, term: Value) -> bool:
    """A plain sum of two tensors of one shape, which overwrites no other than this term."""
    meaning = reader.meanings[op]
    is_plain = isinstance(meaning, Sum) and meaning.weights == (1, 1) and op.inputs[0] is not op.inputs[1]
    return is_plain and op.inputs[0].shape == op.inputs[1].shape and (not op.in_place or op.inputs[0] is term)


def _is_overwritten(value: Value, after: Op, before: Op) -> bool:
    writers = (alias.producer for alias in value.aliases if alias.producer and alias.producer.in_place)
    return any(after.index < writer.index < before.index for writer in writers)


def _activation(reader: Reader, op: Op) -> Activation | None:
    match reader.meanings[op]:
        case Clamp(low=low, high=high) if low.size == high.size == 1:
            bounds = float(low.item()), float(high.item())
            return Activation("relu") if bounds == (0, torch.inf) else Activation("hardtanh", bounds)
        case Leaky(slope=slope) if slope.size == 1:
            return Activation("leaky_relu", (float(slope.item()),))
    if op.name == "gelu":
        return Activation("gelu", algorithm=op.keywords.get("approximate", "none"))
    return Activation(_SMOOTH[op.name]) if op.name in _SMOOTH else None


def _steps(reader: Reader, argument: Value, items: list[_Item]) -> list[Step]:
    positions, last_read, steps = {argument: 0}, {}, []
    for item in items:
        function: Callable[..., torch.Tensor]
        if item.conv:
            function = item.conv
        elif isinstance(item.step, Call):
            function = reader.editor.modules[item.step.path]
        else:
            function = Applied(item.step.function, item.step.arguments[len(item.inputs) :], item.step.keywords)
        steps.append(Step(function, tuple(positions[value] for value in item.inputs)))
        last_read.update(dict.fromkeys(steps[-1].inputs, len(steps) - 1))
        positions[item.output] = len(steps)
    return [
        step._replace(dead=tuple(index for index in step.inputs if last_read[index] == at))
        for at, step in enumerate(steps)
    ]
