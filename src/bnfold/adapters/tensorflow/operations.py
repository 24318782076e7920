"""TensorFlow's nodes as small immutable records, which share their weights with the protobuf that they came from."""

import functools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import op_def_registry

from bnfold.errors import InputError
from bnfold.graph import Array, Shape

# Placement and cached shapes: they name nodes that go, or are stale.
_DROPPED_ATTRS = frozenset(
    {"_class", "_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs"}
)
_FIELDS = {"int": "i", "float": "f", "bool": "b", "string": "s"}
_REFERENCE = re.compile(r"(.*):(\d{1,9})", re.ASCII)


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Ref:
        match = _REFERENCE.fullmatch(text) if ":" in text else None
        return cls(match[1], int(match[2])) if match else cls(text)

    @property
    def tensor_name(self) -> str:
        return f"{self.node}:{self.port}"

    def __str__(self) -> str:
        return self.tensor_name if self.port else self.node


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    kind: str
    inputs: tuple[Ref, ...] = ()
    controls: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    array: Array | None = None
    """The value of a Const that was not read from a graph."""

    @property
    def output(self) -> Ref:
        return Ref(self.name)

    @functools.cached_property
    def value(self) -> Array:
        """Of a Const. Whoever reads it shares this one copy."""
        return tf.make_ndarray(self["value"]) if self.array is None else self.array

    def __getitem__(self, attr: str) -> Any:
        """An attribute's value. Files may omit one that has its op's default."""
        type_name, default = _declared_attrs(self.kind)[attr]
        value = self.attrs.get(attr, default)
        if type_name.startswith("list("):
            element = type_name[5:-1]
            return list(getattr(value.list, _FIELDS.get(element, element)))
        return getattr(value, _FIELDS.get(type_name, type_name))


type Operations = Mapping[str, Operation]


def definition(kind: str) -> Any:
    """TensorFlow's definition of an op; None for a custom op that is not loaded, or a function."""
    return op_def_registry.get(kind)


@functools.cache
def _declared_attrs(kind: str) -> dict[str, tuple[str, Any]]:
    return {
        attr.name: (attr.type, attr.default_value if attr.HasField("default_value") else None)
        for attr in definition(kind).attr
    }


@functools.cache
def _allowed_words(kind: str) -> dict[str, list[bytes]]:
    strings = (attr for attr in definition(kind).attr if attr.type == "string")
    return {attr.name: list(attr.allowed_values.list.s) for attr in strings if attr.allowed_values.list.s}


def length(operation: Operation, argument: Any) -> int:
    """How many tensors one of an op's declared arguments stands for."""
    if argument.number_attr:
        return int(operation[argument.number_attr])
    return len(operation[argument.type_list_attr]) if argument.type_list_attr else 1


def output_count(operation: Operation) -> int | None:
    declared = definition(operation.kind)
    return sum(length(operation, argument) for argument in declared.output_arg) if declared else None


def input_types(operation: Operation) -> list[int]:
    types: list[int] = []
    for argument in definition(operation.kind).input_arg:
        if argument.type_list_attr:
            types += operation[argument.type_list_attr]
        else:
            types += [argument.type or operation[argument.type_attr]] * length(operation, argument)
    return types


def invalid(problem: str) -> InputError:
    return InputError(f"the graph is not valid: {problem}; export it again")


def parse(node: Any, reference: Callable[[str], Ref] = Ref.parse) -> Operation:
    """A NodeDef, checked against its op's definition so that later passes can rely on its attributes and inputs."""
    operation = Operation(
        node.name,
        node.op,
        tuple(reference(text) for text in node.input if not text.startswith("^")),
        tuple(text[1:] for text in node.input if text.startswith("^")),
        {key: value for key, value in node.attr.items() if key not in _DROPPED_ATTRS},
    )
    if declared := definition(node.op):
        for attr, (type_name, default) in _declared_attrs(node.op).items():
            holder = "list" if type_name.startswith("list(") else _FIELDS.get(type_name, type_name)
            if attr not in operation.attrs and default is None:
                raise invalid(f"{node.name!r} lacks its attribute {attr!r}")
            if attr in operation.attrs and operation.attrs[attr].WhichOneof("value") not in (holder, None):
                raise invalid(f"the attribute {attr!r} of {node.name!r} is not of type {type_name}")
        # TensorFlow does not check these inside functions, and then aborts the process on them.
        for attr, allowed in _allowed_words(node.op).items():
            if operation[attr] not in allowed:
                raise invalid(f"the attribute {attr!r} of {node.name!r} cannot be {operation[attr]!r}")
        if len(operation.inputs) != sum(length(operation, argument) for argument in declared.input_arg):
            raise invalid(f"{node.name!r} has the wrong number of inputs for a {node.op}")
    return operation


