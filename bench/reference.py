"""The reference step, and what the programs that measure it share.

A step pulls 16,384 distinct random keys of a full AdaGrad table, and then pushes them.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Rows = NDArray[np.float32]

BATCH = 16384
LEARNING_RATE = 0.05
INITIAL_SUM = 3.0
LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 60
PR_SET_PDEATHSIG = 1


class Peer(Protocol):
    """A worker's view of one table, whose rows begin as zeros."""

    def create(self, keys: Keys) -> None: ...

    def pull(self, keys: Keys) -> Rows: ...

    def push(self, keys: Keys, gradients: Rows) -> None:
        """Always follows a pull of the same keys."""

    def flush(self) -> None:
        """Returns once the server has applied every push."""


def make_keys(rows: int) -> Keys:
    """Distinct, and never Paddle's padding key: each round is one-to-one, and keeps 0 at 0."""
    keys = np.arange(1, rows + 1, dtype=np.uint64)
    for _ in range(3):
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(32)
    return keys


def choose_batches(keys: Keys, count: int = 256) -> list[Keys]:
    """Enough of them that a large table's rows have left the cache when a batch comes again."""
    generator = np.random.default_rng(0)
    return [generator.choice(keys, BATCH, replace=False) for _ in range(count)]


def make_gradients(dim: int) -> Rows:
    """Far enough from zero that each push changes every weight."""
    return np.random.default_rng(0).uniform(0.5, 1, (BATCH, dim)).astype(np.float32)


def time_steps(
    step: Callable[[Keys], object], batches: Sequence[Keys], seconds: float
) -> list[float]:
    """Each step's seconds. They have no gaps, in which a background sender would work for free."""
    marks = [time.perf_counter()]
    for batch in itertools.cycle(batches):
        step(batch)
        marks.append(time.perf_counter())
        if marks[-1] - marks[0] >= seconds:
            break
    return [after - before for before, after in zip(marks, marks[1:])]


def resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@contextmanager
def scratch() -> Iterator[Path]:
    """A directory that is removed on SIGTERM too."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="bench-") as directory:
            yield Path(directory)
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def child(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """A process that outlives neither the block nor us. It stays off stdout, the result's place."""
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command, stdout=sys.stderr, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def await_listener(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return socket.create_connection((LOOPBACK, port)).close()
        time.sleep(0.05)
    sys.exit(f"the server did not listen on port {port}: see its messages above")


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rows", type=int, default=4194304)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)  # how a peer starts its own server
    arguments = parser.parse_args()
    if arguments.rows < BATCH or arguments.dim < 2 or not arguments.seconds > 0:
        parser.error(f"needs at least {BATCH} rows of at least 2 floats, and some seconds")
    return arguments


def server_command(address: object) -> list[str]:
    """This program again, as the server."""
    return [sys.executable, *sys.argv, "--serve", str(address)]


def check_rule(peer: Peer, keys: Keys, gradients: Rows) -> None:
    """Two pushes to fresh rows, since only the second shows the sum of squares."""
    for _ in range(2):
        peer.pull(keys)
        peer.push(keys, gradients)
        peer.flush()
    sums = np.square(gradients).mean(axis=1, keepdims=True)
    expected = -LEARNING_RATE * gradients * (1 + np.sqrt(INITIAL_SUM / (INITIAL_SUM + sums)))
    # Paddle keeps a sum of its own for a row's first weight, which moves the result a little.
    if not np.allclose(peer.pull(keys), expected, rtol=0.04):
        sys.exit("the server's rows do not follow AdaGrad")


def keys_per_second(peer: Peer, batches: Sequence[Keys], gradients: Rows, seconds: float) -> float:
    last_keys, last_rows = batches[0], gradients

    def step(keys: Keys) -> None:
        nonlocal last_keys, last_rows
        last_keys, last_rows = keys, peer.pull(keys)
        peer.push(keys, gradients)

    began = time.perf_counter()
    steps = len(time_steps(step, batches, seconds))
    peer.flush()
    elapsed = time.perf_counter() - began
    if not (peer.pull(last_keys) < last_rows).all():
        sys.exit("the last push did not change every weight")
    return steps * BATCH / elapsed


def measure(peer: Peer, server_pid: int, arguments: argparse.Namespace) -> str:
    """Fills the table, repeats the step, and returns the figures as a line of JSON."""
    keys, gradients = make_keys(arguments.rows), make_gradients(arguments.dim)
    empty = resident_bytes(server_pid)
    for start in range(0, len(keys), BATCH):
        peer.create(keys[start : start + BATCH])
    peer.flush()
    check_rule(peer, keys[:BATCH], gradients)
    speed = keys_per_second(peer, choose_batches(keys), gradients, arguments.seconds)
    size = (resident_bytes(server_pid) - empty) / len(keys)
    return json.dumps({"keys_per_second": round(speed), "bytes_per_row": round(size, 1)})
