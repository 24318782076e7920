"""Recording one real call: every op on the data, whichever module made it."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bnfold import limits
from bnfold.adapters.protocol import Sample
from bnfold.adapters.torch.arrays import named_results, to_call
from bnfold.adapters.torch.isolation import tensors_of
from bnfold.adapters.torch.layers import SHAPED_LIKE, TENSOR_QUERIES, is_recurrent
from bnfold.adapters.torch.paths import Place, Site
from bnfold.adapters.torch.paths.bytecode import WHOLE_LAYER, is_primitive, places
from bnfold.errors import InputError

_RANDOM = (
    "rand normal bernoulli dropout uniform nomial poisson gumbel rrelu exponential cauchy geometric standard_gamma "
    "dirichlet fractional"
)
_NOT_CONSTANT = (*_RANDOM.split(), "empty", "fake_quant")
_NAMESPACES = (torch, torch.Tensor, nn.functional)


@dataclass(eq=False)
class Value:
    """A tensor that is not a constant, between two changes in place."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    producer: Op | None
    position: int
    aliases: list[Value] = field(repr=False)
    """All the values in the same memory, this one too, oldest first."""
    readers: list[Op] = field(default_factory=list, repr=False)
    seen_at: list[tuple[Call, bool]] = field(default_factory=list, repr=False)
    """The calls that returned it (true) or were given it."""
    measured_in: set[Call] = field(default_factory=set, repr=False)
    """The calls that asked for its shape, type or the like."""
    name: str = ""
    is_returned: bool = False
    is_kept: bool = False
    """Something still referred to it after the call."""
    is_contiguous: bool = False


@dataclass(eq=False)
class Op:
    function: Callable[..., Any]
    name: str
    """PyTorch's name for it, without underscores at the ends; empty for a function that is not PyTorch's."""
    arguments: tuple[Any, ...] = field(repr=False)
    keywords: dict[str, Any] = field(repr=False)
    inputs: list[Value] = field(repr=False)
    site: Site
    call: Call = field(repr=False)
    index: int
    in_place: bool
    outputs: list[Value] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Call:
    """One call of a module, without its hooks."""

    path: str
    turn: int
    """As in `Site.call`."""
    number: int
    """How often the module had been called before, by anyone."""
    argument: Value | None = None
    is_unary: bool = False
    result: Value | None = None
    steps: list[Op | Call] = field(default_factory=list, repr=False)
    turns: Counter[Hashable] = field(default_factory=Counter, repr=False)
    totals: Counter[str] = field(default_factory=Counter, repr=False)
    """How often each module was called in the whole recording."""


@dataclass
class Recording:
    """The calls of all the examples, one after another."""

    values: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    counts: dict[Hashable, int] = field(default_factory=dict)
    """As in `Facts.counts`."""
    altered: dict[int, torch.Tensor] = field(default_factory=dict)
    """The model's own tensors that it changes as it runs. They are no constants."""
    uses_original: bool = False


