"""PyTorch layers whose rows are in a parameter server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Sequence

import torch
from torch.nn import functional

from longboat import _layers

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from longboat._layers import Floats, Indices
    from longboat.tables import DenseTable, SparseTable

__all__ = ["Embedding", "EmbeddingBag", "SparseOptimizer", "dense_values"]


class _Torch(_layers.Framework):
    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach().cpu()
        if value.is_sparse:
            value = value.to_dense()
        return (value.float() if value.is_floating_point() else value).numpy()

    def new_proxy(self) -> torch.Tensor:
        return torch.nn.Parameter(torch.zeros(1, dtype=torch.float32))

    def set_gradient(self, proxy: torch.Tensor, gradient: torch.Tensor) -> None:
        # A parameter must have its gradient's shape and device. This takes one float for it.
        proxy.grad = None
        proxy.data = gradient.new_zeros(1).expand_as(gradient)
        proxy.grad = gradient

    def drop_gradient(self, parameter: torch.Tensor) -> None:
        parameter.grad = None

    def sum_rows(self, count: int, parts: Sequence[tuple[Indices, torch.Tensor]]) -> torch.Tensor:
        total = parts[0][1].new_zeros(count, parts[0][1].shape[1])
        for indices, rows in parts:
            total.index_add_(
                0, _on_device_of(total, indices), rows[: indices.size].to(total.device)
            )
        return total

    def assign(self, parameter: torch.Tensor, values: Floats) -> None:
        parameter.detach().copy_(torch.from_numpy(values))

    def layers_in(self, model: Any) -> Iterable[Any] | None:
        return list(model.modules()) if isinstance(model, torch.nn.Module) else None

    def is_trained(self, parameter: torch.Tensor) -> bool:
        return bool(parameter.requires_grad)


_TORCH = _Torch()


def _on_device_of(tensor: torch.Tensor, values: Any) -> torch.Tensor:
    return torch.as_tensor(values, device=tensor.device)


class _Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, table: SparseTable, padding_idx: int | None = None, *, slot: int = 0):
        super().__init__()
        self._lookup = _layers.Lookup(_TORCH, table, padding_idx, slot)
        self.embedding_dim = self._lookup.dim
        self.padding_idx = padding_idx
        # The layer has no weight, so this buffer tracks .to(), .half() and the like.
        self.register_buffer("_dtype_marker", torch.empty(0), persistent=False)

    @property
    def table(self) -> SparseTable:
        return self._lookup.table

    def extra_repr(self) -> str:
        return self._lookup.describe()

    def _is_training(self) -> bool:
        return bool(self.training and torch.is_grad_enabled())

    def _rows(self, batch: _layers.Batch, keys: object) -> torch.Tensor:
        rows = _on_device_of(
            keys if isinstance(keys, torch.Tensor) else self._dtype_marker, batch.rows
        )
        if self._is_training():
            rows.requires_grad_().register_hook(batch.on_gradient)
        return rows


class Embedding(_Layer):
    """`torch.nn.Embedding` for any 64-bit keys. `padding_idx` is a key that reads as zeros.

    On a CTR table it gives `embed_w` and `embedx`, and needs `clicks` to train: one for each
    index of the keys' first axis. `slot` is stored with such a table's rows.
    """

    def forward(
        self, input: torch.Tensor | ArrayLike, *, clicks: torch.Tensor | ArrayLike | None = None
    ) -> torch.Tensor:
        batch, shape = self._lookup.pull(input, clicks, self._is_training())
        rows = self._rows(batch, input)
        index = _on_device_of(rows, batch.index.reshape(shape[:-1]))
        return functional.embedding(index, rows).to(self._dtype_marker.dtype)


class EmbeddingBag(_Layer):
    """`torch.nn.EmbeddingBag` for any 64-bit keys. On a CTR table, each bag needs a click."""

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
        input: torch.Tensor | ArrayLike,
        offsets: torch.Tensor | ArrayLike | None = None,
        per_sample_weights: torch.Tensor | ArrayLike | None = None,
        *,
        clicks: torch.Tensor | ArrayLike | None = None,
    ) -> torch.Tensor:
        weights = per_sample_weights
        batch, bags = self._lookup.pull_bags(
            self, input, offsets, weights, clicks, self._is_training()
        )
        rows = self._rows(batch, input)
        if not batch.real.size:
            return (rows[:0].sum(0) + rows.new_zeros(bags.count, 1)).to(self._dtype_marker.dtype)
        if weights is not None:
            weights = (
                _on_device_of(rows, weights).flatten()[_on_device_of(rows, batch.real)].float()
            )
        index, starts = (
            _on_device_of(rows, batch.index[batch.real]),
            _on_device_of(rows, bags.starts),
        )
        pooled = functional.embedding_bag(
            index, rows, starts, mode=self.mode, per_sample_weights=weights
        )
        return pooled.to(self._dtype_marker.dtype)


def dense_values(model: torch.nn.Module | Iterable[torch.nn.Module]) -> Floats:
    """The trainable parameters end to end, for `fleet.init_pserver_model(dense={id: ...})`."""
    return _TORCH.dense_values(model)


class SparseOptimizer(_layers.Optimizer):
    """Pushes the gradients of a model's Longboat layers. The tables' rules apply them.

    With `dense`, the model's other parameters live in that table, and are pulled at once. `local`
    is an ordinary optimiser that is stepped, cleared, unscaled and skipped with this one.
    """

    # GradScaler then calls step() even when it has found infinities, and leaves the rest to it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        *,
        dense: DenseTable | None = None,
        local: torch.optim.Optimizer | None = None,
    ) -> None:
        super().__init__(_TORCH, model, dense, local)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.parameters()}]

    def step(self) -> None:
        """Pushes and drops the gradients, ends the fleet's step, and pulls the dense weights."""
        is_skipped = bool(getattr(self, "found_inf", False))
        scale = getattr(self, "grad_scale", None)
        if scale is not None and not is_skipped:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.grad.device))
        self._step(is_skipped)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_gradients()
        if self._local is not None:
            self._local.zero_grad(set_to_none)

    def _local_parameters(self) -> list[torch.Tensor]:
        groups = [] if self._local is None else self._local.param_groups
        return [parameter for group in groups for parameter in group["params"]]
