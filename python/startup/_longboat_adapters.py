"""Under --state-dir, routes a few of the frameworks' functions through Longboat's adapters.

A function is wrapped when its module has loaded, and the adapter is imported when it is called.
The adapter's function gets the original, and then the arguments.
"""

import os
import sys

from _longboat_imports import after_import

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


def install() -> None:
    after_import(TARGETS, wrap)
