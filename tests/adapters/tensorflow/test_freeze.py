"""Mode flags, variables, dropout and control flow."""

from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf

import bnfold
from tests.adapters.tensorflow.graphs import (
    Builder,
    assert_close,
    assert_same,
    build,
    fold,
    kinds,
    placeholders,
    run,
    v1,
)

X = np.random.default_rng(3).normal(size=(5, 4)).astype(np.float32)


@pytest.fixture(params=["Switch", "If"])
def control_flow(request):
    (v1.disable_control_flow_v2 if request.param == "Switch" else v1.enable_control_flow_v2)()
    yield request.param
    v1.enable_control_flow_v2()


@pytest.fixture(params=[False, True], ids=["reference variables", "resource variables"])
def live(request):
    """Opens a session on `y = body(builder)`, with variables for weights."""

    @contextmanager
    def session_of(body):
        with tf.Graph().as_default(), v1.Session() as session:
            tf.identity(body(Builder(weight=lambda value: v1.Variable(value, use_resource=request.param))), "y")
            session.run(v1.global_variables_initializer())
            yield session

    return session_of


def switched_norm(b, x, training):
    mean, variance, gamma, beta = b.statistics(x.shape[-1])
    return tf.cond(
        training,
        lambda: tf.nn.batch_normalization(x, *tf.nn.moments(x, [0]), beta, gamma, 1e-3),
        lambda: tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3),
    )


def dense(b):
    return b.dense(b.input(4, ()), 4)


FLAGS = {
    "training": (lambda: v1.placeholder(tf.bool, (), "flag"), False),
    "testing": (lambda: ~v1.placeholder(tf.bool, None, "flag"), True),
    "training by default": (lambda: v1.placeholder_with_default(True, (), "flag"), False),
    "a number": (lambda: tf.cast(v1.placeholder(tf.uint8, (), "flag"), tf.bool), 0),
    "a comparison": (lambda: tf.equal(v1.placeholder(tf.int32, (), "flag"), 0), 1),
}


@pytest.mark.parametrize(("training", "value"), FLAGS.values(), ids=FLAGS)
def test_the_mode_flag_is_found_whatever_its_polarity(control_flow, training, value):
    original = build(lambda b: switched_norm(b, dense(b), training()))
    folded, report = bnfold.fold(original)
    assert (len(report.removed), len(report.kept)) == (1, 0)
    assert f"The mode flag flag was pinned to {value}, and removed." in report.notes
    assert set(kinds(folded)) == {"Placeholder", "Const", "MatMul", "BiasAdd", "Identity"}
    assert not folded.library.function
    assert_same(original, folded, pinned={"flag": value})


def test_a_flag_that_selects_the_statistics_is_found():
    def body(b):
        x, training = dense(b), v1.placeholder(tf.bool, (), "flag")
        mean, variance, gamma, beta = b.statistics(4)
        chosen = (tf.where(training, *pair) for pair in zip(tf.nn.moments(x, [0]), (mean, variance), strict=True))
        return tf.nn.batch_normalization(x, *chosen, beta, gamma, 1e-3)

    folded, report = bnfold.fold(original := build(body))
    assert len(report.removed) == 1
    assert_same(original, folded, pinned={"flag": False})


@pytest.mark.parametrize(
    "smaller",
    [
        lambda x: tf.reduce_mean(x, 0),
        lambda x: tf.reduce_mean(x, 0, keepdims=True),
        lambda x: np.float32([1, 2, 3, 4]),
        lambda x: x[:1] * 2,
    ],
    ids=["lower rank", "one row", "constant", "unknown rows"],
)
def test_a_settled_select_still_broadcasts_its_choice(smaller):
    def body(b):
        x = b.norm(dense(b))
        return x, tf.where(v1.placeholder(tf.bool, (), "flag"), smaller(x), x)

    folded, report = bnfold.fold(original := build(body), np.arange(4.0)[None], feed={"flag": True})
    assert len(report.removed) == 1
    assert_same(original, folded, pinned={"flag": True})


