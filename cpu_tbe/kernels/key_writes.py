"""Changing the keys of a keyed table's rows. One thread does this, inside the sequence lock, and it cannot fail.

Texts of one length are packed into a chain of pages. The last one moves into the place of one that is removed, so
there are no gaps to collect, and a page that empties can take texts of any length.
"""

from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import (
    address,
    copy_bytes,
    load_int64,
    load_uint8,
    prefetch,
    store_int64,
    store_release,
    store_uint8,
)
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.kernels.hash_map import (
    GAP,
    INDEX,
    MAP_COLUMNS,
    SIZE,
    SPAN_BITS,
    Index,
    KeyList,
    add,
    hash_of,
    holds,
    home,
    index_at,
    is_set,
    key_at,
    list_at,
    lowest_bit,
    probe,
    remove,
)
from cpu_tbe.system.arrays import Array, Bytes, Ints

# A keyed table's map has more columns, all addresses. HELD has a bit for each row. STAMPS is 0 without eviction.
# TAILS has a word for each length of text: where the last such text ends, or 0.
STATE, HELD, STAMPS, TAILS, KEY_MAP_COLUMNS = range(MAP_COLUMNS, MAP_COLUMNS + 5)
# The words of its state. No row from END on has held a key, and none below FIRST_FREE is free.
KEYS_HELD, END, CLOCK, FIRST_FREE, FREE_PAGE, TEXT_END = range(6)
TEXT_PAGE = 16384
_LINK = 8  # a page starts with the tail before it, or with the next free page


class _Map(NamedTuple):
    keys: KeyList
    state: int
    held: int
    stamps: int
    tails: int


@native(inline=True, borrows=True)
def _map_of(row: Ints) -> _Map:
    return _Map(list_at(address(row)), row[STATE], row[HELD], row[STAMPS], row[TAILS])


@native(inline=True)
def _get(table: _Map, word: int) -> int:
    return int(load_int64(table.state + 8 * word))


@native(inline=True)
def _set(table: _Map, word: int, value: int) -> None:
    store_int64(table.state + 8 * word, value)


@native(inline=True)
def _store_text(table: _Map, text: int, length: int) -> int:
    """Returns its span."""
    pages, start = table.keys.text, load_int64(table.tails + 8 * length)
    if not start or ((start - 1) & TEXT_PAGE - 1) + length >= TEXT_PAGE:
        if _get(table, FREE_PAGE):
            page = _get(table, FREE_PAGE) - 1
            _set(table, FREE_PAGE, load_int64(pages + page))
        else:
            page = _get(table, TEXT_END)
            _set(table, TEXT_END, page + TEXT_PAGE)
        store_int64(pages + page, start)
        start = page + _LINK
    if 8 <= length <= 32:  # four words, which may overlap, take a fraction of the time of a call
        inner = min(8, length - 8)
        for at in (0, inner, length - 8 - inner, length - 8):
            store_int64(pages + start + at, load_int64(text + at))
    else:
        copy_bytes(pages + start, text, length)
    store_int64(table.tails + 8 * length, start + length)
    return int(start << SPAN_BITS | length)


@native()
def _free_text(table: _Map, index: Index, text: int, length: int) -> None:
    pages, last = table.keys.text, load_int64(table.tails + 8 * length) - length
    if pages + last != text:
        row = probe(table.keys, index, hash_of(index, pages + last, length), pages + last, length, True)
        copy_bytes(text, pages + last, length)
        store_int64(table.keys.words + 8 * row, text - pages << SPAN_BITS | length)
    if last & TEXT_PAGE - 1 == _LINK:
        page, last = last - _LINK, load_int64(pages + last - _LINK)
        store_int64(pages + page, _get(table, FREE_PAGE))
        _set(table, FREE_PAGE, page + 1)
    store_int64(table.tails + 8 * length, last)


@native(inline=True)
def _flip(table: _Map, row: int, keys_gained: int) -> None:
    store_uint8(table.held + (row >> 3), load_uint8(table.held + (row >> 3)) ^ 1 << (row & 7))
    _set(table, KEYS_HELD, _get(table, KEYS_HELD) + keys_gained)


@native(inline=True)
def _put(table: _Map, row: int, key: int, length: int) -> None:
    store_int64(table.keys.words + 8 * row, key if length < 0 else _store_text(table, key, length))
    _flip(table, row, 1)
    _set(table, END, max(_get(table, END), row + 1))


@native(inline=True)
def _stamp(table: _Map, row: int, stamp: int) -> None:
    if table.stamps:
        store_int64(table.stamps + 8 * row, stamp)
    _set(table, CLOCK, max(_get(table, CLOCK), stamp))


