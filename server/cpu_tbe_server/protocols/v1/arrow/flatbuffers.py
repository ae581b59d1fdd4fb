"""FlatBuffers, in which a stream's headers are written. Whatever points outside them raises struct.error."""

import struct
from collections.abc import Iterator


def number_at(code: str, data: memoryview, at: int) -> int:
    if at < 0:
        raise struct.error("an offset is negative")
    found: int = struct.unpack_from(code, data, at)[0]
    return found


class Table:
    """A field that is left out reads as 0, as None or as empty. `code` is one of the struct module's."""

    def __init__(self, data: memoryview, pointer: int = 0) -> None:
        self._data, self._at = data, pointer + number_at("<I", data, pointer)
        self._fields = self._at - number_at("<i", data, self._at)
        self._count = number_at("<H", data, self._fields) // 2 - 2

    def _place(self, field: int) -> int:
        offset = number_at("<H", self._data, self._fields + 4 + 2 * field) if field < self._count else 0
        return offset and self._at + offset

    def _items(self, field: int, item_bytes: int) -> range:
        if not (at := self._place(field)):
            return range(0)
        start = at + number_at("<I", self._data, at) + 4
        stop = start + item_bytes * number_at("<I", self._data, start - 4)
        if stop > len(self._data):
            raise struct.error("a list runs past its header")
        return range(start, stop, item_bytes)

    def number(self, field: int, code: str) -> int:
        return number_at(code, self._data, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "Table | None":
        return Table(self._data, at) if (at := self._place(field)) else None

    def tables(self, field: int) -> Iterator["Table"]:
        return (Table(self._data, at) for at in self._items(field, 4))

    def view(self, field: int, item_bytes: int = 1) -> memoryview:
        """Of a text, or of a list of numbers or structs."""
        items = self._items(field, item_bytes)
        return self._data[items.start : items.stop]
