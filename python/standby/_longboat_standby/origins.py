"""Where a module comes from: the standard library, an installed package, or the user."""

from __future__ import annotations

import _thread
import os
import site
import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

STANDARD, INSTALLED, USER = "standard", "installed", "own"
START_UP_HOOKS = ("sitecustomize", "usercustomize")
# These count as installed even in a build directory, since a standby without them is of no use.
FRAMEWORKS = ("torch", "torchgen", "functorch", "paddle")
SITE_ENDINGS = ("/site-packages/", "/dist-packages/", ".egg/")


def installed_names(directory: str) -> set[str]:
    """The entries of a directory that an installer has put there, as `pip install --target` does.
    An .egg-info is no sign of that: building a project leaves one beside its source."""
    names = set()
    try:
        records = [name for name in os.listdir(directory) if name.endswith(".dist-info")]
    except OSError:
        return set()
    for record in records:
        try:
            with open(os.path.join(directory, record, "RECORD"), "rb") as file:
                names |= {line.partition(b",")[0].partition(b"/")[0] for line in file}
        except OSError:  # some package managers remove it
            project = os.fsencode(record[: -len(".dist-info")].partition("-")[0].lower())
            names |= {project, project + b".py"}
    return {os.fsdecode(name) for name in names}


class Origins:
    def __init__(self) -> None:
        directories = [*getattr(site, "getsitepackages", list)(), site.USER_SITE]
        self.sites = tuple(os.path.join(directory, "") for directory in directories if directory)
        library = [os.path.dirname(os.__file__), *(f for f in sys.path if f.endswith("-dynload"))]
        self.library = tuple(os.path.join(directory, "") for directory in library)
        self.kinds: dict[tuple[str, str], str] = {}
        self.installed: dict[str, set[str]] = {}

    def of_path(self, path: str) -> str:
        path = os.path.join(path, "")
        for directory in self.sites:
            if path.startswith(directory):
                return self.of_entry(directory, path)
        if path.startswith(self.library):
            return STANDARD
        # Cluster modules add their directories through PYTHONPATH, a .pth file or sitecustomize.
        directories = (
            os.path.join(directory, "") for directory in sys.path if isinstance(directory, str)
        )
        kinds = {
            self.of_entry(f, path) for f in directories if f and f != path and path.startswith(f)
        }
        return INSTALLED if INSTALLED in kinds else USER

    def of_entry(self, directory: str, path: str) -> str:
        """Of the file or directory in `directory` that `path` lies in."""
        name = path[len(directory) :].partition("/")[0]
        if (directory, name) not in self.kinds:
            self.kinds[directory, name] = INSTALLED if self.is_installed(directory, name) else USER
        return self.kinds[directory, name]

    def is_installed(self, directory: str, name: str) -> bool:
        if name in FRAMEWORKS and os.path.isfile(f"{directory}{name}/__init__.py"):
            return True
        # In a view of installed packages, or an editable install.
        if os.path.islink(directory + name):
            directory, name = os.path.split(os.path.realpath(directory + name))
            directory = os.path.join(directory, "")
            if "-packages/" in directory:
                return True
        if directory in self.sites or directory.endswith(SITE_ENDINGS):
            return True
        if directory not in self.installed:
            self.installed[directory] = installed_names(directory)
        return name in self.installed[directory]

    def of(self, spec: ModuleSpec) -> str:
        if spec.name in START_UP_HOOKS:
            return USER
        if spec.origin in ("built-in", "frozen"):
            return STANDARD
        if spec.has_location and spec.origin:
            return self.of_path(spec.origin)
        kinds = {self.of_path(directory) for directory in spec.submodule_search_locations or ()}
        return USER if USER in kinds else INSTALLED

    def other_dirs(self, path: Sequence[str]) -> list[str]:
        """Those that are not this Python's own."""
        usual = self.sites + self.library
        return [f for f in path if isinstance(f, str) and not f"{f}/".startswith(usual)]


# The look-ups that are under way, as thread, module and finder.
PENDING_LOOKUPS: set[tuple[int, str, int]] = set()


def find(name: str, path: Sequence[str] | None, caller: object) -> ModuleSpec | None:
    """What the finders after `caller` make of a name."""
    finders: list[object] = list(sys.meta_path)
    for finder in finders[finders.index(caller) + 1 if caller in finders else 0 :]:
        find_spec = getattr(finder, "find_spec", None)
        if find_spec is None:  # an old kind of finder, whose turn must not be taken
            return None
        lookup = (_thread.get_ident(), name, id(finder))
        if lookup in PENDING_LOOKUPS:  # an import hook that asks all others, and so `caller` too
            continue
        PENDING_LOOKUPS.add(lookup)
        try:
            spec: ModuleSpec | None = find_spec(name, path, None)
        finally:
            PENDING_LOOKUPS.discard(lookup)
        if spec is not None:
            return spec
    return None


def find_in(name: str, path: Sequence[str]) -> ModuleSpec | None:
    return PathFinder.find_spec(name, list(path))


def is_being_imported(name: str) -> bool:
    """Finders are also asked by those who only want to know whether a module exists."""
    frame = sys._getframe(2)
    for _ in range(8):
        if frame.f_code.co_name == "_find_and_load_unlocked":
            return bool(frame.f_locals.get("name") == name)
        if frame.f_back is None or frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return False


def importing_modules(limit: int = 1) -> list[ModuleSpec]:
    """The modules whose import this thread is in, the innermost first."""
    specs: list[ModuleSpec] = []
    frame = sys._getframe().f_back
    while frame is not None and len(specs) < limit:
        if frame.f_code.co_name == "<module>":
            spec = frame.f_globals.get("__spec__")
            if getattr(spec, "name", None) in START_UP_HOOKS:  # beyond is Python's own start
                break
            if spec and getattr(spec, "_initializing", False):
                specs.append(spec)
        frame = frame.f_back
    return specs


def script_path() -> str | None:
    """With -c, the first argument is the script if this is torchrun's --run-path."""
    words = sys.argv[1:2] if sys.argv[0] == "-c" else sys.argv[:1]
    return os.path.abspath(words[0]) if words and os.path.isfile(words[0]) else None


def script_dirs() -> list[str]:
    """What Python puts before sys.path once it has started."""
    if getattr(sys.flags, "safe_path", False):
        return []
    if sys.argv[0] in ("-c", "-m"):
        return [os.getcwd()]
    script = os.path.realpath(sys.argv[0])
    return [script if os.path.isdir(script) else os.path.dirname(script)]


def stamp(path: str) -> tuple[int, ...]:
    """Changes when the file does. Empty if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return (status.st_ino, status.st_size, status.st_mtime_ns)
