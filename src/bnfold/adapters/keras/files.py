"""Loading and saving .keras, .h5 and .hdf5 files, each with the Keras that wrote it."""

import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from bnfold import limits
from bnfold.adapters.keras.calls import Tracer
from bnfold.adapters.keras.library import cause, is_stock, library_of, room_for
from bnfold.adapters.keras.screening import entries, screen
from bnfold.errors import Error, InputError

_WEIGHTS = "model.weights.h5"


def is_h5(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5")


def load(path: Path, *, trust_code: bool) -> Any:
    with _failing_as("not a whole Keras file; it may be cut short, so download or save it again"):
        is_archive = not h5py.is_hdf5(path)
        version, config = _archive_header(path) if is_archive else _h5_header(path)
        found = list(entries(config))
    limits.check("the number of layers", sum(entry.is_layer for entry in found), limits.NODES)
    library, custom = screen(found, version, trust_code=trust_code)
    verdict = "Keras cannot build the model in it; it may be damaged, or need other custom code or a newer Keras"
    with _named(path, ".keras" if is_archive else ".h5") as name, room_for(len(found)), _failing_as(verdict):
        return library.api.models.load_model(name, custom_objects=custom, compile=False, safe_mode=not trust_code)


@contextmanager
def _failing_as(verdict: str) -> Iterator[None]:
    """A damaged file can make Keras, HDF5 or the zip reader raise anything."""
    try:
        yield
    except Error:
        raise
    except RecursionError as error:
        raise InputError(f"its config is nested far deeper than bnfold's limit of {limits.NESTING_DEPTH}") from error
    except Exception as error:
        raise InputError(f"{verdict} ({cause(error)})") from error


def _archive_header(path: Path) -> tuple[str, Any]:
    with zipfile.ZipFile(path) as archive:
        limits.check(
            "the unpacked size in bytes", sum(m.file_size for m in archive.infolist()), limits.UNPACKED_ARCHIVE_BYTES
        )
        for member in ("metadata.json", "config.json"):
            limits.check(f"the size in bytes of {member}", archive.getinfo(member).file_size, limits.KERAS_CONFIG_BYTES)
        if _WEIGHTS in archive.namelist():
            with h5py.File(io.BytesIO(archive.read(_WEIGHTS)), "r") as weights:
                _check_self_contained(weights)
        return str(json.loads(archive.read("metadata.json"))["keras_version"]), json.loads(archive.read("config.json"))


def _h5_header(path: Path) -> tuple[str, Any]:
    with h5py.File(path, "r") as file:
        _check_self_contained(file)
        config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "2")
    if config is None:
        raise InputError("it holds only weights, not a model; load them into the model, then use model.save")
    return version.decode() if isinstance(version, bytes) else str(version), json.loads(config)


def _check_self_contained(file: h5py.File) -> None:
    """HDF5 can take data from any other file, which would then end up in the folded model's weights."""

    def outside(name: bytes, link: Any) -> bytes | None:
        item = file[name] if link.type == h5py.h5l.TYPE_HARD else None
        is_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_elsewhere or link.type == h5py.h5l.TYPE_EXTERNAL else None

    if name := file.id.links.visit(outside, info=True):
        raise InputError(f"it takes {name.decode()} from another file, which Keras never writes; save the model again")


@contextmanager
def _named(path: Path, suffix: str) -> Iterator[str]:
    """Keras tells formats apart by their suffix, in lower case."""
    if path.suffix.replace(".hdf5", ".h5") == suffix:
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"model{suffix}")
        link.symlink_to(path.absolute())
        yield str(link)


def save(model: Any, path: Path) -> None:
    library = library_of(model)
    calls = list(Tracer(library).model(model).walk())
    if is_h5(path) and (ops := [call for call in calls if not isinstance(call.layer, library.api.layers.Layer)]):
        raise InputError(f"an .h5 file cannot hold the bare op {ops[0].name}; save the model as .keras")
    written = path.with_suffix(".h5" if is_h5(path) else ".keras")
    try:
        with room_for(4 * len(calls)):
            if is_h5(path):
                # HDF5 crashes the process if one of its own writes fails, as on a full disk.
                image = io.BytesIO()
                with h5py.File(image, "w") as file:
                    library.save_h5(model, file)
                written.write_bytes(image.getbuffer())
            else:
                model.save(str(written))
            if any(call.parts for call in calls):
                # A class that builds its own parts would bring back batch norms for which there are no weights.
                classes = {type(layer) for layer in model._flatten_layers() if not is_stock(type(layer))}
                custom = {library.api.saving.get_registered_name(cls): cls for cls in classes}
                library.api.models.load_model(str(written), custom_objects=custom, compile=False, safe_mode=False)
    except OSError:
        raise
    except Exception as error:
        raise InputError(f"Keras cannot save {model.name} so that it loads again: {cause(error)}") from error
    written.rename(path)
