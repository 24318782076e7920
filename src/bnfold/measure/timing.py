"""Timing calls against each other, interleaved so that a drifting machine slows all alike."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from bnfold.graph import Array
from bnfold.measure.results import Timing

_WARM_UP_CALLS = 3
_SHORTEST_TURN = 2e-3  # Seconds. Quicker calls are repeated, so that the clock's own cost does not count.
_FEWEST_ROUNDS = 9


def race(calls: Sequence[Callable[[], object]], seconds: float = 2.0) -> Array:
    """Seconds per call, `(rounds, calls)`. Each round runs every call, in a new order."""
    warm = [[_time(call, 1) for _ in range(_WARM_UP_CALLS)][-1] for call in calls]
    repeats = math.ceil(_SHORTEST_TURN / max(min(warm), 1e-7))
    rng = np.random.default_rng(0)
    rounds: list[Array] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        times = np.empty(len(calls))
        for index in rng.permutation(len(calls)):
            times[index] = _time(calls[index], repeats)
        rounds.append(times)
    return np.array(rounds)


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def timing(original: Array, candidate: Array) -> Timing:
    """From two columns of `race`. The interval is the sign test's, which assumes nothing of the distribution."""
    ratios = np.sort(original / candidate)
    outside = max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))))
    interval = float(ratios[outside]), float(ratios[-1 - outside])
    return Timing(
        float(np.median(original)), float(np.median(candidate)), float(np.median(ratios)), interval, len(ratios)
    )
