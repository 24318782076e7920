"""SavedModels, checkpoints and damaged files."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import bnfold
from tests.adapters.tensorflow.graphs import TF1, Builder, assert_close, kinds, v1
from tests.topologies import random_statistics

X = np.random.default_rng(3).normal(size=(2, 8, 8, 3)).astype(np.float32)


def folded_copy(source, target, removed, **options):
    folded, report = bnfold.fold(bnfold.load(source), **options)
    assert (len(report.removed), len(report.kept)) == (removed, 0), str(report)
    assert not any("as given" in note for note in report.notes)
    bnfold.save(folded, target)
    return report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_graph_that_an_editor_saved_with_a_byte_order_mark_loads(tmp_path, encoding):
    graph = bnfold.load(TF1 / "frozen.pb")
    (path := tmp_path / "graph.pbtxt").write_text(text_format.MessageToString(graph), encoding, newline="\r\n")
    assert bnfold.load(path) == graph


def assert_same_signatures(source, target, **calls):
    models = [tf.saved_model.load(path) for path in (target, source)]
    assert set(models[0].signatures) == set(models[1].signatures) == set(calls)
    for key, inputs in calls.items():
        actual, expected = (model.signatures[key](**inputs) for model in models)
        assert set(actual) == set(expected)
        assert_close(*([results[name].numpy() for name in expected] for results in (actual, expected)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    layers, rng = keras.layers, np.random.default_rng(0)
    x = image = keras.Input((8, 8, 3), name="image")
    x = layers.BatchNormalization(name="first")(layers.Conv2D(4, 3, use_bias=False)(x))
    x = layers.BatchNormalization(name="second")(layers.SeparableConv2D(4, 3)(layers.ReLU()(x)))
    x = layers.LayerNormalization()(layers.Dropout(0.5)(layers.Reshape((16, 4))(layers.ReLU()(x))))
    x = layers.BatchNormalization(name="third")(layers.Dense(4)(x))
    x = layers.BatchNormalization(name="fourth")(layers.Dense(4)(layers.LSTM(3)(x)))
    model = keras.Model(image, {"scores": x, "classes": layers.Softmax()(x)})
    for name in ("first", "second", "third", "fourth"):
        mean, variance, gamma, beta = random_statistics(rng, 4)
        model.get_layer(name).set_weights([gamma, beta, mean, variance])
    path = tmp_path_factory.mktemp("keras") / "exported"
    model.export(path, verbose=False)
    return path


def test_a_keras_3_export_with_a_loop_keeps_both_signatures(exported, tmp_path):
    report = folded_copy(exported, tmp_path / "folded", removed=4)
    assert [len(entry.into) for entry in report.removed] == [1] * 4
    assert_same_signatures(exported, tmp_path / "folded", serve={"image": X}, serving_default={"image": X})


def test_two_signatures_share_a_kernel_that_each_of_them_reshapes(tmp_path):
    model = keras.Sequential([keras.Input((8, 3)), keras.layers.Conv1D(4, 3), keras.layers.BatchNormalization()])
    model.export(tmp_path / "exported", verbose=False)
    folded, _ = bnfold.fold(bnfold.load(tmp_path / "exported"))
    first, second = (node.input[1] for node in folded.graph_def.node if node.op == "Conv2D")
    assert first == second


@pytest.mark.parametrize("spelling", ["fused", "hand-built", "scale and shift"])
@pytest.mark.parametrize("second", ["alike", "in another scope", "after another norm"])
def test_a_norm_that_two_signatures_share_is_listed_once(spelling, second, tmp_path):
    b, module = Builder(weight=tf.Variable), tf.Module()
    module.shared, module.own = ([b.weight(3, 3, 3, 3), *b.statistics(3)] for _ in range(2))

    def block(x, kernel, mean, variance, gamma, beta):
        x = tf.nn.conv2d(x, kernel, 1, "SAME")
        if spelling == "fused":
            return tf.sin(v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0])
        if spelling == "hand-built":
            return tf.sin(tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3))
        return tf.sin(x * gamma + beta)

    def other(x):
        x = block(x, *module.own) if second == "after another norm" else tf.sin(x)
        with tf.name_scope("head" if second == "in another scope" else ""):
            return {"y": block(x, *module.shared)}

    calls = {"one": lambda x: {"y": block(x, *module.shared)}, "other": other}
    signatures = {key: tf.function(call, [tf.TensorSpec(X.shape, name="x")]) for key, call in calls.items()}
    tf.saved_model.save(module, tmp_path / "model", signatures)
    folded_copy(tmp_path / "model", tmp_path / "folded", removed=1 + (second == "after another norm"))
    assert_same_signatures(tmp_path / "model", tmp_path / "folded", one={"x": X}, other={"x": X})


def test_the_functions_of_a_saved_model_are_verified_without_grappler(tmp_path):
    """With oneDNN, Grappler fuses these three ops into one that TensorFlow cannot run."""
    b, module = Builder(weight=tf.Variable), tf.Module()
    module.weights = kernel, mean, variance, gamma, beta = b.weight(3, 3, 3, 3), *b.statistics(3)

    @tf.function(input_signature=[tf.TensorSpec(X.shape)])
    def call(x):
        x = tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.tanh(v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0])

    tf.saved_model.save(module, tmp_path / "model", call)
    folded_copy(tmp_path / "model", tmp_path / "folded", removed=1)


def test_a_frozen_file_has_the_bytes_that_protobuf_gives(exported, tmp_path):
    folded, _ = bnfold.fold(bnfold.load(exported))
    assert folded.graph_def.library.function
    bnfold.save(folded, tmp_path / "folded.pb")
    assert (tmp_path / "folded.pb").read_bytes() == folded.graph_def.SerializeToString(deterministic=True)


def test_a_result_converts_to_tensorflow_lite(tmp_path):
    folded_copy(TF1 / "saved_model", tmp_path / "folded", removed=4)
    lite = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "folded")).convert()
    )
    expected = np.load(TF1 / "expected.npz")
    assert_close([lite.get_signature_runner()(images=expected["images"])["logits"]], [expected["logits"]])


class Tagger(tf.Module):
    def __init__(self, vocabulary):
        b = Builder(weight=tf.Variable)
        self.embedding, self.kernel, self.statistics = b.weight(4, 3), b.weight(3, 2), b.statistics(2)
        source = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(source, 3)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64, "ids")])
    def by_id(self, ids):
        mean, variance, gamma, beta = self.statistics
        x = tf.gather(self.embedding, ids) @ self.kernel
        return {"tags": tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words")])
    def by_word(self, words):
        return self.by_id(self.table.lookup(words))


@pytest.fixture
def tagger(tmp_path):
    (tmp_path / "words.txt").write_text("one\ntwo\nthree\n")
    module = Tagger(tmp_path / "words.txt")
    tf.saved_model.save(module, tmp_path / "tagger", {"words": module.by_word, "ids": module.by_id})
    (tmp_path / "words.txt").unlink()
    return tmp_path / "tagger"


def test_assets_and_tables_survive(tagger, tmp_path):
    (tagger / "assets.extra").mkdir()
    (tagger / "assets.extra" / "warmup").write_text("requests")
    calls = {"words": {"words": tf.constant(["three", "other", "one"])}, "ids": {"ids": tf.constant([1, 2], tf.int64)}}
    folded, report = bnfold.fold(bnfold.load(tagger), {"words": ["one", "two"], "ids": [0, 1]})
    bnfold.save(folded, tmp_path / "folded")
    assert (len(report.removed), report.verification.inputs > 0) == (1, True)
    assert (tmp_path / "folded" / "assets.extra" / "warmup").read_text() == "requests"
    assert_same_signatures(tagger, tmp_path / "folded", **calls)
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.saved_model.load(session, ["serve"], str(tmp_path / "folded")).signature_def["words"]
        assert session.run(words.outputs["tags"].name, {words.inputs["words"].name: ["two"]}).shape == (1, 2)
    with pytest.raises(bnfold.InputError, match="cannot hold this model's assets"):
        bnfold.save(folded, tmp_path / "folded.pb")


def test_a_model_can_replace_the_folder_that_it_came_from(tagger, tmp_path):
    (tagger / "assets.extra").mkdir()
    (tagger / "assets.extra" / "warmup").write_text("requests")
    shutil.copytree(tagger, tmp_path / "copy")
    folded_copy(tagger, tagger, removed=1)
    assert (tagger / "assets.extra" / "warmup").read_text() == "requests"
    calls = {"words": {"words": tf.constant(["two"])}, "ids": {"ids": tf.constant([1], tf.int64)}}
    assert_same_signatures(tmp_path / "copy", tagger, **calls)


def test_an_asset_that_links_out_of_the_folder_is_refused(tagger, tmp_path):
    (tmp_path / "private").write_text("private")
    (tagger / "assets" / "link").symlink_to(tmp_path / "private")
    with pytest.raises(bnfold.InputError, match="outside the model's folder"):
        bnfold.load(tagger)


@pytest.mark.parametrize("filename", ["gone.txt", "../saved_model.pb"])
def test_an_asset_that_is_not_among_the_assets_is_refused(tagger, filename):
    saved = SavedModel.FromString((tagger / "saved_model.pb").read_bytes())
    saved.meta_graphs[0].asset_file_def[0].filename = filename
    (tagger / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(bnfold.InputError, match="is not in"):
        bnfold.load(tagger)


def test_a_saved_model_without_signatures_says_how_to_get_one(tmp_path):
    tf.saved_model.save(tf.Module(), tmp_path / "bare")
    with pytest.raises(bnfold.InputError, match="has no signature"):
        bnfold.load(tmp_path / "bare")


def test_an_inner_output_gets_a_signature(tmp_path):
    folded_copy(TF1 / "saved_model", tmp_path / "folded", removed=1, outputs="Relu")
    result = tf.saved_model.load(tmp_path / "folded").signatures["serving_default"](images=tf.ones((1, 28, 28, 1)))
    assert list(result) == ["Relu"]


def test_variables_come_from_the_keys_and_slices_that_the_saver_names(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        b = Builder(weight=v1.Variable)
        kernel = v1.get_variable("kernel", (3, 4), partitioner=v1.fixed_size_partitioner(2, axis=1))
        y = tf.identity(b.norm(b.input(3, ()) @ tf.convert_to_tensor(kernel)), "y")
        session.run(v1.global_variables_initializer())
        renamed = {f"stored/{index}": variable for index, variable in enumerate(v1.global_variables()[2:])}
        v1.train.Saver({"whole": list(kernel), **renamed}).save(session, str(tmp_path / "run é" / "model"), 7)
        expected = session.run(y, {"x:0": X[0, 0]})
    moved = (tmp_path / "run é").rename(tmp_path / "moved")
    folded_copy(moved, tmp_path / "folded", removed=1)
    result = tf.saved_model.load(tmp_path / "folded").signatures["serving_default"](x=X[0, 0])
    assert_close([result["y"].numpy()], [expected])


def test_a_model_that_was_not_folded_is_saved_frozen(tmp_path):
    bnfold.save(bnfold.load(TF1 / "saved_model"), tmp_path / "frozen.pb")
    frozen = bnfold.load(tmp_path / "frozen.pb")
    assert kinds(frozen)["Rsqrt"] == 4
    assert bnfold.verify(bnfold.load(TF1 / "saved_model"), frozen, outputs="logits").ok


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(TF1, tmp_path / "tf1"))


def test_a_renamed_saved_model_file_is_read_with_its_variables(copy):
    renamed = (copy / "saved_model" / "saved_model.pb").rename(copy / "saved_model" / "model.pb")
    assert len(bnfold.fold(bnfold.load(renamed))[1].removed) == 4
    with pytest.raises(bnfold.InputError, match=r"variables\.index is missing"):
        bnfold.load(renamed.rename(copy / "alone.pb"))


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    "name",
    [
        "frozen.pb",
        "saved_model/saved_model.pb",
        "saved_model/variables/variables.index",
        "saved_model/variables/variables.data-00000-of-00001",
        "checkpoint/model.ckpt-300.meta",
        "checkpoint/model.ckpt-300.index",
        "checkpoint/model.ckpt-300.data-00000-of-00001",
    ],
)
def test_a_file_that_is_empty_or_cut_short_is_named(copy, name, share):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[: int(share * len(content))])
    model = copy / Path(name).parts[0]
    with pytest.raises(bnfold.InputError, match=r"empty|cut short|incomplete") as caught:
        bnfold.load(model)
    assert str(model) in str(caught.value)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [(".meta", "weights but no graph"), (".index", "index is missing"), (".data-00000-of-00001", "incomplete")],
)
def test_a_checkpoint_that_lacks_a_file_says_which(copy, suffix, message):
    (copy / "checkpoint" / f"model.ckpt-300{suffix}").unlink()
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.load(copy / "checkpoint")


def test_a_folder_with_no_model_or_several_says_so(copy):
    with pytest.raises(bnfold.InputError, match="holds neither"):
        bnfold.load(copy)
    (copy / "checkpoint" / "checkpoint").unlink()
    shutil.copy(copy / "checkpoint" / "model.ckpt-300.index", copy / "checkpoint" / "model.ckpt-200.index")
    with pytest.raises(bnfold.InputError, match="several checkpoints"):
        bnfold.load(copy / "checkpoint")


def test_an_object_that_is_no_graph_says_what_to_pass():
    with pytest.raises(bnfold.InputError, match="pass a GraphDef or a Session"):
        bnfold.fold(tf.Module())


def test_a_signature_that_feeds_an_inner_tensor_is_refused():
    model = bnfold.load(TF1 / "saved_model")
    model.signatures["serving_default"].inputs["images"].name = "Conv2D:0"
    with pytest.raises(bnfold.InputError, match="'images' is not a Placeholder"):
        bnfold.fold(model)
