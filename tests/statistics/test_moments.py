import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bnfold.statistics.moments import Moments, merged


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 3))
def test_any_split_merges_to_the_moments_of_the_whole(cuts, axis):
    values = np.sort(np.random.default_rng(0).normal(2, 3, (40, 3, 4, 5)), axis=0)
    moments = merged(Moments.of(part, axis) for part in np.split(values, sorted(cuts)))
    others = tuple(other for other in range(4) if other != axis)
    np.testing.assert_allclose(moments.mean, values.mean(others), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, values.var(others, ddof=1), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_mean_does_not_cancel_the_variance(dtype):
    values = np.random.default_rng(0).normal(300, 0.1, (100_000, 2)).astype(dtype)
    np.testing.assert_allclose(Moments.of(values, -1).variance, values.astype(float).var(0, ddof=1), rtol=1e-10)


def test_the_values_are_left_as_they_were():
    values = np.arange(6.0).reshape(1, 2, 3)
    Moments.of(values, 1)
    assert values.ravel().tolist() == [0, 1, 2, 3, 4, 5]
