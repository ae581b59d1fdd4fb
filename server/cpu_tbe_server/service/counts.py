"""Named rows of numbers that one worker writes and all can read. They are in memory, so no disk can fail them."""

import json
import struct
from collections.abc import Iterator
from typing import TypeAlias

from cpu_tbe.system.arrays import Bytes

Key: TypeAlias = tuple[str, ...]
Row: TypeAlias = "memoryview[float]"
COUNTS_BYTES = 16 << 20  # for some 70,000 histograms; only the pages in use take memory
_HEADER = struct.Struct("<II")  # of a row: the bytes of its key, as padded JSON, and how many doubles follow


class Counts:
    """The first word says where the rows end. A worker that replaces another counts on in the same rows."""

    def __init__(self, memory: Bytes) -> None:
        self._memory, self._end = memory.data, memory[:8].data.cast("q")
        self._rows = dict(self.rows())

    def rows(self) -> Iterator[tuple[Key, Row]]:
        at, end = 8, self._end[0]
        while at < end:
            key_bytes, width = _HEADER.unpack_from(self._memory, at)
            start = at + _HEADER.size + key_bytes
            key, at = json.loads(bytes(self._memory[start - key_bytes : start])), start + 8 * width
            yield tuple(key), self._memory[start:at].cast("d")

    def row(self, key: Key, width: int) -> Row:
        """Only for the event loop of the worker that these belong to. Without room, the row is not shared."""
        if key not in self._rows:
            text = json.dumps(key).encode()
            text += b" " * (-len(text) % 8)
            record = _HEADER.pack(len(text), width) + text + bytes(8 * width)
            start = max(8, self._end[0])
            if (end := start + len(record)) > len(self._memory):
                return memoryview(bytearray(8 * width)).cast("d")
            self._memory[start:end] = record
            self._end[0] = end  # last, so that a reader never sees half of a row
            self._rows[key] = self._memory[end - 8 * width : end].cast("d")
        return self._rows[key]
