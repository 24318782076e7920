"""Batch norms in loops and in branches that are chosen at run time. They are never folded, only listed."""

from collections.abc import Container, Iterator

from bnfold.adapters.tensorflow import norms
from bnfold.adapters.tensorflow.constants import Constants
from bnfold.adapters.tensorflow.dropout import ADDS
from bnfold.adapters.tensorflow.functions import CASES, IFS, WHILES, Library
from bnfold.adapters.tensorflow.naming import telling_names
from bnfold.adapters.tensorflow.operations import Operation, Operations, origin

_SCALINGS = frozenset({"Mul", "RealDiv", "Div"})
_CARRIERS = frozenset({"Identity", "Switch", "Enter", "Reshape", "Cast", "Reciprocal"})


def invariants(operations: Operations, arguments: Container[str] = ()) -> set[str]:
    """The nodes that constants and `arguments` decide, although they may have passed into a loop or branch."""
    found: set[str] = set()
    for name, operation in operations.items():
        inputs = operation.inputs[:1] if operation.kind == "Switch" else operation.inputs
        follows = inputs and operation.kind != "Merge" and all(ref.node in found for ref in inputs)
        if follows or operation.kind == "Const" or name in arguments:
            found.add(name)
    return found


def gated(operations: Operations) -> set[str]:
    """The nodes whose data has passed a Switch."""
    found: set[str] = set()
    for name, operation in operations.items():
        if operation.kind == "Switch" or any(ref.node in found for ref in operation.inputs):
            found.add(name)
    return found


def scalings(operations: Operations, invariant: Container[str]) -> dict[str, str]:
    """The operations that scale data by the root of a stored variance plus epsilon, each with that root."""
    roots: dict[str, str] = {}
    found = {}
    for name, operation in operations.items():
        root = next((roots[ref.node] for ref in operation.inputs if ref.node in roots), None)
        if name not in invariant:
            if root and operation.kind in _SCALINGS:
                found[name] = root
        elif operation.kind in norms.ROOTS:
            if operations[origin(operations, operation.inputs[0], _CARRIERS).node].kind in ADDS:
                roots[name] = name
        elif root and operation.kind in _SCALINGS | _CARRIERS:
            roots[name] = root
    return found


def in_functions(operations: Operations, invariant: Container[str], library: Library) -> Iterator[str]:
    """The name of each batch norm in the functions that some operations call, under its outermost caller."""
    for caller in operations.values():
        pending, seen = list(_calls(caller, invariant, library)), set()
        while pending:
            if (call := pending.pop()) in seen:
                continue
            seen.add(call)
            function, arguments = call
            body = library.body(function).needed()
            fixed, constants = invariants(body, arguments), Constants(body.values())
            roots = set(scalings(body, fixed).values())
            for name, operation in body.items():
                is_native = norms.is_native_at_inference(operation)
                if is_native or name in roots or norms.uses_batch_statistics(operation, body, constants):
                    yield f"{caller.name}/{telling_names(operation)[0]}"
                pending += _calls(operation, fixed, library)


def _calls(caller: Operation, invariant: Container[str], library: Library) -> Iterator[tuple[str, frozenset[str]]]:
    """Each function that an operation calls, with the arguments that are invariant."""
    inputs = caller.inputs[1:] if caller.kind in IFS | CASES else caller.inputs
    for function in library.called_by(caller):
        body = library.body(function)
        fixed = {name for name, ref in zip(body.arguments, inputs, strict=False) if ref.node in invariant}
        if caller.kind in WHILES:  # A loop's state may start as a constant too.
            results = [origin(body.operations, ref).node for ref in body.results]
            fixed &= {name for name, result in zip(body.arguments, results, strict=False) if name == result}
        yield function, frozenset(fixed)
