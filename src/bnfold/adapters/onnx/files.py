"""Reading and writing .onnx files and their external data."""

import copy
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto

from bnfold.adapters.onnx import wire
from bnfold.adapters.onnx.flatten import flatten
from bnfold.adapters.onnx.protos import all_tensors
from bnfold.adapters.onnx.weights import ExternalModel, Weights, byte_count, is_stub, point, stubs, where
from bnfold.adapters.protocol import LFS_POINTER
from bnfold.errors import InputError
from bnfold.graph import Array

_PROTOBUF_BYTES = 2**31 - 1
_GRAPH_BYTES = 256 << 20
"""Room left beside the weights for everything else in a file."""
_MAPPED_FROM_BYTES = 16 << 20
"""Smaller files are read: each mapping holds a file descriptor, and some models have a file for every tensor."""
_ALIGNMENT = 64


def load(path: Path, *, trust_code: bool) -> ModelProto | ExternalModel:
    with _parsing(path):
        model = ModelProto.FromString(_contents(path).data)
    data = _external_data(model, path)
    return ExternalModel(model, data) if data else model


def load_detached(path: Path) -> ExternalModel:
    """For a caller that needs no ModelProto: large weights stay in arrays, which are then never copied."""
    with _parsing(path):
        model, detached = wire.read(path)
    data = _external_data(model, path)
    in_one_file = not data
    for tensor, raw in detached:
        Weights(data).adopt(raw, tensor)
    return ExternalModel(model, data, in_one_file)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    if path.stat().st_size > _PROTOBUF_BYTES:
        raise InputError(f"{path} is above 2 GB, which no ONNX file can be; export it with external data")
    try:
        yield
    except DecodeError as error:
        raise InputError(
            f"{path} is truncated, nested too deeply or not an ONNX model; download or export it again"
        ) from error


def _external_data(model: ModelProto, path: Path) -> dict[str, Array]:
    if not model.graph.output or not (model.opset_import or model.ir_version < 3):
        raise InputError(f"{path} is truncated or not an ONNX model; download or export it again")
    data: dict[str, Array] = {}
    for stub in stubs(model):
        entries = where(stub)
        location = entries.get("location", "")
        if location not in data:
            data[location] = _data_file(path, location)
        offset, size = str(entries.get("offset", 0)), byte_count(stub)
        if not offset.isdecimal() or size < 0 or int(offset) + size > data[location].size:
            raise InputError(
                f"{path}: its data file {location!r} is too short to hold {stub.name!r}; download or export both again"
            )
    return data


def _data_file(model: Path, location: str) -> Array:
    if not isinstance(location, str) or not location or "\0" in location:
        raise InputError(f"{model} names no usable file for its external data; export it again")
    file = model.parent / location
    # A model that is itself a link, as in a download cache, may have its data linked into the same place.
    folders = (model.parent.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(Path(os.path.realpath(file)).is_relative_to(f) for f in folders):
        raise InputError(
            f"{model} has external data at {location!r}, outside its folder; export it again with the data beside it"
        )
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise InputError(f"{model} has external data in {location!r}, which is missing; put that file beside it")
    data = _contents(file)
    if data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
        raise InputError(f"{model}: its data file {location!r} is a Git LFS pointer; run git lfs pull")
    return data


def _contents(file: Path) -> Array:
    if file.stat().st_size < _MAPPED_FROM_BYTES:
        return np.fromfile(file, np.uint8)
    return np.asarray(np.memmap(file, np.uint8, "r"))


def save(model: Any, path: Path) -> None:
    if isinstance(model, ExternalModel):
        write = _save_filled if model.in_one_file and _fits_one_file(model.proto) else _save_external
        write(copy.deepcopy(model.proto), Weights(dict(model.data)), path)
    elif isinstance(model, ModelProto) and _fits_one_file(model):
        _save_filled(model, Weights(), path)
    else:
        flat = flatten(model)
        _save_external(flat.restored(), flat.weights, path)


def _fits_one_file(model: ModelProto) -> bool:
    return sum(byte_count(tensor) for tensor in all_tensors(model)) < _PROTOBUF_BYTES - _GRAPH_BYTES


def _save_filled(model: ModelProto, weights: Weights, path: Path) -> None:
    # The main graph's initializers come first, and are written straight from their arrays.
    for tensor in islice(all_tensors(model), len(model.graph.initializer), None):
        if is_stub(tensor):
            weights.embed(tensor)
    wire.write(model, path, weights)


def _save_external(model: ModelProto, weights: Weights, path: Path) -> None:
    """The data file's name holds its digest, so it never replaces different data that another model needs."""
    external = stubs(model)
    places, digest, unnamed = [], hashlib.sha256(), path.with_name(f"{path.name}.data")
    with unnamed.open("wb") as file:
        for stub in external:
            data = weights.raw(stub)
            for part in (bytes(-file.tell() % _ALIGNMENT), data.data):
                digest.update(part)
                file.write(part)
            places.append((file.tell() - data.size, data.size))
    name = f"{path.stem}.{digest.hexdigest()[:16]}.data"
    unnamed.rename(path.with_name(name))
    for stub, (offset, length) in zip(external, places, strict=True):
        point(stub, location=name, offset=offset, length=length)
    wire.write(model, path)
