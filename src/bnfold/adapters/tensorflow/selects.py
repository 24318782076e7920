"""A SelectV2 broadcasts its choice to the size of the other side, even when the choice is settled."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from bnfold.adapters.tensorflow.constants import IDENTITIES
from bnfold.adapters.tensorflow.dropout import ADDS, UNIFORM
from bnfold.adapters.tensorflow.flatten import Flat
from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.operations import Operation, Operations, Ref, ancestors
from bnfold.adapters.tensorflow.shapes import Spec, infer

_BROADCASTING = ADDS | {"Sub", "Mul", "RealDiv", "Div", "Maximum", "Minimum", "GreaterEqual", "Less", "SelectV2"}
_LIKE_FIRST_INPUT = IDENTITIES | {
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "BatchNormWithGlobalNormalization", "BiasAdd"),
    *("Cast", "Floor", "Relu", "Relu6", "LeakyRelu", "ZerosLike"),
}


def enlarging_selects(flat: Flat, library: Library) -> set[str]:
    """The Selects that may enlarge their choice for some input, and so cannot give way to it."""
    if not flat.selects:
        return set()
    operations = flat.operations | {select.name: select for select, _ in flat.selects}
    specs = infer(ancestors(operations, [select.name for select, _ in flat.selects]), library, {})
    return {select.name for select, chosen in flat.selects if _may_enlarge(select, chosen, operations, specs)}


def _may_enlarge(select: Operation, chosen: Ref, operations: Operations, specs: Mapping[Ref, Spec]) -> bool:
    other = select.inputs[2 if chosen == select.inputs[1] else 1]
    mine, theirs = (specs.get(ref, Spec()).shape for ref in (chosen, other))
    if mine is None or theirs is None:  # A change of rank would show on any input, and so fail verification.
        is_open = theirs != () and (mine is None or None in mine)
    else:
        sizes = {pair for pair in zip_longest(mine[::-1], theirs[::-1], fillvalue=1) if pair[1] != 1}
        if any(size == 1 or (size is None and wanted is not None) for size, wanted in sizes):
            return True
        is_open = (None, None) in sizes
    return is_open and not _open_sources(other, operations, specs) <= _open_sources(chosen, operations, specs)


def _open_sources(start: Ref, operations: Operations, specs: Mapping[Ref, Spec]) -> set[Ref]:
    """The tensors whose sizes, unknown until run time, broadcast to this one's."""
    found, seen, pending = set(), set(), [start]
    while pending:
        shape = specs.get(ref := pending.pop(), Spec()).shape
        if ref not in seen and (shape is None or None in shape):
            seen.add(ref)
            if sources := _shaped_by(ref, operations):
                pending += sources
            else:
                found.add(ref)
    return found


def _shaped_by(ref: Ref, operations: Operations) -> Sequence[Ref]:
    operation = operations[ref.node]
    if operation.kind in _BROADCASTING:
        return operation.inputs
    if operation.kind in _LIKE_FIRST_INPUT and not ref.port:
        return operation.inputs[:1]
    if operation.kind in UNIFORM and (sizes := operations[operation.inputs[0].node]).kind == "Shape":
        return sizes.inputs
    return ()
