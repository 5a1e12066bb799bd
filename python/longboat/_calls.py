"""Where in its loops a script is, as its frames show."""

from __future__ import annotations

import dis
import functools
import inspect
from numbers import Integral
from types import CodeType, FrameType, TracebackType
from typing import Dict, Iterator, Tuple

# The instruction that each frame of a stack was at.
Origin = Dict[Tuple[int, CodeType], int]
# A `for` statement, by the offset of its FOR_ITER.
Loop = Tuple[CodeType, int]


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, offset: int, since: int) -> dict[Loop, str]:
    """Of the `for` statements that are around `offset` and not around `since`, outermost first."""
    instructions = _instructions(code)
    names = {}
    for index, each in enumerate(instructions):
        body = range(each.offset, each.argval) if each.opname == "FOR_ITER" else ()
        if offset in body and since not in body:
            store = next(x for x in instructions[index:] if x.opname.startswith("STORE_"))
            names[code, each.offset] = _variables(store)[0]
    return names


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _uses(instructions: list[dis.Instruction], index: int) -> list[int]:
    """The instructions that follow the value of this one, or the variable that it is stored in."""
    following = instructions[index + 1]
    if not following.opname.startswith("STORE_"):
        return [index + 1]
    name = _variables(following)[0]
    return [
        place + 1
        for place, each in enumerate(instructions)
        if "LOAD_" in each.opname
        and "CONST" not in each.opname
        and _variables(each)[-1:] == (name,)
    ]


def _index_of(frame: FrameType) -> int:
    return sum(each.offset <= frame.f_lasti for each in _instructions(frame.f_code)) - 1


def _end_of_expression(instructions: list[dis.Instruction], index: int) -> int:
    ends = ("FOR_ITER", "FORMAT_", "STORE_", "POP_", "RETURN_")
    places = range(index, len(instructions))
    return next((each for each in places if instructions[each].opname.startswith(ends)), -1)


@functools.lru_cache(maxsize=64)
def _repeated(code: CodeType) -> list[range]:
    """The offsets of each loop's body."""
    instructions, bodies = _instructions(code), []
    for jump in instructions:
        if "JUMP" in jump.opname and (start := jump.argval) < jump.offset:
            # Some versions of Python jump back to a `while` statement's test, and others repeat it.
            end = _end_of_expression(instructions, sum(x.offset < start for x in instructions))
            test = instructions[end]
            if test.opname.startswith("POP_JUMP") and test.offset < jump.offset < test.argval:
                start = instructions[end + 1].offset
            bodies.append(range(start, jump.offset))
    return bodies


def is_in_loop(caller: FrameType, origin: Origin) -> bool:
    """In a `for` or `while` statement that the script began after `origin`."""
    return any(
        frame.f_lasti in body and since not in body
        for frame, since in _stack_since(caller, origin)
        for body in _repeated(frame.f_code)
    )


def begins_loop(reader: FrameType) -> bool:
    """Whether the frame is in the head of a `for` or `while` statement."""
    instructions = _instructions(reader.f_code)
    end = _end_of_expression(instructions, _index_of(reader))
    if instructions[end].opname.startswith("POP_JUMP"):
        return any(each.start == instructions[end + 1].offset for each in _repeated(reader.f_code))
    return instructions[end].opname == "FOR_ITER"


def loops_over_difference(reader: FrameType) -> set[Loop | None]:
    """The loops like `for _ in range(total - x)`, where x is what the frame is reading.

    None stands for any other use of such a difference, but for one in an f-string."""
    instructions = _instructions(reader.f_code)
    differences = [
        index
        for index in _uses(instructions, _index_of(reader))
        if "SUBTRACT" in instructions[index].opname or instructions[index].argrepr in ("-", "-=")
    ]
    found: set[Loop | None] = set()
    for use in (each for index in differences for each in _uses(instructions, index)):
        end = instructions[_end_of_expression(instructions, use)]
        if end.opname == "FOR_ITER":
            found.add((reader.f_code, end.offset))
        elif not end.opname.startswith("FORMAT_"):
            found.add(None)
    return found


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _stack_since(caller: FrameType, origin: Origin) -> Iterator[tuple[FrameType, int]]:
    """The frames that have moved since `origin`, each with its instruction then, or -1."""
    for frame in _stack(caller):
        since = origin.get((id(frame), frame.f_code), -1)
        yield frame, since
        if since >= 0:
            break


def place_of(caller: FrameType, origin: Origin) -> str:
    return "".join(f"{x.f_code.co_name}:{x.f_lineno} " for x, _ in _stack_since(caller, origin))


def origin_of(frame: FrameType) -> Origin:
    return {(id(each), each.f_code): each.f_lasti for each in _stack(frame)}


def consumer_of(generator: FrameType) -> FrameType:
    """The frame that has asked this generator for an item, perhaps through others."""
    frames = (x for x in _stack(generator) if not x.f_code.co_flags & inspect.CO_GENERATOR)
    return next(frames, generator)


def is_in_for_statement(generator: FrameType) -> bool:
    """Whether a `for` statement has asked this generator for an item, rather than next()."""
    frame = consumer_of(generator)
    # Before Python 3.11, a frame may show the instruction that leads up to it.
    return _instructions(frame.f_code)[_index_of(frame)].opname in ("FOR_ITER", "GET_ITER")


def was_raised_in_loop(trace: TracebackType | None, code: CodeType) -> bool:
    while trace:
        if trace.tb_frame.f_code is code and any(trace.tb_lasti in x for x in _repeated(code)):
            return True
        trace = trace.tb_next
    return False


class Call:
    """Where the script calls from, and how far the loops have come that it began after `origin`."""

    def __init__(self, caller: FrameType, origin: Origin) -> None:
        self.place = place_of(caller, origin)
        self.counters: list[int] = []
        self.loops: set[Loop] = set()
        for frame, since in _stack_since(caller, origin):
            names = _loop_variables(frame.f_code, frame.f_lasti, since)
            self.loops.update(names)
            values = [frame.f_locals.get(x, frame.f_globals.get(x)) for x in names.values()]
            self.counters[:0] = [int(each) for each in values if isinstance(each, Integral)]
