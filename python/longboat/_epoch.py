"""One pass over a loader, which another process can take up after any batch.

A pass is repeated from its start, with the generators as they were then. Where the loader has a
sampler, only that is repeated, so no sample is loaded twice."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Callable, Iterable, Iterator

from longboat import _attributes, _generators, _loaders
from longboat._generators import get_states, seed_from, set_states
from longboat._state_encoder import loader_of
from longboat._state_native import InvalidState


class _Repeatable:
    """Reads an iterator so that its draws from the global generators can be repeated.

    It shares a generator with the script until the script draws from it too. From then on, that
    generator is seeded for each item and put back afterwards."""

    def __init__(self, start: _generators.States, seeded_from: dict[str, int], index: int) -> None:
        self.generators = _generators.on_host()
        self.seeds = {name: seed_from(state) for name, state in start.items()}
        self.seeded_from = seeded_from  # the first item, by generator
        self.index = index
        self.left: _generators.States = {}  # as the iterator left them

    def next(self, iterator: Iterator[Any]) -> Any:
        states = get_states(self.generators)
        for name, state in self.left.items():
            if states[name] != state:
                self.seeded_from.setdefault(name, self.index)
        seeded = {
            name: self.generators[name]
            for name, first in self.seeded_from.items()
            if first <= self.index and name in self.generators
        }
        for name, generator in seeded.items():
            generator.seed(seed_from(self.seeds.get(name), self.index))
        try:
            return next(iterator)
        finally:
            self.index += 1
            set_states(seeded, states)
            self.left = {k: v.get() for k, v in self.generators.items() if k not in seeded}

    def over(self, iterator: Iterator[Any]) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield self.next(iterator)


class _Indices:
    """Stands in for a loader's sampler while the loader makes its iterator."""

    def __init__(self, epoch: Epoch, sampler: Any, skip: int) -> None:
        # Not the epoch itself: in a cycle, an unfinished iterator would keep its workers until the
        # garbage collector comes, which then waits 5 s for each.
        self.start, self.seeded_from = epoch.start, epoch.sampler_seeded_from
        self.sampler, self.skip = sampler, skip
        self.with_seed = epoch.seeder()
        self.before_first: Callable[[], None] | None = None
        self.catch_up: Callable[[], None] = lambda: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        # PyTorch calls this twice. Some samplers draw at once, and others when they are first read.
        early = None if self.before_first else iter(self.sampler)

        def read() -> Iterator[Any]:
            if self.before_first:
                self.before_first()
            indices = iter(self.sampler) if early is None else early
            if not _loaders.draws_only_at_start(self.sampler):
                repeatable = _Repeatable(self.start, self.seeded_from, 0)
                indices = repeatable.over(indices)
            yield from indices

        indices = read()
        skipped = itertools.islice(indices, self.skip)

        def catch_up() -> None:
            for _ in skipped:
                pass

        def rest() -> Iterator[Any]:
            catch_up()
            for number, index in enumerate(indices, self.skip):
                yield self.with_seed(number, index)

        self.catch_up = catch_up
        return rest()


