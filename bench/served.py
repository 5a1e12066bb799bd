"""A `longboat serve` with one AdaGrad table, and the ways to take steps against it."""

from __future__ import annotations

import json
import os
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import reference
from launchers import BUILD, LONGBOAT
from reference import BATCH, LEARNING_RATE, LOOPBACK, Keys, Rows

from longboat import Fleet

REFERENCE_ROWS = 1 << 22


def rates_from_c(dim: int, seconds: float, clients: int, *words: object) -> float:
    """Keys a second over all clients. With no words they use bare sockets."""
    command = [str(word) for word in (BUILD / "bench-tables", dim, seconds, *words)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(clients)]
    return sum(float(process.communicate()[0]) for process in processes)


class Served:
    def __init__(self, directory: Path, address: str, pid: int, opt_info: dict[str, Any]) -> None:
        self.directory, self.address, self.pid, self.opt_info = directory, address, pid, opt_info
        self.fleet = Fleet(address)
        self.fleet.init_worker(opt_info)
        self.table = self.fleet.table(0)
        self.gradients = reference.make_gradients(self.table.dim)
        self.batches: list[Keys] = []

    def pull(self, keys: Keys) -> Rows:
        return self.table.pull(keys)

    def create(self, keys: Keys) -> None:
        self.table.pull(keys)

    def push(self, keys: Keys, gradients: Rows) -> None:
        self.table.push(keys, gradients)

    def flush(self) -> None:
        """A push has been applied when it returns."""

    def step(self, keys: Keys) -> None:
        self.table.pull(keys)
        self.table.push(keys, self.gradients)

    def fill(self, keys: Keys) -> list[float]:
        """Returns the seconds of each step, in which every key is new."""
        marks = [time.perf_counter()]
        for start in range(0, len(keys), BATCH):
            self.step(keys[start : start + BATCH])
            marks.append(time.perf_counter())
        return list(np.diff(marks))

    def use(self, batches: Sequence[Keys]) -> None:
        self.batches = list(batches)
        np.concatenate(self.batches).tofile(self.directory / "batches")

    def rate_from_c(self, seconds: float, clients: int) -> float:
        words = self.address, json.dumps(self.opt_info), self.directory / "batches"
        return rates_from_c(self.table.dim, seconds, clients, *words)

    def rate_from_python(self, seconds: float) -> float:
        times = reference.time_steps(self.step, self.batches, seconds)
        self.batches = self.batches[len(times) :] + self.batches[: len(times)]
        return len(times) * BATCH / sum(times)


@contextmanager
def serve(dim: int = 16, transport: str = "tcp", **options: object) -> Iterator[Served]:
    table = {"id": 0, "dim": dim, "learning_rate": LEARNING_RATE, "initial_range": 0}
    opt_info = {"tables": [table], **options}
    os.environ["LONGBOAT_TOKEN"] = secrets.token_hex()
    os.environ["LONGBOAT_PS_TRANSPORT"] = transport
    port = reference.free_port()
    with reference.scratch() as directory:
        (directory / "tables.json").write_text(json.dumps(opt_info))
        words = "serve", "--config", directory / "tables.json", "--root", directory, "--port", port
        with reference.child([str(word) for word in (LONGBOAT, *words)]) as server:
            served = Served(directory, f"{LOOPBACK}:{port}", server.pid, opt_info)
            yield served
            served.fleet.stop()
