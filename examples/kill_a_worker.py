"""The demo's saboteur: `kill_a_worker.py DIR COMMAND...`.

Runs a launcher whose files are under DIR, and whose script pauses in some step. Kills the last
worker there once the standbys are ready, and says how many steps and how much time that cost.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PATIENCE = 120


def events(directory: Path, name: str) -> list[dict[str, Any]]:
    texts = (path.read_text() for path in directory.rglob("events.jsonl"))
    found = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
    return [event for event in found if event["event"] == name]


def relay_until(job: subprocess.Popen[str], words: str) -> float:
    """Shows the job's output up to a line with `words`, and returns when that came."""
    assert job.stdout
    for line in job.stdout:
        came_at = time.monotonic()
        print(line, end="", flush=True)
        if words in line:
            return came_at
    sys.exit(f"demo: the job ended with status {job.wait()} before it printed {words!r}")


def kill_when_ready(job: subprocess.Popen[str], directory: Path) -> float:
    print("demo: waiting for the standbys", flush=True)
    deadline = time.monotonic() + PATIENCE
    while not events(directory, "standbys_ready"):
        if job.poll() is not None or time.monotonic() > deadline:
            job.terminate()
            sys.exit("demo: the standbys did not get ready")
        time.sleep(0.1)
    pid = events(directory, "attempt_started")[-1]["pids"][-1]
    print(f"demo: kill -KILL {pid}", flush=True)
    killed_at = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    return killed_at


def main() -> None:
    directory, command = Path(sys.argv[1]), sys.argv[2:]
    print("+", *command, flush=True)
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        cold_start = relay_until(job, "training from") - began
        relay_until(job, "pausing in")
        killed_at = kill_when_ready(job, directory)
        recovery = relay_until(job, "training from") - killed_at
        print(job.stdout and job.stdout.read(), end="")
    if job.returncode:
        sys.exit(job.returncode)
    restored = events(directory, "state_restored")[-1]
    print(
        f"demo: the job went on from step {restored['step']} (source: {restored['source']})\n"
        f"demo: steps lost: {restored['lost_steps']}, besides the one that was under way\n"
        f"demo: time lost: {recovery * 1e3:,.0f} ms, from the kill to the end of that step; "
        f"the job's first step had come after {cold_start * 1e3:,.0f} ms"
    )
    if not events(directory, "worker_started_warm") or events(directory, "worker_started_cold"):
        sys.exit("demo: a worker started cold, and not from its standby")


if __name__ == "__main__":
    main()
