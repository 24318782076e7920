"""Model files: which adapter a path belongs to, and the checks that hold for every format."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from bnfold import progress
from bnfold.adapters import adapter, framework_of
from bnfold.adapters.protocol import LFS_POINTER
from bnfold.errors import Error, InputError, naming
from bnfold.staging import check_destination, staged

_SUFFIXES = {
    "onnx": (".onnx",),
    "keras": (".keras", ".h5", ".hdf5"),
    "tensorflow": (".pb", ".pbtxt"),
    "torch": (".pt", ".pth"),
}
_OUTPUTS = {
    "onnx": "an ONNX model is saved as .onnx",
    "keras": "a Keras model is saved as .keras, .h5 or .hdf5",
    "tensorflow": "a TensorFlow model is saved as .pb, .pbtxt or a SavedModel folder",
    "torch": "a PyTorch model is saved by torch.save or torch.export",
}
_OTHER_FORMATS = (".tflite", ".ort", ".safetensors", ".pt2", ".ckpt", ".json", ".html", ".npy", ".npz", ".zip")
_CHECKPOINT_FILE = re.compile(r"checkpoint|.+\.(meta|index|data-\d+-of-\d+)", re.IGNORECASE)
_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}
_SAVED_MODEL_PARTS = _SAVED_MODEL_FILES | {"variables", "assets", "assets.extra", "fingerprint.pb", "keras_metadata.pb"}
_UNZIPPED_KERAS = {"config.json", "model.weights.h5"}
_TORCH_ADVICE = """a PyTorch file is a pickle, which can run code and needs the model's classes, so fold it in Python:

    model = ...  # Build your model and load its weights.
    folded, report = bnfold.fold(model.eval(), example)
    torch.save(folded, "folded.pt")"""


def load(path: str | os.PathLike[str], trust_code: bool = False) -> Any:
    """Read a model file or folder. One that carries code of its own is refused unless `trust_code` is set."""
    return read(Path(path), trust_code, detached=False)


def read(path: Path, trust_code: bool, *, detached: bool) -> Any:
    """If `detached`, ONNX weights stay out of the ModelProto, which would copy each on the way in and out."""
    with naming(path), _failing_as("cannot be read"):
        framework = framework_at(path)
        progress.step(f"Reading {path.name}")
        if detached and framework == "onnx":
            return cast(Any, adapter(framework)).load_detached(path)
        return adapter(framework).load(path, trust_code=trust_code)


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model whole or not at all, in the format that the suffix names. A model already there is replaced."""
    path = Path(path)
    framework = framework_of(model)
    check_output(framework, path)
    progress.step(f"Writing {path.name}")
    with naming(path), _failing_as("cannot be written"), staged(path) as draft:
        adapter(framework).save(model, draft)


def framework_at(path: Path) -> str:
    """The framework of the model at `path`, found without importing it."""
    with naming(path):
        if path.is_dir():
            parts = sorted(path.iterdir())
            if {part.name for part in parts} >= _UNZIPPED_KERAS:
                raise InputError("this is an unzipped Keras model; load it with Keras, and save it as one .keras file")
            others = [part for part in parts if _framework_by_suffix(part) in ("onnx", "keras")]
            if others and not any(map(_is_tensorflow_part, parts)):
                raise InputError(f"this is a folder; give the model's own file, such as {others[0]}")
            _check_tensorflow_parts([*parts, *path.glob("variables/*")])
            return "tensorflow"
        if not path.exists() and any(Path(f"{path}{suffix}").is_file() for suffix in (".meta", ".index")):
            _check_tensorflow_parts([part for part in path.parent.iterdir() if part.stem == path.name])
            return "tensorflow"
        framework = "tensorflow" if _CHECKPOINT_FILE.fullmatch(path.name) else _framework_by_suffix(path)
        if framework == "torch":
            raise InputError(_TORCH_ADVICE)
        check_input(path)
        if framework is None:
            raise InputError(
                "not a model format that bnfold reads; give a .onnx, .keras, .h5, .hdf5, .pb or .pbtxt file, "
                "a SavedModel folder or a TensorFlow checkpoint, or fold a PyTorch model in Python"
            )
        return framework


def check_input(path: Path) -> None:
    """Refuse a file that cannot hold data of any format."""
    with naming(path):
        if not path.exists():
            raise InputError("no such file or folder")
        if not path.is_file():
            raise InputError("not a regular file")
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if not start:
            raise InputError("the file is empty; download or export it again")
        if start == LFS_POINTER:
            raise InputError("this is a Git LFS pointer, not the data; run git lfs pull in its repository")


def check_output(framework: str, path: Path) -> None:
    """Refuse a path that a model of this framework cannot, or must not, be saved to."""
    with naming(path):
        named = _framework_by_suffix(path)
        is_folder = framework == "tensorflow" and named is None and path.suffix.lower() not in _OTHER_FORMATS
        if framework == "torch" or (named != framework and not is_folder):
            raise InputError(f"the output format does not match the model: {_OUTPUTS[framework]}")
        if path.name.lower() in _SAVED_MODEL_FILES:
            raise InputError("a SavedModel is written as a whole; give its folder as the output")
        check_destination(path, folder=is_folder)
        if path.is_dir():
            names = {entry.name for entry in path.iterdir()}
            if foreign := sorted(names - _SAVED_MODEL_PARTS if names & _SAVED_MODEL_FILES else names):
                raise InputError(
                    f"this folder holds {foreign[0]}, which is no part of a SavedModel, so it is never replaced; "
                    "choose a new folder"
                )


@contextmanager
def _failing_as(verdict: str) -> Iterator[None]:
    """Each framework has its own exceptions for a damaged file or a full disk."""
    try:
        yield
    except Error, OSError:
        raise
    except Exception as error:
        raise InputError(f"{verdict}: {str(error).strip() or type(error).__name__}") from error


def _framework_by_suffix(path: Path) -> str | None:
    return next((name for name, suffixes in _SUFFIXES.items() if path.suffix.lower() in suffixes), None)


def _is_tensorflow_part(part: Path) -> bool:
    return part.name in _SAVED_MODEL_FILES or bool(_CHECKPOINT_FILE.fullmatch(part.name))


def _check_tensorflow_parts(parts: list[Path]) -> None:
    for part in parts:
        # A model with no variables has an empty data file.
        if _is_tensorflow_part(part) and part.is_file() and part.stat().st_size:
            check_input(part)
