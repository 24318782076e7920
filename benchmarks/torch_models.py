"""The PyTorch models that are timed, and their ONNX exports."""

import copy
import io
import warnings

import onnx
import timm
import torch
import torchvision
from torch.nn.modules.batchnorm import _BatchNorm

TORCHVISION = ("resnet18", "mobilenet_v2", "resnet50")
MODELS = (
    "resnet18",
    "mobilenet_v2",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "densenet121",
    "resnetv2_50",
    "repvgg_a0",
    "mobileone_s0",
)


def images(batch):
    return torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(batch))


def build(name):
    """Random weights, gammas of both signs, and the statistics of a batch of noise."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name) if name in TORCHVISION else timm.create_model(name)
    with torch.no_grad():
        for norm in norms(model):
            signs = torch.where(torch.rand_like(norm.weight) < 0.25, -1, 1)
            norm.weight.uniform_(0.3, 0.8).mul_(signs)
            norm.bias.normal_(0, 0.3)
            norm.momentum = 1.0
        model.train()(images(4))
    return model.eval()


def norms(model):
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def without_norms(model):
    """The ceiling of plain folding: every batch norm deleted, and any activation inside one kept."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, _BatchNorm):
            model.set_submodule(name, getattr(module, "act", torch.nn.Identity()))
    return model


def export(model):
    """With the batch norms intact, and a dynamic batch."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "do_constant_folding": False}
        torch.onnx.export(model, (images(1),), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())
