"""What the PyTorch and Paddle layers share: all that can be done without a framework.

A forward pass pulls its distinct keys' rows into a leaf tensor, and a hook on that tensor adds
their gradient to the one that the optimiser keeps for the table. So a pass with no backward
leaves nothing behind. That gradient has one row for each key, and is the `.grad` of a proxy
parameter, where a framework's loss scaling and clipping find it.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Callable, Iterable, NoReturn, Sequence

import numpy as np

from longboat._library import FleetError, InvalidRequest, TableFull
from longboat.tables import DenseTable, SparseTable, Table, as_floats, as_keys

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    Keys = NDArray[np.uint64]
    Indices = NDArray[np.int64]
    Floats = NDArray[np.float32]

Tensor = Any

REJECTIONS = (InvalidRequest, TableFull)
MODES = ("sum", "mean", "max")
CTR_COUNTERS = 2  # show and click, which come before the weights in a pulled row


class Framework(ABC):
    """The few things that the shared code does to tensors."""

    @abstractmethod
    def to_numpy(self, value: Any) -> Any:
        """Passes on whatever is not a tensor."""

    @abstractmethod
    def new_proxy(self) -> Tensor: ...

    @abstractmethod
    def set_gradient(self, proxy: Tensor, gradient: Tensor) -> None: ...

    @abstractmethod
    def drop_gradient(self, parameter: Tensor) -> None: ...

    @abstractmethod
    def sum_rows(self, count: int, parts: Sequence[tuple[Indices, Tensor]]) -> Tensor:
        """`count` rows of zeros, with each part's first rows added at its indices."""

    @abstractmethod
    def assign(self, parameter: Tensor, values: Floats) -> None: ...

    @abstractmethod
    def layers_in(self, model: Any) -> Iterable[Any] | None:
        """A model's layers with itself, or None if it is not a model."""

    @abstractmethod
    def is_trained(self, parameter: Tensor) -> bool: ...

    def all_layers(self, models: Any) -> list[Any]:
        layers = self.layers_in(models)
        if layers is not None:
            return list(layers)
        nested = [self.layers_in(model) for model in models]
        if None in nested:
            raise InvalidRequest("give a model, or a list of layers, and not their parameters")
        return [layer for layers in nested for layer in layers or ()]

    def dense_parameters(self, layers: Iterable[Any]) -> list[Tensor]:
        distinct = {id(each): each for layer in layers for each in layer.parameters()}
        return [parameter for parameter in distinct.values() if self.is_trained(parameter)]

    def flatten_all(self, values: Iterable[Any]) -> Floats:
        arrays = [as_floats(self.to_numpy(value)).ravel() for value in values]
        return np.concatenate([np.empty(0, np.float32), *arrays])

    def dense_values(self, models: Any) -> Floats:
        return self.flatten_all(self.dense_parameters(self.all_layers(models)))


def size_of(tensor: Tensor) -> int:
    return int(np.prod(tuple(tensor.shape)))


class Bags:
    """Which keys of a batch are pooled together. The keys are counted in C order."""

    def __init__(self, shape: tuple[int, ...], offsets: ArrayLike | None, has_end: bool) -> None:
        if len(shape) == 2 and offsets is None:
            self.sizes: Indices = np.full(shape[0], shape[1], np.int64)
        elif len(shape) == 1 and offsets is not None:
            self.sizes = self._sizes_between(np.asarray(offsets), shape[0], has_end)
        else:
            raise InvalidRequest(
                "bags need 2-D keys with no offsets, or 1-D keys with offsets; these are "
                f"{len(shape)}-D with{'out' if offsets is None else ''}"
            )
        self.count = len(self.sizes)
        self.of_key: Indices = np.repeat(np.arange(self.count), self.sizes)

    @staticmethod
    def _sizes_between(offsets: NDArray[Any], keys: int, has_end: bool) -> Indices:
        if offsets.ndim != 1 or (offsets.size and offsets.dtype.kind not in "iu"):
            raise InvalidRequest("offsets must be a 1-D array of integers")
        edges = np.append(offsets.astype(np.int64), np.array([] if has_end else [keys], np.int64))
        if not edges.size or edges[0] != 0 or edges[-1] != keys or (np.diff(edges) < 0).any():
            raise InvalidRequest(
                f"offsets must start at 0, never fall, and end {'at' if has_end else 'within'} "
                f"the number of keys, {keys}"
            )
        return np.diff(edges)

    def keep_only(self, indices: Indices) -> None:
        self.of_key = self.of_key[indices]
        self.sizes = np.bincount(self.of_key, minlength=self.count)

    @property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes


