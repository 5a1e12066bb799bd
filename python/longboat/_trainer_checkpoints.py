"""Tells the whole checkpoints of Hugging Face's Trainer from those that a kill has cut short."""

from __future__ import annotations

import json
import os
import re
import sys
import zipfile
from typing import Any, Callable

from longboat._runs import read_index

NAME = re.compile(r"checkpoint-(\d+)")
STATE_FILE = "trainer_state.json"


def _is_whole_file(path: str) -> bool:
    name = os.path.basename(path)
    if path.endswith(".json"):
        with open(path, "rb") as file:
            json.load(file)
    elif path.endswith(".safetensors"):
        with open(path, "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), os.path.getsize(path))
            header = json.loads(file.read(length))
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        return bool(os.path.getsize(path) == 8 + length + max(ends, default=0))
    elif re.fullmatch(r"global_step\d+", name):  # DeepSpeed's
        return all(_is_whole_file(os.path.join(path, each)) for each in os.listdir(path))
    elif name.endswith("_states.pt") or re.fullmatch(
        r"(optimizer|scheduler|scaler|rng_state|pytorch_model|training_args).*\.(pt|pth|bin)", name
    ):
        return zipfile.is_zipfile(path)  # its directory is at the end
    return True


def is_whole(checkpoint: str) -> bool:
    """The state file is written last, but a step that is done again overwrites the others."""
    try:
        names = os.listdir(checkpoint)
        paths = (os.path.join(checkpoint, name) for name in names)
        return STATE_FILE in names and all(map(_is_whole_file, paths))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def last_whole(folder: str, before: float = float("inf")) -> str | None:
    matches = map(NAME.fullmatch, os.listdir(folder) if os.path.isdir(folder) else ())
    found = sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)
    paths = (os.path.join(folder, name) for step, name in found if step < before)
    return next(filter(is_whole, paths), None)


def find_last(get_last_checkpoint: Callable[..., Any], folder: Any) -> Any:
    """Takes the place of get_last_checkpoint() under --state-dir."""
    last = get_last_checkpoint(folder)
    base = os.environ.get("LONGBOAT_STATE_DIR")
    outputs = [run["what"].get("output_dir") for run in read_index(base)] if base else []
    if os.path.abspath(folder) not in outputs:
        return last
    # Hugging Face's example scripts refuse a directory that has files and no checkpoint. The
    # adapter takes this name, which does not exist, for a checkpoint that was cut short.
    caller = sys._getframe(2).f_code.co_names
    stand_in = os.path.join(folder, "checkpoint-0") if "overwrite_output_dir" in caller else None
    return last_whole(folder) or stand_in
