"""Fitting one epsilon to a model's outputs, in few runs of the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bnfold.graph import Array, Statistics

COMMON = (1e-5, 1e-3)
"""The defaults of PyTorch and ONNX, and of Keras."""
_GRID = (*COMMON, 1e-4, 1e-6, 1e-2, 1e-8, 1e-1, 1e-12)
_STEPS = 12
_ALIGNED = 0.3


@dataclass(frozen=True)
class Fit:
    epsilon: float
    error: float


def with_epsilon(stored: Statistics, epsilon: float) -> Statistics:
    """Statistics that act as these would under another epsilon. Changing gamma loses no digits; the variance would."""
    with np.errstate(all="ignore"):
        factor = np.sqrt((stored.variance + stored.epsilon) / (stored.variance + epsilon))
    return replace(stored, gamma=stored.gamma * factor)


def fit_epsilon(gaps: Callable[[float], Array], rounding: float) -> Fit:
    """The value with the fewest digits among those that bring `gaps` nearest to zero, as far as `rounding` can tell."""
    tried: dict[float, Array] = {}

    def error(epsilon: float) -> float:
        tried[epsilon] = gaps(epsilon)
        return float(np.nan_to_num(abs(tried[epsilon]).max(), nan=np.inf, posinf=np.inf))

    def best() -> float:
        return min(tried, key=lambda epsilon: np.nan_to_num(tried[epsilon] @ tried[epsilon], nan=np.inf))

    for epsilon in _GRID:
        if (found := error(epsilon)) <= 2 * rounding:
            return Fit(epsilon, found)
    for _ in range(_STEPS):
        if (guess := _next(tried, best())) is None:
            break
        error(guess)
    epsilon = best()
    least = error(epsilon)
    for digits in range(4):
        short = float(f"{epsilon:.{digits}e}")
        if (found := error(short)) <= max(1.2 * least, 2 * rounding):
            return Fit(short, found)
    return Fit(epsilon, least)


def _next(tried: dict[float, Array], best: float) -> float | None:
    """A secant step of least squares, or None if the gap that is left does not lie along what epsilon moves."""
    here = tried[best]
    others = [epsilon for epsilon in tried if epsilon != best and tried[epsilon].shape == here.shape]
    for other in sorted(others, key=lambda epsilon: abs(math.log(epsilon / best)))[:2]:
        change = tried[other] - here
        if abs(change @ here) > _ALIGNED * np.linalg.norm(change) * np.linalg.norm(here):
            step = best - (other - best) * (change @ here) / (change @ change)
            epsilon = float(np.clip(step, best / 10, best * 10))
            if epsilon not in tried:
                return epsilon
    return None
