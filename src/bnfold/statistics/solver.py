"""Finding the statistics that each batch norm's input has when the model runs with those same statistics.

A *sweep* runs all of a sample in step, and sets each batch norm as the sample reaches it. If the sample is all of the
data, that is the answer. If not, a *pass* measures all of the data, and the next sweep sets each layer to

    what the pass measured + how far the sample has moved since, as the layers before it changed.

The error left is the product of the sample's error and that movement, so it falls fast. A layer whose predecessors
have stopped moving gets just what the pass measured, so a pass for each level of depth is always enough.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from bnfold.errors import InputError
from bnfold.graph import Array
from bnfold.statistics import lockstep, probe
from bnfold.statistics.batches import Batch, Packing, Reservoir
from bnfold.statistics.calibrator import Calibrator, Stored
from bnfold.statistics.moments import Moments
from bnfold.statistics.source import Source

type Watch = Callable[[str, int, int | None], None]
"""Told the current step, how much of it is done, and of how much if that is known."""

EXACT, STREAMED = 1e-4, 1e-2
"""The residuals that are promised. The work goes on to half of them, as other runtimes round otherwise."""
HELD_SHARE = 0.25
"""Of the memory budget, what may hold the data itself. The rest is for running the sample."""
_MOST_PASSES, _SPARE_PASSES = 20, 30
"""The limit for a streamed result. An exact one gets a pass for each layer, and spare ones for layers that repeat."""
_PATIENCE = 3
_PIECE_BYTES = 64 << 20
"""Larger batches run slower, as each of their tensors needs fresh pages from the system."""


@dataclass(frozen=True)
class Solution:
    statistics: Mapping[str, Stored]
    measured: Mapping[str, Moments]
    """The inputs of the batch norms that ran, over all of the data, under `statistics`."""
    samples: int
    passes: int
    """Runs of the model over all of the data."""
    converged: bool
    cut_short: bool = False
    """It stopped at the limit for a streamed result."""


@dataclass(frozen=True)
class _Sweep:
    statistics: dict[str, Stored]
    seen: dict[str, Moments]
    """The sample at each batch norm's first call."""
    repeated: set[str]


