import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import bnfold
from tests.published import published
from tests.recalibration.reference import EPSILON, error, expected, in_batches, kernels, sorted_data

X = sorted_data()
BLOCKS = """
    a0 = MatMul(x, k0)   n0 = NORM(a0)   r0 = Relu(n0)   d0 = Dropout(r0)
    a1 = MatMul(d0, k1)  n1 = NORM(a1)   r1 = Relu(n1)
    a2 = MatMul(r1, k2)  y = NORM(a2)
"""


def network(body=BLOCKS, inputs="float[N, 6] x", functions=""):
    """Every batch norm starts out with the same four initializers."""
    for name in ("a0", "a1", "a2"):
        body = body.replace(f"NORM({name})", f"BatchNormalization<epsilon={EPSILON}>({name}, one, zero, zero, one)")
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17, "own": 1]> net ({inputs}) => (float[N, 8] y) {{{body}}} {functions}'
    )
    constants = {f"k{index}": kernel for index, kernel in enumerate(kernels())}
    constants |= {"one": np.ones(8, np.float32), "zero": np.zeros(8, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def norms(model):
    return [node for node in model.graph.node if node.op_type == "BatchNormalization"]


def stored(model):
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    held = [(node.output[0], each.t) for node in model.graph.node for each in node.attribute if each.HasField("t")]
    arrays |= {name: numpy_helper.to_array(tensor) for name, tensor in held}
    return [[arrays[name] for name in node.input[3:]] for node in norms(model)]


def residual(model, feeds):
    """Measured by ONNX Runtime on the saved result, with epsilon added to the variances."""
    tapped, names = onnx.load_from_string(model.SerializeToString()), [node.input[0] for node in norms(model)]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(names) - {"y"})
    session = onnxruntime.InferenceSession(tapped.SerializeToString())
    worst = 0
    for (mean, variance), parts in zip(
        stored(model), zip(*(session.run(names, feed) for feed in feeds), strict=True), strict=True
    ):
        rows = np.concatenate([part.swapaxes(0, 1).reshape(len(mean), -1) for part in parts], 1, dtype=float)
        worst = max(worst, error([(mean, variance + 1e-5)], [(rows.mean(1), rows.var(1, ddof=1) + 1e-5)]))
    return worst


@pytest.mark.parametrize("inputs", ["float[N, 6] x", "float[1, 6] x"])
@pytest.mark.parametrize("data", [X, in_batches(X, 1), (X, X[:, 0]), [{"image": X.astype(float), "label": X[:, 0]}]])
def test_data_that_fits_is_done_exactly_in_one_pass(data, inputs):
    model = network(inputs=inputs)
    fresh, report = bnfold.recalibrate(model, data)
    assert error(stored(fresh), expected(X)) < 1e-5 and report.passes == 1
    assert model == network(inputs=inputs)
    onnx.checker.check_model(fresh)


@pytest.mark.parametrize(("exact", "bound"), [(False, 1e-2), (True, 1e-4)])
def test_sorted_data_above_the_budget_streams_to_its_bound(exact, bound):
    fresh, _ = bnfold.recalibrate(network(), X, exact=exact, memory=20_000)
    assert error(stored(fresh), expected(X)) < bound


def test_values_of_any_kind_cross_a_batch_norm():
    body = """
        a0 = MatMul(x, k0)   size = Shape(a0)   pair = SequenceConstruct(a0, z)   first = SequenceLength(pair)
        cast = Cast<to=1>(first)   a1 = Mul(a0, cast)   n0 = NORM(a0)   n1 = NORM(a1)
        at = Constant<value_int=1>()   again = SequenceAt(pair, at)
        sum = Sum(n0, n1, again, a0)   shaped = Reshape(sum, size)   a2 = MatMul(shaped, k1)   y = NORM(a2)
    """
    feed = {"x": X, "z": np.tile(X[:, :2], 4)}
    fresh, report = bnfold.recalibrate(network(body, "float[N, 6] x, float[N, 8] z"), feed)
    assert len(report.layers) == 3 and residual(fresh, [feed]) < 1e-5


def test_a_batch_norm_in_a_function_is_recalibrated():
    function = """<domain: "own", opset_import: ["": 17]>
        Norm (x, one, zero) => (y) { y = BatchNormalization(x, one, zero, zero, one) }"""
    fresh, _ = bnfold.recalibrate(network("a0 = MatMul(x, k0)  y = own.Norm(a0, one, zero)", functions=function), X)
    assert error(stored(fresh), expected(X)[:1]) < 1e-5


def test_what_cannot_be_recalibrated_is_listed_and_feed_frees_a_branch():
    body = """
        a0 = MatMul(x, k0)   n0 = NORM(a0)   a1 = MatMul(n0, k1)
        b = If(flag) <then_branch = t () => (float[N, 8] inner) { inner = NORM(a1) },
                      else_branch = e () => (float[N, 8] same) { same = Identity(a1) }>
        s = Constant<value_floats=[1., 2., 3., 4., 5., 6., 7., 8.]>()   scaled = Mul(b, s)   y = Add(scaled, s)
    """
    model = network(body, "float[N, 6] x, bool flag")
    _, report = bnfold.recalibrate(model, {"x": X, "flag": np.array(True)})
    assert len(report.layers) == 1 and "inside an If" in str(report) and "told apart" in str(report)
    assert len(bnfold.recalibrate(model, X, feed={"flag": True})[1].layers) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [({"inplace": True}, "do not apply"), ({"keep": "nope"}, "no batch norm 'nope'"), ({}, "of 3")],
)
def test_what_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.recalibrate(network(inputs="float[3, 6] x"), X, **options)


def test_a_published_model_meets_the_definition_on_images_of_two_sizes():
    model, rng = onnx.load(published("onnx/ppocr_v3_det_paddle.onnx")), np.random.default_rng(0)
    feeds = [{"x": rng.normal(0, 1, (4, 3, size, 64)).astype(np.float32)} for size in (64, 96)]
    fresh, report = bnfold.recalibrate(model, feeds)
    assert len(report.layers) == len(norms(model)) and residual(fresh, feeds) < 1e-4
