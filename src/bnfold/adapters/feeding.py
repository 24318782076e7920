"""From a user's data set, with or without labels, to the batches that a model takes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bnfold.adapters.binding import bind, fits
from bnfold.adapters.protocol import Input
from bnfold.errors import InputError
from bnfold.statistics import probe
from bnfold.statistics.batches import Batch

_SLICE_VALUES = 1 << 18


def examples(data: Any, inputs: int | None, multiple: int = 1) -> Iterator[Any]:
    """The batches of an iterable; or slices of an array, or of a tuple or dict of them, in a multiple of rows.

    `inputs` is how many the model takes, unless the user's own code calls it.
    """
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or _is_indexed(data)):
        raise InputError(
            f"the data is a {type(data).__name__}: pass an array, a loader, a dataset or a list of batches"
        )
    if inputs and isinstance(data, tuple) and len(data) > inputs + 1 and _are_alike(data):
        raise InputError(
            f"the {len(data)} arrays of this tuple are alike, so they may be batches or may be inputs and labels: "
            "pass list(data) for batches, or leave out the labels"
        )
    if isinstance(data, tuple | Mapping) or hasattr(data, "shape"):
        yield from _slices(data, multiple)
    elif hasattr(data, "cardinality") and data.cardinality() == -1:  # tf.data's INFINITE
        raise InputError("the dataset repeats for ever: pass dataset.take(n)")
    elif isinstance(data, itertools.cycle) or _is_endless_py_dataset(data):
        raise InputError("the dataset goes on for ever: pass itertools.islice(dataset, n)")
    elif isinstance(data, Iterable) and not _is_flow(data):
        yield from data
    else:
        yield from (data[index] for index in range(len(data)))


def is_read_once(data: Any) -> bool:
    return isinstance(data, Iterator) and not _is_flow(data)


def _are_alike(items: Sequence[Any]) -> bool:
    """As the pieces that `torch.split` returns are."""
    are_arrays = all(hasattr(item, "shape") and hasattr(item, "dtype") for item in items)
    return are_arrays and len({(tuple(item.shape), str(item.dtype)) for item in items}) == 1


def _is_flow(data: Any) -> bool:
    """What Keras's `ImageDataGenerator` gives: it iterates for ever, but its indices cover one epoch."""
    return isinstance(data, Iterator) and hasattr(data, "on_epoch_end") and _is_indexed(data)


def _is_endless_py_dataset(data: Any) -> bool:
    return hasattr(data, "on_epoch_end") and getattr(data, "num_batches", 0) is None


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _slices(data: Any, multiple: int) -> Iterator[Any]:
    shapes: list[tuple[int, ...]] = []
    _each_array(data, lambda array: shapes.append(tuple(array.shape)))
    lengths = {shape[0] for shape in shapes}
    if len(lengths) != 1:
        raise InputError(
            f"the arrays must hold a sample in each row, but have shapes {shapes}: to give batches, use a list"
        )
    rows = _SLICE_VALUES // max(1, sum(math.prod(shape[1:]) for shape in shapes))
    step = max(1, max(rows, probe.ROWS) // multiple) * multiple
    for start in range(0, lengths.pop(), step):
        yield _each_array(data, lambda array, rows=slice(start, start + step): array[rows])  # type: ignore[misc]


def _each_array(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _each_array(value, change) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(_each_array(value, change) for value in tree)
    return change(tree) if len(getattr(tree, "shape", ())) else tree


def without_labels(example: Any, inputs: int, notes: list[str]) -> Any:
    """The inputs of `x`, `(x, y)`, `(x1, x2, y)`, `((x1, x2), y)` or `({...}, y)`: a dict, or a tuple of values."""
    if isinstance(example, Mapping):
        return example
    if not isinstance(example, tuple | list) or not example or isinstance(example[0], int | float):
        return (example,)
    if isinstance(example[0], Mapping):
        return example[0]
    if isinstance(example[0], tuple | list) and inputs > 1:
        return tuple(example[0])
    if len(example) > inputs:
        note = f"Of the {len(example)} items in a batch, the last {len(example) - inputs} were taken for labels."
        if note not in notes:
            notes.append(note)
    return tuple(example[:inputs])


def sole_input(example: Mapping[str, Any], suits: Callable[[Any], bool], name: str) -> Any:
    """The one entry of a dict that can be the model's one input, when none has its name."""
    keys = list(example) if len(example) == 1 else [key for key, value in example.items() if suits(value)]
    if len(keys) != 1:
        raise InputError(f"a batch holds {', '.join(map(repr, example))}: name the model's input {name!r} among them")
    return example[keys[0]]


def declared_batches(data: Any, inputs: Sequence[Input], notes: list[str]) -> Iterator[Batch]:
    """For a model that declares its inputs: their arrays in order, cut to its batch size if that is fixed."""
    sizes = {declared.shape[0] for declared in inputs if declared.shape}
    fixed = size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None
    if isinstance(data, list) and len(data) == len(inputs) > 1 and all(hasattr(each, "shape") for each in data):
        data = tuple(data)  # An array for each input, as Keras's `fit` takes them.
    if fixed:
        inputs = [replace(each, shape=(None, *each.shape[1:])) if each.shape else each for each in inputs]
    for example in examples(data, len(inputs), fixed or 1):
        batch = Batch(tuple(bind(_chosen(example, inputs, notes), inputs, exact=True).arrays.values()))
        if not fixed or batch.rows == fixed:
            yield batch
        elif batch.rows % fixed:
            raise InputError(f"the model takes {fixed} samples at a time: give it batches in a multiple of {fixed}")
        else:
            for start in range(0, batch.rows, fixed):
                yield Batch(tuple(array[start : start + fixed] if array.ndim else array for array in batch.arrays))


def _chosen(example: Any, inputs: Sequence[Input], notes: list[str]) -> Any:
    given = without_labels(example, len(inputs), notes)
    if not isinstance(given, Mapping):
        return given
    if all(declared.name in given for declared in inputs):
        return tuple(given[declared.name] for declared in inputs)
    if len(inputs) > 1:
        return given
    shape = inputs[0].shape
    return (sole_input(given, lambda value: shape is None or fits(np.shape(value), shape), inputs[0].name),)
