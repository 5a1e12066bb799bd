"""The launchers that are compared, and how each is told to start some workers."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
LONGBOAT = os.path.abspath(os.environ.get("LONGBOAT", BUILD / "longboat"))
WORKER = str(BUILD / "bench-worker")


@dataclass(frozen=True)
class Launcher:
    name: str
    command: Callable[[int, list[str]], list[str]]
    slow: bool = False  # takes seconds, and so gets fewer runs


def with_count(*words: str) -> Callable[[int, list[str]], list[str]]:
    return lambda workers, program: [*words, str(workers), *program]


def shell_loop(workers: int, program: list[str]) -> list[str]:
    loop = f"for i in {' '.join(map(str, range(workers)))}; do {shlex.join(program)} & done; wait"
    return ["/bin/sh", "-c", loop]


TORCHRUN_MODULE = (sys.executable, "-m", "torch.distributed.run")
PADDLE_MODULE = (sys.executable, "-m", "paddle.distributed.launch")
DEEPSPEED_DIR = BUILD.parent / ".venv" / "deepspeed-0.20.4"
DEEPSPEED_PROGRAM = (
    "env",
    f"PYTHONPATH={DEEPSPEED_DIR}",
    sys.executable,
    str(DEEPSPEED_DIR / "bin" / "deepspeed"),
)
DEEPSPEED_FLAGS = ("--no_python", "--no_local_rank", "--num_gpus")

RUN = Launcher("longboat run", with_count(LONGBOAT, "run", "--nproc_per_node"))
TORCHRUN = Launcher(
    "longboat torchrun", with_count(LONGBOAT, "torchrun", "--no-python", "--nproc-per-node")
)
DEEPSPEED = Launcher("longboat deepspeed", with_count(LONGBOAT, "deepspeed", *DEEPSPEED_FLAGS))
REDIRECTED = Launcher(
    "longboat torchrun -r 3",
    with_count(LONGBOAT, "torchrun", "--no-python", "-r3", "--log-dir=log", "--nproc-per-node"),
)
HYDRA = Launcher("mpiexec.hydra", with_count("mpiexec.hydra", "-n"))
SHELL = Launcher("shell loop", shell_loop)
REAL_TORCHRUN = Launcher(
    "torchrun", with_count(*TORCHRUN_MODULE, "--no-python", "--nproc-per-node"), slow=True
)
PADDLE = Launcher("Paddle's launcher", with_count(*PADDLE_MODULE, "--nproc_per_node"), slow=True)
REAL_DEEPSPEED = Launcher("deepspeed", with_count(*DEEPSPEED_PROGRAM, *DEEPSPEED_FLAGS), slow=True)
PIPES_INTO_CAT = Launcher(
    "a pipe into cat each",
    lambda workers, program: shell_loop(workers, ["sh", "-c", f"{shlex.join(program)} | cat >$$"]),
)

ALL = [RUN, TORCHRUN, DEEPSPEED, HYDRA, SHELL, REAL_TORCHRUN, PADDLE, REAL_DEEPSPEED]
