import pytest

from bnfold import InputError
from bnfold.statistics.schedule import Schedule


@pytest.mark.parametrize(
    ("averaging", "decays"),
    [("warmup", [0.1, 2 / 11, 0.91, 0.999]), ("cumulative", [0, 0.5, 90 / 91, 0.99999]), ("fixed", [0.999] * 4)],
)
def test_each_schedule_gives_its_decays(averaging, decays):
    assert [Schedule(averaging).decay_at(step) for step in (0, 1, 90, 99_999)] == pytest.approx(decays)


@pytest.mark.parametrize("decay", [0, 0.5, 0.9, 0.999, 1])
def test_the_warm_up_is_over_at_the_settled_step(decay):
    schedule = Schedule("warmup", decay)
    assert schedule.decay_at(schedule.settled_step) == pytest.approx(decay, abs=1e-5)


@pytest.mark.parametrize("options", [{"averaging": "ema"}, {"decay": 1.5}, {"decay": float("nan")}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Schedule(**options)
