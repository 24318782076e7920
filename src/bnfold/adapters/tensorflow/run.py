"""Running graphs in sessions of their own."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bnfold.adapters.tensorflow.constants import Constants, is_weight, without_value
from bnfold.adapters.tensorflow.defuse import Defuser, names_only_local_files
from bnfold.adapters.tensorflow.freeze import Frozen
from bnfold.adapters.tensorflow.inputs import INPUTS
from bnfold.adapters.tensorflow.model import Model, write_files
from bnfold.adapters.tensorflow.operations import (
    Names,
    Operation,
    Operations,
    Ref,
    ancestors,
    dependencies,
    numpy_dtype,
    placeholder,
    shape_of,
    typed,
)
from bnfold.adapters.tensorflow.shapes import SHAPE_READERS, Spec, first_line, imported
from bnfold.adapters.tensorflow.variables import VARIABLES
from bnfold.errors import CannotRun, InputError
from bnfold.graph import Array

type Run = Callable[[Mapping[str, Array]], list[Array]]
"""From the values of input nodes, by name, to those of the tensors that were asked for."""
_Session = Callable[[list[str], Mapping[str, Any]], Any]
"""Takes the names of what to fetch, and the values to feed by node name."""
_AS_WRITTEN = tf.compat.v1.ConfigProto(
    device_count={"GPU": 0},  # A GPU may multiply float32 with 10 bits of mantissa.
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}, "optimizer_options": {"opt_level": "L0"}},
)


def as_given(model: Model, frozen: Frozen, fetches: Sequence[Ref], *, optimised: bool = False) -> Run:
    """The user's own graph, with its variables restored and its mode flag fed: the reference for all that we do."""
    operations = _defused(frozen, frozen.given, fetches, None if optimised else _AS_WRITTEN)
    values = {**model.variables, **frozen.pinned}
    restored = {name: values[name] for name, each in operations.items() if each.kind in VARIABLES and name in values}
    fixed = {
        name: frozen.pinned[name] if name in frozen.pinned else _filler(operation)
        for name, operation in operations.items()
        if operation.kind in INPUTS
        and (name in frozen.pinned or (name not in frozen.operations and not operation.inputs))
    }
    session = _open(frozen, operations | _restorers(operations, restored), optimised)
    session([_restorer_name(name) for name in restored], {_value_name(name): restored[name] for name in restored})
    _initialise(session, model, frozen, operations)
    return _runner(session, operations, fetches, fixed)


def as_frozen(model: Model, frozen: Frozen, fetches: Sequence[Ref]) -> Run:
    operations = _defused(frozen, frozen.operations, fetches)
    session = _open(frozen, operations, optimised=False)
    _initialise(session, model, frozen, operations)
    return _runner(session, operations, fetches, {})


def session_of(model: Model, frozen: Frozen) -> Any:
    """A session of the user's own on a frozen model, with its tables filled."""
    session = tf.compat.v1.Session(graph=imported(model.graph_def))
    for name in frozen.initializers:
        session.graph.add_to_collection(
            tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, session.graph.get_operation_by_name(name)
        )
    _defused(frozen, frozen.operations, ())
    _initialise(partial(_call, session, {}), model, frozen, frozen.operations)
    return session


def region(
    frozen: Frozen, specs: Mapping[Ref, Spec], sources: Sequence[Ref], fetches: Sequence[Ref]
) -> Callable[[Sequence[Array]], list[Array]]:
    """Only what lies between `sources` and `fetches`. A tensor outside it whose shape alone is read is zeros."""
    given, roots = set(sources), [ref.node for ref in fetches if ref not in sources]

    def inner_inputs(operation: Operation) -> list[str]:
        return [] if operation.kind in SHAPE_READERS else [ref.node for ref in operation.inputs if ref not in given]

    inside = ancestors(frozen.operations, roots, inner_inputs)
    outside = {ref for each in inside.values() for ref in each.inputs if ref.node not in inside} - given
    names = Names(inside)
    stand_ins = {ref: placeholder(names.fresh(ref.node), specs[ref].dtype) for ref in (*sources, *outside)}

    def relinked(ref: Ref) -> Ref:
        return stand_ins[ref].output if ref in stand_ins else ref

    operations = {
        name: replace(each, inputs=tuple(map(relinked, each.inputs)), controls=()) for name, each in inside.items()
    }
    operations |= {each.name: each for each in stand_ins.values()}
    targets = [relinked(ref) for ref in fetches]
    operations = Defuser(frozen.library, _AS_WRITTEN).graph(operations, [ref.node for ref in targets])
    run = _runner(_open(frozen, operations, optimised=False), operations, targets, {})

    def call(values: Sequence[Array]) -> list[Array]:
        arrays = {ref: _zeros_beside(specs[ref], values[0]) for ref in outside} | dict(
            zip(sources, values, strict=True)
        )
        return run({stand_ins[ref].name: array for ref, array in arrays.items()})

    return call


