"""Measuring the batch norms' inputs on the user's samples, to compare them with what is stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bnfold import progress
from bnfold.adapters.protocol import Sample, Subject
from bnfold.errors import CannotRun
from bnfold.graph import Affine, Graph
from bnfold.statistics.health import Finding, Observation, drifts
from bnfold.statistics.moments import Moments

_TAPS_AT_ONCE = 16
"""A run holds every tensor that it is asked for."""


def measure_drift(subject: Subject, graph: Graph, samples: Sequence[Sample]) -> list[Finding]:
    if not samples:
        return []
    progress.step("Comparing the statistics with the samples")
    norms = [
        (node, op.scale.ndim, op.statistics)
        for node in graph.nodes
        if isinstance(op := node.op, Affine) and op.statistics and len(op.scale) == op.scale.size
    ]
    moments: dict[str, Moments] = {}
    rows: Counter[str] = Counter()
    for start in range(0, len(norms), _TAPS_AT_ONCE):
        group = norms[start : start + _TAPS_AT_ONCE]
        try:
            run = subject.runner(list(dict.fromkeys(node.inputs[0] for node, _, _ in group)))
            for taps in (run(sample).taps for sample in samples):
                for node, axes_from_end, stored in group:
                    if (values := taps.get(node.inputs[0])) is not None and len(stored.mean) == values.shape[
                        -axes_from_end
                    ]:
                        part = Moments.of(values, -axes_from_end)
                        moments[node.name] = moments.get(node.name, Moments.none(len(stored.mean))).merge(part)
                        rows[node.name] += len(values)
        except CannotRun as error:
            return [Finding("", "drift", f"The statistics were not compared with the samples: {error}", False)]
    stored_by_name = {node.name: stored for node, _, stored in norms}
    return drifts([Observation(name, stored_by_name[name], seen, rows[name]) for name, seen in moments.items()])
