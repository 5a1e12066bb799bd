"""The shim: code that runs inside workers and standbys, before the user's script.

1. A worker logs what it imports (recorder.py, import_log.py).
2. Its standby imports the same, and records what each import reads and does (preloader.py).
3. At a takeover the standby checks that nothing has gone stale (checks.py), undoes those effects,
   hides the modules and runs the script (standby.py).
4. When the script imports a package, it gets the preloaded one, and the effects are replayed
   (module_cache.py). If that would differ from a cold start, the process starts again cold.

Every import here is at the top of a file, and is of a module that is built in or written in C. They
are all taken out of sys.modules again, so that the script finds it as it would without the shim.
"""

from __future__ import annotations

from .launcher import Launcher
from .origins import Origins
from .recorder import Recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def prepare(settings: str, directory: str) -> Callable[[], None] | None:
    """Imports what the role needs. What it returns then runs with the user's sys.path."""
    launcher = Launcher(settings, directory)
    if launcher.is_helper():
        return None
    if launcher.role == "standby":
        from .standby import run_standby

        launcher.hide_settings()
        return lambda: run_standby(launcher)

    def work() -> None:
        launcher.close()
        Recorder(launcher, Origins()).start(new_log=True)

    launcher.hide_settings()
    return work
