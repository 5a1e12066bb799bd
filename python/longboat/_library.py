"""liblongboat through ctypes, which releases the GIL for each call."""

from __future__ import annotations

import atexit
import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Generator

from longboat._location import library_path

ALL_TABLES = -1
SAVE_INCREMENTAL = 1 << 8
SAVE_EXPORT = 1 << 9
INTERRUPTED = 4
KINDS = ("sparse", "ctr", "dense")
MODES = ("async", "half_async", "sync", "geo")


class FleetError(RuntimeError):
    """Something that the parameter server could not do."""


class InvalidRequest(FleetError, ValueError):
    """Wrong arguments or a wrong configuration."""


class TableFull(FleetError):
    """A table is at its memory limit. The rows that it has can still be used."""


class FleetTimeout(FleetError, TimeoutError):
    """A server or another worker did not respond in time."""


class TableInfo(ctypes.Structure):
    _fields_ = (
        ("id", c_int),
        ("kind", c_int),
        ("pull_width", c_size_t),
        ("push_width", c_size_t),
        ("reserved", c_uint64 * 8),
    )


class DenseValues(ctypes.Structure):
    _fields_ = (("table", c_int), ("values", c_void_p), ("size", c_size_t))


class Statistics(ctypes.Structure):
    NAMES = ("rows", "embedx_rows", "bytes", "evicted")
    _fields_ = (*((name, c_uint64) for name in NAMES), ("reserved", c_uint64 * 12))


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    handle, new_handle = c_void_p, POINTER(c_void_p)
    on_rows = [handle, c_int, c_void_p, c_size_t, c_void_p]
    on_elements = [handle, c_int, c_void_p, c_size_t]
    on_save = [handle, c_char_p, c_int, c_int, c_int, c_char_p]
    signatures: dict[str, list[Any]] = {
        "fleet_open": [new_handle],
        "fleet_connect": [new_handle, c_char_p, c_char_p],
        "fleet_close is_server worker_index worker_num server_index server_num": [handle],
        "barrier_worker barrier_all stop leave step finish_steps table_count": [handle],
        "ticket_is_done ticket_await wait mode mark_unfinished mark_interrupted": [handle],
        "on_wait": [c_void_p, c_void_p],
        "shrink_dense": [handle, c_int, c_double, c_size_t, c_size_t, c_size_t, c_size_t],
        "init_pserver init_worker": [handle, c_char_p],
        "init_pserver_model": [handle, POINTER(DenseValues), c_size_t],
        "table_id set_step_threads shrink clear": [handle, c_int],
        "describe_table": [handle, c_int, POINTER(TableInfo)],
        "table_statistics": [handle, c_int, POINTER(Statistics)],
        "pull peek push": on_rows,
        "pull_async peek_async push_async": [*on_rows, new_handle],
        "dense_pull dense_push dense_set": on_elements,
        "dense_pull_async dense_push_async": [*on_elements, new_handle],
        "save_with_metadata": on_save,
        "save_together_with_metadata": on_save,
        "resumed": [handle, POINTER(c_char_p), POINTER(c_char_p)],
        "load": [handle, c_char_p, c_int, c_int],
        "config_open": [new_handle, c_char_p],
        "config_close config_runner free": [handle],
        "config_phase": [handle, c_int],
        "config_json": [handle, c_char_p],
        "config_text config_integer config_number config_boolean": [handle, c_char_p, c_void_p],
        "config_files": [handle, c_char_p, c_void_p],
        "list_files": [c_char_p, c_int, c_int, c_void_p],
    }
    for names, arguments in signatures.items():
        for name in names.split():
            getattr(library, f"lb_{name}").argtypes = arguments
    library.lb_last_error.restype = library.lb_version.restype = c_char_p
    for name in ("config_runner", "config_phase", "config_json"):
        getattr(library, f"lb_{name}").restype = c_void_p
    return library


_interruptions: list[BaseException] = []


def _run_signal_handlers() -> Generator[int, object, None]:
    """Python runs pending handlers as soon as it is entered, and ctypes would swallow what they
    raise there. A generator is entered within its `try`."""
    should_stop = 0
    while True:
        try:
            while True:
                yield should_stop
                should_stop = 0
        except GeneratorExit:
            return
        except BaseException as error:
            _interruptions.append(error)
            should_stop = 1


def error_for(status: int) -> BaseException:
    if status == INTERRUPTED and _interruptions:
        return _interruptions.pop()
    kind = {1: InvalidRequest, 2: FleetTimeout, 5: TableFull}.get(status, FleetError)
    return kind(library.lb_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        raise error_for(status)


library = _load()
_handlers = _run_signal_handlers()
next(_handlers)
_on_wait = ctypes.CFUNCTYPE(c_int, c_void_p)(_handlers.send)
library.lb_on_wait(_on_wait, None)
atexit.register(library.lb_on_wait, None, None)
