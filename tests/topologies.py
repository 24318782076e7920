"""One table of topologies, built through every adapter.

A topology is a function of a `Builder`. Each adapter's tests implement the builder with the real framework, in its
usual layout, with seeded random weights and the statistics of `random_statistics`. They call `check`, then save the
result, reload it without bnfold, and compare it with the original in the real runtime.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

import bnfold


class Builder(Protocol):
    """Tensors are the framework's own. A layer made twice under one `name` is one layer, called twice."""

    def input(self, channels, spatial=(8, 8)):
        """The one input, with a dynamic batch; `spatial` has 0 to 3 sizes."""

    def conv(self, x, channels, kernel=3, *, stride=1, dilation=1, groups=1, pad=False, bias=True, name=None):
        """`kernel` is a size or a tuple of them. `pad` adds `dilation * (kernel // 2)` zeros on both sides."""

    def deconv(self, x, channels, kernel=3, *, stride=2, bias=True):
        """A transposed conv with no padding."""

    def dense(self, x, channels, *, bias=True, name=None):
        """On a tensor of rank 2."""

    def norm(self, x, *, epsilon=1e-3, signs="both", name=None):
        """A native batch norm over the channels."""

    def hand_norm(self, x):
        """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, as arithmetic on constants."""

    def relu(self, x): ...
    def leaky(self, x): ...
    def sigmoid(self, x): ...
    def dropout(self, x): ...
    def add(self, *xs): ...

    def concat(self, *xs):
        """Along the channels."""

    def split(self, x):
        """The two halves of the channels."""

    def max_pool(self, x):
        """Size 2, stride 2."""

    def avg_pool(self, x):
        """Size 2, stride 2."""

    def global_pool(self, x):
        """The mean over space, of rank 2."""

    def upsample(self, x):
        """Nearest, by 2."""

    def pad(self, x, mode):
        """One on each spatial side; `mode` is "zeros" or "reflect"."""

    def swap(self, x):
        """Transpose height and width."""

    def flatten(self, x): ...


