import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold.layers.tensorflow import batchnorm
from tests.layers import reference

v1 = tf.compat.v1


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_it_reproduces_tensorflow_1(kind):
    trace = reference.trace(kind)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, *trace["batches"].shape[2:]))
        is_test, iteration = v1.placeholder(tf.bool), v1.placeholder(tf.int32)
        output, update = batchnorm(x, is_test, iteration, tf.constant(trace["offset"]), kind == "conv")
        session.run(v1.global_variables_initializer())
        for index, batch in enumerate(trace["batches"]):
            trained, _ = session.run([output, update], {x: batch, is_test: False, iteration: trace["iteration"][index]})
            values = [trained, session.run(output, {x: batch, is_test: True}), *session.run(v1.global_variables())]
            for key, value in zip(
                ["train_output", "test_output", "moving_mean", "moving_variance"], values, strict=True
            ):
                reference.assert_recorded(value, trace, key, index)


def test_it_restores_the_averages_of_a_hand_built_batch_norm():
    checkpoint = tf.train.latest_checkpoint(reference.TF1 / "checkpoint")
    name = "moments/Squeeze_1/ExponentialMovingAverage"
    expected = tf.train.load_variable(checkpoint, name)
    with tf.Graph().as_default(), v1.Session() as session:
        batchnorm(v1.placeholder(tf.float32, (None, 4, 4, len(expected))), True, 0, None, convolutional=True)
        v1.train.Saver().restore(session, checkpoint)
        np.testing.assert_array_equal(session.run(v1.global_variables()[1]), expected)


def test_it_folds():
    batch = reference.batches(1, (16, 3))[0]
    with tf.Graph().as_default(), v1.Session() as session:
        x, is_test = v1.placeholder(tf.float32, (None, 3), "x"), v1.placeholder(tf.bool, (), "is_test")
        output, update = batchnorm(x @ v1.Variable(batch[:3]), is_test, 0, v1.Variable(batch[3]))
        tf.nn.relu(output, name="y")
        session.run(v1.global_variables_initializer())
        session.run(update, {x: batch})
        _, report = bnfold.fold(session, feed={"is_test": True}, outputs=["y"])
    assert len(report.removed) == 1 and not report.kept


def test_eager_use_is_refused_with_the_alternative():
    with pytest.raises(bnfold.InputError, match=r"keras\.BatchNorm"):
        batchnorm(np.zeros((2, 3), np.float32), False, 0, None)
