"""Finds a script that takes batches before the steps that train on them.

The position in the data counts each batch that was handed out, so a restart would skip those."""

from __future__ import annotations

import threading
from types import FrameType

from longboat._calls import Origin, is_in_for_statement, is_in_loop, origin_of, place_of
from longboat._state_native import InvalidState


def _refusal(how: str) -> InvalidState:
    return InvalidState(
        f"the script takes batches from batches() {how}, so a restart would skip some; take each "
        "in its own step, or put the prefetcher inside, as in state.batches(Prefetcher(loader))"
    )


class ReadAhead:
    """For one call of batches(). Such a script takes more batches before its first commit than
    before its second, and takes the very first at a place to which it does not return: before the
    loop of its steps, or in a generator that this loop reads."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.thread = threading.get_ident()
        self.steps: list[list[str]] = [[]]  # the places that took each batch, in the first two
        self.first: Origin | None = None  # where next() took the first

    def note_batch(self, taker: FrameType) -> None:
        self.thread = threading.get_ident()
        if self.steps == [[]] and not is_in_for_statement(taker):
            self.first = origin_of(taker)
        if len(self.steps) <= 2:
            self.steps[-1].append(place_of(taker, self.origin))

    def check_commit(self, caller: FrameType) -> None:
        if self.thread != threading.get_ident():
            raise _refusal("on another thread")
        if len(self.steps) == 2:
            first, second = self.steps
            has_extra = len(first) > len(second) > 0 and first[0] not in second
            if has_extra and (self.first is None or is_in_loop(caller, self.first)):
                raise _refusal("ahead of their steps")
        if len(self.steps) <= 2:
            self.steps.append([])
