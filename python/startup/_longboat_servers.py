"""Has a trainer wait for its job's parameter servers, where the launcher cannot do that for it.

The launcher removes one file when trainers may start, and another when all servers listen.
"""

import os
import sys
import time

from _longboat_imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LAUNCHER_DIR = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# Where Paddle 3 and Paddle 2 have the class whose client gives up on a server that is not there.
RUNTIMES = ("paddle.distributed.ps.the_one_ps", "paddle.distributed.fleet.runtime.the_one_ps")
NOTICE_AFTER, TIMEOUT = 10, 600


def await_removal(name: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while os.path.exists(os.path.join(LAUNCHER_DIR, name)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def wrap(module: "Any") -> None:
    runtime = getattr(module, "TheOnePSRuntime", None)
    original = getattr(runtime, "_init_worker", None)
    if runtime is None or original is None:
        return

    def init_worker(*args: "Any", **keywords: "Any") -> "Any":
        if not await_removal("servers-start", NOTICE_AFTER):
            sys.stderr.write("longboat: waiting up to 10 minutes for the servers to listen\n")
            await_removal("servers-start", TIMEOUT)
        return original(*args, **keywords)

    runtime._init_worker = init_worker


def install() -> None:
    if os.environ.get("TRAINING_ROLE") == "TRAINER":
        # A standby was running already. The launcher limits this wait, and reports it.
        await_removal("trainers-wait", float("inf"))
    after_import(RUNTIMES, wrap)
