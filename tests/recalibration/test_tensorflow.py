import numpy as np
import pytest
import tensorflow as tf

import bnfold
from tests.layers.reference import TF1
from tests.recalibration.reference import EPSILON, in_batches, kernels, sorted_data
from tests.recalibration.reference import expected as expected_statistics

v1 = tf.compat.v1
X = sorted_data()
ZEROS, ONES = np.zeros(8, np.float32), np.ones(8, np.float32)


def fused(x):
    y = v1.nn.fused_batch_norm(x[:, None, None], ONES, ZEROS, ZEROS, ONES, EPSILON, is_training=False)[0]
    return tf.reshape(y, tf.shape(x))


def hand_built(x):
    return tf.nn.batch_normalization(x, tf.constant(ZEROS), tf.constant(ONES), None, None, EPSILON)


def in_a_loop(x):
    return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, -x), (0, x))[1]


def network(norm, between=tf.identity):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, (None, 6), "x")
        for kernel in kernels():
            x = tf.nn.relu(norm(tf.ensure_shape(between(x), x.shape) @ kernel))
        tf.identity(x, "y")
    return graph.as_graph_def()


def run(graph_def, fetches, feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run(fetches, feeds)


def expected_output():
    x = X
    for kernel, (mean, variance) in zip(kernels(), expected_statistics(X), strict=True):
        x = np.maximum((x @ kernel - mean) / np.sqrt(variance + EPSILON), 0)
    return x


@pytest.mark.parametrize("norm", [fused, hand_built])
@pytest.mark.parametrize("options", [{}, {"exact": True, "memory": 20_000}])
def test_the_result_computes_with_the_true_statistics(norm, options):
    fresh, report = bnfold.recalibrate(network(norm), in_batches(X, 1), **options)
    assert len(report.layers) == 3
    np.testing.assert_allclose(run(fresh, "y:0", {"x:0": X}), expected_output(), atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_loops_may_lie_between_batch_norms(version):
    if version == 1:
        v1.disable_control_flow_v2()
    try:
        model = network(hand_built, in_a_loop)
    finally:
        v1.enable_control_flow_v2()
    np.testing.assert_allclose(run(bnfold.recalibrate(model, X)[0], "y:0", {"x:0": X}), expected_output(), atol=1e-4)


def test_a_bare_scale_and_shift_is_refused_with_the_reason():
    with pytest.raises(bnfold.InputError, match="told apart"):
        bnfold.recalibrate(network(lambda x: x * np.arange(1, 9.0) + np.arange(8.0)), X)


@pytest.mark.parametrize("name", ["checkpoint", "frozen.pb", "saved_model"])
def test_a_net_from_tensorflow_1_recovers_from_a_change_of_scale(name, tmp_path):
    recorded = np.load(TF1 / "expected.npz")
    images, model = recorded["images"] * 10, bnfold.load(TF1 / name)
    fresh, report = bnfold.recalibrate(model, (images, recorded["labels"]), outputs=["logits"])
    bnfold.save(fresh, tmp_path / "fresh.pb")
    logits = run(v1.GraphDef.FromString((tmp_path / "fresh.pb").read_bytes()), "logits:0", {"images:0": images})
    assert len(report.layers) == 4 and (logits.argmax(1) == recorded["labels"]).mean() > 0.9
    assert any(finding.serious for finding in bnfold.inspect(model, images, outputs="logits").findings)
    assert not any(finding.serious for finding in bnfold.inspect(fresh, images).findings)
