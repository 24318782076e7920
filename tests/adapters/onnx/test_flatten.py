"""Subgraphs and functions."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

import bnfold
from tests.adapters.onnx.building import Net, assert_same, count, fold, nodes_of, noise, run


def both_ways(model, folded, flag="flag"):
    for value in (True, False):
        assert_same(model, folded, noise(model) | {flag: np.array(value)})


def branching(net, then, otherwise, condition=None):
    """Each branch is a function of its own net."""
    nets = net.inner(), net.inner()
    graphs = {"then_branch": nets[0].graph(then(nets[0])), "else_branch": nets[1].graph(otherwise(nets[1]))}
    return net.op("If", condition or net.input(name="flag", dtype=bool), **graphs)


@pytest.mark.parametrize("constants", ["initializers", "nodes"])
def test_both_branches_fold_and_keep_the_names_that_they_share(constants):
    net = Net(constants=constants)
    x = net.input("n", 4, 6, 6)

    def branch(inner):
        y = inner.op("Conv", x, inner.constant(inner.random(8, 4, 3, 3), "kernel"), outputs=["conv"])
        return inner.norm(y, 8, outputs=["y"])

    model = net.model(branching(net, branch, branch))
    both_ways(model, folded := fold(model))
    convs = [node for node in nodes_of(folded) if node.op_type == "Conv"]
    assert [(conv.input[1], conv.output[0]) for conv in convs] == [("kernel", "y")] * 2


def test_conv_output_that_a_branch_reads_keeps_its_value():
    net = Net()
    y = net.conv(net.input("n", 4, 6, 6))
    other = branching(net, lambda inner: inner.op("Sin", y), lambda inner: inner.op("Identity", y))
    fold(net.model(net.norm(y), other), kept=1)


def test_norm_in_a_branch_folds_into_a_conv_outside_and_the_other_branch_is_compensated():
    net = Net()
    y = net.conv(net.input("n", 4, 6, 6))
    model = net.model(branching(net, lambda inner: inner.norm(y), lambda inner: inner.conv(y, size=1)))
    both_ways(model, fold(model))


def test_branch_that_reads_a_removed_norm_is_rewired():
    net = Net()
    y = net.norm(net.input("n", 4, 6, 6))
    model = net.model(branching(net, lambda inner: inner.conv(y), lambda inner: inner.conv(y, bias=False)))
    both_ways(model, fold(model))


def test_fold_in_a_loop_body_is_verified_on_its_own():
    net = Net()
    body = net.inner()
    body.input(dtype=np.int64)
    again = body.op("Identity", body.input(dtype=bool))
    state = body.op("Tanh", body.norm(body.conv(body.input("n", 4, 6, 6), pads=[1] * 4)))
    graph = body.graph(helper.make_tensor_value_info(again, TensorProto.BOOL, []), state)
    model = net.model(net.op("Loop", 3, "", net.input("n", 4, 6, 6), body=graph))
    fold(model)
    assert "region" in {comparison.where for comparison in bnfold.fold(model)[1].verification.comparisons}


def test_norm_folds_in_a_scan_body():
    net = Net()
    body = net.inner()
    graph = body.graph(body.norm(body.op("MatMul", body.input(2, 4), body.random(4, 4))))
    fold(net.model(net.op("Scan", net.input(3, 2, 4), body=graph, num_scan_inputs=1)))


def test_branch_that_is_invalid_where_it_is_never_taken_is_no_error():
    net = Net()
    y = net.norm(net.conv(net.input(2, 4, 6, 6)))
    is_one = net.op("Equal", net.op("Gather", net.op("Shape", y), 0), 1)
    squeezed = branching(net, lambda inner: inner.op("Squeeze", y, [0]), lambda inner: inner.op("Abs", y), is_one)
    assert len(bnfold.inspect(net.model(squeezed)).removed) == 1


def test_feeding_a_mode_flag_drops_the_training_branch():
    net = Net()
    y = net.conv(net.input("n", 4, 6, 6))
    frozen = net.op("Not", net.input(name="training", dtype=bool))
    z = branching(net, lambda inner: inner.norm(y), lambda inner: inner.norm(y, training_mode=1, outputs=3)[0], frozen)
    model = net.model(z)
    assert len(bnfold.fold(model)[1].kept) == 2
    folded, report = bnfold.fold(model, feed={"training": False})
    assert {node.op_type for node in folded.graph.node} <= {"Conv", "Identity"}
    assert any("always takes" in note for note in report.notes)
    onnx.checker.check_model(folded, full_check=True)
    arrays = noise(folded)
    np.testing.assert_allclose(run(folded, arrays), run(model, arrays | {"training": np.array(False)}), atol=1e-4)


def call(net, function, *inputs, **attributes):
    return net.op(function, *inputs, domain="local", **attributes)


def refer(node, name, argument, kind=AttributeProto.FLOAT):
    node.attribute.append(AttributeProto(name=name, ref_attr_name=argument, type=kind))


def define_block(net):
    """Conv and norm, with weights, epsilon and pads all passed in."""
    body = net.inner("nodes")
    body.op("Conv", "x", "kernel", "bias", outputs=["conv"], name="conv")
    refer(body.nodes[-1], "pads", "pads", AttributeProto.INTS)
    body.op("BatchNormalization", "conv", "gamma", "beta", "mean", "variance", outputs=["y"], name="norm")
    refer(body.nodes[-1], "epsilon", "epsilon")
    inputs = ["x", "gamma", "beta", "mean", "variance", "kernel", "bias"]
    defaults = [helper.make_attribute("epsilon", 0.05)]
    net.functions.append(body.function("Block", inputs, ["y"], ["pads"], attribute_protos=defaults))


def define_swish(net):
    body = net.inner("nodes")
    net.functions.append(body.function("Swish", ["x"], [body.op("Mul", "x", body.op("Sigmoid", "x"))]))
    return net.functions[-1]


def test_each_call_of_a_function_folds_with_its_own_weights_and_attributes():
    net = Net()
    define_block(net)
    x = net.input("n", 4, 8, 8)
    x = call(net, "Block", x, *net.statistics(4), net.random(4, 4, 3, 3), net.random(4), epsilon=0.3, name="first")
    x = call(net, "Block", net.op("Sin", x), *net.statistics(4), net.random(4, 4, 3, 3), pads=[1] * 4, name="second")
    model = net.model(x)
    assert not fold(model).functions
    assert [entry.name for entry in bnfold.inspect(model).removed] == ["first/norm", "second/norm"]


def test_calls_in_which_nothing_changes_stay_calls():
    net = Net()
    define_block(net)
    swish = define_swish(net)
    x = net.input("n", 4, 8, 8)
    for name in ("folded", "kept"):
        x = call(net, "Swish", call(net, "Block", x, *net.statistics(4), net.random(4, 4, 3, 3), name=name))
    model = net.model(x)
    folded = fold(model, keep="kept/*", kept=1)
    assert [node.op_type for node in folded.graph.node] == ["Conv", "Swish", "Block", "Swish"]
    assert swish in folded.functions
    assert not any(node.metadata_props for node in nodes_of(folded))


def test_function_with_its_own_weights_folds_in_nested_and_repeated_calls():
    net = Net()
    define_swish(net)
    layer, outer = net.inner("nodes"), net.inner("nodes")
    net.functions.append(layer.function("Layer", ["x"], [layer.conv("x", 8, 8, pads=[1] * 4)]))
    y = call(outer, "Layer", call(outer, "Swish", outer.norm(call(outer, "Layer", "x"), 8)))
    net.functions.append(outer.function("Outer", ["x"], [y]))
    folded = fold(net.model(call(net, "Outer", net.op("Sin", call(net, "Outer", net.input("n", 8, 6, 6))))))
    assert [function.name for function in folded.functions] == ["Swish", "Layer"]
    assert count(folded, "Layer") == count(folded, "Swish") == 2


def test_function_that_holds_a_branch_folds():
    net = Net()
    body = net.inner("nodes")
    y = branching(body, lambda inner: inner.norm(inner.conv("x")), lambda inner: inner.conv("x"), "which")
    net.functions.append(body.function("Either", ["x", "which"], [y]))
    x, flag = net.input("n", 4, 6, 6), net.input(name="flag", dtype=bool)
    model = net.model(call(net, "Either", x, flag), call(net, "Either", x, net.op("Not", flag)))
    both_ways(model, fold(model))


def test_constant_that_a_call_takes_but_never_reads_stays():
    net = Net()
    body = net.inner("nodes")
    net.functions.append(body.function("First", ["x", "unused"], [body.op("Sin", "x")]))
    statistics = [net.constant(values) for values in net.statistics(4)]
    y = net.op("BatchNormalization", net.conv(net.input("n", 4, 6, 6)), *statistics)
    fold(net.model(call(net, "First", y, statistics[0])))


def test_model_with_nothing_to_fold_comes_back_equal():
    net = Net(constants="nodes")
    define_swish(net)
    x = call(net, "Swish", net.conv(net.input("n", 8, 6, 6), 8, 8))
    sides = (lambda inner, op=op: inner.op(op, x, outputs=["y"]) for op in ("Sin", "Cos"))
    model = net.model(branching(net, *sides))
    assert fold(model) == model


def test_unsorted_nodes_are_accepted():
    net = Net()
    model = net.model(net.op("Relu", net.norm(net.conv(net.input("n", 4, 6, 6)))))
    model.graph.node.reverse()
    fold(model)


def broken(change):
    net = Net()
    model = net.model(net.op("Relu", net.norm(net.conv(net.input("n", 4, 6, 6), name="conv"), name="norm"), name="act"))
    change(*model.graph.node)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda conv, norm, act: norm.input.__setitem__(1, "lost"), "'norm' reads 'lost', which nothing produces"),
        (lambda conv, norm, act: conv.input.__setitem__(0, act.output[0]), "depends on its own output"),
        (lambda conv, norm, act: norm.output.__setitem__(0, conv.output[0]), "'conv:0' is defined twice"),
        (lambda conv, norm, act: act.output.__setitem__(0, "other"), "nothing produces the output 'act:0'"),
        (lambda conv, norm, act: norm.input.pop(), "'norm' .BatchNormalization. is invalid"),
        (lambda conv, norm, act: conv.attribute.append(helper.make_attribute("group", 3)), "'conv' .Conv. is invalid"),
    ],
)
def test_broken_wiring_gets_an_error_that_names_the_place(change, message):
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(broken(change))


def test_gap_in_a_list_of_inputs_is_refused_before_it_reaches_the_runtime():
    net = Net()
    graph = net.graph(net.op("Sum", net.input(2, 4), "", name="sum"))
    with pytest.raises(bnfold.InputError, match="'sum' lacks one of its inputs"):
        bnfold.fold(helper.make_model(graph))


def test_gap_in_a_split_s_outputs_is_refused_before_it_reaches_the_runtime():
    net = Net()
    graph = net.graph(net.op("Split", net.input(2, 4), outputs=["half", ""], name="split", num_outputs=2)[0])
    with pytest.raises(bnfold.InputError, match="'split' lacks one of its outputs"):
        bnfold.fold(helper.make_model(graph))


def chain_of_functions(length, calls_each):
    net = Net()
    for level in range(length):
        body, y = net.inner("nodes"), "x"
        for _ in range(calls_each):
            y = call(body, f"F{level - 1}", y) if level else body.op("Sin", y)
        net.functions.append(body.function(f"F{level}", ["x"], [y]))
    graph = net.graph(call(net, f"F{length - 1}", net.input(1, 4)))
    return helper.make_model(graph, functions=net.functions, opset_imports=net.functions[0].opset_import)


def test_functions_that_expand_past_the_node_limit_are_refused_without_expanding_them():
    with pytest.raises(bnfold.InputError, match=r"number of nodes .* above bnfold's limit"):
        bnfold.inspect(chain_of_functions(40, calls_each=2))


def test_nesting_is_followed_up_to_the_limit_and_refused_beyond():
    assert not bnfold.inspect(chain_of_functions(60, calls_each=1)).removed
    with pytest.raises(bnfold.InputError, match="nesting depth"):
        bnfold.inspect(chain_of_functions(2000, calls_each=1))


def test_function_that_calls_itself_is_refused():
    model = chain_of_functions(2, calls_each=1)
    model.functions[1].node[0].op_type = "F1"
    with pytest.raises(bnfold.InputError, match="nesting depth"):
        bnfold.inspect(model)


def test_chain_far_deeper_than_the_recursion_limit_folds():
    net = Net()
    x = net.op("Gemm", net.input("n", 4), net.random(4, 4))
    for _ in range(1500):
        x = net.op("Identity", x)
    fold(net.model(net.norm(x)))


def test_branches_that_fold_alike_share_the_kernel_but_not_each_other_s_bias():
    net = Net()
    x, kernel = net.input("n", 4, 6, 6), net.constant(net.random(4, 4, 3, 3))
    bias, statistics = net.random(4), net.statistics(4)

    def branch(inner):
        return inner.op("BatchNormalization", inner.op("Conv", x, kernel, bias), *statistics)

    model = net.model(branching(net, branch, branch))
    both_ways(model, folded := fold(model))
    assert [tensor.name for tensor in folded.graph.initializer] == [kernel]


def nested_branches(depth):
    net = Net()
    x, flag = net.input(2, 4, 6, 6), net.input(name="flag", dtype=bool)
    model = net.model(net.op("Sin", x))
    graph, inner = model.graph, net.inner()
    del graph.node[:]
    for level in range(depth):
        other = net.inner()
        graph.node.append(
            helper.make_node("If", [flag], [graph.output[0].name], else_branch=other.graph(other.op("Sin", x)))
        )
        graph = graph.node[0].attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
        graph.name = graph.output.add().name = f"level {level}"
    inner.norm(inner.conv(x), outputs=[graph.name])
    graph.node.extend(inner.nodes)
    graph.initializer.extend(inner.initializers)
    return model


def test_subgraphs_nest_as_deep_as_protobuf_allows():
    assert len(bnfold.fold(nested_branches(30))[1].removed) == 1
    with pytest.raises(bnfold.InputError, match="nesting depth of subgraphs is 31"):
        bnfold.fold(nested_branches(40))
