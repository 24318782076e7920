"""Comparing two runs tensor by tensor, against the original's own rounding."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.adapters.protocol import Sample
from bnfold.graph import Tensor
from bnfold.measure.distance import Value, distance, saturation_step
from bnfold.measure.results import Comparison
from bnfold.measure.samples import is_float, jittered, resolution

_EXTRA_DRAWS = 4
_ERRATIC = 0.5  # A tolerance above this would pass almost anything.


@dataclass(frozen=True)
class Label:
    name: str
    where: str
    tensor: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor, where: str) -> Label:
        return cls(tensor.name, where, tensor)


type Values = Mapping[Label, Value]
type Run = Callable[[Sample], Values]


@dataclass(frozen=True)
class Baseline:
    """The original's values on some samples."""

    samples: Sequence[Sample]
    values: Sequence[Values]
    roundings: Sequence[Mapping[Label, float]]
    """How far each value moves when the sample moves by one last bit.

    After the first sample it is taken not to move at all, which is stricter, until a gap makes it worth measuring.
    """
    coarsest: float
    """The last bit of the coarsest dtype that the model computes in."""

    @classmethod
    def of(cls, run: Run, runs: Sequence[tuple[Sample, Values]], coarsest: float) -> Baseline:
        samples, values = [sample for sample, _ in runs], [values for _, values in runs]
        shaken = run(jittered(samples[0], np.random.default_rng(1), coarsest))
        first = {label: _response(value, shaken.get(label)) for label, value in values[0].items()}
        return cls(samples, values, [first, *({} for _ in values[1:])], coarsest)


def margin(last_bit: float) -> float:
    """The multiple of the original's rounding that is allowed: a quarter of the bits, and at least three bits."""
    return max(8.0, last_bit**-0.25) if last_bit else 8.0


def compare(
    baseline: Baseline,
    results: Iterable[Values],
    original: Callable[[], Run],
    nudged: Callable[[], Run] | None = None,
) -> dict[Label, Comparison]:
    """Each tensor's worst comparison over the samples.

    `original`, and `nudged`, which has weights moved by one last bit, are built only if some gap looks too large.
    """
    gaps = [
        {
            label: _Gap(value, result.get(label), roundings.get(label, 0), baseline.coarsest)
            for label, value in values.items()
            if label in result or label.where == "output"
        }
        for values, roundings, result in zip(baseline.values, baseline.roundings, results, strict=True)
    ]
    if nudged and not all(gap.ok for row in gaps for gap in row.values()):
        for row, shaken in zip(gaps, map(nudged(), baseline.samples), strict=True):
            for label, gap in row.items():
                gap.observe(_response(gap.expected, shaken.get(label)))
    _measure_doubts(baseline, gaps, original)
    by_label: dict[Label, list[_Gap]] = {}
    for row in gaps:
        for label, gap in row.items():
            by_label.setdefault(label, []).append(gap)
    return {label: _summary(label, column) for label, column in by_label.items()}


class _Gap:
    """One tensor on one sample."""

    def __init__(self, expected: Value, actual: Value | None, rounding: float, coarsest: float) -> None:
        self.expected = expected
        self.last_bit = max(coarsest, resolution(expected.elements.dtype)) if is_float(expected.elements.dtype) else 0
        self.error = distance(expected, actual)
        self.rounding = max(self.last_bit, rounding)
        self.tolerance = self.rounding * margin(self.last_bit)
        if not self.ok and actual is not None:
            self.widen(saturation_step(expected, actual), margin(self.last_bit))

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def observe(self, rounding: float) -> None:
        self.rounding = max(self.rounding, rounding)
        self.widen(rounding, margin(self.last_bit))

    def widen(self, response: float, factor: float) -> None:
        self.tolerance = max(self.tolerance, response * factor)


def _measure_doubts(baseline: Baseline, gaps: list[dict[Label, _Gap]], original: Callable[[], Run]) -> None:
    """One draw can miss rounding that is rare, such as a tie that an argmax breaks the other way.

    So where a gap is too large, draw more, with noise of half the margin: twice the response to that is the same
    tolerance where the model is smooth.
    """
    run = None
    rng = np.random.default_rng(2)
    for sample, row in zip(baseline.samples, gaps, strict=True):
        last_bit = max(baseline.coarsest, *(resolution(array.dtype) for array in sample.arrays.values()), 0)
        for draw in range(2 * _EXTRA_DRAWS):
            if all(gap.ok for gap in row.values()):
                break
            run = run or original()
            bits = margin(last_bit) / 2 if draw % 2 else 1
            shaken = run(jittered(sample, rng, last_bit * bits))
            for label, gap in row.items():
                response = _response(gap.expected, shaken.get(label))
                if draw % 2:
                    gap.widen(response, 2)
                else:
                    gap.observe(response)
        if not all(gap.ok for gap in row.values()):
            return


def _summary(label: Label, gaps: list[_Gap]) -> Comparison:
    steady = [gap for gap in gaps if gap.tolerance <= _ERRATIC]
    failed = [gap for gap in gaps if not gap.ok]
    worst = failed[0] if failed else max(steady or gaps, key=lambda gap: gap.error)
    varies = any(not distance(steady[0].expected, gap.expected) <= gap.tolerance for gap in steady[1:])
    informative = bool(steady) and (varies or len(steady) == 1) and not all(map(_is_saturated, steady))
    rounding = worst.rounding if failed else max(gap.rounding for gap in steady or gaps)
    return Comparison(label.name, label.where, worst.error, rounding, worst.tolerance, informative)


def is_erratic(comparison: Comparison) -> bool:
    return not comparison.tolerance <= _ERRATIC


def _response(expected: Value, shaken: Value | None) -> float:
    response = distance(expected, shaken)
    return math.inf if math.isnan(response) else response


def _is_saturated(gap: _Gap) -> bool:
    """Every value is at 0 or 1, as a sigmoid or softmax gives far from its threshold."""
    if not gap.last_bit:
        return False
    sizes = np.abs(gap.expected.elements.astype(np.float64))
    return bool(((sizes == 0) | (np.abs(sizes - 1) <= gap.last_bit)).all()) or (
        abs(sizes.max() - 1) <= gap.last_bit and bool((np.minimum(sizes, 1 - sizes) <= gap.tolerance).all())
    )
