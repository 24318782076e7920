"""Python's data model on abstract values: attributes, operators, iteration and truth."""

import itertools
import math
import operator
from collections.abc import Callable, ItemsView, KeysView, Mapping, Sequence, ValuesView
from dataclasses import replace
from enum import Enum
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from bnfold.adapters.torch.paths.facts import Output, Slot
from bnfold.adapters.torch.paths.values import (
    BATCH,
    FIXED,
    NO_KEYWORDS,
    NUMBER,
    SHAPE,
    UNBOUND,
    UNKNOWN,
    Cursor,
    Either,
    Items,
    Known,
    Method,
    Open,
    Value,
    any_item,
    is_fixed,
    join,
    join_all,
    options,
)

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.explorer import Explorer

CONTEXT = Known(lambda *_: None)
"""The methods of a context manager."""
SEQUENCES = (list, tuple, range, nn.Sequential, nn.ModuleList, nn.ParameterList)
MAPPINGS = (dict, nn.ModuleDict, nn.ParameterDict)
CONTAINERS = (*SEQUENCES, *MAPPINGS, set, frozenset, KeysView, ValuesView, ItemsView)
PLAIN = (int, float, str, type(None), slice, type, Enum, torch.dtype, torch.device, *CONTAINERS)
METADATA: dict[str, Value] = {
    "shape": SHAPE,
    **dict.fromkeys(("ndim", "dtype", "device", "is_cuda"), FIXED),
    **dict.fromkeys(("requires_grad", "is_nested", "is_sparse", "is_quantized", "layout"), NUMBER),
}
"""What a tensor tells without showing its values."""
_MOST_CHOICES = 16
_LONGEST_UNROLLED_RANGE = 100_000

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
    "UNARY_NEGATIVE": operator.neg,
    "FORMAT": format,
    "STRING": lambda *parts: "".join(parts),
    "SLICE": slice,
}


def evaluate(function: Callable[..., Any], operands: Sequence[Value], kinds: Any = PLAIN) -> Known | None:
    """The result of a pure function, if the operands are known and it does not raise."""
    items = []
    for operand in operands:
        if isinstance(operand, Items) and not operand.rest and operand.keys is None:
            known = evaluate(lambda *inner: inner, operand.values, kinds)
            operand = Known(list(known.item)) if known and operand.origins else known or operand
        if not isinstance(operand, Known) or not isinstance(operand.item, kinds) or operand.slot:
            return None
        items.append(operand.item)
    try:
        return Known(function(*items))
    except Exception:
        return None


def choices(value: Value) -> tuple[Value, ...]:
    """The few known objects that it may be; failing that, the value alone."""
    found = options(value)
    return found if len(found) <= _MOST_CHOICES and all(isinstance(option, Known) for option in found) else (value,)


