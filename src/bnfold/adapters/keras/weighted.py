"""Layers with a kernel, as linear ops, and how each stores new weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import keras
import numpy as np

from bnfold.adapters.keras.calls import Call
from bnfold.adapters.keras.copying import Change, Copier
from bnfold.adapters.keras.custom import kind_of
from bnfold.adapters.keras.library import Keras2, Library, dtype_of
from bnfold.adapters.keras.stages import Stage, activation_op, constant, in_numpy
from bnfold.graph import Array, Identity, Kernel, Linear, NewBias, NewWeights, Window


@dataclass(frozen=True)
class _View:
    """A stored kernel, reshaped to `split`, transposed by `order` and reshaped to `shape`, is the planner's view."""

    variable: Any
    split: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def grouped(cls, variable: Any, groups: int = 1, *, depthwise: bool = False, transposed: bool = False) -> _View:
        """Keras stores `(*taps, in, out)`; depthwise, `(*taps, groups, out)`; transposed, `(*taps, out, in)`."""
        *taps, rows, columns = (int(size) for size in variable.shape)
        split = (*taps, 1, rows, columns) if depthwise else (*taps, rows, groups, columns // groups)
        n = len(taps)
        order = (n + 1, n, n + 2, *range(n)) if transposed else (n + 1, n + 2, n, *range(n))
        return cls(variable, split, order, tuple(split[axis] for axis in order))

    def kernel(self, library: Library) -> Kernel:
        def load() -> Array:
            return library.to_numpy(self.variable).reshape(self.split).transpose(self.order).reshape(self.shape)

        return Kernel((id(self.variable), self.split, self.order), self.shape, np.dtype(dtype_of(self.variable)), load)

    def stored(self, kernel: Array) -> Array:
        apart = kernel.reshape([self.split[axis] for axis in self.order])
        return apart.transpose(np.argsort(self.order)).reshape(tuple(self.variable.shape))


def _kernel_variable(layer: Any) -> Any:
    # Keras 3's `kernel` is a property over `_kernel`; tf_keras has its own name for a depthwise one.
    return next(vars(layer)[name] for name in ("_kernel", "depthwise_kernel", "kernel") if name in vars(layer))


def _linear(
    library: Library,
    view: _View,
    holder: Any,
    in_axes: tuple[int, ...],
    out_axes: tuple[int, ...],
    **details: Any,
) -> Stage:
    """`holder` is the layer with the bias, if this op can have one."""
    bias = getattr(holder, "bias", None)
    # A GRU that resets after its product has a second row of biases, for the recurrent side.
    rows = (2,) if getattr(holder, "reset_after", False) else ()
    old = np.zeros((*rows, view.shape[0] * view.shape[1])) if bias is None else constant(library, bias)

    def store(new: NewWeights, change: Change) -> None:
        if new.kernel:
            change.values[id(view.variable)] = view.stored(new.kernel())
        if new.bias is None:
            return
        value = (np.stack([new.bias, old[1]]) if rows else new.bias).astype(dtype_of(view.variable))
        if bias is None:
            change.settings.setdefault(id(holder), {})["use_bias"] = True
            change.biases[id(holder)] = (view.variable, value)
        else:
            change.values[id(bias)] = value

    op = Linear(view.kernel(library), None if bias is None else old[0] if rows else old, in_axes, out_axes, **details)
    return Stage(op, "linear", store=store)


def without_activation(library: Library, layer: Any, change: Change) -> Change:
    change.settings.setdefault(id(layer), {})["activation"] = library.api.activations.linear
    return change


def _activated(library: Library, layer: Any, stage: Stage) -> list[Stage]:
    op = activation_op(layer.activation)
    if isinstance(op, Identity):
        return [stage]

    @cache
    def bare() -> Any:
        copier = Copier(library, change=without_activation(library, layer, Change()))
        copier.copies.update({id(variable): variable for variable in layer.weights})
        return copier.layer(layer)

    kind = getattr(layer.activation, "__name__", type(layer.activation).__name__)
    return [replace(stage, run=lambda x: bare()(x)), Stage(op, "activation", layer.activation, kind=kind)]


def channel_axis(layer: Any, rank: int) -> int:
    return 1 if layer.data_format == "channels_first" else rank - 1


def spatial_axes(layer: Any, rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, rank) if axis != channel_axis(layer, rank))


def _border(layer: Any) -> str | None:
    return "pads with zeros" if layer.padding != "valid" and max(layer.kernel_size) > 1 else None


