import gc
import json
import math
import pickle
from dataclasses import replace
from types import FunctionType

import numpy as np
import pytest

import bnfold
from bnfold.graph import Node
from bnfold.measure.results import Timing, Trial, Verification
from bnfold.report import ChannelSpread, Kept, Layer, Merged, Removed, Report
from bnfold.report.diagram import draw
from bnfold.statistics.health import Finding
from tests.small_models import residual_net


@pytest.fixture(scope="module")
def report():
    return bnfold.fold(residual_net(2))[1]


def test_each_batch_norm_is_listed_by_its_own_name(report):
    assert [(entry.name, entry.into) for entry in report.removed] == [("bn0", ("conv0",)), ("bn1", ("conv1",))]
    assert [entry.name for entry in report.kept] == ["stuck0", "stuck1"]
    assert sorted(spread.name for spread in report.spreads) == ["conv0", "conv1"]


def test_a_fold_reports_the_same_health_as_inspect():
    model = residual_net()
    variance = next(weight for weight in model.graph.initializer if weight.name == "stuck0.variance")
    variance.raw_data = np.float32([0, 1, 2, 3]).tobytes()
    folded, inspected = bnfold.fold(model)[1], bnfold.inspect(model)
    assert folded.findings == inspected.findings
    minor = next(finding.message for finding in folded.findings if not finding.serious)
    assert minor in str(inspected) and minor in folded.to_html() and minor not in str(folded)


def test_a_report_keeps_no_weights_alive(report):
    pending, seen = [report], set()
    while pending:
        item = pending.pop()
        assert not isinstance(item, np.ndarray | Node | FunctionType)
        if id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            pending += gc.get_referents(item)
    assert pickle.loads(pickle.dumps(report)) == report


def test_printing_gives_a_table_and_ends_with_the_verdict():
    report = Report(
        "keras",
        removed=(Removed("bn", tuple("abcdefg"), "into the layers after"),),
        kept=(Kept("last_bn", "conv pads with zeros", "use valid padding"),),
        verification=Verification(True, 1e-7, 1e-7, 1e-5, "Verified.", 3),
        timing=Timing(0.002, 0.001, 2.0, (1.9, 2.1), 30),
        trials=(Trial("XLA", 1.5, "verified", chosen=True), Trial("other", None, "not offered")),
        findings=(Finding("bn", "invalid", "bn has a negative variance.", True), Finding("bn", "drift", "Odd.", False)),
    )
    assert str(report).splitlines() == [
        "Removed  Into                   How",
        "bn       a, b, c, d and 3 more  into the layers after",
        "",
        "Kept     Why",
        "last_bn  conv pads with zeros; use valid padding",
        "",
        "Statistics of  Finding",
        "bn             serious: bn has a negative variance.",
        "",
        "Tried         Speed-up  Outcome",
        "XLA (chosen)  1.50      verified",
        "other         -         not offered",
        "",
        "Removed 1 of 2 batch norms.",
        "Verified.",
        "2.00 times as fast (95% interval 1.90 to 2.10): 2 ms to 1 ms a call.",
    ]


def test_a_plan_claims_nothing_done_and_merges_count_without_batch_norms():
    assert bnfold.inspect(residual_net(), keep="bn0").verdict == "Would remove 0 of 2 batch norms."
    merges = Report("onnx", merged=(Merged("conv3", ("conv1",)),))
    assert merges.verdict == "The model has no batch norms. Would merge 2 parallel branches into 1 layer."


def test_a_spread_that_folding_made_wide_is_pointed_out():
    assert "widest channel of conv" in str(Report("onnx", spreads=(ChannelSpread("conv", 2, 90),)))
    assert "widest" not in str(Report("onnx", spreads=(ChannelSpread("conv", 80, 90), ChannelSpread("head", 1, 5))))


def test_json_is_strict_whatever_the_numbers(report):
    failed = replace(report.verification, ok=np.False_, error=math.nan, rounding=np.float32(0.5), tolerance=math.inf)
    data = json.loads(replace(report, verification=failed).to_json(), parse_constant=pytest.fail)
    assert data["version"] == 1
    assert [data["verification"][key] for key in ("ok", "error", "rounding", "tolerance")] == [False, None, 0.5, None]


def lanes_of(*inputs):
    dots = draw([Layer("", "", sources, None, False) for sources in inputs]).dots
    columns = sorted({x for x, _ in dots})
    return [columns.index(x) for x, _ in dots]


def test_a_branch_is_drawn_beside_its_skip_and_gives_its_lane_back():
    assert lanes_of((), (0,), (1,), (0, 2), (3,), (3, 4)) == [0, 1, 1, 0, 1, 0]


def test_a_dense_concat_is_drawn_no_wider_than_a_column():
    layers = [Layer("", "", (), None, False)] * 500 + [Layer("", "", tuple(range(500)), None, False)]
    assert draw(layers).width < 250
