"""The reference step against a table behind torch.distributed.rpc, over TCP alone.

The table is told its final size, so it never pays for growing.
"""

from __future__ import annotations

import os
import signal

import numpy as np
import reference
import torch
from numpy.typing import NDArray
from reference import INITIAL_SUM, LEARNING_RATE, Keys, Rows
from torch.distributed import rpc

NAMES = ("server", "worker")
Integers = NDArray[np.int64]


class Index:
    """From keys to row numbers, by linear probing of a whole batch at once.

    Torch has no hash table, and a dict or a binary search would take most of the step.
    """

    def __init__(self, capacity: int) -> None:
        self.bits = (2 * capacity - 1).bit_length()
        self.slots = np.zeros(1 << self.bits, np.int32)  # row 0 is unused, and means empty
        self.keys = np.zeros(1 + capacity, np.int64)
        self.used = 1

    def homes(self, keys: Integers) -> Integers:
        mixed = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(64 - self.bits)).view(np.int64)

    def add(self, keys: Integers) -> None:
        """The keys must be new and distinct."""
        rows = np.arange(self.used, self.used + len(keys))
        self.used += len(keys)
        self.keys[rows] = keys
        places = self.homes(keys)
        while len(rows):
            free = self.slots[places] == 0
            self.slots[places[free]] = rows[free]
            lost = self.slots[places] != rows
            rows, places = rows[lost], (places[lost] + 1) % len(self.slots)

    def find(self, keys: Integers) -> Integers:
        found = np.empty(len(keys), np.int64)
        pending, places = np.arange(len(keys)), self.homes(keys)
        while len(pending):
            rows = self.slots.take(places, mode="wrap")
            if not rows.all():
                raise KeyError("a key has no row")
            found[pending] = rows
            missed = np.flatnonzero(self.keys.take(rows) != keys)
            pending, places, keys = pending[missed], places[missed] + 1, keys[missed]
        return found


class Table:
    def __init__(self, capacity: int, dim: int) -> None:
        self.index = Index(capacity)
        # NumPy asks for huge pages, and leaves them untouched until rows are written.
        self.weights = torch.from_numpy(np.zeros((1 + capacity, dim), np.float32))
        self.sums = torch.from_numpy(np.zeros(1 + capacity, np.float32))

    def rows_of(self, keys: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.index.find(keys.numpy()))


table: Table  # in the server. The calls below name it, which costs less than an RRef


def create(keys: torch.Tensor) -> None:
    table.index.add(keys.numpy())
    rows = table.rows_of(keys)
    table.weights[rows] = 0  # so that every row is resident
    table.sums[rows] = 0


def pull(keys: torch.Tensor) -> torch.Tensor:
    return table.weights.index_select(0, table.rows_of(keys))


def push(keys: torch.Tensor, gradients: torch.Tensor) -> None:
    rows = table.rows_of(keys)
    weights, sums = table.weights.index_select(0, rows), table.sums.index_select(0, rows)
    rates = (INITIAL_SUM / (INITIAL_SUM + sums)).sqrt_()
    weights.addcmul_(gradients, rates[:, None], value=-LEARNING_RATE)
    table.weights.index_copy_(0, rows, weights)
    table.sums.index_copy_(0, rows, sums.add_(gradients.square().mean(dim=1)))


def as_tensor(keys: Keys) -> torch.Tensor:
    """Tensors travel outside the pickle, with no copy."""
    return torch.from_numpy(keys.view(np.int64))


class RpcPeer:
    def create(self, keys: Keys) -> None:
        rpc.rpc_sync("server", create, (as_tensor(keys),))

    def pull(self, keys: Keys) -> Rows:
        rows: Rows = rpc.rpc_sync("server", pull, (as_tensor(keys),)).numpy()
        return rows

    def push(self, keys: Keys, gradients: Rows) -> None:
        rpc.rpc_sync("server", push, (as_tensor(keys), torch.from_numpy(gradients)))

    def flush(self) -> None:
        """A push has already waited for its reply."""


def join(name: str, store: str) -> None:
    """They meet in a file, because a TCP store listens on every interface."""
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{store}",
        num_worker_threads=1,
        rpc_timeout=reference.PATIENCE_SECONDS,
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(name, rank=NAMES.index(name), world_size=len(NAMES), rpc_backend_options=options)


def serve(store: str, capacity: int, dim: int) -> None:
    global table
    table = Table(capacity, dim)
    join("server", store)
    signal.pause()


def main() -> None:
    arguments = reference.parse_arguments(__doc__)
    torch.set_num_threads(1)  # at this size, more threads only spin against the transport's
    if arguments.serve:
        return serve(arguments.serve, arguments.rows, arguments.dim)
    with reference.scratch() as directory:
        store = str(directory / "store")
        with reference.child(reference.server_command(store)) as server:
            join("worker", store)
            try:
                print(reference.measure(RpcPeer(), server.pid, arguments))
            finally:
                rpc.shutdown(graceful=False)


if __name__ == "__main__":
    main()
