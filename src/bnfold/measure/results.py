"""What verification and timing found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """One tensor in both models. Errors are the largest difference over the tensor's largest size."""

    name: str
    where: str
    """"output"; "inner", within a run of the whole model; or "region", in a changed region run on its own."""
    error: float
    rounding: float
    """How far the original moves when its input moves by one last bit; at least the dtype's resolution."""
    tolerance: float
    informative: bool
    """False if the original's value is constant or erratic, so that agreement proves nothing."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verification:
    """The verdict. `error`, `rounding` and `tolerance` are those of the comparison that decides it."""

    ok: bool
    error: float
    rounding: float
    tolerance: float
    explanation: str
    inputs: int
    """How many inputs the whole model ran on."""
    comparisons: tuple[Comparison, ...] = ()
    epsilon: float | None = None
    """After a failure of `verify`, the epsilon with which the original would equal the candidate, if one does."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.explanation


@dataclass(frozen=True)
class Timing:
    """Median seconds per call, and the median ratio of interleaved rounds with its 95% interval."""

    original_seconds: float
    candidate_seconds: float
    speedup: float
    interval: tuple[float, float]
    rounds: int

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.speedup:.2f} times as fast (95% interval {low:.2f} to {high:.2f}): "
            f"{self.original_seconds * 1e3:.3g} ms to {self.candidate_seconds * 1e3:.3g} ms a call"
        )


@dataclass(frozen=True)
class Trial:
    """One candidate that `tune` tried. With no speed-up, `outcome` says why it was not timed."""

    name: str
    speedup: float | None
    outcome: str
    chosen: bool = False
