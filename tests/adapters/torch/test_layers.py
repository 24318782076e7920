"""The kinds of batch norm, conv and block that are recognised, and those that only look like one."""

import warnings

import pytest
import timm
import torch
import torchvision
from timm import layers
from torch import nn
from torch.nn.utils import parametrizations, prune

import bnfold
from tests.adapters.torch.parts import assert_same, conv, fold, image, net, norm


class NormThenSilu(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.silu(super().forward(x), inplace=True)


class AnyRankNorm(nn.BatchNorm2d):
    def forward(self, x):
        shape = [1, -1] + [1] * (x.dim() - 2)
        scale = self.weight / (self.running_var + self.eps).sqrt()
        return (x - self.running_mean.view(shape)) * scale.view(shape) + self.bias.view(shape)


NORMS = (
    nn.SyncBatchNorm,
    NormThenSilu,
    AnyRankNorm,
    layers.BatchNormAct2d,
    layers.SyncBatchNormAct,
    layers.norm_act.FrozenBatchNormAct2d,
    torchvision.ops.FrozenBatchNorm2d,
)


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_is_found_by_what_it_computes(kind):
    folded = fold(nn.Sequential(conv(bias=False), norm(kind=kind)))
    assert not isinstance(folded[1], kind)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


CONVS = {
    "same padding": lambda: conv(kernel_size=4, padding="same", dilation=2),
    "reflection": lambda: conv(padding_mode="reflect", bias=False),
    "pads in forward": lambda: layers.Conv2dSame(4, 4, 3, stride=2, bias=False),
    "grouped and transposed": lambda: nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2, bias=False),
    "channels last": lambda: conv().to(memory_format=torch.channels_last),
    "weight norm": lambda: parametrizations.weight_norm(conv(padding_mode="circular", bias=False)),
    "spectral norm": lambda: parametrizations.spectral_norm(conv()),
    "weight norm as a hook": lambda: old_weight_norm(conv()),
    "spectral norm as a hook": lambda: nn.utils.spectral_norm(nn.ConvTranspose2d(4, 4, 3)),
    "pruned": lambda: prune.l1_unstructured(conv(), "weight", 0.5),
    "standardised": lambda: layers.StdConv2d(4, 4, 3),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("build", CONVS.values(), ids=CONVS)
def test_any_conv_absorbs_the_norm_after_it(build):
    fold(nn.Sequential(build(), norm(affine=False)))


def test_a_channels_last_kernel_stays_so():
    folded = fold(nn.Sequential(CONVS["channels last"](), norm()))
    assert folded[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "after",
    [
        lambda: layers.Conv2dSame(4, 4, 3, stride=2),
        lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1), conv(padding=0)),
        lambda: nn.Sequential(nn.AvgPool2d(2, divisor_override=3), conv(padding=0)),
        lambda: nn.Sequential(nn.ConstantPad2d(1, 2.0), conv(padding=0)),
    ],
)
def test_a_shift_does_not_pass_padding_that_the_example_did_not_need(after):
    fold(nn.Sequential(norm(), after()), kept=1)


def test_a_dense_layer_along_another_axis_of_equal_size_absorbs_nothing():
    fold(nn.Sequential(nn.Linear(4, 4), norm(4, nn.BatchNorm1d)).eval(), torch.randn(2, 4, 4), kept=1)


def test_a_norm_on_batch_statistics_stays():
    fold(nn.Sequential(conv(), norm(track_running_stats=False)), kept=1, because="each batch")


def test_a_norm_forced_into_training_leaves_both_models_statistics_alone():
    model = net(
        " def forward(self, x):\n"
        "  return F.batch_norm(self.conv(x), self.bn.running_mean, self.bn.running_var, training=True)"
    )
    before = model.bn.running_mean.clone()
    folded, report = bnfold.fold(model, image())
    assert not report.removed
    assert torch.equal(model.bn.running_mean, before)
    assert torch.equal(folded.bn.running_mean, before)


def test_a_norm_that_no_example_runs_is_listed():
    fold(net(" def forward(self, x): return self.conv(x)"), kept=1, because="no example runs")


def test_a_fake_quantised_conv_is_left_alone():
    body = "return self.bn(F.conv2d(x, torch.fake_quantize_per_tensor_affine(self.conv.weight, 0.01, 0, -128, 127)))"
    fold(net(f" def forward(self, x): {body}"), kept=1)


