"""Finds the variables that no native code can have read, since no loaded library has the name.

C's getenv cannot be watched, so any other variable that differs means a cold start.
"""

from __future__ import annotations

import os

from .launcher import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

# Libraries may put these names together, so that they are in no file.
FAMILIES = tuple(
    b"OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ DNNL_ ONEDNN_ CUDA_ CUBLAS CUDNN_ NCCL_ GLOO_ UCX_ FI_ OMPI_ "
    b"HIP_ HSA_ ROCR_ FLAGS_ GLOG_ PYTORCH_ ATEN_ TF_ XLA_ JAX_ LC_ LD_ MALLOC_".split()
)
# A takeover waits for the search of at most this much.
CHUNK_BYTES = 1 << 20
OVERLAP_BYTES = 256


def library_chunks() -> Iterator[tuple[str, int, int]]:
    """The parts of the loaded libraries that can hold constants, as path, offset and length."""
    for line in read_file("/proc/self/maps").splitlines():
        addresses, modes, offset, _, _, *path = line.split(None, 5)
        if path and b".so" in path[0] and modes.startswith(b"r-"):
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            for at in range(0, high - low, CHUNK_BYTES):
                length = min(CHUNK_BYTES, high - low - at) + OVERLAP_BYTES
                yield os.fsdecode(path[0]), int(offset, 16) + at, length


def named_in(path: str, offset: int, length: int, names: set[bytes]) -> set[bytes]:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(length)
    except OSError:
        return names
    if length >= 0:
        return {name for name in names if name + b"\0" in data}
    if b"ctypes" not in data and b"cffi" not in data:
        return set()
    return {name for name in names if b"b'%s'" % name in data or b'b"%s"' % name in data}


class NativeReads:
    def __init__(self) -> None:
        self.unread: set[bytes] = set()
        self.named: set[bytes] = set()
        self.searched: dict[tuple[str, int, int], set[bytes]] = {}

    def search(
        self, names: Iterable[bytes], files: Iterable[str], wants_takeover: Callable[[], bool]
    ) -> None:
        """`files` are modules, which may call C's getenv themselves."""
        names = {name for name in names if not name.startswith(FAMILIES)} - self.named
        if not names:
            return
        for chunk in [*((f, 0, -1) for f in files if f.endswith(".py")), *library_chunks()]:
            if wanted := names - self.named - self.searched.setdefault(chunk, set()):
                if wants_takeover():
                    self.unread -= self.named
                    return
                self.named |= named_in(*chunk, wanted)
                self.searched[chunk] |= wanted
        self.unread = names - self.named
