"""From a frozen graph to the planner's."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnfold.adapters.tensorflow import enclosed, handbuilt, norms
from bnfold.adapters.tensorflow.constants import IDENTITIES, Constants
from bnfold.adapters.tensorflow.dropout import UNIFORM
from bnfold.adapters.tensorflow.freeze import Frozen
from bnfold.adapters.tensorflow.inputs import INPUTS
from bnfold.adapters.tensorflow.naming import Use, candidate_names, names_of, telling_names, without_calls
from bnfold.adapters.tensorflow.operations import Operation, Ref, dependencies, origin, output_count
from bnfold.adapters.tensorflow.shapes import SHAPE_READERS, Spec
from bnfold.adapters.tensorflow.site import FLOATS, Reading, Surroundings, Unknown, require
from bnfold.adapters.tensorflow.translate import translate
from bnfold.graph import Affine, Costs, Graph, Leaky, Linear, Node, Opaque, Refusal, Role, Tensor

# Measured on one thread, against the batch norm and ReLU: a Maximum alone runs 1.01 to 1.13 times as fast, and a
# Maximum with a Minimum 0.91 to 1.03.
COSTS = Costs(one_sided_clamp_pays=True, two_sided_clamp_pays=False)

_OUTPUT = "is an output of the model"
_IN_CONTROL_FLOW = Refusal(
    "it lies in a loop, or in a branch that is chosen at run time", "if an input chooses the branch, pin it with --feed"
)


@dataclass(frozen=True)
class Source:
    """What a node was read from."""

    operation: Operation
    detail: Any = None


def read(frozen: Frozen, specs: Mapping[Ref, Spec]) -> Graph:
    return _Reader(frozen, specs).read()


def _surroundings(frozen: Frozen, specs: Mapping[Ref, Spec]) -> Surroundings:
    readers: dict[Ref, list[Operation]] = defaultdict(list)
    exposed = {ref.node for ref in frozen.outputs}
    for operation in frozen.operations.values():
        exposed.update(operation.controls)
        for ref in () if operation.kind in SHAPE_READERS else operation.inputs:
            readers[ref].append(operation)
    return Surroundings(frozen.operations, Constants(frozen.operations.values()), specs, readers, frozenset(exposed))


class _Reader:
    def __init__(self, frozen: Frozen, specs: Mapping[Ref, Spec]) -> None:
        self._frozen = frozen
        self._around = _surroundings(frozen, specs)
        self._graph = Graph(COSTS)
        self._tensors: dict[Ref, Tensor] = {}
        self._ports: dict[str, set[int]] = defaultdict(set)
        for ref in (*self._around.readers, *frozen.outputs):
            self._ports[ref.node].add(ref.port)
        self._gated = enclosed.gated(frozen.operations)
        self._loop_depths: dict[str, int] = {}
        self._awaited: dict[str, tuple[str, ...]] = {}
        """Control edges, with those of its constants: Python often puts them there, and edits replace them."""
        self._normalised: set[str] = set()
        """Noise, and the steps from a computed variance to a layer norm's gamma: their arithmetic is no batch norm."""
        self._norms: list[tuple[Use, Node | Refusal]] = []
        self._arithmetic: list[tuple[Use, Node | Refusal]] = []

    def read(self) -> Graph:
        composites, swallowed = self._composites()
        for name, operation in self._frozen.operations.items():
            self._track(operation)
            if operation.output in self._around.constants or (name in swallowed and not self._loop_depths[name]):
                continue
            if operation.kind in INPUTS and all(ref in self._around.constants for ref in operation.inputs):
                self._tensor(operation.output)
                continue
            try:
                require(not self._loop_depths[name])
                self._add(operation, [composites[name]] if name in composites else self._translate(operation))
            except Unknown as unknown:
                self._add_opaque(operation, unknown.refusal)
        for ref in self._frozen.outputs:
            if ref in self._tensors:
                self._tensors[ref].pinned = Refusal(f"{ref} {_OUTPUT}")
        self._list_enclosed_norms()
        self._name(self._norms)
        self._name(self._arithmetic)
        return self._graph

    def _composites(self) -> tuple[dict[str, Reading], set[str]]:
        """Readings that span several operations, by the name of the last; and the names of the others."""
        found: dict[str, Reading] = {}
        swallowed: set[str] = set()
        for reading in handbuilt.find(self._around):
            *inner, last = reading.detail.members
            if self._is_float(last.output):
                found[last.name] = reading
                swallowed.update(member.name for member in inner)
        for operation in self._frozen.operations.values():
            if operation.kind == "Maximum" and (leak := self._leak(operation)) and leak[0] not in found:
                swallowed.add(leak[0])
                found[operation.name] = leak[1]
        return found, swallowed

    def _leak(self, maximum: Operation) -> tuple[str, Reading] | None:
        """TensorFlow 1 writes a leaky ReLU as `max(slope * x, x)`."""
        around = self._around
        for scaled, data in (maximum.inputs, maximum.inputs[::-1]):
            product = around.operations[scaled.node]
            if (
                product.kind == "Mul"
                and data in product.inputs
                and around.sole_reader(product)
                and self._is_float(data)
            ):
                slope = around.constants.get(product.inputs[product.inputs[0] == data])
                if slope is not None and slope.ndim == 0 and 0 <= slope <= 1 and data not in around.constants:
                    return product.name, Reading(Leaky(slope.astype(float)), (data,))
        return None

    def _track(self, operation: Operation) -> None:
        kind = operation.kind
        depth = max((self._loop_depths.get(name, 0) for name in dependencies(operation)), default=0)
        self._loop_depths[operation.name] = depth + kind.endswith("Enter") - kind.endswith("Exit")
        inherited = (self._awaited.get(ref.node, ()) for ref in operation.inputs if ref in self._around.constants)
        if awaited := tuple(dict.fromkeys(itertools.chain(operation.controls, *inherited))):
            self._awaited[operation.name] = awaited
        if operation.output in self._around.constants:
            return
        varying = [ref.node for ref in operation.inputs if ref not in self._around.constants]
        starts = kind in norms.ROOTS or kind in UNIFORM or (kind in norms.FUSED and operation["is_training"])
        is_product = kind in ("Mul", "RealDiv") and not self._normalised.isdisjoint(varying)
        follows = kind in IDENTITIES | {"Reshape", "Cast", "Transpose"} and operation.inputs[0].node in self._normalised
        if starts or is_product or follows:
            self._normalised.add(operation.name)

    def _is_float(self, ref: Ref) -> bool:
        spec = self._around.specs.get(ref, Spec())
        return spec.dtype in FLOATS and spec.shape is not None

    def _translate(self, operation: Operation) -> list[Reading]:
        require(self._is_float(operation.output))
        readings = translate(operation, self._around)
        dtype = self._around.specs[operation.output].dtype
        for ref in (ref for reading in readings for ref in reading.inputs):
            require(ref not in self._around.constants and self._around.specs.get(ref, Spec()).dtype == dtype)
        op, data = readings[0].op, readings[0].inputs[0]
        require(not (isinstance(op, Affine) and op.role is Role.ARITHMETIC and data.node in self._normalised))
        return readings

    def _tensor(self, ref: Ref) -> Tensor:
        spec = self._around.specs.get(ref, Spec())
        self._tensors[ref] = Tensor(str(ref), spec.shape, spec.dtype, source=ref)
        return self._tensors[ref]

    def _add(self, operation: Operation, readings: Sequence[Reading]) -> None:
        for port, reading in enumerate(readings):
            inputs = [self._tensors[ref] for ref in reading.inputs]
            output = self._tensor(Ref(operation.name, port))
            detail = reading.detail
            members = [
                each.name for each in (detail.members if isinstance(detail, handbuilt.HandBuilt) else [operation])
            ]
            controls = tuple(dict.fromkeys(name for member in members for name in self._awaited.get(member, ())))
            source = Source(replace(operation, controls=controls) if controls else operation, detail)
            name = without_calls(operation.name) if isinstance(reading.op, Linear) else operation.name
            node = self._graph.add(name, operation.kind, reading.op, inputs, [output], source=source)
            if isinstance(reading.op, Affine) and reading.op.role is Role.NORM:
                self._norms.append((self._use(candidate_names(members), reading.op, source), node))
                if not reading.detail:  # The op accepts no other shape, whatever its input declares.
                    inputs[0].shape = output.shape
            elif isinstance(reading.op, Affine):
                self._arithmetic.append((self._use([without_calls(name), name], reading.op, source), node))

    def _use(self, candidates: list[str], op: Affine, source: Source) -> Use:
        refs = [source.detail.mean] if source.detail else source.operation.inputs
        # Unrelated steps may share a number.
        held = [ref for ref in refs if ref in self._around.constants and (op.scale.ndim or op.shift.ndim)]
        stored = tuple(origin(self._frozen.operations, ref, norms.RESHAPES) for ref in held)
        return Use(candidates, op.scale.tobytes() + op.shift.tobytes(), stored)

    def _add_opaque(self, operation: Operation, refusal: Refusal | None) -> None:
        reads = () if operation.kind in SHAPE_READERS else operation.inputs
        inputs = [self._tensors[ref] for ref in reads if ref in self._tensors]
        ports = sorted(self._ports[operation.name] | ({0} if output_count(operation) else set()))
        outputs = [self._tensor(Ref(operation.name, port)) for port in ports]
        self._graph.add(
            operation.name, operation.kind, Opaque(), inputs, outputs, locked=refusal, source=Source(operation)
        )
        if why := self._why_unreadable(operation):
            self._norms.append((Use(telling_names(operation)), why))

    def _why_unreadable(self, operation: Operation) -> Refusal | None:
        """For a batch norm that is no affine op; None for anything else."""
        if norms.uses_batch_statistics(operation, self._frozen.operations, self._around.constants):
            return Refusal(
                "it uses the statistics of each batch", "export the model for inference, or --feed its mode flag"
            )
        if not norms.is_native_at_inference(operation):
            return None
        if self._loop_depths[operation.name] or any(ref.node in self._gated for ref in operation.inputs[1:]):
            return _IN_CONTROL_FLOW
        if all(ref in self._around.constants for ref in operation.inputs[1:]):
            return Refusal("its other outputs are read too")
        return Refusal("its parameters are not constants")

    def _list_enclosed_norms(self) -> None:
        operations = self._frozen.operations
        invariant = enclosed.invariants(operations)
        roots = [
            root
            for name, root in enclosed.scalings(operations, invariant).items()
            if self._loop_depths[name]
            or any(ref.node in invariant and ref.node in self._gated for ref in operations[name].inputs)
        ]
        found = [telling_names(operations[root]) for root in roots]
        found += (
            candidate_names([name]) for name in enclosed.in_functions(operations, invariant, self._frozen.library)
        )
        self._norms += [(Use(candidates), _IN_CONTROL_FLOW) for candidates in found]

    def _name(self, layers: Sequence[tuple[Use, Node | Refusal]]) -> None:
        unreadable = {}
        for name, (_, layer) in zip(names_of([use for use, _ in layers]), layers, strict=True):
            if isinstance(layer, Node):
                layer.name = name
            else:
                unreadable[name] = layer
        self._graph.unreadable += unreadable.items()
