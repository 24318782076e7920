"""Batch norms that feed one wide concat. Each would cross its whole width to fold forwards, so they cross together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bnfold.graph import Concat, Node, Opaque
from bnfold.plan.change import Blocked
from bnfold.plan.draft import Draft
from bnfold.plan.maps import Run
from bnfold.plan.move import Move, Policy
from bnfold.plan.removal import splits_of
from bnfold.plan.splits import AFTER

_CROWD = 32
_STEPS_TO_THE_CONCAT = 8


def find_crowds(draft: Draft, runs: Iterable[Run]) -> list[list[Run]]:
    fed = defaultdict(list)
    for run in runs:
        if concat := _concat_after(draft, run.nodes[-1]):
            fed[concat].append(run)
    return [crowd for crowd in fed.values() if len(crowd) >= _CROWD]


def _concat_after(draft: Draft, node: Node) -> Node | None:
    for _ in range(_STEPS_TO_THE_CONCAT):
        if not draft.is_private(node.output):
            break
        (node,) = draft.readers(node.output)
        if isinstance(node.op, Concat):
            return node
        if isinstance(node.op, Opaque) or draft.absorbs(node):
            break
    return None


def joint_moves(draft: Draft, crowd: Sequence[Run], policy: Policy) -> Iterator[Move]:
    """One move for the whole crowd; failing that, those of its halves. Commit each before asking for the next."""
    groups = [crowd]
    for group in groups:
        if len(group) > 1:
            try:
                yield Move(draft, {run: splits_of(draft, run, AFTER)[0] for run in group}, policy)
            except Blocked:
                groups += (group[: len(group) // 2], group[len(group) // 2 :])
