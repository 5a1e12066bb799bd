"""PaddleRec's slot format: a sample a line, as `slot:value` words.

A slot may be repeated, one that is not declared is ignored, and one that is absent is padding,
as the sparse value 0 is. slots.c and files.c do the same in C.
"""

from __future__ import annotations

import hashlib
import re
from array import array
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

import numpy as np

from longboat.config import list_files

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_FLOAT = float(np.finfo(np.float32).max)
INTEGER = re.compile(r"-?[0-9]{1,20}")


class BadData(Exception):
    pass


class Schema:
    """Takes PaddleRec's two lists, such as "click user ad" and "price:1 history:13"."""

    def __init__(self, sparse: str, dense: str) -> None:
        self.dense: dict[str, int] = {}
        for name, _, width in (word.partition(":") for word in dense.split()):
            if not INTEGER.fullmatch(width) or int(width) < 1:
                raise BadData(f"dense slot {name} needs its width, as in {name}:13")
            self.dense[name] = int(width)
        names = list(dict.fromkeys(word.partition(":")[0] for word in sparse.split()))
        self.salts = {name: _salt_of(name) for name in names[1:] if name not in self.dense}
        if not self.salts or names[0] in self.dense:
            raise BadData("the sparse slots must be the label, and at least one more")
        self.label = names[0]
        self.dense_width = sum(self.dense.values())


class Samples(NamedTuple):
    """The keys are in bags, one for each sample and sparse slot."""

    labels: NDArray[np.float32]
    dense: NDArray[np.float32]
    keys: NDArray[np.uint64]
    offsets: NDArray[np.int64]  # [samples, slots]
    sizes: NDArray[np.int64]  # [samples, slots]

    def take(self, chosen: NDArray[np.int64]) -> Samples:
        sizes = self.sizes[chosen]
        offsets = _offsets_of(sizes)
        shifts = np.repeat((self.offsets[chosen] - offsets).ravel(), sizes.ravel())
        keys = self.keys[shifts + np.arange(shifts.size)]
        return Samples(self.labels[chosen], self.dense[chosen], keys, offsets, sizes)

    def batches(self, size: int, rng: np.random.Generator | None = None) -> Iterator[Samples]:
        order = rng.permutation(len(self.labels)) if rng else np.arange(len(self.labels))
        return (self.take(order[first : first + size]) for first in range(0, order.size, size))


def _offsets_of(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(sizes).reshape(sizes.shape) - sizes


def _salt_of(name: str) -> int:
    """Added to a slot's values, so that the slots can share a table."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def _lines(files: Sequence[str]) -> Iterator[tuple[str, int, str]]:
    for path in files:
        try:
            with open(path, encoding="utf-8", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    if text := line.lstrip("\ufeff").strip():
                        yield path, number, text
        except OSError as error:
            raise BadData(f"cannot read {path}: {error.strerror}") from None


def find_schema(path: str, sparse: str | None, dense: str) -> Schema:
    """With no `sparse`, the slots are those of the first sample."""
    for _, _, line in _lines(list_files(path)):
        return Schema(line if sparse is None else sparse, dense)
    raise BadData(f"{path} has no samples")


def check_slots_occur(path: str, schema: Schema) -> None:
    """Looks at all the files, since a rare slot may be missing from one worker's part."""
    unseen = [*schema.salts, *schema.dense]
    for _, _, line in _lines(list_files(path)):
        names = {word.partition(":")[0] for word in line.split()}
        unseen = [slot for slot in unseen if slot not in names]
        if not unseen:
            return
    raise BadData(f"slot {unseen[0]} is declared, and no sample of {path} has it; is it mistyped?")


def _integer(slot: str, text: str) -> int:
    if not INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**64:
        raise BadData(f"slot {slot} needs an integer of up to 64 bits, not {text[:40]!r}")
    return int(text)


def _number(slot: str, text: str) -> float:
    try:
        if abs(float(text)) <= MAX_FLOAT:
            return float(text)
    except ValueError:
        pass
    raise BadData(f"slot {slot} needs a finite number, not {text[:40]!r}")


def _values_by_slot(line: str) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for word in line.split():
        slot, colon, value = word.partition(":")
        if not colon:
            raise BadData(f"{word[:40]!r} is not slot:value")
        values.setdefault(slot, []).append(value)
    return values


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.labels, self.dense = array("f"), array("f")
        self.keys, self.sizes = array("Q"), array("q")

    def add(self, line: str) -> None:
        values = _values_by_slot(line)
        self._add_label(values.get(self.schema.label, []))
        for slot, salt in self.schema.salts.items():
            numbers = [_integer(slot, text) for text in values.get(slot, ())]
            keys = [(salt + number) % 2**64 for number in numbers if number]
            self.keys.extend(keys)
            self.sizes.append(len(keys))
        for slot, width in self.schema.dense.items():
            texts = values.get(slot) or ["0"] * width
            if len(texts) != width:
                raise BadData(f"slot {slot} needs {width} values, not {len(texts)}")
            self.dense.extend(_number(slot, text) for text in texts)

    def _add_label(self, texts: Sequence[str]) -> None:
        slot = self.schema.label
        if len(texts) != 1:
            raise BadData(f"the label, {slot}, must be there once")
        if _integer(slot, texts[0]) not in (0, 1):
            raise BadData(f"the label, {slot}, must be 0 or 1, not {texts[0]}")
        self.labels.append(int(texts[0]))

    def samples(self) -> Samples:
        count = len(self.labels)
        sizes = np.array(self.sizes, np.int64).reshape(count, len(self.schema.salts))
        dense = np.array(self.dense, np.float32).reshape(count, self.schema.dense_width)
        labels, keys = np.array(self.labels, np.float32), np.array(self.keys, np.uint64)
        return Samples(labels, dense, keys, _offsets_of(sizes), sizes)


def load_worker_part(path: str, schema: Schema, worker: int, workers: int) -> Samples:
    """Each worker takes a range of files, as in PaddleRec. With too few files, they split lines."""
    files = list_files(path)
    if len(files) < workers:
        return load(files, schema, worker, workers)
    return load(list_files(path, worker, workers), schema)


def load(files: Sequence[str], schema: Schema, offset: int = 0, stride: int = 1) -> Samples:
    """Of every `stride` samples, the one at `offset` is kept."""
    reader = _Reader(schema)
    for index, (file, number, line) in enumerate(_lines(files)):
        try:
            if index % stride == offset:
                reader.add(line)
        except BadData as error:
            raise BadData(f"{file}:{number}: {error}") from None
    return reader.samples()
