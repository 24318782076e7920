"""The five commands and their flags. The work is imported on use, so that --help loads no more than Typer."""

from typing import Annotated

import typer

from bnfold.cli import options as o

app = typer.Typer(
    help="Fold batch norms into neighbouring weights, prove the result equal, and show the time saved.",
    epilog="Exit status: 0 done, 1 verification failed, 2 bad input. Options that name things may be repeated.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"bnfold {version('bnfold')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def fold(
    model: o.Model,
    out: o.Out,
    samples: o.Samples = None,
    shapes: o.Shapes = None,
    feeds: o.Feeds = None,
    outputs: o.Outputs = None,
    keep: o.Keep = None,
    exhaustive: o.Exhaustive = False,
    tune: o.Tune = False,
    bench: o.Bench = False,
    imports: o.Imports = None,
    trust_code: o.TrustCode = False,
    json: o.Json = None,
    html: o.Html = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Fold, verify and save a model."""
    from bnfold.cli import jobs

    job = jobs.Job([model], samples, shapes, feeds, outputs, imports, trust_code, verbose, force, json, html, out)
    jobs.fold(job, bench=bench, keep=keep or (), exhaustive=exhaustive, tune=tune)


@app.command()
def inspect(
    model: o.Model,
    samples: o.Samples = None,
    shapes: o.Shapes = None,
    feeds: o.Feeds = None,
    outputs: o.Outputs = None,
    keep: o.Keep = None,
    exhaustive: o.Exhaustive = False,
    tune: o.Tune = False,
    imports: o.Imports = None,
    trust_code: o.TrustCode = False,
    json: o.Json = None,
    html: o.Html = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Show what fold would do, and the health of the statistics."""
    from bnfold.cli import jobs

    job = jobs.Job([model], samples, shapes, feeds, outputs, imports, trust_code, verbose, force, json, html)
    jobs.inspect(job, keep=keep or (), exhaustive=exhaustive, tune=tune)


def _comparison(
    context: typer.Context,
    original: o.Original,
    candidate: o.Candidate,
    samples: o.Samples = None,
    shapes: o.Shapes = None,
    feeds: o.Feeds = None,
    outputs: o.Outputs = None,
    imports: o.Imports = None,
    trust_code: o.TrustCode = False,
    json: o.Json = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    from bnfold.cli import jobs

    job = jobs.Job([original, candidate], samples, shapes, feeds, outputs, imports, trust_code, verbose, force, json)
    (jobs.verify if context.info_name == "verify" else jobs.bench)(job)


app.command("verify", help="Check that two models compute the same function.")(_comparison)
app.command("bench", help="Time two models against each other.")(_comparison)


@app.command()
def recalibrate(
    model: o.Model,
    data: o.Data,
    out: o.Out,
    exact: o.Exact = False,
    keep: o.Keep = None,
    shapes: o.Shapes = None,
    feeds: o.Feeds = None,
    outputs: o.Outputs = None,
    imports: o.Imports = None,
    trust_code: o.TrustCode = False,
    json: o.Json = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Measure each batch norm's statistics again, on real data."""
    from bnfold.cli import jobs

    job = jobs.Job([model], [data], shapes, feeds, outputs, imports, trust_code, verbose, force, json, out=out)
    jobs.recalibrate(job, exact=exact, keep=keep or ())
