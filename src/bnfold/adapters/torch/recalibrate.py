"""Recalibrating a module: its own code runs, and each call of the batch-norm op is met on the way in."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim.swa_utils import AveragedModel
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bnfold.adapters import feeding, packing
from bnfold.adapters.protocol import Request
from bnfold.adapters.torch.arrays import FLOATS, to_float64
from bnfold.adapters.torch.isolation import duplicate
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Array
from bnfold.statistics.batches import Batch
from bnfold.statistics.calibrator import Job, Stored, Visit
from bnfold.statistics.lockstep import in_step
from bnfold.statistics.moments import Moments, merged

_RUNNING_MEAN_AT = {nn.functional.batch_norm: 1, torch.batch_norm: 3}
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 17, 1 << 24


def open_calibrator(model: Any, request: Request, job: Job) -> TorchCalibrator:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"a {type(model).__name__} cannot be recalibrated: pass the torch.nn.Module that it came from")
    if request.outputs or request.shape:
        raise InputError("outputs= and shape= do not apply to recalibrating a PyTorch module: leave them out")
    if not job.inplace:
        try:
            model = duplicate(model, {})
        except InputError as error:
            raise InputError(f"{error}, or pass inplace=True") from error
    return TorchCalibrator(model, request.feed, job)


class TorchCalibrator:
    staged = False
    graph = None

    def __init__(self, model: nn.Module, feed: Mapping[str, Any], job: Job) -> None:
        self._model, self._feed, self._forward = model, feed, job.forward
        # Their forward passes talk to other processes or threads, which uneven shards would leave waiting.
        self._module = (
            model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model
        )
        self._layers: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self.skipped: dict[str, str] = {}
        self.notes: list[str] = []
        for name, layer in model.named_modules():
            if isinstance(layer, _InstanceNorm) or not hasattr(layer, "running_var"):
                continue
            if isinstance(layer.running_var, Tensor) and not nn.parameter.is_lazy(layer.running_var):
                self._names.setdefault(id(layer.running_mean), name or type(layer).__name__)
                self._layers.setdefault(self._names[id(layer.running_mean)], layer)
            else:
                self.skipped[name] = "it stores no statistics"
        self.norms = {name: _stored(layer) for name, layer in self._layers.items()}
        weights = (each for each in chain(model.parameters(), model.buffers()) if each.is_floating_point())
        first = next(weights, torch.empty(0))
        self._to_array, self._from_array = partial(_to_array, first.dtype), partial(_from_array, first.device)
        self._takes_dict: bool | None = None
        self._together = job.distributed and distributed.is_available() and distributed.is_initialized()
        self.leads = not self._together or distributed.get_rank() == 0

    def batches(self, data: Any) -> Iterator[Batch]:
        if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
            data = DataLoader(data, batch_size=32)
        inner = self._module.module if isinstance(self._module, AveragedModel) else self._module
        parameters = inspect.signature(getattr(inner, "_orig_mod", inner).forward).parameters
        named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        required = [each.name for each in named if each.default is each.empty and each.name not in self._feed]
        for example in feeding.examples(data, None if self._forward else max(1, len(required))):
            yield packing.pack(example if self._forward else self._arguments(example, named, required), self._to_array)

    def _arguments(self, example: Any, named: Sequence[inspect.Parameter], required: Sequence[str]) -> Any:
        given = feeding.without_labels(example, max(1, len(required)), self.notes)
        if not isinstance(given, Mapping):
            return given
        keywords = {each.name: given[each.name] for each in named if each.name in given}
        if len(required) == 1 and required[0] not in keywords:
            if self._takes_dict is None:
                self._takes_dict = self._runs_on((dict(given),))
            if self._takes_dict:
                return (dict(given),)
            keywords[required[0]] = feeding.sole_input(given, _is_features, required[0])
        return keywords or dict(given)

    def _runs_on(self, arguments: tuple[Any, ...]) -> bool:
        try:
            self.run([packing.pack(arguments, self._to_array)], lambda name, moments: None)
        except CannotRun:
            return False
        return True

    def store(self, name: str, statistics: Stored) -> None:
        layer = self._layers[name]
        layer.running_mean.data.copy_(torch.from_numpy(statistics.mean).view_as(layer.running_mean))
        layer.running_var.data.copy_(torch.from_numpy(statistics.variance).view_as(layer.running_var))

    def run(self, batches: Sequence[Batch], visit: Visit) -> int:
        modes = {module: module.training for module in self._model.modules()}
        try:
            self._model.eval()
            for module in modes:  # Whatever a `train` of its own may do.
                module.training = False
            # Setting the stance imports the compiler, which takes a second. Without it, nothing is compiled.
            with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
                return in_step(self._call, batches, visit)
        finally:
            self._model.train(modes[self._model])
            for module, training in modes.items():
                module.training = training

    def _call(self, batch: Batch, visit: Visit) -> int:
        example = packing.unpack(batch, self._from_array)
        with torch.no_grad(), _Meeting(self._names, visit) as meeting:
            if self._forward:
                self._forward(self._module, example)
                return meeting.largest
            args, keywords = ((), example) if isinstance(example, dict) else (example, {})
            try:
                self._module(*args, **{**keywords, **self._feed})
            except Exception as error:
                raise CannotRun(
                    f"the model failed on a batch of shapes {[array.shape for array in batch.arrays]} ({error}): check "
                    "the data, or say how to call it with forward=lambda model, batch: ..."
                ) from error
        return meeting.largest

    def gather[T](self, value: T) -> list[T]:
        if not self._together:
            return [value]
        values = [value] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values

    def result(self) -> nn.Module:
        return self._model


class _Meeting(TorchFunctionMode):
    """Knows a batch norm by the buffer that the op is given, so subclasses and functional calls need no case."""

    def __init__(self, names: Mapping[int, str], visit: Visit) -> None:
        super().__init__()
        self.largest = 0
        self._names, self._visit = names, visit

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if at := _RUNNING_MEAN_AT.get(func):
            args, kwargs = list(args), dict(kwargs)
            mean = args[at] if at < len(args) else kwargs["running_mean"]
            training = args[5] if len(args) > 5 else kwargs.get("training")
            if id(mean) in self._names and not training:
                self._visit(self._names[id(mean)], _moments(args[0] if args else kwargs["input"]))
            elif id(mean) in self._names:
                # It runs on batch statistics even now. Without its buffers, it cannot update them.
                args[at : at + 2] = [None] * len(args[at : at + 2])
                kwargs.update((key, None) for key in ("running_mean", "running_var") if key in kwargs)
        result = func(*args, **kwargs)
        # A view of a weight is no larger for a larger batch.
        if isinstance(result, Tensor) and result.layout == torch.strided and not result._is_view():
            self.largest = max(self.largest, result.nbytes)
        return result


def _moments(values: Tensor) -> Moments:
    """On the tensor's own device and threads, widened a block at a time."""
    if not values.numel():
        return Moments.none(values.shape[1])
    rows = max(1, (_CPU_BLOCK if values.is_cpu else _DEVICE_BLOCK) // values[0].numel())

    def of_block(block: Tensor) -> Moments:
        wide, axes = block.to(torch.float64, copy=True), [0, *range(2, block.ndim)]
        mean = wide.mean(axes, keepdim=True)
        squares = wide.sub_(mean).square_().sum(axes)
        return Moments(block.numel() // len(squares), mean.flatten().numpy(force=True), squares.numpy(force=True))

    return merged(map(of_block, values.split(rows)))


def _stored(layer: Any) -> Stored:
    mean, variance = (to_float64(each).ravel() for each in (layer.running_mean, layer.running_var))
    dtype = FLOATS.get(layer.running_var.dtype, FLOATS[torch.float32])
    return Stored(mean, variance, float(getattr(layer, "eps", 1e-5)), dtype)


def _is_features(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1 and "float" in str(value.dtype)


def _to_array(float_dtype: torch.dtype, value: Any) -> tuple[Array, torch.dtype] | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy()).to(float_dtype if value.dtype.kind == "f" else None)
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy(force=True), value.dtype


def _from_array(device: torch.device, array: Array, dtype: torch.dtype) -> Tensor:
    """A copy, as the model may work in place, and the batch may run again."""
    return torch.from_numpy(array).view(dtype).to(device, copy=True)
