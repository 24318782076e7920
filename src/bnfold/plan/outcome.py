"""What the planner decided."""

from dataclasses import dataclass

from bnfold.graph import Edits, Node, Refusal, Tensor


@dataclass(frozen=True)
class Fold:
    """An affine map that goes."""

    name: str
    nodes: tuple[Node, ...]
    is_norm: bool
    """False for other per-channel constants, such as input normalisation."""
    into: tuple[Node, ...]
    how: str
    """Such as "into the layer before"."""


@dataclass(frozen=True)
class Stay:
    """A batch norm that stays. It has no nodes if the adapter could not read it."""

    name: str
    nodes: tuple[Node, ...]
    refusal: Refusal


@dataclass(frozen=True)
class Merge:
    """Parallel branches that became one linear op."""

    host: Node
    branches: tuple[Node, ...]


@dataclass(frozen=True)
class Region:
    """Edited nodes joined by changed tensors. Equal values at `sources` must give equal values at `checks`."""

    nodes: tuple[Node, ...]
    sources: tuple[Tensor, ...]
    checks: tuple[Tensor, ...]


@dataclass(frozen=True)
class Spread:
    """The widest output channel's range of weights over the median channel's, for those who will quantise."""

    node: Node
    before: float
    after: float


@dataclass(frozen=True)
class Plan:
    edits: Edits
    folds: tuple[Fold, ...]
    stays: tuple[Stay, ...]
    merges: tuple[Merge, ...]
    regions: tuple[Region, ...]
    spreads: tuple[Spread, ...]
