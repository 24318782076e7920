"""Very deep, narrow models in each framework. Small kernels and gammas keep their values in range."""

import sys
from types import SimpleNamespace

import numpy as np

from benchmarks.growth import CHANNELS

rng = np.random.default_rng(0)


def kernel(channels):
    return (rng.normal(0, 0.03, (CHANNELS, channels)) / np.sqrt(channels)).astype(np.float32)


def statistics(channels):
    """Gamma, beta, mean and variance."""
    return [rng.uniform(*bounds, channels).astype(np.float32) for bounds in ((0.5, 1), (0, 1), (-0.1, 0.1), (1, 2))]


def in_onnx(shape):
    from tests.adapters.onnx.building import Net

    net, widths = Net(), {}

    def sized(name, channels):
        widths[name] = channels
        return name

    b = SimpleNamespace(
        conv=lambda x: sized(net.op("Conv", x, kernel(widths[x])[..., None, None]), CHANNELS),
        norm=lambda x: sized(net.op("BatchNormalization", x, *statistics(widths[x])), widths[x]),
        relu=lambda x: sized(net.op("Relu", x), widths[x]),
        add=lambda x, y: sized(net.op("Add", x, y), CHANNELS),
        concat=lambda xs: sized(net.op("Concat", *xs, axis=1), CHANNELS * len(xs)),
    )
    return (net.model(shape(b, sized(net.input(1, CHANNELS, 4, 4), CHANNELS))),)


def in_tensorflow(shape):
    import tensorflow as tf

    b = SimpleNamespace(
        conv=lambda x: tf.nn.conv2d(x, kernel(x.shape[-1]).T[None, None], 1, "VALID"),
        norm=lambda x: tf.compat.v1.nn.fused_batch_norm(x, *statistics(x.shape[-1]), is_training=False)[0],
        relu=tf.nn.relu,
        add=tf.add,
        concat=lambda xs: tf.concat(xs, -1),
    )
    with tf.Graph().as_default() as graph:
        shape(b, tf.compat.v1.placeholder(tf.float32, (1, 4, 4, CHANNELS)))
    return (graph.as_graph_def(),)


def in_keras(shape):
    import keras

    def with_weights(layer, x, weights):
        y = layer(x)
        layer.set_weights(weights)
        return y

    layers = keras.layers
    b = SimpleNamespace(
        conv=lambda x: with_weights(layers.Conv2D(CHANNELS, 1, use_bias=False), x, [kernel(x.shape[-1]).T[None, None]]),
        norm=lambda x: with_weights(layers.BatchNormalization(), x, statistics(x.shape[-1])),
        relu=lambda x: layers.ReLU()(x),
        add=lambda x, y: layers.Add()([x, y]),
        concat=lambda xs: layers.Concatenate()(xs),
    )
    x = keras.Input((4, 4, CHANNELS))
    sys.setrecursionlimit(100_000)  # Keras itself recurses along the graph.
    return (keras.Model(x, shape(b, x)),)


def in_pytorch(shape):
    """The shape is traced into the source of a `forward`, as a program that generates models would write it."""
    import torch

    model, lines, widths = torch.nn.Module(), [], {"x": CHANNELS}

    def emit(expression, channels):
        name = f"x{len(lines)}"
        lines.append(f"    {name} = {expression}")
        widths[name] = channels
        return name

    def call(layer, x, channels, weights=()):
        for tensor, value in zip(layer.state_dict().values(), weights, strict=False):
            tensor.copy_(torch.from_numpy(value).reshape(tensor.shape))
        model.add_module(f"layer{len(lines)}", layer)
        return emit(f"self.layer{len(lines)}({x})", channels)

    b = SimpleNamespace(
        conv=lambda x: call(torch.nn.Conv2d(widths[x], CHANNELS, 1, bias=False), x, CHANNELS, [kernel(widths[x])]),
        norm=lambda x: call(torch.nn.BatchNorm2d(widths[x]), x, widths[x], statistics(widths[x])),
        relu=lambda x: call(torch.nn.ReLU(), x, widths[x]),
        add=lambda x, y: emit(f"{x} + {y}", CHANNELS),
        concat=lambda xs: emit(f"torch.cat([{', '.join(xs)}], 1)", CHANNELS * len(xs)),
    )
    result, scope = shape(b, "x"), {"torch": torch}
    exec("\n".join(["def forward(self, x):", *lines, f"    return {result}"]), scope)
    model.__class__ = type("Generated", (torch.nn.Module,), {"forward": scope["forward"]})
    return model.eval(), torch.randn(1, CHANNELS, 4, 4)
