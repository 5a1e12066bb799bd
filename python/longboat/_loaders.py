"""The insides of PyTorch's and Paddle's DataLoader, as far as resuming needs them."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import Any, Iterator

from longboat import _generators
from longboat._state_encoder import loader_of
from longboat._state_native import InvalidState

# Wrappers that pass on each batch of one loader, and the attribute that holds it.
_WRAPPERS = {"DataLoaderShard": "base_dataloader", "tqdm": "iterable"}
_INNER_SAMPLERS = ("batch_sampler", "sampler")


class Loader:
    """A DataLoader."""

    seeds_from: str  # the global generator that gives its workers their seeds
    sampler_of_iterator: str

    def __init__(self, loader: Any, is_indexed: bool) -> None:
        self.loader, self.is_indexed = loader, is_indexed
        self.attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"

    @property
    def sampler(self) -> Any:
        """It gives the indices of each batch."""
        return getattr(self.loader, self.attribute)

    def samplers(self) -> list[Any]:
        found = [self.sampler]
        for each in found:
            inner = (getattr(each, name, None) for name in _INNER_SAMPLERS)
            found += [x for x in inner if x is not None and not any(x is y for y in found)]
        return found

    def _number(self, *names: str) -> Any:
        values = (getattr(each, name, None) for each in self.samplers() for name in names)
        return next((value for value in values if isinstance(value, int)), None)

    def rank(self) -> int | None:
        return self._number("rank", "local_rank", "process_index")  # type: ignore[no-any-return]

    def stride(self) -> int | None:
        """The samples that all ranks take from a shared order in each step, if they share one."""
        ranks = self._number("num_replicas", "nranks", "num_processes")
        if ranks and self._number("split_batches"):
            ranks = 1
        return ranks and ranks * (self._number("batch_size") or 1)  # type: ignore[no-any-return]

    def has_workers(self) -> bool:
        return self.is_persistent() and getattr(self.loader, "_iterator", None) is not None

    def is_persistent(self) -> bool:
        names = ("persistent_workers", "_persistent_workers")
        return any(getattr(self.loader, name, False) for name in names)

    def needs_seeds(self) -> bool:
        """An iterable dataset is read again from its start, so new workers draw as the old did."""
        return bool(self.loader.num_workers) and (self.is_indexed or self.is_persistent())

    @contextlib.contextmanager
    def reading(self, indices: Any) -> Iterator[None]:
        """Iterators that are made or reset meanwhile read `indices` in place of the sampler."""
        sampler = self.sampler
        self._set_sampler(indices)
        try:
            yield
        finally:
            self._set_sampler(sampler)

    def _set_sampler(self, sampler: Any) -> None:
        vars(self.loader)[self.attribute] = sampler
        if self.has_workers():
            setattr(self.loader._iterator, self.sampler_of_iterator, sampler)

    def iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.loader)
        return iterator


class _TorchLoader(Loader):
    seeds_from = "torch"
    sampler_of_iterator = "_index_sampler"

    def iterate(self) -> Iterator[Any]:
        if _is_stateful_loader(self.loader):  # the State may have it among its objects too
            self.loader.next_iter_state = None
            self.loader._initial_iter_for_state_dict = False
        return super().iterate()


class _PaddleLoader(Loader):
    seeds_from = "numpy"
    sampler_of_iterator = "_batch_sampler"

    def __init__(self, loader: Any, is_indexed: bool) -> None:
        if loader.batch_sampler is None:  # it gives single samples, in order
            indices = range(len(loader.dataset)) if is_indexed else itertools.repeat(None)
            vars(loader)["sampler"] = indices
        super().__init__(loader, is_indexed)

    def iterate(self) -> Iterator[Any]:
        """With no workers it would read ahead in a thread, which races the script for draws."""
        if self.loader.num_workers:
            return super().iterate()
        parts = sys.modules["paddle.io.dataloader.dataloader_iter"]
        loader = self.loader
        collates = loader.auto_collate_batch
        default = parts.default_collate_fn if collates else parts.default_convert_fn
        fetcher = parts._DatasetKind.create_fetcher(
            loader.dataset_kind,
            loader.dataset,
            collates,
            loader.collate_fn or default,
            loader.drop_last,
        )

        def load(indices: Any) -> Any:
            arrays, structure = parts._flatten_batch(fetcher.fetch(indices))
            tensors = [parts.paddle.to_tensor(each, place=loader.places[0]) for each in arrays]
            return parts._restore_batch(tensors, structure)

        return map(load, self.sampler)


def _is_stateful_loader(loader: Any) -> bool:
    return any(each.__name__ == "StatefulDataLoader" for each in type(loader).__mro__)


def has_own_state(loader: Any) -> bool:
    if not loader_of(loader):
        return False
    # torchdata's leaves out its workers' generators, and adds nothing to an order of indices.
    has_workers = _is_stateful_loader(loader) and loader.num_workers
    if has_workers and not isinstance(
        loader.dataset, sys.modules["torch"].utils.data.IterableDataset
    ):
        return any(map(loader_of, (loader.dataset, *_own(_TorchLoader(loader, True).samplers()))))
    return True


def _own(parts: list[Any]) -> list[Any]:
    return [each for each in parts if not is_stock(each)]


def find(loader: Any) -> Loader | None:
    """None if it is no DataLoader, or iterates in a way of its own."""
    for kind in type(loader).__mro__:
        if kind.__name__ in _WRAPPERS and hasattr(loader, _WRAPPERS[kind.__name__]):
            return find(getattr(loader, _WRAPPERS[kind.__name__]))
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(loader, data.DataLoader):
        if loader.num_workers and not getattr(loader, "in_order", True):
            raise InvalidState("batches() cannot resume a DataLoader with in_order=False; drop it")
        if type(loader).__iter__ is data.DataLoader.__iter__ or _is_stateful_loader(loader):
            return _TorchLoader(loader, not isinstance(loader.dataset, data.IterableDataset))
    data = sys.modules.get("paddle.io")
    is_paddles = data and getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
    if data and is_paddles and (loader.batch_sampler is not None or not loader.num_workers):
        return _PaddleLoader(loader, not isinstance(loader.dataset, data.IterableDataset))
    return None


def own_parts(loader: Any, inner: Loader | None) -> list[Any]:
    """The script's own objects that decide the order of the samples."""
    parts = (
        [loader] if not inner else inner.samplers() if inner.is_indexed else [inner.loader.dataset]
    )
    return _own(parts)


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):
        return None


