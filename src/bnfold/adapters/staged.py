"""Recalibrating a model that is a static graph: it is cut at its batch norms, and run a stage at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bnfold.adapters import feeding
from bnfold.adapters.protocol import Subject
from bnfold.errors import InputError
from bnfold.graph import Affine, Array, Edits, Graph, Node, Statistics
from bnfold.statistics.batches import Batch
from bnfold.statistics.calibrator import Alone, Job, Stored, Visit
from bnfold.statistics.moments import Moments, merged

type Values = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Operation:
    """One of the framework's nodes, by the names of the values that it reads and writes."""

    reads: Sequence[str]
    writes: Sequence[str]
    source: Any


@dataclass(frozen=True, eq=False)
class Cut:
    """A batch norm between two named values. NumPy applies it, so its statistics can change between runs."""

    node: Node
    statistics: Statistics
    reads: str
    writes: str
    axis: int
    dtype: np.dtype[Any]
    """That of its stored statistics."""


@dataclass(eq=False)
class Stage:
    """What computes one batch norm's input from the model's inputs and from what earlier stages left."""

    operations: list[Operation] = field(default_factory=list)
    """In no order."""
    sources: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)


type Compile = Callable[[Stage, Values], Callable[[Values], Values]]
"""Makes a function from the stage's sources to its targets, given the sources' first values."""


def refuse_live_options(job: Job, kind: str) -> None:
    if job.inplace or job.forward:
        raise InputError(f"inplace= and forward= do not apply to {kind}: pass its inputs, and use the model returned")


class StagedCalibrator(Alone):
    """`inputs` name the values of the subject's inputs. `operations` and `cuts` are in order, producers first."""

    staged = True

    def __init__(
        self,
        subject: Subject,
        graph: Graph,
        inputs: Sequence[str],
        operations: Sequence[Operation],
        cuts: Sequence[Cut],
        compile_stage: Compile,
    ) -> None:
        self.graph = graph
        self.notes = list(subject.notes)
        self.skipped = {name: refusal.reason for name, refusal in graph.unreadable}
        self._subject, self._inputs, self._compile = subject, inputs, compile_stage
        self._cuts: dict[str, Cut] = {}
        for cut in cuts:
            if cut.node.locked:
                self.skipped[cut.node.name] = cut.node.locked.reason
            else:
                self._cuts[cut.node.name + (f" #{len(self._cuts) + 1}" if cut.node.name in self._cuts else "")] = cut
        self.norms = {
            name: Stored(cut.statistics.mean, cut.statistics.variance, cut.statistics.epsilon, cut.dtype)
            for name, cut in self._cuts.items()
        }
        self._current = dict(self.norms)
        self._stages = _stages(inputs, operations, list(self._cuts.values()))
        self._compiled: dict[Stage, Callable[[Values], Values]] = {}
        self._last_use = {
            name: number
            for number, (stage, cut) in enumerate(zip(self._stages, self._cuts.values(), strict=True))
            for name in (*stage.sources, cut.reads)
        }

    def batches(self, data: Any) -> Iterator[Batch]:
        return feeding.declared_batches(data, self._subject.inputs or (), self.notes)

    def store(self, name: str, statistics: Stored) -> None:
        self._current[name] = statistics

    def run(self, batches: Sequence[Batch], visit: Visit) -> int:
        runs = [dict(zip(self._inputs, batch.arrays, strict=True)) for batch in batches]
        largest = 0
        for number, (stage, (name, cut)) in enumerate(zip(self._stages, self._cuts.items(), strict=True)):
            parts = []
            for values in runs:
                self._advance(stage, values, number)
                parts.append(Moments.of(values[cut.reads], cut.axis))
            visit(name, merged(parts))
            largest = max(largest, runs[0][cut.reads].nbytes, sum(map(_size, runs[0].values())) // 2)
            affine = Affine.from_statistics(self._statistics(name), cut.axis, runs[0][cut.reads].ndim)
            for values in runs:
                given = values.pop(cut.reads) if self._last_use[cut.reads] == number else values[cut.reads]
                if cut.writes in self._last_use:
                    values[cut.writes] = _applied(affine, given)
        return largest

    def _advance(self, stage: Stage, values: Values, number: int) -> None:
        if not stage.targets:
            return
        sources = {name: values[name] for name in stage.sources}
        if stage not in self._compiled:
            self._compiled[stage] = self._compile(stage, sources)
        values.update(self._compiled[stage](sources))
        for name in stage.sources:
            if self._last_use[name] == number:
                del values[name]

    def _statistics(self, name: str) -> Statistics:
        stored = self._current[name]
        return replace(self._cuts[name].statistics, mean=stored.mean, variance=stored.variance)

    def result(self) -> Any:
        changed = (name for name in self._cuts if self._current[name] is not self.norms[name])
        return self._subject.write(
            Edits(statistics={self._cuts[name].node: self._statistics(name) for name in changed})
        ).model


def _stages(inputs: Sequence[str], operations: Sequence[Operation], cuts: Sequence[Cut]) -> list[Stage]:
    """An operation runs in the first stage that needs it; one on constants alone, in each that does."""
    producers = {name: operation for operation in operations for name in operation.writes}
    varying = set(inputs)
    for operation in operations:
        if not varying.isdisjoint(operation.reads):
            varying.update(operation.writes)
    homes: dict[str, Stage | None] = dict.fromkeys(inputs)
    stages = []
    for cut in cuts:
        stage, seen, pending = Stage(), set(), [cut.reads]
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            if name in homes:
                stage.sources.append(name)
            elif producer := producers.get(name):
                stage.operations.append(producer)
                seen.update(producer.writes)
                pending += producer.reads
        homes.update((name, stage) for operation in stage.operations for name in operation.writes if name in varying)
        for name in (*stage.sources, cut.reads):
            if (home := homes.get(name, stage)) and name not in home.targets:
                home.targets.append(name)
        homes[cut.writes] = None
        stages.append(stage)
    return stages


def _applied(affine: Affine, values: Array) -> Array:
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    result = values * affine.scale.astype(dtype)
    result += affine.shift.astype(dtype)
    return result.astype(values.dtype, copy=False)


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