class Batch:
    """The rows of one forward pass.

    `rows[index]` has a row for each of the keys. The last row is zeros, and stands for padding.
    """

    def __init__(self, lookup: Lookup, keys: Keys, is_training: bool) -> None:
        self.lookup = lookup
        flat = keys.ravel()
        is_real = np.ones(flat.size, bool) if lookup.padding is None else flat != lookup.padding
        self.real: Indices = np.flatnonzero(is_real)
        self.keys, inverse = np.unique(flat[self.real], return_inverse=True)
        self.index: Indices = np.full(flat.size, self.keys.size, np.int64)
        self.index[self.real] = inverse
        rows = np.zeros((self.keys.size + 1, lookup.table.dim), np.float32)
        lookup.table.pull(self.keys, create=is_training, out=rows[:-1])
        self.rows: Floats = np.ascontiguousarray(rows[:, -lookup.dim :])
        self.counters: Floats | None = None

    def count_clicks(self, clicks: Floats) -> None:
        """Takes a click for each key."""
        shows = np.bincount(self.index, minlength=len(self.rows))
        clicked = np.bincount(self.index, clicks, minlength=len(self.rows))
        self.counters = np.stack([shows, clicked], axis=1)[:-1].astype(np.float32)

    def on_gradient(self, gradient: Tensor) -> None:
        accumulator = self.lookup.accumulator and self.lookup.accumulator()
        if accumulator:
            accumulator.add(self, gradient.detach())
        self.counters = None  # a second backward through this pass is not a second show


