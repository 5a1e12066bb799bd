"""Checks that what was preloaded is what a cold start would load. Each returns why not, or None."""

from __future__ import annotations

import os
import sys
import time

from . import origins, variables
from .import_log import SourceFile
from .patches import RANK_PATCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from .packages import Package
    from .variables import Table

# On a slow file system only so many files are looked at, beyond each package's first.
FILES_ALWAYS_CHECKED = 200
FILE_CHECK_SECONDS = 0.008


def names_in(directory: str) -> set[str]:
    try:
        return set(os.listdir(directory or ".")) - {"__pycache__"}
    except OSError:
        return set()


LISTINGS: dict[tuple[int, ...], set[str]] = {}


def stems_in(directory: str) -> set[str]:
    """Remembered, since a script may lie among a great many files."""
    stamp = origins.stamp(directory or ".")
    if stamp not in LISTINGS:
        LISTINGS[stamp] = {name.partition(".")[0] for name in names_in(directory)}
    return LISTINGS[stamp]


class SiteDirs:
    """Installing or removing anything changes the names in a site directory. In the others on
    sys.path only an installer's records count, since the job may write its own files there."""

    def __init__(self, module_origins: origins.Origins) -> None:
        self.sites = module_origins.sites
        directories = [*module_origins.sites, *module_origins.other_dirs(sys.path)]
        self.directories = {
            directory: (origins.stamp(directory), self.names(directory))
            for directory in directories
        }

    def names(self, directory: str) -> set[str]:
        return {
            n for n in names_in(directory) if directory in self.sites or n.endswith(".dist-info")
        }

    def changed(self) -> str | None:
        for directory, (stamp, names) in self.directories.items():
            if origins.stamp(directory) != stamp and (different := names ^ self.names(directory)):
                return f"{min(different)} was installed or removed after the standby had started"
        return None


def changed_file(packages: Iterable[Package], stamps: dict[str, tuple[int, ...]]) -> str | None:
    firsts = [p.origin for p in packages if p.installed and p.origin and p.origin in stamps]
    deadline = time.monotonic() + FILE_CHECK_SECONDS
    for count, path in enumerate([*firsts, *reversed(stamps)]):
        if origins.stamp(path) != stamps[path]:
            return f"{path} has changed since the standby imported it"
        if count > len(firsts) + FILES_ALWAYS_CHECKED and time.monotonic() > deadline:
            break
    return None


def edited_settings(sources: dict[str, SourceFile]) -> str | None:
    for path, source in sources.items():
        if any(b"putenv(" in line for line in source.lines):
            return f"{path} sets variables with putenv, which a standby cannot follow"
        if origins.stamp(path) != source.stamp and SourceFile.read(path).lines != source.lines:
            return f"an edit to {path} changed how it sets variables"
    return None


def shadowed(
    packages: list[Package], path: list[str], module_origins: origins.Origins
) -> str | None:
    """Whether another file would now be found in place of a module, or of one that was missing."""
    directories = [stems_in(directory) for directory in module_origins.other_dirs(path)]
    for package in packages:
        stems = {
            n for n in (package.name, *package.failed_imports) if any(n in f for f in directories)
        }
        if package.name in stems and package.origin not in (None, "built-in", "frozen"):
            spec = origins.find_in(package.name, path)
            if spec and spec.origin and spec.origin != package.origin and package.modules:
                return f"{spec.origin} now comes before the preloaded {package.name}"
        for name in package.failed_imports & stems if package.modules else ():
            if name not in sys.builtin_module_names and origins.find_in(name, path):
                return f"{package.name} looks for {name}, which now exists"
    return None


def changed_environment(old: Table, new: Table) -> str | None:
    for name in variables.difference(old, new):
        if not name.startswith(variables.PLACEMENT):
            return f"{os.fsdecode(name)} is not what the standby was started with"
    return None


def stale_reading(module: str, name: bytes) -> str:
    return f"{module} reads {os.fsdecode(name)} when it is imported, and that has changed"


def stale_after_takeover(packages: Iterable[Package], changed: Iterable[bytes]) -> str | None:
    for package in packages:
        for (module, name), step in package.reads.items() if package.modules else ():
            is_patched = name in RANK_PATCHES.get(module, ((), None))[0]
            if name in changed and name not in step.context.changes and not is_patched:
                return stale_reading(module, name)
    return None
