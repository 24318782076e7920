"""Batch norms that are spelled out as arithmetic, in any order, with their statistics told apart.

A run of ops is expanded into a polynomial in its input `x`, its constants, and `r = 1 / sqrt(variance + epsilon)`.
It is a batch norm if that polynomial is `x * r * gamma - mean * r * gamma + beta`, where gamma and beta may be missing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnfold.adapters.tensorflow.dropout import ADDS
from bnfold.adapters.tensorflow.norms import ROOTS
from bnfold.adapters.tensorflow.operations import Operation, Ref, origin
from bnfold.adapters.tensorflow.site import Reading, Surroundings, Unknown, require
from bnfold.graph import Affine, Array, Statistics

ARITHMETIC = ADDS | {"Sub", "Mul", "RealDiv", "Div"}
_DEEPEST_CONSTANT = 5
_MOST_TERMS = 3

type Symbol = tuple[str, Ref]
"""("x", the input), ("r", the variance plus epsilon) or ("vector", any other constant)."""
type Monomial = frozenset[tuple[Symbol, int]]
type Polynomial = dict[Monomial, int]


@dataclass(frozen=True)
class HandBuilt:
    members: tuple[Operation, ...]
    """Its operations on the data, in order."""
    axis: int
    mean: Ref


def find(around: Surroundings) -> Iterator[Reading]:
    """Each batch norm's reading has a `HandBuilt` as its detail."""
    taken: set[str] = set()
    for operation in around.operations.values():
        if _is_step(operation, around) and operation.name not in taken and _has_root(operation, around):
            for run in _runs(operation, around, taken):
                try:
                    reading = _read(run, around)
                except Unknown:
                    continue
                taken.update(member.name for member in run)
                yield reading
                break


def _is_step(operation: Operation, around: Surroundings) -> bool:
    is_arithmetic = operation.kind in ARITHMETIC or (
        operation.kind == "BiasAdd" and operation["data_format"] == b"NHWC"
    )
    return is_arithmetic and sum(ref in around.constants for ref in operation.inputs) == 1


def _has_root(operation: Operation, around: Surroundings) -> bool:
    try:
        factor = _expand(around.operands(operation)[1], around)
    except Unknown:
        return False
    return any(kind == "r" for monomial in factor for (kind, _), _ in monomial)


def _runs(anchor: Operation, around: Surroundings, taken: set[str]) -> list[list[Operation]]:
    """The unbranched runs of up to two steps on either side of the one that takes the root, longest first."""
    before, after = [anchor], [anchor]
    for _ in range(2):
        data = next(ref for ref in before[0].inputs if ref not in around.constants)
        producer = around.operations[data.node]
        if _is_step(producer, around) and producer.name not in taken and around.sole_reader(producer):
            before.insert(0, producer)
        if (reader := around.sole_reader(after[-1])) and _is_step(reader, around):
            after.append(reader)
    runs = [before[start:] + after[1:end] for start in range(len(before)) for end in range(1, len(after) + 1)]
    return sorted(runs, key=len, reverse=True)


def _read(run: list[Operation], around: Surroundings) -> Reading:
    source = around.operands(run[0])[0]
    total = _power(("x", source))
    for step in run:
        data, fixed = around.operands(step)
        sides = (total, _expand(fixed, around))
        total = _combine(step.kind, *(sides if data == step.inputs[0] else sides[::-1]))
    symbols = _match(total, ("x", source))
    variance, epsilon = _variance_and_epsilon(symbols.pop("r"), around)
    shape = around.shape(source)
    long = [axis for axis, size in enumerate(variance.shape, len(shape) - variance.ndim) if size > 1]
    axis = long[0] if long else len(shape) - 1
    require(variance.size == shape[axis])

    def vector(array: Array) -> Array:
        require(array.size == 1 or (array.size == variance.size and array.shape[axis - len(shape) :][0] == array.size))
        require(array.size == 1 or array.ndim >= len(shape) - axis)
        return np.broadcast_to(array.astype(np.float64).ravel(), variance.size).copy()

    arrays = {"gamma": np.ones(()), "beta": np.zeros(()), **{name: around.value(ref) for name, ref in symbols.items()}}
    vectors = {name: vector(array) for name, array in {**arrays, "variance": variance}.items()}
    affine = Affine.from_statistics(Statistics(**vectors, epsilon=epsilon), axis, len(shape))
    return Reading(affine, (source,), HandBuilt(tuple(run), axis, symbols["mean"]))


