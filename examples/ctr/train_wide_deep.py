"""Trains the wide-and-deep model of model_paddle.py or model_torch.py.

longboat run --server_num 2 --trainer_num 2 train_wide_deep.py --framework torch --train data/train
longboat submit -m wide_deep.yaml
"""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import slot_data
import wide_deep_options
from slot_data import Samples

from longboat import Fleet, InvalidRequest
from longboat.config import list_files

if TYPE_CHECKING:
    from numpy.typing import NDArray

WIDE_TABLE, DEEP_TABLE, DENSE_TABLE = 0, 1, 2


class Trainer(Protocol):
    optimizer: Any

    def train(self, batch: Samples) -> float:
        """Takes a step, and returns the mean loss."""

    def predict(self, batch: Samples) -> NDArray[np.float32]:
        """Returns logits."""


def checkpoint_root(options: argparse.Namespace) -> str:
    """The servers' working directory, unless the configuration names a path outside it."""
    paths = [Path(path) for path in (options.init, options.checkpoints) if path]
    return "/" if any(path.is_absolute() or ".." in path.parts for path in paths) else "."


def from_root(options: argparse.Namespace, path: Path) -> Path:
    return path.absolute() if checkpoint_root(options) == "/" else path


def opt_info(options: argparse.Namespace) -> dict[str, Any]:
    sparse = {"rule": options.rule, "learning_rate": options.learning_rate}
    if options.rule == "torch_adagrad":
        # The initial sum keeps rare features' steps small. It suits gradients of the mean loss.
        sparse["initial_g2sum"] = options.batch_size**-2
    adam = {"rule": "adam", "learning_rate": options.dense_learning_rate}
    tables = [
        {"id": WIDE_TABLE, "dim": 1, "initial_range": 0, **sparse},
        {"id": DEEP_TABLE, "dim": options.dim, "initial_range": 0.01, **sparse},
        {"id": DENSE_TABLE, "type": "dense", **adam},
    ]
    return {"mode": options.mode, "root": checkpoint_root(options), "tables": tables}


def auc(labels: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    """The area under the ROC curve."""
    _, ties = np.unique(logits, return_inverse=True)
    positives, negatives = np.bincount(ties, labels), np.bincount(ties, 1 - labels)
    ordered_pairs = positives @ (np.cumsum(negatives) - negatives / 2)
    return float(ordered_pairs / (positives.sum() * negatives.sum()))


def save_if_due(fleet: Fleet, options: argparse.Namespace, epochs_done: int) -> None:
    interval = options.checkpoint_interval
    is_due = epochs_done == options.epochs or (interval > 0 and epochs_done % interval == 0)
    if options.checkpoints and is_due:
        path = from_root(options, Path(options.checkpoints, str(epochs_done - 1)))
        fleet.save_model(path, metadata={"epochs_done": epochs_done})


def resume(fleet: Fleet, options: argparse.Namespace) -> int:
    """Returns the epochs that this job had saved before a restart. Those of `init` do not count."""
    save = fleet.resumed
    init = Path(options.init).resolve() if options.init else None
    if save and (not init or (init.exists() and not init.is_relative_to(save.path))):
        return int(save.metadata["epochs_done"])
    if options.init:
        fleet.load_model(from_root(options, Path(options.init)))
    return 0


def train(
    fleet: Fleet, trainer: Trainer, samples: Samples, options: argparse.Namespace, epochs_done: int
) -> None:
    rng = np.random.default_rng(fleet.worker_index())
    count = len(samples.labels)
    for epoch in range(epochs_done + 1, options.epochs + 1):
        start = time.monotonic()
        batches = samples.batches(options.batch_size, rng)
        loss = sum(trainer.train(batch) * len(batch.labels) for batch in batches)
        if fleet.is_first_worker() and count:
            speed = f"{count / (time.monotonic() - start):.0f} samples/s on this worker"
            print(f"epoch {epoch}/{options.epochs}: loss {loss / count:.4f}, {speed}", flush=True)
        save_if_due(fleet, options, epoch)


def evaluate(trainer: Trainer, samples: Samples, batch_size: int) -> None:
    if np.unique(samples.labels).size < 2:
        print("held-out AUC: none, since it needs samples with each label", flush=True)
        return
    trainer.optimizer.pull_dense()  # other workers may have gone on after this one's last step
    logits = np.concatenate([trainer.predict(batch) for batch in samples.batches(batch_size)])
    print(f"held-out AUC: {auc(samples.labels, logits):.4f}", flush=True)


def own_samples(fleet: Fleet, options: argparse.Namespace, schema: slot_data.Schema) -> Samples:
    if options.dataset:
        return slot_data.load(options.config.files(options.dataset), schema)
    return slot_data.load_worker_part(
        options.train, schema, fleet.worker_index(), fleet.worker_num()
    )


def work(fleet: Fleet, options: argparse.Namespace) -> None:
    schema = slot_data.find_schema(options.train, options.sparse_slots, options.dense_slots)
    samples = own_samples(fleet, options, schema)
    slot_data.check_slots_occur(options.train, schema)
    tests = options.test and fleet.is_first_worker()
    held_out = slot_data.load(list_files(options.test), schema) if tests else None
    # Here, so that the servers are spared the framework.
    model = importlib.import_module(f"model_{options.framework}")
    fleet.init_worker(opt_info(options))
    epochs_done = resume(fleet, options)
    tables = fleet.table(WIDE_TABLE), fleet.table(DEEP_TABLE), fleet.dense(DENSE_TABLE)
    trainer = model.Trainer(*tables, schema)
    train(fleet, trainer, samples, options, epochs_done)
    fleet.barrier_worker()
    if held_out:
        evaluate(trainer, held_out, options.batch_size)
    if options.save and fleet.is_first_worker():
        fleet.save_pserver_model(options.save, metadata={"epochs_done": options.epochs})


def main() -> None:
    options = wide_deep_options.parse()
    fleet = Fleet()
    if fleet.is_server():
        fleet.init_pserver(opt_info(options))
    else:
        work(fleet, options)
    fleet.stop()


if __name__ == "__main__":
    try:
        main()
    except (slot_data.BadData, InvalidRequest) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
