"""The few small modules that a folded model may hold. All of them script, compile and export to stock ops."""

# TorchScript reads the annotations here, and infers those that are missing.
# mypy: allow-untyped-defs, disable-error-code="arg-type"

import warnings
from collections import OrderedDict
from typing import Any, Self

import torch
from torch import nn


def _check_rank(x: torch.Tensor, rank: int) -> None:
    torch._assert(x.dim() == rank, "bnfold folded a batch norm here for inputs of another rank")


class Folded(nn.Module):
    """Stands where a batch norm was, and hands on its input.

    It holds an empty buffer under one of the batch norm's names. PyTorch refuses a size mismatch even when it loads
    non-strictly, so a folded `state_dict` cannot pass for one of the original architecture, nor the reverse.
    """

    contiguous = False

    def __init__(self, rank: int = 0, copies: bool = False, contiguous: bool = False) -> None:
        """`rank`, unless 0, is the only one for which the fold holds."""
        super().__init__()
        self.rank, self.copies, self.contiguous, self.training = rank, copies, contiguous, False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.hand_on(x)

    def hand_on(self, x: torch.Tensor) -> torch.Tensor:
        if self.training:
            raise RuntimeError("bnfold folded this model's batch norms away: call eval(), or train the original")
        if self.rank:
            _check_rank(x, self.rank)
        x = x.contiguous() if self.contiguous else x
        return x.clone() if self.copies else x

    def train(self, mode: bool = True) -> Self:
        if mode:
            warnings.warn("bnfold folded this model's batch norms away, so it runs only in eval mode", stacklevel=1)
        return super().train(mode)


class FoldedThen(Folded, nn.Sequential):
    """Stands where a batch norm was that went on to call other layers, such as an activation."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.hand_on(x)
        for layer in self:
            x = layer(x)
        return x


class Chain(nn.Sequential):
    """Stands for a block whose branches were merged, or for a layer whose old weights are still read elsewhere."""

    def __init__(self, layers: OrderedDict[str, nn.Module]) -> None:
        super().__init__(layers)
        self.training = False


class Merged(nn.Module):
    """Stands for a branch that was merged into another, and adds nothing to their sum."""

    rank = 0

    def __init__(self, zero: torch.Tensor | int, rank: int = 0) -> None:
        super().__init__()
        self.zero, self.rank, self.training = zero, rank, False

    def forward(self, x: Any):  # TorchScript infers the type of the result from `zero`.
        if isinstance(x, torch.Tensor) and self.rank and x.dim():  # Else it is the zero of an earlier layer.
            _check_rank(x, self.rank)
        return self.zero


class Clamp(nn.Module):
    """A ReLU with a bound for each channel, on one side or on both."""

    def __init__(self, low: torch.Tensor | None, high: torch.Tensor | None, inplace: bool) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.inplace, self.training = inplace, False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        low, high = self.low, self.high
        if low is not None:
            x = x.clamp_min_(low.to(x.dtype)) if self.inplace else x.clamp_min(low.to(x.dtype))
            return x if high is None else x.clamp_max_(high.to(x.dtype))
        if high is not None:
            return x.clamp_max_(high.to(x.dtype)) if self.inplace else x.clamp_max(high.to(x.dtype))
        return x if self.inplace else x.clone()
