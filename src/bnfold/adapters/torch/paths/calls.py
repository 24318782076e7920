"""Following a call into whatever it runs: a function, a layer and its hooks, or one op."""

import functools
import inspect
from collections.abc import Hashable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from bnfold.adapters.torch.layers import is_recurrent, user_hooks
from bnfold.adapters.torch.paths import library, objects
from bnfold.adapters.torch.paths.bytecode import WHOLE_LAYER, Place, Unreadable, assigned_in, is_primitive, names_in
from bnfold.adapters.torch.paths.facts import Output
from bnfold.adapters.torch.paths.frames import Frame, Scope
from bnfold.adapters.torch.paths.values import (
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
    join,
    join_all,
    leaves,
    options,
    sources,
)

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.explorer import Explorer

_DEEPEST_CALL = 80
_CALLS_PER_MODULE = 100


def call(explorer: Explorer, callee: Value, arguments: Items, keywords: Items) -> Value:
    """The result; `UNBOUND` if the call always raises."""
    if isinstance(callee, Either):
        return _call_any(explorer, callee, arguments, keywords)
    if isinstance(callee, Method):
        return library.call_method(explorer, callee, arguments, keywords)
    if isinstance(callee, Closure):
        return _run(explorer, callee, callee.frame.namespace if callee.frame else {}, {}, arguments, keywords)
    if isinstance(callee, Items) and not callee.rest and len(arguments.values) == 1:  # A slice of a Sequential.
        first = arguments.values[0]
        return functools.reduce(lambda x, layer: call(explorer, layer, Items((x,)), NO_KEYWORDS), callee.values, first)
    if not isinstance(callee, Known):
        explorer.entry.calls_unread_code = True
        explorer.lose(callee)
        return _call_unread(explorer, UNKNOWN, arguments, keywords)
    return _call_object(explorer, callee.item, arguments, keywords)


def _call_any(explorer: Explorer, callee: Either, arguments: Items, keywords: Items) -> Value:
    # Which of them gets the tensors is open, so these must keep their values. Forgetting them keeps this linear.
    def forget(value: Value) -> Value:
        if any(isinstance(source, Output) for source in sources(value)):
            explorer.lose(value)
            return UNKNOWN
        return value

    explorer.irregular()
    arguments = replace(arguments, values=tuple(map(forget, arguments.values)))
    return join_all(forget(call(explorer, option, arguments, keywords)) for option in callee.options)


def _call_object(explorer: Explorer, item: Any, arguments: Items, keywords: Items) -> Value:
    if isinstance(item, nn.Module):
        return _call_module(explorer, item, arguments, keywords)
    if not callable(item):
        return UNBOUND
    if isinstance(item, functools.partial):
        given = objects.concatenate(Items(tuple(map(Known, item.args))), arguments)
        named = objects.concatenate(objects.keywords_of(explorer, Known(item.keywords)), keywords)
        return _call_object(explorer, item.func, given, named)
    if isinstance(item, MethodType):
        owner = item.__self__
        if isinstance(owner, nn.Module) and (item.__module__ or "").startswith("torch.nn.modules."):
            if item.__name__ == "_wrapped_call_impl":
                return _call_module(explorer, owner, arguments, keywords, through_class=False)
            if result := library.call_module_method(explorer, owner, item.__name__, arguments):
                return result
        return _call_object(explorer, item.__func__, objects.concatenate(Items((Known(owner),)), arguments), keywords)
    explorer.callee = item
    if result := library.call_builtin(explorer, item, arguments, keywords):
        return result
    if isinstance(item, FunctionType):
        return _call_function(explorer, item, arguments, keywords)
    if isinstance(item, type):
        if not is_primitive(item.__module__):
            functions = [member for member in vars(item).values() if isinstance(member, FunctionType)]
            explorer.entry.names.update(*(names_in(function.__code__) for function in functions))
            explorer.entry.assigned.update(*(assigned_in(function.__code__) for function in functions))
    elif isinstance(type(item).__call__, FunctionType) and not is_primitive(type(item).__module__):
        return _call_object(explorer, item.__call__, arguments, keywords)
    explorer.lose(Known(item))  # It may hold layers, as a container's own `get` does.
    explorer.entry.calls_unread_code |= any(item is caller for caller in library.CALLERS)
    return _call_unread(explorer, Known(item), arguments, keywords)


def _call_unread(explorer: Explorer, callee: Value, arguments: Items, keywords: Items) -> Value:
    name = getattr(callee.item, "__name__", "") if isinstance(callee, Known) else ""
    return library.call_op(explorer, callee, name, arguments, keywords)


