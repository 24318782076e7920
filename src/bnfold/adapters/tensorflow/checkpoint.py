"""The values of a graph's variables, read from a checkpoint without running the graph's own saver."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bnfold.adapters.tensorflow.flatten import flatten
from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.operations import Ref, ancestors, origin, parse_all
from bnfold.adapters.tensorflow.variables import VARIABLES
from bnfold.errors import InputError
from bnfold.graph import Array


def restore(meta_graph: Any, prefix: Path) -> dict[str, Array]:
    """By node name."""
    keys = _keys(meta_graph)
    if not keys:
        return {}
    if not (index := Path(f"{prefix}.index")).is_file():
        raise InputError(f"{index} is missing; it belongs beside the graph, with the .data files")
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))
        return {
            name: np.asarray(reader.get_tensor(key))[_part(part)]
            for name, (key, part) in keys.items()
            if reader.has_tensor(key)
        }
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        cause = error.message if isinstance(error, tf.errors.OpError) else error
        raise InputError(f"the checkpoint {prefix} is damaged or incomplete ({cause}); copy it again") from error


def _keys(meta_graph: Any) -> dict[str, tuple[bytes, bytes]]:
    """Each variable's key in the checkpoint and its part of that tensor, from what the saver would assign to it."""
    operations = parse_all(meta_graph.graph_def.node)
    if not (root := Ref.parse(meta_graph.saver_def.restore_op_name).node):
        return {name: (name.encode(), b"") for name, operation in operations.items() if operation.kind in VARIABLES}
    library = Library(meta_graph.graph_def)
    library.check_limits(ancestors(operations, [root]))
    flat = flatten(operations, library, [root], {})
    keys = {}
    for assign in flat.operations.values():
        if assign.kind in ("Assign", "AssignVariableOp"):
            variable, value = (origin(flat.operations, ref) for ref in assign.inputs)
            source = flat.operations[value.node]
            if source.kind == "RestoreV2" and all(ref in flat.constants for ref in source.inputs[1:]):
                names, parts = (flat.constants[ref].ravel() for ref in source.inputs[1:])
                if value.port < min(len(names), len(parts)):
                    keys[variable.node] = (names[value.port], parts[value.port])
    return keys


def _part(text: bytes) -> tuple[Any, ...]:
    """A partitioned variable's share is written as the whole shape, then `start,length` or `-` for each axis."""
    spans = [span.partition(b",") for span in text.split()[-1].split(b":")] if text else []
    return (*(slice(int(start), int(start) + int(size)) if size else slice(None) for start, _, size in spans), ...)
