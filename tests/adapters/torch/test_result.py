"""What the user gets back, and what stays as it was."""

import copy
import io
import random
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from timm.layers import BatchNormAct2d
from torch import nn
from torch.jit._script import script  # Public only in older PyTorch.
from torch.jit._trace import trace
from torch.overrides import TorchFunctionMode

import bnfold
from bnfold.adapters import torch as adapter
from bnfold.adapters.protocol import Request
from bnfold.plan import plan
from tests.adapters.torch.parts import assert_same, conv, fold, image, net, norm


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = (nn.Sequential(conv(kernel_size=k, padding=k // 2), norm()) for k in (3, 1))
        self.bare = norm()

    def forward(self, x):
        return self.wide(x) + self.narrow(x) + self.bare(x)


class BranchesAndMore(Branches):
    def forward(self, x):
        total = self.narrow(x)
        total += self.wide(x)
        return torch.tanh(total + self.bare(x))


def every_stand_in():
    clamped = (norm(kind=BatchNormAct2d), conv(padding=0))
    return nn.Sequential(conv(bias=False), norm(), nn.Tanh(), Branches(), BranchesAndMore(), *clamped).eval()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def in_onnx_runtime(model):
    onnxruntime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    torch.onnx.export(model, (image(),), file, dynamo=False, input_names=["x"])
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


USES = {
    "deepcopy": copy.deepcopy,
    "save": pickled,
    "script": script,
    "trace": lambda model: trace(model, image()),
    "fx": torch.fx.symbolic_trace,
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model: torch.export.export(model, (image(),)).module(),
    "onnx": in_onnx_runtime,
    "fold again": lambda model: bnfold.fold(model, image())[0],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_result_works_with_pytorchs_tools(use):
    model, x = every_stand_in(), image()
    assert_same(model(x), use(fold(model, exhaustive=True))(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_the_result_keeps_the_dtype(dtype):
    model, x = every_stand_in().to(dtype), image().to(dtype)
    folded = fold(model, x, exhaustive=True)
    assert {tensor.dtype for tensor in folded.state_dict().values()} == {dtype}
    assert_same(model(x), folded(x), 32 * torch.finfo(dtype).eps)


def test_the_original_and_the_random_state_are_untouched():
    model = nn.Sequential(conv(), norm(), nn.Dropout(), nn.utils.parametrizations.weight_norm(conv()), norm()).train()
    model[0].register_forward_pre_hook(lambda module, inputs: None)
    x, weights = image(), copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), random.getstate(), torch.backends.cudnn.conv.fp32_precision
    folded, _ = bnfold.fold(model, x)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), torch.backends.cudnn.conv.fp32_precision)
    assert all(module.training for module in model.modules())
    assert not any(module.training for module in folded.modules())
    assert [len(each[0]._forward_pre_hooks) + len(each[0]._forward_hooks) for each in (model, folded)] == [1, 1]
    for tensor in folded.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_verification_runs_without_tf32():
    model, seen = nn.Sequential(conv(), norm()), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    bnfold.fold(model, image())
    assert seen == {"ieee"}


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_model_may_use_the_older_precision_switches(precision):
    source = (
        " def forward(self, x):\n  self.seen(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)\n"
        "  with torch.backends.cudnn.flags(enabled=False): return self.bn(self.conv(x))"
    )
    seen = set()
    torch.set_float32_matmul_precision(precision)
    try:
        fold(net(source, seen=lambda *switches: seen.update(switches)), image())
        assert seen == {False}
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == (precision, True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_precision_set_for_one_op_survives():
    torch.backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        fold(nn.Sequential(conv(), norm()))
        assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == ("tf32", "ieee")
    finally:
        torch.backends.cudnn.rnn.fp32_precision = "tf32"


def test_a_model_with_state_comes_back_in_its_first_state():
    model = net(
        " def forward(self, x):\n  self.n += 1\n  self.total.add_(1)\n"
        "  return self.bn(self.conv(x)) * self.n * self.total",
        n=0,
    )
    model.register_buffer("total", torch.zeros(()))
    assert fold(model).n == model.n == 1


def test_training_the_result_warns_and_then_raises():
    folded = fold(every_stand_in())
    with pytest.warns(UserWarning, match="eval mode"):
        folded.train()
    with pytest.raises(RuntimeError, match="train the original"):
        folded(image())


def test_checkpoints_do_not_cross_between_the_two_models_even_loosely():
    model = every_stand_in()
    folded = fold(model)
    copy.deepcopy(folded).load_state_dict(folded.state_dict())
    for source, target in ((folded, copy.deepcopy(model)), (model, folded)):
        with pytest.raises(RuntimeError, match="size mismatch"):
            target.load_state_dict(source.state_dict(), strict=False)


def test_a_transformers_model_folds_and_from_pretrained_refuses_it(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    model, x = transformers.ResNetForImageClassification(config).eval(), image(2, 32, 3)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.load_state_dict(norm(layer.num_features).state_dict())
    folded = fold(model, {"pixel_values": image(1, 32, 3)})
    assert_same(model(x, output_hidden_states=True), folded(x, output_hidden_states=True))
    folded.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


@dataclass
class Answer:
    scores: torch.Tensor
    extras: dict


def test_keywords_arrays_and_dataclass_outputs_are_understood():
    source = " def forward(self, *, x, gain): return self.answer(self.bn(self.conv(x)), {'gain': gain * x})"
    model, x = net(source, answer=Answer), image()
    folded = fold(model, {"x": np.zeros((1, 4, 5, 5)), "gain": 2})
    assert_same(model(x=x, gain=3), folded(x=x, gain=3))


def test_a_dict_that_is_no_set_of_keywords_is_one_argument():
    fold(net(" def forward(self, batch): return self.bn(self.conv(batch['image']))"), {"image": image()})


def test_folding_works_under_inference_mode():
    model = every_stand_in()
    with torch.inference_mode():
        fold(model)


@pytest.mark.parametrize("build", [every_stand_in, lambda: nn.Sequential(nn.utils.spectral_norm(conv()), norm())])
def test_each_region_gives_the_same_values_on_its_own(build):
    subject = adapter.open_model(build(), Request())
    planned = plan(subject.read([subject.sample(image())]), exhaustive=True)
    folded = subject.write(planned.edits)
    assert planned.regions
    for region in planned.regions:
        given = {tensor: image().numpy() for tensor in region.sources}
        assert_same(
            *(list(each.region_runner(region.sources, region.checks)(given).values()) for each in (subject, folded))
        )


def test_verify_rejects_a_wrong_epsilon():
    model = nn.Sequential(conv(), norm()).eval()
    wrong = copy.deepcopy(model)
    wrong[1].eps = 1e-5
    assert bnfold.verify(model, fold(model), image()).ok
    assert not bnfold.verify(model, fold(wrong), image()).ok


def uncopyable():
    return net(" def forward(self, x): return x", lock=threading.Lock())


def with_closure():
    model = net(" def forward(self, x): return self.run(x)").train()
    model.run = lambda x: model.bn(model.conv(x))
    return model


@pytest.mark.parametrize(
    ("build", "examples", "options", "message"),
    [
        (conv, [], {}, "example"),
        (conv, [torch.zeros(1, 5, 6, 6)], {}, "Conv2d raised RuntimeError"),
        (conv, [torch.zeros(1, 4, 6, 6)], {"outputs": ["y"]}, "outputs= does not apply"),
        (lambda: nn.LazyConv2d(4, 3), [torch.zeros(1, 4, 6, 6)], {}, "without values"),
        (lambda: script(conv()), [torch.zeros(1, 4, 6, 6)], {}, "that it came from"),
        (lambda: torch.compile(conv()), [torch.zeros(1, 4, 6, 6)], {}, "that it came from"),
        (uncopyable, [torch.zeros(1)], {}, "cannot be copied"),
        (with_closure, [torch.zeros(2, 4, 6, 6)], {}, r"model\.eval\(\)"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_bad_input_gets_one_clear_error(build, examples, options, message):
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(build(), *examples, **options)


def test_files_are_left_to_pytorch(tmp_path):
    with pytest.raises(bnfold.InputError, match=r"torch\.save"):
        bnfold.save(conv(), tmp_path / "model.pt")
    with pytest.raises(bnfold.InputError, match=r"bnfold\.fold"):
        adapter.load(tmp_path / "model.pt", trust_code=True)


def test_a_long_region_is_verified_without_holding_all_its_tensors():
    results, alive = [], []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function is nn.functional.avg_pool2d:
                results.append(weakref.ref(result))
                alive.append(sum(each() is not None for each in results))
            return result

    model = nn.Sequential(nn.Threshold(99, 0), conv(bias=False), *(nn.AvgPool2d(1) for _ in range(20)), norm())
    with Watch():
        _, report = bnfold.fold(model, image())
    assert "verified on their own" in str(report)
    assert max(alive) < 5


@pytest.mark.filterwarnings("ignore")
def test_a_result_that_was_saved_without_the_later_settings_still_runs():
    model, x = every_stand_in(), image()
    folded = fold(model, exhaustive=True)
    for layer in folded.modules():
        vars(layer).pop("rank" if type(layer).__name__ == "Merged" else "contiguous", None)
    assert_same(model(x), pickled(folded)(x))