def set_epoch(loader: Any, inner: Loader | None, epoch: int) -> None:
    found = [loader, *(inner.samplers() if inner else ())]
    for each in found:
        parts = (getattr(each, name, None) for name in (*_INNER_SAMPLERS, "dataset", "loader"))
        found += [x for x in parts if x is not None and not any(x is y for y in found)]
    for each in found:
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(epoch)


def is_stock(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(
        ("torch.", "torchdata.", "paddle.", "accelerate.", "builtins")
    )


def draws_only_at_start(sampler: Any) -> bool:
    inner = [each for name in _INNER_SAMPLERS if (each := getattr(sampler, name, None)) is not None]
    is_plain = is_stock(sampler) and not isinstance(sampler, Iterator)
    return is_plain and all(map(draws_only_at_start, inner))


class Seeded:
    """A batch's indices on their way to a worker process, which seeds itself on receiving them.

    A batch then gets the same random numbers whichever worker loads it, after whichever others.
    Persistent workers are also told the epoch, since they have their own copies of the dataset."""

    def __init__(self, indices: Any, seed: int, epoch: int | None) -> None:
        self.arguments = indices, seed, epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self.arguments


_worker_epoch: int | None = None
_worker_generators: dict[str, _generators.Generator] = {}


def _seed_worker(indices: Any, seed: int, epoch: int | None) -> Any:
    global _worker_epoch, _worker_generators
    if epoch != _worker_epoch or not _worker_generators:
        modules = filter(None, map(sys.modules.get, ("torch.utils.data", "paddle.io")))
        dataset = next(info for each in modules if (info := each.get_worker_info())).dataset
        if epoch is not None:
            set_epoch(dataset, None, epoch)
        _worker_epoch = epoch
        _worker_generators = {**_generators.held_by(dataset), **_generators.on_host()}
    for name, generator in _worker_generators.items():
        generator.seed(_generators.seed_from(seed, name))
    return indices
