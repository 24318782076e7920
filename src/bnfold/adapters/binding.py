"""Matching what a user gives, names and examples, to what a model declares."""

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


def bind(example: Any, inputs: Sequence[Input], *, exact: bool = False) -> Sample:
    """An array, a tuple of them or a dict by name, as a sample in the declared dtypes and with a batch axis.

    Any values serve to compare two models, so they need not be `exact` unless the result depends on them.
    """
    names = [declared.name for declared in inputs]
    if isinstance(example, Mapping) and not (len(example) == len(inputs) == 1):
        extra = [str(name) for name in example if name not in names]
        if missing := [name for name in names if name not in example]:
            if extra:
                raise no_such("input", extra[0], missing)
            raise InputError(f"the sample lacks the input {missing[0]!r}")
        if extra:
            raise InputError(f"the sample also holds {extra[0]!r}, which the model does not take; leave it out")
        values = [example[name] for name in names]
    elif isinstance(example, Mapping):
        values = list(example.values())
    elif isinstance(example, tuple) or (isinstance(example, list) and len(inputs) > 1):
        values = list(example)
    else:
        values = [example]
    if len(values) != len(inputs):
        raise InputError(
            f"the sample holds {len(values)} array(s), but the model's inputs are {', '.join(names)}; "
            "give those of one call together, in a tuple, a dict or an .npz file"
        )
    return Sample({each.name: conform(value, each, exact=exact) for each, value in zip(inputs, values, strict=True)})


def conform(value: Any, declared: Input, *, exact: bool = True) -> Array:
    """One value in an input's dtype and rank. If `exact`, no number is cut or wrapped to make it an integer."""
    try:
        array = np.asarray(value, dtype=object if declared.dtype is None else None)
        if declared.dtype is not None:
            array = _cast(array, declared.name, declared.dtype, exact)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the value for {declared.name!r} is not an array of {declared.dtype}: {error}") from error
    if declared.shape is None or fits(array.shape, declared.shape):
        return array
    if fits((1, *array.shape), declared.shape):
        return array[None]
    raise InputError(f"the value for {declared.name!r} has shape {array.shape}, but the model takes {declared.shape}")


def _cast(array: Array, name: str, dtype: np.dtype[Any], exact: bool) -> Array:
    if array.dtype.kind == "c" != dtype.kind:
        raise TypeError("it is complex")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if exact and dtype.kind in "biu" and cast is not array and (lost := array[cast != array]).size:
        raise InputError(f"{name!r} takes {dtype} values, and {lost[0]} is not one")
    return cast


def fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    return len(sizes) == len(shape) and all(
        size == dim or not isinstance(dim, int) for size, dim in zip(sizes, shape, strict=True)
    )
