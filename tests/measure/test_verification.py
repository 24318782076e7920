"""Verification must be able to fail, and must not fail on rounding."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold import folding
from bnfold.adapters.onnx.session import Session
from bnfold.adapters.protocol import LONG_BATCH, Input
from bnfold.graph import NewWeights
from bnfold.measure.samples import generate
from tests.adapters.onnx.building import Net, count

HEADS = {
    "plain": lambda net, y: y,
    "saturated": lambda net, y: net.op("Sigmoid", net.op("Sub", net.op("Tanh", net.conv(y)), 500.0)),
    "custom op": lambda net, y: helper.make_tensor_value_info(net.op("Odd", y, domain="x"), TensorProto.FLOAT, None),
}


def small(head="plain", dtype=np.float32):
    net = Net(dtype=dtype)
    return net.model(HEADS[head](net, net.op("Relu", net.norm(net.conv(net.input("n", 4, 6, 6)), name="bn"))))


def with_weight(model, index, change):
    other = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = other.graph.initializer[index]
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    return other


def plant(monkeypatch, factor):
    """Make the real planner's biases wrong."""
    real = folding.plan

    def faulty(*arguments, **options):
        planned = real(*arguments, **options)
        weights = {node: NewWeights(new.kernel, new.bias * factor) for node, new in planned.edits.weights.items()}
        return replace(planned, edits=replace(planned.edits, weights=weights))

    monkeypatch.setattr(folding, "plan", faulty)


@pytest.mark.parametrize("head", HEADS)
def test_a_right_fold_passes_and_a_wrong_one_is_not_returned(head, monkeypatch):
    assert bnfold.fold(small(head))[1].verification.ok
    plant(monkeypatch, 1.01)
    with pytest.raises(bnfold.VerificationError, match="Different"):
        bnfold.fold(small(head))


def test_a_fold_that_just_misses_the_tolerance_keeps_its_norm(monkeypatch):
    plant(monkeypatch, 1.0001)
    folded, report = bnfold.fold(small())
    assert count(folded) == 1
    assert "too many digits" in report.kept[0].reason


def test_the_report_says_how_a_fold_was_proven():
    assert "proves nothing" in bnfold.fold(small("saturated"))[1].verification.explanation
    assert "on their own" in bnfold.fold(small("custom op"))[1].verification.explanation


def test_the_remaining_gap_is_explained_by_the_originals_rounding():
    verification = bnfold.fold(small())[1].verification
    assert 0 < verification.error < 10 * verification.rounding < 1e-4
    assert f"{verification.rounding:.1e}" in verification.explanation


def test_the_tolerance_follows_the_dtype():
    tolerances = [bnfold.fold(small(dtype=dtype))[1].verification.tolerance for dtype in (np.float32, np.float16)]
    assert tolerances[0] < 1e-4 < tolerances[1] < 0.1


def test_nan_fails():
    verification = bnfold.verify(small(), with_weight(small(), 1, lambda bias: bias * np.float32("nan")))
    assert not verification.ok
    assert "NaN" in verification.explanation


def test_an_original_that_gives_nan_is_bad_input():
    net = Net()
    model = net.model(net.op("Mul", net.input(1, 4), np.nan))
    with pytest.raises(bnfold.InputError, match="original gives NaN"):
        bnfold.verify(model, model)


def test_a_fault_behind_a_saturated_output_is_found():
    model = small("saturated")
    assert bnfold.verify(model, bnfold.fold(model)[0]).ok
    assert not bnfold.verify(model, with_weight(model, 1, lambda bias: bias + 0.1)).ok


def test_agreement_on_a_constant_output_is_no_proof():
    net = Net()
    model = net.model(net.op("Mul", net.input(1, 4), 0.0))
    verification = bnfold.verify(model, model)
    assert not verification.ok
    assert "Not proven" in verification.explanation


def test_a_fault_in_a_small_output_is_not_hidden_by_a_large_one():
    net = Net()
    x = net.input(1, 4, 6, 6)
    model = net.model(net.conv(x), net.op("Mul", x, 1e9))
    assert not bnfold.verify(model, with_weight(model, 0, lambda kernel: kernel * 1.001)).ok


