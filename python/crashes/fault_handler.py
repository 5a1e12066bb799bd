"""Keeps Python's fault handler in front of Paddle's, which shows no Python line.

Workers import this as sitecustomize. Any Python can run it, and it leaves no trace but its finder.
"""

import os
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


def begin():  # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [directory for directory in sys.path if directory != here]
    sys.path_importer_cache.pop(here, None)
    directories = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    rest = [directory for directory in directories if os.path.abspath(directory) != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    if hasattr(sys, "implementation"):  # Python 2 has other finders, and no fault handler
        sys.meta_path.insert(0, Finder())


begin()
# The real sitecustomize takes this one's place. If there is none, site expects this ImportError.
itself = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
