"""The batch-norm op lays its result out afresh, and `view` takes only some layouts. So a stand-in may have to."""

from collections.abc import Collection, Iterable, Sequence

from bnfold.adapters.torch.recording import Op, Value

_NEED_A_LAYOUT = ("view", "as_strided")
_LAY_OUT_AFRESH = ("conv", "linear", "matmul", "cat", "contiguous", "layer_norm", "avg_pool", "max_pool", "adaptive")


def layouts_needed(norms: Iterable[Op], ops: Sequence[Op], pinned: Collection[Value]) -> tuple[set[str], set[str]]:
    """Of the modules of these removed batch norms, those that must return a contiguous tensor, and a dense one."""
    viewed: set[Value] = set()
    shown = {value for value in pinned if value.is_contiguous}
    for op in reversed(ops):
        if op.name.startswith(_LAY_OUT_AFRESH):
            continue
        if op.name.startswith(_NEED_A_LAYOUT) or not viewed.isdisjoint(op.outputs):
            viewed.update(op.inputs)
        if len(op.inputs) == 1 and not shown.isdisjoint(op.outputs):
            shown.update(op.inputs)
    contiguous, dense = set[str](), set[str]()
    for op in norms:
        source, result = op.inputs[0], op.outputs[0]
        # An example's size of one can make any layout look contiguous, so a view goes by the producer.
        is_fresh = source.producer is not None and source.producer.name.startswith(_LAY_OUT_AFRESH)
        if result in viewed and not is_fresh:
            (contiguous if result.is_contiguous else dense).add(op.call.path)
        elif result in shown and result.is_contiguous and not source.is_contiguous:
            contiguous.add(op.call.path)
    return contiguous, dense
