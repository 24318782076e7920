"""One node, with what is known of its inputs, and the same view of its parameters in every opset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto

from bnfold.adapters.onnx import protos
from bnfold.graph import Array, Op, Refusal, Shape


@dataclass(eq=False)
class Value:
    name: str
    type: TypeProto
    dtype: np.dtype[Any] | None
    shape: Shape | None
    """Every dynamic size has a symbol, and equal symbols are provably equal."""
    load: Callable[[], Array] | None = None
    """Set for a constant."""
    cost: int = 0
    """How many ops `load` runs."""
    sizes: Array | None = None
    """For a tensor of sizes of which some are dynamic: an object array of integers and symbols."""
    origin: Step | None = None
    """The node that makes it."""

    @property
    def size(self) -> int | None:
        fixed = [size for size in self.shape or () if isinstance(size, int)]
        return math.prod(fixed) if self.shape is not None and len(fixed) == len(self.shape) else None


class Unknown(Exception):
    """Something that is needed to read a node is not known before the model runs."""


@dataclass(frozen=True, eq=False)
class Step:
    node: NodeProto
    op: str
    """Empty if it is no standard op."""
    opset: int
    inputs: tuple[Value | None, ...]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return protos.attributes(self.node)

    @property
    def name(self) -> str:
        return protos.label(self.node)

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int = 0) -> Value:
        if (value := self.optional(position)) is None:
            raise Unknown
        return value

    def shape(self, position: int = 0) -> Shape:
        if (shape := self.input(position).shape) is None:
            raise Unknown
        return shape

    def is_constant(self, position: int) -> bool:
        return self.input(position).load is not None

    def constant(self, position: int) -> Array:
        if (load := self.input(position).load) is None:
            raise Unknown
        return load()

    def weights(self, position: int) -> Value:
        """A stored parameter, or else why it is none."""
        value = self.input(position)
        if value.load is not None:
            return value
        if value.origin is None:
            raise Unreadable(
                f"{self.name} takes {value.name} from an input, which a caller may change",
                "pin that input with feed, or export the model with constant weights",
            )
        if value.origin.node.op_type.startswith("Dequantize"):
            raise Unreadable(f"{self.name} is quantised", "fold before quantising")
        raise Unreadable(f"{self.name} has weights that are computed as the model runs")

    def contents(self, position: int) -> Array:
        """A constant, or sizes with symbols among them."""
        sizes = self.input(position).sizes
        return self.constant(position) if sizes is None else sizes

    def parameter(self, name: str, position: int | None) -> list[Any] | None:
        """Numbers that older opsets give as an attribute and newer ones as an input. None if they are left out."""
        if name in self.attributes:
            return list(np.ravel(self.attributes[name]).tolist())
        if position is None or self.optional(position) is None:
            return None
        return list(self.constant(position).ravel().tolist())

    def axes(self, position: int | None, rank: int) -> list[int] | None:
        axes = self.parameter("axes", position)
        return None if axes is None else [normalise(axis, rank) for axis in axes]

    def axis(self, default: int = 0) -> int:
        return normalise(self.attributes.get("axis", default), len(self.shape()))

    def scales(self) -> list[float] | None:
        """Those of a Resize or Upsample."""
        return self.parameter("scales", 1 if self.opset < 11 else 2)

    @property
    def pads_to_same(self) -> bool:
        return self.attributes.get("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER")


def normalise(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


@dataclass(frozen=True, eq=False)
class Reading:
    """What a node is to the planner."""

    op: Op
    data: tuple[int, ...] = (0,)
    """The positions of the inputs that `op` works on. The others are parameters."""
    locked: Refusal | None = None


class Unreadable(Unknown):
    """A node is of a kind that could take part in a fold, but this one cannot."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        self.refusal = Refusal(reason, remedy)