def parse_all(nodes: Sequence[Any], reference: Callable[[str], Ref] = Ref.parse) -> dict[str, Operation]:
    operations = {node.name: parse(node, reference) for node in nodes}
    if len(operations) < len(nodes):
        raise invalid("two nodes have the same name")
    return operations


def serialise(operation: Operation, node: Any, reference: Callable[[Ref], str] = str) -> None:
    """Fill an empty NodeDef."""
    node.name, node.op = operation.name, operation.kind
    node.input.extend([*map(reference, operation.inputs), *(f"^{name}" for name in operation.controls)])
    for key, value in operation.attrs.items():
        node.attr[key].CopyFrom(value)
    if (array := operation.array) is not None:
        tensor = node.attr["value"].tensor
        if array.dtype.kind in "OSU":
            tensor.CopyFrom(tf.make_tensor_proto(array))
        else:
            tensor.dtype = operation["dtype"]
            tensor.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
            tensor.tensor_content = array.tobytes()


def typed(dtype: Any) -> Any:
    return AttrValue(type=_as_dtype(dtype).as_datatype_enum)


def _as_dtype(dtype: Any) -> Any:
    try:
        return tf.as_dtype(dtype)
    except TypeError as error:
        raise invalid(f"{dtype} is not a data type") from error


@functools.cache
def numpy_dtype(enum: int) -> np.dtype[Any] | None:
    """None for strings, resources and whatever else is not a number or a boolean."""
    dtype = _as_dtype(enum).base_dtype
    return np.dtype(dtype.as_numpy_dtype) if dtype.is_numeric or dtype.is_bool else None


def shape_of(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def constant(name: str, array: Array, controls: tuple[str, ...] = ()) -> Operation:
    return Operation(name, "Const", (), controls, {"dtype": typed(array.dtype)}, array)


def identity(replaced: Operation, source: Ref, dtype: Any) -> Operation:
    return Operation(replaced.name, "Identity", (source,), replaced.controls, {"T": typed(dtype)})


def placeholder(name: str, dtype: Any, shape: Sequence[Any] | None = None) -> Operation:
    attrs = {"dtype": typed(dtype), "shape": AttrValue(shape=tf.TensorShape(shape).as_proto())}
    return Operation(name, "Placeholder", attrs=attrs)


def dependencies(operation: Operation) -> list[str]:
    return [*(ref.node for ref in operation.inputs), *operation.controls]


def data_dependencies(operation: Operation) -> list[str]:
    return [ref.node for ref in operation.inputs]


def ancestors(
    operations: Operations, roots: Iterable[str], follow: Callable[[Operation], Iterable[str]] = dependencies
) -> dict[str, Operation]:
    """The roots and all that they need, producers first, but for the edges that close a loop."""
    ordered: dict[str, Operation] = {}
    entered: set[str] = set()
    pending = [(name, False) for name in reversed(list(roots))]
    loop_ends: list[str] = []
    while pending or loop_ends:
        name, ready = pending.pop() if pending else (loop_ends.pop(), False)
        if ready:
            ordered[name] = operations[name]
        elif name not in entered:
            if name not in operations:
                raise invalid(f"it refers to a node {name!r} that it does not hold")
            entered.add(name)
            pending.append((name, True))
            for needed in reversed(list(follow(operations[name]))):
                if needed in operations and operations[needed].kind.endswith("NextIteration"):
                    loop_ends.append(needed)
                elif needed in entered and needed not in ordered:
                    raise invalid(f"{needed!r} depends on itself")
                else:
                    pending.append((needed, False))
    return ordered


def origin(operations: Operations, ref: Ref, through: Container[str] = ("Identity",)) -> Ref:
    """Where a tensor comes from, looking through the first input of some kinds of op."""
    while operations[ref.node].kind in through:
        ref = operations[ref.node].inputs[0]
    return ref


class Names:
    """Hands out node names that collide with no other."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._uses = dict.fromkeys(taken, 0)

    def __contains__(self, name: str) -> bool:
        return name in self._uses

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 0
        return name
