"""Choosing among the moves that could remove one affine map, and saying why none does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bnfold.graph import Costs, Refusal
from bnfold.plan.change import Blocked
from bnfold.plan.draft import Draft
from bnfold.plan.maps import Map, Run
from bnfold.plan.move import Move, Policy
from bnfold.plan.precision import precision
from bnfold.plan.splits import AFTER, BEFORE, BY_SIGN, MIXED, Split, Way, splits


@dataclass(frozen=True)
class Tier:
    """Moves of one price, in the order to try them."""

    policy: Policy
    ways: Sequence[Way]


PLAIN = Tier(Policy(), (BEFORE, AFTER))
BACK_ONLY = Tier(Policy(), (BEFORE,))
COMPENSATED = Tier(Policy(compensate=True), (*MIXED, BEFORE, AFTER, *BY_SIGN))
_CLAMP_WAYS = (AFTER, BEFORE, *MIXED, *BY_SIGN)
EXHAUSTIVE = Tier(Policy(compensate=True, clamp_sides=2, many_clamps=True), _CLAMP_WAYS)


def clamp_tiers(costs: Costs, *, exhaustive: bool) -> list[Tier]:
    """The clamps worth making, cheapest first."""
    paying = [sides for sides, pays in ((1, costs.one_sided_clamp_pays), (2, costs.two_sided_clamp_pays)) if pays]
    tiers = [
        Tier(Policy(compensate=True, clamp_sides=sides), _CLAMP_WAYS) for sides in ((1, 2) if exhaustive else paying)
    ]
    return [*tiers, EXHAUSTIVE] if exhaustive else tiers


def find_move(draft: Draft, run: Run, tier: Tier) -> Move | None:
    for _, move in _attempts(draft, run, tier):
        if isinstance(move, Move) and (run.is_norm or move.added_ops < len(run.nodes)):
            return move
    return None


def splits_of(draft: Draft, run: Run, way: Way) -> list[Split]:
    affine = draft.map_of(run.nodes[0]) if len(run.nodes) == 1 else Map.of(run.op)
    return list(splits(affine, way, precision(run.output.dtype)))


def _attempts(draft: Draft, run: Run, tier: Tier) -> Iterator[tuple[Way, Move | Blocked]]:
    for way in tier.ways:
        try:
            options = splits_of(draft, run, way)
        except Blocked as blocked:
            yield way, blocked
            continue
        for split in options:
            holds = (False, True) if tier.policy.clamp_sides and not split.after.under.all() else (False,)
            for hold_dead in holds:
                try:
                    yield way, Move(draft, {run: split}, tier.policy, hold_dead=hold_dead)
                except Blocked as blocked:
                    yield way, blocked


def describe(move: Move) -> str:
    split, *others = move.splits.values()
    before = any(node in move.sources for node in move.absorbers)
    after = any(node not in move.sources for node in move.absorbers)
    layers = "layers" if len(move.absorbers) > 1 else "layer"
    if not move.absorbers:
        where = "it changed nothing"
    elif split.before and split.after:
        where = "shared between the layers before and after"
    elif split.before:
        where = (
            f"into the {layers} before" if not after else "into the layer before, with its other readers compensated"
        )
    else:
        where = f"into the {layers} after" if not before else "into the layer after, with the other terms compensated"
    if others:
        return where + (f"; {len(move.clamps)} activations become clamps" if move.clamps else "")
    return where + "".join(f"; {node.name} becomes a clamp" for node in move.clamps)


def explain(draft: Draft, run: Run) -> Refusal:
    """What stops a batch norm on each side."""
    remedies = []
    attempts = []
    for way, move in _attempts(draft, run, EXHAUSTIVE):
        if isinstance(move, Move):
            remedies.append("exhaustive (--exhaustive) removes it with a per-channel clamp, which is no faster here")
            attempts = list(_attempts(draft, run, Tier(COMPENSATED.policy, (BEFORE, AFTER))))
            break
        attempts.append((way, move))
    blocks = [(way, block) for way, block in attempts if isinstance(block, Blocked)]
    sides = {way: block.refusal for way, block in reversed(blocks) if way in (BEFORE, AFTER)}
    reasons = {sides[way].reason: label for way, label in ((BEFORE, "before it"), (AFTER, "after it")) if way in sides}
    parts = [f"{label}, {reason}" if len(reasons) > 1 else reason for reason, label in reasons.items()]
    parts += [block.refusal.reason for _, block in blocks if block.numeric and block.refusal.reason not in reasons][:1]
    remedies += [refusal.remedy for refusal in sides.values() if refusal.remedy]
    return Refusal("; ".join(parts), "; or ".join(dict.fromkeys(remedies)))
