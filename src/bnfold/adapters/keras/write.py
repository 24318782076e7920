"""Edits, applied by copying each layer and replaying the calls. The same code serves Keras 3 and tf_keras."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from bnfold.adapters.keras.calls import Body, Call, Slot, Tracer, is_norm
from bnfold.adapters.keras.copying import Change, Copier
from bnfold.adapters.keras.custom import kind_of, stock_class
from bnfold.adapters.keras.library import Library, is_stock, room_for
from bnfold.adapters.keras.norms import stock_norm
from bnfold.adapters.keras.stages import Stage, clamped
from bnfold.adapters.keras.steps import invoke
from bnfold.adapters.keras.weighted import without_activation
from bnfold.graph import Affine, Clamp, Edits, NewWeights, Statistics


@dataclass
class _Edit:
    """All that happens to one call."""

    weights: list[tuple[Stage, NewWeights]] = field(default_factory=list)
    statistics: Statistics | None = None
    bounds: Clamp | None = None
    terms: tuple[int, ...] | None = None
    bypassed: bool = False


def _by_call(edits: Edits) -> dict[Call, _Edit]:
    calls: dict[Call, _Edit] = defaultdict(_Edit)
    once = cache(cache)  # A kernel that several layers share is computed once.
    for node in sorted(edits.nodes(), key=lambda node: node.position):
        edit = calls[node.source.call]
        if new := edits.weights.get(node):
            edit.weights.append((node.source.stage, replace(new, kernel=new.kernel and once(new.kernel))))
        edit.statistics = edits.statistics.get(node, edit.statistics)
        edit.bounds = edits.clamps.get(node, edit.bounds)
        edit.terms = edits.terms.get(node, edit.terms)
        # Dropped nodes go because nothing reads them, unless a nested model still returns them.
        edit.bypassed |= node in edits.bypassed or (node in edits.dropped and isinstance(node.op, Affine))
    return calls


def write(library: Library, body: Body, edits: Edits, named: Collection[str] = ()) -> Body:
    """The new model is the result's `owner`. Layers that are `named` keep a place even if they are bypassed."""
    writer = _Writer(library, _by_call(edits), {call.layer.name for call in body.walk()}, named)
    with room_for(4 * sum(1 for _ in body.walk())):
        if body.calls and body.calls[0].layer is body.owner:
            call = writer.call(body.calls[0])
            new = replace(body, owner=call.layer, calls=(call,))
        else:
            new = writer.body(body, keeps_names=True)
    # The result is not compiled for training, but it predicts in the same way.
    new.owner._jit_compile, new.owner._run_eagerly = body.owner._jit_compile, body.owner._run_eagerly
    return new


def replay(model: Any, copier: Copier) -> Any:
    """A copy of a model that has a graph, from copies of its layers."""
    body = Tracer(copier.library).graph(model)
    calls = tuple(replace(call, layer=copier.layer(call.layer)) for call in body.calls)
    with room_for(len(calls)):
        return _assemble(copier.library, replace(body, calls=calls), model.name)


