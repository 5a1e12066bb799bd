"""Puts a saved tree back into the script's objects.

Decoding checks the fit and lists the tensors to read. It returns a function that does the rest,
which is called once they have all been read and found undamaged. Nothing stored is executed: a
class is only ever looked up among those that the script has defined."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import enum
from base64 import b64decode
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from longboat import _generators
from longboat._state_encoder import (
    FACTORIES,
    MAPPINGS,
    NAMESPACES,
    TEXTS,
    class_name,
    fields_of,
    loader_of,
)
from longboat._state_native import InvalidState, Layout
from longboat._state_tensors import Entry, Framework, Node

Later = Callable[[], Any]

_READERS = {kind.__name__: read for kind, (_, read) in TEXTS.items()}


class Misfit(InvalidState):
    """The State adds which save it is, and what to try."""


def misfit(path: str, saved: object, live: object) -> Misfit:
    return Misfit(f"{path} is {saved or 'absent'} there, but {live or 'absent'} in the script")


def kind_of(value: Any) -> str | None:
    return None if value is None else f"a {type(value).__name__}"


class Decoder:
    def __init__(
        self, frameworks: list[Framework], layouts: Mapping[str, Layout], new_rank: int | None
    ) -> None:
        self.frameworks = {each.name: each for each in frameworks}
        self.layouts = layouts
        self.new_rank = new_rank  # set if the saved job did not have this rank
        self.has_other_world_size = False
        self.known: dict[str, Entry] = {}  # of the script's tensors, as they are now
        self.targets: list[Entry] = []
        self.overridden: list[str] = []  # the script's settings that the saved ones replace
        self.in_place = True
        self.like: Any = None  # the parameter whose state is being decoded
        self._classes: dict[str, Any] = {}

    @contextlib.contextmanager
    def making_new(self, like: Any = None) -> Iterator[None]:
        """load_state_dict() may empty an object before it reads the argument."""
        before = self.in_place, self.like
        self.in_place, self.like = False, like
        try:
            yield
        finally:
            self.in_place, self.like = before

    def decode(self, node: Any, live: Any, path: str) -> Later:
        if isinstance(node, list):
            return self._list(node, live, path)
        if not isinstance(node, dict):
            return lambda: node
        kind = node["is"]
        if "tensor" in node and kind in self.frameworks:
            return self.tensor(self.frameworks[kind], node, live)
        if kind in _READERS:
            value = _READERS[kind](node["text"])
            return lambda: value
        if kind in MAPPINGS:
            return self._mapping(node, live, path)
        if kind in _KINDS:
            return _KINDS[kind](self, node, live, path)
        framework = self.frameworks.get(kind)
        if framework is None:
            raise misfit(path, f"an object of {kind}", kind_of(live))
        return framework.decode(self, node, live, path)

    def tensor(self, framework: Framework, node: Node, live: Any) -> Later:
        name = node["tensor"]
        layout = self.layouts[name]
        is_tensor = live is not None and isinstance(live, framework.tensor_type)
        entry = None
        if is_tensor and self.in_place and framework.is_writable(live):
            entry = self.known.get(name)
            if entry is None or entry.source is not live:
                entry = framework.entry(name, live, 0)
        is_new = entry is None or entry.layout != layout
        if entry is None or is_new:
            entry = framework.new_entry(name, node, layout, live if is_tensor else self.like)
        self.targets.append(entry)
        replaces = is_new and is_tensor and self.in_place

        def finish() -> Any:
            if entry.write_back:
                entry.write_back(entry.source)
            return framework.replace(live, entry.source) if replaces else entry.source

        return finish

    def _each(self, nodes: list[Any], live: Any, path: str) -> Later:
        is_sequence = isinstance(live, (list, tuple, collections.deque))
        olds = [*live, *[None] * len(nodes)] if is_sequence else [None] * len(nodes)
        items = [self.decode(each, olds[i], f"{path}.{i}") for i, each in enumerate(nodes)]
        return lambda: [item() for item in items]

    def _items(self, nodes: Any, live: Any, path: str) -> Later:
        if isinstance(nodes, list):
            nodes = {self.decode(key, None, path)(): node for key, node in nodes}
        olds = live if isinstance(live, (dict, collections.UserDict)) else {}
        items = {k: self.decode(node, olds.get(k), f"{path}.{k}") for k, node in nodes.items()}
        return lambda: {key: item() for key, item in items.items()}

    def _refill(self, live: Any, kind: Any, make: Later, items: Later, add: str) -> Later:
        """A container of the script's keeps its identity, or at least its class."""
        in_place = self.in_place

        def finish() -> Any:
            values = items()
            target = (live if in_place else copy.copy(live)) if isinstance(live, kind) else make()
            target.clear()
            getattr(target, add)(values)
            return target

        return finish

    def _list(self, node: list[Any], live: Any, path: str) -> Later:
        return self._refill(live, list, list, self._each(node, live, path), "extend")

    def _mapping(self, node: Node, live: Any, path: str) -> Later:
        kind = MAPPINGS[node["is"]]
        factory = [FACTORIES[node["factory"]]] if "factory" in node else []
        kinds = (dict, collections.UserDict) if kind is dict else kind
        items = self._items(node["items"], live, path)
        mapping = self._refill(live, kinds, lambda: kind(*factory), items, "update")
        if "metadata" not in node:
            return mapping

        def finish() -> Any:
            result = mapping()
            result._metadata = self.decode(node["metadata"], None, path)()
            return result

        return finish

    def _tuple(self, node: Node, live: Any, path: str) -> Later:
        items = self._each(node["items"], live, path)
        if "class" not in node:
            return lambda: tuple(items())
        kind = self._class(node, live, path, tuple)
        if len(getattr(kind, "_fields", ())) != len(node["items"]):
            raise misfit(path, f"a named tuple of {len(node['items'])}", "another tuple")
        return lambda: tuple.__new__(kind, items())

    def _set(self, node: Node, live: Any, path: str) -> Later:
        return self._refill(live, set, set, self._each(node["items"], None, path), "update")

    def _frozenset(self, node: Node, live: Any, path: str) -> Later:
        items = self._each(node["items"], None, path)
        return lambda: frozenset(items())

    def _deque(self, node: Node, live: Any, path: str) -> Later:
        items, kind = self._each(node["items"], live, path), collections.deque
        return self._refill(live, kind, lambda: kind(maxlen=node["maxlen"]), items, "extend")

    def _bytearray(self, node: Node, live: Any, path: str) -> Later:
        return self._refill(live, bytearray, bytearray, lambda: b64decode(node["bytes"]), "extend")

    def _scalar(self, node: Node, live: Any, path: str) -> Later:
        dtype = np.dtype(node["dtype"])
        data = b64decode(node["bytes"])
        value = np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()
        return lambda: value

    def _class(self, node: Node, live: Any, path: str, base: type) -> Any:
        name = node["class"]
        # A script is __main__ in one start, and may be a module in the next.
        if isinstance(live, base) and name.endswith(f".{type(live).__qualname__}"):
            return type(live)
        if name not in self._classes:
            level: list[type] = [base]
            found = []
            while level:
                level = [each for parent in level for each in _subclasses(parent)]
                found += [each for each in level if _is_named(each, name)]
            if not found:
                raise Misfit(f"{path} is a {name} there, which the script has not defined yet")
            self._classes[name] = found[-1]
        return self._classes[name]

    def _enum(self, node: Node, live: Any, path: str) -> Later:
        member = self._class(node, live, path, enum.Enum)(self.decode(node["value"], None, path)())
        return lambda: member

    def _fields(self, node: Node, live: Any, path: str) -> Later:
        kind = self._class(node, live, path, object)
        if not dataclasses.is_dataclass(kind) and not issubclass(kind, tuple(NAMESPACES.values())):
            raise misfit(path, "a dataclass or a namespace", f"a {kind.__name__}")
        is_live = type(live) is kind
        items = self._items(node["items"], fields_of(live) if is_live else None, path)
        target = (live if self.in_place else copy.copy(live)) if is_live else kind.__new__(kind)
        assign = object.__setattr__ if dataclasses.is_dataclass(kind) else setattr  # if frozen

        def finish() -> Any:
            for name, value in items().items():
                assign(target, name, value)
            return target

        return finish

    def _generator(self, node: Node, live: Any, path: str) -> Later:
        if class_name(type(live)) != node["class"]:
            live = _generators.new(node["class"], node["state"])
        generator = _generators.wrap(live)
        if generator is None:
            raise Misfit(f"{path} is a {node['class']} there, but not in the script")

        def finish() -> Any:
            if self.new_rank is None:
                generator.set(node["state"])
            else:
                generator.seed(_generators.seed_from(node["state"], self.new_rank))
            return live

        return finish

    def _states(self, node: Node, live: Any, path: str) -> Later:
        return lambda: _generators.Captured(node["states"])

    def _code(self, node: Node, live: Any, path: str) -> Later:
        return lambda: live

    def _state_dict(self, node: Node, live: Any, path: str) -> Later:
        load = loader_of(live)
        if load is None:
            raise misfit(path, "an object with a state dict", kind_of(live))
        with self.making_new():
            state = self.decode(node["state"], live.state_dict(), path)
        return lambda: (load(state()), live)[1]


