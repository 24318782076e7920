"""A model's calls laid out flat, as steps that can each be read as an op and run on their own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.adapters.keras import weighted
from bnfold.adapters.keras.bare_ops import bare_op, op_name
from bnfold.adapters.keras.calls import Body, Call, Slot, is_norm
from bnfold.adapters.keras.custom import kind_of
from bnfold.adapters.keras.library import Library
from bnfold.adapters.keras.norms import batch_norm, why_unreadable
from bnfold.adapters.keras.stages import Stage, clamped, in_numpy
from bnfold.adapters.keras.weightless import family, weightless
from bnfold.graph import Affine, Opaque, Refusal, Reshape, Role

_WEIGHTED = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DepthwiseConv", "SeparableConv"), weighted.conv),
    "Dense": weighted.dense,
    "EinsumDense": weighted.einsum_dense,
}
_RECURRENT = ("LSTM", "GRU", "SimpleRNN", "RNN", "Bidirectional")


@dataclass(frozen=True, eq=False)
class Step:
    call: Call
    stage: Stage | None
    """None where a tensor only moves to another slot, as into a nested model."""
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    run: Callable[..., Sequence[Any]]
    needs: tuple[Slot, ...]
    """What `run` takes. It may go back further than `inputs`, to what Keras computes them from."""


def steps_of(library: Library, body: Body) -> Iterator[Step]:
    """Producers come first. The steps of a layer's parts are included, though no step feeds them."""
    producers = {slot: call for call in body.calls for slot in call.outputs}
    spelled_out: set[Slot] = set()
    for call in body.calls:
        if call.body:
            yield from _nested(library, call, call.body)
        elif call.layer is None and call.bounds is None:
            yield from _links(call, call.inputs, call.outputs)
        else:
            steps = _steps(library, call)
            op = steps[0].stage.op if steps[0].stage else None
            is_arithmetic = isinstance(op, Affine) and op.role is Role.ARITHMETIC
            if _standardises(library, call, producers) or (is_arithmetic and call.inputs[0] in spelled_out):
                # The gamma and beta of a spelled-out layer norm are not a batch norm.
                spelled_out.update(call.outputs)
                steps = [_whole(library, call, Stage(Opaque()))]
            yield from steps
        for part in call.parts:
            yield from steps_of(library, part)


def _standardises(library: Library, call: Call, producers: dict[Slot, Call]) -> bool:
    """Whether it scales one tensor by the root of another."""
    if len(call.inputs) != 2 or op_name(library, call.layer) not in ("multiply", "divide"):
        return False
    roots = ("sqrt", "rsqrt", "std", "reducestd")
    return any(op_name(library, producers[slot].layer) in roots for slot in call.inputs if slot in producers)


def _links(call: Call, sources: Sequence[Slot], results: Sequence[Slot]) -> list[Step]:
    pairs = zip(sources, results, strict=True)
    return [Step(call, None, (source,), (result,), lambda x: [x], (source,)) for source, result in pairs]


def _nested(library: Library, call: Call, body: Body) -> Iterator[Step]:
    if kind_of(body.owner) != "TimeDistributed":
        yield from _links(call, call.inputs, body.inputs)
        yield from steps_of(library, body)
        yield from _links(call, body.outputs, call.outputs)
        return

    def shapes(slot: Slot) -> tuple[Any, Any]:
        frame = tuple(size or f"axis {axis}" for axis, size in enumerate(slot.sizes[2:]))
        return ("batch", slot.sizes[1] or "time", *frame), (None, *frame)

    def unmerge(frames: Any, sequence: Any) -> list[Any]:
        return [library.ops.reshape(frames, (*sequence.shape[:2], *frames.shape[1:]))]

    merge = in_numpy(library, lambda x: x.reshape(-1, *x.shape[2:]))
    merging = Stage(Reshape(*shapes(call.inputs[0])), "merge")
    unmerging = Stage(Reshape(*reversed(shapes(call.outputs[0]))))
    yield Step(call, merging, call.inputs, body.inputs, lambda x: [merge(x)], call.inputs)
    yield from steps_of(library, body)
    yield Step(call, unmerging, body.outputs, call.outputs, unmerge, (*body.outputs, *call.inputs))


def invoke(library: Library, call: Call, values: Sequence[Any], **options: Any) -> list[Any]:
    """Make the call on real or symbolic tensors, one for each of its inputs."""
    given = dict(zip(call.inputs, values, strict=True))
    args, kwargs = library.tree.map_structure(
        lambda leaf: given[leaf] if isinstance(leaf, Slot) else leaf, [call.args, call.kwargs]
    )
    return list(library.tree.flatten(call.layer(*args, **options | kwargs)))


