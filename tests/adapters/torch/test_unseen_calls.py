"""A fold holds for flags, sizes, data and methods that the example did not use; or the batch norm stays."""

import builtins
import sys
from collections import ChainMap, UserDict, deque
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._script import script

import bnfold
from tests.adapters.torch.parts import assert_same, conv, fold, image, net, norm

# Each body runs conv then bn when `flag` is false, and makes a fold wrong when it is true.
UNSAFE = {
    "skipped": "y = self.conv(x)\nreturn y if flag else self.bn(y)",
    "returned": "y = self.conv(x)\nz = self.bn(y)\nreturn (y, z) if flag else z",
    "read later": "y = self.conv(x)\nz = self.bn(y)\nif flag: z = z + y\nreturn z",
    "other input": "return self.bn(x if flag else self.conv(x))",
    "conv reused": "z = self.bn(self.conv(x))\nreturn self.conv(z) if flag else z",
    "norm reused": "z = self.bn(self.conv(x))\nreturn self.bn(z) if flag else z",
    "changed in place": "y = self.conv(x)\nif flag: y.relu_()\nreturn self.bn(y)",
    "item set": "y = self.conv(x)\nif flag: y[:, 0] = 0\nreturn self.bn(y)",
    "loop count": "y = self.conv(x)\nfor _ in range(1 + flag): y = self.bn(y)\nreturn y",
    "while": "y = self.bn(self.conv(x))\nwhile flag: y, flag = self.bn(y), False\nreturn y",
    "chosen layer": "return (self.other if flag else self.bn)(self.conv(x))",
    "indexed layer": "return [self.bn, self.other][flag](self.conv(x))",
    "named layer": "return getattr(self, 'other' if flag else 'bn')(self.conv(x))",
    "dict of layers": "return {False: self.bn, True: self.other}[flag](self.conv(x))",
    "grown list": "fs = [self.conv]\nif not flag: fs.append(self.bn)\nfor f in fs: x = f(x)\nreturn x",
    "list of results": "ys = [self.conv(x)]\nif flag: ys[0] = x\nreturn self.bn(ys[0])",
    "aliased list": "ys = [self.conv(x)]\nzs = ys\nif flag: zs.insert(0, x)\nreturn self.bn(ys[0])",
    "appended": "ys = []\nys.append(self.conv(x))\nz = self.bn(ys[0])\nreturn ys if flag else z",
    "appended to a stored list": "ys = []\nself.ys = ys\nys.append(self.conv(x))\nz = self.bn(ys[0])\n"
    "return self.ys if flag else z",
    "appended through an alias": "ys = []\nd = (ys,)\nys.append(self.conv(x))\nz = self.bn(ys[0])\n"
    "return d if flag else z",
    "dict of results": "d = {'y': self.conv(x)}\nif flag: d.update(y=x)\nreturn self.bn(d['y'])",
    "prefix": "for f in [self.conv, self.bn][: 2 - flag]: x = f(x)\nreturn x",
    "early break": "for f in self.children():\n x = f(x)\n if flag or f is self.bn: break\nreturn x",
    "closure": "y = self.conv(x)\nget = lambda: y\nz = self.bn(y)\nreturn get() if flag else z",
    "nonlocal": "y = self.conv(x)\ndef f():\n nonlocal y\n y = x\nif flag: f()\nreturn self.bn(y)",
    "handler": "y = self.conv(x)\ntry:\n assert not flag\n return self.bn(y)\nexcept AssertionError:\n return y",
    "generator": "def g():\n y = self.conv(x)\n if flag: yield y\n yield self.bn(y)\nreturn list(g())",
    "map": "return next(map(self.conv, [x])) if flag else self.bn(self.conv(x))",
    "new sequential": "return nn.Sequential(self.conv)(x) if flag else self.bn(self.conv(x))",
    "direct forward": "return self.conv.forward(x) if flag else self.bn(self.conv(x))",
    "stored flag": "self.mode = flag\ny = self.conv(x)\nreturn y if self.mode else self.bn(y)",
    "global flag": "global G\nG = flag\ny = self.conv(x)\nreturn y if G else self.bn(y)",
    "locals": "y = self.conv(x)\nreturn locals()['y'] if flag else self.bn(y)",
    "open scale": "return self.bn(self.conv(x) * (1 + flag))",
    "open axis": "return self.bn(self.conv(x).transpose(2 - flag, 3)[..., :4, :4][:, :4])",
    "open dropout": "return self.bn(F.dropout(self.conv(x), 1.0, training=flag))",
    "open function": "return self.bn((torch.relu if flag else torch.clone)(self.conv(x)))",
    "open weight": "return self.bn(F.conv2d(x, self.other.weight if flag else self.conv.weight, self.conv.bias))",
    "swapped": "a, b = self.conv(x), self.other(x)\nif flag: a, b = b, a\nreturn self.bn(torch.cat([a, b], 1)[:, 2:6])",
}


