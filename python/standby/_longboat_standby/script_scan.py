"""For a spare node, which has no live worker: finds imports in the script without running it.

What the script is sure to import is preloaded. The list from a live worker on another node adds the
lazy imports, but it comes from the network, so it can only choose among the parts of packages that
are loaded anyway, the standard library, and what the script names somewhere.
"""

from __future__ import annotations

import _ast
import os
import sys

from . import origins
from .import_log import ImportContext, SourceFile
from .launcher import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any

# Importing these does something, or they are programs.
NEVER_PACKAGES = {"antigravity", "this", "idlelib", "turtledemo", "test", *origins.START_UP_HOOKS}
NEVER_PARTS = {"setup", "conftest", "test", "tests"}
MAX_HINT_BYTES = 4 << 20


def dotted(node: Any) -> str:
    if isinstance(node, _ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, _ast.Name) else ""


def is_environ(node: Any) -> bool:
    return dotted(node) in ("os.environ", "environ")


def key_of(subscript: Any) -> Any:
    key = subscript.slice
    return key.value if type(key).__name__ == "Index" else key  # as in Python 3.8


def is_main_guard(node: Any) -> bool:
    return isinstance(node, _ast.If) and dotted(getattr(node.test, "left", None)) == "__name__"


def blocks_of(node: Any) -> Iterator[tuple[str, list[Any]]]:
    for field in ("body", "handlers", "orelse", "finalbody", "cases"):
        block = getattr(node, field, None)
        if isinstance(block, list):
            yield field, block


class ScriptScan:
    def __init__(
        self, initial_context: ImportContext, module_origins: origins.Origins, command: list[bytes]
    ) -> None:
        self.context = initial_context
        self.origins = module_origins
        self.certain: list[tuple[str, ImportContext]] = []
        self.possible: set[str] = set()
        self.variables: set[bytes] = set()  # those that it sets, to whatever value
        self.sources: dict[str, SourceFile] = {}
        script = origins.script_path()
        word = os.fsdecode(command[-len(sys.argv)])
        if script:
            self.file(script, "", True)
        elif sys.argv[0] == "-m":
            self.main_module(word[2:] if word.startswith("-m") else word)
        elif sys.argv[0] == "-c":
            self.source(os.fsencode(word), "", True)

    def locate(self, name: str) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if not parent:
            return origins.find_in(name, self.context.path) or origins.find(name, None, None)
        spec = self.locate(parent)
        directories = spec and spec.submodule_search_locations
        return origins.find_in(child, list(directories)) if directories else None

    def main_module(self, name: str) -> None:
        spec = self.locate(name)
        if spec and spec.submodule_search_locations:
            name += ".__main__"
            spec = self.locate(name)
        package = name.rpartition(".")[0]
        if package:
            self.module(package, True)
        if spec and spec.origin:
            self.file(spec.origin, package, True)

    def module(self, name: str, certain: bool) -> None:
        parts = name.split(".")
        top = self.locate(parts[0])
        if top and self.origins.of(top) != origins.USER:
            self.possible.add(parts[0])
            if certain:
                self.certain.append((name, self.context))
            return
        for length in range(1, len(parts) + 1):
            spec = self.locate(".".join(parts[:length]))
            if spec and spec.origin:
                depth = length if spec.submodule_search_locations else length - 1
                self.file(spec.origin, ".".join(parts[:depth]), certain)

    def file(self, path: str, package: str, certain: bool) -> None:
        if path not in self.sources and os.path.isfile(path):
            self.sources[path] = SourceFile.read(path)
            self.source(read_file(path), package, certain)

    def source(self, text: bytes, package: str, certain: bool) -> None:
        try:
            tree: Any = compile(text, "<scanned>", "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        except (SyntaxError, ValueError):
            return
        self.block(tree.body, package, certain)

    def block(self, nodes: list[Any], package: str, certain: bool) -> None:
        for node in nodes:
            for name in self.imports(node, package):
                self.module(name, certain)
            if certain:
                self.setting(node)
            runs = is_main_guard(node) or isinstance(node, (_ast.Try, _ast.With))
            for field, inner in blocks_of(node):
                self.block(inner, package, certain and runs and field == "body")

    def imports(self, node: Any, package: str) -> list[str]:
        if isinstance(node, _ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, _ast.ImportFrom):
            return []
        start = package.rsplit(".", node.level - 1)[0] if node.level else ""
        base = ".".join(part for part in (start, node.module) if part)
        names = [f"{base}.{alias.name}" for alias in node.names]
        return [base, *(name for name in names if self.locate(name))] if base else []

    def setting(self, node: Any) -> None:
        for name, value in self.assignments(node):
            self.variables.update([name] if name else [])
            if name and value is not None:
                old = self.context
                self.context = ImportContext(
                    {**old.changes, name: value}, old.path, old.argv, old.cwd
                )

    def assignments(self, node: Any) -> Iterator[tuple[bytes | None, bytes | None]]:
        """Follows `os.environ[NAME] = VALUE`, `setdefault` and `update`."""
        if isinstance(node, _ast.Assign):
            for target in node.targets:
                if isinstance(target, _ast.Subscript) and is_environ(target.value):
                    yield self.text(key_of(target)), self.text(node.value)
        if not (isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Call)):
            return
        function, arguments = dotted(node.value.func), node.value.args
        if function.endswith("environ.setdefault") and len(arguments) == 2:
            name = self.text(arguments[0])
            yield name, self.variable(name) or self.text(arguments[1])
        elif function.endswith("environ.update"):
            for table in (argument for argument in arguments if isinstance(argument, _ast.Dict)):
                yield from zip(map(self.text, table.keys), map(self.text, table.values))
            for keyword in node.value.keywords:
                yield os.fsencode(keyword.arg or ""), self.text(keyword.value)

    def variable(self, name: bytes | None) -> bytes | None:
        return self.context.changes.get(name, os.environb.get(name)) if name else None

    def text(self, node: Any) -> bytes | None:
        if isinstance(node, _ast.Constant) and isinstance(node.value, str):
            return os.fsencode(node.value)
        if isinstance(node, _ast.Subscript) and is_environ(node.value):
            return self.variable(self.text(key_of(node)))
        return None

    def allows(self, hint: str) -> bool:
        parts = hint.split(".")
        if parts[0] in NEVER_PACKAGES or not all(map(is_plain_part, parts)):
            return False
        if parts[0] in sys.modules or parts[0] in self.possible:
            return True
        spec = origins.find_in(parts[0], self.context.path)
        if spec is None:
            return hint in sys.builtin_module_names
        return self.origins.of(spec) == origins.STANDARD


def is_plain_part(part: str) -> bool:
    special = part.startswith(("__main__", "__init__", "__hello_", "__phello_", "test_"))
    return part.isidentifier() and not special and part not in NEVER_PARTS


def read_hints(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_HINT_BYTES).decode(errors="replace").split("\n")[:-1]
    except OSError:
        return []
