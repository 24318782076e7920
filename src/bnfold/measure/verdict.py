"""The verdict on a set of comparisons, in words."""

import math
from collections.abc import Sequence

from bnfold.measure.results import Comparison, Verification


def verdict(
    comparisons: Sequence[Comparison], inputs: int, note: str = "", *, needs_evidence: bool = False
) -> Verification:
    """With `needs_evidence`, agreement only in tensors that say nothing is no proof."""
    failed = [comparison for comparison in comparisons if not comparison.ok]
    telling = [comparison for comparison in comparisons if comparison.informative]
    outputs = [comparison for comparison in telling if comparison.where == "output"]
    if failed:
        decisive, text = failed[0], _difference(failed)
    elif telling:
        decisive = max(outputs or telling, key=lambda comparison: comparison.error)
        text = _agreement(decisive, comparisons, inputs)
    else:
        decisive = Comparison("", "output", 0.0, 0.0, 0.0, informative=False)
        text = (
            "Not proven: the original's outputs are constant, saturated or random on the inputs tried, and no inner "
            "tensor could be compared. Give a real input with --sample."
            if needs_evidence
            else "No weight was changed, so there is nothing to compare."
        )
    ok = not failed and bool(telling or not needs_evidence)
    explanation = f"{text} {note}".strip()
    return Verification(
        ok, decisive.error, decisive.rounding, decisive.tolerance, explanation, inputs, tuple(comparisons)
    )


def _difference(failed: Sequence[Comparison]) -> str:
    first = failed[0]
    subject = f"{'output' if first.where == 'output' else 'inner tensor'} {first.name}"
    if math.isnan(first.error):
        text = f"Different: {subject} has NaN or infinity where the original has none."
    elif math.isinf(first.error):
        text = f"Different: {subject} is missing, infinite or of another shape."
    else:
        text = (
            f"Different: {subject} is off by {first.error:.1e} of its size, where rounding explains "
            f"{first.rounding:.1e} and at most {first.tolerance:.1e} is allowed."
        )
    origin = next((comparison for comparison in failed if comparison.where != "output"), first)
    return text if origin is first else f"{text} It first shows in {origin.name}."


def _agreement(decisive: Comparison, comparisons: Sequence[Comparison], inputs: int) -> str:
    subject = "outputs" if decisive.where == "output" else "inner tensors"
    over = f" on {inputs} input{'s' * (inputs > 1)}" if inputs else ""
    text = (
        f"Equal up to rounding: the {subject} differ by at most {decisive.error:.1e} of their size{over}, and the "
        f"original's own rounding is {decisive.rounding:.1e}."
    )
    mute = [
        comparison.name for comparison in comparisons if comparison.where == "output" and not comparison.informative
    ]
    inner = sum(comparison.where == "inner" and comparison.informative for comparison in comparisons)
    if mute:
        text += f" The output {mute[0]} is constant, saturated or random on these inputs, so it proves nothing."
    if inner and decisive.where == "output":
        text += f" {inner} inner tensor{'s agree' if inner > 1 else ' agrees'} too."
    return text
