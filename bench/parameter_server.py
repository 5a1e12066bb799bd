"""Measures the parameter server."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import reference
from launchers import BUILD
from reference import BATCH, Keys
from report import named_table
from served import REFERENCE_ROWS, Served, rates_from_c, serve

TURNS = 11
TURN_SECONDS = 0.25
PEER_SECONDS = 5
CHUNK = 1 << 20
STEP_COLUMNS = ["bare socket", "from C", "x bare", "from Python", "x bare", "bytes a row"]


def skewed_batches(keys: Keys) -> list[Keys]:
    """Zipf's law with an exponent of 1, repeats and all."""
    ranks = np.exp(np.random.default_rng(0).uniform(0, np.log(len(keys)), (256, BATCH)))
    return list(keys[ranks.astype(np.int64)])


def step_figures(
    rows: int = REFERENCE_ROWS,
    dim: int = 16,
    clients: int = 1,
    choose: Callable[[Keys], list[Keys]] = reference.choose_batches,
    transport: str = "tcp",
    **options: object,
) -> list[float]:
    keys = reference.make_keys(rows)
    with serve(dim, transport, **options) as served:
        served.fill(keys)
        row_bytes = reference.resident_bytes(served.pid) / rows
        served.use(choose(keys))
        turns = [
            (
                rates_from_c(dim, TURN_SECONDS, clients),
                served.rate_from_c(TURN_SECONDS, clients),
                served.rate_from_python(TURN_SECONDS) if clients == 1 else np.nan,
            )
            for _ in range(TURNS)
        ]
    bare, from_c, from_python = np.median(turns, axis=0) / 1e6
    return [bare, from_c, from_c / bare, from_python, from_python / bare, row_bytes]


def steps() -> None:
    rows = {
        "the reference step": step_figures(),
        "1 server thread": step_figures(threads=1),
        "skewed keys": step_figures(choose=skewed_batches),
        "ten times the rows": step_figures(rows=10 * REFERENCE_ROWS),
        **{f"{dim} weights": step_figures(dim=dim) for dim in (8, 32, 64, 128)},
        **{f"{count} clients": step_figures(clients=count) for count in (2, 8)},
    }
    named_table("Millions of keys a second, pulled and then pushed over TCP", STEP_COLUMNS, rows)


def shared_steps() -> None:
    rows = {
        "the reference step": step_figures(transport="auto"),
        "ten times the rows": step_figures(rows=10 * REFERENCE_ROWS, transport="auto"),
        **{f"{dim} weights": step_figures(dim=dim, transport="auto") for dim in (8, 64)},
        "8 clients": step_figures(clients=8, transport="auto"),
    }
    named_table("The same through shared memory, against the same socket", STEP_COLUMNS, rows)


def safeguards() -> None:
    """What encryption and a memory limit cost. The three servers take turns."""
    choices: dict[str, dict[str, Any]] = {
        "plain": {},
        "encrypted": {"encrypt": True},
        "with a memory limit": {"memory_limit": "8GiB"},
    }
    keys = reference.make_keys(REFERENCE_ROWS)
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(**options)) for options in choices.values()]
        for served in servers:
            served.fill(keys)
            served.use(reference.choose_batches(keys))
        turns = [[each.rate_from_python(TURN_SECONDS) for each in servers] for _ in range(TURNS)]
    rates = np.median(turns, axis=0) / 1e6
    rows = {name: [rate, rate / rates[0]] for name, rate in zip(choices, rates)}
    named_table("The reference step from Python, over TCP", ["M keys/s", "x plain"], rows)


def run_peer(name: str, **variables: str) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name(f"{name}_peer.py"))]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    if done.returncode:
        print(f"{name} could not be measured: {done.stderr[-300:]}", file=sys.stderr)
        return {"keys_per_second": np.nan, "bytes_per_row": np.nan}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def peers() -> None:
    arguments = argparse.Namespace(rows=REFERENCE_ROWS, dim=16, seconds=PEER_SECONDS)
    with serve() as served:
        ours = json.loads(reference.measure(served, served.pid, arguments))
    old_paddle = str(BUILD.parent / ".venv/paddle-3.0.0")
    found = {
        "Longboat": ours,
        "torch.distributed.rpc": run_peer("rpc"),
        "Paddle's server": run_peer("paddle", PYTHONPATH=old_paddle, FLAGS_enable_pir_api="0"),
        "Redis, pipelined": run_peer("redis"),
    }
    rows = {
        name: [
            figures["keys_per_second"] / 1e6,
            ours["keys_per_second"] / figures["keys_per_second"],
            figures["bytes_per_row"],
        ]
        for name, figures in found.items()
    }
    columns = ["M keys/s", "Longboat is x as fast", "bytes added for a row"]
    named_table("The reference step from Python", columns, rows)


