"""A Keras model as the calls that it makes: its layers' nodes, nested models and bare ops included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bnfold import limits
from bnfold.adapters.keras.custom import has_own_call, kind_of, why_parts_are_fixed
from bnfold.adapters.keras.library import Library, dtype_of, is_stock
from bnfold.adapters.keras.masks import makes_mask, passes_mask
from bnfold.graph import Clamp, Refusal

type Sizes = tuple[int | None, ...]


@dataclass(eq=False)
class Slot:
    """The place of a tensor. A folded model keeps the slots of its original."""

    shape: Sizes | None
    dtype: np.dtype[Any] | None
    masked: bool = False
    """It may carry a Keras mask, which bare ops would drop and which changes what some layers compute."""
    open_to_mask: bool = False
    """A mask that the caller attaches to a sequence input would reach it, as when the model follows an embedding."""
    inner: dict[str, Slot] = field(default_factory=dict, repr=False)
    """The tensors that its layer computes on the way to it."""

    @property
    def sizes(self) -> Sizes:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer or bare op. Slots stand for the tensors in its arguments."""

    name: str
    layer: Any
    """None in a folded model, where the sole input passes straight on."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    training: bool = False
    body: Body | None = None
    """What a nested model or `TimeDistributed` does between this call's inputs and outputs."""
    parts: tuple[Body, ...] = ()
    """Functional models that the layer's own code calls."""
    hidden: tuple[tuple[str, Refusal], ...] = ()
    """Other batch norms inside the layer."""
    bounds: Clamp | None = None
    """In a folded model: a per-channel clamp after the layer."""
    bounds_name: str = ""


@dataclass(frozen=True, eq=False)
class Body:
    owner: Any
    inputs: tuple[Slot, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Slot, ...]

    def walk(self) -> Iterator[Call]:
        """Every call at any depth."""
        pending = [self]
        while pending:
            for call in pending.pop().calls:
                yield call
                pending += [*call.parts, *([call.body] if call.body else [])]

    def pruned(self) -> Body:
        """Without the calls that no output needs."""
        needed, calls = set(self.outputs), []
        for call in reversed(self.calls):
            if needed.intersection(call.outputs):
                needed.update(call.inputs)
                calls.append(call)
        return replace(self, calls=tuple(reversed(calls)))


def is_plain_graph(library: Library, layer: Any) -> bool:
    return library.graph_of(layer) is not None and not has_own_call(layer)


def sublayers(layer: Any) -> list[Any]:
    """The layers held directly; none for a bare op."""
    if not hasattr(layer, "_flatten_layers"):
        return []
    return list(layer._flatten_layers(include_self=False, recursive=False))


def is_norm(layer: Any) -> bool:
    return any(is_stock(base) and base.__name__.startswith("BatchNormalization") for base in type(layer).__mro__)


@dataclass(frozen=True)
class _Scope:
    """What the calls of a nested model inherit."""

    prefix: str = ""
    depth: int = 0
    training: bool = False
    masked: bool = False

    def within(self, name: str) -> _Scope:
        limits.check("the nesting depth of the model", self.depth + 1, limits.NESTING_DEPTH)
        return replace(self, prefix=f"{self.prefix}{name}/", depth=self.depth + 1)


