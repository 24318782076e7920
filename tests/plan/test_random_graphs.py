"""The planner never changes the function."""

import numpy as np
import pytest

from bnfold.plan import plan
from tests.plan.interpreter import error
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
