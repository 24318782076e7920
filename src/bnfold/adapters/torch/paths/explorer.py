"""Following calls, and noting the facts that they give."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from bnfold.adapters.torch.layers import is_recurrent, user_hooks
from bnfold.adapters.torch.paths import library, objects
from bnfold.adapters.torch.paths.bytecode import WHOLE_LAYER, Place, Unreadable, assigned_in, is_primitive, names_in
from bnfold.adapters.torch.paths.facts import Facts, Output, Site
from bnfold.adapters.torch.paths.frames import Frame
from bnfold.adapters.torch.paths.values import (
    FIXED,
    NO_KEYWORDS,
    NONE,
    UNBOUND,
    UNKNOWN,
    Closure,
    Either,
    Items,
    Known,
    Method,
    Open,
    Value,
    is_fixed,
    join,
    join_all,
    leaves,
    options,
    origins,
    sources,
)

_DEEPEST_CALL = 80
_CALLS_PER_MODULE = 100
_COMMON_METHODS = frozenset(name for name in vars(nn.Module) if name[0] != "_") - {"forward"}
_DETERMINISTIC = ("torch", "math", "builtins")


@dataclass
class Scope:
    """One call of a module."""

    module: str
    call: int = 0
    turns: dict[Hashable, dict[Hashable, int]] = field(default_factory=dict)


@dataclass
class Entry:
    """What one public method does, of the things that count only if it also runs a layer."""

    place: Place
    calls: int = 0
    runs_layers: bool = False
    calls_unread_code: bool = False
    changed: set[Hashable] = field(default_factory=set)
    switched: set[Hashable] = field(default_factory=set)
    """Those of the changed attributes that hold a flag, a number or a name."""
    assigned: set[str] = field(default_factory=set)
    """Attributes that may be set on unknown objects."""
    lost: dict[Value, None] = field(default_factory=dict)
    """Modules and functions that went where they cannot be followed."""
    names: set[str] = field(default_factory=set)
    """Attributes that were read from unknown objects, which may be the lost ones."""


class Explorer:
    def __init__(self, root: nn.Module, recorded: Mapping[Hashable, int], changing: set[Hashable]) -> None:
        """`recorded` is like `Facts.counts`. `changing` has the attributes and containers that get altered."""
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.owners: dict[int, list[str]] = defaultdict(list)
        for path, module in root.named_modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self.owners[id(tensor)].append(path)
        self.recorded, self.changing = recorded, changing
        self.facts = Facts()
        self.scope = Scope("")
        self.entry = Entry(WHOLE_LAYER)
        self.frames: list[Frame] = []
        self.callee: Any = None
        self._escaped: set[Hashable] = set()
        self._results: dict[Hashable, Value] = {}

    @property
    def place(self) -> Place:
        return self.frames[-1].instruction.place if self.frames else self.entry.place

    def _moment(self) -> Hashable:
        if not self.frames:
            return ()
        frame = self.frames[-1]
        return frame.trail, frame.moment(frame.index, frame.stack)

    def _count(self, key: Hashable, moment: Hashable) -> int:
        """Number a layer's or a place's uses as a recording does. Any numbering is safe: equal sites are joined."""
        turns = self.scope.turns.setdefault(key, {})
        count = min(turns.setdefault(moment, len(turns)), self.recorded.get(key, 0))
        self.facts.counts[key] = max(self.facts.counts[key], count)
        return count

    def primitive(
        self,
        callee: Value,
        operands: tuple[Value, ...],
        *,
        parts: bool = False,
        turn: int = 0,
        place: Place | None = None,
    ) -> Value:
        """Note an op, and return its result."""
        scope, place = self.scope, place or self.place
        given = Items(
            (Known(callee.name), callee.receiver, *operands) if isinstance(callee, Method) else (callee, *operands)
        )
        site = Site(scope.module, scope.call, place, self._count((scope.module, place), (self._moment(), turn)))
        self.facts.sites[site] = join(self.facts.sites.get(site, UNBOUND), given)
        self._lose_objects(Items(given.values[1:]))
        package = getattr(callee.item, "__module__", None) or "torch" if isinstance(callee, Known) else "torch"
        has_operands = any(True for _ in leaves(Items(given.values[1:])))
        fixed = has_operands and package.partition(".")[0] in _DETERMINISTIC and is_fixed(given)
        fixed &= site not in self.changing
        if not fixed and sources(given):
            self._happened(site)
        return Open(frozenset({Output(site, -1 if parts else 0)}), fixed, "parts" if parts else "")

    def _happened(self, event: Hashable) -> None:
        if self.frames and self.frames[-1].scope is self.scope:
            self.frames[-1].history = hash((self.frames[-1].history, event))

    def expose(self, value: Value) -> None:
        for source in sources(value):
            self.facts.exposed.setdefault(source, self.place)

    def lose(self, value: Value) -> None:
        """Anything may now happen to the value."""
        self.expose(value)
        self._lose_objects(value)

    def _lose_objects(self, value: Value) -> None:
        self._escaped |= origins(value)
        for leaf in leaves(value):
            is_inert = isinstance(leaf, Open) or (
                isinstance(leaf, Known) and isinstance(leaf.item, int | float | str | torch.Tensor | None)
            )
            if not is_inert:
                self.entry.lost[leaf] = None

    def write(self, target: Value) -> None:
        """An op in place: on a tensor, or `+=` on a list."""
        for source in sources(target):
            self.facts.written.setdefault(source, self.place)
        for alias in (alias for leaf in leaves(target) if isinstance(leaf, Open) for alias in leaf.aliases):
            self.facts.written.setdefault(alias, self.place)
        for option in options(target):
            if isinstance(option, Items):
                self.entry.changed |= option.origins
            elif isinstance(option, Open) and option.fixed:
                self.entry.changed.update(source.site for source in option.sources if isinstance(source, Output))
            elif isinstance(option, Known) and isinstance(option.item, list | dict | set):
                self.entry.changed.add(id(option.item))

    def change(self, owner: Value, stored: Value, name: str | None = None) -> None:
        """An attribute or an item is set, or a method that may do so is called."""
        self.irregular()
        self.lose(stored)
        self.expose(owner)
        self.write(owner)
        if name is not None:
            for option in options(owner):
                if isinstance(option, Known):
                    self.assign(option.item, name)
                else:
                    self.entry.assigned.add(name)

    def assign(self, owner: Any, name: str) -> None:
        self.entry.changed.add((id(owner), name))
        is_setting = isinstance(getattr(owner, "__dict__", {}).get(name, ()), int | float | str | None)
        if is_setting and name != "training" and not type(owner).__module__.startswith("torch."):
            self.entry.switched.add((id(owner), name))

    def append(self, target: Items, more: Items) -> bool:
        """Extend a list, if one variable of this frame is the only way to it. Otherwise it counts as altered."""
        frame = self.frames[-1]
        names = [name for name, value in frame.variables.items() if value is target]
        held = [value for each in self.frames for value in (*each.variables.values(), *each.stack)]
        holders = sum(not target.origins.isdisjoint(origins(value)) for value in held)
        if len(names) != 1 or holders != 1 or target.keys is not None or not target.origins.isdisjoint(self._escaped):
            return False
        frame.store(names[0], objects.concatenate(target, replace(more, origins=frozenset())))
        return True

    def allocate(self, items: Items, origin: Hashable = None) -> Value:
        """A new list or dict. One that is altered later is not followed."""
        origin = origin or self.place
        if origin in self.changing:
            self.lose(items)
            return UNKNOWN
        return replace(items, origins=frozenset({origin}))

    def shared(self, item: Any) -> Value:
        """A global, or a variable that a closure captured. Flags of this kind are no attributes, so they may change."""
        if callable(item) or isinstance(item, ModuleType | Enum | torch.dtype):
            return Known(item)
        self._lose_objects(Known(item) if isinstance(item, list | tuple | dict) and len(item) < 64 else UNKNOWN)
        return FIXED if isinstance(item, float) else UNKNOWN

    def touch(self, path: str | None, name: str) -> None:
        if path is not None and path != self.scope.module and name not in _COMMON_METHODS:
            self.facts.touched.setdefault((path, name), self.place)

    def irregular(self) -> None:
        self.facts.irregular.setdefault(self.scope.module, self.place)

    @staticmethod
    def methods_of(module: nn.Module) -> list[str]:
        own = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
        return [
            name for kind in own for name, item in vars(kind).items() if inspect.isfunction(item) and name[:2] != "__"
        ]

    def call(self, callee: Value, arguments: Items, keywords: Items) -> Value:
        """The result; `UNBOUND` if the call always raises."""
        if isinstance(callee, Either):
            return self._call_any(callee, arguments, keywords)
        if isinstance(callee, Method):
            return library.call_method(self, callee, arguments, keywords)
        if isinstance(callee, Closure):
            return self._run(callee, callee.frame.namespace if callee.frame else {}, {}, arguments, keywords)
        if isinstance(callee, Items) and not callee.rest and len(arguments.values) == 1:  # A slice of a Sequential.
            first = arguments.values[0]
            return functools.reduce(lambda x, layer: self.call(layer, Items((x,)), NO_KEYWORDS), callee.values, first)
        if not isinstance(callee, Known):
            self.entry.calls_unread_code = True
            self.lose(callee)
            return self._call_unread(UNKNOWN, arguments, keywords)
        return self._call_object(callee.item, arguments, keywords)

    def _call_any(self, callee: Either, arguments: Items, keywords: Items) -> Value:
        # Which of them gets the tensors is open, so these must keep their values. Forgetting them keeps this linear.
        def forget(value: Value) -> Value:
            if any(isinstance(source, Output) for source in sources(value)):
                self.lose(value)
                return UNKNOWN
            return value

        self.irregular()
        arguments = replace(arguments, values=tuple(map(forget, arguments.values)))
        return join_all(forget(self.call(option, arguments, keywords)) for option in callee.options)

    def _call_object(self, item: Any, arguments: Items, keywords: Items) -> Value:
        if isinstance(item, nn.Module):
            return self._call_module(item, arguments, keywords)
        if not callable(item):
            return UNBOUND
        if isinstance(item, functools.partial):
            given = objects.concatenate(Items(tuple(map(Known, item.args))), arguments)
            named = objects.concatenate(objects.keywords_of(self, Known(item.keywords)), keywords)
            return self._call_object(item.func, given, named)
        if isinstance(item, MethodType):
            owner = item.__self__
            if isinstance(owner, nn.Module) and (item.__module__ or "").startswith("torch.nn.modules."):
                if item.__name__ == "_wrapped_call_impl":
                    return self._call_module(owner, arguments, keywords, through_class=False)
                if result := library.call_module_method(self, owner, item.__name__, arguments):
                    return result
            return self._call_object(item.__func__, objects.concatenate(Items((Known(owner),)), arguments), keywords)
        self.callee = item
        if result := library.call_builtin(self, item, arguments, keywords):
            return result
        if isinstance(item, FunctionType):
            return self._call_function(item, arguments, keywords)
        if isinstance(item, type):
            if not is_primitive(item.__module__):
                functions = [member for member in vars(item).values() if isinstance(member, FunctionType)]
                self.entry.names.update(*(names_in(function.__code__) for function in functions))
                self.entry.assigned.update(*(assigned_in(function.__code__) for function in functions))
        elif isinstance(type(item).__call__, FunctionType) and not is_primitive(type(item).__module__):
            return self._call_object(item.__call__, arguments, keywords)
        self.entry.calls_unread_code |= any(item is caller for caller in library.CALLERS)
        return self._call_unread(Known(item), arguments, keywords)

    def _call_unread(self, callee: Value, arguments: Items, keywords: Items) -> Value:
        name = getattr(callee.item, "__name__", "") if isinstance(callee, Known) else ""
        return library.call_op(self, callee, name, arguments, keywords)

    def _call_function(self, function: FunctionType, arguments: Items, keywords: Items) -> Value:
        given = list(leaves(Items((arguments, keywords))))
        if is_primitive(function.__globals__.get("__name__")):
            inner = getattr(function, "__wrapped__", None)
            if inner is not None and not is_primitive(getattr(inner, "__module__", "torch")):
                return self._call_object(inner, arguments, keywords)  # A decorator, such as `torch.no_grad()`.
            self.entry.calls_unread_code |= function.__module__.startswith("torch.") and any(map(_is_runnable, given))
            return self._call_unread(Known(function), arguments, keywords)
        captured = {
            name: self.shared(_contents(cell))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        }
        named = objects.keywords_of(self, Known(function.__kwdefaults__ or {}))
        definition = Closure(function.__code__, None, tuple(map(Known, function.__defaults__ or ())), named)
        return self._run(definition, function.__globals__, captured, arguments, keywords)

    def _run(
        self,
        function: Closure,
        namespace: dict[str, Any],
        captured: dict[str, Value],
        arguments: Items,
        keywords: Items,
    ) -> Value:
        code, depth = function.code, len(self.frames)
        variables = captured | self._bind(function, arguments, keywords)
        # Modules call each other through shared code, so only a repeat within one module's call is recursion.
        repeats = sum(frame.code is code and frame.scope is self.scope for frame in self.frames)
        try:
            self.entry.calls += 1
            if depth > _DEEPEST_CALL or repeats > 1 or self.entry.calls > _CALLS_PER_MODULE * (len(self.paths) + 200):
                raise Unreadable("it calls too much")
            self.frames.append(Frame(self, code, namespace, dict(variables), function.frame, self._moment()))
            result = self.frames[-1].run()
            if history := self.frames.pop().history:
                self._happened(history)
            return result
        except Exception:  # `Unreadable`, or whatever the model's own objects raise when they are looked at.
            self.irregular()
            self.entry.names |= names_in(code)
            self.entry.assigned |= assigned_in(code)
            self.entry.calls_unread_code |= repeats == 0
            outer = [function.frame.load(name) for name in code.co_freevars] if function.frame else []
            self.lose(
                Items(
                    (
                        *variables.values(),
                        *outer,
                        *(self.frames[depth].variables.values() if self.frames[depth:] else ()),
                    )
                )
            )
            return UNKNOWN
        finally:
            del self.frames[depth:]

    def _bind(self, function: Closure, arguments: Items, keywords: Items) -> dict[str, Value]:
        code = function.code
        positional = code.co_varnames[: code.co_argcount]
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults: dict[Hashable, Value] = dict(zip(reversed(positional), reversed(function.defaults), strict=False))
        if named := function.keyword_defaults:
            defaults.update(zip(named.keys or (), named.values, strict=True))
        given = dict(zip(keywords.keys or (), keywords.values, strict=True))
        variables = dict(zip(positional, arguments.values, strict=False))
        for name in names[len(variables) :]:
            possible = (defaults.get(name), arguments.rest, keywords.rest)
            variables[name] = given.pop(name) if name in given else join_all(value for value in possible if value)
        turns = self.scope.turns.setdefault(id(code), {})
        activation = self.scope.module, self.scope.call, id(code), turns.setdefault(self._moment(), len(turns))
        for name, value in variables.items():
            if isinstance(value, Open) and value.sources and not value.fixed:
                variables[name] = replace(value, aliases=value.aliases | {(activation, name)})
        starred = iter(code.co_varnames[len(names) :])
        if code.co_flags & inspect.CO_VARARGS:
            variables[next(starred)] = Items(arguments.values[len(positional) :], arguments.rest)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            extra = Items(tuple(given.values()), keywords.rest, tuple(given))
            variables[next(starred)] = self.allocate(extra, Place.start_of(code))
        return variables

    def _call_module(self, module: nn.Module, arguments: Items, keywords: Items, through_class: bool = True) -> Value:
        self.entry.runs_layers = True
        path = self.paths.get(id(module))
        if path is None:
            return self.call(Known(module.forward), arguments, keywords)
        if through_class and type(module).__call__ is not nn.Module.__call__:
            return self.call(Known(module.__call__), arguments, keywords)
        before, after = user_hooks(module)
        for hook, takes_keywords in before:
            given: tuple[Value, ...] = (Known(module), arguments, *[keywords] * takes_keywords)
            if (replaced := self.call(Known(hook), Items(given), NO_KEYWORDS)) != NONE:
                self.lose(Items((replaced, arguments, keywords)))
                arguments = Items((UNKNOWN,) * len(arguments.values), arguments.rest)
        result = self._forward(module, path, arguments, keywords)
        for hook, takes_keywords in after:
            given = (Known(module), arguments, *[keywords] * takes_keywords, result)
            replaced = self.call(Known(hook), Items(given), NO_KEYWORDS)
            result = join_all(result if option == NONE else _or(option, result) for option in options(replaced))
        return result

    def _forward(self, module: nn.Module, path: str, arguments: Items, keywords: Items) -> Value:
        if len(arguments.values) != 1 or keywords.values:
            self.facts.irregular.setdefault(path, self.place)
        scope = Scope(path, self._count(path, self._moment()))
        key = (path, scope.call, arguments, keywords)
        self._happened((path, scope.call))
        if key not in self._results:
            outer, self.scope = self.scope, scope
            try:
                self._results[key] = (
                    self.primitive(Known("recurrent"), (arguments, keywords), place=WHOLE_LAYER)
                    if is_recurrent(module)
                    else self.call(Known(module.forward), arguments, keywords)
                )
            finally:
                self.scope = outer
        return self._results[key]


def _or(replacement: Value, result: Value) -> Value:
    """What a forward hook leaves: what it returned, unless that may be None."""
    return join(replacement, result) if isinstance(replacement, Open) else replacement


def _is_runnable(value: Value) -> bool:
    return isinstance(value, Closure) or (isinstance(value, Known) and isinstance(value.item, nn.Module | MethodType))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
