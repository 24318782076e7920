"""What survives a fold, the options, and running models that ONNX Runtime does not take as they are."""

import cProfile
import pstats

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import bnfold
from bnfold.adapters.onnx import open_model
from bnfold.adapters.protocol import Request, Sample
from tests.adapters.onnx.building import Net, assert_same, count, fold, noise, run


def conv_and_norm(net, channels=4):
    x = net.input("n", 4, 6, 6, name="x")
    conv = net.op("Conv", x, net.constant(net.random(channels, 4, 3, 3), "kernel"), name="conv")
    return net.norm(conv, channels, name="norm")


def list_as_inputs(model, tensors):
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors)


def test_names_doc_strings_and_metadata_survive():
    net = Net()
    model = onnx.shape_inference.infer_shapes(net.model(net.op("Relu", conv_and_norm(net, 8), name="act")))
    model.producer_name, model.model_version = "maker", 3

    def described(model):
        graph = model.graph
        return [model, graph, graph.node[0], graph.node[-1], graph.initializer[0], graph.input[0], graph.output[0]]

    for number, message in enumerate(described(model)):
        message.doc_string = f"text {number}"
        message.metadata_props.add(key="key", value=str(number))
    folded = fold(model)
    for before, after in zip(described(model), described(folded), strict=True):
        assert (after.doc_string, list(after.metadata_props)) == (before.doc_string, list(before.metadata_props))
    assert (folded.producer_name, folded.model_version, folded.ir_version) == ("maker", 3, model.ir_version)
    assert [(node.name, node.output[0]) for node in folded.graph.node] == [("conv", "norm:0"), ("act", "act:0")]
    assert folded.graph.node[0].input[1] == "kernel"
    assert list(folded.graph.input) == list(model.graph.input)
    assert [value.name for value in folded.graph.value_info] == ["norm:0"]


def test_new_names_do_not_collide_with_old_ones():
    net = Net()
    y = net.op("Mul", net.op("Sin", conv_and_norm(net)), net.constant(net.random(4), "conv_bias"))
    fold(net.model(net.op("Cos", y, outputs=["conv_bias_1"])))


def test_dead_code_that_was_there_before_stays():
    net = Net()
    y = conv_and_norm(net)
    net.op("Sin", "x", name="dead")
    net.constant(1.0, "spare")
    folded = fold(net.model(y))
    assert [node.name for node in folded.graph.node] == ["conv", "dead"]
    assert "spare" in {tensor.name for tensor in folded.graph.initializer}


def test_two_norms_with_one_value_keep_both_output_names():
    net = Net()
    y, statistics = net.conv(net.input("n", 4, 6, 6)), net.statistics(4)
    model = net.model(*(net.op("BatchNormalization", y, *statistics) for _ in range(2)))
    assert_same(model, bnfold.fold(model)[0])


@pytest.mark.parametrize("ir_version", [3, 7])
def test_initializers_are_constants_where_the_exporter_lists_them_all(ir_version):
    net = Net(8)
    model = net.model(conv_and_norm(net))
    model.ir_version = ir_version
    list_as_inputs(model, model.graph.initializer)
    graph = fold(model).graph
    assert [value.name for value in graph.input] == ["x", *(tensor.name for tensor in graph.initializer)]


@pytest.mark.parametrize("position", [0, 1])
def test_lone_initializer_among_the_inputs_can_still_be_overridden(position):
    net = Net()
    model = net.model(conv_and_norm(net, 8))
    tensor = model.graph.initializer[position]
    list_as_inputs(model, [tensor])
    folded = fold(model, kept=1, because="which a caller may change")
    arrays = noise(model) | {tensor.name: np.ones(tensor.dims, np.float32)}
    assert_same(model, folded, arrays)
    assert bnfold.verify(model, folded, arrays).ok


def test_feed_turns_an_overridable_weight_into_a_constant():
    net = Net()
    model = net.model(conv_and_norm(net, 8))
    list_as_inputs(model, model.graph.initializer[:1])
    kernel = net.random(8, 4, 3, 3)
    folded, report = bnfold.fold(model, feed={"kernel": kernel})
    assert (len(report.removed), [value.name for value in folded.graph.input]) == (1, ["x"])
    expected = run(model, noise(model) | {"kernel": kernel.astype(np.float32)})
    np.testing.assert_allclose(run(folded, noise(model)), expected, atol=1e-4)


def test_outputs_choose_the_tensors_that_the_result_returns():
    net = Net()
    model = net.model(net.op("Sigmoid", conv_and_norm(net)))
    folded, _ = bnfold.fold(model, outputs="norm:0")
    onnx.checker.check_model(folded, full_check=True)
    assert [node.op_type for node in folded.graph.node] == ["Conv"]
    assert bnfold.verify(model, folded, outputs="norm:0").ok
    assert len(bnfold.fold(model, outputs=["conv:0", "norm:0"])[1].kept) == 1