def with_flag(body):
    lines = "".join(f"\n  {line}" for line in body.splitlines())
    return net(f" def forward(self, x, flag=False):{lines}", other=conv(), mode=False)


@pytest.mark.parametrize("body", UNSAFE.values(), ids=UNSAFE)
def test_a_flag_that_the_example_left_off_still_works(body):
    model = with_flag(body)
    folded, x = fold(model, kept=1), image()
    assert_same(model(x, True), folded(x, True))


HOLDERS = {
    "deque": (lambda layer: deque([layer]), "self.held[0]"),
    "deque's method": (lambda layer: deque([layer]), "self.held.copy()[0]"),
    "UserDict": (lambda layer: UserDict(f=layer), "self.held['f']"),
    "ChainMap": (lambda layer: ChainMap({"f": layer}), "self.held['f']"),
    "UserDict's method": (lambda layer: UserDict(f=layer), "self.held.get('f')"),
    "nested": (lambda layer: deque([SimpleNamespace(f=[layer])]), "self.held[0].f[0]"),
    "slots": (lambda layer: deque([make_dataclass("Holder", ["f"], slots=True)(layer)]), "self.held[0].f"),
    "method": (lambda layer: deque([layer.forward]), "self.held[0]"),
    "weight": (lambda layer: deque([layer.weight]), "(lambda x: F.conv2d(x, self.held[0]))"),
    "array": (lambda layer: np.array([layer]), "self.held[0]"),
}
if sys.version_info >= (3, 15):
    HOLDERS["frozendict"] = (lambda layer: builtins.frozendict(f=layer), "self.held['f']")
    HOLDERS["frozendict's values"] = (lambda layer: builtins.frozendict(f=layer), "[*self.held.values()][0]")


@pytest.mark.parametrize(("hold", "fetch"), HOLDERS.values(), ids=HOLDERS)
def test_a_layer_that_any_container_holds_keeps_its_result(hold, fetch):
    model, x = with_flag(f"return {fetch}(x) if flag else self.bn(self.conv(x))"), image()
    model.held = hold(model.conv)
    assert_same(model(x, True), bnfold.fold(model, x)[0](x, True))


