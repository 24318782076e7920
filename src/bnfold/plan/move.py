"""One attempt to remove an affine map, or several at once, settled for the whole region before anything is changed.

It has two halves. `_ask` walks up from the map and proposes changes to the outputs of layers with weights. `_spread`
walks down from those layers and works out, op by op, what every tensor then holds. Only the second has to be right:
the move stands if the map's input comes out as asked, and every other change ends in a layer that takes it up.
"""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bnfold.graph import (
    Affine,
    Clamp,
    Concat,
    Identity,
    Linear,
    Mix,
    NewBias,
    Node,
    Opaque,
    Reshape,
    Select,
    Sum,
    Tensor,
    Transpose,
)
from bnfold.plan import absorbing, layout, passing
from bnfold.plan.change import UNCHANGED, Blocked, Change, compact, net
from bnfold.plan.draft import Draft
from bnfold.plan.maps import Map, Run
from bnfold.plan.precision import precision
from bnfold.plan.splits import Split
from bnfold.plan.weights import Weights

_OWN_STEPS = 48  # What a move may take, for each of its maps, before it draws on the draft's shared allowance.
_INPUTS_A_STEP = 16
_BIAS_SEARCH = 16  # Tensors searched, behind each term of a sum, for a bias that nothing else sees.


@dataclass(frozen=True)
class Policy:
    """What a move may do besides editing the layers that the map itself flows into."""

    compensate: bool = False
    """Change a tensor that has other readers, or the other terms of a sum, and make up for it."""
    clamp_sides: int = 0
    """The most per-channel bounds that a ReLU may come to need."""
    many_clamps: bool = False