@pytest.mark.parametrize(("options", "nearest"), [({"outputs": "nrom:0"}, "norm:0"), ({"feed": {"X": 1}}, "x")])
def test_option_that_matches_nothing_suggests_the_nearest_name(options, nearest):
    net = Net()
    with pytest.raises(bnfold.InputError, match=f"did you mean '{nearest}'"):
        bnfold.fold(net.model(conv_and_norm(net)), **options)


def test_stale_shapes_of_inner_values_are_ignored():
    net = Net()
    x = net.op("Sin", net.input("n", "channels", 3, 3))
    model = net.model(net.conv(net.op("Mul", x, net.random(4, 1, 1)), size=1))
    model.graph.value_info.append(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 4, 3, 3]))
    folded, _ = bnfold.fold(model, shape=(1, 4, 3, 3))
    assert count(folded, "Mul") == 1


@pytest.mark.parametrize("opset", range(6, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_folds_and_is_kept(opset):
    net = Net(opset)
    x = net.op("Flatten", net.op("Relu", conv_and_norm(net)))
    y = net.op("Gemm", x, net.random(64, 4), net.random(4), **{"broadcast": 1} if opset < 7 else {})
    folded, report = bnfold.fold(net.model(net.norm(y)))
    assert (count(folded), folded.opset_import[0].version) == (0, opset)
    assert report.verification.inputs
    onnx.checker.check_model(folded, full_check=True)


def test_opset_6_runs_with_its_own_broadcasting():
    net = Net(6)
    slopes, shifts = net.random(4), net.random(4, 4)
    y = net.op("Add", net.op("PRelu", net.input("n", 4, 4, 4, name="x"), slopes), shifts, broadcast=1, axis=1)
    x = net.random(2, 4, 4, 4).astype(np.float32)
    (found,) = open_model(net.model(y), Request()).runner()(Sample({"x": x})).outputs.values()
    np.testing.assert_allclose(found, np.where(x > 0, x, x * slopes[:, None, None]) + shifts[..., None], atol=1e-6)


@pytest.mark.parametrize("attributes", [{"broadcast": 0}, {}])
def test_opset_6_ignores_the_axis_where_it_does_not_broadcast(attributes):
    net = Net(6)
    shifts, x = net.random(4, 4), net.random(4, 4).astype(np.float32)
    y = net.op("Add", net.input(4, 4, name="x"), shifts, axis=1, **attributes)
    (found,) = open_model(net.model(y), Request()).runner()(Sample({"x": x})).outputs.values()
    np.testing.assert_allclose(found, x + shifts, atol=1e-6)


def test_bfloat16_folds_and_keeps_its_dtype():
    net = Net(22, ml_dtypes.bfloat16)
    model = net.model(conv_and_norm(net, 8))
    folded, report = bnfold.fold(model)
    assert count(folded) == 0
    assert {tensor.data_type for tensor in folded.graph.initializer} == {onnx.TensorProto.BFLOAT16}
    assert 0 < report.verification.error < 0.02
    assert bnfold.verify(model, folded).ok


def test_float64_folds_to_its_own_precision():
    net = Net(dtype=np.float64)
    fold(net.model(net.norm(net.op("Gemm", net.input("n", 4), net.random(4, 4)))), tolerance=1e-13)


def test_float64_conv_keeps_its_norm_as_nothing_here_can_run_it():
    net = Net(dtype=np.float64)
    folded, report = bnfold.fold(model := net.model(conv_and_norm(net)))
    assert folded == model
    assert "could not be verified" in report.kept[0].reason


def test_folds_around_a_custom_op_are_verified_region_by_region():
    def build(op, **attributes):
        net = Net()
        x = net.op(op, conv_and_norm(net), name="custom", **attributes)
        x = net.op(op, net.norm(net.conv(x, pads=[1] * 4)), **attributes)
        return net.model(net.conv(net.norm(x)))

    folded, report = bnfold.fold(build("Sin", domain="vendor"))
    assert len(report.removed) == 3
    assert {comparison.where for comparison in report.verification.comparisons} == {"region"}
    for node in folded.graph.node:
        node.domain = ""
    assert_same(build("Sin"), folded)


def test_custom_op_named_like_a_standard_one_is_opaque():
    net = Net()
    y = net.op("Conv", net.input("n", 4, 6, 6), net.random(4, 4, 3, 3), domain="vendor")
    assert len(bnfold.inspect(net.model(net.op("Sin", net.norm(y)))).kept) == 1


def test_fold_before_a_recurrent_layer_is_verified_where_the_model_cannot_run():
    net = Net()
    x = net.op("Transpose", net.norm(net.input("n", 4, 5)), perm=[2, 0, 1])
    y = net.op("LSTM", x, net.random(1, 12, 4), net.random(1, 12, 3), hidden_size=3)
    _, report = bnfold.fold(net.model(net.op("Mystery", y, domain="vendor")))
    assert len(report.removed) == 1
    assert [comparison.where for comparison in report.verification.comparisons] == ["region"]


def test_sequence_output_is_compared_item_by_item():
    net = Net()
    y = net.op("SequenceConstruct", conv_and_norm(net), "x")
    _, report = bnfold.fold(net.model(helper.make_tensor_sequence_value_info(y, onnx.TensorProto.FLOAT, None)))
    assert {f"{y}[0]", f"{y}[1]"} <= {comparison.name for comparison in report.verification.comparisons}


def test_model_with_a_text_input_folds():
    net = Net()
    net.inputs.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, ["n", 4]))
    y = net.op("Gemm", net.op("Cast", "text", to=onnx.TensorProto.FLOAT), net.random(4, 4))
    model = net.model(net.norm(y))
    assert_same(model, bnfold.fold(model)[0], {"text": np.array([["1", "2.5", "-3", "0"]], object)})


