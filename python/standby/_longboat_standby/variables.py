"""Watches reads and writes of os.environ, and lists the variables that differ between attempts."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

    Table = dict[bytes, bytes]
else:
    Table = dict

# A worker's rank and addresses. Native libraries are taken not to read these while they load.
PLACEMENT = (
    *(b"RANK", b"LOCAL_RANK", b"NODE_RANK", b"WORLD_SIZE", b"LOCAL_WORLD_SIZE", b"GROUP_"),
    *(b"ROLE_", b"MASTER_", b"TORCHELASTIC_", b"LONGBOAT_", b"PADDLE_", b"POD_", b"TRAINER_"),
    *(b"TRAINING_ROLE", b"DISTRIBUTED_TRAINER_ENDPOINTS", b"CROSS_", b"LOCAL_SIZE"),
    *(b"GLOO_SOCKET_IFNAME", b"TP_SOCKET_IFNAME", b"no_proxy", b"NO_PROXY"),
)

# No standby can know these, so a module that reads one is not worth preloading.
PER_ATTEMPT = frozenset(
    b"MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE LONGBOAT_RESTART_COUNT "
    b"LONGBOAT_GENERATION LONGBOAT_HEARTBEAT PADDLE_MASTER PADDLE_CURRENT_ENDPOINT "
    b"PADDLE_TRAINER_ENDPOINTS".split()
)


class Writes(Table):
    """Stands in for the table inside os.environ, which keeps its type and identity."""

    on_write: Callable[[bytes, bytes | None], None]

    def __setitem__(self, name: bytes, value: bytes) -> None:
        if self is table():
            self.on_write(name, value)
        super().__setitem__(name, value)

    def __delitem__(self, name: bytes) -> None:
        if self is table() and name in self:
            self.on_write(name, None)
        super().__delitem__(name)

    def __reduce__(self) -> tuple[type, tuple[Table]]:
        return dict, (self.copy(),)


class ReadsAndWrites(Writes):
    """Iterating over all variables, as tqdm does to find its own, is not a read of each."""

    on_read: Callable[[bytes], None]
    on_iterate: Callable[[], None]
    unvisited: list[bytes]

    def __iter__(self) -> Iterator[bytes]:
        self.on_iterate()
        self.unvisited = list(self.keys())[::-1]
        return super().__iter__()

    def __getitem__(self, name: bytes) -> bytes:
        if self.unvisited and self.unvisited[-1] == name:
            self.unvisited.pop()
        else:
            self.on_read(name)
        return super().__getitem__(name)


def table() -> Table:
    data: Table = getattr(os.environ, "_data", {})
    return data


def current() -> Table:
    return dict(table().items())


def install(replacement: Table) -> None:
    dict.update(replacement, current())
    for view in (os.environ, os.environb):
        vars(view)["_data"] = replacement


def watch_writes(on_write: Callable[[bytes, bytes | None], None]) -> None:
    watcher = Writes()
    watcher.on_write = on_write
    install(watcher)


def watch_all(
    on_write: Callable[[bytes, bytes | None], None],
    on_read: Callable[[bytes], None],
    on_iterate: Callable[[], None],
) -> None:
    watcher = ReadsAndWrites()
    watcher.on_write, watcher.on_read, watcher.on_iterate = on_write, on_read, on_iterate
    watcher.unvisited = []
    install(watcher)


def assign(changes: Mapping[bytes, bytes | None]) -> None:
    """Sets or removes variables, in C's environment too, unseen by the watchers."""
    for name, value in changes.items():
        if value is None:
            os.unsetenv(name)
            dict.pop(table(), name, None)
        else:
            os.putenv(name, value)
            dict.__setitem__(table(), name, value)


def changed(base: Table, changes: Mapping[bytes, bytes | None]) -> Table:
    merged = {**base, **changes}
    return {name: value for name, value in merged.items() if value is not None}


def difference(old: Table, new: Table) -> dict[bytes, bytes | None]:
    return {name: new.get(name) for name in {**old, **new} if old.get(name) != new.get(name)}


def setting_lines(source: bytes) -> list[bytes]:
    """The lines of a Python file that seem to set variables, without their blanks."""
    lines = (line for line in source.splitlines() if b"environ" in line or b"putenv" in line)
    squeezed = (b"".join(line.split()) for line in lines)
    return [line for line in squeezed if not line.startswith(b"#") and sets_a_variable(line)]


def sets_a_variable(line: bytes) -> bool:
    calls = (b"environ.update(", b"environ.setdefault(", b"environ.pop(", b"putenv(", b"delos.env")
    after = line.replace(b"==", b"").partition(b"environ[")[2]
    return b"]=" in after or b"]+=" in after or any(call in line for call in calls)
