"""From a caller's ids to row addresses: the one place where ids are checked and pruning is applied.

Kernels read only the addresses written here, so not even a caller that changes its ids mid-call can
steer one outside a table.
"""

import numpy as np

from cpu_tbe.arrays import Array, Bytes, Ints
from cpu_tbe.codegen.intrinsics import load_int32, load_int64
from cpu_tbe.codegen.jit import native, readonly, writable

# A table, as the columns of one int64 row.
DATA, ROW_BYTES, STORED_ROWS, ID_LIMIT, MAP_KIND, MAP, MAP_SLOTS, ZERO_ROW = range(8)
TABLE_COLUMNS = 8
NO_MAP, ARRAY_MAP, HASH_MAP = range(3)

PADDING = -1
PRUNED = -1
EMPTY_SLOT = -1
MAX_STORED_ROWS = 2**32 - 1  # so that row * row bytes is one 32-bit multiply in a vector


@native(inline=True)
def _first_slot(key: int, slots: int) -> int:
    """Fibonacci hashing; `slots` is a power of two, at most 2^32."""
    return int(np.int64(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))) & slots - 1


@native(readonly("int64"), writable("int64", 2))
def fill_hash_map(pairs: Ints, slots: Ints) -> None:
    """Insert (id, row) pairs, laid end to end, into `slots`, which starts empty and stays at most half full."""
    for at in range(0, len(pairs), 2):
        slot = _first_slot(pairs[at], len(slots))
        while slots[slot, 0] != EMPTY_SLOT:
            slot = slot + 1 & len(slots) - 1
        slots[slot, 0], slots[slot, 1] = pairs[at], pairs[at + 1]


@native(inline=True)
def _stored_row(kind: int, map_address: int, slots: int, key: int) -> int:
    """The stored row of an id that is in range, or PRUNED."""
    if kind == NO_MAP:
        return key
    if kind == ARRAY_MAP:
        return int(load_int32(map_address + 4 * key))
    slot = _first_slot(key, slots)
    while True:
        found = load_int64(map_address + 16 * slot)
        if found == key:
            return int(load_int64(map_address + 16 * slot + 8))
        if found == EMPTY_SLOT:
            return PRUNED
        slot = slot + 1 & slots - 1


@native(inline=True)
def _resolve(table: Ints, ids: Array, rows: Ints) -> int:
    data, size, limit, zero_row = table[DATA], np.uint32(table[ROW_BYTES]), table[ID_LIMIT], table[ZERO_ROW]
    bad = 0
    if table[MAP_KIND] == NO_MAP:  # branch-free, so that it vectorises
        for at in range(len(ids)):
            key = np.int64(ids[at])
            rows[at] = data + np.int64(np.uint64(np.uint32(key)) * size) if (key >= 0) & (key < limit) else zero_row
            bad += int((key < PADDING) | (key >= limit))
        return bad
    kind, map_address, slots, stored = table[MAP_KIND], table[MAP], table[MAP_SLOTS], table[STORED_ROWS]
    for at in range(len(ids)):
        key = np.int64(ids[at])
        row = _stored_row(kind, map_address, slots, int(key)) if 0 <= key < limit else PRUNED
        rows[at] = data + row * np.int64(size) if 0 <= row < stored else zero_row
        bad += int(key < PADDING or key >= limit)
    return bad


@native()
def resolve(table: Ints, ids: Bytes, id_bytes: int, start: int, rows: Ints) -> int:
    """Fill `rows` from the ids at `start` onwards and count the bad ones. Those, like padding, get the zero row."""
    own = ids[start * id_bytes : (start + len(rows)) * id_bytes]
    if id_bytes == 4:
        return _resolve(table, own.view(np.int32), rows)
    return _resolve(table, own.view(np.int64), rows)


@native(readonly("int64"), writable("int64"))
def to_stored_rows(table: Ints, ids: Ints) -> int:
    """Replace each id by its stored row or PRUNED. Stops at the first id out of range and returns its place, or -1."""
    for at in range(len(ids)):
        if not 0 <= ids[at] < table[ID_LIMIT]:
            return at
        row = _stored_row(table[MAP_KIND], table[MAP], table[MAP_SLOTS], ids[at])
        ids[at] = row if 0 <= row < table[STORED_ROWS] else PRUNED
    return -1
