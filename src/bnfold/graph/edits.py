"""What the planner asks an adapter to change. No edit alters a kernel's shape, stride or padding."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bnfold.graph.ops import Array, Clamp, Statistics
from bnfold.graph.structure import Node, Tensor


@dataclass(frozen=True, eq=False)
class NewWeights:
    """A linear op's new weights; None leaves that part as it is.

    Uses of a shared kernel that agree get the same `kernel` object, and the same `NewWeights` if their biases agree
    too. Store each distinct one once; other users of the old weights keep the old.
    """

    kernel: Callable[[], Array] | None
    """Computes a fresh array in the kernel's view and dtype, laid out in memory like the old one. Call it once."""
    bias: Array | None
    """float64, one for each output channel. The op may have had none."""


@dataclass(eq=False)
class Edits:
    weights: dict[Node, NewWeights] = field(default_factory=dict)
    statistics: dict[Node, Statistics] = field(default_factory=dict)
    """For rewritable batch norms that stay. Epsilon is unchanged; a gamma or beta that was missing is now needed."""
    clamps: dict[Node, Clamp] = field(default_factory=dict)
    """New per-channel bounds. A bound that is infinite everywhere needs no op."""
    bypassed: set[Node] = field(default_factory=set)
    """Affine nodes that go: their readers read their input instead."""
    terms: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """Sums, all of weight 1, that keep only the inputs at these positions. With one left, the sum is bypassed."""
    dropped: set[Node] = field(default_factory=set)
    """Nodes of merged branches, which nothing reads any more. None of them is in another edit."""
    changed: set[Tensor] = field(default_factory=set)
    """Tensors that may now hold other values. Every other one that stays keeps its value."""

    def nodes(self) -> set[Node]:
        return {*self.weights, *self.statistics, *self.clamps, *self.bypassed, *self.terms, *self.dropped}
