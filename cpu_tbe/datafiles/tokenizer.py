"""Splitting delimited text into records and fields.

Arrow's CSV reader gives no line numbers, and lets a stray quote swallow the rows after it.
"""

from dataclasses import dataclass

import numba
import numpy as np
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from cpu_tbe.codegen.intrinsics import address, copy_bytes, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.system.arrays import Array, Bytes, Ints

_LF, _CR, _SPACE, _TAB, _QUOTE, _BACKSLASH = b'\n\r \t"\\'
_ONES, _HIGH_BITS = 0x0101010101010101, -0x7F7F7F7F7F7F7F80
_SHORT = 16  # a field up to this long is copied whole, without a call

# A record, as one int64 row. LINE counts from 0 within the text.
START, STOP, LINE, FIELDS, STATUS = range(5)
(
    DATA,
    BLANK,  # nothing but spaces, or the header again
    EMPTY,  # separators with nothing between them
    OPEN_QUOTE,
    QUOTED_ROWS,  # a quoted field that holds what look like whole rows
    EXTRA_VALUE,  # a value in a field that must be empty
    FIRST_ONLY,  # only the first of several fields holds anything
) = range(7)
UNWANTED, UNNAMED = -1, -2  # in place of a field's slot
_PLAIN, _QUOTED, _BROKEN, _UNFINISHED = range(4)
NO_QUOTES, DOUBLED_QUOTES, ESCAPED_QUOTES = range(3)  # whether fields are quoted, and how they hold a quote


@dataclass(frozen=True)
class Dialect:
    separator: int
    quoting: int = DOUBLED_QUOTES
    flag_quoted_rows: bool = False


@native(inline=True)
def _equal_bytes(word: int, byte: int) -> int:
    """The lowest set bit marks the first byte of `word` that equals `byte`."""
    other = np.uint64(word ^ byte * _ONES)
    return int(np.int64((other - np.uint64(_ONES)) & ~other) & _HIGH_BITS)


@native(inline=True)
def _field_end(at: int, end: int, separator: int) -> int:
    while at + 8 <= end:
        word = load_int64(at)
        found = _equal_bytes(word, separator) | _equal_bytes(word, _LF) | _equal_bytes(word, _CR)
        if found:
            return at + int(trailing_zeros(found) >> 3)
        at += 8
    while at < end and load_uint8(at) != separator and load_uint8(at) != _LF and load_uint8(at) != _CR:
        at += 1
    return at


@native(inline=True)
def _after_spaces(at: int, end: int, separator: int) -> int:
    while at < end and load_uint8(at) == _SPACE and separator != _SPACE:
        at += 1
    return at


@native(inline=True)
def _is_escape(at: int, end: int, quoting: int) -> bool:
    """Whether the byte at `at`, inside quotes, only says that the next is part of the value."""
    if load_uint8(at) == _QUOTE:
        return at + 1 < end and load_uint8(at + 1) == _QUOTE
    is_backslash = quoting == ESCAPED_QUOTES and load_uint8(at) == _BACKSLASH
    return is_backslash and at + 1 < end and load_uint8(at + 1) in (_QUOTE, _BACKSLASH)


@native()
def _quoted_field(at: int, plain_end: int, end: int, separator: int, quoting: int) -> tuple[int, int, int, int]:
    """(kind, start, stop, terminator) of a field that may open with a quote."""
    opening = _after_spaces(at, end, separator)
    if opening == end or load_uint8(opening) != _QUOTE:
        return _PLAIN, at, plain_end, plain_end
    closing = opening + 1
    while closing < end:
        if _is_escape(closing, end, quoting):
            closing += 2
        elif load_uint8(closing) != _QUOTE:
            closing += 1
        else:
            after = _after_spaces(closing + 1, end, separator)
            if _field_end(after, end, separator) == after:
                return _QUOTED, opening + 1, closing, after
            # In `"Weird Al" Yankovic` the quotes are part of the value.
            return _PLAIN if closing < plain_end else _BROKEN, at, plain_end, plain_end
    return _UNFINISHED, at, plain_end, plain_end


