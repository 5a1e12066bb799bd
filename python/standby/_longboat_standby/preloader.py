"""Imports modules ahead of the script, and notes what they read and do.

A half-finished import cannot be undone. So when one turns out to be unfit for preloading, the
standby runs its command again and leaves that module out.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import cuda, places, variables
from .effects import Differs, State
from .generators import Generators
from .packages import Packages, Step, namespace_of
from .recipe import Context
from .streams import NAMES, Holders, Output
from .warning_filters import Warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

    from .launcher import Launcher

MOST_FRESH_STARTS = 8
# How long one module may take to load while a takeover waits, and otherwise.
HURRIED_SECONDS = 3
PATIENT_SECONDS = 60


class NotWanted(BaseException):
    """The module is refused before any of it has run."""


class Preloader:
    def __init__(self, launcher: Launcher, where: places.Places) -> None:
        self.launcher = launcher
        self.places = where
        self.left_out: dict[str, str] = launcher.settings.get("left_out", {})
        self.packages = Packages()
        self.base = variables.current()
        self.state = State()
        self.alarm = _signal.getsignal(_signal.SIGALRM)
        self.argv = list(sys.argv)
        self.output = Output()
        self.plain = Context({}, places.first_dir() + sys.path, self.argv, launcher.cwd)
        self.step = Step(0, self.plain)
        self.target = ""  # what the step imports, while it runs
        self.entries: dict[str, Context] = {}  # what has been found, in order
        self.tried: set[str] = set()
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.written: dict[bytes, bytes | None] = {}
        self.added_dirs: list[str] = []
        self.walkers: set[str] = set()
        self.have_walked: set[str] = set()
        self.generators = Generators()
        self.count = 0
        self.stalled = 0
        self.cuda_has_started = False

    def start(self) -> None:
        self.output.capture(os.path.dirname(self.launcher.settings["recipe"]))
        variables.watch_all(self.on_write, self.on_read, self.on_walk)
        sys.meta_path.insert(0, self)
        self.warnings = Warnings(self.output, self.owner)
        self.holders = [Holders(name) for name in NAMES]
        self.packages.adopt_new_modules(self.step, None)

    def stop(self) -> None:
        """Leaves the process as it was, but for the modules."""
        self.packages.adopt_new_modules(self.step, None)
        sys.meta_path.remove(self)
        self.warnings.release()
        self.output.release()
        self.state.restore()
        variables.install({})
        variables.assign(variables.difference(variables.current(), self.base))
        sys.argv[:] = self.argv
        os.chdir(self.launcher.cwd)

    def give_up(self, reason: str) -> NoReturn:
        self.output.release()
        self.launcher.give_up(reason)

    def start_afresh(self, reason: str, left_out: dict[str, str]) -> NoReturn:
        starts = self.launcher.settings.get("starts", 0) + 1
        # Without the shim, which a cleaner of old files may have removed, it would run the script.
        has_shim = os.path.exists(os.path.join(self.launcher.directory, "sitecustomize.py"))
        if starts > MOST_FRESH_STARTS or not has_shim or self.launcher.calls():
            self.give_up(reason)
        self.output.release()
        self.launcher.run_again({"left_out": left_out, "starts": starts})

    def leave_out(self, reason: str) -> NoReturn:
        names = [spec.name for spec in places.loading(most=1000)] or [self.target]
        self.start_afresh(reason, {**self.left_out, **dict.fromkeys(names, reason)})

    def owner(self) -> str:
        return next((spec.name for spec in places.loading()), self.target)

    def importing(self) -> bool:
        """Packages may have started threads that go on between imports, or forked."""
        return bool(self.target) and os.getpid() == self.launcher.pid

    def on_read(self, name: bytes) -> None:
        if self.importing():
            self.note_read(self.owner(), name)

    def note_read(self, module: str, name: bytes) -> None:
        if name in variables.NEW_EACH_TIME and name in self.base:
            self.leave_out(f"{module} reads {os.fsdecode(name)} when it is imported")
        self.packages.of(module, self.step).reads.setdefault((module, name), self.step)

    def on_walk(self) -> None:
        if self.importing():
            self.walkers.add(self.owner())

    def on_write(self, name: bytes, value: bytes | None) -> None:
        if self.importing():
            self.written[name] = value
            self.count += 1
            self.packages.of(self.owner(), self.step).writes.append((self.count, name, value))

    def on_stall(self, *_: object) -> None:
        self.stalled += HURRIED_SECONDS
        if self.target and (self.stalled >= PATIENT_SECONDS or self.launcher.calls()):
            self.leave_out(f"importing {self.owner()} took more than {self.stalled} s")

    def note_progress(self) -> None:
        self.stalled = 0
        _signal.setitimer(_signal.ITIMER_REAL, HURRIED_SECONDS, HURRIED_SECONDS)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if target is not None or not self.importing():
            return None
        self.note_progress()
        spec = places.find(name, path, self)
        importer = self.packages.of(self.owner(), self.step)
        if spec is None:
            if path is None:
                importer.missed.add(name)
        elif places.is_being_imported(name):
            self.admit(name, spec)
            importer.needs.add(self.packages.name_for(name))
        return spec

    def admit(self, name: str, spec: ModuleSpec) -> None:
        kind = self.places.of(spec)
        if kind == places.OWN or name in self.left_out:
            if not places.loading():
                raise NotWanted
            reason = f"{self.owner()} imports {name}, which is not installed but the user's own"
            self.leave_out(self.left_out.get(name, reason))
        self.tried.add(name)
        self.generators.meet(name, spec.loader)
        self.entries.setdefault(name, self.step.context)
        package = self.packages.of(name, self.step)
        if name == package.name:
            package.installed, package.origin = kind == places.INSTALLED, spec.origin
        if spec.has_location and spec.origin:
            self.stamps[spec.origin] = places.stamp(spec.origin)

    def enter(self, context: Context, root: str = "") -> None:
        """Makes the process look as the live worker did."""
        if context is not self.step.context:
            wanted = variables.changed(self.base, {**self.written, **context.changes})
            variables.assign(variables.difference(variables.current(), wanted))
        sys.path[:] = context.path + [f for f in self.added_dirs if f not in context.path]
        sys.argv[:] = context.argv
        os.chdir(context.cwd if os.path.isdir(context.cwd) else self.launcher.cwd)
        self.step = Step(self.step.number + 1, context, root)

    def wants(self, name: str) -> bool:
        return name not in sys.modules and name not in self.tried

    def load(self, name: str, context: Context) -> None:
        self.tried.add(name)
        self.enter(context, name)
        before = State()
        self.target = name
        self.attempt_without(name, context.blocked)
        self.inspect()
        self.target = ""
        after = State()
        self.added_dirs += [directory for directory in after.path if directory not in before.path]
        root = self.packages.of(name, self.step)
        self.packages.adopt_new_modules(self.step, root)
        for effect in after.changes_since(before, context.logs):
            self.count += 1
            root.effects.append((self.count, effect))
        self.note_timely_effects(name)

    def note_timely_effects(self, name: str) -> None:
        """Those that depend on what the script has done by the time of the import."""
        try:
            effects = self.generators.take(name, self.step.loaded)
            effects += [(name, effect) for holders in self.holders for effect in holders.take(name)]
        except Differs as reason:
            self.target = name
            self.leave_out(str(reason))
        effects += [(name, effect) for effect in self.output.take()]
        self.packages.add_effects(self.step, effects + self.warnings.take_filters(name))

    def attempt_without(self, name: str, blocked: tuple[str, ...]) -> None:
        modules: dict[str, Any] = sys.modules
        present = {module: modules[module] for module in blocked if module in modules}
        modules.update(dict.fromkeys(blocked))
        self.attempt(name)
        for module in blocked:
            modules.pop(module, None)
        modules.update(present)

    def attempt(self, name: str) -> None:
        found = len(self.entries)
        _signal.signal(_signal.SIGALRM, self.on_stall)
        self.note_progress()
        try:
            __import__(name)
        except BaseException as error:
            begun = list(self.entries)[found:]
            failed = next((module for module in begun if module not in sys.modules), None)
            # The live worker has met such an error too, as it tried for something optional.
            if failed and not isinstance(error, ImportError):
                self.target = failed
                self.leave_out(f"importing {name} ended with {error!r}")
            for remnant in [module for module in begun if module.startswith(f"{failed}.")]:
                sys.modules.pop(remnant, None)
        finally:
            _signal.setitimer(_signal.ITIMER_REAL, 0)
            if _signal.getsignal(_signal.SIGALRM) == self.on_stall:
                _signal.signal(_signal.SIGALRM, self.alarm)

    def inspect(self) -> None:
        if cuda.has_context(exclusive_only=self.launcher.settings["cuda"]):
            self.leave_out(f"{self.target} takes GPU memory when it is imported")
        if not self.cuda_has_started and cuda.is_initialised():
            self.cuda_has_started = True
            for name in cuda.DEVICE_VARIABLES:
                self.note_read(self.target, name)
        while self.walkers:
            module = self.walkers.pop()
            self.have_walked.add(self.packages.name_for(module))
            values = list(namespace_of(sys.modules.get(module)).values())
            if any(type(value) is dict and "LONGBOAT_GENERATION" in value for value in values):
                self.target = module
                self.leave_out(f"{module} keeps a copy of the environment when it is imported")
