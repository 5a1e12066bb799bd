"""Turns the script's objects into a JSON tree and a list of tensors.

A JSON scalar or array stands for itself. Anything else is an object whose "is" names its kind."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import pathlib
import re
import types
from base64 import b64decode
from typing import Any, Callable, Collection, Iterator

import numpy as np

from longboat import _generators
from longboat._state_native import ANY_RANK, BACKGROUND
from longboat._state_tensors import Encoded, Entry, Framework, Group, Node, unstorable

MAX_DEPTH = 64
# Tensors outside models and optimizers are copied in every commit, up to this many bytes of them.
SMALL_BYTES = 256 << 10

AS_IT_IS = {"is": "code"}  # a restore leaves the script's own object in place

_ALWAYS_PLAIN = {bool, type(None)}
NAMESPACES = {"Namespace": argparse.Namespace, "SimpleNamespace": types.SimpleNamespace}
MAPPINGS: dict[str, Any] = {
    each.__name__: each
    for each in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
}
FACTORIES: dict[str, Any] = {
    each.__name__: each for each in (list, set, int, float, str, bool, dict, collections.Counter)
}
# Types that a string stands for, with the functions that make it and read it.
TEXTS: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    float: (repr, float),
    complex: (repr, complex),
    str: (
        lambda text: text.encode(errors="surrogatepass").hex(),
        lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    ),
    bytes: (_generators.text_of, b64decode),
    range: (
        lambda each: f"{each.start} {each.stop} {each.step}",
        lambda text: range(*map(int, text.split())),
    ),
    pathlib.PosixPath: (lambda path: bytes(path).hex(), lambda text: _path(pathlib.Path, text)),
    pathlib.PurePosixPath: (
        lambda path: bytes(path).hex(),
        lambda text: _path(pathlib.PurePath, text),
    ),
    decimal.Decimal: (str, decimal.Decimal),
    fractions.Fraction: (str, fractions.Fraction),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: (
        lambda span: str(span // datetime.timedelta.resolution),
        lambda text: int(text) * datetime.timedelta.resolution,
    ),
}


def _path(kind: Any, text: str) -> Any:
    return kind(bytes.fromhex(text).decode(errors="surrogateescape"))


def loader_of(value: Any) -> Callable[[Any], object] | None:
    """The method that takes what its state_dict() gives."""
    if isinstance(value, type) or not callable(getattr(value, "state_dict", None)):
        return None
    # Accelerate's loaders have the methods even where they do not work.
    if not getattr(value, "use_stateful_dataloader", True):
        return None
    return getattr(value, "load_state_dict", None) or getattr(value, "set_state_dict", None)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def fields_of(value: Any) -> dict[str, Any]:
    """Of a dataclass or a namespace."""
    slots = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    fields = {each.name: getattr(value, each.name) for each in slots if hasattr(value, each.name)}
    return {**fields, **getattr(value, "__dict__", {})}


def _is_plain_text(value: Any) -> bool:
    """JSON parsers refuse NUL and lone surrogates."""
    if type(value) is not str or "\0" in value:
        return False
    return value.isascii() or not re.search("[\ud800-\udfff]", value)


def _are_plain_numbers(values: Collection[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds == {int}:
        return bool(max(map(abs, values)) < 1 << 63)
    return kinds == {float} and math.isfinite(sum(values))


class Encoder:
    """For one of the state's objects. It reuses the last commit's entries where it can."""

    def __init__(self, frameworks: list[Framework], at_once: set[str]) -> None:
        self.frameworks = frameworks
        self.at_once = at_once
        self.roles: dict[int, int] = {}
        self.cache: dict[str, Encoded] = {}  # by path; emptied when flags change
        self.groups: list[Group] = []
        self._loose = Group([])
        self._entries: dict[str, Entry] = {}
        self._before: dict[str, Entry] = {}
        self._depth = self._small_bytes = 0
        self.skips_code = False  # functions are left as the script makes them
        self.must_fit = True  # see Entry

    def run(self, encode: Callable[[], Any]) -> Any:
        """Calls a function that uses this encoder. Its tensors are then in `groups`."""
        self._before, self._entries, self.groups = self._entries, {}, []
        self._depth = self._small_bytes = 0
        tree = encode()
        self._before = {}
        if (entries := list(self._entries.values())) != self._loose.entries:
            self._loose = Group(entries)
        if entries:
            self.groups.append(self._loose)
        return tree

    def group(self, encode: Callable[[], Any], last: Group | None) -> tuple[Any, Group]:
        """Puts the tensors that a function encodes into a group, for the caller to keep and add."""
        outer = self._before, self._entries
        self._before = {entry.name: entry for entry in last.entries} if last else {}
        self._entries = {}
        try:
            tree = encode()
            entries = list(self._entries.values())
            return tree, last if last and entries == last.entries else Group(entries)
        finally:
            self._before, self._entries = outer

    def cached(self, path: str, is_same: bool, encode: Callable[[Any], Encoded]) -> Encoded:
        """The last commit's result for this object if it holds, or else what `encode` makes from
        it. `is_same` says that the path names the same object as then."""
        last = self.cache.get(path)
        if not (last and is_same and last.holds()):
            last = self.cache[path] = encode(last)
        self.groups.append(last.group)
        return last

    @contextlib.contextmanager
    def setting(self, option: str, value: bool) -> Iterator[None]:
        before = getattr(self, option)
        setattr(self, option, value)
        try:
            yield
        finally:
            setattr(self, option, before)

    def encode(self, value: Any, path: str, flags: int | None = None) -> Any:
        """Tensors get `flags`. With None they are the script's own, and small ones are copied."""
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is float and math.isfinite(value))
            or (kind is int and -(1 << 63) <= value < 1 << 63)
            or (kind is str and _is_plain_text(value))
        ):
            return value
        if kind is _generators.Captured:
            return {"is": "states", "states": value}
        if kind in TEXTS:
            return {"is": kind.__name__, "text": TEXTS[kind][0](value)}
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise unstorable(path[:100], "nested too deeply, or inside itself")
        node = self._container(value, path, flags) if kind in (list, tuple, dict) else None
        if node is None:
            node = self._object(value, path, flags)
        self._depth -= 1
        return node

    def tensor(self, framework: Framework, tensor: Any, path: str, flags: int | None) -> Node:
        name = path if path.isprintable() else path.encode("unicode_escape").decode()
        while name in self._entries:  # as for the keys 1 and "1"
            name += "'"
        address, size, details = framework.measure(tensor)
        role = self.roles.get(address, 0)
        is_small = flags is None and not role and self._small_bytes + size <= SMALL_BYTES
        if is_small:
            self._small_bytes += size
        if flags is None:
            flags = ANY_RANK if math.prod(tensor.shape) == 1 and not role else 0
        flags = (flags | role) & ~(BACKGROUND if name in self.at_once else 0)
        key = (None if is_small else address, flags, details)
        entry = self._before.get(name)
        if entry is None or entry.key != key:
            entry = framework.entry(name, tensor, flags, copy=is_small)
            entry.key, entry.is_small, entry.must_fit = key, is_small, self.must_fit
            entry.node = {"is": framework.name, "tensor": name, **framework.describe(tensor)}
        entry.source = tensor
        if is_small and entry.fill:
            entry.fill(tensor)
        self._entries[name] = entry
        return entry.node

    def _each(self, values: Collection[Any], path: str, flags: int | None) -> list[Any]:
        if len(values) > 16 and _are_plain_numbers(values):
            return list(values)
        return [self.encode(each, f"{path}.{index}", flags) for index, each in enumerate(values)]

    def _items(self, mapping: Any, path: str, flags: int | None) -> Any:
        if set(map(type, mapping)) <= {str} and _is_plain_text("".join(mapping)):
            return {
                key: each
                if (kind := type(each)) in _ALWAYS_PLAIN
                or ((kind is int or kind is float) and -1e18 < each < 1e18)
                else self.encode(each, f"{path}.{key}", flags)
                for key, each in mapping.items()
            }
        return [
            [self._key(key, path), self.encode(each, f"{path}.{key}", flags)]
            for key, each in mapping.items()
        ]

    def _key(self, key: Any, path: str) -> Any:
        """Of a dict or a set, where an object that hashes by identity could not be found again."""
        if any(isinstance(key, each.tensor_type) for each in self.frameworks) or loader_of(key):
            raise unstorable(path, f"keyed by a {type(key).__name__}", "use names as keys")
        return self.encode(key, f"a key of {path}")

    def _container(self, value: Any, path: str, flags: int | None) -> Any:
        if isinstance(value, list):
            return self._each(value, path, flags)
        if isinstance(value, tuple):
            node = {"is": "tuple", "items": self._each(value, path, flags)}
            return {**node, "class": class_name(type(value))} if hasattr(value, "_fields") else node
        if type(value) is dict:
            return {"is": "dict", "items": self._items(value, path, flags)}
        if isinstance(value, (dict, collections.UserDict)):
            base = next(each for each in (*type(value).__mro__, dict) if each in MAPPINGS.values())
            node = {"is": base.__name__, "items": self._items(value, path, flags)}
            if (factory := getattr(value, "default_factory", None)) in FACTORIES.values():
                node["factory"] = factory.__name__  # type: ignore[union-attr]
            if type(value) is collections.OrderedDict and hasattr(value, "_metadata"):
                node["metadata"] = self.encode(value._metadata, f"{path}._metadata")
            return node
        if isinstance(value, (set, frozenset)):
            kind = "set" if isinstance(value, set) else "frozenset"
            return {"is": kind, "items": [self._key(each, path) for each in value]}
        if isinstance(value, collections.deque):
            return {"is": "deque", "items": self._each(value, path, flags), "maxlen": value.maxlen}
        return None

    def _object(self, value: Any, path: str, flags: int | None) -> Any:
        for framework in self.frameworks:
            if (node := framework.encode(self, value, path, flags)) is not None:
                return node
        if loader_of(value):
            return self.state_dict(value, path, flags)
        if isinstance(value, enum.Enum):
            member = self.encode(value.value, path)
            return {"is": "enum", "class": class_name(type(value)), "value": member}
        if (node := self._container(value, path, flags)) is not None:
            return node
        if isinstance(value, np.generic) and not value.dtype.hasobject and not value.dtype.names:
            data = _generators.text_of(value.tobytes())
            return {"is": "scalar", "dtype": value.dtype.str, "bytes": data}
        if isinstance(value, bytearray):
            return {"is": "bytearray", "bytes": _generators.text_of(value)}
        if generator := _generators.wrap(value):
            return {"is": "generator", "class": class_name(type(value)), "state": generator.get()}
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_dataclass or isinstance(value, tuple(NAMESPACES.values())):
            fields = self._items(fields_of(value), path, flags)
            return {"is": "fields", "class": class_name(type(value)), "items": fields}
        if self.skips_code and callable(value):
            return AS_IT_IS
        if "DataLoader" in type(value).__name__:
            raise unstorable(path, "a DataLoader", "pass it to batches(), which keeps its position")
        advice = "give it state_dict() and load_state_dict(), or leave it out of the state"
        raise unstorable(path, f"a {class_name(type(value))}", advice)

    def state_dict(self, value: Any, path: str, flags: int | None) -> Node:
        flags = getattr(type(value), "_state_flags", flags)  # for the adapters' own objects
        return {"is": "state_dict", "state": self.encode(value.state_dict(), path, flags)}
