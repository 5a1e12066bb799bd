"""What the jobs with a State share: their data, their records, and stopping in the middle of a
commit or a restore."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import random
import signal
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

import longboat
from jobs import trainer

DIRECTORY = "checkpoints/state"
OPTIONS = {"every": 1, "save_interval": 1}
INPUTS, WIDTH, BATCH, LOADER_WORKERS = 16, 256, 4, 2
# They never come to that many steps or epochs.
ENDLESS = 100_000
STALL_SECONDS = 20
# An undisturbed run is told its length.
STEPS = int(os.environ.get("SOAK_STEPS", 0))

seconds = {}  # that each phase last took


class Samples:
    """Each is a little different each time, as with augmentation in the loader's workers."""

    def __len__(self):
        return 23 * BATCH * trainer.WORLD

    def __getitem__(self, index):
        values = np.random.default_rng(index).standard_normal(INPUTS + 1, np.float32)
        return values[1:] + np.float32(random.random() / 8), values[:1]


def stop_after(delay):
    """Unlike a handler of Python's, a timer's SIGSTOP comes in the middle of any call."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGSTOP)  # a struct sigevent, with SIGEV_SIGNAL
    times = (ctypes.c_long * 4)(0, 0, *divmod(int(delay * 1e9) + 1, 10**9))
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, times, None) == 0


def take_order(phase):
    """Returns how far into the phase this rank is to stop, if it is."""
    path = Path(f"stop-{phase}.{trainer.RANK}")
    with suppress(FileNotFoundError):
        order = json.loads(path.read_text())
        if order["unless"] != trainer.ATTEMPT:
            path.unlink()
            return order["delay"]
    return None


def watch(method, phase):
    original = getattr(longboat.State, method)

    def watched(*args, **keywords):
        if (delay := take_order(phase)) is not None:
            trainer.note("entered", phase=phase)
            stop_after(delay)
        began = time.monotonic()
        original(*args, **keywords)
        seconds[phase] = time.monotonic() - began
        if delay is not None:
            trainer.note("left", phase=phase)

    setattr(longboat.State, method, watched)


def begin_step(step):
    faulthandler.dump_traceback_later(STALL_SECONDS)  # the launcher cannot see a forked worker
    trainer.decide_on_last(step)


def end_step(step, arrays):
    """After the update, and before its commit. Returns whether it was the last."""
    digest = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    longboat.heartbeat(step)
    trainer.note("stepped", step=step, digest=digest, seconds=seconds)
    return step == STEPS or trainer.is_last(step)


def finish(step):
    trainer.note("finished", progress=[step])
    os._exit(0)  # to unload a framework takes longer than all the rest


# In the temporary directory, the path of a loader's socket may be too long to bind.
multiprocessing.current_process()._config["tempdir"] = "."
watch("__init__", "restoring")
watch("commit", "committing")
