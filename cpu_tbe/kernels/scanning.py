"""The native scan behind a search: score blocks of rows, and keep each query's best.

Where many rows count, a block is several runs of consecutive ones. Elsewhere they are listed, and no other is read.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, call, fetch_add, load_int64, operation
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.kernels.hash_map import is_set, lowest_bit
from cpu_tbe.kernels.screening import STREAMS, round_queries
from cpu_tbe.kernels.similarity import BLOCK, MOST_ROWS_AHEAD, lay_out
from cpu_tbe.kernels.threads import Threaded
from cpu_tbe.kernels.top_k import NO_ENTRY, entry_of, is_better, keep_best, score_of, write_best
from cpu_tbe.system.arrays import CACHE_LINE, Bytes, Floats, Ints

# A scan's kernels: for one query and for several; 0 or the screenings of streamed and of listed rows; their shape.
_FOR_ONE, _FOR_SEVERAL, _SCREENING, _LISTED_SCREENING, _LANES, _QUERIES_AT_ONCE, _BITS = range(7)
CHUNK = 32 * BLOCK  # rows that a worker claims at a time
_WORDS = BLOCK // 64  # of a bit for each row of a block
_QUERIES_IN_CACHE = 48  # a multiple of any `queries_at_once`
_SCREENED_AT_BEST = 6  # with more hits than one in so many, scoring the whole block for four queries or more is quicker
_REST = 3  # blocks that go unscreened after one for which screening did not pay
_LISTING_BYTES = 224  # reading a listed row takes as long as streaming its bytes and so many more

count_bits = operation(numba.int64(numba.int64), lambda e, x: e.ir.ctpop(x))


class _Job(NamedTuple):
    kernels: Ints
    data: int
    row_bytes: int
    rows: int  # to read: the first ones, or those whose numbers are at `allowed`
    allowed: int  # an address or 0, as are the next two
    held: int
    keys: int
    queries: Floats
    rounded: Floats
    excluded: Ints  # ascending within each query
    bounds: Ints
    entries: Ints  # [workers, queries, 2 * k]: the best so far, and room for as many newcomers
    counts: Ints  # [workers, queries]
    claimed: Ints  # rows, and workers' numbers


class _Work(NamedTuple):
    """One worker's own."""

    entries: Ints
    counts: Ints
    worst: Ints  # for each query, the entry to beat
    floors: Floats  # and its score
    listed: Ints  # rows that wait for a block
    addresses: Ints
    scores: Floats
    hits: Ints
    decoded: Floats
    resting: Ints  # how many more blocks go unscreened
    picks: Ints  # one query's hits, by their places in the block; their rows; their addresses; and their own hits


class _Block(NamedTuple):
    first: int  # its first row, or that row's place in `listed`
    listed: int  # how many are listed from there on, which may be over a BLOCK; or else 0
    apart: int  # and its streams start so many rows apart


@native(inline=True)
def _streamed_row(block: _Block, at: int) -> int:
    return block.first + at % STREAMS * block.apart + at // STREAMS


@native(inline=True, borrows=True)
def _contains(rows: Ints, low: int, high: int, row: int) -> bool:
    while low < high:
        middle = low + high >> 1
        if rows[middle] == row:
            return True
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return False


@native(inline=True, borrows=True)
def _list_addresses(job: _Job, rows: Ints, addresses: Ints) -> None:
    """Past the last row they repeat it, for spare lanes and prefetches."""
    count = min(len(rows), len(addresses))
    for at in range(count):
        addresses[at] = job.data + rows[at] * job.row_bytes
    for at in range(count, len(addresses)):
        addresses[np.uint64(at)] = job.data + rows[count - 1] * job.row_bytes


@native(inline=True, borrows=True)
def _count_hits(job: _Job, work: _Work, block: _Block, queries: int) -> int:
    """Drops those of rows that do not count, or are past the last."""
    found = 0
    for query in range(queries):
        for word in range(_WORDS):
            bits, left = work.hits[query, word], block.listed - 64 * word
            if block.listed and left < 64:
                bits &= (1 << max(left, 0)) - 1
            unchecked = bits if job.held and not block.listed else 0
            while unchecked:
                at, unchecked = lowest_bit(unchecked), unchecked & unchecked - 1
                bits ^= int(not is_set(job.held, _streamed_row(block, 64 * word + at))) << at
            work.hits[query, word], found = bits, found + count_bits(bits)
    return found


