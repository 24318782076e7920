"""Turning the arguments of a public call into opened models, and refusing those that match nothing."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bnfold import limits, progress
from bnfold.adapters import adapter, framework_of
from bnfold.adapters.binding import no_such
from bnfold.adapters.protocol import Request, Subject
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Graph
from bnfold.measure.running import declared_inputs
from bnfold.measure.verification import Reference
from bnfold.plan import matches, norm_names

type Names = str | Iterable[str] | None
type Shapes = Mapping[str, Sequence[int]] | Sequence[int] | None
"""Sizes by input name, or those of the only input."""


def request(
    feed: Mapping[str, Any] | None,
    outputs: Names,
    shape: Shapes,
    *,
    trust_examples: bool = False,
    target: str | os.PathLike[str] | None = None,
) -> Request:
    shapes = shape if isinstance(shape, Mapping) else {} if shape is None else {"": shape}
    sizes = {name: _sizes(given) for name, given in shapes.items()}
    return Request(dict(feed or {}), _names(outputs), sizes, trust_examples, None if target is None else Path(target))


def _names(names: Names) -> tuple[str, ...]:
    if names is None:
        return ()
    given: tuple[Any, ...] = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    for name in given:
        if not isinstance(name, str):
            raise InputError(f"layers and tensors are given by their names, as strings, not as {type(name).__name__}")
    return given


def _sizes(given: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        sizes = (0,)
    if any(size < 1 for size in sizes):
        raise InputError(f"a shape is a sequence of positive integers, such as (1, 3, 224, 224), not {given!r}")
    return sizes


def open_reference(model: Any, examples: Sequence[Any], request: Request) -> tuple[str, Reference]:
    """The model's framework, and the model with its examples."""
    progress.step("Reading the model")
    framework = framework_of(model)
    return framework, _reference(adapter(framework).open_model(model, request), examples, request)


def _reference(subject: Subject, examples: Sequence[Any], request: Request) -> Reference:
    if request.shape or not examples:
        declared_inputs(subject, request)  # Fail before the long work.
    return Reference(subject, request, [subject.sample(example) for example in examples])


def open_pair(original: Any, candidate: Any, examples: Sequence[Any], request: Request) -> tuple[Reference, Subject]:
    framework, other = framework_of(original), framework_of(candidate)
    if other != framework:
        raise InputError(f"the models must be of one framework, but one is {framework} and the other {other}")
    opened = adapter(framework)
    refusals = []

    def open_one(model: Any) -> Subject:
        try:
            return opened.open_model(model, request)
        except InputError as error:
            refusals.append(error)
            if not request.feed or len(refusals) > 1:
                raise refusals[0] from None
            # One model of the pair may have been folded with this feed, and so no longer have those inputs.
            return opened.open_model(model, replace(request, feed={}))

    progress.step("Reading the models")
    return _reference(open_one(original), examples, request), open_one(candidate)


def read_graph(reference: Reference, keep: Names) -> tuple[Graph, tuple[str, ...]]:
    """The model's graph, and the patterns of `keep`, each of which matches some batch norm."""
    try:
        graph = reference.subject.read(reference.examples)
    except CannotRun as error:
        if len(reference.examples) > 1 and all(len(example.arrays) == 1 for example in reference.examples):
            error.args = (f"{error}. Each example is a call of its own; the inputs of one call go in a tuple",)
        raise
    limits.check("the number of nodes", len(graph.nodes), limits.NODES)
    patterns = _names(keep)
    names = norm_names(graph) if patterns else []
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise no_such("batch norm", pattern, names)
    return graph, patterns