def evaluate_each(function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    """Like `evaluate`, where an operand may be one of a few."""
    each = [choices(operand) for operand in operands]
    if math.prod(map(len, each)) > _MOST_CHOICES:
        return None
    results = [evaluate(function, chosen) for chosen in itertools.product(*each)]
    return any_item(Items(tuple(dict.fromkeys(filter(None, results))))) if all(results) else None


def attribute(explorer: Explorer, owner: Value, name: str, is_called: bool = False) -> Value:
    if isinstance(owner, Either):
        return join_all(attribute(explorer, option, name, is_called) for option in owner.options)
    if isinstance(owner, Known) and not isinstance(owner.item, torch.Tensor):
        is_plain = isinstance(owner.item, (str, *CONTAINERS)) and not isinstance(owner.item, nn.Module)
        return Method(owner, name) if is_plain and is_called else _known_attribute(explorer, owner.item, name)
    if name in METADATA:
        if isinstance(owner, Known):
            return Known(getattr(owner.item, name))
        if name == "ndim":
            explorer.facts.ranked.add(explorer.scope.module)
        return METADATA[name]
    explorer.entry.names.add(name)
    if is_called or isinstance(owner, Items) or callable(getattr(torch.Tensor, name, None)):
        return Method(owner, name)
    return explorer.primitive(Method(owner, name), ())


def _known_attribute(explorer: Explorer, owner: Any, name: str) -> Value:
    if isinstance(owner, ModuleType | type):
        return explorer.shared(getattr(owner, name, None))
    path = explorer.paths.get(id(owner))
    if path is not None:
        explorer.touch(path, name)
        if is_parametrized(owner, name):
            return Open(frozenset({Slot(path, name)}), fixed=True)
    descriptor = getattr(type(owner), name, None)
    if isinstance(descriptor, property) and isinstance(descriptor.fget, FunctionType):
        return explorer.call(Known(descriptor.fget), Items((Known(owner),)), NO_KEYWORDS)
    try:
        item = getattr(owner, name)
    except Exception:
        return UNKNOWN
    is_slot = path is not None and (isinstance(item, torch.Tensor) or name in owner._parameters)
    value = Known(item, Slot(path, name) if path is not None and is_slot else None)
    if id(item) in explorer.changing:
        explorer.lose(value)
        return UNKNOWN
    return join(value, UNKNOWN) if (id(owner), name) in explorer.changing else value


def operate(explorer: Explorer, symbol: str, operands: tuple[Value, ...]) -> Value:
    first = operands[0] if operands else UNKNOWN
    if symbol == "[]":
        return _subscript(explorer, *operands)
    if symbol in ("is", "is not"):
        return _identical(explorer, symbol == "is", *operands)
    if symbol == "UNARY_NOT":
        holds = truth(explorer, first)
        return NUMBER if holds is None else Known(not holds)
    if symbol not in _OPERATORS and symbol.endswith("="):
        if not isinstance(first, Known) or not isinstance(first.item, int | float | str | tuple):
            explorer.write(first)
        symbol = symbol[:-1]
    if symbol in _OPERATORS and (known := evaluate_each(_OPERATORS[symbol], operands)):
        return known
    if symbol == "SLICE":
        return Method(Items(operands), "slice")
    kinds = {"fixed" if isinstance(each, Open) and each.fixed else type(each) for each in operands}
    if symbol == "+" and Items in kinds and "fixed" not in kinds:
        both = concatenate(*(items_of(explorer, operand) for operand in operands))
        return explorer.allocate(both) if both.origins else both
    if all(map(_is_number, operands)):
        return FIXED if all(map(is_fixed, operands)) else NUMBER
    return explorer.primitive(Known(symbol), operands)


def _is_number(value: Value) -> bool:
    if isinstance(value, Either):
        return all(map(_is_number, value.options))
    if isinstance(value, Known):
        return isinstance(value.item, int | float | str)
    return isinstance(value, Open) and not value.sources


def _identical(explorer: Explorer, wanted: bool, a: Value, b: Value) -> Value:
    if isinstance(a, Known) and isinstance(b, Known):
        if a.slot and a.item is None:
            explorer.lose(a)  # Giving the layer this bias would change the answer.
        return Known((a.item is b.item) == wanted)
    if isinstance(a, Items) and isinstance(b, Known):
        return Known(not wanted)
    return NUMBER


def _subscript(explorer: Explorer, owner: Value, index: Value) -> Value:
    if isinstance(owner, Either):
        return join_all(_subscript(explorer, option, index) for option in owner.options)
    key = index.item if isinstance(index, Known) else None
    if owner == SHAPE:
        return BATCH if key == 0 else SHAPE if isinstance(key, slice) and not key.start and not key.step else NUMBER
    if isinstance(owner, Open) and owner.kind == "parts" and isinstance(key, int) and key >= 0:
        return _part(owner, key)
    is_slice = isinstance(key, slice) or (isinstance(index, Method) and index.name == "slice")
    if isinstance(owner, Known) and isinstance(owner.item, (*SEQUENCES, *MAPPINGS)):
        is_stock = type(owner.item) in SEQUENCES and isinstance(index, Either)
        if (is_stock or not is_slice) and (known := evaluate_each(operator.getitem, (owner, index))):
            return known
        owner = keywords_of(explorer, owner) if isinstance(owner.item, MAPPINGS) else items_of(explorer, owner)
    if not isinstance(owner, Items):
        return evaluate(operator.getitem, (owner, index)) or explorer.primitive(Known("[]"), (owner, index))
    if isinstance(index, Known) and not owner.rest:
        if isinstance(key, slice):
            return replace(owner, values=owner.values[key])
        if owner.keys is not None and key in owner.keys:
            return dict(zip(owner.keys, owner.values, strict=True))[key]
        if owner.keys is None and isinstance(key, int) and -len(owner.values) <= key < len(owner.values):
            return owner.values[key]
    explorer.lose(index)
    item = any_item(owner) if owner.values or owner.rest else UNKNOWN
    if is_slice:
        return Items((), item, origins=owner.origins)
    # An index that is not known to be a number may be a slice.
    is_one = isinstance(index, Known) or owner.keys is not None or all(map(_is_number, options(item)))
    return item if is_one else join(item, Items((), item))


def _part(parts: Open, position: int) -> Open:
    return Open(frozenset(Output(source.site, position) for source in parts.sources if isinstance(source, Output)))


def items_of(explorer: Explorer, value: Value) -> Items:
    """What iteration yields."""
    if isinstance(value, Cursor):
        return value.items
    if isinstance(value, Items):
        return value if value.keys is None else Items(tuple(map(Known, value.keys)), value.rest and UNKNOWN)
    if isinstance(value, Either):
        joined = join_all(items_of(explorer, option) for option in value.options)
        assert isinstance(joined, Items)
        return joined
    if isinstance(value, Known) and isinstance(value.item, CONTAINERS):
        if isinstance(value.item, range) and len(value.item) > _LONGEST_UNROLLED_RANGE:
            return Items((), UNKNOWN)
        if isinstance(value.item, nn.Module):
            explorer.touch(explorer.paths.get(id(value.item)), "__iter__")
        return Items(tuple(map(Known, value.item)))
    explorer.lose(value)
    return Items((), UNKNOWN)


def keywords_of(explorer: Explorer, value: Value) -> Items:
    if isinstance(value, Items) and value.keys is not None:
        return value
    if isinstance(value, Known) and isinstance(value.item, (Mapping, *MAPPINGS)):
        return Items(tuple(map(Known, value.item.values())), keys=tuple(value.item.keys()))
    explorer.lose(value)
    return Items((), UNKNOWN, ())


def mapping(explorer: Explorer, keys: tuple[Value, ...], values: tuple[Value, ...]) -> Items:
    if known := evaluate(lambda *items: items, keys, (str, int)):
        return Items(values, keys=known.item)
    explorer.lose(Items(keys))
    return Items((), any_item(Items(values)), ())


def concatenate(a: Items, b: Items) -> Items:
    origins = a.origins | b.origins
    if a.keys is not None and b.keys is not None:
        rests = [items.rest for items in (a, b) if items.rest]
        values = tuple(join(value, b.rest) for value in a.values) if b.rest else a.values
        return Items(values + b.values, join_all(rests) if rests else None, a.keys + b.keys, origins)
    if a.rest:
        return Items(a.values, join(a.rest, any_item(b)), None, origins)
    return Items(a.values + b.values, b.rest, None, origins)


def unpack(explorer: Explorer, value: Value, count: int) -> list[Value]:
    if value == SHAPE:
        return [BATCH, *[NUMBER] * (count - 1)]
    if isinstance(value, Open) and value.kind == "parts":
        return [_part(value, position) for position in range(count)]
    if isinstance(value, Open) and not value.sources:
        return [replace(value, kind="")] * count
    items = items_of(explorer, value)
    return [*items.values, *[items.rest or UNKNOWN] * count][:count]


def truth(explorer: Explorer, value: Value) -> bool | None:
    """None if it may go either way."""
    if isinstance(value, Known) and not value.slot and not hasattr(value.item, "__array__") and value is not UNBOUND:
        return bool(value.item)
    if isinstance(value, Items):
        return True if value.values else None if value.rest else False
    if not is_fixed(value) or isinstance(value, Known):
        explorer.expose(value)
    return None
