"""Workers import this as sitecustomize. It installs the hooks that the launcher has put beside it.

Any Python can run this file, and it leaves no trace but the hooks' finders.
"""

import os
import sys


def begin():  # type: () -> None
    here = os.path.dirname(__file__)
    hooks = [
        name
        for name in ("_longboat_fault_handler", "_longboat_adapters")
        if os.path.exists(os.path.join(here, name + ".py"))
    ]
    if hasattr(sys, "implementation"):  # Python 2 has other finders, and no fault handler
        for name in hooks:
            __import__(name).install()
            del sys.modules[name]
    sys.path[:] = [directory for directory in sys.path if directory != here]
    sys.path_importer_cache.pop(here, None)
    if "_longboat_adapters" in hooks:  # the process that trains may be a child of this one
        return
    directories = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    rest = [directory for directory in directories if os.path.abspath(directory) != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)


begin()
# The real sitecustomize takes this one's place. If there is none, site expects this ImportError.
itself = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
