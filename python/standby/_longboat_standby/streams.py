"""Captures what imports print and warn of, and who keeps a reference to sys.stdout or sys.stderr.

A script may replace those streams, or set warning filters, before its imports. So all of this is
replayed at the import.
"""

from __future__ import annotations

import gc
import os
import sys

from .effects import NotReproducible, bind
from .launcher import descriptors, dup_high, flush_output
from .packages import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .effects import Effect

NAMES = ("stdout", "stderr")
SHOW_WARNING = "_showwarnmsg_impl"
Method: Any = type(len)


def write_out(descriptor: int, data: bytes) -> None:
    flush_output()
    while data:
        data = data[os.write(descriptor, data) :]


def write_text(name: str, text: str) -> None:
    stream = getattr(sys, name)
    if stream is not None:
        stream.write(text)


class OutputCapture:
    """Holds back what imports print, since this standby may never run them."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.real: dict[int, int] = {}
        self.files: dict[int, int] = {}
        self.taken = {1: 0, 2: 0}
        self.streams: list[Any] = []
        self.effects: list[Effect] = []

    def capture(self, directory: str) -> None:
        flush_output()
        for number in self.taken:
            path = os.path.join(directory, f"output.{os.getpid()}.{number}")
            file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600)
            os.unlink(path)
            self.real[number], self.files[number] = dup_high(number), dup_high(file)
            os.dup2(file, number)
            os.close(file)
        for name in NAMES:
            self.capture_text(name, getattr(sys, name))

    def capture_text(self, name: str, stream: Any) -> None:
        """Text goes to whatever has the stream's name by then, and not to its descriptor."""

        def write(text: str) -> object:
            if not self.files or os.getpid() != self.pid or not isinstance(text, str):
                return type(stream).write(stream, text)
            self.add(bind(write_text, name, text))
            return len(text)

        if type(stream).__name__ == "TextIOWrapper":
            stream.write = write
            self.streams.append(stream)

    def collect(self) -> None:
        flush_output()
        for number, file in self.files.items():
            if size := os.fstat(file).st_size - self.taken[number]:
                data = os.pread(file, size, self.taken[number])
                self.taken[number] += size
                self.effects.append(bind(write_out, number, data))

    def add(self, effect: Effect) -> None:
        self.collect()
        self.effects.append(effect)

    def take(self) -> list[Effect]:
        self.collect()
        effects, self.effects = self.effects, []
        return effects

    def release(self) -> None:
        """Copies that a package has made of the descriptors are redirected as well."""
        flush_output()
        while self.streams:
            vars(self.streams.pop()).pop("write", None)
        targets = descriptors()
        while self.files:
            number, file = self.files.popitem()
            for descriptor, target in targets.items():
                if target == targets[file]:
                    os.dup2(self.real[number], descriptor, os.get_inheritable(descriptor))
            os.close(file)
            os.close(self.real[number])


class StreamReferences:
    """The objects and modules that keep one of the two streams, as logging's handlers do."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stream = getattr(sys, name)
        self.seen: dict[tuple[int, str], object] = {}
        if self.stream is not None:
            list(self.new_references())
        self.references = sys.getrefcount(self.stream)  # while this stays, there is no need to look

    def new_references(self) -> Iterator[tuple[dict[str, Any], str]]:
        for holder in gc.get_referrers(self.stream):
            table = holder if type(holder) is dict else namespace_of(holder)
            for key, value in list(table.items()):
                if self.is_held_by(value) and (id(table), key) not in self.seen:
                    self.seen[id(table), key] = table
                    yield table, key

    def is_held_by(self, value: Any) -> bool:
        return value is self.stream or (type(value) is Method and value.__self__ is self.stream)

    def take(self, root: str) -> list[Effect]:
        """For those that a step has added. Raises if it has replaced the stream."""
        if getattr(sys, self.name) is not self.stream:
            raise NotReproducible(f"{root} replaces sys.{self.name} when it is imported")
        if self.stream is None or sys.getrefcount(self.stream) == self.references:
            return []
        references = list(self.new_references())
        self.references = sys.getrefcount(self.stream)
        return [bind(self.redirect, references)] if references else []

    def redirect(self, references: list[tuple[dict[str, Any], str]]) -> None:
        stream = getattr(sys, self.name)
        for table, key in references if stream is not self.stream and stream is not None else ():
            if table.get(key) is self.stream:
                table[key] = stream
            elif self.is_held_by(table.get(key)):
                table[key] = getattr(stream, table[key].__name__, table[key])


class NeverIssued(Warning):
    pass


# While a step runs, this stands for all earlier filters.
EARLIER = ("ignore", None, NeverIssued, None, 0)


def is_machinery(module: str) -> bool:
    return module.startswith((__package__, "importlib._bootstrap", "_frozen_importlib"))


class WarningCapture:
    def __init__(self, output: OutputCapture, current_module: Callable[[], str]) -> None:
        self.output = output
        self.current_module = current_module
        module: Any = __import__("warnings")
        self.module = module
        self.show = vars(self.module)[SHOW_WARNING]
        self.add_filter = self.module._add_filter
        self.first_filters = list(self.module.filters)
        self.owners: dict[object, str] = {}
        setattr(self.module, SHOW_WARNING, self.capture)
        self.module._add_filter = self.note_filter
        self.set_filters([EARLIER])

    def set_filters(self, filters: list[Any]) -> None:
        self.module.resetwarnings()
        self.module.filters.extend(filters)

    def note_filter(self, *item: object, append: bool) -> None:
        self.owners[item] = self.current_module()
        self.add_filter(*item, append=append)

    def take_filters(self, root: str) -> list[tuple[str, Effect]]:
        """What adds a step's filters again, by module."""
        filters = list(self.module.filters)
        self.set_filters([EARLIER])
        effects: list[tuple[str, Effect]] = []
        if EARLIER not in filters:
            effects.append((root, self.module.resetwarnings))
            filters.append(EARLIER)
        at = filters.index(EARLIER)
        for items, append in ((filters[:at][::-1], False), (filters[at + 1 :], True)):
            effects += [(self.owners.get(i, root), bind(self.refilter, i, append)) for i in items]
        return effects

    def refilter(self, item: tuple[object, ...], append: bool) -> None:
        self.add_filter(*item, append=append)

    def capture(self, warning: Any) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename != warning.filename:
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        self.output.add(bind(self.issue, warning, module, self.current_module()))

    def issue(self, warning: Any, module: str, current_module: str) -> None:
        filename, line = warning.filename, warning.lineno
        if module.startswith(__package__):  # it is meant for whoever imports the package
            frame = sys._getframe()
            while frame.f_back and is_machinery(frame.f_globals.get("__name__", "")):
                frame = frame.f_back
            filename, line = frame.f_code.co_filename, frame.f_lineno
            module = frame.f_globals.get("__name__", "")
        try:
            self.module.warn_explicit(warning.message, warning.category, filename, line, module)
        except Warning:  # the package might have caught it
            raise NotReproducible(
                f"importing {current_module} warns, and the script makes that an error"
            ) from None

    def release(self) -> None:
        setattr(self.module, SHOW_WARNING, self.show)
        self.module._add_filter = self.add_filter
        # While the module is hidden, C goes by the last list that it saw, which may be a copy.
        self.set_filters([EARLIER])
        self.module.warn("", NeverIssued)
        self.set_filters(self.first_filters)
