"""The native scan behind a search: score blocks of rows, and keep each query's best in a heap."""

import math
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, call, fetch_add, load_int64, load_uint8, operation
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.kernels.hash_map import is_set, key_at, list_at, lowest_bit
from cpu_tbe.kernels.similarity import BLOCK, HIT_BYTES, MOST_ROWS_AHEAD
from cpu_tbe.kernels.threads import Threaded, new_cursor
from cpu_tbe.system.arrays import CACHE_LINE, Array, Floats, Ints

# A scan's settings. It reads ROWS rows: the first ones of the table, or those whose numbers are at address LISTED.
# HELD is the address of a bitmap of the rows that count, and KEYS that of a list of their keys; either may be 0.
DATA, ROW_BYTES, ROWS, LISTED, HELD, KEYS, LANES = range(7)
# Its kernels: for all its queries, for one, and 0 or the screening, with the address and the size of its queries.
KERNEL, KERNEL_FOR_ONE, SCREENING, ROUNDED, ROUNDED_BYTES, SETTINGS = range(7, 13)
NO_ROW = -1
CHUNK = 16 * BLOCK  # rows that a worker claims at a time
_QUERIES_IN_CACHE = 48  # a multiple of any `queries_at_once`
_SCREENED_AT_BEST = 6  # with more hits than one in so many, scoring the whole block is quicker

count_bits = operation(numba.int64(numba.int64), lambda e, x: e.ir.ctpop(x))


class _Heaps(NamedTuple):
    """For each query its best so far, the worst of them first. They start full of NO_ROW, scoring minus infinity."""

    scores: Floats
    rows: Ints


class _Excluded(NamedTuple):
    rows: Ints  # ascending within each query
    bounds: Ints


class _Work(NamedTuple):
    addresses: Ints
    floors: Floats
    scores: Floats
    hits: Ints
    decoded: Floats
    picks: Ints  # one query's hits, by their places in the block; their addresses; and their own hits


@native()
def _is_later(keys: int, row: int, other: int) -> bool:
    """In the order of their keys if they have any. Text goes by its bytes."""
    if not keys or row == NO_ROW or other == NO_ROW:
        return row > other
    (key, length), (other_key, other_length) = key_at(list_at(keys), row), key_at(list_at(keys), other)
    for at in range(min(length, other_length)):
        if load_uint8(key + at) != load_uint8(other_key + at):
            return bool(load_uint8(key + at) > load_uint8(other_key + at))
    return key > other_key if length < 0 else length > other_length


@native(inline=True)
def _is_worse(keys: int, score: float, row: int, other_score: float, other: int) -> bool:
    return _is_later(keys, row, other) if score == other_score else score < other_score


@native(borrows=True)
def _replace_worst(keys: int, scores: Floats, rows: Ints, score: float, row: int) -> None:
    at = 0
    while 2 * at + 1 < len(rows):
        child = 2 * at + 1
        if child + 1 < len(rows):
            child += _is_worse(keys, scores[child + 1], rows[child + 1], scores[child], rows[child])
        if not _is_worse(keys, scores[child], rows[child], score, row):
            break
        scores[at], rows[at], at = scores[child], rows[child], child
    scores[at], rows[at] = score, row


@native(inline=True, borrows=True)
def _contains(rows: Ints, low: int, high: int, row: int) -> bool:
    while low < high:
        middle = low + high >> 1
        if rows[middle] == row:
            return True
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return False


@native(inline=True, borrows=True)
def _row_at(settings: Ints, position: int) -> int:
    return int(load_int64(settings[LISTED] + 8 * position)) if settings[LISTED] else position


