"""From a caller's ids to row addresses: the one place where ids are checked, and pruning and keys applied.

Kernels read only the addresses written here, so not even a caller that changes its ids mid-call can
steer one outside a table.
"""

from functools import partial

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.intrinsics import address, copy_bytes, load_int32, load_int64, load_integer, operation
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Type, Value
from cpu_tbe.kernels.hash_map import ABSENT, FORM, INTEGERS, WORDS, find_integers
from cpu_tbe.system.arrays import Ints

# A table, as the columns of one int64 row. KEYS is the address of its key map or 0, and FALLBACK a row or ABSENT.
DATA, ROW_BYTES, STORED_ROWS, ID_LIMIT, MAP_KIND, MAP, ZERO_ROW, KEYS, FALLBACK, TABLE_COLUMNS = range(10)
NO_MAP, ARRAY_MAP, HASH_MAP, ADDRESSES = range(4)  # ADDRESSES: a row store has already resolved the ids

# Two counts share one number: of bad ids, and above that, of unknown keys that read a fallback row.
BAD_IDS, UNKNOWN_KEY = (1 << 32) - 1, 1 << 32
PADDING = -1
PRUNED = ABSENT
MAX_STORED_ROWS = 2**32 - 1  # so that row * row bytes is one 32-bit multiply in a vector


@native(inline=True)
def _stored_row(kind: int, map_address: int, key: int, entry: int) -> int:
    """The stored row of an id that is in range, or PRUNED. A hash map's `entry` for it has already been found."""
    if kind == HASH_MAP:  # an entry is an id and its row
        return PRUNED if entry == ABSENT else int(load_int64(load_int64(map_address + 8 * WORDS) + 16 * entry + 8))
    return key if kind == NO_MAP else int(load_int32(map_address + 4 * key))


def _emit_addresses(
    element: Type, e: Emitter, ids: Value, rows: Value, count: Value, data: Value, size: Value
) -> Value:
    """Store data + id * size for `count` ids, a multiple of _BLOCK, and return the highest id, read as unsigned."""
    b, wide = e.ir, ir.VectorType(I64, _BLOCK)
    highest = e.variable(ir.Constant(ir.VectorType(element, _BLOCK), None))
    low_half = ir.Constant(wide, [MAX_STORED_ROWS] * _BLOCK)  # lets LLVM use its 32-bit multiply
    with e.loop(0, count, _BLOCK) as at:
        keys = e.load(e.offset(ids, at, element.width // 8), element, _BLOCK)
        b.store(b.select(b.icmp_unsigned(">", keys, b.load(highest)), keys, b.load(highest)), highest)
        offsets = b.mul(b.and_(b.zext(keys, wide), low_half), b.and_(e.splat(size, _BLOCK), low_half))
        e.store(e.offset(rows, at, 8), b.add(offsets, e.splat(data, _BLOCK)))
    return b.sext(e.call(f"llvm.vector.reduce.umax.v{_BLOCK}{element}", element, [b.load(highest)]), I64)


_BLOCK = 8
_addresses_32, _addresses_64 = (
    operation(numba.int64(*[numba.int64] * 5), partial(_emit_addresses, element)) for element in (I32, I64)
)


@native(inline=True, borrows=True)
def _resolve_each(table: Ints, ids: int, id_bytes: int, rows: Ints) -> int:
    data, size, limit, zero_row = table[DATA], np.uint32(table[ROW_BYTES]), table[ID_LIMIT], table[ZERO_ROW]
    bad = 0
    if table[MAP_KIND] == NO_MAP:  # branch-free, so that it vectorises
        for at in range(len(rows)):
            key = load_integer(ids, id_bytes, at)
            rows[at] = data + np.int64(np.uint64(np.uint32(key)) * size) if (key >= 0) & (key < limit) else zero_row
            bad += int((key < PADDING) | (key >= limit))
        return bad
    kind, map_address, stored = table[MAP_KIND], table[MAP], table[STORED_ROWS]
    if kind == HASH_MAP:
        find_integers(map_address, ids, id_bytes, rows)
    for at in range(len(rows)):
        key = load_integer(ids, id_bytes, at)
        row = _stored_row(kind, map_address, key, rows[at]) if 0 <= key < limit else PRUNED
        rows[at] = data + row * np.int64(size) if 0 <= row < stored else zero_row
        bad += int(key < PADDING or key >= limit)
    return bad


@native(borrows=True)
def _resolve_keys(table: Ints, ids: int, id_bytes: int, rows: Ints) -> int:
    data, size, fallback, zero_row, missed = table[DATA], table[ROW_BYTES], table[FALLBACK], table[ZERO_ROW], 0
    if load_int64(table[KEYS] + 8 * FORM) == INTEGERS:
        find_integers(table[KEYS], ids, id_bytes, rows)
    else:  # no integer names a text
        rows[:], fallback = ABSENT, ABSENT
    instead = zero_row if fallback == ABSENT else data + fallback * size
    for at in range(len(rows)):
        missed += rows[at] == ABSENT
        rows[at] = instead if rows[at] == ABSENT else data + np.int64(np.uint64(np.uint32(rows[at])) * np.uint32(size))
    return missed if fallback == ABSENT else missed * UNKNOWN_KEY


@native(inline=True, borrows=True)
def resolve(table: Ints, ids: int, id_bytes: int, rows: Ints, by_key: bool) -> int:
    """Fill `rows` from the ids at address `ids` and count the bad ones. Those, like padding, get the zero row.

    With `by_key`, the ids of a keyed table are its keys, and the caller must be inside the sequence lock.
    """
    if table[MAP_KIND] == ADDRESSES:
        copy_bytes(address(rows), ids, 8 * len(rows))
        return 0
    if by_key and table[KEYS]:
        return _resolve_keys(table, ids, id_bytes, rows)
    done = len(rows) & -_BLOCK if table[MAP_KIND] == NO_MAP else 0
    if done:  # assume the usual case, no padding and no bad id, and start again if that was wrong
        arguments = ids, address(rows), done, table[DATA], table[ROW_BYTES]
        highest = _addresses_32(*arguments) if id_bytes == 4 else _addresses_64(*arguments)
        done = done if 0 <= highest < table[ID_LIMIT] else 0
    if id_bytes == 4:  # a constant width in each branch
        return _resolve_each(table, ids + 4 * done, 4, rows[done:])
    return _resolve_each(table, ids + 8 * done, 8, rows[done:])


@native(readonly("int64"), readonly("int64"), writable("int64"))
def to_stored_rows(table: Ints, ids: Ints, rows: Ints) -> int:
    """Give each id its stored row or PRUNED. Stops at the first id out of range and returns its place, or -1."""
    if table[MAP_KIND] == HASH_MAP:
        find_integers(table[MAP], address(ids), 8, rows)
    for at in range(len(ids)):
        if not 0 <= ids[at] < table[ID_LIMIT]:
            return at
        row = _stored_row(table[MAP_KIND], table[MAP], ids[at], rows[at])
        rows[at] = row if 0 <= row < table[STORED_ROWS] else PRUNED
    return -1