def _whole(library: Library, call: Call, stage: Stage, inputs: tuple[Slot, ...] | None = None) -> Step:
    tells_mode = library.takes_training(call.layer) and len(call.args) == 1
    mode = {"training": call.training} if tells_mode else {}
    return Step(
        call, stage, inputs or call.inputs, call.outputs, lambda *xs: invoke(library, call, xs, **mode), call.inputs
    )


def _steps(library: Library, call: Call) -> list[Step]:
    slots = (*call.inputs, *call.outputs)
    if call.layer is None:
        return _chain(library, call, [])
    if not all(slot.shape and _is_float(slot) for slot in (*call.inputs[:1], *call.outputs)):
        return [_whole(library, call, Stage(Opaque()))]
    if op_name(library, call.layer):
        ops = bare_op(library, call) if all(slot.shape and slot.dtype == slots[0].dtype for slot in slots) else []
        whole = _whole(library, call, Stage(Opaque()))
        return [
            replace(whole, stage=Stage(op), outputs=(slot,), run=lambda *xs, at=at: [whole.run(*xs)[at]])
            for at, (op, slot) in enumerate(zip(ops, call.outputs, strict=False))
        ] or [whole]
    if kind_of(call.layer) in _RECURRENT:
        return _recurrent(library, call)
    stages = _stages(library, call)
    if not stages or (len(stages) == 1 and isinstance(stages[0].op, Opaque)):
        return [_whole(library, call, stages[0] if stages else Stage(Opaque()))]
    if _casts(call):
        result = call.outputs[0]
        if len(call.inputs) > 1 or result.dtype != np.dtype(call.layer.compute_dtype):
            return [_whole(library, call, Stage(Opaque()))]
        cast = in_numpy(library, lambda x: x.astype(result.dtype))
        stages.insert(0, Stage(Opaque(), "cast", cast, call.inputs[0].shape, kind="cast"))
    return _chain(library, call, stages)


def _is_float(slot: Slot) -> bool:
    return slot.dtype is not None and "float" in slot.dtype.name


def _casts(call: Call) -> bool:
    slots = [call.inputs[0], *filter(_is_float, call.inputs[1:]), *call.outputs]
    return any(slot.dtype != np.dtype(call.layer.compute_dtype) for slot in slots)


def _stages(library: Library, call: Call) -> list[Stage]:
    layer, kind = call.layer, kind_of(call.layer)
    if is_norm(layer):
        return [] if why_unreadable(call) else [Stage(batch_norm(library, call))]
    if len(call.outputs) > 1:
        return []
    if getattr(layer, "quantization_mode", None):
        return [Stage(Opaque(), kind=f"quantised {kind}", locked=Refusal(f"{call.name} is quantised", "fold first"))]
    if getattr(layer, "lora_enabled", False):
        refusal = Refusal(f"{call.name} has LoRA weights", "merge them into its kernel")
        return [Stage(Opaque(), kind=f"{kind} with LoRA", locked=refusal)]
    if family(kind) in _WEIGHTED:
        return _WEIGHTED[family(kind)](library, call)
    return weightless(library, call, kind)


def _inner(call: Call, stage: Stage) -> Slot:
    result = call.outputs[0]
    return result.inner.setdefault(stage.role, Slot(stage.shape or result.shape, result.dtype, result.masked))


def _chain(library: Library, call: Call, stages: list[Stage]) -> list[Step]:
    if call.bounds:
        stages = [*stages, Stage(call.bounds, run=lambda x: clamped(library, call, x))]
    steps: list[Step] = []
    for stage in stages:
        # A batch norm's mask matters only in training.
        inputs = steps[-1].outputs if steps else call.inputs[: 1 if is_norm(call.layer) else None]
        outputs = call.outputs if stage is stages[-1] else (_inner(call, stage),)
        if stage.run or inputs != call.inputs:
            run = stage.run or (lambda x: call.layer(x, **({"training": False} if is_norm(call.layer) else {})))
            steps.append(Step(call, stage, inputs, outputs, lambda x, run=run: [run(x)], inputs))
        else:
            steps.append(replace(_whole(library, call, stage), outputs=outputs))
    return steps


def _recurrent(library: Library, call: Call) -> list[Step]:
    sequence, stages = call.inputs[:1], []
    if not _casts(call) and call.args and library.tree.flatten(call.args[0])[0] is sequence[0]:
        stages = weighted.input_projections(library, call)
    steps = [
        Step(call, stage, sequence, (_inner(call, stage),), lambda x, run=stage.run: [run(x)], sequence)
        for stage in stages
    ]
    inputs = (*(step.outputs[0] for step in steps), *call.inputs[1:]) if steps else None
    return [*steps, _whole(library, call, Stage(Opaque()), inputs)]
