"""A job that trains for real on two workers, seen from outside."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from launchers import LONGBOAT, TORCHRUN_MODULE
from nodes import PATIENCE, TOKEN, free_port, kill_tree
from probes import descendants, scratch

WORKERS = 2
QUIET_SECONDS, QUIET_CPU_NANOSECONDS = 0.3, 10e6
ENVIRONMENT = {
    **TOKEN,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHON_EXEC": sys.executable,
}


@dataclass(frozen=True)
class Setup:
    framework: str  # "torch" or "paddle"
    launcher: str  # "standby", "standby-cuda", "plain" or "torchrun"
    nodes: int = 1
    model: str = "small"  # or "transformer", for PyTorch
    device: str = "cpu"  # or "cuda", likewise

    @property
    def has_standbys(self) -> bool:
        return self.launcher.startswith("standby")

    def command(self, port: int) -> list[str]:
        words = [f"--nnodes={self.nodes}", f"--nproc_per_node={WORKERS // self.nodes}"]
        if self.framework == "paddle":
            program = [LONGBOAT, "run"]
            words += ["--max_restart=1000"]
            meeting = [f"--master=127.0.0.1:{port}"]
        else:
            program = [
                *(TORCHRUN_MODULE if self.launcher == "torchrun" else (LONGBOAT, "torchrun"))
            ]
            words += ["--max-restarts=1000"]
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        if self.launcher == "torchrun":
            words += ["--local-addr=127.0.0.1"]
        else:
            words += ["--restart-backoff=0"]  # or kills in quick succession count as a crash loop
        if self.has_standbys:
            words += [f"--{self.launcher}"]
        return [*program, *words, *(meeting if self.nodes > 1 else [])]

    def environment(self) -> dict[str, str]:
        env = {**os.environ, **ENVIRONMENT, "BENCH_MODEL": self.model, "BENCH_DEVICE": self.device}
        env["CUDA_VISIBLE_DEVICES"] = "0" if self.device == "cuda" else ""
        if self.launcher == "torchrun":
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return env


class Stamp(NamedTuple):
    """A worker has finished its first step."""

    rank: int
    pid: int
    resumed_from: int
    at: float


def whole_lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1]


def cpu_nanoseconds(pids: list[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(OSError):  # it may be exiting
            stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
            total += sum(int(path.read_text().split()[0]) for path in stats)
    return total


@dataclass
class Node:
    process: subprocess.Popen[bytes]
    directory: Path

    def events(self, *names: str) -> list[dict[str, Any]]:
        lines = (
            line for path in self.directory.rglob("events.jsonl") for line in whole_lines(path)
        )
        return [event for event in map(json.loads, lines) if event["event"] in names]

    def workers(self) -> list[int]:
        return [pid for event in self.events("attempt_started")[-1:] for pid in event["pids"]]

    def others(self) -> list[int]:
        """The launcher's own processes and its standbys, each before its children."""
        of_workers = {pid for worker in self.workers() for pid in descendants(worker)}
        return [pid for pid in descendants(self.process.pid) if pid not in of_workers]

    def has_ready_standbys(self) -> bool:
        events = self.events("attempt_started", "standbys_ready")
        return bool(events) and events[-1]["event"] == "standbys_ready"


@dataclass
class Job:
    setup: Setup
    directory: Path
    words: list[str]
    cleanup: ExitStack
    port: int = field(default_factory=free_port)
    nodes: list[Node] = field(default_factory=list)
    stamps_taken: int = 0

    def add_node(self) -> Node:
        own = self.directory / f"node.{len(list(self.directory.glob('node.*')))}"
        own.mkdir()
        with (own / "output").open("wb") as output:
            process = subprocess.Popen(
                [*self.setup.command(self.port), *self.words],
                cwd=own,
                env={**self.setup.environment(), "XDG_STATE_HOME": str(own), "TMPDIR": str(own)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.cleanup.enter_context(process)
        self.cleanup.callback(lambda: process.poll() is None and kill_tree(process.pid))
        self.nodes.append(Node(process, own))
        return self.nodes[-1]

    def fail(self, problem: str) -> RuntimeError:
        outputs = [(node.directory / "output").read_text()[-2000:] for node in self.nodes]
        return RuntimeError("\n".join([f"{self.setup}: {problem}", *outputs]))

    def wait_for(self, what: str, condition: Callable[[], object], pause: float = 0.1) -> None:
        """Looking is rare, to take little time from the job."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            has_ended = any(node.process.poll() is not None for node in self.nodes)
            if has_ended or time.monotonic() > deadline:
                raise self.fail(f"waited in vain for {what}")
            time.sleep(pause)

    def next_first_step(self) -> list[Stamp]:
        """Of the next workers to start, by rank."""
        path, first, end = self.directory / "stamps", self.stamps_taken, self.stamps_taken + WORKERS
        self.wait_for("a step", lambda: path.exists() and len(whole_lines(path)) >= end)
        self.stamps_taken = end
        rows = (line.split() for line in whole_lines(path)[first:end])
        return sorted(Stamp(int(row[0]), int(row[1]), int(row[2]), float(row[3])) for row in rows)

    def standbys_are_quiet(self) -> bool:
        others = [pid for node in self.nodes for pid in node.others()]
        before = cpu_nanoseconds(others)
        time.sleep(QUIET_SECONDS)
        return cpu_nanoseconds(others) - before < QUIET_CPU_NANOSECONDS

    def wait_for_standbys(self) -> None:
        """One that has been ready once may yet have more to import."""
        self.wait_for("standbys", lambda: all(node.has_ready_standbys() for node in self.nodes))
        self.wait_for("the standbys to be idle", self.standbys_are_quiet, pause=0)


@contextmanager
def job_of(setup: Setup, loop: str, *options: str) -> Iterator[Job]:
    script = str(Path(__file__).resolve().with_name(f"ddp_{setup.framework}.py"))
    with scratch() as directory, ExitStack() as cleanup:
        yield Job(setup, directory, [*options, script, loop, str(directory)], cleanup)
