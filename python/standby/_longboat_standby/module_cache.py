"""After a takeover: keeps preloaded packages out of sys.modules until the script imports them.

At that import it checks that the variables and paths are those that the package was preloaded with,
and replays the import's effects. If they are not, the process starts again cold, unless the script
has gone too far to be run twice.

The first import of a submodule that is in sys.modules already asks no finder, so two other hooks
are used. Python takes a module's lock if its spec is marked as initializing, and finds the lock by
calling an entry of _module_locks, so a stub is put there. `from package import part` imports
nothing if the name is there, so such names are removed, and served by the package's __getattr__.
"""

from __future__ import annotations

import _frozen_importlib
import os
import sys
import time
from _frozen_importlib import ModuleSpec

from . import checks, cuda, variables
from .effects import NotReproducible, bind
from .import_log import blocked_modules
from .launcher import descriptors, flush_output, read_file
from .packages import any_installed, dependency_closure, namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from .effects import Effect
    from .packages import ImportStep, Package
    from .preloader import Preloader

COLD_START_SECONDS = 30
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


def sockets_and_children() -> set[str]:
    children = f"/proc/self/task/{os.getpid()}/children"
    pids = read_file(children).decode().split() if os.path.exists(children) else []
    return {*pids, *(target for target in descriptors().values() if target.startswith("socket:"))}


