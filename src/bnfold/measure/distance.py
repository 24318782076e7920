"""A tensor's value in one run, and how far it is from its value in another."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold.graph import Array
from bnfold.measure.samples import is_float, resolution

_KEPT_ELEMENTS = 1 << 14  # Of each inner tensor, spread evenly over its channels and positions.
_MASKED = -5e3  # Masks use -1e4 and below for minus infinity.


@dataclass(frozen=True)
class Value:
    shape: tuple[int, ...]
    elements: Array

    @classmethod
    def whole(cls, array: Array) -> Value:
        return cls(array.shape, array.reshape(-1))

    @classmethod
    def thinned(cls, array: Array) -> Value:
        stride = max(1, array.size // max(_KEPT_ELEMENTS, 8 * max(array.shape[1:], default=1)))
        while math.gcd(stride, array.size) > 1:
            stride -= 1
        return cls(array.shape, array.reshape(-1)[::stride].copy())


def distance(expected: Value, actual: Value | None) -> float:
    """The largest difference over the largest size; for exact types, the share of elements that differ."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    first, second = expected.elements, actual.elements
    if not first.size:
        return 0.0
    if not (is_float(first.dtype) or first.dtype.kind == "c"):
        return float(np.mean(first != second))
    wide = _wide(first, second)
    first, second = first.astype(wide, copy=False), second.astype(wide, copy=False)
    size = np.abs(first).max()
    if not np.isfinite(size):
        # Infinities, as in a mask, must match.
        finite = np.isfinite(first)
        if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
            return math.nan
        first, second = first[finite], second[finite]
        size = np.abs(first).max(initial=0)
    if size > -_MASKED and first.dtype.kind == "f" and (masked := first < _MASKED).any():
        # A mask's large constant would hide any fault in the values that it leaves.
        left = np.abs(first[~masked]).max(initial=0)
        if 0 < 100 * float(left) < -float(first[masked].max()):
            parts = [_share(first[masked], second[masked], size), _share(first[~masked], second[~masked], left)]
            return float(np.max(parts))
    return _share(first, second, size)


def _wide(*arrays: Array) -> np.dtype[Any]:
    return np.result_type(np.float32, *(array.dtype for array in arrays if array.dtype.itemsize > 2))


def _share(first: Array, second: Array, size: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.abs(first - second).max(initial=0)) / _floored(size, first.dtype)


def _floored(size: float, dtype: np.dtype[Any]) -> float:
    """Denormals have fewer digits, and some kernels flush them."""
    return max(float(size), float(np.finfo(dtype).smallest_normal / np.finfo(dtype).eps))


def saturation_step(expected: Value, actual: Value) -> float:
    """Some sigmoids are computed as a difference from 1, so that small values come in steps of 1's last bit."""
    step = resolution(expected.elements.dtype) / 4
    if not step or expected.shape != actual.shape:
        return 0.0
    first, second = (part.elements.astype(np.float64) for part in (expected, actual))
    if not all(np.isfinite(part).all() and not np.fmod(part, step).any() for part in (first, second)):
        return 0.0
    return step / _floored(np.abs(first).max(), _wide(expected.elements, actual.elements))
