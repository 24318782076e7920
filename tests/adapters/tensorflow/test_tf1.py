"""The net that TensorFlow 1.15 saved three ways."""

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold.adapters.protocol import Request
from bnfold.adapters.tensorflow import flatten, open_model
from bnfold.graph import Affine, Role
from tests.adapters.tensorflow.graphs import TF1, assert_close, kinds, placeholders, run, v1

EXPECTED = np.load(TF1 / "expected.npz")
OPTIONS = {"feed": {"keep": 1}, "outputs": ["logits"]}
PLAIN = {"Placeholder", "Const", "Identity", "Conv2D", "MatMul", "BiasAdd", "Relu", "Reshape"}


@pytest.mark.parametrize(
    "name",
    [
        "frozen.pb",
        "saved_model",
        "saved_model/saved_model.pb",
        "saved_model/variables/variables.index",
        "checkpoint",
        "checkpoint/checkpoint",
        "checkpoint/model.ckpt-300",
        "checkpoint/model.ckpt-300.meta",
        "checkpoint/model.ckpt-300.index",
        "checkpoint/model.ckpt-300.data-00000-of-00001",
    ],
)
def test_every_form_folds_to_plain_layers_that_give_the_old_logits(name, tmp_path):
    folded, report = bnfold.fold(bnfold.load(TF1 / name), **OPTIONS)
    bnfold.save(folded, tmp_path / "folded.pb")
    graph_def = v1.GraphDef.FromString((tmp_path / "folded.pb").read_bytes())
    assert [entry.name for entry in report.removed] == ["batchnorm", "batchnorm_1", "batchnorm_2", "batchnorm_3"]
    assert set(kinds(graph_def)) <= PLAIN
    assert placeholders(graph_def) == ["images"]
    assert not any("dropout" in node.name for node in graph_def.node)
    assert report.notes == ("The mode flag is_test was pinned to True, and removed.",)
    assert_close(run(graph_def, ["logits"], {"images": EXPECTED["images"]}), [EXPECTED["logits"]])


def test_a_tensor_keeps_its_name_exactly_if_it_keeps_its_value():
    original = bnfold.load(TF1 / "frozen.pb")
    folded, _ = bnfold.fold(original, outputs="logits:0")
    shared = sorted({node.name for node in original.node} & {node.name for node in folded.node})
    assert {"batchnorm/add_1", "Relu_3", "Reshape"} <= set(shared)
    feeds = {"images": EXPECTED["images"]}
    assert_close(run(folded, shared, feeds), run(original, shared, feeds | {"is_test": True}))


def test_the_saved_model_keeps_its_signature_less_the_mode_flag(tmp_path):
    bnfold.save(bnfold.fold(bnfold.load(TF1 / "saved_model"))[0], tmp_path / "folded")
    results = tf.saved_model.load(tmp_path / "folded").signatures["serving_default"](images=EXPECTED["images"])
    assert set(results) == {"logits", "probs"}
    assert_close([results["logits"].numpy()], [EXPECTED["logits"]])


def test_a_frozen_graph_becomes_a_saved_model_with_the_outputs_asked_for(tmp_path):
    target = tmp_path / "folded"
    folded, _ = bnfold.fold(bnfold.load(TF1 / "frozen.pb"), outputs=["logits", "probs"], target=target)
    bnfold.save(folded, target)
    results = tf.saved_model.load(target).signatures["serving_default"](images=EXPECTED["images"])
    assert set(results) == {"logits", "probs"}


def test_a_text_graph_reloads(tmp_path):
    original = bnfold.load(TF1 / "frozen.pb")
    bnfold.save(bnfold.fold(original)[0], tmp_path / "folded é.PBTXT")
    assert bnfold.verify(original, bnfold.load(tmp_path / "folded é.PBTXT")).ok


