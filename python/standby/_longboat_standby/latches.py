"""Notices when the script first asks for a lazy part of a package, which is in sys.modules already.

Python takes a module's lock if it is marked as loading, and finds the lock by calling an entry in a
table. `from package import part` imports nothing if the name is there, so such names are kept back.
"""

from __future__ import annotations

import _frozen_importlib
import sys

from .packages import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .packages import Step

LOCKS: Any = vars(_frozen_importlib).get("_module_locks")
if type(LOCKS) is not dict:  # no standby is better than one whose lazy parts never take effect
    raise ImportError("this Python does not keep _module_locks as Longboat expects")


def mark_as_loading(name: str, loading: bool) -> None:
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    if getattr(spec, "name", None) == name:
        namespace_of(spec)["_initializing"] = loading


class Entrance:
    """Stands in for the weak reference to a module's lock, and says that the lock is gone."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.latches: list[Latch] = []
        LOCKS[name] = self
        mark_as_loading(name, True)

    def __call__(self) -> None:
        for latch in list(self.latches):
            latch()

    def remove(self, latch: Latch) -> None:
        self.latches.remove(latch)
        if not self.latches and LOCKS.get(self.name) is self:
            del LOCKS[self.name]
            mark_as_loading(self.name, False)


class KeptBack:
    """A package's __getattr__, for as long as some of its names are missing."""

    def __init__(self, package: dict[str, Any]) -> None:
        self.package = package
        self.own = package.get("__getattr__")
        self.names: dict[str, tuple[object, Latch]] = {}
        package["__getattr__"] = self

    def __call__(self, name: str) -> object:
        if name in self.names:
            value, latch = self.names[name]
            latch()
            return value
        if self.own:
            return self.own(name)
        raise AttributeError(f"module {self.package.get('__name__')!r} has no attribute {name!r}")

    def give_back(self, name: str) -> None:
        self.package.setdefault(name, self.names[name][0])
        del self.names[name]
        if not self.names and self.package.get("__getattr__") is self:
            if self.own:
                self.package["__getattr__"] = self.own
            else:
                del self.package["__getattr__"]


class Latch:
    """Calls `action` once, when the script reaches the import that a step made."""

    def __init__(self, step: Step, action: Callable[[], object]) -> None:
        self.actions = [action]
        self.entrances: list[Entrance] = []
        self.kept: list[tuple[KeptBack, str]] = []
        for name in step.entrances:
            entrance = LOCKS.get(name) or Entrance(name)
            if isinstance(entrance, Entrance):  # and not the lock of an import that is under way
                entrance.latches.append(self)
                self.entrances.append(entrance)
        for package, name in step.exports:
            if name in package:
                keeper = package.get("__getattr__")
                keeper = keeper if isinstance(keeper, KeptBack) else KeptBack(package)
                keeper.names[name] = (package.pop(name), self)
                self.kept.append((keeper, name))

    def __call__(self) -> None:
        try:
            action = self.actions.pop()
        except IndexError:  # another thread came first
            return
        for entrance in self.entrances:
            entrance.remove(self)
        for keeper, name in self.kept:
            keeper.give_back(name)
        action()
