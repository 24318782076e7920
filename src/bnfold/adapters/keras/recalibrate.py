"""Recalibrating a Keras model: it runs eagerly, and each batch norm's `call` is met on the way in.

New statistics are assigned only within a run, whose state is discarded, and at the very end.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bnfold.adapters import feeding, packing
from bnfold.adapters.keras.calls import is_norm
from bnfold.adapters.keras.copying import Copier
from bnfold.adapters.keras.custom import stock_class
from bnfold.adapters.keras.library import dtype_of, library_of
from bnfold.adapters.keras.norms import can_train, channel_axes, statistics_of
from bnfold.adapters.keras.subject import open_model
from bnfold.adapters.keras.write import replay
from bnfold.adapters.protocol import Request, Sample
from bnfold.errors import InputError
from bnfold.graph import Array
from bnfold.statistics.batches import Batch
from bnfold.statistics.calibrator import Alone, Job, Stored, Visit
from bnfold.statistics.lockstep import in_step
from bnfold.statistics.moments import Moments

_visit: ContextVar[Visit] = ContextVar("visit")


def open_calibrator(model: Any, request: Request, job: Job) -> KerasCalibrator:
    if request.outputs:
        raise InputError("outputs= does not apply to recalibrating a Keras model: leave it out")
    return KerasCalibrator(model, request, job)


def batch_norms(model: Any) -> dict[str, Any]:
    """Each batch norm that is built, once, by its path of layer names."""
    found: dict[str, Any] = {}
    seen, pending = set(), [("", model)]
    for prefix, owner in pending:
        for layer in owner._flatten_layers(include_self=False, recursive=False):
            if id(layer) not in seen:
                seen.add(id(layer))
                pending.append((f"{prefix}{layer.name}/", layer))
                if is_norm(layer) and layer.built:
                    name = prefix + layer.name
                    found[f"{name} #{len(found) + 1}" if name in found else name] = layer
    return found


class KerasCalibrator(Alone):
    staged = False
    graph = None

    def __init__(self, model: Any, request: Request, job: Job) -> None:
        self._model, self._job, self._library = model, job, library_of(model)
        self._subject = open_model(model, request)
        self._layers: dict[str, Any] = {}
        self.norms: dict[str, Stored] = {}
        self.skipped: dict[str, str] = {}
        self.notes: list[str] = []
        for name, layer in batch_norms(model).items():
            if stock_class(layer) is None:
                self.skipped[name] = f"it is a {type(layer).__name__}, which changes what a batch norm computes"
                continue
            held = statistics_of(self._library, layer)
            self._layers[name] = layer
            self.norms[name] = Stored(held.mean, held.variance, held.epsilon, np.dtype(dtype_of(layer.moving_mean)))
        self._current = dict(self.norms)
        self._largest = 0

    def batches(self, data: Any) -> Iterator[Batch]:
        if self._subject.inputs is not None and not self._job.forward:
            return feeding.declared_batches(data, self._subject.inputs, self.notes)
        count = None if self._job.forward else self._input_count()
        return (packing.pack(self._argument(each, count), self._to_array) for each in feeding.examples(data, count))

    def _input_count(self) -> int:
        parameters = inspect.signature(self._model.call).parameters.values()
        required = sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
        return max(1, required - any(each.name == "training" and each.default is each.empty for each in parameters))

    def _argument(self, example: Any, count: int | None) -> Any:
        if count is None:
            return example
        given = feeding.without_labels(example, count, self.notes)
        return dict(given) if isinstance(given, Mapping) else given if count > 1 else given[0]

    def _to_array(self, value: Any) -> tuple[Array, None] | None:
        is_dense = hasattr(value, "shape") and hasattr(value, "__array__")
        return (self._library.to_numpy(value), None) if is_dense else None

    def store(self, name: str, statistics: Stored) -> None:
        self._current[name] = statistics

    def run(self, batches: Sequence[Batch], visit: Visit) -> int:
        self._largest = 0
        with self._meeting():
            return in_step(self._call, batches, visit)

    def _call(self, batch: Batch, visit: Visit) -> int:
        token = _visit.set(visit)
        try:
            if self._job.forward:
                with self._library.keeping_state([self._model]):
                    self._job.forward(self._model, packing.unpack(batch, lambda array, _: array.copy()))
            elif (inputs := self._subject.inputs) is None:
                self._subject.runner()(self._subject.sample(packing.unpack(batch, lambda array, _: array)))
            else:
                self._subject.runner()(Sample(dict(zip((each.name for each in inputs), batch.arrays, strict=True))))
        finally:
            _visit.reset(token)
        return self._largest

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        names = {id(layer): name for name, layer in self._layers.items()}
        layers = [(layer, vars(layer).get("call")) for layer in self._model._flatten_layers(include_self=False)]
        try:
            for layer, _ in layers:
                vars(layer)["call"] = self._met(layer.call, names.get(id(layer)))
            yield
        finally:
            for layer, own in layers:
                vars(layer).pop("call", None)
                vars(layer).update({"call": own} if own else {})

    def _met(self, call: Callable[..., Any], name: str | None) -> Callable[..., Any]:
        @functools.wraps(call)
        def met(*args: Any, **kwargs: Any) -> Any:
            if name:
                self._before_norm(name, **inspect.signature(call).bind(*args, **kwargs).arguments)
            result = call(*args, **kwargs)
            sizes = tuple(getattr(result, "shape", ()))
            if None not in sizes:
                self._largest = max(self._largest, 4 * math.prod(sizes))
            return result

        return met

    def _before_norm(self, name: str, inputs: Any, training: Any = None, mask: Any = None) -> None:
        layer = self._layers[name]
        if training and can_train(layer):
            return
        values = self._library.to_numpy(inputs)
        axes = channel_axes(layer, values.ndim)
        values = np.moveaxis(values, axes, range(-len(axes), 0))
        if mask is not None:
            values = values[self._library.to_numpy(mask).astype(bool)]
        _visit.get()(name, Moments.of(values.reshape(-1, self.norms[name].mean.size), 1))
        self._assign(layer, self._current[name])

    def _assign(self, layer: Any, statistics: Stored) -> None:
        for variable, values in ((layer.moving_mean, statistics.mean), (layer.moving_variance, statistics.variance)):
            variable.assign(values.astype(statistics.dtype).reshape(tuple(variable.shape)))

    def result(self) -> Any:
        copier = Copier(self._library, replay)
        model = self._model if self._job.inplace else copier.layer(self._model)
        for name, layer in self._layers.items():
            self._assign(layer if self._job.inplace else copier.copies[id(layer)], self._current[name])
        return model
