"""PyTorch on a GPU: folding, tuning, recalibrating and training."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bnfold
from bnfold.layers.torch import BatchNorm, WeightAverage
from tests.adapters.torch.parts import assert_same, conv, fold, image, net, norm
from tests.adapters.torch.test_result import USES, every_stand_in
from tests.adapters.torch.test_topologies import Builder
from tests.layers import reference
from tests.recalibration.reference import error, expected, in_batches, sorted_data
from tests.recalibration.torch_net import network, stored
from tests.topologies import TOPOLOGIES, check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = "cuda"


@pytest.fixture(autouse=True)
def seeded_and_without_tf32():
    torch.manual_seed(0)
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    set_tf32(False)
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


def set_tf32(is_on):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_on


def wide_net():
    """Wide enough for the kernels that use TF32."""
    layers = (layer for _ in range(3) for layer in (conv(64, 64, bias=False), norm(64), nn.ReLU()))
    return nn.Sequential(*layers).eval().to(GPU)


def wide_image(batch=8, size=32):
    return image(batch, size, 64).to(GPU)


@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds(case):
    builder = Builder()
    model = builder.build(case.build).to(GPU)
    folded, other = check(case, model, builder.example.to(GPU)), torch.randn_like(builder.example, device=GPU)
    assert_same(model(other), folded(other))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_result_keeps_the_device_and_dtype(dtype):
    model, x = every_stand_in().to(GPU, dtype), image().to(GPU, dtype)
    folded = fold(model, x, exhaustive=True)
    assert {(tensor.device, tensor.dtype) for tensor in folded.state_dict().values()} == {(x.device, dtype)}
    assert_same(model(x), folded(x), 32 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("source", "target"), [("cpu", GPU), (GPU, "cpu")])
def test_the_result_moves_between_devices(source, target):
    model, x = every_stand_in().to(source), image().to(target)
    folded = fold(model, x.to(source), exhaustive=True)
    assert_same(model.to(target)(x), folded.to(target)(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", ["deepcopy", "save", "script", "fx", "compile"])
def test_the_result_works_with_pytorchs_tools(use):
    model, x = every_stand_in().to(GPU), image().to(GPU)
    assert_same(model(x), USES[use](fold(model, x, exhaustive=True))(x))


@torch.no_grad()
def test_the_result_replays_as_a_cuda_graph():
    model, x = every_stand_in().to(GPU), image().to(GPU)
    folded, graph = fold(model, x, exhaustive=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = folded(x)
    x.normal_()
    graph.replay()
    assert_same(model(x), result)


def test_the_result_runs_under_autocast():
    model, x = every_stand_in().to(GPU), image().to(GPU)
    folded = fold(model, x, exhaustive=True)
    with torch.autocast(GPU, torch.float16):
        assert_same(model(x), folded(x), 32 * torch.finfo(torch.float16).eps)


def test_tf32_neither_fails_a_right_fold_nor_hides_a_wrong_one():
    set_tf32(True)
    model, x = wide_net(), wide_image()
    wrong = copy.deepcopy(model)
    wrong[1].eps = 1e-5
    assert bnfold.verify(model, fold(model, x), x).ok
    assert not bnfold.verify(model, fold(wrong, x), x).ok
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32


def test_noise_inside_the_model_verifies_and_leaves_the_generator_alone():
    model = net(" def forward(self, x): return self.bn(self.conv(x)) + torch.randn_like(x)").to(GPU)
    state = torch.cuda.get_rng_state()
    fold(model, image().numpy())
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_its_weights_in_one_piece(kind):
    source = " def forward(self, x): return self.rnn(self.bn(x).transpose(1, 2))[0]"
    model = net(source, conv=None, bn=norm(kind=nn.BatchNorm1d), rnn=kind(4, 8, batch_first=True)).to(GPU)
    x = torch.randn(2, 4, 5, device=GPU)
    assert_same(model(x), fold(model, x)(x))


def test_a_data_parallel_model_folds():
    model, x = nn.DataParallel(wide_net(), [0]).eval(), wide_image()
    assert_same(model(x), fold(model, x)(x))


def test_an_example_on_another_device_gets_a_clear_error():
    with pytest.raises(bnfold.InputError, match=r"(?i)cuda"):
        bnfold.fold(every_stand_in().to(GPU), image())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tf32", [False, True])
def test_tuning_verifies_the_candidates_for_a_gpu(tf32):
    set_tf32(tf32)
    model, other = wide_net(), wide_image(3, 20)
    tuned, report = bnfold.fold(model, wide_image(), tune=True)
    timed = [trial.name for trial in report.trials if trial.speedup]
    assert timed == ["folded", "channels last, activations in place", "torch.compile with freezing"], report.trials
    set_tf32(False)
    assert_same(model(other), tuned(other))


@pytest.mark.parametrize("options", [{}, {"exact": True, "memory": 20_000}])
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_recalibration_takes_data_from_either_device(device, options):
    x = sorted_data()
    fresh, _ = bnfold.recalibrate(network().to(GPU), in_batches(torch.from_numpy(x).to(device), 7), **options)
    assert {tensor.device.type for tensor in fresh.state_dict().values()} == {GPU}
    assert error(stored(fresh.cpu()), expected(x)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"exact": True, "memory": 8 << 20}])
def test_recalibration_is_exact_with_tf32_on(options):
    set_tf32(True)
    model, x = wide_net(), wide_image(64) + 1
    fresh, _ = bnfold.recalibrate(model, list(x.split(4)), **options)
    truth, _ = bnfold.recalibrate(model.cpu().double(), x.cpu().double())
    assert error(stored(fresh.cpu()), stored(truth)) < 1e-4


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("averaging", ["warmup", "cumulative", "fixed"])
def test_the_layer_follows_its_schedule_without_waiting_for_the_gpu(averaging, unbiased):
    batches, options = reference.batches(12, (6, 5, 3)), {"averaging": averaging, "decay": 0.5, "unbiased": unbiased}
    layer, inputs = BatchNorm(3, device=GPU, **options), [torch.tensor(x, device=GPU).movedim(-1, 1) for x in batches]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x in inputs:
            layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_allclose(stored(layer.cpu())[0], reference.statistics(batches, **options), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("scale", [True, False])
def test_the_layers_gradients_are_the_native_ones(scale, layout, dtype):
    x, gradients = image().to(GPU, dtype, memory_format=layout).requires_grad_(), []
    for layer in (BatchNorm(4, scale=scale, device=GPU), nn.BatchNorm2d(4, device=GPU)):
        loss = (layer(layer(x).relu()).float() ** 3).sum()
        gradients.append(torch.autograd.grad(loss, (x, layer.bias)))
    assert_same(*gradients, 32 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_weight_average_follows_its_schedule(device):
    model, history = nn.Linear(3, 2, device=GPU), reference.batches(12, (2, 3))
    average = WeightAverage(model, decay=0.5, device=device)
    for weights in history:
        model.weight.data.copy_(torch.from_numpy(weights))
        average.update_parameters(model)
    wanted = reference.weight_average(history, "warmup", 0.5)
    np.testing.assert_allclose(average.module.weight.numpy(force=True), wanted, atol=1e-5)
