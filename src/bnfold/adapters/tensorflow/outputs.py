"""Which tensors are a graph's outputs, where neither the user nor a signature says."""

import re
from collections.abc import Callable, Iterable

import tensorflow as tf

from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.inputs import INPUTS, is_setting
from bnfold.adapters.tensorflow.linear import LAYERS
from bnfold.adapters.tensorflow.norms import FUSED
from bnfold.adapters.tensorflow.operations import (
    Operation,
    Operations,
    Ref,
    ancestors,
    data_dependencies,
    dependencies,
    origin,
    output_count,
)
from bnfold.adapters.tensorflow.shapes import SHAPE_READERS
from bnfold.errors import InputError

_TRAINING = re.compile(r"(Resource)?(Sparse)?Apply.*|.*Summary|.*Grad(V\d)?|.*BackpropFilter(V2)?|.*WithLogits")
_HOUSEKEEPING = re.compile(r"Assign.*|(Save|Restore)(V2|Slices?)?|MergeV2Checkpoints|Queue.*|NoOp|Assert|Switch")
_GRADIENT_SCOPE = re.compile(r"(^|/)gradients(_\d+)?/")
_LISTED = 8


def infer(operations: Operations, library: Library) -> list[Ref]:
    """The ends of the graph that depend on an input."""
    ordered = ancestors(operations, operations)
    fed = _downstream(
        ordered, _is_data, lambda operation: not _HOUSEKEEPING.fullmatch(operation.kind) or _passes(operation)
    )
    read = {name for operation in ordered.values() for name in dependencies(operation)}
    if any(_TRAINING.fullmatch(operation.kind) for operation in fed.values()):
        likely = ", ".join(_likely(ordered)) or "none stands out"
        raise InputError(f"this is a training graph, so name its outputs with --outputs (likely: {likely})")
    ends = [
        operation
        for name, operation in fed.items()
        if name not in read and operation.kind not in INPUTS and not _is_leftover(ordered, operation, library)
    ]
    outputs = [Ref(end.name, port) for end in ends for port in range(_ports(end))]
    if not outputs:
        raise InputError("no end of the graph depends on a Placeholder; name its outputs with --outputs")
    return outputs


def _ports(operation: Operation) -> int:
    count = output_count(operation)
    return 1 if count is None or operation.kind in FUSED | {"Merge"} else count


def _passes(operation: Operation) -> bool:
    return operation.kind == "Switch"


def _is_data(operation: Operation) -> bool:
    return operation.kind in INPUTS and operation["dtype"] != tf.bool.as_datatype_enum and not is_setting(operation)


def _is_leftover(operations: Operations, end: Operation, library: Library) -> bool:
    """A branch's unused pivot, or a call of TensorFlow's own saver."""
    if any(re.search(r"_traced_(save|restore)_", function) for function in library.called_by(end)):
        return True
    return operations[origin(operations, end.output).node].kind == "Switch"


def _downstream(
    ordered: Operations, starts: Callable[[Operation], bool], passes: Callable[[Operation], bool] = lambda _: True
) -> dict[str, Operation]:
    reached: dict[str, Operation] = {}
    for name, operation in ordered.items():
        if starts(operation) or (any(ref.node in reached for ref in operation.inputs) and passes(operation)):
            reached[name] = operation
    return reached


def _likely(ordered: Operations) -> Iterable[str]:
    """What follows the last layers of the forward pass, before labels, losses or summaries come in."""
    backward = _downstream(ordered, lambda operation: bool(_GRADIENT_SCOPE.search(operation.name)))
    fed = _downstream(ordered, _is_data, lambda operation: operation.name not in backward)
    layers = [operation for operation in fed.values() if operation.kind in LAYERS]
    body = ancestors(ordered, [ref.node for layer in layers for ref in layer.inputs], data_dependencies)
    labelled = _downstream(ordered, lambda operation: _is_data(operation) and operation.name not in body)

    def is_prediction(operation: Operation) -> bool:
        is_other = _TRAINING.fullmatch(operation.kind) or _HOUSEKEEPING.fullmatch(operation.kind)
        return operation.name in fed and not (is_other or operation.kind in SHAPE_READERS or operation.name in labelled)

    tail = _downstream(fed, lambda operation: operation.kind in LAYERS and operation.name not in body, is_prediction)
    inner = {ref.node for operation in tail.values() for ref in operation.inputs}
    scored = [
        origin(ordered, operation.inputs[0], ("Reshape",)).node
        for operation in fed.values()
        if operation.kind.endswith(("WithLogits", "Softmax", "Sigmoid"))
    ]
    scoring = {ref.node for operation in labelled.values() for ref in operation.inputs}
    ends = [
        name
        for name, operation in tail.items()
        if name not in inner and not (name in scoring and operation.kind == "Reshape")
    ]
    return list(dict.fromkeys(name for name in [*ends, *scored] if name in tail))[:_LISTED]
