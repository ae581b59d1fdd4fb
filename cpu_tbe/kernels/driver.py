"""The one native call behind every lookup: check the offsets, cut the bags into chunks, pool each chunk.

A call is a list of segments, each a run of bags of one feature with its own place in the output. A plain
lookup has one segment for each feature; variable batch sizes are just other lists.
"""

from typing import NamedTuple, cast

import numba
import numpy as np

from cpu_tbe.codegen.array_objects import CONTIGUOUS, FLAGS, bytes_of, data_of
from cpu_tbe.codegen.exports import caller_of
from cpu_tbe.codegen.intrinsics import address, call, fetch_add, float_bits, load_int32, prefetch
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.loops import Loop
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.formats.ieee import EXPONENT, HALF_EXPONENT
from cpu_tbe.kernels.resolve import BAD_IDS, ROW_BYTES, TABLE_COLUMNS, resolve
from cpu_tbe.kernels.sequence import TORN, begin_read, end_read
from cpu_tbe.kernels.threads import Threaded, new_cursor
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes, Floats, Ints

# The plan has a row for each feature: its table's columns, its kernels in the order of `Variant`, then the rest.
CACHED, STREAMING, WEIGHTED, ONE_ID, MEAN, OUT_BYTES = range(TABLE_COLUMNS, TABLE_COLUMNS + 6)
# Only these ever change, and whatever the tuner puts there is safe at any moment.
STREAMS, AHEAD, EXPECT_ONE_ID, GUARD_MISSES, PLAN_COLUMNS = range(OUT_BYTES + 1, OUT_BYTES + 6)
MAX_AHEAD = 128

FEATURE, BAGS, OUT_AT, OUT_STRIDE = range(4)  # columns of a segment; the last two are in bytes
BAGS_PER_SEGMENT = -1  # as `batch`: each segment says how many bags it has

SKIP_BAD_IDS, CHECK_FIRST, BY_KEY = 1, 2, 4  # flags
REFUSED = -1

# A chunk's cost is in bytes moved, plus a line for each id. Prefetching starts afresh with each chunk, so they are
# as large as lets their addresses stay in the L2 cache.
CHUNK_COST = 2 * 1024 * 1024
_CHUNKS_PER_WORKER = 8  # enough for a worker that wakes late to be covered by the others


class _Job(NamedTuple):
    plan: Ints
    segments: Ints
    firsts: Ints  # each segment's first bag, then the number of bags
    cuts: Ints  # each chunk's first bag, likewise
    offsets: Ints
    ids: int  # an address
    id_bytes: int
    weights: int  # an address, or 0
    flags: int


@native(inline=True)
def _copy_ascending(source: Array, offsets: Ints) -> bool:
    for at in range(len(offsets)):
        offsets[at] = source[at]
    later, descends = offsets[1:], False
    for at in range(len(later)):
        descends |= later[at] < offsets[at]
    return not descends


