"""Batch norms, arithmetic and activations."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from bnfold.adapters.binding import fits
from bnfold.adapters.onnx.step import Reading, Step, Unknown, Unreadable, Value
from bnfold.graph import Affine, Array, Clamp, Identity, Leaky, Mix, Refusal, Role, Shape, Statistics, Sum

STATISTICS = {"gamma": 1, "beta": 2, "mean": 3, "variance": 4}
"""The position of each among a BatchNormalization node's inputs."""

_DEFAULT_EPSILON = float(np.float32(1e-5))
_DEFAULT_SLOPE = float(np.float32(0.01))
_TABLE_ELEMENTS = 1 << 16


def _batch_norm(step: Step) -> Reading:
    if _is_training(step) or step.attributes.get("training_mode") or any(step.node.output[1:]):
        raise Unreadable(f"{step.name} normalises with each batch's own statistics", "export the model in eval mode")
    for position in STATISTICS.values():
        step.weights(position)
    shape = step.shape()
    stored = {name: step.constant(position).astype(np.float64) for name, position in STATISTICS.items()}
    # Before opset 9, `spatial=0` gives each position its own statistics.
    per_position = not step.attributes.get("spatial", 1) and stored["mean"].ndim > 1
    wanted = (shape[1:] if per_position else shape[1:2]) or (1,)
    for name, values in stored.items():
        if not shape or values.shape != stored["mean"].shape or not fits(values.shape, wanted):
            raise ValueError(f"its {name} has shape {values.shape}, but its input has shape {_shown(shape)}")
    flat = {name: values.ravel() for name, values in stored.items()}
    statistics = Statistics(**flat, epsilon=step.attributes.get("epsilon", _DEFAULT_EPSILON))
    affine = Affine.from_statistics(statistics, min(1, len(shape) - 1), len(shape))
    if per_position:
        sizes = stored["mean"].shape
        affine = Affine(affine.scale.reshape(sizes), affine.shift.reshape(sizes), Role.NORM)
    return Reading(affine)


def _shown(shape: Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _is_training(step: Step) -> bool:
    """Until opset 7, training was the default."""
    return step.opset < 7 and not step.attributes.get("is_test")


def _dropout(step: Step) -> Reading:
    if not _is_training(step) and (step.optional(2) is None or (step.is_constant(2) and not step.constant(2))):
        return Reading(Identity())
    return Reading(Mix((), uneven="drops values at random"))


def _cast(step: Step) -> Reading:
    """Exporters write a call such as `x.float()` even where it changes nothing."""
    if step.attributes["to"] != step.input().type.tensor_type.elem_type:
        raise Unknown
    return Reading(Identity())


def _operand(step: Step) -> tuple[int, Array]:
    """For an op on a tensor and a constant that does not enlarge it: the tensor's position, and the constant."""
    if len(step.inputs) != 2 or step.is_constant(0) == step.is_constant(1):
        raise Unknown
    position = int(step.is_constant(0))
    shape, size = step.shape(position), step.input(1 - position).size or 0
    if size > _TABLE_ELEMENTS and size not in step.shape(1 - position):
        raise Unknown
    constant = step.constant(1 - position).astype(np.float64)
    if "axis" in step.attributes and step.attributes.get("broadcast"):
        constant = constant.reshape(constant.shape + (1,) * (len(shape) - step.axis() - constant.ndim))
    pairs = zip(reversed(constant.shape), reversed(shape), strict=False)
    if not size or constant.ndim > len(shape) or any(length not in (1, whole) for length, whole in pairs):
        raise Unknown
    return position, constant


def _add(step: Step) -> Reading:
    count = len(step.inputs)
    weights = (1.0, -1.0) if step.op == "Sub" else (1 / count if step.op == "Mean" else 1.0,) * count
    if not any(step.is_constant(position) for position in range(count)):
        if "axis" in step.attributes:
            raise Unknown
        return Reading(Sum(weights), tuple(range(count)))
    position, constant = _operand(step)
    return _arithmetic(step, position, np.array(weights[position]), weights[1 - position] * constant)


def _multiply(step: Step) -> Reading:
    position, constant = _operand(step)
    if step.op == "Div" and position == 1:
        raise Unknown
    with np.errstate(all="ignore"):
        return _arithmetic(step, position, 1 / constant if step.op == "Div" else constant, np.zeros(()))


def _arithmetic(step: Step, position: int, scale: Array, shift: Array) -> Reading:
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()) and not np.isnan(scale).any():
        raise Unknown  # An attention mask, say.
    if _ends_another_norm(step, step.input(position)):
        raise Unknown
    return Reading(Affine(np.asarray(scale), np.asarray(shift)), (position,))


