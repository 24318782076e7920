"""Finding the affine maps worth removing, and telling batch norms from other constants."""

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile

import numpy as np

from bnfold.graph import Affine, Array, Graph, Node, Role, Statistics, Tensor
from bnfold.plan.change import ONE, Change, compact, net


@dataclass(frozen=True, eq=False)
class Map:
    """`scale * x + shift`, with the mean and deviation of its result where statistics tell them."""

    scale: Array
    shift: Array
    centre: Array | None = None
    spread: Array | None = None
    input_size: Array = field(default_factory=lambda: ONE)
    """How large its input is, at a low estimate."""

    @classmethod
    def of(cls, op: Affine) -> Map:
        if op.statistics is None:
            return cls(op.scale, op.shift)
        stored = op.statistics
        mean, variance, beta = (part.reshape(op.scale.shape) for part in (stored.mean, stored.variance, stored.beta))
        deviation = np.sqrt(variance + stored.epsilon)
        return cls(op.scale, op.shift, beta, np.abs(op.scale) * deviation, np.abs(mean) + deviation)

    def after(self, change: Change) -> Map:
        """The map that gives the same result from a changed input."""
        factor = self.scale / change.over
        # Undoing a tiny scale seems to enlarge the input, but statistics only bound the size of what it made.
        size = self.input_size * np.minimum(1, np.abs(change.over / change.under))
        return replace(
            self, scale=factor * change.under, shift=net(self.shift, -factor * change.shift), input_size=size
        )

    def giving(self, change: Change) -> Map:
        """The map whose result is changed so."""
        assert self.centre is not None and self.spread is not None
        factor, shift, centre = change.over / change.under, change.new_from(self.shift), change.new_from(self.centre)
        return Map(self.scale * factor, shift, centre, self.spread * np.abs(factor), self.input_size)

    def statistics(self, old: Statistics) -> Statistics:
        """Statistics that give this map, with the old variance."""
        assert self.centre is not None
        scale, shift, centre = (part.ravel() for part in (self.scale, self.shift, self.centre))
        live = scale != 0
        mean = np.divide(centre - shift, scale, out=old.mean.copy(), where=live)
        gamma = scale * np.sqrt(old.variance + old.epsilon)
        return Statistics(mean, old.variance, gamma, np.where(live, centre, shift), old.epsilon)


@dataclass(frozen=True, eq=False)
class Run:
    """Affine nodes in a row that go together: a batch norm, native or hand-built, or some other constant."""

    name: str
    nodes: tuple[Node, ...]
    is_norm: bool

    @property
    def input(self) -> Tensor:
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def op(self) -> Affine:
        return reduce(lambda first, second: first.then(second, first.role), map(_affine, self.nodes))

    @property
    def only_shifts(self) -> bool:
        return not self.is_norm and bool((self.op.scale == 1).all())


def find_runs(graph: Graph, *, scalars: bool) -> list[Run]:
    """Every candidate, in order. Scalar arithmetic inside a model counts only with `scalars`.

    Such arithmetic is mostly part of an activation or of attention, which runtimes fuse by its pattern.
    """
    chains: dict[Node, list[Node]] = {}
    axes: dict[Node, set[int]] = {}
    weighted = graph.after_weights()
    for node in graph.nodes:
        if not isinstance(node.op, Affine):
            continue
        source, own = node.inputs[0], _varying_axes(node.op)
        last = source.producer
        joins = (
            last in chains
            and Role.NORM not in (node.op.role, _affine(last).role)
            and source.pinned is None
            and len(source.readers) == 1
            and len(axes[last] | own) <= 1
        )
        chains[node] = chains.pop(last) if joins and last else []
        chains[node].append(node)
        axes[node] = axes[last] | own if joins and last else own
    runs = []
    for last, nodes in chains.items():
        is_norm = _affine(last).role is Role.NORM or (len(axes[last]) <= 1 and _spells_a_norm(nodes))
        declared = any(_affine(node).role is Role.CONSTANT for node in nodes)
        if is_norm or axes[last] or declared or scalars or last.output not in weighted:
            runs.append(Run(_name(nodes), tuple(nodes), is_norm))
    return runs


def _affine(node: Node) -> Affine:
    assert isinstance(node.op, Affine)
    return node.op


def _varying_axes(op: Affine) -> set[int]:
    return {axis - part.ndim for part in (op.scale, op.shift) for axis, size in enumerate(part.shape) if size > 1}


def _spells_a_norm(nodes: list[Node]) -> bool:
    """A per-channel scale with a shift after it. Input normalisation and a layer scale end on their scale."""
    ops = [_affine(node) for node in nodes if _affine(node).role is Role.ARITHMETIC]
    one_channel = len(ops) >= 3
    scaling = [index for index, op in enumerate(ops) if (op.scale != 1).any() and (op.scale.size > 1 or one_channel)]
    return bool(scaling) and any(
        (op.shift.size > 1 or one_channel) and (compact(op.scale) == 1).all() for op in ops[scaling[0] + 1 :]
    )


def _name(nodes: list[Node]) -> str:
    """The scope that the nodes share, from the first that scales; failing that, that node's own name."""
    start = next((index for index, node in enumerate(nodes) if (_affine(node).scale != 1).any()), 0)
    names = [node.name for node in nodes[start:]]
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    scope = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return scope if scope and len(set(names)) > 1 else names[0]
