"""How fast a moving average forgets, for batch-norm statistics and for weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bnfold.errors import InputError

AVERAGINGS = ("warmup", "cumulative", "fixed")


@dataclass(frozen=True)
class Schedule:
    """The update is `average = d * average + (1 - d) * value`.

    Steps and statistics may be numbers, arrays or any framework's tensors: only operators are applied to them.
    """

    averaging: str = "warmup"
    decay: float = 0.999

    def __post_init__(self) -> None:
        if self.averaging not in AVERAGINGS:
            raise InputError(f"averaging is {self.averaging!r}; choose one of {', '.join(AVERAGINGS)}")
        if not 0 <= self.decay <= 1:
            raise InputError(f"decay is {self.decay}; it is the share of the old average that stays, from 0 to 1")

    def decay_at(self, step: Any, minimum: Callable[[Any, float], Any] = min) -> Any:
        """`d` at a step counted from 0. For a tensor, pass its framework's `minimum`."""
        if self.averaging == "warmup":
            return minimum((1 + step) / (10 + step), self.decay)
        if self.averaging == "cumulative":
            return step / (step + 1)
        return self.decay

    @property
    def settled_step(self) -> int:
        """Where the warm-up ends. Statistics that arrive without a step count go on from here."""
        return max(1, round((10 * self.decay - 1) / max(1 - self.decay, 1e-6)))

    def weights_at(self, step: Any, minimum: Callable[[Any, float], Any]) -> tuple[Any, Any]:
        """The weights of the old statistics and of the batch's. A new layer's variance of 1 is no measurement."""
        decay = self.decay_at(step, minimum)
        if self.averaging == "fixed":
            return decay, 1 - decay
        return decay * minimum(step, 1.0), 1 - decay


def is_initial(mean: Any, variance: Any) -> Any:
    """Per channel, whether it holds what a new layer starts with: variance 1, or 0 in TensorFlow 1's averages."""
    return abs(mean) + abs(variance * (variance - 1)) == 0
