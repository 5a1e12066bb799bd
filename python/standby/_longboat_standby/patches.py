"""Fixes for particular packages, none of which a script can observe."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from .effects import SignalHandler
from .native import LIBC, SIGACTION_BYTES, Library, buffer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

POINTER_BYTES = 8


def reset_paddle_logger(hapi: Any) -> None:
    """Only rank 0's has a handler."""
    hapi.logger.logging.getLogger("hapi").handlers.clear()
    hapi.logger.setup_logger()


def reset_lightning_rank(rank_zero: Any) -> None:
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


# Modules that read a rank when they are imported: the variables, and how to give them a new rank.
RANK_PATCHES: dict[str, tuple[Container[bytes], Callable[[Any], None]]] = {
    "paddle.hapi": ({b"PADDLE_TRAINER_ID"}, reset_paddle_logger),
    "lightning.fabric.utilities.rank_zero": ({b"RANK"}, reset_lightning_rank),
    "lightning_fabric.utilities.rank_zero": ({b"RANK"}, reset_lightning_rank),
}


def handler_of(number: int) -> bytes:
    action = buffer(SIGACTION_BYTES)
    LIBC.call("sigaction", number, None, action)
    return action[:POINTER_BYTES]


def skip_sigterm_backtrace() -> None:
    """Paddle takes SIGTERM for a crash, and looks up symbols for 100 ms before it dies of it."""
    if callable(_signal.getsignal(_signal.SIGTERM)):  # all of Python's are one function to C
        return
    handler = handler_of(_signal.SIGTERM)
    if any(handler[1:]) and handler == handler_of(_signal.SIGILL):
        LIBC.call("signal", _signal.SIGTERM, None)


def restore_fault_handler() -> None:
    """Paddle has replaced it. Enabled again, it passes a signal on to Paddle's after its dump.

    Without standbys, python/startup does this while Paddle is imported. Here it must come after
    skip_sigterm_backtrace(), which recognises Paddle's handler by its being on SIGILL too.
    """
    import faulthandler

    if faulthandler.is_enabled():
        fatal = (_signal.SIGSEGV, _signal.SIGFPE, _signal.SIGABRT, _signal.SIGBUS, _signal.SIGILL)
        handlers = [SignalHandler(number) for number in fatal]
        faulthandler.disable()
        for handler in handlers:
            handler.replace(handler)
        faulthandler.enable(2)


def load_blas() -> None:
    """Paddle opens it for the first product of matrices."""
    origin = getattr(sys.modules.get("paddle"), "__file__", None)
    if origin:
        Library(os.path.join(os.path.dirname(origin), "libs", "libmklml_intel.so"), load=True)
