"""Python imports this as sitecustomize. It installs the hooks that Longboat has put beside it.

Any Python can run this file, and it leaves no trace but the hooks' finders.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

# These stay on PYTHONPATH, since the process that they are meant for may be a child of this one.
INHERITED_HOOKS = ("_longboat_adapters", "_longboat_exec")
HOOKS = ("_longboat_fault_handler",) + INHERITED_HOOKS + ("_longboat_servers",)  # noqa: RUF005


def begin():  # type: () -> list[Any]
    here = os.path.dirname(__file__)
    names = [name for name in HOOKS if os.path.exists(os.path.join(here, name + ".py"))]
    # Python 2 has other finders, and no fault handler.
    hooks = [__import__(name) for name in names] if hasattr(sys, "implementation") else []
    for hook in hooks:
        hook.install()
    for name in names + ["_longboat_imports"]:  # noqa: RUF005
        sys.modules.pop(name, None)
    sys.path[:] = [directory for directory in sys.path if directory != here]
    sys.path_importer_cache.pop(here, None)
    if not any(name in INHERITED_HOOKS for name in names):
        directories = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        rest = [directory for directory in directories if os.path.abspath(directory) != here]
        if rest:
            os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    return hooks


installed = begin()
# The real sitecustomize takes this one's place. If there is none, site expects this ImportError.
itself = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    for hook in installed:
        if hasattr(hook, "before_script"):
            hook.before_script()
