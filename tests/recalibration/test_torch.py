"""Recalibration as a whole, through PyTorch: the other frameworks share all but the running."""

import copy
import itertools
import json
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import bnfold
from bnfold import progress
from bnfold.layers.torch import WeightAverage
from tests.recalibration.reference import EPSILON, error, expected, in_batches, sorted_data
from tests.recalibration.torch_net import network, stored

X = sorted_data()
T, Y = torch.from_numpy(X), torch.arange(len(X))
SMALL = 20_000
"""Bytes: about 80 rows."""


def residual(model, batches):
    """Measured with hooks, for nets with no NumPy twin."""
    model, seen = copy.deepcopy(model).eval(), {}
    for layer in model.modules():
        if hasattr(layer, "running_var"):
            layer.register_forward_pre_hook(
                lambda layer, args: seen.setdefault(layer, []).append(args[0].transpose(0, 1).flatten(1).double())
            )
    with torch.no_grad():
        for batch in batches:
            model(batch)
    rows = {layer: torch.cat(parts, 1).numpy() for layer, parts in seen.items()}
    return max(error(stored(layer), [(x.mean(1), x.var(1, ddof=1))]) for layer, x in rows.items())


@pytest.mark.parametrize(
    "data",
    [
        lambda: X,
        lambda: X.astype(float),
        lambda: (T, Y),
        lambda: (T, T + 1),
        lambda: (T, T + 1, Y),
        lambda: {"input": X},
        lambda: in_batches(T, 1),
        lambda: iter(in_batches(T, 7)[::-1]),
        lambda: [T[:0], T[:1], T[1:]],
        lambda: TensorDataset(T, Y),
        lambda: DataLoader(TensorDataset(T, Y), 33, shuffle=True),
        lambda: DataLoader([{"image": x, "label": 1, "path": f"{x}.png"} for x in T], 16),
    ],
)
def test_data_that_fits_is_done_exactly_in_one_pass(data):
    model = network()
    fresh, report = bnfold.recalibrate(model, data())
    assert error(stored(fresh), expected(X)) < 1e-5
    assert (report.passes, report.samples) == (1, len(X)) and report.residual < 1e-6
    assert fresh.training and not stored(model)[:, 0].any()


@pytest.mark.parametrize(("exact", "bound"), [(False, 1e-2), (True, 1e-4)])
@pytest.mark.parametrize("once", [False, True])
def test_sorted_data_above_the_budget_streams_to_its_bound(exact, bound, once):
    x = sorted_data(4000)
    batches = in_batches(x, 10)
    fresh, report = bnfold.recalibrate(network(), iter(batches) if once else batches, exact=exact, memory=SMALL)
    assert error(stored(fresh), expected(x)) < bound
    assert report.residual == pytest.approx(residual(fresh, [torch.from_numpy(x)]), rel=0.05, abs=1e-6)
    assert report.passes <= 4
    assert ("cannot be read twice" in str(report)) == once


def test_a_deep_net_is_exact_within_a_pass_for_each_level_on_the_least_memory():
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())))
    fresh, report = bnfold.recalibrate(model, X, exact=True, memory=1)
    assert residual(fresh, [T]) < 1e-4 and report.passes <= 13


def test_slow_progress_ends_at_the_limit_with_its_residual_stated(monkeypatch):
    monkeypatch.setattr("bnfold.statistics.solver._MOST_PASSES", 2)
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())))
    fresh, report = bnfold.recalibrate(model, T[::5], memory=1)
    assert report.passes == 2 and "the most allowed: raise memory=" in str(report)
    assert report.residual > 0.01 and residual(fresh, [T[::5]]) > 0.01


def test_data_that_cycles_for_ever_is_refused():
    with pytest.raises(bnfold.InputError, match="for ever"):
        bnfold.recalibrate(network(), itertools.cycle([T]))


def test_data_that_changes_between_passes_ends_with_its_residual_stated():
    _, report = bnfold.recalibrate(network(), Reading(lambda: [T + torch.randn_like(T)]), memory=SMALL)
    assert report.residual > 0.01 and "passes differ" in str(report)


def test_memory_stays_bounded_however_long_the_stream():
    model, rng = nn.BatchNorm1d(256), np.random.default_rng(0)
    bnfold.recalibrate(model, rng.random((8, 256)))  # Imports are not counted.
    tracemalloc.start()
    _, report = bnfold.recalibrate(model, (rng.random((64, 256), np.float32) for _ in range(500)), memory=2 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.samples == 32_000 and peak < 2 << 20


@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
def test_a_pruned_or_weight_normed_model_is_copied():
    first, second = prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5), nn.utils.weight_norm(nn.Linear(6, 6))
    model = nn.Sequential(first, second, nn.BatchNorm1d(6))
    rows = second(first(T)).detach().double().numpy()
    fresh, _ = bnfold.recalibrate(model, X)
    assert error(stored(fresh), [(rows.mean(0), rows.var(0, ddof=1))]) < 1e-5 and not model[2].running_mean.any()


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.random.default_rng(0).normal(300, 0.1, (5000, 2)).astype(np.float32)
    fresh, _ = bnfold.recalibrate(nn.BatchNorm1d(2), x, exact=True, memory=SMALL)
    np.testing.assert_allclose(fresh.running_var, x.astype(float).var(0, ddof=1), rtol=1e-6)


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.ReLU(inplace=True), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    )


