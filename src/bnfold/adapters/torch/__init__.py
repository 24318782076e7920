"""PyTorch: record real calls, prove from the bytecode what other calls can do, and return a copy of the same class."""

from pathlib import Path
from typing import Any

from bnfold.adapters.protocol import Request, Subject
from bnfold.adapters.torch.subject import open_module
from bnfold.errors import InputError

_RECIPE = """
    model = ...  # build the module and load its weights
    folded, report = bnfold.fold(model, example)
    torch.save(folded, "folded.pt")"""


def open_model(model: Any, request: Request) -> Subject:
    return open_module(model, request)


def load(path: Path, *, trust_code: bool) -> Any:
    raise InputError(f"{path} is not opened, as loading a PyTorch file can run any code. In Python:{_RECIPE}")


def save(model: Any, path: Path) -> None:
    raise InputError(f"a PyTorch module is saved by PyTorch itself:{_RECIPE}")