class Move:
    """Raises `Blocked` unless all the maps can go."""

    def __init__(self, draft: Draft, splits: Mapping[Run, Split], policy: Policy, *, hold_dead: bool = False) -> None:
        self.draft, self.splits, self.policy, self._hold_dead = draft, splits, policy, hold_dead
        self._runs = {node: run for run in splits for node in run.nodes}
        self._floor = min(split.floor for split in splits.values())
        self._swamps = any(split.swamps for split in splits.values())
        self.weights: dict[Node, Weights] = {}
        self.maps: dict[Node, Map] = {}
        self.clamps: dict[Node, Clamp] = {}
        self.sources: dict[Node, Change] = {}
        """The layers asked to change their output."""
        self._new_clamps: set[Node] = set()
        self._changes: dict[Tensor, Change] = {}
        self._asked: dict[Tensor, Change] = {}
        self._sums_asked: set[tuple[Node, str]] = set()
        self._queue: list[tuple[int, Node]] = []
        self._queued: set[Node] = set()
        self._steps = 0
        for run, split in splits.items():
            if split.after:
                self._check_may_change(run.output, split.after)
                self._try_readers(run.output, split.after, {})
            self._asked |= self._ask(run.input, split.before)
            self._enqueue(run.nodes[-1])
        self._spread()
        for node, weights in self.weights.items():
            absorbing.check_weights(node, weights)

    @property
    def absorbers(self) -> tuple[Node, ...]:
        return tuple(sorted((*self.weights, *self.maps), key=lambda node: node.position))

    @property
    def added_ops(self) -> int:
        """Biases that the framework can add only as an op of their own."""
        return sum(
            new.op.new_bias is NewBias.EXTRA_OP and new.bias is not None and self.draft.weights_of(node).bias is None
            for node, new in self.weights.items()
        )

    def commit(self) -> None:
        draft = self.draft
        draft.weights.update(self.weights)
        draft.maps.update(self.maps)
        draft.clamps.update(self.clamps)
        draft.bypassed.update(self._runs)
        draft.changed.update(tensor for tensor, change in self._changes.items() if change)
        draft.changed.update(node.output for run in self.splits for node in run.nodes[:-1])
        draft.successors.update(dict.fromkeys(self._runs, self.absorbers))

    def _ask(self, start: Tensor, change: Change) -> dict[Tensor, Change]:
        """Find the layers that can make this further change to a tensor. Returns what is asked of each tensor."""
        asked: dict[Tensor, Change] = {}
        waiting: list[tuple[int, Node]] = []

        def ask(tensor: Tensor, change: Change) -> None:
            if tensor in asked:
                asked[tensor] = asked[tensor].or_else(change)
            elif change:
                self._check_may_change(tensor, change)
                if tensor.producer is None:
                    raise Blocked(f"{tensor.name} is an input of the model")
                asked[tensor] = change
                heapq.heappush(waiting, (-tensor.producer.position, tensor.producer))

        ask(start, change)
        while waiting:
            node = heapq.heappop(waiting)[1]
            with self._at(node):
                for tensor, wanted in self._ask_inputs(node, asked):
                    ask(tensor, wanted)
        return asked

    def _ask_inputs(self, node: Node, asked: dict[Tensor, Change]) -> Iterator[tuple[Tensor, Change]]:
        op, inputs = self.draft.op(node), self.draft.inputs(node)
        if isinstance(op, Opaque):
            raise passing.in_the_way(node)
        if node in self._runs:
            raise Blocked("its result is added to a tensor that depends on it")
        change = asked[node.output]
        self._try_readers(node.output, change, asked)
        if self.draft.absorbs(node):
            self.sources[node] = self.sources.get(node, UNCHANGED).then(change)
            self._enqueue(node)
        elif isinstance(op, Concat):
            shapes = [passing.shape_of(tensor) for tensor in inputs]
            for tensor, *parts in zip(inputs, *(layout.split(part, op.axis, shapes) for part in change), strict=True):
                yield tensor, Change(*map(compact, parts))
        elif isinstance(op, Sum):
            shifted = self._term_with_a_bias(node) or max(inputs, key=_age)
            for tensor in inputs:
                share = 1 / _weight(op, inputs, tensor) if tensor is shifted else 0
                yield tensor, change.with_shift(change.shift * share)
        else:
            wanted = passing.backward(node, op, change)
            self._pass(node, wanted)
            yield inputs[0], wanted

    def _try_readers(self, tensor: Tensor, change: Change, asked: dict[Tensor, Change]) -> None:
        """Fail at a reader that plainly blocks the change, rather than after a long walk."""
        if opaque := self.draft.opaque_readers.get(tensor):
            raise passing.in_the_way(opaque)
        if asked and self.policy.compensate:
            return
        for reader in self.draft.readers(tensor):
            if reader in self._runs or reader.output in asked or isinstance(reader.op, Select):
                continue
            if asked:
                raise Blocked(f"{reader.name} reads {tensor.name} too")
            if isinstance(reader.op, Clamp):
                self._pass(reader, change)

    def _spread(self) -> None:
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            self._queued.remove(node)
            with self._at(node):
                change = self._output_change(node)
            if not change.equals(self._changes.get(node.output, UNCHANGED)):
                if change:
                    self._check_may_change(node.output, change)
                self._changes[node.output] = change
                for reader in self.draft.readers(node.output):
                    self._enqueue(self._runs[reader].nodes[-1] if reader in self._runs else reader)

    def _output_change(self, node: Node) -> Change:
        if run := self._runs.get(node):
            if not self._changes.get(run.input, UNCHANGED).equals(self.splits[run].before):
                raise Blocked(f"the paths that meet in {run.input.name} would need different changes")
            return self.splits[run].after
        op, inputs = self.draft.op(node), self.draft.inputs(node)
        if isinstance(op, Opaque):
            raise passing.in_the_way(node)
        changes = [self._changes.get(tensor, UNCHANGED) for tensor in inputs]
        if isinstance(op, Select):
            return self._pass(node, changes[0])
        self._check_side_reader(node, inputs, changes)
        if self.draft.absorbs(node):
            return self._absorb(node, changes[0])
        if isinstance(op, Concat):
            shapes = [passing.shape_of(tensor) for tensor in inputs]
            return Change(
                *(compact(layout.concatenate(parts, op.axis, shapes)) for parts in zip(*changes, strict=True))
            )
        if isinstance(op, Sum):
            return self._add(node, op, inputs, changes)
        return self._pass(node, changes[0])

    def _check_side_reader(self, node: Node, inputs: tuple[Tensor, ...], changes: list[Change]) -> None:
        """Hold to the policy and to the dtype where a change made for the map reaches some other reader."""
        if node.output in self._asked and not self.draft.absorbs(node):
            return
        for tensor, change in zip(inputs, changes, strict=True):
            if change and self._is_upstream(tensor):
                if not self.policy.compensate:
                    raise Blocked(f"{node.name} reads {tensor.name} too")
                if change.shifts and self._swamps:
                    raise Blocked(
                        f"over a scale near zero, the shift would swamp {tensor.name}, which {node.name} reads too",
                        numeric=True,
                    )

    def _is_upstream(self, tensor: Tensor) -> bool:
        while tensor not in self._asked and tensor.producer and isinstance(tensor.producer.op, Select):
            tensor = tensor.producer.inputs[0]
        return tensor in self._asked

    def _absorb(self, node: Node, incoming: Change) -> Change:
        if lock := self.draft.lock(node):
            raise Blocked.by(lock)
        outgoing = self.sources.get(node, UNCHANGED)
        if isinstance(node.op, Linear):
            weights = self.draft.weights_of(node)
            self.weights[node], outgoing = absorbing.into_linear(node, weights, incoming, outgoing, self._floor)
        else:
            self.maps[node] = absorbing.into_norm(node, self.draft.map_of(node), incoming, outgoing)
        return outgoing

    def _pass(self, node: Node, change: Change) -> Change:
        op = self.draft.op(node)
        if isinstance(op, Affine) and (lock := self.draft.lock(node)):
            raise Blocked.by(lock)
        if not isinstance(op, Clamp):
            return passing.forward(node, op, change)
        self.clamps.pop(node, None)
        self._new_clamps.discard(node)
        clamp, result = passing.through_clamp(op, change)
        if self._hold_dead and ((result.under == 0) & (result.shift != 0)).any():
            clamp, result = passing.hold_dead_channels(clamp, result)
        if clamp is not op:
            self._check_clamp(node, op, clamp, change)
            self.clamps[node] = clamp
            if node not in self.draft.clamps:
                self._new_clamps.add(node)
        return result

    def _check_clamp(self, node: Node, old: Clamp, new: Clamp, change: Change) -> None:
        paid_for = _sides(old) if node in self.draft.clamps else 0
        crowded = not self.policy.many_clamps and len(self._new_clamps) >= len(self.splits)
        if _sides(new) > paid_for and (_sides(new) > self.policy.clamp_sides or crowded):
            culprit = "shift" if change.shifts else "negative scale" if change.flips else "scale"
            raise Blocked(f"the {culprit} cannot pass {node.name} ({node.kind})")
        if lock := self.draft.lock(node):
            raise Blocked.by(lock)
        limits = precision(node.output.dtype)
        # A bound that every value hits becomes the value, which the next layer must scale back down.
        if (np.maximum(new.low, -new.high) > max(limits.largest**0.5, min(limits.largest, 2.0**16))).any():
            raise Blocked(f"the new bounds of {node.name} would overflow {limits.name}", numeric=True)

    def _add(self, node: Node, op: Sum, inputs: tuple[Tensor, ...], changes: list[Change]) -> Change:
        """All terms must share the scale. Their shifts add up, and one term's bias can set the total."""
        shared = next((change for change in changes if change.scales), UNCHANGED)
        if lagging := {
            tensor for tensor, change in zip(inputs, changes, strict=True) if not change.scales_like(shared)
        }:
            if not self._may_ask(node, "scale"):
                raise Blocked(f"{node.name} adds tensors that would need different scales")
            for tensor in sorted(lagging, key=_age):
                self._ask(tensor, Change(shared.under, shared.over))
            return self._come_back_to(node)
        total = [weight * change.shift for weight, change in zip(op.weights, changes, strict=True)]
        wanted = self._asked.get(node.output, UNCHANGED).shift
        missing = net(wanted, *(-term for term in total))
        if not missing.any():
            return shared.with_shift(wanted)
        term = self._term_with_a_bias(node)
        if term and shared.under.all() and self._may_ask(node, "shift"):
            self._ask(term, Change(shift=compact(missing / shared.under / _weight(op, inputs, term))))
            return self._come_back_to(node)
        return shared.with_shift(net(*total))

    def _may_ask(self, node: Node, part: str) -> bool:
        allowed = self.policy.compensate and (node, part) not in self._sums_asked
        self._sums_asked.add((node, part))
        return allowed

    def _come_back_to(self, node: Node) -> Change:
        self._enqueue(node)
        return self._changes.get(node.output, UNCHANGED)

    def _term_with_a_bias(self, node: Node) -> Tensor | None:
        terms = sorted(self.draft.inputs(node), key=_age, reverse=True)
        return next((term for term in terms if any(islice(self._biases_behind(term), _BIAS_SEARCH))), None)

    def _biases_behind(self, term: Tensor) -> Iterator[bool]:
        """For each tensor that only this term depends on, nearest first, whether a bias makes it."""
        tensors = [term]
        for tensor in tensors:
            node = tensor.producer
            if node is None or node in self._runs or not self.draft.is_private(tensor) or self.draft.lock(node):
                continue
            op = self.draft.op(node)
            if isinstance(op, Linear):
                yield op.bias is not None or op.new_bias is not NewBias.IMPOSSIBLE
                continue
            yield self.draft.absorbs(node)
            if isinstance(op, Identity | Affine | Sum | Reshape | Transpose) or (isinstance(op, Mix) and not op.uneven):
                tensors.extend(self.draft.inputs(node))

    def _check_may_change(self, tensor: Tensor, change: Change) -> None:
        if tensor.pinned:
            raise Blocked.by(tensor.pinned)
        limits = precision(tensor.dtype)
        if not all(layout.fits(part, passing.shape_of(tensor)) for part in change):
            raise Blocked(f"{tensor.name} is broadcast along the channels")
        if not all(np.isfinite(part).all() for part in change):
            raise Blocked(f"{tensor.name} would overflow {limits.name}", numeric=True)

    def _enqueue(self, node: Node) -> None:
        if node not in self._queued:
            self._queued.add(node)
            heapq.heappush(self._queue, (node.position, node))

    @contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        steps = 1 + len(node.inputs) // _INPUTS_A_STEP
        self._steps += steps
        if self._steps > _OWN_STEPS * len(self.splits):
            self.draft.allowance -= steps
            if self.draft.allowance < 0:
                raise Blocked(f"the change would reach past {node.name}, through too much of the model")
        try:
            yield
        except layout.Scattered:
            raise Blocked(f"{node.name} ({node.kind}) does not keep its channels apart on one known axis") from None


def _age(tensor: Tensor) -> int:
    return tensor.producer.position if tensor.producer else -1


def _weight(op: Sum, inputs: tuple[Tensor, ...], term: Tensor) -> np.float64:
    return np.float64(sum(weight for weight, tensor in zip(op.weights, inputs, strict=True) if tensor is term))


def _sides(clamp: Clamp) -> int:
    return int(np.isfinite(clamp.low).any()) + int(np.isfinite(clamp.high).any())
