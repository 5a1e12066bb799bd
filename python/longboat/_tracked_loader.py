"""A framework's training loader, with a position that another process can take up."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any, Callable, Iterable, Iterator

from longboat import _attributes, _generators, _loaders
from longboat._epoch import Epoch
from longboat._state_native import InvalidState


@contextlib.contextmanager
def drawing_from(states: _generators.States | None = None) -> Iterator[None]:
    """Leaves the global generators as it finds them."""
    generators = _generators.on_host_and_devices()
    before = _generators.get_states(generators)
    _generators.set_states(generators, states or {})
    try:
        yield
    finally:
        _generators.set_states(generators, before)


def host_states() -> _generators.States:
    return _generators.get_states(_generators.on_host())


class _Opaque:
    """Hides a loader whose order is not repeatable, so that only its batches are counted."""

    def __init__(self, loader: Any) -> None:
        self.batches: Callable[[], Iterable[Any]] = lambda: loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches())

    def __len__(self) -> int:
        return len(self.batches())  # type: ignore[arg-type]


class Tracker:
    """Makes a loader's iterators.

    A framework may hold up to `lookahead` batches that it has not trained on. They are loaded again
    after a restart, with the generators as they were when they were first loaded."""

    def __init__(self, loader: Any, lookahead: int) -> None:
        try:
            inner = _loaders.find(loader)
        except InvalidState:
            inner, loader = None, _Opaque(loader)
        self.loader, self._inner = loader, inner
        self.shuffles_late = bool(inner and not inner.loader.num_workers)
        self.number = 0  # of the epoch, which the adapter sets
        self.fetched = 0  # since the pass began or was resumed
        self.is_paused = False  # its passes are empty, so that set-up loads nothing
        self._epoch: Epoch | None = None
        self._recent: deque[tuple[Any, _generators.States]] = deque(maxlen=lookahead)
        self._saved: dict[str, Any] = {}
        self._options: dict[str, bool] = {}

    def position(self, ahead: int) -> dict[str, Any]:
        """Before the last `ahead` batches that it has loaded."""
        assert self._epoch
        held = list(self._recent)[-ahead:] if ahead > 0 else []
        position = held[0][0] if held else self._epoch.position()
        return {"position": position, "held": [states for _, states in held]}

    def carry(self) -> dict[str, Any]:
        """Between two epochs."""
        return {"carried": self._epoch.carry(None)} if self._epoch else self._saved

    def resume(self, saved: dict[str, Any], done: int | None = None, **options: bool) -> None:
        """Has the next pass go on from position() or carry(), or else after `done` batches."""
        self._saved, self._options, self._epoch = saved, options, None
        if carried := saved.get("carried"):
            # At once, since the framework and the script go on to prepare the next epoch.
            own = _generators.held_by(self._inner.loader if self._inner else self.loader)
            _generators.set_states(own, carried["own_start"])
            parts = _loaders.own_parts(self.loader, self._inner)
            _attributes.put_back(parts, carried["attributes"], options.get("is_resized", False))
            self._saved = {"carried": {**carried, "attributes": {}}}
        elif done is not None:
            position = saved.get("position") or self._first_position()
            position = {**position, "done": done, "size": None, "stride": None}
            self._saved = {"position": position, "held": []}

    def _first_position(self) -> dict[str, Any]:
        with drawing_from():
            position = Epoch(self.loader, self.number, sets_epoch=False).position()
        position.pop("loader", None)
        return position

    def close(self) -> None:
        """Ends the workers of an unfinished pass, which must not wait for the garbage collector."""
        self._epoch = None

    def iterate(self) -> Iterator[Any]:
        if self.is_paused:
            return iter(())
        saved, options = self._saved, self._options
        self._saved, self._options, self.fetched = {}, {}, 0
        self._recent.clear()
        self._epoch = Epoch(
            self.loader,
            self.number,
            saved.get("position"),
            carried=saved.get("carried"),
            sets_epoch=False,
            **options,
        )
        is_unshuffled = self.shuffles_late and "position" not in saved
        return self._batches(deque(saved.get("held", ())), is_unshuffled and host_states())

    def _batches(self, held: deque[_generators.States], made_with: object) -> Iterator[Any]:
        if made_with and made_with != host_states():
            # The script has drawn between iter() and next(), which a restart could not repeat.
            # So the pass begins here, but as one whose seed for workers has been drawn already.
            assert self._epoch
            carried = {**self._epoch.carry(None), "had_workers": True, "attributes": {}}
            self._epoch = Epoch(self.loader, self.number, carried=carried, sets_epoch=False)
        epoch, end = self._epoch, object()
        assert epoch
        while True:
            with drawing_from(held.popleft()) if held else contextlib.nullcontext():
                before = (epoch.position(), host_states()) if self._recent.maxlen else (None, {})
                batch = next(epoch, end)
            if batch is end:
                return
            self._recent.append(before)
            self.fetched += 1
            yield batch


class TrackedLoader:
    """Passes for the loader, but has a tracker make its iterators."""

    def __init__(self, loader: Any, tracker: Tracker) -> None:
        self._longboat = loader, tracker

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._longboat[0].__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_longboat")[0], name)

    def __len__(self) -> int:
        return len(self._longboat[0])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._longboat[1].iterate()
