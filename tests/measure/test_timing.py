import numpy as np

from bnfold.measure.timing import race, timing


def test_each_round_runs_every_call_and_the_order_varies():
    order = []
    times = race([lambda: order.append("a"), lambda: order.append("b")], seconds=0)
    assert times.shape == (9, 2)
    assert order.count("a") == order.count("b")
    assert "".join(order).count("ab") > 2


def test_the_interval_covers_the_true_ratio_despite_drift():
    rng = np.random.default_rng(0)
    drift = np.linspace(1, 3, 40)
    timings = [timing(1.5 * drift * rng.lognormal(0, 0.1, 40), drift * rng.lognormal(0, 0.1, 40)) for _ in range(300)]
    assert 0.93 < np.mean([result.interval[0] < 1.5 < result.interval[1] for result in timings]) < 1
    assert all(result.interval[1] - result.interval[0] < 0.35 for result in timings)
