"""Ops that work in place. The graph has values, not memory, so it holds only where nobody can tell the difference."""

from collections.abc import Callable, Collection, Iterable, Mapping

from bnfold.adapters.torch.proof import Proof
from bnfold.adapters.torch.recording import Op, Value
from bnfold.graph import Refusal

_SAVE_NO_RESULT = ("conv", "linear", "batch_norm", "add", "cat", "avg_pool", "max_pool", "view", "flatten", "dropout")


def overwritten(values: Iterable[Value], leaks: Mapping[Value, Refusal | None]) -> dict[Value, Refusal]:
    """All the values in a piece of memory, if one of them may be read after a later op has overwritten it."""
    found = {}
    for aliases in (value.aliases for value in values if value is value.aliases[0]):
        writer = None
        for value in reversed(aliases):
            if writer and (leaks[value] or any(reader.index > writer.index for reader in value.readers)):
                found.update(
                    dict.fromkeys(aliases, Refusal(f"{value.name} is changed in place, in {writer.site.place}"))
                )
                break
            if value.producer and value.producer.in_place:
                writer = value.producer
    return found


def copies_needed(
    bypassed: Iterable[tuple[Op, Value, Value]],
    pinned: Collection[Value],
    proof: Proof,
    can_copy: Callable[[Op], bool],
) -> set[Op]:
    """The ops that must now write to new memory.

    A removed layer hands on its input, where it used to make a tensor. If others see that input too, neither side may
    be overwritten. `bypassed` has each such layer in order, with its input and its output.
    """
    copying = set()
    inherited: dict[Value, tuple[bool, bool]] = {}
    summaries: dict[Value, tuple[bool, int, bool]] = {}
    for op, source, result in bypassed:
        memory = source.aliases[0]
        if memory not in summaries:
            summaries[memory] = (
                any(value in pinned or len(value.readers) > 1 for value in source.aliases),
                max((writer.index for writer in _writers(source)), default=-1),
                _is_saved_for_gradients(source),
            )
        was_shared, was_unstable = inherited.get(memory, (False, False))
        is_shared = was_shared or summaries[memory][0]
        is_unstable = was_unstable or summaries[memory][1] > op.index or proof.may_be_written(source)
        writers = _writers(result)
        is_shared |= bool(writers) and summaries[memory][2]
        if is_shared and not is_unstable and writers and result.readers == writers[:1] and can_copy(writers[0]):
            copying.add(writers[0])
        elif is_shared and (is_unstable or writers or any(value in pinned for value in result.aliases)):
            copying.add(op)
        else:
            inherited[result.aliases[0]] = is_shared, is_unstable
    return copying


def _is_saved_for_gradients(value: Value) -> bool:
    """Many ops keep their result for the backward pass, which then refuses one that was overwritten."""
    names = {alias.producer.name for alias in value.aliases if alias.producer}
    return not all(name.startswith(_SAVE_NO_RESULT) for name in names)


def _writers(value: Value) -> list[Op]:
    return [alias.producer for alias in value.aliases if alias.producer and alias.producer.in_place]
