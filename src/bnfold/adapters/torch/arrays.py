"""Tensors as NumPy arrays and back, and the nested structures that hold them."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from bnfold.adapters.protocol import Sample
from bnfold.graph import Array

FLOATS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float64: np.dtype(np.float64),
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
}


def to_array(tensor: torch.Tensor) -> Array:
    """A view, if the tensor is on the CPU."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_float64(value: torch.Tensor | float) -> Array:
    return np.array(to_array(value) if isinstance(value, torch.Tensor) else value, np.float64)


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """A view, if the device is the CPU."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


@dataclass(frozen=True)
class Arguments:
    """An example, less the values of its tensors."""

    structure: pytree.TreeSpec
    leaves: list[Any]
    tensors: dict[str, tuple[int, torch.device]]
    """By name, each tensor's position among the leaves, and its device."""


def to_sample(example: Any, model: nn.Module) -> Sample:
    """A tuple holds positional arguments and a dict keywords, unless `forward` takes the dict itself."""
    call: tuple[tuple[Any, ...], dict[str, Any]] = (example if isinstance(example, tuple) else (example,), {})
    if isinstance(example, Mapping) and _takes_keywords(model, example):
        call = ((), dict(example))
    found, structure = pytree.tree_flatten_with_path(call)
    weight = next((tensor for tensor in model.parameters() if tensor.dtype in FLOATS), torch.empty(0))
    leaves, arrays, tensors = [], {}, {}
    for position, (path, leaf) in enumerate(found):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiubV":
            leaf = to_tensor(leaf.copy(), weight.device)
            leaf = leaf.to(weight.dtype) if leaf.is_floating_point() else leaf
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            name = "input" + pytree.keystr(path[1:])
            arrays[name], tensors[name] = to_array(leaf), (position, leaf.device)
        leaves.append(leaf)
    return Sample(arrays, Arguments(structure, leaves, tensors))


def _takes_keywords(model: nn.Module, example: Mapping[Any, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**example)
    except TypeError:
        return False
    return True


def to_call(sample: Sample) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fresh arguments, as a model may change them in place."""
    context: Arguments = sample.context
    tensors = {
        position: to_tensor(np.array(sample.arrays[name]), device)
        for name, (position, device) in context.tensors.items()
    }
    leaves = [
        tensors[position] if position in tensors else leaf if callable(leaf) else copy.deepcopy(leaf)
        for position, leaf in enumerate(context.leaves)
    ]
    return pytree.tree_unflatten(leaves, context.structure)


def named_results(result: Any) -> Iterator[tuple[str, torch.Tensor | Array | float]]:
    """Every tensor, array and number in what a model returned, in order."""
    pending, seen = [("output", result)], {}
    while pending:
        name, item = pending.pop()
        if isinstance(item, torch.Tensor | np.ndarray | np.number | int | float):
            yield name, item  # type: ignore[misc]
        elif id(item) not in seen and not callable(item) and not inspect.ismodule(item):
            seen[id(item)] = item
            pending += [(f"{name}.{key}", part) for key, part in _parts(item)][::-1]


def _parts(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if is_dataclass(item):
        return [(field.name, getattr(item, field.name)) for field in fields(item)]
    return list(getattr(item, "__dict__", {}).items())
