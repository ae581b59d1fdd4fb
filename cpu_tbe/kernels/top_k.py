"""Choosing the best k of scored rows. An entry is one integer, with the score above the row, and the better is larger.

Equal scores go by the rows' keys instead, if `keys` is the address of a list of those, and not 0.
"""

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import bits_float, float_bits, load_uint8
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.kernels.hash_map import key_at, list_at
from cpu_tbe.kernels.resolve import MAX_STORED_ROWS
from cpu_tbe.system.arrays import Floats, Ints

NO_ROW = -1
NO_ENTRY = -(2**63)  # worse than any
_SCRAMBLE = 0x2545F4914F6CDD1D


@native(inline=True)
def _in_order(bits: int) -> int:
    """From a float's bits to an integer that sorts as it does, and back."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


@native(inline=True)
def entry_of(score: np.float32, row: int) -> int:
    return _in_order(float_bits(score + np.float32(0))) << 32 | MAX_STORED_ROWS - row  # the sum is never -0


@native(inline=True)
def score_of(entry: int) -> float:
    return float(bits_float(np.int32(_in_order(entry >> 32))))


@native()
def _has_lower_key(keys: int, entry: int, other: int) -> bool:
    """Text goes by its bytes."""
    key, length = key_at(list_at(keys), ~entry & MAX_STORED_ROWS)
    other_key, other_length = key_at(list_at(keys), ~other & MAX_STORED_ROWS)
    for at in range(min(length, other_length)):
        if load_uint8(key + at) != load_uint8(other_key + at):
            return bool(load_uint8(key + at) < load_uint8(other_key + at))
    return key < other_key if length < 0 else length < other_length


@native(inline=True)
def is_better(keys: int, entry: int, other: int) -> bool:
    return _has_lower_key(keys, entry, other) if keys and not (entry ^ other) >> 32 else entry > other


@native(borrows=True)
def _partition(keys: int, entries: Ints) -> int:
    """Put any one entry in its place, with the better ones before it, and return that. No branch is hard to predict."""
    last, better = np.uint64(len(entries) - 1), np.uint64(0)
    chosen = ((entries[0] + len(entries)) * _SCRAMBLE >> 33 & 0x7FFFFFFF) * len(entries) >> 31
    pivot, entries[chosen] = entries[chosen], entries[last]
    for at in range(last):
        entry = entries[at]
        entries[at], entries[better] = entries[better], entry
        better += np.uint64(is_better(keys, entry, pivot))
    entries[last], entries[better] = entries[better], pivot
    return int(np.int64(better))


@native(borrows=True)
def keep_best(keys: int, entries: Ints, k: int) -> int:
    """Move the best k to the front, and return the worst of them."""
    low, high = 0, len(entries)
    while low < k:
        place = low + _partition(keys, entries[low:high])
        low, high = (place + 1, high) if place < k else (low, place)
    return int(entries[k - 1])


@native()
def write_best(keys: int, entries: Ints, rows: Ints, scores: Floats) -> None:
    """Fill `rows` and `scores`, the best first. This is quicksort, which stops when they are full."""
    pivots, depth = np.empty(len(entries) + 1, np.int64), 0
    pivots[0] = len(entries)
    for at in range(min(len(rows), len(entries))):
        while pivots[depth] > at + 1:
            pivots[depth + 1], depth = at + _partition(keys, entries[at : pivots[depth]]), depth + 1
        depth -= pivots[depth] == at
        rows[at], scores[at] = ~entries[at] & MAX_STORED_ROWS, score_of(entries[at])
    for at in range(len(entries), len(rows)):
        rows[at], scores[at] = NO_ROW, -np.inf


@native(numba.int64, readonly("int64", 2), readonly("float32", 2), writable("int64", 2), writable("float32", 2))
def merge(keys: int, rows: Ints, scores: Floats, best_rows: Ints, best_scores: Floats) -> None:
    """Each is [queries, any number]."""
    entries = np.empty(rows.shape[1], np.int64)
    for query in range(len(rows)):
        count = 0
        for at in range(len(entries)):
            entries[count] = entry_of(scores[query, at], rows[query, at])
            count += rows[query, at] != NO_ROW
        write_best(keys, entries[:count], best_rows[query], best_scores[query])
