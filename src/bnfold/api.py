"""The public calls, and the whole flow: read, plan, write, verify, report."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bnfold import opening, progress
from bnfold.epsilon import blame_epsilon
from bnfold.errors import InputError
from bnfold.folding import fold_and_verify
from bnfold.measure import running
from bnfold.measure.drift import measure_drift
from bnfold.measure.results import Timing, Verification
from bnfold.measure.timing import race, timing
from bnfold.measure.verification import verify_pair
from bnfold.opening import Names, Shapes
from bnfold.plan import broken_norms, plan
from bnfold.report import Report, build_report
from bnfold.statistics.health import diagnose
from bnfold.tuning import fastest


def fold(
    model: Any,
    *examples: Any,
    keep: Names = (),
    exhaustive: bool = False,
    tune: bool = False,
    trust_examples: bool = False,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
    target: str | os.PathLike[str] | None = None,
) -> tuple[Any, Report]:
    """A verified copy of the model without the batch norms that can go, and a report. The original is untouched.

    Args:
        examples: Each is one call's input. Optional for models that declare their inputs.
        keep: Names or globs of batch norms to leave.
        exhaustive: Also make the rewrites that remove a batch norm without saving time.
        tune: Time the layouts and kernels available here, and return the fastest model that verifies.
        trust_examples: The examples show every path through a PyTorch model.
        feed: Inputs to pin to constants.
        outputs: The tensors to keep.
        shape: Sizes for generated inputs, by name.
        target: The path that the result will be saved to, as some formats cannot hold every rewrite.
    """
    request = opening.request(feed, outputs, shape, trust_examples=trust_examples, target=target)
    framework, reference = opening.open_reference(model, examples, request)
    graph, keep = opening.read_graph(reference, keep)
    if broken := broken_norms(graph):
        raise InputError(
            f"the statistics of {broken[0]} give NaN or infinity, as a negative variance does: inspect shows the "
            "cause, and recalibrate repairs them"
        )
    folded = fold_and_verify(reference, graph, keep, exhaustive=exhaustive)
    folded, trials, speed = fastest(reference, graph, folded, keep) if tune else (folded, [], None)
    report = build_report(
        framework,
        graph,
        folded.plan,
        verification=folded.verification,
        notes=[*reference.subject.notes, *folded.subject.notes],
        findings=diagnose(graph),
        trials=trials,
    )
    return folded.subject.model, replace(report, timing=speed)


def inspect(
    model: Any,
    *examples: Any,
    keep: Names = (),
    exhaustive: bool = False,
    tune: bool = False,
    trust_examples: bool = False,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
    target: str | os.PathLike[str] | None = None,
) -> Report:
    """What `fold` would do with the same options, and the health of the statistics. Nothing is written or tuned."""
    request = opening.request(feed, outputs, shape, trust_examples=trust_examples, target=target)
    framework, reference = opening.open_reference(model, examples, request)
    graph, keep = opening.read_graph(reference, keep)
    planned = plan(graph, keep=keep, exhaustive=exhaustive)
    findings = diagnose(graph) + measure_drift(reference.subject, graph, reference.examples)
    return build_report(framework, graph, planned, notes=reference.subject.notes, findings=findings)


def verify(
    original: Any,
    candidate: Any,
    *examples: Any,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
) -> Verification:
    """Whether two models compute the same function up to rounding, whoever folded them."""
    reference, other = opening.open_pair(original, candidate, examples, opening.request(feed, outputs, shape))
    verification = verify_pair(reference, other)
    return verification if verification else blame_epsilon(reference, other, verification)


def bench(
    original: Any,
    candidate: Any,
    *examples: Any,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
) -> Timing:
    """How many times as fast the candidate is, from interleaved calls on the first example."""
    reference, other = opening.open_pair(original, candidate, examples, opening.request(feed, outputs, shape))
    progress.step("Timing")
    sample, call = running.timed_call(reference.subject, reference.request, reference.examples)
    times = race([call, other.timer(running.for_model(sample, reference.subject, other))])
    return timing(*times.T)