class Solver:
    """One recalibration of the batch norms in `names`. It leaves the calibrator holding any statistics."""

    def __init__(self, calibrator: Calibrator, names: Sequence[str], source: Source, memory: int, watch: Watch) -> None:
        self._calibrator, self._source, self._watch = calibrator, source, watch
        self._budget = memory * (1 - HELD_SHARE)
        self._piece = min(self._budget / 4, _PIECE_BYTES)
        self._start = {name: _runnable(calibrator.norms[name]) for name in names}

    def solve(self, exact: bool) -> Solution:
        self._store(self._start)
        packing, sample, whole = self._draw()
        samples = sum(self._calibrator.gather(self._source.rows))
        target = EXACT if exact or whole else STREAMED
        most = (len(sample) if self._calibrator.staged else lockstep.MOST_BATCHES) if packing.in_step else 1
        if len(sample) > most:
            shuffled = [sample[index] for index in np.random.default_rng(0).permutation(len(sample))]
            sample, whole = sorted(shuffled, key=lambda batch: -batch.rows)[:most], False
        sweep = self._sweep(sample, _Sweep(self._start, {}, set()), {})
        if whole and not sweep.repeated:
            # That was the resulting model's own run over all of the data.
            return Solution(sweep.statistics, sweep.seen, samples, 1, True)

        best, settled, idle, damping = (np.inf, sweep, sweep.seen), 0, 0, 1.0
        limit = _MOST_PASSES if target == STREAMED else len(self._start) + _SPARE_PASSES
        for passes in range(1, limit + 1):
            measured = self._pass(packing, passes)
            excess = [_excess(sweep.statistics[name], moments, target) for name, moments in measured.items()]
            worst, front = max(excess, default=0.0), next((at for at, value in enumerate(excess) if value > 1), 0)
            # Data that changes between readings, or a layer that feeds itself, may never settle.
            idle = 0 if worst < 0.9 * best[0] or front > settled else idle + 1
            settled, best = max(settled, front), min((worst, sweep, measured), best, key=lambda entry: entry[0])
            if worst <= 1 or idle == _PATIENCE or passes == limit:
                break
            damping /= 2 if idle else 1
            sweep = self._sweep(sample, sweep, measured, damping)
        cut_short = target == STREAMED and passes == limit
        return Solution(best[1].statistics, best[2], samples, passes + whole, best[0] <= 2, cut_short)

    def _draw(self) -> tuple[Packing, list[Batch], bool]:
        """Read the data once. Gives a sample from every process, and whether it is all of the data."""
        stream = self._watched("Reading the data", self._source.first(), None)
        head: list[Batch] = []

        def try_out() -> Packing | None:
            for batch in islice(stream, probe.ROWS):
                head.append(batch)
                if len(head) > 1 and batch.rows >= probe.ROWS:
                    break
            return probe.probe(self._calibrator, head) if head else None

        packings = [packing for packing in self._together(try_out) if packing]
        if not packings:
            raise InputError("the data is empty: if it is an iterator, it may have been used up already")
        packing = min(packings, key=lambda packing: packing.by_row)
        packing = replace(packing, in_step=all(packing.in_step for packing in packings))
        reservoir = Reservoir(packing, self._budget)

        def fill() -> float:
            for batch in packing.regroup(chain(head, stream), self._piece):
                reservoir.offer(batch)
            return reservoir.offered

        if (offered := sum(self._together(fill))) > self._budget:
            reservoir.shrink(self._budget * reservoir.offered / offered)
        drawn = self._calibrator.gather((reservoir.batches, reservoir.share == 1))
        pooled = chain.from_iterable(batches for batches, _ in drawn)
        piece = max(self._piece, self._budget * 3 / lockstep.MOST_BATCHES) if packing.in_step else np.inf
        sample = list(packing.regroup(pooled, piece))
        return packing, sample, all(whole for _, whole in drawn)

    def _sweep(self, sample: list[Batch], last: _Sweep, measured: dict[str, Moments], damping: float = 1) -> _Sweep:
        new = _Sweep(dict(last.statistics), {}, set())
        # What the sample never reaches gets what the pass measured.
        for name, moments in measured.items():
            new.statistics[name] = new.statistics[name].holding(moments.mean, moments.variance)

        def settle(name: str, now: Moments) -> None:
            if name not in new.statistics or not now.count:
                return
            if name in new.seen:
                new.repeated.add(name)
                return
            new.seen[name], old = now, last.statistics[name]
            mean, variance = _corrected(measured.get(name, now), last.seen.get(name, now), now)
            if damping < 1 and name in last.repeated:
                mean, variance = (
                    old.mean + (mean - old.mean) * damping,
                    old.variance + (variance - old.variance) * damping,
                )
            new.statistics[name] = old.holding(mean, variance)
            self._calibrator.store(name, new.statistics[name])
            self._watch("Setting the statistics", len(new.seen), len(new.statistics))

        def lead() -> _Sweep:
            if self._calibrator.leads:
                self._watch("Setting the statistics", 0, len(new.statistics))
                self._store(new.statistics)
                self._calibrator.run(sample, settle)
            return new

        agreed = self._together(lead)[0]
        for name in chain(agreed.seen, measured):
            _require_finite(name, agreed.statistics[name])
        self._store(agreed.statistics)
        return agreed

    def _pass(self, packing: Packing, number: int) -> dict[str, Moments]:
        def run() -> dict[str, Moments]:
            batches = packing.regroup(self._source.again(), self._piece)
            watched = self._watched(f"Pass {number}", batches, self._source.rows)
            return probe.measure(self._calibrator, ([batch] for batch in watched))[0]

        total: dict[str, Moments] = {}
        for share in self._together(run):
            for name, moments in share.items():
                if name in self._start and moments.count:
                    total[name] = total[name].merge(moments) if name in total else moments
        for name, moments in total.items():
            _require_finite(name, self._start[name].holding(moments.mean, moments.variance))
        return total

    def _together[T](self, work: Callable[[], T]) -> list[T]:
        """Each process's result. If one fails they all do, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self._calibrator.gather(f"{type(error).__name__}: {error}")
            raise
        if failure := next(filter(None, self._calibrator.gather("")), None):
            raise InputError(f"recalibration failed in another process, with {failure}")
        return self._calibrator.gather(result)

    def _store(self, statistics: Mapping[str, Stored]) -> None:
        for name, stored in statistics.items():
            self._calibrator.store(name, stored)

    def _watched(self, step: str, batches: Iterable[Batch], total: int | None) -> Iterator[Batch]:
        done = 0
        for batch in batches:
            self._watch(step, done, total)
            yield batch
            done += batch.rows


def _runnable(stored: Stored) -> Stored:
    return stored if stored.usable else stored.holding(np.zeros_like(stored.mean), np.ones_like(stored.mean))


def _corrected(whole: Moments, before: Moments, now: Moments) -> tuple[Array, Array]:
    """The moments of all of the data, moved as the sample's have moved."""
    # Where the sample's variance is the larger, its change is scaled down, so that the result is never negative.
    share = np.where(before.variance > whole.variance, whole.variance / before.variance, 1)
    variance = whole.variance + (now.variance - before.variance) * share
    return whole.mean + (now.mean - before.mean), np.maximum(variance, 0)


def _excess(stored: Stored, measured: Moments, target: float) -> float:
    """The residual, over the one at which the work stops."""
    return stored.gap(measured, stored.resolution) / max(target / 2, stored.resolution)


def _require_finite(name: str, stored: Stored) -> None:
    if not stored.usable:
        raise InputError(
            f"the input of {name} is NaN, or too large for {stored.dtype}: check the data, its preprocessing, and the "
            "weights before that layer"
        )
