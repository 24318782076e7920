"""Ops applied straight to symbolic tensors: `keras.ops` calls in Keras 3, TensorFlow calls in tf_keras."""

import inspect
import math
from typing import Any

import numpy as np

from bnfold.adapters.keras.calls import Call, Slot
from bnfold.adapters.keras.library import Keras3, Library, is_stock
from bnfold.adapters.keras.norms import affine, fits
from bnfold.adapters.keras.stages import constant, named, rectifier
from bnfold.graph import (
    Affine,
    Clamp,
    Concat,
    Identity,
    Mix,
    Op,
    Opaque,
    Pad,
    Reshape,
    Role,
    Select,
    Statistics,
    Sum,
    Transpose,
)

# Keras 3's class names and TensorFlow's function and op names, in lower case and without underscores.
_SYNONYMS = {
    "addv2": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "truedivide": "divide",
    "realdiv": "divide",
    "clipbyvalue": "clip",
    "concat": "concatenate",
    "reducemean": "mean",
    "reducesum": "sum",
    "reducemax": "max",
}
_ARGUMENTS = {"perm": "axes", "paddings": "pad_width", "alpha": "negative_slope", "variance_epsilon": "epsilon"}


def op_name(library: Library, layer: Any) -> str:
    """The name of a bare op, the same in both libraries; "" for a layer."""
    kind = type(layer).__name__ if is_stock(type(layer)) else ""
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        namespace, _, name = (layer.symbol or "").removeprefix("compat.v1.").rpartition(".")
        name = name if namespace in ("", "math", "nn", "__operators__") else ""
    elif kind == "TensorFlowOpLayer":
        name = layer.node_def.op
    else:
        name = "" if isinstance(layer, library.api.layers.Layer) else kind
    name = name.lower().replace("_", "")
    return _SYNONYMS.get(name, name)


def _arguments(library: Library, call: Call) -> tuple[list[Any], dict[str, Any]]:
    """The operands in order, and the settings by name."""
    layer = call.layer
    if hasattr(layer, "node_def"):
        operands: list[Any] = list(call.inputs)
        for index, value in sorted(layer.constants.items()):
            operands.insert(index, value)
        return operands, {}
    function = layer.call if library.name == Keras3.name else layer.function
    kwargs = {name: value for name, value in call.kwargs.items() if name != "name"}
    bound = inspect.signature(function).bind(*call.args, **kwargs)
    bound.apply_defaults()
    settings = {**bound.arguments, **(vars(layer) if library.name == Keras3.name else {})}
    return list(bound.arguments.values()), {_ARGUMENTS.get(name, name): value for name, value in settings.items()}


def bare_op(library: Library, call: Call) -> list[Op]:
    """One op for each output; none if the call is not known exactly."""
    name = op_name(library, call.layer)
    if name not in _KNOWN or any(slot.masked for slot in call.inputs):
        return []
    operands, settings = _arguments(library, call)
    if name in _BINARY:
        return [_binary(library, call, name, *operands[:2])]
    if not settings:  # An op of an early Keras 2 file, whose settings lie in its NodeDef.
        return [rectifier(0, None, 0)] if name == "relu" else []
    if name == "concatenate":
        listed = list(operands[0]) == list(call.inputs) and isinstance(settings["axis"], int)
        return [Concat(settings["axis"] % call.outputs[0].rank)] if listed else []
    if len(call.inputs) > 1 or operands[0] is not call.inputs[0]:
        return []
    return _split(call, settings) if name == "split" else [_unary(library, call, name, operands, settings)]


_BINARY = frozenset({"add", "subtract", "multiply", "divide", "maximum", "minimum"})
_KNOWN = _BINARY | {
    *("concatenate", "split", "getitem", "transpose", "reshape", "squeeze", "expanddims", "pad"),
    *("mean", "sum", "max", "negative", "relu", "relu6", "leakyrelu", "clip", "identity"),
    *("batchnorm", "batchnormalization"),
}


def _binary(library: Library, call: Call, name: str, left: Any, right: Any) -> Op:
    if isinstance(left, Slot) and isinstance(right, Slot):
        # Keyword arguments may have come in another order.
        in_order = (left, right) == call.inputs and name in ("add", "subtract")
        return Sum((1.0, 1.0 if name == "add" else -1.0)) if in_order else Opaque()
    first = isinstance(left, Slot)
    if call.inputs != ((left,) if first else (right,)):
        return Opaque()
    value = constant(library, right if first else left)
    if not fits(call, value):
        return Opaque()
    match name:
        case "add":
            return affine(call, 1, value, Role.ARITHMETIC)
        case "subtract":
            return affine(call, 1 if first else -1, -value if first else value, Role.ARITHMETIC)
        case "multiply":
            return affine(call, value, 0, Role.ARITHMETIC)
        case "divide" if first and value.all():
            return affine(call, 1 / value, 0, Role.ARITHMETIC)
        case "maximum":
            return Clamp(value, np.array(np.inf))
        case "minimum":
            return Clamp(np.array(-np.inf), value)
    return Opaque()


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(sorted(int(each) % rank for each in np.atleast_1d(axis)))


