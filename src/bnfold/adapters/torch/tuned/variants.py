"""The candidates that `tune` tries. Each changes a private copy of the folded model."""

from functools import partial

import torch
from torch import nn

from bnfold.adapters.torch.editable import ACTIVATIONS
from bnfold.adapters.torch.read import Reader
from bnfold.adapters.torch.recording import Value
from bnfold.adapters.torch.tuned.fusing import programs
from bnfold.adapters.torch.tuned.program import without_programs
from bnfold.errors import CannotRun


def channels_last(reader: Reader) -> None:
    """With the channels innermost, and the activations in place wherever nothing else sees their input."""
    for path, module in reader.editor.modules.items():
        calls = reader.editor.calls.get(path)
        has_switch = type(module) in (*ACTIVATIONS.values(), nn.Hardsigmoid) and hasattr(module, "inplace")
        is_spare = calls and all(_is_spare(reader, call.argument) for call in calls)
        if has_switch and is_spare and not reader.editor.irregularity(path):
            module.inplace = True
    _in_channels_last(reader.model)


def packed(reader: Reader) -> None:
    """With oneDNN's convs, whose weights are laid out once and which apply the next add and activation themselves."""
    found = programs(reader)
    if not found or not torch.backends.mkldnn.is_available():
        raise CannotRun("the model has no float32 2D conv on the CPU that oneDNN can take over")
    for path, program in found.items():
        reader.editor.modules[path].forward = program
    vars(reader.model)["__prepare_scriptable__"] = partial(without_programs, reader.model)
    _in_channels_last(reader.model)


def compiled(model: nn.Module) -> None:
    """It compiles on its first call, and again for other sizes."""
    from torch._inductor import config

    model.requires_grad_(False).compile()
    # Given as an option of `compile`, freezing comes too late: by then the weights are inputs of the graph.
    model._compiled_call_impl = config.patch(freezing=True)(model._compiled_call_impl)
    for module in model.modules():
        module.register_load_state_dict_post_hook(partial(_decompile, model))


def _decompile(model: nn.Module, *_: object) -> None:
    """The compiled code holds the old weights as constants."""
    model._compiled_call_impl = None


def _is_spare(reader: Reader, value: Value | None) -> bool:
    if value is None or value.producer is None or value in reader.pinned:
        return False
    return value.producer.name.startswith(("conv", "linear")) and len(value.readers) == 1


def _in_channels_last(model: nn.Module) -> None:
    """A conv gives its result in the layout of its weight, so the activations follow."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and "weight" in module._parameters:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    model.requires_grad_(False)
