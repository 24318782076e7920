"""timm's models, exported with their batch norms intact."""

import onnx
import pytest

import bnfold
from tests.adapters.onnx.building import assert_same, count

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")


def with_statistics(name):
    """Gammas of both signs, and the statistics of real activations."""
    torch.manual_seed(0)
    model = timm.create_model(name)
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1.5).mul_(torch.where(torch.rand(norm.num_features) < 0.3, -1, 1))
            norm.bias.normal_(0, 0.3)
            norm.momentum = 1.0
        model.train()(torch.randn(8, 3, 64, 64))
    return model.eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["repvgg_a0", "mobileone_s0", "resnetv2_50", "densenet121"])
def test_exported_model_keeps_no_norm_and_no_more_convs_than_timm_s_own_merge(name, tmp_path):
    module, path = with_statistics(name), tmp_path / "model.onnx"
    preserve = torch.onnx.TrainingMode.PRESERVE
    torch.onnx.export(
        module, torch.randn(1, 3, 64, 64), path, dynamo=False, do_constant_folding=False, training=preserve
    )
    model = onnx.load(path)
    folded, report = bnfold.fold(model, exhaustive=True)
    assert len(report.removed) == sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules())
    assert count(folded) == 0
    merged = timm.utils.reparameterize_model(module)
    assert count(folded, "Conv") == sum(isinstance(layer, torch.nn.Conv2d) for layer in merged.modules())
    assert_same(model, folded, tolerance=2e-4)