@native(inline=True, borrows=True)
def _pick(settings: Ints, hits: Ints, first: int, excluded: _Excluded, query: int, places: Ints) -> int:
    """List the places of the hits that pass the filters, and count them."""
    lanes, rows, count = settings[LANES], settings[ROWS] - first, 0
    low, high = excluded.bounds[query], excluded.bounds[query + 1]
    for word in range(len(hits)):
        bits = hits[word]
        while bits:
            bit, bits = 64 * word + lowest_bit(bits), bits & bits - 1
            at = bit // (8 * HIT_BYTES) * lanes + bit % (8 * HIT_BYTES)
            if at >= rows:
                return count
            row = _row_at(settings, first + at)
            if (not settings[HELD] or is_set(settings[HELD], row)) and not _contains(excluded.rows, low, high, row):
                places[count], count = at, count + 1
    return count


@native(borrows=True)
def _list_addresses(settings: Ints, start: int, addresses: Ints) -> None:
    """Past the last row they repeat it, for spare lanes and prefetches."""
    data, size, listed = settings[DATA], settings[ROW_BYTES], settings[LISTED]
    count = min(len(addresses), settings[ROWS] - start)
    if listed:
        for at in range(count):
            addresses[at] = data + load_int64(listed + 8 * (start + at)) * size
    else:
        row = data + start * size
        for at in range(count):
            addresses[at], row = row, row + size
    for at in range(count, len(addresses)):
        addresses[at] = addresses[count - 1]


@native(inline=True, borrows=True)
def _screen(settings: Ints, work: _Work, first: int, start: int, queries: int) -> int:
    """The number of hits in a block. Where it cannot be screened, as at a table's end, every row counts as one."""
    count = min(BLOCK, settings[ROWS] - first)
    if not settings[SCREENING] or (count < BLOCK and not settings[LISTED]):
        return queries * BLOCK
    rows = address(work.addresses) if settings[LISTED] else settings[DATA] + first * settings[ROW_BYTES]
    rounded, floors = settings[ROUNDED] + start * settings[ROUNDED_BYTES], address(work.floors) + 4 * start
    call(settings[SCREENING], (rows, count, rounded, queries, floors, address(work.hits)))
    found = 0
    for word in range(queries * _hit_words(settings)):
        found += count_bits(work.hits[word])
    return found


