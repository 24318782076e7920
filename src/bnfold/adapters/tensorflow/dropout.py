"""Dropout, which TensorFlow spells out as arithmetic on uniform noise."""

from bnfold.adapters.tensorflow.constants import IDENTITIES, Constants
from bnfold.adapters.tensorflow.inputs import inputs_behind
from bnfold.adapters.tensorflow.operations import Operation, Operations, Ref

UNIFORM = frozenset({"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"})
ADDS = frozenset({"Add", "AddV2"})


class Masks:
    """Follows noise to the masks that keep everything. Show it operations producers first."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._noise: dict[Ref, float] = {}
        """Tensors that are uniform on [low, low + 1), with their low."""
        self._ones: set[Ref] = set()

    def passed_through(self, operation: Operation) -> Ref | None:
        """The input that an operation returns unchanged, because it multiplies by 1 or by a mask that keeps all."""
        kind, inputs = operation.kind, operation.inputs
        if kind in ("Select", "SelectV2") and inputs[0] in self._ones:
            return inputs[1]
        if kind in ("Mul", "RealDiv", "Div"):
            for kept, factor in (inputs, inputs[::-1]) if kind == "Mul" else (inputs,):
                if kept not in self._constants and (factor in self._ones or self._constants.scalar(factor) == 1):
                    return kept
        return None

    def add(self, operation: Operation) -> None:
        kind, inputs, output = operation.kind, operation.inputs, operation.output
        if kind in UNIFORM:
            self._noise[output] = 0
        elif kind in ("Cast", "Identity", "Floor"):
            if inputs[0] in self._ones or (kind == "Floor" and self._noise.get(inputs[0]) == 1):
                self._ones.add(output)
        elif len(inputs) == 2 and any(ref in self._noise for ref in inputs):
            noise, other = inputs if inputs[0] in self._noise else inputs[::-1]
            if not isinstance(number := self._constants.scalar(other), float):
                return
            low = self._noise[noise]
            keeps_all = (kind == "GreaterEqual" and number <= low) or (kind == "Less" and number >= low + 1)
            if kind in ADDS:
                self._noise[output] = low + number
            elif keeps_all and noise == inputs[0]:
                self._ones.add(output)


def rates(operations: Operations, constants: Constants) -> list[Operation]:
    """The inputs that set a dropout rate: those that noise is compared with, or added to and rounded down."""
    noise: set[str] = set()
    thresholds: list[str] = []
    floored = {operation.inputs[0].node for operation in operations.values() if operation.kind == "Floor"}
    for name, operation in operations.items():
        others = [ref for ref in operation.inputs if ref.node not in noise]
        if operation.kind in UNIFORM:
            noise.add(name)
        elif len(others) < len(operation.inputs):
            if operation.kind in ("GreaterEqual", "Less") or (operation.kind in ADDS and name in floored):
                thresholds += [ref.node for ref in others]
            elif operation.kind in ADDS | {"Mul", "Identity"} and all(ref in constants for ref in others):
                noise.add(name)
    return inputs_behind(operations, thresholds, IDENTITIES | {"Sub", "Cast"})
