"""Tensors, nodes and the graph that joins them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnfold.graph.ops import Linear, Op, Shape


@dataclass(frozen=True)
class Refusal:
    """Why something cannot be done, as a clause that names the layer; and what the user could do about it."""

    reason: str
    remedy: str = ""


@dataclass(eq=False)
class Tensor:
    """A value that depends on the model's inputs. Constants live inside ops."""

    name: str
    shape: Shape | None
    """None if the rank is unknown, which stops every fold."""
    dtype: np.dtype[Any] | None
    pinned: Refusal | None = None
    """Set if it must keep its value: a model output, or something that code outside the graph can see."""
    source: Any = field(default=None, repr=False)
    """The adapter's own handle."""
    producer: Node | None = field(default=None, repr=False)
    readers: list[Node] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Node:
    """One call of one op. A framework's layer may be several nodes, such as a conv and its activation."""

    name: str
    """The user's own name for the layer."""
    kind: str
    """The framework's name for the op, for messages."""
    op: Op = field(repr=False)
    inputs: tuple[Tensor, ...] = field(repr=False)
    outputs: tuple[Tensor, ...] = field(repr=False)
    position: int = field(repr=False)
    locked: Refusal | None = None
    """Set if the adapter can neither edit nor remove it. Changed values may still pass through."""
    tie: Hashable | None = None
    """Nodes with one tie are calls of one layer that the adapter cannot copy. They get equal edits."""
    source: Any = field(default=None, repr=False)
    """The adapter's own handle."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True)
class Costs:
    """Which optional rewrites are no slower, on the adapter's runtime, than the batch norm and ReLU they replace."""

    one_sided_clamp_pays: bool = False
    two_sided_clamp_pays: bool = False


@dataclass(eq=False)
class Graph:
    """A model, with its nested models and subgraphs laid out flat. Nodes are added producers first."""

    costs: Costs = Costs()
    nodes: list[Node] = field(default_factory=list)
    unreadable: list[tuple[str, Refusal]] = field(default_factory=list)
    """Batch norms that are no affine op here, such as those on batch statistics, by name."""

    def add(
        self,
        name: str,
        kind: str,
        op: Op,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        locked: Refusal | None = None,
        tie: Hashable | None = None,
        source: Any = None,
    ) -> Node:
        node = Node(name, kind, op, tuple(inputs), tuple(outputs), len(self.nodes), locked, tie, source)
        for tensor in dict.fromkeys(inputs):
            tensor.readers.append(node)
        for tensor in outputs:
            tensor.producer = node
        self.nodes.append(node)
        return node

    def after_weights(self) -> set[Tensor]:
        """The tensors that depend on some linear op."""
        found: set[Tensor] = set()
        for node in self.nodes:
            if isinstance(node.op, Linear) or not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found
