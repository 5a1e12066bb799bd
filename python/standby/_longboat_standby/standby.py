"""A standby's life: follow the live worker's imports, wait, and take over."""

from __future__ import annotations

import gc
import os
import sys

from . import checks, cuda, paddle_shortcuts, places, variables
from .native_reads import NativeReads
from .preloader import Preloader
from .recipe import Context, Reader
from .recorder import Recorder
from .repairs import REPAIRS
from .scan import Scan, read_hints
from .shelf import Shelf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .launcher import Launcher

POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 1.0
QUICK_POLLS = 20
OWN_FAILURE = 125


class Standby:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.places = places.Places()
        self.sites = checks.Sites(self.places)
        self.preloader = Preloader(launcher, self.places)
        self.recipe = Reader(launcher.settings["recipe"], self.preloader.plain)
        self.scan: Scan | None = None
        self.hints_stamp: tuple[int, ...] = ()
        self.asked: set[str] = set()
        self.cuda_settings: variables.Table | None = None  # once CUDA has been started
        self.why_no_context: str | None = None
        self.hints: list[str] = []
        self.native_reads = NativeReads()
        self.ready = self.has_been_ready = False

    def scanned(self) -> Scan:
        if not self.scan:
            self.scan = Scan(self.preloader.plain, self.places, self.launcher.command)
            self.preloader.output.take()  # Python warns of the same when it reads the script
        return self.scan

    def news(self) -> Iterator[tuple[str, Context]]:
        yield from self.recipe.more()
        if self.recipe.replaced:
            self.preloader.start_afresh("the worker has started anew", {})
        if not self.recipe.taken and not self.scan:
            yield from self.scanned().certain
        hints = self.launcher.settings["hints"]
        previous, self.hints_stamp = self.hints_stamp, places.stamp(hints)
        if self.hints_stamp != previous:
            scan = self.scanned()
            last = scan.context  # by the time of a lazy import, most scripts have set up logging
            lazy = Context(last.changes, last.path, last.argv, last.cwd, logs=True)
            self.hints = read_hints(hints)
            yield from ((name, lazy) for name in self.hints if scan.allows(name))

    def catch_up(self) -> bool:
        """False if the launcher calls first."""
        for name, context in self.news():
            self.asked.add(name)
            if self.preloader.wants(name):
                if self.launcher.calls():
                    return False
                if self.ready:
                    self.ready = False
                    self.launcher.tell("busy")
                self.preloader.load(name, context)
                self.check_cuda_settings()
        return True

    def get_ready(self) -> None:
        left_out = self.preloader.left_out
        if left_out and len(self.asked - sys.modules.keys()) > len(self.asked) / 2:
            self.preloader.give_up(next(iter(left_out.values())))
        if self.launcher.settings["cuda"] and self.cuda_settings is None:
            self.start_cuda()
        paddle_shortcuts.load_blas()
        self.preloader.packages.link()
        self.find_unread_variables()
        # The next full collection comes once the heap has grown by a quarter.
        if not self.launcher.calls():
            gc.collect()
        self.ready = self.has_been_ready = True
        self.launcher.tell("ready")

    def find_unread_variables(self) -> None:
        """A package that walks over all variables, as tqdm does, looks for those with its name."""
        packages = self.preloader.packages.all.values()
        names = {name for p in packages if p.installed for name in p.first.context.changes}
        names.update(self.scan.variables if self.scan else ())
        walkers = (os.fsencode(f"{package.upper()}_") for package in self.preloader.have_walked)
        prefixes = (*variables.PLACEMENT, *walkers)
        names = {name for name in names if not name.startswith(prefixes)}
        self.native_reads.search(names, self.preloader.stamps, self.launcher.calls)

    def start_cuda(self) -> None:
        self.preloader.enter(self.scanned().context if self.scan else self.recipe.context)
        self.cuda_settings = cuda.start()
        has_started = self.cuda_settings is not None
        self.why_no_context = cuda.make_context() if has_started else "the driver did not start"

    def check_cuda_settings(self) -> None:
        """An import that came after the context may have changed one, or the script before it."""
        if self.cuda_settings is not None:
            for name in variables.difference(self.cuda_settings, cuda.settings()):
                reason = f"{os.fsdecode(name)} changed after the standby had started CUDA"
                self.preloader.start_afresh(reason, self.preloader.left_out)

    def wait(self) -> None:
        self.preloader.start()
        polls = 0
        while self.catch_up():
            polls = polls + 1 if self.ready else 0
            if not self.ready and not self.launcher.calls():
                if self.recipe.has_changed():
                    continue
                self.get_ready()
            if self.launcher.calls(POLL_SECONDS if polls < QUICK_POLLS else IDLE_POLL_SECONDS):
                break

    def objection(self, started_with: variables.Table) -> str | None:
        packages = list(self.preloader.packages.all.values())
        changed = variables.difference(started_with, self.launcher.variables)
        sources = {**(self.scan.sources if self.scan else {}), **self.recipe.sources}
        if self.asked and not self.ready and not self.preloader.step.number:
            return "its standby had only just started"
        return (
            checks.changed_surroundings(started_with, self.launcher.variables)
            or checks.stale_after_takeover(packages, changed)
            or checks.edited_settings(sources)
            or checks.shadowed(packages, self.preloader.plain.path, self.places)
            or self.sites.changed()
            or checks.changed_file(packages, self.preloader.stamps)
        )

    def shortfall(self) -> str:
        """What makes this start slower than a warm one should be, if anything."""
        if not self.has_been_ready:
            return "its standby was still importing"
        for reason in self.preloader.left_out.values():
            return f"its standby left out a module, since {reason}"
        for name in places.FRAMEWORKS:
            if name in self.hints and name not in sys.modules:
                return f"its standby could not tell from the script how it imports {name}"
        if self.why_no_context:
            return f"its standby has no CUDA context, since {self.why_no_context}"
        return ""

    def take_over(self) -> None:
        started_with = self.launcher.variables
        self.launcher.accept()
        self.preloader.stop()
        if reason := self.objection(started_with):
            self.launcher.give_up(reason)
        changed = variables.difference(started_with, self.launcher.variables)
        variables.assign(changed)
        for module, (names, repair) in REPAIRS.items():
            if module in sys.modules and any(name in names for name in changed):
                repair(sys.modules[module])
        self.forget_dirs()
        self.preloader.packages.link()
        self.hand_over()

    def forget_dirs(self) -> None:
        """Python remembers what was in a directory, and that one did not exist."""
        installed = self.places.sites + self.places.library
        for directory, finder in list(sys.path_importer_cache.items()):
            if finder is None or not f"{directory}/".startswith(installed):
                del sys.path_importer_cache[directory]

    def hand_over(self) -> None:
        recorder = Recorder(self.launcher, self.places)
        recorder.stores.patch()
        recorder.names, recorder.sources = self.recipe.names, self.recipe.sources
        recorder.shelf = Shelf(self.preloader, self.cuda_settings, self.native_reads.unread)
        recorder.start(afresh=not self.recipe.taken)
        if self.scan:
            recorder.add_preloaded(self.preloader.entries)
        self.launcher.tell(f"warm {self.shortfall()}")
        recorder.shelf.hide()


def stand_by(launcher: Launcher) -> None:
    """Returns only as a worker. Python would run the script after any exception."""
    standby = None
    try:
        standby = Standby(launcher)
        standby.wait()
        standby.take_over()
    except BaseException as error:
        try:
            (standby.preloader if standby else launcher).give_up(f"the standby failed: {error!r}")
        finally:
            os._exit(OWN_FAILURE)
