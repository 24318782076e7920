"""What is known of a Python value on all the paths that lead to one instruction."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any

from bnfold.adapters.torch.paths.facts import Slot, Source

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.frames import Frame

_CHOICES = 12
_BY_VALUE = (int, float, str, MethodType, range)


class Known:
    """One object: a constant, a function, a module or an attribute of one."""

    __slots__ = ("_key", "item", "slot")

    def __init__(self, item: Any, slot: Slot | None = None) -> None:
        self.item, self.slot = item, slot
        self._key = (type(item), item if isinstance(item, _BY_VALUE) else id(item), slot)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, slots=True)
class Open:
    """The result of a primitive op, or an argument. It never holds a module."""

    sources: frozenset[Source]
    fixed: bool = False
    """Computed from attributes alone, so the same in every call."""
    kind: str = ""
    """"shape", "batch" (a shape's first size) or "parts" (of a split)."""
    aliases: frozenset[Hashable] = frozenset()
    """The parameters of running functions that are this very object, whichever source it has."""


@dataclass(frozen=True, slots=True)
class Items:
    """A tuple, list or dict that the code built."""

    values: tuple[Value, ...]
    rest: Value | None = None
    """Any number of further items, each of which is this."""
    keys: tuple[Hashable, ...] | None = None
    origins: frozenset[Hashable] = frozenset()
    """Where it was made, if it can be changed later."""


@dataclass(frozen=True, slots=True)
class Method:
    """A method of something that is not a module, such as `x.view`."""

    receiver: Value
    name: str


@dataclass(frozen=True, slots=True)
class Closure:
    """A function that the code defined: a lambda, a generator expression or an inner `def`."""

    code: CodeType
    frame: Frame | None
    defaults: tuple[Value, ...] = ()
    keyword_defaults: Items | None = None


@dataclass(frozen=True, slots=True)
class Cursor:
    """An iterator. Its position keeps the turns of a loop apart, which unrolls loops over modules."""

    items: Items = field(hash=False)
    position: int = 0
    loop: int = -1
    choice: int = 0
    """Which of several known sequences it walks."""


@dataclass(frozen=True, slots=True)
class Either:
    """One of several values, of which at most one is `Open` and one a sequence."""

    options: tuple[Value, ...]


Value = Known | Open | Items | Method | Closure | Cursor | Either

UNKNOWN = Open(frozenset({None}))
NUMBER = Open(frozenset())
"""A size, or a truth value: no tensor, so it has no source."""
FIXED = replace(NUMBER, fixed=True)
SHAPE = replace(NUMBER, kind="shape")
BATCH = replace(NUMBER, kind="batch")
NONE = Known(None)
UNBOUND = Known(object())
"""A variable with no value yet; also the filler that CPython pushes beside a callee."""
ANYTHING = Items((), UNKNOWN)
NO_KEYWORDS = Items((), keys=())


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def join(a: Value, b: Value) -> Value:
    """A value that stands for both."""
    if a is b or b is UNBOUND or a == b:
        return a
    if a is UNBOUND:
        return b
    if isinstance(a, Cursor) and isinstance(b, Cursor) and a.position == b.position:
        return replace(a, items=_join_items(a.items, b.items))
    if isinstance(a, Method) and isinstance(b, Method) and a.name == b.name:
        return Method(join(a.receiver, b.receiver), a.name)
    merged: dict[Hashable, Value] = {}
    every = (*options(a), *options(b))
    # A choice among a few numbers from a table is kept. Other numbers are forgotten, or a counter would never settle.
    is_choice = (isinstance(a, Either) or isinstance(b, Either)) and NUMBER not in every
    is_choice = is_choice and len({option for option in every if _is_number(option)}) <= _CHOICES
    for option in every:
        if _is_number(option) and not is_choice:
            option = NUMBER
        if isinstance(option, Open):
            other = merged.get(Open, option)
            assert isinstance(other, Open)
            either = other.sources | option.sources | ({None} if bool(other.sources) != bool(option.sources) else set())
            merged[Open] = option if other == option else Open(either, aliases=other.aliases & option.aliases)
        elif isinstance(option, Items):
            key = (Items, option.keys is None)
            other = merged.get(key, option)
            assert isinstance(other, Items)
            merged[key] = _join_items(other, option)
        else:
            merged[option] = option
    found = tuple(merged.values())
    return found[0] if len(found) == 1 else Either(found)


def _is_number(value: Value) -> bool:
    return isinstance(value, Known) and isinstance(value.item, int | float)


def _join_items(a: Items, b: Items) -> Items:
    if a == b:
        return a
    origins = a.origins | b.origins
    if len(a.values) == len(b.values) and a.keys == b.keys:
        rests = [items.rest for items in (a, b) if items.rest]
        return Items(
            tuple(map(join, a.values, b.values, strict=True)), join_all(rests) if rests else None, a.keys, origins
        )
    return Items((), join(any_item(a), any_item(b)), None if a.keys is None else (), origins)


def join_all(values: Iterable[Value]) -> Value:
    start: Value = UNBOUND
    return functools.reduce(join, values, start)


def any_item(items: Items) -> Value:
    values = (*items.values, items.rest) if items.rest else items.values
    if len(values) < 2:
        return join_all(values)
    # One join for all, as there may be thousands of modules.
    return join(values[0], Either(tuple(option for value in values[1:] for option in options(value))))


def leaves(value: Value, *, split: bool = True) -> Iterator[Value]:
    """What a value is made of, in order. Unless `split`, an `Either` is one leaf."""
    if isinstance(value, Items):
        for inner in value.values:
            yield from leaves(inner, split=split)
        if value.rest:
            yield from leaves(Either((value.rest, UNKNOWN)), split=split)
    elif isinstance(value, Method):
        yield from leaves(value.receiver, split=split)
    elif isinstance(value, Cursor):
        yield from leaves(value.items, split=split)
    elif isinstance(value, Either) and split:
        for option in value.options:
            yield from leaves(option)
    else:
        yield value


def origins(value: Value) -> set[Hashable]:
    """Where the lists and dicts in a value were made."""
    if isinstance(value, Items):
        return set(value.origins).union(*map(origins, (*value.values, value.rest or UNKNOWN)))
    if isinstance(value, Either):
        return set().union(*map(origins, value.options))
    if isinstance(value, Method | Cursor):
        return origins(value.receiver if isinstance(value, Method) else value.items)
    return set()


def sources(value: Value) -> set[Source]:
    found: set[Source] = set()
    for leaf in leaves(value):
        if isinstance(leaf, Open):
            found |= leaf.sources
        elif isinstance(leaf, Known) and leaf.slot:
            found.add(leaf.slot)
    return found


def identities(value: Value) -> set[Hashable]:
    """Two values that share one of these are the same object in every call."""
    if not isinstance(value, Open):
        return set()
    return {*value.aliases, *(value.sources - {None} if len(value.sources) == 1 else ())}


def is_fixed(value: Value) -> bool:
    return all(
        isinstance(leaf, Known) or (isinstance(leaf, Open) and leaf.fixed) for leaf in leaves(value, split=False)
    )
