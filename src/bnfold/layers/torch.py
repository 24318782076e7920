"""The training layer and the weight average for PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from bnfold.errors import InputError
from bnfold.statistics.schedule import Schedule, is_initial


class BatchNorm(_BatchNorm):
    """A batch norm over axis 1, for any rank from 2, whose running statistics follow a schedule.

    At step `t`, "warmup" decays them by `min(decay, (1 + t) / (10 + t))`, "cumulative" by `t / (t + 1)` and "fixed"
    by `decay`. `unbiased` tracks `n / (n - 1)` times the batch variance. `scale=False` leaves the offset only.
    The state is that of the native layer, with `num_batches_tracked` as `t`.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    __jit_unused_properties__ = ("schedule",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        decay: float = 0.999,
        averaging: str = "warmup",
        unbiased: bool = True,
        scale: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        schedule = Schedule(averaging, decay)
        super().__init__(num_features, eps, 1 - schedule.decay, device=device, dtype=dtype)
        self.averaging = schedule.averaging
        self.unbiased = unbiased
        if not scale:
            self.register_parameter("weight", None)

    @property
    def schedule(self) -> Schedule:
        # Tools such as `update_bn` steer a batch norm through `momentum`, so the decay lives there.
        return Schedule("cumulative") if self.momentum is None else Schedule(self.averaging, 1 - self.momentum)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        nn.init.zeros_(self.bias)
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return self._train_on(input)
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    @torch.jit.unused
    def _train_on(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if not self.track_running_stats or not input.numel():
            return self._normalise(input, None, None, 0.0)
        # Where reading the step is free, the native kernel makes the update too. Elsewhere it would stall the device.
        if self.unbiased and input.is_cpu and not torch.compiler.is_compiling():
            step = int(self.num_batches_tracked)
            if step:
                output = self._normalise(input, self.running_mean, self.running_var, 1 - self.schedule.decay_at(step))
                self.num_batches_tracked.fill_(step + 1)
                return output
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        output = self._normalise(input, mean, variance, 1.0)
        count = input.numel() // self.num_features
        self._update(mean, variance if self.unbiased else variance * ((count - 1) / count))
        return output

    def _normalise(self, input: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: float) -> Tensor:
        return functional.batch_norm(input, mean, variance, self.weight, self.bias, True, momentum, self.eps)

    def _update(self, mean: Tensor, variance: Tensor) -> None:
        schedule, step = self.schedule, self.num_batches_tracked
        if schedule.averaging != "fixed":
            loaded = ~(is_initial(self.running_mean, self.running_var).all() | (step > 0))
            step.add_(loaded, alpha=schedule.settled_step)
        old, new = schedule.weights_at(step.to(torch.promote_types(mean.dtype, torch.float32)), torch.clamp_max)
        # Through `data`, as in the native kernel: an earlier call's backward pass may hold these buffers.
        self.running_mean.data.mul_(old).add_(mean * new)
        self.running_var.data.mul_(old).add_(variance * new)
        step.add_(1)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise InputError(f"BatchNorm takes (batch, {self.num_features}, ...), but got {tuple(input.shape)}")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, decay={self.schedule.decay:g}, averaging={self.averaging!r}, "
            f"unbiased={self.unbiased}, scale={self.weight is not None}"
        )


class WeightAverage(AveragedModel):
    """An `AveragedModel` on one of `BatchNorm`'s schedules. The first update copies the weights.

    No batch norm has seen the averaged weights, so finish with `bnfold.recalibrate(average.module, data)`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        decay: float = 0.999,
        averaging: str = "warmup",
        device: torch.device | None = None,
    ) -> None:
        super().__init__(model, device, multi_avg_fn=partial(_blend, Schedule(averaging, decay)))


def _blend(schedule: Schedule, averages: Sequence[Tensor], weights: Sequence[Tensor], step: Tensor | int) -> None:
    get_ema_multi_avg_fn(schedule.decay_at(int(step)))(averages, weights, step)
