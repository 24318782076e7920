"""How a tensor's new value relates to its old one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnfold.graph import Array, Refusal

ONE = np.ones(())
ZERO = np.zeros(())


class Blocked(Exception):
    """A change cannot go on. `numeric` marks one that is exact on paper, but not in the model's dtype."""

    def __init__(self, reason: str, remedy: str = "", *, numeric: bool = False) -> None:
        self.refusal = Refusal(reason, remedy)
        self.numeric = numeric

    @classmethod
    def by(cls, refusal: Refusal) -> Blocked:
        return cls(refusal.reason, refusal.remedy)


class Change(NamedTuple):
    """`under * new = over * old + shift`, per channel.

    A fold into the layer before has `under = 1`, and one into the layer after `over = 1`. So neither divides, and a
    zero scale is no special case: it makes the new value constant, or says that the old one was.
    """

    under: Array = ONE
    over: Array = ONE
    shift: Array = ZERO

    @property
    def scales(self) -> bool:
        return bool((self.under != self.over).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def flips(self) -> bool:
        return bool((np.sign(self.under) * np.sign(self.over) < 0).any())

    def __bool__(self) -> bool:
        return self is not UNCHANGED and (self.scales or self.shifts)

    def map(self, rearrange: Callable[[Array], Array]) -> Change:
        return Change(*(compact(rearrange(part)) for part in self))

    def with_shift(self, shift: Array) -> Change:
        return Change(self.under, self.over, compact(shift))

    def then(self, further: Change) -> Change:
        """This change, followed by another of the new value."""
        return Change(
            self.under * further.under, self.over * further.over, further.over * self.shift + self.under * further.shift
        )

    def or_else(self, other: Change) -> Change:
        """This change, with the other on the channels that it leaves alone."""
        idle = (self.under == self.over) & (self.shift == 0)
        return Change(*(compact(np.where(idle, theirs, ours)) for ours, theirs in zip(self, other, strict=True)))

    def scales_like(self, other: Change) -> bool:
        return close(self.under, other.under) and close(self.over, other.over)

    def equals(self, other: Change) -> bool:
        return self.scales_like(other) and close(self.shift, other.shift)

    def new_from(self, old: Array) -> Array:
        return (self.over * old + self.shift) / self.under


UNCHANGED = Change()
_ROUNDING = 64 * np.finfo(np.float64).eps


def close(first: Array, second: Array) -> bool:
    return first is second or not net(first, -second).any()


def net(*terms: Array) -> Array:
    """A sum in which terms that cancel give exactly zero."""
    total = sum(terms, ZERO)
    return np.where(np.abs(total) < _ROUNDING * sum(map(np.abs, terms), ZERO), 0.0, total)


def compact(array: Array) -> Array:
    """The smallest array that broadcasts to the same values."""
    array = np.asarray(array)
    if not array.ndim:
        return array
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if (array == first).all():
                array = first
    leading = next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim)
    return array.reshape(array.shape[leading:])
