"""A small net, and what recalibration must store in it, in NumPy."""

from itertools import pairwise

import numpy as np

EPSILON = 1e-3
WIDTHS = (6, 8, 8, 8)


def kernels():
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.5, shape).astype(np.float32) for shape in pairwise(WIDTHS)]


def sorted_data(rows=400):
    """Four classes that lie far apart, one after another."""
    rng = np.random.default_rng(1)
    centres = rng.normal(0, 3, (4, WIDTHS[0]))
    return (centres[np.arange(rows) * 4 // rows] + rng.normal(0, 1, (rows, WIDTHS[0]))).astype(np.float32)


def in_batches(x, size):
    return [x[start : start + size] for start in range(0, len(x), size)]


def expected(x):
    """The net is three times: dense with no bias, batch norm with gamma 1 and beta 0, ReLU, dropout."""
    statistics = []
    for kernel in kernels():
        x = x.astype(float) @ kernel
        statistics.append((x.mean(0), x.var(0, ddof=1)))
        x = np.maximum((x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + EPSILON), 0)
    return np.array(statistics)


def error(statistics, truth):
    """The worst channel's, of `(layer, mean or variance, channel)`: in deviations, or as a share of the variance."""
    statistics, truth = np.asarray(statistics, float), np.asarray(truth, float)
    return (abs(statistics - truth) / np.stack([np.sqrt(truth[:, 1]), truth[:, 1]], 1)).max()