def substitute(item: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Nested arguments, with each instance of `kind` converted."""
    if isinstance(item, kind):
        return convert(item)
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(substitute(part, kind, convert) for part in item)
    return {key: substitute(part, kind, convert) for key, part in item.items()} if isinstance(item, dict) else item


def _tensors(item: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    substitute(item, torch.Tensor, found.append)
    return found


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, original: nn.Module, recording: Recording) -> None:
        super().__init__()
        self.model, self.recording = model, recording
        self.own = {_memory(tensor): tensor for tensor in tensors_of(model)}
        self.constants = {id(item): item for item in tensors_of(model) if _memory(item) not in recording.altered}
        self.original_tensors = {id(tensor) for tensor in tensors_of(original)} if original is not model else set()
        self.original_trains = any(module.training for module in original.modules())
        self.live: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self.totals: Counter[str] = Counter()
        self.stack = [Call("", 0, 0)]
        self.paused = False

    def record(self, sample: Sample) -> None:
        arguments, keywords = to_call(sample)
        for name, tensor in zip(sample.arrays, _tensors((arguments, keywords)), strict=False):
            self._value(tensor).name = name
        with ExitStack() as stack:
            for path, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    for handle in self._watch(path, module):
                        stack.enter_context(handle)
            with self:
                result = self.model(*arguments, **keywords)
        for _, item in named_results(result):
            if isinstance(item, torch.Tensor) and id(item) not in self.constants:
                self._value(item).is_returned = True
        for reference, value in self.live.values():
            value.is_kept = reference() is not None

    def _watch(self, path: str, module: nn.Module) -> Iterator[Any]:
        def enter(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            call = Call(path, self._count(path), self.totals[path], totals=self.totals)
            call.is_unary = len(arguments) == 1 and not keywords
            self.totals[path] += 1
            call.argument = self._note(arguments[0] if arguments else None, call, False)
            self.stack[-1].steps.append(call)
            self.stack.append(call)
            self.recording.calls.append(call)
            self.paused = is_recurrent(module)

        def leave(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
            if self.paused:
                self._add(module, "recurrent", arguments, keywords, result, WHOLE_LAYER, [])
            self.paused = False
            call = self.stack.pop()
            call.result = self._note(result, call, True)

        yield module.register_forward_pre_hook(enter, with_kwargs=True)
        yield module.register_forward_hook(leave, prepend=True, with_kwargs=True, always_call=True)

    def _note(self, item: Any, call: Call, is_result: bool) -> Value | None:
        if not isinstance(item, torch.Tensor) or id(item) in self.constants:
            return None
        value = self._value(item)
        value.seen_at.append((call, is_result))
        return value

    def _count(self, key: Hashable) -> int:
        turn = self.stack[-1].turns[key]
        self.stack[-1].turns[key] += 1
        self.recording.counts[key] = max(self.recording.counts.get(key, 0), turn)
        return turn

    def _value(self, tensor: torch.Tensor) -> Value:
        reference, value = self.live.get(id(tensor), (None, None))
        return value if value and reference and reference() is tensor else self._bind(tensor, None, 0, [])

    def _bind(self, tensor: torch.Tensor, producer: Op | None, position: int, aliases: list[Value]) -> Value:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        value = Value(shape, tensor.dtype, tensor.device, producer, position, aliases)
        value.is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        aliases.append(value)
        self.live[id(tensor)] = weakref.ref(tensor), value
        self.recording.values.append(value)
        return value

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        if self.paused:
            return function(*arguments, **keywords)
        given = _tensors((arguments, keywords))
        if any(id(tensor) in self.original_tensors for tensor in given):
            self._meet_original()
        versions = list(map(_version, given))
        result = function(*arguments, **keywords)
        if name in TENSOR_QUERIES or (name == "__get__" and not isinstance(result, torch.Tensor)):
            if id(given[0]) in self.live:
                self._value(given[0]).measured_in.add(self.stack[-1])
            return result
        changed = [tensor for tensor, version in zip(given, versions, strict=True) if _version(tensor) != version]
        if name == "batch_norm" and keywords.get("training"):
            changed += _tensors(arguments[1:3])
        known = any(getattr(space, name, None) is function for space in _NAMESPACES)
        name = function.__self__.__name__ if name == "__get__" else name if known else ""
        self._add(function, name, arguments, keywords, result, _caller(), changed)
        return result

    def _meet_original(self) -> None:
        if self.original_trains:
            raise InputError(
                "the model reaches its layers through a closure or a global, which a copy cannot redirect: call "
                "model.eval() first"
            )
        self.recording.uses_original = True

    def _add(
        self,
        function: Any,
        name: str,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        result: Any,
        place: Place,
        changed: list[torch.Tensor],
    ) -> None:
        call = self.stack[-1]
        site = Site(call.path, call.turn, place, self._count((call.path, place)))
        self.recording.altered.update((key, self.own[key]) for key in map(_memory, changed) if key in self.own)
        if name in SHAPED_LIKE:
            arguments, keywords = arguments[:1], {}
        data = [tensor for tensor in _tensors((arguments, keywords)) if id(tensor) not in self.constants]
        results = _tensors(result)
        if not data and name and not any(word in name for word in _NOT_CONSTANT):
            self.constants.update((id(tensor), tensor) for tensor in results)
            return
        inputs = [self._value(tensor) for tensor in data]
        arguments, keywords = substitute(
            (arguments, keywords), torch.Tensor, lambda item: item if id(item) in self.constants else self._value(item)
        )
        op = Op(
            function, name.strip("_"), arguments, keywords, inputs, site, call, len(self.recording.ops), bool(changed)
        )
        for value in dict.fromkeys(inputs):
            value.readers.append(op)
        memories = {_memory(tensor): value.aliases for tensor, value in zip(data, inputs, strict=True)}
        for position, tensor in enumerate({id(tensor): tensor for tensor in (*results, *changed)}.values()):
            self.constants.pop(id(tensor), None)
            op.outputs.append(self._bind(tensor, op, position, memories.setdefault(_memory(tensor), [])))
        call.steps.append(op)
        self.recording.ops.append(op)
        limits.check("the number of ops in the examples' calls", op.index, limits.NODES)


def _caller() -> Place:
    """The expression that made the op, in the innermost code that the explorer reads."""
    frame = sys._getframe(2)
    while frame.f_back and is_primitive(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return places(frame.f_code, frame.f_code.co_filename)[frame.f_lasti // 2]
