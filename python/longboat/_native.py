"""Owns the C library's lb_fleet, and stops it if the script does not."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import traceback
import warnings
import weakref
from typing import Any, Callable, ClassVar, Mapping

from longboat._library import FleetError, check, library
from longboat.tickets import PendingCalls


def _finish(
    handle: ctypes.c_void_p, tickets: PendingCalls, finish: Callable[[ctypes.c_void_p], int]
) -> None:
    try:
        tickets.wait_all()
    except FleetError:
        check(finish(handle))  # a lost last save would be the worse failure
        raise
    check(finish(handle))


def _leave_and_close(handle: ctypes.c_void_p, tickets: PendingCalls, process: int) -> None:
    if process != os.getpid():
        return
    tickets.ignore_pull_failures()  # nobody can want their rows now
    # With no caller but weakref's, the interpreter is on its way out with a status not known yet.
    if sys.exc_info()[0] is not None or len(traceback.extract_stack(limit=3)) < 3:
        library.lb_mark_unfinished(handle)
    try:
        _finish(handle, tickets, library.lb_leave)
    except BaseException as error:  # Ctrl-C too, since nothing can be raised from here
        library.lb_fail_at_exit()
        warnings.warn(f"a Fleet that was dropped has failed: {error!r}", stacklevel=1)
    finally:
        library.lb_fleet_close(handle)


class Native:
    of_job: ClassVar[Native | None] = None
    all: ClassVar[weakref.WeakSet[Native]] = weakref.WeakSet()

    def __init__(self, servers: str | None = None, token: str | None = None) -> None:
        self.handle = ctypes.c_void_p()
        self.tickets = PendingCalls()
        self.process = os.getpid()
        self.checkpoint_dir: str | None = None
        if servers is None:
            check(library.lb_fleet_open(self.handle))
        else:
            check(library.lb_fleet_connect(self.handle, servers.encode(), token and token.encode()))
        # The library handles the exit, since only it learns the status.
        finalizer = weakref.finalize(
            self, _leave_and_close, self.handle, self.tickets, self.process
        )
        finalizer.atexit = False
        self.all.add(self)

    @classmethod
    def shared(cls) -> Native:
        """A process has one role in its job, however many Fleets it makes."""
        if not (os.environ.get("TRAINING_ROLE") and os.environ.get("PADDLE_PSERVERS_IP_PORT_LIST")):
            return cls()
        if cls.of_job is None:
            cls.of_job = cls()
        return cls.of_job

    def stop(self, is_unfinished: bool) -> None:
        if isinstance(sys.exc_info()[1], KeyboardInterrupt):
            library.lb_mark_interrupted(self.handle)
        elif is_unfinished:
            library.lb_mark_unfinished(self.handle)
        _finish(self.handle, self.tickets, library.lb_stop)

    def take_over_checkpoints(self, opt_info: Mapping[str, Any]) -> None:
        """A notebook's cell may be run again, and the last run's fleet would save over this one."""
        root, directory = opt_info.get("root") or ".", opt_info.get("checkpoint_dir")
        if not (isinstance(root, (str, os.PathLike)) and isinstance(directory, (str, os.PathLike))):
            return
        self.checkpoint_dir = os.path.realpath(os.path.join(root, directory))
        for other in list(self.all):
            if other is not self and other.checkpoint_dir == self.checkpoint_dir:
                other.stop(is_unfinished=True)


def _is_helper_process() -> bool:
    """Such a child imports the script again, and with it any Fleet that the script makes."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


@atexit.register
def _before_exit() -> None:
    for native in list(Native.all):
        # Its arrays must outlast the interpreter, if a ticket is still open.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
        if native.process != os.getpid() or (
            hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        ):
            continue
        if _is_helper_process() and not library.lb_table_count(native.handle):
            library.lb_fleet_close(native.handle)
        try:
            native.tickets.wait_all()
        except FleetError:
            traceback.print_exc()
            library.lb_fail_at_exit()  # what is raised here would not change the status