def _subclasses(kind: type) -> list[type]:
    return type.__subclasses__(kind)


def _is_named(kind: type, name: str) -> bool:
    return name.endswith(kind.__name__) and class_name(kind) == name


_KINDS: dict[str, Callable[[Decoder, Node, Any, str], Later]] = {
    "tuple": Decoder._tuple,
    "set": Decoder._set,
    "frozenset": Decoder._frozenset,
    "deque": Decoder._deque,
    "bytearray": Decoder._bytearray,
    "scalar": Decoder._scalar,
    "enum": Decoder._enum,
    "fields": Decoder._fields,
    "generator": Decoder._generator,
    "states": Decoder._states,
    "code": Decoder._code,
    "state_dict": Decoder._state_dict,
}


class Rewinder(Decoder):
    """Goes back to what an encoder saw in this process. Only small tensors may have changed."""

    def __init__(self, frameworks: list[Framework], entries: Mapping[str, Entry]) -> None:
        super().__init__(frameworks, {name: each.layout for name, each in entries.items()}, None)
        self.entries = entries

    def tensor(self, framework: Framework, node: Node, live: Any) -> Later:
        entry = self.entries[node["tensor"]]

        def finish() -> Any:
            if entry.is_small and entry.write_back:
                entry.write_back(entry.source)
            return entry.source

        return finish
