"""Dead channels, narrow dtypes and denormals."""

import numpy as np
import pytest

from tests.plan.interpreter import NumpyBuilder, exact_plan, reasons


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("gamma", [0, 1e-40, -1e-20])
@pytest.mark.parametrize("beta", [-0.5, 0, 0.5])
def test_a_dead_channel_does_not_block_a_residual_stream(dtype, gamma, beta):
    b = NumpyBuilder(dtype=dtype)
    x = b.conv(b.input(3), 3, pad=True)
    y = b.relu(b.norm(x, gamma=[gamma, 1, 0.5], beta=[beta, 0.1, -0.2], variance=[1, 1, 1]))
    assert not exact_plan(b, b.add(x, b.conv(y, 3, pad=True)), exhaustive=True).stays


def test_a_dead_channel_needs_no_clamp_before_a_layer_that_does_not_pad():
    b = NumpyBuilder(dtype=np.float32)
    x = b.conv(b.input(3), 2, pad=True)
    planned = exact_plan(b, b.add(x, b.conv(b.leaky(b.norm(x, gamma=[0, 1], beta=[-0.5, 0.1])), 2, 1)))
    assert not planned.stays


def test_a_shift_that_would_swamp_the_stream_is_refused():
    b = NumpyBuilder(dtype=np.float32)
    x = b.conv(b.input(3), 2, pad=True)
    y = b.relu(b.norm(x, gamma=[1e-5, 1], beta=[0.5, 0.1], variance=[1, 1]))
    assert "swamp" in reasons(exact_plan(b, b.add(x, b.conv(y, 2, pad=True)), exhaustive=True))


def test_weights_that_would_overflow_float16_stay():
    b = NumpyBuilder(dtype=np.float16)
    x = b.conv(b.input(3), 2, bias=False)
    b.feeds = {tensor: value * 1e-3 for tensor, value in b.feeds.items()}
    y = b.norm(x, gamma=[2000, 1], mean=[0, 0], variance=[0, 1], epsilon=1e-5)
    assert "overflow float16" in reasons(exact_plan(b, y))


def test_weights_that_would_underflow_float16_stay():
    b = NumpyBuilder(dtype=np.float16)
    y = b.norm(b.conv(b.input(3), 2), gamma=[1e-3, 1e-3], variance=[6e4, 6e4])
    assert "underflow float16" in reasons(exact_plan(b, y))


def denormals(kernel):
    return int(((kernel != 0) & (np.abs(kernel) < np.finfo(kernel.dtype).smallest_normal)).sum())


def test_denormals_are_flushed_beside_ordinary_weights():
    b = NumpyBuilder(dtype=np.float32)
    (new,) = exact_plan(b, b.conv(b.norm(b.input(2), gamma=[1e-39, 1]), 4)).edits.weights.values()
    assert not new.kernel()[:, :, 0].any()


@pytest.mark.parametrize(("reader", "flushed"), [("conv", True), ("amplifier", False), ("output", False)])
def test_a_wholly_denormal_channel_is_flushed_only_if_nothing_can_amplify_it(reader, flushed):
    b = NumpyBuilder(dtype=np.float32)
    y = b.relu(b.norm(b.conv(b.input(3), 2, name="dead"), gamma=[1e-39, 1], beta=[0, 1], variance=[1, 1]))
    y = {"conv": lambda: b.conv(y, 2), "amplifier": lambda: b.sigmoid(b.affine(y, 1e38)), "output": lambda: y}[reader]()
    (kernel,) = (new.kernel() for node, new in exact_plan(b, y).edits.weights.items() if node.name == "dead")
    assert (denormals(kernel) == 0) is flushed


def test_float16_denormals_are_ordinary_weights():
    b = NumpyBuilder(dtype=np.float16)
    (new,) = exact_plan(b, b.conv(b.norm(b.input(2), gamma=[1e-4, 1], variance=[1, 1]), 4)).edits.weights.values()
    assert denormals(new.kernel())


def test_a_norm_that_absorbed_a_dead_channel_does_not_swamp_other_readers():
    b = NumpyBuilder()
    x = b.conv(b.input(3), 2)
    y = b.relu(b.norm(b.norm(x, gamma=[1e-40, 1]), signs="positive"))
    exact_plan(b, (b.conv(y, 2, pad=True), b.conv(x, 2)))


def test_a_shift_is_not_sent_back_to_the_end_of_float16s_range():
    b = NumpyBuilder(dtype=np.float16)
    y = b.affine(b.affine(b.conv(b.input(3), 2), [[[1e-5]], [[1]]]), shift=[[[0.5]], [[0.1]]])
    planned = exact_plan(b, b.conv(b.sum_pool(b.relu(y)), 2, pad=True))
    assert all(np.abs(new.bias).max() < 256 for new in planned.edits.weights.values() if new.bias is not None)
