"""Batches of a model's inputs, regrouped and sampled within a memory budget."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bnfold.graph import Array

_FEWEST_ROWS = 8
"""Fewer say too little of a variance to be worth running, so a sample keeps this many whatever the budget."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One call's input. `context` is the rest of what the adapter needs to make the call."""

    arrays: tuple[Array, ...]
    context: Hashable = None

    @property
    def rows(self) -> int:
        return next((len(array) for array in self.arrays if array.ndim), 1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def layout(self) -> Hashable:
        """Equal for batches whose rows can be stacked. None if the arrays share no first axis."""
        if not self.arrays or any(array.shape[:1] != (self.rows,) for array in self.arrays):
            return None
        return self.context, tuple((array.shape[1:], array.dtype) for array in self.arrays)

    def take(self, rows: slice | Array) -> Batch:
        return Batch(tuple(array[rows] for array in self.arrays), self.context)


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.arrays for batch in batches), strict=True)
    return Batch(tuple(np.concatenate(column) for column in columns), batches[0].context)


@dataclass(frozen=True)
class Packing:
    """What a trial run showed of how a model takes its batches."""

    by_row: bool
    """Each row is a sample that the model treats on its own, so rows may be regrouped."""
    in_step: bool
    """Several batches can be part-way through the model at once. One that keeps a tensor on itself would mix them."""
    input_bytes: int
    working_bytes: int
    """The memory that a run on `input_bytes` needs."""

    def cost(self, batch: Batch) -> float:
        return self.working_bytes * (batch.nbytes / self.input_bytes if self.input_bytes else 1)

    def divisible(self, batch: Batch) -> bool:
        return self.by_row and batch.layout is not None

    def regroup(self, batches: Iterable[Batch], budget: float) -> Iterator[Batch]:
        """The same rows, in batches that each take about `budget` to run."""
        waiting: dict[Hashable, list[Batch]] = {}
        cost = 0.0
        for batch in batches:
            layout = batch.layout if self.by_row else None
            if layout is None:
                yield batch
                continue
            if cost + self.cost(batch) > budget:
                yield from map(join, waiting.values())
                waiting, cost = {}, 0.0
            # No piece has a single row, which a model that calls `squeeze()` cannot take.
            if (pieces := min(int(np.ceil(self.cost(batch) / budget)), batch.rows // 2)) > 1:
                edges = (batch.rows * piece // pieces for piece in range(pieces + 1))
                yield from (batch.take(slice(start, stop)) for start, stop in pairwise(edges))
            else:
                waiting.setdefault(layout, []).append(batch)
                cost += self.cost(batch)
        yield from map(join, waiting.values())


class Reservoir:
    """A uniform random sample of a stream, as large as a budget allows, however the stream is sorted.

    Each row, or each batch that cannot be divided, draws a ticket from 0 to 1, and stays if that is below `share`.
    """

    def __init__(self, packing: Packing, budget: float) -> None:
        self.share = 1.0
        self.offered = 0.0
        """The cost of the whole stream."""
        self._packing, self._budget = packing, budget
        self._random = np.random.default_rng(0)
        self._kept: list[tuple[Batch, Array]] = []
        self._cost = 0.0

    @property
    def batches(self) -> list[Batch]:
        return [batch for batch, _ in self._kept]

    def offer(self, batch: Batch) -> None:
        self.offered += self._packing.cost(batch)
        self._keep(batch, self._random.random(batch.rows if self._packing.divisible(batch) else 1))
        if self._cost > self._budget:
            self.shrink(0.9 * self._budget)  # The room left over makes this rare.

    def shrink(self, budget: float) -> None:
        if self._cost <= budget:
            return
        tickets = np.concatenate([tickets for _, tickets in self._kept])
        costs = np.concatenate([np.full(len(own), self._packing.cost(batch) / len(own)) for batch, own in self._kept])
        order = tickets.argsort()
        count = max(int(costs[order].cumsum().searchsorted(budget)), _FEWEST_ROWS if self._packing.by_row else 1)
        if count < len(order):
            self.share = float(tickets[order[count]])
            kept, self._kept, self._cost = self._kept, [], 0.0
            for batch, own in kept:
                self._keep(batch, own)

    def _keep(self, batch: Batch, tickets: Array) -> None:
        stays = tickets < self.share
        if stays.any():
            batch = batch if stays.all() else batch.take(stays)
            self._kept.append((batch, tickets[stays]))
            self._cost += self._packing.cost(batch)