def test_the_hand_built_norms_show_their_statistics():
    graph = open_model(bnfold.load(TF1 / "checkpoint"), Request(outputs=["logits"])).read([])
    norms = [node.op.statistics for node in graph.nodes if isinstance(node.op, Affine) and node.op.role is Role.NORM]
    stored = tf.train.load_checkpoint(str(TF1 / "checkpoint/model.ckpt-300")).get_tensor
    assert len(norms) == 4
    np.testing.assert_array_equal(norms[0].mean, stored("moments/Squeeze/ExponentialMovingAverage"))
    np.testing.assert_array_equal(norms[0].variance, stored("moments/Squeeze_1/ExponentialMovingAverage"))
    np.testing.assert_array_equal(norms[0].beta, stored("Variable_1"))
    assert (norms[0].gamma == 1).all()
    assert norms[0].epsilon == pytest.approx(1e-5)


def test_a_training_graph_lists_its_likely_outputs():
    with pytest.raises(bnfold.InputError, match=r"--outputs \(likely: probs, logits\)"):
        bnfold.fold(bnfold.load(TF1 / "checkpoint"))


def test_feeding_the_training_mode_keeps_every_norm_and_says_why():
    _, report = bnfold.fold(bnfold.load(TF1 / "frozen.pb"), feed={"is_test:0": False})
    assert [entry.name for entry in report.kept] == ["batchnorm", "batchnorm_1", "batchnorm_2", "batchnorm_3"]
    assert all("statistics of each batch" in entry.reason for entry in report.kept)


def test_dropout_that_is_left_on_stays_and_still_verifies():
    folded, report = bnfold.fold(bnfold.load(TF1 / "frozen.pb"), feed={"keep": 0.5})
    assert len(report.removed) == 4
    assert kinds(folded)["RandomUniform"] == 1
    assert all(comparison.informative for comparison in report.verification.comparisons)


def test_a_feed_dict_with_the_pinned_inputs_serves_as_an_example():
    example = {"images:0": EXPECTED["images"], "is_test": True, "keep": 1.0}
    assert bnfold.fold(bnfold.load(TF1 / "checkpoint"), example, outputs="logits")[1].verification.ok


def test_the_three_forms_verify_and_race_against_a_result():
    folded, _ = bnfold.fold(bnfold.load(TF1 / "frozen.pb"), **OPTIONS)
    for name in ("frozen.pb", "checkpoint", "saved_model"):
        assert bnfold.verify(bnfold.load(TF1 / name), folded, **OPTIONS).ok
    assert bnfold.bench(bnfold.load(TF1 / "checkpoint"), folded, **OPTIONS).rounds > 0


@pytest.mark.parametrize("form", ["frozen.pb", "checkpoint"])
def test_a_fault_in_freezing_fails_verification(form, monkeypatch):
    exact = flatten.constant
    monkeypatch.setattr(flatten, "constant", lambda name, array, *rest: exact(name, _planted(array), *rest))
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(bnfold.load(TF1 / form), feed={"keep": 1, "is_test": True}, outputs="logits")


def _planted(array):
    return array * np.float32(0.99) if array.dtype == np.float32 else array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "logit"}, "no tensor 'logit'; did you mean 'logits'"),
        ({"outputs": "logits:1"}, "no tensor 'logits:1'"),
        ({"feed": {"kep": 1}}, "no input 'kep'; did you mean 'keep'"),
        ({"feed": {"keep": [1, 2]}}, "has shape"),
        ({"feed": {"keep": "all"}}, "not an array of float32"),
        ({"feed": {"is_test": "no"}}, "takes bool values"),
        ({"outputs": "cond/switch_f"}, "a branch that inference does not take"),
        ({"keep": "batchnrom"}, "did you mean 'batchnorm'"),
    ],
)
def test_an_option_that_matches_nothing_is_refused(options, message):
    model = bnfold.load(TF1 / "checkpoint")
    wanted = ["probs", *([options["outputs"]] if "outputs" in options else [])]
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(model, **{**options, "outputs": wanted})
