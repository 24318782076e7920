"""The kinds of op that the planner can reason about.

Axes are never negative. A per-channel array is float64 and broadcasts against its tensor, aligned on the last axis as
in NumPy, without enlarging it. An op states only what holds on every call of the model, not just on the examples.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Dim = int | str | None
"""A fixed size; a symbol, equal to the same symbol elsewhere; or unknown."""
Shape = tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class Opaque:
    """Anything not known exactly. Its inputs and outputs keep their values. The only op with several outputs."""


@dataclass(frozen=True, eq=False)
class Identity:
    """The input itself, as from dropout that is off."""


@dataclass(frozen=True, eq=False)
class Statistics:
    """What a batch norm stores: float64 vectors, with ones and zeros for a missing gamma and beta."""

    mean: Array
    variance: Array
    gamma: Array
    beta: Array
    epsilon: float


class Role(Enum):
    """What an affine op is to its user."""

    NORM = auto()
    """A whole batch norm."""
    ARITHMETIC = auto()
    """One Add, Sub, Mul or Div by a constant. A run of them with a per-channel scale and shift is a batch norm."""
    CONSTANT = auto()
    """Known not to be a batch norm: input rescaling, a layer scale."""


@dataclass(frozen=True, eq=False)
class Affine:
    """`scale * x + shift`."""

    scale: Array
    shift: Array
    role: Role = Role.ARITHMETIC
    statistics: Statistics | None = None
    rewritable: bool = False
    """The adapter can store other statistics in it, so it can absorb a neighbour's map."""

    @classmethod
    def from_statistics(cls, statistics: Statistics, axis: int, rank: int, *, rewritable: bool = True) -> Affine:
        """A batch norm at inference. Bad statistics give a map that is not finite, which the planner reports."""
        with np.errstate(all="ignore"):
            scale = statistics.gamma / np.sqrt(statistics.variance + statistics.epsilon)
            shift = statistics.beta - statistics.mean * scale
        shape = (-1,) + (1,) * (rank - axis - 1)
        return cls(scale.reshape(shape), shift.reshape(shape), Role.NORM, statistics, rewritable)

    def then(self, after: Affine, role: Role) -> Affine:
        """This map followed by another."""
        return Affine(after.scale * self.scale, after.scale * self.shift + after.shift, role)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A linear op's weights in one view: `(groups, out per group, in per group, *taps)`."""

    key: Hashable
    """Equal for uses of the same stored weights in the same view."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """The stored dtype, to which new weights are cast."""
    load: Callable[[], Array]
    """Called only for weights that matter, perhaps several times. The result is never written to: return a view."""


@dataclass(frozen=True)
class Window:
    """How a conv that is not transposed slides, per spatial axis. With it, the conv can merge with parallel ones."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    """Zeros before and after. Give no window where they depend on an unknown input size, or are not zeros."""


class NewBias(Enum):
    """What it takes to give a linear op the bias that it lacks."""

    FREE = auto()
    EXTRA_OP = auto()
    IMPOSSIBLE = auto()


@dataclass(frozen=True, eq=False)
class Linear:
    """A conv, dense layer or matrix product with constant weights; or the input side of a recurrent layer.

    Flattened in order, `in_axes` hold `groups * in` channels and `out_axes` hold `groups * out`. Where there are
    several axes, the tensor's shape gives their sizes.
    """

    kernel: Kernel
    bias: Array | None
    """float64, one for each output channel."""
    in_axes: tuple[int, ...]
    out_axes: tuple[int, ...]
    border: str | None = None
    """Why a constant input gives an uneven output, as a predicate: "pads with zeros", "is transposed"."""
    window: Window | None = None
    new_bias: NewBias = NewBias.FREE


@dataclass(frozen=True, eq=False)
class Clamp:
    """`min(max(x, low), high)`, with infinite bounds where it is open. ReLU is `Clamp.between(0, inf)`."""

    low: Array
    high: Array

    @classmethod
    def between(cls, low: float, high: float) -> Clamp:
        return cls(np.array(low, np.float64), np.array(high, np.float64))


@dataclass(frozen=True, eq=False)
class Leaky:
    """`x if x > 0 else slope * x`: leaky ReLU and PReLU."""

    slope: Array


@dataclass(frozen=True, eq=False)
class Sum:
    """The inputs, each times its weight, added with broadcasting. None of them is a constant."""

    weights: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Concat:
    axis: int


@dataclass(frozen=True, eq=False)
class Transpose:
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Reshape:
    """The same elements in the same order: reshape, flatten, squeeze, unsqueeze.

    Symbols carry what is known of dynamic sizes: `("n", 8, "h", "w")` to `("n", 8, None)` keeps the channels apart.
    """

    before: Shape
    after: Shape

    @classmethod
    def squeezing(cls, shape: Shape, axes: Sequence[int]) -> Reshape:
        before = tuple(1 if axis in axes else _named(size, axis) for axis, size in enumerate(shape))
        return cls(before, tuple(size for axis, size in enumerate(before) if axis not in axes))

    @classmethod
    def unsqueezing(cls, shape: Shape, axes: Sequence[int]) -> Reshape:
        """`axes` are positions in the result."""
        before = tuple(_named(size, axis) for axis, size in enumerate(shape))
        sizes = iter(before)
        return cls(before, tuple(1 if axis in axes else next(sizes) for axis in range(len(shape) + len(axes))))


def _named(size: Dim, axis: int) -> Dim:
    return f"axis {axis}" if size is None else size


@dataclass(frozen=True, eq=False)
class Select:
    """A slice, one output of a split, or a gather by a constant vector. The rank stays."""

    picks: Mapping[int, slice | Array]


@dataclass(frozen=True, eq=False)
class Mix:
    """Each output is a weighted sum, or the maximum, of inputs that differ in position only along `axes`.

    Pooling, mean, sum, max, resize, upsampling, dynamic cropping; and, with no axes, dropout that is left on.
    """

    axes: tuple[int, ...]
    maximum: bool = False
    uneven: str | None = None
    """Why the weights may not sum to 1, as a predicate: "counts its padding", "is a sum"."""
    drops_axes: bool = False


@dataclass(frozen=True, eq=False)
class Pad:
    """Padding with zeros, or with copies of the input (reflect, edge, wrap). Any other value is opaque."""

    widths: tuple[tuple[int, int], ...]
    """Before and after, for every axis."""
    zeros: bool = True


Op = Opaque | Identity | Affine | Linear | Clamp | Leaky | Sum | Concat | Transpose | Reshape | Select | Mix | Pad
