"""TensorFlow's own batch-norm ops, and the signs of one that is spelled out."""

import numpy as np

from bnfold.adapters.tensorflow.constants import IDENTITIES, Constants
from bnfold.adapters.tensorflow.dropout import ADDS
from bnfold.adapters.tensorflow.operations import Operation, Operations, Ref, origin
from bnfold.adapters.tensorflow.site import Reading, Surroundings, channel_axis, require
from bnfold.graph import Affine, Statistics

FUSED = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
GLOBAL = "BatchNormWithGlobalNormalization"
ROOTS = frozenset({"Rsqrt", "Sqrt", "Pow"})
RESHAPES = IDENTITIES | {"Reshape", "Squeeze", "ExpandDims", "Cast"}


def parameters(operation: Operation) -> tuple[str, ...]:
    """The order of a native batch norm's inputs after the first."""
    return ("mean", "variance", "beta", "gamma") if operation.kind == GLOBAL else ("gamma", "beta", "mean", "variance")


def native(operation: Operation, around: Surroundings) -> Reading:
    is_global = operation.kind == GLOBAL
    require(is_native_at_inference(operation))
    require(not any(around.readers.get(Ref(operation.name, port)) for port in range(1, 6)))
    rank = len(around.shape(operation.output))
    axis = rank - 1 if is_global else channel_axis(operation, rank)
    values = {
        name: around.value(ref).astype(np.float64)
        for name, ref in zip(parameters(operation), operation.inputs[1:], strict=True)
    }
    require(len({value.shape for value in values.values()}) == 1 and values["mean"].ndim == 1 and values["mean"].size)
    if is_global and not operation["scale_after_normalization"]:
        values["gamma"] = np.ones_like(values["gamma"])
    statistics = Statistics(**values, epsilon=operation["variance_epsilon" if is_global else "epsilon"])
    return Reading(Affine.from_statistics(statistics, axis, rank), operation.inputs[:1])


def is_native_at_inference(operation: Operation) -> bool:
    return operation.kind == GLOBAL or (operation.kind in FUSED and not operation["is_training"])


def uses_stored_statistics(operation: Operation, constants: Constants) -> bool:
    if operation.kind in FUSED:
        return not operation["is_training"] and operation.inputs[4] in constants
    if operation.kind == GLOBAL:
        return operation.inputs[2] in constants
    return operation.kind in ROOTS and operation.output in constants


def uses_batch_statistics(operation: Operation, operations: Operations, constants: Constants) -> bool:
    if operation.kind in FUSED:
        if operation["is_training"]:
            # Keras runs a layer norm as this op, with the rows as channels and so a gamma whose length is computed.
            return operations[operation.inputs[1].node].kind != "Fill" or operation["data_format"] != b"NCHW"
        return _is_over_batch(operation.inputs[4], operations, constants)
    if operation.kind == GLOBAL:
        return _is_over_batch(operation.inputs[2], operations, constants)
    if operation.kind not in ROOTS:
        return False
    padded = operations[origin(operations, operation.inputs[0], RESHAPES).node]
    return padded.kind in ADDS and any(_is_over_batch(ref, operations, constants) for ref in padded.inputs)


def _is_over_batch(variance: Ref, operations: Operations, constants: Constants) -> bool:
    """A mean over axis 0, with whatever corrections each version of `tf.nn.moments` makes; or a fused op's result."""
    if variance in constants:
        return False
    ref = origin(operations, variance, RESHAPES | {"Sub", "Maximum", "Mul", "RealDiv"})
    source = operations[ref.node]
    axes = constants.get(source.inputs[1]) if source.kind in ("Mean", "Sum") else None
    return (axes is not None and 0 in axes) or (source.kind in FUSED and ref.port > 0)
