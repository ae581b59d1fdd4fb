"""The columns of a JSON request as cells, in one native pass that makes no Python object for a value.

It reads only the usual: `inputs` with lists of one length, or `instances` whose rows all have the same keys in the
same order; and in those, plain values and flat lists of them. It gives up on anything else, such as an escape in a
text, and on all that is not valid JSON.
"""

import re

import msgspec
import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, copy_bytes, float_bits_64, load_int32, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.inputs.cells import (
    BOOLEAN,
    FLOAT,
    FLOAT_PRECISION,
    INTEGER,
    NULL,
    TAG_BITS,
    TEXT,
    UNSIGNED,
    CellColumns,
    Cells,
)
from cpu_tbe.inputs.text import parse_integer, parse_number, times_power_of_ten
from cpu_tbe.system.arrays import UINT8, Bytes, Ints
from cpu_tbe_server.protocols.json_codec import is_utf8, join_bytes
from cpu_tbe_server.service.request import Body

DEPTH = 4  # the deepest that it reads, with the request's own braces
_FIELD = re.compile(rb'"in(?:(stances)|puts)"[ \t\r\n]*:')
_FIELD_WITHIN = 1 << 16
_SLACK = bytes(8)  # ends every scan, and lets it read whole words
_GIVE_UP = 0  # as an address
_QUOTE, _BACKSLASH, _COMMA, _COLON, _OPEN_LIST, _CLOSE_LIST, _OPEN, _CLOSE = b'"\\,:[]{}'
_SPACE, _TAB, _RETURN, _NEWLINE, _ZERO, _MINUS, _PLUS, _POINT, _LOWER_E, _UPPER_E = b" \t\r\n0-+.eE"
_NULL, _TRUE, _ALSE = (int.from_bytes(word, "little") for word in (b"null", b"true", b"alse"))
_LOWER_F = ord("f")
_ONES = 0x0101010101010101
_DOUBLE = FLOAT | FLOAT_PRECISION[64] << TAG_BITS
_EXACT = 10**18  # `parse_number` keeps a significand below this
_TINY, _HUGE = 1e-200, 1e200  # and is exact between these
_decode_names = msgspec.json.Decoder(tuple[str, ...]).decode


@native(inline=True)
def _skip_spaces(at: int) -> int:
    while load_uint8(at) <= _SPACE and load_uint8(at) in (_SPACE, _NEWLINE, _TAB, _RETURN):
        at += 1
    return at


@native(inline=True)
def _text_end(at: int) -> int:
    """Of a text that starts at `at`, after its quote. Whether it is UTF-8 is left to the caller."""
    while True:
        word = load_int64(at)
        quotes, slashes = word ^ _QUOTE * _ONES, word ^ _BACKSLASH * _ONES
        if (quotes - _ONES & ~quotes | slashes - _ONES & ~slashes | word - _SPACE * _ONES & ~word) >> 7 & _ONES:
            break
        at += 8
    while load_uint8(at) >= _SPACE and load_uint8(at) != _QUOTE and load_uint8(at) != _BACKSLASH:
        at += 1
    return at if load_uint8(at) == _QUOTE else _GIVE_UP


@native(inline=True)
def _digits(at: int, value: int) -> tuple[int, int]:
    """Where they end, and the value with them appended; or _EXACT, if it would reach that."""
    while 0 <= load_uint8(at) - _ZERO <= 9:
        at, value = at + 1, value * 10 + load_uint8(at) - _ZERO if value < _EXACT // 10 else _EXACT
    return at, value


@native()
def _long_number(start: int, at: int, significand: int, is_whole: bool) -> tuple[int, int, int]:
    """One with an exponent, which would be at `at`, or with more digits than the usual."""
    if load_uint8(at) in (_LOWER_E, _UPPER_E):
        first = at + 1 + int(load_uint8(at + 1) in (_MINUS, _PLUS))
        at, _ = _digits(first, 0)
        value = parse_number(start, at - start)
        is_exact = at > first and significand < _EXACT and _TINY < abs(value) < _HUGE
        return _DOUBLE, float_bits_64(value), at if is_exact else _GIVE_UP
    valid, negative, magnitude = parse_integer(start, at - start)
    whole = int(np.int64(magnitude))
    if not (is_whole and valid) or (negative and whole < 0):
        return NULL, 0, _GIVE_UP
    return INTEGER if whole >= 0 else UNSIGNED, -whole if negative else whole, at


