"""What the training layers must compute, in NumPy, with channels last."""

from pathlib import Path

import numpy as np

TF1 = Path(__file__).parents[1] / "data" / "tf1"


def trace(kind):
    """Thirty steps of a hand-built batch norm, recorded in TensorFlow 1.15."""
    with np.load(TF1 / "ema_trace.npz") as recorded:
        return {key.partition("/")[2]: recorded[key] for key in recorded if key.startswith(kind)}


def assert_recorded(value, trace, key, index):
    # One channel has mean 3 and deviation 0.01, so the recorded outputs are themselves 1e-4 from float64's.
    np.testing.assert_allclose(value, trace[key][index], rtol=1e-5, atol=2e-4 if key.endswith("output") else 1e-7)


def batches(steps, shape=(6, 5, 3)):
    return np.random.default_rng(0).normal(2, 3, (steps, *shape)).astype(np.float32)


def decay_at(step, averaging, decay):
    return {"warmup": min(decay, (1 + step) / (10 + step)), "cumulative": step / (step + 1), "fixed": decay}[averaging]


def statistics(batches, averaging="warmup", decay=0.999, unbiased=True):
    mean, variance = 0.0, float(averaging == "fixed")
    for step, batch in enumerate(batches):
        rows, kept = batch.reshape(-1, batch.shape[-1]).astype(float), decay_at(step, averaging, decay)
        mean = kept * mean + (1 - kept) * rows.mean(0)
        variance = kept * variance + (1 - kept) * rows.var(0, ddof=int(unbiased))
    return mean, variance


def weight_average(history, averaging, decay):
    average = history[0]
    for step, weights in enumerate(history[1:], 1):
        kept = decay_at(step, averaging, decay)
        average = kept * average + (1 - kept) * weights
    return average
