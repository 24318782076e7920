"""A block as a TorchScript trace that oneDNN Graph has compiled, for one shape of input."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from bnfold.adapters.torch.isolation import tensors_of

GLOBAL_HOOKS = (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks)
LAYOUT = torch.channels_last
_TABLES = ("__dict__", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class Trace:
    """It has the block's weights and settings baked in, so it holds only while none of them has changed."""

    def __init__(self, block: nn.Module, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> None:
        self._function, self._shape, self._strides = function, x.shape, x.stride()
        tables = [*GLOBAL_HOOKS, *(getattr(module, name) for module in block.modules() for name in _TABLES)]
        self._empty, self._filled = [table for table in tables if not table], [table for table in tables if table]
        self._contents = list(map(dict, self._filled))
        self._tensors = list(tensors_of(block))
        self._states = self._tensor_states()

    def _tensor_states(self) -> list[tuple[int, int]]:
        return [(tensor._version, tensor.data_ptr()) for tensor in self._tensors]

    def holds_for(self, x: torch.Tensor) -> bool:
        if x.shape != self._shape or any(self._empty):
            return False
        try:
            return self._filled == self._contents and self._tensor_states() == self._states
        except (RuntimeError, ValueError):  # Only an array that was replaced is compared by value, and it refuses.
            return False

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._function(x if x.stride() == self._strides else x.clone(memory_format=LAYOUT))
