"""A small NumPy interpreter for the planner's graph, and a builder of such graphs, channels first."""

import itertools

import numpy as np

from bnfold import graph as g
from bnfold.plan import plan
from tests.topologies import random_statistics

RELU = g.Clamp.between(0, np.inf)


def run(graph, feeds, edits=None, dtype=np.float64):
    """Every tensor's value. Each op computes in float64, on weights and inputs rounded to `dtype`."""
    edits = edits or g.Edits()

    def rounded(array):
        return np.asarray(array).astype(dtype).astype(np.float64)

    values = {tensor: rounded(value) for tensor, value in feeds.items()}
    for node in graph.nodes:
        if node not in edits.dropped:
            inputs = [values[node.inputs[i]] for i in edits.terms.get(node, range(len(node.inputs)))]
            values[node.output] = rounded(_evaluate(node, inputs, edits, rounded))
    return values


def _evaluate(node, inputs, edits, rounded):
    x, op = inputs[0], edits.clamps.get(node, node.op)
    if node in edits.bypassed:
        return x
    if node in edits.terms:
        return sum(inputs)
    match op:
        case g.Linear():
            new = edits.weights.get(node, g.NewWeights(None, None))
            bias = op.bias if new.bias is None else rounded(new.bias)
            y = node.source(x, (new.kernel or op.kernel.load)().astype(np.float64))
            return y if bias is None else y + _along(bias, op.out_axes[0], y.ndim)
        case g.Affine(statistics=None):
            return op.scale * x + op.shift
        case g.Affine():
            s = edits.statistics.get(node, op.statistics)
            mean, variance, gamma, beta = (_along(rounded(v), 1, x.ndim) for v in (s.mean, s.variance, s.gamma, s.beta))
            return (x - mean) / np.sqrt(variance + s.epsilon) * gamma + beta
        case g.Clamp():
            return np.minimum(np.maximum(x, rounded(op.low)), rounded(op.high))
        case g.Sum():
            return sum(weight * term for weight, term in zip(op.weights, inputs, strict=True))
    return node.source(*inputs)


def _along(vector, axis, rank):
    return vector.reshape(-1, *[1] * (rank - axis - 1))


def _convolve(x, kernel, window):
    x = np.pad(x, ((0, 0), (0, 0), *window.pads))
    x = x.reshape(len(x), len(kernel), -1, *x.shape[2:])
    total = 0
    for tap in itertools.product(*map(range, kernel.shape[3:])):
        parts = zip(tap, kernel.shape[3:], x.shape[3:], window.strides, window.dilations, strict=True)
        view = tuple(slice(i * d, n - (k - 1 - i) * d, s) for i, k, n, s, d in parts)
        total = total + np.einsum("ngi...,goi->ngo...", x[(..., *view)], kernel[(..., *tap)])
    return total.reshape(len(x), -1, *total.shape[3:])


def _convolve_transposed(x, kernel, stride):
    spread = np.zeros((*x.shape[:2], *((size - 1) * stride + 1 for size in x.shape[2:])))
    spread[(..., *[slice(None, None, stride)] * (x.ndim - 2))] = x
    ones = (1,) * (x.ndim - 2)
    return _convolve(spread, kernel, g.Window(ones, ones, tuple((k - 1, k - 1) for k in kernel.shape[3:])))


def _pool(x, reduce):
    for axis in range(2, x.ndim):
        even = x.shape[axis] // 2 * 2
        x = reduce([x.take(range(start, even, 2), axis) for start in (0, 1)], axis=0)
    return x


