import io
import operator
from functools import reduce

import pytest
import torch
from torch import fx, nn

from tests.adapters.torch.parts import assert_same, norm
from tests.topologies import TOPOLOGIES, check


class HandNorm(nn.Module):
    def __init__(self, channels, rank):
        super().__init__()
        for name, values in norm(channels).state_dict().items():
            if values.ndim:
                self.register_buffer(name, values.reshape(-1, *[1] * (rank - 2)))

    def forward(self, x):
        return (x - self.running_mean) / torch.sqrt(self.running_var + 1e-3) * self.weight + self.bias


class Builder:
    """Generates a `forward` that calls layers and functions. A tensor is a node, with an example's value."""

    def __init__(self):
        self.graph, self.layers = fx.Graph(), {}

    def build(self, topology):
        self.graph.output(topology(self))
        return fx.GraphModule(self.layers, self.graph).eval()

    def _layer(self, x, layer, name=None):
        name = name or f"{type(layer).__name__.lower()}_{len(self.layers)}"
        node = self.graph.call_module(name, (x,))
        node.meta["value"] = self.layers.setdefault(name, layer).eval()(x.meta["value"].clone())
        return node

    def _function(self, function, *arguments):
        node = self.graph.call_function(function, arguments)
        node.meta["value"] = function(*fx.map_arg(arguments, lambda x: x.meta["value"]))
        return node

    def _kind(self, x, name):
        return getattr(nn, f"{name}{max(x.meta['value'].ndim - 2, 1)}d")

    def _channels(self, x):
        return x.meta["value"].shape[1]

    def input(self, channels, spatial=(8, 8)):
        node = self.graph.placeholder("x")
        node.meta["value"] = self.example = torch.randn(2, channels, *spatial)
        return node

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, bias=True, name=None):
        sizes = kernel if isinstance(kernel, tuple) else (kernel,) * (x.meta["value"].ndim - 2)
        padding = tuple(pad * dilation * (size // 2) for size in sizes)
        layer = self._kind(x, "Conv")(self._channels(x), channels, sizes, stride, padding, dilation, groups, bias)
        return self._layer(x, layer, name)

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        return self._layer(x, self._kind(x, "ConvTranspose")(self._channels(x), channels, kernel, stride, bias=bias))

    def dense(self, x, channels, *, bias=True, name=None):
        return self._layer(x, nn.Linear(self._channels(x), channels, bias), name)

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None):
        return self._layer(x, norm(self._channels(x), self._kind(x, "BatchNorm"), signs, eps=epsilon), name)

    def hand_norm(self, x):
        return self._layer(x, HandNorm(self._channels(x), x.meta["value"].ndim))

    def relu(self, x):
        return self._layer(x, nn.ReLU(inplace=True))

    def leaky(self, x):
        return self._function(nn.functional.leaky_relu, x, 0.2)

    def sigmoid(self, x):
        return self._function(torch.sigmoid, x)

    def dropout(self, x):
        return self._layer(x, nn.Dropout())

    def add(self, *xs):
        return reduce(lambda a, b: self._function(operator.add, a, b), xs)

    def concat(self, *xs):
        return self._function(torch.cat, list(xs), 1)

    def split(self, x):
        halves = self._function(torch.chunk, x, 2, 1)
        return [self._function(operator.getitem, halves, half) for half in (0, 1)]

    def max_pool(self, x):
        return self._layer(x, self._kind(x, "MaxPool")(2))

    def avg_pool(self, x):
        return self._layer(x, self._kind(x, "AvgPool")(2))

    def global_pool(self, x):
        return self._function(torch.mean, x, tuple(range(2, x.meta["value"].ndim)))

    def upsample(self, x):
        return self._layer(x, nn.Upsample(scale_factor=2))

    def pad(self, x, mode):
        return self._function(nn.functional.pad, x, (1, 1, 1, 1), "constant" if mode == "zeros" else mode)

    def swap(self, x):
        return self._function(torch.transpose, x, 2, 3)

    def flatten(self, x):
        return self._layer(x, nn.Flatten())


@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds_and_reloads_as_stock_ops(case):
    builder = Builder()
    model = builder.build(case.build)
    folded = check(case, model, builder.example)
    file = io.BytesIO()
    torch.export.save(torch.export.export(folded, (builder.example,)), file)
    file.seek(0)
    other = torch.randn_like(builder.example)
    assert_same(model(other), torch.export.load(file).module()(other))
