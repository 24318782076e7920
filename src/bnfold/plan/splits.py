"""The ways to share an affine map between the layers before it and those after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from bnfold.graph import Array
from bnfold.plan.change import ONE, ZERO, Blocked, Change, compact
from bnfold.plan.maps import Map
from bnfold.plan.precision import Precision

_DEVIATIONS = 64  # How far from its mean a channel may stray and still round to the constant that replaces it.
_MINOR = 64  # A channel this many times smaller than the largest has no say in whether weights underflow.


class Back(Enum):
    """The part of the scale that goes into the layers before. The rest goes into those after."""

    ALL = auto()
    NONE = auto()
    SIGN = auto()
    SIZE = auto()


@dataclass(frozen=True)
class Way:
    scale: Back
    shift_back: bool


BEFORE = Way(Back.ALL, shift_back=True)
AFTER = Way(Back.NONE, shift_back=False)
# Crossing a ReLU comes first: it alone stays local in a residual stream.
MIXED = (Way(Back.NONE, shift_back=True), Way(Back.ALL, shift_back=False))
BY_SIGN = tuple(Way(part, shift_back) for part in (Back.SIGN, Back.SIZE) for shift_back in (True, False))


@dataclass(frozen=True, eq=False)
class Split:
    """With `before` made to its input and `after` to its output, the map is the identity."""

    before: Change
    after: Change
    swamps: bool
    """`before` moves a channel so far that any other reader of it would lose too many digits."""
    floor: float
    """The smallest scale among the channels that matter."""


def splits(affine: Map, way: Way, limits: Precision) -> Iterator[Split]:
    """The split for one way; and, if some channels are constant, the same with those left to the layers after."""
    scale, shift = np.broadcast_arrays(affine.scale, affine.shift)
    if way in BY_SIGN and not (scale < 0).any():
        return
    if affine.centre is None or affine.spread is None:
        dead, constant = np.abs(scale) * limits.largest <= limits.epsilon * np.abs(shift), shift
        major = np.abs(scale) * _MINOR >= np.abs(scale).max()
    else:
        dead, constant = affine.spread * _DEVIATIONS <= limits.epsilon * np.abs(affine.centre), affine.centre
        major = affine.spread * _MINOR >= affine.spread.max()
    floor = float(np.abs(scale[major]).min())
    far = np.abs(constant) > limits.widest_offset * np.abs(scale) * affine.input_size
    if way.shift_back and way.scale in (Back.NONE, Back.SIGN):
        # The next layer would have to scale this offset back down, from where sums of it overflow.
        offset = np.abs(shift / scale)[~np.broadcast_to(dead, scale.shape)]
        if (offset > limits.largest**0.5).any():
            raise Blocked(f"over a scale near zero, the shift would be too large for {limits.name}", numeric=True)
    if way.scale is Back.ALL or not way.shift_back or not dead.any():
        yield Split(*_share(scale, shift, way), way.shift_back and bool(far.any()), floor)
    if dead.any():
        before, after = _share(np.where(dead, 1, scale), np.where(dead, 0, shift), way)
        after = after.or_else(Change(np.where(dead, 0.0, 1.0), ONE, np.where(dead, -constant, 0)))
        yield Split(before, after, way.shift_back and bool((far & ~dead).any()), floor)


def _share(scale: Array, shift: Array, way: Way) -> tuple[Change, Change]:
    sign = np.where(scale < 0, -1.0, 1.0)
    back, onward = {
        Back.ALL: (scale, ONE),
        Back.NONE: (ONE, scale),
        Back.SIGN: (sign, scale * sign),
        Back.SIZE: (scale * sign, sign),
    }[way.scale]
    # scale * x + shift = onward * (back * x + early) + late
    early, late = (shift / onward, ZERO) if way.shift_back else (ZERO, shift)
    return Change(ONE, compact(back), compact(early)), Change(compact(onward), ONE, compact(-late))
