"""Where a framework meets the core. An adapter translates, applies edits and runs models; it holds no fold rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bnfold.graph import Array, Edits, Graph, Shape, Tensor

LFS_POINTER = b"version https://git-lfs."
"""How a file starts whose data was never fetched."""
LONG_BATCH = 4096
"""Where a model declares a longer batch, the core first tries its runner on this many rows."""


@dataclass(frozen=True)
class Request:
    """The user's options that bear on how a model is read. An adapter refuses those that it cannot honour."""

    feed: Mapping[str, Any] = field(default_factory=dict)
    """Inputs pinned to constants: numbers, booleans or arrays, which the adapter casts."""
    outputs: Sequence[str] = ()
    shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Sizes for generated inputs; the model stays as dynamic as it was. The name "" stands for a sole input."""
    trust_examples: bool = False
    target: Path | None = None
    """Where the result will be saved, if known: some formats cannot hold every rewrite."""


@dataclass(frozen=True)
class Input:
    """An input that a model declares, and that `feed` has not pinned."""

    name: str
    shape: Shape | None
    dtype: np.dtype[Any] | None
    """None if no value can be generated, as for strings."""


@dataclass(frozen=True)
class Sample:
    """One call's input. The core varies the arrays; `context` is whatever else the adapter needs to make the call."""

    arrays: Mapping[str, Array]
    context: Any = None


@dataclass(frozen=True)
class Result:
    outputs: Mapping[str, Array]
    """In the model's order, with nested structures flattened."""
    taps: Mapping[Tensor, Array]
    """The inner tensors asked for, less those that this run cannot reach, as in a subgraph or a branch not taken."""


@dataclass(frozen=True)
class Variant:
    """Another way to run a folded model, for `tune` to verify and time."""

    name: str
    build: Callable[[], Subject]
    """Raises `CannotRun` where this machine does not offer it."""
    compiles: bool = False
    """Slow to build, so tried last and only while the time budget lasts."""


class Subject(Protocol):
    """One model, opened with a request. It never changes the model that it was given.

    Methods that take tensors take those of this subject's `read`; on the result of `write`, they take the original's
    and use the tensor that now stands in the place of each. Whatever fails to run raises `CannotRun`.
    """

    @property
    def model(self) -> Any:
        """What the user gets back: the kind of object that was opened."""

    @property
    def inputs(self) -> Sequence[Input] | None:
        """None if the framework declares no inputs, so that an example is needed."""

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know of how the model was read or written, such as a mode flag that was pinned."""

    def sample(self, example: Any) -> Sample:
        """Convert a user's example. Where inputs are declared, the arrays are keyed by their names."""

    def read(self, samples: Sequence[Sample]) -> Graph:
        """Translate the model. `samples` are the user's examples, and may be empty where inputs are declared."""

    def write(self, edits: Edits) -> Subject:
        """A new model with the edits to the graph of the last `read`. May be called more than once."""

    def runner(self, taps: Sequence[Tensor] = ()) -> Callable[[Sample], Result]:
        """Run the model at inference, op by op as written, with the same random numbers each time if it can."""

    def region_runner(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        """Run only what lies between `sources`, whose values are given, and `taps`. No opaque op lies there."""

    def timer(self, sample: Sample) -> Callable[[], object]:
        """One call, as a user would deploy it, with the runtime's own optimisations on and the input converted."""

    def variants(self, sample: Sample) -> Iterator[Variant]:
        """What `tune` may try here."""


class Adapter(Protocol):
    """What the package `bnfold.adapters.<name>` exports. Importing it imports the framework."""

    def open_model(self, model: Any, request: Request) -> Subject: ...

    def load(self, path: Path, *, trust_code: bool) -> Any: ...

    def save(self, model: Any, path: Path) -> None:
        """Write `path`, and any companion files beside it, in an empty folder from which the core moves them."""
