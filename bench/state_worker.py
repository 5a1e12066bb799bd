"""A script whose steps wait as if for an accelerator: `SCRIPT commit|train DIR KEEPER MIB EVERY`.

It writes what it measures to DIR/records, as lines of JSON.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from state_keepers import KEEPERS, Keeper

LOOP, DIR, KEEPER = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
MIB, EVERY = int(sys.argv[4]), int(sys.argv[5])
PARAMETERS = 96  # each with two moments and a count
UNTIMED_STEPS, TIMED_STEPS = 4, 9 if MIB < 1000 else 5
STEP_SECONDS = max(0.1, MIB / 2048)


class AdamW(torch.optim.AdamW):  # type: ignore[misc]
    """An accelerator would do the arithmetic, so this changes only one value of each tensor."""

    views: list[Any] | None = None
    seconds = cpu_seconds = 0.0  # of the last update, without the hooks

    def allocate(self, like: Callable[[Any], Any]) -> None:
        for each in self.param_groups[0]["params"]:
            moments = {"exp_avg": like(each), "exp_avg_sq": like(each)}
            self.state[each] = {"step": torch.zeros(()), **moments}

    def tensors(self) -> list[Any]:
        return [x.detach() for each, state in self.state.items() for x in (each, *state.values())]

    def step(self) -> None:
        began, cpu = time.monotonic(), time.thread_time()
        if not self.state:
            self.allocate(torch.ones_like)
        self.views = self.views or [each.view(-1)[:1] for each in self.tensors()]
        torch._foreach_add_(self.views, 1)
        self.seconds, self.cpu_seconds = time.monotonic() - began, time.thread_time() - cpu


def note(**facts: float) -> None:
    with (DIR / "records").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "rank": dist.get_rank(), **facts}) + "\n")


def cpu_seconds() -> float:
    """Of all threads, and of the launcher's."""
    stats = Path(f"/proc/{os.getppid()}/task").glob("*/schedstat")
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in stats) / 1e9


def time_commits(keeper: Keeper, optimizer: AdamW) -> None:
    for step in range(1, UNTIMED_STEPS + TIMED_STEPS + 1):
        cpu, began = cpu_seconds(), time.monotonic()
        optimizer.step()  # whose hook waits for the last step's copy
        keeper.end_step(step)
        blocked = time.monotonic() - began - optimizer.seconds
        time.sleep(STEP_SECONDS)
        keeper.settle()
        if step > UNTIMED_STEPS:
            note(blocked=blocked, cpu=cpu_seconds() - cpu - optimizer.cpu_seconds)
    keeper.persist()


def train(keeper: Keeper, optimizer: AdamW, done: int) -> None:
    for step in count(done + 1):
        began = time.monotonic()
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.zeros(1))
        waited = time.monotonic() - began
        optimizer.step()
        keeper.end_step(step)
        note(step=step, at=time.monotonic(), seconds=waited + optimizer.seconds)


def main() -> None:
    dist.init_process_group("gloo")
    size = (MIB << 20) // (3 * 4 * PARAMETERS)
    model = torch.nn.ParameterList(torch.ones(size) for _ in range(PARAMETERS))
    optimizer = AdamW(model.parameters())
    if dist.get_world_size() > 1:  # all ranks make the same weights
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    (DIR / "saves").mkdir(exist_ok=True)
    keeper = KEEPERS[KEEPER](DIR / "saves", model, optimizer, EVERY)
    began = time.monotonic()
    done = keeper.restore()
    seconds = time.monotonic() - began
    if done and any(each.view(-1)[0] not in (done, done + 1) for each in optimizer.tensors()):
        sys.exit(f"{KEEPER} has restored something else than step {done}")
    note(restored=done, restore=seconds)
    if LOOP == "train":
        train(keeper, optimizer, done)
    elif not done:
        time_commits(keeper, optimizer)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
