"""The data and options that the Paddle and PyTorch examples share."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Batch = tuple[NDArray[np.float32], NDArray[np.int64]]

BATCH_SIZE = 64  # over all workers
TEST_SIZE = 360
STEPS_IN_EPOCH = (1797 - TEST_SIZE) // BATCH_SIZE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small classifier on 8x8 digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument(
        "--checkpoint",
        default=Path("checkpoints", Path(sys.argv[0]).stem),
        metavar="DIR",
        help="keep the state here, and resume from here; default: %(default)s",
    )
    parser.add_argument("--crash-at", type=int, metavar="EPOCH", help="kill the last rank, once")
    parser.add_argument(
        "--pause-at", type=int, metavar="EPOCH", help="have the last rank wait to be killed, once"
    )
    return parser.parse_args()


def load() -> tuple[Batch, Batch]:
    """The training set and the test set, from the UCI digits that scikit-learn ships."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order].astype(np.int64)
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def batches(data: Batch, epoch: int, rank: int, world_size: int) -> Iterator[Batch]:
    """This rank's share of each batch. It depends on the epoch alone, so resuming is exact."""
    images, labels = data
    order = np.random.default_rng(epoch).permutation(len(labels))
    for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
        share = order[start : start + BATCH_SIZE][rank::world_size]
        yield images[share], labels[share]


class Loader:
    """As a DataLoader with a DistributedSampler, for either framework."""

    def __init__(self, data: Batch, rank: int, world_size: int) -> None:
        self.data, self.rank, self.world_size, self.epoch = data, rank, world_size, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        return batches(self.data, self.epoch + 1, self.rank, self.world_size)


class Progress:
    """Prints the losses, and has the last rank die in the middle of an epoch if asked to."""

    def __init__(self, arguments: argparse.Namespace, rank: int, world_size: int) -> None:
        self.arguments, self.rank, self.is_last = arguments, rank, rank == world_size - 1
        self.has_begun = False

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def note(self, step: int, losses: list[float]) -> None:
        """`step` counts from 0. `losses` are those of its epoch, and are emptied at its end."""
        epoch, batch = step // STEPS_IN_EPOCH + 1, step % STEPS_IN_EPOCH + 1
        place = f"step {step + 1}, batch {batch} of {STEPS_IN_EPOCH} in epoch {epoch}"
        if not self.has_begun:
            self.say(f"training from {place}")
            self.has_begun = True
        if batch == STEPS_IN_EPOCH:
            self.say(f"epoch {epoch}: loss {sum(losses) / len(losses):.6f}")
            losses.clear()
        if batch != STEPS_IN_EPOCH // 2 or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            return
        if epoch == self.arguments.crash_at and self.is_last:
            os.kill(os.getpid(), signal.SIGKILL)
        if epoch == self.arguments.pause_at:
            self.say(f"pausing in {place}")
            while self.is_last:
                signal.pause()
