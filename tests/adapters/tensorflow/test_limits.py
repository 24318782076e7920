"""Deep, huge and damaged graphs."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold import limits
from tests.adapters.tensorflow.graphs import TF1, build, v1
from tests.adapters.tensorflow.mutations import mutated, seed_graphs

FLOAT = tf.float32.as_datatype_enum


def small():
    return build(lambda b: b.norm(b.dense(b.input(4, ()), 4)))


def node_named(graph_def, name):
    return next(node for node in graph_def.node if node.name == name)


def test_chains_of_data_and_of_constants_may_be_deeper_than_python_recurses():
    graph_def = small()
    for reader, position in (("matmul", 0), ("matmul", 1), ("y0", 0)):
        last = node_named(graph_def, reader).input[position]
        for index in range(2 * sys.getrecursionlimit()):
            link = graph_def.node.add(name=f"{reader}{position}/{index}", op="Identity", input=[last])
            link.attr["T"].type, last = FLOAT, link.name
        node_named(graph_def, reader).input[position] = last
    assert len(bnfold.fold(graph_def)[1].removed) == 1


def calling(depth, calls):
    """Each function calls the one before it, `calls` times in a row."""
    graph_def = small()
    for level in range(depth):
        signature = {"name": f"f{level}", "input_arg": [{"name": "x", "type": FLOAT}]}
        function = graph_def.library.function.add(signature={**signature, "output_arg": [{"name": "y", "type": FLOAT}]})
        last = "x"
        for index in range(calls if level else 0):
            last = f"{function.node_def.add(name=f'call{index}', op=f'f{level - 1}', input=[last]).name}:y:0"
        function.ret["y"] = last
    graph_def.node.add(name="call", op=f"f{depth - 1}", input=["y0"])
    return graph_def


def test_calls_nested_up_to_the_limit_are_inlined():
    assert len(bnfold.fold(calling(limits.NESTING_DEPTH, 1))[1].removed) == 1


@pytest.mark.parametrize(("depth", "calls", "what"), [(2000, 1, "depth"), (40, 2, "number of nodes")])
def test_calls_past_a_limit_are_refused(depth, calls, what):
    with pytest.raises(bnfold.InputError, match=f"{what}.*above bnfold's limit"):
        bnfold.fold(calling(depth, calls))


def test_a_function_that_calls_itself_is_refused():
    graph_def = calling(2, 1)
    graph_def.library.function[1].node_def[0].op = "f1"
    with pytest.raises(bnfold.InputError, match="'f1' calls itself"):
        bnfold.fold(graph_def)


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 100)
    with pytest.raises(bnfold.InputError, match="number of nodes is 162"):
        bnfold.fold(bnfold.load(TF1 / "frozen.pb"))


def test_a_constant_that_declares_a_huge_size_is_refused_before_it_is_made():
    graph_def = build(lambda b: b.input(1, ()) + tf.constant([1.0]))
    node_named(graph_def, "Const").attr["value"].tensor.tensor_shape.dim[0].size = 1 << 40
    with pytest.raises(bnfold.InputError, match=r"'Const'.*above bnfold's limit"):
        bnfold.fold(graph_def)


def test_a_huge_fill_is_refused_before_it_is_made():
    with pytest.raises(bnfold.InputError, match="above bnfold's limit"):
        bnfold.fold(build(lambda b: b.input(1, ()) * tf.raw_ops.Fill(dims=[1 << 20, 1 << 20], value=2.0)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["y0", "x"], "depends on itself"),
        (["gone", "x"], "node 'gone' that it does not hold"),
        (["x:3", "x"], "'x:3', which does not exist"),
        (["x"], "wrong number of inputs"),
    ],
)
def test_a_graph_with_a_bad_edge_says_which(inputs, message):
    graph_def = small()
    node_named(graph_def, "matmul").input[:] = inputs
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(graph_def, outputs="y0")


def test_a_negative_size_that_would_abort_tensorflow_is_refused():
    original = build(lambda b: b.norm(tf.nn.conv2d_transpose(b.input(2), b.weight(1, 1, 2, 2), [-1, 8, 8, 2], 1)))
    with pytest.raises(bnfold.InputError, match="negative size"):
        bnfold.fold(original)


def test_a_bad_attribute_inside_a_function_is_refused():
    graph_def = seed_graphs()[2]
    for node in (node for function in graph_def.library.function for node in function.node_def):
        if node.op == "FusedBatchNormV3" and node.attr["is_training"].b:
            node.attr["data_format"].s = b"SAME"
    with pytest.raises(bnfold.InputError, match=r"'data_format'.*cannot be"):
        bnfold.fold(graph_def)


@pytest.mark.parametrize("index", range(3))
def test_a_mutated_graph_gives_a_result_or_a_clear_error(index, tmp_path):
    original, outcomes = seed_graphs()[index], set()
    for seed in range(200):
        (tmp_path / "mutant.pb").write_bytes(mutated(original, np.random.default_rng(seed)))
        try:
            folded, _ = bnfold.fold(bnfold.load(tmp_path / "mutant.pb"))
        except bnfold.InputError:
            outcomes.add("refused")
        else:
            assert isinstance(folded, v1.GraphDef)
            outcomes.add("folded")
    assert outcomes == {"refused", "folded"}
