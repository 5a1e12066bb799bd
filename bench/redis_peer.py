"""The reference step against pipelined Redis, with the update rule in the worker.

A value is a row's weights and then its sum of squares. A push reuses the values of the pull
before it, which saves a second read but would lose updates if there were two workers.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import redis
import reference
from numpy.typing import NDArray
from redis.utils import HIREDIS_AVAILABLE
from reference import INITIAL_SUM, LEARNING_RATE, LOOPBACK, Keys, Rows

CHUNK = 1024


def as_strings(array: NDArray[Any]) -> list[bytes]:
    """The bytes of each row, without a loop in Python."""
    strings: list[bytes] = array.view(f"V{array[0].nbytes}").ravel().tolist()
    return strings


class RedisPeer:
    def __init__(self, port: int, dim: int) -> None:
        # Pipeline sends nothing until it has packed everything. On a bare connection, the server
        # works on one chunk while the next is packed.
        self.connection: Any = redis.ConnectionPool(host=LOOPBACK, port=port).make_connection()
        self.dim = dim
        self.pulled = np.empty((0, dim + 1), np.float32)

    def pipeline(self, command: str, words: list[bytes], words_per_key: int) -> list[Any]:
        size = CHUNK * words_per_key
        starts = range(0, len(words), size)
        for start in starts:
            self.connection.send_command(command, *words[start : start + size])
        return [self.connection.read_response() for _ in starts]

    def store(self, keys: Keys, values: Rows) -> None:
        words = [b""] * (2 * len(keys))
        words[::2], words[1::2] = as_strings(keys), as_strings(values)
        self.pipeline("MSET", words, 2)

    def create(self, keys: Keys) -> None:
        self.store(keys, np.zeros((len(keys), self.dim + 1), np.float32))

    def pull(self, keys: Keys) -> Rows:
        replies = self.pipeline("MGET", as_strings(keys), 1)
        joined = b"".join(b"".join(reply) for reply in replies)
        self.pulled = np.frombuffer(joined, np.float32).reshape(len(keys), -1)
        return self.pulled[:, :-1]

    def push(self, keys: Keys, gradients: Rows) -> None:
        values = self.pulled.copy()
        weights, sums = values[:, :-1], values[:, -1]
        rates = LEARNING_RATE * np.sqrt(INITIAL_SUM / (INITIAL_SUM + sums))
        weights -= rates[:, None] * gradients
        sums += np.einsum("ij,ij->i", gradients, gradients) / self.dim
        self.store(keys, values)

    def flush(self) -> None:
        """A push has already waited for its replies."""


def main() -> None:
    arguments = reference.parse_arguments(__doc__)
    if not HIREDIS_AVAILABLE:
        raise SystemExit("the client is unfairly slow without hiredis: pip install hiredis")
    port = reference.free_port()
    command = ["redis-server", "--bind", LOOPBACK, "--port", str(port), "--loglevel", "warning"]
    command += ["--save", "", "--appendonly", "no"]
    # An empty directory, since Redis loads any dump that it finds in its own.
    with reference.scratch() as directory, reference.child(
        [*command, "--dir", str(directory)]
    ) as server:
        reference.await_listener(server, port)
        print(reference.measure(RedisPeer(port, arguments.dim), server.pid, arguments))


if __name__ == "__main__":
    main()
