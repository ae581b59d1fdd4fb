"""The best stored rows of an array for some queries. Every row store searches with this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.codegen.target import current_target
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import BadValue
from cpu_tbe.formats import Format
from cpu_tbe.kernels import scanning, top_k
from cpu_tbe.kernels.screening import Screening, can_screen
from cpu_tbe.kernels.similarity import Similarity, columns_of, queries_at_once
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints, address_of

_VALUES_PER_NANOSECOND, _PRODUCTS_PER_NANOSECOND = 10, 40  # roughly


class Best(NamedTuple):
    """Each [queries, k], the best first. Where there are fewer, NO_ROW scores minus infinity."""

    rows: Ints
    scores: Floats


def _empty(queries: int, k: int) -> Best:
    return Best(np.empty((queries, k), np.int64), np.empty((queries, k), np.float32))


@dataclass(frozen=True)
class Scan:
    """A search in terms of stored rows. Lists of rows are ascending and distinct."""

    queries: Floats  # finite; for cosines, of length 1
    k: int
    cosine: bool
    rows: int  # no later one counts
    excluded: Sequence[Ints]  # for each query
    allowed: Sequence[Ints | None]  # likewise; queries that have the very same array share a pass
    held: Bytes | None = None  # a bit for each row that counts, if not all do; where few do, only those are read
    keys: Ints | None = None  # a key list's row, to break ties by; without it, the lower row wins

    def only(self, queries: Sequence[int]) -> "Scan":
        excluded, allowed = [self.excluded[n] for n in queries], [self.allowed[n] for n in queries]
        return replace(self, queries=self.queries[queries], excluded=excluded, allowed=allowed)

    def within(self, rows: range) -> "Scan":
        """For a shard that has these rows, and knows no keys."""

        def inside(listed: Ints) -> Ints:
            return listed[slice(*np.searchsorted(listed, [rows.start, rows.stop]))] - rows.start

        count, held = max(0, min(self.rows, rows.stop) - rows.start), self.held
        if held is not None:
            bits = np.unpackbits(held[rows.start >> 3 : rows.start + count + 7 >> 3], bitorder="little")
            held = np.packbits(bits[rows.start & 7 :], bitorder="little")
        shared = {id(listed): None if listed is None else inside(listed) for listed in self.allowed}
        allowed = [shared[id(listed)] for listed in self.allowed]
        return Scan(self.queries, self.k, self.cosine, count, [*map(inside, self.excluded)], allowed, held)


def merged(parts: Sequence[Best], scan: Scan) -> Best:
    """The best of several scans' results, which are in the same row numbers."""
    best = _empty(len(scan.queries), scan.k)
    rows, scores = map(np.hstack, zip(_empty(len(scan.queries), 0), *parts, strict=True))
    top_k.merge(_address(scan.keys), rows, scores, *best)
    return best


def _address(array: Array | None) -> int:
    return 0 if array is None else address_of(array)


@cache
def _kernels(format: Format, dim: int, cosine: bool) -> tuple[Ints, Ints, Ints]:
    """A scan's kernels, and the orders in which they take a query's floats and its bytes."""
    target = current_target()
    screens = can_screen(format, dim, target)
    scorings = [compile_kernel(Similarity(format, dim, cosine, several)) for several in (False, True)]
    screenings = [compile_kernel(Screening(format, dim, cosine, listed)) if screens else 0 for listed in (False, True)]
    kernels = np.array([*scorings, *screenings, target.lanes, queries_at_once(target), format.bits])
    return kernels, columns_of(format, dim, target.lanes), columns_of(format, dim, 4 * target.lanes)


def warm_scan(codec: RowCodec, cosine: bool, threads: int) -> None:
    scanning.scan.warm(threads)
    _kernels(codec.format, codec.dim, cosine)


def scan_nanoseconds(dim: int, rows: int, scores: int) -> float:
    """Roughly, on one thread."""
    return dim * (rows / _VALUES_PER_NANOSECOND + scores / _PRODUCTS_PER_NANOSECOND)


def scan_rows(codec: RowCodec, data: Bytes, scan: Scan, threads: int) -> Best:
    """The caller keeps writers out."""
    passes: dict[int, list[int]] = {}
    for query, allowed in enumerate(scan.allowed):
        passes.setdefault(id(allowed), []).append(query)
    if len(passes) == 1:
        return _one_pass(codec, data, scan, threads)
    best = _empty(len(scan.queries), scan.k)
    for queries in passes.values():
        best.rows[queries], best.scores[queries] = _one_pass(codec, data, scan.only(queries), threads)
    return best


def _one_pass(codec: RowCodec, data: Bytes, scan: Scan, threads: int) -> Best:
    count, allowed, held = len(scan.queries), scan.allowed[0], scan.held
    if scan.rows > len(data) or (held is not None and scan.rows > 8 * len(held)):
        raise ValueError(f"table {codec.table!r}: a scan of {scan.rows} rows has too few rows or bits")
    rows = scan.rows if allowed is None else len(allowed)
    workers = min(threads, math.ceil(rows / scanning.CHUNK))
    if workers > 1:
        read = rows if held is None else min(rows, 8 * int(np.count_nonzero(held[: scan.rows >> 3])))
        workers = workers_for(scan_nanoseconds(codec.dim, read, read * count), workers)
    excluded = np.concatenate(scan.excluded, dtype=np.int64), np.array([0, *accumulate(map(len, scan.excluded))])
    kernels, best = _kernels(codec.format, codec.dim, scan.cosine), _empty(count, scan.k)
    table = data, rows, _address(allowed), _address(held), _address(scan.keys)
    if not scanning.scan(max(workers, 1), *kernels, *table, np.ascontiguousarray(scan.queries), *excluded, *best):
        raise BadValue(f"table {codec.table!r}: a score overflows float32")
    return best
