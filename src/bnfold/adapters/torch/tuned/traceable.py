"""Finding the largest blocks that a trace stands for, whatever values an input of the example's shape holds."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from bnfold.adapters.torch.layers import user_hooks
from bnfold.adapters.torch.read import Reader
from bnfold.adapters.torch.recording import Call, Op
from bnfold.adapters.torch.tuned.fusing import REPLAYED, is_packable

_TRACED = {*REPLAYED, "clamp_min", "clamp_max", "elu", "mish", "softmax", "matmul", "layer_norm", "group_norm"}
"""Besides the ops that the planner knows. Others might take a number out of a tensor, which a trace would bake in."""


def traceable(reader: Reader) -> list[str]:
    """The paths of those blocks."""

    @functools.cache
    def is_fixed(call: Call) -> bool:
        if reader.editor.irregularity(call.path) or "forward" in vars(reader.editor.modules[call.path]):
            return False
        return all(
            _is_fixed_op(reader, step)
            if isinstance(step, Op)
            else is_fixed(step) and not any(user_hooks(reader.editor.modules[step.path]))
            for step in call.steps
        )

    def is_traceable(call: Call) -> bool:
        return call.argument is not None and is_packable(call.argument) and is_fixed(call) and _is_pure(call)

    found: dict[str, None] = {}
    pending = list(reader.editor.calls[""])
    while pending:
        call = pending.pop()
        if call.path in found or all(map(is_traceable, reader.editor.calls[call.path])):
            found[call.path] = None
        else:
            pending += [step for step in call.steps if isinstance(step, Call)]
    return list(found)


def _is_fixed_op(reader: Reader, op: Op) -> bool:
    """Its arguments are constants, or sizes that the shape of the input settles."""
    if reader.meanings[op] is None and op.name not in _TRACED:
        return False
    if op.name in ("view", "reshape"):
        return "open" not in reader.proof.sizes(op)
    return reader.proof.open_arguments(op) == set()


def _is_pure(call: Call) -> bool:
    """It convolves, reads only its argument, leaves that alone, and has no effect but its result."""
    ops = list(_ops(call))
    made = {value for op in ops for value in op.outputs}
    return (
        any(op.name == "conv2d" for op in ops)
        and call.result in made
        and all(value in made or value is call.argument for op in ops for value in op.inputs)
        and not any(value.aliases[0] not in made or value.is_kept for value in made - {call.result})
        and call.result.aliases[0] in made
    )


def _ops(call: Call) -> Iterator[Op]:
    for step in call.steps:
        yield from [step] if isinstance(step, Op) else _ops(step)
