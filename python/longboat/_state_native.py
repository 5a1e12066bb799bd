"""The functions of longboat/state.h, through ctypes."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Callable, NamedTuple

from longboat._library import INTERRUPTED, error_for, library

REPLICATED, SHARDED, ANY_RANK, BACKGROUND, FINITE, MODEL, CUDA = (1 << bit for bit in range(7))
MAX_DIMS = 8
INVALID = 1

# lb_tensor. Packing it is several times faster than filling in a ctypes.Structure.
TENSOR = struct.Struct(f"PPPii{3 * MAX_DIMS}q")


class StateError(RuntimeError):
    """Training state that could not be kept or restored."""


class InvalidState(StateError, ValueError):
    """Wrong arguments, or saved state that does not fit the script's objects."""


class _Options(ctypes.Structure):
    _fields_ = (
        ("every", c_int),
        ("keep", c_int),
        ("save_interval", c_double),
        ("rank", c_int),
        ("world_size", c_int),
        ("reserved", c_uint64 * 8),
    )


class _Saved(ctypes.Structure):
    _fields_ = (
        ("step", c_int64),
        ("world_size", c_int),
        ("metadata", c_char_p),
        ("tensors", c_void_p),
        ("tensor_count", c_size_t),
    )


class Layout(NamedTuple):
    """A tensor's type, and its shape over all ranks."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}"


class Saved(NamedTuple):
    step: int
    world_size: int
    metadata: bytes
    layouts: dict[str, Layout]


_Check = ctypes.CFUNCTYPE(c_int, c_void_p)


def _declare() -> None:
    signatures: dict[str, list[Any]] = {
        "open": [POINTER(c_void_p), c_char_p, POINTER(_Options)],
        "step commit wait keep save free": [c_void_p],
        "set_tensors read": [c_void_p, c_char_p, c_size_t],
        "set_metadata": [c_void_p, c_char_p],
        "set_stream": [c_void_p, c_void_p],
        "set_check": [c_void_p, _Check, c_void_p],
        "is_due restore_end": [c_void_p, POINTER(c_int)],
        "set_in_loop": [c_void_p, c_int],
        "set_step": [c_void_p, c_int64],
        "restore_begin": [c_void_p, POINTER(POINTER(_Saved))],
    }
    for names, arguments in signatures.items():
        for name in names.split():
            getattr(library, f"lb_state_{name}").argtypes = arguments
    library.lb_state_step.restype = c_int64
    library.lb_state_set_in_loop.restype = None
    library.lb_state_set_stream.restype = library.lb_state_set_check.restype = None


def _check(status: int) -> None:
    if status == INTERRUPTED:
        raise error_for(status)
    if status:
        kind = InvalidState if status == INVALID else StateError
        raise kind(library.lb_last_error().decode(errors="replace"))


def _layouts(saved: _Saved) -> dict[str, Layout]:
    table = ctypes.string_at(saved.tensors or 0, saved.tensor_count * TENSOR.size)
    layouts = {}
    texts: Any = (c_char_p * (len(table) // ctypes.sizeof(c_char_p))).from_buffer_copy(table)
    step = TENSOR.size // ctypes.sizeof(c_char_p)
    for name, dtype, row in zip(texts[::step], texts[1::step], TENSOR.iter_unpack(table)):
        flags, dims, first = row[3], row[4], 5
        first += MAX_DIMS if flags & SHARDED else 0
        layouts[name.decode()] = Layout(dtype.decode(), row[first : first + dims])
    return layouts


class Core:
    """An lb_state. A table is the bytes of an array of lb_tensor."""

    def __init__(self, directory: bytes, *options: float) -> None:
        self.handle = c_void_p()
        _check(library.lb_state_open(self.handle, directory, _Options(*options)))

    def call(self, function: str, *arguments: object) -> None:
        _check(getattr(library, f"lb_state_{function}")(self.handle, *arguments))

    def ask(self, function: str) -> bool:
        answer = c_int()
        self.call(function, answer)
        return bool(answer.value)

    def pass_table(self, function: str, table: bytes) -> None:
        self.call(function, table, len(table) // TENSOR.size)

    def step(self) -> int:
        return int(library.lb_state_step(self.handle))

    def set_check(self, is_unchanged: Callable[[], bool]) -> None:
        self.check = _Check(lambda _: is_unchanged())
        self.call("set_check", self.check, None)

    def restore_begin(self) -> Saved | None:
        pointer = POINTER(_Saved)()
        self.call("restore_begin", pointer)
        if not pointer:
            return None
        saved = pointer.contents
        return Saved(saved.step, saved.world_size, saved.metadata or b"", _layouts(saved))


_declare()
