"""What a recalibration did."""

from dataclasses import dataclass

from bnfold.report.strict_json import to_json
from bnfold.report.text import counted, printable


@dataclass(frozen=True)
class Moved:
    """One batch norm, by its worst channel. Epsilon is added to each variance, as it is when the layer runs."""

    name: str
    mean_shift: float
    """How far the mean moved, in deviations of the input. Infinite if the old statistics were not usable."""
    variance_factor: float
    """The new variance over the old, where that is farthest from 1."""
    residual: float
    """What separates the stored statistics from the input's: in deviations, or as a share of the variance."""


@dataclass(frozen=True)
class Unchanged:
    name: str
    reason: str


@dataclass(frozen=True, repr=False)
class Recalibration:
    samples: int
    passes: int
    """Runs of the model over all of the data."""
    residual: float
    """The worst layer's, measured on the resulting model over all of the data."""
    layers: tuple[Moved, ...]
    unchanged: tuple[Unchanged, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        norms, samples = counted(len(self.layers), "batch norm"), counted(self.samples, "sample")
        passes = counted(self.passes, "pass", "es")
        return f"Recalibrated {norms} on {samples} in {passes}; the residual is {self.residual:.1e}."

    def __str__(self) -> str:
        names = [printable(layer.name) for layer in self.layers]
        width = max(map(len, ["batch norm", *names]))
        lines = [self.verdict, "", f"{'batch norm':{width}}  mean moved (deviations)  variance times  residual"]
        lines += (
            f"{name:{width}}  {layer.mean_shift:23.3g}  {layer.variance_factor:14.3g}  {layer.residual:8.1e}"
            for name, layer in zip(names, self.layers, strict=True)
        )
        remarks = [*(f"{layer.name} is unchanged: {layer.reason}." for layer in self.unchanged), *self.notes]
        return "\n".join(lines + [""] * bool(remarks) + [printable(remark) for remark in remarks])

    def __repr__(self) -> str:
        return f"<Recalibration: {self.verdict}>"

    def to_json(self) -> str:
        """Strict JSON, with a `version`. A number that is not finite is null."""
        return to_json(self)
