"""Frozen TensorFlow graphs in a session, with Grappler on. Published models that are absent are left out."""

from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.tools.optimize_for_inference_lib import optimize_for_inference

import bnfold
from benchmarks.contest import BATCHES, contest, prepared
from tests.published import MODELS

v1 = tf.compat.v1
PEER = "optimize_for_inference"
# Path, outputs, the input's sizes after the batch (None for a WAV file), and pinned inputs.
CASES = {
    "hand-built MNIST": (
        Path(__file__).parents[1] / "tests/data/tf1/frozen.pb",
        ["logits"],
        (28, 28, 1),
        {"is_test": True, "keep": 1.0},
    ),
    "face_mask_ssd": (
        MODELS / "tf/face_mask_ssd.pb",
        ["loc_branch_concat_1/concat", "cls_branch_concat_1/concat"],
        (260, 260, 3),
        {},
    ),
    "kws_cnn_s": (MODELS / "tf/kws_cnn_s.pb", ["labels_softmax"], None, {}),
    "phasenet": (
        MODELS / "tf/phasenet_ckpt",
        ["preds/Reshape_1"],
        (3000, 1, 3),
        {"is_training": False, "drop_rate": 0.0},
    ),
    "mlperf_kws": (MODELS / "tf/mlperf_kws_savedmodel", ["Identity"], (49, 10, 1), {}),
}


def frozen(path, outputs):
    """By TensorFlow's own tools."""
    if path.is_file():
        return v1.GraphDef.FromString(path.read_bytes())
    if (path / "saved_model.pb").exists():
        loaded = tf.saved_model.load(path)
        return convert_variables_to_constants_v2(loaded.signatures["serving_default"]).graph.as_graph_def()
    meta = next(path.glob("*.meta"))
    meta_graph = v1.MetaGraphDef.FromString(meta.read_bytes())
    for node in meta_graph.graph_def.node:
        node.attr.pop("_output_shapes", None)  # Those of old versions no longer import.
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(meta_graph, clear_devices=True).restore(session, str(meta.with_suffix("")))
        return v1.graph_util.convert_variables_to_constants(session, session.graph.as_graph_def(), outputs)


def caller(graph_def, outputs, arrays):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    feeds = {f"{node.name}:0": arrays[node.name] for node in graph_def.node if node.name in arrays}
    run = v1.Session(graph=graph).make_callable([f"{name}:0" for name in outputs], list(feeds))
    return lambda: run(*feeds.values())[0]


def measure(threads, wanted):
    rng = np.random.default_rng(0)
    for name, (path, outputs, sizes, pinned) in CASES.items():
        if not (wanted(name) and path.exists()):
            continue
        original = v1.graph_util.extract_sub_graph(frozen(path, outputs), outputs)
        inputs = {node.name: node.attr["dtype"].type for node in original.node if node.op == "Placeholder"}
        (free,) = inputs.keys() - pinned.keys()
        graphs = prepared({PEER: partial(optimize_for_inference, original, list(inputs), outputs, [*inputs.values()])})
        graphs["bnfold"], report = bnfold.fold(original, outputs=outputs, feed=pinned)
        left = {"original": len(report.removed) + len(report.kept), "bnfold": len(report.kept)}
        for batch in BATCHES if sizes else (1,):
            x = rng.random((batch, *(sizes or (16000, 1))), np.float32)
            arrays = {free: x if sizes else tf.audio.encode_wav(x[0], 16000).numpy(), **pinned}
            calls = prepared({label: partial(caller, graph, outputs, arrays) for label, graph in graphs.items()})
            result = contest(caller(original, outputs, arrays), calls)
            yield {"model": name, "batch": batch, "threads": threads, "left": left, **result}
