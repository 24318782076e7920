"""Each command and flag does its job."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from bnfold.cli import inputs
from bnfold.graph import Affine
from tests.small_models import contents, images, norms_in, predict, residual_net, with_gain

FOLD = ("fold", "model.onnx", "-o", "fast.onnx")
EXAMPLES = Path(__file__).parents[2] / "examples"


def read_json(path="report.json"):
    return json.loads(Path(path).read_text())


def test_fold_writes_an_equal_model_and_says_what_it_did(succeeds):
    out = succeeds(*FOLD)
    assert "Removed 1 of 2 batch norms." in out and "Wrote fast.onnx" in out
    assert norms_in("fast.onnx") == ["stuck0"]
    np.testing.assert_allclose(predict("fast.onnx"), predict("model.onnx"), atol=1e-5)


def test_a_model_with_nothing_to_fold_is_still_written(succeeds):
    assert "Removed 0 of 2" in succeeds(*FOLD, "--keep", "bn*", "--keep", "stuck0")
    assert norms_in("fast.onnx") == ["bn0", "stuck0"]


def test_fold_writes_its_reports_with_the_timing(succeeds):
    out = succeeds(*FOLD, "--bench", "--json", "report.json", "--html", "report.html")
    report = read_json()
    assert (report["version"], report["verification"]["ok"]) == (1, True)
    assert [(entry["name"], entry["into"]) for entry in report["removed"]] == [("bn0", ["conv0"])]
    assert f"{report['timing']['speedup']:.2f} times as fast" in out
    assert 'id="timing"' in Path("report.html").read_text()


def test_tune_lists_what_it_tried(succeeds):
    succeeds(*FOLD, "--tune", "--exhaustive", "--json", "report.json")
    assert sum(trial["chosen"] for trial in read_json()["trials"]) == 1


def test_inspect_changes_nothing(succeeds):
    before = contents(Path.cwd())
    assert "Would remove 1 of 2 batch norms." in succeeds("inspect", "model.onnx")
    assert contents(Path.cwd()) == before


def test_verify_tells_an_equal_model_from_another_by_its_status(run, succeeds):
    succeeds(*FOLD)
    succeeds("verify", "model.onnx", "fast.onnx", "--json", "report.json")
    assert read_json()["ok"] is True
    onnx.save(residual_net(seed=1), "other.onnx")
    status, out, err = run("verify", "model.onnx", "other.onnx", "--json", "report.json")
    assert (status, out.splitlines()[0], err) == (1, read_json()["explanation"], "")
    assert read_json()["ok"] is False


def test_a_fold_that_fails_verification_has_status_1_and_writes_nothing(run, monkeypatch):
    right = Affine.from_statistics

    def with_wrong_epsilon(stored, *rest, **named):
        return right(replace(stored, epsilon=0.1), *rest, **named)

    monkeypatch.setattr(Affine, "from_statistics", with_wrong_epsilon)
    status, out, err = run(*FOLD, "--json", "report.json")
    assert (status, out) == (1, "") and "model.onnx" in err
    assert not Path("fast.onnx").exists() and not Path("report.json").exists()


def test_bench_gives_a_speed_up_with_its_interval(succeeds):
    assert "95% interval" in succeeds("bench", "model.onnx", "model.onnx", "--json", "report.json")
    low, high = read_json()["interval"]
    assert low <= read_json()["speedup"] <= high


@pytest.mark.parametrize("flags", [(), ("--exact", "--keep", "stuck*")])
def test_recalibrate_stores_the_statistics_of_the_data(succeeds, flags):
    data = images(40) + 3
    np.save("data.npy", data)
    succeeds("recalibrate", "model.onnx", "--data", "data.npy", "-o", "fresh.onnx", "--json", "report.json", *flags)
    probe = onnx.load("fresh.onnx")
    norm = next(node for node in probe.graph.node if node.name == "bn0")
    stored = next(onnx.numpy_helper.to_array(one) for one in probe.graph.initializer if one.name == norm.input[3])
    probe.graph.output[0].name = norm.input[0]
    onnx.save(probe, "probe.onnx")
    np.testing.assert_allclose(stored, predict("probe.onnx", image=data).mean((0, 2, 3)), atol=1e-5)
    assert read_json()["version"] == 1


def test_outputs_keeps_an_inner_tensor(succeeds):
    succeeds(*FOLD, "--outputs", "tanh0.out")
    assert "tanh0.out" in [output.name for output in onnx.load("fast.onnx").graph.output]


def test_feed_pins_an_input(succeeds):
    onnx.save(with_gain(residual_net()), "model.onnx")
    succeeds(*FOLD, "--feed", "gain=[2.5]")
    np.testing.assert_allclose(predict("fast.onnx"), predict("model.onnx", gain=np.float32([2.5])), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("False", False),
        ("true", True),
        ("3", 3),
        ("-1e-3", -1e-3),
        ("1,2", [1, 2]),
        ("[[0.5]]", [[0.5]]),
        ("v.NPY", [7]),
    ],
)
def test_a_fed_value_keeps_its_type(text, value):
    with Path("v.NPY").open("wb") as file:
        np.save(file, [7])
    fed = inputs.request([], [f"scope/flag:0={text}"], [])["feed"]["scope/flag:0"]
    np.testing.assert_array_equal(fed, value, strict=True)


def test_an_existing_output_needs_force(refuses, succeeds):
    Path("fast.onnx").write_text("precious")
    assert "fast.onnx: it exists; add --force" in refuses(*FOLD)
    succeeds(*FOLD, "--force")
    assert norms_in("fast.onnx") == ["stuck0"]


def test_outputs_are_refused_before_the_model_is_read(refuses):
    Path("model.onnx").write_text("damaged")
    Path("fast.onnx").write_text("precious")
    assert "--force" in refuses(*FOLD)
    assert "output format" in refuses("fold", "model.onnx", "-o", "fast.keras")


@pytest.mark.parametrize("flag", ["--json", "--html"])
def test_a_report_replaces_an_earlier_one_but_no_other_file(refuses, succeeds, flag):
    succeeds("inspect", "model.onnx", flag, "report")
    succeeds("inspect", "model.onnx", flag, "report")
    Path("notes").write_text('{"version": 1}')
    assert "--force" in refuses("inspect", "model.onnx", flag, "notes")
    for name in ("model.onnx", "fast.onnx"):
        assert "already uses" in refuses(*FOLD, flag, name, "--force")


def test_names_with_markup_or_escape_codes_stay_text(refuses, succeeds, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    onnx.save(residual_net(prefix="[bold]:smile:\x1b[2J\r\u202e[/oops]"), "model.onnx")
    out = succeeds(*FOLD)
    assert r"[bold]:smile:\x1b[2J\r\u202e[/oops]bn0" in out
    err = refuses("inspect", "\x1b]0;[red].onnx")
    assert r"\x1b]0;[red].onnx" in err
    assert (out + err).replace("\n", "").isprintable()


def test_the_demo_model_loses_every_batch_norm_and_branch(succeeds):
    out = succeeds("fold", EXAMPLES / "demo.onnx", "-o", "fast.onnx", "--sample", EXAMPLES / "demo.npy")
    assert "Removed 8 of 8 batch norms. Merged 8 parallel branches into 3 layers." in out
    assert [node.op_type for node in onnx.load("fast.onnx").graph.node].count("Conv") == 3
