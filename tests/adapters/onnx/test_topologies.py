import math
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import bnfold
from tests.adapters.onnx.building import Net, assert_same, assert_valid_like, count
from tests.topologies import TOPOLOGIES, check


@dataclass(frozen=True)
class Value:
    name: str
    channels: int
    spatial: tuple

    def like(self, name, **changes):
        return Value(name, changes.get("channels", self.channels), tuple(changes.get("spatial", self.spatial)))


class OnnxBuilder:
    def __init__(self, net):
        self.net, self.layers = net, {}

    def _weights(self, name, make):
        if name is None or name not in self.layers:
            self.layers[name] = [self.net.constant(array) for array in make()]
        return self.layers[name]

    def _unary(self, op, x, *inputs, **attributes):
        return x.like(self.net.op(op, x.name, *inputs, **attributes))

    def input(self, channels, spatial=(8, 8)):
        return Value(self.net.input("batch", channels, *spatial), channels, spatial)

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, bias=True, name=None):
        net, rank = self.net, len(x.spatial)
        taps = kernel if isinstance(kernel, tuple) else (kernel,) * rank
        pads = [dilation * (size // 2) * pad for size in taps]
        weights = self._weights(
            name, lambda: [net.random(channels, x.channels // groups, *taps), *[net.random(channels)] * bias]
        )
        y = net.op(
            "Conv", x.name, *weights, strides=[stride] * rank, dilations=[dilation] * rank, pads=pads * 2, group=groups
        )
        sizes = zip(x.spatial, pads, taps, strict=True)
        return x.like(
            y, channels=channels, spatial=[(n + 2 * p - dilation * (k - 1) - 1) // stride + 1 for n, p, k in sizes]
        )

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        net, rank = self.net, len(x.spatial)
        weights = [net.random(x.channels, channels, *[kernel] * rank), *[net.random(channels)] * bias]
        y = net.op("ConvTranspose", x.name, *weights, strides=[stride] * rank)
        return x.like(y, channels=channels, spatial=[(size - 1) * stride + kernel for size in x.spatial])

    def dense(self, x, channels, *, bias=True, name=None):
        net = self.net
        weights = self._weights(name, lambda: [net.random(x.channels, channels), *[net.random(channels)] * bias])
        return x.like(net.op("Gemm" if bias else "MatMul", x.name, *weights), channels=channels)

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None):
        statistics = self._weights(name, lambda: self.net.statistics(x.channels, signs))
        return self._unary("BatchNormalization", x, *statistics, epsilon=epsilon)

    def hand_norm(self, x):
        net = self.net
        gamma, beta, mean, variance = (v.reshape(-1, *[1] * len(x.spatial)) for v in net.statistics(x.channels))
        normalised = net.op("Div", net.op("Sub", x.name, mean), net.op("Sqrt", net.op("Add", variance, 1e-3)))
        return x.like(net.op("Add", net.op("Mul", gamma, normalised), beta))

    def relu(self, x):
        return self._unary("Relu", x)

    def leaky(self, x):
        return self._unary("LeakyRelu", x, alpha=0.2)

    def sigmoid(self, x):
        return self._unary("Sigmoid", x)

    def dropout(self, x):
        return self._unary("Dropout", x)

    def add(self, x, *others):
        return self._unary("Add" if len(others) == 1 else "Sum", x, *(other.name for other in others))

    def concat(self, *xs):
        return xs[0].like(self.net.op("Concat", *(x.name for x in xs), axis=1), channels=sum(x.channels for x in xs))

    def split(self, x):
        halves = self.net.op("Split", x.name, outputs=2, axis=1, **{"num_outputs": 2} if self.net.opset >= 18 else {})
        return [x.like(half, channels=x.channels // 2) for half in halves]

    def _pool(self, op, x):
        twos = [2] * len(x.spatial)
        return x.like(self.net.op(op, x.name, kernel_shape=twos, strides=twos), spatial=[n // 2 for n in x.spatial])

    def max_pool(self, x):
        return self._pool("MaxPool", x)

    def avg_pool(self, x):
        return self._pool("AveragePool", x)

    def global_pool(self, x):
        return x.like(self.net.op("Flatten", self.net.op("GlobalAveragePool", x.name)), spatial=())

    def upsample(self, x):
        scales = self.net.constant([1, 1, *[2] * len(x.spatial)], dtype=np.float32)
        y = (
            self.net.op("Upsample", x.name, scales)
            if self.net.opset < 10
            else self.net.op("Resize", x.name, "", scales)
        )
        return x.like(y, spatial=[2 * size for size in x.spatial])

    def pad(self, x, mode):
        pads, mode = [0, 0, *[1] * len(x.spatial)] * 2, mode.replace("zeros", "constant")
        inputs, attributes = ([], {"pads": pads}) if self.net.opset < 11 else ([pads], {})
        return x.like(self.net.op("Pad", x.name, *inputs, mode=mode, **attributes), spatial=[n + 2 for n in x.spatial])

    def swap(self, x):
        return x.like(self.net.op("Transpose", x.name, perm=[0, 1, 3, 2]), spatial=x.spatial[::-1])

    def flatten(self, x):
        return x.like(self.net.op("Reshape", x.name, [0, -1]), channels=x.channels * math.prod(x.spatial), spatial=())


def build(case, net):
    outputs = case.build(OnnxBuilder(net))
    return net.model(*(value.name for value in (outputs if isinstance(outputs, tuple) else [outputs])))


@pytest.mark.parametrize(("opset", "constants"), [(9, "nodes"), (13, "initializers"), (22, "initializers")])
@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds_and_reloads(case, opset, constants, tmp_path):
    model = build(case, Net(opset, constants=constants))
    bnfold.save(check(case, model), tmp_path / "folded.onnx")
    reloaded = onnx.load(tmp_path / "folded.onnx")
    assert count(reloaded) == case.kept
    assert_valid_like(model, reloaded)
    assert_same(model, reloaded)


@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds_in_float16(case):
    model = build(case, Net(dtype=np.float16))
    folded, report = bnfold.fold(model, exhaustive=True)
    assert count(folded) <= len(report.kept)
    assert_valid_like(model, folded)
    assert_same(model, folded, tolerance=1e-2)


@pytest.mark.parametrize("case", [case for case in TOPOLOGIES if case.needs_clamp], ids=str)
def test_clamps_are_made_only_on_request(case):
    model = build(case, Net())
    by_default, exhaustive = bnfold.fold(model)[0], bnfold.fold(model, exhaustive=True)[0]
    assert count(by_default, "Max") + count(by_default, "Min") == 0
    assert count(exhaustive, "Max") + count(exhaustive, "Min") > 0
