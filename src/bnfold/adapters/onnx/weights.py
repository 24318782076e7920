"""Tensor data kept outside the model's message, so that the message is cheap to copy and never nears 2 GB.

A stub is a tensor marked as external. Its location names a data file or, after a "#", something in memory.
"""

import copy
import functools
import itertools
import math
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from bnfold.adapters.onnx.protos import all_tensors
from bnfold.errors import InputError
from bnfold.graph import Array

FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

_HEAVY_ELEMENTS = 256
_numbers = itertools.count()


@dataclass(frozen=True)
class ExternalModel:
    """A model with external data, which is mapped from its files and not loaded. `bnfold.save` writes both."""

    proto: ModelProto = field(repr=False)
    data: Mapping[str, Array] = field(repr=False)
    """The bytes at each location that the tensors of `proto` name."""
    in_one_file: bool = False
    """Its data came from the model's own file, and is saved inside it again."""

    def to_proto(self) -> ModelProto:
        """A plain ModelProto that holds all its weights."""
        whole, weights = copy.deepcopy(self.proto), Weights(dict(self.data))
        for stub in stubs(whole):
            weights.embed(stub)
        return whole


@dataclass(frozen=True)
class Weights:
    sources: MutableMapping[str, TensorProto | Array] = field(default_factory=dict)
    """For each location, bytes or a tensor of the user's model."""

    def detach(self, source: TensorProto, target: TensorProto) -> None:
        """Copy a tensor, leaving heavy data where it is."""
        if _can_detach(source):
            self._stub(target, source, source.data_type, tuple(source.dims), described_like=source)
        else:
            target.CopyFrom(source)

    def store(self, array: Array, target: TensorProto) -> None:
        """Give a tensor a new value, without copying it."""
        old = TensorProto()
        old.CopyFrom(target)
        target.Clear()
        self._stub(target, _bytes_of(array), helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, old)

    def adopt(self, raw: Array, tensor: TensorProto) -> None:
        """Give a tensor the raw data that was read apart from it. Data that does not fit goes inside, as it came."""
        if _can_detach(tensor) and raw.size == byte_count(tensor):
            self._place(raw, tensor)
        else:
            tensor.raw_data = raw.tobytes()

    def _place(self, source: TensorProto | Array, stub: TensorProto) -> None:
        location = f"#{next(_numbers)}"
        self.sources[location] = source
        point(stub, location=location)

    def _stub(
        self,
        target: TensorProto,
        source: TensorProto | Array,
        data_type: int,
        dims: tuple[int, ...],
        described_like: TensorProto,
    ) -> None:
        target.MergeFrom(TensorProto(data_type=data_type, dims=dims, metadata_props=described_like.metadata_props))
        for text in ("name", "doc_string"):
            if described_like.HasField(text) and isinstance(value := getattr(described_like, text), str):
                setattr(target, text, value)
        self._place(source, target)

    def source(self, stub: TensorProto) -> TensorProto | Array:
        entries = where(stub)
        source = self.sources.get(entries.get("location", ""))
        if source is None:
            raise InputError(
                f"the data of tensor {stub.name!r} is in a file that was not loaded; open the model with "
                "bnfold.load(path)"
            )
        if isinstance(source, TensorProto):
            return source
        start = int(entries.get("offset", 0))
        return source[start : start + byte_count(stub)]

    def array(self, tensor: TensorProto) -> Array:
        source = self.source(tensor) if is_stub(tensor) else tensor
        try:
            if isinstance(source, TensorProto):
                return numpy_helper.to_array(source)
            if _bits(tensor) < 8:
                return numpy_helper.to_array(_holding(tensor, source))
            array = source.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tuple(tensor.dims))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the data of tensor {tensor.name!r} is damaged ({error}); export it again") from error
        return np.require(array, requirements="A")

    def raw(self, stub: TensorProto) -> Array:
        """A stub's bytes, as a data file would hold them."""
        source = self.source(stub)
        if not isinstance(source, TensorProto):
            return source
        return np.frombuffer(source.raw_data or numpy_helper.from_array(self.array(stub)).raw_data, np.uint8)

    def embed(self, stub: TensorProto) -> None:
        """Put a stub's data back into it."""
        source, name = self.source(stub), stub.name
        if isinstance(source, TensorProto):
            stub.CopyFrom(source)
            if name and stub.name != name:
                stub.name = name
        else:
            stub.ClearField("external_data")
            stub.ClearField("data_location")
            stub.raw_data = source.tobytes()


def is_stub(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def is_heavy(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) >= _HEAVY_ELEMENTS


def _can_detach(tensor: TensorProto) -> bool:
    return is_heavy(tensor) and not is_stub(tensor) and tensor.data_type != TensorProto.STRING


def stubs(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if is_stub(tensor)]


def where(stub: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in stub.external_data}


def point(stub: TensorProto, **entries: object) -> None:
    """Say where a tensor's data is."""
    stub.data_location = TensorProto.EXTERNAL
    del stub.external_data[:]
    for key, value in entries.items():
        stub.external_data.add(key=key, value=str(value))


def byte_count(tensor: TensorProto) -> int:
    return (math.prod(tensor.dims) * _bits(tensor) + 7) // 8


def _bits(tensor: TensorProto) -> int:
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise InputError(f"tensor {tensor.name!r} has the unknown data type {tensor.data_type}; upgrade onnx")
    return _bits_of_type(tensor.data_type)


@functools.cache
def _bits_of_type(data_type: int) -> int:
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    # Types such as int4 and float6_e2m3fn take a byte each in NumPy, but are packed in a file.
    packed = re.match(r"u?(?:int|float)([246])(?:_|$)", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _holding(stub: TensorProto, data: Array) -> TensorProto:
    return TensorProto(data_type=stub.data_type, dims=stub.dims, raw_data=data.tobytes())
