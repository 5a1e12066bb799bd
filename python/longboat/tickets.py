"""Pulls and pushes that go on in the background."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from typing import Any, Generic, TypeVar

from longboat._library import INTERRUPTED, check, library

__all__ = ["Ticket"]

Result = TypeVar("Result")

MOST_UNHEARD = 1024


class Ticket(Generic[Result]):
    """A pull or a push that has been ordered. It keeps the arrays that the library is using."""

    def __init__(self, result: Result, needs: object) -> None:
        self._handle = ctypes.c_void_p()
        self._result = result
        self._needs = needs
        self._was_heard = False

    def __del__(self, library: Any = library) -> None:  # the module may be gone by then
        if self._handle and library.lb_ticket_is_done(self._handle):
            library.lb_wait(self._handle)

    def done(self) -> bool:
        """Whether `wait()` would return at once."""
        return bool(library.lb_ticket_is_done(self._handle))

    def wait(self) -> Result:
        """Returns what was pulled, or raises what went wrong."""
        status = library.lb_ticket_await(self._handle)
        self._was_heard = status != INTERRUPTED
        check(status)
        return self._result


class OpenTickets:
    """Keeps a fleet's tickets until they are done, and lets no failure go unheard."""

    def __init__(self) -> None:
        self._tickets: deque[Ticket[Any]] = deque()
        self._failed: list[Ticket[Any]] = []
        self._lock = threading.RLock()  # a signal handler may come in between

    def add(self, ticket: Ticket[Any]) -> None:
        if ticket._handle:
            self._tickets.append(ticket)
        self._drop_done()

    def settle(self) -> None:
        """Waits for all, and raises the first failure that nobody has waited for."""
        for ticket in self._tickets.copy():
            status = library.lb_ticket_await(ticket._handle)
            check(status if status == INTERRUPTED else 0)
        with self._lock:
            self._drop_done()
            unheard, self._failed = self._unheard(), []
        if unheard:
            unheard[0].wait()

    def _unheard(self) -> list[Ticket[Any]]:
        return [ticket for ticket in self._failed if not ticket._was_heard]

    def _drop_done(self) -> None:
        with self._lock:
            while self._tickets and (ticket := self._tickets[0]).done():
                if self._tickets and self._tickets[0] is ticket:
                    self._tickets.popleft()
                ticket._needs = None
                if library.lb_ticket_await(ticket._handle):
                    self._failed = [*self._unheard(), ticket][:MOST_UNHEARD]
