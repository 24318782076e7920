"""A tensor keeps its name exactly if it keeps its value, so that fetching by an old name is right or fails."""

from dataclasses import replace

from bnfold.adapters.tensorflow.operations import Names, Operation, Operations, Ref
from bnfold.graph import Edits


def rename_changed(operations: Operations, edits: Edits) -> tuple[dict[str, Operation], dict[Ref, Ref]]:
    """The operations, without the Identities that bypassing left where it can; and where each changed tensor went."""
    changed: set[Ref] = {tensor.source for tensor in edits.changed}
    nodes = {tensor.producer for tensor in edits.changed if tensor.producer} | edits.bypassed | set(edits.terms)
    awaited = {name for operation in operations.values() for name in operation.controls}
    names = Names(operations)
    skipped: dict[Ref, Ref] = {}
    renamed: dict[str, str] = {}
    heirs: set[str] = set()
    for node in sorted(nodes - edits.dropped, key=lambda node: node.position):
        operation = operations[node.source.operation.name]
        name, source = operation.name, skipped.get(operation.inputs[0], operation.inputs[0])
        is_idle = operation.kind == "Identity" and not operation.controls and name not in awaited
        if operation.kind in ("Split", "SplitV"):  # Its other outputs may keep their values, and share its name.
            continue
        if is_idle and operation.output in changed:
            skipped[operation.output] = source
        elif operation.output in changed:
            renamed[name] = names.fresh(f"{name}_folded")
        elif is_idle and source.node in renamed and source.node not in heirs:
            # The layer now computes what the batch norm did, so it takes that name.
            skipped[operation.output], renamed[source.node] = source, name
            heirs.add(source.node)

    def moved(ref: Ref) -> Ref:
        ref = skipped.get(ref, ref)
        return Ref(renamed[ref.node], ref.port) if ref.node in renamed else ref

    result = {}
    for name, operation in operations.items():
        if operation.output not in skipped:
            inputs = tuple(map(moved, operation.inputs))
            controls = tuple(renamed.get(each, each) for each in operation.controls)
            if name in renamed or inputs != operation.inputs or controls != operation.controls:
                operation = replace(operation, name=renamed.get(name, name), inputs=inputs, controls=controls)
            result[operation.name] = operation
    return result, {ref: moved(ref) for ref in changed}
