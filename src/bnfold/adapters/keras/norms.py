"""Batch norms and the other layers that apply a per-channel affine map."""

from typing import Any

import keras
import numpy as np

from bnfold.adapters.keras.calls import Call
from bnfold.adapters.keras.custom import stock_class
from bnfold.adapters.keras.library import Keras3, Library, dtype_of
from bnfold.adapters.keras.stages import constant
from bnfold.graph import Affine, Op, Opaque, Refusal, Role, Statistics


def can_train(layer: Any) -> bool:
    """Whether `training=True` makes it use the batch's statistics. TensorFlow 1's layer does so even when frozen."""
    return bool(layer.trainable or not getattr(layer, "_USE_V2_BEHAVIOR", True))


def channel_axes(layer: Any, rank: int) -> list[int]:
    # With virtual batches, tf_keras counts the axes of a tensor that has one more.
    return sorted((axis - _has_virtual_batches(layer)) % rank for axis in np.atleast_1d(layer.axis).tolist())


def _has_virtual_batches(layer: Any) -> bool:
    return getattr(layer, "virtual_batch_size", None) is not None


def why_unreadable(call: Call) -> Refusal | None:
    """Why a call of a batch norm is no fixed affine map."""
    layer, source = call.layer, call.inputs[0]
    if stock_class(layer) is None:
        return Refusal(
            f"{call.name} is a {type(layer).__name__}, which changes what a batch norm computes",
            "use a stock BatchNormalization, with anything else in a layer of its own",
        )
    if call.training and can_train(layer):
        return Refusal(
            f"{call.name} is called with training=True, so it uses each batch's own statistics",
            "build the model without that argument",
        )
    if source.dtype is None or source.dtype.kind in "iub" or not source.shape:
        return Refusal(f"the input of {call.name} is not a float tensor of known rank", "cast it first")
    if len(call.inputs) > 1 and call.kwargs.get("mask") is None:
        return Refusal(f"{call.name} takes its mode from a tensor", "build the model without that argument")
    return None


def statistics_of(library: Library, layer: Any) -> Statistics:
    mean, variance = (constant(library, value).reshape(-1) for value in (layer.moving_mean, layer.moving_variance))
    gamma = constant(library, layer.gamma).reshape(-1) if layer.scale else np.ones_like(mean)
    beta = constant(library, layer.beta).reshape(-1) if layer.center else np.zeros_like(mean)
    return Statistics(mean, variance, gamma, beta, float(layer.epsilon))


def batch_norm(library: Library, call: Call) -> Affine:
    layer, source = call.layer, call.inputs[0]
    statistics = statistics_of(library, layer)
    axes, virtual = channel_axes(layer, source.rank), _has_virtual_batches(layer)
    if len(axes) == 1:
        return Affine.from_statistics(statistics, axes[0], source.rank, rewritable=not virtual)
    flat = Affine.from_statistics(statistics, 0, 1)
    shape = tuple(layer.moving_mean.shape)[1 + virtual :]
    return Affine(flat.scale.reshape(shape), flat.shift.reshape(shape), Role.NORM, statistics)


def stock_norm(library: Library, call: Call, name: str, statistics: Statistics | None = None) -> Any:
    """A stock batch norm in the call's place, with its own statistics or with others."""
    old = call.layer
    stock: Any = stock_class(old)
    config = stock.get_config(old) | {"name": name} | ({"scale": True, "center": True} if statistics else {})
    new = stock.from_config(config)
    new(library.api.Input(batch_shape=call.inputs[0].shape, dtype=old.compute_dtype))
    statistics = statistics or statistics_of(library, old)
    values = (statistics.mean, statistics.variance, statistics.gamma, statistics.beta)
    for attribute, value in zip(("moving_mean", "moving_variance", "gamma", "beta"), values, strict=True):
        if (variable := getattr(new, attribute, None)) is not None:
            variable.assign(value.reshape(tuple(variable.shape)).astype(dtype_of(variable)))
    return new


def normalization(library: Library, call: Call) -> Op:
    layer = call.layer
    mean, variance = constant(library, layer.mean), constant(library, layer.variance)
    with np.errstate(invalid="ignore"):
        deviation = np.maximum(np.sqrt(variance), library.api.backend.epsilon())
    scale, shift = (deviation, mean) if layer.invert else (1 / deviation, -mean / deviation)
    return affine(call, scale, shift, Role.CONSTANT)


def rescaling(library: Library, call: Call) -> Op:
    scale, offset = constant(library, call.layer.scale), constant(library, call.layer.offset)
    if scale.ndim and library.name == Keras3.name and keras.config.image_data_format() == "channels_first":
        return Opaque()  # The axis then follows a global setting, not the model.
    return affine(call, scale, offset, Role.CONSTANT)


def affine(call: Call, scale: Any, shift: Any, role: Role) -> Op:
    """Opaque if the constants could enlarge the tensor."""
    scale, shift = (np.array(array, np.float64) for array in np.broadcast_arrays(scale, shift))
    return Affine(scale, shift, role) if fits(call, scale) else Opaque()


def fits(call: Call, array: Any) -> bool:
    sizes = call.inputs[0].sizes
    pairs = zip(reversed(array.shape), reversed(sizes), strict=False)
    return array.ndim <= len(sizes) and all(size in (1, dim) for size, dim in pairs)
