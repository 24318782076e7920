"""TensorFlow graphs: frozen, or with the variables of a checkpoint, a SavedModel or a Session."""

from pathlib import Path
from typing import Any

from bnfold.adapters.protocol import Request
from bnfold.adapters.tensorflow import files
from bnfold.adapters.tensorflow.freeze import freeze
from bnfold.adapters.tensorflow.model import Model, as_model
from bnfold.adapters.tensorflow.subject import TensorFlowSubject
from bnfold.graph import Edits

__all__ = ["Model", "load", "open_model", "save"]


def open_model(model: Any, request: Request) -> TensorFlowSubject:
    opened = as_model(model)
    return TensorFlowSubject(model, opened, freeze(opened, request), request)


def load(path: Path, *, trust_code: bool) -> Any:
    return files.load(path)


def save(model: Any, path: Path) -> None:
    """A model that still has variables is frozen first, and one with no signature gets one if it needs it."""
    saved = as_model(model)
    if saved.variables or not (saved.signatures or files.is_frozen(path)):
        subject = open_model(saved, Request())
        subject.read(())
        saved = subject.write(Edits()).model
    (files.save_frozen if files.is_frozen(path) else files.save_folder)(saved, path)
