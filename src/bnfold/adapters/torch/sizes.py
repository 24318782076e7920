"""Which sizes are facts. A recorded size is one only if weights or literals force it; the rest stay unknown."""

from collections.abc import Mapping, Sequence

from bnfold import graph
from bnfold.adapters.torch.linear import Weighted, per_axis
from bnfold.adapters.torch.proof import Proof
from bnfold.adapters.torch.recording import Op, Value
from bnfold.adapters.torch.translate import Meaning, Reshaping, Split, arguments_of
from bnfold.graph import Affine, Clamp, Concat, Identity, Leaky, Mix, Pad, Reshape, Select, Shape, Sum, Transpose

_ELEMENTWISE = frozenset(
    (
        "sigmoid",
        "tanh",
        "gelu",
        "silu",
        "mish",
        "elu",
        "selu",
        "softplus",
        "hardswish",
        "hardsigmoid",
        "abs",
        "exp",
        "neg",
    )
)


class Sizes:
    def __init__(self, meanings: Mapping[Op, Meaning | None], proof: Proof) -> None:
        self._proof = proof
        self._fixed: dict[Value, set[int]] = {}
        self.reshapes: dict[Op, Reshape | None] = {}
        self.unplaced: set[Op] = set()
        """Concats whose parts may start elsewhere in other calls."""
        for op, meaning in reversed(list(meanings.items())):
            if op.inputs and op.outputs:
                self.fixed(op.inputs[0]).update(self._demanded(op, meaning))
        for op, meaning in meanings.items():
            if isinstance(meaning, Reshaping):
                self.reshapes[op] = reshape = self._reshape(op, meaning.axes)
                after = reshape.after if reshape else ()
                self.fixed(op.outputs[0]).update(axis for axis, size in enumerate(after) if isinstance(size, int))
            elif op.inputs:
                if isinstance(meaning, Concat) and not self._has_placed_parts(op, meaning.axis):
                    self.unplaced.add(op)
                produced = self._produced(op, meaning)
                for value in op.outputs:
                    self.fixed(value).update(produced)

    def fixed(self, value: Value) -> set[int]:
        return self._fixed.setdefault(value, set())

    def shape(self, value: Value) -> Shape:
        fixed = self.fixed(value)
        return tuple(size if axis in fixed else None for axis, size in enumerate(value.shape))

    def part(self, op: Op, split: Split, value: Value) -> graph.Op:
        if split.axis not in self.fixed(op.inputs[0]):
            return Mix((split.axis,))
        start = sum(earlier.shape[split.axis] for earlier in op.outputs[: value.position])
        return Select({split.axis: slice(start, start + value.shape[split.axis])})

    def _given(self, op: Op, position: int = 0) -> set[int]:
        """The axes along which whatever the op gets at this position has the recorded size."""
        return self.fixed(op.inputs[position]) if self._proof.is_sure(op, position) else set()

    def _has_placed_parts(self, op: Op, axis: int) -> bool:
        """A total that the readers demand settles the size of one part. A size that is left unknown misleads nobody."""
        unsure = [value for at, value in enumerate(op.inputs) if axis not in self._given(op, at)]
        is_settled = len(unsure) == 1 and axis in self.fixed(op.outputs[0])
        return is_settled or not any(axis in self.fixed(value) for value in unsure)

    def _demanded(self, op: Op, meaning: Meaning | None) -> set[int]:
        """The axes of the input along which any other size raises."""
        rank = len(op.inputs[0].shape)
        if isinstance(meaning, Weighted):
            return {rank - 1 if meaning.weight.ndim == 2 else 1}
        if op.name == "recurrent":
            return {rank - 1}
        if isinstance(meaning, Affine):
            arrays = (meaning.scale, meaning.shift)
            varying = {axis for a in arrays for axis, size in enumerate(a.shape, rank - a.ndim) if size > 1}
            return varying | self.fixed(op.outputs[0]) | ({1} if meaning.statistics else set())
        if isinstance(meaning, Identity | Clamp | Leaky) or op.name in _ELEMENTWISE:
            return self.fixed(op.outputs[0])
        return set()

    def _produced(self, op: Op, meaning: Meaning | None) -> set[int]:
        fixed, rank = self._given(op) | self._demanded(op, meaning), len(op.inputs[0].shape)
        if isinstance(meaning, Weighted):
            return {rank - 1} | fixed if meaning.weight.ndim == 2 else {1} | (fixed & {0})
        if isinstance(meaning, Affine | Identity | Clamp | Leaky | Pad | Select | Split) or op.name in _ELEMENTWISE:
            return fixed
        if isinstance(meaning, Transpose):
            return {axis for axis, source in enumerate(meaning.order) if source in fixed}
        if isinstance(meaning, Sum | Concat):
            each = [self._given(op, at) for at in range(len(op.inputs))]
            every = set.intersection(*each)
            some = {axis for value, axes in zip(op.inputs, each, strict=True) for axis in axes if value.shape[axis] > 1}
            return every | some - ({meaning.axis} if isinstance(meaning, Concat) else set())
        if not isinstance(meaning, Mix):
            return set()
        if meaning.drops_axes:
            kept = [axis for axis in range(rank) if axis not in meaning.axes]
            return {axis for axis, source in enumerate(kept) if source in fixed}
        return fixed - set(meaning.axes) | (set(meaning.axes) if self._sets_size(op) else set())

    def _sets_size(self, op: Op) -> bool:
        if op.name.startswith("adaptive") and not self._proof.open_arguments(op):
            given = arguments_of(op)
            return None not in per_axis(given.get("output_size", given.get("kernel_size")), 1)
        return op.name in ("mean", "sum", "amax")

    def _reshape(self, op: Op, axes: tuple[int, ...]) -> Reshape | None:
        source, result = op.inputs[0], op.outputs[0]
        shape = self.shape(source) if self._proof.is_sure(op, 0) else (None,) * len(source.shape)
        if op.name in ("unsqueeze", "getitem"):
            return Reshape.unsqueezing(shape, axes)
        if op.name == "squeeze":
            # An axis of another size is not removed. Only a batch norm's check of the rank rules that out.
            is_sure = all(shape[axis] == 1 for axis in axes) or _leads_to_norm(result)
            return Reshape.squeezing(shape, axes) if is_sure else None
        before: list[graph.Dim] = [f"axis {axis}" if size is None else size for axis, size in enumerate(shape)]
        after = list(self.shape(result))
        if op.name == "flatten":
            start, end = axes[0], axes[-1] + 1
            after[:start], after[start + 1 :] = before[:start], before[end:]
            old, new = slice(start, end), slice(start, start + 1)
        elif op.name == "unflatten":
            sizes = [None if size == -1 else size for size in arguments_of(op)["sizes"]]
            after = [*before[: axes[0]], *sizes, *before[axes[0] + 1 :]]
            old, new = slice(axes[0], axes[0] + 1), slice(axes[0], axes[0] + len(sizes))
        else:
            kinds, given = self._proof.sizes(op), arguments_of(op).get("shape", ())
            for axis, (kind, size) in enumerate(zip(kinds, per_axis(given, 1), strict=False)):
                after[axis] = size if kind == "fixed" and size != -1 else after[axis]
            keeps_batch = kinds[:1] == ["batch"] and source.shape[0] == result.shape[0]
            if keeps_batch:
                after[0] = before[0]
            old = new = slice(int(keeps_batch), None)
        # The two spans hold equally many elements, so where one's count is known it settles the other's sizes.
        if _is_known(after[new]) and _has_one_gap(before[old]):
            before[old] = source.shape[old]
        elif _is_known(before[old]) and after[new].count(None) == 1:
            after[new] = result.shape[new]
        return Reshape(tuple(before), tuple(after))


def _is_known(sizes: Sequence[graph.Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _has_one_gap(sizes: Sequence[graph.Dim]) -> bool:
    """The unknown sizes are neighbours, so only their product bears on where the other axes' elements go."""
    unknown = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    return not unknown or unknown[-1] - unknown[0] == len(unknown) - 1


def _leads_to_norm(value: Value) -> bool:
    while len(value.readers) == 1 and value.readers[0].name in ("squeeze", "dropout"):
        value = value.readers[0].outputs[0]
    return [reader.name for reader in value.readers] == ["batch_norm"]