@native(inline=True)
def _scalar(start: int) -> tuple[int, int, int]:
    """(head, payload, where it ends)."""
    byte = load_uint8(start)
    if byte == _QUOTE:
        end = _text_end(start + 1)
        return TEXT | end - start - 1 << TAG_BITS, start + 1, end + 1 if end else _GIVE_UP
    first = start + int(byte == _MINUS)
    at, significand = _digits(first, 0)
    if at == first:
        if load_int32(start) in (_NULL, _TRUE):
            return NULL if load_int32(start) == _NULL else BOOLEAN, int(load_int32(start) == _TRUE), start + 4
        return BOOLEAN, 0, start + 5 if byte == _LOWER_F and load_int32(start + 1) == _ALSE else _GIVE_UP
    if load_uint8(first) == _ZERO and at > first + 1:
        return NULL, 0, _GIVE_UP
    places = 0
    if load_uint8(at) == _POINT:
        point = at
        at, significand = _digits(point + 1, significand)
        places = at - point - 1
        if not 0 < places < 100:
            return NULL, 0, _GIVE_UP
    if significand == _EXACT or load_uint8(at) in (_LOWER_E, _UPPER_E):
        return _long_number(start, at, significand, not places)
    if not places:
        return INTEGER, -significand if byte == _MINUS else significand, at
    value = times_power_of_ten(significand, -places)
    return _DOUBLE, float_bits_64(-value if byte == _MINUS else value), at


@native(inline=True, borrows=True)
def _slot(at: int, cells: Ints, count: int) -> tuple[int, int]:
    """Append a value, or a list's. Returns where the next token starts, and the new number of cells."""
    is_list = load_uint8(at) == _OPEN_LIST
    if is_list:
        at = _skip_spaces(at + 1)
        if load_uint8(at) == _CLOSE_LIST:
            return _skip_spaces(at + 1), count
    while count < len(cells):
        cells[np.uint64(count), 0], cells[np.uint64(count), 1], at = _scalar(at)
        if not at:
            break
        at, count = _skip_spaces(at), count + 1
        if not is_list:
            return at, count
        if load_uint8(at) == _CLOSE_LIST:
            return _skip_spaces(at + 1), count
        if load_uint8(at) != _COMMA:
            break
        at = _skip_spaces(at + 1)
    return _GIVE_UP, count


@native(inline=True)
def _after(at: int, byte: int) -> int:
    """Where the token after this one starts."""
    return _skip_spaces(at + 1) if at and load_uint8(at) == byte else _GIVE_UP


@native(inline=True, borrows=True)
def _new_key(at: int, keys: Ints, number: int) -> int:
    """Note where the key is, and its length with its quotes. Returns where its value starts."""
    end = _text_end(at + 1) if at and number < len(keys) and load_uint8(at) == _QUOTE else _GIVE_UP
    if not end:
        return _GIVE_UP
    keys[number, 0], keys[number, 1] = at, end + 1 - at
    return _after(_skip_spaces(end + 1), _COLON)


@native(inline=True)
def _same_key(at: int, key: int, length: int) -> int:
    """A key has no zero byte, so this stops at the slack."""
    while length > 8 and load_int64(at) == load_int64(key):
        at, key, length = at + 8, key + 8, length - 8
    if length > 8 or (load_int64(at) ^ load_int64(key)) << 64 - 8 * length:
        return _GIVE_UP
    return _after(_skip_spaces(at + length), _COLON)


