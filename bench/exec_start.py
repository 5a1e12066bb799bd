"""What `longboat exec` adds to the time that a tool takes."""

from __future__ import annotations

import sys
from functools import partial

import probes
from launch import medians, table
from launchers import LONGBOAT, Launcher

EXEC = [LONGBOAT, "exec", "--"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
JOB = ["--no_python", "/bin/true"]

# The first tool starts no job, so its difference is the cost of the hook alone.
TOOLS = {
    "an empty Python": [sys.executable, "-c", ""],
    "torchrun, 1 worker": [*TORCHRUN, *JOB],
    "accelerate, 1 process": [*ACCELERATE, *JOB],
    "accelerate, 8 workers": [*ACCELERATE, "--multi_gpu", "--num_processes=8", *JOB],
}


def fixed(name: str, words: list[str], slow: bool) -> Launcher:
    return Launcher(name, lambda _workers, _program: words, slow)


def exec_start(runs: int = 51) -> None:
    rows = {}
    for name, words in TOOLS.items():
        is_slow = words[-1] == JOB[-1]
        bare, wrapped = fixed(name, words, is_slow), fixed(name, EXEC + words, is_slow)
        seconds = medians(
            [bare, wrapped], runs, partial(probes.wall_seconds, workers=1, program=[])
        )
        rows[bare] = [seconds[bare] * 1e3, seconds[wrapped] * 1e3]
    table("A tool, start to exit", ["ms alone", "ms under longboat exec"], rows)
