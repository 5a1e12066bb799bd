"""Chooses between the two roles."""

from __future__ import annotations

from .launcher import Launcher
from .places import Places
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
        from .standby import stand_by

        launcher.settle()
        return lambda: stand_by(launcher)

    def work() -> None:
        launcher.close()
        Recorder(launcher, Places()).start(afresh=True)

    launcher.settle()
    return work
