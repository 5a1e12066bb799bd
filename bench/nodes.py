"""Measurements of jobs on several nodes, which are launchers on this machine's loopback."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launchers import BUILD, LONGBOAT, PADDLE_MODULE, TORCHRUN_MODULE, WORKER, Launcher
from probes import descendants, scratch, start, sum_of_fields

PATIENCE = 120
TOKEN = {"LONGBOAT_TOKEN": "only-for-the-benchmarks"}

# A launcher's `command` takes the port here, and its first word is the number of nodes.
NodeCommand = Callable[[int, list[str]], list[str]]


def like_paddle(*program: str) -> NodeCommand:
    return lambda port, words: [*program, f"--master=127.0.0.1:{port}", "--nnodes", *words]


def like_torchrun(*program: str) -> NodeCommand:
    # torchrun counts a lost node as a failure, and so needs restarts to go on.
    fixed = [*program, "--no-python", "--rdzv-backend=c10d", "--max-restarts=3"]
    return lambda port, words: [*fixed, f"--rdzv-endpoint=127.0.0.1:{port}", "--nnodes", *words]


RUN = Launcher("longboat run", like_paddle(LONGBOAT, "run"))
TORCHRUN = Launcher("longboat torchrun", like_torchrun(LONGBOAT, "torchrun"))
REAL_TORCHRUN = Launcher("torchrun", like_torchrun(*TORCHRUN_MODULE), slow=True)
PADDLE = Launcher("Paddle's launcher", like_paddle(*PADDLE_MODULE), slow=True)


def free_port() -> int:
    with socket.socket() as holder:
        holder.bind(("", 0))
        return int(holder.getsockname()[1])


def kill_tree(pid: int) -> float:
    """Returns when the killing began."""
    doomed = descendants(pid)
    began = time.monotonic()
    for member in doomed:
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
    return began


@dataclass
class Job:
    stamps: Path
    launch: Callable[[], subprocess.Popen[bytes]]

    def started(self, count: int) -> list[float]:
        """When each worker started, once so many have. Looking is rare, to take little time."""
        deadline = time.monotonic() + PATIENCE
        while len(lines := self.stamps.read_text().splitlines()) < count:
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {len(lines)} of {count} workers started")
            time.sleep(0.05)
        return [float(line) for line in lines]


@contextmanager
def job_of(launcher: Launcher, size: list[str]) -> Iterator[Job]:
    with scratch() as directory, ExitStack() as stack:
        stamps = directory / "stamps"
        stamps.touch()
        command = launcher.command(free_port(), [*size, WORKER, "stamp", str(stamps)])

        def launch() -> subprocess.Popen[bytes]:
            own = directory / str(len(list(directory.iterdir())))
            own.mkdir()
            process = stack.enter_context(start(command, own, TOKEN))
            stack.callback(kill_tree, process.pid)
            return process

        yield Job(stamps, launch)


def forming_seconds(launcher: Launcher, nodes: int) -> float:
    """From the start of the first launcher to the start of the last worker."""
    with job_of(launcher, [str(nodes)]) as job:
        began = time.monotonic()
        for _ in range(nodes):
            job.launch()
        return max(job.started(nodes)) - began


def recovery_seconds(launcher: Launcher, nodes: int) -> float:
    """From SIGKILL of all that runs on one node, to the start of the last of the next workers."""
    # The last call is torchrun's wait for more nodes, which it also makes after a loss.
    last_call = ["--rdzv-conf=last_call_timeout=1"] if launcher is REAL_TORCHRUN else []
    with job_of(launcher, [f"{nodes - 1}:{nodes}", *last_call]) as job:
        launchers = [job.launch()]
        time.sleep(5 if launcher.slow else 0.1)  # so that the first one coordinates
        launchers += [job.launch() for _ in range(nodes - 1)]
        before = settled_count(job, nodes, quiet=5 if launcher.slow else 0.2)
        killed_at = kill_tree(launchers.pop().pid)
        # torchrun hears of a loss only from its own workers, which a collective would fail.
        for survivor in launchers if launcher is REAL_TORCHRUN else []:
            for worker in descendants(survivor.pid)[1:]:
                os.kill(worker, signal.SIGKILL)
        return max(job.started(before + nodes - 1)) - killed_at


def settled_count(job: Job, nodes: int, quiet: float) -> int:
    """torchrun may start a smaller generation first."""
    while time.monotonic() - max(stamps := job.started(nodes)) < quiet:
        time.sleep(quiet / 4)
    return len(stamps)


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def crowd(peers: int, dialect: str) -> list[float]:
    """Seconds to form a generation, and the coordinator's CPU seconds and peak MiB."""
    port = str(free_port())
    head = [LONGBOAT, "coordinator", "--master", port]
    swarm = [str(BUILD / "bench-peers"), port, str(peers), str(peers), "8", dialect]
    env, pipe = {**os.environ, **TOKEN}, subprocess.PIPE
    with subprocess.Popen(head, env=env, stderr=pipe) as coordinator:
        assert coordinator.stderr and b"coordinating" in coordinator.stderr.readline()
        with subprocess.Popen(swarm, env=env, stdin=pipe, stdout=pipe) as nodes:
            assert nodes.stdout
            seconds = float(nodes.stdout.readline())
            peak = sum_of_fields(Path(f"/proc/{coordinator.pid}/status"), "VmHWM") / 1024
            figures = [seconds, cpu_seconds(coordinator.pid), peak]
        coordinator.communicate()
    if nodes.returncode or coordinator.returncode:
        raise RuntimeError(f"a job of {peers} peers failed")
    return figures
