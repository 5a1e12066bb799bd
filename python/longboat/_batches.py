"""The position in a script's calls of batches().

A restarted script makes its calls again. Those that had finished give no batches, and the one that
was under way goes on. A call is known by its place in the script, and by its turn there."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from longboat import _generators
from longboat._calls import (
    Call,
    Loop,
    begins_loop,
    consumer_of,
    is_in_for_statement,
    is_in_loop,
    loops_over_difference,
    origin_of,
    was_raised_in_loop,
)
from longboat._epoch import Epoch
from longboat._read_ahead import ReadAhead
from longboat._set_up import SetUp
from longboat._state_native import InvalidState
from longboat._step_limit import breaks_at

if TYPE_CHECKING:
    from longboat._state_keeper import Keeper

ADVICE = "loop over `range(state.epoch, epochs)`, or make one call of batches() for all epochs"
ENDLESS = 1 << 31  # epochs


class _Site:
    """A place in the script that calls batches()."""

    def __init__(self, place: str = "", epoch: int = 0) -> None:
        self.place = place
        self.calls = 0  # that have begun
        self.counters: list[int] = []  # at the last of them
        self.is_rising = True  # whether they were higher than at the one before
        self.first_epoch = self.epoch = epoch  # of that call, and the one under way or next
        self.epochs = 0  # that it asked for
        self.is_cut_short = False  # by its max_steps
        self.trains = False
        self.made_with: int | None = None  # see Epoch
        self.carried: dict[str, Any] | None = None


class _Asides:
    """Takes back what a loop's body draws after its commit, as an evaluation there does.

    A restart goes on with the next batch, so those draws must not affect it."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the generators that have been drawn from there
        self.is_in_body = False
        self.committed: _generators.States | None = None

    def __enter__(self) -> None:
        self.is_in_body = True

    def begin(self, committed: _generators.States, step: int) -> None:
        if not self.is_in_body:
            return
        self.committed = committed
        generators = _generators.on_host_and_devices() if self.names else {}
        # Or they would give the same numbers after each commit.
        for name in generators.keys() & self.names:
            generators[name].seed(_generators.seed_from(committed[name], step))

    def __exit__(self, *_: object) -> None:
        committed, self.committed, self.is_in_body = self.committed, None, False
        if not committed:
            return
        for name, generator in _generators.on_host_and_devices().items():
            if name in committed and generator.get() != committed[name]:
                generator.set(committed[name])
                self.names = sorted({*self.names, name})