def test_an_argmax_may_break_a_tie_the_other_way_but_not_change_its_mind():
    net = Net()
    classes = net.op("ArgMax", net.norm(net.conv(net.input(1, 4, 300, 300))), axis=1)
    model = net.model(helper.make_tensor_value_info(classes, TensorProto.INT64, None))
    assert bnfold.verify(model, bnfold.fold(model)[0]).ok
    assert not bnfold.verify(model, with_weight(model, 1, lambda bias: bias + 0.01)).ok


def test_renamed_inputs_and_outputs_pair_by_position():
    assert bnfold.verify(small(), onnx.compose.add_prefix(small(), "other/")).ok


def test_an_output_of_another_shape_fails():
    def model(channels):
        net = Net()
        return net.model(net.conv(net.input(1, 4, 6, 6), after=channels))

    assert "shape" in bnfold.verify(model(4), model(1)).explanation


def dense(net, x):
    return net.op("Gemm", x, net.random(8, 8), net.random(8))


@pytest.mark.parametrize("fill", [-1e4, -1e9, float(np.finfo(np.float32).min)])
def test_a_fault_is_not_hidden_by_a_mask(fill):
    net = Net()
    model = net.model(net.op("Where", net.input("n", 8, dtype=bool), net.norm(dense(net, net.input("n", 8)), 8), fill))
    assert bnfold.verify(model, bnfold.fold(model)[0]).ok
    assert not bnfold.verify(model, with_weight(model, 1, lambda bias: bias + 0.001)).ok


def test_a_fault_too_small_to_change_the_classes_tried_is_found():
    net = Net()
    classes = net.op("ArgMax", net.norm(dense(net, net.input("n", 8)), 8), axis=1)
    model = net.model(helper.make_tensor_value_info(classes, TensorProto.INT64, None))
    assert bnfold.verify(model, bnfold.fold(model)[0]).ok
    assert not bnfold.verify(model, with_weight(model, 1, lambda bias: bias + 0.001)).ok


def test_an_output_of_zeros_may_not_become_ones():
    net = Net()
    x = net.input("n", 8)
    model = net.model(net.op("Add", net.op("Sub", x, x), 0.0), net.op("Tanh", x))
    assert not bnfold.verify(model, with_weight(model, 0, lambda zero: np.ones_like(zero))).ok


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_the_rounding_of_a_deep_model_with_integer_inputs_is_measured(dtype):
    net = Net()
    x = net.op("Div", net.op("Cast", net.input(16, 8, dtype=dtype), to=TensorProto.FLOAT), 100.0)
    for _ in range(6):
        x = net.op("Sin", net.op("Mul", net.norm(dense(net, x), 8), 1.5))
    model = net.model(x)
    folded, report = bnfold.fold(model)
    assert count(folded) == 0
    assert report.verification.rounding > 10 * np.finfo(np.float32).eps
    assert bnfold.verify(model, folded).ok
    assert not bnfold.verify(model, with_weight(model, 2, lambda bias: bias + 0.1)).ok


@pytest.mark.parametrize("fixed", [False, True])
def test_a_long_declared_batch_is_cut_short_unless_the_model_needs_it_whole(fixed, monkeypatch):
    net, rows, call = Net(), set(), Session.__call__
    y = net.norm(dense(net, net.input(5000, 8, name="x")), 8)
    model = net.model(net.op("Reshape", y, [5000, 2, 4]) if fixed else y)
    monkeypatch.setattr(Session, "__call__", lambda self, arrays: rows.add(len(arrays["x"])) or call(self, arrays))
    folded, _ = bnfold.fold(model)
    assert (count(folded), max(rows)) == (0, 5000 if fixed else LONG_BATCH)
    assert folded.graph.input == model.graph.input
    plant(monkeypatch, 1.01)
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model)


@pytest.mark.parametrize("width", range(1, 9))
def test_a_flag_is_tried_both_ways(width):
    inputs = [Input("x", (1, width), np.dtype(np.float32)), Input("flag", (), np.dtype(bool))]
    assert {bool(sample.arrays["flag"]) for sample in next(generate(inputs, [1]))} == {False, True}
