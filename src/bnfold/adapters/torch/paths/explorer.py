"""The state of one exploration, and the facts that it notes as it goes."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import nn

from bnfold.adapters.torch.paths import calls, library, objects
from bnfold.adapters.torch.paths.bytecode import WHOLE_LAYER, Place
from bnfold.adapters.torch.paths.facts import Facts, Output, Site
from bnfold.adapters.torch.paths.frames import Frame, Scope
from bnfold.adapters.torch.paths.values import (
    FIXED,
    UNBOUND,
    UNKNOWN,
    Items,
    Known,
    Method,
    Open,
    Value,
    is_fixed,
    join,
    leaves,
    options,
    origins,
    sources,
)

_COMMON_METHODS = frozenset(name for name in vars(nn.Module) if name[0] != "_") - {"forward"}
_DETERMINISTIC = ("torch", "math", "builtins")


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
        self.results: dict[Hashable, Value] = {}
        self.held: dict[Value, tuple[Value, ...]] = {}

    @property
    def place(self) -> Place:
        return self.frames[-1].instruction.place if self.frames else self.entry.place

    def moment(self) -> Hashable:
        if not self.frames:
            return ()
        frame = self.frames[-1]
        return frame.trail, frame.moment(frame.index, frame.stack)

    def count(self, key: Hashable, moment: Hashable) -> int:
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
        site = Site(scope.module, scope.call, place, self.count((scope.module, place), (self.moment(), turn)))
        self.facts.sites[site] = join(self.facts.sites.get(site, UNBOUND), given)
        self._lose_objects(Items(given.values[1:]))
        package = getattr(callee.item, "__module__", None) or "torch" if isinstance(callee, Known) else "torch"
        has_operands = any(True for _ in leaves(Items(given.values[1:])))
        fixed = has_operands and package.partition(".")[0] in _DETERMINISTIC and is_fixed(given)
        fixed &= site not in self.changing
        if not fixed and sources(given):
            self.happened(site)
        return Open(frozenset({Output(site, -1 if parts else 0)}), fixed, "parts" if parts else "")

    def happened(self, event: Hashable) -> None:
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
        for option in options(target):
            if isinstance(option, Items):
                self.entry.changed |= option.origins
            elif isinstance(option, Known) and isinstance(option.item, list | dict | set):
                self.entry.changed.add(id(option.item))
        tensors, seen = list(leaves(target)), set[Site]()
        for tensor in tensors:
            for key in (*sources(tensor), *(tensor.aliases if isinstance(tensor, Open) else ())):
                self.facts.written.setdefault(key, self.place)
            sites = {source.site for source in sources(tensor) if isinstance(source, Output)}
            if isinstance(tensor, Open) and tensor.fixed:
                self.entry.changed |= sites
            for site in sites - seen:
                tensors += library.viewed(self.facts.sites.get(site, UNBOUND))
            seen |= sites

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
        return calls.call(self, callee, arguments, keywords)
