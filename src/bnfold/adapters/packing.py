"""Taking any nested example apart into a batch of arrays, and putting it together again."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from bnfold.graph import Array
from bnfold.statistics.batches import Batch


@dataclass(frozen=True)
class _Slot:
    """Where a batch's next array goes, and what the adapter noted about it."""

    tag: Hashable


@dataclass(frozen=True)
class _Branch:
    kind: type
    keys: tuple[Any, ...]
    members: tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class _Object:
    """A part of a batch that is no array, and equal to no other."""

    value: Any


type ToArray = Callable[[Any], tuple[Array, Hashable] | None]
"""Gives a tensor's array and a tag, and None for anything else."""
type FromArray = Callable[[Array, Any], Any]


def pack(example: Any, to_array: ToArray) -> Batch:
    """Any example as a batch."""
    arrays: list[Array] = []
    context = _outline(example, to_array, arrays)
    return Batch(tuple(arrays), context)


def _outline(value: Any, to_array: ToArray, arrays: list[Array]) -> Hashable:
    if type(value) in (dict, tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        keys, members = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
        return _Branch(type(value), keys, tuple(_outline(member, to_array, arrays) for member in members))
    if converted := to_array(value):
        arrays.append(converted[0])
        return _Slot(converted[1])
    return value if isinstance(value, int | float | str | None) else _Object(value)


def unpack(batch: Batch, from_array: FromArray) -> Any:
    return _filled(batch.context, from_array, iter(batch.arrays))


def _filled(part: Any, from_array: FromArray, arrays: Iterator[Array]) -> Any:
    if isinstance(part, _Slot):
        return from_array(next(arrays), part.tag)
    if isinstance(part, _Branch):
        members = [_filled(member, from_array, arrays) for member in part.members]
        if part.kind is dict:
            return dict(zip(part.keys, members, strict=True))
        return getattr(part.kind, "_make", part.kind)(members)
    return part.value if isinstance(part, _Object) else part
