"""The stages of one call: a layer may be several ops, such as a conv and its activation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold.adapters.keras.calls import Call, Sizes
from bnfold.adapters.keras.copying import Change
from bnfold.adapters.keras.custom import kind_of
from bnfold.adapters.keras.library import Library, is_stock, package_of
from bnfold.graph import Array, Clamp, Dim, Identity, Leaky, NewWeights, Op, Opaque, Refusal, Shape


@dataclass(frozen=True)
class Stage:
    op: Op
    role: str = ""
    """Tells it from the call's other stages, in the original and in the folded model alike."""
    run: Callable[[Any], Any] | None = None
    """Computes it from the stage before. None: make the whole call."""
    shape: Sizes | None = None
    """Of its output, if that is not the call's."""
    kind: str = ""
    """If it is not the layer's."""
    locked: Refusal | None = None
    store: Callable[[NewWeights, Change], None] | None = None


def rectifier(slope: float, ceiling: float | None, threshold: float) -> Op:
    if threshold != 0 or (slope != 0 and ceiling is not None):
        return Opaque()
    return Leaky(np.array(slope, np.float64)) if slope else Clamp.between(0, np.inf if ceiling is None else ceiling)


def activation_op(function: Any) -> Op:
    """Of a function, or of a layer, which Keras also takes as another layer's activation."""
    if function is None:
        return Identity()
    match kind_of(function) if hasattr(function, "compute_dtype") else "":
        case "ReLU":
            return rectifier(function.negative_slope, function.max_value, function.threshold)
        case "LeakyReLU":
            slope = function.negative_slope if hasattr(function, "negative_slope") else function.alpha
            return Leaky(np.array(slope, np.float64))
    known = is_stock(function) or package_of(function) == "tensorflow"
    match getattr(function, "__name__", "") if known else "":
        case "linear":
            return Identity()
        case "relu":
            return Clamp.between(0, np.inf)
        case "relu6":
            return Clamp.between(0, 6)
        case "leaky_relu":
            return Leaky(np.array(0.2))
    return Opaque()


def clamped(library: Library, call: Call, tensor: Any) -> Any:
    """Stock ops for the call's bounds, on a real or a symbolic tensor."""
    assert call.bounds
    for side, op in (("low", library.ops.maximum), ("high", library.ops.minimum)):
        if np.isfinite(bound := getattr(call.bounds, side)).any():
            with np.errstate(over="ignore"):
                tensor = op(tensor, bound.astype(call.outputs[0].dtype))
            if library.is_symbolic(tensor):
                # An automatic name could be one that a loaded model already has.
                library.rename(tensor._keras_history[0], f"{call.bounds_name}_{side}")
    return tensor


def in_numpy(library: Library, function: Callable[[Array], Array]) -> Callable[[Any], Any]:
    return lambda tensor: library.to_tensor(function(library.to_numpy(tensor)))


def constant(library: Library, value: Any) -> Array:
    return library.to_numpy(value).astype(np.float64)


def named(sizes: Sizes, *leading: Dim) -> Shape:
    """The sizes with symbols on the leading axes. Keras does not hold a model to its declared batch size."""
    return (*leading, *sizes[len(leading) :])
