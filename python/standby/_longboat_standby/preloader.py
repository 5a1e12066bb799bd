"""Imports modules ahead of the script, and records what they read and do.

A half-finished import cannot be undone. So when a module turns out to be unfit for preloading, the
standby executes its command again, with that module excluded.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import cuda, origins, variables
from .effects import NotReproducible, ProcessState
from .import_log import ImportContext
from .packages import ImportStep, Packages, namespace_of
from .rng import RngTracker
from .streams import NAMES, OutputCapture, StreamReferences, WarningCapture

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

    from .launcher import Launcher

MAX_RESTARTS = 8
# How long one module may take to load while a takeover waits, and otherwise.
TAKEOVER_IMPORT_SECONDS = 3
IMPORT_SECONDS = 60


class ImportRefused(BaseException):
    """The module is refused before any of it has run."""


class Preloader:
    def __init__(self, launcher: Launcher, module_origins: origins.Origins) -> None:
        self.launcher = launcher
        self.origins = module_origins
        self.excluded: dict[str, str] = launcher.settings.get("excluded", {})
        self.packages = Packages()
        self.base = variables.current()
        self.state = ProcessState()
        self.alarm = _signal.getsignal(_signal.SIGALRM)
        self.argv = list(sys.argv)
        self.output = OutputCapture()
        self.initial_context = ImportContext(
            {}, origins.script_dirs() + sys.path, self.argv, launcher.cwd
        )
        self.step = ImportStep(0, self.initial_context)
        self.target = ""  # what the step imports, while it runs
        self.entries: dict[str, ImportContext] = {}  # what has been found, in order
        self.tried: set[str] = set()
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.written: dict[bytes, bytes | None] = {}
        self.added_dirs: list[str] = []
        self.iterating: set[str] = set()  # modules that iterate over os.environ in this step
        self.have_iterated: set[str] = set()  # packages that have done so
        self.rng = RngTracker()
        self.count = 0  # numbers writes and effects, so that they replay in order
        self.stalled = 0
        self.cuda_has_started = False

    def start(self) -> None:
        self.output.capture(os.path.dirname(self.launcher.settings["import_log"]))
        variables.watch_all(self.on_write, self.on_read, self.on_iterate)
        sys.meta_path.insert(0, self)
        self.warnings = WarningCapture(self.output, self.current_module)
        self.stream_references = [StreamReferences(name) for name in NAMES]
        self.packages.record_new_modules(self.step, None)

    def stop(self) -> None:
        """Leaves the process as it was, but for the modules."""
        self.packages.record_new_modules(self.step, None)
        sys.meta_path.remove(self)
        self.warnings.release()
        self.output.release()
        self.state.restore()
        variables.install({})
        variables.assign(variables.difference(variables.current(), self.base))
        sys.argv[:] = self.argv
        os.chdir(self.launcher.cwd)

    def start_cold(self, reason: str) -> NoReturn:
        self.output.release()
        self.launcher.start_cold(reason)

    def restart(self, reason: str, excluded: dict[str, str]) -> NoReturn:
        starts = self.launcher.settings.get("starts", 0) + 1
        # Without the shim, which a cleaner of old files may have removed, it would run the script.
        has_shim = os.path.exists(os.path.join(self.launcher.directory, "sitecustomize.py"))
        if starts > MAX_RESTARTS or not has_shim or self.launcher.wants_takeover():
            self.start_cold(reason)
        self.output.release()
        self.launcher.reexec({"excluded": excluded, "starts": starts})

    def exclude(self, reason: str) -> NoReturn:
        names = [spec.name for spec in origins.importing_modules(limit=1000)] or [self.target]
        self.restart(reason, {**self.excluded, **dict.fromkeys(names, reason)})

    def current_module(self) -> str:
        return next((spec.name for spec in origins.importing_modules()), self.target)

    def importing(self) -> bool:
        """Packages may have started threads that go on between imports, or forked."""
        return bool(self.target) and os.getpid() == self.launcher.pid

    def on_read(self, name: bytes) -> None:
        if self.importing():
            self.note_read(self.current_module(), name)

    def note_read(self, module: str, name: bytes) -> None:
        if name in variables.PER_ATTEMPT and name in self.base:
            self.exclude(f"{module} reads {os.fsdecode(name)} when it is imported")
        self.packages.of(module, self.step).reads.setdefault((module, name), self.step)

    def on_iterate(self) -> None:
        if self.importing():
            self.iterating.add(self.current_module())

    def on_write(self, name: bytes, value: bytes | None) -> None:
        if self.importing():
            self.written[name] = value
            self.count += 1
            self.packages.of(self.current_module(), self.step).writes.append(
                (self.count, name, value)
            )

    def on_alarm(self, *_: object) -> None:
        self.stalled += TAKEOVER_IMPORT_SECONDS
        if self.target and (self.stalled >= IMPORT_SECONDS or self.launcher.wants_takeover()):
            self.exclude(f"importing {self.current_module()} took more than {self.stalled} s")

    def reset_alarm(self) -> None:
        self.stalled = 0
        _signal.setitimer(_signal.ITIMER_REAL, TAKEOVER_IMPORT_SECONDS, TAKEOVER_IMPORT_SECONDS)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if target is not None or not self.importing():
            return None
        self.reset_alarm()
        spec = origins.find(name, path, self)
        importer = self.packages.of(self.current_module(), self.step)
        if spec is None:
            if path is None:
                importer.failed_imports.add(name)
        elif origins.is_being_imported(name):
            self.record_module(name, spec)
            importer.dependencies.add(self.packages.name_for(name))
        return spec

    def record_module(self, name: str, spec: ModuleSpec) -> None:
        kind = self.origins.of(spec)
        if kind == origins.USER or name in self.excluded:
            if not origins.importing_modules():
                raise ImportRefused
            reason = (
                f"{self.current_module()} imports {name}, which is not installed but the user's own"
            )
            self.exclude(self.excluded.get(name, reason))
        self.tried.add(name)
        self.rng.watch_import(name, spec.loader)
        self.entries.setdefault(name, self.step.context)
        package = self.packages.of(name, self.step)
        if name == package.name:
            package.installed, package.origin = kind == origins.INSTALLED, spec.origin
        if spec.has_location and spec.origin:
            self.stamps[spec.origin] = origins.stamp(spec.origin)

    def apply_context(self, context: ImportContext, root: str = "") -> None:
        """Makes the process look as the worker did at that import."""
        if context is not self.step.context:
            wanted = variables.changed(self.base, {**self.written, **context.changes})
            variables.assign(variables.difference(variables.current(), wanted))
        sys.path[:] = context.path + [f for f in self.added_dirs if f not in context.path]
        # The worker may be of the first attempt, and lack this one's --restart-args.
        first = len(self.argv) - self.launcher.settings["restart_args"]
        added = self.argv[first:] if context.argv[1:] == self.argv[1:first] else []
        sys.argv[:] = context.argv + added
        os.chdir(context.cwd if os.path.isdir(context.cwd) else self.launcher.cwd)
        self.step = ImportStep(self.step.number + 1, context, root)

    def wants(self, name: str) -> bool:
        return name not in sys.modules and name not in self.tried

    def load(self, name: str, context: ImportContext) -> None:
        self.tried.add(name)
        self.apply_context(context, name)
        before = ProcessState()
        self.target = name
        self.import_with_blocked(name, context.blocked)
        self.check_import()
        self.target = ""
        after = ProcessState()
        self.added_dirs += [directory for directory in after.path if directory not in before.path]
        root = self.packages.of(name, self.step)
        self.packages.record_new_modules(self.step, root)
        for effect in after.changes_since(before, context.logs):
            self.count += 1
            root.effects.append((self.count, effect))
        self.record_step_effects(name)

    def record_step_effects(self, name: str) -> None:
        """The effects that depend on what the script has done by the time of the import."""
        try:
            effects = self.rng.take(name, self.step.loaded)
            effects += [
                (name, effect) for refs in self.stream_references for effect in refs.take(name)
            ]
        except NotReproducible as reason:
            self.target = name
            self.exclude(str(reason))
        effects += [(name, effect) for effect in self.output.take()]
        self.packages.add_effects(self.step, effects + self.warnings.take_filters(name))

    def import_with_blocked(self, name: str, blocked: tuple[str, ...]) -> None:
        modules: dict[str, Any] = sys.modules
        present = {module: modules[module] for module in blocked if module in modules}
        modules.update(dict.fromkeys(blocked))
        self.try_import(name)
        for module in blocked:
            modules.pop(module, None)
        modules.update(present)

    def try_import(self, name: str) -> None:
        found = len(self.entries)
        _signal.signal(_signal.SIGALRM, self.on_alarm)
        self.reset_alarm()
        try:
            __import__(name)
        except BaseException as error:
            begun = list(self.entries)[found:]
            failed = next((module for module in begun if module not in sys.modules), None)
            # The live worker has met such an error too, as it tried for something optional.
            if failed and not isinstance(error, ImportError):
                self.target = failed
                self.exclude(f"importing {name} ended with {error!r}")
            for remnant in [module for module in begun if module.startswith(f"{failed}.")]:
                sys.modules.pop(remnant, None)
        finally:
            _signal.setitimer(_signal.ITIMER_REAL, 0)
            if _signal.getsignal(_signal.SIGALRM) == self.on_alarm:
                _signal.signal(_signal.SIGALRM, self.alarm)

    def check_import(self) -> None:
        if cuda.has_context(exclusive_only=self.launcher.settings["cuda"]):
            self.exclude(f"{self.target} takes GPU memory when it is imported")
        if not self.cuda_has_started and cuda.is_initialised():
            self.cuda_has_started = True
            for name in cuda.DEVICE_VARIABLES:
                self.note_read(self.target, name)
        while self.iterating:
            module = self.iterating.pop()
            self.have_iterated.add(self.packages.name_for(module))
            values = list(namespace_of(sys.modules.get(module)).values())
            if any(type(value) is dict and "LONGBOAT_GENERATION" in value for value in values):
                self.target = module
                self.exclude(f"{module} keeps a copy of the environment when it is imported")
