"""The worker's part: a finder on sys.meta_path that logs what is imported.

It has returned before a module runs, so it appears in no traceback.
"""

from __future__ import annotations

import os
import sys

from . import origins, variables
from .import_log import ImportContext, ImportLogWriter, SourceFile
from .tcpstore import StorePatches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

    from .launcher import Launcher
    from .module_cache import ModuleCache


class Recorder:
    def __init__(self, launcher: Launcher, module_origins: origins.Origins) -> None:
        self.origins = module_origins
        self.pid = os.getpid()
        self.writer = ImportLogWriter(launcher.settings["import_log"], launcher.settings["modules"])
        self.tcpstore = StorePatches()
        self.module_cache: ModuleCache | None = None
        self.changes: dict[bytes, bytes | None] = {}
        self.names: set[str] = set()
        self.sources: dict[str, SourceFile] = {}
        self.broken = False

    def start(self, new_log: bool) -> None:
        try:
            if new_log:
                self.writer.begin()
            script = origins.script_path()
            if script:
                self.note_source(script)
        except OSError:
            self.broken = True
        variables.watch_writes(self.on_write)
        sys.meta_path.insert(0, self)

    def add_preloaded(self, entries: dict[str, ImportContext]) -> None:
        """A spare node's were in no log, and the script's imports of them will not be seen."""
        self.writer.add_modules([entry for entry in entries.items() if entry[0] not in self.names])
        self.names.update(entries)

    def preloaded_module(self, name: str) -> object:
        """For python/startup, which cannot see such a module load."""
        packages = self.module_cache.hidden.values() if self.module_cache else ()
        return next((p.modules[name] for p in packages if name in p.modules), None)

    def recording(self) -> bool:
        return not self.broken and os.getpid() == self.pid

    def in_a_package(self) -> bool:
        return any(self.origins.of(spec) != origins.USER for spec in origins.importing_modules())

    def on_write(self, name: bytes, value: bytes | None) -> None:
        if self.module_cache:
            self.module_cache.on_write(name, value)
        if not self.in_a_package():
            self.changes[name] = value

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if target is not None:
            return None
        importing = origins.is_being_imported(name)
        if (
            importing
            and self.module_cache
            and (preloaded := self.module_cache.find_preloaded(name))
        ):
            return preloaded
        self.tcpstore.patch()
        if not self.recording():
            return None
        try:
            spec = origins.find(name, path, self)
        except Exception:  # it will be raised again, from where it belongs
            return None
        try:
            if spec is not None:
                self.note(name, spec, importing)
        except Exception:  # a full disk, perhaps: standbys will have less to go by
            self.broken = True
        return spec

    def note(self, name: str, spec: ModuleSpec, importing: bool) -> None:
        if self.origins.of(spec) == origins.USER:
            if spec.origin and spec.origin.endswith(".py"):
                self.note_source(spec.origin)
        elif importing and name not in self.names:
            self.names.add(name)
            nested = self.writer.context and self.in_a_package()
            self.writer.add_modules([(name, None if nested else ImportContext.now(self.changes))])

    def note_source(self, path: str) -> None:
        if path not in self.sources or self.sources[path].stamp != origins.stamp(path):
            self.sources[path] = SourceFile.read(path)
            self.writer.add_source(path, self.sources[path])
