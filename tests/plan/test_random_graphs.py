"""The planner never changes the function."""

import numpy as np
import pytest

from bnfold.plan import plan
from tests.plan.interpreter import error, run
from tests.plan.random_graphs import random_graph

BLOCK = 60


@pytest.mark.parametrize("first", range(0, 10 * BLOCK, BLOCK))
def test_exact_in_float64(first):
    removed = 0
    for seed in range(first, first + BLOCK):
        b = random_graph(seed)
        planned = plan(b.graph, exhaustive=seed % 2 == 0)
        assert error(b, planned) < 1e-9, seed
        assert all(stay.refusal.reason for stay in planned.stays), seed
        removed += len(planned.folds)
    assert removed > BLOCK


@pytest.mark.parametrize(("dtype", "margin"), [(np.float32, 54), (np.float16, 8)])
def test_rounds_no_worse_than_verification_allows(dtype, margin):
    for seed in range(1000, 1000 + 4 * BLOCK):
        b = random_graph(seed, dtype)
        rounding = max(error(b, None, dtype), np.finfo(dtype).eps)
        assert error(b, plan(b.graph, exhaustive=seed % 2 == 0), dtype) <= margin * rounding, seed


def test_only_the_tensors_listed_as_changed_change():
    for seed in range(2 * BLOCK):
        b = random_graph(seed)
        edits = plan(b.graph, exhaustive=True).edits
        before, after = run(b.graph, b.feeds), run(b.graph, b.feeds, edits)
        for tensor in after.keys() - edits.changed - {node.output for node in edits.dropped}:
            size = max(np.abs(before[tensor]).max(), 1e-3)
            assert np.abs(after[tensor] - before[tensor]).max() < 1e-9 * size, (seed, tensor.name)
