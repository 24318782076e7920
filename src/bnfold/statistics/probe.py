"""A trial run on a few rows: may they be regrouped, may they run in step, and what memory does a run take?"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from bnfold.statistics.batches import Batch, Packing, join
from bnfold.statistics.calibrator import Calibrator
from bnfold.statistics.moments import Moments

ROWS, _LARGE_ROWS = 5, 3
"""Odd, so that the halves differ in size. Fewer are taken if each is costly, though some models cannot run on one."""
_LARGE_ROW_BYTES = 1 << 16
_LIVE_TENSORS = 4
"""A run is taken to hold this many tensors the size of its largest."""
_INPUT_COPIES = 2
_OTHER_ROUNDING, _SAME_ROUNDING = 0.02, 1e-6


def measure(calibrator: Calibrator, runs: Iterable[Sequence[Batch]]) -> tuple[dict[str, Moments], int]:
    """The input of each batch norm that runs, over all its calls, in the order of running; and the largest tensor."""
    moments: dict[str, Moments] = {}

    def add(name: str, part: Moments) -> None:
        moments[name] = moments[name].merge(part) if name in moments else part

    largest = max((calibrator.run(batches, add) for batches in runs), default=0)
    return moments, largest


def probe(calibrator: Calibrator, head: Sequence[Batch]) -> Packing:
    """`head` is the first few batches. Rows count as samples only if two halves give the moments of the whole."""
    layout = head[0].layout
    alike = [batch.take(slice(ROWS)) for batch in head if layout is not None and batch.layout == layout]
    if sum(batch.rows for batch in alike) > 1:
        is_large = alike[0].nbytes > _LARGE_ROW_BYTES * alike[0].rows
        trial = join(alike).take(slice(_LARGE_ROWS if is_large else ROWS))
        halves = [trial.take(slice(trial.rows // 2)), trial.take(slice(trial.rows // 2, None))]
        # Any error may mean only that the model takes no other batch size. One that means more will recur below.
        with suppress(Exception):
            whole, largest = measure(calibrator, [[trial]])
            if _runs_in_step(calibrator, halves, whole):
                return _packing(True, True, trial, largest)
            apart, _ = measure(calibrator, [[half] for half in halves])
            if _agree(whole, apart, _OTHER_ROUNDING):
                return _packing(True, calibrator.staged or _runs_in_step(calibrator, halves, apart), trial, largest)
    pair = head[:2]
    apart, largest = measure(calibrator, [[batch] for batch in pair])
    in_step = calibrator.staged or _runs_in_step(calibrator, pair, apart)
    return _packing(False, in_step, max(pair, key=lambda batch: batch.nbytes), largest)


def _runs_in_step(calibrator: Calibrator, pair: Sequence[Batch], expected: dict[str, Moments]) -> bool:
    first, last = (batch.take(slice(1)) if batch.layout else batch for batch in (pair[0], pair[-1]))
    if first.context == last.context and all(map(np.array_equal, first.arrays, last.arrays, strict=False)):
        return False  # Equal batches would not show that they were mixed.
    with suppress(Exception):
        return _agree(measure(calibrator, [pair])[0], expected, _SAME_ROUNDING)
    return False


def _agree(first: dict[str, Moments], second: dict[str, Moments], tolerance: float) -> bool:
    def alike(one: Moments, other: Moments) -> bool:
        size = np.sqrt(one.variance.max()) + abs(one.mean).max()
        gap = max(abs(one.mean - other.mean).max(), abs(np.sqrt(one.variance) - np.sqrt(other.variance)).max())
        # Stale statistics can make a deep layer overflow, which says nothing either way.
        return one.count == other.count and not gap > tolerance * size

    return first.keys() == second.keys() and all(alike(first[name], second[name]) for name in first)


def _packing(by_row: bool, in_step: bool, batch: Batch, largest: int) -> Packing:
    return Packing(by_row, in_step, batch.nbytes, _INPUT_COPIES * batch.nbytes + _LIVE_TENSORS * largest)
