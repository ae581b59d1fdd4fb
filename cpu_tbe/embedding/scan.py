"""The best stored rows of an array for some queries. Every row store searches with this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.codegen.target import current_target
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import BadValue
from cpu_tbe.formats import Format
from cpu_tbe.kernels import top_k
from cpu_tbe.kernels.screening import Screening, can_screen, round_queries
from cpu_tbe.kernels.similarity import Similarity, lay_out, queries_at_once
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.kernels.top_k import NO_ROW
from cpu_tbe.system.arrays import Bytes, Floats, Ints, address_of

_VALUES_PER_NANOSECOND, _PRODUCTS_PER_NANOSECOND = 10, 40  # roughly
_NO_ROWS: Ints = np.empty(0, np.int64)


class Best(NamedTuple):
    """Each [queries, k], the best first. Where there are fewer, NO_ROW scores minus infinity."""

    rows: Ints
    scores: Floats


def _none(shape: tuple[int, ...]) -> Best:
    return Best(np.full(shape, NO_ROW, np.int64), np.full(shape, -np.inf, np.float32))


@dataclass(frozen=True)
class Scan:
    """A search in terms of stored rows. Lists of rows are ascending and distinct."""

    queries: Floats  # finite; for cosines, of length 1
    k: int
    cosine: bool
    rows: int  # no later one counts
    excluded: Sequence[Ints]  # for each query
    allowed: Sequence[Ints | None]  # likewise; queries that have the very same array share a pass
    held: Bytes | None = None  # a bit for each row that counts, if not all do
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
    rows, scores = map(np.stack, zip(_none((len(scan.queries), scan.k)), *parts, strict=True))
    top_k.merge(0 if scan.keys is None else address_of(scan.keys), scores, rows)
    return Best(rows[0], scores[0])


@cache
def _kernels(format: Format, dim: int, cosine: bool) -> tuple[int, ...]:
    """For one query and for several; then for screening a whole table and listed rows, or 0."""
    screens = not cosine and can_screen(format, dim, current_target())
    one, several = (compile_kernel(Similarity(format, dim, cosine, several)) for several in (False, True))
    return one, several, *(compile_kernel(Screening(format, dim, listed)) if screens else 0 for listed in (False, True))


def warm_scan(codec: RowCodec, cosine: bool, threads: int) -> None:
    top_k.scan.warm(threads)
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
    best = _none((len(scan.queries), scan.k))
    for queries in passes.values():
        best.rows[queries], best.scores[queries] = _one_pass(codec, data, scan.only(queries), threads)
    return best


def _one_pass(codec: RowCodec, data: Bytes, scan: Scan, threads: int) -> Best:
    target, count, listed = current_target(), len(scan.queries), scan.allowed[0]
    rows, step = scan.rows if listed is None else len(listed), queries_at_once(target) if count > 1 else 1
    queries = lay_out(scan.queries[np.minimum(np.arange(count + -count % step), count - 1)], codec.format, target.lanes)
    settings = np.zeros(top_k.SETTINGS, np.int64)
    one, several, *screenings = _kernels(codec.format, codec.dim, scan.cosine)
    screening = screenings[listed is not None]
    settings[[top_k.KERNEL, top_k.KERNEL_FOR_ONE, top_k.SCREENING]] = several if count > 1 else one, one, screening
    if screening:
        rounded = round_queries(scan.queries, codec.format, target.lanes)
        settings[[top_k.ROUNDED, top_k.ROUNDED_BYTES]] = address_of(rounded), rounded.strides[0]
    settings[[top_k.ROW_BYTES, top_k.ROWS, top_k.LANES]] = codec.row_bytes, rows, target.lanes
    for at, array in ((top_k.DATA, data), (top_k.LISTED, listed), (top_k.HELD, scan.held), (top_k.KEYS, scan.keys)):
        settings[at] = 0 if array is None else address_of(array)
    nanoseconds = scan_nanoseconds(codec.dim, rows, rows * count)
    workers = workers_for(nanoseconds, min(threads, math.ceil(rows / top_k.CHUNK)))
    found, scores = _none((workers, count, scan.k))
    excluded, bounds = np.concatenate([_NO_ROWS, *scan.excluded]), np.cumsum([0, *map(len, scan.excluded)])
    if not top_k.scan(workers, settings, queries, excluded, bounds, scores, found):
        raise BadValue(f"table {codec.table!r}: a score overflows float32")
    return Best(found[0], scores[0])
