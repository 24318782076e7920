"""One PyTorch module, as the core sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from bnfold import limits, progress
from bnfold.adapters.protocol import Request, Result, Sample, Subject, Variant
from bnfold.adapters.torch import run, tuned
from bnfold.adapters.torch.arrays import to_call, to_sample
from bnfold.adapters.torch.isolation import duplicate, isolated, tensors_of
from bnfold.adapters.torch.paths import explore
from bnfold.adapters.torch.proof import Proof
from bnfold.adapters.torch.read import Reader
from bnfold.adapters.torch.recording import Recorder, Recording
from bnfold.adapters.torch.write import Writer
from bnfold.errors import InputError
from bnfold.graph import Array, Edits, Graph, Tensor


def open_module(model: Any, request: Request) -> TorchSubject:
    kind = type(model).__name__
    if not isinstance(model, nn.Module):
        raise InputError(f"a {kind} is not a model: pass a torch.nn.Module")
    for option in ("feed", "outputs", "shape"):
        if getattr(request, option):
            raise InputError(f"{option}= does not apply to a PyTorch module: the example gives its inputs and outputs")
    if isinstance(model, torch.jit.ScriptModule) or any("_orig_mod" in each._modules for each in model.modules()):
        raise InputError(f"this {kind} is compiled: fold the torch.nn.Module that it came from, and compile the result")
    depth = max(path.count(".") for path, _ in model.named_modules())
    limits.check(f"the depth of {kind}'s modules", depth, limits.NESTING_DEPTH)
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors_of(model)):
        raise InputError(f"{kind} has weights without values: load them, or run a lazy module once")
    with torch.inference_mode(False):
        return TorchSubject(model, duplicate(model, {}).eval(), request)


class TorchSubject:
    inputs = None

    def __init__(self, model: nn.Module, private: nn.Module, request: Request, edits: Edits | None = None) -> None:
        """`private` is the model that runs: a copy of the user's, or a result that the user has not seen yet."""
        self.model, self._private, self._request, self._edits = model, private, request, edits
        self.notes: list[str] = []
        self._altered: list[torch.Tensor] = []
        self._reader: Reader | None = None

    def sample(self, example: Any) -> Sample:
        return to_sample(example, self._private)

    def read(self, samples: Sequence[Sample]) -> Graph:
        if not samples:
            raise InputError("a PyTorch module needs an example, as in bnfold.fold(model, torch.randn(1, 3, 224, 224))")
        recording = self._record(samples, Recording())
        if recording.altered:
            recording = self._record(samples, Recording(altered=recording.altered))
        self._altered = list(recording.altered.values())
        progress.step("Following the other paths")
        with torch.no_grad():
            facts = explore(self._private, recording.counts)
        self._reader = Reader(self._private, recording, Proof(recording, facts, trusting=self._request.trust_examples))
        self.notes = list(self._notes(recording))
        return self._reader.graph

    def _record(self, samples: Sequence[Sample], recording: Recording) -> Recording:
        for sample in samples:
            with isolated(self._private, list(recording.altered.values())):
                Recorder(self._private, self.model, recording).record(sample)
        return recording

    def _notes(self, recording: Recording) -> Iterator[str]:
        if self.model.training:
            yield "The model is in training mode; it was read as it is after eval()."
        if self._request.trust_examples:
            yield "The examples were trusted to show every path; calls that take another are not covered."
        if recording.uses_original:
            yield "Some layers are reached through a closure or a global, so the result still uses the original's."

    def write(self, edits: Edits) -> Subject:
        assert self._reader is not None
        with torch.inference_mode(False), torch.no_grad():
            folded = Writer(self._reader, edits).write()
        subject = TorchSubject(folded, folded, self._request, edits)
        subject._altered = self._altered
        return subject

    def runner(self, taps: Sequence[Tensor] = ()) -> Callable[[Sample], Result]:
        gone = (
            {node.source.path for node in self._edits.dropped if node.source.weighted or node.source.layer}
            if self._edits
            else set()
        )
        watched = run.spots(self._private, taps, gone)

        def call(sample: Sample) -> Result:
            with isolated(self._private, self._altered):
                return run.run(self._private, sample, watched)

        return call

    def region_runner(
        self, sources: Sequence[Tensor], taps: Sequence[Tensor]
    ) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]:
        def call(given: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
            with isolated(nn.Identity()):
                return run.run_region(self._private, self._edits, given, taps, sources[0].source.device)

        return call

    def timer(self, sample: Sample) -> Callable[[], object]:
        model, (arguments, keywords) = self._private, to_call(sample)
        gpus = {tensor.device for tensor in tensors_of(model) if tensor.is_cuda}
        with isolated(model, self._altered):
            model(*arguments, **keywords)

        def call() -> object:
            with torch.no_grad():
                result = model(*arguments, **keywords)
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            return result

        return call

    def variants(self, sample: Sample) -> Iterator[Variant]:
        def copy() -> TorchSubject:
            subject = open_module(self.model, self._request)
            subject.model, subject._altered = subject._private, self._altered
            return subject

        def rearranged(change: Callable[[Reader], None]) -> Subject:
            subject = copy()
            subject.read([sample])
            assert subject._reader is not None
            change(subject._reader)
            return subject

        def compiled() -> Subject:
            subject = copy()
            tuned.compiled(subject.model)
            return subject

        yield Variant("channels last, activations in place", partial(rearranged, tuned.channels_last))
        yield Variant("packed oneDNN convs", partial(rearranged, tuned.packed))
        yield Variant("torch.compile with freezing", compiled, compiles=True)