SAFE = {
    "branch after": "y = self.bn(self.conv(x))\nreturn y.relu() if flag else y",
    "branch before": "if flag: x = x.flip(2)\nreturn self.bn(self.conv(x))",
    "branch between": "y = self.conv(x)\nk = 2 if flag else 1\nreturn self.bn(y) * k",
    "same run in both arms": "if flag: return self.bn(self.conv(-x))\nreturn self.bn(self.conv(x))",
    "guard": "y = self.conv(x)\nif y.dim() != 4 or y.shape[1] < 2: raise ValueError(y.shape)\nreturn self.bn(y)",
    "attribute": "y = self.conv(x)\nreturn y if self.mode else self.bn(y)",
    "open loop": "for _ in range(1 + flag): x = self.bn(self.conv(x))\nreturn x",
    "loop over layers": "for i, f in enumerate([self.conv, self.bn]): x = f(x)\nreturn x",
    "comprehension": "return [self.bn(self.conv(y)) for y in (x, -x)[: 1 + flag]]",
    "with": "with torch.no_grad():\n y = self.conv(x)\n y = self.bn(y)\nreturn y",
    "try": "try:\n return self.bn(self.conv(x))\nexcept KeyError:\n return x",
    "helper": "def run(y, *fs, **k):\n for f in fs: y = f(y, **k)\n return y\nreturn run(x, self.conv, self.bn)",
    "formatted name": "n = 'n'\nreturn getattr(self, f'b{n}')(self.conv(x))",
    "weight read": "y = self.bn(self.conv(x))\nreturn F.conv_transpose2d(y, self.conv.weight) if flag else y",
    "statistics read": "y = self.bn(self.conv(x))\nreturn y * self.bn.running_var.sum() * self.bn.eps if flag else y",
    "joined": "ys = [f(x) for f in (self.conv, self.other)]\nreturn self.bn(torch.cat(ys, 1)[:, 2:6])",
    "appended": "ys = []\nfor f in (self.conv, self.other): ys.append(f(x))\nreturn self.bn(torch.cat(ys, 1)[:, 2:6])",
    "checkpoint": "run = torch.utils.checkpoint.checkpoint\nreturn self.bn(run(self.conv, x, use_reentrant=False))",
    "unflattened": "return self.bn(self.conv(x).flatten(2).unflatten(2, (2, -1)).mT)",
    "summed": "return self.bn(sum(f(x) for f in (self.conv, self.other)))",
    "sized view": "y = self.conv(x)\nn, c, h, w = y.shape\nreturn self.bn(y.view(n, c, w, h))",
}


@pytest.mark.parametrize("body", SAFE.values(), ids=SAFE)
def test_code_that_cannot_matter_does_not_stop_a_fold(body):
    model = with_flag(body)
    folded, x = fold(model), image()
    assert_same(model(x, True), folded(x, True))


@pytest.mark.parametrize("test", ["x.shape[-1] > 7", "x.mean() > 5", "len(x) > 2"])
def test_a_branch_on_size_or_data_keeps_the_norm(test):
    model = net(f" def forward(self, x):\n  y = self.conv(x)\n  return y if {test} else self.bn(y)")
    x = image(3, 8) + 9
    assert_same(model(x), fold(model, kept=1)(x))


FORWARD = " def forward(self, x): return self.bn(self.conv(x))\n"


@pytest.mark.parametrize(
    ("method", "kept"),
    [
        ("return self.conv(x)", 1),
        ("return self.bn(x)", 1),
        ("return self._inner(x)\n def _inner(self, x): return self.conv(x)", 1),
        ("return [f(x) for f in self.children()]", 1),
        ("return torch.utils.checkpoint.checkpoint(self.conv, x, use_reentrant=False)", 1),
        ("return self.bn(self.conv(x)).mean()", 0),
        ("return F.conv2d(x, self.conv.weight)", 0),
    ],
)
def test_another_public_method_keeps_its_result(method, kept):
    model = net(f"{FORWARD} def features(self, x):\n  {method}")
    x = image()
    assert_same(model.features(x), fold(model, kept=kept).features(x))


def test_methods_that_only_edit_the_model_do_not_stop_a_fold():
    source = (
        f"{FORWARD} def reset(self, gain=1):\n  for m in self.modules():\n   if isinstance(m, nn.BatchNorm2d):\n"
        "    nn.init.constant_(m.weight, gain)\n def cut(self): self.bn = nn.Identity()\n"
        " def head(self): return self.conv"
    )
    assert type(fold(net(source)).conv) is nn.Conv2d


def test_the_reason_names_the_branch_and_a_second_example_covers_it():
    model = with_flag("y = self.conv(x)\nz = self.bn(y).tanh()\nif flag: z = z + self.other(y)[..., :1, :1]\nreturn z")
    model.other = conv(padding=0)
    (entry,) = bnfold.inspect(model, image()).kept
    assert "no example took" in entry.reason
    assert "add an example" in entry.remedy
    folded, x = fold(model, (image(), False), (image(), True)), image()
    assert_same([model(x), model(x, True)], [folded(x), folded(x, True)])


