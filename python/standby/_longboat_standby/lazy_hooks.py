"""Calls back when the script first imports a submodule that is in sys.modules already.

Such an import asks no finder, so two other hooks are used. Python takes a module's lock if its spec
is marked as initializing, and finds the lock by calling an entry of _module_locks, so a stub is put
there. `from package import part` imports nothing if the name is there, so such names are removed,
and served by the package's __getattr__.
"""

from __future__ import annotations

import _frozen_importlib
import sys

from .packages import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .packages import ImportStep

LOCKS: Any = vars(_frozen_importlib).get("_module_locks")
if type(LOCKS) is not dict:  # no standby is better than one whose lazy parts never take effect
    raise ImportError("this Python does not keep _module_locks as Longboat expects")


def mark_as_loading(name: str, is_loading: bool) -> None:
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    if getattr(spec, "name", None) == name:
        namespace_of(spec)["_initializing"] = is_loading


class LockStub:
    """Stands in for the weak reference to a module's lock, and says that the lock is gone."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hooks: list[LazyHook] = []
        LOCKS[name] = self
        mark_as_loading(name, True)

    def __call__(self) -> None:
        for hook in list(self.hooks):
            hook()

    def remove(self, hook: LazyHook) -> None:
        self.hooks.remove(hook)
        if not self.hooks and LOCKS.get(self.name) is self:
            del LOCKS[self.name]
            mark_as_loading(self.name, False)


class WithheldNames:
    """A package's __getattr__, for as long as some of its names are missing."""

    def __init__(self, package: dict[str, Any]) -> None:
        self.package = package
        self.original = package.get("__getattr__")
        self.names: dict[str, tuple[object, LazyHook]] = {}
        package["__getattr__"] = self

    def __call__(self, name: str) -> object:
        if name in self.names:
            value, hook = self.names[name]
            hook()
            return value
        if self.original:
            return self.original(name)
        raise AttributeError(f"module {self.package.get('__name__')!r} has no attribute {name!r}")

    def restore(self, name: str) -> None:
        self.package.setdefault(name, self.names[name][0])
        del self.names[name]
        if not self.names and self.package.get("__getattr__") is self:
            if self.original:
                self.package["__getattr__"] = self.original
            else:
                del self.package["__getattr__"]


class LazyHook:
    """Calls `action` once, when the script reaches the import that a step made."""

    def __init__(self, step: ImportStep, action: Callable[[], object]) -> None:
        self.actions = [action]
        self.stubs: list[LockStub] = []
        self.withheld: list[tuple[WithheldNames, str]] = []
        for name in step.trigger_modules:
            stub = LOCKS.get(name) or LockStub(name)
            if isinstance(stub, LockStub):  # and not the lock of an import that is under way
                stub.hooks.append(self)
                self.stubs.append(stub)
        for package, name in step.trigger_names:
            if name in package:
                getter = package.get("__getattr__")
                getter = getter if isinstance(getter, WithheldNames) else WithheldNames(package)
                getter.names[name] = (package.pop(name), self)
                self.withheld.append((getter, name))

    def __call__(self) -> None:
        try:
            action = self.actions.pop()
        except IndexError:  # another thread came first
            return
        for stub in self.stubs:
            stub.remove(self)
        for getter, name in self.withheld:
            getter.restore(name)
        action()
