"""Published models, and faults planted in folds that verification must catch."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnfold
from bnfold.adapters.onnx import protos
from tests.adapters.onnx.building import Net, assert_same, assert_valid_like, count, noise
from tests.published import published


@pytest.mark.parametrize(
    ("name", "norms"),
    [
        ("ultraface_rfb320_pytorch", 35),
        ("ppocr_v3_det_paddle", 49),
        ("gtcrn_stream_pytorch", 11),
        ("hls4ml_mlp_pytorch", 4),
    ],
)
def test_published_model_loses_every_norm_and_reloads(name, norms, tmp_path):
    model = bnfold.load(published(f"onnx/{name}.onnx"))
    folded, report = bnfold.fold(model)
    bnfold.save(folded, tmp_path / "folded.onnx")
    reloaded = onnx.load(tmp_path / "folded.onnx")
    assert (count(model), len(report.removed), count(reloaded)) == (norms, norms, 0)
    assert_valid_like(model, reloaded)
    arrays = noise(model, size=64)
    if name.startswith("ppocr"):
        # Its output on noise is all zeros, so compare what enters the last sigmoid.
        arrays = {"x": arrays["x"][:1]}
        for each in (model, reloaded):
            each.graph.output[0].name = each.graph.node[-1].input[0]
    assert_same(model, reloaded, arrays, tolerance=1e-4)


def test_invalid_published_model_gets_an_error_that_names_the_node():
    with pytest.raises(bnfold.InputError, match=r"'BatchNormalization__'.* is invalid.*\(64,\).*\(64, 1\)"):
        bnfold.fold(bnfold.load(published("onnx/hls4ml_mlp_keras.onnx")))


def folded_by_hand(original, fault):
    """Fold each norm that follows a conv directly, in the textbook way or with one mistake."""
    model = onnx.ModelProto.FromString(original.SerializeToString())
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    producers = {node.output[0]: node for node in graph.node}
    for norm in graph.node:
        if norm.op_type != "BatchNormalization" or (conv := producers[norm.input[0]]).op_type != "Conv":
            continue
        gamma, beta, mean, variance = (numpy_helper.to_array(stored[name]).astype(float) for name in norm.input[1:])
        kernel, *biases = (numpy_helper.to_array(stored[name]) for name in conv.input[1:])
        epsilon = protos.attributes(norm)["epsilon"]
        if fault == "wrong epsilon":
            epsilon = 1e-5 if epsilon > 1e-4 else 1e-3
        scale = gamma / np.sqrt(variance + epsilon)
        wrong_axis = fault == "wrong axis" and kernel.shape[0] == kernel.shape[1]
        kernel = kernel * scale.reshape((1, -1, 1, 1) if wrong_axis else (-1, 1, 1, 1))
        bias = (sum(biases) - mean) * (1 if fault == "unscaled bias" else scale) + beta
        conv.input[1:] = [f"{norm.output[0]} kernel", f"{norm.output[0]} bias"]
        graph.initializer.extend(
            map(numpy_helper.from_array, (kernel.astype("f"), bias.astype("f")), conv.input[1:], strict=True)
        )
        norm.CopyFrom(onnx.helper.make_node("Identity", norm.input[:1], norm.output))
    return model


def small_model():
    net = Net()
    x = net.op("Relu", net.norm(net.conv(net.input("n", 4, 8, 8))))
    return net.model(net.norm(net.conv(x)))


def saturated_model():
    net = Net()
    return net.model(net.op("Sigmoid", net.op("Sub", net.op("Tanh", net.norm(net.conv(net.input("n", 4, 8, 8)))), 1e3)))


@pytest.mark.parametrize("fault", [None, "wrong epsilon", "unscaled bias", "wrong axis"])
@pytest.mark.parametrize(
    "make",
    [small_model, saturated_model, lambda: onnx.load(published("onnx/ppocr_v3_det_paddle.onnx"))],
    ids=["small", "saturated", "ppocr"],
)
def test_verify_passes_a_right_fold_and_catches_each_planted_fault(make, fault):
    model = make()
    verification = bnfold.verify(model, folded_by_hand(model, fault))
    assert verification.ok == (fault is None), str(verification)
