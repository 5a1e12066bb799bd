"""Paddle layers whose rows are in a parameter server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Sequence

import numpy as np
import paddle

from longboat import _layers

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from longboat._layers import Floats, Indices
    from longboat.tables import DenseTable, SparseTable

__all__ = ["Embedding", "EmbeddingBag", "SparseOptimizer", "dense_values"]


class _Paddle(_layers.Framework):
    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, paddle.Tensor):
            return value
        # NumPy would get bfloat16 as integers.
        return (value.detach().astype("float32") if value.is_floating_point() else value).numpy()

    def new_proxy(self) -> paddle.Tensor:
        return paddle.to_tensor([0], "float32", stop_gradient=False)

    def set_gradient(self, proxy: paddle.Tensor, gradient: paddle.Tensor) -> None:
        proxy.grad = gradient

    def drop_gradient(self, parameter: paddle.Tensor) -> None:
        parameter.clear_gradient(False)

    def sum_rows(self, count: int, parts: Sequence[tuple[Indices, paddle.Tensor]]) -> paddle.Tensor:
        total = _zeros_like_rows(parts[0][1], count)
        for indices, rows in parts:
            if indices.size:
                added = _on_device_of(total, rows.detach()[: indices.size])
                total = paddle.index_add(total, _on_device_of(total, indices), 0, added)
        return total

    def assign(self, parameter: paddle.Tensor, values: Floats) -> None:
        is_plain = parameter.dtype == paddle.float32
        parameter.set_value(
            values if is_plain else _on_device_of(parameter, values).astype(parameter.dtype)
        )

    def layers_in(self, model: Any) -> Iterable[Any] | None:
        return model.sublayers(include_self=True) if isinstance(model, paddle.nn.Layer) else None

    def is_trained(self, parameter: paddle.Tensor) -> bool:
        return not parameter.stop_gradient


_PADDLE = _Paddle()


def _on_device_of(tensor: paddle.Tensor, values: Any) -> paddle.Tensor:
    if isinstance(values, paddle.Tensor):
        return values if values.place._equals(tensor.place) else values.to(tensor.place)
    return paddle.to_tensor(values, place=tensor.place)


def _zeros_like_rows(rows: paddle.Tensor, count: int) -> paddle.Tensor:
    return _on_device_of(rows, paddle.zeros([count, rows.shape[1]], rows.dtype))


class _Layer(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, table: SparseTable, padding_idx: int | None = None, *, slot: int = 0):
        super().__init__()
        self._lookup = _layers.Lookup(_PADDLE, table, padding_idx, slot)
        self.embedding_dim = self._lookup.dim
        self.padding_idx = padding_idx
        # The layer has no weight, so this buffer tracks .to().
        self.register_buffer("_dtype_marker", paddle.zeros([1]), persistable=False)

    @property
    def table(self) -> SparseTable:
        return self._lookup.table

    def extra_repr(self) -> str:
        return self._lookup.describe()

    def _is_training(self) -> bool:
        return bool(self.training and paddle.is_grad_enabled())

    def _rows(self, batch: _layers.Batch, keys: object) -> paddle.Tensor:
        rows = _on_device_of(
            keys if isinstance(keys, paddle.Tensor) else self._dtype_marker, batch.rows
        )
        if self._is_training():
            rows.stop_gradient = False
            rows.register_hook(batch.on_gradient)
        return rows

    def _zeros(self, rows: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
        """For a batch with no keys. Many of Paddle's kernels fail on empty tensors."""
        zeros = _on_device_of(rows, paddle.zeros(shape, rows.dtype))
        return (zeros + rows[-1]).astype(self._dtype_marker.dtype)


class Embedding(_Layer):
    """`paddle.nn.Embedding` for any 64-bit keys. `padding_idx` is a key that reads as zeros.

    On a CTR table it gives `embed_w` and `embedx`, and needs `clicks` to train: one for each
    index of the keys' first axis. `slot` is stored with such a table's rows.
    """

    def forward(
        self, x: paddle.Tensor | ArrayLike, *, clicks: paddle.Tensor | ArrayLike | None = None
    ) -> paddle.Tensor:
        batch, shape = self._lookup.pull(x, clicks, self._is_training())
        rows = self._rows(batch, x)
        if not batch.real.size:
            return self._zeros(rows, shape)
        found = paddle.gather(rows, _on_device_of(rows, batch.index))
        return found.reshape(shape).astype(self._dtype_marker.dtype)


