"""The log of what a worker has imported, and of its variables and paths at each import.

The file is a sequence of records, each a length and a marshalled tuple. Writer and reader are the
same program on the same Python. A cold worker begins a new file, and a warm one appends to it.
"""

from __future__ import annotations

import marshal
import os
import sys

from .effects import root_logger
from .launcher import read_file
from .origins import stamp
from .variables import setting_lines

HEADER, CONTEXT, MODULE, SOURCE = range(4)


def blocked_modules() -> tuple[str, ...]:
    """None in sys.modules makes an import fail, and so keeps an optional package out."""
    return tuple(str(name) for name, module in sys.modules.copy().items() if module is None)


class ImportContext:
    """What the script had changed by the time of an import."""

    def __init__(
        self,
        changes: dict[bytes, bytes | None],
        path: list[str],
        argv: list[str],
        cwd: str,
        logs: bool = False,
        blocked: tuple[str, ...] = (),
    ) -> None:
        self.changes = changes
        self.path = path
        self.argv = argv
        self.cwd = cwd
        self.logs = logs  # whether the root logger had a handler
        self.blocked = blocked

    @staticmethod
    def now(changes: dict[bytes, bytes | None]) -> ImportContext:
        path = [str(directory) for directory in sys.path if isinstance(directory, str)]
        logs = bool(getattr(root_logger(), "handlers", None))
        argv = [str(word) for word in sys.argv]
        return ImportContext(dict(changes), path, argv, os.getcwd(), logs, blocked_modules())

    def record(self) -> tuple[object, ...]:
        return (CONTEXT, self.changes, self.path, self.argv, self.cwd, self.logs, self.blocked)


class SourceFile:
    """One of the user's files, as it was when it ran."""

    def __init__(self, stamp: tuple[int, ...], lines: list[bytes]) -> None:
        self.stamp = stamp
        self.lines = lines

    @staticmethod
    def read(path: str) -> SourceFile:
        try:
            return SourceFile(stamp(path), setting_lines(read_file(path)))
        except OSError:
            return SourceFile((), [])


def append(path: str, data: bytes) -> None:
    """The file is not kept open, since the script would see its descriptor."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def encode(*record: object) -> bytes:
    data = marshal.dumps(record)  # type: ignore[arg-type]
    return len(data).to_bytes(4, "little") + data


class ImportLogWriter:
    def __init__(self, import_log: str, module_list: str) -> None:
        self.import_log = import_log
        self.module_list = module_list
        self.context: tuple[object, ...] = ()

    def begin(self) -> None:
        for path in (self.import_log, self.module_list):
            if os.path.exists(path):
                os.unlink(path)
        append(self.import_log, encode(HEADER, os.urandom(8)))

    def add_modules(self, entries: list[tuple[str, ImportContext | None]]) -> None:
        """One with no context was imported by the one before it."""
        records, last = [], None
        for name, context in entries:
            if context and context is not last and context.record() != self.context:
                self.context = context.record()
                records.append(encode(*self.context))
            last = context
            records.append(encode(MODULE, name))
        append(self.import_log, b"".join(records))
        append(
            self.module_list, "".join(f"{name}\n" for name, _ in entries).encode(errors="replace")
        )

    def add_source(self, path: str, source: SourceFile) -> None:
        append(self.import_log, encode(SOURCE, path, source.stamp, source.lines))


class ImportLogReader:
    def __init__(self, path: str, context: ImportContext) -> None:
        self.path = path
        self.context = context
        self.sources: dict[str, SourceFile] = {}
        self.names: set[str] = set()
        self.consumed = b""
        self.stamp: tuple[int, ...] = ()
        self.replaced = False

    def has_changed(self) -> bool:
        return stamp(self.path) != self.stamp

    def read_new(self) -> list[tuple[str, ImportContext]]:
        """The modules that have been added since the last call."""
        previous, self.stamp = self.stamp, stamp(self.path)
        if self.stamp in (previous, ()):
            return []
        try:
            data = read_file(self.path)
        except FileNotFoundError:
            return []
        self.replaced = not data.startswith(self.consumed)
        return [] if self.replaced else self.parse(data)

    def parse(self, data: bytes) -> list[tuple[str, ImportContext]]:
        entries = []
        at = len(self.consumed)
        while (end := at + 4 + int.from_bytes(data[at : at + 4], "little")) <= len(data):
            kind, *fields = marshal.loads(data[at + 4 : end])
            at = end
            if kind == CONTEXT:
                self.context = ImportContext(*fields)
            elif kind == MODULE:
                entries.append((fields[0], self.context))
                self.names.add(fields[0])
            elif kind == SOURCE:
                self.sources[fields[0]] = SourceFile(*fields[1:])
        self.consumed = data[:at]
        return entries
