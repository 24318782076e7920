"""Turning a finished draft into edits, and into the regions that verification checks."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from bnfold.graph import Affine, Array, Clamp, Edits, NewWeights, Node
from bnfold.plan.draft import Draft
from bnfold.plan.outcome import Region, Spread
from bnfold.plan.precision import precision


def edits_of(draft: Draft) -> Edits:
    edits = Edits(bypassed=draft.bypassed - draft.dropped, dropped=set(draft.dropped), changed=set(draft.changed))
    edits.terms = {node: kept for node, kept in draft.terms.items() if node not in draft.dropped}
    edits.clamps = {node: _storable(node, clamp) for node, clamp in draft.clamps.items()}
    for node, affine in draft.maps.items():
        if isinstance(op := draft.op(node), Affine) and op.statistics and node not in draft.dropped:
            edits.statistics[node] = affine.statistics(op.statistics)
    kernels: dict[Hashable, Callable[[], Array]] = {}
    shared: dict[Hashable, NewWeights] = {}
    for node, weights in draft.weights.items():
        original = draft.original_weights(node)
        kernel = kernels.setdefault(weights.identity, weights.stored) if weights.differs_from(original) else None
        bias = None if weights.bias is original.bias else weights.bias
        if node not in draft.dropped and (kernel or bias is not None):
            edits.weights[node] = shared.setdefault((weights.identity, _bytes(bias)), NewWeights(kernel, bias))
    return edits


def _storable(node: Node, clamp: Clamp) -> Clamp:
    """A bound that no value of the dtype can reach is open."""
    largest = precision(node.output.dtype).largest
    return Clamp(np.where(clamp.low < -largest, -np.inf, clamp.low), np.where(clamp.high > largest, np.inf, clamp.high))


def _bytes(*arrays: Array | None) -> Hashable:
    return tuple(None if array is None else (array.shape, array.tobytes()) for array in arrays)


def disagreeing_ties(draft: Draft, edits: Edits) -> list[Node]:
    """The nodes that are one layer, called several times, but would need different edits."""

    def edit(node: Node) -> Hashable:
        clamp, statistics = edits.clamps.get(node), edits.statistics.get(node)
        return (
            edits.weights.get(node),
            clamp and _bytes(clamp.low, clamp.high),
            statistics and _bytes(statistics.mean, statistics.gamma, statistics.beta),
            node in edits.bypassed,
            edits.terms.get(node),
            node in edits.dropped,
        )

    ties = defaultdict(list)
    for node in draft.graph.nodes:
        if node.tie is not None:
            ties[node.tie].append(node)
    return [node for nodes in ties.values() if len(set(map(edit, nodes))) > 1 for node in nodes]


def regions_of(draft: Draft, edits: Edits) -> tuple[Region, ...]:
    regions = []
    seen: set[Node] = set()
    for start in sorted(edits.nodes(), key=lambda node: node.position):
        if start in seen:
            continue
        nodes, crossed = [start], set()
        seen.add(start)
        for node in nodes:
            for tensor in (*node.inputs, *node.outputs):
                if tensor in draft.changed and tensor not in crossed:
                    crossed.add(tensor)
                    fresh = [other for other in (tensor.producer, *tensor.readers) if other and other not in seen]
                    seen.update(fresh)
                    nodes += fresh
        nodes.sort(key=lambda node: node.position)
        made = {node.output: None for node in nodes}
        sources = {tensor: None for node in nodes for tensor in node.inputs if tensor not in made}
        regions.append(Region(tuple(nodes), tuple(sources), tuple(tensor for tensor in made if tensor not in crossed)))
    return tuple(region for region in regions if region.checks)


def spreads_of(draft: Draft, edits: Edits) -> tuple[Spread, ...]:
    return tuple(
        Spread(node, _spread(draft.original_weights(node).peaks), _spread(draft.weights[node].peaks))
        for node in draft.graph.nodes
        if node in edits.weights and edits.weights[node].kernel
    )


def _spread(peaks: Array) -> float:
    live = np.sort(peaks[peaks > 0])
    return float(live[-1] / live[len(live) // 2]) if live.size else 1.0