@native()
def checked_offsets(raw: Bytes, width: int, ids: int) -> tuple[Ints, bool]:
    """A private copy, which the caller cannot change under us, and whether it divides `ids` ids into bags."""
    offsets = np.empty(len(raw) // width, np.int64)
    ascends = (
        _copy_ascending(raw.view(np.int32), offsets) if width == 4 else _copy_ascending(raw.view(np.int64), offsets)
    )
    return offsets, ascends and offsets[0] == 0 and offsets[-1] == ids


@native()
def all_finite(weights: Floats) -> bool:
    bad = False
    for at in range(len(weights)):
        bad |= float_bits(weights[at]) & EXPONENT == EXPONENT
    return not bad


@native()
def first_bags(segments: Ints, batch: int) -> Ints:
    firsts = np.empty(len(segments) + 1, np.int64)
    firsts[0] = 0
    for segment in range(len(segments)):
        firsts[segment + 1] = firsts[segment] + (segments[segment, BAGS] if batch == BAGS_PER_SEGMENT else batch)
    return firsts


@native(inline=True, borrows=True)
def _cost(plan: Ints, feature: int, offsets: Ints, start: int, stop: int) -> int:
    ids = offsets[stop] - offsets[start]
    return int(ids * (plan[feature, ROW_BYTES] + CACHE_LINE) + (stop - start) * plan[feature, OUT_BYTES])


@native()
def _cut(plan: Ints, segments: Ints, firsts: Ints, offsets: Ints, workers: int) -> Ints:
    """Bag numbers that bound chunks of about equal cost. A chunk may span features, but never splits a bag."""
    total = 0
    for segment in range(len(segments)):
        total += _cost(plan, segments[segment, FEATURE], offsets, firsts[segment], firsts[segment + 1])
    budget = CHUNK_COST if workers == 1 else min(CHUNK_COST, total // (workers * _CHUNKS_PER_WORKER) + 1)
    cuts = np.empty(total // budget + 2, np.int64)
    cuts[0], count, room = 0, 1, budget
    for segment in range(len(segments)):
        feature, start, stop = segments[segment, FEATURE], firsts[segment], firsts[segment + 1]
        while _cost(plan, feature, offsets, start, stop) >= room:
            low, high = start + 1, stop
            while low < high:
                middle = (low + high) // 2
                if _cost(plan, feature, offsets, start, middle) >= room:
                    high = middle
                else:
                    low = middle + 1
            cuts[count], start, room = low, low, budget
            count += 1
        room -= _cost(plan, feature, offsets, start, stop)
    cuts[count] = firsts[-1]
    return cuts[: count + 1]


@native(inline=True, borrows=True)
def _one_id_each(offsets: Ints) -> bool:
    """The guard of the kernel that has no inner loop."""
    later, other = offsets[1:], False
    for bag in range(len(later)):
        other |= later[bag] - offsets[bag] != 1
    return not other


@native(inline=True, borrows=True)
def _choose_kernel(feature: Ints, offsets: Ints, weighted: bool) -> int:
    if weighted:
        return int(feature[WEIGHTED])
    if feature[EXPECT_ONE_ID]:
        if _one_id_each(offsets):
            return int(feature[ONE_ID])
        feature[GUARD_MISSES] += 1
    return int(feature[STREAMING if feature[STREAMS] else CACHED])


@native(borrows=True)
def _resolve_chunk(job: _Job, segment: int, first_bag: int, stop_bag: int, rows: Ints) -> int:
    firsts, offsets, bad = job.firsts, job.offsets, 0
    base = offsets[first_bag]
    while firsts[segment] < stop_bag:
        start, stop = offsets[max(firsts[segment], first_bag)], offsets[min(firsts[segment + 1], stop_bag)]
        table = job.plan[job.segments[segment, FEATURE]]
        ids = job.ids + start * job.id_bytes
        bad += resolve(table, ids, job.id_bytes, rows[start - base : stop - base], job.flags & BY_KEY != 0)
        segment += 1
    return bad


@native(borrows=True)
def _pool_chunk(job: _Job, segment: int, first_bag: int, stop_bag: int, rows: Ints, out: int) -> None:
    firsts, offsets = job.firsts, job.offsets
    base, count, requested = offsets[first_bag], offsets[stop_bag] - offsets[first_bag], 0
    while firsts[segment] < stop_bag:
        feature, stride = job.plan[job.segments[segment, FEATURE]], job.segments[segment, OUT_STRIDE]
        start, stop = max(firsts[segment], first_bag), min(firsts[segment + 1], stop_bag)
        ahead = feature[AHEAD]
        # The kernel prefetches from `ahead` rows on; the rows before that are requested here.
        for at in range(max(requested, offsets[start] - base), min(count, offsets[start] - base + ahead)):
            for line in range(rows[at] & -CACHE_LINE, rows[at] + feature[ROW_BYTES], CACHE_LINE):
                prefetch(line)
        requested = max(requested, offsets[stop] - base + ahead)
        arguments = (
            address(rows) - 8 * base,
            address(offsets) + 8 * start,
            stop - start,
            job.weights,
            out + job.segments[segment, OUT_AT] + (start - firsts[segment]) * stride,
            stride,
            ahead,
            feature[MEAN],
            job.ids + count * job.id_bytes,
            job.id_bytes,
        )
        call(_choose_kernel(feature, offsets[start : stop + 1], job.weights != 0), arguments)
        segment += 1


@native()
def _work(job: _Job, cursor: Ints, out: int) -> int:
    """Claim chunks until none is left, and count as `resolve` does. With `out` 0, only count."""
    cuts, offsets, longest = job.cuts, job.offsets, 0
    for chunk in range(len(cuts) - 1):
        longest = max(longest, offsets[cuts[chunk + 1]] - offsets[cuts[chunk]])
    rows = np.empty(longest + MAX_AHEAD, np.int64)
    bad = segment = 0
    while True:
        chunk = fetch_add(address(cursor), 1)
        if chunk >= len(cuts) - 1 or cuts[chunk] == cuts[chunk + 1]:
            return bad
        first_bag, stop_bag = cuts[chunk], cuts[chunk + 1]
        while job.firsts[segment + 1] <= first_bag:
            segment += 1
        bad += _resolve_chunk(job, segment, first_bag, stop_bag, rows)
        if bad & BAD_IDS and not job.flags & SKIP_BAD_IDS:
            return bad
        if out:
            count = offsets[stop_bag] - offsets[first_bag]
            rows[count : count + MAX_AHEAD] = address(rows)  # something harmless for the last prefetches
            _pool_chunk(job, segment, first_bag, stop_bag, rows, out)


@native()
def pool_bags(
    workers: int,
    plan: Ints,
    segments: Ints,
    batch: int,
    ids: Bytes,
    id_bytes: int,
    raw_offsets: Bytes,
    offset_bytes: int,
    weights: Floats,
    out: int,
    flags: int,
) -> int:
    """Returns what `resolve` counts, or REFUSED. The caller vouches that the segments fit `out`.

    Ids and offsets come as bytes with their width, so that one compiled function serves every mix of types.
    """
    offsets, sound = checked_offsets(raw_offsets, offset_bytes, len(ids) // id_bytes)
    firsts = first_bags(segments, batch)
    if not sound or firsts[-1] != len(offsets) - 1 or not all_finite(weights):
        return REFUSED
    cuts, skip = _cut(plan, segments, firsts, offsets, workers), flags & SKIP_BAD_IDS != 0
    ids_at, weights_at, bad = address(ids), address(weights) if len(weights) else 0, 0
    for destination in (0, out):
        if destination or (flags & CHECK_FIRST and not skip):
            job = _Job(plan, segments, firsts, cuts, offsets, ids_at, id_bytes, weights_at, flags)
            bad = on_threads(workers, _work, (job, new_cursor(), destination))
            if bad & BAD_IDS and not skip:
                return REFUSED
    return bad


def _drive(
    workers: int,
    plan: Ints,
    segments: Ints,
    batch: int,
    ids: int,
    id_count: int,
    id_bytes: int,
    offsets: int,
    offset_count: int,
    offset_bytes: int,
    weights: Floats,
    out: int,
    flags: int,
    counters: int,
) -> tuple[int, int]:
    """`pool_bags` over array objects, and the revision that it read under the sequence lock's `counters`, or TORN."""
    if not load_int32(ids + FLAGS) & load_int32(offsets + FLAGS) & load_int32(out + FLAGS) & CONTIGUOUS:
        raise TypeError("the driver takes contiguous arrays")
    sequence = begin_read(counters) if counters else 0
    if sequence & 1:
        return 0, TORN
    raw_ids, raw_offsets = bytes_of(ids, id_count * id_bytes), bytes_of(offsets, offset_count * offset_bytes)
    to = data_of(out)
    skipped = pool_bags(
        workers, plan, segments, batch, raw_ids, id_bytes, raw_offsets, offset_bytes, weights, to, flags
    )
    return skipped, end_read(counters, sequence) if counters else 0


_TYPES = writable("int64", 2), readonly("int64", 2), *[numba.int64] * 7, readonly("float32"), *[numba.int64] * 3
_driver = Threaded(_drive, *_TYPES)
warm_driver = _driver.warm
_BYTES = readonly("uint8"), numba.int64
_POOL_TYPES = numba.int64, *_TYPES[:3], *_BYTES, *_BYTES, readonly("float32"), numba.int64, numba.int64
address_of_pool_bags = cast(Loop, _driver.function).export(pool_bags, _POOL_TYPES)
call_pool_bags = caller_of(_POOL_TYPES)


def drive(
    workers: int,
    plan: Ints,
    segments: Ints,
    batch: int,
    ids: Array,
    offsets: Array,
    weights: Floats,
    out: Array,
    flags: int,
    counters: int = 0,
) -> tuple[int, int]:
    """The arrays are contiguous, and ids and offsets are int32 or int64. Without `counters`, the caller locks."""
    run = _driver.function if workers == 1 else _driver
    return run(
        workers, plan, segments, batch,
        id(ids), len(ids), ids.itemsize, id(offsets), len(offsets), offsets.itemsize,
        weights, id(out), flags, counters,
    )  # fmt: skip


@native(readonly("uint16", 2))
def has_infinite_half(out: Array) -> bool:
    bits, found = out.ravel(), False
    for at in range(len(bits)):
        found |= bits[at] & HALF_EXPONENT == HALF_EXPONENT
    return found