@pytest.mark.parametrize("count", [10, 80])
def test_images_of_different_sizes_are_done_exactly_and_left_alone(count):
    model, threads = convnet(), threading.active_count()
    images = [torch.randn(1, 2, 5 + index, 6) + index % 3 for index in range(count)]
    given = copy.deepcopy(images)
    fresh, _ = bnfold.recalibrate(model, given)
    assert all(map(torch.equal, images, given, strict=True)) and threading.active_count() == threads
    assert residual(fresh, images) < 1e-4


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.dense = call, nn.Linear(6, 6)
        self.first, self.second = nn.BatchNorm1d(6), nn.BatchNorm1d(6)

    def forward(self, x):
        return self.call(self, x)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda m, x: m.second(m.first(x - x.mean(0)).relu()), id="rows that are not samples"),
        pytest.param(lambda m, x: m.second(m.first(x.view(20, 6)).relu()), id="a fixed batch size"),
        pytest.param(lambda m, x: m.second(m.first(x).relu() * m.first(x * 2 + 1)), id="siamese"),
        pytest.param(lambda m, x: m.second(m.first(m.dense(m.first(x).relu()))), id="a layer that feeds itself"),
        pytest.param(lambda m, x: m.second((m.first(x) if x.view(20, 6).sum() > 0 else x).relu()), id="branches"),
    ],
)
def test_awkward_models_meet_the_definition(call):
    batches = in_batches(T, 20)
    fresh, _ = bnfold.recalibrate(Calling(call), batches)
    assert residual(fresh, batches) < 1e-4


@pytest.mark.parametrize("memory", [SMALL * 5, 2 << 30])
@pytest.mark.parametrize("data", [in_batches(T, 20), in_batches(torch.cat([torch.ones(20, 6), T]), 20)])
@pytest.mark.parametrize("shape", [(-1, 6), (20, 6)])
def test_a_model_that_keeps_a_tensor_on_itself_does_not_mix_batches(shape, data, memory):
    def call(m, x):
        m.kept = x.view(shape)
        return m.second(m.first(x).relu() * m.kept)

    fresh, _ = bnfold.recalibrate(Calling(call), data, exact=True, memory=memory)
    assert residual(fresh, data) < 1e-4


def test_layers_that_do_not_run_on_their_statistics_are_left_and_listed():
    def call(m, x):
        return m.first(nn.functional.batch_norm(x, m.second.running_mean, m.second.running_var, training=True))

    model = Calling(call)
    model.second.running_mean.fill_(3)
    model.free = nn.BatchNorm1d(6, track_running_stats=False)
    fresh, report = bnfold.recalibrate(model, X)
    assert {layer.name for layer in report.unchanged} == {"second", "free"}
    assert fresh.second.running_mean.tolist() == [3] * 6


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, left, right, gain=1):
        return self.net(torch.cat([left, right], 1) * gain)


@pytest.mark.parametrize(
    "batch",
    [lambda a, b: (a, b, a), lambda a, b: ([a, b], a), lambda a, b: ({"right": b, "left": a, "label": a}, a)],
)
def test_several_inputs_are_told_from_labels(batch):
    fresh, _ = bnfold.recalibrate(Pair(), [batch(x[:, :2], x[:, 2:]) for x in in_batches(T, 50)], feed={"gain": 2})
    assert error(stored(fresh), expected(X * 2)) < 1e-5


def test_a_model_may_take_the_whole_dict():
    model = Calling(lambda m, batch: m.first(batch["a"] + batch["b"]))
    fresh, _ = bnfold.recalibrate(model, [{"a": x, "b": x} for x in in_batches(T, 50)])
    np.testing.assert_allclose(fresh.first.running_mean, 2 * X.mean(0, dtype=float), rtol=1e-6)


class Box:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(("pack", "unpack"), [(Box, lambda box: box.x), (lambda x: ("name", x), lambda pair: pair[1])])
def test_forward_covers_any_batch(pack, unpack):
    data = [pack(x) for x in in_batches(T, 25)]
    fresh, _ = bnfold.recalibrate(network(), data, forward=lambda model, batch: model(unpack(batch)))
    assert error(stored(fresh), expected(X)) < 1e-5


