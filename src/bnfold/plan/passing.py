"""What each kind of op with one input and no weights lets through: one rule for each kind."""

import numpy as np

from bnfold.graph import (
    Affine,
    Array,
    Clamp,
    Identity,
    Leaky,
    Mix,
    Node,
    Op,
    Pad,
    Reshape,
    Select,
    Shape,
    Tensor,
    Transpose,
)
from bnfold.plan import layout
from bnfold.plan.change import UNCHANGED, Blocked, Change, compact, net


def shape_of(tensor: Tensor) -> Shape:
    if tensor.shape is None:
        raise Blocked(f"the rank of {tensor.name} is unknown")
    return tensor.shape


def in_the_way(node: Node) -> Blocked:
    return (
        Blocked.by(node.locked) if node.locked else Blocked(f"{node.name} ({node.kind}) lets no scale or shift through")
    )


def forward(node: Node, op: Op, change: Change) -> Change:
    """The change to the output of an op that stays as it is."""
    rank = len(shape_of(node.inputs[0]))
    match op:
        case Identity():
            return change
        case Affine(scale=scale, shift=shift):
            return change.with_shift(net(change.shift * scale, change.under * shift, -change.over * shift))
        case Transpose(order=order):
            return change.map(lambda part: layout.aligned(part, rank).transpose(order))
        case Reshape(before=before, after=after):
            return change.map(lambda part: layout.reshape(part, before, after))
        case Select():
            return change.map(lambda part: layout.select(part, op, rank))
        case Pad(widths=widths, zeros=zeros):
            if zeros and change.shifts and np.any(widths):
                raise Blocked(f"{node.name} pads with zeros, so the shift would change its border")
            padded = [axis for axis, width in enumerate(widths) if any(width)]
            return change.map(lambda part: layout.uniform_along(part, padded, rank))
        case Mix(axes=axes):
            if op.maximum and change.flips:
                raise Blocked(f"{node.name} takes a maximum, which a negative scale would turn into a minimum")
            if op.uneven and change.shifts:
                raise Blocked(f"{node.name} {op.uneven}, so the shift cannot pass")
            dropped = axes if op.drops_axes else ()
            return change.map(lambda part: layout.uniform_along(part, axes, rank).squeeze(dropped))
        case Leaky(slope=slope):
            if change.flips or ((change.shift != 0) & (change.under != 0)).any():
                raise Blocked(f"{node.name} ({node.kind}) lets only a positive scale through, and no shift")
            constant = _dead_value(change)
            return change.with_shift(-change.over * np.where(constant > 0, constant, slope * constant))
    raise in_the_way(node)


def backward(node: Node, op: Op, change: Change) -> Change:
    """A change to the input that should give this change to the output. `forward` has the last word."""
    shape = shape_of(node.inputs[0])
    match op:
        case Affine(scale=scale, shift=shift):
            wanted = net(change.shift, -change.under * shift, change.over * shift)
            return change.with_shift(np.where(scale == 0, 0, wanted / scale))
        case Transpose(order=order):
            return change.map(lambda part: layout.aligned(part, len(shape)).transpose(np.argsort(order)))
        case Reshape(before=before, after=after):
            return change.map(lambda part: layout.reshape(part, after, before))
        case Select():
            # Along the channels the rest keeps its value; a crop in space takes the change everywhere.
            sizes = np.broadcast_shapes((1,) * len(shape), *(part.shape for part in change))
            lone = max(sizes) == 1
            axes = [axis for axis in op.picks if sizes[axis] > 1 or (lone and shape_of(node.output)[axis] == 1)]
            parts = zip(change, UNCHANGED, strict=True)
            return Change(*(compact(layout.unselect(part, op, shape, axes, fill)) for part, fill in parts))
        case Mix(axes=axes, drops_axes=True):
            return change.map(lambda part: np.expand_dims(layout.aligned(part, len(shape) - len(axes)), axes))
    return change


def through_clamp(op: Clamp, change: Change) -> tuple[Clamp, Change]:
    """The bounds that let a change through, and the change to the output; `op` itself if its own bounds serve.

    An affine map commutes with a clamp once it is applied to the bounds too, which swap where it decreases.
    """
    dead = change.under == 0
    ends = [np.where(change.over == 0, change.shift / change.under, change.new_from(end)) for end in (op.low, op.high)]
    low, high = np.minimum(*ends), np.maximum(*ends)
    constant = np.clip(_dead_value(change), op.low, op.high)
    # A new value that is constant needs no new bounds if it lies within the old ones.
    same = dead | ((low == op.low) & (high == op.high)) | ((change.over == 0) & (op.low <= low) & (high <= op.high))
    if same.all():
        return op, change.with_shift(np.where(dead, -change.over * constant, change.shift))
    return _holding(Clamp(low, high), change, constant)


def hold_dead_channels(op: Clamp, change: Change) -> tuple[Clamp, Change]:
    """Make a clamp that lets a change through produce the constant channels itself, so that their shift ends here."""
    return _holding(op, change, _dead_value(change))


def _holding(op: Clamp, change: Change, constant: Array) -> tuple[Clamp, Change]:
    dead = change.under == 0
    held = dead & (constant != 0)
    # A channel that was always zero is read with zero weights, so it needs no bounds.
    low = compact(np.where(held, constant, np.where(dead, -np.inf, op.low)))
    high = compact(np.where(held, constant, np.where(dead, np.inf, op.high)))
    under = np.where(held, change.over, change.under)
    return Clamp(low, high), Change(compact(under), change.over, compact(np.where(dead, 0, change.shift)))


def _dead_value(change: Change) -> Array:
    """The old value of each channel that was constant; zero for the others."""
    return np.where(change.under == 0, -change.shift / change.over, 0)