def test_a_conv_that_ignores_its_bias_is_not_given_one():
    inner = net(" def forward(self, x): return F.conv2d(x, self.weight)", conv=None, bn=None, weight=conv().weight)
    inner.register_parameter("bias", None)
    fold(nn.Sequential(inner, norm()))


def test_tied_weights_are_untied():
    first, second = conv(), conv()
    second.weight = first.weight
    fold(nn.Sequential(first, norm(), nn.Tanh(), second, norm()))


def test_one_norm_after_two_convs_goes_into_both():
    fold(net(" def forward(self, x): return self.bn(self.other(self.bn(self.conv(x)).tanh()))", other=conv()))


def test_one_conv_before_two_norms_keeps_both():
    source = " def forward(self, x): return self.other(self.conv(self.bn(self.conv(x)).tanh()))"
    fold(net(source, other=norm()), kept=2)


def test_a_hook_that_reads_the_convs_output_keeps_the_norm():
    model, seen = nn.Sequential(conv(), norm()), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.sum()))
    fold(model, kept=1)
    assert_same(seen[-2], seen[-1])


def test_a_hook_that_reads_the_norms_output_still_runs():
    model, seen = nn.Sequential(conv(), norm()), []
    model[1].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    fold(model)
    assert seen[-2] is not seen[-1]
    assert_same(seen[-2], seen[-1])


def test_a_convs_output_that_is_overwritten_through_a_view_keeps_the_norm():
    fold(net(" def forward(self, x):\n  y = self.conv(x)\n  y[:, :2].relu_()\n  return self.bn(y)"), kept=1)


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.LeakyReLU(inplace=True)])
def test_an_op_in_place_after_a_removed_norm_spares_the_other_readers(activation):
    source = " def forward(self, x):\n  y = self.conv(x)\n  return self.a(self.act(self.bn(y))), self.b(y)"
    fold(net(source, bn=norm(signs="positive"), act=activation, a=conv(), b=conv(padding=0)))


def test_a_clamp_in_place_spares_the_models_input():
    folded, x = fold(nn.Sequential(norm(), nn.ReLU(inplace=True), conv(padding=0)), exhaustive=True), image()
    given = x.clone()
    folded(given)
    assert torch.equal(given, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_recurrent_layer_absorbs_the_norm_before_it(kind, bidirectional):
    rnn = kind(4, 3, 2, batch_first=True, bidirectional=bidirectional)
    source = " def forward(self, x): return self.rnn(self.bn(x).transpose(1, 2))"
    model, x = net(source, conv=None, bn=norm(4, nn.BatchNorm1d), rnn=rnn), torch.randn(3, 4, 7)
    assert_same(model(x), fold(model, torch.randn(2, 4, 5))(x))


def test_a_layer_scale_goes_and_holds_for_any_rank():
    model = nn.Sequential(nn.Linear(4, 4), layers.LayerScale(4, 1.0)).eval()
    model[1].gamma.data.normal_()
    folded, x = bnfold.fold(model, torch.randn(2, 3, 4))[0], torch.randn(5, 4)
    assert not isinstance(folded[1], layers.LayerScale)
    assert_same(model(x), folded(x))


def test_a_scale_along_the_width_is_not_taken_for_one_along_the_channels():
    model = nn.Sequential(conv(), layers.LayerScale(4, 1.0), norm()).eval()
    model[1].gamma.data.normal_()
    x = image(size=4)
    assert_same(model(x), bnfold.fold(model, image(size=4))[0](x))


def with_statistics(name):
    model = timm.create_model(name, num_classes=5).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.uniform_(0.7, 1.5)
            layer.running_mean.normal_(0, 0.1)
            layer.weight.data.uniform_(0.4, 0.9)[::3] *= -1
            layer.bias.data.normal_(0, 0.1)
    return model


def convs(model):
    return sum(isinstance(layer, nn.Conv2d) for layer in model.modules())


@pytest.mark.parametrize(
    ("name", "kept"), [("repvgg_a0", 0), ("mobileone_s0", 0), ("resnetv2_50", 1), ("densenet121", 1)]
)
@torch.no_grad()
def test_timm_models_keep_only_the_norms_that_a_public_method_exposes(name, kept):
    model, x = with_statistics(name), image(2, 64, 3)
    folded = fold(model, image(1, 32, 3), kept=kept, because="forward_", exhaustive=True)
    assert_same([model(x), model.forward_intermediates(x)], [folded(x), folded.forward_intermediates(x)])
    assert convs(folded) == convs(timm.utils.reparameterize_model(model))
    assert not any(hasattr(block, "reparameterize") for block in folded.modules())
