"""Seeded random graphs, rich in the shapes that the planner rewrites."""

import numpy as np

from bnfold.graph import Costs, NewBias, Refusal
from tests.plan.interpreter import NumpyBuilder


def random_graph(seed, dtype=np.float64):
    b = NumpyBuilder(seed, dtype, Costs(one_sided_clamp_pays=seed % 3 == 0))
    tensors = [b.input(4, (4, 4))]
    for _ in range(b.rng.integers(3, 16)):
        x = tensors[-1] if b.rng.random() < 0.75 else _pick(b, tensors)
        tensors.append(_pick(b, _STEPS)(b, x, tensors))
    ends = [tensor for tensor in tensors if not tensor.readers or b.rng.random() < 0.03]
    b.finish(tuple(_pick(b, _HEADS)(b, tensor) for tensor in ends))
    return b


def _pick(b, options):
    return options[b.rng.integers(len(options))]


def _norm(b, x, _=None):
    """With statistics near the data's, and gammas that may be negative, tiny or zero."""
    values, axes = b.examples[x], (0, *range(2, len(x.shape)))
    gamma = b.rng.uniform(0.3, 2, x.shape[1])
    if b.rng.random() < 0.5:
        gamma *= b.rng.choice([-1, 1], len(gamma))
    if b.rng.random() < 0.3:
        gamma[b.rng.integers(len(gamma))] *= _pick(b, [0, 0, 1e-40, 1e-20, 1e-7, 1e-4, 1e-2])
    if b.rng.random() < 0.15:
        return b.hand_norm(x)
    variance = np.minimum(values.var(axes) * b.rng.uniform(0.5, 2, len(gamma)) + 0.01, 6e4)
    return b.norm(x, gamma=gamma, mean=values.mean(axes), variance=variance)


def _conv(b, x, _=None, channels=None):
    channels = channels or _pick(b, [2, 4, 4, 6])
    groups = _pick(b, [count for count in (1, 1, 2, x.shape[1]) if x.shape[1] % count == channels % count == 0])
    bias = b.rng.random() < 0.5
    options = {
        "new_bias": _pick(b, [NewBias.FREE] * 6 + [NewBias.EXTRA_OP, NewBias.IMPOSSIBLE]),
        "node": {"locked": Refusal("it is quantised")} if b.rng.random() < 0.03 else None,
    }
    return b.conv(x, channels, _pick(b, [1, 1, 3]), groups=groups, pad=True, bias=bias, **options)


def _like(b, x, tensors):
    return _pick(b, [tensor for tensor in tensors if tensor.shape == x.shape])


def _residual(b, x, _):
    for _ in range(b.rng.integers(1, 4)):
        x = b.add(x, _conv(b, _pick(b, [b.relu, b.relu, b.leaky])(_norm(b, x)), channels=x.shape[1]))
    return x


def _dense_block(b, x, _):
    for _ in range(2):
        x = b.concat(x, _conv(b, b.relu(_norm(b, x)), channels=2))
    return x


def _branches(b, x, tensors):
    def branch():
        kind = b.rng.integers(7)
        if kind < 3:
            return [_norm, lambda b, x: x, lambda b, x: _like(b, x, tensors)][kind](b, x)
        if kind == 3:
            return _norm(b, b.conv(b.pad(x, _pick(b, ["zeros", "zeros", "edge"])), x.shape[1]))
        if kind == 4:
            return _norm(b, b.conv(x, x.shape[1], 2, pad=_pick(b, [((0, 1), (1, 0)), ((1, 0), (0, 1))])))
        kernel, groups = _pick(b, [1, 3, 5, (1, 3), (3, 1)]), _pick(b, [1, x.shape[1]])
        return _norm(b, b.conv(x, x.shape[1], kernel, groups=groups, dilation=_pick(b, [1, 1, 2]), pad=True))

    terms = [branch() for _ in range(b.rng.integers(2, 6))]
    while len(terms) > 1:
        count = b.rng.integers(2, len(terms) + 1)
        terms = [*terms[count:], b.add(*terms[:count])]
    return terms[0]


def _pooled(pool):
    return lambda b, x, _: b.upsample(getattr(b, pool)(x))


def _unary(name):
    return lambda b, x, _: getattr(b, name)(x)


def _constant(b, x, _):
    shape = _pick(b, [(), (x.shape[1], 1, 1), (x.shape[1], 1, 1), (4,)])
    values = b.rng.uniform(0.5, 2, shape) * b.rng.choice([-1, 1], shape)
    return b.affine(x, **{_pick(b, ["scale", "shift"]): values})


_STEPS = [
    *[_norm] * 7,
    *[_conv] * 6,
    *map(_unary, ["relu", "relu", "relu", "relu6", "leaky", "sigmoid", "dropout", "swap"]),
    *map(_pooled, ["max_pool", "avg_pool", "sum_pool"]),
    _residual,
    _dense_block,
    _branches,
    _constant,
    lambda b, x, tensors: b.add(x, _like(b, x, tensors)),
    lambda b, x, tensors: b.add(x, _conv(b, _pick(b, tensors), channels=x.shape[1]), weights=(0.5, -2.0)),
    lambda b, x, tensors: b.add(x, _conv(b, _pick(b, tensors), channels=1)),
    lambda b, x, tensors: b.concat(x, _pick(b, tensors)),
    lambda b, x, tensors: b.select(b.concat(x, _like(b, x, tensors), axis=2), 2, slice(1, None, 2)),
    lambda b, x, _: _pick(b, b.split(x)) if x.shape[1] > 1 else x,
    lambda b, x, _: b.select(x, 1, b.rng.integers(x.shape[1], size=4)),
    lambda b, x, _: b.shuffle(x) if x.shape[1] % 2 == 0 else x,
    lambda b, x, _: b.transpose(x, (0, 3, 2, 1)) if x.shape[1] == 4 else x,
    lambda b, x, _: b.conv(b.pad(x, _pick(b, ["zeros", "reflect"])), 4),
    lambda b, x, _: b.conv(b.deconv(x, 4, stride=1), 4),
    lambda b, x, _: b.dense(x, 4),
]

_HEADS = [
    lambda b, x: b.dropout(x),
    _conv,
    _conv,
    lambda b, x: b.dense(b.flatten(x), 3),
    lambda b, x: b.dense(b.global_pool(x), 3),
    lambda b, x: _conv(b, b.reshape(b.global_pool(x, (1,)), 1, 4, 4)),
]