def test_a_loader_may_reuse_its_buffer():
    buffer = torch.empty(50, 6)
    fresh, _ = bnfold.recalibrate(network(), (buffer.copy_(x) for x in in_batches(T, 50)))
    assert error(stored(fresh), expected(X)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_are_done_to_their_resolution(dtype):
    fresh, _ = bnfold.recalibrate(network().to(dtype), X, exact=True, memory=SMALL)
    assert error(stored(fresh.double()), expected(X)) < (1e-4 if dtype == torch.float64 else 0.05)


def test_the_compiler_is_not_imported_for_a_model_that_does_not_use_it():
    script = (
        "import sys, torch, bnfold\n"
        "bnfold.recalibrate(torch.nn.BatchNorm1d(2), torch.arange(8.0).view(4, 2))\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_weight_average_is_recalibrated():
    fresh, _ = bnfold.recalibrate(torch.compile(WeightAverage(network()), backend="eager"), (T, Y), inplace=True)
    assert error(stored(fresh), expected(X)) < 1e-5


def test_the_report_says_how_far_each_layer_moved_and_nan_is_repaired():
    model = network()
    model[5].running_var[0] = np.nan
    fresh, report = bnfold.recalibrate(model, X)
    mean, variance = expected(X)[0]
    assert error(stored(fresh), expected(X)) < 1e-5
    assert report.layers[0].mean_shift == pytest.approx(max(abs(mean) / np.sqrt(variance + EPSILON)))
    assert report.layers[0].variance_factor == pytest.approx((variance.max() + EPSILON) / (1 + EPSILON))
    data = json.loads(report.to_json())
    assert data["version"] == 1 and data["layers"][1]["mean_shift"] is None
    assert str(report).startswith("Recalibrated 3 batch norms on 400 samples in 1 pass")


def test_keep_leaves_a_layer_and_the_rest_follow_it():
    fresh, report = bnfold.recalibrate(network(), X, keep="1")
    assert [layer.name for layer in report.unchanged] == ["1"] and not fresh[1].running_mean.any()
    assert residual(fresh[4:], [fresh[:4].eval()(T)]) < 1e-5


def test_progress_is_shown(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    bnfold.recalibrate(network(), X)
    assert "Setting the statistics" in capsys.readouterr().err
    steps = []
    token = progress.listener.set(steps.append)
    bnfold.recalibrate(network(), X, memory=SMALL)
    progress.listener.reset(token)
    assert any(step.startswith("Pass 1: ") and step.endswith(" of 400") for step in steps)


class Reading:
    """Data that gives `later()` from its second reading on."""

    def __init__(self, later):
        self.readings, self.later = 0, later

    def __iter__(self):
        self.readings += 1
        return iter(in_batches(T, 20) if self.readings == 1 else self.later())


def interrupted():
    yield T
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (lambda: [], bnfold.InputError, "empty"),
        (lambda: X[:0], bnfold.InputError, "empty"),
        (lambda: X[:1], bnfold.InputError, "needs two"),
        (lambda: "data.npy", bnfold.InputError, "is a str"),
        (lambda: (X, Y[:5]), bnfold.InputError, "a sample in each row"),
        (lambda: T.split(50), bnfold.InputError, r"8 arrays of this tuple.*list\(data\)"),
        (lambda: X[:, :3], bnfold.CannotRun, r"shapes \[\(400, 3\)\]"),
        (lambda: [{"a": T, "b": T}], bnfold.InputError, "name the model's input"),
        (lambda: [T, T[:1] * np.nan], bnfold.InputError, "input of 1 is NaN"),
        (lambda: Reading(list), bnfold.InputError, "cannot be read twice"),
        (lambda: Reading(lambda: [T + torch.randn_like(T)]), bnfold.InputError, "augmentation"),
        (lambda: Reading(interrupted), KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(data, kind, words):
    model = network()
    model[3].eval()
    before = copy.deepcopy(model)
    with pytest.raises(kind, match=words):
        bnfold.recalibrate(model, data(), inplace=True, exact=True, memory=SMALL)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in model] == [layer.training for layer in before]


def test_an_error_in_one_of_several_waiting_runs_ends_them_all():
    threads, images = threading.active_count(), [torch.randn(1, 2, size, size) for size in (5, 6, 2, 7)]
    with pytest.raises(bnfold.CannotRun):
        bnfold.recalibrate(convnet(), images)
    assert threading.active_count() == threads


def test_a_model_with_no_batch_norm_is_refused():
    with pytest.raises(bnfold.InputError, match="no batch norm"):
        bnfold.recalibrate(nn.Linear(6, 2), X)


def test_ranks_with_uneven_shards_all_get_the_result_of_one_process(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ["--local-addr=127.0.0.1", "-m", "tests.recalibration.torch_net", tmp_path]
    subprocess.run([sys.executable, *launch, *script], cwd=Path(__file__).parents[2], check=True, timeout=300)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    for case, bound in {"fits": 1e-5, "empty": 1e-5, "streamed": 1e-2, "exact": 1e-4}.items():
        np.testing.assert_array_equal(first[case], second[case])
        assert error(first[case], expected(X)) < bound
    assert error(second["alone"], expected(X[70:])) < 1e-5
    assert "another process" in str(first["failure"]) and "is a str" in str(second["failure"])
