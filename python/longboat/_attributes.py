"""What a script's own samplers and iterables carry from one epoch to the next, such as a counter
or a list that they shuffle in place. It is whatever differs from when they were first seen."""

from __future__ import annotations

import contextlib
import copy
import json
import weakref
from typing import Any

import numpy as np

MAX_BYTES = 256 << 20  # of an array; a larger one holds samples
MAX_DEPTH = 3

_first_seen: dict[int, dict[str, Any]] = {}


def _plain_copy(value: Any, depth: int = 0) -> Any:
    """Of numbers and of containers of them. Anything else raises TypeError."""
    if value is None or isinstance(value, (int, float, str, np.number)):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= MAX_BYTES:
        return value.copy()
    if type(value) in (list, tuple) and depth < MAX_DEPTH:
        if set(map(type, value)) <= {int, float, str}:
            return copy.copy(value)
        return type(value)(_plain_copy(each, depth + 1) for each in value)
    if isinstance(value, dict) and depth < MAX_DEPTH:
        result = copy.copy(value)
        result.update((_plain_copy(k), _plain_copy(v, depth + 1)) for k, v in value.items())
        return result
    raise TypeError


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return isinstance(other, np.ndarray) and one.tobytes() == other.tobytes()
    try:
        return bool(one == other)
    except ValueError:  # it holds arrays
        is_dict = isinstance(one, dict)
        items = zip(one.values(), other.values()) if is_dict else zip(one, other)
        return len(one) == len(other) and all(_is_same(*pair) for pair in items)


def _pack(value: Any) -> list[Any]:
    """Each commit encodes it, and an array costs less than a long list."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, list) and json.loads(text := json.dumps(value)) == value:
            return ["json", np.frombuffer(text.encode(), np.uint8)]
    return ["value", value]


def changes(objects: list[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for index, each in enumerate(objects):
        if not hasattr(each, "__dict__") or not hasattr(each, "__weakref__"):
            continue
        now = {}
        for name, value in vars(each).items():
            with contextlib.suppress(TypeError):
                now[name] = _plain_copy(value)
        first = _first_seen.setdefault(id(each), now)
        if first is now:
            weakref.finalize(each, _first_seen.pop, id(each))
        else:
            found[index] = {k: _pack(v) for k, v in now.items() if not _is_same(v, first.get(k))}
    return found


def put_back(objects: list[Any], saved: dict[int, Any], only_numbers: bool) -> None:
    changes(objects)
    for index, each in enumerate(objects):
        for name, (kind, value) in saved.get(index, {}).items():
            if not only_numbers or isinstance(value, (int, float)):
                vars(each)[name] = (
                    json.loads(bytes(value)) if kind == "json" else _plain_copy(value)
                )
