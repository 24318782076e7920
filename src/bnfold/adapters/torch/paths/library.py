"""Built-ins, and methods of tensors, containers and `nn.Module`, whose effect is known without reading them."""

import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import utils
from torch.utils.checkpoint import checkpoint

from bnfold.adapters.torch.layers import SHAPED_LIKE, TENSOR_QUERIES
from bnfold.adapters.torch.paths import objects
from bnfold.adapters.torch.paths.bytecode import Unreadable
from bnfold.adapters.torch.paths.objects import evaluate, items_of
from bnfold.adapters.torch.paths.values import (
    BATCH,
    FIXED,
    NO_KEYWORDS,
    NONE,
    NUMBER,
    SHAPE,
    UNKNOWN,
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
    leaves,
    options,
)

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.explorer import Explorer

_PURE: tuple[Any, ...] = (
    range,
    int,
    float,
    bool,
    str,
    min,
    max,
    abs,
    round,
    any,
    all,
    math.sqrt,
    math.ceil,
    math.floor,
)
_PURE += (utils._single, utils._pair, utils._triple, utils._quadruple)
_QUERIES = frozenset(
    (
        "items",
        "keys",
        "values",
        "get",
        "index",
        "count",
        "copy",
        "format",
        "join",
        "split",
        "startswith",
        "endswith",
        "replace",
        "lower",
        "upper",
    )
)
_LISTINGS = frozenset(
    f"{prefix}{name}" for name in ("children", "modules", "parameters", "buffers") for prefix in ("", "named_")
)
_SPLITS = frozenset(("split", "chunk"))
CALLERS = (map, filter, functools.reduce, itertools.starmap, itertools.accumulate)
"""Built-ins that call what they are given."""

type Model = Callable[..., Value | None]
_MODELS: dict[int, Model] = {}


