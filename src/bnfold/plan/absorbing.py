"""How ops with weights take up a change to their input and make a change to their output."""

import numpy as np

from bnfold.graph import Affine, Array, NewBias, Node
from bnfold.plan import layout
from bnfold.plan.change import UNCHANGED, Blocked, Change, compact
from bnfold.plan.maps import Map
from bnfold.plan.passing import shape_of
from bnfold.plan.precision import precision
from bnfold.plan.weights import Weights


def into_linear(
    node: Node, weights: Weights, incoming: Change, outgoing: Change, floor: float
) -> tuple[Weights, Change]:
    """New weights, and the change that they make to the output.

    `floor` is the smallest scale that belongs to a channel that matters.
    """
    op, leftover = weights.op, UNCHANGED
    biased = op.bias is not None or op.new_bias is not NewBias.IMPOSSIBLE
    _check_divisors(node, incoming, outgoing)
    if incoming:
        if incoming.shifts and op.border:
            raise Blocked(f"{node.name} {op.border}, so the shift would change its border")
        shape = shape_of(node.inputs[0])
        under, over, shift = (layout.to_channels(part, op.in_axes, shape, weights.in_channels) for part in incoming)
        if _may_underflow(weights, under / over, floor).any():
            _check_underflow(node, weights, weights.input_peaks(), under / over, floor)
        offset = weights.response(-shift / over) if incoming.shifts else np.zeros(weights.out_channels)
        weights = weights.with_input(under / over)
        if biased:
            weights = weights.with_output(np.ones(weights.out_channels), offset)
        elif incoming.shifts:
            leftover = Change(shift=compact(layout.from_channels(-offset, op.out_axes, shape_of(node.output))))
    if outgoing:
        if outgoing.shifts and not biased:
            raise Blocked(f"{node.name} can have no bias to take the shift")
        shape = shape_of(node.output)
        under, over, shift = (layout.to_channels(part, op.out_axes, shape, weights.out_channels) for part in outgoing)
        if _may_underflow(weights, over / under, floor).any():
            _check_underflow(node, weights, weights.peaks, over / under, floor)
        weights = weights.with_output(over / under, shift / under)
    return weights, leftover.then(outgoing) if leftover else outgoing


def check_weights(node: Node, weights: Weights) -> None:
    for dtype in {weights.op.kernel.dtype, node.output.dtype}:
        precision(dtype).check_range(weights.peaks, node.name)
        if weights.bias is not None:
            precision(dtype).check_range(weights.bias, node.name)


def into_norm(node: Node, old: Map, incoming: Change, outgoing: Change) -> Map:
    assert isinstance(node.op, Affine) and node.op.statistics is not None
    _check_divisors(node, incoming, outgoing)
    if not all(layout.fits(part, old.scale.shape) for part in (*incoming, *outgoing)):
        raise layout.Scattered
    new = old.after(incoming).giving(outgoing)
    statistics = new.statistics(node.op.statistics)
    for values in (statistics.mean, statistics.gamma, statistics.beta):
        precision(node.output.dtype).check_range(values, node.name)
    return new


def _check_divisors(node: Node, incoming: Change, outgoing: Change) -> None:
    precision(node.inputs[0].dtype).check_divisor(incoming.over, node.name)
    precision(node.output.dtype).check_divisor(outgoing.under, node.name)


def _may_underflow(weights: Weights, factor: Array, floor: float) -> Array:
    size = np.abs(factor)
    return (size > 0) & (size >= floor) & (size < 8 * precision(weights.op.kernel.dtype).smallest ** 0.5)


def _check_underflow(node: Node, weights: Weights, peaks: Array, factor: Array, floor: float) -> None:
    limits = precision(weights.op.kernel.dtype)
    coarse = limits.smallest / 8  # Below this, a denormal has lost three bits.
    peaks = peaks.ravel()
    if (_may_underflow(weights, factor, floor) & (peaks >= coarse) & (peaks * np.abs(factor) < coarse)).any():
        raise Blocked(f"the new weights of {node.name} would underflow {limits.name}", numeric=True)
