"""A table: named rows in one format."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding.codec import RowCodec, row_blocks
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import KeyType
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.row_store import MEMORY, RowStore
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.stored_keys import Evict, StoredKeys
from cpu_tbe.embedding.stored_table import IdMap, StoredTable
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.formats import DEFAULT_METHOD
from cpu_tbe.system.arrays import FLOAT32, UINT8, Array, Bytes, Floats, as_array
from cpu_tbe.system.memory import allocate, allocate_zeros

_adopting = threading.Lock()


class Table(StoredTable):
    """An embedding table in one row format. Make one with `from_float` or `from_packed`.

    Change its rows through `TBE.update`. TBEs that share a table also share their lock and their revision, so use
    `copy.copy` for an independent one. `rows` counts pruned ids too, and `stored_rows` does not.
    """

    def __init__(self, codec: RowCodec, data: Bytes | int, id_map: IdMap = None, store: RowStore = MEMORY) -> None:
        super().__init__(codec, data, id_map)
        self.store = store
        self.has_copy = False  # in a model's head, which an update would not reach
        self.linked: frozenset[str] = frozenset()  # the tables that must hold the same keys in the same rows
        self.non_items: tuple[range, ...] = ()  # ids that its model keeps for padding and the like, if it is not keyed
        self._lock: Callable[[], SequenceLock | None] = lambda: None
        self.vectors: Any = None  # the `VectorStore` of a model, if this table has item vectors or they read it

    @classmethod
    def from_float(
        cls,
        name: str,
        weights: ArrayLike,
        format: str = "int8",
        *,
        method: str = DEFAULT_METHOD,
        pruning: Pruning | None = None,
        keys: Collection[int | str | None] | None = None,
        capacity: int | None = None,
        evict: Evict | None = None,
        fallback: int | None = None,
        key_type: KeyType | None = None,
    ) -> "Table":
        """Quantize `weights` [rows, dim] to `format`. Raises `BadValue` for a row that is not finite or does not fit.

        `method` is "minmax", or "search" for less error. With `pruning`, the weights are only the stored rows.

        `keys` gives each row's key or None, and makes a keyed table that can grow to `capacity` rows. Once it is full,
        `evict="oldest"` lets a new key replace the least recently written. An unknown key reads row `fallback`, if
        there is one. `key_type` is "int64" or "text", and by default follows the keys.
        """
        values = as_array(weights, f"table {shown(name)}: weights", 2)
        codec = RowCodec(name, values.shape[1], format, method)
        id_map = _id_map(name, len(values), pruning, keys, capacity, evict, fallback, key_type)
        return _filled(codec, values, id_map, codec.encode)

    @classmethod
    def from_packed(
        cls,
        name: str,
        packed: ArrayLike,
        dim: int,
        format: str = "int8",
        *,
        pruning: Pruning | None = None,
        keys: Collection[int | str | None] | None = None,
        capacity: int | None = None,
        evict: Evict | None = None,
        fallback: int | None = None,
        key_type: KeyType | None = None,
    ) -> "Table":
        """Copy quantized rows, uint8 [rows, bytes] in FBGEMM's layout with the scale and bias first and no padding.

        Raises `InvalidInput` if their width does not fit `dim` and `format`. The options are those of `from_float`.
        """
        source = as_array(packed, f"table {shown(name)}: packed rows", 2)
        codec = RowCodec(name, dim, format)
        id_map = _id_map(name, len(source), pruning, keys, capacity, evict, fallback, key_type)
        return _filled(codec, source, id_map, codec.copy)

    @property
    def key_type(self) -> KeyType | None:
        """The type of its keys, "int64" or "text", or None if the table is not keyed."""
        return self.key_map.settings.type if self.key_map else None

    @property
    def key_count(self) -> int:
        """How many keys it holds."""
        return self.key_map.count if self.key_map else 0

    def keys(self) -> list[int | str | None]:
        """The key of each row that `packed` gives, or None for a row without one, all from one revision."""
        if self.key_map is None:
            raise InvalidInput(f"table {self.name!r} has no keys")
        with self._without_writers():
            stored = self.key_map.stored()
        found = np.full(len(stored.ranks), None, object)
        found[stored.rows] = stored.keys.tolist()
        return list(found.tolist())

    def packed(self) -> Bytes:
        """A copy of the stored rows, uint8 [rows, bytes], all from one revision. Spare ones at the end are left out."""
        with self._without_writers():
            return self._packed()

    def rows_to_save(self) -> int:
        """The stored rows, less the spare ones at the end. The caller keeps writers out."""
        return self.key_map.rows_in_use() if self.key_map else self.stored_rows

    def block(self, rows: range) -> Bytes:
        """Consecutive stored rows, with zeros for any that no key owns now. The caller keeps writers out."""
        packed = self.store.read(self, slice(rows.start, rows.stop))
        return packed if self.key_map is None or (used := self.key_map.in_use(rows)).all() else packed * used[:, None]

    def blocks(self) -> Iterator[Bytes]:
        """The rows to save, in order. The caller keeps writers out."""
        return (self.block(range(rows.start, rows.stop)) for rows in row_blocks(self.rows_to_save(), self.dim))

    def to_float(self) -> Floats:
        """The values of the rows that `packed` gives, float32 [rows, dim]."""
        packed = self.packed()
        values = np.empty((len(packed), self.dim), FLOAT32)
        for block in row_blocks(len(packed), self.dim):
            values[block] = self.codec.format.decode(packed[block], self.dim)
        return values

    def _without_writers(self) -> contextlib.AbstractContextManager[None]:
        return lock.without_writers() if (lock := self._lock()) else contextlib.nullcontext()

    def _packed(self) -> Bytes:
        packed, done = np.empty((self.rows_to_save(), self.codec.row_bytes), UINT8), 0
        for block in self.blocks():
            packed[done : done + len(block)] = block
            done += len(block)
        return packed

    def __repr__(self) -> str:
        keys = f", keys={self.key_count}" if self.key_map else ""
        return f"Table({self.name!r}, rows={self.rows}{keys}, dim={self.dim}, format={self.format!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the fields would keep addresses that belong to this table, or to another process.
        with self._without_writers():
            id_map = self.key_map.stored() if self.key_map else self.pruning
            return _rebuild, (self.name, self.dim, self.format, self.method, self._packed(), id_map)


def _id_map(name: str, rows: int, pruning: Pruning | None, keys: object, *settings: Any) -> Pruning | StoredKeys | None:
    if keys is None:
        if any(setting is not None for setting in settings):
            raise InvalidInput(f"table {name!r}: capacity, evict, fallback and key_type need keys")
        return pruning
    if pruning is not None:
        raise InvalidInput(f"table {name!r} cannot have both keys and pruning; leave out the keys of pruned rows")
    return StoredKeys.of(name, rows, keys, *settings)


def _filled(
    codec: RowCodec, source: Array, id_map: Pruning | StoredKeys | None, fill: Callable[[Array, Bytes], None]
) -> Table:
    rows = id_map.settings.capacity if isinstance(id_map, StoredKeys) else len(source)
    data = (allocate if rows == len(source) else allocate_zeros)(rows * codec.row_bytes).reshape(rows, codec.row_bytes)
    fill(source, data[: len(source)])
    return Table(codec, data, KeyMap.of(codec.table, id_map) if isinstance(id_map, StoredKeys) else id_map)


def _rebuild(
    name: str, dim: int, format: str, method: str, packed: Bytes, id_map: Pruning | StoredKeys | None
) -> Table:
    codec = RowCodec(name, dim, format, method)
    return _filled(codec, packed, id_map, codec.copy)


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
