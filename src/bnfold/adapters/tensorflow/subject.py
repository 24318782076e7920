"""One opened TensorFlow model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tensorflow as tf

from bnfold.adapters.binding import bind
from bnfold.adapters.protocol import Input, Request, Result, Sample, Variant
from bnfold.adapters.tensorflow import files, run, shapes, signatures
from bnfold.adapters.tensorflow.freeze import Frozen
from bnfold.adapters.tensorflow.inputs import INPUTS, declared_input, is_setting
from bnfold.adapters.tensorflow.model import Model
from bnfold.adapters.tensorflow.operations import Operation, Ref, ancestors
from bnfold.adapters.tensorflow.read import read
from bnfold.adapters.tensorflow.write import write
from bnfold.errors import CannotRun
from bnfold.graph import Array, Edits, Graph, Tensor


class TensorFlowSubject:
    def __init__(self, original: Any, model: Model, frozen: Frozen, request: Request) -> None:
        self._original, self.opened, self.frozen, self._request = original, model, frozen, request
        self._notes = dict.fromkeys(frozen.notes)
        self._specs: Mapping[Ref, shapes.Spec] = {}
        self._moved: Mapping[Ref, Ref] = {}
        """In a result, the tensors that stand for the original's under other names."""
        self._build: Callable[[], Any] = lambda: original

    @functools.cached_property
    def model(self) -> Any:
        return self._build()

    @property
    def notes(self) -> Sequence[str]:
        return list(self._notes)

    @functools.cached_property
    def input_nodes(self) -> dict[str, Operation]:
        """The inputs to feed, by the name that a signature gives each, or else its own."""
        frozen = self.frozen
        needed = ancestors(frozen.operations, [ref.node for ref in frozen.outputs])
        assets = {Ref.parse(tensor).node for tensor in self.opened.assets}
        known = signatures.aliases(self.opened.signatures, "inputs")
        keys = {refs[0].node: key for key, refs in known.items() if len(set(refs)) == 1}
        nodes = [
            operation
            for name, operation in frozen.given.items()
            if name in needed and needed[name].kind in INPUTS and name not in assets and not is_setting(operation)
        ]
        by_key = {keys.get(operation.name, operation.name): operation for operation in nodes}
        return by_key if len(by_key) == len(nodes) else {operation.name: operation for operation in nodes}

    @property
    def inputs(self) -> Sequence[Input]:
        return [
            replace(declared_input(node, self.frozen.library), name=name) for name, node in self.input_nodes.items()
        ]

    def sample(self, example: Any) -> Sample:
        if isinstance(example, Mapping):
            keys = {node.name: name for name, node in self.input_nodes.items()}
            named = {str(getattr(key, "name", key)).removesuffix(":0"): value for key, value in example.items()}
            # A feed_dict of the user's may also hold inputs that were pinned, or that only training reads.
            example = {
                name if name in self.input_nodes else keys.get(name, name): value
                for name, value in named.items()
                if name in self.input_nodes or name in keys or not self._is_unused_input(name)
            }
        return bind(example, self.inputs)

    def read(self, samples: Sequence[Sample]) -> Graph:
        sizes = {
            name.removesuffix(":0") or next(iter(self.input_nodes), ""): each
            for name, each in self._request.shape.items()
        }
        sizes |= {name: array.shape for sample in samples for name, array in sample.arrays.items()}
        ranks = {
            self.input_nodes[declared.name].name: len(sizes[declared.name])
            for declared in self.inputs
            if declared.shape is None and declared.name in sizes
        }
        self._specs = shapes.infer(self.frozen.operations, self.frozen.library, ranks)
        return read(self.frozen, self._specs)

    def write(self, edits: Edits) -> TensorFlowSubject:
        old = self.frozen
        edited, moved = write(old.operations, edits)
        inputs = [name for name in old.given if name in edited and edited[name].kind in INPUTS]
        operations = ancestors(edited, [*inputs, *(ref.node for ref in old.outputs), *old.initializers])
        frozen = replace(old, given=operations, operations=operations, pinned={}, updates=frozenset(), notes=())
        # Sessions are built from the operations, so the protobuf is made only for whoever asks for the model.
        model = replace(self.opened, graph_def=None, variables={}, signatures=self._signatures(inputs), notes=())
        result = TensorFlowSubject(self._original, model, frozen, self._request)
        result._specs = {**self._specs, **{new: self._specs[ref] for ref, new in moved.items()}}
        result._moved, result._build = moved, result._as_given_kind
        return result

    def runner(self, taps: Sequence[Tensor] = ()) -> Callable[[Sample], Result]:
        frozen, outputs = self.frozen, self.frozen.outputs
        is_unconditional = run.is_unconditional(frozen)
        inner = {tensor: ref for tensor in taps if is_unconditional(ref := self._ref(tensor))}
        fetches = [*outputs, *inner.values()]
        as_frozen = functools.cache(lambda: run.as_frozen(self.opened, frozen, fetches))
        # Inner tensors that were inlined have no name in the given graph.
        needs_frozen = frozen.given is frozen.operations or any(ref.node not in frozen.given for ref in fetches)
        as_given = None
        with suppress(CannotRun):
            if frozen.given is not frozen.operations:
                as_given = run.as_given(self.opened, frozen, outputs if needs_frozen else fetches)
        if needs_frozen or not as_given:
            as_frozen()  # What no input could make run is told now.

        def call(sample: Sample) -> Result:
            feeds, given = self._feeds(sample), []
            with suppress(CannotRun):
                given = as_given(feeds) if as_given else []
            values = given if len(given) == len(fetches) else given + as_frozen()(feeds)[len(given) :]
            if not given and frozen.given is not frozen.operations:
                self._notes["The graph as given does not run here, so the comparison is with its frozen form."] = None
            return Result(
                dict(zip(map(str, outputs), values, strict=False)),
                dict(zip(inner, values[len(outputs) :], strict=True)),
            )

        return call

    def region_runner(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        call = run.region(self.frozen, self._specs, [*map(self._ref, sources)], [*map(self._ref, taps)])
        return lambda values: dict(zip(taps, call([values[tensor] for tensor in sources]), strict=True))

    def timer(self, sample: Sample) -> Callable[[], object]:
        call = run.as_given(self.opened, self.frozen, self.frozen.outputs, optimised=True)
        return functools.partial(call, self._feeds(sample))

    def variants(self, sample: Sample) -> Iterator[Variant]:
        """None: a graph's layouts and kernels are chosen by the session that runs it."""
        return iter(())

    def _ref(self, tensor: Tensor) -> Ref:
        return self._moved.get(tensor.source, tensor.source)

    def _feeds(self, sample: Sample) -> dict[str, Array]:
        return {self.input_nodes[name].name: array for name, array in sample.arrays.items()}

    def _is_unused_input(self, name: str) -> bool:
        given = self.frozen.given.get(name)
        return name in self.frozen.pinned or bool(given and given.kind in INPUTS and name not in self.frozen.operations)

    def _signatures(self, inputs: Sequence[str]) -> Mapping[str, Any]:
        """The model's own, with one for any output that they lack. A frozen file's are made when it is saved."""
        outputs = self.frozen.outputs
        kept = signatures.restricted(self.opened.signatures, inputs, outputs)
        if set(outputs) <= set(signatures.tensors_of(kept, "outputs")):
            return kept
        fed = {name: Ref(node.name) for name, node in self.input_nodes.items()}
        name = (
            "outputs" if kept else next(iter(self.opened.signatures), tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY)
        )
        return {**kept, name: signatures.serving(fed, outputs, self._specs)}

    def _as_given_kind(self) -> Any:
        model = replace(self.opened, graph_def=self.frozen.library.graph_def(self.frozen.operations))
        target = self._request.target
        if isinstance(self._original, Model) or (target and not files.is_frozen(target)):
            return model
        if isinstance(self._original, tf.compat.v1.GraphDef):
            return model.graph_def
        return run.session_of(model, self.frozen)
