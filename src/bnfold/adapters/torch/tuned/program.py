"""What stands in for a block's `forward` in a packed model. The block keeps its class, layers and `state_dict`."""

import copy
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

_GLOBAL_HOOKS = (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks)


class Step(NamedTuple):
    function: Callable[..., torch.Tensor]
    inputs: tuple[int, ...]
    """Positions among the results so far, with the block's argument at 0."""
    dead: tuple[int, ...] = ()
    """The results that no later step reads."""


@dataclass(eq=False)
class Program:
    """The block's ops, fused. Any call but the plain one of inference goes to the block's own `forward`."""

    block: nn.Module
    steps: Sequence[Step]
    """A stored model may have none, and then runs the block's own code."""
    _lengths: Sequence[tuple[nn.Module, int]] = ()

    def __post_init__(self) -> None:
        self._layers = [
            (parent, name, layer, len(layer._forward_hooks), len(layer._forward_pre_hooks))
            for parent in self.block.modules()
            for name, layer in parent._modules.items()
            if layer is not None
        ]
        lists = (module for module in self.block.modules() if isinstance(module, Sized))
        self._lengths = [(module, len(module._modules)) for module in lists]

    def _is_current(self) -> bool:
        """The steps pass most layers by, so they would miss a new hook or a layer that was swapped or added."""
        for parent, name, layer, after, before in self._layers:
            if len(layer._forward_hooks) != after or len(layer._forward_pre_hooks) != before:
                return False
            if parent._modules.get(name) is not layer:
                return False
        has_grown = any(len(module._modules) != length for module, length in self._lengths)
        return not (has_grown or self.block.training or any(_GLOBAL_HOOKS))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = not keywords and len(arguments) == 1 and _is_plain(arguments[0])
        if not (is_plain and self.steps and self._is_current()):
            return type(self.block).forward(self.block, *arguments, **keywords)
        results: list[Any] = [arguments[0]]
        for function, inputs, dead in self.steps:
            results.append(function(*[results[index] for index in inputs]))
            for index in dead:
                results[index] = None
        return results[-1]


def without_programs(model: nn.Module) -> nn.Module:
    """A copy that runs its own code, for TorchScript to read."""
    plain = copy.deepcopy(model)
    del plain.__prepare_scriptable__
    for module in plain.modules():
        if isinstance(module.forward, Program):
            del module.forward
    return plain


def _is_plain(x: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and x.dtype is torch.float32
        and x.is_cpu
        and x.dim() == 4
        and not (x.requires_grad or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


@dataclass(eq=False)
class Applied:
    """A function of tensors, with its other arguments fixed."""

    function: Callable[..., torch.Tensor]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors, *self.arguments, **self.keywords)


class Activation(NamedTuple):
    """As oneDNN names it."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


@dataclass(eq=False)
class PackedConv:
    """`activation(conv(x) + other)` in one kernel. It packs the layer's weight again whenever that has changed."""

    layer: nn.Conv2d
    geometry: tuple[Any, ...]
    """Padding, strides, dilations and groups."""
    activation: Activation
    overwrites: bool = False
    """Nothing else sees `other`, so the result may take its memory."""
    _packed: tuple[Any, ...] = field(default=(None, 0, None), repr=False)

    def __call__(self, x: torch.Tensor, other: torch.Tensor | None = None) -> torch.Tensor:
        parameters = self.layer._parameters
        weight, bias = parameters["weight"], parameters["bias"]
        assert weight is not None
        source, state, packed = self._packed
        current = 0 if weight.is_inference() else weight._version, weight.data_ptr()
        if source is not weight or state != current:
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight.detach(), *self.geometry, list(x.shape))
            self._packed = weight, current, packed
        if other is None:
            return torch.ops.mkldnn._convolution_pointwise.default(x, packed, bias, *self.geometry, *self.activation)
        name, scalars, algorithm = self.activation
        tail = (packed, bias, *self.geometry, "add", None, None if name == "none" else name, scalars, algorithm)
        try:
            if self.overwrites:
                return torch.ops.mkldnn._convolution_pointwise_.binary(other, x, *tail)
            return torch.ops.mkldnn._convolution_pointwise.binary(x, other, *tail)
        except RuntimeError:  # At these sizes the add broadcasts, which oneDNN refuses before it writes.
            total = (
                nn.functional.conv2d(x, weight, bias, self.geometry[1], self.geometry[0], *self.geometry[2:]) + other
            )
            return total if name == "none" else total.relu_()

    def __getstate__(self) -> dict[str, Any]:
        """A packed weight can be neither copied nor pickled."""
        return vars(self) | {"_packed": (None, 0, None)}