class NumpyBuilder:
    """Implements `tests.topologies.Builder`, and more ops for the planner's own tests."""

    def __init__(self, seed=0, dtype=np.float64, costs=None):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.graph = g.Graph(costs or g.Costs())
        self.feeds = {}
        self.examples = {}
        self._named = {}

    def finish(self, outputs):
        self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for tensor in self.outputs:
            tensor.pinned = g.Refusal(f"{tensor.name} is an output of the model")
        return self.graph

    def node(self, kind, op, inputs, function=None, name=None, **options):
        name = name or f"{kind}{len(self.graph.nodes)}"
        output = g.Tensor(f"{name}:{len(self.graph.nodes)}", None, self.dtype)
        node = self.graph.add(name, kind, op, inputs, [output], source=function, **options)
        value = _evaluate(node, [self.examples[tensor] for tensor in inputs], g.Edits(), np.asarray)
        self.examples[output], output.shape = value, ("n", *value.shape[1:])
        return output

    def _stored(self, array):
        return np.asarray(array).astype(self.dtype).astype(np.float64)

    def _once(self, name, make):
        return make() if name is None else self._named.setdefault(name, make())

    def input(self, channels, spatial=(8, 8)):
        tensor = g.Tensor("input", ("n", channels, *spatial), self.dtype)
        self.feeds[tensor] = self.examples[tensor] = self.rng.standard_normal((2, channels, *spatial))
        return tensor

    def linear(self, x, shape, function, *, bias=True, name=None, axis=1, node=None, **traits):
        def make():
            kernel = (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[2:]))).astype(self.dtype)
            offsets = self._stored(self.rng.normal(0, 0.3, shape[0] * shape[1])) if bias else None
            return g.Kernel(object(), shape, self.dtype, lambda: kernel), offsets

        op = g.Linear(*self._once(name, make), (axis,), (axis,), **traits)
        return self.node("conv", op, [x], function, name, **(node or {}))

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, **options):
        rank = len(x.shape) - 2
        taps = kernel if isinstance(kernel, tuple) else (kernel,) * rank
        pads = tuple((dilation * (size // 2) * pad,) * 2 for size in taps) if isinstance(pad, bool) else pad
        window = g.Window((stride,) * rank, (dilation,) * rank, pads)
        shape = (groups, channels // groups, x.shape[1] // groups, *taps)
        border = "pads with zeros" if np.any(pads) else None
        return self.linear(x, shape, lambda x, k: _convolve(x, k, window), window=window, border=border, **options)

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        shape = (1, channels, x.shape[1], *[kernel] * (len(x.shape) - 2))
        return self.linear(x, shape, lambda x, k: _convolve_transposed(x, k, stride), bias=bias, border="is transposed")

    def dense(self, x, channels, **options):
        """Over the last axis."""
        return self.linear(x, (1, channels, x.shape[-1]), lambda x, k: x @ k[0].T, axis=len(x.shape) - 1, **options)

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None, node=None, **given):
        def make():
            drawn = random_statistics(self.rng, x.shape[1], signs)
            parts = dict(zip(("mean", "variance", "gamma", "beta"), drawn, strict=True)) | given
            return g.Statistics(**{key: self._stored(value) for key, value in parts.items()}, epsilon=epsilon)

        op = g.Affine.from_statistics(self._once(name, make), 1, len(x.shape))
        return self.node("norm", op, [x], name=name, **(node or {}))

    def affine(self, x, scale=1.0, shift=0.0, role=g.Role.ARITHMETIC, name=None):
        return self.node("affine", g.Affine(self._stored(scale), self._stored(shift), role), [x], name=name)

    def channelwise(self, x, values):
        return _along(np.asarray(values, np.float64), 1, len(x.shape))

    def hand_norm(self, x):
        mean, variance, gamma, beta = (self.channelwise(x, part) for part in random_statistics(self.rng, x.shape[1]))
        scope = f"hand{len(self.graph.nodes)}"
        x = self.affine(x, shift=-mean, name=f"{scope}/sub")
        x = self.affine(x, scale=1 / np.sqrt(variance + 1e-3), name=f"{scope}/div")
        return self.affine(self.affine(x, scale=gamma, name=f"{scope}/mul"), shift=beta, name=f"{scope}/add")

    def relu(self, x, **options):
        return self.node("relu", RELU, [x], **options)

    def relu6(self, x):
        return self.node("relu6", g.Clamp.between(0, 6), [x])

    def leaky(self, x):
        return self.node("leaky", g.Leaky(np.array(0.25)), [x], lambda x: np.where(x > 0, x, 0.25 * x))

    def sigmoid(self, x):
        return self.node("sigmoid", g.Opaque(), [x], lambda x: (1 + np.tanh(x / 2)) / 2)

    def dropout(self, x):
        return self.node("dropout", g.Identity(), [x], lambda x: x)

    def add(self, *xs, weights=None):
        return self.node("add", g.Sum(weights or (1.0,) * len(xs)), xs)

    def concat(self, *xs, axis=1):
        return self.node("concat", g.Concat(axis), xs, lambda *xs: np.concatenate(xs, axis))

    def select(self, x, axis, pick):
        return self.node("slice", g.Select({axis: pick}), [x], lambda x: x[(slice(None),) * axis + (pick,)])

    def split(self, x):
        half = x.shape[1] // 2
        return self.select(x, 1, slice(half)), self.select(x, 1, slice(half, None))

    def _space(self, x):
        return tuple(range(2, len(x.shape)))

    def max_pool(self, x):
        return self.node("max_pool", g.Mix(self._space(x), maximum=True), [x], lambda x: _pool(x, np.max))

    def avg_pool(self, x):
        return self.node("avg_pool", g.Mix(self._space(x)), [x], lambda x: _pool(x, np.mean))

    def sum_pool(self, x):
        return self.node("sum_pool", g.Mix(self._space(x), uneven="is a sum"), [x], lambda x: _pool(x, np.sum))

    def global_pool(self, x, axes=None):
        axes = axes or self._space(x)
        return self.node("mean", g.Mix(axes, drops_axes=True), [x], lambda x: x.mean(axes))

    def upsample(self, x):
        return self.node("upsample", g.Mix((2, 3)), [x], lambda x: x.repeat(2, 2).repeat(2, 3))

    def pad(self, x, mode, widths=None):
        widths = widths or ((0, 0), (0, 0), *[(1, 1)] * (len(x.shape) - 2))
        how = "constant" if mode == "zeros" else mode
        return self.node("pad", g.Pad(widths, mode == "zeros"), [x], lambda x: np.pad(x, widths, how))

    def transpose(self, x, order):
        return self.node("transpose", g.Transpose(order), [x], lambda x: x.transpose(order))

    def swap(self, x):
        return self.transpose(x, (0, 1, 3, 2))

    def reshape(self, x, *sizes):
        return self.node("reshape", g.Reshape(x.shape, ("n", *sizes)), [x], lambda x: x.reshape(-1, *sizes))

    def flatten(self, x):
        return self.reshape(x, int(np.prod(x.shape[1:])))

    def shuffle(self, x):
        _, channels, *space = x.shape
        return self.reshape(self.transpose(self.reshape(x, 2, channels // 2, *space), (0, 2, 1, 3, 4)), *x.shape[1:])


def error(builder, planned, dtype=np.float64):
    """The worst relative error, against exact arithmetic, over the outputs and each region's checks."""
    exact = run(builder.graph, {tensor: value.astype(dtype) for tensor, value in builder.feeds.items()})
    with np.errstate(all="ignore"):
        found = run(builder.graph, builder.feeds, planned and planned.edits, dtype)
    checks = (
        [tensor for region in planned.regions for tensor in region.checks] if planned and dtype == np.float64 else []
    )
    errors = [
        np.abs(found[t] - exact[t]).max() / max(np.abs(exact[t]).max(), 1e-3) for t in (*builder.outputs, *checks)
    ]
    return np.max(errors)


def exact_plan(builder, outputs, **options):
    """Plan, and check in the builder's dtype that the function is unchanged."""
    planned = plan(builder.finish(outputs), **options)
    bound = 1e-11 if builder.dtype == np.float64 else 16 * np.finfo(builder.dtype).eps
    assert error(builder, planned, builder.dtype.type) < bound
    return planned


def reasons(planned):
    return " | ".join(stay.refusal.reason for stay in planned.stays)
