"""Tensors as the C library sees them, and the signs that they have changed."""

from __future__ import annotations

import ctypes
import json
import struct
import sys
import time
import zlib
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import TYPE_CHECKING, Any, Callable, Collection, Dict, Hashable, List, Sequence, Tuple

import numpy as np

from longboat._state_native import BACKGROUND, CUDA, FINITE, MAX_DIMS, SHARDED, Layout

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder

Node = Dict[str, Any]
Structure = Tuple[List[Any], List[int], List[Any]]
Fingerprint = Tuple[List[List[int]], List[int], bytes]

# By NumPy's names, which the frameworks share.
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}

# Writes through `.data` or NumPy leave no version, so some elements are compared as well.
SAMPLES_WITH_VERSION = 2
SAMPLES_WITHOUT_VERSION = 1024
# A step that changes this share of an array's samples is taken to write all over it.
DENSE_SHARE = 1 / 16

_POINTERS = struct.Struct("PPP")  # with which an lb_tensor begins
_LAYOUT = struct.Struct(f"ii{3 * MAX_DIMS}q")

data_ptr = methodcaller("data_ptr")


def are_same(some: Collection[Any], others: Collection[Any]) -> bool:
    return len(some) == len(others) and all(map(is_, some, others))


def overrides(value: Any, base: type, *methods: str) -> bool:
    return any(
        getattr(getattr(value, name), "__func__", None) is not getattr(base, name)
        for name in methods
    )


def unstorable(path: str, what: str, advice: str = "leave it out of the state") -> TypeError:
    return TypeError(f"cannot store {path}, which is {what}; {advice}")


class Entry:
    """A named tensor. `source` is the script's object, and `owner` keeps `address` valid."""

    key: Hashable = None  # all that it was made from
    node: Node  # what stands for it in the tree
    full_shape: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()
    version: str | None = None  # the attribute of the source that counts changes
    # Set if `address` is that of a contiguous copy: they copy from the source, and back to it.
    fill: Callable[[Any], object] | None = None
    write_back: Callable[[Any], object] | None = None
    is_small = False  # copied in every commit, so that later changes do not matter
    must_fit = True  # the script has it before its first step
    # What to sample: an object with data_ptr() or None, its address, and its count of elements.
    sampled: tuple[Any, int, int] = (None, 0, 0)
    # For an array, which has no version. See Watch.note_step().
    samples: Any = None
    is_written_densely = False
    checksum: int | None = None
    _packed = b""

    def __init__(
        self, name: str, source: Any, dtype: str, itemsize: int, shape: Sequence[int], flags: int
    ) -> None:
        self.name, self.source, self.flags, self.itemsize = name, source, flags, itemsize
        self.owner: Any = source
        self.address = 0
        # A type that safetensors lacks is stored as bytes, with one more dimension.
        self.is_raw = dtype not in DTYPES
        self.dtype = DTYPES.get(dtype, "U8")
        self.shape = (*shape, itemsize) if self.is_raw else tuple(shape)
        if len(self.shape) > MAX_DIMS:
            raise unstorable(name, f"a tensor of over {MAX_DIMS} dimensions", "reshape it")

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.full_shape if self.flags & SHARDED else self.shape)

    def pack(self) -> bytes:
        """As an lb_tensor, which points into this entry."""
        if not self._packed:
            self._text = f"{self.dtype}\0{self.name}".encode()
            dtype = _address_of(self._text)
            pointers = _POINTERS.pack(dtype + len(self.dtype) + 1, dtype, self.address)
            self._packed = pointers + _layout(self.flags, self.shape, self.full_shape, self.offset)
        return self._packed


@lru_cache(maxsize=1024)
def _layout(flags: int, *rows: tuple[int, ...]) -> bytes:
    padded = [each for row in rows for each in (*row, *[0] * (MAX_DIMS - len(row)))]
    return _LAYOUT.pack(flags, len(rows[0]), *padded)


