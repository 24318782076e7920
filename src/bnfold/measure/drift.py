"""Measuring the batch norms' inputs on the user's samples, to compare them with what is stored."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from bnfold import progress
from bnfold.adapters.protocol import Sample, Subject
from bnfold.errors import CannotRun
from bnfold.graph import Affine, Graph, Statistics, Tensor
from bnfold.statistics.health import Finding, Observation, drifts
from bnfold.statistics.moments import Moments, merged

_NORMS_AT_ONCE = 16
"""A run holds every tensor that it is asked for."""


def measure_drift(subject: Subject, graph: Graph, samples: Sequence[Sample]) -> list[Finding]:
    if not samples:
        return []
    progress.step("Comparing the statistics with the samples")
    norms: dict[str, tuple[Statistics, int, list[Tensor]]] = {}
    for node in graph.nodes:
        if isinstance(op := node.op, Affine) and op.statistics and len(op.scale) == op.scale.size:
            norms.setdefault(node.name, (op.statistics, -op.scale.ndim, []))[2].append(node.inputs[0])
    names, observations = list(norms), []
    for start in range(0, len(names), _NORMS_AT_ONCE):
        group = {name: norms[name] for name in names[start : start + _NORMS_AT_ONCE]}
        try:
            observations += _observe(subject, group, samples)
        except CannotRun as error:
            return [Finding("", "drift", f"The statistics were not compared with the samples: {error}", False)]
    return drifts(observations)


def _observe(
    subject: Subject, norms: Mapping[str, tuple[Statistics, int, list[Tensor]]], samples: Sequence[Sample]
) -> list[Observation]:
    """`norms` gives each one's statistics, its channel axis, and its input at each of its calls."""
    run = subject.runner(list(dict.fromkeys(tensor for _, _, inputs in norms.values() for tensor in inputs)))
    parts: dict[str, list[Moments]] = defaultdict(list)
    rows: Counter[str] = Counter()
    for taps in (run(sample).taps for sample in samples):
        for name, (stored, axis, inputs) in norms.items():
            seen = [taps[tensor] for tensor in inputs if tensor in taps]
            if seen := [values for values in seen if values.ndim >= -axis and values.shape[axis] == len(stored.mean)]:
                parts[name] += (Moments.of(values, axis) for values in seen)
                rows[name] += len(seen[0])
    return [Observation(name, norms[name][0], merged(parts[name]), rows[name]) for name in parts]
