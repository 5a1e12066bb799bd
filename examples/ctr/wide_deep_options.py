"""The options of train_wide_deep.py. The command line overrides a submitted job's config.yaml."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import longboat.config

FRAMEWORKS = {"model_paddle.py": "paddle", "model_torch.py": "torch"}
RULES = {"adagrad": "torch_adagrad", "adam": "adam", "sgd": "sgd"}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 on, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Trains a wide-and-deep model on slot files.",
        epilog="Under `longboat submit`, config.yaml gives what the options leave out.",
    )
    add = parser.add_argument
    add("--framework", choices=FRAMEWORKS.values())
    add("--train", help="a file or a directory")
    add("--test", help="held-out samples, whose AUC is printed")
    add("--sparse-slots", help="such as 'click user ad', the label first (the first sample's)")
    add("--dense-slots", default="", help="such as 'price:1 history:13' (none)")
    add("--epochs", type=_count, default=4, help="(%(default)s)")
    add("--batch-size", type=_count, default=128, help="samples in a step (%(default)s)")
    add("--dim", type=_count, default=8, help="of the deep part's embeddings (%(default)s)")
    add("--learning-rate", type=float, default=0.05, help="of the embeddings (%(default)s)")
    add("--dense-learning-rate", type=float, default=0.002, help="(%(default)s)")
    add("--mode", choices=["async", "half_async", "sync", "geo"], default="async")
    add("--save", help="write a checkpoint at the end")
    # Only a configuration sets these.
    parser.set_defaults(config=None, rule=RULES["adagrad"], init=None)
    parser.set_defaults(checkpoints=None, checkpoint_interval=1)
    return parser


def _configured(config: longboat.config.Config) -> dict[str, Any]:
    runner, phase = config.runner, config.phases[0]
    if runner.text("class").lower() == "infer":
        sys.exit("train_wide_deep.py only trains, so the runner's class cannot be infer")
    if config.phases[1:]:
        sys.exit("train_wide_deep.py runs one phase, so name one in the runner's phases")
    held_out = phase.text("test_dataset_name", "")
    if held_out and f"dataset.{held_out}.data_path" not in config:
        sys.exit(f"test_dataset_name is {held_out!r}, and no dataset is")
    values = {
        "config": config,
        "framework": FRAMEWORKS.get(Path(phase.text("model")).name),
        "train": phase.get("dataset.data_path"),
        "test": held_out and config.text(f"dataset.{held_out}.data_path"),
        "sparse_slots": phase.text("dataset.sparse_slots", ""),
        "dense_slots": phase.text("dataset.dense_slots", ""),
        "mode": runner.text("distribute_strategy", ""),
        "rule": RULES[config.text("hyper_parameters.optimizer.class", "Adagrad").lower()],
        "init": runner.text("init_model_path", ""),
        "checkpoints": runner.text("save_checkpoint_path", ""),
        "checkpoint_interval": runner.integer("save_checkpoint_interval", 1),
    }
    # As text, so that argparse checks them as it does the options.
    numbers = {
        "epochs": runner.get("epochs"),
        "batch_size": phase.get("dataset.batch_size"),
        "dim": config.get("hyper_parameters.sparse_feature_dim"),
        "learning_rate": config.get("hyper_parameters.optimizer.learning_rate"),
        "dense_learning_rate": config.get("hyper_parameters.dense_learning_rate"),
    }
    values.update({name: str(number) for name, number in numbers.items() if number is not None})
    return {name: value for name, value in values.items() if value not in (None, "")}


def parse() -> argparse.Namespace:
    """`dataset` is the name that the configuration has for `train`, or None."""
    parser = _parser()
    if os.environ.get("LONGBOAT_CONFIG"):
        parser.set_defaults(**_configured(longboat.config.load()))
    options = parser.parse_args()
    if not options.framework or not options.train:
        parser.error("it needs --framework and --train, or a phase's model and dataset")
    is_configured = options.train == parser.get_default("train")
    options.dataset = options.config.phases[0].text("dataset_name") if is_configured else None
    return options
