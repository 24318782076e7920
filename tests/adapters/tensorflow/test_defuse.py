"""Opening and checking a model runs nothing that reaches outside it."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from bnfold.adapters.protocol import Request, Sample
from bnfold.adapters.tensorflow import open_model
from tests.adapters.tensorflow.graphs import build, kinds, v1

EFFECTS = {
    "WriteFile": lambda path, x: tf.io.write_file(path, "written"),
    "SaveV2": lambda path, x: tf.raw_ops.SaveV2(prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[x]),
    "PrintV2": lambda path, x: tf.print(x, output_stream=f"file://{path}"),
    "PyFunc": lambda path, x: v1.py_func(Path(path).touch, [], []),
    "PyFuncStateless": lambda path, x: v1.py_func(lambda: Path(path).write_text(""), [], tf.int64, False),
    "CreateSummaryFileWriter": lambda path, x: tf.raw_ops.CreateSummaryFileWriter(
        writer=tf.raw_ops.SummaryWriter(), logdir=path, max_queue=1, flush_millis=1, filename_suffix=""
    ),
}


def every_call(original, **options):
    folded, report = bnfold.fold(original, **options)
    bnfold.inspect(original, **options)
    assert len(report.removed) == 1
    return folded, report


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_that_is_only_awaited_is_kept_but_never_run(kind, in_function, tmp_path):
    def awaiting(x):
        with tf.control_dependencies([EFFECTS[kind](str(tmp_path / "effect"), x)]):
            return tf.sin(x)

    original = build(lambda b: b.norm(b.dense((tf.function(awaiting) if in_function else awaiting)(b.input(4, ())), 4)))
    folded, report = every_call(original, outputs="y0")
    assert report.verification.inputs
    assert bnfold.verify(original, folded, outputs="y0").ok
    open_model(original, Request(outputs=["y0"])).timer(Sample({"x": np.ones((1, 4))}))()
    assert kinds(folded)[kind] == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", ["graph", "function", "loop"])
def test_an_effect_whose_value_is_read_leaves_the_regions_to_verify(where):
    calls = []

    def call_out(x):
        return tf.ensure_shape(v1.py_func(lambda x: calls.append(x) or x, [x], tf.float32), x.shape)

    def looped(x):
        return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, call_out(x)), (0, x))[1]

    step = {"graph": call_out, "function": tf.function(call_out), "loop": looped}[where]
    original = build(lambda b: b.norm(b.dense(step(b.input(4, ())), 4)))
    assert "a PyFunc reaches outside the model" in every_call(original)[1].verification.explanation
    assert not calls


def test_a_file_named_by_the_graph_is_not_read(tmp_path):
    (tmp_path / "number").write_text("1")
    original = build(
        lambda b: b.norm(b.dense(b.input(4, ()), 4)) + tf.strings.to_number(tf.io.read_file(str(tmp_path / "number")))
    )
    assert "a ReadFile reaches outside the model" in every_call(original)[1].verification.explanation


def test_a_queue_is_not_waited_for():
    def body(b):
        queue = tf.queue.FIFOQueue(1, [tf.float32], [(2, 4)])
        return b.norm(b.dense(queue.dequeue(), 4))

    assert every_call(build(body), outputs="y0")[1].verification.ok


def test_an_effect_that_only_training_needs_is_not_run_for_the_reference():
    calls = []

    def body(b):
        x = b.dense(b.input(4, ()), 4)
        noise = tf.reshape(v1.py_func(lambda: calls.append(1) or np.float32(1), [], tf.float32), ())
        return b.norm(tf.cond(v1.placeholder(tf.bool, (), "noisy"), lambda: x + noise, lambda: x))

    assert any("frozen form" in note for note in every_call(build(body), feed={"noisy": False})[1].notes)
    assert not calls


def test_only_an_initializer_fills_a_table_from_a_file_and_only_from_a_plain_path(tmp_path):
    (tmp_path / "words").write_text("one\n")

    def body(b):
        source = tf.lookup.TextFileInitializer(tf.constant(f"file://{tmp_path}/words"), tf.string, -2, tf.int64, -1)
        table = v1.lookup.StaticHashTable(source, -1)
        return b.norm(b.dense(b.input(4, ()), 4)) + tf.cast(table.lookup(tf.constant("one")), tf.float32)

    assert "InitializeTableFromTextFileV2 reaches outside" in every_call(build(body))[1].verification.explanation