def test_a_settled_select_between_tensors_of_one_unknown_size_goes():
    def body(b):
        x = dense(b)
        return tf.where(v1.placeholder(tf.bool, (), "flag"), tf.nn.dropout(tf.nn.relu(x), 0.5), b.norm(x))

    folded, report = bnfold.fold(original := build(body), feed={"flag": False})
    assert len(report.removed) == 1 and not {"SelectV2", "RandomUniform"} & {node.op for node in folded.node}
    assert_same(original, folded, pinned={"flag": False})


def test_a_flag_in_a_variable_is_found_though_it_was_left_on_training(control_flow, live):
    with live(lambda b: switched_norm(b, dense(b), v1.Variable(True, name="flag"))) as session:
        folded, report = bnfold.fold(session, outputs="y")
        session.run(v1.global_variables()[2].assign(False))
        assert len(report.removed) == 1
        assert_close([folded.run("y:0", {"x:0": X})], [session.run("y:0", {"x:0": X})])


def test_a_flag_that_picks_between_two_towers_stays_an_input(control_flow):
    def body(b):
        x = b.norm(dense(b))
        return tf.cond(v1.placeholder(tf.bool, (), "left"), lambda: b.dense(tf.sin(x), 2), lambda: b.dense(x, 2))

    folded, report = bnfold.fold(original := build(body))
    assert len(report.removed) == 1
    for left in (False, True):
        assert_same(original, folded, free={"left": left})


def test_a_norm_in_a_branch_chosen_at_run_time_is_reported(control_flow):
    def body(b):
        x = b.conv(b.input(3), 4)
        mean, variance, gamma, beta = b.statistics(4)
        norm = lambda: v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0]  # noqa: E731
        return tf.cond(tf.reduce_mean(x) > 0, norm, lambda: x)

    assert "chosen at run time" in fold(body, removed=0, kept=1)[1].kept[0].reason


@pytest.mark.parametrize("place", ["branch", "loop", "branch in a loop"])
def test_a_hand_built_norm_in_control_flow_is_reported(control_flow, live, place):
    def body(b):
        x, (mean, variance, gamma, beta) = dense(b), b.statistics(4)

        def norm(h):
            with tf.name_scope("norm"):
                return tf.nn.batch_normalization(h, mean, variance, beta, gamma, 1e-3)

        def branch(h):
            return tf.cond(tf.reduce_mean(h) > 0, lambda: norm(h), lambda: h)

        if place == "branch":
            return branch(x)
        step = norm if place == "loop" else branch
        return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, step(h)), (0, x))[1]

    with live(body) as session:
        folded, report = bnfold.fold(session, outputs="y")
        [kept] = report.kept
        assert kept.name.endswith("/norm")
        assert "in a loop, or in a branch" in kept.reason
        assert_close([folded.run("y:0", {"x:0": X})], [session.run("y:0", {"x:0": X})])


def test_a_root_of_a_loops_own_state_is_no_norm(control_flow):
    def body(b):
        step = lambda i, h, total: (i + 1, h / tf.sqrt(total + 1e-3), total + tf.reduce_max(h * h, 0))  # noqa: E731
        return tf.while_loop(lambda i, h, total: i < 3, step, (0, dense(b), tf.ones(4)))[1]

    fold(body, removed=0)


def test_an_input_that_only_turns_a_normalisation_off_is_no_mode_flag(control_flow):
    def body(b):
        x = b.norm(dense(b))
        standardised = lambda: tf.nn.batch_normalization(x, *tf.nn.moments(x, [0]), None, None, 1e-3)  # noqa: E731
        return tf.cond(v1.placeholder(tf.bool, (), "standardise"), standardised, lambda: x)

    folded, _ = bnfold.fold(original := build(body))
    assert "standardise" in placeholders(folded)
    for value in (False, True):
        assert_same(original, folded, free={"standardise": value})


@pytest.mark.parametrize(
    "use",
    [lambda x, step: x / tf.cast(step + 1, tf.float32), lambda x, step: tf.cond(step > 1, lambda: -x, lambda: x)],
    ids=["as a number", "for a third branch"],
)
def test_a_number_that_is_more_than_a_mode_flag_is_asked_for(control_flow, use):
    def body(b):
        step = v1.placeholder(tf.int32, (), "step")
        return use(switched_norm(b, dense(b), tf.equal(step, 0)), step)

    with pytest.raises(bnfold.InputError, match="--feed step=VALUE"):
        bnfold.fold(original := build(body))
    folded, report = bnfold.fold(original, feed={"step": 2})
    assert len(report.removed) == 1
    assert_same(original, folded, pinned={"step": 2})


