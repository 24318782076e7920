"""Re-indexing per-channel arrays as their tensor is reshaped, transposed, sliced or joined."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from bnfold.graph import Array, Select, Shape


class Scattered(Exception):
    """The channels cannot be followed: a size is unknown, or the array varies along the wrong axis."""


def aligned(array: Array, rank: int) -> Array:
    if array.ndim > rank:
        raise Scattered
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def fits(array: Array, shape: Shape) -> bool:
    """The array broadcasts against the tensor without enlarging it."""
    return array.ndim <= len(shape) and all(
        size in (1, dim) or not isinstance(dim, int) for size, dim in zip(array.shape[::-1], shape[::-1], strict=False)
    )


def uniform_along(array: Array, axes: Sequence[int], rank: int) -> Array:
    array = aligned(array, rank)
    if any(array.shape[axis] != 1 for axis in axes):
        raise Scattered
    return array


def to_channels(array: Array, axes: Sequence[int], shape: Shape, count: int) -> Array:
    """One value for each of the `count` channels that `axes` hold."""
    if array.size == 1:
        return np.full(count, array.item())
    others = [axis for axis in range(len(shape)) if axis not in axes]
    array = uniform_along(array, others, len(shape)).transpose(*others, *axes)
    sizes = _channel_sizes(axes, shape, count)
    if not fits(array, (1,) * len(others) + sizes):
        raise Scattered
    return np.broadcast_to(array, (1,) * len(others) + sizes).reshape(count)


def from_channels(values: Array, axes: Sequence[int], shape: Shape) -> Array:
    others = [axis for axis in range(len(shape)) if axis not in axes]
    array = values.reshape((1,) * len(others) + _channel_sizes(axes, shape, values.size))
    return array.transpose(np.argsort([*others, *axes]))


def _channel_sizes(axes: Sequence[int], shape: Shape, count: int) -> tuple[int, ...]:
    sizes = (count,) if len(axes) == 1 else _fixed([shape[axis] for axis in axes])
    if math.prod(sizes) != count:
        raise Scattered
    return sizes


def reshape(array: Array, before: Shape, after: Shape) -> Array:
    if array.size == 1:
        return array.reshape(())
    array = aligned(array, len(before))
    varying = [axis for axis, size in enumerate(array.shape) if size > 1]
    first = varying[0]
    # Cut both shapes where the parts to one side hold equally many elements. Right of the cut nothing varies; left
    # of it the values repeat, with the period of the axes from the first varying one.
    for end in range(varying[-1] + 1, len(before) + 1):
        for cut in range(len(after) + 1):
            if _same_count(before[:end], after[:cut]) or _same_count(before[end:], after[cut:]):
                known = tuple(array.shape[axis] if axis in varying else before[axis] for axis in range(first, end))
                period = np.broadcast_to(array.reshape(array.shape[first:end]), _fixed(known)).ravel()
                spread = _repeat(period, after[:cut])
                return spread.reshape(spread.shape + (1,) * (len(after) - cut))
    raise Scattered


def _repeat(period: Array, shape: Shape) -> Array:
    """Lay repeating values over the fewest last axes that hold a whole number of periods."""
    for start in range(len(shape) - 1, -1, -1):
        sizes = _fixed(shape[start:])
        if math.prod(sizes) % period.size == 0:
            return np.resize(period, sizes)
    raise Scattered


def _same_count(first: Shape, second: Shape) -> bool:
    if None in first or None in second:
        return False
    numbers = [math.prod(dim for dim in shape if isinstance(dim, int)) for shape in (first, second)]
    symbols = [sorted(dim for dim in shape if isinstance(dim, str)) for shape in (first, second)]
    return numbers[0] == numbers[1] > 0 and symbols[0] == symbols[1]


def _fixed(dims: Sequence[object]) -> tuple[int, ...]:
    sizes = tuple(dim for dim in dims if isinstance(dim, int))
    if len(sizes) < len(dims):
        raise Scattered
    return sizes


def select(array: Array, op: Select, rank: int) -> Array:
    array = aligned(array, rank)
    for axis, pick in op.picks.items():
        if array.shape[axis] > 1:
            array = array[(slice(None),) * axis + (pick,)]
    return array


def unselect(array: Array, op: Select, shape: Shape, axes: Sequence[int], fill: Array) -> Array:
    """An array for the input that gives this one for the output, with `fill` on what is not picked along `axes`."""
    array = aligned(array, len(shape))
    for axis in axes:
        whole = np.full(array.shape[:axis] + _fixed([shape[axis]]) + array.shape[axis + 1 :], fill)
        whole[(slice(None),) * axis + (op.picks[axis],)] = array
        array = whole
    return array


def concatenate(arrays: Sequence[Array], axis: int, shapes: Sequence[Shape]) -> Array:
    if all(array.size == 1 for array in arrays) and len({array.item() for array in arrays}) == 1:
        return arrays[0]
    arrays = [aligned(array, len(shapes[0])) for array in arrays]
    if all(array.shape[axis] == 1 for array in arrays) and len({(a.shape, a.tobytes()) for a in arrays}) == 1:
        return arrays[0]
    common = np.broadcast_shapes(*{(*array.shape[:axis], 1, *array.shape[axis + 1 :]) for array in arrays})
    whole = np.empty((*common[:axis], sum(_fixed([shape[axis] for shape in shapes])), *common[axis + 1 :]))
    for array, part in zip(arrays, _parts(whole, axis, shapes), strict=True):
        part[...] = array
    return whole


def split(array: Array, axis: int, shapes: Sequence[Shape]) -> list[Array]:
    whole = aligned(array, len(shapes[0]))
    return [array] * len(shapes) if whole.shape[axis] == 1 else _parts(whole, axis, shapes)


def _parts(whole: Array, axis: int, shapes: Sequence[Shape]) -> list[Array]:
    starts = [0, *accumulate(_fixed([shape[axis] for shape in shapes[:-1]])), None]
    return [whole[(slice(None),) * axis + (slice(start, end),)] for start, end in pairwise(starts)]