def _unary(library: Library, call: Call, name: str, operands: list[Any], settings: dict[str, Any]) -> Op:
    source, result, axis = call.inputs[0], call.outputs[0], settings.get("axis")
    sizes = (None, *source.sizes[1:])
    match name:
        case "identity" if library.name != Keras3.name:
            return Identity()
        case "batchnorm" | "batchnormalization":
            return _batch_norm(library, call, settings)
        case "negative":
            return affine(call, -1, 0, Role.ARITHMETIC)
        case "relu" | "relu6" | "leakyrelu":
            ceiling = 6 if name == "relu6" else settings.get("max_value")
            return rectifier(settings.get("negative_slope", 0), ceiling, settings.get("threshold", 0))
        case "clip":
            bounds = (settings["x_min"], settings["x_max"]) if "x_min" in settings else operands[1:3]
            if all(isinstance(bound, int | float) for bound in bounds) and bounds[0] <= bounds[1]:
                return Clamp.between(*bounds)
        case "transpose":
            order = range(source.rank)[::-1] if settings["axes"] is None else settings["axes"]
            return Transpose(tuple(int(each) % source.rank for each in order))
        case "reshape" if None not in source.sizes[1:] + result.sizes[1:]:
            same = math.prod(filter(None, source.sizes[1:])) == math.prod(filter(None, result.sizes[1:]))
            return Reshape(named(sizes, "batch"), named(result.sizes, "batch" if same else None))
        case "squeeze" if axis is not None and np.size(axis):  # To TensorFlow, no axes means all of size 1.
            return Reshape.squeezing(sizes, _axes(axis, source.rank))
        case "expanddims" if axis is not None:
            return Reshape.unsqueezing(sizes, _axes(axis, result.rank))
        case "mean" | "sum" | "max" if axis is not None and settings.get("initial") is None:
            uneven = "is a sum" if name == "sum" else None
            return Mix(_axes(axis, source.rank), name == "max", uneven, drops_axes=result.rank < source.rank)
        case "pad":
            widths, mode = constant(library, settings["pad_width"]).astype(int), settings["mode"].lower()
            zeros = mode == "constant" and not constant(library, settings.get("constant_values") or 0).any()
            if widths.shape == (source.rank, 2) and (zeros or mode in ("reflect", "symmetric")):
                return Pad(tuple(map(tuple, widths.tolist())), zeros)
        case "getitem":
            return _slices(operands[1], source.rank)
    return Opaque()


def _batch_norm(library: Library, call: Call, settings: dict[str, Any]) -> Op:
    gamma, beta = settings["scale"], settings["offset"]
    values = (settings["mean"], settings["variance"], 1 if gamma is None else gamma, 0 if beta is None else beta)
    mean, variance, gamma, beta = np.broadcast_arrays(*(constant(library, value) for value in values))
    epsilon, rank = float(settings["epsilon"]), call.inputs[0].rank
    if mean.ndim != 1:
        return Opaque()
    (axis,) = _axes(settings.get("axis", -1), rank)
    op = Affine.from_statistics(Statistics(mean, variance, gamma, beta, epsilon), axis, rank, rewritable=False)
    return op if fits(call, op.scale) else Opaque()


def _slices(key: Any, rank: int) -> Op:
    # tf_keras keeps each slice as a dict.
    parts = list(key) if isinstance(key, list | tuple) else [key]
    parts = [slice(part["start"], part["stop"], part["step"]) if isinstance(part, dict) else part for part in parts]
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return Opaque()
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (rank - len(parts) + 1)
    if not all(isinstance(end, int | None) for part in parts for end in (part.start, part.stop, part.step)):
        return Opaque()
    return Select({axis: part for axis, part in enumerate(parts) if part != slice(None)})


def _split(call: Call, settings: dict[str, Any]) -> list[Op]:
    source = call.inputs[0]
    (axis,) = _axes(settings["axis"], source.rank)
    sizes = [slot.sizes[axis] or 0 for slot in call.outputs]
    if 0 in sizes or sum(sizes) != source.sizes[axis]:
        return []
    ends = np.cumsum(sizes).tolist()
    return [Select({axis: slice(end - size, end)}) for size, end in zip(sizes, ends, strict=True)]
