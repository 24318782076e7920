"""The report as one page, with no script and nothing to fetch."""

import html
import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from bnfold.measure.results import Comparison
from bnfold.report.data import Kept, Layer, Merged, Removed, Report
from bnfold.report.diagram import ROW, draw
from bnfold.report.text import listing, printable

_FRAMEWORKS = {"onnx": "ONNX", "keras": "Keras", "tensorflow": "TensorFlow", "torch": "PyTorch"}
_MARKS = {Removed: "removed", Kept: "kept", Merged: "merged"}


def page(report: Report, *, framed: bool = False) -> str:
    fates = [(layer.fate, row) for row, layer in enumerate(report.layers) if layer.fate]
    rows = dict(reversed(fates))
    norms: list[Removed | Kept] = [*report.removed, *report.kept]
    comparisons = report.verification.comparisons if report.verification is not None else ()
    return _ENVIRONMENT.get_template("page.html.jinja").render(
        report=report,
        framed=framed,
        framework=_FRAMEWORKS.get(report.framework, report.framework),
        norms=sorted(norms, key=lambda norm: rows.get(norm, len(report.layers))),
        rows=rows,
        diagram=draw(report.layers),
        row_height=ROW,
        comparisons=sorted(comparisons, key=_closeness_to_failing, reverse=True),
        spreads=sorted(report.spreads, key=lambda spread: spread.after, reverse=True),
    )


def inline(report: Report) -> str:
    """In a frame, so that the page's styles and the notebook's stay apart."""
    source = html.escape(page(report, framed=True))
    return f'<iframe title="bnfold report" style="width:100%;height:640px;border:0" srcdoc="{source}"></iframe>'


def _closeness_to_failing(comparison: Comparison) -> tuple[bool, bool, float]:
    return not comparison.ok, comparison.informative, comparison.error / (comparison.tolerance or 1)


def _mark(item: Layer | Removed | Kept) -> str:
    if not isinstance(item, Layer):
        return _MARKS[type(item)]
    return _MARKS[type(item.fate)] if item.fate else "changed" if item.changed else "plain"


def _on_log_scale(value: float, lowest: int, highest: int) -> str:
    """How far along an axis between two powers of ten, as a CSS percentage."""
    decades = math.log10(max(value, 10.0**lowest)) if math.isfinite(value) else highest
    return f"{100 * min(1, (decades - lowest) / (highest - lowest)):.1f}%"


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    listing=listing,
    mark=_mark,
    on_log_scale=_on_log_scale,
    error=lambda value: f"{value:.1e}".replace("e-0", "e-") if value else "0",
    count=lambda items: f"{len(items):,}",
)
