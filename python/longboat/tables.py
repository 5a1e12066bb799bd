"""A worker's view of one table. `Fleet.table()` and `Fleet.dense()` make them."""

from __future__ import annotations

import ctypes
import operator
from typing import TYPE_CHECKING, Any, Callable, NoReturn

import numpy as np

from longboat._library import (
    KINDS,
    InvalidRequest,
    Statistics,
    TableInfo,
    check,
    library,
)
from longboat.tickets import PendingCall, Result, Ticket

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from longboat.fleet import Fleet

__all__ = ["DenseTable", "SparseTable"]


def as_keys(keys: ArrayLike) -> NDArray[np.uint64]:
    """Signed integers keep their bits, since frameworks have no unsigned 64-bit type."""
    if type(keys) is np.ndarray and keys.dtype == np.uint64 and keys.flags.carray:
        return keys
    array = np.asarray(keys)
    given = array.dtype
    if array.dtype.kind not in "iu" and (array.dtype.kind == "O" or not hasattr(keys, "dtype")):
        # NumPy makes floats of a list that has both small numbers and those above 2^63.
        array = np.array(keys, dtype=object)
        numbers = [key for key in array.flat if isinstance(key, (int, np.integer))]
        if len(numbers) == array.size and all(-(2**63) <= int(key) < 2**64 for key in numbers):
            array = np.array([int(key) % 2**64 for key in numbers], np.uint64).reshape(array.shape)
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidRequest(f"keys must be integers of up to 64 bits, not {given}")
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.asarray(array, np.uint64, order="C")


def as_floats(values: ArrayLike) -> NDArray[np.float32]:
    if type(values) is np.ndarray and values.dtype == np.float32 and values.flags.carray:
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise InvalidRequest(f"values must be real numbers, not {array.dtype}")
    return np.asarray(array, np.float32, order="C")


def address_of(array: NDArray[Any]) -> int:
    """NumPy's own way builds an object in Python, which shows in the time of a step."""
    if array.size and array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def as_table_id(table_id: int) -> int:
    if not 0 <= operator.index(table_id) < 2**31:
        raise InvalidRequest(f"opt_info describes no table {table_id}")
    return operator.index(table_id)


class Table:
    def __init__(self, fleet: Fleet, table_id: int) -> None:
        self.fleet = fleet
        self.id = as_table_id(table_id)
        self._handle = fleet._native.handle
        self.kind = KINDS[self._describe().kind]

    def __repr__(self) -> str:
        return f"<{self.kind} table {self.id}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be pickled; it is for the process that made its Fleet")

    def statistics(self) -> dict[str, int]:
        """`rows`, `embedx_rows`, `bytes` and `evicted`, over all servers."""
        totals = Statistics()
        check(library.lb_table_statistics(self._handle, self.id, totals))
        return {name: getattr(totals, name) for name in Statistics.NAMES}

    def _describe(self) -> TableInfo:
        info = TableInfo()
        check(library.lb_describe_table(self._handle, self.id, info))
        return info

    def _submit(
        self,
        function: Callable[..., int],
        arguments: tuple[int, ...],
        result: Result,
        arrays: object,
    ) -> Ticket[Result]:
        call = PendingCall((arrays, result), is_push=result is None)
        try:
            check(function(self._handle, self.id, *arguments, call.handle))
        finally:  # even if a signal handler raises just as the call returns
            self.fleet._native.tickets.add(call)
        return Ticket(call, result, self.fleet)


