"""One measurement of one launcher, each in a fresh directory."""

from __future__ import annotations

import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launchers import BUILD, WORKER, Launcher

IDLE_SECONDS = 3
SETTLE_SECONDS = 0.3


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as directory:
        yield Path(directory)


def start(
    command: list[str], directory: Path, more: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "XDG_STATE_HOME": str(directory), "TMPDIR": str(directory)}
    environment.update(more or {}, CUDA_VISIBLE_DEVICES="")
    if "paddle.distributed.launch" in command:  # which takes an empty list for one GPU
        del environment["CUDA_VISIBLE_DEVICES"]
    quiet = subprocess.DEVNULL
    # Hydra complains when its input ends after its workers do, so the input stays open.
    return subprocess.Popen(
        command, cwd=directory, env=environment, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
    )


def wall_seconds(launcher: Launcher, workers: int, program: list[str], written: int = 0) -> float:
    """From start to exit. The job must succeed, and leave `written` bytes or more in files."""
    with scratch() as directory:
        command = launcher.command(workers, program)
        began = time.perf_counter()
        with start(command, directory) as job:
            status = job.wait()
            seconds = time.perf_counter() - began
        size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    if status != 0 or size < written:
        raise RuntimeError(f"{command} exited with {status} and wrote {size} bytes")
    return seconds


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # it may be exiting
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid, *(below for child in children for below in descendants(child))]


@dataclass
class IdleJob:
    process: subprocess.Popen[bytes]
    stamps: Path
    workers: list[int]

    def launcher_pids(self) -> list[int]:
        return [pid for pid in descendants(self.process.pid) if pid not in self.workers]


@contextmanager
def idle_job(launcher: Launcher, workers: int) -> Iterator[IdleJob]:
    with scratch() as directory:
        stamps = directory / "stamps"
        stamps.mkdir()
        with start(launcher.command(workers, [WORKER, "idle", str(stamps)]), directory) as process:
            while len(pids := [int(path.name) for path in stamps.iterdir()]) < workers:
                if process.poll() is not None:
                    raise RuntimeError(f"{launcher.name} exited with {process.returncode}")
                time.sleep(0.01)
            time.sleep(SETTLE_SECONDS)
            try:
                yield IdleJob(process, stamps, pids)
            finally:
                for pid in pids if process.poll() is None else []:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)


def sum_of_fields(path: Path, *names: str) -> int:
    rows = (line.split() for line in path.read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in names)


def memory_and_wakeups(launcher: Launcher, workers: int) -> tuple[float, float]:
    """MiB of PSS, and context switches a second, over all of the launcher's own processes."""

    def switches(pids: list[int]) -> int:
        threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status"))
        kinds = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
        return sum(sum_of_fields(path, *kinds) for path in threads)

    with idle_job(launcher, workers) as job:
        pids = job.launcher_pids()
        before = switches(pids)
        time.sleep(IDLE_SECONDS)
        wakeups = (switches(pids) - before) / IDLE_SECONDS
        kib = sum(sum_of_fields(Path(f"/proc/{pid}/smaps_rollup"), "Pss") for pid in pids)
    return kib / 1024, wakeups


def reaction_seconds(launcher: Launcher, workers: int) -> float:
    """From SIGKILL of one worker until the last of the others has received SIGTERM."""
    with idle_job(launcher, workers) as job:
        time.sleep(random.random() if launcher.slow else 0)  # anywhere in its round of polling
        killed_at = time.monotonic()
        os.kill(job.workers[0], signal.SIGKILL)
        job.process.wait()
        stamps = [float((job.stamps / str(pid)).read_text()) for pid in job.workers[1:]]
    return max(stamps) - killed_at