def random_statistics(rng, channels, signs="both"):
    """Mean, variance, gamma and beta in float32. Some variances are near epsilon, so a wrong one shows."""
    variance = np.exp(rng.uniform(np.log(2e-3), np.log(2), channels))
    gamma = rng.uniform(0.5, 1.5, channels) * np.sqrt(variance + 1e-3) ** 0.5
    if signs == "both":
        gamma[rng.permutation(channels)[: max(1, channels // 3)]] *= -1
    mean, beta = rng.normal(0, 0.5, (2, channels))
    return tuple(values.astype(np.float32) for values in (mean, variance, gamma, beta))


@dataclass(frozen=True)
class Topology:
    name: str
    build: Callable
    """Returns one output or a tuple of them."""
    kept: int
    """Batch norms left under `exhaustive`."""
    needs_clamp: bool
    """By default, then, it depends on the runtime whether they go."""
    because: str
    """Found in the reason of each that stays."""

    def __str__(self):
        return self.name


TOPOLOGIES = []


def topology(kept=0, because="", needs_clamp=False):
    def register(build):
        TOPOLOGIES.append(Topology(build.__name__, build, kept, needs_clamp, because))
        return build

    return register


def check(case, model, *examples, **options):
    """Fold a built topology, check what stays and why, and return the result."""
    folded, report = bnfold.fold(model, *examples, exhaustive=case.needs_clamp, **options)
    assert len(report.kept) == case.kept, str(report)
    assert report.removed or report.kept
    assert all(case.because in entry.reason for entry in report.kept), str(report)
    assert report.verification.ok
    return folded


@topology()
def conv_then_norm(b):
    return b.relu(b.norm(b.conv(b.input(3), 8, pad=True)))


@topology()
def conv_without_bias(b):
    return b.norm(b.conv(b.input(3), 8, stride=2, bias=False), epsilon=1e-5)


@topology()
def conv_1d_dilated(b):
    return b.norm(b.conv(b.input(4, (12,)), 6, dilation=2, pad=True))


@topology()
def conv_3d(b):
    return b.norm(b.conv(b.input(2, (4, 4, 4)), 4))


@topology()
def grouped_conv_between_norms(b):
    return b.norm(b.conv(b.norm(b.input(4)), 6, groups=2))


@topology()
def depthwise_with_multiplier_between_norms(b):
    return b.norm(b.conv(b.norm(b.input(4)), 8, groups=4, bias=False))


@topology()
def transposed_conv(b):
    return b.norm(b.deconv(b.input(4), 4, bias=False))


@topology()
def dense_between_norms(b):
    return b.norm(b.dense(b.norm(b.input(6, ())), 6, bias=False))


@topology()
def hand_built_after_conv(b):
    return b.relu(b.hand_norm(b.conv(b.input(3), 8)))


@topology()
def hand_built_before_dense(b):
    return b.dense(b.hand_norm(b.sigmoid(b.input(6, ()))), 4)


@topology()
def chain_of_norms(b):
    return b.norm(b.norm(b.norm(b.conv(b.input(3), 4)), epsilon=1e-5))


@topology(kept=1, because="input")
def chain_with_no_layer_becomes_one(b):
    return b.sigmoid(b.norm(b.norm(b.input(4))))


@topology()
def after_add(b):
    x = b.input(3)
    return b.sigmoid(b.norm(b.add(b.conv(x, 4, bias=False), b.conv(b.sigmoid(x), 4))))


@topology()
def after_concat(b):
    x = b.input(3)
    return b.sigmoid(b.norm(b.concat(b.conv(x, 2), b.conv(x, 5, bias=False))))


@topology()
def before_concat(b):
    x = b.sigmoid(b.input(3))
    return b.conv(b.concat(b.norm(x), x, b.norm(b.sigmoid(x))), 4)


@topology()
def after_split(b):
    left, right = b.split(b.conv(b.input(3), 8))
    return b.sigmoid(b.norm(left)), b.sigmoid(right)


@topology()
def before_split(b):
    left, right = b.split(b.norm(b.input(6)))
    return b.conv(left, 4), b.conv(right, 2, 1)


@topology()
def after_pool_dropout_and_transpose(b):
    return b.norm(b.swap(b.dropout(b.avg_pool(b.conv(b.input(3), 4, pad=True)))))


@topology()
def after_max_pool_with_positive_gammas(b):
    return b.norm(b.max_pool(b.conv(b.input(3), 4)), signs="positive")


@topology(kept=1, because="negative")
def after_max_pool_with_negative_gammas(b):
    return b.norm(b.max_pool(b.conv(b.input(3), 4)))


@topology()
def before_global_pool_and_dense(b):
    return b.dense(b.dropout(b.global_pool(b.norm(b.sigmoid(b.input(4))))), 3)


@topology()
def before_flatten_and_dense(b):
    return b.dense(b.flatten(b.norm(b.sigmoid(b.input(4, (3, 3))))), 3)


@topology()
def before_upsample_and_reflect_pad(b):
    return b.conv(b.pad(b.upsample(b.norm(b.input(3))), "reflect"), 4)


@topology(kept=1, because="pads with zeros")
def before_zero_pad(b):
    return b.conv(b.pad(b.norm(b.input(3)), "zeros"), 4)


@topology(kept=1, because="pads with zeros")
def before_padded_conv(b):
    return b.conv(b.norm(b.input(3)), 4, pad=True)


@topology(kept=1, because="transposed")
def before_transposed_conv(b):
    return b.deconv(b.norm(b.input(3)), 4)


@topology()
def other_reader_is_compensated(b):
    x = b.conv(b.input(3), 4)
    return b.sigmoid(b.norm(x)), b.conv(x, 5)


@topology(kept=1)
def other_reader_is_opaque(b):
    x = b.conv(b.input(3), 4)
    return b.norm(x), b.sigmoid(x)


@topology(kept=1)
def conv_output_is_returned(b):
    x = b.conv(b.input(3), 4)
    return b.norm(x), x


@topology()
def before_add_with_a_conv(b):
    x = b.sigmoid(b.input(4))
    return b.conv(b.add(b.norm(x), b.conv(b.sigmoid(x), 4, pad=True)), 3)


@topology()
def shared_conv_and_norm(b):
    x = b.input(3)
    return tuple(b.norm(b.conv(y, 4, name="conv"), name="norm") for y in (x, b.sigmoid(x)))


@topology()
def scale_goes_back_across_relu_and_shift_into_a_bias(b):
    x = b.input(3)
    y = b.norm(b.relu(b.conv(x, 4)), signs="positive")
    return b.sigmoid(b.add(y, b.conv(b.sigmoid(x), 4)))


@topology()
def across_leaky_relu_and_max_pool(b):
    x = b.conv(b.input(3), 4)
    y = b.conv(b.max_pool(b.leaky(b.norm(x, signs="positive"))), 4, pad=True)
    return y, b.conv(x, 2, 1)


def _residual_stream(b, signs):
    x = b.conv(b.input(3), 4, pad=True)
    for _ in range(3):
        y = b.conv(b.relu(b.norm(x, signs=signs)), 6, pad=True, bias=False)
        x = b.add(x, b.conv(b.relu(b.norm(y, signs=signs)), 4, pad=True, bias=False))
    return b.dense(b.global_pool(b.relu(b.norm(x, signs=signs))), 3)


@topology()
def residual_stream(b):
    return _residual_stream(b, "positive")


@topology(needs_clamp=True)
def residual_stream_with_negative_gammas(b):
    return _residual_stream(b, "both")


@topology(needs_clamp=True)
def dense_block(b):
    x = b.sigmoid(b.input(4))
    for _ in range(3):
        x = b.concat(x, b.conv(b.relu(b.norm(x)), 2, 1, bias=False))
    return x


@topology(needs_clamp=True)
def conv_relu_norm_padded_conv(b):
    return b.conv(b.max_pool(b.norm(b.relu(b.conv(b.input(3), 4, pad=True)))), 4, pad=True)


@topology()
def parallel_branches(b):
    x = b.sigmoid(b.input(4))
    convs = [b.norm(b.conv(x, 4, kernel, pad=True, bias=False)) for kernel in (1, 3, (1, 3), 3)]
    return b.relu(b.add(b.norm(x), *convs))


@topology()
def parallel_strided_depthwise_branches(b):
    x = b.input(4)
    return b.add(*(b.norm(b.conv(x, 4, kernel, stride=2, groups=4, pad=True)) for kernel in (5, 3, 1)))
