"""One column of a catalogue, in memory that all readers share and one writer changes.

Each item has one number. Its type's lowest, or NaN, stands for null. That of a text or a list is an entry of a heap,
which only grows, so a number that was read under the lock can be decoded after it. Equal values mostly share an entry.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.changes import spans_of
from cpu_tbe.catalogue.types import TEXT, TIME, TYPES, is_list, scalar_of, to_python
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.system.arrays import Array, Bytes, address_of

_CODE = np.dtype(np.int32)
_STORED = {pa.bool_(): pa.int8(), pa.null(): pa.int8(), TIME: pa.int64(), TEXT: pa.int32()}
_REMEMBERED, _REMEMBERED_BYTES = 1 << 16, 256  # how many values the writer can share an entry for, and how long each
_SPARE_ENTRIES, _SPARE_BYTES = 1 << 14, 1 << 20


def null_of(dtype: np.dtype[Any]) -> Any:
    return np.nan if dtype.kind == "f" else -1 << 8 * dtype.itemsize - 1


def is_null(numbers: Array) -> Array:
    found: Array = np.isnan(numbers) if numbers.dtype.kind == "f" else numbers == null_of(numbers.dtype)
    return found


class Room(NamedTuple):
    """Of a heap."""

    entries: int = 0
    bytes: int = 0

    def with_spare(self) -> "Room":
        return Room(min(self.entries * 3 // 2 + _SPARE_ENTRIES, 2**31 - 1), self.bytes * 3 // 2 + _SPARE_BYTES)

    @property
    def size(self) -> int:
        """In memory. A filter reads whole words of values, and so a little past the last."""
        return 8 * (2 + self.entries) + self.bytes + -self.bytes % 8 + 8 * kernels.WORD if self.entries else 0


class ColumnLayout(NamedTuple):
    type: str
    texts: Room
    lists: Room

    @property
    def element(self) -> np.dtype[Any]:
        scalar = scalar_of(TYPES[self.type])
        return np.dtype(str(_STORED.get(scalar, scalar)).replace("double", "f8").replace("float", "f4"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return _CODE if is_list(TYPES[self.type]) else self.element

    def room_for(self, values: pa.Array) -> tuple[Room, Room]:
        """What these would take at most in each heap."""
        elements, texts, lists = values.flatten() if is_list(values.type) else values, Room(), Room()
        if elements.type == TEXT:
            texts = Room(len(elements) + 1, pc.sum(pc.binary_length(elements), min_count=0).as_py())
        if is_list(values.type):
            lists = Room(len(values) + 1, len(elements) * self.element.itemsize)
        return texts, lists


class Heap:
    def __init__(self, room: Room, memory: Bytes) -> None:
        words = memory[: 8 * (2 + room.entries)].view(np.int64)
        self._room, self._shown, self.ends, self.bytes = room, words[:1], words[1:], memory[words.nbytes :]
        self._added = self.count
        self._remembered: dict[bytes, int] = {}

    @property
    def count(self) -> int:
        """Of the entries that readers may use."""
        return int(self._shown[0])

    def show(self) -> None:
        self._shown[0] = self._added

    def has(self, room: Room) -> bool:
        used = Room(self._added, int(self.ends[self._added]))
        return used.entries + room.entries <= self._room.entries and used.bytes + room.bytes <= self._room.bytes

    def add(self, values: pa.Array) -> Array:
        """The entry of each of these byte strings. Readers do not see new ones until `show`."""
        encoded = values.dictionary_encode()
        distinct, remembered = encoded.dictionary, self._remembered
        entries = np.full(len(distinct) + 1, null_of(_CODE), _CODE)
        may_repeat = len(values) < 1024 or len(distinct) < 0.95 * len(values)
        listed = distinct.to_pylist() if may_repeat else []
        entries[: len(listed)] = [remembered.get(value, -1) for value in listed]
        new = np.flatnonzero(entries[:-1] < 0)
        ends, content = spans_of(distinct.take(new))
        first, start = self._added, self.ends[self._added]
        self.bytes[start : start + len(content)], self.ends[first + 1 : first + 1 + len(new)] = content, start + ends
        entries[new], self._added = np.arange(first, first + len(new)), first + len(new)
        for position in new[: max(0, _REMEMBERED - len(remembered)) * may_repeat].tolist():
            if len(listed[position]) <= _REMEMBERED_BYTES:
                remembered[listed[position]] = int(entries[position])
        return entries.take(np.asarray(encoded.indices.fill_null(len(distinct)), np.int64))

    def entries(self, kind: pa.DataType) -> pa.Array:
        """All of them, without a copy."""
        return pa.Array.from_buffers(kind, self.count, [None, pa.py_buffer(self.ends), pa.py_buffer(self.bytes)])

    def as_keys(self) -> Keys:
        return Keys(self.ends[1 : self.count + 1], self.bytes)

    def take(self, numbers: Array, kind: pa.DataType) -> pa.Array:
        return self.entries(kind).take(pa.array(numbers, mask=is_null(numbers)))


class Column:
    def __init__(self, layout: ColumnLayout, values: Bytes, texts: Bytes, lists: Bytes) -> None:
        self.layout, self.type, self.element = layout, TYPES[layout.type], layout.element
        self.scalar, self.values = scalar_of(self.type), values.view(layout.dtype)
        self.kind = layout.type.removeprefix("list of ")  # Arrow's types are slow to compare
        self.texts = Heap(layout.texts, texts) if self.scalar == TEXT else None
        self.lists = Heap(layout.lists, lists) if is_list(self.type) else None
        self.descriptor = [address_of(values), kernels.DTYPES.index(self.element)]
        for heap in (self.texts, self.lists):
            self.descriptor += [address_of(heap.ends), address_of(heap.bytes)] if heap else [0, 0]

    def can_take(self, values: pa.Array) -> bool:
        heaps = zip((self.texts, self.lists), self.layout.room_for(values), strict=True)
        return values.type == self.type and all(heap.has(room) for heap, room in heaps if heap)

    def encode(self, values: pa.Array) -> Array:
        """The numbers for values that it `can_take`."""
        if self.lists is None:
            return self._encode_scalars(values)
        numbers = self._encode_scalars(values.flatten())
        lengths = np.asarray(pc.list_value_length(values).fill_null(0))
        offsets = np.concatenate([[0], lengths.cumsum() * numbers.itemsize])
        buffers = [values.is_valid().buffers()[1], pa.py_buffer(offsets), pa.py_buffer(numbers)]
        return self.lists.add(pa.Array.from_buffers(pa.large_binary(), len(values), buffers))

    def _encode_scalars(self, values: pa.Array) -> Array:
        if self.texts:
            return self.texts.add(values.view(pa.large_binary()))
        return np.asarray(values.cast(_STORED.get(self.scalar, self.scalar)).fill_null(null_of(self.element)))

    def write(self, rows: Any, numbers: Array) -> None:
        """Inside the sequence lock."""
        for heap in filter(None, (self.texts, self.lists)):
            heap.show()
        self.values[rows] = numbers

    def decode(self, numbers: Array) -> pa.Array:
        if self.lists is None:
            return self._decode_scalars(numbers)
        ends, content = spans_of(self.lists.take(numbers, pa.large_binary()))
        offsets = np.concatenate([[0], ends // self.element.itemsize])
        elements = self._decode_scalars(content.view(self.element))
        return pa.LargeListArray.from_arrays(offsets, elements, mask=pa.array(is_null(numbers)))

    def to_python(self, numbers: Array) -> list[Any]:
        if self.lists or self.kind not in ("int32", "int64"):
            return to_python(self.decode(numbers))
        listed, null = numbers.tolist(), null_of(self.element)
        return [None if number == null else number for number in listed] if null in listed else list(listed)

    def _decode_scalars(self, numbers: Array) -> pa.Array:
        if self.texts:
            return self.texts.take(numbers, TEXT)
        if self.scalar == pa.null():
            return pa.nulls(len(numbers))
        return pa.array(numbers != 0 if self.scalar == pa.bool_() else numbers, self.scalar, mask=is_null(numbers))