class Tracer:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._count = 0
        self._opened: set[int] = set()
        self._hidden_masks: set[Slot] = set()

    def model(self, model: Any) -> Body:
        if is_plain_graph(self.library, model):
            return self.graph(model)
        source, result = Slot(None, None), Slot(None, None)
        call = self._open(Call(model.name, model, (source,), {}, (source,), (result,)), _Scope())
        return Body(model, (source,), (call,), (result,))

    def graph(self, model: Any, scope: _Scope | None = None) -> Body:
        """The nodes of a functional or sequential model."""
        scope = scope or _Scope()
        graph, tree = self.library.graph_of(model), self.library.tree
        slots: dict[int, Slot] = {}

        def slot(value: Any) -> Any:
            if not self.library.is_symbolic(value):
                return value
            if id(value) not in slots:
                known = isinstance(value.shape, tuple) or value.shape.rank is not None
                masked = scope.masked or getattr(value, "_keras_mask", None) is not None
                slots[id(value)] = Slot(tuple(value.shape) if known else None, dtype_of(value), masked)
            return slots[id(value)]

        for source in map(slot, graph.inputs):
            source.open_to_mask = source.rank == 3
        calls = []
        is_sequential = isinstance(model, self.library.api.Sequential)
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                if not node.is_input:
                    layer, *arguments = self.library.unpack(node)
                    args, kwargs = tree.map_structure(slot, arguments)
                    if is_sequential:
                        # It passes masks on by itself. The ops that compute them are none of its layers.
                        kwargs.pop("mask", None)
                    calls.append(self._call(layer, args, kwargs, [slot(x) for x in tree.flatten(node.outputs)], scope))
                    self._follow_hidden_mask(calls[-1])
        return Body(model, tuple(map(slot, graph.inputs)), tuple(calls), tuple(map(slot, graph.outputs))).pruned()

    def _follow_hidden_mask(self, call: Call) -> None:
        """A mask made inside a nested model or custom layer leaves it at run time, but not on symbolic tensors."""
        holds_layers = bool(sublayers(call.layer))
        receives = not self._hidden_masks.isdisjoint(call.inputs)
        if call.body and kind_of(call.layer) != "TimeDistributed":
            masked = [outer for outer, inner in zip(call.outputs, call.body.outputs, strict=True) if inner.masked]
        elif holds_layers and (makes_mask(call.layer) or any(slot.masked for slot in call.inputs)):
            masked = list(call.outputs)
        else:
            masked = list(call.outputs) if receives and passes_mask(call.layer) else []
        is_open = any(slot.open_to_mask for slot in call.inputs) and (holds_layers or passes_mask(call.layer))
        for slot in call.outputs:
            slot.open_to_mask = is_open and slot.rank == 3
        for slot in masked:
            # A mask marks the steps of a sequence.
            if not slot.masked and slot.rank > 2:
                slot.masked = True
                self._hidden_masks.add(slot)

    def _call(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Sequence[Slot], scope: _Scope
    ) -> Call:
        self._count += 1
        limits.check("the number of layer calls in the model", self._count, limits.NODES)
        leaves = self.library.tree.flatten([args, list(kwargs.values())])
        inputs = tuple(leaf for leaf in leaves if isinstance(leaf, Slot))
        flags = [kwargs.get("training"), *(args[1:] if self.library.takes_training(layer) else ())]
        training = scope.training or any(flag is not None and flag is not False for flag in flags)
        call = Call(scope.prefix + layer.name, layer, args, kwargs, inputs, tuple(outputs), training)
        if not sublayers(layer):
            return call
        masked = kwargs.get("mask") is not None or any(slot.masked for slot in inputs)
        inside = replace(scope.within(layer.name), training=training, masked=scope.masked or masked)
        if kind_of(layer) == "TimeDistributed" and not inside.masked and len(inputs) == len(outputs) == 1:
            frame, result = (Slot((None, *slot.sizes[2:]), slot.dtype) for slot in (*inputs, *outputs))
            inner = self._call(layer.layer, (frame,), {}, [result], inside)
            # A lone wrapped layer goes by the wrapper's name, which is the one that summaries show.
            return replace(call, body=Body(layer, (frame,), (replace(inner, name=call.name),), (result,)))
        if is_plain_graph(self.library, layer):
            body = self.graph(layer, inside)
            return replace(call, body=body) if self._joins(call, body) else replace(call, parts=(body,))
        return self._open(call, inside)

    def _joins(self, call: Call, body: Body) -> bool:
        """Whether a nested model takes its arguments as they are: in order, and with no cast or change of rank."""
        given = call.args[0] if call.args else None
        expected, _ = self.library.structures(self.library.graph_of(body.owner))
        keys = [sorted(structure) if isinstance(structure, dict) else None for structure in (given, expected)]
        forms = [[(slot.rank, slot.dtype) for slot in (*ends.inputs, *ends.outputs)] for ends in (call, body)]
        return keys[0] == keys[1] and forms[0] == forms[1] and self.library.tree.flatten(given) == list(call.inputs)

    def _open(self, call: Call, scope: _Scope) -> Call:
        """Find the functional parts and the other batch norms of a layer whose code decides how they are called."""
        if id(call.layer) in self._opened:
            return call
        self._opened.add(id(call.layer))
        masks = makes_mask(call.layer)
        holder = f"{call.name} ({type(call.layer).__name__})"
        loose = Refusal(
            f"it is called by the code of {holder}, which bnfold cannot rewrite",
            "build it and its neighbours as a Sequential or functional model",
        )
        parts, hidden, seen = [], [], set()
        pending: list[tuple[Any, _Scope, str | None]] = [
            (call.layer, replace(scope, masked=scope.masked or masks), None)
        ]
        while pending:
            owner, inside, fixed = pending.pop()
            if self.library.graph_of(owner) is not None:
                fixed = fixed or f"{type(owner).__name__} has its own call"
            fixed = fixed or why_parts_are_fixed(owner)
            for layer in sublayers(owner):
                if id(layer) in seen:
                    continue
                seen.add(id(layer))
                if is_norm(layer):
                    reason = Refusal(f"it is inside {holder}, and {fixed}") if fixed else loose
                    hidden.append((inside.prefix + layer.name, reason))
                elif not fixed and is_plain_graph(self.library, layer):
                    parts.append(self.graph(layer, inside.within(layer.name)))
                else:
                    pending.append((layer, inside.within(layer.name), fixed))
        return replace(call, parts=tuple(parts), hidden=tuple(hidden))