class Batches:
    def __init__(self, maker: FrameType) -> None:
        self.keeper: Keeper
        self.origin = origin_of(maker)
        self.sites: list[_Site] = []
        self.main = 0  # the site whose epoch the State shows
        self.active: _Site | None = None
        self.current: Epoch | None = None
        self.has_begun_step = False  # a batch has been handed out since the last commit
        self.was_epoch_read = False
        self.commits_since = 0  # the last call began, and outside it
        self.asides = _Asides()
        self.set_up = SetUp()
        self._read_ahead = ReadAhead(self.origin)
        self.has_committed = False  # in this process
        self._loops_over_steps = False
        self._code_of_loop: CodeType | None = None  # of the last one over steps
        self._relies_on_epoch = self._has_warned = False
        self._epochs_run = 0  # to their end, in this process
        self._nested = 0
        self._places: dict[str, int] = {}  # the sites that this process has reached
        self._loaders: dict[int, Callable[[], Any]] = {}
        # While a restarted script has not yet come to where it was:
        self._to_pass: dict[int, int] = {}  # calls, by site
        self._resume: tuple[int, Any] | None = None
        self._rewind: Callable[[], bool] | None = None
        self._before_loop: Callable[[], bool] | None = None  # rewinds to a loop over the epochs
        self._over_epochs_left: set[Loop | None] = set()  # see loops_over_difference()
        self._restored_sites: set[int] = set()  # whose loaders are as the script made them
        self._is_resized = self._is_new_rank = False

    def note_step_read(self, reader: FrameType) -> None:
        if self._note_loop(reader):
            self._loops_over_steps, self._code_of_loop = True, reader.f_code

    def note_failure(self, trace: TracebackType | None) -> None:
        """A loop over `range(state.step, total)` shows in no other way that it has ended."""
        if trace and self._code_of_loop and not self.active:
            self.keeper.set_in_loop(was_raised_in_loop(trace, self._code_of_loop))

    def warn_if_never_committed(self) -> None:
        if self._epochs_run and not self.keeper.step and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "batches() has given a whole epoch with no commit(), so a restart would start "
                "afresh; end each step with state.commit()",
                stacklevel=1,
            )

    def _note_loop(self, reader: FrameType) -> bool:
        is_head = not self.has_committed and begins_loop(reader)
        if is_head:
            self.set_up.end(not is_in_loop(reader, self.origin))
        return is_head

    def _is_in_step(self) -> bool:
        """Whether a step has begun that fetches its own batch, and whose draws must stand."""
        frame = sys._getframe()
        return (
            self._loops_over_steps
            and is_in_loop(frame, self.origin)
            and not is_in_for_statement(frame.f_back or frame)
        )

    def epoch(self, reader: FrameType) -> int:
        self.was_epoch_read = True
        self._relies_on_epoch |= self._note_loop(reader) or self.keeper.step > 0
        if any(self._to_pass.values()) and not Call(reader, self.origin).counters:
            self._over_epochs_left |= loops_over_difference(reader)
            if self._resume:
                self._before_loop = self.keeper.remember()
        if self.active:
            return self.active.epoch
        return self.sites[self.main].epoch if self.sites else 0

    def batch(self) -> int:
        return max(self.current.done - 1, 0) if self.current else 0

    def position(self) -> dict[str, Any]:
        under_way = self._resume
        if self.active and self.current:
            under_way = self.sites.index(self.active), self.current.position()
        return {
            "sites": [vars(each) for each in self.sites],
            "main": self.main,
            "commits_since": self.commits_since,
            "asides": self.asides.names,
            "set_up": self.set_up.drawn_from,
            "epoch": under_way,
        }

    def restore(self, position: dict[str, Any], is_resized: bool, is_new_rank: bool) -> None:
        self.main, self._resume = position["main"], position["epoch"]
        self.commits_since, self.asides.names = position["commits_since"], position["asides"]
        self._is_resized, self._is_new_rank = is_resized, is_new_rank
        self.set_up.restore(position.get("set_up"), is_new_rank)
        for index, saved in enumerate(position["sites"]):
            self.sites.append(_Site())
            vars(self.sites[-1]).update(saved)
            self._to_pass[index] = saved["calls"]
            self._restored_sites.add(index)

    def before_commit(self, caller: FrameType) -> bool:
        """False if the script is only repeating a commit that followed a finished call."""
        self.set_up.end(is_before_loop=False)
        if self._relies_on_epoch and not self.sites:
            raise InvalidState(
                "state.epoch counts the epochs of batches(), which this script does not use, so it "
                "stays 0; loop over `state.batches(loader)`, or with one commit() for each epoch "
                "over `range(state.step, epochs)`"
            )
        if self._nested:
            raise InvalidState(
                "commit() was called inside two loops over batches(), and only the outer one has a "
                "position; zip the loaders in one iterable, or iterate over the inner one directly"
            )
        if self._rewind:
            is_behind = self._resume or self._to_pass.get(self.main)
            # The last commit ended an epoch, unless a loop of its own goes on after the calls.
            depth = len(Call(caller, self.origin).counters)
            ends_epoch = self.commits_since == 1 and depth == len(self.sites[self.main].counters)
            if (is_behind or ends_epoch) and self._rewind():
                self._rewind = self._rewind if is_behind else None
                return False
            if is_behind:
                raise self._changed_too_early()
            self._rewind = None
        if self.active:
            self._read_ahead.check_commit(caller)
            self._mark_as_training(self.active)
        self.commits_since = 0 if self.active else self.commits_since + 1
        self.has_begun_step, self.has_committed = False, True
        return True

    def after_commit(self) -> None:
        self.asides.begin(self.keeper.generators, self.keeper.step)

    def _mark_as_training(self, site: _Site) -> None:
        site.trains = True
        self.main = self.sites.index(site)

    def _changed_too_early(self) -> InvalidState:
        return InvalidState(
            "the script changed its restored tensors between calls of batches() that it had "
            f"finished before the restart; skip that code by `state.step`, or {ADVICE}"
        )

    def _site_of(self, call: Call, loader: Any) -> int:
        if call.place not in self._places:
            saved = [index for index, each in enumerate(self.sites) if each.place == call.place]
            # An edit moves the lines, but keeps the order.
            index = saved[0] if saved else max(self._places.values(), default=-1) + 1
            if index == len(self.sites):
                same = [
                    self.sites[i].epoch for i, each in self._loaders.items() if each() is loader
                ]
                self.sites.append(_Site(call.place, max(same, default=0)))
            self._places[call.place] = index
            self.sites[index].place = call.place
        index = self._places[call.place]
        try:
            self._loaders[index] = weakref.ref(loader)
        except TypeError:
            self._loaders[index] = lambda: loader
        return index

    def _turns_left(self, index: int, call: Call, is_in_step: bool) -> int:
        """How many calls from this site had begun, from this one on."""
        site, left = self.sites[index], self._to_pass.get(index, 0)
        if left and call.loops & self._over_epochs_left:
            left = 1 if self._resume else 0
        elif left and call.counters and len(call.counters) == len(site.counters):
            # The script's own loop may start where it left off.
            if call.counters == site.counters:
                left = 1
            elif call.counters > site.counters and site.is_rising:
                # A loop over steps comes to the same call at a later count.
                saved = self._resume[1] if self._resume and self._resume[0] == index else None
                left = int(bool(is_in_step and saved and saved["done"] != saved["size"]))
        self._to_pass[index] = max(left - 1, 0)
        return left

    def prepare(self) -> None:
        if not self.has_committed:
            self.set_up.end(not is_in_loop(sys._getframe(), self.origin))
        if self._resume and not self._is_in_step():
            self.keeper.rewind_generators()  # the script has drawn again

    def run(self, call: Call, loader: Any, epochs: int, max_steps: float) -> Iterator[Any]:
        if self.active:
            yield from self._run_nested(loader, epochs)
            return
        self.keeper.set_in_loop(True)
        yield from self._run_outermost(call, loader, epochs, max_steps)
        self.keeper.set_in_loop(False)

    def _run_outermost(
        self, call: Call, loader: Any, epochs: int, max_steps: float
    ) -> Iterator[Any]:
        index = self._site_of(call, loader)
        is_in_step = not self.has_committed and self._is_in_step()
        site, left = self.sites[index], self._turns_left(index, call, is_in_step)
        is_resumed = left == 1 and self._resume is not None and self._resume[0] == index
        if (
            is_resumed
            and self.was_epoch_read
            and epochs == site.first_epoch + site.epochs - site.epoch
        ):
            site.first_epoch = site.epoch  # it asks for the epochs that are left
        elif left == 1 and not self._resume and epochs > site.epochs:
            is_resumed = True  # the script has been given more epochs
        elif left == 1 and not self._resume and site.is_cut_short:
            is_resumed = index == self.main and max_steps > self.keeper.step
        if left and not is_resumed:
            if None in self._over_epochs_left and index == self.main and (call.loops or left > 1):
                raise InvalidState(
                    "the script has subtracted state.epoch from a number, so it is not clear "
                    f"whether its loop starts at the first epoch or at epoch {site.epoch}; {ADVICE}"
                )
            self._rewind = self._rewind or self.keeper.remember(with_generators=not is_in_step)
            if not site.trains and index != self.main:  # an evaluation, say
                yield from self._run_nested(loader, epochs)
            return
        saved = self._arrive(index, is_resumed)
        is_loop, has_ended = is_in_for_statement(sys._getframe()), False
        if saved and is_loop:
            # What the script does at the start of this epoch, it has done before.
            if call.counters and self._before_loop:
                self._before_loop()
            self.keeper.rewind_generators()
            has_ended = breaks_at(consumer_of(sys._getframe()), self.keeper.step)
        self._before_loop = None
        if not is_resumed:
            site.is_rising = not site.calls or call.counters > site.counters
            site.calls, site.counters, site.first_epoch = site.calls + 1, call.counters, site.epoch
        self.active, site.epochs, self.commits_since = site, epochs, 0
        had_stepped, self._read_ahead = self.keeper.has_stepped, ReadAhead(self.origin)
        try:
            yield from self._run_epochs(site, loader, 0 if has_ended else max_steps, saved, is_loop)
        finally:
            if self.current:  # the script has left the loop
                site.epoch, site.carried = site.epoch + 1, self.current.carry(site.made_with)
            site.is_cut_short = self.keeper.step >= max_steps
            if self.keeper.has_stepped and not had_stepped:
                self._mark_as_training(site)
            self.active = self.current = None
        self.has_begun_step = False
        if self.keeper.core:
            self.keeper.keep_last(is_between_steps=True)

    def _arrive(self, index: int, is_resumed: bool) -> Any:
        """The script is where it was, or beyond. Returns the saved position in this epoch."""
        if self._rewind and not self._rewind():
            raise self._changed_too_early()
        self._rewind = None
        resume, self._resume = self._resume, None
        if resume and is_resumed:
            self._to_pass.clear()
            return resume[1]
        if resume and resume[1]["done"] != resume[1]["size"]:
            raise InvalidState(
                f"the saved state is in the middle of epoch {self.sites[resume[0]].epoch}, and the "
                f"script has gone on to a later call of batches(); {ADVICE}"
            )
        if resume:
            self.sites[resume[0]].epoch += 1
        return None

    def _run_epochs(
        self, site: _Site, loader: Any, max_steps: float, saved: Any, is_loop: bool
    ) -> Iterator[Any]:
        while site.epoch < site.first_epoch + site.epochs:
            is_repeating = site.epochs == ENDLESS and site.epoch > site.first_epoch
            if self.keeper.has_stepped or is_repeating:
                self.warn_if_never_committed()
            index = self.sites.index(site)
            self.current = Epoch(
                loader,
                site.epoch,
                saved,
                carried=site.carried if index in self._restored_sites else None,
                is_resized=self._is_resized and index in self._restored_sites,
                is_new_rank=self._is_new_rank,
            )
            self._restored_sites.discard(index)
            site.made_with = site.made_with or self.current.made_with
            saved = site.carried = None
            if self.keeper.step >= max_steps:
                return
            for batch in self.current:
                self.has_begun_step = True
                self._read_ahead.note_batch(sys._getframe())
                with self.asides if is_loop else contextlib.nullcontext():
                    yield batch
                if self.keeper.step >= max_steps:
                    return
            is_used_up = isinstance(loader, Iterator) and site.epoch > site.first_epoch
            if (is_repeating or is_used_up) and not self.current.done:
                raise InvalidState(
                    f"the loader gave no batch in epoch {site.epoch}; pass one that can be read "
                    "again, or ask for one epoch"
                )
            self._epochs_run += 1
            site.epoch += 1
            if site.epoch == site.first_epoch + site.epochs:
                site.carried = self.current.carry(site.made_with)
            self.current = None

    def _run_nested(self, loader: Any, epochs: int) -> Iterator[Any]:
        self._nested += 1
        try:
            for _ in range(1 if epochs == ENDLESS else epochs):
                yield from loader
        finally:
            self._nested -= 1