@native(inline=True)
def _field(at: int, end: int, separator: int, quoting: int) -> tuple[int, int, int, int]:
    stop = _field_end(at, end, separator)
    if quoting and at < end and load_uint8(at) | 2 == _QUOTE:  # a quote or a space
        return _quoted_field(at, stop, end, separator, quoting)
    return _PLAIN, at, stop, stop


@native(inline=True)
def _next_line(at: int, end: int) -> int:
    """Just past the line ending at `at`."""
    both = at + 1 < end and load_uint8(at) == _CR and load_uint8(at + 1) == _LF
    return min(at + 1 + int(both), end)


@native()
def _line_ends(start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop - 1):
        count += (load_uint8(at) == _LF) | ((load_uint8(at) == _CR) & (load_uint8(at + 1) != _LF))
    return count + int(stop > start and load_uint8(stop - 1) in (_LF, _CR))


@native(readonly("uint8"))
def _count_lines(data: Bytes) -> int:
    count = 0  # as `_line_ends`, but twice as fast over an array
    for at in range(len(data) - 1):
        count += (data[at] == _LF) | ((data[at] == _CR) & (data[at + 1] != _LF))
    return count + int(len(data) > 0 and data[-1] in (_LF, _CR))


def count_lines(text: bytes) -> int:
    """How many line endings there are: LF, CRLF or CR."""
    return _count_lines(np.frombuffer(text, np.uint8))


@native(readonly("uint8"), numba.int64, numba.int64)
def _last_record_end(data: Bytes, separator: int, quoting: int) -> int:
    base = at = whole = address(data)
    end = base + len(data)
    while at < end:
        kind, _, _, at = _field(at, end, separator, quoting)
        if kind == _UNFINISHED or at == end:
            break
        if load_uint8(at) == separator:
            at += 1
        else:
            at = whole = _next_line(at, end)
    return int(whole - base)


def whole_records(text: bytes, dialect: Dialect | None) -> int:
    """The length of the records that are complete whatever follows. Without a dialect, each line is one."""
    end = len(text) - text.endswith(b"\r")  # an LF may follow
    if dialect and dialect.quoting and b'"' in text:
        return _last_record_end(np.frombuffer(text, np.uint8, end), dialect.separator, dialect.quoting)
    feed = text.rfind(b"\n", 0, end)
    return max(feed, text.rfind(b"\r", feed + 1, end)) + 1


@native(inline=True)
def _holds_nothing(at: int, stop: int, separator: int, quote: int) -> bool:
    while at < stop and load_uint8(at) in (separator, _SPACE, _TAB, quote):
        at += 1
    return at == stop


@native(inline=True, borrows=True)
def _is_header(at: int, stop: int, header: Bytes) -> bool:
    at += 3 * int(stop - at > 3 and load_uint8(at) == 0xEF and load_uint8(at + 1) == 0xBB)  # a byte order mark
    same = 0
    while stop - at == len(header) and same < len(header) and load_uint8(at + same) == header[same]:
        same += 1
    return 0 < same == len(header)


@native()
def _count_byte(start: int, stop: int, byte: int) -> int:
    count = 0
    for at in range(start, stop):
        count += load_uint8(at) == byte
    return count