def _checksum(array: Any) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8))


def _address_of(text: bytes) -> int:
    return int.from_bytes(bytes(ctypes.c_char_p(text)), sys.byteorder)


def _is_optimizers(entry: Entry) -> bool:
    """Scripts leave an optimizer's state to its step()."""
    return bool(entry.flags & FINITE and entry.version) and not entry.must_fit


class Watch:
    """Notices changes to tensors at a cost that does not depend on their size."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.versioned = {
            version: [entry for entry in entries if entry.version == version]
            for version in dict.fromkeys(entry.version for entry in entries)
            if version
        }
        self.sources = [
            (attrgetter(version), [entry.source for entry in some])
            for version, some in self.versioned.items()
        ]
        self.is_certain = all(entry.version for entry in entries)
        self.sampled = [
            entry for entry in entries if entry.sampled[2] and not _is_optimizers(entry)
        ]
        movable = [entry.sampled for entry in self.sampled if entry.sampled[0] is not None]
        self.movable = [each[0] for each in movable]
        self.addresses = [each[1] for each in movable]
        self.arrays = [x for x in enumerate(self.sampled) if isinstance(x[1].source, np.ndarray)]
        if self.sampled:
            self._choose_samples()

    def _choose_samples(self) -> None:
        rows = [(*each.sampled[1:], each.itemsize, bool(each.version)) for each in self.sampled]
        address, length, itemsize, has_version = np.array(rows, np.int64).T
        count = np.minimum(
            length, np.where(has_version, SAMPLES_WITH_VERSION, SAMPLES_WITHOUT_VERSION)
        )
        self.owners = np.repeat(np.arange(len(rows)), count)
        nth = np.arange(len(self.owners)) - (np.cumsum(count) - count)[self.owners]
        element = nth * length[self.owners] // count[self.owners]
        # Each sample is another byte of its element, since round numbers differ in few of them.
        size = itemsize[self.owners]
        places = address[self.owners] + element * size + nth % size
        # One array spans all tensors, so that one call reads the samples, and nothing between them.
        low, high = int(places.min()), int(places.max())
        interface = {"data": (low, True), "shape": (high - low + 1,), "typestr": "|u1"}
        self.memory = np.asarray(type("Memory", (), {"__array_interface__": interface})())
        self.places = places - low
        self.bounds = [0, *np.cumsum(count).tolist()]  # of each one's samples

    def note_step(self, fingerprint: Fingerprint) -> None:
        """Learns for which arrays the samples would show a step that has begun."""
        for index, entry in self.arrays:
            if entry.is_written_densely:
                continue
            before = entry.samples
            samples = fingerprint[2][self.bounds[index] : self.bounds[index + 1]]
            now = entry.samples = np.frombuffer(samples, np.uint8)
            if before is None or before.size != now.size:
                continue
            entry.is_written_densely = (now != before).sum() > max(1, DENSE_SHARE * now.size)
            if not entry.is_written_densely and entry.checksum is None:
                entry.checksum = _checksum(entry.source)  # once, to tell one that is constant

    def may_miss_a_step(self) -> bool:
        """As with a table in which each step changes a few rows."""
        return any(
            entry.checksum is not None and entry.checksum != _checksum(entry.source)
            for _, entry in self.arrays
            if not entry.is_written_densely
        )

    def fingerprint(self, is_fresh: bool = False) -> Fingerprint:
        """`is_fresh` says that the tensors' addresses have just been checked."""
        versions = [list(map(version, sources)) for version, sources in self.sources]
        addresses = self.addresses if is_fresh else list(map(data_ptr, self.movable))
        can_read = self.sampled and addresses == self.addresses
        return versions, addresses, self.memory[self.places].tobytes() if can_read else b""

    def changed(self, before: Fingerprint) -> list[Entry]:
        now = self.fingerprint()
        if now == before:
            return []
        if not (now[2] and before[2]) and self.sampled:
            return self.entries
        found = [
            entry
            for entries, old, new in zip(self.versioned.values(), before[0], now[0])
            for entry, old_version, new_version in zip(entries, old, new)
            if old_version != new_version
        ]
        if now[2] != before[2]:
            differs = np.frombuffer(now[2], np.uint8) != np.frombuffer(before[2], np.uint8)
            found += [self.sampled[index] for index in set(self.owners[differs].tolist())]
        return found


