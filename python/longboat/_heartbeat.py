"""Heartbeats and sections. This loads no NumPy, and without a launcher no library."""

from __future__ import annotations

import contextlib
import os
import sys
from datetime import timedelta
from functools import lru_cache, wraps
from itertools import count
from operator import index
from types import CodeType, FrameType
from typing import Any, Callable, SupportsIndex, TypeVar, cast

from longboat._location import library_path

Function = TypeVar("Function", bound=Callable[..., Any])


@lru_cache(maxsize=None)
def _library() -> Any:
    """None without a launcher."""
    if not os.environ.get("LONGBOAT_HEARTBEAT"):
        return None
    try:
        from ctypes import PyDLL, c_bool, c_char_p, c_double, c_int64, c_uint64

        # PyDLL keeps the GIL, which a busy thread could take for milliseconds.
        library = PyDLL(library_path())
        library.lb_heartbeat.argtypes = [c_int64]
        library.lb_section_begin.argtypes = [c_char_p, c_double, c_bool]
        library.lb_section_begin.restype = c_uint64
        library.lb_section_end.argtypes = [c_uint64]
        for function in (
            library.lb_heartbeat,
            library.lb_expect_heartbeats,
            library.lb_heartbeats_are_unnumbered,
            library.lb_section_end,
        ):
            function.restype = None
    except (ImportError, OSError, AttributeError) as error:
        with contextlib.suppress(OSError, ValueError):
            print(f"longboat: this worker can send no heartbeats: {error}", file=sys.stderr)
        return None
    return library


def _do_nothing(step: int) -> None:
    pass


def _first_beat(step: int) -> None:
    global _beat
    _beat = _library().lb_heartbeat if _library() else _do_nothing
    _beat(step)


_beat: Callable[[int], None] = _first_beat
_steps = count(1)


def heartbeat(step: SupportsIndex | None = None) -> None:
    """Tells the launcher that this rank has reached `step`, by default the one after the last.

    Call it in each step, best after loading the batch: once a collective has lined the ranks up,
    none looks late. It never blocks, and does nothing without a launcher.
    """
    global _steps
    if step is None:
        number = next(_steps)
        if number == 1 and _library():
            _library().lb_heartbeats_are_unnumbered()
    else:
        number = index(step)
        _steps = count(number + 1)
    _beat(number)


def section(name: str, timeout: float | timedelta | None = None, saving: bool = False) -> _Section:
    """Marks a phase of this rank, in a `with` statement or as a decorator.

    `longboat status` and the reports show its name. With a `timeout`, the job is hung once the rank
    has spent that many seconds here with no heartbeat and no inner section, and --hang-timeout does
    not apply meanwhile. With `saving`, a signal that stops the job waits for the section's end,
    within --shutdown-timeout. It does nothing without a launcher.
    """
    if not isinstance(name, str):
        raise TypeError(f"a section's name must be a str, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{name!r} cannot be a section's name")
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout is not None and not hasattr(timeout, "__float__"):
        raise TypeError(f"a section's timeout must be a number of seconds, not {timeout!r}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"a section's timeout must be above 0, or None, not {timeout!r}")
    return _Section(name.encode(errors="replace"), float(timeout or 0), bool(saving))


class _Section:
    def __init__(self, name: bytes, timeout: float, saving: bool) -> None:
        self._arguments = (name, timeout, saving)
        self._numbers: list[int] = []

    def __enter__(self) -> None:
        library = _library()
        self._numbers.append(library.lb_section_begin(*self._arguments) if library else 0)

    def __exit__(self, *_: object) -> None:
        if number := self._numbers.pop():
            _library().lb_section_end(number)

    def __call__(self, function: Function) -> Function:
        """The body of a coroutine or a generator runs only after the call has returned."""
        import inspect

        def plain(*args: Any, **keywords: Any) -> Any:
            with _Section(*self._arguments):
                return function(*args, **keywords)

        async def coroutine(*args: Any, **keywords: Any) -> Any:
            with _Section(*self._arguments):
                return await function(*args, **keywords)

        def generator(*args: Any, **keywords: Any) -> Any:
            with _Section(*self._arguments):
                return (yield from function(*args, **keywords))

        if inspect.isasyncgenfunction(function):
            raise TypeError("a section cannot decorate an async generator; use `with` inside it")
        wrapper: Any = generator if inspect.isgeneratorfunction(function) else plain
        wrapper = coroutine if inspect.iscoroutinefunction(function) else wrapper
        return cast(Function, wraps(function)(wrapper))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*inner)


def expect_heartbeats_of_importer() -> None:
    """Tells the launcher if the code that is importing this package refers to `heartbeat`."""
    callers: list[CodeType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            callers.append(frame.f_code)
        frame = frame.f_back
    importer = next((code for code in callers if "importlib" not in code.co_filename), None)
    if not importer or "heartbeat" not in _names_in(importer):
        return
    # A standby has no file for heartbeats yet, and drops a package that asks for it.
    if any("_longboat_standby" in code.co_filename for code in callers):
        return
    if "LONGBOAT_JOB" in os.environ and _library():
        _library().lb_expect_heartbeats()
