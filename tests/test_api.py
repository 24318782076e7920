import numpy as np
import pytest
import torch

import bnfold
from tests.adapters.onnx.building import Net, count


@pytest.fixture
def model():
    net = Net()
    x = net.op("Relu", net.norm(net.conv(net.input(1, 4, 8, 8)), name="stem/bn"))
    x = net.op("Relu", net.norm(net.op("Sigmoid", x), name="head/bn"))
    return net.model(net.conv(x, size=1))


def test_inspect_says_what_fold_does(model):
    seen, done = bnfold.inspect(model), bnfold.fold(model)[1]
    assert (seen.removed, seen.kept) == (done.removed, done.kept)
    assert seen.verification is None


def test_exhaustive_removes_what_saves_no_time(model):
    assert "exhaustive" in bnfold.fold(model)[1].kept[0].remedy
    assert count(bnfold.fold(model, exhaustive=True)[0]) == 0


@pytest.mark.parametrize("keep", ["stem/bn", ["stem/*"]])
def test_keep_takes_a_name_or_globs(model, keep):
    assert count(bnfold.fold(model, keep=keep)[0]) == 2


def test_keep_that_matches_nothing_suggests_the_nearest_name(model):
    with pytest.raises(bnfold.InputError, match="did you mean 'stem/bn'"):
        bnfold.fold(model, keep="stem/nb")


def test_tune_times_the_optional_rewrites_and_returns_one_candidate(model):
    folded, report = bnfold.fold(model, tune=True)
    assert [trial.name for trial in report.trials] == ["folded", "folded exhaustively"]
    assert sum(trial.chosen for trial in report.trials) == 1
    assert count(folded) == len(report.kept)


def test_bench_gives_a_speedup_within_its_interval(model):
    timing = bnfold.bench(model, bnfold.fold(model)[0])
    assert timing.interval[0] <= timing.speedup <= timing.interval[1]


def test_a_negative_variance_is_refused_by_name():
    net = Net()
    y = net.op("BatchNormalization", net.input(1, 2), *np.ones((3, 2)), [1.0, -1.0], name="bad")
    with pytest.raises(bnfold.InputError, match=r"bad .*negative variance"):
        bnfold.fold(net.model(y))


def test_what_is_not_a_model_is_refused():
    with pytest.raises(bnfold.InputError, match=r"bnfold\.load"):
        bnfold.fold("model.onnx")


def test_models_of_two_frameworks_are_not_compared(model):
    with pytest.raises(bnfold.InputError, match="one framework"):
        bnfold.verify(model, torch.nn.ReLU())


def test_verify_takes_a_feed_that_either_model_has_lost():
    net = Net()
    original = net.model(net.norm(net.conv(net.op("Mul", net.input(1, 4, 6, 6), net.input(name="gain")))))
    folded = bnfold.fold(original, feed={"gain": 2})[0]
    assert bnfold.verify(original, folded, feed={"gain": 2}).ok
    assert bnfold.verify(folded, original, feed={"gain": 2}).ok
    assert not bnfold.verify(folded, original, feed={"gain": 3}).ok
    with pytest.raises(bnfold.InputError, match="did you mean 'gain'"):
        bnfold.verify(original, folded, feed={"gian": 2})


def test_a_complex_sample_is_not_cast_to_real(model):
    with pytest.raises(bnfold.InputError, match="complex"):
        bnfold.fold(model, np.ones((1, 4, 8, 8), complex))
