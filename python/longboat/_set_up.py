"""The random numbers that a script draws between making its State and beginning its loop."""

from __future__ import annotations

from longboat import _generators


def _states() -> _generators.States:
    return _generators.get_states(_generators.on_host_and_devices())


class SetUp:
    """A restart runs that code again, as to split a dataset or to seed the generators. So it gets
    the generators of the first run, and the loop then gets those of the restored step."""

    def __init__(self) -> None:
        self.drawn_from: _generators.States | None = None  # None if it drew nothing
        self._start: _generators.States | None = _states()  # in the first run
        self._restored: _generators.States | None = None

    def restore(self, drawn_from: _generators.States | None, is_new_rank: bool) -> None:
        if drawn_from and is_new_rank:  # this is its first run
            drawn_from = self._start
        self.drawn_from, self._start = drawn_from, None
        if drawn_from:
            self._restored = _states()
            _generators.restore_global(drawn_from)

    def end(self, is_before_loop: bool) -> None:
        """Inside the loop, the draws so far may belong to a step."""
        if self._restored:
            _generators.restore_global(self._restored)
        elif self._start and is_before_loop and self._start != _states():
            self.drawn_from = self._start
        self._start = self._restored = None