class _Writer:
    def __init__(
        self, library: Library, edits: dict[Call, _Edit], taken: set[str], named: Collection[str], prefix: str = ""
    ) -> None:
        """With a `prefix`, layers and variables get new names, as an .h5 file needs for copies."""
        self.library, self.edits, self.taken, self.named = library, edits, taken, named
        self.numbered: dict[str, Iterator[str]] = {}
        self.prefix, self.copier = prefix, Copier(library, replay)
        self.versions: dict[int, dict[Hashable, Any]] = defaultdict(dict)
        self.writers: dict[int, dict[Hashable, _Writer]] = defaultdict(dict)

    def fresh(self, stem: str) -> str:
        names = self.numbered.setdefault(stem, (f"{stem}_{at}" if at else stem for at in itertools.count()))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name

    def version(self, old: Any, key: Hashable, build: Callable[[str], Any]) -> Any:
        """Calls of a shared layer that change alike still share it. Each other version gets a name of its own."""
        versions = self.versions[id(old)]
        if key not in versions:
            name = self.fresh(old.name) if versions or self.prefix else old.name
            versions[key] = build(name)
            self.library.rename(versions[key], name)
        return versions[key]

    def body(self, old: Body, *, keeps_names: bool = False) -> Body:
        self.taken.update(tensor._keras_history[0].name for tensor in old.owner.inputs)
        new = replace(old, calls=tuple(map(self.call, old.calls))).pruned()
        originals = {call.outputs: call for call in old.calls}
        untouched, calls = set(old.inputs), []
        for call in new.calls:
            if call.layer is None and call.bounds is None:
                is_output = call.outputs[0] in old.outputs
                if call.name in self.named or (is_output and (keeps_names or call.inputs[0] in untouched)):
                    call = self.placeholder(originals[call.outputs], call)
                elif call.inputs[0] in untouched:
                    untouched.add(call.outputs[0])
            calls.append(call)
        new = replace(new, calls=tuple(calls))
        key = tuple((id(call.layer), id(call.bounds)) for call in calls)
        writers = self.writers[id(old.owner)]
        if key not in writers:
            # Keras cannot load a layer that two nested models share, so a second version gets layers of its own.
            writers[key] = self.apart() if writers else self
        if writers[key] is not self:
            return writers[key].body(old, keeps_names=keeps_names)
        return replace(new, owner=self.version(old.owner, key, lambda name: _assemble(self.library, new, name)))

    def apart(self) -> _Writer:
        return _Writer(self.library, self.edits, self.taken, self.named, f"{self.fresh('copy')}/")

    def placeholder(self, old: Call, new: Call) -> Call:
        """A layer that does nothing but keep a name, and cast as the layer that it replaces did."""
        dtype = str(old.outputs[0].dtype)
        layer = self.version(old.layer, "gone", lambda name: self.library.api.layers.Activation("linear", dtype=dtype))
        return replace(new, layer=layer)

    def call(self, call: Call) -> Call:
        old, edit = call.layer, self.edits.get(call, _Edit())
        if call.body:
            return self.nested(call, call.body)
        if call.parts:
            return self.holder(call)
        if edit.terms and len(edit.terms) > 1:
            inputs = tuple(call.inputs[at] for at in edit.terms)
            add = self.version(old, edit.terms, lambda _: self.library.api.layers.Add(dtype=old.dtype_policy))
            return replace(call, layer=add, args=(list(inputs),), kwargs={}, inputs=inputs)
        is_custom_norm = is_norm(old) and stock_class(old) and not is_stock(type(old))
        if edit.statistics or (is_custom_norm and not edit.bypassed):
            build = partial(stock_norm, self.library, call, statistics=edit.statistics)
            return replace(call, layer=self.version(old, id(edit.statistics), build))
        if edit.bounds:
            call = replace(call, bounds=edit.bounds, bounds_name=self.fresh(f"{old.name}_clamp"))
        if edit.weights or (edit.bounds and hasattr(old, "bias")):
            return replace(call, layer=self.reweighted(old, edit))
        if not (edit.bypassed or edit.terms or edit.bounds):
            return replace(call, layer=self.version(old, None, partial(self.unchanged, old)))
        source = call.inputs[edit.terms[0] if edit.terms else 0]
        new = replace(call, layer=None, args=(source,), kwargs={}, inputs=(source,))
        return self.placeholder(call, new) if source.dtype != call.outputs[0].dtype else new

    def unchanged(self, old: Any, name: str) -> Any:
        return (self.copier if name == old.name else Copier(self.library, replay, prefix=f"{name}/")).layer(old)

    def reweighted(self, old: Any, edit: _Edit) -> Any:
        def build(name: str) -> Any:
            change = without_activation(self.library, old, Change()) if edit.bounds else Change()
            for stage, new in edit.weights:
                assert stage.store
                stage.store(new, change)
            prefix = "" if name == old.name else f"{name}/"
            return Copier(self.library, replay, change, prefix).layer(old, as_stock=True)

        weights = tuple(
            (stage.role, new.kernel, new.bias is not None and new.bias.tobytes()) for stage, new in edit.weights
        )
        return self.version(old, (weights, edit.bounds is None), build)

    def nested(self, call: Call, body: Body) -> Call:
        if kind_of(body.owner) != "TimeDistributed":
            new = self.body(body)
            return replace(call, layer=new.owner, body=new)
        inner = self.call(body.calls[0])
        new = replace(body, calls=(inner,))
        if inner.layer is None and inner.bounds is None:
            return replace(call, layer=None, args=call.inputs, kwargs={}, body=new)

        def build(name: str) -> Any:
            wrapped = _as_layer(self.library, inner)
            return self.library.api.layers.TimeDistributed(wrapped, name=name, dtype=call.layer.dtype_policy)

        return replace(call, layer=self.version(call.layer, (id(inner.layer), id(inner.bounds)), build), body=new)

    def holder(self, call: Call) -> Call:
        """A copy of a layer that calls functional parts, with the new parts in their places."""
        parts = tuple(self.body(part, keeps_names=True) for part in call.parts)
        if call.parts[0].owner is call.layer:
            return replace(call, layer=parts[0].owner, parts=parts)
        copier = Copier(self.library, replay, prefix=self.prefix)
        copier.copies.update({id(old.owner): new.owner for old, new in zip(call.parts, parts, strict=True)})
        return replace(call, layer=self.version(call.layer, None, lambda _: copier.layer(call.layer)), parts=parts)


def _apply(library: Library, call: Call, values: list[Any]) -> list[Any]:
    if call.layer is not None:
        values = invoke(library, call, values)
    if call.bounds is None:
        return values
    return [clamped(library, call, values[0])]


def _as_layer(library: Library, call: Call) -> Any:
    """Where only a layer will do, bare ops go in a small functional model."""
    if call.bounds is None:
        return call.layer
    (source,) = call.inputs
    x = library.api.Input(shape=source.sizes[1:], dtype=str(source.dtype))
    return library.api.Model(x, _apply(library, call, [x])[0], name=call.bounds_name)


def _assemble(library: Library, body: Body, name: str) -> Any:
    old = body.owner
    if isinstance(old, library.api.Sequential):
        layers = [_as_layer(library, call) for call in body.calls if call.layer is not None or call.bounds]
        model = library.sequential(old, layers, name)
    else:
        values: dict[Slot, Any] = dict(zip(body.inputs, map(library.input_like, old.inputs), strict=True))
        for call in body.calls:
            results = _apply(library, call, [values[slot] for slot in call.inputs])
            values.update(zip(call.outputs, results, strict=True))
        inputs, outputs = (
            library.tree.pack_sequence_as(structure, [values[slot] for slot in slots])
            for structure, slots in zip(library.structures(old), (body.inputs, body.outputs), strict=True)
        )
        model = library.api.Model(inputs, outputs, name=name)
    # The public setter would overwrite each layer's own flag.
    model._trainable = old.trainable
    model._dtype_policy = old.dtype_policy
    return model
