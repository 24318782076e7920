"""Merging parallel branches: a sum of convs on one input is one conv, with their kernels laid over each other.

A bare batch norm is a depthwise conv of size one. The largest conv is the host, and takes in the branches that its
kernel covers, so a merge never adds work.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from bnfold.graph import Affine, Array, Identity, Kernel, Linear, NewBias, Node, Pad, Sum, Tensor, Window
from bnfold.plan import absorbing, layout, passing
from bnfold.plan.change import Blocked, Change
from bnfold.plan.draft import Draft
from bnfold.plan.outcome import Merge
from bnfold.plan.weights import Weights


@dataclass(frozen=True, eq=False)
class _Branch:
    """One term of a sum: perhaps a conv, then affine maps that only this term sees."""

    term: tuple[Node, int]
    root: Tensor
    conv: Node | None
    window: Window | None
    tail: tuple[Node, ...]
    change: Change
    """What the tail does."""


def merge_branches(draft: Draft, norms: set[Node]) -> list[Merge]:
    """Merge wherever one of the branches has, or had, one of these batch norms."""
    merges = []
    seen: set[Node] = set()
    for top in reversed(draft.graph.nodes):
        if top in seen or not _is_plain_sum(draft, top):
            continue
        inner, terms = _sum_tree(draft, top)
        seen.update(inner)
        by_root = defaultdict(list)
        for term in terms:
            branch = _trace(draft, term)
            by_root[branch.root].append(branch)
        for branches in by_root.values():
            if len(branches) > 1 and any(node in norms for branch in branches for node in branch.tail):
                try:
                    merges.append(_merge(draft, branches, inner))
                except Blocked, layout.Scattered:
                    continue
    return merges[::-1]


def _is_plain_sum(draft: Draft, node: Node) -> bool:
    return (
        isinstance(node.op, Sum) and set(node.op.weights) == {1} and not draft.lock(node) and node not in draft.dropped
    )


def _sum_tree(draft: Draft, top: Node) -> tuple[list[Node], list[tuple[Node, int]]]:
    """The sums whose results only `top` sees, top first, and the terms that they add."""
    sums, terms = [top], []
    for node in sums:
        for index, tensor in enumerate(node.inputs):
            if tensor.producer and draft.is_private(tensor) and _is_plain_sum(draft, tensor.producer):
                sums.append(tensor.producer)
            else:
                terms.append((node, index))
    return sums, terms


def _trace(draft: Draft, term: tuple[Node, int]) -> _Branch:
    tensor, change = term[0].inputs[term[1]], Change()
    tail: list[Node] = []
    while (node := tensor.producer) and draft.is_private(tensor) and not draft.lock(node):
        op = draft.op(node)
        if isinstance(op, Linear) and (window := _window(op)):
            root, window = _behind_padding(draft, node, op, window)
            return _Branch(term, root, node, window, tuple(tail), change)
        if isinstance(op, Affine):
            affine = draft.map_of(node)
            change = Change(over=affine.scale, shift=affine.shift).then(change)
        elif not isinstance(op, Identity):
            break
        tail.append(node)
        tensor = node.inputs[0]
    return _Branch(term, _origin(draft, tensor), None, None, tuple(tail), change)


def _window(op: Linear) -> Window | None:
    return Window((), (), ()) if len(op.kernel.shape) == 3 and not op.border else op.window


def _origin(draft: Draft, tensor: Tensor) -> Tensor:
    while tensor.producer and isinstance(draft.op(tensor.producer), Identity):
        tensor = tensor.producer.inputs[0]
    return tensor


def _behind_padding(draft: Draft, conv: Node, op: Linear, window: Window) -> tuple[Tensor, Window]:
    """The conv's input, and its window with the zeros of a pad before it counted in."""
    root = _origin(draft, conv.inputs[0])
    pad = root.producer.op if root.producer else None
    if root.producer is None or not isinstance(pad, Pad) or not pad.zeros or len(pad.widths) != len(window.pads) + 2:
        return root, window
    spatial = [width for axis, width in enumerate(pad.widths) if axis and axis not in op.in_axes]
    if len(spatial) != len(window.pads) or np.sum(spatial) != np.abs(pad.widths).sum():
        return root, window
    pads = tuple((own[0] + more[0], own[1] + more[1]) for own, more in zip(window.pads, spatial, strict=True))
    return _origin(draft, root.producer.inputs[0]), replace(window, pads=pads)


