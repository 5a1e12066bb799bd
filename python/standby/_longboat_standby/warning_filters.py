"""Captures an import's warnings and new filters, to replay them under the script's own filters."""

from __future__ import annotations

import sys

from .effects import NotReproducible, bind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .effects import Effect
    from .streams import OutputCapture

SHOW_WARNING = "_showwarnmsg_impl"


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