def in_the_script() -> bool:
    """And not in another thread, or in a function that runs at exit."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name in ("<module>", "_run_module_as_main", "_find_and_load")


class PreloadedSpec(ModuleSpec):
    """Python moves a module to the end of sys.modules once it has loaded, and then marks its spec
    as done. The lazy parts that came back with it belong after it, so they are moved then."""

    later: Sequence[str] = ()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            names = [module for module in self.later if module in sys.modules]
            # No Python code runs within this call, so no other thread finds one of them missing.
            sys.modules.update(zip(names, map(sys.modules.pop, names)))


class ModuleCache:
    def __init__(
        self, preloader: Preloader, cuda_settings: variables.Table | None, unread: set[bytes]
    ) -> None:
        self.packages = preloader.packages
        self.unread = unread  # variables that no native code can have read
        self.blocked_by_packages = set(blocked_modules())
        self.launcher = preloader.launcher
        self.origins = preloader.origins
        self.hidden = {name: p for name, p in preloader.packages.all.items() if p.name in p.modules}
        self.requested: set[str] = set()  # each is revealed by the thread that asked for it
        self.base = variables.current()
        self.path = preloader.initial_context.path
        # What packages have set, as (value before, value after): not the script's doing.
        self.written: dict[bytes, tuple[bytes | None, bytes | None]] = {}
        # Variables that the script may yet set: what another value would mean, and the right ones.
        self.expected: dict[bytes, tuple[str, set[bytes | None]]] = {}
        self.cuda_settings = cuda_settings  # None unless the standby has started CUDA
        self.sockets_and_children = sockets_and_children()
        self.deadline = time.monotonic() + COLD_START_SECONDS

    def hide(self) -> None:
        for name, package in self.hidden.items():
            for module in package.modules:
                if module in sys.modules:
                    package.modules[module] = sys.modules.pop(module)
            parent, _, child = name.rpartition(".")
            namespace_of(sys.modules.get(parent)).pop(child, None)
        os.register_at_fork(after_in_child=self.launcher.close)
        self.close_if_done()

    def close_if_done(self) -> None:
        may_start_cold = self.expected or self.cuda_settings is not None
        if not may_start_cold and not any_installed(self.hidden.values()):
            self.launcher.close()

    def try_cold_start(self, reason: str) -> None:
        """Returns only if that would repeat real work, or break a connection to other ranks."""
        ours = os.getpid() == self.launcher.pid and in_the_script()
        if (
            ours
            and time.monotonic() < self.deadline
            and sockets_and_children() <= self.sockets_and_children
        ):
            flush_output()
            self.launcher.start_cold(reason)

    def start_cold_or_warn(self, reason: str) -> None:
        self.try_cold_start(reason)
        warning = f"longboat: warning: {reason}, but it is too late to start cold\n"
        os.write(2, warning.encode(errors="replace"))

    def on_write(self, name: bytes, value: bytes | None) -> None:
        self.written.pop(name, None)
        self.check_cuda_setting(name, value)
        if name in self.expected:
            reason, values = self.expected.pop(name)
            if value not in values:
                self.start_cold_or_warn(reason)
            elif len(values) > 1:
                self.expected[name] = (reason, values - {value})
            self.close_if_done()

    def check_cuda_setting(self, name: bytes, value: bytes | None) -> None:
        if self.cuda_settings is None or os.getpid() != self.launcher.pid:
            return
        if name.startswith(cuda.PREFIX) and value != self.cuda_settings.get(name):
            self.start_cold_or_warn(
                f"the script changes {os.fsdecode(name)}, and the standby has started CUDA"
            )
            self.cuda_settings = None  # one warning is enough
            self.close_if_done()

    def differences(self, step: ImportStep) -> dict[bytes, bytes | None]:
        """Between the variables that the script has made now, and those that a step was given."""
        undone = {name: before for name, (before, _) in self.written.items()}
        now = variables.changed(variables.current(), undone)
        return variables.difference(variables.changed(self.base, step.context.changes), now)

    def find_preloaded(self, name: str) -> ModuleSpec | None:
        if name not in self.hidden:
            return None
        self.requested.add(name)
        try:
            self.check_all(dependency_closure(name, self.hidden))
        except Exception as error:
            self.start_cold_or_warn(f"the standby failed: {error!r}")
        return PreloadedSpec(name, self) if name in self.hidden else None  # type: ignore[arg-type]

    def check_all(self, packages: list[Package]) -> None:
        if sys.path != self.path and (why := checks.shadowed(packages, sys.path, self.origins)):
            self.try_cold_start(why)
            if checks.shadowed(packages[:1], sys.path, self.origins):
                del self.hidden[packages[0].name]
                return
            self.start_cold_or_warn(why)
        for package in packages:
            self.check(package, packages[0].first)
        together = (p for p in packages if p.installed and p.first is packages[0].first)
        if package_of_step := next(together, None):
            self.check_unseen_reads(package_of_step, packages[0].first)

    def check(self, package: Package, present: ImportStep) -> None:
        """Steps after the present one are lazy imports, which a cold start would make later."""
        if package.name in sys.modules:
            self.try_cold_start(f"the script loads {package.name} in a way of its own")
        for missing in package.failed_imports.difference(self.packages.known):
            if sys.modules.get(missing) is not None:
                self.try_cold_start(
                    f"{package.name} looks for {missing}, which the script provides"
                )
        differences: dict[ImportStep, dict[bytes, bytes | None]] = {}
        for (module, name), step in package.reads.items():
            if step.number <= present.number:
                if step not in differences:
                    differences[step] = self.differences(step)
                if name in differences[step]:
                    self.start_cold_or_warn(checks.stale_reading(module, name))
            elif name in step.context.changes:
                self.expect(module, name, step.context.changes[name])

    def check_unseen_reads(self, package: Package, present: ImportStep) -> None:
        """Neither a look into sys.modules nor C's getenv can be watched."""
        then = f"when the standby imported {package.name}"
        blocked = set(present.context.blocked)
        for module in sorted((blocked ^ set(blocked_modules())) - self.blocked_by_packages):
            was = "was" if module in blocked else "was not"
            self.try_cold_start(f"{module} {was} blocked in sys.modules {then}")
        for name in self.differences(present):
            if not name.startswith(variables.PLACEMENT) and name not in self.unread:
                self.try_cold_start(
                    f"{os.fsdecode(name)} had another value {then}, and native code may read it; "
                    "if it differs in every start, set it after the imports"
                )

    def expect(self, module: str, name: bytes, value: bytes | None) -> None:
        if variables.table().get(name) != value:
            self.expected.setdefault(name, (checks.stale_reading(module, name), set()))[1].add(
                value
            )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        """Python takes whatever a loader has left in sys.modules."""
        name = placeholder.__name__
        packages = dependency_closure(name, self.hidden)
        packages = [p for p in packages if p.name == name or p.name not in self.requested]
        modules = {key: value for package in packages for key, value in package.modules.items()}
        # An object's __del__ at exit may need the modules that were loaded before its own.
        known = self.packages.known
        order = sorted(modules, key=known.__getitem__)
        sys.modules.update({module: modules[module] for module in order})
        placeholder.__spec__.later = [module for module in order if known[module] > known[name]]
        for package in packages:
            self.hidden.pop(package.name, None)
            parent, _, child = package.name.rpartition(".")
            if package.name in modules:  # or another thread has put it back
                namespace_of(sys.modules.get(parent))[child] = modules[package.name]
            # Python blanks the names of a module that is still held at exit, before it frees them.
            package.modules = {}
        self.replay_packages(packages)
        self.replay_steps(packages)
        self.close_if_done()

    def replay_packages(self, packages: list[Package]) -> None:
        for _, name, value in sorted(write for package in packages for write in package.writes):
            before = self.written.get(name, (variables.current().get(name), None))[0]
            self.written[name] = (before, value)
            variables.assign({name: value})
        effects = sorted(effect for package in packages for effect in package.effects)
        self.run_effects([effect for _, effect in effects])

    def replay_steps(self, packages: list[Package]) -> None:
        """Those up to the present import happen now, and later ones when the script makes them."""
        names = {package.name for package in packages}
        steps = {step.number: step for package in packages for step in package.steps}
        for number, step in sorted(steps.items()):
            has_root = self.packages.name_for(step.root) in names
            if number <= packages[0].first.number:
                self.replay_step(step, None if has_root else names)
            elif has_root:
                LazyHook(step, bind(self.replay_step, step, None))
            if has_root:  # or the objects in these namespaces would never be finalised
                step.parents, step.trigger_names = [], []

    def replay_step(self, step: ImportStep, only: set[str] | None) -> None:
        """After an edit, a script may import only some of the packages that a step brought in."""
        due = [effect for name, effect in step.effects if only is None or name in only]
        step.effects = [entry for entry in step.effects if entry[1] not in due]
        self.run_effects(due)

    def run_effects(self, effects: list[Effect]) -> None:
        for effect in effects:
            try:
                effect()
            except NotReproducible as reason:
                self.start_cold_or_warn(str(reason))
            except (OSError, ValueError):  # a closed stream, or a handler outside the main thread
                continue