@native(inline=True, borrows=True)
def _pick(job: _Job, work: _Work, block: _Block, query: int, slot: int) -> int:
    """List the places and rows of a query's hits that it does not exclude, and count them."""
    count, low, high = 0, job.bounds[query], job.bounds[query + 1]
    for word in range(_WORDS):
        bits = work.hits[slot, word]
        while bits:
            at, bits = 64 * word + lowest_bit(bits), bits & bits - 1
            row = work.listed[block.first + at] if block.listed else _streamed_row(block, at)
            work.picks[0, count], work.picks[1, count] = at, row
            count += not _contains(job.excluded, low, high, row)
    return count


@native(borrows=True)
def _take_hits(job: _Job, work: _Work, block: _Block, query: int, slot: int, screened: bool) -> bool:
    """Hits that were only `screened` are scored first. False if a score overflows."""
    picked = _pick(job, work, block, query, slot)
    places, rows, addresses, scores = work.picks[0], work.picks[1], work.picks[2], work.scores[slot]
    if screened and picked:
        _list_addresses(job, rows[:picked], addresses[: picked + job.kernels[_LANES]])
        results = address(work.floors), address(scores), address(work.picks[3]), 0
        call(job.kernels[_FOR_ONE], (address(addresses), picked, address(job.queries[query]), 1, *results))
    entries, count, worst = work.entries[query], work.counts[query], work.worst[query]
    for at in range(picked):
        score = scores[at if screened else places[at]]
        if not math.isfinite(score):
            return False
        entries[count] = entry = entry_of(score, rows[at])
        count += is_better(job.keys, entry, worst)
        if count == len(entries):
            count //= 2
            work.worst[query] = worst = keep_best(job.keys, entries, count)
            work.floors[query] = score_of(worst)
    work.counts[query] = count
    return True


@native(borrows=True)
def _scan_block(job: _Job, work: _Work, block: _Block) -> bool:
    """False if a score overflows."""
    screening, rows, count = job.kernels[_SCREENING], (job.data + block.first * job.row_bytes, block.apart), BLOCK
    if block.listed:
        _list_addresses(job, work.listed[block.first : block.first + block.listed], work.addresses)
        count = min(BLOCK, block.listed)
        screening, rows = job.kernels[_LISTED_SCREENING], (address(work.addresses), count)
    for start in range(0, len(work.counts), _QUERIES_IN_CACHE):
        together, found = min(_QUERIES_IN_CACHE, len(work.counts) - start), 0
        floors, hits = address(work.floors[start:]), address(work.hits)
        screened = screening != 0 and work.worst[start] != NO_ENTRY and work.resting[0] <= 0
        work.resting[0] -= 1
        if screened:
            call(screening, (*rows, address(job.rounded[start]), together, floors, hits))
            found = _count_hits(job, work, block, together)
            work.resting[0] = 0 if found * _SCREENED_AT_BEST <= max(together, 4) * count else _REST
            screened = together == 1 or not work.resting[0]
        if not screened:
            for at in range(0, 0 if block.listed else len(work.addresses), STREAMS):
                row = job.data + _streamed_row(block, at) * job.row_bytes
                for stream in range(STREAMS):
                    work.addresses[np.uint64(at + stream)] = row + stream * block.apart * job.row_bytes
            queries = address(job.queries[start]), min(_QUERIES_IN_CACHE, len(job.queries) - start)
            results = floors, address(work.scores), hits, address(work.decoded) + CACHE_LINE - 1 & -CACHE_LINE
            kernel = job.kernels[_FOR_ONE if len(job.queries) == 1 else _FOR_SEVERAL]
            call(kernel, (address(work.addresses), count, *queries, *results))
            found = _count_hits(job, work, block, together)
        for slot in range(together if found else 0):
            if not _take_hits(job, work, block, start + slot, slot, screened):
                return False
    return True


@native(inline=True, borrows=True)
def _many_count(job: _Job, first: int, stop: int) -> bool:
    count = 0 if job.held else stop - first
    for word in range(first >> 6, stop >> 6 if job.held else 0):
        count += count_bits(load_int64(job.held + 8 * word))
    return count * (job.row_bytes + _LISTING_BYTES) > (stop - first) * job.row_bytes


