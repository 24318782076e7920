"""What the stored statistics say about a model's training, alone and beside real samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.graph import Affine, Array, Graph, Statistics
from bnfold.statistics.moments import Moments
from bnfold.statistics.schedule import is_initial

_NEGLIGIBLE = 1e-8
"""A variance below this is a constant input, unless epsilon shows that the layer works at so small a scale."""
_LARGE_SHARE = 0.1
_NOTABLE, _SERIOUS = 0.25, 0.7
"""Drifts, beyond what chance gives: in deviations for a mean, and as the log of a ratio for a deviation."""
_RECALIBRATE = "recalibrate the model on real data"


@dataclass(frozen=True)
class Finding:
    """One fault or oddity of one batch norm. `message` is a whole sentence that names it."""

    name: str
    kind: str
    """"invalid", "never-updated", "dead-channels", "large-epsilon" or "drift"."""
    message: str
    serious: bool
    """The model's predictions are likely to be wrong, folded or not."""


def diagnose(graph: Graph) -> list[Finding]:
    """The findings in graph order, once for a layer that is called several times."""
    findings = (
        finding
        for node in graph.nodes
        if isinstance(node.op, Affine) and node.op.statistics is not None
        for finding in _examine(node.name, node.op.statistics)
    )
    return list(dict.fromkeys(findings))


def _examine(name: str, stored: Statistics) -> Iterator[Finding]:
    mean, variance = stored.mean, stored.variance
    faults = {
        "a NaN or infinite mean or variance": ~(np.isfinite(mean) & np.isfinite(variance)),
        "a negative variance": variance < 0,
        "a variance and an epsilon of zero": (variance == 0) & (stored.epsilon == 0),
    }
    if found := [f"{fault} in {_count(where)}" for fault, where in faults.items() if where.any()]:
        yield Finding(name, "invalid", f"{name} has {' and '.join(found)}: {_RECALIBRATE}.", True)
        return
    if not (np.isfinite(stored.gamma) & np.isfinite(stored.beta)).all():
        message = f"{name} has a NaN or infinite gamma or beta: training diverged, so go back to an earlier checkpoint."
        yield Finding(name, "invalid", message, True)
        return
    if is_initial(mean, variance).all():
        message = f"{name} still has its initial statistics, so they were never updated in training: {_RECALIBRATE}."
        yield Finding(name, "never-updated", message, True)
        return

    constant_input = variance <= min(_NEGLIGIBLE, stored.epsilon * 1e-3)
    dead = constant_input | (np.abs(stored.gamma) <= _NEGLIGIBLE)
    if dead.any():
        message = f"{name} is dead in {_count(dead)}: the variance or gamma is zero there, so the output is constant."
        yield Finding(name, "dead-channels", message, bool(constant_input.all()))
    if not dead.all():
        share = float(np.median(stored.epsilon / (variance[~dead] + stored.epsilon)))
        if share >= _LARGE_SHARE:
            message = (
                f"{name}'s epsilon, {stored.epsilon:g}, is {share:.0%} of variance plus epsilon in its median channel: "
                "any port of this model must use the same value."
            )
            yield Finding(name, "large-epsilon", message, False)


def _count(channels: Array) -> str:
    return f"{channels.sum()} of {channels.size} channels"


@dataclass(frozen=True)
class Observation:
    """A batch norm's input on the user's samples."""

    name: str
    stored: Statistics
    moments: Moments
    samples: int


def drifts(observations: Sequence[Observation]) -> list[Finding]:
    """Each batch norm that is farther from the samples than chance explains; if there is none, the farthest."""
    findings, nearest = [], []
    for each in observations:
        with np.errstate(all="ignore"):
            stored, seen = (np.sqrt(part.variance + each.stored.epsilon) for part in (each.stored, each.moments))
            shift = float(np.median(abs(each.moments.mean - each.stored.mean) / stored))
            stretch = float(np.median(abs(np.log(seen / stored))))
        if each.moments.count < 2 or not np.isfinite(shift + stretch):
            continue
        distance = (
            f"in its median channel the mean is off by {shift:.2f} deviations, and the deviation by a factor of "
            f"{np.exp(stretch):.2f}"
        )
        samples = f"the {each.samples:,} sample{'s' * (each.samples != 1)} given"
        # The values of one image are far from independent, so chance is judged by the number of samples.
        excess = max(shift, stretch) - 2 / np.sqrt(each.samples)
        if excess > _NOTABLE:
            message = f"{each.name} does not match {samples}: {distance}. If they are typical, {_RECALIBRATE}."
            findings.append(Finding(each.name, "drift", message, bool(excess > _SERIOUS)))
        else:
            message = f"No batch norm is clearly off on {samples}. The farthest is {each.name}: {distance}."
            nearest.append((excess, Finding(each.name, "drift", message, False)))
    return findings or [finding for _, finding in sorted(nearest, key=lambda entry: entry[0])[-1:]]
