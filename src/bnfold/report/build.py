"""From the planner's nodes to the user's names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from bnfold.graph import Graph, Node, Tensor
from bnfold.measure.results import Trial, Verification
from bnfold.plan.outcome import Plan
from bnfold.report.data import ChannelSpread, Kept, Layer, Merged, Removed, Report

if TYPE_CHECKING:
    from bnfold.statistics.health import Finding


def build_report(
    framework: str,
    graph: Graph,
    plan: Plan,
    *,
    verification: Verification | None = None,
    notes: Sequence[str] = (),
    findings: Sequence[Finding] = (),
    trials: Sequence[Trial] = (),
) -> Report:
    folds = [(fold, Removed(fold.name, _names(fold.into), fold.how)) for fold in plan.folds]
    stays = [(stay, Kept(stay.name, stay.refusal.reason, stay.refusal.remedy)) for stay in plan.stays]
    merges = [(merge, Merged(merge.host.name, _names(merge.branches))) for merge in plan.merges]

    fates: dict[Node, Removed | Kept | Merged] = {}
    fates.update((node, entry) for merge, entry in merges for node in merge.branches if node is not merge.host)
    fates.update((node, entry) for fold, entry in folds for node in fold.nodes)
    fates.update((node, entry) for stay, entry in stays for node in stay.nodes)
    unreadable = {stay.name: entry for stay, entry in stays if not stay.nodes}
    fates.update((node, unreadable[node.name]) for node in graph.nodes if node.name in unreadable)
    changed = {*plan.edits.weights, *plan.edits.statistics, *plan.edits.clamps}

    return Report(
        framework,
        # A layer that is called twice is one entry.
        removed=tuple(dict.fromkeys(entry for fold, entry in folds if fold.is_norm)),
        kept=tuple(dict.fromkeys(entry for _, entry in stays)),
        absorbed=tuple(dict.fromkeys(entry for fold, entry in folds if not fold.is_norm)),
        merged=tuple(entry for _, entry in merges),
        verification=verification,
        trials=tuple(trials),
        findings=tuple(findings),
        notes=tuple(dict.fromkeys(notes)),
        spreads=tuple(
            ChannelSpread(spread.node.name, float(spread.before), float(spread.after)) for spread in plan.spreads
        ),
        layers=_layers(graph, fates, changed),
    )


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for node in nodes))


def _layers(graph: Graph, fates: Mapping[Node, Removed | Kept | Merged], changed: set[Node]) -> tuple[Layer, ...]:
    """The nodes in order, with each of the model's inputs just before its first reader."""
    layers: list[Layer] = []
    rows: dict[Tensor, int] = {}
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor not in rows:
                rows[tensor] = len(layers)
                layers.append(Layer(tensor.name, "input", (), None, False))
        sources = tuple(dict.fromkeys(rows[tensor] for tensor in node.inputs))
        rows.update(dict.fromkeys(node.outputs, len(layers)))
        layers.append(Layer(node.name, node.kind, sources, fates.get(node), node in changed))
    return tuple(layers)