class Group:
    """Entries that usually stay the same from one commit to the next."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.staged = [entry for entry in entries if entry.fill and not entry.is_small]

    @cached_property
    def table(self) -> bytes:
        return b"".join(entry.pack() for entry in self.entries)

    @cached_property
    def watch(self) -> Watch:
        return Watch([entry for entry in self.entries if not entry.is_small])

    @cached_property
    def is_on_gpu(self) -> bool:
        return any(entry.flags & CUDA for entry in self.entries)

    def spoiled(self, before: Fingerprint) -> list[str]:
        """The tensors that have changed although a thread may be copying them."""
        changed = self.watch.changed(before)
        return [entry.name for entry in changed if entry.flags & BACKGROUND and not entry.fill]


class Encoded:
    """Stands in the tree for that of a model or an optimizer, and is used again while it holds.

    Its tensors are among the values of `dicts`. If `is_fixed`, it depends on nothing else."""

    def __init__(
        self,
        tree: Any,
        group: Group,
        dicts: list[Any],
        is_fixed: bool,
        parameters: list[Any],
        local: Callable[[Any], Any] | None = None,
    ) -> None:
        self.tree, self.group, self.dicts = tree, group, dicts
        self.tensors = [entry.source for entry in group.entries] if is_fixed else parameters
        self.local = local if local and any(local(x) is not x for x in self.tensors) else None
        self.resizable = [each.source for each in group.entries if not each.flags & FINITE]
        self.seconds = 0.0  # that has() last took
        self.first = self.structure() if is_fixed else None

    @cached_property
    def text(self) -> str:
        return to_json(self.tree)

    def structure(self) -> Structure:
        values = list(chain.from_iterable([each.values() for each in self.dicts if each]))
        tensors = map(self.local, self.tensors) if self.local else self.tensors
        return values, list(map(data_ptr, tensors)), [each.shape for each in self.resizable]

    def has(self, structure: Structure) -> bool:
        start = time.perf_counter()
        now = self.structure()
        is_same = are_same(now[0], structure[0]) and now[1:] == structure[1:]
        self.seconds = time.perf_counter() - start
        return is_same

    def holds(self) -> bool:
        return self.first is not None and self.has(self.first)


def to_json(tree: Any) -> str:
    texts = []

    def mark(encoded: Encoded) -> str:
        texts.append(encoded.text)
        return "\0"  # which no string in a tree has

    text = json.dumps(tree, separators=(",", ":"), check_circular=False, default=mark)
    pieces = text.split('"\\u0000"')
    return "".join(chain.from_iterable(zip(pieces, [*texts, ""])))


class Framework:
    """What a State needs to know about the objects of NumPy, PyTorch or Paddle."""

    name: str
    tensor_type: Any

    def measure(self, tensor: Any) -> tuple[int, int, Hashable]:
        """Its address, its size in bytes, and all else that its entry depends on."""
        raise NotImplementedError

    def entry(self, name: str, tensor: Any, flags: int, copy: bool = False) -> Entry:
        raise NotImplementedError

    def describe(self, tensor: Any) -> Node:
        """What `empty` needs besides the layout."""
        raise NotImplementedError

    def empty(self, node: Node, layout: Layout, like: Any) -> Any:
        """A tensor to read into. `like` is one that it belongs to, such as its parameter."""
        raise NotImplementedError

    def new_entry(self, name: str, node: Node, layout: Layout, like: Any) -> Entry:
        return self.entry(name, self.empty(node, layout, like), 0)

    def is_writable(self, tensor: Any) -> bool:
        return True

    def replace(self, live: Any, tensor: Any) -> Any:
        """Gives `live` the contents of a tensor of another shape, if it can."""
        return tensor

    def encode(self, encoder: Encoder, value: Any, path: str, flags: int | None) -> Node | None:
        """None for an object that is not this framework's."""
        is_tensor = isinstance(value, self.tensor_type)
        return encoder.tensor(self, value, path, flags) if is_tensor else None

    def decode(self, decoder: Decoder, node: Node, live: Any, path: str) -> Later:
        """For its objects other than dense tensors."""
        raise NotImplementedError

    def roles(self) -> dict[int, int]:
        """The flags of parameters, by address. It is the same object until they change."""
        return _NO_ROLES

    def encode_step(self, encoder: Encoder) -> Node | None:
        """What the step leaves outside the state dicts, such as gradients. Ends the step."""
        return None

    def decode_step(self, decoder: Decoder, node: Node) -> Later:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for the device."""

    def stream(self) -> int:
        return 0

    def scheduled_optimizers(self) -> list[str]:
        """The paths of those whose state lacks that of their scheduler."""
        return []

    def on_open(self) -> None:
        """The state's objects have been encoded once, and are not restored yet."""

    def on_first_commit(self) -> None:
        """The script has wrapped its models by now."""

    def close(self) -> None:
        """Removes its hooks."""


