"""Fold batch norms into neighbouring weights, prove the result equal, and show the time saved."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bnfold.errors import CannotRun, Error, InputError, VerificationError

if TYPE_CHECKING:
    from bnfold.api import bench, fold, inspect, verify
    from bnfold.epsilon import find_epsilon
    from bnfold.files import load, save
    from bnfold.recalibration import recalibrate

__all__ = [
    "CannotRun",
    "Error",
    "InputError",
    "VerificationError",
    "bench",
    "find_epsilon",
    "fold",
    "inspect",
    "load",
    "recalibrate",
    "save",
    "verify",
]

# Imported on first use, so that `import bnfold` and `bnfold --help` load not even NumPy.
_HOMES = {
    "bench": "api",
    "fold": "api",
    "inspect": "api",
    "verify": "api",
    "load": "files",
    "save": "files",
    "recalibrate": "recalibration",
    "find_epsilon": "epsilon",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
