import numpy as np
import pytest
import tensorflow as tf

import bnfold
from tests.adapters.tensorflow.graphs import assert_close, kinds, placeholders, run
from tests.published import published

# All of these were in TensorFlow 1.0.
ADDED_OPS = {"Const", "Identity", "BiasAdd"}


@pytest.mark.parametrize(
    ("name", "norms", "outputs", "inputs"),
    [
        ("face_mask_ssd.pb", 18, (), ["data_1"]),
        ("kws_cnn_s.pb", 3, (), ["wav_data"]),
        ("phasenet_ckpt", 18, "preds/Reshape_1", ["X"]),
    ],
)
def test_a_tensorflow_1_model_loses_every_norm_and_gains_no_new_op(name, norms, outputs, inputs, tmp_path):
    original = bnfold.load(published(f"tf/{name}"))
    folded, report = bnfold.fold(original, outputs=outputs)
    bnfold.save(folded, tmp_path / "folded.pb")
    graph_def = bnfold.load(tmp_path / "folded.pb")
    assert (len(report.removed), len(report.kept), report.verification.ok) == (norms, 0, True)
    assert placeholders(graph_def) == inputs
    assert set(kinds(graph_def)) <= ADDED_OPS | set(kinds(getattr(original, "graph_def", original)))
    assert not {"FusedBatchNorm", "Rsqrt", "Switch", "Merge"} & set(kinds(graph_def))


def test_the_keyword_spotter_gives_the_same_labels_for_a_wav_file():
    original = bnfold.load(published("tf/kws_cnn_s.pb"))
    wav = tf.audio.encode_wav(0.3 * np.sin(np.arange(16000, dtype=np.float32) ** 1.2 / 40)[:, None], 16000).numpy()
    folded, report = bnfold.fold(original, {"wav_data": wav})
    assert report.verification.inputs >= 1
    assert_close(*(run(graph_def, ["labels_softmax"], {"wav_data": wav}) for graph_def in (folded, original)))


def test_a_keras_2_saved_model_keeps_its_signature(tmp_path):
    path = published("tf/mlperf_kws_savedmodel")
    folded, report = bnfold.fold(bnfold.load(path), shape={"input_1": (1, 49, 10, 1)})
    bnfold.save(folded, tmp_path / "folded")
    assert (len(report.removed), len(report.kept)) == (9, 0)
    x = np.random.default_rng(0).normal(size=(2, 49, 10, 1)).astype(np.float32)
    result = tf.saved_model.load(tmp_path / "folded").signatures["serving_default"](input_1=x)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        expected = session.run("StatefulPartitionedCall:0", {"serving_default_input_1:0": x})
    assert_close([result["dense"].numpy()], [expected])