def is_unconditional(frozen: Frozen) -> Callable[[Ref], bool]:
    """Tells the tensors that every run computes from those in the branches and loops of TensorFlow 1."""
    depths: dict[str, int] = {}
    for name, operation in frozen.operations.items():
        needs = dependencies(operation)
        depth = max((depths.get(each, 0) for each in needs), default=0)
        opens = operation.kind.endswith(("Switch", "Enter"))
        # A loop is entered and switched, and left by one Exit; its own Merge closes nothing.
        is_loop = any(each not in depths for each in needs)
        closes = 2 if operation.kind.endswith("Exit") else int(operation.kind.endswith("Merge") and not is_loop)
        depths[name] = max(depth + opens - closes, 0)
    return lambda ref: depths.get(ref.node) == 0


def _zeros_beside(spec: Spec, like: Array) -> Array:
    if spec.shape is None or (None in spec.shape[1:] and len(spec.shape) != like.ndim):
        raise CannotRun("it needs the size of a tensor outside it")
    return np.zeros(
        [size if isinstance(size, int) else like.shape[axis] for axis, size in enumerate(spec.shape)], spec.dtype
    )


def _defused(
    frozen: Frozen, operations: Operations, fetches: Sequence[Ref], config: Any = _AS_WRITTEN
) -> dict[str, Operation]:
    """Only the initializers may read files. The frozen ones show what the variables add to the given ones."""
    library, initializers = frozen.library, frozen.initializers
    is_local = all(
        names_only_local_files(ancestors(each, initializers).values(), library)
        for each in (operations, frozen.operations)
    )
    setup = Defuser(library, config, reads_tables=is_local).graph(operations, initializers, frozen.updates)
    return Defuser(library, config).graph(operations, [ref.node for ref in fetches], frozen.updates) | setup


def _filler(operation: Operation) -> Array:
    """Any value for an input that only training reads. If it mattered after all, the comparison would show it."""
    dtype = numpy_dtype(operation["dtype"])
    return np.full(
        [1 if size is None else size for size in shape_of(operation["shape"]) or ()],
        0 if dtype else b"",
        dtype or object,
    )


def _value_name(variable: str) -> str:
    return f"{variable}/bnfold.value"


def _restorer_name(variable: str) -> str:
    return f"{variable}/bnfold.restore"


def _restorers(operations: Operations, restored: Mapping[str, Array]) -> dict[str, Operation]:
    added = []
    for name in restored:
        dtype = operations[name]["dtype"]
        kind, attr = ("AssignVariableOp", "dtype") if operations[name].kind == "VarHandleOp" else ("Assign", "T")
        value = placeholder(_value_name(name), dtype)
        added += [value, Operation(_restorer_name(name), kind, (Ref(name), value.output), attrs={attr: typed(dtype)})]
    return {operation.name: operation for operation in added}


def _open(frozen: Frozen, operations: Operations, optimised: bool) -> _Session:
    try:
        # A session that is timed needs its constants, to pack and fuse them as a deployed one does.
        weights = [] if optimised else list(filter(_can_be_fed, operations.values()))
        constants = Constants(weights)
        values = {each.name: constants[each.output] for each in weights}
        graph = imported(
            frozen.library.graph_def({**operations, **{each.name: without_value(each) for each in weights}})
        )
    except InputError as error:
        raise CannotRun(str(error)) from error
    return partial(_call, tf.compat.v1.Session(graph=graph, config=None if optimised else _AS_WRITTEN), values)


def _can_be_fed(operation: Operation) -> bool:
    """A control edge may put a constant in a loop or branch, where nothing can be fed."""
    return is_weight(operation) and not operation.controls and numpy_dtype(operation["dtype"]) is not None


def _initialise(session: _Session, model: Model, frozen: Frozen, operations: Operations) -> None:
    if frozen.initializers:
        with tempfile.TemporaryDirectory() as folder:
            write_files(model, Path(folder))
            nodes = {Ref.parse(tensor).node: name for tensor, name in model.assets.items()}
            paths = {node: str(Path(folder, "assets", name)) for node, name in nodes.items() if node in operations}
            session(list(frozen.initializers), paths)


def _runner(session: _Session, operations: Operations, fetches: Sequence[Ref], fixed: Mapping[str, Array]) -> Run:
    names = [ref.tensor_name for ref in fetches]

    def run(arrays: Mapping[str, Array]) -> list[Array]:
        feeds = {name: array for name, array in {**fixed, **arrays}.items() if name in operations}
        return [np.asarray(value) for value in session(names, feeds)]

    return run


def _call(session: Any, weights: Mapping[str, Array], fetches: list[str], feeds: Mapping[str, Any]) -> Any:
    tensors = {f"{name}:0": value for name, value in {**weights, **feeds}.items()}
    try:
        return session.run(fetches, tensors) if fetches else []
    except (tf.errors.OpError, ValueError, TypeError) as error:
        cause = first_line(error)
        hint = " (TF_ENABLE_ONEDNN_OPTS=1 lets a CPU run NCHW)" if "NHWC" in cause else ""
        raise CannotRun(f"TensorFlow cannot run the graph: {cause}{hint}") from error