class Lookup:
    """Pulls a layer's rows from its table."""

    def __init__(
        self, framework: Framework, table: SparseTable, padding_idx: int | None, slot: int
    ) -> None:
        if not isinstance(table, SparseTable):
            raise InvalidRequest(f"a layer needs a table from fleet.table(), not {table!r}")
        self.framework = framework
        self.table = table
        self.is_ctr = table.kind == "ctr"
        self.dim = table.dim - CTR_COUNTERS * self.is_ctr
        self.padding = None if padding_idx is None else as_keys([operator.index(padding_idx)])[0]
        self.slot = operator.index(slot)
        self.accumulator: weakref.ref[GradientAccumulator] | None = None

    def __deepcopy__(self, memo: object) -> Lookup:
        """A copy of a model reads the same table, and is not trained by the first's optimiser."""
        clone = Lookup.__new__(Lookup)
        vars(clone).update(vars(self), accumulator=None)
        return clone

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a layer on {self.table} cannot be pickled; save the model's state_dict(), "
            "and the table with fleet.save_model()"
        )

    def describe(self) -> str:
        padding = "" if self.padding is None else f", padding_idx={self.padding}"
        return f"table={self.table.id}, dim={self.dim}{padding}"

    def pull(self, keys: Any, clicks: Any, is_training: bool) -> tuple[Batch, tuple[int, ...]]:
        """Also returns the shape of the output."""
        keys = as_keys(self.framework.to_numpy(keys))
        samples = keys.shape[0] if keys.ndim else 1
        clicks = self._checked_clicks(clicks, samples, is_training)
        batch = Batch(self, keys, is_training)
        if clicks is not None:
            batch.count_clicks(np.repeat(clicks, keys.size // max(samples, 1)))
        return batch, (*keys.shape, self.dim)

    def pull_bags(
        self, layer: Any, keys: Any, offsets: Any, weights: Any, clicks: Any, is_training: bool
    ) -> tuple[Batch, Bags]:
        """The bags leave padding out: they are of the keys at `batch.real`."""
        keys = as_keys(self.framework.to_numpy(keys))
        bags = Bags(keys.shape, self.framework.to_numpy(offsets), layer.include_last_offset)
        if weights is not None and layer.mode != "sum":
            raise InvalidRequest(f"per_sample_weights need mode 'sum', not {layer.mode!r}")
        if weights is not None and np.shape(weights) != keys.shape:
            raise InvalidRequest(f"per_sample_weights must have the keys' shape, {keys.shape}")
        clicks = self._checked_clicks(clicks, bags.count, is_training)
        batch = Batch(self, keys, is_training)
        if clicks is not None:
            batch.count_clicks(clicks[bags.of_key])
        bags.keep_only(batch.real)
        return batch, bags

    def _checked_clicks(self, clicks: Any, samples: int, is_training: bool) -> Floats | None:
        if clicks is not None and not self.is_ctr:
            raise InvalidRequest(f"clicks are for CTR tables, and table {self.table.id} is not one")
        if not (self.is_ctr and is_training):
            return None
        if clicks is None:
            raise InvalidRequest(
                f"CTR table {self.table.id} counts clicks as it trains; pass clicks=labels"
            )
        array = as_floats(self.framework.to_numpy(clicks)).ravel()
        if array.size != samples:
            raise InvalidRequest(f"{samples} samples need as many clicks, not {array.size}")
        return array


def checked_mode(mode: str) -> str:
    if mode not in MODES:
        raise InvalidRequest(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    return mode


class GradientAccumulator:
    """One table's gradient since the last step, over all layers and passes."""

    def __init__(self, framework: Framework, table: SparseTable) -> None:
        self.framework = framework
        self.table = table
        self.proxy = framework.new_proxy()
        self.keys: Keys = np.empty(0, np.uint64)
        self.ctr_columns: Floats = np.empty((0, 3), np.float32)  # slot, show, click
        self._lock = threading.Lock()  # a backward pass has a thread for each device

    def add(self, batch: Batch, gradient: Tensor) -> None:
        with self._lock:
            earlier = self.proxy.grad
            known = self.keys[:0] if earlier is None else self.keys
            self.keys = np.union1d(known, batch.keys) if known.size else batch.keys
            old, new = np.searchsorted(self.keys, known), np.searchsorted(self.keys, batch.keys)
            parts = [(old, earlier), (new, gradient)] if known.size else [(new, gradient)]
            # Never empty, since a framework cannot take every norm of nothing.
            total = self.framework.sum_rows(max(self.keys.size, 1), parts)
            self.framework.set_gradient(self.proxy, total)
            if batch.lookup.is_ctr:
                self._count(batch, old, new)

    def _count(self, batch: Batch, old: Indices, new: Indices) -> None:
        columns = np.zeros((self.keys.size, 3), np.float32)
        columns[old] = self.ctr_columns[: old.size]
        columns[new, 0] = batch.lookup.slot
        if batch.counters is not None:
            columns[new, 1:] += batch.counters
        self.ctr_columns = columns

    def to_push(self) -> Floats | None:
        if self.proxy.grad is None or not self.keys.size:
            return None
        values = as_floats(self.framework.to_numpy(self.proxy.grad))
        if self.table.kind == "ctr":
            # The oldest layout has no slot.
            values = np.hstack([self.ctr_columns, values])[:, -self.table.push_dim :]
        return values


class Optimizer:
    """See the frameworks' `SparseOptimizer`."""

    def __init__(
        self, framework: Framework, models: Any, dense: DenseTable | None, local: Any
    ) -> None:
        layers = framework.all_layers(models)
        found = [vars(layer).get("_lookup") for layer in layers]
        lookups = [lookup for lookup in found if isinstance(lookup, Lookup)]
        self._framework = framework
        self._dense = dense
        self._local = local
        self._dense_parameters = [] if dense is None else framework.dense_parameters(layers)
        self._check([lookup.table for lookup in lookups])
        self._fleet = (dense or lookups[0].table).fleet
        self._check_dense_is_initialised()
        self.pull_dense()
        tables = {lookup.table.id: lookup.table for lookup in lookups}
        self._accumulators = {
            key: GradientAccumulator(framework, table) for key, table in tables.items()
        }
        for lookup in lookups:
            lookup.accumulator = weakref.ref(self._accumulators[lookup.table.id])

    def _check(self, sparse: Sequence[Table]) -> None:
        if self._dense is not None and not isinstance(self._dense, DenseTable):
            raise InvalidRequest(f"dense must come from fleet.dense(), and is {self._dense!r}")
        tables = [*sparse, self._dense] if self._dense else sparse
        if not tables:
            raise InvalidRequest("the model has no Longboat layer, and no dense table was given")
        if len({table.fleet._native for table in tables}) > 1:
            raise InvalidRequest("one optimiser cannot train the tables of several fleets")
        if set(map(id, self._dense_parameters)) & set(map(id, self._local_parameters())):
            raise InvalidRequest("a parameter cannot be in the dense table and the local optimiser")

    def _check_dense_is_initialised(self) -> None:
        """A table with a size starts as zeros, from which a network never learns."""
        if self._dense is None or not self._dense.size or self._dense.pull().any():
            return
        if self._framework.flatten_all(self._dense_parameters).any():
            raise InvalidRequest(
                f"dense table {self._dense.id} is all zeros; {self._dense_advice()}"
            )

    def _dense_advice(self) -> str:
        table = self._dense and self._dense.id
        return f"first call fleet.init_pserver_model(dense={{{table}: dense_values(model)}})"

    def _local_parameters(self) -> list[Tensor]:
        raise NotImplementedError

    def parameters(self) -> list[Tensor]:
        """All that `step()` trains, for clipping. Each sparse table has a proxy here."""
        return [*self._own_parameters(), *self._local_parameters()]

    def pull_dense(self) -> None:
        """Sets the model's dense parameters to the table's weights, as each step does."""
        if self._dense is None:
            return
        sizes = [size_of(parameter) for parameter in self._dense_parameters]
        if self._dense.size != sum(sizes):
            raise InvalidRequest(
                f"the model has {sum(sizes)} dense weights, and table {self._dense.id} has "
                f"{self._dense.size}; {self._dense_advice()}"
            )
        chunks = np.split(self._dense.pull(), np.cumsum(sizes)[:-1])
        for parameter, chunk in zip(self._dense_parameters, chunks):
            self._framework.assign(parameter, chunk.reshape(tuple(parameter.shape)))

    def _own_parameters(self) -> list[Tensor]:
        proxies = [accumulator.proxy for accumulator in self._accumulators.values()]
        return [*proxies, *self._dense_parameters]

    def _drop_gradients(self) -> None:
        for parameter in self._own_parameters():
            self._framework.drop_gradient(parameter)

    def _dense_gradient(self) -> Floats | None:
        gradients = [parameter.grad for parameter in self._dense_parameters]
        if all(gradient is None for gradient in gradients):
            return None
        return self._framework.flatten_all(
            np.zeros(size_of(parameter), np.float32) if gradient is None else gradient
            for parameter, gradient in zip(self._dense_parameters, gradients)
        )

    def _push(self) -> list[FleetError] | None:
        """Returns the tables' errors, since one must not cost the others their gradients.

        With a NaN anywhere it pushes nothing, and returns None. A table would refuse only its own.
        """
        pushes: list[tuple[Callable[[Floats], None], Floats | None]] = [
            (functools.partial(accumulator.table.push, accumulator.keys), accumulator.to_push())
            for accumulator in self._accumulators.values()
        ]
        if self._dense is not None:
            pushes.append((self._dense.push, self._dense_gradient()))
        if not all(values is None or np.isfinite(values).all() for _, values in pushes):
            return None
        rejections: list[FleetError] = []
        for push, values in pushes:
            try:
                if values is not None:
                    push(values)
            except REJECTIONS as rejection:
                rejections.append(rejection)
        return rejections

    def _step(self, is_skipped: bool) -> None:
        """A skipped step is still a step of the fleet, or sync workers would be a step apart."""
        try:
            rejections = None if is_skipped else self._push()
        finally:
            self._drop_gradients()
        if rejections is not None and self._local is not None:
            self._local.step()
        try:
            self._fleet.step()
        except REJECTIONS:  # the other tables have taken the step
            self.pull_dense()
            raise
        self.pull_dense()
        if rejections:
            raise rejections[0]
        if rejections is None and not is_skipped:
            raise InvalidRequest("a gradient has NaN or infinity, so this step pushed nothing")
