"""Reading and writing a model's file in pieces, as protobuf copies every weight that goes in or out of a message.

A message is a run of fields. Each has a key of its number and wire type, then a value, or a size and that many bytes.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from bnfold.adapters.onnx.protos import copy_fields
from bnfold.adapters.onnx.weights import Weights, is_stub
from bnfold.graph import Array

_DETACHED_FROM_BYTES = 1 << 16
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def read(path: Path) -> tuple[ModelProto, list[tuple[TensorProto, Array]]]:
    """A model whose large initializers lack their raw data, and each of those with its data."""
    model, detached = ModelProto(), []
    with path.open("rb") as file:
        for graph_end in _large_fields(file, path.stat().st_size, model, ModelProto.GRAPH_FIELD_NUMBER):
            for tensor_end in _large_fields(file, graph_end, model.graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                tensor = model.graph.initializer.add()
                for end in _large_fields(file, tensor_end, tensor, TensorProto.RAW_DATA_FIELD_NUMBER):
                    detached.append((tensor, np.fromfile(file, np.uint8, end - file.tell())))
    return model, detached


def _large_fields(file: BinaryIO, end: int, message: Message, number: int) -> Iterator[int]:
    """Parse up to `end` into a message, but leave each large field of this number to the caller, and give its end."""
    while (start := file.tell()) < end:
        found, kind = divmod(_varint(file), 8)
        if kind == _VARINT:
            _varint(file)
        size = _varint(file) if kind == _SIZED else _FIXED_BYTES.get(kind, 0)
        if (stop := file.tell() + size) > end:
            raise DecodeError("a field runs past its message")
        if found == number and size >= _DETACHED_FROM_BYTES:
            yield stop
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def _varint(file: BinaryIO) -> int:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError("a number has no end")


def write(model: ModelProto, path: Path, weights: Weights | None = None) -> None:
    """With `weights`, the main graph's stubs are written with their data inside."""
    head, rest = ModelProto(), GraphProto()
    copy_fields(model, head, skip=["graph"])
    copy_fields(model.graph, rest, skip=["node", "initializer"])
    fields = [_field(GraphProto.NODE_FIELD_NUMBER, [node]) for node in model.graph.node]
    for tensor in model.graph.initializer:
        parts = _filled(tensor, weights) if weights and is_stub(tensor) else [tensor]
        fields.append(_field(GraphProto.INITIALIZER_FIELD_NUMBER, parts))
    total = rest.ByteSize() + sum(size for size, _ in fields)
    with path.open("wb") as file:
        file.writelines([head.SerializeToString(), _header(ModelProto.GRAPH_FIELD_NUMBER, total)])
        for _, parts in fields:
            file.writelines(part.SerializeToString() if isinstance(part, Message) else part for part in parts)
        file.write(rest.SerializeToString())


_Part = NodeProto | TensorProto | bytes | memoryview


def _filled(stub: TensorProto, weights: Weights) -> list[_Part]:
    tensor, data = TensorProto(), weights.raw(stub).data
    copy_fields(stub, tensor, skip=["data_location", "external_data"])
    return [tensor, _header(TensorProto.RAW_DATA_FIELD_NUMBER, len(data)), data]


def _field(number: int, parts: list[_Part]) -> tuple[int, list[_Part]]:
    """The size and the parts of a field that holds these."""
    size = sum(part.ByteSize() if isinstance(part, Message) else len(part) for part in parts)
    header = _header(number, size)
    return len(header) + size, [header, *parts]


def _header(number: int, size: int) -> bytes:
    header = bytearray([number << 3 | _SIZED])
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])
