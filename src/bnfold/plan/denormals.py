"""Flushing denormal weights, which slow many processors down, where they cannot matter.

A denormal is negligible beside a weight or bias of the same output channel that is at least the square root of the
smallest normal number (1e-19 in float32): it would take inputs 1e12 apart to reach the last bit. A channel with no such
term is negligible as a whole if linear layers of ordinary size are all that read it.
"""

import numpy as np

from bnfold.graph import Affine, Array, Linear, Node, Opaque
from bnfold.plan.draft import Draft
from bnfold.plan.precision import precision
from bnfold.plan.weights import Weights

_ORDINARY_GAIN = 2.0**24
_REACH = 256


def flush_denormals(draft: Draft) -> None:
    """Flush in the kernels that change anyway, and in those that read their dead channels."""
    waiting = [node for node, weights in draft.weights.items() if _has_new_kernel(draft, node, weights)]
    seen = set(waiting)
    for node in waiting:
        weights = draft.weights_of(node)
        smallest = precision(weights.op.kernel.dtype).smallest
        if smallest**0.5 > precision(weights.op.kernel.dtype).epsilon ** 2:
            continue  # In float16, denormals are ordinary weights.
        flushed = _largest_terms(weights) >= smallest**0.5
        if not flushed.all() and (readers := _linear_readers(draft, node)) is not None:
            flushed[:] = True
            fresh = [reader for reader in readers if reader not in seen and _has_denormals(draft, reader)]
            seen.update(readers)
            waiting += fresh
        draft.weights[node] = weights.with_flush(flushed)


def _has_new_kernel(draft: Draft, node: Node, weights: Weights) -> bool:
    return node not in draft.dropped and weights.differs_from(draft.original_weights(node))


def _largest_terms(weights: Weights) -> Array:
    bias = 0 if weights.bias is None else np.abs(weights.bias).reshape(weights.peaks.shape)
    return np.maximum(weights.peaks, bias)


def _has_denormals(draft: Draft, node: Node) -> bool:
    kernel = draft.weights_of(node).op.kernel
    if draft.lock(node) or node.tie is not None:
        return False
    sizes = np.abs(kernel.load())
    return bool(((sizes > 0) & (sizes < precision(kernel.dtype).smallest)).any())


def _linear_readers(draft: Draft, source: Node) -> list[Node] | None:
    """The linear layers that read a node's output, if nothing else can see or amplify it."""
    reached, found = dict.fromkeys([source.output]), {}
    tensors = [source.output]
    for tensor in tensors:
        if tensor.pinned or len(tensors) > _REACH:
            return None
        for node in draft.readers(tensor):
            op = draft.op(node)
            if isinstance(op, Linear):
                found[node] = draft.weights_of(node).peaks.max()
            elif isinstance(op, Opaque) or (
                isinstance(op, Affine) and np.abs(draft.map_of(node).scale).max() > _ORDINARY_GAIN
            ):
                return None
            elif node.output not in reached:
                reached[node.output] = None
                tensors.append(node.output)
    return list(found) if all(peak <= _ORDINARY_GAIN for peak in found.values()) else None
