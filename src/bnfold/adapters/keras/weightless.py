"""Stock layers with no kernel: activations, pooling, merging and reshaping."""

import re

import numpy as np

from bnfold.adapters.keras.calls import Call
from bnfold.adapters.keras.library import Library
from bnfold.adapters.keras.norms import normalization, rescaling
from bnfold.adapters.keras.stages import Stage, activation_op, constant, in_numpy, named
from bnfold.adapters.keras.weighted import spatial_axes
from bnfold.graph import Concat, Identity, Leaky, Mix, Op, Opaque, Pad, Reshape, Select, Sum, Transpose


def family(kind: str) -> str:
    """A class's name without its number of dimensions."""
    return re.sub(r"[123]D", "", kind)


def weightless(library: Library, call: Call, kind: str) -> list[Stage]:
    layer, source = call.layer, call.inputs[0]
    if kind == "Flatten" and layer.data_format == "channels_first" and source.rank > 2:
        order = (0, *range(2, source.rank), 1)
        moved = tuple(source.sizes[axis] for axis in order)
        flatten = Reshape(named(moved, "batch"), named(call.outputs[0].sizes, "batch"))
        return [
            Stage(Transpose(order), "transpose", in_numpy(library, lambda x: x.transpose(order)), moved),
            Stage(flatten, run=in_numpy(library, lambda x: x.reshape(len(x), -1))),
        ]
    op = _elementwise(library, call, family(kind))
    if isinstance(op, Opaque) and not any(slot.masked for slot in call.inputs):
        op = _merging(call, kind) or (_spatial(call, family(kind)) if len(call.inputs) == 1 else op)
    return [Stage(op)]


def _elementwise(library: Library, call: Call, kind: str) -> Op:
    layer = call.layer
    match kind if len(call.inputs) == 1 else "":
        case "Activation":
            return activation_op(layer.activation)
        case "ReLU" | "LeakyReLU":
            return activation_op(layer)
        case "PReLU":
            return Leaky(constant(library, layer.alpha))
        case "Identity" | "ActivityRegularization":
            return Identity()
        case "Dropout" | "SpatialDropout" | "GaussianDropout":
            return Mix((), uneven="is left on") if call.training else Identity()
        case "GaussianNoise" | "AlphaDropout" if not call.training:
            return Identity()
        case "Normalization" if not call.inputs[0].masked:
            return normalization(library, call)
        case "Rescaling" if not call.inputs[0].masked:
            return rescaling(library, call)
    return Opaque()


def _merging(call: Call, kind: str) -> Op | None:
    count, rank = len(call.inputs), call.outputs[0].rank
    listed = call.args and isinstance(call.args[0], list | tuple) and len(call.args[0]) == count
    # Keras aligns tensors of unequal rank on the first axis, not on the last as NumPy does.
    if not listed or any(slot.rank != rank for slot in call.inputs):
        return None
    match kind:
        case "Add":
            return Sum((1.0,) * count)
        case "Subtract":
            return Sum((1.0, -1.0))
        case "Average":
            return Sum((1 / count,) * count)
        case "Concatenate":
            return Concat(call.layer.axis % rank)
    return None


def _spatial(call: Call, kind: str) -> Op:
    layer, source = call.layer, call.inputs[0]
    rank = source.rank
    axes = spatial_axes(layer, rank) if hasattr(layer, "data_format") else (1,)
    match kind:
        case "MaxPooling" | "AveragePooling" | "AdaptiveMaxPooling" | "AdaptiveAveragePooling":
            # An average leaves its padding out of the count, on every back end.
            return Mix(axes, maximum="Max" in kind)
        case "GlobalMaxPooling" | "GlobalAveragePooling":
            return Mix(axes, maximum="Max" in kind, drops_axes=not layer.keepdims)
        case "UpSampling" if getattr(layer, "interpolation", "nearest") in ("nearest", "bilinear"):
            return Mix(axes)
        case "Resizing" if layer.interpolation in ("nearest", "bilinear") and rank == 4:
            if getattr(layer, "pad_to_aspect_ratio", False):
                return Opaque()
            return Mix(axes if hasattr(layer, "data_format") else (1, 2))
        case "ZeroPadding":
            widths = dict(zip(axes, np.reshape(layer.padding, (-1, 2)).tolist(), strict=True))
            return Pad(tuple(tuple(widths.get(axis, (0, 0))) for axis in range(rank)))
        case "Cropping":
            crops = zip(axes, np.reshape(layer.cropping, (-1, 2)).tolist(), strict=True)
            return Select({axis: slice(before, -after or None) for axis, (before, after) in crops})
        case "Permute":
            return Transpose((0, *layer.dims))
        case "Reshape" | "Flatten":
            return Reshape(named(source.sizes, "batch"), named(call.outputs[0].sizes, "batch"))
    return Opaque()