def _merge(draft: Draft, branches: list[_Branch], sums: list[Node]) -> Merge:
    hosts = [(branch, branch.conv) for branch in branches if branch.conv]
    if not hosts:
        raise Blocked("no branch has a conv")
    host, conv = max(hosts, key=lambda pair: math.prod(draft.weights_of(pair[1]).op.kernel.shape))
    op = draft.weights_of(conv).op
    if op.bias is None and op.new_bias is NewBias.IMPOSSIBLE:
        raise Blocked("the host can have no bias")
    parts = []
    for branch in branches:
        weights = draft.weights_of(branch.conv) if branch.conv else _unit_weights(op)
        if (taps := _taps_in_host(branch, weights, host, draft.weights_of(conv))) is not None:
            shape = passing.shape_of(conv.output)
            scale, shift = (
                layout.to_channels(part, op.out_axes, shape, weights.out_channels) for part in branch.change[1:]
            )
            parts.append((branch, weights.with_output(scale, shift), taps))
    if len(parts) < 2:
        raise Blocked("the host covers no other branch")
    kernel = Kernel(object(), op.kernel.shape, op.kernel.dtype, lambda: _overlay(op, [part[1:] for part in parts]))
    biases = [weights.bias for _, weights, _ in parts if weights.bias is not None]
    merged = Weights(replace(op, kernel=kernel), np.sum(biases, axis=0) if biases else None)
    absorbing.check_weights(conv, merged)
    draft.weights[conv] = merged
    guests = [branch for branch, _, _ in parts if branch is not host]
    _rewire(draft, conv, host, guests, sums)
    return Merge(
        conv, tuple(node for branch in guests for node in ([branch.conv] if branch.conv else branch.tail[-1:]))
    )


def _unit_weights(host: Linear) -> Weights:
    shape = (host.kernel.shape[0] * host.kernel.shape[2], 1, 1) + (1,) * (len(host.kernel.shape) - 3)
    return Weights(
        Linear(Kernel(None, shape, host.kernel.dtype, lambda: np.ones(shape)), None, host.in_axes, host.in_axes), None
    )


def _taps_in_host(branch: _Branch, weights: Weights, host: _Branch, hosting: Weights) -> tuple[slice, ...] | None:
    """Where the branch's taps lie in the host's kernel, if they all do."""
    assert host.window is not None and host.conv is not None
    rank = len(host.window.strides)
    window = branch.window or Window((1,) * rank, (1,) * rank, ((0, 0),) * rank)
    op, host_op = weights.op, hosting.op
    output = branch.conv.output if branch.conv else branch.root
    shape, host_shape = passing.shape_of(output), passing.shape_of(host.conv.output)
    if (
        (op.in_axes, op.out_axes, weights.out_channels) != (host_op.in_axes, host_op.out_axes, hosting.out_channels)
        or (window.strides, len(shape), output.dtype) != (host.window.strides, len(host_shape), host.conv.output.dtype)
        or any(shape[axis] != host_shape[axis] for axis in op.out_axes if len(op.out_axes) > 1)
        or op.kernel.shape[0] % host_op.kernel.shape[0]
    ):
        return None
    same_fixed_size = shape[1:] == host_shape[1:] and all(isinstance(dim, int) for dim in shape[1:])
    taps = []
    for axis in range(rank):
        size, dilation, pads = op.kernel.shape[3 + axis], window.dilations[axis], window.pads[axis]
        host_size, host_dilation, host_pads = (
            host_op.kernel.shape[3 + axis],
            host.window.dilations[axis],
            host.window.pads[axis],
        )
        start, step = host_pads[0] - pads[0], dilation if size > 1 else host_dilation
        end = start + step * (size - 1)
        same_size = sum(pads) - dilation * (size - 1) == sum(host_pads) - host_dilation * (host_size - 1)
        covered = (
            start >= 0 and end <= host_dilation * (host_size - 1) and not start % host_dilation + step % host_dilation
        )
        if not (covered and (same_size or same_fixed_size)):
            return None
        taps.append(slice(start // host_dilation, end // host_dilation + 1, step // host_dilation))
    return tuple(taps)


def _overlay(host: Linear, parts: list[tuple[Weights, tuple[slice, ...]]]) -> Array:
    total = np.zeros_like(host.kernel.load(), dtype=np.float64)
    for weights, taps in parts:
        kernel = weights.exact()
        groups, outputs, inputs = kernel.shape[:3]
        share = groups // len(total)
        # Each of the host's groups holds `share` of the branch's, along its diagonal.
        for index in range(share):
            rows, columns = (slice(index * size, (index + 1) * size) for size in (outputs, inputs))
            total[(slice(None), rows, columns, *taps)] += kernel[index::share]
    return total


def _rewire(draft: Draft, conv: Node, host: _Branch, guests: list[_Branch], sums: list[Node]) -> None:
    for branch in (host, *guests):
        gone = [node for node in branch.tail if isinstance(draft.op(node), Affine)]
        draft.successors.update(
            dict.fromkeys([*gone, *([branch.conv] if branch.conv and branch is not host else [])], (conv,))
        )
        if branch is host:
            draft.bypassed.update(gone)
    draft.changed.update(node.output for node in (conv, *host.tail, *sums[1:]))
    lost = {branch.term for branch in guests}
    emptied: set[Tensor] = set()
    unread = []
    for node in reversed(sums):
        before = draft.terms.get(node, tuple(range(len(node.inputs))))
        after = tuple(i for i in before if (node, i) not in lost and node.inputs[i] not in emptied)
        if not after:
            emptied.add(node.output)
        if after != before:
            draft.terms[node] = after
            unread += [node.inputs[index] for index in before if index not in after]
    draft.drop_unread(unread)