@native(readonly("uint8"), numba.int64, numba.int64, numba.boolean, readonly("int64"), readonly("uint8"), numba.int64)
def _split(
    data: Bytes, separator: int, quoting: int, flag_quoted_rows: bool, slots: Ints, header: Bytes, most: int
) -> tuple[Ints, Array]:
    """Records, and the span of each field that has a slot. A quoted field's start is stored inverted."""
    records = np.empty((most, 5), np.int64)
    spans = np.empty((slots.max() + 1 if len(slots) and slots.max() >= 0 else 0, most, 2), np.int32)
    base = at = address(data)
    end, count, line = base + len(data), 0, 0
    while at < end and count < most:
        first, first_end, fields, status, inner_lines = at, at, 0, DATA, 0
        while True:
            kind, start, stop, at = _field(at, end, separator, quoting)
            slot = slots[fields] if fields < len(slots) else UNWANTED
            if slot >= 0:
                spans[slot, count, 0] = ~(start - base) if kind == _QUOTED else start - base
                spans[slot, count, 1] = stop - base
            elif slot == UNNAMED and not _holds_nothing(start, stop, _SPACE, _SPACE):
                status = EXTRA_VALUE
            if kind == _QUOTED:
                breaks = _line_ends(start, stop)
                inner_lines += breaks
                if flag_quoted_rows and breaks and _count_byte(start, stop, separator) >= len(slots) - 1:
                    status = QUOTED_ROWS
            elif kind != _PLAIN:
                status = OPEN_QUOTE
            first_end, fields = first_end if fields else at, fields + 1
            if at == end or load_uint8(at) != separator:
                break
            at += 1
        for absent in range(fields, len(slots)):
            if slots[absent] >= 0:
                spans[slots[absent], count, 0] = spans[slots[absent], count, 1] = 0
        if status == DATA and _holds_nothing(first, at, separator, _QUOTE if fields > 1 else _SPACE):
            status = EMPTY if fields > 1 else BLANK
        elif _is_header(first, at, header):
            status = BLANK
        elif status == DATA and 0 < fields - 1 == at - first_end:
            status = FIRST_ONLY
        records[count, START], records[count, STOP], records[count, LINE] = first - base, at - base, line
        records[count, FIELDS], records[count, STATUS] = fields, status
        at, count, line = _next_line(at, end), count + 1, line + inner_lines + 1
    return records[:count], spans


@native(readonly("uint8"), readonly("int32", 3), readonly("int64"), numba.int64)
def _gather(data: Bytes, spans: Array, chosen: Ints, quoting: int) -> tuple[Array, Bytes]:
    """The chosen records' fields as Arrow keeps text: each slot's offsets into one buffer."""
    offsets, text = np.empty((len(spans), len(chosen) + 1), np.int32), np.empty(len(data) + _SHORT, np.uint8)
    source, target, size = address(data), address(text), 0
    for slot in range(len(spans)):
        offsets[slot, 0] = size
        for row in range(len(chosen)):
            start, stop = spans[slot, chosen[row], 0], spans[slot, chosen[row], 1]
            if start < 0:
                at = ~np.int64(start)
                while at < stop:
                    at += int(_is_escape(source + at, source + stop, quoting))
                    text[size] = data[at]
                    at, size = at + 1, size + 1
            else:
                if stop - start <= _SHORT and start + _SHORT <= len(data):
                    copy_bytes(target + size, source + start, _SHORT)
                else:
                    copy_bytes(target + size, source + start, stop - start)
                size += stop - start
            offsets[slot, row + 1] = size
    return offsets, text[:size]


class Records:
    """A text's records. `slots` says, for each position in a record, which column its field goes to."""

    def __init__(self, text: bytes, dialect: Dialect, slots: Ints, header: bytes = b"", most: int | None = None):
        self._text, self._data, self._quoting = text, np.frombuffer(text, np.uint8), dialect.quoting
        settings = dialect.separator, dialect.quoting, dialect.flag_quoted_rows, slots, np.frombuffer(header, np.uint8)
        self.table, self._spans = _split(self._data, *settings, most or count_lines(text) + 1)

    def columns(self, chosen: Ints) -> list[pa.Array]:
        """The chosen records' text for each slot. It is not checked to be UTF-8."""
        offsets, text = _gather(self._data, self._spans, chosen, self._quoting)
        buffer, kind = pa.py_buffer(text), pa.string()
        return [pa.Array.from_buffers(kind, len(chosen), [None, pa.py_buffer(ends), buffer]) for ends in offsets]

    def raw(self, record: int) -> bytes:
        return self._text[self.table[record, START] : self.table[record, STOP]]


def fields_of(record: bytes, dialect: Dialect) -> list[str]:
    """One record's fields, for looking at a header."""
    data, slots = np.frombuffer(record, np.uint8), np.arange(record.count(dialect.separator) + 1)
    table, spans = _split(data, dialect.separator, dialect.quoting, False, slots, data[:0], 1)
    offsets, text = _gather(data, spans, np.arange(len(table)), dialect.quoting)
    content, count = text.tobytes(), table[0, FIELDS] if len(table) else 0
    return [content[start:stop].decode(errors="replace") for start, stop in offsets[:count].tolist()]