@native(borrows=True)
def _list_rows(job: _Job, first: int, stop: int, listed: Ints) -> int:
    """List the rows that count, of those that the scan has in these places. Returns how many there are."""
    count = 0
    while job.held and not job.allowed and first + 64 <= stop:
        bits = load_int64(job.held + (first >> 3))
        while bits:
            listed[np.uint64(count)], count, bits = first + lowest_bit(bits), count + 1, bits & bits - 1
        first += 64
    for at in range(first, stop):
        listed[np.uint64(count)] = row = load_int64(job.allowed + 8 * at) if job.allowed else at
        count += not job.held or is_set(job.held, row)
    return count


@native(borrows=True)
def _claim_chunks(job: _Job, work: _Work) -> bool:
    """False if a score overflows."""
    waiting = 0
    while True:
        first = min(fetch_add(address(job.claimed), CHUNK), job.rows)
        stop, done, is_last = min(first + CHUNK, job.rows), 0, first == job.rows
        if not job.allowed and _many_count(job, first, stop):
            apart = (stop - first) // BLOCK * BLOCK // STREAMS
            for row in range(first, first + apart, BLOCK // STREAMS):
                if not _scan_block(job, work, _Block(row, 0, apart)):
                    return False
            first += apart * STREAMS
        waiting += _list_rows(job, first, stop, work.listed[waiting:])
        while waiting - done > (0 if is_last else len(work.addresses)):  # so that a block prefetches for the next
            if not _scan_block(job, work, _Block(done, waiting - done, 0)):
                return False
            done += BLOCK
        if is_last:
            return True
        waiting -= done
        for at in range(waiting if done else 0):
            work.listed[at] = work.listed[done + at]


@native()
def _work(job: _Job) -> int:
    """1 if a score overflows."""
    worker, together = fetch_add(address(job.claimed) + 8, 1), min(len(job.queries), _QUERIES_IN_CACHE)
    work = _Work(
        job.entries[worker],
        job.counts[worker],
        np.full(len(job.queries), NO_ENTRY, np.int64),
        np.full(len(job.queries), -np.inf, np.float32),
        np.empty(CHUNK + 2 * BLOCK, np.int64),
        np.empty(BLOCK + MOST_ROWS_AHEAD, np.int64),
        np.empty((together, BLOCK), np.float32),
        np.empty((together, _WORDS), np.int64),
        np.empty((job.queries.shape[1] + CACHE_LINE) * job.kernels[_LANES], np.float32),
        np.zeros(1, np.int64),
        np.empty((4, 2 * BLOCK), np.int64),
    )
    return 0 if _claim_chunks(job, work) else 1


def _scan(
    workers: int,
    kernels: Ints,
    columns: Ints,
    byte_columns: Ints,
    data: Bytes,
    rows: int,
    allowed: int,
    held: int,
    keys: int,
    queries: Floats,
    excluded: Ints,
    bounds: Ints,
    best_rows: Ints,
    scores: Floats,
) -> bool:
    """Fill `best_rows` and `scores`, which are [queries, k]. False if a score overflows."""
    count, k = scores.shape
    laid_out = lay_out(queries, columns, kernels[_QUERIES_AT_ONCE] if count > 1 else 1)
    rounded = round_queries(queries[: count if kernels[_SCREENING] else 0], byte_columns, kernels[_BITS])
    entries, counts = np.empty((workers, count, 2 * k), np.int64), np.zeros((workers, count), np.int64)
    table = address(data), data.shape[1], rows, allowed, held, keys
    job = _Job(kernels, *table, laid_out, rounded, excluded, bounds, entries, counts, np.zeros(2, np.int64))
    if on_threads(workers, _work, (job,)):
        return False
    joined = np.empty(workers * 2 * k, np.int64)
    for query in range(count):
        total = 0
        for worker in range(workers):
            for entry in entries[worker, query, : counts[worker, query]]:
                joined[total], total = entry, total + 1
        write_best(keys, joined[:total], best_rows[query], scores[query])
    return True


_INTS, _COLUMNS = readonly("int64"), readonly("int64", 2)
_TABLE = readonly("uint8", 2), *[numba.int64] * 4
_QUERIES = readonly("float32", 2), _INTS, _INTS
scan = Threaded(_scan, _INTS, _COLUMNS, _COLUMNS, *_TABLE, *_QUERIES, writable("int64", 2), writable("float32", 2))