def _match(total: Polynomial, x: Symbol) -> dict[str, Ref]:
    """The tensors that play r and the mean, and gamma and beta if they are there."""
    scaled = [monomial for monomial, factor in total.items() if (x, 1) in monomial and factor == 1]
    require(len(scaled) == 1)
    scale = scaled[0] - {(x, 1)}
    found = {"r" if kind == "r" else "gamma": ref for (kind, ref), power in scale if power == 1}
    require("r" in found and len(found) == len(scale))
    for monomial, factor in total.items():
        if monomial != scaled[0]:
            role, rest = ("mean", monomial - scale) if scale < monomial else ("beta", monomial)
            require(len(rest) == 1 and role not in found and factor == (-1 if role == "mean" else 1))
            [((kind, ref), power)] = rest
            require(kind == "vector" and power == 1)
            found[role] = ref
    require("mean" in found)
    return found


def _variance_and_epsilon(padded: Ref, around: Surroundings) -> tuple[Array, float]:
    epsilon, variance = sorted((around.value(ref) for ref in around.operations[padded.node].inputs), key=np.ndim)
    require(epsilon.ndim == 0 < variance.ndim and variance.size)
    return variance, float(epsilon)


def _expand(ref: Ref, around: Surroundings, depth: int = _DEEPEST_CONSTANT) -> Polynomial:
    source = origin(around.operations, ref)
    operation = around.operations[source.node]
    if operation.kind in ROOTS:
        padded = origin(around.operations, operation.inputs[0])
        exponent = {"Rsqrt": -0.5, "Sqrt": 0.5}.get(operation.kind) or around.constants.scalar(operation.inputs[1])
        if around.operations[padded.node].kind in ADDS and exponent in (0.5, -0.5):
            return _power(("r", padded), int(-2 * exponent))
    elif depth and operation.kind in ARITHMETIC | {"Neg", "Reciprocal"}:
        sides = [_expand(each, around, depth - 1) for each in operation.inputs]
        if operation.kind == "Neg":
            return _combine("Sub", {}, *sides)
        if operation.kind == "Reciprocal":
            return _combine("RealDiv", {frozenset(): 1}, *sides)
        # A mean or variance that is itself computed, as from sums and a count, is one vector.
        if any(kind == "r" for side in sides for monomial in side for (kind, _), _ in monomial):
            if operation.kind == "RealDiv" and around.constants.scalar(operation.inputs[0]) == 1:
                sides[0] = {frozenset(): 1}
            return _combine(operation.kind, *sides)
    return _power(("vector", ref))


def _power(symbol: Symbol, power: int = 1) -> Polynomial:
    return {frozenset({(symbol, power)}): 1}


def _combine(kind: str, left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = defaultdict(int)
    if kind in ("Mul", "RealDiv", "Div"):
        require(kind == "Mul" or list(right.values()) in ([1], [-1]))
        for first, first_factor in left.items():
            for second, second_factor in right.items():
                powers = Counter(dict(first))
                powers.update({symbol: power if kind == "Mul" else -power for symbol, power in second})
                total[frozenset(item for item in powers.items() if item[1])] += first_factor * second_factor
    else:
        total.update(left)
        for monomial, factor in right.items():
            total[monomial] += -factor if kind == "Sub" else factor
    require(len(total) <= _MOST_TERMS)
    return dict(total)
