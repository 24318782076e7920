"""Copying a module, and running it so that nothing is left changed."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from bnfold.errors import CannotRun, Error, InputError

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those that its own code set, other than parameters, buffers and layers."""
    return {name: item for name, item in vars(module).items() if name not in _BOOKKEEPING}


def tensors_of(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        held = pytree.tree_leaves(list(attributes(module).values()))
        for item in (*module._parameters.values(), *module._buffers.values(), *held):
            if isinstance(item, torch.Tensor):
                yield item


def duplicate(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy, in which each object whose id is in `memo` is replaced by its entry."""
    for module in model.modules():
        # Empty hook tables are most of a module, and `deepcopy` is slow to make them.
        memo.update((id(item), item.copy()) for name, item in vars(module).items() if _is_blank(name, item, memo))
    for tensor in tensors_of(model):
        if not tensor.is_leaf:  # Such as the weight that `weight_norm` computes, which `deepcopy` refuses.
            memo.setdefault(id(tensor), tensor.detach().clone())
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"the {type(model).__name__} cannot be copied ({error}): remove the attribute that copy.deepcopy refuses"
        ) from error


def _is_blank(name: str, item: Any, memo: dict[int, Any]) -> bool:
    return name in _BOOKKEEPING and isinstance(item, dict | set) and not item and id(item) not in memo


@contextmanager
def isolated(model: nn.Module, altered: Sequence[torch.Tensor] = ()) -> Iterator[None]:
    """Run at inference, in full precision and with seeded randomness. Then put back the model's state and PyTorch's.

    `altered` has the parameters that the model is known to change as it runs.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # In that mode, changes in place leave no trace.
        stack.enter_context(torch.no_grad())
        stack.enter_context(_seeded(model))
        stack.enter_context(_without_tf32())
        stack.enter_context(_restored(model, altered))
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise CannotRun(f"{type(model).__name__} raised {type(error).__name__}: {error}") from error


@contextmanager
def _seeded(model: nn.Module) -> Iterator[None]:
    gpus = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of each weight, so it rounds a folded weight differently, by far more than float32 does."""
    backends: Any = torch.backends
    ops = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as stack:
        for op in ops:
            stack.callback(setattr, op, "fp32_precision", op.fp32_precision)
        # Models and Inductor read the older switches. That raises where they disagree with the newer ones.
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for op in ops:
            op.fp32_precision = "ieee"
        yield


@contextmanager
def _restored(model: nn.Module, altered: Sequence[torch.Tensor]) -> Iterator[None]:
    modules = list(model.modules())
    tables = [table for module in modules for table in (vars(module), module._buffers, module._parameters)]
    held = [item for module in modules for item in attributes(module).values()]
    containers: list[tuple[Any, Any]] = [
        (item, copy.copy(item)) for item in (*tables, *held) if type(item) in (dict, list, set)
    ]
    state = (*model.buffers(), *altered, *(item for item in held if isinstance(item, torch.Tensor)))
    values = [(tensor, tensor.clone()) for tensor in state if not tensor.is_inference()]
    try:
        yield
    finally:
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, value in values:
            tensor.data = value if tensor.shape != value.shape or 0 in tensor.stride() else tensor.data.copy_(value)
