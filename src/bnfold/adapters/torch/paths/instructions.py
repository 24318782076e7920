"""What each instruction of CPython 3.14 and 3.15 does to a frame. A step returns true if it ends the block."""

import builtins
import dis
import opcode
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from bnfold.adapters.torch.paths import objects
from bnfold.adapters.torch.paths.bytecode import Instruction
from bnfold.adapters.torch.paths.values import (
    NO_KEYWORDS,
    NONE,
    UNBOUND,
    UNKNOWN,
    Closure,
    Cursor,
    Items,
    Known,
)

if TYPE_CHECKING:
    from bnfold.adapters.torch.paths.frames import Frame

type Step = Callable[[Frame, Instruction], bool | None]
STEPS: dict[str, Step] = {}
_ABOVE_ITERATOR = [UNBOUND] * dis.stack_effect(dis.opmap["GET_ITER"], 0)
"""Python 3.15 keeps a loop's index on the stack, where `Cursor` holds its own."""


def step(names: str) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@step("NOP RESUME EXTENDED_ARG COPY_FREE_VARS MAKE_CELL NOT_TAKEN TO_BOOL DELETE_FAST DELETE_DEREF")
def _nothing(frame: Frame, instruction: Instruction) -> None:
    pass


@step("POP_TOP END_FOR POP_ITER POP_EXCEPT")
def _discard(frame: Frame, instruction: Instruction) -> None:
    frame.pop(-instruction.effect)


