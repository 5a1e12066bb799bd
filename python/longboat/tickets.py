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


class Order:
    """The library's ticket, with the arrays that it is using. It does not hold the fleet, which
    holds it."""

    def __init__(self, needs: object, is_push: bool) -> None:
        self.handle = ctypes.c_void_p()
        self.needs = needs
        self.is_push = is_push
        self.was_heard = False

    # The module may be gone by then.
    def __del__(self, library: Any = library, ctypes: Any = ctypes) -> None:
        if self.handle and library.lb_ticket_is_done(self.handle):
            library.lb_wait(self.handle)
        elif self.handle:  # its fleet was dropped in an exit handler, where no finalizer runs
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.needs))

    def is_done(self) -> bool:
        return bool(library.lb_ticket_is_done(self.handle))

    def wait(self) -> None:
        status = library.lb_ticket_await(self.handle)
        self.was_heard = status != INTERRUPTED
        check(status)


class Ticket(Generic[Result]):
    """A pull or a push that has been ordered. It keeps its fleet open."""

    def __init__(self, order: Order, result: Result, fleet: object) -> None:
        self._order = order
        self._result = result
        self._fleet = fleet

    def done(self) -> bool:
        """Whether `wait()` would return at once."""
        return self._order.is_done()

    def wait(self) -> Result:
        """Returns what was pulled, or raises what went wrong."""
        self._order.wait()
        return self._result


class OpenTickets:
    """Keeps a fleet's orders until they are done, and lets no failure go unheard."""

    def __init__(self) -> None:
        self._orders: deque[Order] = deque()
        self._failed: list[Order] = []
        self._lock = threading.RLock()  # a signal handler may come in between

    def add(self, order: Order) -> None:
        if order.handle:
            self._orders.append(order)
        self._drop_done()

    def forget_pulls(self) -> None:
        """Their failures will not be raised."""
        for order in (*self._orders, *self._failed):
            order.was_heard |= not order.is_push

    def settle(self) -> None:
        """Waits for all, and raises the first failure that nobody has waited for."""
        for order in self._orders.copy():
            status = library.lb_ticket_await(order.handle)
            check(status if status == INTERRUPTED else 0)
        with self._lock:
            self._drop_done()
            unheard, self._failed = self._unheard(), []
        if unheard:
            unheard[0].wait()

    def _unheard(self) -> list[Order]:
        return [order for order in self._failed if not order.was_heard]

    def _drop_done(self) -> None:
        with self._lock:
            while self._orders and (order := self._orders[0]).is_done():
                if self._orders and self._orders[0] is order:
                    self._orders.popleft()
                order.needs = None
                if library.lb_ticket_await(order.handle):
                    self._failed = [*self._unheard(), order][:MOST_UNHEARD]
