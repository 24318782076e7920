"""From flags and files to the API's arguments."""

import importlib
import json
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bnfold import files, limits
from bnfold.errors import Error, InputError, naming
from bnfold.graph import Array

_NPY = b"\x93NUMPY"
_ZIP = b"PK"
_PICKLES = "it holds pickled objects, which can run code and are never loaded; save plain arrays with numpy.save"


def request(shapes: Sequence[str] | None, feeds: Sequence[str] | None, outputs: Sequence[str] | None) -> dict[str, Any]:
    """The keywords of every call that runs a model."""
    return {
        "shape": _by_name("--shape", shapes, _shape),
        "feed": _by_name("--feed", feeds, _constant),
        "outputs": tuple(outputs or ()),
    }


def load_models(paths: Sequence[Path], imports: Sequence[str] | None, trust_code: bool) -> list[Any]:
    for path in paths:
        files.framework_at(path)  # A mistyped second path should not wait for the first model to load.
    for module in imports or ():
        _import(module)
    return [files.read(path, trust_code, detached=True) for path in paths]


def load_arrays(path: Path) -> Array | tuple[Array, ...] | dict[str, Array]:
    """An .npy as an array; an .npz as a dict by input name, or as a tuple if its arrays were saved without names."""
    files.check_input(path)
    with naming(path):
        with path.open("rb") as file:
            start = file.read(len(_NPY))
        if not start.startswith((_NPY, _ZIP)):
            raise InputError(_PICKLES if start[0] == 0x80 else "not an .npy or .npz file; write it with numpy.save")
        try:
            return _numeric(np.load(path, mmap_mode="r")) if start == _NPY else _unpack(path)
        except Error:
            raise
        except MemoryError as error:
            raise InputError(f"there is not enough memory for it ({error})") from error
        except Exception as error:  # A damaged header or archive fails in NumPy, zipfile, zlib or the parser.
            pickled = "allow_pickle" in str(error) or "Python objects" in str(error)
            raise InputError(_PICKLES if pickled else f"the file is truncated or damaged ({error})") from error


def _unpack(path: Path) -> tuple[Array, ...] | dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check("its unpacked size in bytes", unpacked, limits.UNPACKED_ARCHIVE_BYTES)
    with np.load(path) as archive:
        arrays = {name: _numeric(archive[name]) for name in archive.files}
    if not arrays:
        raise InputError("it holds no arrays")
    return tuple(arrays.values()) if list(arrays) == [f"arr_{n}" for n in range(len(arrays))] else arrays


def _numeric(value: Any) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufcSU":
        raise InputError("it holds something other than plain arrays of numbers or strings")
    return np.asarray(value)


def _by_name(flag: str, given: Sequence[str] | None, parse: Callable[[str, str], Any]) -> dict[str, Any]:
    values = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if name in values:
            raise InputError(f"{flag} {text}: that input was already given")
        try:
            values[name] = parse(name, value.strip())
        except ValueError as error:
            raise InputError(f"{flag} {text}: {error}") from error
    return values


def _shape(_: str, text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,xX]\s*", text.strip("()[], "))
    if not all(size.isdecimal() for size in sizes):
        raise ValueError("give whole sizes, as in NAME=1,3,224,224 or 1x3x224x224")
    return tuple(map(int, sizes))


def _constant(name: str, text: str) -> Any:
    if not name:
        raise ValueError("give NAME=VALUE, as in is_training=false")
    if text.lower().endswith(".npy"):
        return load_arrays(Path(text))
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, lambda text: np.array(json.loads(text if text.startswith("[") else f"[{text}]"))):
        try:
            value = parse(text)
        except ValueError, RecursionError:
            continue
        if text and np.asarray(value).dtype.kind in "biuf":
            return value
    raise ValueError("the value must be true, false, a number, a list of numbers or an .npy file")


def _import(module: str) -> None:
    folder, name = Path(), module
    if module.endswith(".py"):
        files.check_input(Path(module))
        folder, name = Path(module).parent, Path(module).stem
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"--import {module}: {type(error).__name__}: {error}") from error
