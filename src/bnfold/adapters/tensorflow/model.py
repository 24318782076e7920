"""A graph with whatever is kept beside it: the values of its variables, its signatures and its assets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bnfold.errors import InputError
from bnfold.graph import Array


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `bnfold.load` returns for a checkpoint or a SavedModel."""

    graph_def: Any
    variables: Mapping[str, Array] = field(default_factory=dict)
    """By node name. A folded model has none: its `graph_def` is frozen."""
    signatures: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = (tf.saved_model.SERVING,)
    initializers: tuple[str, ...] = ()
    """Nodes to run once before the first call, such as those that fill tables."""
    assets: Mapping[str, str] = field(default_factory=dict)
    """For each tensor that is fed an asset's path, the name of its file in `assets/`."""
    files: Mapping[Path, bytes] = field(default_factory=dict)
    """The contents of `assets/` and `assets.extra/`, by path within the model's folder."""
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<TensorFlow model of {len(self.graph_def.node)} nodes and {len(self.variables)} variables>"


def as_model(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, tf.compat.v1.GraphDef):
        return Model(model, initializers=_table_initializers(model))
    if isinstance(model, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        tables = model.graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        return Model(model.graph.as_graph_def(), _current_values(model), initializers=tuple(op.name for op in tables))
    raise InputError(
        f"a {type(model).__name__} is not a TensorFlow model that bnfold reads: pass a GraphDef or a Session, "
        "or save it with tf.saved_model.save and pass bnfold.load(folder)"
    )


def _table_initializers(graph_def: Any) -> tuple[str, ...]:
    """A frozen graph has no list of them: they are the ops that fill tables, and the NoOps that group those."""
    fills = [node.name for node in graph_def.node if node.op.startswith(("InitializeTable", "LookupTableImport"))]
    edges = {f"^{name}" for name in fills}
    groups = [node.name for node in graph_def.node if node.op == "NoOp" and node.input and edges.issuperset(node.input)]
    return (*fills, *groups)


def _current_values(session: Any) -> dict[str, Array]:
    """Read through nodes that are already there, as the user's graph must not grow. Unset variables are left out."""
    reads = {}
    for operation in session.graph.get_operations():
        if operation.type in ("Variable", "VariableV2"):
            reads[operation.name] = operation.outputs[0]
        elif operation.type == "ReadVariableOp" and not operation.control_inputs:
            handle = operation.inputs[0].op
            if handle.type == "VarHandleOp":
                reads.setdefault(handle.name, operation.outputs[0])
    values = {}
    pending = [list(reads)] if reads else []
    while pending:
        names = pending.pop()
        try:
            values.update(session.run({name: reads[name] for name in names}))
        except tf.errors.FailedPreconditionError, tf.errors.NotFoundError:
            if half := len(names) // 2:
                pending += [names[:half], names[half:]]
        except RuntimeError as error:
            raise InputError(f"the session cannot be read: {error}") from error
    return {name: np.asarray(value) for name, value in values.items()}


def write_files(model: Model, folder: Path) -> None:
    for path, content in model.files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
