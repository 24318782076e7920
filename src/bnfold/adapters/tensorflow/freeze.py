"""From a model as it was given to the frozen graph of its inference pass."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold import limits
from bnfold.adapters.binding import conform, no_such
from bnfold.adapters.protocol import Request
from bnfold.adapters.tensorflow import dropout, mode, outputs
from bnfold.adapters.tensorflow.constants import GRAPH_BYTES, IDENTITIES, Constants, stored_shape
from bnfold.adapters.tensorflow.flatten import Flat, Write, flatten
from bnfold.adapters.tensorflow.functions import Library
from bnfold.adapters.tensorflow.inputs import INPUTS, declared_input
from bnfold.adapters.tensorflow.model import Model
from bnfold.adapters.tensorflow.norms import FUSED
from bnfold.adapters.tensorflow.operations import (
    Operation,
    Operations,
    Ref,
    ancestors,
    data_dependencies,
    invalid,
    numpy_dtype,
    output_count,
    parse_all,
    shape_of,
)
from bnfold.adapters.tensorflow.selects import enlarging_selects
from bnfold.adapters.tensorflow.signatures import aliases, check_inputs, tensors_of
from bnfold.adapters.tensorflow.variables import VARIABLES
from bnfold.errors import InputError
from bnfold.graph import Array

_AVERAGING = IDENTITIES | dropout.ADDS | {"Sub", "Mul", "RealDiv", "Maximum", "Cast", "Squeeze", "Reshape", "AssignSub"}


@dataclass(frozen=True)
class Frozen:
    given: Operations
    """The graph as it came."""
    operations: Operations
    """Its inference pass, producers first."""
    library: Library
    outputs: tuple[Ref, ...]
    initializers: tuple[str, ...]
    pinned: Mapping[str, Array]
    """Inputs, and mode flags held in variables, that became constants."""
    updates: frozenset[str]
    """Writes that the given graph makes at inference, and the frozen one does not."""
    notes: tuple[str, ...]


def freeze(model: Model, request: Request) -> Frozen:
    limits.check("the number of nodes", len(model.graph_def.node), limits.NODES)
    given, library = parse_all(model.graph_def.node), Library(model.graph_def)
    check_inputs(model.signatures, given)
    wanted, notes = _outputs(model, given, library, request.outputs)
    roots = [ref.node for ref in wanted]
    library.check_limits(ancestors(given, [*roots, *model.initializers]))
    pins = _Pins(model, given, library, roots)
    pins.feed(request.feed)
    pins.find_mode()
    pins.find_dropout_rates()

    flat = pins.settled()
    for ref in wanted:
        if ref.node not in flat.operations or given[ref.node].kind.endswith("Switch"):
            raise InputError(f"{str(ref)!r} lies in a branch that inference does not take; choose other --outputs")
    # A signature's callers still pass the inputs that only training read.
    spare = [] if request.outputs else [ref.node for ref in tensors_of(model.signatures, "inputs")]
    operations = flat.needed_by([*roots, *model.initializers])
    operations = (
        ancestors(given, [name for name in spare if name not in operations and name not in pins.values]) | operations
    )
    notes += pins.notes + _check_state(model, flat, operations)
    _check_sizes(operations, flat.constants)
    updates = frozenset(write.operation.name for write in flat.writes)
    return Frozen(given, operations, library, wanted, model.initializers, pins.values, updates, (*model.notes, *notes))


def _outputs(
    model: Model, given: Operations, library: Library, names: Sequence[str]
) -> tuple[tuple[Ref, ...], list[str]]:
    known = aliases(model.signatures, "outputs")
    if not names and not known:
        inferred = outputs.infer(given, library)
        return tuple(inferred), [f"The outputs were taken to be {', '.join(map(str, inferred))}."]
    wanted = [ref for name in names for ref in known.get(name, [Ref.parse(name)])] or tensors_of(
        model.signatures, "outputs"
    )
    for ref in wanted:
        count = output_count(given[ref.node]) if ref.node in given else 0
        if count is not None and ref.port >= count:
            raise no_such("tensor", str(ref), [*known, *(name for name in given if output_count(given[name]) != 0)])
    return tuple(dict.fromkeys(wanted)), []


class _Pins:
    """Settles which inputs become constants, and keeps the graph that this leaves."""

    def __init__(self, model: Model, given: Operations, library: Library, roots: list[str]) -> None:
        self._model, self._given, self._library, self._roots = model, given, library, roots
        self._stored_flags = [
            given[name]
            for name, value in model.variables.items()
            if value.dtype == bool and value.ndim == 0 and name in given and given[name].kind in VARIABLES
        ]
        self._flat: Flat | None = None
        self.values: dict[str, Array] = {}
        self.notes: list[str] = []

    @property
    def flat(self) -> Flat:
        self._flat = self._flat or self._flatten({})
        return self._flat

    def settled(self) -> Flat:
        kept = enlarging_selects(self.flat, self._library)
        return self._flatten({}, kept) if kept else self.flat

    def feed(self, feed: Mapping[str, Any]) -> None:
        inputs = {name: operation for name, operation in self._given.items() if operation.kind in INPUTS}
        inputs |= {flag.name: flag for flag in self._stored_flags}
        known = aliases(self._model.signatures, "inputs")
        for name, value in feed.items():
            for ref in known.get(name, [Ref.parse(name)]):
                if ref.node not in inputs or ref.port:
                    raise no_such("input", name, [*known, *inputs])
                declared = declared_input(inputs[ref.node], self._library)
                array = conform(value, declared)
                if (
                    declared.dtype is not None
                    and declared.dtype.kind in "biu"
                    and not np.all(array == np.asarray(value))
                ):
                    raise InputError(f"{name!r} takes {declared.dtype} values, and {value!r} is not one")
                self._pin(ref.node, array)

    def find_mode(self) -> None:
        for flag in [*self._stored_flags, *mode.flags(self.flat.needed_by(self._roots))]:
            if flag.name in self.values:
                continue
            (off, when_off), (on, when_on) = mode.trials(flag, self._census)
            if when_off.is_inference_beside(when_on) or when_on.is_inference_beside(when_off):
                is_off = when_off.is_inference_beside(when_on)
                value, chosen, training = (off, when_off, when_on) if is_off else (on, when_on, when_off)
                if value.dtype != bool:
                    self._check_only_a_flag(flag, value, chosen, training)
                self._pin(flag.name, value, f"The mode flag {flag.name} was pinned to {value}, and removed.")
            elif when_off.noise_sources != when_on.noise_sources:
                self._settle_noise_flag(flag, off if when_off.noise_sources < when_on.noise_sources else on)

    def _check_only_a_flag(self, flag: Operation, value: Array, chosen: mode.Census, training: mode.Census) -> None:
        """A number has more values than two, so it may be computed with, or choose among several inference passes."""
        third = self._census({flag.name: np.array(2, value.dtype)})
        if flag.name in chosen.nodes or (third.is_inference_beside(training) and third.nodes != chosen.nodes):
            raise InputError(
                f"the input {flag.name!r} chooses between training and inference, but that does not settle its "
                f"value; give it with --feed {flag.name}=VALUE ({value} is one that reads the stored statistics)"
            )

    def _settle_noise_flag(self, flag: Operation, quiet: Array) -> None:
        """Pinning a default that leaves dropout on would take away the only way to turn it off."""
        default = self._default(flag)
        if default is not None and np.array_equal(default, quiet):
            self._pin_to_default(flag)
        elif flag.kind in INPUTS:
            self.notes.append(
                f"{flag.name} turns dropout or other noise on and off, and stays an input; "
                f"--feed {flag.name}={quiet} removes both."
            )

    def find_dropout_rates(self) -> None:
        for rate in dropout.rates(self.flat.needed_by(self._roots), self.flat.constants):
            if not shape_of(rate["shape"]) and not self._pin_to_default(rate):
                raise InputError(
                    f"the input {rate.name!r} sets dropout and has no default; give its value at inference with "
                    f"--feed {rate.name}=VALUE (1 for a share to keep, 0 for a share to drop)"
                )

    def _default(self, operation: Operation) -> Array | None:
        if operation.kind != "PlaceholderWithDefault":
            return None
        flat = flatten(self._given, self._library, [operation.name], {**self._model.variables, **self.values})
        return flat.constants.get(flat.operations[operation.name].inputs[0])

    def _pin_to_default(self, operation: Operation) -> bool:
        if (value := self._default(operation)) is None:
            return False
        self._pin(operation.name, value, f"{operation.name} was pinned to its default, {value}, and removed.")
        return True

    def _pin(self, name: str, value: Array, *notes: str) -> None:
        self.values[name], self._flat = value, None
        self.notes += notes

    def _flatten(self, trial: Mapping[str, Array], kept: Container[str] = ()) -> Flat:
        values = {**self._model.variables, **self.values, **trial}
        return flatten(self._given, self._library, [*self._roots, *self._model.initializers], values, kept)

    def _census(self, trial: Mapping[str, Array]) -> mode.Census:
        flat = self._flatten(trial)
        return mode.Census.of(flat.needed_by(self._roots), flat.constants)


def _check_state(model: Model, flat: Flat, operations: Operations) -> list[str]:
    """Refuse a graph whose results depend on state that a frozen one cannot have."""
    initialised = ancestors(operations, model.initializers)
    for name, operation in operations.items():
        if operation.kind in VARIABLES and name not in initialised:
            raise InputError(
                f"the variable {name!r} has no value; give the checkpoint, SavedModel or Session that holds it"
            )
        if operation.kind.startswith(("MutableHashTable", "MutableDenseHashTable")) and name not in initialised:
            raise InputError(f"the contents of the table {name!r} cannot be frozen; export it as a static table")
    notes = []
    for write in flat.writes:
        read = [name for name in write.variables if name in operations]
        if write.operation.name in operations or (read and not _averages_moments(write, flat)):
            raise InputError(
                f"{write.operation.name!r} changes the variable {write.variables[0]!r} on every call, so the graph "
                "cannot be frozen; pin its mode with --feed, or choose --outputs that do not need it"
            )
        if read:
            notes = ["The graph updated its stored statistics even at inference; those updates were removed."]
    return notes


def _averages_moments(write: Write, flat: Flat) -> bool:
    """Whether a write stores an average of a batch's mean or variance, rather than the state of a streaming model."""
    steps = ancestors(
        flat.operations,
        [write.operation.name],
        lambda each: data_dependencies(each) if each is write.operation or each.kind in _AVERAGING else (),
    )
    for step in steps.values():
        for ref in step.inputs if step is write.operation or step.kind in _AVERAGING else ():
            source = flat.operations[ref.node]
            axes = flat.constants.get(source.inputs[1]) if source.kind == "Mean" else None
            if (source.kind in FUSED and ref.port) or (axes is not None and 0 in axes):
                return True
    return False


def _check_sizes(operations: Operations, constants: Constants) -> None:
    total = 0
    for operation in operations.values():
        if operation.kind == "Const":
            dtype = numpy_dtype(operation["dtype"])
            total += int(np.prod(stored_shape(operation))) * (dtype.itemsize if dtype else 1)
        elif operation.kind in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
            sizes = operations[operation.inputs[0].node]
            parts = [constants.get(ref) for ref in (sizes.inputs if sizes.kind == "Pack" else operation.inputs[:1])]
            # TensorFlow's kernel aborts the process on one.
            if any(part is not None and part.dtype.kind == "i" and (part < 0).any() for part in parts):
                raise invalid(f"{operation.name!r} is given a negative size")
    limits.check("the size in bytes of the frozen graph's constants", total, GRAPH_BYTES)