def test_trusted_examples_fold_past_an_open_branch():
    fold(with_flag(UNSAFE["skipped"]), trust_examples=True)


def test_trusted_examples_still_keep_a_tensor_that_is_stored():
    model = net(" def forward(self, x):\n  self.last = y = self.conv(x)\n  return self.bn(y)")
    folded = fold(model, trust_examples=True, kept=1)
    assert_same(model.last, folded.last)


def test_a_fold_for_one_rank_raises_on_another():
    model = nn.Sequential(nn.Linear(4, 4), norm(4, nn.BatchNorm1d)).eval()
    folded = fold(model, torch.randn(3, 4))
    with pytest.raises(AssertionError, match="another rank"):
        folded(torch.randn(3, 4, 4))


def test_a_view_that_relies_on_the_size_does_not_carry_channels():
    model = net(" def forward(self, x): return self.fc(self.bn(x).view(-1, 16))", conv=None, fc=nn.Linear(16, 2))
    x = image(size=4)
    assert_same(model(x), fold(model, image(size=2), kept=1)(x))


def test_a_view_by_the_batch_size_carries_channels():
    model = net(" def forward(self, x): return self.fc(self.bn(x).view(x.size(0), -1))", conv=None, fc=nn.Linear(16, 2))
    x = image(5, size=2)
    assert_same(model(x), fold(model, image(size=2))(x))


def test_an_unseen_write_to_the_input_does_not_reach_a_removed_norms_output():
    model = with_flag("x = x.tanh()\ny = self.bn(x)\nif flag: x.zero_()\nreturn self.conv(y)")
    model.conv = conv(padding=0)
    x = image()
    assert_same(model(x, True), fold(model)(x, True))


@pytest.mark.parametrize(("ends", "kept"), [([1, 2], 0), ([0, 2], 1)])
def test_a_prefix_that_ends_where_a_table_says_exposes_only_those_places(ends, kept):
    source = (
        " def forward(self, x, stage=-1):\n  for i, layer in enumerate(self.layers[: self.ends[stage] + 1]):\n"
        "   x = layer(x)\n  return x"
    )
    model = net(source, conv=None, bn=None, layers=nn.Sequential(conv(), norm(), nn.Tanh()), ends=ends)
    x = image()
    assert_same(model(x, 0), fold(model, kept=kept)(x, 0))


def test_a_branch_whose_size_is_read_is_not_merged_away():
    body = "y = self.other(x); return (self.bn(self.conv(x)) + y) / y.shape[1]"
    fold(net(f" def forward(self, x):\n  {body}", other=conv(kernel_size=1, padding=0)))


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_part_is_opaque():
    fold(nn.Sequential(conv(), norm(), script(nn.Sequential(conv(), nn.Tanh())), conv(), norm()))


@pytest.mark.parametrize(
    "method",
    [
        " @__import__('functools').lru_cache\n def features(self, x): return self.conv(x)",
        " @__import__('functools').singledispatchmethod\n def features(self, x): return self.conv(x)",
        " def _run(self, x, k): return self.conv(x) * k\n features = __import__('functools').partialmethod(_run, k=2)",
        " @property\n def features(self): return lambda x: self.conv(x)",
        " def features(self, x): return vars(self)['_modules']['conv'](x)",
        " def features(self, x, get=__import__('operator').attrgetter): return get('conv')(self)(x)",
    ],
)
def test_a_public_method_in_disguise_keeps_its_result(method):
    model, x = net(FORWARD + method), image()
    assert_same(model.features(x), fold(model, kept=1).features(x))


def test_a_method_that_collects_weights_keeps_its_result():
    model = net(f"{FORWARD} def filters(self):\n  found = {{}}\n  found['w'] = self.conv.weight * 1\n  return found")
    assert_same(model.filters(), fold(model).filters())


class Walking(nn.Module):
    def activations(self, x):
        return [layer(x) for layer in self.children()]


def test_a_method_of_a_base_class_that_names_no_layer_keeps_its_result():
    model, x = net(FORWARD, Walking), image()
    assert_same(model.activations(x), fold(model, kept=1).activations(x))


