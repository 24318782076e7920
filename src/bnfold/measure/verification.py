"""Proving two models equal: by their outputs, by the tensors at the edges of changed regions, or region by region."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bnfold import progress
from bnfold.adapters.protocol import Request, Sample, Subject
from bnfold.errors import CannotRun, Error, InputError, VerificationError
from bnfold.graph import Affine, Array, Edits, Graph, Linear, NewWeights, Node, Opaque, Tensor
from bnfold.measure import running
from bnfold.measure.comparing import Baseline, Label, Run, Values, compare, is_erratic
from bnfold.measure.distance import Value
from bnfold.measure.regions import compare_region
from bnfold.measure.results import Comparison, Verification
from bnfold.measure.samples import MODEL_SIZES, generate, has_exact_data, is_float, jitter, resolution, with_short_batch
from bnfold.measure.verdict import verdict
from bnfold.plan import Region

type Taps = Mapping[Label, Tensor]


@dataclass(frozen=True)
class Reference:
    """The original, and what to run it on."""

    subject: Subject
    request: Request
    examples: Sequence[Sample]


@dataclass(frozen=True)
class Outcome:
    verification: Verification
    unchecked: Mapping[Region, str]
    """The regions that could not be compared at all, each with the cause."""
    first_failure: tuple[Region, Comparison] | None


def verify_fold(reference: Reference, folded: Subject, graph: Graph, regions: Sequence[Region]) -> Outcome:
    taps = {Label.of(tensor, "inner"): tensor for region in regions for tensor in region.checks}
    coarsest = coarsest_bit(graph)
    try:
        found, inputs = _compare_briefly(reference, folded, taps, graph) or _compare_whole(
            reference, folded, taps, taps, graph
        )
        cause = "the whole model's run says nothing about them"
    except CannotRun as error:
        found, inputs, cause = {}, 0, f"the whole model cannot be run ({error})"
    alone, unchecked = 0, {}
    for region in regions if all(comparison.ok for comparison in found.values()) else ():
        seen = [found.get(Label.of(tensor, "inner")) for tensor in region.checks]
        if all(comparison and comparison.informative for comparison in seen):
            continue
        progress.step(f"Verifying the region around {region.nodes[0].name}")
        try:
            found |= compare_region(reference.subject, folded, region, coarsest)
            alone += 1
        except CannotRun as error:
            if not all(comparison and not is_erratic(comparison) for comparison in seen):
                unchecked[region] = str(error)
    failed = {label.tensor: comparison for label, comparison in found.items() if not comparison.ok}
    failures = ((region, failed[tensor]) for region in regions for tensor in region.checks if tensor in failed)
    note = f"{alone} of {len(regions)} changed regions were verified on their own, as {cause}." if alone else ""
    return Outcome(verdict(list(found.values()), inputs, note), unchecked, next(failures, None))


def verify_pair(reference: Reference, candidate: Subject) -> Verification:
    """Compare any two models by their outputs and, where those say nothing, by what enters the ops that both share."""
    found, inputs = _compare_whole(reference, candidate, {}, {}, None)
    # An output that rounding never moves, such as a class, is as blind to small faults.
    telling = all(comparison.informative and comparison.rounding for comparison in found.values())
    if telling and all(comparison.ok for comparison in found.values()):
        return verdict(list(found.values()), inputs)
    graph = reference.subject.read(reference.examples)
    taps: Taps = {}
    twins: Taps = {}
    if not telling:
        examples = [running.for_model(example, reference.subject, candidate) for example in reference.examples]
        taps, twins = _shared_opaque_inputs(graph, candidate.read(examples))
    if taps or coarsest_bit(graph) >= min(comparison.rounding for comparison in found.values()):
        found, inputs = _compare_whole(reference, candidate, taps, twins, graph)
    return verdict(list(found.values()), inputs, needs_evidence=True)


def verify_outputs(reference: Reference, candidate: Subject, graph: Graph) -> Verification:
    """Compare by the outputs alone, for a candidate whose inside cannot be seen."""
    found, inputs = _compare_whole(reference, candidate, {}, {}, graph)
    return verdict(list(found.values()), inputs, needs_evidence=True)


def coarsest_bit(graph: Graph) -> float:
    """The last bit of the coarsest dtype that a layer computes in, which may not be that of the outputs."""
    dtypes = {node.output.dtype for node in graph.nodes if isinstance(node.op, Linear | Affine)}
    return max(map(resolution, dtypes), default=0.0)


def _compare_briefly(
    reference: Reference, folded: Subject, taps: Taps, graph: Graph
) -> tuple[dict[Label, Comparison], int] | None:
    """A proof on the first rows of a long declared batch. Whatever falls short is left to the whole batch."""
    inputs = None if reference.examples or reference.request.shape else with_short_batch(reference.subject.inputs or ())
    if inputs is None:
        return None
    try:
        found, count = _compare_whole(
            replace(reference, examples=next(generate(inputs, MODEL_SIZES))), folded, taps, taps, graph
        )
    except Error:
        return None
    return (found, count) if all(each.ok and each.informative for each in found.values()) else None


def _compare_whole(
    reference: Reference, candidate: Subject, taps: Taps, twins: Taps, graph: Graph | None
) -> tuple[dict[Label, Comparison], int]:
    # One runner at a time, as each may hold a copy of the weights.
    progress.step("Running the original")
    baseline = _baseline(reference, _runner(reference.subject, taps), coarsest_bit(graph) if graph else 0)
    progress.step("Comparing the two models")
    results = _candidate_results(reference.subject, candidate, twins, baseline)
    nudged = None
    if graph and has_exact_data(baseline.samples[0]):
        nudged = partial(_nudged_runner, reference.subject, graph, taps)
    return compare(baseline, results, lambda: _runner(reference.subject, taps), nudged), len(baseline.samples)


def _nudged_runner(subject: Subject, graph: Graph, taps: Taps) -> Run:
    """The original with the kernels of its first layers moved by a last bit, in place of inputs that have none."""

    def nudged(op: Linear) -> Array:
        return jitter(op.kernel.load().astype(op.kernel.dtype), np.random.default_rng(3), 0)

    weighted = graph.after_weights()
    weights = {
        node: NewWeights(partial(nudged, node.op), None)
        for node in graph.nodes
        if isinstance(node.op, Linear) and not node.locked and weighted.isdisjoint(node.inputs)
    }
    return _runner(subject.write(Edits(weights)), taps)


def _runner(subject: Subject, taps: Taps) -> Run:
    run = subject.runner(list(dict.fromkeys(taps.values())))

    def values(sample: Sample) -> Values:
        result = run(sample)
        outputs = {Label(name, "output"): Value.whole(np.asarray(array)) for name, array in result.outputs.items()}
        inner = {label: Value.thinned(result.taps[tensor]) for label, tensor in taps.items() if tensor in result.taps}
        return outputs | inner

    return values


def _baseline(reference: Reference, run: Run, coarsest: float) -> Baseline:
    runs = running.run_model(reference.subject, reference.request, reference.examples, run)
    if not runs[0][1]:
        raise InputError("the model returns no tensor to compare")
    sound = [(sample, values) for sample, values in runs if not _outputs_with_nan(values)]
    if not sound:
        for name, array in runs[0][0].arrays.items():
            if is_float(array.dtype) and not np.isfinite(array).all():
                raise InputError(f"the sample for {name!r} holds NaN or infinity as {array.dtype}; give a finite one")
        raise InputError(
            f"the original gives NaN in {_outputs_with_nan(runs[0][1])[0]!r} on every input tried, so nothing can be "
            "compared: check its weights and statistics with inspect, or give a real input with --sample"
        )
    return Baseline.of(run, sound, coarsest)


def _outputs_with_nan(values: Values) -> list[str]:
    return [
        label.name
        for label, value in values.items()
        if label.where == "output" and is_float(value.elements.dtype) and np.isnan(value.elements).any()
    ]


def _candidate_results(original: Subject, candidate: Subject, taps: Taps, baseline: Baseline) -> Iterator[Values]:
    try:
        run = _runner(candidate, taps)
        for sample, expected in zip(baseline.samples, baseline.values, strict=True):
            yield _under_names_of(expected, run(running.for_model(sample, original, candidate)))
    except CannotRun as error:
        raise VerificationError(f"the original runs, but the other model does not: {error}") from error


def _under_names_of(expected: Values, actual: Values) -> Values:
    """Outputs pair by name; if another tool renamed them, by position."""
    ours, theirs = ([label for label in values if label.where == "output"] for values in (expected, actual))
    if set(ours) <= set(theirs) or len(ours) != len(theirs):
        return actual
    return {**actual, **{label: actual[other] for label, other in zip(ours, theirs, strict=True)}}


def _shared_opaque_inputs(first: Graph, second: Graph) -> tuple[Taps, Taps]:
    """No fold changes what enters an opaque op, so those tensors must agree whoever folded the model."""

    def by_name(graph: Graph) -> dict[tuple[str, str], Node]:
        named: dict[tuple[str, str], list[Node]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Opaque):
                for name in {node.name, *(tensor.name for tensor in node.outputs)}:
                    named.setdefault((node.kind, name), []).append(node)
        return {key: nodes[0] for key, nodes in named.items() if len(nodes) == 1}

    weighted, theirs = first.after_weights(), by_name(second)
    pairs = [
        (tensor, twin)
        for key, node in by_name(first).items()
        if key in theirs and len(theirs[key].inputs) == len(node.inputs)
        for tensor, twin in zip(node.inputs, theirs[key].inputs, strict=True)
        if tensor in weighted and resolution(tensor.dtype)
    ]
    return {Label.of(ours, "inner"): ours for ours, _ in pairs}, {Label.of(ours, "inner"): twin for ours, twin in pairs}