@pytest.mark.parametrize("default", [False, True])
def test_a_flag_for_dropout_alone_is_pinned_only_if_its_default_turns_it_off(control_flow, default):
    def body(b):
        x = b.norm(dense(b))
        return tf.cond(v1.placeholder_with_default(default, (), "flag"), lambda: tf.nn.dropout(x, 0.5), lambda: x)

    folded, _ = bnfold.fold(original := build(body))
    assert ("flag" in placeholders(folded)) == default
    assert_same(original, folded, pinned={"flag": False}, free={"flag": False} if default else {})


def test_a_fused_norm_whose_variables_enter_a_branch_is_said_to_lie_there(control_flow, live):
    def body(b):
        x, (mean, variance, gamma, beta) = b.conv(b.input(3), 4), b.statistics(4)
        norm = lambda: v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0]  # noqa: E731
        return tf.cond(tf.reduce_mean(x) > 0, norm, lambda: x)

    with live(body) as session:
        [kept] = bnfold.fold(session, outputs="y")[1].kept
    assert "chosen at run time" in kept.reason


def test_a_layer_and_its_norm_inside_a_switched_branch_stay_right(control_flow):
    def body(b):
        x = b.input(4, ())
        return tf.cond(v1.placeholder(tf.bool, (), "left"), lambda: b.norm(b.dense(x, 4)), lambda: x * 2)

    folded, _ = bnfold.fold(original := build(body))
    for left in (False, True):
        assert_same(original, folded, free={"left": left})


def test_a_loop_over_variables_stays_intact(control_flow, live):
    def body(b):
        x, kernel, table = b.norm(dense(b)), b.weight(4, 4), b.weight(3, 4)
        step = lambda i, h: (i + 1, tf.tanh(h @ kernel + tf.gather(table, i)) * [1, 2, 3, 4] + [4, 3, 2, 1])  # noqa: E731
        return b.norm(b.dense(tf.while_loop(lambda i, h: i < 3, step, (0, x))[1], 2))

    with live(body) as session:
        nodes = len(session.graph.get_operations())
        folded, report = bnfold.fold(session, outputs="y")
        assert len(session.graph.get_operations()) == nodes
        assert len(report.removed) == 2
        assert not any("as given" in note for note in report.notes)
        assert_close([folded.run("y:0", {"x:0": X})], [session.run("y:0", {"x:0": X})])
    found = kinds(folded.graph.as_graph_def())
    assert found["While"] + found["StatelessWhile"] + found["LoopCond"] == 1
    assert not found["VariableV2"] + found["VarHandleOp"]


def test_an_unset_variable_matters_only_if_it_is_read(live):
    with live(lambda b: b.norm(dense(b))) as session:
        tf.add(session.graph.get_tensor_by_name("y:0"), v1.Variable(1.0, name="unset"), "z")
        assert len(bnfold.fold(session, outputs="y")[1].removed) == 1
        with pytest.raises(bnfold.InputError, match="'unset' has no value"):
            bnfold.fold(session, outputs="z")


def test_a_graph_def_with_variables_asks_for_their_values(live):
    with live(lambda b: b.norm(dense(b))) as session, pytest.raises(bnfold.InputError, match="give the checkpoint"):
        bnfold.fold(session.graph.as_graph_def())


def test_updates_that_ran_even_at_inference_are_removed(live):
    def body(b):
        x = dense(b)
        mean, variance, gamma, beta = b.statistics(4)
        batch = tf.nn.moments(x, [0])
        updates = [stored.assign_sub(0.5 * (stored - new)) for stored, new in zip((mean, variance), batch, strict=True)]
        tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3, name="clean")
        with tf.control_dependencies(updates):
            x = tf.identity(x)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)

    with live(body) as session:
        folded, report = bnfold.fold(session, outputs="y")
        assert len(report.removed) == 1
        assert any("updates were removed" in note for note in report.notes)
        assert_close([folded.run("y:0", {"x:0": X})], [session.run("clean/add_1:0", {"x:0": X})])


