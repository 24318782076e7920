"""A function's instructions, decoded once. Bytecode serves where source would not: notebooks and `exec` keep none."""

import dis
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_READABLE_PARTS_OF_TORCH = ("torch.nn.modules.", "torch.nn.parallel.data_parallel", "torch.ao.nn.", "torch.fx.graph")


class Unreadable(Exception):
    """The code does something that is not modelled, so it may do anything with what it was given."""


class Place(NamedTuple):
    """An expression in the source. Unlike an offset, it stays the same when the interpreter specialises the code."""

    file: str
    function: str
    span: tuple[int | None, ...]

    @classmethod
    def start_of(cls, code: CodeType) -> Place:
        return cls(code.co_filename, code.co_qualname, (code.co_firstlineno,))

    def __str__(self) -> str:
        return f"{self.function} ({Path(self.file).name}:{self.span[0]})" if self.file else self.function


WHOLE_LAYER = Place("", "forward", ())
"""The place of a layer that is taken as one op."""


@dataclass(slots=True)
class Instruction:
    name: str
    number: int
    argument: Any
    text: str
    effect: int
    """The change in the stack's height; for a jump, when it is taken."""
    place: Place
    target: int
    """The index of the instruction that it may jump to."""
    is_target: bool
    handler: tuple[int, int] | None
    """The index of the `except` or `finally` clause that guards it, and the stack's height there."""


@functools.cache
def is_primitive(package: str | None) -> bool:
    """Whether the functions of a Python module are taken as single ops, and not read."""
    name = package or ""
    top = name.partition(".")[0]
    if top == "torch":
        return not name.startswith(_READABLE_PARTS_OF_TORCH)
    return top == "numpy" or (top in sys.stdlib_module_names and top != "test")


@functools.lru_cache(maxsize=4096)
def places(code: CodeType, file: str) -> list[Place]:
    """One for each two-byte code unit. `file` is part of the key, as code objects compare equal without it."""
    return [Place(file, code.co_qualname, span) for span in code.co_positions()]


@functools.lru_cache(maxsize=4096)
def decode(code: CodeType, file: str) -> list[Instruction]:
    bytecode = dis.Bytecode(code)
    raw = list(bytecode)
    index = {instruction.offset: position for position, instruction in enumerate(raw)}
    guards = {
        offset: entry
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }

    def handler(offset: int) -> tuple[int, int] | None:
        # The clean-up of a `with` block or a comprehension only raises again, so look further out.
        while entry := guards.get(offset):
            first, second = (instruction.opname for instruction in raw[index[entry.target] :][:2])
            if first == "PUSH_EXC_INFO" and (second != "WITH_EXCEPT_START" or "suppress" in code.co_names):
                return index[entry.target], entry.depth + entry.lasti
            offset = entry.target
        return None

    targets = {instruction.argval for instruction in raw if instruction.opcode in dis.hasjrel}
    spots = places(code, file)
    return [
        Instruction(
            instruction.opname.replace("_FORWARD", "").replace("_BACKWARD", "").replace("_BORROW", ""),
            instruction.arg or 0,
            instruction.argval,
            instruction.argrepr,
            dis.stack_effect(instruction.opcode, instruction.arg, jump=True),
            spots[instruction.offset // 2],
            index[instruction.argval] if instruction.opcode in dis.hasjrel else -1,
            instruction.offset in targets,
            handler(instruction.offset),
        )
        for instruction in raw
    ]


def assigned_in(code: CodeType) -> set[str]:
    """The attributes that the code sets."""
    return {instruction.argument for instruction in decode(code, code.co_filename) if instruction.name == "STORE_ATTR"}


def names_in(code: CodeType, *, strings: bool = True) -> set[str]:
    """Every attribute name and string that the code, or a function inside it, mentions."""
    names, pending = set[str](), [code]
    while pending:
        code = pending.pop()
        names.update(code.co_names, (constant for constant in code.co_consts if strings and isinstance(constant, str)))
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names
