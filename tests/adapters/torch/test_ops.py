"""Each op is read as PyTorch computes it, however the call is spelled; or it lets nothing through."""

import pytest
import torch
from torch import nn

import bnfold
from tests.adapters.torch.parts import assert_same, conv, fold, image, net, norm


def then_norm(expression):
    """`a` and `b` are the outputs of two convs, and `k` has a constant for each channel."""
    source = f" def forward(self, x):\n  a, b, k = self.conv(x), self.other(x), self.k\n  return self.bn({expression})"
    return net(source, other=conv(), k=torch.rand(4, 1, 1) + 0.5)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.rsub(a, b)",
        "torch.rsub(a, b, alpha=3)",
        "torch.sub(other=a, input=b, alpha=2)",
        "torch.add(other=a, input=b, alpha=2)",
        "torch.sub(x2=a, x1=b)",
        "torch.mean(x=a, axis=2, keepdims=True)",
        "torch.cat([a[:, :1], b[:, 1:]], axis=-3)",
        "a.sub_(b, alpha=2)",
        "a + a - b",
        "F.avg_pool2d(a, 4, 3, ceil_mode=True)",
        "F.avg_pool2d(a, 3, 2, 1, True, False)",
        "F.interpolate(a, scale_factor=0.7, mode='bicubic', antialias=True)",
        "F.interpolate(a, scale_factor=1.7, mode='bicubic')",
        "F.pad(a, (1, -1, 0, 2), 'replicate')",
        "a.transpose_(2, 3)",
    ],
)
def test_a_norm_folds_back_through(expression):
    fold(then_norm(expression))


def with_constant(body):
    """A conv, a module with this body and a constant `self.k` for each channel, and a batch norm."""
    layer = net(f" def forward(self, x):\n  {body}", conv=None, bn=None, k=nn.Parameter(torch.rand(4, 1, 1) + 0.5))
    return nn.Sequential(conv(), layer, norm())


@pytest.mark.parametrize(
    "expression", ["torch.rsub(x, self.k, alpha=3)", "torch.sub(x1=self.k, x2=x)", "x.sub(x2=self.k)", "2 - x / self.k"]
)
def test_a_norm_folds_back_through_a_constant(expression):
    fold(with_constant(f"return {expression}"))


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize(
    "expression",
    [
        "torch.add(a, b, alpha=k[0, 0, 0])",
        "a.add(2, b)",
        "a.add(2, other=b)",
        "F.hardtanh(a, -k[0, 0, 0], k[0, 0, 0])",
        "a.clamp(1, -1)",
        "F.avg_pool2d(a, 3, 2, 1)",
    ],
)
def test_a_norm_stays_after(expression):
    fold(then_norm(expression), kept=1)


def test_a_vector_as_a_weight_absorbs_nothing():
    source = " def forward(self, x): return F.linear(self.bn(x)[0], self.w)"
    model = net(source, conv=None, bn=norm(4, nn.BatchNorm1d), w=nn.Parameter(torch.randn(4)))
    fold(model, torch.randn(2, 4), kept=1)


def test_a_conv_on_an_unbatched_input_absorbs_nothing():
    fold(nn.Sequential(conv(), norm(4, nn.BatchNorm1d)), torch.randn(4, 4, 4), kept=1)


