"""The configuration of a job that `longboat submit -m config.yaml` started, and its data files.

config = longboat.config.load()
rate = config.number("hyper_parameters.optimizer.learning_rate", 0.05)
for phase in config.phases:
    train(config.files(phase.text("dataset_name")), config.runner.integer("epochs"), rate)
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import weakref
from typing import Any, Iterator, Mapping

from longboat._library import check, library

__all__ = ["Config", "Section", "list_files", "load"]


class _Handle:
    """Closes the C library's configuration after the last of its sections has gone."""

    def __init__(self, path: bytes | None) -> None:
        self.handle = ctypes.c_void_p()
        check(library.lb_config_open(self.handle, path))
        weakref.finalize(self, library.lb_config_close, self.handle).atexit = False


class Section(Mapping[str, Any]):
    """Values by dotted name. A null counts as absent.

    The typed look-ups raise InvalidRequest for a value of another type, and KeyError for an absent
    one that has no default.
    """

    def __init__(self, file: _Handle, handle: ctypes.c_void_p | int) -> None:
        self._file = file
        self._handle = handle

    def __getitem__(self, name: str) -> Any:
        value = self._decode(name.encode())
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._decode(None).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._typed(library.lb_config_text, ctypes.c_char_p(), name, default))

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._typed(library.lb_config_integer, ctypes.c_int64(), name, default))

    def number(self, name: str, default: float | None = None) -> float:
        """Takes an integer too, and text such as 1e-3, which is not a number in YAML 1.1."""
        return float(self._typed(library.lb_config_number, ctypes.c_double(), name, default))

    def boolean(self, name: str, default: bool | None = None) -> bool:
        return bool(self._typed(library.lb_config_boolean, ctypes.c_int(), name, default))

    def _typed(self, look_up: Any, result: Any, name: str, default: object) -> Any:
        check(look_up(self._handle, name.encode(), ctypes.byref(result)))
        return self[name] if default is None else self.get(name, default)

    def _decode(self, name: bytes | None) -> Any:
        text = library.lb_config_json(self._handle, name)
        try:
            return json.loads(ctypes.string_at(text)) if text else None
        finally:
            library.lb_free(text)


class Config(Section):
    """The whole of config.yaml. `runner` and `phases` are the chosen ones, with their defaults."""

    def __init__(self, file: _Handle) -> None:
        super().__init__(file, file.handle)
        self.runner = Section(file, library.lb_config_runner(file.handle))
        phases = (library.lb_config_phase(file.handle, index) for index in itertools.count())
        self.phases = [Section(file, phase) for phase in itertools.takewhile(bool, phases)]

    def files(self, dataset: str) -> list[str]:
        """This process's share of the files of the dataset with that name. A server has none."""
        return _files_from(library.lb_config_files, self._handle, dataset.encode())


def load(path: str | os.PathLike[str] | None = None) -> Config:
    """`path` is a resolved configuration, not a config.yaml; by default that of LONGBOAT_CONFIG."""
    return Config(_Handle(None if path is None else os.fsencode(path)))


def list_files(path: str | os.PathLike[str], part: int = 0, parts: int = 1) -> list[str]:
    """The files under any path, or a part of them, as a dataset's are found and shared."""
    return _files_from(library.lb_list_files, os.fsencode(path), part, parts)


def _files_from(call: Any, *arguments: object) -> list[str]:
    files = ctypes.POINTER(ctypes.c_char_p)()
    check(call(*arguments, ctypes.byref(files)))
    try:
        paths = (files[index] for index in itertools.count())
        return [os.fsdecode(path) for path in itertools.takewhile(bool, paths)]
    finally:
        library.lb_free(files)