@native(borrows=True)
def _rows(at: int, keys: Ints, cells: Ints, bounds: Ints) -> tuple[int, int, int]:
    """(where they end, columns, rows)."""
    columns = rows = slots = count = 0
    opening = _OPEN_LIST
    while at and (not rows or load_uint8(at) != _CLOSE_LIST):
        at, opening, column = _after(at, opening), _COMMA, 0
        while at and (not column or load_uint8(at) != _CLOSE):
            at = _after(at, _COMMA if column else _OPEN)
            if not rows:
                at = _new_key(at, keys, column)
            elif at:
                at = _same_key(at, keys[column, 0], keys[column, 1]) if column < columns else _GIVE_UP
            if not at or slots + 1 == len(bounds):
                return _GIVE_UP, 0, 0
            at, count = _slot(at, cells, count)
            column, slots = column + 1, slots + 1
            bounds[np.uint64(slots)] = count
        at = _after(at, _CLOSE) if not rows or column == columns else _GIVE_UP
        columns, rows = column, rows + 1
    return at + 1 if at else _GIVE_UP, columns, rows


@native(borrows=True)
def _columns(at: int, keys: Ints, cells: Ints, bounds: Ints) -> tuple[int, int, int]:
    """(where they end, columns, rows)."""
    columns = rows = slots = count = 0
    while at and (not columns or load_uint8(at) != _CLOSE):
        at, row = _new_key(_after(at, _COMMA if columns else _OPEN), keys, columns), 0
        while at and (not row or load_uint8(at) != _CLOSE_LIST):
            at = _after(at, _COMMA if row else _OPEN_LIST)
            if not at or slots + 1 == len(bounds):
                return _GIVE_UP, 0, 0
            at, count = _slot(at, cells, count)
            row, slots = row + 1, slots + 1
            bounds[np.uint64(slots)] = count
        at = _after(at, _CLOSE_LIST) if not columns or row == rows else _GIVE_UP
        columns, rows = columns + 1, row
    return at + 1 if at else _GIVE_UP, columns, rows


@native(readonly("uint8"), numba.int64, numba.boolean, numba.int64, numba.int64)
def read_cells(
    text: Bytes, start: int, by_row: bool, max_columns: int, max_values: int
) -> tuple[Ints, Ints, Bytes, int, int]:
    """(cells, bounds, the columns' names as JSON, rows, where they end or 0). `text` ends with the slack."""
    room = min(len(text) // 2, max_values) + 1  # a value and its comma take two bytes
    # In one piece, as malloc hands memory back to the system once twice its largest piece is free.
    keys, memory = np.empty((max_columns, 2), np.int64), np.empty(3 * room + 1, np.int64)
    cells, bounds = memory[: 2 * room].reshape(room, 2), memory[2 * room :]
    at, bounds[0] = _skip_spaces(address(text) + start), 0
    end, columns, rows = _rows(at, keys, cells, bounds) if by_row else _columns(at, keys, cells, bounds)
    if not end:
        return cells[:0], bounds[:0], np.empty(0, np.uint8), 0, 0
    names, size = np.empty(keys[:columns, 1].sum() + columns + 1, np.uint8), 0
    for column in range(columns):
        names[size] = _COMMA if column else _OPEN_LIST
        copy_bytes(address(names) + size + 1, keys[column, 0], keys[column, 1])
        size += 1 + keys[column, 1]
    names[size] = _CLOSE_LIST
    return cells[: bounds[columns * rows]], bounds[: columns * rows + 1], names, rows, end - address(text)


def read_json_columns(body: Body, max_columns: int, max_values: int) -> tuple[CellColumns, int, int] | None:
    """With where they start and stop. The caller checks the rest of the body, and that these are its field's value."""
    if not (field := _FIELD.search(body, 0, _FIELD_WITHIN)):
        return None
    text, by_row = join_bytes([body, _SLACK]), field[1] is not None
    cells, bounds, listed, rows, stop = read_cells(
        np.frombuffer(text, UINT8), field.end(), by_row, max_columns, max_values
    )
    if not stop:
        return None
    if not (text.isascii() or is_utf8(text)):
        return None
    names = _decode_names(listed.data)
    if len(set(names)) < len(names):
        return None
    return CellColumns(Cells(cells, bounds, text), names, rows, by_row), field.end(), stop
