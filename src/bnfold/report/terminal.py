"""The report as lines of text. The verdict comes last, where a terminal leaves it in view."""

from collections.abc import Iterator, Sequence

from bnfold.report.data import Report
from bnfold.report.text import listing, printable

type Line = tuple[str, str]
"""Text, and the Rich style in which a terminal shows it."""

_WIDEST_COLUMN = 72
_WIDE_SPREAD = 16
"""Quantised with one range for the whole kernel, the median channel then loses four bits."""


def plain(report: Report) -> str:
    return "\n".join(text for text, _ in lines(report))


def lines(report: Report) -> Iterator[Line]:
    yield from _table(
        ("Removed", "Into", "How"), [(entry.name, listing(entry.into), entry.how) for entry in report.removed]
    )
    yield from _table(
        ("Also folded", "Into", "How"), [(entry.name, listing(entry.into), entry.how) for entry in report.absorbed]
    )
    yield from _table(("Merged into", "Branches"), [(entry.name, listing(entry.branches)) for entry in report.merged])
    yield from _table(
        ("Kept", "Why"),
        [(entry.name, "; ".join(filter(None, (entry.reason, entry.remedy)))) for entry in report.kept],
        "yellow",
    )
    # After a fold, oddities that change nothing would bury the result; the page and `inspect` have them.
    findings = [finding for finding in report.findings if finding.serious or report.verification is None]
    yield from _table(
        ("Statistics of", "Finding"),
        [(finding.name, ("serious: " if finding.serious else "") + finding.message) for finding in findings],
    )
    yield from _table(
        ("Tried", "Speed-up", "Outcome"),
        [
            (trial.name + " (chosen)" * trial.chosen, f"{trial.speedup:.2f}" if trial.speedup else "-", trial.outcome)
            for trial in report.trials
        ],
    )
    for note in (*report.notes, *_spread_note(report)):
        yield printable(f"Note: {note}"), ""
    yield report.verdict, "bold"
    if report.verification is not None:
        yield printable(report.verification.explanation), "green" if report.verification.ok else "red"
    if report.timing:
        yield f"{report.timing}.", ""


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], style: str = "") -> Iterator[Line]:
    """Columns are padded but never cut or wrapped, so that a name can be copied into --keep."""
    if not rows:
        return
    table = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        yield "  ".join(map(str.ljust, row, widths, strict=False)).rstrip(), style if number else "bold"
    yield "", ""


def _spread_note(report: Report) -> Iterator[str]:
    widened = [spread for spread in report.spreads if spread.after > max(_WIDE_SPREAD, 2 * spread.before)]
    if widened:
        worst = max(widened, key=lambda spread: spread.after)
        yield (
            f"if you quantise, do so per channel: the widest channel of {worst.name} now has {worst.after:,.0f} times "
            f"the range of its median one (before: {worst.before:,.1f})."
        )
