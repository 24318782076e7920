"""Timing contenders against an original, in one interleaved run."""

import sys

import numpy as np

from bnfold.measure.timing import race, timing

BATCHES = (1, 8)
SECONDS_EACH = 0.6
CEILING = "ceiling"


def prepared(makers):
    """Each maker's result, or None for a tool that fails on this model."""
    results = {}
    for name, make in makers.items():
        try:
            results[name] = make()
        except Exception as error:  # A peer's failure is a result.
            print(f"{name} failed: {error!r:.300}", file=sys.stderr)
            results[name] = None
    return results


def contest(original, calls):
    """Each call's speed-up; "fails" or "wrong" for one that gives no result or another. A call returns one array."""
    expected = np.asarray(original())
    results = prepared({name: call or (lambda: None) for name, call in calls.items()})
    outcome = {}
    for name, result in results.items():
        if result is None:
            outcome[name] = "fails"
        elif name != CEILING and not np.abs(np.asarray(result) - expected).max() <= 1e-2 * np.abs(expected).max():
            outcome[name] = "wrong"
    timed = [name for name in calls if name not in outcome]
    times = race([original, *(calls[name] for name in timed)], SECONDS_EACH * (len(timed) + 1))
    outcome |= {name: timing(times[:, 0], times[:, column]).speedup for column, name in enumerate(timed, 1)}
    return {"ms": float(np.median(times[:, 0]) * 1e3), "speedups": {name: outcome[name] for name in calls}}
