"""TensorFlow has other kernels and fusions without oneDNN, and makes that choice once for each process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import bnfold
from tests.adapters.tensorflow.graphs import build, fold


@pytest.fixture(scope="module")
def without_onednn():
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        patch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def removed_after_conv(spatial, options):
    _, report = fold(lambda b: b.relu(b.hand_norm(b.conv(b.input(4, spatial), 8, bias=False, **options))))
    return len(report.removed)


def report_on_channels_first():
    return str(bnfold.fold(build(lambda b: b.norm(b.conv(b.input(4), 4)), channels_first=True))[1])


@pytest.mark.parametrize(
    ("spatial", "options"),
    [
        ((8,), {"groups": 2}),
        ((8, 8), {"groups": 2}),
        ((8, 8), {"groups": 4}),
        ((8, 8), {"dilation": 2}),
        ((8, 8), {"stride": 2, "pad": True}),
        ((6, 6, 6), {}),
    ],
    ids=str,
)
def test_a_conv_still_runs_with_its_new_bias(without_onednn, spatial, options):
    assert without_onednn(removed_after_conv, spatial, options) == 1


def test_channels_first_stays_and_says_what_would_verify_it(without_onednn):
    report = without_onednn(report_on_channels_first)
    assert "Removed 0 of 1" in report
    assert "TF_ENABLE_ONEDNN_OPTS=1" in report
