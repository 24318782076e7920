"""What a dtype can bear. Each bound is a share of its exponent range or of its digits."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from bnfold.graph import Array
from bnfold.plan.change import Blocked


@dataclass(frozen=True)
class Precision:
    name: str
    epsilon: float
    smallest: float
    """The smallest normal number."""
    largest: float

    @property
    def widest_divisor(self) -> float:
        """A quarter of the exponent range, so that rescaled activations stay far from both ends."""
        return self.largest**0.25

    @property
    def widest_offset(self) -> float:
        """Moving a tensor by this many times its size costs its other readers a third of their digits.

        A 16-bit float cannot spare that, and gives up two bits.
        """
        return 4.0 if self.epsilon > 1e-4 else self.epsilon ** (-1 / 3)

    def check_divisor(self, divisor: Array, layer: str) -> None:
        size = np.abs(divisor)
        if (size < 1 / self.widest_divisor).any() or (size > self.widest_divisor).any():
            raise Blocked(
                f"{layer} would have to divide by a scale too near zero or too large for {self.name}", numeric=True
            )

    def check_range(self, values: Array, layer: str) -> None:
        if not (np.abs(values) <= self.largest).all():
            raise Blocked(f"the new weights of {layer} would overflow {self.name}", numeric=True)


@cache
def precision(dtype: np.dtype[Any] | None) -> Precision:
    if dtype is None or not dtype.name.startswith(("float", "bfloat")):
        raise Blocked(f"the values around it are {dtype or 'of an unknown type'}, not floating point")
    info = ml_dtypes.finfo(dtype)
    return Precision(dtype.name, float(info.eps), float(info.smallest_normal), float(info.max))
