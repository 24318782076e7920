"""The names that users know their layers by. A layer that a graph runs in several places has one name."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bnfold.adapters.tensorflow.norms import ROOTS
from bnfold.adapters.tensorflow.operations import Operation, Ref

_OWN_SCOPES = re.compile(
    r"(/(cond|batchnorm|FusedBatchNorm(V\d)?|BatchNormWithGlobalNormalization)(_\d+)?(_folded)?)+$"
)
_CALL_SCOPES = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")


@dataclass(frozen=True)
class Use:
    """One place where a graph runs a layer."""

    candidates: Sequence[str]
    """Best first. The last is a node's own name."""
    values: bytes | None = None
    stored: tuple[Ref, ...] = ()
    """The variables or constants that hold its parameters."""


def names_of(uses: Sequence[Use]) -> list[str]:
    """For each use, the best name that no other layer could have."""
    # Signatures copy a function's constants, and reach one variable under any scope.
    firsts: dict[Hashable, int] = {}
    layers = [0] * len(uses)
    for index, use in sorted(enumerate(uses), key=lambda pair: len(pair[1].candidates[0])):
        keys = [(key, use.values) for key in (use.stored, without_calls(use.candidates[-1])) if key]
        layers[index] = next((firsts[key] for key in keys if key in firsts), index)
        for key in keys:
            firsts.setdefault(key, layers[index])
    claims: dict[str, set[int]] = defaultdict(set)
    for layer in set(layers):
        for name in uses[layer].candidates:
            claims[name].add(layer)
    choices = (uses[layer].candidates for layer in layers)
    return [next((name for name in names if len(claims[name]) == 1), names[-1]) for names in choices]


def candidate_names(members: Sequence[str]) -> list[str]:
    """What to call a batch norm made of these nodes, best first: the user's scope, TensorFlow's, the last node."""
    last = members[-1]
    scope = last.rpartition("/")[0]
    is_scoped = len(members) > 1 and scope and all(name.startswith(f"{scope}/") for name in members)
    full = scope if is_scoped else last
    plain = without_calls(full)
    return [_OWN_SCOPES.sub("", plain), plain, _OWN_SCOPES.sub("", full), full, last]


def without_calls(name: str) -> str:
    """The name that a node has in every inlined copy of its function, such as one for each signature."""
    return _CALL_SCOPES.sub("", name)


def telling_names(operation: Operation) -> list[str]:
    """What to call the batch norm that a native op is, or that a root belongs to."""
    return candidate_names([(operation.name.rpartition("/")[0] if operation.kind in ROOTS else "") or operation.name])