class CallsTheOp(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return torch.batch_norm(x, self.weight, self.bias, *statistics, False, 0.1, self.eps, False)


def test_the_bare_op_can_be_verified_on_its_own():
    """Behind an input of zeros and no bias, the whole model's run says nothing."""
    model = nn.Sequential(nn.Threshold(99, 0), conv(bias=False), norm(kind=CallsTheOp))
    _, report = bnfold.fold(model, image())
    assert report.removed
    assert "verified on their own" in str(report)


@pytest.mark.parametrize(
    "body",
    [
        "return self.k / x",
        "return torch.div(other=x, input=self.k)",
        "return torch.div(x, self.k, rounding_mode='floor')",
        "c = self.k.clone(); v = c[:2]; y = x * c; v.zero_(); return y",
    ],
)
def test_a_norm_stays_after_what_only_looks_like_a_constant_map(body):
    fold(with_constant(body), kept=1)


@pytest.mark.parametrize("view", ["[:, :2]", ".flatten(1)", ".data"])
def test_an_unseen_write_to_a_view_of_the_input_does_not_reach_a_removed_norms_output(view):
    source = (
        " def forward(self, x, flag=False):\n  x = x.tanh()\n  y = self.bn(x)\n"
        f"  if flag: x{view}.zero_()\n  return self.conv(y)"
    )
    model, x = net(source, conv=conv(padding=0)), image()
    assert_same(model(x, True), fold(model)(x, True))


@pytest.mark.parametrize("view", ["data", "detach()", "data[:2]", "detach().view(4, -1).T"])
def test_weights_that_another_call_changes_through_a_view_are_not_folded(view):
    source = (
        f" def forward(self, x, flag=False):\n  if flag: self.conv.weight.{view}.clamp_(-0.05, 0.05)\n"
        "  return self.bn(self.conv(x))"
    )
    model, x = net(source), image()
    folded = fold(model, kept=1)
    assert_same(model(x, True), folded(x, True))


@pytest.mark.parametrize("parts", ["a, y, b", "a.relu(), y, b.relu()"])
def test_a_concat_of_parts_that_may_have_other_sizes_carries_no_channels(parts):
    source = (
        " def forward(self, x, flag=False):\n  a, y, b = self.a(x), self.bn(x), self.b(x)\n  if flag: a, b = b, a\n"
        f"  return self.conv(torch.cat([{parts}], 1))"
    )
    model, x = net(source, a=conv(4, 1), b=conv(4, 3), conv=conv(8, padding=0)), image()
    assert_same(model(x, True), fold(model, kept=1)(x, True))


def test_a_pad_that_may_reach_other_axes_carries_no_channels():
    source = (
        " def forward(self, x, flag=False):\n"
        "  return self.bn(F.pad(self.conv(x), (0, 0, 0, 0, 1, -1) if flag else (1, 1), 'constant'))"
    )
    model, x = net(source, bn=norm()), image()
    model.bn.running_mean.zero_()
    model.bn.bias.data.zero_()
    assert_same(model(x, True), fold(model, kept=1)(x, True))


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("then", [".view(len(x), -1)", ".tanh().view(len(x), -1)", ".mT.mT.view(-1)"])
def test_a_removed_norm_still_gives_the_layout_that_a_view_needs(then, length):
    source = f" def forward(self, x): return self.bn(self.conv(x).transpose(1, 2)){then}"
    model, x = net(source, conv=nn.Linear(3, 4), bn=norm(4, nn.BatchNorm1d)), torch.randn(3, 6, 3)
    assert_same(model(x), fold(model, torch.randn(2, length, 3))(x))


def test_a_view_after_a_removed_norm_takes_an_input_of_any_layout():
    source = " def forward(self, x): return self.conv(self.bn(x).view(len(x), -1))"
    model, x = net(source, conv=nn.Linear(16, 2)), image(size=2).mT
    assert_same(model(x), fold(model, image(size=2))(x))


def test_a_removed_norm_still_gives_the_channels_last_layout_that_a_view_needs():
    source = " def forward(self, x): return self.bn(self.conv(x)[:, :4]).permute(0, 2, 3, 1).view(len(x), -1)"
    fold(net(source, conv=conv(4, 6).to(memory_format=torch.channels_last)))


def test_an_output_that_a_norm_made_contiguous_stays_so():
    model = net(" def forward(self, x): return self.bn(self.conv(x).mT)")
    assert fold(model)(image()).is_contiguous()


def test_a_norm_merged_into_a_dense_layer_raises_on_another_rank():
    source = " def forward(self, x): return self.conv(x) + self.bn(x)"
    folded = fold(net(source, conv=nn.Linear(4, 4), bn=norm(4, nn.BatchNorm1d)), torch.randn(2, 4))
    with pytest.raises(AssertionError, match="another rank"):
        folded(torch.randn(2, 4, 4))


@pytest.mark.parametrize(
    "draw",
    ["F.gumbel_softmax(self.k, dim=0)", "F.rrelu(-self.k, training=True)", "torch.binomial(self.k * 99, self.k / 2)"],
)
def test_a_random_draw_from_weights_is_no_constant(draw):
    folded, x = fold(with_constant(f"return x * {draw}"), image(), kept=1), image()
    assert not torch.equal(folded(x), folded(x))


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return torch.tanh(input=super().forward(x))


def test_an_activation_that_gets_its_input_by_keyword_follows_the_removed_norm():
    fold(nn.Sequential(conv(), norm(kind=NormThenTanh)))


@pytest.mark.parametrize(
    "update",
    [
        "F.batch_norm(x, self.bn.running_mean, self.bn.running_var, training=True)",
        "torch.batch_norm(x, None, None, self.bn.running_mean, self.bn.running_var, True, 0.5, 1e-3, False)",
        "F.instance_norm(x, self.bn.running_mean, self.bn.running_var)",
        "self.bn.running_mean.data.add_(1)",
        "self.bn.reset_running_stats()",
    ],
)
@pytest.mark.parametrize("when", ["flag", "True"])
def test_statistics_that_other_code_updates_are_not_folded(update, when):
    source = f" def forward(self, x, flag=False):\n  if {when}: {update}\n  return self.bn(self.conv(x))"
    model, x = net(source), image()
    folded, report = bnfold.fold(model, image())
    assert not report.removed
    assert_same(model(x, True), folded(x, True))
