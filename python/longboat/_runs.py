"""Gives each training run of a script, such as a fold, a checkpoint directory of its own.

The first run has the directory itself, and later ones have run-2, run-3 and so on in it. Their
order alone would not do, since a script may skip on a restart the folds that it has results for.
So runs.json has a description of each run, and whether it has finished.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections import defaultdict
from typing import Any

INDEX = "runs.json"
VERSION = 1

# For each directory, the runs that this process has begun.
_begun: dict[str, list[int]] = defaultdict(list)


def describe_data(dataset: Any) -> list[int]:
    """What tells one fold from another without loading a sample."""
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):
        return []
    indices = getattr(dataset, "indices", None)
    indices = indices.tolist() if indices is not None and hasattr(indices, "tolist") else indices
    if isinstance(indices, (list, tuple, range)):
        return [length, zlib.crc32(repr(indices).encode())]
    return [length]


def read_index(directory: str) -> list[dict[str, Any]]:
    path = os.path.join(directory, INDEX)
    try:
        with open(path, encoding="utf-8") as file:
            index = json.load(file)
        if index["version"] != VERSION:
            raise ValueError(f"it has version {index['version']}, and this release reads {VERSION}")
        runs = [{key: run[key] for key in ("order", "finished", "what")} for run in index["runs"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError) as error:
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


def _find(runs: list[dict[str, Any]], what: dict[str, Any], begun: list[int]) -> int | None:
    free = [number for number in range(len(runs)) if number not in begun]
    same = [number for number in free if runs[number]["what"] == what]
    # The description may differ in each start, as with a time in the name of the output directory.
    interrupted = [n for n in free if runs[n]["order"] == len(begun) and not runs[n]["finished"]]
    return same[0] if same else interrupted[-1] if interrupted else None


class Run:
    """One rank makes it, and sends it to the others."""

    def __init__(self, base: str, what: dict[str, Any]) -> None:
        what = json.loads(json.dumps({"script": os.path.basename(sys.argv[0]), **what}))
        runs, begun = read_index(base), _begun[base]
        found = _find(runs, what, begun)
        self.base = base
        self.is_known = found is not None
        self.number = len(runs) if found is None else found
        self.directory = os.path.join(base, f"run-{self.number + 1}") if self.number else base
        # How it differs from the finished run whose place in the script it has, if there is one.
        others = [run["what"] for run in runs if run["order"] == len(begun) and found is None]
        self.changes = [key for other in others[-1:] for key in what if other.get(key) != what[key]]
        runs[self.number : self.number + 1] = [
            {"order": len(begun), "finished": False, "what": what}
        ]
        _write_index(base, runs)
        begun.append(self.number)

    def forget(self) -> None:
        """For a run that cannot begin."""
        if not self.is_known:
            _write_index(self.base, read_index(self.base)[: self.number])

    def mark_finished(self) -> None:
        runs = read_index(self.base)
        for run in runs[self.number : self.number + 1]:
            run["finished"] = True
        _write_index(self.base, runs)
