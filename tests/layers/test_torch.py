import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._script import script

import bnfold
from bnfold.layers.torch import BatchNorm, WeightAverage
from tests.layers import reference


def channels_first(array):
    return torch.from_numpy(array).movedim(-1, 1)


def train(layer, batches):
    for batch in batches:
        layer(channels_first(batch))
    return np.stack([layer.running_mean, layer.running_var])


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("averaging", ["warmup", "cumulative", "fixed"])
@pytest.mark.parametrize("shape", [(6, 3), (6, 5, 3), (2, 2, 2, 2, 2, 3)])
def test_statistics_follow_the_schedule(averaging, unbiased, shape):
    batches, options = reference.batches(12, shape), {"averaging": averaging, "decay": 0.5, "unbiased": unbiased}
    np.testing.assert_allclose(train(BatchNorm(3, **options), batches), reference.statistics(batches, **options), 1e-5)


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_it_reproduces_tensorflow_1(kind):
    trace, layer = reference.trace(kind), BatchNorm(3, unbiased=False, scale=False)
    layer.bias.data.copy_(torch.from_numpy(trace["offset"]))
    for index, batch in enumerate(trace["batches"]):
        layer.num_batches_tracked.fill_(trace["iteration"][index])
        outputs = {
            "train_output": layer.train()(channels_first(batch)),
            "test_output": layer.eval()(channels_first(batch)),
        }
        values = {key: output.detach().movedim(1, -1) for key, output in outputs.items()}
        for key, value in {**values, "moving_mean": layer.running_mean, "moving_variance": layer.running_var}.items():
            reference.assert_recorded(value, trace, key, index)


@pytest.mark.parametrize("options", [{}, {"unbiased": False}, {"scale": False}])
def test_gradients_are_the_native_ones_even_when_called_several_times(options):
    gradients = []
    for layer in (BatchNorm(3, **options), nn.BatchNorm1d(3)):
        x = channels_first(reference.batches(1)[0]).requires_grad_()
        (layer(layer(layer(x).relu()).relu()) ** 3).sum().backward()
        gradients.append((x.grad, layer.bias.grad))
    torch.testing.assert_close(*gradients)


def test_training_resumes_exactly_from_a_state_dict_or_a_pickle():
    batches, first, resumed, file = reference.batches(8), BatchNorm(3), BatchNorm(3), io.BytesIO()
    train(first, batches[:4])
    resumed.load_state_dict(first.state_dict())
    torch.save(first, file)
    file.seek(0)
    for layer in (resumed, torch.load(file, weights_only=False)):
        np.testing.assert_array_equal(train(layer, batches[4:]), train(BatchNorm(3), batches))


@pytest.mark.parametrize("averaging", ["warmup", "cumulative"])
@pytest.mark.parametrize("count", [0, 5000])
def test_native_statistics_survive_with_or_without_a_step_count(count, averaging):
    native, layer = nn.BatchNorm1d(3), BatchNorm(3, averaging=averaging)
    native.running_mean.fill_(50)
    native.running_var.fill_(50)
    native.num_batches_tracked.fill_(count)
    layer.load_state_dict(native.state_dict())
    np.testing.assert_allclose(train(layer, reference.batches(3)), 50, rtol=0.01)


def test_it_compiles_to_one_graph_for_all_steps():
    graphs, batches, layer = [], reference.batches(5), BatchNorm(3)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    np.testing.assert_allclose(train(compiled, batches), reference.statistics(batches), 1e-5)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [script, torch.fx.symbolic_trace])
def test_it_converts_for_inference(convert):
    layer, x = BatchNorm(3), torch.randn(4, 3)
    train(layer, reference.batches(2))
    torch.testing.assert_close(convert(layer.eval())(x), layer(x))


def test_update_bn_gets_the_plain_average_that_it_asks_for():
    batches, layer = reference.batches(4), BatchNorm(3)
    torch.optim.swa_utils.update_bn([channels_first(batch) for batch in batches], layer)
    np.testing.assert_allclose(layer.running_var, reference.statistics(batches, "cumulative")[1], 1e-5)


def test_a_wrong_shape_is_named():
    with pytest.raises(bnfold.InputError, match=r"\(batch, 3, ...\), but got \(4, 5\)"):
        BatchNorm(3)(torch.zeros(4, 5))


@pytest.mark.parametrize("scale", [True, False])
def test_it_folds_like_a_native_layer(scale):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), BatchNorm(3, scale=scale)), torch.randn(4, 2, 6, 6)
    model(x * 3 + 1)
    folded, report = bnfold.fold(model.eval(), x)
    assert len(report.removed) == 1 and not any(isinstance(module, BatchNorm) for module in folded.modules())
    torch.testing.assert_close(folded(x), model(x))


@pytest.mark.parametrize("averaging", ["warmup", "cumulative", "fixed"])
def test_the_weight_average_follows_the_schedule(averaging):
    model, history = nn.Linear(3, 2), reference.batches(12, (2, 3))
    average = WeightAverage(model, averaging=averaging, decay=0.5)
    for weights in history:
        model.weight.data.copy_(torch.from_numpy(weights))
        average.update_parameters(model)
    expected = reference.weight_average(history, averaging, 0.5)
    np.testing.assert_allclose(average.module.weight.detach(), expected, atol=1e-5)
