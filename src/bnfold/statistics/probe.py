"""A trial run on a few rows: may they be regrouped, and what memory does a run take?"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from bnfold.statistics.batches import Batch, Packing, join
from bnfold.statistics.calibrator import Calibrator
from bnfold.statistics.moments import Moments

ROWS = 4
_LIVE_TENSORS = 4
"""A run is taken to hold this many tensors the size of its largest."""
_INPUT_COPIES = 2
_AGREEMENT = 0.02


def measure(calibrator: Calibrator, batches: Iterable[Batch]) -> tuple[dict[str, Moments], int]:
    """The input of each batch norm that runs, over all its calls, in the order of running; and the largest tensor."""
    moments: dict[str, Moments] = {}

    def add(name: str, part: Moments) -> None:
        moments[name] = moments[name].merge(part) if name in moments else part

    largest = max((calibrator.run([batch], add) for batch in batches), default=0)
    return moments, largest


def probe(calibrator: Calibrator, head: Sequence[Batch]) -> Packing:
    """`head` is the first few batches. Rows count as samples only if two halves give the moments of the whole."""
    layout = head[0].layout
    alike = [batch.take(slice(ROWS)) for batch in head if layout is not None and batch.layout == layout]
    if sum(batch.rows for batch in alike) > 1:
        trial = join(alike).take(slice(ROWS))
        halves = [trial.take(slice(trial.rows // 2)), trial.take(slice(trial.rows // 2, None))]
        try:
            (whole, largest), (parts, _) = measure(calibrator, [trial]), measure(calibrator, halves)
        except Exception:
            # Any error may mean only that the model takes no other batch size. One that does not will recur below.
            pass
        else:
            if whole.keys() == parts.keys() and all(_agree(whole[name], parts[name]) for name in whole):
                return _packing(True, trial, largest)
    return _packing(False, head[0], measure(calibrator, head[:1])[1])


def _agree(whole: Moments, parts: Moments) -> bool:
    size = np.sqrt(whole.variance.max()) + abs(whole.mean).max()
    gap = max(abs(whole.mean - parts.mean).max(), abs(np.sqrt(whole.variance) - np.sqrt(parts.variance)).max())
    # Stale statistics can make a deep layer overflow, which says nothing either way.
    return whole.count == parts.count and not gap > _AGREEMENT * size


def _packing(by_row: bool, batch: Batch, largest: int) -> Packing:
    return Packing(by_row, batch.nbytes, _INPUT_COPIES * batch.nbytes + _LIVE_TENSORS * largest)