def _models(*functions: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        _MODELS.update(dict.fromkeys(map(id, functions), model))
        return model

    return register


def call_builtin(explorer: Explorer, function: Any, arguments: Items, keywords: Items) -> Value | None:
    """None if nothing special is known of this call."""
    if arguments.rest or keywords.rest:
        return None
    if function is str or function is repr:  # A layer's text names its class, and those of its parts.
        for leaf in leaves(arguments):
            if isinstance(leaf, Known) and isinstance(leaf.item, nn.Module):
                for part in leaf.item.modules():
                    explorer.touch(explorer.paths.get(id(part)), "__class__")
    if model := _MODELS.get(id(function)):
        return model(explorer, *arguments.values, **dict(zip(keywords.keys or (), keywords.values, strict=True)))  # type: ignore[arg-type]
    if any(function is pure for pure in _PURE) and not keywords.values:
        return objects.evaluate_each(function, arguments.values)
    return None


def call_method(explorer: Explorer, method: Method, arguments: Items, keywords: Items) -> Value:
    receiver, name = method.receiver, method.name
    if isinstance(receiver, Known) and name in _QUERIES | TENSOR_QUERIES and not keywords.values:
        is_tensor = isinstance(receiver.item, torch.Tensor)
        if is_tensor == (name in TENSOR_QUERIES) and (
            known := evaluate(getattr(receiver.item, name), arguments.values)
        ):
            return explorer.allocate(items_of(explorer, known)) if isinstance(known.item, list) else known
    if name == "size":
        return (
            SHAPE if not (*arguments.values, *keywords.values) else BATCH if arguments.values == (Known(0),) else NUMBER
        )
    if name in ("dim", "ndimension"):
        return objects.attribute(explorer, UNKNOWN, "ndim")
    if name in TENSOR_QUERIES:
        return NUMBER
    if isinstance(receiver, Items) and name in ("append", "extend") and len(arguments.values) == 1:
        more = arguments if name == "append" else items_of(explorer, arguments.values[0])
        if explorer.append(receiver, more):
            return NONE
    if name in SHAPED_LIKE:
        arguments = Items((FIXED if is_fixed(arguments) else NUMBER,))
    is_tensor = isinstance(receiver, Open) or _is_tensor(receiver)
    if not is_tensor and name not in _QUERIES:
        explorer.change(receiver, Items(()))
    return call_op(explorer, method, name, arguments, keywords)


def call_op(explorer: Explorer, callee: Value, name: str, arguments: Items, keywords: Items) -> Value:
    """A function or method that is taken as one op."""
    named = dict(zip(keywords.keys or (), keywords.values, strict=True))
    flags = [named.get("inplace", Known(False)), *arguments.values[1:]] if _takes_inplace(callee) else []
    if name.endswith("_") or any(flag == Known(True) or isinstance(flag, Open) for flag in flags):
        explorer.write(callee.receiver if isinstance(callee, Method) else Items(arguments.values[:1]))
    if name in ("batch_norm", "instance_norm"):
        _note_tracked(explorer, name, arguments, named)
    if "out" in named:
        explorer.write(named["out"])
    if not (name in ("to", "new") or name.startswith("new_") or name.endswith("_like")):
        _note_listed(explorer, Items((callee, arguments, keywords)))
    return explorer.primitive(callee, (arguments, keywords), parts=name in _SPLITS)


def _note_tracked(explorer: Explorer, name: str, arguments: Items, named: dict[Hashable, Value]) -> None:
    """On the batch's own statistics, a norm updates those that it is given, which may be another layer's."""
    flags = (*arguments.values[5:6], *(named[key] for key in ("training", "use_input_stats") if key in named))
    if next(iter(flags), Known(name == "instance_norm")) != Known(False):
        for leaf in leaves(Items((arguments, *named.values()))):
            if isinstance(leaf, Known) and leaf.slot and leaf.slot.module != explorer.scope.module:
                explorer.write(leaf)


def viewed(given: Value) -> list[Value]:
    """The operands of an op whose memory its result may share."""
    if not isinstance(given, Items) or len(given.values) < 2:
        return list(leaves(given))
    callees = [option.item for option in options(given.values[0]) if isinstance(option, Known)]
    names = [callee if isinstance(callee, str) else getattr(callee, "__name__", "") for callee in callees]
    return list(leaves(given.values[1])) if any(map(_may_return_a_view, names)) else []


@functools.cache
def _may_return_a_view(name: str) -> bool:
    """PyTorch's schemas say so, with a few omissions. A method that has no schema, such as `float`, is taken to."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    if not schemas:
        return name == "[]" or hasattr(torch.Tensor, name)
    results = (result for schema in schemas for result in schema.returns)
    is_omitted = "dropout" in name or name in ("data", "type_as")
    return is_omitted or any(result.alias_info and not result.alias_info.is_write for result in results)


def _note_listed(explorer: Explorer, operands: Value) -> None:
    """A weight without its attribute came from a listing, which a stand-in layer would answer differently."""
    for leaf in leaves(operands):
        if isinstance(leaf, Known) and not leaf.slot:
            for path in explorer.owners.get(id(leaf.item), ()):
                explorer.facts.listed.setdefault(path, explorer.place)


def _takes_inplace(callee: Value) -> bool:
    code = getattr(callee.item, "__code__", None) if isinstance(callee, Known) else None
    return code is not None and "inplace" in code.co_varnames


def call_module_method(explorer: Explorer, module: nn.Module, name: str, arguments: Items) -> Value | None:
    """A method that `nn.Module` or one of its containers defines."""
    if name in _LISTINGS or (name in ("items", "keys", "values") and isinstance(module, objects.MAPPINGS)):
        return Known(tuple(getattr(module, name)()))
    if name == "state_dict":
        return Known(module.state_dict(keep_vars=True))
    if name == "get_submodule":
        return evaluate(module.get_submodule, arguments.values) or any_item(Items(tuple(map(Known, module.modules()))))
    if name == "train" and arguments.values != (Known(False),):
        explorer.entry.changed.update((id(inner), "training") for inner in module.modules())
    elif "hook" in name:
        explorer.lose(Items((Known(module), arguments)))
    elif name in ("add_module", "register_module", "register_buffer", "register_parameter"):
        return _set_attribute(explorer, Known(module), *arguments.values)
    elif name not in ("train", "eval", "to", "cpu", "cuda", "float", "half", "double", "requires_grad_", "zero_grad"):
        return None
    return Known(module)


@_models(objects.CONTEXT.item, torch._assert)
def _no_effect(explorer: Explorer, *arguments: Value, **keywords: Value) -> Value:
    return UNKNOWN


@_models(isinstance, hasattr, callable, type, torch.is_tensor, torch.jit.isinstance)
def _ask_kind(explorer: Explorer, value: Value, *others: Value) -> Value:
    function = explorer.callee
    if not isinstance(value, Known):
        return NUMBER
    answer = evaluate(function, (Known(value.item), *others), object) or UNKNOWN
    if answer != Known(False) and function is not callable and others != (Known(nn.Module),):
        name = others[0].item if function is hasattr and isinstance(others[0], Known) else "__class__"
        explorer.touch(explorer.paths.get(id(value.item)), name)
    is_changing = (
        function is hasattr and isinstance(others[0], Known) and (id(value.item), others[0].item) in explorer.changing
    )
    return UNKNOWN if is_changing else answer


@_models(locals, eval, exec, sys._getframe, inspect.currentframe)
def _reflect(explorer: Explorer, *arguments: Value, **keywords: Value) -> Value:
    raise Unreadable("it can reach any variable")


@_models(checkpoint)
def _checkpoint(explorer: Explorer, function: Value, *arguments: Value, **keywords: Value) -> Value | None:
    is_plain = keywords.keys() <= {"use_reentrant", "preserve_rng_state"}
    return explorer.call(function, Items(arguments), NO_KEYWORDS) if is_plain else None


@_models(vars, operator.attrgetter, operator.methodcaller)
def _reach(explorer: Explorer, *arguments: Value, **keywords: Value) -> None:
    explorer.entry.names.add("getattr")
    explorer.entry.calls_unread_code = True


@_models(getattr)
def _get_attribute(explorer: Explorer, owner: Value, name: Value, default: Value | None = None) -> Value:
    found = []
    for holder, option in itertools.product(options(owner), options(name)):
        if isinstance(option, Known) and isinstance(option.item, str):
            is_fixed = isinstance(holder, Known) and (id(holder.item), option.item) not in explorer.changing
            is_there = hasattr(holder.item, option.item) if is_fixed and isinstance(holder, Known) else None
            found += [objects.attribute(explorer, holder, option.item)] if is_there is not False else []
            found += [default] if default and not is_there else []
        elif isinstance(holder, Known) and isinstance(holder.item, nn.Module):
            module = holder.item
            names = (*module._modules, *module._parameters, *module._buffers, *explorer.methods_of(module))
            found += [UNKNOWN, default or UNKNOWN, *(objects.attribute(explorer, holder, each) for each in names)]
        else:
            explorer.entry.names.add("getattr")
            found += [explorer.primitive(Known(getattr), (holder, option)), default or UNKNOWN]
    return any_item(Items(tuple(found))) if found else UNKNOWN


@_models(setattr, delattr)
def _set_attribute(explorer: Explorer, owner: Value, name: Value, *stored: Value) -> Value:
    explorer.change(owner, Items(stored))
    for holder, option in itertools.product(options(owner), options(name)):
        if isinstance(holder, Known):
            names = [option.item] if isinstance(option, Known) else dir(holder.item)
            for each in names:
                explorer.assign(holder.item, each)
    return NONE


@_models(super)
def _parent(explorer: Explorer, *arguments: Value) -> Value | None:
    frame = explorer.frames[-1]
    return evaluate(super, arguments or (frame.load("__class__"), frame.load(frame.code.co_varnames[0])), object)


@_models(len)
def _length(explorer: Explorer, value: Value) -> Value:
    if isinstance(value, Items) and not value.rest:
        return Known(len(value.values))
    if value == SHAPE:
        return objects.attribute(explorer, UNKNOWN, "ndim")
    return evaluate(len, (value,)) or (BATCH if isinstance(value, Open) else NUMBER)


@_models(list, tuple)
def _gather(explorer: Explorer, value: Value = Items(())) -> Value:  # noqa: B008
    items = replace(items_of(explorer, value), origins=frozenset())
    return explorer.allocate(items) if explorer.callee is list else items


@_models(iter)
def _iterator(explorer: Explorer, value: Value) -> Value:
    """It may have been advanced by the time it is used."""
    return Items((), join(UNKNOWN, any_item(items_of(explorer, value))))


@_models(next)
def _advance(explorer: Explorer, value: Value, default: Value = UNKNOWN) -> Value:
    items = items_of(explorer, value)
    if isinstance(value, Known) and items.values and all(map(_is_tensor, items.values)):
        return items.values[0]  # `next(self.parameters())`
    return join(any_item(items), default)


def _is_tensor(value: Value) -> bool:
    return isinstance(value, Known) and isinstance(value.item, torch.Tensor)


@_models(torch.func.functional_call)
def _call_with_weights(explorer: Explorer, module: Value, *arguments: Value, **keywords: Value) -> None:
    for known in leaves(module):
        if isinstance(known, Known) and isinstance(known.item, nn.Module):
            _note_listed(explorer, Items(tuple(map(Known, known.item.state_dict(keep_vars=True).values()))))


@_models(reversed)
def _reverse(explorer: Explorer, value: Value) -> Value:
    items = items_of(explorer, value)
    return Items((), any_item(items)) if items.rest else Items(items.values[::-1])


@_models(enumerate)
def _number(explorer: Explorer, iterable: Value, start: Value = Known(0)) -> Value:  # noqa: B008
    if isinstance(iterable, Either) and start == Known(0):
        numbered = objects.evaluate_each(lambda sequence: tuple(enumerate(sequence)), (iterable,))
        if numbered:
            return numbered
    items = items_of(explorer, iterable)
    pairs = tuple(
        Items((Known(start.item + position) if isinstance(start, Known) else UNKNOWN, value))
        for position, value in enumerate(items.values)
    )
    return Items(pairs, items.rest and Items((UNKNOWN, items.rest)))


@_models(zip)
def _pair(explorer: Explorer, *iterables: Value, strict: Value = NONE) -> Value:
    columns = [items_of(explorer, iterable) for iterable in iterables]
    if any(column.rest for column in columns):
        return Items(
            (),
            Items(
                tuple(join_all([any_item(column)] if column.values or column.rest else [UNKNOWN]) for column in columns)
            ),
        )
    return Items(tuple(map(Items, zip(*(column.values for column in columns), strict=False))))


@_models(sum)
def _total(explorer: Explorer, iterable: Value, start: Value = Known(0)) -> Value | None:  # noqa: B008
    if not isinstance(iterable, Items) or iterable.rest or iterable.keys is not None:
        return None
    if not all(isinstance(leaf, Open) for leaf in leaves(iterable)):
        return evaluate(sum, (iterable, start))
    for turn, value in enumerate(iterable.values):
        start = explorer.primitive(Known("+"), (start, value), turn=turn)
    return start
