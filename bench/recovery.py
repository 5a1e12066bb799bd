"""How long real training stands still after a kill, and what being ready for one costs."""

from __future__ import annotations

import math
import os
import signal
import socket
import time
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import overhead
from nodes import kill_tree
from probes import descendants
from report import named_table
from training import Job, Setup, Stamp, job_of

TITLES = {"torch": "PyTorch", "paddle": "Paddle"}
# torchrun gives no sign of having joined as a spare.
TORCHRUN_JOINS_IN = 4


@dataclass
class Choices:
    frameworks: list[str] = field(default_factory=lambda: list(TITLES))
    repeats: int | None = None
    model: str = "small"
    device: str = "cpu"


CHOSEN = Choices()


@dataclass
class Times:
    starts: list[float] = field(default_factory=list)
    recoveries: list[float] = field(default_factory=list)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def launch(job: Job) -> None:
    job.add_node()
    if job.setup.nodes > 1:  # so that the first one coordinates
        job.wait_for("the coordinator", lambda: is_listening(job.port), pause=0.002)
        job.add_node()


def prepare_for_kill(job: Job) -> None:
    if job.setup.nodes > 1:
        spare = job.add_node()
        if job.setup.launcher == "torchrun":
            time.sleep(TORCHRUN_JOINS_IN)
        else:
            job.wait_for("the spare", lambda: "spare" in (spare.directory / "output").read_text())
    job.wait_for("a checkpoint", (job.directory / "checkpoint").exists)
    if job.setup.has_standbys:
        job.wait_for_standbys()


def kill(job: Job, workers: list[Stamp]) -> float:
    """The last worker, or all that runs on the node that does not coordinate. Returns when."""
    if job.setup.nodes > 1:
        return kill_tree(job.nodes.pop(1).process.pid)
    assert workers[-1].pid in descendants(job.nodes[0].process.pid)
    killed_at = time.monotonic()
    os.kill(workers[-1].pid, signal.SIGKILL)
    return killed_at


def check_recovery(job: Job, workers: list[Stamp]) -> None:
    if not all(worker.resumed_from for worker in workers):
        raise job.fail("a worker did not resume from the checkpoint")
    for node in job.nodes:
        for event in node.events("worker_started_cold"):
            raise job.fail(f"rank {event['rank']} started cold: {event['why']}")


def measure(setup: Setup, jobs: int, kills: int) -> Times:
    times = Times()
    for _ in range(jobs):
        with job_of(setup, "resume") as job:
            began = time.monotonic()
            launch(job)
            workers = job.next_first_step()
            times.starts.append(max(worker.at for worker in workers) - began)
            for _ in range(kills):
                prepare_for_kill(job)
                killed_at = kill(job, workers)
                workers = job.next_first_step()
                times.recoveries.append(max(worker.at for worker in workers) - killed_at)
                check_recovery(job, workers)
    return times


def compare(framework: str, nodes: int) -> dict[str, list[float]]:
    """Standbys go first, so that the cold starts find the framework in the page cache."""
    many, few = CHOSEN.repeats or 5, CHOSEN.repeats or 3
    setup = partial(Setup, framework, nodes=nodes, model=CHOSEN.model, device=CHOSEN.device)
    standby = measure(setup("standby"), jobs=1, kills=many)
    plain = measure(setup("plain"), jobs=few, kills=1)
    rows = {
        "cold start": plain.starts,
        "with --standby": standby.recoveries,
        "without": plain.recoveries,
    }
    if CHOSEN.device == "cuda":
        rows["with --standby-cuda"] = measure(setup("standby-cuda"), 1, many).recoveries
    if framework == "torch":
        kills = few if nodes == 1 else CHOSEN.repeats or 1
        rows["torchrun"] = measure(setup("torchrun"), 1, kills).recoveries
    cold = median(plain.starts)
    return {
        f"{TITLES[framework]}, {name}": [
            *(pick(seconds) * 1e3 for pick in (median, min, max)),
            median(seconds) / cold,
        ]
        for name, seconds in rows.items()
    }


def table(title: str, nodes: int) -> None:
    rows = {name: row for each in CHOSEN.frameworks for name, row in compare(each, nodes).items()}
    named_table(title, ["ms", "quickest", "slowest", "x cold start"], rows)


def recovery_worker() -> None:
    table("One of 2 workers killed, to the next finished step", nodes=1)


def recovery_node() -> None:
    table("One of 2 nodes killed, with a spare, to the next finished step", nodes=2)


def median_with_interval(values: list[float]) -> list[float]:
    """The median, and the order statistics that hold it with 95% confidence."""
    ordered = sorted(values)
    outside = max(0, math.floor((len(values) - 1.96 * math.sqrt(len(values))) / 2) - 1)
    return [median(ordered), ordered[outside], ordered[-1 - outside]]


def recovery_overhead() -> None:
    rows = {}
    for framework in CHOSEN.frameworks:
        found = overhead.measure(framework, seconds=3 * (CHOSEN.repeats or 5))
        slowdown = median_with_interval([(ratio - 1) * 100 for ratio in found.ratios])
        rows[TITLES[framework]] = [found.step_seconds * 1e3, *slowdown, found.cpu_share * 100]
    columns = ["ms a step", "% slower", "at least", "at most", "% of the CPU time"]
    named_table("Steady training with ready standbys and heartbeats", columns, rows)


SUITES = [recovery_worker, recovery_node, recovery_overhead]
