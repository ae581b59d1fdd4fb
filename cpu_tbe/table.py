"""A table: named rows in one format."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cpu_tbe.arrays import FLOAT32, UINT8, Array, Bytes, Floats, Ints, address_of, as_array, as_count, as_floats
from cpu_tbe.errors import BadId, BadValue, InvalidInput, shown, unknown
from cpu_tbe.formats import DEFAULT_METHOD, MAX_DIM, format_named
from cpu_tbe.kernels.resolve import MAX_STORED_ROWS, NO_MAP
from cpu_tbe.pruning import Pruning
from cpu_tbe.store.memory import allocate
from cpu_tbe.store.row_store import RowStore
from cpu_tbe.store.sequence_lock import SequenceLock

MAX_NAME_LENGTH = 256
_VALUES_PER_BLOCK = 1 << 20  # bounds the temporary arrays of a conversion
ZERO_ROW = np.zeros(4 * MAX_DIM, np.uint8)  # zeros in every format: what padding and pruned ids read
_adopting = threading.Lock()


def check_name(kind: str, name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidInput(f"a {kind}'s name must be 1 to {MAX_NAME_LENGTH} printable characters, not {shown(name)}")
    return name


def row_blocks(rows: int, dim: int) -> Iterator[slice]:
    """Slices that cover `rows` rows, a few megabytes at a time."""
    step = max(1, _VALUES_PER_BLOCK // dim)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class RowCodec:
    """Makes and checks the rows of one table. Its errors name the table and the row."""

    def __init__(self, table: str, dim: int, format: str, method: str = DEFAULT_METHOD) -> None:
        self.table = check_name("table", table)
        self.dim = as_count(dim, f"table {table!r}: dim", 1, MAX_DIM)
        self.format = format_named(format)
        if not isinstance(method, str) or method not in self.format.encoders:
            raise unknown(f"method for {format}", method, self.format.encoders)
        self.method = method
        self.row_bytes = self.format.row_bytes(self.dim)

    def warm(self) -> None:
        """Compile all that `encode` needs."""
        self.format.encoders[self.method](np.empty((0, self.dim), FLOAT32), np.empty((0, self.row_bytes), UINT8))

    def encode(self, values: Array, packed: Bytes, row_number: Callable[[int], int] = int) -> None:
        """Quantize numbers [n, dim] into `packed`. `row_number` turns a position into the row to blame."""
        if values.shape[1] != self.dim:
            raise InvalidInput(f"table {self.table!r}: rows have {values.shape[1]} values, but its dim is {self.dim}")
        for block in row_blocks(len(values), self.dim):
            floats = as_floats(values[block], f"table {self.table!r}: rows", 2)
            if (bad := self.format.encoders[self.method](floats, packed[block])) >= 0:
                row = values[block.start + bad]
                finite = np.isfinite(row)
                found = f"spans {row.min():g} to {row.max():g}" if finite.all() else f"holds {row[~finite][0]}"
                raise BadValue(
                    f"table {self.table!r}: row {row_number(block.start + bad)} {found}; "
                    f"{self.format.name} holds {self.format.holds}"
                )

    def copy(self, source: Array, packed: Bytes, row_number: Callable[[int], int] = int) -> None:
        """Copy already packed rows into `packed`, refusing any with NaN or infinity."""
        if source.dtype != UINT8 or source.shape[1] != self.row_bytes:
            raise InvalidInput(
                f"table {self.table!r}: a packed {self.format.name} row of dim {self.dim} is {self.row_bytes} uint8 "
                f"values without padding, not {source.shape[1]} of {source.dtype}"
            )
        for block in row_blocks(len(source), self.dim):
            packed[block] = source[block]
            if (bad := self.format.first_non_finite(packed[block])) >= 0:
                part = "scale or bias" if self.format.scaled else "value"
                raise BadValue(f"table {self.table!r}: row {row_number(block.start + bad)} has a non-finite {part}")


class Table:
    """Rows in one format. Build one with `from_float` or `from_packed`; change it through `TBE.update`."""

    def __init__(self, codec: RowCodec, data: Bytes, pruning: Pruning | None = None) -> None:
        """Wrap sound packed rows, [stored rows, row bytes], without a copy."""
        if data.dtype != UINT8 or data.shape[1:] != (codec.row_bytes,) or not data.flags.carray:
            raise InvalidInput(f"table {codec.table!r}: rows must be writable, contiguous uint8 [n, {codec.row_bytes}]")
        self._data = data
        self._describe(codec, len(data), pruning, None, address_of(data))

    def _describe(
        self, codec: RowCodec, stored_rows: int, pruning: Pruning | None, store: RowStore | None, address: int
    ) -> None:
        name = codec.table
        if pruning is not None and not isinstance(pruning, Pruning):
            raise InvalidInput(f"table {name!r}: pruning must be a cpu_tbe.Pruning, not {type(pruning).__name__}")
        as_count(stored_rows, f"table {name!r}: the number of rows", 0 if pruning else 1, MAX_STORED_ROWS)
        if pruning and (needed := pruning.stored_rows_needed) > stored_rows:
            raise BadId(f"table {name!r}: the pruning map names row {needed - 1}, outside [0, {stored_rows})")
        self._codec, self._stored_rows, self._pruning, self._store = codec, stored_rows, pruning, store
        self._lock: Callable[[], SequenceLock | None] = lambda: None
        map_fields = pruning.native_fields() if pruning else (NO_MAP, 0, 0)
        self._native: Ints = np.array(  # the columns that `kernels.resolve` names
            [address, codec.row_bytes, stored_rows, self.rows, *map_fields, address_of(ZERO_ROW)], np.int64
        )

    @classmethod
    def _in_store(cls, codec: RowCodec, stored_rows: int, pruning: Pruning | None, store: RowStore) -> "Table":
        """A table without `_data`: only the store's own plan may look it up."""
        table = cls.__new__(cls)
        table._describe(codec, stored_rows, pruning, store, 0)
        return table

    @classmethod
    def from_float(
        cls,
        name: str,
        weights: Any,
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
        cls, name: str, packed: Any, dim: int, format: str = "int8", *, pruning: Pruning | None = None
    ) -> "Table":
        """Copy uint8 [rows, bytes] in FBGEMM's module layout: scale and bias first, no padding."""
        source = as_array(packed, f"table {shown(name)}: packed rows", 2)
        codec = RowCodec(name, dim, format)
        data = _allocate_rows(len(source), codec)
        codec.copy(source, data)
        return cls(codec, data, pruning)

    @property
    def name(self) -> str:
        return self._codec.table

    @property
    def format(self) -> str:
        return self._codec.format.name

    @property
    def method(self) -> str:
        """How float rows are quantized, in updates too."""
        return self._codec.method

    @property
    def dim(self) -> int:
        return self._codec.dim

    @property
    def rows(self) -> int:
        """Ids run from 0 to one less than this, pruned ones included."""
        return self._pruning.rows if self._pruning else self._stored_rows

    @property
    def stored_rows(self) -> int:
        return self._stored_rows

    @property
    def nbytes(self) -> int:
        """Of the stored rows."""
        return self._stored_rows * self._codec.row_bytes

    @property
    def pruning(self) -> Pruning | None:
        return self._pruning

    def packed(self) -> Bytes:
        """A copy of the stored rows, uint8 [rows, bytes], all from one revision."""
        lock, packed, done = self._lock(), np.empty((self._stored_rows, self._codec.row_bytes), UINT8), 0
        with lock.without_writers() if lock else contextlib.nullcontext():
            for block in self._blocks():
                packed[done : done + len(block)] = block
                done += len(block)
        return packed

    def _blocks(self) -> Iterable[Bytes]:
        """The stored rows in order. The caller keeps writers out."""
        return self._store.blocks(self) if self._store else [self._data]

    def to_float(self) -> Floats:
        """The values of the stored rows, float32 [rows, dim]."""
        packed, values = self.packed(), np.empty((self.stored_rows, self.dim), FLOAT32)
        for block in row_blocks(len(packed), self.dim):
            values[block] = self._codec.format.decode(packed[block], self.dim)
        return values

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={self.rows}, dim={self.dim}, format={self.format!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the fields would keep addresses that belong to this table, or to another process.
        return _rebuild, (self.name, self.dim, self.format, self.method, self.packed(), self._pruning)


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
