"""A catalogue's keys and columns, in one block of memory. When that is full, a larger copy takes its place."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.columns import Column, ColumnLayout, Room, null_of
from cpu_tbe.catalogue.types import NAMES
from cpu_tbe.embedding.key_map import KeyMap, commit_growth, reserved_bytes
from cpu_tbe.embedding.keys import Keys, KeyType
from cpu_tbe.embedding.stored_keys import KeySettings, StoredKeys
from cpu_tbe.errors import TableFull, unknown
from cpu_tbe.inputs.cells import CellColumns, Cells
from cpu_tbe.system.arrays import Bytes, Ints
from cpu_tbe.system.memory import Allocator, allocate_parts

MAX_ITEMS = 1 << 30
ROWS_AT_ONCE = 1 << 16
_LEAST_CAPACITY = 1 << 14


class Layout(NamedTuple):
    """All that another process needs besides the memory."""

    key: str
    key_type: KeyType
    capacity: int
    columns: dict[str, ColumnLayout]  # the key's too, so that it is read and filtered like any other

    @classmethod
    def of(cls, key: str, key_type: KeyType, rows: int, *parts: Mapping[str, pa.Array]) -> "Layout":
        """For so many rows, and the values of all these parts. The first has every column, in the type that it gets."""
        if rows > MAX_ITEMS:
            raise TableFull(f"a catalogue holds at most {MAX_ITEMS:,} items, not {rows:,}")
        columns = {}
        for name, values in parts[0].items():
            layout = ColumnLayout(NAMES[values.type], Room(), Room())
            needs = zip(*(layout.room_for(part[name]) for part in parts if name in part), strict=True)
            rooms = (Room(*map(sum, zip(*heap, strict=True))) for heap in needs)
            columns[name] = ColumnLayout(layout.type, *(room.with_spare() if room.entries else room for room in rooms))
        return cls(key, key_type, min(2 * rows - 2 * rows % 512 + _LEAST_CAPACITY, MAX_ITEMS), columns)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"keys": reserved_bytes(KeySettings(self.key_type, self.capacity))}
        for number, column in enumerate(self.columns.values()):
            parts = self.capacity * column.dtype.itemsize, column.texts.size, column.lists.size
            sizes |= {f"{number}/{part}": size for part, size in enumerate(parts)}
        return sizes


class Catalogue:
    """Readers keep writers out while they use keys or rows. One thread at a time may write."""

    def __init__(self, layout: Layout, allocator: Allocator) -> None:
        """`allocator` gives zeros, which `fill` must fill, or what another process has filled."""

        def allocate(size: int) -> Bytes:
            self.memory = allocator(size)
            return self.memory

        self.layout, self.key, parts = layout, layout.key, allocate_parts(allocate, layout.sizes)
        self.key_map = KeyMap("catalogue", KeySettings(layout.key_type, layout.capacity), parts["keys"])
        self.held = self.key_map.held[: layout.capacity // 8].view(np.uint64)
        self.columns = {
            name: Column(column, *(parts[f"{number}/{part}"] for part in range(3)))
            for number, (name, column) in enumerate(layout.columns.items())
        }

    def fill(self, keys: Keys, rows: Ints, columns: Mapping[str, pa.Array]) -> None:
        """`keys` are distinct, and `rows` ascend."""
        ranks = np.zeros(rows.max(initial=-1) + 1, np.uint32)
        ranks[rows] = 1
        self.key_map.fill(StoredKeys(self.key_map.settings, keys, ranks), may_repeat=False)
        for name, values in columns.items():
            column = self.columns[name]
            commit_growth(column.values, 0, len(ranks))
            for at in range(0, len(rows), ROWS_AT_ONCE):
                column.write(rows[at : at + ROWS_AT_ONCE], column.encode(values[at : at + ROWS_AT_ONCE]))

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise unknown("column", name, self.columns)
        return self.columns[name]

    @property
    def words(self) -> int:
        """Of a bitmap that covers every item."""
        return -(-self.key_map.end // kernels.WORD)

    def rows(self, start: int = 0, stop: int = MAX_ITEMS) -> Ints:
        """Those that hold an item, between two multiples of 64."""
        return start + kernels.rows_of(self.held[start // kernels.WORD : min(stop // kernels.WORD, self.words)])

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Ranges for `rows`, which go on for as long as the catalogue grows."""
        starts = itertools.takewhile(lambda start: start < self.key_map.end, itertools.count(0, ROWS_AT_ONCE))
        return ((start, start + ROWS_AT_ONCE) for start in starts)

    def take(self, rows: Ints, names: Iterable[str] | None = None) -> dict[str, pa.Array]:
        """A row of -1 has nulls."""
        found = {}
        for name in self.columns if names is None else names:
            numbers = (column := self.column(name)).values[rows]
            numbers[rows < 0] = null_of(numbers.dtype)
            found[name] = column.decode(numbers)
        return found

    def descriptors(self, names: Sequence[str]) -> Ints:
        return np.array([self.columns[name].descriptor for name in names], np.int64).reshape(-1, 6)

    def cells(self, names: tuple[str, ...], descriptors: Ints, rows: Ints) -> CellColumns:
        """As a model reads them. They stay valid after the lock."""
        return CellColumns(Cells(*kernels.read_cells(descriptors, rows), self.memory), names, len(rows), False)

    def clear(self, rows: Ints) -> None:
        """Inside the sequence lock."""
        for column in self.columns.values() if len(rows) else ():
            column.values[rows] = null_of(column.values.dtype)
