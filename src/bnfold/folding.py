"""From a graph to a proven model: plan, write and verify, keeping whatever cannot be verified."""

from collections.abc import Sequence
from dataclasses import dataclass

from bnfold import progress
from bnfold.adapters.protocol import Subject
from bnfold.errors import VerificationError
from bnfold.graph import Graph, Node, Refusal
from bnfold.measure.results import Verification
from bnfold.measure.verification import Reference, verify_fold
from bnfold.plan import Plan, plan

_NEAR_MISS = 8  # An error within this many tolerances is lost precision, which keeping the batch norm cures.
_RETREATS = 4


@dataclass(frozen=True)
class Folded:
    subject: Subject
    plan: Plan
    verification: Verification


def fold_and_verify(reference: Reference, graph: Graph, keep: Sequence[str], *, exhaustive: bool) -> Folded:
    locked: dict[Node, Refusal] = {}
    retreats = 0
    while True:
        progress.step("Folding")
        planned = plan(graph, keep=keep, exhaustive=exhaustive, locked=locked)
        subject = reference.subject.write(planned.edits)
        outcome = verify_fold(reference, subject, graph, planned.regions)
        problems = {region: f"could not be verified: {cause}" for region, cause in outcome.unchecked.items()}
        if not outcome.verification.ok:
            region, comparison = outcome.first_failure or (None, None)
            retreats += 1
            if (
                not (region and comparison and comparison.error <= _NEAR_MISS * comparison.tolerance)
                or retreats > _RETREATS
            ):
                raise VerificationError(f"the folded model failed verification. {outcome.verification}")
            problems[region] = f"would cost too many digits: {comparison.name} would be off by {comparison.error:.1e}"
        if not problems:
            return Folded(subject, planned, outcome.verification)
        # Locked nodes get no edits, so each round has fewer that could.
        for region, problem in problems.items():
            locked.update(dict.fromkeys(region.nodes, Refusal(f"a change around {region.nodes[0].name} {problem}")))
