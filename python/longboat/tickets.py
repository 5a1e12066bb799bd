"""Asynchronous pulls and pushes."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from typing import Any, Generic, TypeVar

from longboat._library import INTERRUPTED, check, library

__all__ = ["Ticket"]

Result = TypeVar("Result")

MAX_UNREPORTED = 1024


class PendingCall:
    """The library's ticket, with the arrays that it is using. It does not hold the fleet, which
    holds it."""

    def __init__(self, arrays: object, is_push: bool) -> None:
        self.handle = ctypes.c_void_p()
        self.arrays = arrays
        self.is_push = is_push
        self.is_reported = False

    # The module may be gone by then.
    def __del__(self, library: Any = library, ctypes: Any = ctypes) -> None:
        if self.handle and library.lb_ticket_is_done(self.handle):
            library.lb_wait(self.handle)
        elif self.handle:  # its fleet was dropped in an exit handler, where no finalizer runs
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.arrays))

    def is_done(self) -> bool:
        return bool(library.lb_ticket_is_done(self.handle))

    def wait(self) -> None:
        status = library.lb_ticket_await(self.handle)
        self.is_reported = status != INTERRUPTED
        check(status)


class Ticket(Generic[Result]):
    """A pull or a push in the background. It keeps its fleet open."""

    def __init__(self, call: PendingCall, result: Result, fleet: object) -> None:
        self._call = call
        self._result = result
        self._fleet = fleet

    def done(self) -> bool:
        """Whether `wait()` would return at once."""
        return self._call.is_done()

    def wait(self) -> Result:
        """Returns what was pulled, or raises what went wrong."""
        self._call.wait()
        return self._result


class PendingCalls:
    """Keeps a fleet's asynchronous calls until they are done, so that no failure is missed."""

    def __init__(self) -> None:
        self._calls: deque[PendingCall] = deque()
        self._failed: list[PendingCall] = []
        self._lock = threading.RLock()  # a signal handler may come in between

    def add(self, call: PendingCall) -> None:
        if call.handle:
            self._calls.append(call)
        self._drop_done()

    def ignore_pull_failures(self) -> None:
        """Their failures will not be raised."""
        for call in (*self._calls, *self._failed):
            call.is_reported |= not call.is_push

    def wait_all(self) -> None:
        """Waits for all, and raises the first failure that nobody has waited for."""
        for call in self._calls.copy():
            status = library.lb_ticket_await(call.handle)
            check(status if status == INTERRUPTED else 0)
        with self._lock:
            self._drop_done()
            unreported, self._failed = self._unreported(), []
        if unreported:
            unreported[0].wait()

    def _unreported(self) -> list[PendingCall]:
        return [call for call in self._failed if not call.is_reported]

    def _drop_done(self) -> None:
        with self._lock:
            while self._calls and (call := self._calls[0]).is_done():
                if self._calls and self._calls[0] is call:
                    self._calls.popleft()
                call.arrays = None
                if library.lb_ticket_await(call.handle):
                    self._failed = [*self._unreported(), call][:MAX_UNREPORTED]
