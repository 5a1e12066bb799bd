"""What an import does to the process besides loading modules.

Each effect is recorded when it happens, undone at a takeover, and replayed when the script imports
the package. Variables, output and random generators have files of their own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys

from .native import LIBC, SIGACTION_BYTES, buffer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Effect = Callable[[], object]

SIGNALS = [n for n in range(1, 32) if n not in (_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGALRM)]


class NotReproducible(Exception):
    """Says why an import cannot be made to look as it does in a cold start."""


class SignalHandler:
    """Python's and C's view of a signal. Paddle installs its handlers from C."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.python = _signal.getsignal(number)
        self.action = buffer(SIGACTION_BYTES)
        self.known = LIBC.call("sigaction", number, None, self.action) == 0

    def same_as(self, other: SignalHandler) -> bool:
        return bool(self.python == other.python and self.action[:8] == other.action[:8])

    def replace(self, old: SignalHandler) -> None:
        if self.python != old.python and self.python is not None:
            _signal.signal(self.number, self.python)
        if self.known:
            LIBC.call("sigaction", self.number, self.action, None)


def bind(function: Callable[..., object], *arguments: object) -> Effect:
    return lambda: function(*arguments)


def root_logger() -> Any:
    return getattr(sys.modules.get("logging"), "root", None)


def configure_logging(root: Any, handlers: list[object], level: int) -> None:
    """As basicConfig does, this gives way to a script that came first."""
    if not root.handlers:
        root.handlers.extend(handlers)
        root.setLevel(level)


def extend_path(directories: list[str], first: bool) -> None:
    at = 0 if first else len(sys.path)
    sys.path[at:at] = [directory for directory in directories if directory not in sys.path]


class ProcessState:
    def __init__(self) -> None:
        self.handlers = [SignalHandler(number) for number in SIGNALS]
        self.mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
        self.path = list(sys.path)
        self.excepthook = sys.excepthook
        self.root = root_logger()
        self.log_handlers = list(self.root.handlers) if self.root else []

    def changes_since(self, old: ProcessState, logs: bool = False) -> list[Effect]:
        """With `logs` the script had set up logging first, which a lazy part must not prevent."""
        pairs = zip(self.handlers, old.handlers)
        effects = [bind(new.replace, was) for new, was in pairs if not new.same_as(was)]
        for how, signals in (
            (_signal.SIG_BLOCK, self.mask - old.mask),
            (_signal.SIG_UNBLOCK, old.mask - self.mask),
        ):
            if signals:
                effects.append(bind(_signal.pthread_sigmask, how, signals))
        if added := [directory for directory in self.path if directory not in old.path]:
            effects.append(bind(extend_path, added, self.path[0] in added))
        if self.excepthook is not old.excepthook:
            effects.append(bind(setattr, sys, "excepthook", self.excepthook))
        if self.log_handlers and not old.log_handlers and not logs:
            effects.append(bind(configure_logging, self.root, self.log_handlers, self.root.level))
        return effects

    def restore(self) -> None:
        now = ProcessState()
        for effect in self.changes_since(now):
            effect()
        sys.path[:] = self.path
        if now.log_handlers and not self.log_handlers:
            now.root.handlers.clear()
            now.root.setLevel("WARNING")