def test_a_method_that_a_wrapper_hands_on_keeps_its_result():
    source = (
        " def forward(self, x): return self.inner(x)\n def __getattr__(self, name):\n"
        "  inner = super().__getattr__('inner')\n  return inner if name == 'inner' else getattr(inner, name)"
    )
    model = net(source, conv=None, bn=None)
    model._modules["inner"] = net(f"{FORWARD} def features(self, x): return self.conv(x)")
    x = image()
    assert_same(model.features(x), fold(model, kept=1).features(x))


RAW = " def forward(self, x):\n  y = self.conv(x)\n  return y if self.raw else self.bn(y)\n"


def test_a_flag_that_a_public_method_sets_still_works():
    model, x = net(f"{RAW} def set_raw(self, raw): self.raw = raw", raw=False), image()
    folded = fold(model, kept=1)
    model.set_raw(True)
    folded.set_raw(True)
    assert_same(model(x), folded(x))


class Switch:
    def __init__(self, model):
        self.model = model

    def __enter__(self):
        self.model.raw = True

    def __exit__(self, *_):
        self.model.raw = False


def test_a_flag_that_a_context_manager_sets_still_works():
    model = net(f"{RAW} def features(self, x):\n  with self.switch(self): return self(x)", raw=False, switch=Switch)
    x = image()
    assert_same(model.features(x), fold(model, kept=1).features(x))


BRANCHES = {
    "other tensor": "a = self.bn(self.conv(x))\nreturn a + self.other(-x if flag else x)",
    "other inner tensor": "h = x.tanh()\nreturn self.bn(self.conv(h)) + self.other(x if flag else h)",
    "next turn": "h = x\nfor _ in range(1 + flag): h = (self.bn(self.conv(h)) + self.other(x)).relu()\nreturn h",
    "written between": "x = x.tanh()\na = self.bn(self.conv(x))\nif flag: x.relu_()\nreturn a + self.other(x)",
    "input written": "a = self.bn(self.conv(x))\nif flag: x[:, 0] = 0\nreturn a + self.other(x)",
    "new view written": "x = x.tanh()\na = self.bn(self.conv(x))\nif flag: x[:, :2].zero_()\nreturn a + self.other(x)",
    "old view written": "x = x.tanh()\nv = x[:, :2]\na = self.bn(self.conv(x))\nif flag: v.zero_()\n"
    "return a + self.other(x)",
}


@pytest.mark.parametrize("body", BRANCHES.values(), ids=BRANCHES)
def test_branches_that_may_get_different_inputs_are_not_merged(body):
    model, x = with_flag(body), image()
    assert_same(model(x.clone(), True), fold(model)(x.clone(), True))


def test_branches_on_the_models_own_input_are_merged():
    folded = fold(with_flag("return self.bn(self.conv(x)) + self.other(x)"))
    assert sum(isinstance(layer, nn.Conv2d) for layer in folded.modules()) == 1


LISTING = {
    "penalty": "return sum(p.square().sum() for p in self.parameters())",
    "first parameter": "return F.conv2d(x, next(self.conv.parameters()))",
    "state_dict": "return F.conv2d(x, self.state_dict()['conv.weight'])",
    "functional_call": "return torch.func.functional_call(self, {'conv.bias': torch.ones(4)}, (x,))",
    "text of a layer": "return self(x) * ('BatchNorm' in str(self.bn))",
    "text of what holds it": "return self(x) * ('BatchNorm' in str(self))",
}
PLAIN = " def forward(self, x): return self.bn(self.conv(x))\n def other(self, x): "


@pytest.mark.parametrize("body", LISTING.values(), ids=LISTING)
def test_a_method_that_computes_with_listed_weights_keeps_its_result(body):
    model, x = net(PLAIN + body), image()
    assert_same(model.other(x), fold(model, kept=1).other(x))


@pytest.mark.parametrize(
    "body", ["return sum(p.numel() for p in self.parameters())", "return self(x.to(next(self.parameters()).device))"]
)
def test_counting_the_weights_or_asking_their_device_blocks_nothing(body):
    fold(net(PLAIN + body))