_NO_ROLES: dict[int, int] = {}


class NumPy(Framework):
    name = "numpy"
    tensor_type = np.ndarray

    def measure(self, tensor: Any) -> tuple[int, int, Hashable]:
        return tensor.ctypes.data, tensor.nbytes, (tensor.shape, tensor.strides, tensor.dtype)

    def entry(self, name: str, tensor: Any, flags: int, copy: bool = False) -> Entry:
        if tensor.dtype.hasobject:
            raise unstorable(name, "an array of Python objects", "use a list")
        if hasattr(tensor, "mask"):
            raise unstorable(name, "a masked array", "give its data and its mask")
        dtype = tensor.dtype.name if tensor.dtype.isbuiltin == 1 else ""
        entry = Entry(name, tensor, dtype, tensor.itemsize, tensor.shape, flags)
        is_dense = tensor.flags.c_contiguous or tensor.flags.f_contiguous
        entry.sampled = None, tensor.ctypes.data, tensor.size if is_dense else min(tensor.size, 1)
        if copy or not tensor.flags.c_contiguous:
            buffer = entry.owner = np.empty(tensor.shape, tensor.dtype)
            entry.fill = lambda source: np.copyto(buffer, source)
            entry.write_back = lambda x: np.copyto(x, buffer) if x.flags.writeable else None
        entry.address = entry.owner.ctypes.data
        return entry

    def is_writable(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)

    def describe(self, tensor: Any) -> Node:
        node: Node = {"dtype": np.lib.format.dtype_to_descr(tensor.dtype)}
        if tensor.flags.f_contiguous and not tensor.flags.c_contiguous:
            node["order"] = "F"
        return node

    def empty(self, node: Node, layout: Layout, like: Any) -> Any:
        dtype = _dtype_from(node["dtype"])
        is_raw = layout.dtype == "U8" and dtype != np.uint8
        return np.empty(
            layout.shape[:-1] if is_raw else layout.shape, dtype, node.get("order", "C")
        )


def _dtype_from(description: Any) -> Any:
    def with_tuples(fields: Any) -> Any:
        if isinstance(fields, str):
            return fields
        return [(name, with_tuples(kind), *map(tuple, shape)) for name, kind, *shape in fields]

    dtype = np.lib.format.descr_to_dtype(with_tuples(description))
    if dtype.hasobject:
        raise ValueError("an array of Python objects")
    return dtype