class SparseTable(Table):
    """Rows by key. `dim` floats are pulled for each key, and `push_dim` pushed."""

    def __init__(self, fleet: Fleet, table_id: int) -> None:
        super().__init__(fleet, table_id)
        if self.kind == "dense":
            raise InvalidRequest(f"table {table_id} is dense; use fleet.dense({table_id})")
        info = self._describe()
        self.dim: int = info.pull_width
        self.push_dim: int = info.push_width

    def pull(
        self, keys: ArrayLike, *, create: bool = True, out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        """The rows of keys of any shape. With `create=False` an unknown key gets no row."""
        keys = as_keys(keys)
        rows = self._rows_for(keys, out)
        function = library.lb_pull if create else library.lb_peek
        check(function(self._handle, self.id, address_of(keys), keys.size, address_of(rows)))
        return rows

    def push(self, keys: ArrayLike, grads: ArrayLike) -> None:
        """Sums the gradients of repeated keys, and has the table's rule apply them."""
        keys = as_keys(keys)
        grads = self._gradients_for(keys, grads)
        check(
            library.lb_push(self._handle, self.id, address_of(keys), keys.size, address_of(grads))
        )

    def pull_async(self, keys: ArrayLike, *, create: bool = True) -> Ticket[NDArray[np.float32]]:
        keys = as_keys(keys).copy()
        rows = self._rows_for(keys, None)
        function = library.lb_pull_async if create else library.lb_peek_async
        return self._submit(function, (address_of(keys), keys.size, address_of(rows)), rows, keys)

    def push_async(self, keys: ArrayLike, grads: ArrayLike) -> Ticket[None]:
        """Takes copies, so the arrays may be used again at once."""
        keys = as_keys(keys).copy()
        grads = self._gradients_for(keys, grads).copy()
        arguments = (address_of(keys), keys.size, address_of(grads))
        return self._submit(library.lb_push_async, arguments, None, (keys, grads))

    def _rows_for(
        self, keys: NDArray[np.uint64], out: NDArray[np.float32] | None
    ) -> NDArray[np.float32]:
        shape = (*keys.shape, self.dim)
        if out is None:
            return np.empty(shape, np.float32)
        if not (out.shape == shape and out.dtype == np.float32 and out.flags.carray):
            raise InvalidRequest(
                f"out must be a writable, contiguous float32 array of shape {shape}"
            )
        return out

    def _gradients_for(self, keys: NDArray[np.uint64], grads: ArrayLike) -> NDArray[np.float32]:
        array = as_floats(grads)
        shape = (*keys.shape, self.push_dim)
        if array.shape != shape and (keys.size or array.shape != (0,)):
            raise InvalidRequest(
                f"these keys need gradients of shape {shape} for table {self.id}, not {array.shape}"
            )
        return array


class DenseTable(Table):
    """One flat array of weights. Arrays of any shape are taken in C order."""

    def __init__(self, fleet: Fleet, table_id: int) -> None:
        super().__init__(fleet, table_id)
        if self.kind != "dense":
            raise InvalidRequest(f"table {table_id} is not dense; use fleet.table({table_id})")

    @property
    def size(self) -> int:
        """0 for a table that takes its size from initial values, until they are set."""
        return int(self._describe().pull_width)

    def pull(self) -> NDArray[np.float32]:
        weights = np.empty(self.size, np.float32)
        check(library.lb_dense_pull(self._handle, self.id, address_of(weights), weights.size))
        return weights

    def push(self, grad: ArrayLike) -> None:
        grad = as_floats(grad)
        check(library.lb_dense_push(self._handle, self.id, address_of(grad), grad.size))

    def set(self, weights: ArrayLike) -> None:
        """Replaces the weights at once, in any mode, and leaves the rule's state alone."""
        weights = as_floats(weights)
        check(library.lb_dense_set(self._handle, self.id, address_of(weights), weights.size))

    def pull_async(self) -> Ticket[NDArray[np.float32]]:
        weights = np.empty(self.size, np.float32)
        arguments = (address_of(weights), weights.size)
        return self._submit(library.lb_dense_pull_async, arguments, weights, None)

    def push_async(self, grad: ArrayLike) -> Ticket[None]:
        grad = as_floats(grad).copy()
        return self._submit(library.lb_dense_push_async, (address_of(grad), grad.size), None, grad)
