"""What keeping the training state costs, and how much time it saves when workers are killed."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest.mock import patch

from nodes import free_port
from probes import scratch
from report import named_table
from training import Job, Setup, whole_lines

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("BENCH_PEERS", HERE.parent / ".venv"))
PACKAGES = {"lm-resiliency": "lm-resiliency-0.2.0", "DLRover": "dlrover-0.6.1"}
# The steps between each peer's saves, in the jobs with kills.
INTERVALS = {"async_save": 10, "torch.save": 30, "lm-resiliency": 10, "DLRover": 5}
KILL_INTERVAL, STEPS_BEFORE_A_KILL = 15, 35


@dataclass
class Choices:
    sizes: list[int] | None = None
    keepers: list[str] | None = None
    repeats: int | None = None


CHOSEN = Choices()


def chosen(*keepers: str) -> list[str]:
    return [name for name in keepers if not CHOSEN.keepers or name in CHOSEN.keepers]


@contextmanager
def dlrover_saver(run: str) -> Iterator[None]:
    command, pipe = [sys.executable, str(HERE / "state_keepers.py")], subprocess.PIPE
    env = {**os.environ, "TORCHELASTIC_RUN_ID": run}
    try:
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as saver:
            assert saver.stdout and saver.stdout.readline()
            yield
    finally:
        shutil.rmtree(f"/tmp/ckpt_sock/{run}", ignore_errors=True)
        for path in Path("/dev/shm").glob(f"{run}_*"):
            path.unlink()


@contextmanager
def job_of(launcher: str, loop: str, keeper: str, mib: int, every: int) -> Iterator[Job]:
    with scratch() as directory, ExitStack() as cleanup:
        cleanup.enter_context(patch.dict(os.environ, DLROVER_LOG_LEVEL="ERROR"))
        os.environ.pop("DLROVER_MASTER_ADDR", None)  # to which it would report
        if keeper in PACKAGES:
            os.environ["PYTHONPATH"] = str(PEERS / PACKAGES[keeper])
        if keeper == "DLRover":
            cleanup.enter_context(dlrover_saver(directory.name))
        words = [f"--rdzv-id={directory.name}", "--rdzv-backend=c10d"]
        words += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
        words += [f"--max-restarts={(CHOSEN.repeats or 3) + 2}"]  # so that an error soon shows
        words += ["--nproc_per_node=1"] * (loop == "commit")
        words += map(str, [HERE / "state_worker.py", loop, directory, keeper, mib, every])
        (directory / "records").touch()
        job = Job(Setup("torch", launcher), directory, words, cleanup)
        job.add_node()
        yield job


def records(job: Job, key: str) -> list[dict[str, float]]:
    return [each for each in map(json.loads, whole_lines(job.directory / "records")) if key in each]


def time_restores(job: Job, source: str | None) -> float:
    """Each start is killed, and the launcher makes the next. `source` is Longboat's."""
    first, count = len(records(job, "restored")), CHOSEN.repeats or 3
    times = []
    for index in range(first, first + count):
        if source == "directory":
            job.nodes[-1].process.terminate()
            job.nodes.pop().process.wait()
            index = len(records(job, "restored"))
            job.add_node()
        job.wait_for("a restore", lambda: records(job, "restored")[index:])  # noqa: B023
        record = records(job, "restored")[index]
        if not record["restored"]:
            raise job.fail("nothing was restored")
        if source:
            job.wait_for("its event", lambda: job.nodes[-1].events("state_restored"))
            if job.nodes[-1].events("state_restored")[-1]["source"] != source:
                raise job.fail(f"the state was not restored from {source}")
        times.append(record["restore"])
    return median(times)


