"""The training batch norm for `tf.compat.v1` graphs."""

from typing import Any

import tensorflow as tf

from bnfold.errors import InputError
from bnfold.statistics.schedule import Schedule

_EPSILON = 1e-5


def batchnorm(logits: Any, is_test: Any, iteration: Any, offset: Any, convolutional: bool = False) -> tuple[Any, Any]:
    """Normalise the last axis and add `offset`. Returns the output, and the op to run with each training step.

    The moving averages of the mean and the biased variance start at zero and decay by
    `min(0.999, (1 + iteration) / (10 + iteration))`. `is_test` picks them in place of the batch's own moments.
    """
    if tf.executing_eagerly() or tf.inside_function():
        raise InputError("batchnorm builds part of a tf.compat.v1 graph: elsewhere, use bnfold.layers.keras.BatchNorm")
    logits = tf.convert_to_tensor(logits)
    rank = logits.shape.rank
    if convolutional and rank is not None and rank < 3:
        raise InputError(f"batchnorm with convolutional=True takes (batch, ..., channels), but got {logits.shape}")
    moments = tf.nn.moments(logits, list(range((rank or 4) - 1)) if convolutional else [0])
    # The variables get the names that a hand-built batch norm gives them, so its checkpoints restore.
    averages = tf.train.ExponentialMovingAverage(Schedule().decay_at(tf.cast(iteration, tf.float32), tf.minimum))
    update = averages.apply(list(moments))
    mean, variance = tf.cond(
        tf.convert_to_tensor(is_test),
        lambda: [tf.identity(averages.average(moment)) for moment in moments],
        lambda: list(moments),
    )
    return tf.nn.batch_normalization(logits, mean, variance, offset, None, _EPSILON), update
