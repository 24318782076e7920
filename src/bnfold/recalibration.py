"""Measuring each batch norm's statistics again, on real data."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np

from bnfold import opening, progress
from bnfold.adapters import adapter, feeding, framework_of
from bnfold.adapters.binding import no_such
from bnfold.errors import InputError
from bnfold.opening import Names, Shapes
from bnfold.plan import matches, norm_names
from bnfold.report.recalibration import Moved, Recalibration, Unchanged
from bnfold.statistics.calibrator import Calibrator, Job, Stored
from bnfold.statistics.moments import Moments
from bnfold.statistics.solver import HELD_SHARE, Solution, Solver, Watch
from bnfold.statistics.source import Source

_NOT_REACHED = "it never ran as a batch norm on its stored statistics"
_NOT_TOLD_APART = "its statistics cannot be told apart from its scale and shift"
_FEW_SAMPLES = 30


def recalibrate(
    model: Any,
    data: Any,
    *,
    exact: bool = False,
    inplace: bool = False,
    forward: Callable[[Any, Any], object] | None = None,
    keep: Names = (),
    memory: int = 2 << 30,
    distributed: bool = True,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
) -> tuple[Any, Recalibration]:
    """Give each batch norm the mean and unbiased variance that its input has when the result runs over `data`.

    `data` is an array, a tuple or dict of arrays, or an iterable of batches, with or without labels. For anything
    else, `forward(model, batch)` makes the call. Data that runs within `memory` bytes is done exactly; more is done
    to 1% in at most 20 passes, or to 1e-4 with `exact`. `keep` names batch norms to leave. Under `torch.distributed`
    every rank calls this with its own shard, unless `distributed` is false. After an exception, the model is as it was.
    """
    if not (isinstance(memory, Real) and memory > 0):
        raise InputError(f"memory is {memory!r}: give the budget in bytes")
    request = opening.request(feed, outputs, shape)
    module = importlib.import_module(f"{adapter(framework_of(model)).__name__}.recalibrate")
    calibrator: Calibrator = module.open_calibrator(model, request, Job(inplace, forward, distributed))
    unchanged = _left_alone(calibrator, keep)
    names = [name for name in calibrator.norms if name not in unchanged]
    if not names:
        raise _nothing_to_do(unchanged)

    source = Source(lambda: calibrator.batches(data), memory * HELD_SHARE, once=feeding.is_read_once(data))
    final = calibrator.norms
    try:
        # Values that are not finite are found, and named, by the solver.
        with source, _progress_bar(calibrator.leads) as watch, np.errstate(all="ignore"):
            solution = Solver(calibrator, names, source, memory, watch).solve(exact)
        unchanged |= {name: _NOT_REACHED for name in names if name not in solution.measured}
        report = _report(calibrator, solution, unchanged, exact=exact, spooled=source.spooled)
        final = {**final, **{name: solution.statistics[name] for name in solution.measured}}
    finally:
        for name in names:
            calibrator.store(name, final[name])
    return calibrator.result(), report


def _left_alone(calibrator: Calibrator, keep: Names) -> dict[str, str]:
    """Why, for each batch norm that is not to be recalibrated."""
    found = norm_names(calibrator.graph) if calibrator.graph else []
    reasons = {name: _NOT_TOLD_APART for name in found if name not in calibrator.norms} | dict(calibrator.skipped)
    known = [*calibrator.norms, *reasons]
    for pattern in [keep] if isinstance(keep, str) else keep or ():
        if not (kept := [name for name in known if matches(name, pattern)]):
            raise no_such("batch norm", pattern, known)
        reasons |= dict.fromkeys(kept, "keep= names it")
    return reasons


def _nothing_to_do(unchanged: Mapping[str, str]) -> InputError:
    if not unchanged:
        return InputError("the model has no batch norm with stored statistics: recalibrate it before it is folded")
    name, reason = next(iter(unchanged.items()))
    return InputError(f"no batch norm can be recalibrated ({name}: {reason})")


def _report(
    calibrator: Calibrator, solution: Solution, unchanged: Mapping[str, str], *, exact: bool, spooled: bool
) -> Recalibration:
    if not solution.measured:
        raise _nothing_to_do(unchanged)
    layers = tuple(
        _moved(name, calibrator.norms[name], solution.statistics[name], moments)
        for name, moments in solution.measured.items()
    )
    notes = list(calibrator.notes)
    name, fewest = min(solution.measured.items(), key=lambda entry: entry[1].count)
    if fewest.count < 2:
        raise InputError(f"{name} saw one value in each channel, and a variance needs two: give more data")
    if solution.samples < _FEW_SAMPLES:
        notes.append("So few samples give poor statistics for any other data: a few hundred or more are usual.")
    if spooled:
        notes.append(
            "The data cannot be read twice and is above the memory budget, so it went through a temporary file."
        )
    worst = max(layers, key=lambda layer: layer.residual)
    if not solution.converged:
        problem = (
            f"{worst.name} is still {worst.residual:.1e} from its input's statistics after {solution.passes} passes"
        )
        causes = "random augmentation, a dropped last batch, randomness in the model, or a layer that feeds itself"
        if exact:
            raise InputError(f"{problem}: exact=True needs every pass to be the same, so remove any of {causes}")
        notes.append(
            f"{problem}, the most allowed: raise memory= to get there in fewer, or pass exact=True to go on."
            if solution.cut_short
            else f"{problem}, most likely as passes differ, through {causes}."
        )
    left = tuple(Unchanged(*entry) for entry in unchanged.items())
    return Recalibration(solution.samples, solution.passes, worst.residual, layers, left, tuple(notes))


def _moved(name: str, old: Stored, new: Stored, measured: Moments) -> Moved:
    if not old.usable:
        return Moved(name, np.inf, np.inf, new.gap(measured))
    factors = new.spread / old.spread
    shift = (abs(new.mean - old.mean) / np.sqrt(new.spread)).max()
    return Moved(name, float(shift), float(factors[abs(np.log(factors)).argmax()]), new.gap(measured))


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Watch]:
    """A bar in a terminal or notebook, unless someone else, such as the command, shows progress."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    def tell(step: str, done: int, total: int | None) -> None:
        progress.step(f"{step}: {done:,}" + (f" of {total:,}" if total else ""))

    console = Console(stderr=True)
    if progress.listener.get() or not shown or not (console.is_terminal or console.is_jupyter):
        yield tell
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Recalibrating", total=None)
        yield lambda step, done, total: bar.update(task, description=step, completed=done, total=total)
