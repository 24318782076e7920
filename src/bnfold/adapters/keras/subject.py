"""One Keras model, opened for reading, rewriting and running."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from bnfold.adapters.binding import bind, conform, no_such
from bnfold.adapters.keras.calls import Body, Slot, Tracer, is_plain_graph
from bnfold.adapters.keras.files import is_h5
from bnfold.adapters.keras.library import Keras2, Library, cause, is_stock, library_of
from bnfold.adapters.keras.read import read
from bnfold.adapters.keras.steps import Step, steps_of
from bnfold.adapters.keras.write import write
from bnfold.adapters.protocol import Input, Request, Result, Sample, Variant
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Array, Edits, Graph, Tensor


def open_model(model: Any, request: Request) -> KerasSubject:
    library = library_of(model)
    if not model.built:
        raise InputError(f"{model.name} is not built yet: call it once, or give it an Input")
    return KerasSubject(library, Tracer(library).model(model), request)


@contextmanager
def _running(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A layer's code can raise anything.
        raise CannotRun(f"Keras could not run {model.name}: {cause(error)}") from error


def _vary_alike(first: Array, second: Array) -> bool:
    return np.array_equal(first, second) and bool((first != first.flat[:1]).any())


class KerasSubject:
    def __init__(self, library: Library, body: Body, request: Request, *, compiled: bool = False) -> None:
        self.model = body.owner
        self._library, self._body, self._request, self._compiled = library, body, request, compiled
        self._graph = library.graph_of(self.model)
        declared = {each.name: each for each in self._declared}
        for name in request.feed.keys() - declared.keys():
            raise no_such("input", name, declared)
        self._fed = {name: conform(value, declared[name]) for name, value in request.feed.items()}

    @cached_property
    def _declared(self) -> list[Input]:
        if self._graph is None:
            return []
        structure, _ = self._library.structures(self._graph)
        names = [tensor._keras_history[0].name for tensor in self._graph.inputs]
        if isinstance(structure, dict) and all(map(self._library.is_symbolic, structure.values())):
            names = sorted(structure)
        slots = self._body.inputs if self._is_plain else Tracer(self._library).graph(self.model).inputs
        return [Input(name, slot.shape, slot.dtype) for name, slot in zip(names, slots, strict=True)]

    @cached_property
    def _is_plain(self) -> bool:
        return is_plain_graph(self._library, self.model)

    @cached_property
    def _steps(self) -> list[Step]:
        return list(steps_of(self._library, self._body))

    @cached_property
    def _producers(self) -> dict[Slot, int]:
        return {slot: position for position, step in enumerate(self._steps) for slot in step.outputs}

    @property
    def inputs(self) -> list[Input] | None:
        return [each for each in self._declared if each.name not in self._fed] if self._declared else None

    @property
    def notes(self) -> list[str]:
        notes, target, kind = [], self._request.target, type(self.model).__name__
        if self._is_plain and not is_stock(type(self.model)):
            notes.append(f"The result is a stock Keras model, without the methods of {kind}.")
        if any(part.owner is not call.layer for call in self._body.walk() for part in call.parts):
            notes.append("Functional parts of subclassed layers are folded on their own, for calls at inference.")
        if not target and self._library.name != Keras2.name and any(call.bounds for call in self._body.walk()):
            notes.append("Save the result as .keras: an .h5 file cannot hold its clamps (pass target= to avoid them).")
        if target and self._library.name == Keras2.name and not is_h5(target):
            notes.append(f"This is a Keras 2 model: load {target.name} with tf_keras.")
        return notes

    def sample(self, example: Any) -> Sample:
        tree = self._library.tree
        if self.inputs is None:
            arrays = {f"input {at}": self._library.to_numpy(leaf) for at, leaf in enumerate(tree.flatten(example))}
            return Sample(arrays, context=example)
        structure, _ = self._library.structures(self._graph)
        if tree.is_nested(structure) and tree.is_nested(example) and not self._fed:
            members = structure.values() if isinstance(structure, dict) else structure
            if any(map(tree.is_nested, members)):
                example = tuple(tree.flatten(example))
        if isinstance(example, list) and len(example) == 1 and hasattr(example[0], "shape"):
            example = example[0]
        # Keras does not hold a model to its declared batch size, which may be just that of its first call.
        inputs = [replace(each, shape=each.shape and (None, *each.shape[1:])) for each in self.inputs]
        return bind(tree.map_structure(self._detached, example), inputs)

    def _detached(self, value: Any) -> Any:
        return self._library.to_numpy(value) if hasattr(value, "numpy") else value

    def read(self, samples: Sequence[Sample]) -> Graph:
        return read(self._library, self._body, self._steps, self._request, [each.name for each in self._declared])

    def write(self, edits: Edits) -> KerasSubject:
        try:
            body = write(self._library, self._body, edits, self._request.outputs)
        except Exception as error:  # Rebuilding calls each layer again, the user's own included.
            raise InputError(f"Keras could not rebuild {self.model.name} from its layers: {cause(error)}") from error
        return KerasSubject(self._library, body, self._request)

    def _copy(self) -> Body:
        return write(self._library, Tracer(self._library).model(self.model), Edits())

    def _tensors(self, sample: Sample) -> list[Any]:
        arrays = {**self._fed, **sample.arrays}
        names = [each.name for each in self._declared] or list(arrays)
        return [self._library.to_tensor(arrays[name]) for name in names]

    def _argument(self, sample: Sample) -> Any:
        structure = self._library.structures(self._graph)[0] if self._declared else sample.context
        return self._library.tree.pack_sequence_as(structure, self._tensors(sample))

    def _call(self, argument: Any) -> Any:
        if self._compiled:
            return self.model.predict_on_batch(argument)
        mode = {"training": False} if self._library.takes_training(self.model) else {}
        spec = inspect.getfullargspec(self.model.call)
        required = set(spec.args[1 : len(spec.args) - len(spec.defaults or ())]) - {"training", "mask"}
        with self._library.keeping_state([self.model]):
            if len(required) <= 1:
                return self.model(argument, **mode)
            return self.model(**argument, **mode) if isinstance(argument, dict) else self.model(*argument, **mode)

    def runner(self, taps: Sequence[Tensor] = ()) -> Callable[[Sample], Result]:
        ends = self._body.outputs if taps and self._is_plain else ()
        stepwise = self._between(self._body.inputs, [*ends, *(tap.source for tap in taps)] if ends else [])
        faithful = False

        def run(sample: Sample) -> Result:
            nonlocal faithful
            with _running(self.model):
                values = stepwise(self._tensors(sample))
                outputs = [values[slot] for slot in ends]
                # The proof must not rest on how the model was read, so the outputs are those of a real call until
                # the steps have been seen to give the very same ones.
                if not faithful:
                    real = self._library.tree.flatten(self._call(self._argument(sample)))
                    stepped, outputs = outputs, [self._library.to_numpy(each) for each in real if each is not None]
                    faithful = bool(ends) and all(map(_vary_alike, stepped, outputs, strict=False))
            named = dict(zip(self._output_names(len(outputs)), outputs, strict=True))
            return Result(named, {tap: values[tap.source] for tap in taps if tap.source in values})

        return run

    def _output_names(self, count: int) -> list[str]:
        names = [output._keras_history[0].name for output in self._graph.outputs] if self._is_plain else []
        return names if len(set(names)) == count else [f"output {at}" for at in range(count)]

    def region_runner(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        inner = self._between([source.source for source in sources], [tap.source for tap in taps])

        def run(values: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
            with _running(self.model):
                results = inner([self._library.to_tensor(values[source]) for source in sources])
            if missing := [tap.name for tap in taps if tap.source not in results]:
                raise CannotRun(f"{missing[0]} cannot be computed without the rest of the model")
            return {tap: results[tap.source] for tap in taps}

        return run

    def _between(self, sources: Sequence[Slot], taps: Sequence[Slot]) -> Callable[[Sequence[Any]], dict[Slot, Array]]:
        """Runs the steps that lead to the taps, and gives those taps that the sources reach."""
        seen, pending, positions = set(sources), list(taps), set()
        while pending:
            if (slot := pending.pop()) not in seen and slot in self._producers:
                seen.add(slot)
                positions.add(self._producers[slot])
                pending += self._steps[self._producers[slot]].needs
        steps = [self._steps[position] for position in sorted(positions)]

        def run(tensors: Sequence[Any]) -> dict[Slot, Array]:
            values = dict(zip(sources, tensors, strict=False))
            with self._library.keeping_state([step.call.layer for step in steps if step.stage and step.call.layer]):
                for step in steps:
                    if all(slot in values for slot in step.needs):
                        results = step.run(*(values[slot] for slot in step.needs))
                        values.update(zip(step.outputs, results, strict=True))
            return {tap: self._library.to_numpy(values[tap]) for tap in taps if tap in values}

        return run

    def timer(self, sample: Sample) -> Callable[[], object]:
        # Unlike the runs above, these would move any state that the model has.
        changes = any(
            call.training or getattr(call.layer, "stateful", False) or (call.layer and not is_stock(type(call.layer)))
            for call in self._body.walk()
        )
        model, argument = self._copy().owner if changes else self.model, self._argument(sample)
        with _running(model):
            model.predict_on_batch(argument)
        return lambda: model.predict_on_batch(argument)

    def variants(self, sample: Sample) -> Iterator[Variant]:
        def build() -> KerasSubject:
            body = self._copy()
            with _running(self.model):
                body.owner.compile(jit_compile=True)
                body.owner.predict_on_batch(self._argument(sample))
            if not body.owner.jit_compile:
                raise CannotRun("a layer of the model does not support XLA")
            return KerasSubject(self._library, body, self._request, compiled=True)

        if self._library.name == Keras2.name or keras.backend.backend() == "tensorflow":
            yield Variant("XLA", build, compiles=True)
