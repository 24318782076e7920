"""Native and hand-built batch norms."""

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold.adapters.protocol import Request
from bnfold.adapters.tensorflow import open_model
from bnfold.graph import Affine, Edits, Role, Statistics
from tests.adapters.tensorflow.graphs import assert_close, assert_same, build, fold, kinds, noise_for, run, v1
from tests.topologies import random_statistics

MEAN, VARIANCE, GAMMA, BETA = random_statistics(np.random.default_rng(1), 4)
ONES, ZEROS = np.ones(4), np.zeros(4)
rsqrt = tf.math.rsqrt

SPELLINGS = {
    "tf.nn": (lambda x, m, v, g, b: tf.nn.batch_normalization(x, m, v, b, g, 1e-3), GAMMA, BETA),
    "no gamma": (lambda x, m, v, g, b: tf.nn.batch_normalization(x, m, v, b, None, 1e-3), ONES, BETA),
    "no beta": (lambda x, m, v, g, b: tf.nn.batch_normalization(x, m, v, None, g, 1e-3), GAMMA, ZEROS),
    "neither": (lambda x, m, v, g, b: (x - m) / tf.sqrt(v + 1e-3), ONES, ZEROS),
    "textbook": (lambda x, m, v, g, b: g * ((x - m) / tf.sqrt(v + 1e-3)) + b, GAMMA, BETA),
    "gamma first": (lambda x, m, v, g, b: b + g * (x - m) * rsqrt(1e-3 + v), GAMMA, BETA),
    "one factor": (lambda x, m, v, g, b: tf.nn.bias_add((x - m) * (g / tf.sqrt(v + 1e-3)), b), GAMMA, BETA),
    "power": (lambda x, m, v, g, b: (x - m) / (v + 1e-3) ** 0.5 * g + b, GAMMA, BETA),
    "reciprocal": (lambda x, m, v, g, b: (x - m) * (1 / tf.sqrt(v + 1e-3)) + b, ONES, BETA),
    "Keras 3": (lambda x, m, v, g, b: x * (r := rsqrt(v + 1e-3) * g) + (-m * r + b), GAMMA, BETA),
}


def spelled(spelling):
    def body(b):
        x = b.conv(b.input(3), 4)
        with tf.name_scope("block/norm"):
            y = spelling(x, *map(tf.constant, (MEAN, VARIANCE, GAMMA, BETA)))
        return b.sigmoid(y)

    return body


def norms_of(subject):
    return [node for node in subject.read([]).nodes if isinstance(node.op, Affine) and node.op.role is Role.NORM]


@pytest.mark.parametrize(("spelling", "gamma", "beta"), SPELLINGS.values(), ids=SPELLINGS)
def test_any_spelling_is_one_norm_with_its_statistics_and_its_scope(spelling, gamma, beta):
    [norm] = norms_of(open_model(build(spelled(spelling)), Request()))
    found = norm.op.statistics
    assert norm.name == "block/norm"
    np.testing.assert_array_equal([found.mean, found.variance, found.gamma, found.beta], [MEAN, VARIANCE, gamma, beta])
    assert found.epsilon == np.float32(1e-3)
    folded, _ = fold(spelled(spelling))
    assert set(kinds(folded)) == {"Placeholder", "Const", "Conv2D", "BiasAdd", "Sigmoid", "Identity"}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, m, v, g, b: x * g + b,
        lambda x, m, v, g, b: (x - m) / (tf.sqrt(v) + 1e-3) * g + b,
        lambda x, m, v, g, b: (m - x) / tf.sqrt(v + 1e-3) * g + b,
        lambda x, m, v, g, b: (x - m) * tf.sqrt(v + 1e-3) * g + b,
    ],
)
def test_arithmetic_whose_statistics_cannot_be_told_apart_folds_all_the_same(spelling):
    assert not norms_of(open_model(build(spelled(spelling)), Request()))
    fold(spelled(spelling))


def fused(kind, **attrs):
    return lambda x, m, v, g, b: kind(x=x, scale=g, offset=b, mean=m, variance=v, **attrs)[0]


def test_new_statistics_are_stored_and_read_back():
    new = Statistics(
        *(part.astype(np.float64) for part in random_statistics(np.random.default_rng(2), 4)), float(np.float32(1e-3))
    )
    native = fused(tf.raw_ops.FusedBatchNormV3, is_training=False, epsilon=1e-3)
    for spelling in (SPELLINGS["neither"][0], SPELLINGS["tf.nn"][0], native):
        subject = open_model(build(spelled(spelling)), Request())
        [norm] = norms_of(subject)
        written = subject.write(Edits(statistics={norm: new})).model
        [again] = norms_of(open_model(written, Request()))
        assert again.name == "block/norm"
        np.testing.assert_array_equal(again.op.scale, Affine.from_statistics(new, 3, 4).scale)
        np.testing.assert_array_equal(again.op.shift, Affine.from_statistics(new, 3, 4).shift)


