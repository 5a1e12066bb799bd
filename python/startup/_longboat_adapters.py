"""Under --state-dir, routes a few of the frameworks' functions through Longboat's adapters.

A function is wrapped when its module has loaded, and the adapter is imported when it is called.
The adapter's function gets the original, and then the arguments.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each module: its class if any, the function, the adapter, and the adapter's function.
TARGETS = {
    "transformers.trainer": ("Trainer", "train", "transformers", "_train_with_callback"),
    "transformers.trainer_utils": ("", "get_last_checkpoint", "_trainer_checkpoints", "find_last"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "fit", "lightning", "_fit_with_callback"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "fit", "lightning", "_fit_with_callback"),
}


def import_adapter(name: str) -> "Any":
    module = "longboat." + name
    try:
        __import__(module)
    except ImportError as error:
        if error.name not in ("longboat", module):
            raise
        raise ImportError(
            "--state-dir needs the launcher's release of the longboat package in the workers' "
            "Python, " + sys.executable + "; install it there, or choose another with --python"
        ) from None
    return sys.modules[module]


def wrap(module: "Any") -> None:
    from functools import wraps

    class_name, name, adapter, replacement = TARGETS[module.__name__]
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    if original is None:
        return

    @wraps(original)
    def wrapper(*args: "Any", **keywords: "Any") -> "Any":
        if not os.environ.get("LONGBOAT_STATE_DIR"):  # the script has opted out
            return original(*args, **keywords)
        return getattr(import_adapter(adapter), replacement)(original, *args, **keywords)

    setattr(owner, name, wrapper)


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        wrap(module)


class Finder:
    is_asking = False  # another hook may ask all finders too

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in TARGETS or self.is_asking:
            return None
        self.is_asking = True
        try:
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self.is_asking = False


def install() -> None:
    # A .pth file may have imported a framework already, and a standby has, out of sight.
    lookups = [sys.modules.get] + [getattr(f, "preloaded_module", None) for f in sys.meta_path]
    for lookup in filter(None, lookups):
        for module in filter(None, map(lookup, TARGETS)):
            wrap(module)
    sys.meta_path.insert(0, Finder())