def steps_during_saves(served: Served) -> tuple[list[float], float]:
    """Also returns the most bytes that the server had resident."""

    def save_often() -> None:
        for _ in range(8):
            served.fleet.save_pserver_model("model")

    saver = threading.Thread(target=save_often)
    times: list[float] = []
    peak = 0
    saver.start()
    while saver.is_alive():
        times += reference.time_steps(served.step, [served.batches[len(times) % 256]], 0)
        peak = max(peak, reference.resident_bytes(served.pid))
    return times, peak


def pauses() -> None:
    keys = reference.make_keys(REFERENCE_ROWS)
    with serve() as served:
        growing = served.fill(keys)
        served.use(reference.choose_batches(keys))
        steady = reference.time_steps(served.step, served.batches, 3)
        resident = reference.resident_bytes(served.pid)
        saving, peak = steps_during_saves(served)
    usual = median(steady)
    rows = {
        name: [median(times) * 1e3, slow * 1e3, slow / usual, max(times) * 1e3, memory / resident]
        for name, times, memory in [
            ("steady", steady, resident),
            ("while the table grows", growing, resident),
            ("during saves", saving, peak),
        ]
        for slow in [float(np.quantile(times, 0.99))]
    }
    columns = ["median ms", "p99 ms", "x steady median", "slowest ms", "x steady memory"]
    named_table("The time of one step, from Python", columns, rows)


def seconds_of(action: Callable[[], object]) -> float:
    # A virtual machine hands free memory back, and would charge its return to whoever comes first.
    np.ones(1 << 30, np.uint8)
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def write_plainly(path: Path, data: memoryview) -> None:
    with path.open("wb", buffering=0) as file:
        for start in range(0, len(data), CHUNK):
            file.write(data[start : start + CHUNK])
        os.fsync(file.fileno())


def drop_from_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(path: Path) -> None:
    """Into one small buffer, so it keeps nothing."""
    chunk = bytearray(CHUNK)
    with path.open("rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def checkpoint_turn(served: Served, data: memoryview) -> dict[str, list[float]]:
    """The seconds of the plain file, and then of Longboat."""
    plain, fleet = served.directory / "plain", served.fleet
    plain.unlink(missing_ok=True)
    shutil.rmtree(served.directory / "model")
    times = {
        "save, against a synced write": [
            seconds_of(lambda: write_plainly(plain, data)),
            seconds_of(lambda: fleet.save_pserver_model("model")),
        ]
    }
    drop_from_cache(served.directory)
    for name in ("load from the disk", "load from the page cache"):
        times[name] = [
            seconds_of(lambda: read_plainly(plain)),
            seconds_of(lambda: fleet.load_model("model")),
        ]
    # NumPy asks for huge pages too.
    kept = seconds_of(lambda: np.fromfile(plain, np.uint8))
    return {**times, "the same, against a read that keeps the bytes": [kept, times[name][1]]}


def checkpoints() -> None:
    with serve() as served:
        served.fill(reference.make_keys(REFERENCE_ROWS))
        served.fleet.save_pserver_model("model")
        data = b"".join(path.read_bytes() for path in served.directory.glob("model/*/table-*"))
        turns = [checkpoint_turn(served, memoryview(data)) for _ in range(TURNS)]
    rows = {}
    for name in turns[0]:
        plain, ours = len(data) / 2**20 / np.median([turn[name] for turn in turns], axis=0)
        rows[name] = [plain, ours, ours / plain]
    title = f"MiB a second for the reference table's {len(data) / 2**20:.0f} MiB"
    named_table(title, ["plain file", "Longboat", "x plain file"], rows)


SUITES = [steps, shared_steps, safeguards, peers, pauses, checkpoints]