@native()
def _drop(table: _Map, index: Index, row: int) -> None:
    key, length = key_at(table.keys, row)
    remove(index, hash_of(index, key, length), row)
    if length >= 0:
        _free_text(table, index, key, length)
    _flip(table, row, -1)


@native(inline=True)
def _prefetch_old_key(table: _Map, index: Index, row: int, step: int) -> None:
    """Its word, then its text, then its bucket."""
    if step == 0:
        prefetch(table.keys.words + 8 * row)
        prefetch(table.stamps + 8 * row if table.stamps else table.state)
    elif is_set(table.held, row):
        key, length = key_at(table.keys, row)
        if step == 2:
            prefetch(home(index, hash_of(index, key, length)))
        elif length >= 0:
            prefetch(key)


@native(readonly("int64"), numba.int64, *[readonly("int64")] * 4)
def write_keys(map_row: Ints, size: int, key_list: Ints, rows: Ints, stamps: Ints, freed: Ints) -> None:
    """Switch to the index of that size, take their keys from the `freed` rows, and give `rows` theirs.

    Doing it twice changes nothing more. The caller vouches for the rows and for the lengths of the keys.
    """
    store_release(map_row[INDEX] + 8 * SIZE, size)
    table, index, keys = _map_of(map_row), index_at(address(map_row)), list_at(address(key_list))
    for at in range(-3 * GAP, len(freed)):
        for step in range(3):
            if 0 <= at + (3 - step) * GAP < len(freed):
                _prefetch_old_key(table, index, freed[at + (3 - step) * GAP], step)
        if at >= 0 and is_set(table.held, freed[at]):
            _drop(table, index, freed[at])
            _stamp(table, freed[at], 0)
            _set(table, FIRST_FREE, min(_get(table, FIRST_FREE), freed[at]))
    for at in range(-3 * GAP, len(rows)):
        for step in range(3):
            if 0 <= at + (3 - step) * GAP < len(rows):
                _prefetch_old_key(table, index, rows[at + (3 - step) * GAP], step)
        if 0 <= at + GAP < len(rows):
            key, length = key_at(keys, at + GAP)
            prefetch(home(index, hash_of(index, key, length)))
        if at < 0:
            continue
        row, (key, length) = rows[at], key_at(keys, at)
        if is_set(table.held, row) and not holds(table.keys, row, key, length):
            _drop(table, index, row)
        if not is_set(table.held, row):
            _put(table, row, key, length)
            add(index, hash_of(index, key, length), row)
        _stamp(table, row, stamps[at])


@native(readonly("int64"), readonly("int64"), readonly("uint32"), numba.int64)
def fill(map_row: Ints, key_list: Ints, ranks: Array, longest: int) -> int:
    """Give an empty map's rows that have a rank the next key each, without indexing them. There must be enough keys.

    Stops at a text that is empty or longer than `longest`, and returns its position, or -1.
    """
    table, keys, at = _map_of(map_row), list_at(address(key_list)), 0
    for row in range(len(ranks)):
        if ranks[row]:
            key, length = key_at(keys, at)
            if length == 0 or length > longest:
                return at
            _put(table, row, key, length)
            _stamp(table, row, int(np.int64(ranks[row])))
            at += 1
    return -1


@native(readonly("int64"), readonly("int64"), writable("int64"))
def free_rows(map_row: Ints, reserved: Ints, found: Ints) -> None:
    """The lowest rows that hold no key and are not among the ascending `reserved`. There must be enough."""
    table, count = _map_of(map_row), 0
    word = _get(table, FIRST_FREE) >> 6
    while count < len(found):
        free = ~load_int64(table.held + 8 * word)
        while free and count < len(found):
            found[count], free = 64 * word + lowest_bit(free), free & free - 1
            at = np.searchsorted(reserved, found[count]) if len(reserved) and found[count] <= reserved[-1] else -1
            count += int(at < 0 or reserved[at] != found[count])
        word += 1
    if count:
        _set(table, FIRST_FREE, found[0])


@native(readonly("int64"), readonly("int64"))
def gather_texts(map_row: Ints, rows: Ints) -> tuple[Ints, Bytes]:
    """The ends and the text of these rows' keys. If a write overlaps the call, they are wrong but in bounds."""
    keys, ends, end = list_at(address(map_row)), np.empty(len(rows), np.int64), 0
    for at in range(len(rows)):
        end += key_at(keys, rows[at])[1]
        ends[at] = end
    text, start = np.zeros(end, np.uint8), 0
    for at in range(len(rows)):
        if at + GAP < len(rows):
            prefetch(key_at(keys, rows[at + GAP])[0])
        key, length = key_at(keys, rows[at])
        copy_bytes(address(text) + start, key, min(length, ends[at] - start))
        start = ends[at]
    return ends, text