class Epoch:
    """An iterator over the batches of epoch `number`, or over those after a saved position().

    It leaves the global generators as it finds them when it resumes. `carried` is what carry() gave
    after an earlier epoch, in another process."""

    def __init__(
        self,
        loader: Any,
        number: int,
        saved: dict[str, Any] | None = None,
        *,
        carried: dict[str, Any] | None = None,
        is_resized: bool = False,
        is_new_rank: bool = False,
        sets_epoch: bool = True,
    ) -> None:
        self.loader, self.number, self.is_resized = loader, number, is_resized
        self.inner = _loaders.find(loader)
        self.own = _generators.held_by(self.inner.loader if self.inner else loader)
        self.size, self.stride = (
            _loaders.length(loader),
            self.inner.stride() if self.inner else None,
        )
        self.done = _batches_done(saved, self.size, self.stride) if saved else 0
        self.seeded_from: dict[str, int] = saved["seeded_from"] if saved else {}
        self.sampler_seeded_from: dict[str, int] = saved["sampler_seeded_from"] if saved else {}
        self.had_workers = bool(self.inner and self.inner.has_workers())
        self.has_own_state = _loaders.has_own_state(loader)
        self.parts = [] if self.has_own_state else _loaders.own_parts(loader, self.inner)
        now = get_states(_generators.on_host_and_devices())
        before = saved or carried
        self.made_with = seed_from(get_states(self.own))
        if before:
            self.had_workers = before["had_workers"]
            # The script may have seeded the loader for this epoch.
            if saved or self.made_with == before["made_with"]:
                set_states(self.own, before["own_start"])
            # Lists may hold the samples that the rank had at another world size.
            _attributes.put_back(self.parts, before["attributes"], only_numbers=is_resized)
        self.start = (
            saved["start"] if saved and not is_new_rank else get_states(_generators.on_host())
        )
        self.own_start = get_states(self.own)
        self.attributes = _attributes.changes(self.parts)
        if saved:
            set_states(_generators.on_host(), self.start)
        # A loader's own state is for the share of the data that its rank had.
        has_state = bool(self.has_own_state and before and "loader" in before and not is_resized)
        if before and has_state:
            loader_of(loader)(before["loader"])  # type: ignore[misc]
            if not saved:
                loader.state_dict()  # torchdata loads it only now, and draws as it does
                set_states(_generators.on_host(), self.start)
        if sets_epoch:
            _loaders.set_epoch(loader, self.inner, number)
        try:
            self.iterator = self._open(0 if has_state else self.done)
        finally:
            if saved:
                set_states(_generators.on_host_and_devices(), now)
        if saved:
            set_states(self.own, saved["own"])

    def _open(self, skip: int) -> Iterator[Any]:
        loader, inner = self.loader, self.inner
        if self.has_own_state:
            return self._discard(iter(loader), skip)
        if _is_sequence(loader):
            return (
                loader[index] for index in itertools.takewhile(self._has, itertools.count(skip))
            )
        if inner is None:
            return self._repeat(loader, 0, skip)
        first = skip if inner.is_indexed else 0
        if inner.loader is not loader:
            first = max(first - 2, 0)  # it may hold one batch back, which must be loaded as before
        indices = _Indices(self, inner.sampler, first)
        if self.had_workers and not inner.has_workers():
            # Only the first epoch of persistent workers draws a seed for them.
            indices.before_first = self._rewind
        with inner.reading(indices):
            if inner.loader is not loader:
                return self._repeat_wrapper(first, skip)
            iterator = inner.iterate()
        if not inner.is_indexed and not inner.loader.num_workers:
            return self._repeat(iterator, 0, skip)
        indices.catch_up()
        return self._discard(iterator, skip - first)

    def _has(self, index: int) -> bool:
        return index < len(self.loader)

    def _rewind(self) -> None:
        set_states(_generators.on_host(), self.start)
        set_states(self.own, self.own_start)

    def seeder(self) -> Callable[[int, Any], Any]:
        """Adds the seed to the indices of the batch with a given number, if workers need one."""
        assert self.inner
        if not self.inner.needs_seeds():
            return lambda _, indices: indices
        source = self.own_start.get("0.generator") or self.start.get(self.inner.seeds_from)
        seed = seed_from(source, self.number, self.inner.rank())
        epoch = self.number if self.inner.is_persistent() else None
        return lambda number, indices: _loaders.Seeded(indices, seed_from(seed, number), epoch)

    def _repeat(self, batches: Iterable[Any], first: int, skip: int) -> Iterator[Any]:
        repeatable = _Repeatable(self.start, self.seeded_from, first)
        return self._discard(repeatable.over(iter(batches)), skip - first)

    def _repeat_wrapper(self, first: int, skip: int) -> Iterator[Any]:
        """A wrapper makes its loader's iterator only when it is asked for a batch."""
        iterator = iter(self.loader)
        head = list(itertools.islice(iterator, 1))
        assert self.inner
        if not self.inner.loader.num_workers:
            repeatable = _Repeatable(self.start, self.seeded_from, first + 1)
            repeatable.generators.update({k: v for k, v in self.own.items() if ".dataset" in k})
            self.seeded_from.update(dict.fromkeys(repeatable.generators, 1))
            repeatable.seeds.update(
                {k: seed_from(v, self.number) for k, v in self.own_start.items()}
            )
            iterator = repeatable.over(iterator)
        return self._discard(itertools.chain(head, iterator), skip - first)

    def _discard(self, iterator: Iterator[Any], count: int) -> Iterator[Any]:
        found = sum(1 for _ in itertools.islice(iterator, count))
        if found < count and self.size is None and not self.is_resized:
            raise InvalidState(
                f"the saved state is {count} batches into epoch {self.number}, but the loader ends "
                f"after {found}; give batches() the same data as before"
            )
        return iterator

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Any:
        batch = next(self.iterator)
        self.done += 1
        return batch

    def position(self) -> dict[str, Any]:
        """After the batches that it has handed out. A State can store it."""
        return {
            "done": self.done,
            "size": self.size,
            "stride": self.stride,
            "start": self.start,
            "own_start": self.own_start,
            "own": get_states(self.own),
            "seeded_from": dict(self.seeded_from),
            "sampler_seeded_from": dict(self.sampler_seeded_from),
            "had_workers": self.had_workers,
            "attributes": self.attributes,
            **self._loader_state(),
        }

    def carry(self, made_with: int | None) -> dict[str, Any]:
        """What this epoch leaves in the loader for the next. `made_with` is the first epoch's."""
        return {
            "made_with": made_with,
            "own_start": get_states(self.own),
            "had_workers": bool(self.inner and self.inner.has_workers()),
            "attributes": _attributes.changes(self.parts),
            **self._loader_state(),
        }

    def _loader_state(self) -> dict[str, Any]:
        return {"loader": self.loader.state_dict()} if self.has_own_state else {}


def _is_sequence(loader: Any) -> bool:
    if isinstance(loader, (list, tuple, range)) and type(loader).__module__ == "builtins":
        return True
    if type(loader).__name__ in ("ndarray", "memmap", "Tensor"):
        return True
    is_indexed = hasattr(loader, "__getitem__") and hasattr(loader, "__len__")
    iterate = getattr(type(loader), "__iter__", Sequence.__iter__)
    return is_indexed and iterate is Sequence.__iter__


def _batches_done(saved: dict[str, Any], size: int | None, stride: int | None) -> int:
    """Rounds down when batches have changed, so that samples are repeated rather than skipped."""
    done: int = saved["done"]
    if size is not None and done == saved["size"]:
        return size
    if stride and saved["stride"]:
        return int(done * saved["stride"] // stride)
    return int(done * size // saved["size"]) if size and saved["size"] else done
