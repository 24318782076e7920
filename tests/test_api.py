import re
import sys

import numpy as np
import onnx.parser
import pytest
import torch

import bnfold
from tests.adapters.onnx.building import Net, count
from tests.small_models import images, residual_net, with_gain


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


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("model.onnx", "pass bnfold.load('model.onnx')"),
        (torch.nn.Linear(1, 1).state_dict(), "load them into the model"),
        ((torch.nn.ReLU(), "report"), "pass the first"),
        (None, "pass a Keras model"),
    ],
)
def test_what_is_not_a_model_is_refused_with_advice(given, advice):
    with pytest.raises(bnfold.InputError, match=re.escape(advice)):
        bnfold.fold(given)


@pytest.mark.parametrize("keep", [torch.nn.BatchNorm2d(1), [torch.nn.BatchNorm2d(1)], [0]])
def test_keep_takes_only_names(model, keep):
    with pytest.raises(bnfold.InputError, match="by their names"):
        bnfold.fold(model, keep=keep)


def test_the_inputs_of_one_call_given_as_two_examples_get_a_hint():
    with pytest.raises(bnfold.InputError, match="in a tuple"):
        bnfold.fold(torch.nn.Bilinear(2, 2, 1), torch.ones(1, 2), torch.ones(1, 2))
    with pytest.raises(bnfold.InputError, match="in a tuple"):
        bnfold.fold(with_gain(residual_net()), images(), np.ones(1))


def with_integer_input():
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        net (uint8[n, 1] pixels) => (float[n, 1] y) <float[1] one = {1}> {
            x = Cast <to = 1> (pixels)
            y = BatchNormalization (x, one, one, one, one)
        }
    """)


@pytest.mark.parametrize("value", [0.5, 300, -1, np.nan])
def test_a_value_that_shapes_the_result_is_never_cut_or_wrapped(value):
    refusal = f"'pixels' takes uint8 values, and {value} is not one"
    with pytest.raises(bnfold.InputError, match=refusal):
        bnfold.fold(with_integer_input(), feed={"pixels": [[value]]})
    with pytest.raises(bnfold.InputError, match=refusal):
        bnfold.recalibrate(with_integer_input(), np.array([[1], [value]]))


def test_whole_floats_serve_as_integers_and_any_as_a_sample():
    assert bnfold.recalibrate(with_integer_input(), np.array([[1.0], [255.0]]))[1].samples == 2
    assert bnfold.fold(with_integer_input(), np.array([[2.5]]))[1].verification.ok


def test_a_module_with_more_layers_than_the_recursion_limit_folds_and_is_drawn():
    chain = [torch.nn.LeakyReLU(0.999) for _ in range(sys.getrecursionlimit())]
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), *chain)
    model(torch.randn(8, 2, generator=torch.Generator().manual_seed(0)))
    report = bnfold.fold(model.eval(), torch.ones(3, 2))[1]
    assert len(report.removed) == 1 and report.to_html().count("<li ") > len(chain)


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
