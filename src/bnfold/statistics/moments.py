"""Per-channel mean and variance that merge exactly, whatever the batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bnfold.graph import Array

_BLOCK = 1 << 16
"""Elements widened to float64 at a time: few enough to stay in the cache."""


@dataclass(frozen=True, eq=False)
class Moments:
    """Centred and in float64, since `E[x²] - E[x]²` cancels when the mean is far from zero."""

    count: int
    mean: Array
    squares: Array
    """The sum of squared distances from the mean."""

    @classmethod
    def none(cls, channels: int) -> Moments:
        return cls(0, np.zeros(channels), np.zeros(channels))

    @classmethod
    def of(cls, values: Array, axis: int) -> Moments:
        """Over every axis but that of the channels."""
        axis %= values.ndim
        channels, inner = values.shape[axis], math.prod(values.shape[axis + 1 :])
        if not values.size:
            return cls.none(channels)
        rows = values.reshape(-1, channels, inner)
        step = max(1, _BLOCK // (channels * inner))
        with np.errstate(invalid="ignore", over="ignore"):
            return merged(cls._of_block(rows[start : start + step]) for start in range(0, len(rows), step))

    @classmethod
    def _of_block(cls, rows: Array) -> Moments:
        block = np.array(rows.swapaxes(0, 1), np.float64, order="C").reshape(rows.shape[1], -1)
        mean = np.einsum("cn->c", block) / block.shape[1]
        block -= mean[:, None]
        return cls(block.shape[1], mean, np.vecdot(block, block))

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of values together (Chan, Golub and LeVeque's update)."""
        count = self.count + other.count
        share = other.count / max(count, 1)
        gap = other.mean - self.mean
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap * gap * (self.count * share))

    @property
    def variance(self) -> Array:
        """Unbiased; zero for a single value."""
        return self.squares / max(self.count - 1, 1)


def merged(parts: Iterable[Moments]) -> Moments:
    return reduce(Moments.merge, parts)
