"""Each tuned variant is right on calls that tuning never saw."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.jit._script import script
from torch.nn import functional as F

import bnfold
from bnfold import tuning
from bnfold.adapters.protocol import Request
from bnfold.adapters.torch import open_model
from bnfold.adapters.torch.tuned.program import PackedConv


def unit(*after, size=3, **options):
    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.5, 2)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Conv2d(8, 8, size, **{"padding": size // 2} | options), norm, *after)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c, self.relu = unit(nn.ReLU()), unit(), unit(size=1), nn.ReLU(inplace=True)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def residual(self, x):
    y = self.b(self.a(x))
    y += x
    return self.relu(y)


def projected(self, x):
    return self.relu(self.b(self.a(x)) + self.c(x))


def term_read_by_a_later_fusion(self, x):
    shared = self.a(x)
    early = self.b(shared)
    return early + (self.c(x) + shared)


def input_overwritten_before_the_add(self, x):
    y = self.a(x) * 2 + x
    z = self.b(y)
    return z + self.c(y.mul_(3))


def add_into_the_other_term(self, x):
    y = self.a(x)
    alias = y
    y += self.b(x)
    return self.c(alias)


def conv_read_twice(self, x):
    y = self.b(x)
    return self.a(F.silu(y) * y) + self.c(x)


def branch_on_size(self, x):
    y = self.b(self.a(x))
    return self.c(F.relu(y) if x.shape[-1] == 10 else y)


def added_to_the_argument(self, x):
    return self.relu(self.b(x) + x)


def branch_on_data(self, x):
    y = self.b(self.a(x))
    return self.c(y if x.std() > 0.5 else -y)


def number_taken_from_data(self, x):
    return self.c(self.a(x)) * round(float(x.abs().max()))


def argument_overwritten(self, x):
    return self.c(self.a(x.mul_(2))) + x


def gate(self, x):
    y = self.a(x)
    return self.b(y) + self.c(y.mean((2, 3), keepdim=True))


def stacked(body):
    return lambda: nn.Sequential(unit(nn.ReLU6()), Block(body), Block(body))


def hooked():
    model = nn.Sequential(unit(nn.ReLU()), unit(nn.ReLU()))
    model[0][2].register_forward_pre_hook(lambda _, given: given[0] + 1)
    model[1].register_forward_hook(lambda _, __, result: result * 2)
    return model


def activations():
    kinds = (nn.SiLU(), nn.Hardswish(), nn.LeakyReLU(0.3), nn.GELU("tanh"), nn.Tanh(), nn.Hardsigmoid(), nn.Mish())
    return nn.Sequential(unit(nn.Sigmoid(), groups=8, stride=2), unit(padding_mode="reflect"), *map(unit, kinds))


BODIES = (
    residual,
    projected,
    term_read_by_a_later_fusion,
    input_overwritten_before_the_add,
    add_into_the_other_term,
    conv_read_twice,
    branch_on_size,
    branch_on_data,
    number_taken_from_data,
    argument_overwritten,
    gate,
)
MODELS = {body.__name__: stacked(body) for body in BODIES} | {"hooked": hooked, "activations": activations}


def variant(make, name="packed", size=10):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(2, 8, size, size)
    subject = open_model(bnfold.fold(model, x)[0], Request())
    (found,) = (each for each in subject.variants(subject.sample(x)) if each.name.startswith(name))
    return model, found.build().model


def assert_same(model, tuned, shapes=((2, 8, 10, 10), (1, 8, 7, 13), (5, 8, 24, 24))):
    for shape in shapes:
        x = torch.randn(shape)
        given = x.clone()
        with torch.no_grad():
            torch.testing.assert_close(tuned(given), model(x), rtol=1e-4, atol=1e-5)
        assert torch.equal(given, x)


@pytest.mark.parametrize("name", ["channels last", "packed"])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_variant_is_right_on_other_sizes(make, name):
    model, tuned = variant(make, name)
    assert type(tuned) is type(model)
    assert_same(model, tuned)


def test_an_add_that_broadcasts_only_on_other_sizes_is_right():
    assert_same(*variant(stacked(gate), size=1))


def test_a_residual_block_becomes_two_kernels():
    steps = variant(stacked(residual))[1][1].forward.steps
    assert [(type(step.function), step.function.activation.name, len(step.inputs)) for step in steps] == [
        (PackedConv, "relu", 1),
        (PackedConv, "relu", 2),
    ]


def test_a_packed_model_copies_pickles_exports_and_converts():
    model, tuned = variant(stacked(projected))
    assert_same(model, tuned)
    file, x = io.BytesIO(), torch.randn(2, 8, 10, 10)
    torch.save(tuned, file)
    assert_same(model, torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_same(model, copy.deepcopy(tuned))
    assert_same(model, torch.export.export(tuned, (x,)).module(), [x.shape])
    torch.testing.assert_close(tuned.double()(x.double()).float(), model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("assign", [False, True])
def test_a_packed_model_follows_new_weights(assign):
    model, tuned = variant(stacked(projected))
    assert_same(model, tuned)
    other = stacked(projected)().eval()
    tuned.load_state_dict(bnfold.fold(other, torch.randn(2, 8, 10, 10))[0].state_dict(), assign=assign)
    assert_same(other, tuned)


def test_a_packed_model_runs_a_hook_that_is_added_later():
    model, tuned = variant(stacked(projected))
    for each in (model, tuned):
        each[1].b[1].register_forward_hook(lambda _, __, result: result * 2)
    assert_same(model, tuned)


def test_a_packed_model_runs_a_layer_that_is_swapped_in_or_added_later():
    model, tuned = variant(stacked(projected))
    model[1].relu = tuned[1].relu = nn.Tanh()
    assert_same(model, tuned)
    for each in (model, tuned):
        each[2].a.append(nn.Tanh())
    assert_same(model, tuned)


def test_a_packed_model_runs_when_loaded_in_inference_mode():
    model, tuned = variant(stacked(projected))
    with torch.inference_mode():
        assert_same(model, copy.deepcopy(tuned))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_packed_model_scripts_and_stays_packed():
    model, tuned = variant(activations)
    assert_same(model, script(copy.deepcopy(tuned)))
    assert_same(model, script(tuned))
    assert isinstance(tuned[0].forward.steps[0].function, PackedConv)


def test_a_packed_model_gives_input_gradients_and_refuses_training():
    model, tuned = variant(stacked(residual))
    x = torch.randn(1, 8, 6, 6, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x).sum(), x)[0] for each in (tuned, model)), rtol=1e-3, atol=1e-4
    )
    plain = torch.randn(2, 8, 10, 10)
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(each(forward_ad.make_dual(plain, plain)))[1] for each in (tuned, model)]
    torch.testing.assert_close(*tangents, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(torch.vmap(tuned)(plain[None])[0], model(plain), rtol=1e-4, atol=1e-5)
    with pytest.warns(UserWarning, match="eval"), pytest.raises(RuntimeError, match="folded"):
        tuned.train()(x.detach())


@pytest.mark.parametrize("body", [residual, projected, add_into_the_other_term, added_to_the_argument])
def test_a_packed_model_overwrites_neither_its_argument_nor_an_earlier_result(body):
    model, tuned = variant(lambda: nn.Sequential(Block(body)))
    inputs = [torch.randn(2, 8, 10, 10).to(memory_format=torch.channels_last) for _ in range(3)]
    given = [x.clone() for x in inputs]
    with torch.inference_mode():
        torch.testing.assert_close(list(map(tuned, given)), list(map(model, inputs)), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(given, inputs, rtol=0, atol=0)


def test_a_stored_program_without_steps_runs_its_block():
    model, tuned = variant(stacked(residual))
    vars(tuned.forward).update(steps=(), trace=None)
    assert_same(model, copy.deepcopy(tuned))


def test_a_packed_model_runs_a_global_hook():
    model, tuned = variant(stacked(projected))
    with nn.modules.module.register_module_forward_hook(lambda layer, _, y: y * 2 if type(layer) is nn.ReLU else y):
        assert_same(model, tuned)


def test_the_compiled_variant_is_right_on_other_sizes_and_with_new_weights():
    model, tuned = variant(lambda: unit(nn.ReLU()), "torch.compile")
    assert_same(model, tuned, shapes=[(2, 8, 10, 10), (3, 8, 7, 13)])
    other = unit(nn.ReLU()).eval()
    tuned.load_state_dict(bnfold.fold(other, torch.randn(2, 8, 10, 10))[0].state_dict())
    assert_same(other, tuned)


def test_tune_reports_each_candidate_and_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(tuning, "BUDGET_SECONDS", 0)
    model = stacked(residual)().eval()
    tuned, report = bnfold.fold(model, torch.randn(1, 8, 10, 10), tune=True)
    assert [trial.speedup is not None for trial in report.trials] == [True, True, True, False]
    assert "budget" in report.trials[-1].outcome
    assert_same(model, tuned)
