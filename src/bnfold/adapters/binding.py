"""Matching what a user gives, names and examples, to what a model declares."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bnfold.adapters.protocol import Input, Sample
from bnfold.errors import InputError
from bnfold.graph import Array, Shape


def no_such(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for an option that matches nothing, with the nearest name."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    hint = f"did you mean {nearest[0]!r}?" if nearest else "it has none"
    return InputError(f"the model has no {what} {name!r}; {hint}")


def bind(example: Any, inputs: Sequence[Input]) -> Sample:
    """An array, a tuple of them or a dict by name, as a sample in the declared dtypes and with a batch axis."""
    names = [declared.name for declared in inputs]
    if isinstance(example, Mapping) and not (len(example) == len(inputs) == 1):
        for name in example:
            if name not in names:
                raise no_such("input", str(name), names)
        if missing := [name for name in names if name not in example]:
            raise InputError(f"the sample lacks the input {missing[0]!r}")
        values = [example[name] for name in names]
    elif isinstance(example, Mapping):
        values = list(example.values())
    elif isinstance(example, tuple) or (isinstance(example, list) and len(inputs) > 1):
        values = list(example)
    else:
        values = [example]
    if len(values) != len(inputs):
        raise InputError(f"the sample holds {len(values)} array(s), but the model's inputs are {', '.join(names)}")
    return Sample({declared.name: conform(value, declared) for declared, value in zip(inputs, values, strict=True)})


def conform(value: Any, declared: Input) -> Array:
    """One value in an input's dtype and rank."""
    try:
        array = np.asarray(value, dtype=object if declared.dtype is None else None)
        if declared.dtype is not None:
            if array.dtype.kind == "c" != declared.dtype.kind:
                raise TypeError("it is complex")
            array = array.astype(declared.dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the value for {declared.name!r} is not an array of {declared.dtype}: {error}") from error
    if declared.shape is None or fits(array.shape, declared.shape):
        return array
    if fits((1, *array.shape), declared.shape):
        return array[None]
    raise InputError(f"the value for {declared.name!r} has shape {array.shape}, but the model takes {declared.shape}")


def fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    return len(sizes) == len(shape) and all(
        size == dim or not isinstance(dim, int) for size, dim in zip(sizes, shape, strict=True)
    )
