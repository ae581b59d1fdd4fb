"""A table: named rows in one format."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding.codec import RowCodec, row_blocks
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.row_store import MEMORY, RowStore
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.formats import DEFAULT_METHOD
from cpu_tbe.system.arrays import FLOAT32, UINT8, Bytes, Floats, as_array
from cpu_tbe.system.memory import allocate

_adopting = threading.Lock()


class Table(StoredTable):
    """Rows in one format. Build one with `from_float` or `from_packed`; change it through `TBE.update`."""

    def __init__(
        self, codec: RowCodec, data: Bytes | int, pruning: Pruning | None = None, store: RowStore = MEMORY
    ) -> None:
        super().__init__(codec, data, pruning)
        self.store = store
        self._lock: Callable[[], SequenceLock | None] = lambda: None

    @classmethod
    def from_float(
        cls,
        name: str,
        weights: ArrayLike,
        format: str = "int8",
        *,
        method: str = DEFAULT_METHOD,
        pruning: Pruning | None = None,
    ) -> "Table":
        """Quantize numbers [rows, dim] into the engine's own memory. With `pruning`, they are the stored rows."""
        values = as_array(weights, f"table {shown(name)}: weights", 2)
        codec = RowCodec(name, values.shape[1], format, method)
        data = _allocate_rows(len(values), codec)
        codec.encode(values, data)
        return cls(codec, data, pruning)

    @classmethod
    def from_packed(
        cls, name: str, packed: ArrayLike, dim: int, format: str = "int8", *, pruning: Pruning | None = None
    ) -> "Table":
        """Copy uint8 [rows, bytes] in FBGEMM's module layout: scale and bias first, no padding."""
        source = as_array(packed, f"table {shown(name)}: packed rows", 2)
        codec = RowCodec(name, dim, format)
        data = _allocate_rows(len(source), codec)
        codec.copy(source, data)
        return cls(codec, data, pruning)

    def packed(self) -> Bytes:
        """A copy of the stored rows, uint8 [rows, bytes], all from one revision."""
        lock, packed, done = self._lock(), np.empty((self.stored_rows, self.codec.row_bytes), UINT8), 0
        with lock.without_writers() if lock else contextlib.nullcontext():
            for block in self.blocks():
                packed[done : done + len(block)] = block
                done += len(block)
        return packed

    def blocks(self) -> Iterator[Bytes]:
        """The stored rows in order. The caller keeps writers out."""
        return (self.store.read(self, rows) for rows in row_blocks(self.stored_rows, self.dim))

    def to_float(self) -> Floats:
        """The values of the stored rows, float32 [rows, dim]."""
        packed, values = self.packed(), np.empty((self.stored_rows, self.dim), FLOAT32)
        for block in row_blocks(len(packed), self.dim):
            values[block] = self.codec.format.decode(packed[block], self.dim)
        return values

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={self.rows}, dim={self.dim}, format={self.format!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the fields would keep addresses that belong to this table, or to another process.
        return _rebuild, (self.name, self.dim, self.format, self.method, self.packed(), self.pruning)


def _allocate_rows(rows: int, codec: RowCodec) -> Bytes:
    return allocate(rows * codec.row_bytes).reshape(rows, codec.row_bytes)


def _rebuild(name: str, dim: int, format: str, method: str, packed: Bytes, pruning: Pruning | None) -> Table:
    codec = RowCodec(name, dim, format, method)
    data = _allocate_rows(len(packed), codec)
    codec.copy(packed, data)
    return Table(codec, data, pruning)


def common_lock(tables: Iterable[Table], lock: SequenceLock | None = None) -> SequenceLock:
    """Put the tables under one lock: the one that some of them already have, else `lock`, else a new one."""
    tables = list(tables)
    with _adopting:
        for table in tables:
            if (held := table._lock()) is not None:
                if lock is not None and held is not lock:
                    raise InvalidInput(
                        f"table {table.name!r} belongs to a TBE with another lock, so updates could not be atomic; "
                        "build the TBE over all the tables first, or copy this one with copy.copy"
                    )
                lock = held
        lock = lock or SequenceLock()
        for table in tables:
            table._lock = weakref.ref(lock)  # a table outlives its TBEs, and is then free to join others
    return lock