def _ends_another_norm(step: Step, data: Value) -> bool:
    """Whether this is the gamma or beta of a layer, group, instance or RMS norm that is spelled out."""
    if step.op == "Add" and data.origin is not None and data.origin.op == "Mul":
        variables = _variables(data.origin)
        data = variables[0] if len(variables) == 1 else data
    origin = _behind_reshapes(data)
    if origin is None:
        return False
    if origin.op in ("Div", "Mul") and len(variables := _variables(origin)) == 2:
        factors = (_behind_reshapes(value) for value in variables)
        return any(factor is not None and factor.op in ("Sqrt", "Reciprocal", "Pow") for factor in factors)
    return origin.op in ("InstanceNormalization", "LayerNormalization", "GroupNormalization", "RMSNormalization")


def _variables(step: Step) -> list[Value]:
    return [value for value in step.inputs if value is not None and value.load is None]


def _behind_reshapes(value: Value) -> Step | None:
    origin = value.origin
    for _ in range(2):
        if origin is not None and origin.op in ("Reshape", "Cast"):
            origin = origin.input().origin
    return origin


def _clamp(step: Step, clamp: Clamp, position: int = 0) -> Reading:
    locked = None
    if step.opset < 8:
        locked = Refusal(f"{step.name} cannot take per-channel bounds in opset {step.opset}", "convert to opset 8")
    return Reading(clamp, (position,), locked)


def _clip(step: Step) -> Reading:
    (low,), (high,) = step.parameter("min", 1) or [-np.inf], step.parameter("max", 2) or [np.inf]
    if not low <= high:
        raise Unknown
    # Exporters write an open side as the largest number.
    largest = float(ml_dtypes.finfo(step.input().dtype).max)
    return _clamp(step, Clamp.between(-np.inf if low <= -largest else low, np.inf if high >= largest else high))


def _bound(step: Step) -> Reading:
    position, constant = _operand(step)
    if np.isnan(constant).any():
        raise Unknown
    clamp = Clamp(constant, np.array(np.inf)) if step.op == "Max" else Clamp(np.array(-np.inf), constant)
    return _clamp(step, clamp, position)


def _prelu(step: Step) -> Reading:
    if step.opset < 7:
        # Before broadcasting was defined, the slopes were aligned with the channels.
        slope = step.constant(1).astype(np.float64)
        return Reading(Leaky(slope.reshape(slope.shape + (1,) * (len(step.shape()) - 1 - slope.ndim))))
    position, slope = _operand(step)
    if position:
        raise Unknown
    return Reading(Leaky(slope))


READERS: dict[str, Callable[[Step], Reading]] = {
    "BatchNormalization": _batch_norm,
    "Identity": lambda step: Reading(Identity()),
    "Dropout": _dropout,
    "Cast": _cast,
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean"), _add),
    **dict.fromkeys(("Mul", "Div"), _multiply),
    "Neg": lambda step: Reading(Affine(np.array(-1.0), np.zeros(()))),
    "Relu": lambda step: _clamp(step, Clamp.between(0, np.inf)),
    "Clip": _clip,
    **dict.fromkeys(("Max", "Min"), _bound),
    "LeakyRelu": lambda step: Reading(Leaky(np.array(step.attributes.get("alpha", _DEFAULT_SLOPE)))),
    "PRelu": _prelu,
}
