"""Trying what a framework offers on this machine, and keeping the fastest model that verifies."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from bnfold import progress
from bnfold.adapters.protocol import Sample, Variant
from bnfold.errors import CannotRun, VerificationError
from bnfold.folding import Folded, fold_and_verify
from bnfold.graph import Graph
from bnfold.measure import running
from bnfold.measure.results import Timing, Trial
from bnfold.measure.timing import race, timing
from bnfold.measure.verification import Reference, verify_outputs
from bnfold.plan import plan

BUDGET_SECONDS = 120.0
"""No candidate that compiles is started after this."""
_CLEAR_GAIN = 1.02  # A later, more elaborate candidate has to win by more than noise.
_SECONDS_EACH = 0.7


def fastest(
    reference: Reference, graph: Graph, folded: Folded, keep: Sequence[str]
) -> tuple[Folded, list[Trial], Timing]:
    """The winner, every candidate's outcome, and the winner's timing against the original."""
    deadline = time.perf_counter() + BUDGET_SECONDS
    sample, original = running.timed_call(reference.subject, reference.request, reference.examples)
    entrants = {"folded": (folded, folded.subject.timer(sample))}
    dropouts = []
    for name, compiles, build in _candidates(reference, graph, folded, keep, sample):
        progress.step(f"Tuning: {name}")
        try:
            if compiles and time.perf_counter() > deadline:
                raise CannotRun(f"the budget of {BUDGET_SECONDS:.0f} s was spent")
            candidate = build()
            entrants[name] = candidate, candidate.subject.timer(sample)
        except (CannotRun, VerificationError) as error:
            dropouts.append(Trial(name, None, str(error)))
    progress.step("Timing the candidates")
    times = race([original, *(call for _, call in entrants.values())], _SECONDS_EACH * (len(entrants) + 1))
    timings = {name: timing(times[:, 0], times[:, column]) for column, name in enumerate(entrants, 1)}
    best = max(result.speedup for result in timings.values())
    winner = next(name for name, result in timings.items() if result.speedup * _CLEAR_GAIN >= best)
    trials = [Trial(name, result.speedup, "verified", name == winner) for name, result in timings.items()]
    return entrants[winner][0], trials + dropouts, timings[winner]


def _candidates(
    reference: Reference, graph: Graph, folded: Folded, keep: Sequence[str], sample: Sample
) -> Iterator[tuple[str, bool, Callable[[], Folded]]]:
    if len(plan(graph, keep=keep, exhaustive=True).folds) > len(folded.plan.folds):
        yield "folded exhaustively", False, partial(fold_and_verify, reference, graph, keep, exhaustive=True)
    for variant in sorted(folded.subject.variants(sample), key=lambda variant: variant.compiles):
        yield variant.name, variant.compiles, partial(_verified, reference, graph, folded, variant)


def _verified(reference: Reference, graph: Graph, folded: Folded, variant: Variant) -> Folded:
    subject = variant.build()
    verification = verify_outputs(reference, subject, graph)
    if not verification.ok:
        raise VerificationError(verification.explanation)
    return replace(folded, subject=subject, verification=verification)
