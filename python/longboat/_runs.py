"""Gives each training run of a script, such as a fold, a checkpoint directory of its own.

The first run has the directory itself, and later ones have run-2, run-3 and so on in it. Their
order alone would not do, since a script may skip on a restart the folds that it has results for.
So runs.json has a description of each run, and whether it has finished.
"""

from __future__ import annotations

import json
import os
import re
import sys
import zlib
from collections import defaultdict
from itertools import islice
from typing import Any, Mapping

INDEX = "runs.json"
VERSION = 1

# They may differ in each start, as with a time in their names.
_DIRECTORIES = {"output_dir", "default_root_dir", "checkpoint directory"}
_SAMPLES = 64

# For each directory, the runs that this process has begun.
_begun: dict[str, list[int]] = defaultdict(list)


def checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _sample(value: Any, depth: int = 5) -> Any:
    """Some of the numbers and strings that it holds in memory. No code of the script's runs."""
    if isinstance(value, (str, int, float)):
        return value
    if not depth:
        return None
    if type(value).__name__ in ("Tensor", "ndarray"):
        if getattr(value, "is_meta", False) or "sparse" in str(getattr(value, "layout", "")):
            return None
        if not value.ndim or 0 in value.shape:
            return None
        rows = value[:: -(-len(value) // _SAMPLES)]
        return _sample(rows[(slice(None), *(size // 2 for size in rows.shape[1:]))].tolist())
    if type(value) is dict:
        value = list(islice(value.values(), _SAMPLES))
    if type(value) in (list, tuple):
        return [_sample(each, depth - 1) for each in value[:: -(-len(value) // _SAMPLES) or 1]]
    return None


def describe_data(dataset: Any) -> list[int]:
    """What tells one fold from another without loading a sample."""
    try:
        length = len(dataset)
    except (TypeError, ValueError, NotImplementedError):
        return []
    fields = getattr(dataset, "__dict__", {})
    indices = fields.get("indices")
    if hasattr(selection := fields.get("_indices"), "column"):  # of Hugging Face's datasets
        indices = selection.column(0).to_numpy()  # type: ignore[union-attr]
    indices = indices.tolist() if indices is not None and hasattr(indices, "tolist") else indices
    if isinstance(indices, (list, tuple, range)):
        return [length, checksum(indices)]
    # A number or a dict among its attributes is often a counter or a cache.
    arrays = [x for x in (dataset, *fields.values()) if not isinstance(x, (str, int, float, dict))]
    return [length, checksum(_sample(arrays))]


def describe_hyperparameters(*groups: Mapping[str, Any]) -> list[dict[str, str]]:
    """Rates and weights. An integer may be a count of steps or of workers, which may change."""
    return [
        {
            name: repr(float(value))
            for name, value in group.items()
            if isinstance(value, float) and not re.search("epoch|step|iter|^lr$", str(name))
        }
        for group in groups
    ]


def read_index(directory: str) -> list[dict[str, Any]]:
    path = os.path.join(directory, INDEX)
    try:
        with open(path, encoding="utf-8") as file:
            index = json.load(file)
        if index["version"] != VERSION:
            raise ValueError(f"it has version {index['version']}, and this release reads {VERSION}")
        runs = [{key: run[key] for key in ("order", "finished", "what")} for run in index["runs"]]
        if any(list(map(type, run.values())) != [int, bool, dict] for run in runs):
            raise ValueError("a run's order, finished or what has the wrong type")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"cannot read {path}: {error}; without that file, runs are told apart by their order"
        ) from None
    return runs


def _write_index(directory: str, runs: list[dict[str, Any]]) -> None:
    os.makedirs(directory, exist_ok=True)
    temporary = os.path.join(directory, f".{INDEX}.{os.getpid()}")
    with open(temporary, "w", encoding="utf-8") as file:
        json.dump({"version": VERSION, "runs": runs}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, os.path.join(directory, INDEX))


def _changes(other: dict[str, Any], what: dict[str, Any]) -> list[str]:
    return [key for key in what if other.get(key) != what[key]]


def _find(runs: list[dict[str, Any]], what: dict[str, Any], begun: list[int]) -> int | None:
    changes = {n: set(_changes(run["what"], what)) for n, run in enumerate(runs) if n not in begun}
    same = [n for n in changes if not changes[n]]
    moved = [n for n in changes if changes[n] <= _DIRECTORIES]
    in_place = [n for n in changes if runs[n]["order"] == len(begun) and "script" not in changes[n]]
    candidates = [
        *same,
        *(n for n in moved if len(moved) == 1 and not runs[n]["finished"]),
        # An unseeded split differs in each start, and a learning rate may follow the world size.
        *(n for n in reversed(in_place) if not runs[n]["finished"]),
        # State that does not fit the model is an error, and no reason to start afresh.
        *(n for n in in_place if "shapes" in changes[n] <= {"shapes", "hyperparameters"}),
    ]
    return candidates[0] if candidates else None


class Run:
    """One rank makes it, and sends it to the others."""

    def __init__(self, base: str, what: dict[str, Any]) -> None:
        what = json.loads(json.dumps({"script": os.path.basename(sys.argv[0]), **what}))
        runs, begun = read_index(base), _begun[base]
        found = _find(runs, what, begun)
        self.base = base
        self.is_known = found is not None
        self.has_finished = found is not None and runs[found]["finished"]
        self.number = len(runs) if found is None else found
        self.directory = os.path.join(base, f"run-{self.number + 1}") if self.number else base
        # How it differs from the run that it goes on from, or whose place in the script it has.
        others = [
            run for n, run in enumerate(runs) if run["order"] == len(begun) and n not in begun
        ]
        others = others[-1:] if found is None else [runs[found]]
        self.changes = [key for other in others for key in _changes(other["what"], what)]
        self.entry = {"order": len(begun), "finished": False, "what": what}
        if self.is_known and "shapes" in self.changes:  # the restore will fail, and say why
            self.changes = []
        else:
            runs[self.number : self.number + 1] = [self.entry]
            _write_index(base, runs)
        begun.append(self.number)

    def forget(self) -> None:
        """For a run that cannot begin. The script may catch the error, and try another way."""
        _begun[self.base] = [number for number in _begun[self.base] if number != self.number]
        if not self.is_known:
            _write_index(self.base, read_index(self.base)[: self.number])

    def mark_finished(self) -> None:
        runs = read_index(self.base)
        for run in runs[self.number : self.number + 1]:
            run.update(self.entry, finished=True)
        _write_index(self.base, runs)
