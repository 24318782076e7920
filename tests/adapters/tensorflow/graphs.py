"""Building TensorFlow graphs for tests, and running them in stock TensorFlow."""

from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

import bnfold
from tests.topologies import random_statistics

v1 = tf.compat.v1
TF1 = Path(__file__).parents[2] / "data" / "tf1"


class Builder:
    """The topology table's builder. Use it inside `tf.Graph().as_default()`."""

    def __init__(self, channels_first=False, weight=tf.constant, dtype=np.float32):
        self.channels_first, self.dtype = channels_first, dtype
        self.rng = np.random.default_rng(0)
        self._weight = weight
        self._shared = {}

    def weight(self, *shape):
        return self._weight(self.rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(self.dtype))

    def statistics(self, channels, signs="both", dtype=None):
        return [self._weight(part.astype(dtype or self.dtype)) for part in random_statistics(self.rng, channels, signs)]

    def _once(self, name, make):
        if name is None or name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def _axis(self, x):
        return 1 if self.channels_first else len(x.shape) - 1

    def _space(self, x):
        return [axis for axis in range(1, len(x.shape)) if axis != self._axis(x)]

    def _format(self, x):
        space = "DHW"[5 - len(x.shape) :]
        return f"NC{space}" if self.channels_first else f"N{space}C"

    def _channels(self, x):
        return x.shape[self._axis(x)]

    def _bias(self, x, bias):
        return tf.nn.bias_add(x, bias, "NCHW" if self.channels_first and len(x.shape) > 2 else "NHWC")

    def input(self, channels, spatial=(8, 8)):
        return v1.placeholder(
            self.dtype, (None, channels, *spatial) if self.channels_first else (None, *spatial, channels), "x"
        )

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, bias=True, name=None):
        taps = (kernel,) * (len(x.shape) - 2) if isinstance(kernel, int) else kernel
        inputs = self._channels(x)
        is_depthwise = 1 < groups == inputs
        shape = (inputs, channels // groups) if is_depthwise else (inputs // groups, channels)
        weights, offsets = self._once(name, lambda: (self.weight(*taps, *shape), self.weight(channels)))
        padding = "SAME" if pad else "VALID"
        if pad and stride > 1:
            padding = [[0, 0]] * len(x.shape)
            for axis, size in zip(self._space(x), taps, strict=True):
                padding[axis] = [size // 2] * 2
            if is_depthwise and bias:  # Stock TensorFlow aborts on one that pads itself and has a bias.
                x, padding = tf.pad(x, padding), "VALID"
        strides = [stride if axis in self._space(x) else 1 for axis in range(len(x.shape))]
        if is_depthwise:
            y = tf.nn.depthwise_conv2d(x, weights, strides, padding, self._format(x))
        elif len(x.shape) == 4:
            y = tf.nn.conv2d(x, weights, strides, padding, self._format(x), dilation)
        else:
            y = tf.nn.convolution(x, weights, stride, padding, self._format(x), dilation)
        return self._bias(y, offsets) if bias else y

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        sizes = [tf.shape(x)[0], *((size - 1) * stride + kernel for size in x.shape[1:])]
        sizes[self._axis(x)] = channels
        weights = self.weight(kernel, kernel, channels, self._channels(x))
        y = tf.nn.conv2d_transpose(x, weights, tf.stack(sizes), stride, "VALID", self._format(x))
        return self._bias(y, self.weight(channels)) if bias else y

    def dense(self, x, channels, *, bias=True, name=None):
        weights, offsets = self._once(name, lambda: (self.weight(x.shape[-1], channels), self.weight(channels)))
        return x @ weights + offsets if bias else x @ weights

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None):
        is_fused = len(x.shape) == 4
        dtype = np.float32 if is_fused else None
        mean, variance, gamma, beta = self._once(name, lambda: self.statistics(self._channels(x), signs, dtype))
        if is_fused:
            return v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, epsilon, self._format(x), False)[0]
        mean, variance, gamma, beta = (self._aligned(x, part) for part in (mean, variance, gamma, beta))
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)

    def _aligned(self, x, vector):
        return tf.reshape(vector, [-1] + [1] * (len(x.shape) - 2)) if self.channels_first else vector

    def hand_norm(self, x):
        mean, variance, gamma, beta = (self._aligned(x, part) for part in self.statistics(self._channels(x)))
        return (x - mean) / tf.sqrt(variance + 1e-3) * gamma + beta

    def relu(self, x):
        return tf.nn.relu(x)

    def leaky(self, x):
        return tf.nn.leaky_relu(x)

    def sigmoid(self, x):
        return tf.sigmoid(x)

    def dropout(self, x):
        return tf.nn.dropout(x, v1.placeholder_with_default(np.zeros((), self.dtype), ()))

    def add(self, *xs):
        return xs[0] + xs[1] if len(xs) == 2 else tf.add_n(xs)

    def concat(self, *xs):
        return tf.concat(xs, self._axis(xs[0]))

    def split(self, x):
        return tf.split(x, 2, self._axis(x))

    def max_pool(self, x):
        return tf.nn.max_pool2d(x, 2, 2, "VALID", self._format(x))

    def avg_pool(self, x):
        return tf.nn.avg_pool2d(x, 2, 2, "VALID", self._format(x))

    def global_pool(self, x):
        return tf.reduce_mean(x, self._space(x))

    def upsample(self, x):
        x = tf.transpose(x, (0, 2, 3, 1)) if self.channels_first else x
        y = tf.image.resize(x, (2 * x.shape[1], 2 * x.shape[2]), "nearest")
        return tf.transpose(y, (0, 3, 1, 2)) if self.channels_first else y

    def pad(self, x, mode):
        widths = [[int(axis in self._space(x))] * 2 for axis in range(len(x.shape))]
        return tf.pad(x, widths, "CONSTANT" if mode == "zeros" else "REFLECT")

    def swap(self, x):
        return tf.transpose(x, (0, 1, 3, 2) if self.channels_first else (0, 2, 1, 3))

    def flatten(self, x):
        return tf.reshape(x, [tf.shape(x)[0], np.prod(x.shape[1:])])


