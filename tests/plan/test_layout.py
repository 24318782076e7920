import numpy as np
import pytest

from bnfold.plan import layout


def random_shape(rng, factors):
    cuts = np.sort(rng.integers(0, len(factors) + 1, rng.integers(0, 4)))
    return tuple(int(np.prod(part)) for part in np.split(rng.permutation(factors), cuts))


def test_reshape_agrees_with_numpy():
    rng = np.random.default_rng(0)
    for _ in range(500):
        before, after = (random_shape(rng, [2, 2, 3, 3, 4]) for _ in range(2))
        array = rng.standard_normal([size if rng.random() < 0.4 else 1 for size in before])
        found = layout.reshape(array, before, after)
        assert np.array_equal(np.broadcast_to(found, after), np.broadcast_to(array, before).reshape(after))


@pytest.mark.parametrize(
    ("shape", "before", "after", "result"),
    [
        ((8, 1, 1), ("n", 8, "h", "w"), ("n", 8, None), (8, 1)),
        ((8,), (None, None, 8), (None, 8), (8,)),
        ((8, 1, 1), (None, 8, 2, 2), (None, 32), (32,)),
    ],
)
def test_reshape_follows_channels_past_dynamic_axes(shape, before, after, result):
    assert layout.reshape(np.arange(8.0).reshape(shape), before, after).shape == result


@pytest.mark.parametrize("after", [("n", None), (None, 8, None), ("n", 64)])
def test_reshape_refuses_where_the_channels_depend_on_an_unknown_size(after):
    with pytest.raises(layout.Scattered):
        layout.reshape(np.arange(8.0).reshape(8, 1, 1), (None, 8, "h", "w"), after)
