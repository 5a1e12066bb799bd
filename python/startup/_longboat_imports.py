"""Lets a start-up hook change a module as soon as that has been imported."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", change: "Callable[[Any], None]") -> None:
        self.loader = loader
        self.change = change

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.change(module)


class Finder:
    is_asking = False  # another hook may ask all finders too

    def __init__(
        self, names: "Collection[str]", change: "Callable[[Any], None]", loader: "type[Loader]"
    ) -> None:
        self.names = names
        self.change = change
        self.loader = loader

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.names or self.is_asking:
            return None
        self.is_asking = True
        try:
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = self.loader(spec.loader, self.change)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self.is_asking = False


def after_import(
    names: "Collection[str]", change: "Callable[[Any], None]", loader: "type[Loader]" = Loader
) -> None:
    # A .pth file may have imported a framework already, and a standby has, out of sight.
    lookups = [sys.modules.get] + [getattr(f, "preloaded_module", None) for f in sys.meta_path]
    for lookup in filter(None, lookups):
        for module in filter(None, map(lookup, names)):
            change(module)
    sys.meta_path.insert(0, Finder(names, change, loader))
