"""The native steps around the shards: check a call, pick each shard's share, and put the partial sums together."""

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.kernels.driver import (
    BAGS,
    BY_KEY,
    FEATURE,
    MEAN,
    OUT_AT,
    OUT_STRIDE,
    REFUSED,
    all_finite,
    checked_offsets,
    first_bags,
)
from cpu_tbe.kernels.resolve import DATA, PADDING, ROW_BYTES, TABLE_COLUMNS, ZERO_ROW, resolve
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints

# A shard's routes have a row for each feature. SLOT is its piece's index in the shard, or NOWHERE.
SLOT, FIRST_ROW, STOP_ROW, COLUMN, WIDTH, BY_ROWS = range(6)
ROUTE_COLUMNS = 6
NOWHERE = -1
_FLOAT_BYTES = 4
_MATRIX, _INTS = readonly("int64", 2), readonly("int64")


@native(_MATRIX, _MATRIX, numba.int64, *[readonly("uint8"), numba.int64] * 2, readonly("float32"), numba.int64)
def check_call(
    plan: Ints,
    segments: Ints,
    batch: int,
    ids: Bytes,
    size: int,
    bounds: Bytes,
    width: int,
    weights: Floats,
    flags: int,
) -> tuple[int, Ints, Ints, Ints]:
    """What `resolve` counts, or REFUSED; each id's stored row, or PADDING; the offsets; each segment's first bag."""
    rows, firsts = np.empty(len(ids) // size, np.int64), first_bags(segments, batch)
    offsets, valid = checked_offsets(bounds, width, len(rows))
    if not valid or firsts[-1] != len(offsets) - 1 or not all_finite(weights):
        return REFUSED, rows, offsets, firsts
    bad, table = 0, np.empty(TABLE_COLUMNS, np.int64)
    for segment in range(len(segments)):
        for column in range(TABLE_COLUMNS):
            table[column] = plan[segments[segment, FEATURE], column]
        table[DATA], table[ROW_BYTES], table[ZERO_ROW] = 0, 1, PADDING  # so that a row's address is its number
        start, stop = offsets[firsts[segment]], offsets[firsts[segment + 1]]
        bad += resolve(table, address(ids) + start * size, size, rows[start:stop], flags & BY_KEY != 0)
    return bad, rows, offsets, firsts


@native(_MATRIX, _MATRIX, _INTS, _INTS, _INTS, readonly("float32"))
def share_of(
    routes: Ints, segments: Ints, rows: Ints, offsets: Ints, firsts: Ints, weights: Floats
) -> tuple[Ints, Ints, Ints, Floats, int, Ints, Ints]:
    """One shard's call: segments, ids, offsets, weights, and how many sums it makes. Then what `add_share` needs.

    A piece of rows is given only its own ids, and only the bags that have some. Any other gets the bags as they
    are, padding included, so that it does the same arithmetic as the whole table would.
    """
    share, features = np.empty((len(segments), 4), np.int64), np.empty(len(segments), np.int64)
    ids, kept_weights = np.empty(len(rows), np.int64), np.empty(len(weights), np.float32)
    ends, targets = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int64)
    ends[0] = used = bags = count = size = 0
    for segment in range(len(segments)):
        route, bags_before = routes[segments[segment, FEATURE]], bags
        if route[SLOT] == NOWHERE:
            continue
        first_row, stop_row, whole_bags = route[FIRST_ROW], route[STOP_ROW], not route[BY_ROWS]
        target = segments[segment, OUT_AT] + route[COLUMN]
        for bag in range(firsts[segment], firsts[segment + 1]):
            for at in range(offsets[bag], offsets[bag + 1]):  # branch-free: which shard has a row is a coin toss
                ids[count] = rows[at] - first_row
                if len(weights):
                    kept_weights[count] = weights[at]
                count += int(whole_bags | ((rows[at] >= first_row) & (rows[at] < stop_row)))
            ends[bags + 1], targets[bags] = count, target
            bags += int(whole_bags | (count > ends[bags]))
            target += segments[segment, OUT_STRIDE]
        features[used] = segments[segment, FEATURE]
        share[used, FEATURE], share[used, BAGS] = route[SLOT], bags - bags_before
        share[used, OUT_AT], share[used, OUT_STRIDE] = size * _FLOAT_BYTES, route[WIDTH] * _FLOAT_BYTES
        size += (bags - bags_before) * route[WIDTH]
        used += 1
    return share[:used], ids[:count], ends[: bags + 1], kept_weights[:count], size, features[:used], targets[:bags]


@native(_MATRIX, _MATRIX, _INTS, _INTS, readonly("float32"), writable("float32"))
def add_share(routes: Ints, share: Ints, features: Ints, targets: Ints, sums: Floats, out: Floats) -> None:
    """Bring one shard's sums into `out`, which starts as zeros. Copying, where it is enough, keeps a zero's sign."""
    bag = done = 0
    for segment in range(len(share)):
        width, adds = routes[features[segment], WIDTH], routes[features[segment], BY_ROWS]
        for _ in range(share[segment, BAGS]):
            source, target = np.uint64(done), np.uint64(targets[bag])  # unsigned, or the loops would not vectorise
            if adds:
                for column in range(np.uint64(width)):
                    out[target + column] += sums[source + column]
            else:
                for column in range(np.uint64(width)):
                    out[target + column] = sums[source + column]
            bag, done = bag + 1, done + width


@native(_MATRIX, _INTS, _MATRIX, _INTS, _INTS, writable("float32"))
def take_means(descriptors: Ints, dims: Ints, segments: Ints, offsets: Ints, firsts: Ints, out: Floats) -> None:
    """Only here is a bag's whole length known. The factor is rounded as the pooling kernels round it."""
    for segment in range(len(segments)):
        feature, target = segments[segment, FEATURE], segments[segment, OUT_AT]
        for bag in range(firsts[segment], firsts[segment + 1] if descriptors[feature, MEAN] else 0):
            factor = np.float32(1) / np.float32(max(offsets[bag + 1] - offsets[bag], 1))
            for column in range(np.uint64(dims[feature])):
                out[np.uint64(target) + column] *= factor
            target += segments[segment, OUT_STRIDE]


def in_values(segments: Ints, out: Array) -> Ints:
    """These functions count output offsets in values, where the driver counts bytes."""
    counted = segments.copy()
    counted[:, OUT_AT:] //= out.itemsize
    return counted


def warm_routing() -> None:
    warm(check_call, share_of, add_share, take_means)