def measure_commits(keeper: str, mib: int) -> dict[str, list[float]]:
    """The seconds for which a commit blocks, its CPU seconds, and the seconds of a restore."""
    with job_of("plain", "commit", keeper, mib, every=1) as job:
        for number in range(1, 6):  # one at a time, since all may take longer than a wait
            job.wait_for("a commit", lambda: len(records(job, "blocked")) >= number)  # noqa: B023
        if keeper == "a plain copy":
            job.wait_for("the last copy", lambda: job.nodes[0].events("attempt_failed"))
            restore = math.nan
        else:
            restore = time_restores(job, "memory" if keeper == "Longboat" else None)
        commits = records(job, "blocked")
        rows = {keeper: [*(median(x[key] for x in commits) for key in ("blocked", "cpu")), restore]}
        if keeper == "Longboat":
            restore = time_restores(job, "directory")
            rows["Longboat, from the directory"] = [math.nan, math.nan, restore]
        return rows


def state_commit() -> None:
    for mib in CHOSEN.sizes or [30, 300, 3072]:
        keepers = ["a plain copy", *chosen("Longboat", *INTERVALS)]
        found = {name: row for x in keepers for name, row in measure_commits(x, mib).items()}
        peers = ["async_save", "a plain copy", "torch.save"]
        bases = [found.get(peer, [math.nan] * 3)[column] for column, peer in enumerate(peers)]
        rows = {
            name: [cell for value, base in zip(row, bases) for cell in (value * 1e3, value / base)]
            for name, row in found.items()
        }
        columns = ["blocks, ms", "x async_save", "CPU ms", "x copy", "restore, ms", "x torch.load"]
        named_table(f"Keeping and restoring {mib:,} MiB", columns, rows)


@dataclass
class Progress:
    steps_a_second: float  # new ones
    bare_step: float  # the seconds of a step without its commit
    steps_repeated: float  # for each kill
    standstill: float  # the seconds from a kill to the end of the next start's first step


def measure_progress(launcher: str, keeper: str, mib: int, every: int) -> Progress:
    kills = CHOSEN.repeats or 2
    with job_of(launcher, "train", keeper, mib, every) as job:

        def steps() -> list[dict[str, float]]:
            return [record for record in records(job, "step") if record["rank"] == 1]

        job.wait_for("the first steps", lambda: len(steps()) >= STEPS_BEFORE_A_KILL)
        if job.setup.has_standbys:
            job.wait_for("standbys", job.nodes[0].has_ready_standbys)
        victims: dict[float, float] = {}  # when each was killed, by pid
        for _ in range(kills):
            job.wait_for("a new start's step", lambda: steps()[-1]["pid"] not in victims)
            pid = steps()[-1]["pid"]
            victims[pid] = time.monotonic()
            os.kill(int(pid), signal.SIGKILL)
            time.sleep(KILL_INTERVAL)
        seconds, made = time.monotonic() - min(victims.values()), steps()
    before = [each for each in made if each["pid"] == next(iter(victims))]
    new = max(each["step"] for each in made) - before[-1]["step"]
    stills = [
        next((x["at"] for x in made if x["at"] > at and x["pid"] != pid), math.nan) - at
        for pid, at in victims.items()
    ]
    return Progress(
        new / seconds,
        median(each["seconds"] for each in made),
        (len(made) - len(before) - new) / kills,
        median(stills),
    )


def state_goodput() -> None:
    for mib in CHOSEN.sizes or [300]:
        found = {}
        for keeper in chosen("Longboat"):
            found["Longboat --standby"] = measure_progress("standby", keeper, mib, every=0)
            found["the same, every=1"] = measure_progress("standby", keeper, mib, every=1)
        for keeper in chosen(*INTERVALS):
            found[f"torchrun, {keeper}"] = measure_progress(
                "torchrun", keeper, mib, INTERVALS[keeper]
            )
        bare_step = min(each.bare_step for each in found.values())
        of_peers = (each.steps_a_second for name, each in found.items() if "torchrun" in name)
        best = max(of_peers, default=0) or math.nan
        rows = {
            name: [
                each.steps_a_second * bare_step * 100,
                each.steps_a_second / best,
                each.steps_repeated,
                each.standstill * 1e3,
            ]
            for name, each in found.items()
        }
        columns = ["% in new steps", "x the best peer", "steps repeated", "ms to the next step"]
        named_table(f"A kill every {KILL_INTERVAL} s, with {mib:,} MiB", columns, rows)


SUITES = [state_commit, state_goodput]