def _call_function(explorer: Explorer, function: FunctionType, arguments: Items, keywords: Items) -> Value:
    given = list(leaves(Items((arguments, keywords))))
    if is_primitive(function.__globals__.get("__name__")):
        inner = getattr(function, "__wrapped__", None)
        if inner is not None and not is_primitive(getattr(inner, "__module__", "torch")):
            return _call_object(explorer, inner, arguments, keywords)  # A decorator, such as `torch.no_grad()`.
        explorer.entry.calls_unread_code |= function.__module__.startswith("torch.") and any(map(_is_runnable, given))
        return _call_unread(explorer, Known(function), arguments, keywords)
    captured = {
        name: explorer.shared(_contents(cell))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    }
    named = objects.keywords_of(explorer, Known(function.__kwdefaults__ or {}))
    definition = Closure(function.__code__, None, tuple(map(Known, function.__defaults__ or ())), named)
    return _run(explorer, definition, function.__globals__, captured, arguments, keywords)


def _run(
    explorer: Explorer,
    function: Closure,
    namespace: dict[str, Any],
    captured: dict[str, Value],
    arguments: Items,
    keywords: Items,
) -> Value:
    code, depth = function.code, len(explorer.frames)
    variables = captured | _bind(explorer, function, arguments, keywords)
    # Modules call each other through shared code, so only a repeat within one module's call is recursion.
    repeats = sum(frame.code is code and frame.scope is explorer.scope for frame in explorer.frames)
    try:
        explorer.entry.calls += 1
        if (
            depth > _DEEPEST_CALL
            or repeats > 1
            or explorer.entry.calls > _CALLS_PER_MODULE * (len(explorer.paths) + 200)
        ):
            raise Unreadable("it calls too much")
        explorer.frames.append(Frame(explorer, code, namespace, dict(variables), function.frame, explorer.moment()))
        result = explorer.frames[-1].run()
        if history := explorer.frames.pop().history:
            explorer.happened(history)
        return result
    except Exception:  # `Unreadable`, or whatever the model's own objects raise when they are looked at.
        explorer.irregular()
        explorer.entry.names |= names_in(code)
        explorer.entry.assigned |= assigned_in(code)
        explorer.entry.calls_unread_code |= repeats == 0
        outer = [function.frame.load(name) for name in code.co_freevars] if function.frame else []
        explorer.lose(
            Items(
                (
                    *variables.values(),
                    *outer,
                    *(explorer.frames[depth].variables.values() if explorer.frames[depth:] else ()),
                )
            )
        )
        return UNKNOWN
    finally:
        del explorer.frames[depth:]


def _bind(explorer: Explorer, function: Closure, arguments: Items, keywords: Items) -> dict[str, Value]:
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
    turns = explorer.scope.turns.setdefault(id(code), {})
    activation = explorer.scope.module, explorer.scope.call, id(code), turns.setdefault(explorer.moment(), len(turns))
    for name, value in variables.items():
        if isinstance(value, Open) and value.sources and not value.fixed:
            variables[name] = replace(value, aliases=value.aliases | {(activation, name)})
    starred = iter(code.co_varnames[len(names) :])
    if code.co_flags & inspect.CO_VARARGS:
        variables[next(starred)] = Items(arguments.values[len(positional) :], arguments.rest)
    if code.co_flags & inspect.CO_VARKEYWORDS:
        extra = Items(tuple(given.values()), keywords.rest, tuple(given))
        variables[next(starred)] = explorer.allocate(extra, Place.start_of(code))
    return variables


def _call_module(
    explorer: Explorer, module: nn.Module, arguments: Items, keywords: Items, through_class: bool = True
) -> Value:
    explorer.entry.runs_layers = True
    path = explorer.paths.get(id(module))
    if path is None:
        return call(explorer, Known(module.forward), arguments, keywords)
    if through_class and type(module).__call__ is not nn.Module.__call__:
        return call(explorer, Known(module.__call__), arguments, keywords)
    before, after = user_hooks(module)
    for hook, takes_keywords in before:
        given: tuple[Value, ...] = (Known(module), arguments, *[keywords] * takes_keywords)
        if (replaced := call(explorer, Known(hook), Items(given), NO_KEYWORDS)) != NONE:
            explorer.lose(Items((replaced, arguments, keywords)))
            arguments = Items((UNKNOWN,) * len(arguments.values), arguments.rest)
    result = _forward(explorer, module, path, arguments, keywords)
    for hook, takes_keywords in after:
        given = (Known(module), arguments, *[keywords] * takes_keywords, result)
        replaced = call(explorer, Known(hook), Items(given), NO_KEYWORDS)
        result = join_all(result if option == NONE else _or(option, result) for option in options(replaced))
    return result


def _forward(explorer: Explorer, module: nn.Module, path: str, arguments: Items, keywords: Items) -> Value:
    if len(arguments.values) != 1 or keywords.values:
        explorer.facts.irregular.setdefault(path, explorer.place)
    scope = Scope(path, explorer.count(path, explorer.moment()))
    key = (path, scope.call, arguments, keywords)
    explorer.happened((path, scope.call))
    if key not in explorer.results:
        outer, explorer.scope = explorer.scope, scope
        try:
            explorer.results[key] = (
                explorer.primitive(Known("recurrent"), (arguments, keywords), place=WHOLE_LAYER)
                if is_recurrent(module)
                else call(explorer, Known(module.forward), arguments, keywords)
            )
        finally:
            explorer.scope = outer
    return explorer.results[key]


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
