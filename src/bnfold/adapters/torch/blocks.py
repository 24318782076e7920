"""Finding the blocks that, with their branches merged, are only a chain of layers, so that their adds need not run."""

from bnfold.adapters.torch.editable import is_idle
from bnfold.adapters.torch.read import Reader
from bnfold.adapters.torch.recording import Call, Op, Value
from bnfold.graph import Edits, Sum


def merged_blocks(reader: Reader, edits: Edits) -> dict[str, list[str]]:
    """For each such block, the layers that it still calls, in order."""
    gone = {op for node in edits.dropped for op in node.source.ops}
    stubs = {node.source.path for node in edits.bypassed}
    sums = {
        node.source.ops[0]: node.inputs[kept[0]].source
        for node in reader.graph.nodes
        if isinstance(node.op, Sum)
        and set(node.op.weights) == {1}
        and len(kept := edits.terms.get(node, range(len(node.inputs)))) == 1
    }
    found = {}
    for path in {node.source.path for node in edits.terms}:
        if reader.editor.irreplaceable(path):
            continue
        chains = [_chain(call, gone, sums) for call in reader.editor.calls[path]]
        parts = chains[0]
        if not parts or any(chain != parts for chain in chains) or parts != list(dict.fromkeys(parts)):
            continue
        # The layers must keep their names, and one of them the stub that guards the `state_dict` and the mode.
        heads = [part[len(path) + 1 :].partition(".")[0] for part in parts]
        inside = [f"{path}.{name}".rstrip(".") for name, _ in reader.editor.modules[path].named_modules()]
        has_stub = any(
            inner in stubs and f"{inner}.".startswith(tuple(f"{part}." for part in parts)) for inner in inside
        )
        if has_stub and all(part.startswith(f"{path}.") for part in parts) and heads == sorted(heads, key=heads.index):
            found[path] = parts
    return found


def _chain(call: Call, gone: set[Op], sums: dict[Op, Value]) -> list[str] | None:
    parts, current = [], call.argument
    for step in call.steps:
        if is_idle(step) or _is_gone(step, gone):
            continue
        if isinstance(step, Call) and step.argument is current and step.is_unary:
            parts.append(step.path)
            current = step.result
        elif isinstance(step, Op) and step in sums and sums[step] is current:
            current = step.outputs[0]
        else:
            return None
    return parts if current is call.result and current is not None else None


def _is_gone(step: Op | Call, gone: set[Op]) -> bool:
    return (
        step in gone if isinstance(step, Op) else all(is_idle(inner) or _is_gone(inner, gone) for inner in step.steps)
    )
