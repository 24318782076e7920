"""Convs, dense layers and the input side of recurrent layers, in the graph's one view of a kernel."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bnfold.adapters.torch.arrays import FLOATS, to_array, to_float64, to_tensor
from bnfold.graph import Array, Kernel, Linear, NewBias, Window

CONV = "input weight bias stride padding dilation groups"
TRANSPOSED = "input weight bias stride padding output_padding groups dilation"


@dataclass(frozen=True, eq=False)
class Weighted:
    """The arguments of a linear op."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    settings: dict[str, Any]
    transposed: bool = False

    @property
    def groups(self) -> int:
        return self.settings.get("groups", 1)

    @property
    def channels(self) -> tuple[int, int]:
        """In and out."""
        first, second = self.weight.shape[0], self.weight.shape[1] * self.groups
        return (first, second) if self.transposed else (second, first)

    def view(self) -> Array:
        grouped = to_array(self.weight).reshape(self.groups, -1, *self.weight.shape[1:])
        return grouped.swapaxes(1, 2) if self.transposed else grouped

    def stored(self, kernel: Array) -> torch.Tensor:
        """A kernel in the graph's view, laid out like the weight."""
        grouped = kernel.swapaxes(1, 2) if self.transposed else kernel
        weight = to_tensor(grouped.reshape(self.weight.shape), self.weight.device)
        return weight if weight.stride() == self.weight.stride() else torch.empty_like(self.weight).copy_(weight)

    def linear(self, rank: int, key: Hashable, new_bias: NewBias, *, merges: bool) -> Linear:
        inputs, outputs = (count // self.groups for count in self.channels)
        taps = tuple(self.weight.shape[2:])
        kernel = Kernel(key, (self.groups, outputs, inputs, *taps), FLOATS[self.weight.dtype], self.view)
        bias = None if self.bias is None else to_float64(self.bias)
        if not taps:
            return Linear(kernel, bias, (rank - 1,), (rank - 1,), new_bias=new_bias)
        if self.transposed:
            return Linear(kernel, bias, (1,), (1,), "is transposed", new_bias=new_bias)
        window = self.window()
        border = "pads with zeros" if any(map(any, window.pads)) else None
        return Linear(kernel, bias, (1,), (1,), border, window if merges else None, new_bias)

    def window(self) -> Window:
        taps = tuple(self.weight.shape[2:])
        strides, dilations = (per_axis(self.settings.get(name, 1), len(taps)) for name in ("stride", "dilation"))
        padding = self.settings.get("padding", 0)
        if padding == "same":
            totals = [dilation * (size - 1) for dilation, size in zip(dilations, taps, strict=True)]
        else:
            totals = [2 * width for width in per_axis(0 if padding == "valid" else padding, len(taps))]
        return Window(strides, dilations, tuple((total // 2, total - total // 2) for total in totals))

    def stock_layer(self, **more: Any) -> nn.Module:
        """A layer without weights that makes this call."""
        taps = tuple(self.weight.shape[2:])
        if not taps:
            return nn.Linear(*self.channels, device="meta")
        kind = getattr(nn, f"Conv{'Transpose' * self.transposed}{len(taps)}d")
        return kind(*self.channels, taps, device="meta", **self.settings | more)


def per_axis(setting: Any, count: int) -> tuple[int, ...]:
    sizes = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return sizes * count if len(sizes) == 1 else sizes


def is_plain(tensor: Any) -> bool:
    """A dense float tensor, and no subclass with arithmetic of its own."""
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.dtype in FLOATS and tensor.layout == torch.strided


def weighted(given: dict[str, Any], rank: int, *, transposed: bool = False) -> Weighted | None:
    weight, bias = given.get("weight"), given.get("bias")
    if weight is None or not is_plain(weight) or not (bias is None or (is_plain(bias) and bias.ndim == 1)):
        return None
    # A conv on an unbatched input has its channels on another axis, and a vector as a weight drops them.
    if weight.ndim not in (2, max(rank, 2)) or not weight.numel():
        return None
    settings = {name: setting for name, setting in given.items() if name not in ("input", "weight", "bias")}
    found = Weighted(weight, bias, settings, transposed)
    return found if bias is None or len(bias) == found.channels[1] else None
