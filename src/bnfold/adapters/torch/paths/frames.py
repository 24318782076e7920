"""Running one function's bytecode on every path at once."""

import heapq
import inspect
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

from bnfold.adapters.torch.paths.bytecode import Instruction, Unreadable, decode
from bnfold.adapters.torch.paths.instructions import STEPS
from bnfold.adapters.torch.paths.values import UNBOUND, UNKNOWN, Cursor, Items, Value, join, sources

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.explorer import Explorer

_VISITS = 48
"""How often one instruction's state may grow before the function counts as unreadable."""

type Moment = tuple[tuple[int, ...], ...]
"""The turn of each enclosing loop, then an instruction. Moments sort in the order in which they run."""


@dataclass
class Scope:
    """One call of a module."""

    module: str
    call: int = 0
    turns: dict[Hashable, dict[Hashable, int]] = field(default_factory=dict)


@dataclass(slots=True)
class State:
    stack: list[Value]
    variables: dict[str, Value]
    history: int
    """A digest of the ops on data and the layers that ran on the way here."""

    def is_like(self, other: State) -> bool:
        """The same things ran, and the same tensors are in the same variables."""
        pairs = [(value, other.variables.get(name, value)) for name, value in self.variables.items()]
        pairs += zip(self.stack, other.stack, strict=True)
        return self.history == other.history and all(a is b or sources(a) == sources(b) for a, b in pairs)

    def joined(self, other: State) -> State:
        variables = dict(other.variables)
        for name, value in self.variables.items():
            variables[name] = join(value, variables.get(name, UNBOUND))
        return State([join(a, b) for a, b in zip(self.stack, other.stack, strict=True)], variables, self.history)


class Frame:
    def __init__(
        self,
        explorer: Explorer,
        code: CodeType,
        namespace: dict[str, Any],
        variables: dict[str, Value],
        outer: Frame | None,
        trail: Hashable,
    ) -> None:
        self.explorer, self.code, self.namespace, self.outer, self.trail = explorer, code, namespace, outer, trail
        self.scope = explorer.scope
        self.instructions = decode(code, code.co_filename)
        self.stack: list[Value] = []
        self.variables = variables
        self.index = self.history = 0
        self._returned: State | None = None
        self.cells = {name: variables.get(name, UNBOUND) for name in (*code.co_cellvars, *code.co_freevars)}
        """Every value that each captured variable has had, for closures that outlive the frame."""
        self._states: dict[Moment, State] = {}
        self._pending: list[Moment] = []
        self._visits: Counter[Moment] = Counter()
        if code.co_flags & inspect.CO_GENERATOR:
            variables[".yielded"] = Items(())

    @property
    def instruction(self) -> Instruction:
        return self.instructions[self.index]

    def moment(self, index: int, stack: list[Value]) -> Moment:
        loops = [
            (item.loop, item.choice, item.position) for item in stack if isinstance(item, Cursor) and item.loop >= 0
        ]
        return (*loops, (index,))

    def run(self) -> Value:
        """What the function may return; `UNBOUND` if it always raises."""
        self._run_block()
        while self._pending:
            moment = heapq.heappop(self._pending)
            state = self._states[moment]
            self.index, self.stack, self.variables = moment[-1][0], list(state.stack), dict(state.variables)
            self.history = state.history
            self._run_block()
        self.variables = self.cells
        if self._returned is None:
            return UNBOUND
        self.history = self._returned.history
        return self._returned.stack[0]

    def _run_block(self) -> None:
        while True:
            instruction = self.instructions[self.index]
            if instruction.handler:
                target, height = instruction.handler
                self.go(target, [*[*self.stack, UNKNOWN][:height], UNKNOWN])
            if instruction.name not in STEPS:
                raise Unreadable(instruction.name)
            if STEPS[instruction.name](self, instruction):
                return
            self.index += 1
            if self.instructions[self.index].is_target:
                self.go(self.index)
                return

    def go(self, index: int, stack: list[Value] | None = None) -> None:
        """Continue at an instruction, later."""
        state = State(list(self.stack) if stack is None else stack, dict(self.variables), self.history)
        moment = self.moment(index, state.stack)
        if before := self._states.get(moment):
            state = self._join(before, state)
            if state == before:
                return
        self._states[moment] = state
        if moment not in self._pending:
            self._visits[moment] += 1
            if self._visits[moment] > _VISITS:
                raise Unreadable("a loop that does not settle")
            heapq.heappush(self._pending, moment)

    def finish(self, value: Value) -> None:
        state = State([self.variables.get(".yielded", value)], {}, self.history)
        self._returned = self._join(self._returned, state) if self._returned else state

    def _join(self, before: State, state: State) -> State:
        if not before.is_like(state):
            self.explorer.irregular()
        return before.joined(state)

    def pop(self, count: int) -> tuple[Value, ...]:
        start = len(self.stack) - count
        values = tuple(self.stack[start:])
        del self.stack[start:]
        return values

    def load(self, name: str) -> Value:
        frame = self
        while frame.outer and name in frame.code.co_freevars:
            frame = frame.outer
        return frame.variables.get(name, UNBOUND)

    def store(self, name: str, value: Value) -> None:
        if name in self.code.co_freevars:
            raise Unreadable("nonlocal")
        if name in self.cells:
            self.cells[name] = join(self.cells[name], value)
        self.variables[name] = value
