"""Getting a model to run: on the user's examples, or on the first generated size that it takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from bnfold.adapters.protocol import Input, Request, Sample, Subject
from bnfold.errors import CannotRun, InputError
from bnfold.measure import samples


def declared_inputs(subject: Subject, request: Request) -> list[Input]:
    if subject.inputs is None:
        raise InputError("this model declares no inputs: pass an example of one call's input after it")
    return samples.with_shapes(subject.inputs, request.shape)


def run_generated[T](
    inputs: Sequence[Input], run: Callable[[Sample], T], sizes: Sequence[int], count: int = samples.COUNT
) -> list[tuple[Sample, T]]:
    """Raises the first `CannotRun` if no size runs."""
    failure = None
    for first, *others in samples.generate(inputs, sizes):
        try:
            return [(first, run(first)), *_those_that_run(others[: count - 1], run)]
        except CannotRun as error:
            failure = failure or error
    assert failure is not None
    raise failure


def run_model[T](
    subject: Subject,
    request: Request,
    examples: Sequence[Sample],
    run: Callable[[Sample], T],
    count: int = samples.COUNT,
) -> list[tuple[Sample, T]]:
    """Results on up to `count` samples, or on all the examples. `CannotRun` means that no example would help."""
    if examples:
        try:
            results = [(example, run(example)) for example in examples]
        except CannotRun as error:
            raise InputError(f"the model does not run on the given example: {error}") from error
        return results + (_those_that_run(samples.variations(examples), run) if count > 1 else [])
    inputs = declared_inputs(subject, request)
    try:
        return run_generated(inputs, run, samples.MODEL_SIZES, count)
    except CannotRun as error:
        if samples.has_free_sizes(inputs) and all(declared.dtype is not None for declared in inputs):
            shapes = ", ".join(f"{declared.name} {declared.shape}" for declared in inputs)
            raise InputError(
                f"no likely size runs for the inputs {shapes}: give one with --shape NAME=1,3,224,224 (shape= in "
                f"Python), or an example with --sample. The first failure was: {error}"
            ) from error
        if request.shape:
            raise InputError(f"the model does not run at the given shape: {error}") from error
        raise


def _those_that_run[T](candidates: Iterable[Sample], run: Callable[[Sample], T]) -> list[tuple[Sample, T]]:
    results = []
    for sample in candidates:
        with suppress(CannotRun):
            results.append((sample, run(sample)))
    return results


def for_model(sample: Sample, original: Subject, other: Subject) -> Sample:
    """A sample for another model, whose inputs may have other names in the same order."""
    if original.inputs is None or other.inputs is None:
        return sample
    names = [declared.name for declared in other.inputs]
    if set(names) == {declared.name for declared in original.inputs}:
        return sample
    if len(names) != len(sample.arrays):
        raise InputError(f"the models take different inputs: {', '.join(sample.arrays)} and {', '.join(names)}")
    arrays: Mapping[str, object] = dict(
        zip(names, (sample.arrays[declared.name] for declared in original.inputs), strict=True)
    )
    return other.sample(arrays)


def timed_call(subject: Subject, request: Request, examples: Sequence[Sample]) -> tuple[Sample, Callable[[], object]]:
    """The sample to time a model on, and a call on it that is known to run."""

    def tried(sample: Sample) -> Callable[[], object]:
        call = subject.timer(sample)
        call()
        return call

    return run_model(subject, request, examples[:1], tried, count=1)[0]
