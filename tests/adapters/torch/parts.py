"""Seeded layers, and the checks that the PyTorch tests share."""

import numpy as np
import torch
from torch import nn

import bnfold
from bnfold.adapters.torch.arrays import named_results
from tests.topologies import random_statistics


def norm(channels=4, kind=nn.BatchNorm2d, signs="both", **settings):
    """A batch norm with statistics that are far from the identity."""
    layer = kind(channels, **{"eps": 1e-3} | settings)
    rng = np.random.default_rng(int(torch.randint(1 << 30, ())))
    names = ("running_mean", "running_var", "weight", "bias")
    for name, values in zip(names, random_statistics(rng, channels, signs), strict=True):
        if getattr(layer, name) is not None:
            getattr(layer, name).data.copy_(torch.from_numpy(values))
    return layer


def conv(inputs=4, outputs=4, **settings):
    return nn.Conv2d(inputs, outputs, **{"kernel_size": 3, "padding": 1} | settings)


def image(batch=2, size=6, channels=4):
    return torch.randn(batch, channels, size, size)


def net(source, base=nn.Module, **attributes):
    """A module with these methods and no source file, as in a notebook. It has a `conv` and a `bn` unless given."""
    namespace = {"torch": torch, "nn": nn, "F": nn.functional, "Base": base, "__name__": "notebook"}
    exec(f"class Net(Base):\n{source}", namespace)
    model = namespace["Net"]()
    for name, item in ({"conv": conv(), "bn": norm()} | attributes).items():
        if item is not None:
            setattr(model, name, item)
    return model.eval()


def assert_same(expected, actual, tolerance=2e-5):
    expected, actual = dict(named_results(expected)), dict(named_results(actual))
    assert expected and expected.keys() == actual.keys()
    for name, value in expected.items():
        value = torch.as_tensor(value).detach()
        torch.testing.assert_close(
            torch.as_tensor(actual[name]), value, rtol=0, atol=tolerance * value.abs().max().item()
        )


def fold(model, *examples, kept=0, because="", **options):
    """Fold, check how many batch norms stay and why, and compare on another batch and size."""
    folded, report = bnfold.fold(model, *examples or [image()], **options)
    assert len(report.kept) == kept, str(report)
    assert all(because in entry.reason for entry in report.kept), str(report)
    assert report.removed or report.kept
    assert type(folded) is type(model)
    if not examples:
        other = image(3, 8)
        assert_same(model.eval()(other.clone()), folded(other.clone()))
    return folded
