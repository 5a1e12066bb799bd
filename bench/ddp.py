"""The training loops that ddp_torch.py and ddp_paddle.py share: `SCRIPT resume|turns DIR`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

INPUTS, HIDDEN, CLASSES, BATCH = 64, 128, 10, 32
STEPS_BETWEEN_SAVES = 10
ACCELERATOR_SECONDS = 0.02
UNTIMED_STEPS, TIMED_STEPS = 2, 8

DIR = Path(sys.argv[2])
CHECKPOINT = DIR / "checkpoint"


def resume(
    rank: int, done: int, train: Callable[[], None], save: Callable[[int, str], None]
) -> None:
    """Knows nothing of Longboat. Each process notes when it has finished its first step."""
    for step in count(done + 1):
        train()
        if step == done + 1:
            with (DIR / "stamps").open("a") as stamps:
                stamps.write(f"{rank} {os.getpid()} {done} {time.monotonic()}\n")
        if rank == 0 and step % STEPS_BETWEEN_SAVES == 0:
            draft = DIR / f"draft.{os.getpid()}"
            save(step, str(draft))
            draft.replace(CHECKPOINT)
        time.sleep(ACCELERATOR_SECONDS)


def take_turns(rank: int, train: Callable[[], None]) -> None:
    """Trains for a turn on each order, with heartbeats for "+", and answers with its time."""
    from longboat import heartbeat

    steps = count(1)
    with (DIR / f"orders.{rank}").open("rb", 0) as orders, (DIR / "times").open("a") as times:
        while order := orders.read(1):
            for step in range(UNTIMED_STEPS + TIMED_STEPS):
                if step == UNTIMED_STEPS:
                    began = time.perf_counter()
                if order == b"+":
                    heartbeat(next(steps))
                train()
            if rank == 0:
                print((time.perf_counter() - began) / TIMED_STEPS, file=times, flush=True)


def run(rank: int, done: int, train: Callable[[], None], save: Callable[[int, str], None]) -> None:
    if sys.argv[1] == "turns":
        take_turns(rank, train)
    else:
        resume(rank, done, train, save)
