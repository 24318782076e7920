"""What both the recorder and the explorer must know of stock layers, ops and hooks."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
"""Pre-hooks that only recompute a weight."""

TENSOR_QUERIES = frozenset(("size", "dim", "ndimension", "numel", "is_floating_point", "is_contiguous", "__len__"))
"""Methods that tell nothing of a tensor's values."""
SHAPED_LIKE = frozenset(("view_as", "reshape_as", "expand_as", "type_as"))
"""Methods that read no values from their argument."""

type Hooks = list[tuple[Callable[..., Any], bool]]


def is_recurrent(module: nn.Module) -> bool:
    """Such a layer is taken as one op."""
    return getattr(module.forward, "__func__", None) in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)


def user_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """The hooks that run before and after `forward`, each with whether it takes the keywords."""
    before = (*all_modules._global_forward_pre_hooks.items(), *module._forward_pre_hooks.items())
    after = (*all_modules._global_forward_hooks.items(), *module._forward_hooks.items())
    with_keywords = {*module._forward_hooks_with_kwargs, *all_modules._global_forward_hooks_with_kwargs}
    return (
        [
            (hook, key in module._forward_pre_hooks_with_kwargs)
            for key, hook in before
            if not isinstance(hook, WEIGHT_HOOKS)
        ],
        [(hook, key in with_keywords) for key, hook in after],
    )
