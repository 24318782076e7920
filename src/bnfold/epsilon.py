"""Recovering the epsilon that a model was trained with, from an output that it gave."""

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bnfold import opening, progress
from bnfold.adapters import adapter, framework_of
from bnfold.adapters.protocol import Sample, Subject
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Affine, Array, Edits, Graph, Node, Statistics
from bnfold.measure import running
from bnfold.measure.comparing import margin
from bnfold.measure.results import Verification
from bnfold.measure.samples import is_float, jittered, resolution
from bnfold.measure.verification import Reference, coarsest_bit
from bnfold.opening import Names, Shapes
from bnfold.plan import norm_names
from bnfold.statistics.fitting import COMMON, fit_epsilon, with_epsilon

_BLAME_SECONDS = 3.0
"""After this long, `verify` starts no trial but those of the common values."""


def find_epsilon(
    model: Any,
    example: Any,
    expected: Any,
    *,
    feed: Mapping[str, Any] | None = None,
    outputs: Names = (),
    shape: Shapes = None,
) -> float:
    """The one epsilon with which all of the model's batch norms give `expected` for `example`, up to rounding.

    `expected` is an output of the model where it was trained: an array, a tuple of them in order, or a dict by name.
    Raises `InputError` if no single value explains it, or if it does not depend on the value.
    """
    # Nothing is removed, so no other path through the model can be harmed.
    request = opening.request(feed, outputs, shape, trust_examples=True)
    _, reference = opening.open_reference(model, [example], request)
    graph, _ = opening.read_graph(reference, ())
    if not _adjustable(graph):
        raise InputError("the model has no batch norm whose epsilon can be changed: pass it as it was before folding")
    trial = _Trial(reference.subject, graph, reference.examples[0], expected)
    fit = fit_epsilon(trial.gaps, trial.rounding)
    if not fit.error <= trial.tolerance:
        fixed = sorted({*norm_names(graph)} - {node.name for node in _adjustable(graph)})
        raise InputError(
            f"no single epsilon explains the expected output: the best, {fit.epsilon:g}, leaves it off by "
            f"{fit.error:.1e} of its size, where rounding allows {trial.tolerance:.1e}. Check the weights and the "
            "preprocessing, or the layers may differ in epsilon"
            + (f"; that of {fixed[0]} could not be varied" if fixed else "")
        )
    if all(abs(trial.gaps(epsilon)).max() <= trial.tolerance for epsilon in COMMON):
        raise InputError("this output hardly depends on epsilon: record one that is not saturated, such as the logits")
    return fit.epsilon


def blame_epsilon(reference: Reference, candidate: Subject, failure: Verification) -> Verification:
    """A failed verification, with the epsilon that explains the gap if there is one."""
    if not any(each.where == "output" and each.tolerance < each.error < np.inf for each in failure.comparisons):
        return failure
    # The verdict stands without a cause, whatever stops this model from being rewritten or run.
    with suppress(Exception):
        return _blamed(reference, candidate, failure)
    return failure


def _blamed(reference: Reference, candidate: Subject, failure: Verification) -> Verification:
    deadline = time.monotonic() + _BLAME_SECONDS
    model = reference.subject.model
    original = adapter(framework_of(model)).open_model(model, replace(reference.request, trust_examples=True))
    graph = original.read(reference.examples)
    stored = sorted({statistics.epsilon for statistics in _adjustable(graph).values()})
    if not stored:
        return failure
    run = candidate.runner()
    [(sample, result), *_] = running.run_model(
        original,
        reference.request,
        reference.examples[:1],
        lambda sample: run(running.for_model(sample, original, candidate)),
        count=1,
    )
    trial = _Trial(original, graph, sample, result.outputs)

    def gaps_in_time(epsilon: float) -> Array:
        if epsilon not in COMMON and time.monotonic() > deadline:
            raise TimeoutError
        return trial.gaps(epsilon)

    fit = fit_epsilon(gaps_in_time, trial.rounding)
    if not fit.error <= trial.tolerance < trial.own_error:
        return failure
    own = " and ".join(dict.fromkeys(f"{epsilon:g}" for epsilon in stored))
    cause = f"Epsilon explains it: the candidate is the original with {fit.epsilon:g} in place of {own}."
    return replace(failure, explanation=f"{failure.explanation} {cause}", epsilon=fit.epsilon)


