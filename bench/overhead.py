"""What ready standbys and heartbeats cost steady training.

Two runs of one job differ by more than 1%, so a single job takes short turns with and without them.
For a turn without, its workers skip their heartbeats, and the supervisor and standbys are stopped.
"""

from __future__ import annotations

import os
import random
import select
import signal
import time
from dataclasses import dataclass
from statistics import median

from nodes import PATIENCE
from training import WORKERS, Job, Setup, cpu_nanoseconds, job_of

UNBROKEN_SECONDS = 3
SETTLE_SECONDS = 0.001


@dataclass
class Overhead:
    step_seconds: float
    ratios: list[float]  # of each pair of turns: with, over without
    cpu_share: float  # of the launcher and standbys, over the workers'


class Turns:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.orders = [self._pipe(f"orders.{rank}") for rank in range(WORKERS)]
        self.times = self._pipe("times")

    def _pipe(self, name: str) -> int:
        os.mkfifo(self.job.directory / name)
        fd = os.open(self.job.directory / name, os.O_RDWR)
        self.job.cleanup.callback(os.close, fd)
        return fd

    def take(self, beats: bool) -> float:
        """Seconds for a step."""
        for fd in self.orders:
            os.write(fd, b"+" if beats else b"-")
        answer = b""
        while not answer.endswith(b"\n"):
            if not select.select([self.times], [], [], PATIENCE)[0]:
                raise self.job.fail("waited in vain for a turn")
            answer += os.read(self.times, 100)
        return float(answer)


def cpu_share(turns: Turns, others: list[int], workers: list[int]) -> float:
    """This counts the rare wake-ups that a median of turns passes over."""
    before = cpu_nanoseconds(others), cpu_nanoseconds(workers)
    end = time.monotonic() + UNBROKEN_SECONDS
    while time.monotonic() < end:
        turns.take(beats=True)
    return (cpu_nanoseconds(others) - before[0]) / (cpu_nanoseconds(workers) - before[1])


def take_pair(turns: Turns, parents_first: list[int], order: list[bool]) -> dict[bool, float]:
    """A parent is never awake to see its child stopped."""
    seconds = {}
    for is_on in order:
        for pid in reversed(parents_first) if is_on else parents_first:
            os.kill(pid, signal.SIGCONT if is_on else signal.SIGSTOP)
        time.sleep(SETTLE_SECONDS)
        seconds[is_on] = turns.take(beats=is_on)
    return seconds


def measure(framework: str, seconds: float) -> Overhead:
    with job_of(Setup(framework, "standby"), "turns", f"--hang-timeout={PATIENCE}") as job:
        turns = Turns(job)
        node = job.add_node()
        turns.take(beats=True)
        job.wait_for_standbys()
        for _ in range(50):
            turns.take(beats=True)
        workers, others = node.workers(), node.others()
        share = cpu_share(turns, others, workers)
        pairs, chance, end = [], random.Random(1), time.monotonic() + seconds
        while time.monotonic() < end:
            # The first is the guardian, which would pass SIGCONT on to the workers.
            pairs.append(take_pair(turns, others[1:], chance.sample([True, False], 2)))
    ratios = [pair[True] / pair[False] for pair in pairs]
    return Overhead(median(pair[False] for pair in pairs), ratios, share)
