"""What each recorded op is to the planner. An op is translated only as far as that holds for other sizes too."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from bnfold import graph
from bnfold.adapters.torch import linear
from bnfold.adapters.torch.arrays import FLOATS, to_float64
from bnfold.adapters.torch.linear import Weighted, is_plain, per_axis
from bnfold.adapters.torch.recording import Op, Value
from bnfold.graph import Affine, Clamp, Concat, Identity, Leaky, Mix, Pad, Select, Statistics, Sum, Transpose


@dataclass(frozen=True)
class Reshaping:
    """A reshape, whose sizes are settled once those of all the tensors are known."""

    axes: tuple[int, ...] = ()
    """Those that it merges, splits, adds or removes."""


@dataclass(frozen=True)
class Split:
    axis: int


Meaning = graph.Op | Weighted | Reshaping | Split
type Given = dict[str, Any]
type Rule = Callable[[Op, Given], Meaning | None]
_RULES: dict[str, tuple[Rule, list[str], set[str]]] = {}

NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")
_BARE_NORM = "input weight bias running_mean running_var training momentum eps cudnn_enabled"
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
"""PyTorch takes these keywords in the place of its own."""


def rule(names: str, parameters: str = "input", *, free: str = "") -> Callable[[Rule], Rule]:
    """`N` in a name stands for 1, 2 and 3. The meaning holds whatever the values of the `free` parameters."""

    def register(function: Rule) -> Rule:
        for name, count in itertools.product(names.split(), "123"):
            _RULES[name.replace("N", count)] = function, parameters.split(), set(free.split())
        return function

    return register


def _parameters(op: Op) -> list[str]:
    return _BARE_NORM.split() if op.function is torch.batch_norm else _RULES[op.name][1]


def arguments_of(op: Op) -> Given:
    parameters = _parameters(op)
    given = dict(zip(parameters, op.arguments, strict=False))
    if len(op.arguments) > len(parameters) and parameters[-1] in ("dims", "shape"):
        given[parameters[-1]] = op.arguments[len(parameters) - 1 :]
    return given | {_NUMPY_NAMES.get(name, name): item for name, item in op.keywords.items()}


def translate(op: Op, open_arguments: set[int | str] | None) -> Meaning | None:
    """None if the op is not known exactly."""
    if op.name not in _RULES or open_arguments is None or not op.inputs or not op.outputs or "out" in op.keywords:
        return None
    (function, _, free), parameters = _RULES[op.name], _parameters(op)
    names = {key if isinstance(key, str) else parameters[min(key, len(parameters) - 1)] for key in open_arguments}
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    if not names <= free or len(dtypes) > 1 or not dtypes <= FLOATS.keys() or not op.inputs[0].shape:
        return None
    if any(_NUMPY_NAMES.get(name, name) in parameters[: len(op.arguments)] for name in op.keywords):
        return None  # An old overload, such as `add(alpha, other=...)`, whose parameters are in another order.
    given = arguments_of(op) | {"open": names}
    if function not in (_arithmetic, _concat) and (len(op.inputs) > 1 or given.get("input") is not op.inputs[0]):
        return None
    meaning = function(op, given)
    return meaning if len(op.outputs) == 1 or isinstance(meaning, Split) else None


def _rank(op: Op) -> int:
    return len(op.inputs[0].shape)


def _axes(dims: Any, rank: int) -> tuple[int, ...] | None:
    dims = dims if isinstance(dims, list | tuple) else (dims,)
    return tuple(int(dim) % rank for dim in dims) if dims and all(isinstance(dim, Integral) for dim in dims) else None


def _weighted(op: Op, given: Given) -> Meaning | None:
    given.pop("open")
    return linear.weighted(given, _rank(op), transposed="transpose" in op.name)


rule("convNd linear", linear.CONV)(_weighted)
rule("conv_transposeNd", linear.TRANSPOSED)(_weighted)


@rule("batch_norm", "input running_mean running_var weight bias training momentum eps", free="momentum")
def _batch_norm(op: Op, given: Given) -> Meaning | None:
    mean, variance, gamma, beta = (given.get(name) for name in NORM_TENSORS)
    if given.get("training") or mean is None or variance is None:
        return None
    if not all(each is None or is_plain(each) for each in (mean, variance, gamma, beta)):
        return None
    statistics = Statistics(
        to_float64(mean),
        to_float64(variance),
        np.ones(len(mean)) if gamma is None else to_float64(gamma),
        np.zeros(len(mean)) if beta is None else to_float64(beta),
        float(given.get("eps", 1e-5)),
    )
    return Affine.from_statistics(statistics, 1, _rank(op), rewritable=False)


@rule("add radd sub rsub subtract mul rmul multiply div truediv divide true_divide", "input other")
def _arithmetic(op: Op, given: Given) -> Meaning | None:
    first, second = given.get("input"), given.get("other")
    if op.name == "rsub":
        first, second = second, first
    alpha = given.get("alpha", 1)
    if (
        given.get("rounding_mode")
        or not isinstance(alpha, int | float)
        or len(op.arguments) > 2
        or any(len(v.shape) != len(op.outputs[0].shape) for v in op.inputs)
    ):
        return None
    sign = (-1.0 if "sub" in op.name else 1.0) * alpha
    adds = "add" in op.name or "sub" in op.name
    if len(op.inputs) == 2:
        # The inputs are in the order of the call, which `rsub` and keywords turn around.
        return Sum((1.0, sign) if first is op.inputs[0] else (sign, 1.0)) if adds else None
    data_first = isinstance(first, Value)
    constant = second if data_first else first
    if op.inputs[0].shape != op.outputs[0].shape or not (is_plain(constant) or isinstance(constant, int | float)):
        return None
    if adds and sign == 1 and isinstance(constant, int) and constant == 0:
        return Sum((1.0,))  # How a running total starts.
    values, one, zero = to_float64(constant), np.ones(()), np.zeros(())  # type: ignore[arg-type]
    if adds:
        return Affine(one, sign * values) if data_first else Affine(sign * one, values)
    with np.errstate(divide="ignore"):
        return Affine(values, zero) if "mul" in op.name else Affine(1 / values, zero) if data_first else None


@rule("contiguous clone detach to float half double bfloat16 cpu cuda")
def _same(op: Op, given: Given) -> Meaning | None:
    return Identity() if op.inputs[0].device == op.outputs[0].device else None


@rule("dropout dropoutNd alpha_dropout feature_alpha_dropout", "input p training", free="p")
def _dropout(op: Op, given: Given) -> Meaning | None:
    if not given.get("training", given.get("train", True)):
        return Identity()
    return None if "alpha" in op.name else Mix((), uneven="drops values at inference too")


@rule("relu relu6")
def _relu(op: Op, given: Given) -> Meaning | None:
    return Clamp.between(0, 6 if op.name == "relu6" else math.inf)


@rule("hardtanh", "input min_val max_val")
def _hardtanh(op: Op, given: Given) -> Meaning | None:
    return _clamp(op, {"min": given.get("min_val", -1), "max": given.get("max_val", 1)})


@rule("clamp clip clamp_min", "input min max")
def _clamp(op: Op, given: Given) -> Meaning | None:
    low, high = (
        open_end if given.get(name) is None else given[name]
        for name, open_end in (("min", -math.inf), ("max", math.inf))
    )
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    return Clamp.between(low, high) if are_numbers and low <= high else None


@rule("leaky_relu", "input negative_slope")
def _leaky(op: Op, given: Given) -> Meaning | None:
    return Leaky(to_float64(given.get("negative_slope", 0.01)))


@rule("prelu", "input weight")
def _prelu(op: Op, given: Given) -> Meaning | None:
    return Leaky(to_float64(given["weight"]).reshape(-1, *[1] * (_rank(op) - 2)))


@rule("cat concat concatenate", "tensors dim")
def _concat(op: Op, given: Given) -> Meaning | None:
    rank = len(op.outputs[0].shape)
    is_whole = all(isinstance(item, Value) and len(item.shape) == rank for item in given["tensors"])
    axes = _axes(given.get("dim", 0), rank)
    return Concat(*axes) if axes and is_whole and len(given["tensors"]) == len(op.inputs) else None


def _pooled(op: Op) -> tuple[int, ...]:
    return tuple(range(_rank(op) - int(op.name[-2]), _rank(op)))


@rule(
    "max_poolNd adaptive_max_poolNd adaptive_avg_poolNd",
    "input kernel_size stride padding dilation",
    free="kernel_size stride output_size",
)
def _pool(op: Op, given: Given) -> Meaning | None:
    return Mix(_pooled(op), maximum="max" in op.name)


@rule(
    "avg_poolNd",
    "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
    free="kernel_size stride",
)
def _average_pool(op: Op, given: Given) -> Meaning | None:
    if given.get("divisor_override"):
        return Mix(_pooled(op), uneven="has a divisor of its own")
    counts_padding = any(per_axis(given.get("padding", 0), 1)) and given.get("count_include_pad", True)
    return Mix(_pooled(op), uneven="counts its padding" if counts_padding else None)


@rule("mean sum amax", "input dim keepdim")
def _reduce(op: Op, given: Given) -> Meaning | None:
    axes = _axes(given.get("dim"), _rank(op))
    uneven = "is a sum" if op.name == "sum" else None
    return Mix(tuple(sorted(axes)), op.name == "amax", uneven, not given.get("keepdim")) if axes else None


@rule("interpolate", "input size scale_factor mode", free="size scale_factor")
def _resize(op: Op, given: Given) -> Meaning | None:
    return Mix(tuple(range(2, _rank(op))))


@rule("pad", "input pad mode value", free="pad")
def _pad(op: Op, given: Given) -> Meaning | None:
    zeros = given.get("mode", "constant") == "constant"
    if zeros and given.get("value"):
        return None
    pairs = list(zip(given["pad"][::2], given["pad"][1::2], strict=True))[::-1]
    if given["open"] or any(not isinstance(width, int) or width < 0 for width in given["pad"]):
        return Mix(tuple(range(_rank(op) - len(pairs), _rank(op))), uneven="pads with zeros" if zeros else None)
    return Pad(((0, 0),) * (_rank(op) - len(pairs)) + tuple(pairs), zeros)


@rule("permute", "input dims")
def _permute(op: Op, given: Given) -> Meaning | None:
    order = _axes(given.get("dims"), _rank(op))
    return Transpose(order) if order else None


@rule("transpose swapaxes swapdims", "input dim0 dim1")
def _transpose(op: Op, given: Given) -> Meaning | None:
    pair = _axes((given.get("dim0"), given.get("dim1")), _rank(op))
    swap = dict(zip(pair, pair[::-1], strict=True)) if pair else None
    return Transpose(tuple(swap.get(axis, axis) for axis in range(_rank(op)))) if swap else None


@rule("t T mT")
def _transpose_last(op: Op, given: Given) -> Meaning | None:
    return _transpose(op, {"dim0": -2, "dim1": -1}) if op.name == "mT" or _rank(op) == 2 else None


@rule("unflatten", "input dim sizes")
def _unflatten(op: Op, given: Given) -> Meaning | None:
    axes = _axes(given.get("dim"), _rank(op))
    return Reshaping(axes) if axes else None


@rule("flatten", "input start_dim end_dim")
def _flatten(op: Op, given: Given) -> Meaning | None:
    ends = _axes((given.get("start_dim", 0), given.get("end_dim", -1)), _rank(op))
    return Reshaping(tuple(range(ends[0], ends[1] + 1))) if ends else None


@rule("squeeze unsqueeze", "input dim")
def _squeeze(op: Op, given: Given) -> Meaning | None:
    axes = _axes(given.get("dim"), _rank(op) + (op.name == "unsqueeze"))
    return Reshaping(axes) if axes and abs(len(op.outputs[0].shape) - _rank(op)) == len(axes) else None


@rule("view reshape view_as reshape_as", "input shape", free="shape")
def _reshape(op: Op, given: Given) -> Meaning | None:
    return Reshaping()


@rule("split chunk", "input parts dim")
def _split(op: Op, given: Given) -> Meaning | None:
    axes = _axes(given.get("dim", 0), _rank(op))
    return Split(*axes) if axes else None


@rule("getitem", "input index")
def _index(op: Op, given: Given) -> Meaning | None:
    index: Sequence[Any] = given["index"] if isinstance(given["index"], tuple) else (given["index"],)
    if not all(item is None or item is ... or type(item) in (int, slice) for item in index):
        return None
    skipped = [slice(None)] * (_rank(op) - sum(item is not None and item is not ... for item in index))
    items = [part for item in index for part in (skipped if item is ... else [item])]
    picks = {axis: item for axis, item in enumerate(items) if item != slice(None)}
    if all(isinstance(item, slice) for item in picks.values()):
        return Select(picks)
    if all(item is None for item in picks.values()):
        return Reshaping(tuple(picks))
    return Mix(tuple(picks), drops_axes=True) if all(isinstance(item, int) for item in picks.values()) else None