def _adjustable(graph: Graph) -> dict[Node, Statistics]:
    return {
        node: op.statistics
        for node in graph.nodes
        if isinstance(op := node.op, Affine) and op.statistics and op.rewritable and not node.locked
    }


class _Trial:
    """A model's outputs on one sample, under any epsilon, against those expected."""

    def __init__(self, subject: Subject, graph: Graph, sample: Sample, expected: Any) -> None:
        self._subject, self._sample, self._norms = subject, sample, _adjustable(graph)
        run = subject.runner()
        own = run(sample).outputs
        self._expected = _by_output(expected, own)
        last_bit = max(coarsest_bit(graph), *(resolution(array.dtype) for array in self._expected.values()))
        shaken = run(jittered(sample, np.random.default_rng(0), last_bit)).outputs
        self._own_gaps = self._from_expected(own)
        self.own_error = float(abs(self._own_gaps).max())
        self.rounding = float(np.fmax(last_bit, abs(self._from_expected(shaken) - self._own_gaps).max()))
        self.tolerance = self.rounding * margin(last_bit)
        self.gaps = cache(self._gaps)

    def _gaps(self, epsilon: float) -> Array:
        if all(np.float32(stored.epsilon) == np.float32(epsilon) for stored in self._norms.values()):
            return self._own_gaps
        progress.step(f"Trying an epsilon of {epsilon:g}")
        layers: dict[Hashable, Statistics] = {}
        statistics = {
            node: layers.setdefault(node.tie or node, with_epsilon(stored, epsilon))
            for node, stored in self._norms.items()
        }
        try:
            return self._from_expected(self._subject.write(Edits(statistics=statistics)).runner()(self._sample).outputs)
        except CannotRun:
            return np.array([np.nan])

    def _from_expected(self, outputs: Mapping[str, Array]) -> Array:
        """The differences as one vector, each over the size of its output."""
        parts = []
        for name, recorded in self._expected.items():
            wanted, actual = (array.astype(np.float64).ravel() for array in (recorded, outputs[name]))
            if actual.shape != wanted.shape:  # As a detector's list of boxes can be.
                return np.array([np.nan])
            finite = np.isfinite(wanted)
            parts.append((actual[finite] - wanted[finite]) / (abs(wanted[finite]).max(initial=0) or 1))
        return np.concatenate(parts)


def _by_output(expected: Any, outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Pairs by name, else in order; a lone array goes with the one output of its shape."""
    arrays = list(_arrays(expected))
    if isinstance(expected, Mapping) and expected.keys() <= outputs.keys() and len(arrays) == len(expected):
        names = list(expected)
    elif len(arrays) == 1 < len(outputs):
        names = [name for name, output in outputs.items() if output.squeeze().shape == arrays[0].squeeze().shape]
    else:
        names = list(outputs)
    pairs = dict(zip(names, arrays, strict=False))
    if len(names) != len(arrays) or any(outputs[name].squeeze().shape != pairs[name].squeeze().shape for name in pairs):
        gives = ", ".join(f"{name} {output.shape}" for name, output in outputs.items())
        raise InputError(
            f"the expected arrays have shapes {[array.shape for array in arrays]}, but the model gives {gives}"
        )
    pairs = {name: array for name, array in pairs.items() if is_float(array.dtype) and np.isfinite(array).any()}
    if not pairs:
        raise InputError("the expected output holds no finite floating-point value: record the logits, or the like")
    return pairs


def _arrays(tree: Any) -> Iterator[Array]:
    if isinstance(tree, Mapping):
        tree = tuple(tree.values())
    if isinstance(tree, tuple) or (isinstance(tree, list) and all(hasattr(item, "shape") for item in tree)):
        for item in tree:
            yield from _arrays(item)
    elif hasattr(tree, "detach"):  # PyTorch's, which NumPy takes neither with a gradient nor in bfloat16.
        yield tree.detach().cpu().double().numpy().astype(str(tree.dtype).removeprefix("torch."))
    elif tree is not None:
        yield np.asarray(tree)
