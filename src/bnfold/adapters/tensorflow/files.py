"""Frozen graphs, checkpoints and SavedModels on disk. They are parsed as data: loading runs none of their ops."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from bnfold import limits
from bnfold.adapters.tensorflow import checkpoint
from bnfold.adapters.tensorflow.constants import GRAPH_BYTES
from bnfold.adapters.tensorflow.model import Model, write_files
from bnfold.adapters.tensorflow.operations import Names, Ref
from bnfold.errors import InputError

_CHECKPOINT_SUFFIX = re.compile(r"\.(meta|index|data-\d+-of-\d+)$", re.IGNORECASE)
_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSETS_COLLECTION = "saved_model_assets"


def is_frozen(path: Path) -> bool:
    return path.suffix.lower() in (".pb", ".pbtxt")


def load(path: Path) -> Any:
    """A GraphDef for a frozen graph; otherwise a `Model`."""
    if path.is_dir():
        return _load_folder(path)
    if path.name.lower() == "checkpoint" and path.is_file():
        return _load_checkpoint(_latest_prefix(path.parent))
    if path.is_file() and is_frozen(path):
        return _load_graph(path)
    prefix = path.with_name(_CHECKPOINT_SUFFIX.sub("", path.name))
    if prefix.name == "variables" and _saved_model_in(prefix.absolute().parents[1]):
        return _load_folder(prefix.absolute().parents[1])
    return _load_checkpoint(prefix)


def save_frozen(model: Model, path: Path) -> None:
    if model.assets:
        raise InputError(
            "a frozen graph cannot hold this model's assets; give a folder as the output, for a SavedModel"
        )
    if path.suffix.lower() == ".pbtxt":
        path.write_text(text_format.MessageToString(model.graph_def), encoding="utf-8")
        return
    # Messages merge when laid end to end. Serialising the whole graph at once takes over twice its size in memory.
    with path.open("wb") as file:
        for field, value in model.graph_def.ListFields():
            for part in ([node] for node in value) if field.name == "node" else [value]:
                file.write(tf.compat.v1.GraphDef(**{field.name: part}).SerializeToString(deterministic=True))
        limits.check("the size in bytes of the frozen graph", file.tell(), GRAPH_BYTES)


def save_folder(model: Model, path: Path) -> None:
    saved = SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add(meta_info_def={"tags": model.tags, "tensorflow_version": tf.__version__})
    meta_graph.graph_def.CopyFrom(model.graph_def)
    for key, signature in model.signatures.items():
        meta_graph.signature_def[key].CopyFrom(signature)
    nodes = meta_graph.graph_def.node
    names = {node.name for node in nodes}
    if model.initializers:
        init = nodes.add(name=Names(names).fresh("init"), op="NoOp", input=[f"^{name}" for name in model.initializers])
        # Every loader looks here. As a signature, it would fail in `tf.saved_model.load` if it reads an asset.
        meta_graph.collection_def[_INIT_COLLECTIONS[0]].node_list.value.append(init.name)
    for tensor, filename in model.assets.items():
        if Ref.parse(tensor).node in names:
            asset = meta_graph.asset_file_def.add(tensor_info={"name": tensor}, filename=filename)
            meta_graph.collection_def[_ASSETS_COLLECTION].any_list.value.add().Pack(asset)
    (path / "variables").mkdir(parents=True)
    write_files(model, path)
    (path / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))


def _parse(path: Path, kind: Any) -> Any:
    """None if the file does not hold such a message."""
    limits.check(f"the size in bytes of {path}", path.stat().st_size, GRAPH_BYTES)
    data = path.read_bytes()
    try:
        if path.suffix.lower() == ".pbtxt" or kind is CheckpointState:
            return text_format.Parse(data.decode(json.detect_encoding(data)), kind())
        return kind.FromString(data)
    except message.DecodeError, text_format.Error, UnicodeError, RecursionError:
        return None


def _damaged(path: Path, what: str) -> InputError:
    return InputError(f"{path} is not {what}, or is cut short; download or export it again")


def _load_graph(path: Path) -> Any:
    graph_def = _parse(path, tf.compat.v1.GraphDef)
    if graph_def is not None and graph_def.node and all(node.name and node.op for node in graph_def.node):
        return graph_def
    if (saved := _parse(path, SavedModel)) is not None and any(each.graph_def.node for each in saved.meta_graphs):
        return _load_saved_model(saved, path.parent)
    raise _damaged(path, "a TensorFlow graph")


def _saved_model_in(folder: Path) -> Path | None:
    return next((path for path in (folder / "saved_model.pb", folder / "saved_model.pbtxt") if path.is_file()), None)


def _load_folder(folder: Path) -> Model:
    if not (path := _saved_model_in(folder)):
        return _load_checkpoint(_latest_prefix(folder))
    if (saved := _parse(path, SavedModel)) is None or not any(each.graph_def.node for each in saved.meta_graphs):
        raise _damaged(path, "a SavedModel")
    return _load_saved_model(saved, folder)


def _load_saved_model(saved: Any, folder: Path) -> Model:
    serving = [each for each in saved.meta_graphs if tf.saved_model.SERVING in each.meta_info_def.tags]
    meta_graph = min(serving or saved.meta_graphs, key=lambda each: len(each.meta_info_def.tags))
    tags, signatures = tuple(meta_graph.meta_info_def.tags), dict(sorted(meta_graph.signature_def.items()))
    init = signatures.pop(_INIT_SIGNATURE, None)
    signatures.pop(_TRAIN_SIGNATURE, None)
    notes = [f"Of its {len(saved.meta_graphs)} graphs, only the one tagged {', '.join(tags)} is kept."] * (
        len(saved.meta_graphs) > 1
    )
    if meta_graph.object_graph_def.nodes:
        if not signatures:
            raise InputError(f"{folder} has no signature; save it again with tf.saved_model.save(..., signatures=...)")
        notes.append("The result is called through its signatures; it has no Python objects, such as Keras layers.")
    initializers = [info.name for info in init.outputs.values()] if init else _collected(meta_graph, _INIT_COLLECTIONS)
    model = Model(
        meta_graph.graph_def,
        checkpoint.restore(meta_graph, folder / "variables" / "variables"),
        signatures,
        tags,
        _initializers(meta_graph, initializers),
        notes=tuple(notes),
    )
    return _with_assets(model, meta_graph, folder)


def _collected(meta_graph: Any, keys: tuple[str, ...]) -> list[str]:
    return [
        name
        for key in keys
        if key in meta_graph.collection_def
        for name in meta_graph.collection_def[key].node_list.value
    ]


def _initializers(meta_graph: Any, names: list[str]) -> tuple[str, ...]:
    """Most models have one that does nothing."""
    idle = {node.name for node in meta_graph.graph_def.node if node.op == "NoOp" and not node.input}
    return tuple(node for name in names if (node := Ref.parse(name).node) not in idle)


def _with_assets(model: Model, meta_graph: Any, folder: Path) -> Model:
    packed = meta_graph.collection_def[_ASSETS_COLLECTION].any_list.value
    assets = meta_graph.asset_file_def or [AssetFileDef.FromString(each.value) for each in packed]
    files = {}
    for path in (path for name in ("assets", "assets.extra") for path in sorted((folder / name).rglob("*"))):
        # Its contents would be copied into the result.
        if not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} links to a file outside the model's folder; replace the link with a copy")
        if path.is_file():
            files[path.relative_to(folder)] = path.read_bytes()
    for asset in assets:
        if Path("assets", asset.filename) not in files and not any(
            Path("assets", asset.filename) in path.parents for path in files
        ):
            raise InputError(f"the asset {asset.filename!r} is not in {folder / 'assets'}; copy the whole model again")
    return replace(model, assets={asset.tensor_info.name: asset.filename for asset in assets}, files=files)


def _latest_prefix(folder: Path) -> Path:
    """The state file's path is that of the machine that trained, so only its last part counts."""
    state = _parse(folder / "checkpoint", CheckpointState) if (folder / "checkpoint").is_file() else None
    latest = re.split(r"[/\\]", state.model_checkpoint_path)[-1] if state else ""
    names = sorted(
        {_CHECKPOINT_SUFFIX.sub("", path.name) for pattern in ("*.index", "*.meta") for path in folder.glob(pattern)}
    )
    if latest in names or len(names) == 1:
        return folder / (latest if latest in names else names[0])
    if names:
        raise InputError(f"{folder} holds several checkpoints; name one, such as {folder / names[-1]}")
    raise InputError(f"{folder} holds neither a SavedModel (saved_model.pb) nor a checkpoint (.meta and .index files)")


def _load_checkpoint(prefix: Path) -> Model:
    if not (path := Path(f"{prefix}.meta")).is_file():
        raise InputError(
            f"{path} is missing, so the checkpoint holds weights but no graph; restore them in your program and "
            "pass its Session, or save a SavedModel"
        )
    if (meta_graph := _parse(path, MetaGraphDef)) is None or not meta_graph.graph_def.node:
        raise _damaged(path, "a checkpoint's graph")
    tables = _collected(meta_graph, (tf.compat.v1.GraphKeys.TABLE_INITIALIZERS,))
    return Model(
        meta_graph.graph_def, checkpoint.restore(meta_graph, prefix), initializers=_initializers(meta_graph, tables)
    )
