"""The training layer and the callbacks for Keras 3."""

import glob
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from bnfold.adapters.feeding import is_read_once
from bnfold.errors import InputError
from bnfold.opening import Names
from bnfold.recalibration import recalibrate
from bnfold.statistics.schedule import Schedule, is_initial


@keras.saving.register_keras_serializable(package="bnfold", name="BatchNorm")
class BatchNormalization(keras.layers.BatchNormalization):
    """A batch norm whose moving statistics follow a schedule.

    At step `t`, "warmup" decays them by `min(decay, (1 + t) / (10 + t))`, "cumulative" by `t / (t + 1)` and "fixed"
    by `decay`. `unbiased` tracks `n / (n - 1)` times the batch variance. `scale=False` leaves the offset only.
    The weights are those of the native layer, and then `step`.
    """

    inference_is_native = True

    def __init__(
        self,
        axis: int = -1,
        *,
        epsilon: float = 1e-5,
        decay: float = 0.999,
        averaging: str = "warmup",
        unbiased: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        if "momentum" in kwargs:
            raise InputError("BatchNorm takes no momentum: pass the same number as decay")
        if kwargs.get("renorm"):
            raise InputError("BatchNorm does not renormalise: use keras.layers.BatchNormalization for renorm")
        schedule = Schedule(averaging, decay)
        super().__init__(axis=axis, momentum=schedule.decay, epsilon=epsilon, scale=scale, **kwargs)
        self.averaging = schedule.averaging
        self.unbiased = unbiased

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        self.step = self.add_weight(
            shape=(), name="step", initializer="zeros", dtype="int", trainable=False, aggregation="only_first_replica"
        )

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not (training and self.trainable):
            return super().call(inputs, training=False, mask=mask)
        dtype = keras.backend.result_type(inputs.dtype, "float32")
        inputs = ops.cast(inputs, dtype)
        mean, variance = self._moments(inputs, mask)
        tracked = variance
        if self.unbiased:
            count = self._count(inputs, mask, dtype)
            tracked = variance * (count / ops.maximum(count - 1, 1))
        self._update(mean, tracked, dtype)
        beta, gamma = (None if weight is None else ops.cast(weight, dtype) for weight in (self.beta, self.gamma))
        outputs = ops.batch_normalization(inputs, mean, variance, self.axis, beta, gamma, self.epsilon)
        return ops.cast(outputs, self.compute_dtype)

    def _count(self, inputs: Any, mask: Any, dtype: str) -> Any:
        """How many values of each channel `_moments` saw."""
        if mask is not None:
            return ops.sum(ops.cast(mask, dtype))
        count = ops.cast(ops.size(inputs), dtype) / self.moving_mean.shape[0]
        if self.synchronized:
            import tensorflow as tf  # The only back end that synchronises.

            return tf.distribute.get_replica_context().all_reduce("SUM", count)
        return count

    def _update(self, mean: Any, variance: Any, dtype: str) -> None:
        schedule, step = Schedule(self.averaging, self.momentum), self.step.value
        old_mean, old_variance = ops.cast(self.moving_mean, dtype), ops.cast(self.moving_variance, dtype)
        if schedule.averaging != "fixed":
            counted = ops.all(is_initial(old_mean, old_variance)) | (step > 0)
            step = ops.where(counted, step, ops.full_like(step, schedule.settled_step))
        old, new = schedule.weights_at(ops.cast(step, dtype), ops.minimum)
        self.moving_mean.assign(old_mean * old + mean * new)
        self.moving_variance.assign(old_variance * old + variance * new)
        self.step.assign(step + 1)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Also takes a native layer's weights, which lack the step."""
        super().set_weights([*weights, np.array(0)] if len(weights) == len(self.weights) - 1 else weights)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        self.set_weights([store[str(index)][()] for index in range(len(store.keys()))])

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        decay = config.pop("momentum")
        return {**config, "decay": decay, "averaging": self.averaging, "unbiased": self.unbiased}


# A weights file finds each layer by its class's name, so under the native name the class loads native weights.
BatchNorm = BatchNormalization


class Recalibrate(keras.callbacks.Callback):
    """Recalibrates the model on `data` when training ends, and with `validation=True` before each validation.

    Frozen batch norms keep their statistics. `options` are those of `bnfold.recalibrate`; `report` is its last report.
    """

    def __init__(self, data: Any, *, validation: bool = False, keep: Names = (), **options: Any) -> None:
        super().__init__()
        if is_read_once(data):
            raise InputError("a callback may read its data many times: pass an array, a list or a dataset")
        inspect.signature(recalibrate).bind(None, data, inplace=True, **options)  # A slip shows before the training.
        self.data, self.validation, self.options = data, validation, options
        self.keep = [keep] if isinstance(keep, str) else list(keep or ())
        self.report: Any = None
        self._training = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._training = True

    def on_test_begin(self, logs: Any = None) -> None:
        if self.validation and self._training:
            self._recalibrate()

    def on_train_end(self, logs: Any = None) -> None:
        self._training = False
        self._recalibrate()

    def _recalibrate(self) -> None:
        from bnfold.adapters.keras.recalibrate import batch_norms

        norms = batch_norms(self.model)
        frozen = [glob.escape(name) for name, layer in norms.items() if not layer.trainable]
        if len(frozen) < len(norms):
            keep = [*self.keep, *frozen]
            _, self.report = recalibrate(self.model, self.data, inplace=True, keep=keep, **self.options)


class WeightAverage(Recalibrate):
    """Averages the trainable weights after each step, on one of `BatchNorm`'s schedules, starting from a copy.

    When training ends the model takes the averages, and is recalibrated on `data`.
    """

    def __init__(self, data: Any, *, decay: float = 0.999, averaging: str = "warmup", **options: Any) -> None:
        super().__init__(data, validation=False, **options)
        self.schedule = Schedule(averaging, decay)

    def on_train_begin(self, logs: Any = None) -> None:
        self._step = 0
        self._averages: list[Any] = [0.0] * len(self.model.trainable_weights)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        decay = self.schedule.decay_at(self._step) if self._step else 0.0
        # In 16 bits, a thousandth of a difference would round to nothing.
        weights = (
            ops.stop_gradient(ops.cast(weight, keras.backend.result_type(weight.dtype, "float32")))
            for weight in self.model.trainable_weights
        )
        self._averages = [old + (new - old) * (1 - decay) for old, new in zip(self._averages, weights, strict=True)]
        self._step += 1

    def on_train_end(self, logs: Any = None) -> None:
        if self._step:
            for weight, average in zip(self.model.trainable_weights, self._averages, strict=True):
                weight.assign(average)
        super().on_train_end(logs)
