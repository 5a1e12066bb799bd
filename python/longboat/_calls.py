"""Where in its loops a script is, as its frames show."""

from __future__ import annotations

import dis
import functools
import inspect
from numbers import Integral
from types import CodeType, FrameType
from typing import Dict, Iterator, Tuple

# The instruction that each frame of a stack was at.
Origin = Dict[Tuple[int, CodeType], int]


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, offset: int, since: int) -> list[str]:
    """Of the `for` statements that are around `offset` and not around `since`, outermost first."""
    instructions = _instructions(code)
    names = []
    for index, each in enumerate(instructions):
        body = range(each.offset, each.argval) if each.opname == "FOR_ITER" else ()
        if offset in body and since not in body:
            store = next(x for x in instructions[index:] if x.opname.startswith("STORE_"))
            names.append(store.argval if isinstance(store.argval, str) else store.argval[0])
    return names


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def origin_of(frame: FrameType) -> Origin:
    return {(id(each), each.f_code): each.f_lasti for each in _stack(frame)}


def is_in_for_statement(generator: FrameType) -> bool:
    """Whether a `for` statement has asked this generator for an item, rather than next()."""
    for frame in _stack(generator):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            # Before Python 3.11, a frame may show the instruction that leads up to it.
            done = [each for each in _instructions(frame.f_code) if each.offset <= frame.f_lasti]
            return done[-1].opname in ("FOR_ITER", "GET_ITER")
    return False


class Call:
    """Where the script calls from, and how far the loops have come that it began after `origin`."""

    def __init__(self, caller: FrameType, origin: Origin) -> None:
        self.place = ""
        self.counters: list[int] = []
        for frame in _stack(caller):
            since = origin.get((id(frame), frame.f_code), -1)
            self.place += f"{frame.f_code.co_name}:{frame.f_lineno} "
            names = _loop_variables(frame.f_code, frame.f_lasti, since)
            values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
            self.counters[:0] = [int(each) for each in values if isinstance(each, Integral)]
            if since >= 0:
                break
