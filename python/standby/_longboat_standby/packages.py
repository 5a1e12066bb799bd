"""The preloaded packages, their dependencies, and the imports that brought them in.

A package is hidden and revealed whole. Its modules cannot be one by one, since they refer to each
other without importing, and code that finds its own module missing from sys.modules fails.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .effects import Effect
    from .import_log import ImportContext

ModuleType = type(sys)
FunctionType = type(lambda: None)


class ImportStep:
    """One import that the standby made, with all that it brought in."""

    def __init__(self, number: int, context: ImportContext, root: str = "") -> None:
        self.number = number
        self.context = context
        self.root = root
        self.loaded: set[str] = set()
        # What is done when the script reaches this import and no sooner, by package.
        self.effects: list[tuple[str, Effect]] = []
        # How the script triggers it: by importing these, or names that it added to root's parents.
        self.trigger_modules: list[str] = []
        self.trigger_names: list[tuple[dict[str, Any], str]] = []
        parts = root.split(".")
        parents = (namespace_of(sys.modules.get(".".join(parts[:n]))) for n in range(1, len(parts)))
        self.parents = [(parent, set(parent)) for parent in parents]

    def find_triggers(self, modules: Iterable[str]) -> None:
        """Later steps may have added some: `import a.b.c` passes a.b by if a.b.c is loaded."""
        self.trigger_modules = [self.root, *(m for m in modules if m.startswith(f"{self.root}."))]
        self.trigger_names = [
            (parent, name)
            for parent, earlier in self.parents
            for name in parent.keys() - earlier
            if type(module := defining_module(parent[name])) is str and module in self.loaded
        ]


class Package:
    def __init__(self, name: str, first: ImportStep) -> None:
        self.name = name
        self.first = first
        self.installed = False  # and not part of the standard library
        self.origin: str | None = None
        self.modules: dict[str, Any] = {}
        self.steps: list[ImportStep] = []  # those with effects that it caused
        self.dependencies: set[str] = set()
        self.failed_imports: set[str] = set()  # top-level names that it did not find
        self.reads: dict[tuple[str, bytes], ImportStep] = {}  # by module and variable
        self.effects: list[tuple[int, Effect]] = []  # numbered in the order of all packages'
        self.writes: list[tuple[int, bytes, bytes | None]] = []


def namespace_of(module: object) -> dict[str, Any]:
    """Lazy modules import when they are asked for an attribute in the usual way."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace if type(namespace) is dict else {}


def defining_module(value: Any) -> object:
    """The name of the module that a value comes from. None of the value's own code runs."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return namespace_of(value).get("__name__")
    if kind is FunctionType:
        return value.__module__
    try:
        return type.__dict__["__module__"].__get__(value if issubclass(kind, type) else kind)
    except AttributeError:
        return None


class Packages:
    def __init__(self) -> None:
        self.at_start = set(sys.modules)
        self.all: dict[str, Package] = {}
        # With their positions in sys.modules, which Python empties from last to first at exit.
        self.known = {name: position for position, name in enumerate(list(sys.modules))}
        self.unlinked: list[tuple[Package, object]] = []

    def name_for(self, module: str) -> str:
        """Usually the top-level name, but `encodings.idna` is a package to itself."""
        end = module.find(".")
        while end >= 0 and module[:end] in self.at_start:
            end = module.find(".", end + 1)
        return module if end < 0 else module[:end]

    def of(self, module: str, step: ImportStep) -> Package:
        name = self.name_for(module)
        if name not in self.all:
            self.all[name] = Package(name, step)
        return self.all[name]

    def record_new_modules(self, step: ImportStep, root: Package | None) -> None:
        for name in [name for name in list(sys.modules) if name not in self.known]:
            self.known[name] = len(self.known)
            step.loaded.add(name)
            is_alias = self.name_for(name) not in self.all
            package = self.of(name, step)
            package.modules[name] = sys.modules[name]
            if name == "__mp_main__":
                self.of("multiprocessing", step).dependencies.add(name)
                continue
            self.unlinked.append((package, sys.modules[name]))
            if is_alias and root:
                root.dependencies.add(package.name)

    def add_effects(self, step: ImportStep, effects: list[tuple[str, Effect]]) -> None:
        """Each comes with the module that made it."""
        step.effects = [(self.name_for(module), effect) for module, effect in effects]
        step.parents = step.parents if effects else []
        for module in {step.root, *(module for module, _ in effects)} if effects else ():
            if step not in (steps := self.of(module, step).steps):
                steps.append(step)

    def find_dependencies(self) -> None:
        """Finders see only a module's first import. Later ones show in the importer's names."""
        for package in self.all.values() if self.unlinked else ():
            for step in package.steps:
                if self.name_for(step.root) == package.name:
                    step.find_triggers(package.modules)
        while self.unlinked:
            package, module = self.unlinked.pop()
            sources = [defining_module(value) for value in list(namespace_of(module).values())]
            package.dependencies.update(map(self.name_for, {h for h in sources if type(h) is str}))


def dependency_closure(name: str, among: dict[str, Package]) -> list[Package]:
    """A package and all that it needs. The standard library needs nothing installed."""
    found = {name: among[name]}
    queue = [among[name]]
    for package in queue:
        for needed in package.dependencies:
            other = among.get(needed)
            if other and needed not in found and (package.installed or not other.installed):
                found[needed] = other
                queue.append(other)
    return queue


def any_installed(packages: Iterable[Package]) -> bool:
    return any(package.installed and package.modules for package in packages)
