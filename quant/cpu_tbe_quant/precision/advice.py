"""Suggesting the formats without headers, for the tables that would gain from them."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import BadValue, shown
from cpu_tbe.formats import BY_NAME
from cpu_tbe.system.arrays import CACHE_LINE
from cpu_tbe_quant.tables.original_table import OriginalTable

_CACHED_BYTES = 8 << 20  # tables that together take less stay in cache, where these formats are slower
_SMALLEST_BYTES = 1 << 20
_WORTHWHILE = 1.3  # times fewer cache lines
_ROWS_TRIED = 1000


def _lines(codec: RowCodec) -> float:
    """That a row touches, on average."""
    return (codec.row_bytes + CACHE_LINE - math.gcd(codec.row_bytes, CACHE_LINE)) / CACHE_LINE


def _error_ratio(table: OriginalTable, codec: RowCodec, twin: RowCodec) -> float | None:
    """On some rows from all over the table. None if one is refused, or if there is no error to compare with."""
    try:
        rows = table.rows_at(np.unique(np.linspace(0, table.rows - 1, _ROWS_TRIED).astype(np.int64)))
        stored = (Table.from_float(table.name, rows, x.format.name, method=x.method) for x in (codec, twin))
        present, other = (np.square(x.to_float() - rows, dtype=np.float64).sum() for x in stored)
    except BadValue:
        return None
    return math.sqrt(other / present) if present else None


def headerless_advice(tables: Mapping[str, OriginalTable], codecs: Mapping[str, RowCodec]) -> Iterator[str]:
    """A line for each format and dim. Rows that came quantized would be rounded twice, so they get none."""
    sizes = {name: tables[name].rows * codec.row_bytes for name, codec in codecs.items()}
    found: dict[tuple[str, int, float, float], dict[str, float]] = {}
    for name, codec in codecs.items() if sum(sizes.values()) > _CACHED_BYTES else ():
        format = BY_NAME.get(f"{codec.format.name}x")
        if format and format.suits(codec.dim) and sizes[name] >= _SMALLEST_BYTES and not tables[name].packed:
            twin = RowCodec(name, codec.dim, format.name)
            if _lines(codec) >= _WORTHWHILE * _lines(twin) and (ratio := _error_ratio(tables[name], codec, twin)):
                found.setdefault((format.name, codec.dim, _lines(twin), _lines(codec)), {})[name] = ratio
    for (format_name, _, fewer, more), ratios in found.items():
        yield (
            f"{format_name} would read {fewer:g} cache line{'s' * (fewer > 1)} for a row, not {more:g}, with up to "
            f"{max(ratios.values()):.2f} times the error, if FBGEMM need not read the rows: {shown(list(ratios), 200)}"
        )