def _window(call: Call) -> Window | None:
    layer, source = call.layer, call.inputs[0]
    count = len(layer.kernel_size)
    strides, dilations, pads = tuple(layer.strides)[-count:], tuple(layer.dilation_rate)[-count:], []
    for axis, taps, stride, dilation in zip(
        spatial_axes(layer, source.rank), layer.kernel_size, strides, dilations, strict=True
    ):
        reach, size = (taps - 1) * dilation, source.sizes[axis]
        if layer.padding == "valid" or reach == 0:
            pads.append((0, 0))
        elif layer.padding == "causal":
            pads.append((reach, 0))
        elif layer.padding == "same" and (size or stride == 1):
            total = max(reach - ((size or 1) - 1) % stride, 0)
            pads.append((total // 2, total - total // 2))
        else:
            return None
    return Window(strides, dilations, tuple(pads))


def conv(library: Library, call: Call) -> list[Stage]:
    layer, rank, kind = call.layer, call.inputs[0].rank, kind_of(call.layer)
    if rank != len(layer.kernel_size) + 2:
        return []
    axes, variable = (channel_axis(layer, rank),), _kernel_variable(layer)
    if kind.startswith("Separable"):
        return _separable(library, call, axes)
    if kind.endswith("Transpose"):
        stage = _linear(library, _View.grouped(variable, transposed=True), layer, axes, axes, border="is transposed")
    else:
        view = _View.grouped(variable, getattr(layer, "groups", 1), depthwise=kind.startswith("Depthwise"))
        stage = _linear(library, view, layer, axes, axes, border=_border(layer), window=_window(call))
    return _activated(library, layer, stage)


def _separable(library: Library, call: Call, axes: tuple[int]) -> list[Stage]:
    layer, (axis,) = call.layer, axes
    if layer.padding == "causal":
        return []
    view = _View.grouped(layer.depthwise_kernel, depthwise=True)
    depthwise = _linear(library, view, None, axes, axes, border=_border(layer), new_bias=NewBias.IMPOSSIBLE)
    pointwise = _linear(library, _View.grouped(layer.pointwise_kernel), layer, axes, axes)

    def slide(x: Array) -> Array:
        kernel = library.to_numpy(layer.depthwise_kernel).astype(x.dtype)
        options = (layer.strides, layer.padding, layer.data_format, layer.dilation_rate)
        return np.asarray(keras.ops.convert_to_numpy(keras.ops.depthwise_conv(x, kernel, *options)))

    sizes = call.outputs[0].sizes
    between = (*sizes[:axis], view.shape[0] * view.shape[1], *sizes[axis + 1 :])
    mix, *activation = _activated(library, layer, pointwise)
    return [
        replace(depthwise, role="depthwise", run=in_numpy(library, slide), shape=between),
        replace(mix, run=_product(library, pointwise)),
        *activation,
    ]


def _product(library: Library, stage: Stage) -> Callable[[Any], Any]:
    """Runs a matrix product that Keras computes only inside a layer."""
    op = stage.op
    assert isinstance(op, Linear)

    def multiply(x: Array) -> Array:
        kernel = op.kernel.load().reshape(op.kernel.shape[1:3])
        result = np.moveaxis(x, op.in_axes[0], -1) @ kernel.T + (0 if op.bias is None else op.bias)
        return np.asarray(np.moveaxis(result, -1, op.out_axes[0]).astype(x.dtype))

    return in_numpy(library, multiply)


def dense(library: Library, call: Call) -> list[Stage]:
    axes = (call.inputs[0].rank - 1,)
    stage = _linear(library, _View.grouped(_kernel_variable(call.layer)), call.layer, axes, axes)
    return _activated(library, call.layer, stage)


def einsum_dense(library: Library, call: Call) -> list[Stage]:
    layer, variable = call.layer, _kernel_variable(call.layer)
    source, letters, result = layer.equation.replace("->", ",").split(",")
    source, result = (
        spec.replace("...", "." * (slot.rank - len(spec) + 3))
        for spec, slot in ((source, call.inputs[0]), (result, call.outputs[0]))
    )
    ins = [letter for letter in source if letter != "." and letter not in result]
    outs = [letter for letter in result if letter not in source]
    biased = set(layer.bias_axes or "")
    if not (ins and outs) or sorted(ins + outs) != sorted(set(letters)) or not biased <= set(outs):
        return []
    split = tuple(int(size) for size in variable.shape)
    sizes = dict(zip(letters, split, strict=True))
    shape: tuple[int, ...] = (1, *(math.prod(sizes[letter] for letter in side) for side in (outs, ins)))
    if [letter for letter in source if letter not in ins] != [letter for letter in result if letter not in outs]:
        shape += (1,)  # It also swaps other axes, so it is no plain product. With a tap and no window, it never merges.
    view = _View(variable, split, tuple(letters.index(letter) for letter in outs + ins), shape)
    bias_shape = tuple(sizes.get(letter, 1) for letter in result[result.index(outs[0]) :])

    def store(new: NewWeights, change: Change) -> None:
        if new.kernel:
            change.values[id(variable)] = view.stored(new.kernel())
        if new.bias is not None:
            value = new.bias.reshape(bias_shape).astype(dtype_of(variable))
            change.settings.setdefault(id(layer), {})["bias_axes"] = "".join(outs)
            if layer.bias is None:
                change.biases[id(layer)] = (variable, value)
            else:
                change.values[id(layer.bias)] = value

    bias = None if layer.bias is None else np.broadcast_to(constant(library, layer.bias), bias_shape).reshape(-1)
    op = Linear(view.kernel(library), bias, tuple(map(source.index, ins)), tuple(map(result.index, outs)))
    return _activated(library, layer, Stage(op, "linear", store=store))


def input_projections(library: Library, call: Call) -> list[Stage]:
    """The products with which a recurrent layer first reads its sequence: one for each direction."""
    layer, source = call.layer, call.inputs[0]
    directions = [layer.forward_layer, layer.backward_layer] if kind_of(layer) == "Bidirectional" else [layer]
    stages = []
    for index, direction in enumerate(directions):
        if kind_of(direction) not in ("LSTM", "GRU", "SimpleRNN", "RNN") or source.rank != 3:
            return []
        cell = direction.cell
        if kind_of(cell) not in ("LSTMCell", "GRUCell", "SimpleRNNCell") or (call.training and cell.dropout):
            return []
        # tf_keras saves a Bidirectional by the config that it was made from, which a new bias would not reach.
        new_bias = NewBias.IMPOSSIBLE if len(directions) > 1 and library.name == Keras2.name else NewBias.FREE
        stage = _linear(library, _View.grouped(cell.kernel), cell, (2,), (2,), new_bias=new_bias)
        shape = (*source.sizes[:2], int(cell.kernel.shape[1]))
        stages.append(replace(stage, role=f"input {index}", run=_product(library, stage), shape=shape))
    return stages
