"""From a graph to a proven model: plan, write and verify, keeping whatever cannot be verified."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bnfold import progress
from bnfold.adapters.protocol import Subject
from bnfold.errors import VerificationError
from bnfold.graph import Graph, Node, Refusal
from bnfold.measure.results import Verification
from bnfold.measure.verification import Reference, verify_fold
from bnfold.plan import Plan, plan


@dataclass(frozen=True)
class Folded:
    subject: Subject
    plan: Plan
    verification: Verification


def fold_and_verify(reference: Reference, graph: Graph, keep: Sequence[str], *, exhaustive: bool) -> Folded:
    locked: dict[Node, Refusal] = {}
    while True:
        progress.step("Folding")
        planned = plan(graph, keep=keep, exhaustive=exhaustive, locked=locked)
        subject = reference.subject.write(planned.edits)
        verification, unchecked = verify_fold(reference, subject, graph, planned.regions)
        if not verification.ok:
            raise VerificationError(f"the folded model failed verification. {verification}")
        if not unchecked:
            return Folded(subject, planned, verification)
        # Locked nodes get no edits, so each round has fewer that could.
        for region, cause in unchecked.items():
            refusal = Refusal(f"a change around {region.nodes[0].name} could not be verified: {cause}")
            locked.update(dict.fromkeys(region.nodes, refusal))