def test_runner_draws_the_same_random_numbers_each_time():
    net = Net()
    x = net.input(2, 50, name="x")
    model = net.model(net.op("Add", net.op("Dropout", x, 0.5, True), net.op("RandomNormalLike", x)))
    runner = open_model(model, Request()).runner()
    first, second = (runner(Sample(noise(model))).outputs for _ in range(2))
    np.testing.assert_equal(first, second)


def test_bench_and_tune_run_with_heavy_weights_in_a_subgraph():
    net = Net()
    x, branch, other = net.input("n", 8, 6, 6), net.inner("nodes"), net.inner()
    graphs = {"then_branch": branch.graph(branch.conv(x, 8, 8)), "else_branch": other.graph(other.conv(x, 8, 8))}
    model = net.model(net.norm(net.conv(net.op("If", net.input(dtype=bool), **graphs), 8, 8), 8))
    assert bnfold.bench(model, fold(model, tune=True)).speedup > 0


def test_a_graph_without_its_model_is_refused():
    net = Net()
    with pytest.raises(bnfold.InputError, match="pass the ModelProto"):
        bnfold.fold(net.graph(conv_and_norm(net)))


def test_norm_after_a_custom_op_takes_its_rank_from_the_next_layer_or_says_that_it_lacks_one():
    net = Net()
    x = net.op("Mystery", net.input(2, 4), domain="vendor")
    unranked = net.op("Sin", net.norm(net.op("Mystery", x, domain="vendor")))
    _, report = bnfold.fold(net.model(net.op("Gemm", net.norm(x), net.random(3, 4), transB=1), unranked))
    assert len(report.removed) == len(report.kept) == 1
    assert "rank" in report.kept[0].reason


def test_overridable_input_that_nothing_reads_needs_no_value():
    net = Net()
    y = conv_and_norm(net)
    net.constant(np.ones(3), "spare")
    model = net.model(y)
    list_as_inputs(model, model.graph.initializer[-1:])
    assert bnfold.fold(model)[1].verification.inputs


def test_opset_from_the_future_is_refused():
    net = Net()
    model = net.model(conv_and_norm(net))
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(bnfold.InputError, match="upgrade onnx"):
        bnfold.fold(model)


def test_doc_string_that_is_not_utf_8_does_not_stop_a_fold():
    net = Net()
    model = net.model(conv_and_norm(net))
    model.graph.node[0].doc_string = "cafe"
    folded, _ = bnfold.fold(onnx.ModelProto.FromString(model.SerializeToString().replace(b"cafe", b"caf\xe9")))
    assert folded.graph.node[0].doc_string == "caf\ufffd"


def test_result_is_verified_under_the_feed_that_made_it():
    net = Net()
    model = net.model(net.op("Mul", conv_and_norm(net), net.input(name="gain")))
    folded, _ = bnfold.fold(model, feed={"gain": 2})
    assert bnfold.verify(model, folded, feed={"gain": 2}).ok
    assert not bnfold.verify(model, folded, feed={"gain": 3}).ok


def test_work_grows_in_proportion_when_every_region_is_run_alone():
    def calls(norms):
        net = Net()
        x = net.input(1, 4, 2, 2)
        for _ in range(norms):
            x = net.op("Mystery", net.norm(net.conv(x, size=1)), domain="vendor")
        with cProfile.Profile() as profile:
            assert len(bnfold.fold(net.model(x))[1].removed) == norms
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) < 11 * calls(20)