@native(inline=True, borrows=True)
def _hit_words(settings: Ints) -> int:
    """For one query in a block."""
    return int(BLOCK * HIT_BYTES // 8 // settings[LANES])


@native(borrows=True)
def _score_block(
    settings: Ints,
    work: _Work,
    first: int,
    screened: bool,
    queries: Floats,
    start: int,
    excluded: _Excluded,
    heaps: _Heaps,
) -> bool:
    """For the queries from `start` on that fit the cache: all rows, or if `screened` the hits. False on overflow."""
    count, real = min(BLOCK, settings[ROWS] - first), min(_QUERIES_IN_CACHE, len(heaps.rows) - start)
    floors, scores, hits = address(work.floors) + 4 * start, address(work.scores), address(work.hits)
    words, decoded = _hit_words(settings), address(work.decoded) + CACHE_LINE - 1 & -CACHE_LINE
    if not screened:
        rows, padded = address(work.addresses), min(_QUERIES_IN_CACHE, len(queries) - start)
        call(settings[KERNEL], (rows, count, address(queries[start]), padded, floors, scores, hits, decoded))
    places, addresses, keys = work.picks[0], work.picks[1], settings[KEYS]
    for slot in range(real):
        query = start + slot
        picked = _pick(settings, work.hits[slot * words : (slot + 1) * words], first, excluded, query, places)
        if screened and picked:
            for at in range(picked + settings[LANES]):
                row = _row_at(settings, first + places[min(at, picked - 1)])
                addresses[at] = settings[DATA] + row * settings[ROW_BYTES]
            arguments = (
                address(addresses),
                picked,
                address(queries[query]),
                1,
                floors,
                scores,
                address(work.picks[2]),
                0,
            )
            call(settings[KERNEL_FOR_ONE], arguments)
        for at in range(picked):
            score = work.scores[at if screened else slot * BLOCK + places[at]]
            row = _row_at(settings, first + places[at])
            if not math.isfinite(score):
                return False
            if _is_worse(keys, heaps.scores[query, 0], heaps.rows[query, 0], score, row):
                _replace_worst(keys, heaps.scores[query], heaps.rows[query], score, row)
        work.floors[query] = heaps.scores[query, 0]
    return True


@native(inline=True, borrows=True)
def _scan_block(settings: Ints, work: _Work, first: int, queries: Floats, excluded: _Excluded, heaps: _Heaps) -> bool:
    """Lists the block's addresses once, and only if a kernel needs them. False on overflow."""
    has_addresses = settings[LISTED] != 0
    if has_addresses:
        _list_addresses(settings, first, work.addresses)
    for start in range(0, len(heaps.rows), _QUERIES_IN_CACHE):
        together = min(_QUERIES_IN_CACHE, len(heaps.rows) - start)
        found = _screen(settings, work, first, start, together)
        screened = found * _SCREENED_AT_BEST <= together * BLOCK
        if not screened and not has_addresses:
            _list_addresses(settings, first, work.addresses)
            has_addresses = True
        if found and not _score_block(settings, work, first, screened, queries, start, excluded, heaps):
            return False
    return True


@native(borrows=True)
def _claim_chunks(
    settings: Ints, cursor: Ints, queries: Floats, excluded: _Excluded, heaps: _Heaps, work: _Work
) -> bool:
    while True:
        chunk = fetch_add(address(cursor), CHUNK)
        if chunk >= settings[ROWS]:
            return True
        for first in range(chunk, min(chunk + CHUNK, settings[ROWS]), BLOCK):
            if not _scan_block(settings, work, first, queries, excluded, heaps):
                return False


@native()
def _work(
    settings: Ints, cursor: Ints, workers: Ints, queries: Floats, excluded: _Excluded, scores: Array, rows: Array
) -> int:
    """1 if a score overflows."""
    worker = fetch_add(address(workers), 1)
    together = min(len(queries), _QUERIES_IN_CACHE)
    work = _Work(
        np.empty(BLOCK + MOST_ROWS_AHEAD, np.int64),
        np.full(len(queries), -np.inf, np.float32),
        np.empty(together * BLOCK, np.float32),
        np.zeros(together * BLOCK // 8, np.int64),
        np.empty((queries.shape[1] + CACHE_LINE) * settings[LANES], np.float32),
        np.zeros((3, 2 * BLOCK), np.int64),
    )
    return 0 if _claim_chunks(settings, cursor, queries, excluded, _Heaps(scores[worker], rows[worker]), work) else 1


@native(numba.int64, writable("float32", 3), writable("int64", 3), borrows=True)
def merge(keys: int, scores: Array, rows: Array) -> None:
    """Leaves the best of all the workers' heaps in the first one's, sorted."""
    for query in range(rows.shape[1]):
        best, best_rows = scores[0, query], rows[0, query]
        for worker in range(1, len(rows)):
            for at in range(len(best)):
                if _is_worse(keys, best[0], best_rows[0], scores[worker, query, at], rows[worker, query, at]):
                    _replace_worst(keys, best, best_rows, scores[worker, query, at], rows[worker, query, at])
        for last in range(len(best) - 1, 0, -1):
            score, row = best[0], best_rows[0]
            _replace_worst(keys, best[:last], best_rows[:last], best[last], best_rows[last])
            best[last], best_rows[last] = score, row


def _scan(
    workers: int, settings: Ints, queries: Floats, excluded: Ints, bounds: Ints, scores: Array, rows: Array
) -> bool:
    """`scores` and `rows` are [workers, queries, k]. False if a score overflows."""
    failed = on_threads(
        workers, _work, (settings, new_cursor(), new_cursor(), queries, _Excluded(excluded, bounds), scores, rows)
    )
    merge(settings[KEYS], scores, rows)
    return not failed


_INTS = readonly("int64")
scan = Threaded(_scan, _INTS, readonly("float32", 2), _INTS, _INTS, writable("float32", 3), writable("int64", 3))
