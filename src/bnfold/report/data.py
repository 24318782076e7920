"""The report's data: names and numbers only, so that it keeps no model alive."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bnfold.measure.results import Timing, Trial, Verification
from bnfold.report.text import counted

if TYPE_CHECKING:
    from bnfold.statistics.health import Finding


@dataclass(frozen=True)
class Removed:
    """A per-channel map that went, and the layers whose weights now hold it."""

    name: str
    into: tuple[str, ...]
    how: str


@dataclass(frozen=True)
class Kept:
    """A batch norm that stayed; `remedy`, which may be empty, says what would free it."""

    name: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class Merged:
    """Parallel branches that became the one layer `name`."""

    name: str
    branches: tuple[str, ...]


@dataclass(frozen=True)
class ChannelSpread:
    """The range of a layer's widest output channel over that of its median one, before and after folding."""

    name: str
    before: float
    after: float


@dataclass(frozen=True, slots=True)
class Layer:
    """One node or input of the original graph, for drawing."""

    name: str
    kind: str
    inputs: tuple[int, ...]
    """Positions of the layers that it reads."""
    fate: Removed | Kept | Merged | None
    changed: bool
    """It stays, with new weights, statistics or bounds."""


@dataclass(frozen=True, repr=False)
class Report:
    """Each batch norm by the user's own name for it: where it went, or why it stayed."""

    framework: str
    removed: tuple[Removed, ...] = ()
    kept: tuple[Kept, ...] = ()
    absorbed: tuple[Removed, ...] = ()
    """Folded constants that are not batch norms, such as input normalisation."""
    merged: tuple[Merged, ...] = ()
    verification: Verification | None = None
    timing: Timing | None = None
    trials: tuple[Trial, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    spreads: tuple[ChannelSpread, ...] = ()
    layers: tuple[Layer, ...] = field(default=(), compare=False)

    @property
    def verdict(self) -> str:
        """A report with no verification, as from `inspect`, says what would happen."""
        remove, merge = ("Would remove", "Would merge") if self.verification is None else ("Removed", "Merged")
        verdict = "The model has no batch norms."
        if total := len(self.removed) + len(self.kept):
            verdict = f"{remove} {len(self.removed):,} of {counted(total, 'batch norm')}."
        if hosts := {entry.name for entry in self.merged}:
            branches = len(hosts) + sum(len(entry.branches) for entry in self.merged)
            verdict += f" {merge} {branches:,} parallel branches into {counted(len(hosts), 'layer')}."
        return verdict

    # The renderers are imported on use: most calls need none, or one.

    def __str__(self) -> str:
        from bnfold.report.terminal import plain

        return plain(self)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"

    def to_json(self) -> str:
        """Strict JSON, with a `version`. A number that is not finite is null."""
        from bnfold.report.strict_json import to_json

        return to_json(self, omit=("layers",))

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        from bnfold.report.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from bnfold.report.page import inline

        return inline(self)
