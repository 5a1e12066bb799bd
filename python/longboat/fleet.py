"""Fleet: a process's role in a job with parameter servers, with the method names of Paddle's."""

from __future__ import annotations

import ctypes
import json
import math
import operator
import os
import sys
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence, Union

from longboat import _opt_info
from longboat._library import (
    ALL_TABLES,
    MODES,
    SAVE_EXPORT,
    SAVE_INCREMENTAL,
    DenseValues,
    InvalidRequest,
    check,
    library,
)
from longboat._native import Native
from longboat.tables import DenseTable, SparseTable, Table, as_floats, as_table_id

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Fleet", "Resumed"]

Path = Union[str, "os.PathLike[str]", None]
Metadata = Union[Mapping[str, Any], None]


class Resumed(NamedTuple):
    """The save that the tables have come from. `metadata` is empty if it has none."""

    path: str
    metadata: dict[str, Any]


def _encode_path(path: Path) -> bytes | None:
    encoded = None if path is None else os.fsencode(os.path.expanduser(path))
    if encoded and b"\0" in encoded:
        raise InvalidRequest("a checkpoint's path cannot hold a NUL")
    return encoded


def _plain_number(value: Any) -> Any:
    """NumPy's and the frameworks' scalars and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _encode_metadata(metadata: Metadata) -> bytes | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise InvalidRequest(f"metadata must be a dict, not {type(metadata).__name__}")
    try:
        return json.dumps(dict(metadata), allow_nan=False, default=_plain_number).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"metadata must be what JSON can hold: {error}") from None


def _clamp(number: int) -> int:
    """ctypes would wrap a number that is too large into one that may be valid."""
    return max(-1, min(operator.index(number), 2**31 - 1))


class Fleet:
    """Takes its role from the launcher. With none, it is a worker with a server of its own.

    `servers` makes it a lone worker for servers that are running already, such as those of
    `longboat serve`, with `token`, or else LONGBOAT_TOKEN, or else the per-user token.

    A collective call is made by one thread of every worker.
    """

    def __init__(
        self, servers: str | Sequence[str] | None = None, token: str | None = None
    ) -> None:
        if servers is None:
            self._native = Native.shared()
        else:
            self._native = Native(servers if isinstance(servers, str) else ",".join(servers), token)
        self._handle = self._native.handle
        self._has_own_server = servers is None and not os.environ.get(
            "PADDLE_PSERVERS_IP_PORT_LIST"
        )

    def is_server(self) -> bool:
        return bool(library.lb_is_server(self._handle))

    def is_worker(self) -> bool:
        return not self.is_server()

    def is_first_worker(self) -> bool:
        return self.worker_index() == 0

    def worker_index(self) -> int:
        """-1 on a server."""
        return int(library.lb_worker_index(self._handle))

    def worker_num(self) -> int:
        return int(library.lb_worker_num(self._handle))

    def server_index(self) -> int:
        """-1 on a worker."""
        return int(library.lb_server_index(self._handle))

    def server_num(self) -> int:
        return int(library.lb_server_num(self._handle))

    def init_pserver(self, opt_info: Mapping[str, Any] | None = None) -> None:
        """Starts serving in the background. `stop()` then waits for the workers."""
        check(library.lb_init_pserver(self._handle, _opt_info.encode(opt_info)))

    def init_worker(self, opt_info: Mapping[str, Any] | None = None) -> None:
        """Collective. Connects to the servers."""
        text = _opt_info.encode(opt_info)
        if self._has_own_server:
            self._native.take_over_checkpoints(opt_info or {})
        check(library.lb_init_worker(self._handle, text))

    def init_pserver_model(self, dense: Mapping[int, ArrayLike] | None = None) -> None:
        """Collective. Sets dense tables to the first worker's values, unless they are trained."""
        if dense is not None and not isinstance(dense, Mapping):
            raise InvalidRequest("dense must map table ids to their values, as in {1: weights}")
        arrays = {as_table_id(table): as_floats(values) for table, values in (dense or {}).items()}
        entries = [
            DenseValues(table, array.ctypes.data, array.size) for table, array in arrays.items()
        ]
        values = (DenseValues * len(entries))(*entries)
        check(library.lb_init_pserver_model(self._flushed_handle(), values, len(entries)))

    def barrier_worker(self) -> None:
        """Collective. On a server it returns at once."""
        check(library.lb_barrier_worker(self._flushed_handle()))

    def barrier_all(self) -> None:
        """Collective, for servers too unless they are in `stop()`."""
        check(library.lb_barrier_all(self._flushed_handle()))

    def stop(self) -> None:
        """Returns when all workers have finished. No barrier waits for this worker any longer."""
        is_failing = sys.exc_info()[0] is not None
        # In a `finally`, say. The others must not take steps without a worker that then fails, so
        # this one leaves when it exits with 0.
        if is_failing and self.is_worker() and self.mode() == "sync" and self.worker_num() > 1:
            return
        self._native.stop(is_failing)

    run_server = init_pserver
    stop_worker = stop

    def table(self, table_id: int) -> SparseTable:
        return SparseTable(self, table_id)

    def dense(self, table_id: int) -> DenseTable:
        return DenseTable(self, table_id)

    def table_ids(self) -> list[int]:
        count = library.lb_table_count(self._handle)
        return [library.lb_table_id(self._handle, index) for index in range(count)]

    def mode(self) -> str:
        """The training mode of `opt_info`."""
        return MODES[int(library.lb_mode(self._handle))]

    def flush(self) -> None:
        """Waits for all tickets, and raises the failure of one that was not waited for."""
        self._native.tickets.wait_all()

    def step(self) -> None:
        """Ends a training step, as all modes but async need. In sync mode it is collective."""
        check(library.lb_step(self._handle))

    def set_step_threads(self, threads: int) -> None:
        """In half_async and sync mode, this many of this worker's threads meet in each `step()`."""
        check(library.lb_set_step_threads(self._handle, _clamp(threads)))

    def finish_steps(self) -> None:
        """For one of those threads that has run out of data."""
        check(library.lb_finish_steps(self._handle))

    @property
    def resumed(self) -> Resumed | None:
        """The save that the tables came from, at the start or by the last load. None if none."""
        if not library.lb_table_count(self._handle):
            raise InvalidRequest("resumed is known only after init_worker or init_pserver")
        path, metadata = ctypes.c_char_p(), ctypes.c_char_p()
        if not library.lb_resumed(self._handle, path, metadata):
            return None
        return Resumed(os.fsdecode(path.value or b""), json.loads(metadata.value or b"{}"))

    def save_pserver_model(
        self,
        path: Path = None,
        mode: int = 0,
        *,
        incremental: bool = False,
        keep: int = 0,
        metadata: Metadata = None,
    ) -> None:
        """Not collective. With no path it saves to the servers' `checkpoint_dir`.

        `metadata`, such as the step, is committed with the tables, and `resumed` gives it back.
        """
        save = library.lb_save_with_metadata
        self._save(save, path, ALL_TABLES, mode, incremental, keep, metadata)

    def save_model(
        self,
        path: Path = None,
        mode: int = 0,
        *,
        incremental: bool = False,
        keep: int = 0,
        metadata: Metadata = None,
    ) -> None:
        """The same as a collective call, so that it has every worker's pushes.

        The first worker's `metadata` is stored.
        """
        save = library.lb_save_together_with_metadata
        self._save(save, path, ALL_TABLES, mode, incremental, keep, metadata)

    def save_one_table(self, table_id: int, path: Path, mode: int = 0) -> None:
        """Collective. Other tables that the checkpoint has stay in it."""
        save = library.lb_save_together_with_metadata
        self._save(save, path, as_table_id(table_id), mode, False, 0, None)

    def save_persistables(
        self, executor: object, dirname: Path, mode: int = 0, *, metadata: Metadata = None
    ) -> None:
        """`save_model`, as Paddle calls it. The executor is not used."""
        self.save_model(dirname, mode, metadata=metadata)

    def save_inference_model(
        self, executor: object, dirname: Path, *_: object, **__: object
    ) -> None:
        """`save_pserver_model`, as Paddle calls it. It saves the tables, and no program.

        A restart prefers an earlier save that has metadata.
        """
        path, save = _encode_path(dirname), library.lb_save_with_metadata
        check(save(self._flushed_handle(), path, ALL_TABLES, SAVE_EXPORT, 0, None))

    def load_model(self, path: Path = None, mode: int = 0, *, merge: bool = False) -> None:
        """Collective. Replaces the tables, or with `merge` only the rows that were saved.

        `mode` is taken for Paddle's sake: a checkpoint knows its own.
        """
        if self.is_server():
            raise InvalidRequest(
                "all workers call load_model; servers resume from a checkpoint_dir"
            )
        check(library.lb_load(self._flushed_handle(), _encode_path(path), ALL_TABLES, bool(merge)))

    init_server = load_model

    def load_one_table(
        self, table_id: int, path: Path, mode: int = 0, *, merge: bool = False
    ) -> None:
        """Collective."""
        table = as_table_id(table_id)
        check(library.lb_load(self._flushed_handle(), _encode_path(path), table, bool(merge)))

    def shrink_sparse_table(self, table_id: int | None = None) -> None:
        """Collective. Decays the counters of CTR tables, and deletes the rows with low scores."""
        table = ALL_TABLES if table_id is None else as_table_id(table_id)
        check(library.lb_shrink(self._flushed_handle(), table))

    def shrink_dense_table(
        self, decay: float, emb_dim: int = 11, *, table_id: int, batch_size: slice, batch_sum: slice
    ) -> None:
        """Collective. Decays a data-norm layer, whose arrays are at these slices of the table."""
        sizes, sums = (range(self.dense(table_id).size)[part] for part in (batch_size, batch_sum))
        if len(sizes) != len(sums) or not sizes.step == sums.step == 1 or not decay > 0 < emb_dim:
            raise InvalidRequest("give two slices of one length, and a decay and emb_dim above 0")
        layout = emb_dim, sizes.start, sums.start, len(sums)
        check(library.lb_shrink_dense(self._flushed_handle(), table_id, math.log(decay), *layout))

    def clear_one_table(self, table_id: int) -> None:
        """Collective. Drops a sparse table's rows."""
        check(library.lb_clear(self._flushed_handle(), as_table_id(table_id)))

    def clear_model(self) -> None:
        """Collective. Drops the rows of all sparse tables."""
        check(library.lb_clear(self._flushed_handle(), ALL_TABLES))

    def print_table_stat(self, table_id: int) -> None:
        """Collective. The first worker prints Paddle's line; `statistics()` of a table has more."""
        table = Table(self, table_id)
        self.barrier_worker()
        totals = table.statistics()
        if self.is_first_worker():
            rows, with_embedx = totals["rows"], totals["embedx_rows"]
            print(f"table id: {table_id}, feasign size: {rows}, mf size: {with_embedx}", flush=True)
        self.barrier_worker()

    def _flushed_handle(self) -> ctypes.c_void_p:
        self.flush()
        return self._handle

    def _save(
        self,
        function: Any,
        path: Path,
        table: int,
        mode: int,
        incremental: bool,
        keep: int,
        metadata: Metadata,
    ) -> None:
        if mode not in range(4):
            raise InvalidRequest(f"a save's mode must be 0, 1, 2 or 3, not {mode!r}")
        how = int(mode) | (SAVE_INCREMENTAL if incremental else 0)
        text = _encode_metadata(metadata)
        check(function(self._flushed_handle(), _encode_path(path), table, how, _clamp(keep), text))