def test_a_streaming_model_is_refused(live):
    def body(b):
        state = b.weight(1, 4)
        y = b.norm(dense(b)) + state
        with tf.control_dependencies([state.assign(y[:1])]):
            return tf.identity(y)

    with live(body) as session, pytest.raises(bnfold.InputError, match="on every call"):
        bnfold.fold(session, outputs="y")


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


DROPOUTS = {
    "TensorFlow 1.10": (old_dropout, 1),
    "TensorFlow 2": (tf.nn.dropout, 0),
    "stateless": (lambda x, rate: tf.nn.experimental.stateless_dropout(x, rate, [1, 2]), 0),
}


@pytest.mark.parametrize(("dropout", "off"), DROPOUTS.values(), ids=DROPOUTS)
def test_a_dropout_rate_is_asked_for_and_dropout_that_is_off_disappears(dropout, off):
    original = build(lambda b: b.norm(dropout(dense(b), v1.placeholder(tf.float32, (), "rate"))))
    with pytest.raises(bnfold.InputError, match="--feed rate=VALUE"):
        bnfold.fold(original)
    folded, _ = bnfold.fold(original, feed={"rate": off})
    assert set(kinds(folded)) == {"Placeholder", "Const", "MatMul", "BiasAdd", "Identity"}
    assert_same(original, folded, pinned={"rate": off})


def test_another_setting_with_a_default_stays_an_input():
    original = build(lambda b: b.norm(dense(b)) / v1.placeholder_with_default(2.0, (), "temperature"))
    folded, _ = bnfold.fold(original)
    assert placeholders(folded) == ["x", "temperature"]
    assert_same(original, folded)
    assert_same(original, folded, free={"temperature": 5})


def test_stray_constants_savers_and_pivots_are_not_outputs(control_flow, live):
    def body(b):
        tf.constant(3, name="stray")
        y = switched_norm(b, dense(b), v1.placeholder(tf.bool, (), "flag"))
        v1.train.Saver()
        return y

    with live(body) as session:
        assert "The outputs were taken to be y." in bnfold.fold(session)[1].notes


def test_an_assertion_on_the_input_survives():
    def body(b):
        x = b.input(4, ())
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_max(x) < 1e3, ["too large"])]):
            return b.norm(b.dense(x, 4))

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        run(fold(body)[0], ["y0"], {"x": X * 1e6})


def test_new_names_collide_with_none():
    def body(b):
        kernel = tf.identity(b.weight(4, 4), "layer/kernel")
        other = tf.identity(b.weight(4, 4), "layer/MatMul")
        x = b.input(4, ())
        return b.norm(tf.raw_ops.MatMul(a=x, b=kernel, name="layer")), x @ kernel @ other

    fold(body)


def test_a_custom_op_stays_and_the_regions_around_it_are_verified():
    def body(b):
        x = b.conv(b.input(3), 4)
        x = b.dense(tf.reshape(b.norm(tf.sin(b.norm(x))), [tf.shape(x)[0], 144]), 2)
        return b.norm(b.dense(tf.sin(x, "custom"), 2))

    def with_op(graph_def, kind):
        next(node for node in graph_def.node if node.name == "custom").op = kind
        return graph_def

    folded, report = bnfold.fold(with_op(build(body), "NotRegistered"))
    assert len(report.removed) == 3
    assert "NotRegistered" in report.verification.explanation
    assert_same(build(body), with_op(folded, "Sin"))


def test_the_default_of_an_inner_input_keeps_its_value():
    def body(b):
        x = dense(b)
        return b.norm(x), v1.placeholder_with_default(x, (None, 4))

    fold(body, removed=0, kept=1)


def test_a_frozen_graph_keeps_what_fills_its_tables():
    def body(b):
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [2.0, 3.0]), -1.0)
        v1.tables_initializer()
        x = b.norm(dense(b))
        return table.lookup(tf.cast(x > 0, tf.int32))

    folded, report = bnfold.fold(build(body))
    assert (len(report.removed), report.verification.inputs > 0) == (1, True)
    assert "init_all_tables" in {node.name for node in folded.node}
