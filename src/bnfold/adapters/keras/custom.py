"""What can be known of the user's own classes: which act as a stock layer, and which let their parts be replaced."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from bnfold.adapters.keras.library import is_stock, package_of

_SETUP = frozenset({"__init__", "get_config", "from_config"})
_HARMLESS = _SETUP | {"__dict__", "__weakref__"}
_INSIDES = frozenset({"layers", "get_layer", "operations", "submodules"})


def stock_class(layer: Any) -> type | None:
    """The stock class that this layer behaves as at inference, if it does."""
    cls: type = type(layer)
    stock = _stock_class(cls)
    patched = stock and any(name in vars(layer) for name in ("call", "convolution_op"))
    return None if patched else stock


@cache
def _stock_class(cls: type) -> type | None:
    stock = next(base for base in cls.__mro__ if is_stock(base))
    for base in cls.__mro__[: cls.__mro__.index(stock)]:
        if vars(base).get("inference_is_native") is True and "call" in vars(base):
            continue
        behaviour = (name for name, value in vars(base).items() if callable(value) or hasattr(value, "__get__"))
        if any(name not in _HARMLESS and hasattr(stock, name) for name in behaviour):
            return None
    return stock


def kind_of(layer: Any) -> str:
    """The name of the layer's stock class, or "" if its behaviour is its own."""
    stock = stock_class(layer)
    return stock.__name__ if stock else ""


def has_own_call(model: Any) -> bool:
    return not (is_stock(type(model).call) and is_stock(type(model).__call__)) or "call" in vars(model)


def why_parts_are_fixed(owner: Any) -> str | None:
    """Why a model inside this layer cannot be swapped for one that only gives the same outputs at inference."""
    held = {name for name, value in attributes(owner).items() if hasattr(value, "get_layer")}
    for name, value in vars(owner).items():
        # A copy of the owner would share the function, which would go on calling the original's parts.
        cells = value.__closure__ if inspect.isfunction(value) and name != "build" and not is_stock(value) else None
        if any(hasattr(cell.cell_contents, "_flatten_layers") for cell in cells or ()):
            return f"{type(owner).__name__}.{name} is a closure that may call it"
    for name, code in _methods(type(owner)):
        where = f"{type(owner).__name__}.{name}"
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or before.opname == "LOAD_GLOBAL":
                continue
            if step.argval in _INSIDES or (before.argval in held and "weight" in step.argval):
                return f"{where} reaches into it, through .{step.argval}"
        names_training = any(isinstance(value, tuple) and "training" in value for value in code.co_consts)
        if name != "train_step" and names_training and any(value is True for value in code.co_consts):
            return f"{where} may call it with training=True"
    return None


def attributes(layer: Any) -> dict[str, Any]:
    # On the torch back end, sub-layers are kept apart from other attributes.
    return {**vars(layer), **vars(layer).get("_modules", {})}


def _methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    """The code that the user's classes can run once built, inner functions included."""
    for base in cls.__mro__:
        if is_stock(base) or package_of(base) in ("tensorflow", "torch"):
            continue
        for name, member in vars(base).items():
            function = inspect.unwrap(getattr(member, "fget", member))
            pending = [function.__code__] if inspect.isfunction(function) else []
            while pending:
                code = pending.pop()
                pending += [value for value in code.co_consts if isinstance(value, CodeType)]
                if code is not function.__code__ or name not in {*_SETUP, "build"}:
                    yield name, code
