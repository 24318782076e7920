"""The model as planned so far, laid over a graph that stays as it was read."""

from collections.abc import Mapping

from bnfold.graph import Affine, Clamp, Graph, Identity, Linear, Node, Op, Opaque, Refusal, Sum, Tensor
from bnfold.plan.maps import Map
from bnfold.plan.weights import Weights

_IDENTITY = Identity()


class Draft:
    def __init__(self, graph: Graph, locked: Mapping[Node, Refusal]) -> None:
        self.graph = graph
        self.weights: dict[Node, Weights] = {}
        self.maps: dict[Node, Map] = {}
        self.clamps: dict[Node, Clamp] = {}
        self.bypassed: set[Node] = set()
        self.terms: dict[Node, tuple[int, ...]] = {}
        self.dropped: set[Node] = set()
        self.changed: set[Tensor] = set()
        """Tensors that no longer hold their old value, or no longer exist."""
        self.successors: dict[Node, tuple[Node, ...]] = {}
        """For each node that went, those that took over its work."""
        self.allowance = 20_000 + 16 * sum(len(node.inputs) for node in graph.nodes)
        """Steps that all far-reaching moves share, which keeps planning linear in the graph."""
        self.opaque_readers = {
            tensor: node for node in reversed(graph.nodes) if isinstance(node.op, Opaque) for tensor in node.inputs
        }
        """The first of each tensor, found once, as in a dense net a tensor has thousands of readers."""
        self._locked = locked
        self._original: dict[Node, Weights] = {}
        self._readers: dict[Tensor, list[Node]] = {}

    def lock(self, node: Node) -> Refusal | None:
        return node.locked or self._locked.get(node)

    def op(self, node: Node) -> Op:
        if node in self.bypassed:
            return _IDENTITY
        if node in self.terms:
            return Sum((1.0,) * len(self.terms[node]))
        return self.clamps.get(node, node.op)

    def inputs(self, node: Node) -> tuple[Tensor, ...]:
        return tuple(node.inputs[index] for index in self.terms[node]) if node in self.terms else node.inputs

    def readers(self, tensor: Tensor) -> list[Node]:
        return self._readers.get(tensor, tensor.readers)

    def is_private(self, tensor: Tensor) -> bool:
        """One node alone sees it, and once."""
        readers = self.readers(tensor)
        return tensor.pinned is None and len(readers) == 1 and self.inputs(readers[0]).count(tensor) == 1

    def drop_unread(self, tensors: list[Tensor]) -> None:
        """Note that these tensors have lost a reader, and drop the nodes that are left with none."""
        for tensor in tensors:
            readers = [
                node for node in self.readers(tensor) if node not in self.dropped and tensor in self.inputs(node)
            ]
            self._readers[tensor] = readers
            node = tensor.producer
            if node and not readers and not tensor.pinned and not self.lock(node) and node not in self.dropped:
                self.dropped.add(node)
                self.changed.add(tensor)
                tensors.extend(self.inputs(node))

    def original_weights(self, node: Node) -> Weights:
        assert isinstance(node.op, Linear)
        if node not in self._original:
            self._original[node] = Weights(node.op, node.op.bias)
        return self._original[node]

    def weights_of(self, node: Node) -> Weights:
        return self.weights.get(node) or self.original_weights(node)

    def map_of(self, node: Node) -> Map:
        assert isinstance(node.op, Affine)
        return self.maps.get(node) or Map.of(node.op)

    def absorbs(self, node: Node) -> bool:
        """It has weights of its own that can take up a change."""
        op = self.op(node)
        return isinstance(op, Linear) or (isinstance(op, Affine) and op.rewritable and op.statistics is not None)
