"""Checks that what was preloaded is what a cold start would load. Each returns why not, or None."""

from __future__ import annotations

import os
import sys
import time

from . import origins, variables
from .import_log import SourceFile
from .launcher import read_file
from .patches import RANK_PATCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .packages import Package
    from .variables import Table

# On a slow file system only so many files are looked at, beyond each package's first.
FILES_ALWAYS_CHECKED = 200
FILE_CHECK_SECONDS = 0.008
# Libraries may put these names together, so that they are in no file.
FAMILIES = tuple(
    b"OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ DNNL_ ONEDNN_ CUDA_ CUBLAS CUDNN_ NCCL_ GLOO_ UCX_ FI_ OMPI_ "
    b"HIP_ HSA_ ROCR_ FLAGS_ GLOG_ PYTORCH_ ATEN_ TF_ XLA_ JAX_ LC_ LD_ MALLOC_".split()
)
# A takeover waits for the search of at most this much.
CHUNK_BYTES = 1 << 20
OVERLAP_BYTES = 256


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


def library_chunks() -> Iterator[tuple[str, int, int]]:
    """The parts of the loaded libraries that can hold constants, as path, offset and length."""
    for line in read_file("/proc/self/maps").splitlines():
        addresses, modes, offset, _, _, *path = line.split(None, 5)
        if path and b".so" in path[0] and modes.startswith(b"r-"):
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            for at in range(0, high - low, CHUNK_BYTES):
                length = min(CHUNK_BYTES, high - low - at) + OVERLAP_BYTES
                yield os.fsdecode(path[0]), int(offset, 16) + at, length


def named_in(path: str, offset: int, length: int, names: set[bytes]) -> set[bytes]:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(length)
    except OSError:
        return names
    if length >= 0:
        return {name for name in names if name + b"\0" in data}
    if b"ctypes" not in data and b"cffi" not in data:
        return set()
    return {name for name in names if b"b'%s'" % name in data or b'b"%s"' % name in data}


class NativeReads:
    """Finds the variables that no native code can have read, since no loaded library has the name.
    C's getenv cannot be watched, so any other variable that differs means a cold start."""

    def __init__(self) -> None:
        self.unread: set[bytes] = set()
        self.named: set[bytes] = set()
        self.searched: dict[tuple[str, int, int], set[bytes]] = {}

    def search(
        self, names: Iterable[bytes], files: Iterable[str], wants_takeover: Callable[[], bool]
    ) -> None:
        """`files` are modules, which may call C's getenv themselves."""
        names = {name for name in names if not name.startswith(FAMILIES)} - self.named
        if not names:
            return
        for chunk in [*((f, 0, -1) for f in files if f.endswith(".py")), *library_chunks()]:
            if wanted := names - self.named - self.searched.setdefault(chunk, set()):
                if wants_takeover():
                    self.unread -= self.named
                    return
                self.named |= named_in(*chunk, wanted)
                self.searched[chunk] |= wanted
        self.unread = names - self.named