class EmbeddingBag(_Layer):
    """Pools bags of keys as `torch.nn.EmbeddingBag` does. On a CTR table, each needs a click."""

    def __init__(
        self,
        table: SparseTable,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        slot: int = 0,
    ) -> None:
        super().__init__(table, padding_idx, slot=slot)
        self.mode = _layers.checked_mode(mode)
        self.include_last_offset = include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self,
        x: paddle.Tensor | ArrayLike,
        offsets: paddle.Tensor | ArrayLike | None = None,
        per_sample_weights: paddle.Tensor | ArrayLike | None = None,
        *,
        clicks: paddle.Tensor | ArrayLike | None = None,
    ) -> paddle.Tensor:
        weights = per_sample_weights
        batch, bags = self._lookup.pull_bags(self, x, offsets, weights, clicks, self._is_training())
        rows = self._rows(batch, x)
        if not batch.real.size:
            return self._zeros(rows, (bags.count, self.embedding_dim))
        if self.mode == "max":
            pooled = paddle.take_along_axis(rows, _on_device_of(rows, _largest(batch, bags)), 0)
        elif self.mode == "mean":
            pooled = _sum(rows, batch, bags, _on_device_of(rows, 1 / bags.sizes[bags.of_key]))
        elif weights is not None:
            kept = paddle.gather(
                _on_device_of(rows, weights).flatten(), _on_device_of(rows, batch.real)
            )
            pooled = _sum(rows, batch, bags, kept)
        else:
            pooled = _sum(rows, batch, bags, None)
        return pooled.astype(self._dtype_marker.dtype)


def _sum(
    rows: paddle.Tensor, batch: _layers.Batch, bags: _layers.Bags, weights: paddle.Tensor | None
) -> paddle.Tensor:
    found = paddle.gather(rows, _on_device_of(rows, batch.index[batch.real]))
    if weights is not None:
        found = found * weights.astype(found.dtype).unsqueeze(1)
    return paddle.index_add(
        _zeros_like_rows(found, bags.count), _on_device_of(rows, bags.of_key), 0, found
    )


def _largest(batch: _layers.Batch, bags: _layers.Bags) -> Indices:
    """For each bag and column, the row of its first maximum, or the padding's.

    Paddle's own segment_max would give the whole gradient to each of several equal rows.
    """
    index = batch.index[batch.real]
    values = batch.rows[index]
    is_filled = bags.sizes > 0
    starts = bags.starts[is_filled]
    maxima = np.repeat(np.maximum.reduceat(values, starts), bags.sizes[is_filled], axis=0)
    indices = np.where(values == maxima, np.arange(index.size)[:, None], index.size - 1)
    winners = np.full((bags.count, values.shape[1]), batch.keys.size, np.int64)
    winners[is_filled] = index[np.minimum.reduceat(indices, starts)]
    return winners


def dense_values(model: paddle.nn.Layer | Iterable[paddle.nn.Layer]) -> Floats:
    """The trainable parameters end to end, for `fleet.init_pserver_model(dense={id: ...})`."""
    return _PADDLE.dense_values(model)


class SparseOptimizer(_layers.Optimizer):
    """Pushes the gradients of a model's Longboat layers. The tables' rules apply them.

    With `dense`, the model's other parameters live in that table, and are pulled at once. `local`
    is an ordinary optimiser that is stepped, cleared, unscaled and skipped with this one.
    """

    def __init__(
        self,
        model: paddle.nn.Layer | Iterable[paddle.nn.Layer],
        *,
        dense: DenseTable | None = None,
        local: paddle.optimizer.Optimizer | None = None,
    ) -> None:
        super().__init__(_PADDLE, model, dense, local)
        self._from_scaler: dict[str, Any] = {}
        self._is_skipped = False

    def step(self) -> None:
        """Pushes and drops the gradients, ends the fleet's step, and pulls the dense weights."""
        is_skipped, self._is_skipped = self._is_skipped, False
        self._step(is_skipped)

    def minimize(self, loss: paddle.Tensor) -> tuple[None, None]:
        """`step()`, as `GradScaler.minimize` calls it. The backward pass must have been made."""
        self.step()
        return None, None

    def clear_grad(self, set_to_zero: bool = True) -> None:
        self._drop_gradients()
        if self._local is not None:
            self._local.clear_grad(set_to_zero)

    def _local_parameters(self) -> list[paddle.Tensor]:
        entries = [] if self._local is None else self._local._parameter_list
        groups = [entry["params"] if isinstance(entry, dict) else [entry] for entry in entries]
        return [parameter for group in groups for parameter in group]

    # GradScaler uses the rest. Given the last two, it calls step() even after finding infinities.

    @property
    def _parameter_list(self) -> list[paddle.Tensor]:
        return self.parameters()

    def _set_auxiliary_var(self, name: str, value: Any) -> None:
        self._from_scaler[name] = value
        if name == "found_inf":
            self._is_skipped = bool(value)

    def _get_auxiliary_var(self, name: str) -> Any:
        return self._from_scaler.get(name)
