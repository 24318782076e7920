"""A linear op's weights with the scales that it has absorbed so far, applied to the kernel only once, at the end."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnfold.graph import Array, Linear
from bnfold.plan.precision import precision

_BLOCK = 1 << 18  # Elements handled at a time, so that float64 copies stay small and in cache.


@dataclass(frozen=True, eq=False)
class Weights:
    op: Linear
    bias: Array | None
    in_scale: Array | None = None
    """`(groups, in)`"""
    out_scale: Array | None = None
    """`(groups, out)`"""
    flushed: Array | None = None
    """`(groups, out)`: the output channels whose denormal weights become zero."""

    @property
    def in_channels(self) -> int:
        return self.op.kernel.shape[0] * self.op.kernel.shape[2]

    @property
    def out_channels(self) -> int:
        return self.op.kernel.shape[0] * self.op.kernel.shape[1]

    def with_input(self, scale: Array) -> Weights:
        """The weights that give, on `x`, what these give on `scale * x`."""
        if (scale == 1).all():
            return self
        return replace(self, in_scale=self._times(self.in_scale, scale))

    def with_output(self, scale: Array, shift: Array) -> Weights:
        """The weights that give `scale * y + shift` where these give `y`."""
        bias = self.bias * scale + shift if self.bias is not None else shift if shift.any() else None
        if (scale == 1).all():
            return replace(self, bias=bias) if shift.any() else self
        return replace(self, bias=bias, out_scale=self._times(self.out_scale, scale))

    def with_flush(self, flushed: Array) -> Weights:
        weights = replace(self, flushed=flushed)
        vars(weights)["peaks"] = self.peaks  # Still true, and costly to find again.
        return weights

    def differs_from(self, original: Weights) -> bool:
        """Its kernel does."""
        return self.identity != original.identity

    @property
    def identity(self) -> Hashable:
        """Equal for weights whose kernels are."""
        parts = (self.in_scale, self.out_scale, self.flushed)
        return self.op.kernel.key, *(None if part is None else part.tobytes() for part in parts)

    def _times(self, old: Array | None, scale: Array) -> Array:
        scale = scale.reshape(self.op.kernel.shape[0], -1)
        return scale if old is None else old * scale

    def response(self, constant: Array) -> Array:
        """What a constant input adds to each output channel."""
        kernel = self.op.kernel.load()
        total = np.einsum(
            kernel, range(kernel.ndim), self._times(self.in_scale, constant), (0, 2), (0, 1), dtype=np.float64
        )
        return (total if self.out_scale is None else total * self.out_scale).ravel()

    @cached_property
    def peaks(self) -> Array:
        """The largest weight of each output channel, `(groups, out)`."""
        peaks = np.empty(self.op.kernel.shape[:2])
        for rows, block in self._blocks(self.op.kernel.load()):
            sizes = np.abs(block if self.in_scale is None else block * _over_taps(self.in_scale[:, None], block))
            peaks[:, rows] = sizes.max(axis=tuple(range(2, block.ndim)), initial=0)
        return peaks if self.out_scale is None else peaks * np.abs(self.out_scale)

    def input_peaks(self) -> Array:
        """The largest weight on each input channel, `(groups, in)`."""
        kernel = self.exact()
        return np.abs(kernel).max(axis=(1, *range(3, kernel.ndim)))

    def exact(self) -> Array:
        """The new kernel in float64."""
        kernel = self.op.kernel.load()
        return kernel * self._factor(slice(None), kernel)

    def stored(self) -> Array:
        """The new kernel, computed in float64 and cast once."""
        kernel = self.op.kernel.load()
        result = np.empty_like(kernel, dtype=self.op.kernel.dtype)
        smallest = precision(self.op.kernel.dtype).smallest
        for rows, block in self._blocks(kernel):
            target = result[:, rows]
            with np.errstate(under="ignore"):
                np.multiply(block, self._factor(rows, block), out=target, dtype=np.float64, casting="unsafe")
            if self.flushed is not None and (denormal := np.abs(target) < smallest).any():
                target[denormal & _over_taps(self.flushed[:, rows, None], block)] = 0
        return result

    def _factor(self, rows: slice, block: Array) -> Array:
        factor = np.ones((1, 1, 1)) if self.out_scale is None else self.out_scale[:, rows, None]
        return _over_taps(factor if self.in_scale is None else factor * self.in_scale[:, None], block)

    @staticmethod
    def _blocks(kernel: Array) -> Iterator[tuple[slice, Array]]:
        # At least a cache line of rows, for kernels stored with the output axis last.
        step = max(16, _BLOCK * kernel.shape[1] // max(1, kernel.size))
        for start in range(0, kernel.shape[1], step):
            rows = slice(start, start + step)
            yield rows, kernel[:, rows]


def _over_taps(array: Array, kernel: Array) -> Array:
    return array.reshape(array.shape + (1,) * (kernel.ndim - 3))
