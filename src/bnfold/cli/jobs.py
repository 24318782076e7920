"""What each command does: check the paths, load, call the API, write, show."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

import bnfold
from bnfold.cli import console, inputs
from bnfold.cli.outputs import Outputs
from bnfold.errors import naming
from bnfold.report import Report, terminal
from bnfold.report.text import printable


@dataclass(frozen=True)
class Job:
    """The flags that every command has, as the user gave them."""

    models: Sequence[Path]
    samples: Sequence[Path] | None
    shapes: Sequence[str] | None
    feeds: Sequence[str] | None
    outputs: Sequence[str] | None
    imports: Sequence[str] | None
    trust_code: bool
    verbose: bool
    force: bool
    json: Path | None
    html: Path | None = None
    out: Path | None = None


@dataclass
class _Work:
    """A job's loaded arguments, and the places for what comes of them."""

    models: list[Any]
    examples: list[Any]
    request: dict[str, Any]
    result: Any = None
    new_model: Any = None


def fold(job: Job, *, bench: bool, **options: Any) -> None:
    with _working(job) as work:
        work.new_model, work.result = bnfold.fold(
            work.models[0], *work.examples, target=job.out, **options, **work.request
        )
        if bench:
            timing = bnfold.bench(work.models[0], work.new_model, *work.examples, **work.request)
            work.result = replace(work.result, timing=timing)


def inspect(job: Job, **options: Any) -> None:
    with _working(job) as work:
        work.result = bnfold.inspect(work.models[0], *work.examples, **options, **work.request)


def verify(job: Job) -> None:
    with _working(job) as work:
        work.result = bnfold.verify(*work.models, *work.examples, **work.request)
    if not work.result.ok:
        raise typer.Exit(console.DIFFERENT)


def bench(job: Job) -> None:
    with _working(job) as work:
        work.result = bnfold.bench(*work.models, *work.examples, **work.request)


def recalibrate(job: Job, **options: Any) -> None:
    with _working(job) as work:
        work.new_model, work.result = bnfold.recalibrate(work.models[0], work.examples[0], **options, **work.request)


@contextmanager
def _working(job: Job) -> Iterator[_Work]:
    """Whatever can be refused without a framework is refused before one is imported."""
    with console.running(*job.models, verbose=job.verbose) as lines:
        sources = [*job.models, *(job.samples or ())]
        outputs = Outputs(sources, job.force, job.out, job.json, job.html)
        outputs.check()
        request = inputs.request(job.shapes, job.feeds, job.outputs)
        examples = [inputs.load_arrays(path) for path in job.samples or ()]
        work = _Work(inputs.load_models(job.models, job.imports, job.trust_code), examples, request)
        with naming(*sources):
            yield work
        work.models.clear()  # Saving needs memory of its own.
        outputs.write(work.result, work.new_model)
        lines.extend(_describe(work.result))
        lines.extend((printable(f"Wrote {path}"), "") for path in (job.out, job.json, job.html) if path)


def _describe(result: Any) -> Iterator[terminal.Line]:
    if isinstance(result, Report):
        return terminal.lines(result)
    return ((printable(line), "") for line in str(result).split("\n"))