@pytest.mark.parametrize("kind", ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])
def test_a_fused_norm_that_omits_its_epsilon_has_the_default_of_its_op(kind):
    original = build(spelled(fused(getattr(tf.raw_ops, kind), is_training=False)))
    del next(node for node in original.node if node.op == kind).attr["epsilon"]
    folded, report = bnfold.fold(original)
    assert [entry.name for entry in report.removed] == ["block/norm"]
    assert_same(original, folded)


def test_a_fused_norm_that_omits_its_mode_is_training():
    original = build(spelled(fused(tf.raw_ops.FusedBatchNormV3)))
    del next(node for node in original.node if node.op == "FusedBatchNormV3").attr["is_training"]
    [kept] = bnfold.fold(original)[1].kept
    assert (kept.name, kept.reason) == ("block/norm", "it uses the statistics of each batch")


@pytest.mark.parametrize("scaled", [True, False])
def test_the_oldest_norm_op_folds(scaled):
    original = build(spelled(fused(tf.raw_ops.FusedBatchNorm, is_training=False)))
    node = next(node for node in original.node if node.op == "FusedBatchNorm")
    x, gamma, beta, mean, variance = node.input
    node.op, node.input[:] = "BatchNormWithGlobalNormalization", [x, mean, variance, beta, gamma]
    node.attr.clear()
    node.attr["T"].type, node.attr["variance_epsilon"].f = tf.float32.as_datatype_enum, 1e-3
    node.attr["scale_after_normalization"].b = scaled
    original.versions.producer = 8
    folded, report = bnfold.fold(original)
    assert len(report.removed) == 1
    expected = build(spelled(SPELLINGS["tf.nn" if scaled else "no gamma"][0]))
    assert_close(*(run(graph_def, ["y0"], noise_for(original)) for graph_def in (folded, expected)))


def test_a_norm_on_batch_moments_stays_and_says_so():
    def on_moments(x, m, v, g, b):
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), b, g, 1e-3)

    [kept] = fold(spelled(on_moments), removed=0, kept=1)[1].kept
    assert (kept.name, kept.reason) == ("block/norm", "it uses the statistics of each batch")


def test_a_norm_whose_saved_mean_is_read_stays():
    def with_mean(x, m, v, g, b):
        y, mean, _ = v1.nn.fused_batch_norm(x, g, b, m, v, is_training=False)
        return y + 0 * tf.sin(mean)

    assert "other outputs" in bnfold.inspect(build(spelled(with_mean))).kept[0].reason


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, g, b: (x - (m := tf.nn.moments(x, [-1], keepdims=True))[0]) * rsqrt(m[1] + 1e-3) * g + b,
        lambda x, g, b: tf.nn.batch_normalization(x, *tf.nn.moments(x, [1, 2], keepdims=True), b, g, 1e-3),
    ],
    ids=["layer", "instance"],
)
def test_other_norms_are_not_batch_norms(normalise):
    fold(lambda b: b.conv(normalise(image := b.input(4), tf.constant(GAMMA), tf.constant(BETA)) + image, 3), removed=0)


def test_a_vector_along_the_width_is_not_taken_for_channels():
    def body(b):
        x = b.conv(b.input(3, (6, 6)), 4)
        mean, variance, gamma, beta = (tf.reshape(part, (4, 1)) for part in b.statistics(4))
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)

    fold(body, removed=0, kept=1)


def test_an_inner_step_that_is_an_output_keeps_its_value():
    def body(b):
        centred = b.conv(b.input(3), 4) - MEAN
        return centred, centred * rsqrt(tf.constant(VARIANCE) + 1e-3) * GAMMA + BETA

    fold(body, removed=0, kept=1)


def test_norms_in_one_scope_get_names_of_their_own():
    def body(b):
        with tf.name_scope("net"):
            return b.norm(b.dense(b.norm(b.dense(b.input(3, ()), 4)), 4))

    assert [entry.name for entry in fold(body, removed=2)[1].removed] == ["net/batchnorm", "net/batchnorm_1"]


def test_a_negative_variance_is_refused():
    with pytest.raises(bnfold.InputError, match="block/norm"):
        bnfold.fold(build(spelled(lambda x, m, v, g, b: (x - m) / tf.sqrt(tf.constant(-VARIANCE) + 1e-3))))
