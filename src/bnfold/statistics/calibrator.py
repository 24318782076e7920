"""What recalibration needs of a framework."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from bnfold.graph import Array, Graph
from bnfold.statistics.batches import Batch
from bnfold.statistics.moments import Moments

_TINY = 1e-30
type Visit = Callable[[str, Moments], None]
"""Told of a batch norm's input just before the layer is applied, and free to store new statistics in it."""


@dataclass(frozen=True)
class Job:
    """The options of `recalibrate` that an adapter must honour or refuse."""

    inplace: bool = False
    forward: Callable[[Any, Any], object] | None = None
    distributed: bool = True


@dataclass(frozen=True, eq=False)
class Stored:
    """One batch norm's running statistics, as float64 vectors, and the dtype in which it keeps them."""

    mean: Array
    variance: Array
    epsilon: float
    dtype: np.dtype[Any]

    @property
    def resolution(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).eps)

    @property
    def spread(self) -> Array:
        """The square of what the layer divides by."""
        return self.variance + max(self.epsilon, _TINY)

    @property
    def usable(self) -> bool:
        return bool((np.isfinite(self.mean) & np.isfinite(self.variance) & (self.variance >= 0)).all())

    def holding(self, mean: Array, variance: Array) -> Stored:
        mean, variance = (values.astype(self.dtype).astype(np.float64) for values in (mean, variance))
        return Stored(mean, variance, self.epsilon, self.dtype)

    def gap(self, measured: Moments, rounding: float = 0.0) -> float:
        """The worst channel's error: the mean's in deviations, or the variance's as a share of it, with epsilon added.

        The mean's is given less `rounding` times the mean, for one that is too far from zero to be stored any better.
        """
        spread = measured.variance + max(self.epsilon, _TINY)
        mean_gap = (abs(self.mean - measured.mean) - rounding * abs(measured.mean)) / np.sqrt(spread)
        return float(np.maximum(mean_gap, abs(self.variance - measured.variance) / spread).max())


class Calibrator(Protocol):
    """A model whose statistics can be set while it runs. `adapters.<name>.recalibrate.open_calibrator` gives one."""

    @property
    def norms(self) -> Mapping[str, Stored]:
        """What each batch norm held at the start, by the user's name for it."""

    @property
    def skipped(self) -> Mapping[str, str]:
        """Other batch norms, and why each cannot be recalibrated."""

    @property
    def graph(self) -> Graph | None:
        """The model's graph, if it had to be read. It may show batch norms whose statistics cannot be told apart."""

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def staged(self) -> bool:
        """Batches that run in step cannot affect each other, and any number of them can."""

    def batches(self, data: Any) -> Iterable[Batch]:
        """One reading of the user's data, without its labels."""

    def store(self, name: str, statistics: Stored) -> None: ...

    def run(self, batches: Sequence[Batch], visit: Visit) -> int:
        """Run at inference, the batches in step, so that a visit sees all. Returns the largest tensor's bytes."""

    def gather[T](self, value: T) -> list[T]:
        """The value from each process that recalibrates the model together with this one, in order."""

    @property
    def leads(self) -> bool:
        """This process is the first of those."""

    def result(self) -> Any:
        """The model, with the statistics last stored."""


class Alone:
    """The part of a `Calibrator` that one process needs to work on its own."""

    leads = True

    def gather[T](self, value: T) -> list[T]:
        return [value]