@step("RETURN_GENERATOR PUSH_EXC_INFO IMPORT_FROM WITH_EXCEPT_START")
def _push_unknown(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(UNKNOWN)


@step("IMPORT_NAME CHECK_EXC_MATCH BUILD_SET MATCH_CLASS")
def _consume(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.explorer.primitive(Known(instruction.name), frame.pop(1 - instruction.effect)))


@step("LOAD_SPECIAL")
def _enter(frame: Frame, instruction: Instruction) -> None:
    frame.explorer.lose(frame.stack.pop())
    frame.stack += [objects.CONTEXT, UNBOUND]


@step("PUSH_NULL")
def _push_filler(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(UNBOUND)


@step("COPY")
def _copy(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.stack[-instruction.number])


@step("SWAP")
def _swap(frame: Frame, instruction: Instruction) -> None:
    stack, other = frame.stack, -instruction.number
    stack[-1], stack[other] = stack[other], stack[-1]


@step("LOAD_CONST LOAD_SMALL_INT")
def _constant(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(Known(instruction.argument))


@step("LOAD_COMMON_CONSTANT")
def _common_constant(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(Known(opcode._common_constants[instruction.number]))  # type: ignore[attr-defined]


@step("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_DEREF")
def _load(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.load(instruction.argument))


@step("STORE_FAST STORE_DEREF")
def _store(frame: Frame, instruction: Instruction) -> None:
    frame.store(instruction.argument, frame.stack.pop())


@step("LOAD_FAST_LOAD_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST")
def _two_variables(frame: Frame, instruction: Instruction) -> None:
    for action, name in zip(instruction.name.split("_")[::2], instruction.argument, strict=True):
        if action == "LOAD":
            frame.stack.append(frame.load(name))
        else:
            frame.store(name, frame.stack.pop())


@step("LOAD_GLOBAL")
def _global(frame: Frame, instruction: Instruction) -> None:
    item = frame.namespace.get(instruction.argument, vars(builtins).get(instruction.argument))
    frame.stack += [UNBOUND] * (instruction.effect - 1) + [frame.explorer.shared(item)]


@step("LOAD_ATTR")
def _attribute(frame: Frame, instruction: Instruction) -> None:
    is_called = instruction.effect == 1
    frame.stack.append(objects.attribute(frame.explorer, frame.stack.pop(), instruction.argument, is_called))
    frame.stack += [UNBOUND] * is_called


@step("LOAD_SUPER_ATTR")
def _inherited(frame: Frame, instruction: Instruction) -> None:
    function, *arguments = frame.pop(3)
    parent = frame.explorer.call(function, Items(tuple(arguments)), NO_KEYWORDS)
    frame.stack += [objects.attribute(frame.explorer, parent, instruction.argument, True)]
    frame.stack += [UNBOUND] * (instruction.number & 1)


@step("STORE_ATTR DELETE_ATTR")
def _set_attribute(frame: Frame, instruction: Instruction) -> None:
    *stored, owner = frame.pop(-instruction.effect)
    frame.explorer.change(owner, Items(tuple(stored)), instruction.argument)


@step("STORE_SUBSCR STORE_SLICE DELETE_SUBSCR")
def _set_item(frame: Frame, instruction: Instruction) -> None:
    operands = list(frame.pop(-instruction.effect))
    owner = operands.pop(instruction.name != "DELETE_SUBSCR")
    frame.explorer.change(owner, Items(tuple(operands)))


@step("STORE_GLOBAL SET_ADD SET_UPDATE")
def _give_away(frame: Frame, instruction: Instruction) -> None:
    frame.explorer.lose(frame.stack.pop())
    if instruction.name != "STORE_GLOBAL":
        frame.stack[-instruction.number] = UNKNOWN


@step("BINARY_OP COMPARE_OP IS_OP CONTAINS_OP")
def _binary(frame: Frame, instruction: Instruction) -> None:
    symbol = {
        "BINARY_OP": instruction.text,
        "COMPARE_OP": instruction.argument,
        "IS_OP": "is not" if instruction.number else "is",
        "CONTAINS_OP": "not in" if instruction.number else "in",
    }[instruction.name]
    frame.stack.append(objects.operate(frame.explorer, symbol, frame.pop(2)))


@step("UNARY_NEGATIVE UNARY_INVERT UNARY_NOT")
def _unary(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(objects.operate(frame.explorer, instruction.name, frame.pop(1)))


@step("FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE BUILD_STRING BUILD_SLICE")
def _build(frame: Frame, instruction: Instruction) -> None:
    symbol = instruction.name.removeprefix("BUILD_").partition("_")[0]
    frame.stack.append(objects.operate(frame.explorer, symbol, frame.pop(1 - instruction.effect)))


@step("BINARY_SLICE")
def _slice(frame: Frame, instruction: Instruction) -> None:
    bounds = objects.operate(frame.explorer, "SLICE", frame.pop(2))
    frame.stack.append(objects.operate(frame.explorer, "[]", (frame.stack.pop(), bounds)))


@step("BUILD_TUPLE")
def _tuple(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(Items(frame.pop(instruction.number)))


@step("BUILD_LIST")
def _list(frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.explorer.allocate(Items(frame.pop(instruction.number))))


@step("BUILD_MAP")
def _dict(frame: Frame, instruction: Instruction) -> None:
    parts = frame.pop(1 - instruction.effect)
    frame.stack.append(frame.explorer.allocate(objects.mapping(frame.explorer, parts[::2], parts[1::2])))


@step("LIST_APPEND LIST_EXTEND MAP_ADD DICT_MERGE DICT_UPDATE")
def _grow(frame: Frame, instruction: Instruction) -> None:
    """These only fill a literal or a comprehension, which nothing else can see yet."""
    explorer, added = frame.explorer, frame.pop(-instruction.effect)
    if instruction.name == "LIST_APPEND":
        more = Items(added)
    elif instruction.name == "LIST_EXTEND":
        more = objects.items_of(explorer, added[0])
    elif instruction.name == "MAP_ADD":
        more = objects.mapping(explorer, added[:1], added[1:])
    else:
        more = objects.keywords_of(explorer, added[0])
    literal = frame.stack[-instruction.number]
    if isinstance(literal, Items):
        frame.stack[-instruction.number] = objects.concatenate(literal, more)
    else:
        explorer.lose(more)


@step("CALL_INTRINSIC_1")
def _freeze(frame: Frame, instruction: Instruction) -> None:
    value = frame.stack.pop()
    if instruction.text == "INTRINSIC_LIST_TO_TUPLE":
        frame.stack.append(replace(objects.items_of(frame.explorer, value), origins=frozenset()))
    else:
        frame.stack.append(frame.explorer.primitive(Known(instruction.text), (value,)))


@step("UNPACK_SEQUENCE UNPACK_EX")
def _unpack(frame: Frame, instruction: Instruction) -> None:
    count, value = instruction.effect + 1, frame.stack.pop()
    if instruction.name == "UNPACK_SEQUENCE":
        frame.stack += reversed(objects.unpack(frame.explorer, value, count))
    else:
        frame.explorer.lose(value)
        frame.stack += [UNKNOWN] * count


@step("GET_ITER")
def _iterate(frame: Frame, instruction: Instruction) -> bool:
    value = frame.stack.pop()
    choices = objects.choices(value) if frame.instructions[frame.index + 1].name == "FOR_ITER" else (value,)
    if len(choices) == 1:
        frame.stack += [Cursor(objects.items_of(frame.explorer, value)), *_ABOVE_ITERATOR]
        return False
    frame.explorer.irregular()
    for position, choice in enumerate(choices):
        cursor = Cursor(objects.items_of(frame.explorer, choice), 0, frame.index + 1, position)
        frame.go(frame.index + 1, [*frame.stack, cursor, *_ABOVE_ITERATOR])
    return True


@step("FOR_ITER")
def _next(frame: Frame, instruction: Instruction) -> bool:
    cursor, *above = frame.pop(1 + len(_ABOVE_ITERATOR))
    if not isinstance(cursor, Cursor):
        cursor = Cursor(objects.items_of(frame.explorer, cursor))
    items, position = cursor.items, cursor.position
    if position < len(items.values):
        frame.stack += [Cursor(items, position + 1, frame.index, cursor.choice), *above, items.values[position]]
        return False
    frame.go(instruction.target, [*frame.stack, UNKNOWN, *above, UNKNOWN])
    if items.rest is None:
        return True
    frame.stack += [Cursor(items, len(items.values) + 1, frame.index, cursor.choice), *above, items.rest]
    return False


@step("JUMP JUMP_NO_INTERRUPT")
def _jump(frame: Frame, instruction: Instruction) -> bool:
    frame.go(instruction.target)
    return True


@step("POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE")
def _branch(frame: Frame, instruction: Instruction) -> bool:
    tested = frame.stack.pop()
    if instruction.name.endswith("NONE"):
        tested = objects.operate(frame.explorer, "is", (tested, NONE))
    truth = objects.truth(frame.explorer, tested)
    jumps_if = "FALSE" not in instruction.name and "NOT" not in instruction.name
    if truth in (jumps_if, None):
        frame.go(instruction.target)
    return truth == jumps_if


@step("RETURN_VALUE")
def _return(frame: Frame, instruction: Instruction) -> bool:
    frame.finish(frame.stack.pop())
    return True


@step("RAISE_VARARGS RERAISE")
def _raise(frame: Frame, instruction: Instruction) -> bool:
    return True


@step("YIELD_VALUE")
def _yield(frame: Frame, instruction: Instruction) -> None:
    """A generator is run when it is made, and stands for the tuple of what it yields."""
    yielded = objects.items_of(frame.explorer, frame.variables[".yielded"])
    frame.variables[".yielded"] = objects.concatenate(yielded, Items(frame.pop(1)))
    frame.stack.append(NONE)


@step("MAKE_FUNCTION")
def _function(frame: Frame, instruction: Instruction) -> None:
    code = frame.stack.pop()
    assert isinstance(code, Known)
    frame.stack.append(Closure(code.item, frame))


@step("SET_FUNCTION_ATTRIBUTE")
def _function_part(frame: Frame, instruction: Instruction) -> None:
    part, function = frame.pop(2)
    assert isinstance(function, Closure)
    if instruction.text == "defaults":
        function = replace(function, defaults=objects.items_of(frame.explorer, part).values)
    elif instruction.text == "kwdefaults":
        function = replace(function, keyword_defaults=objects.keywords_of(frame.explorer, part))
    frame.stack.append(function)


@step("CALL CALL_KW")
def _call(frame: Frame, instruction: Instruction) -> bool:
    names = frame.stack.pop().item if instruction.name == "CALL_KW" else ()  # type: ignore[union-attr]
    arguments = frame.pop(instruction.number)
    split = len(arguments) - len(names)
    return _invoke(frame, Items(arguments[:split]), Items(arguments[split:], keys=names))


@step("CALL_FUNCTION_EX")
def _call_with_stars(frame: Frame, instruction: Instruction) -> bool:
    positional, named = frame.pop(2)
    keywords = NO_KEYWORDS if named is UNBOUND else objects.keywords_of(frame.explorer, named)
    return _invoke(frame, objects.items_of(frame.explorer, positional), keywords)


def _invoke(frame: Frame, arguments: Items, keywords: Items) -> bool:
    # Below the arguments lie the callee and either one more argument or a filler.
    callee, *first = [value for value in frame.pop(2) if value is not UNBOUND] or [UNKNOWN]
    result = frame.explorer.call(callee, Items((*first, *arguments.values), arguments.rest), keywords)
    frame.stack.append(result)
    return result is UNBOUND
