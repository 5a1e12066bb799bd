"""A standby's main loop: preload what the worker imports, wait, and take over."""

from __future__ import annotations

import gc
import os
import sys

from . import checks, cuda, origins, patches, variables
from .import_log import ImportContext, ImportLogReader
from .module_cache import ModuleCache
from .preloader import Preloader
from .recorder import Recorder
from .script_scan import ScriptScan, read_hints

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .launcher import Launcher

POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 1.0
QUICK_POLLS = 20
STATUS_INTERNAL = 125


class Standby:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.origins = origins.Origins()
        self.sites = checks.SiteDirs(self.origins)
        self.preloader = Preloader(launcher, self.origins)
        self.import_log = ImportLogReader(
            launcher.settings["import_log"], self.preloader.initial_context
        )
        self.scan: ScriptScan | None = None
        self.hints_stamp: tuple[int, ...] = ()
        self.requested: set[str] = set()
        self.cuda_settings: variables.Table | None = None  # once CUDA has been started
        self.why_no_context: str | None = None
        self.hints: list[str] = []
        self.native_reads = checks.NativeReads()
        self.ready = self.has_been_ready = False

    def scan_script(self) -> ScriptScan:
        if not self.scan:
            self.scan = ScriptScan(
                self.preloader.initial_context, self.origins, self.launcher.command
            )
            self.preloader.output.take()  # Python warns of the same when it reads the script
        return self.scan

    def new_imports(self) -> Iterator[tuple[str, ImportContext]]:
        yield from self.import_log.read_new()
        if self.import_log.replaced:
            self.preloader.restart("the worker has started anew", {})
        if not self.import_log.consumed and not self.scan:
            yield from self.scan_script().certain
        hints = self.launcher.settings["hints"]
        previous, self.hints_stamp = self.hints_stamp, origins.stamp(hints)
        if self.hints_stamp != previous:
            scan = self.scan_script()
            last = scan.context  # by the time of a lazy import, most scripts have set up logging
            lazy = ImportContext(last.changes, last.path, last.argv, last.cwd, logs=True)
            self.hints = read_hints(hints)
            yield from ((name, lazy) for name in self.hints if scan.allows(name))

    def preload_new_imports(self) -> bool:
        """False if the launcher wants a takeover first."""
        for name, context in self.new_imports():
            self.requested.add(name)
            if self.preloader.wants(name):
                if self.launcher.wants_takeover():
                    return False
                if self.ready:
                    self.ready = False
                    self.launcher.send("busy")
                self.preloader.load(name, context)
                self.check_cuda_settings()
        return True

    def finish_preloading(self) -> None:
        excluded = self.preloader.excluded
        if excluded and len(self.requested - sys.modules.keys()) > len(self.requested) / 2:
            self.preloader.start_cold(next(iter(excluded.values())))
        if self.launcher.settings["cuda"] and self.cuda_settings is None:
            self.start_cuda()
        patches.load_blas()
        self.preloader.packages.find_dependencies()
        self.find_unread_variables()
        # The next full collection comes once the heap has grown by a quarter.
        if not self.launcher.wants_takeover():
            gc.collect()
        self.ready = self.has_been_ready = True
        self.launcher.send("ready")

    def find_unread_variables(self) -> None:
        """A package that iterates over all variables, as tqdm does, seeks those with its name."""
        packages = self.preloader.packages.all.values()
        names = {name for p in packages if p.installed for name in p.first.context.changes}
        names.update(self.scan.variables if self.scan else ())
        own_prefixes = (
            os.fsencode(f"{package.upper()}_") for package in self.preloader.have_iterated
        )
        prefixes = (*variables.PLACEMENT, *own_prefixes)
        names = {name for name in names if not name.startswith(prefixes)}
        self.native_reads.search(names, self.preloader.stamps, self.launcher.wants_takeover)

    def start_cuda(self) -> None:
        self.preloader.apply_context(
            self.scan_script().context if self.scan else self.import_log.context
        )
        self.cuda_settings = cuda.start()
        has_started = self.cuda_settings is not None
        self.why_no_context = cuda.make_context() if has_started else "the driver did not start"

    def check_cuda_settings(self) -> None:
        """An import that came after the context may have changed one, or the script before it."""
        if self.cuda_settings is not None:
            for name in variables.difference(self.cuda_settings, cuda.settings()):
                reason = f"{os.fsdecode(name)} changed after the standby had started CUDA"
                self.preloader.restart(reason, self.preloader.excluded)

    def wait(self) -> None:
        self.preloader.start()
        polls = 0
        while self.preload_new_imports():
            polls = polls + 1 if self.ready else 0
            if not self.ready and not self.launcher.wants_takeover():
                if self.import_log.has_changed():
                    continue
                self.finish_preloading()
            if self.launcher.wants_takeover(
                POLL_SECONDS if polls < QUICK_POLLS else IDLE_POLL_SECONDS
            ):
                break

    def why_cold(self, started_with: variables.Table) -> str | None:
        packages = list(self.preloader.packages.all.values())
        changed = variables.difference(started_with, self.launcher.variables)
        sources = {**(self.scan.sources if self.scan else {}), **self.import_log.sources}
        if self.requested and not self.ready and not self.preloader.step.number:
            return "its standby had only just started"
        return (
            checks.changed_environment(started_with, self.launcher.variables)
            or checks.stale_after_takeover(packages, changed)
            or checks.edited_settings(sources)
            or checks.shadowed(packages, self.preloader.initial_context.path, self.origins)
            or self.sites.changed()
            or checks.changed_file(packages, self.preloader.stamps)
        )

    def why_partly_warm(self) -> str:
        """What makes this start slower than a warm one should be, if anything."""
        if not self.has_been_ready:
            return "its standby was still importing"
        for reason in self.preloader.excluded.values():
            return f"its standby left out a module, since {reason}"
        for name in origins.FRAMEWORKS:
            if name in self.hints and name not in sys.modules:
                return f"its standby could not tell from the script how it imports {name}"
        if self.why_no_context:
            return f"its standby has no CUDA context, since {self.why_no_context}"
        return ""

    def take_over(self) -> None:
        started_with = self.launcher.variables
        self.launcher.accept_takeover()
        self.preloader.stop()
        if reason := self.why_cold(started_with):
            self.launcher.start_cold(reason)
        changed = variables.difference(started_with, self.launcher.variables)
        variables.assign(changed)
        for module, (names, patch) in patches.RANK_PATCHES.items():
            if module in sys.modules and any(name in names for name in changed):
                patch(sys.modules[module])
        self.clear_finder_caches()
        self.preloader.packages.find_dependencies()
        self.become_worker()

    def clear_finder_caches(self) -> None:
        """Python remembers what was in a directory, and that one did not exist."""
        installed = self.origins.sites + self.origins.library
        for directory, finder in list(sys.path_importer_cache.items()):
            if finder is None or not f"{directory}/".startswith(installed):
                del sys.path_importer_cache[directory]

    def become_worker(self) -> None:
        recorder = Recorder(self.launcher, self.origins)
        recorder.tcpstore.patch()
        recorder.names, recorder.sources = self.import_log.names, self.import_log.sources
        recorder.module_cache = ModuleCache(
            self.preloader, self.cuda_settings, self.native_reads.unread
        )
        recorder.start(new_log=not self.import_log.consumed)
        if self.scan:
            recorder.add_preloaded(self.preloader.entries)
        self.launcher.send(f"warm {self.why_partly_warm()}")
        recorder.module_cache.hide()


def run_standby(launcher: Launcher) -> None:
    """Returns only as a worker. Python would run the script after any exception."""
    standby = None
    try:
        standby = Standby(launcher)
        standby.wait()
        standby.take_over()
    except BaseException as error:
        try:
            (standby.preloader if standby else launcher).start_cold(
                f"the standby failed: {error!r}"
            )
        finally:
            os._exit(STATUS_INTERNAL)
