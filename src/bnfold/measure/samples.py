"""Inputs to run models on: generated from what a model declares, or varied from the user's examples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from bnfold import limits
from bnfold.adapters.binding import fits, no_such
from bnfold.adapters.protocol import LONG_BATCH, Input, Sample
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Array, Shape

COUNT = 3
MODEL_SIZES = (64, 224, 32, 256, 128, 16, 3, 1)
REGION_SIZES = (16, 64, 7, 224, 32, 3, 1)
_SMALL = 1 << 15  # Inputs of up to this many elements get a batch of two, which shows a fold along the batch axis.


@cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def with_shapes(inputs: Sequence[Input], shapes: Mapping[str, tuple[int, ...]]) -> list[Input]:
    """The declared inputs, with the sizes that the user gave."""
    by_name = {declared.name.removesuffix(":0"): declared for declared in inputs}
    for given, sizes in shapes.items():
        if not given and len(inputs) != 1:
            raise InputError(
                f"name the input whose shape is given, as in --shape NAME=1,3: it has {', '.join(by_name)}"
            )
        name = given.removesuffix(":0") or next(iter(by_name))
        if name not in by_name:
            raise no_such("input", given, by_name)
        if (shape := by_name[name].shape) is not None and not fits(sizes, shape):
            raise InputError(f"the shape {sizes} does not fit the input {name!r}, which takes {shape}")
        by_name[name] = replace(by_name[name], shape=sizes)
    return list(by_name.values())


def generate(inputs: Sequence[Input], likely: Sequence[int]) -> Iterator[list[Sample]]:
    """Seeded samples, one list for each likely size of the dynamic axes."""
    shapes = []
    for declared in inputs:
        if declared.dtype is None:
            raise CannotRun(f"no value can be generated for the input {declared.name!r}")
        if declared.shape is None:
            raise InputError(
                f"the input {declared.name!r} has an unknown rank: give its sizes with --shape "
                f"{declared.name}=1,224,224,3 (shape= in Python), or an example with --sample"
            )
        shapes.append(declared.shape)
    rng = np.random.default_rng(0)
    for attempt, sizes in enumerate(_likely_sizes(shapes, likely)):
        pairs = [(declared, np.dtype(declared.dtype), size) for declared, size in zip(inputs, sizes, strict=True)]
        amount = sum(math.prod(size) * dtype.itemsize for _, dtype, size in pairs)
        if attempt and amount > limits.GENERATED_INPUT_BYTES:
            continue
        limits.check("the size in bytes of a generated input", amount, limits.GENERATED_INPUT_BYTES)
        yield [
            Sample({declared.name: _noise(rng, size, dtype, kind) for declared, dtype, size in pairs})
            for kind in range(COUNT)
        ]


def has_free_sizes(inputs: Sequence[Input]) -> bool:
    return any(not isinstance(dim, int) for declared in inputs for dim in (declared.shape or ())[1:])


def _likely_sizes(shapes: Sequence[Shape], likely: Sequence[int]) -> Iterator[tuple[tuple[int, ...], ...]]:
    def fill(batch: int, size: int) -> tuple[tuple[int, ...], ...]:
        batches = {shape[0] for shape in shapes if shape} - {None}
        return tuple(
            tuple(
                dim if isinstance(dim, int) else batch if axis == 0 or dim in batches else size
                for axis, dim in enumerate(shape)
            )
            for shape in shapes
        )

    options = [fill(2 if sum(map(math.prod, fill(1, size))) <= _SMALL else 1, size) for size in likely]
    return iter(dict.fromkeys([*options, fill(1, likely[0])]))


def _noise(rng: np.random.Generator, sizes: tuple[int, ...], dtype: np.dtype[Any], kind: int) -> Array:
    """Standardised values, then the unit range, then the range of pixels where the dtype has room for it."""
    if not is_float(dtype):
        # Other integers are mostly indices, masks or lengths, for which only 0 and 1 are safe.
        if math.prod(sizes) == 1 and kind < 2 and dtype != np.uint8:
            return np.full(sizes, 1 - kind, dtype)  # A flag is tried both ways.
        return np.asarray(rng.integers(0, 256 if dtype == np.uint8 else 2, sizes)).astype(dtype)
    if kind == 0:
        values = rng.standard_normal(sizes, np.float32)
    else:
        values = rng.random(sizes, np.float32) * np.float32(1 if kind == 1 else 255 if dtype.itemsize > 2 else 4)
    return np.asarray(values).astype(dtype, copy=False)


def variations(examples: Sequence[Sample]) -> list[Sample]:
    """More samples like the first example, to make up the count."""
    rng = np.random.default_rng(0)
    first = examples[0]
    has_floats = any(is_float(array.dtype) and array.size > 1 for array in first.arrays.values())

    def vary(array: Array) -> Array:
        if array.size <= 1:
            return array
        if not is_float(array.dtype):
            return array if has_floats else rng.permutation(array.ravel()).reshape(array.shape)
        values = array.astype(np.float64)
        finite = values[np.isfinite(values)]
        noise = rng.standard_normal(array.shape) * ((finite.size and finite.std()) or 1)
        with np.errstate(over="ignore"):
            return (values + noise).astype(array.dtype)

    return [
        replace(first, arrays={name: vary(array) for name, array in first.arrays.items()})
        for _ in range(COUNT - len(examples))
    ]


def jittered(sample: Sample, rng: np.random.Generator, amount: float) -> Sample:
    """Each float moved up or down by this share of itself, or by its last bit if that is more."""
    moved = {name: jitter(array, rng, amount) for name, array in sample.arrays.items()}
    floats = {name: array for name, array in moved.items() if is_float(array.dtype) and array.ndim}
    # No share of zero moves it, so a blank sample moves as 1 would. Zeros beside other values may be a mask, and stay.
    if not any(array.any() for array in floats.values()):
        for name, array in floats.items():
            moved[name] = jitter(ones := np.ones_like(array), rng, amount) - ones
    return replace(sample, arrays=moved)


def jitter(array: Array, rng: np.random.Generator, amount: float) -> Array:
    if not is_float(array.dtype) or array.ndim == 0:
        return array
    share = max(amount, resolution(array.dtype))
    wide = np.float64 if array.dtype == np.float64 else np.float32
    factors = np.array([1 - share, 1 + share], wide)[rng.integers(0, 2, array.shape, np.uint8)]
    with np.errstate(over="ignore"):
        return (array.astype(wide, copy=False) * factors).astype(array.dtype, copy=False)


def has_exact_data(sample: Sample) -> bool:
    """Pixels, tokens or text, which no jitter can move."""
    floats = [is_float(array.dtype) for array in sample.arrays.values() if array.ndim]
    return not floats or not all(floats)


def with_short_batch(inputs: Sequence[Input]) -> list[Input] | None:
    """The inputs with fewer rows, if all declare one long batch, as a model traced on its whole data set does."""
    batches = {declared.shape[0] if declared.shape else None for declared in inputs}
    if len(batches) != 1 or not isinstance(batch := batches.pop(), int) or batch <= LONG_BATCH:
        return None
    return [replace(declared, shape=(LONG_BATCH, *(declared.shape or ())[1:])) for declared in inputs]


@cache
def resolution(dtype: np.dtype[Any] | None) -> float:
    """The relative size of a dtype's last bit; zero for exact types."""
    return float(ml_dtypes.finfo(dtype).eps) if dtype is not None and is_float(dtype) else 0.0