def build(body, **options):
    """The GraphDef of `body(builder)`, whose results are named y0, y1 and so on."""
    with tf.Graph().as_default() as graph:
        results = body(Builder(**options))
        for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            tf.identity(result, f"y{index}")
    return graph.as_graph_def()


def outputs_of(graph_def):
    return [node.name for node in graph_def.node if node.name[0] == "y" and node.name[1:].isdigit()]


def noise_for(graph_def, size=3):
    rng = np.random.default_rng(5)
    return {
        node.name: rng.normal(size=[size if dim.size < 0 else dim.size for dim in node.attr["shape"].shape.dim])
        for node in graph_def.node
        if node.op == "Placeholder" and node.attr["shape"].shape.dim
    }


def run(graph_def, outputs, feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": value for name, value in feeds.items()})


def assert_close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def assert_same(original, folded, pinned=(), free=(), tolerance=1e-5):
    """Both graphs get the feeds in `free`; only the original gets those in `pinned`."""
    feeds, outputs = noise_for(original) | dict(free), outputs_of(original)
    assert_close(run(folded, outputs, feeds), run(original, outputs, feeds | dict(pinned)), tolerance)


def fold(body, *, removed=1, kept=0, **options):
    """Build and fold a graph, count its batch norms, and compare the two in stock TensorFlow."""
    original = build(body)
    folded, report = bnfold.fold(original, **options)
    assert (len(report.removed), len(report.kept)) == (removed, kept), str(report)
    assert_same(original, folded)
    return folded, report


def kinds(graph_def):
    return Counter(node.op for node in graph_def.node)


def placeholders(graph_def):
    return [node.name for node in graph_def.node if node.op.startswith("Placeholder")]
