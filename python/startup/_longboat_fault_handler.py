"""Keeps Python's fault handler in front of Paddle's, which shows no Python line."""

import sys


class Finder:
    """Finds nothing. It only learns when Paddle's core is about to be set up, and when it is."""

    core = ""

    def find_spec(self, name, path=None, target=None):  # type: (str, object, object) -> None
        if not self.core and name in ("paddle.base", "paddle.fluid"):
            import faulthandler

            if faulthandler.is_enabled():
                # Enabled afresh, it passes the signal on to Paddle's handler after its own dump.
                faulthandler.disable()
                self.core = name
        elif self.core in sys.modules and not self.is_importing():
            import faulthandler

            faulthandler.enable(2)
            # The import under way is going through the old list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def is_importing(self):  # type: () -> bool
        return getattr(sys.modules[self.core].__spec__, "_initializing", False)


def install():  # type: () -> None
    sys.meta_path.insert(0, Finder())
