"""Exploring a model from each method that its user can call."""

import functools
import gc
import inspect
import itertools
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from bnfold.adapters.torch.paths import objects
from bnfold.adapters.torch.paths.bytecode import Place, is_primitive, names_in
from bnfold.adapters.torch.paths.explorer import Entry, Explorer
from bnfold.adapters.torch.paths.facts import Facts
from bnfold.adapters.torch.paths.frames import Scope
from bnfold.adapters.torch.paths.values import ANYTHING, UNKNOWN, Closure, Items, Known, Value, leaves, origins, sources

_ANY_KEYWORDS = Items((), UNKNOWN, ())
_NO_FORWARD = (None, nn.Module.forward)
_REFLECTION = frozenset(("getattr", "children", "named_children", "modules", "named_modules", "_modules"))
_SHARED_OR_INERT = (type, ModuleType, FunctionType, FrameType, Tensor, str)
"""A copy of the model shares these with the original, so they lead to none of its layers; or they hold nothing."""


def explore(root: nn.Module, recorded: Mapping[Hashable, int]) -> Facts:
    """Explore until nothing that was taken as fixed turns out to be altered."""
    changing: set[Hashable] = set()
    while True:
        explorer = Explorer(root, recorded, changing)
        changed: set[Hashable] = set()
        for method, place in _entries(root):
            changed |= _enter(explorer, method, place)
        if changed <= changing:
            return explorer.facts
        changing |= changed


def _entries(root: nn.Module) -> Iterator[tuple[Known, Place]]:
    """The call itself, and each public method or property, less those of a library's bases that know no layer."""
    yield Known(root), Place("", f"{type(root).__name__}.forward", (0,))
    members = {name: (kind, member) for kind in type(root).__mro__[::-1] for name, member in vars(kind).items()}
    functions = {
        name: (kind, function)
        for name, (kind, member) in members.items()
        if (function := _function_of(member))
        and not is_primitive(kind.__module__)
        and not kind.__module__.startswith("torch.")
    }
    codes = {name: inspect.unwrap(function).__code__ for name, (_, function) in functions.items()}
    specific = {name for name, (kind, _) in functions.items() if getattr(kind, "forward", None) not in _NO_FORWARD}
    specific |= {name for name, code in codes.items() if not _is_installed(code.co_filename)}
    # A public method is an entry of its own, so calling one shows nothing new.
    known = {*root._modules, *root._parameters, *root._buffers, *(name for name in specific if not _is_public(name))}
    mentions = {name: names_in(code, strings=False) for name, code in codes.items()}
    while more := {name for name in functions.keys() - known if not _is_public(name) and mentions[name] & known}:
        known |= more
    for name, (_, function) in functions.items():
        if _is_public(name) and name != "forward" and (name in specific or mentions[name] & known):
            yield Known(MethodType(function, root)), Place.start_of(codes[name])
    for name, member in vars(root).items():
        if isinstance(member, MethodType | functools.partial) and _is_public(name):
            yield Known(member), Place("", name, (0,))
    if "__getattr__" in functions:  # A wrapper, through which its parts' methods can be called.
        for child in root.children():
            yield from itertools.islice(_entries(child), 1, None)


def _function_of(member: Any) -> FunctionType | None:
    """What runs for a method or property, or for a descriptor such as `cached_property` that holds a function."""
    if isinstance(member, FunctionType | property):
        held = [member.fget if isinstance(member, property) else member]
    elif hasattr(type(member), "__get__") and not isinstance(member, staticmethod | classmethod):
        held = list(getattr(member, "__dict__", {}).values())
    else:
        held = []
    return next((each for each in held if isinstance(each, FunctionType) and not is_primitive(each.__module__)), None)


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__call__", "__getitem__")


def _enter(explorer: Explorer, method: Known, place: Place) -> set[Hashable]:
    """Returns what the method alters. One that runs no layer, like `init_weights`, edits the model and is no call.

    The flags that it sets still count, unless it is a library's: those switch on training aids or swap the head.
    """
    facts = explorer.facts
    tables: list[dict[Any, Any]] = [facts.sites, facts.exposed, facts.written, facts.touched, facts.listed]
    sizes = [len(table) for table in tables]
    explorer.entry, explorer.scope = Entry(place), Scope("")
    result = explorer.call(method, ANYTHING, _ANY_KEYWORDS)
    explorer.expose(result)
    for function in [leaf for leaf in leaves(result) if isinstance(leaf, Closure)]:
        explorer.expose(explorer.call(function, ANYTHING, _ANY_KEYWORDS))
    may_run_layers = explorer.entry.calls_unread_code and not isinstance(result, Known) and _takes_data(method.item)
    if explorer.entry.runs_layers or may_run_layers:
        _run_lost(explorer)
        return explorer.entry.changed
    is_library = _is_installed(place.file)
    if not (sources(result) - {None} if is_library else sources(result) or origins(result)):
        for table, size in zip(tables, sizes, strict=True):
            while len(table) > size:
                table.popitem()
    return set() if is_library else explorer.entry.switched


def _takes_data(method: Any) -> bool:
    """It has a parameter that is more than a setting with a default, such as `coarse=False`."""
    return any(each.default in (each.empty, None) for each in inspect.signature(method).parameters.values())


def _run_lost(explorer: Explorer) -> None:
    """Whatever went out of sight may be called on anything, and so may those of its parts that some code names."""
    entry = explorer.entry
    called: set[Value] = set()
    progress = None
    while progress != (progress := (len(entry.lost), len(entry.names))):
        for value in list(entry.lost):
            if isinstance(value, Known):
                explorer.lose(Items(tuple(_parts(explorer, value))))
            is_layer = isinstance(value, Known) and id(getattr(value.item, "__self__", value.item)) in explorer.paths
            if value not in called and (is_layer or isinstance(value, Closure)):
                called.add(value)
                explorer.scope = Scope("")
                explorer.lose(explorer.call(value, Items((UNKNOWN,), UNKNOWN), _ANY_KEYWORDS))


def _parts(explorer: Explorer, value: Known) -> Iterator[Value]:
    item, names = value.item, explorer.entry.names
    if isinstance(item, objects.MAPPINGS):
        yield from objects.keywords_of(explorer, value).values
    elif isinstance(item, objects.CONTAINERS):
        yield from objects.items_of(explorer, value).values
    elif isinstance(item, functools.partial):
        yield from map(Known, (item.func, *item.args, *item.keywords.values()))
    if isinstance(item, nn.Module):
        for name in explorer.entry.assigned & vars(item).keys():
            explorer.assign(item, name)
        own = (*item._modules, *item._parameters, *item._buffers, *explorer.methods_of(item))
        reached = [name for name in own if name in names or (name in item._modules and names & _REFLECTION)]
        yield from (objects.attribute(explorer, value, name) for name in reached)
    else:
        if value not in explorer.held:
            explorer.held[value] = tuple(map(Known, _layers_held(item)))
        yield from explorer.held[value]


def _layers_held(holder: Any) -> Iterator[nn.Module | MethodType]:
    """The modules and their methods inside any other object, such as a deque, without running its code."""
    pending, seen = [holder], {id(holder)}
    while pending:
        item = pending.pop()
        if isinstance(item.__self__ if type(item) is MethodType else item, nn.Module):
            if item is not holder:
                yield item
        elif not isinstance(item, _SHARED_OR_INERT):
            is_object_array = isinstance(item, np.ndarray) and item.dtype == object
            held = list(item.flat) if is_object_array else gc.get_referents(item)
            parts = {id(part): part for part in held if id(part) not in seen}
            seen.update(parts)
            pending += parts.values()
