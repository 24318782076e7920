"""The order of the rewrites: the cheapest and most exact first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np

from bnfold.graph import Graph, Node, Refusal
from bnfold.plan import emit, removal
from bnfold.plan.branches import merge_branches
from bnfold.plan.crowds import find_crowds, joint_moves
from bnfold.plan.denormals import flush_denormals
from bnfold.plan.draft import Draft
from bnfold.plan.maps import Run, find_runs
from bnfold.plan.move import Move
from bnfold.plan.outcome import Fold, Merge, Plan, Stay

_TIE_ROUNDS = 4  # After this many plans in which tied nodes disagree, all of them stay as they are.


def norm_names(graph: Graph) -> list[str]:
    return [run.name for run in find_runs(graph, scalars=False) if run.is_norm] + [name for name, _ in graph.unreadable]


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def broken_norms(graph: Graph) -> list[str]:
    """The batch norms whose statistics give NaN or infinity."""
    return [run.name for run in find_runs(graph, scalars=False) if run.is_norm and not _is_finite(run)]


def plan(
    graph: Graph, *, keep: Sequence[str] = (), exhaustive: bool = False, locked: Mapping[Node, Refusal] | None = None
) -> Plan:
    """Decide what goes. `keep` has names or globs to leave; `locked` has more nodes that must not change."""
    with np.errstate(all="ignore"):
        runs = find_runs(graph, scalars=exhaustive)
        locks = dict(locked or {})
        for run in runs:
            if any(matches(run.name, pattern) for pattern in keep):
                locks.update(dict.fromkeys(run.nodes, Refusal(f"you asked to keep {run.name}")))
            elif not _is_finite(run):
                locks.update(dict.fromkeys(run.nodes, Refusal(f"the constants of {run.name} give NaN or infinity")))
        for attempt in range(_TIE_ROUNDS + 1):
            draft = Draft(graph, locks)
            ways, merges = _rewrite(draft, runs, exhaustive)
            edits = emit.edits_of(draft)
            if not (tied := emit.disagreeing_ties(draft, edits)):
                break
            for node in tied if attempt < _TIE_ROUNDS - 1 else [node for node in graph.nodes if node.tie is not None]:
                locks[node] = Refusal(f"{node.name} is called in several places, which would need different changes")
        stays = _stays(draft, runs)
        folds = _folds(draft, ways, {stay.name for stay in stays})
        return Plan(edits, folds, stays, tuple(merges), emit.regions_of(draft, edits), emit.spreads_of(draft, edits))


def _rewrite(draft: Draft, runs: list[Run], exhaustive: bool) -> tuple[dict[Run, str], list[Merge]]:
    norms = [run for run in runs if run.is_norm]
    constants = [run for run in runs if not run.is_norm]
    # Where a run of constants cannot go as a whole, some of its steps may.
    constants += [Run(node.name, (node,), False) for run in constants if len(run.nodes) > 1 for node in run.nodes]
    ways: dict[Run, str] = {}

    crowds = find_crowds(draft, norms)

    def removable(candidates: Iterable[Run]) -> Iterator[Run]:
        return (run for run in candidates if _is_intact(draft, run) and not _lock(draft, run))

    def commit(move: Move) -> None:
        move.commit()
        ways.update(dict.fromkeys(move.splits, removal.describe(move)))

    def remove(candidates: Iterable[Run], tier: removal.Tier) -> None:
        for run in removable(candidates):
            if move := removal.find_move(draft, run, removal.BACK_ONLY if run.only_shifts else tier):
                commit(move)

    def remove_norms(tier: removal.Tier) -> None:
        for crowd in crowds:
            for move in joint_moves(draft, list(removable(crowd)), tier.policy):
                commit(move)
        remove(norms, tier)

    remove(chain(*crowds), removal.BACK_ONLY)
    remove_norms(removal.PLAIN)
    merges = merge_branches(draft, {node for run in norms for node in run.nodes})
    ways |= {
        run: "merged with its parallel branches" for run in norms if run not in ways and not _is_intact(draft, run)
    }
    for tier in (removal.COMPENSATED, *removal.clamp_tiers(draft.graph.costs, exhaustive=exhaustive)):
        remove_norms(tier)
    remove(constants, removal.PLAIN)
    flush_denormals(draft)
    return ways, merges


def _is_finite(run: Run) -> bool:
    return bool(np.isfinite(run.op.scale).all() and np.isfinite(run.op.shift).all())


def _is_intact(draft: Draft, run: Run) -> bool:
    return not any(node in draft.bypassed or node in draft.dropped for node in run.nodes)


def _lock(draft: Draft, run: Run) -> Refusal | None:
    return next(filter(None, map(draft.lock, run.nodes)), None)


def _stays(draft: Draft, runs: list[Run]) -> tuple[Stay, ...]:
    stays = {name: Stay(name, (), refusal) for name, refusal in draft.graph.unreadable}
    for run in runs:
        if run.is_norm and _is_intact(draft, run):
            stay = stays.get(run.name) or Stay(run.name, (), _lock(draft, run) or removal.explain(draft, run))
            stays[run.name] = replace(stay, nodes=stay.nodes + run.nodes)
    return tuple(stays.values())


def _folds(draft: Draft, ways: dict[Run, str], staying: set[str]) -> tuple[Fold, ...]:
    """One for each name: a layer that is called twice is listed once, and as staying if either call does."""
    # A node's successors go after it, if they go at all; so backwards, theirs are already known.
    ends: dict[Node, tuple[Node, ...]] = {}
    for node, successors in reversed(draft.successors.items()):
        ends[node] = tuple(dict.fromkeys(end for successor in successors for end in ends.get(successor, (successor,))))
    folds: dict[str, Fold] = {}
    for run in sorted(ways, key=lambda run: run.nodes[0].position):
        if run.name not in staying and not run.only_shifts:
            fold = folds.get(run.name) or Fold(run.name, (), run.is_norm, (), ways[run])
            folds[run.name] = replace(fold, nodes=fold.nodes + run.nodes, into=fold.into + ends.get(run.nodes[-1], ()))
    return tuple(folds.values())
