"""Choosing a layout, from the tables' shapes alone."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from cpu_tbe.backends.sharding.errors import DoesNotFit
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.shard_layout import MAX_SHARDS, Piece, ShardLayout, Split, whole
from cpu_tbe.snapshot.table_record import TableRecord
from cpu_tbe.system.arrays import MAX_INT64, as_count

Tables: TypeAlias = Mapping[str, TableRecord]
Splitter: TypeAlias = Callable[[TableRecord, list[int]], Split]  # takes the shards, least loaded first

WAYS = ("auto", "table", "row", "column")
_BALANCED = 1.1  # the fullest shard over the mean
_NARROWEST_BYTES = 32  # below this, a column piece is mostly its copy of the header and a wasted cache line


def _nbytes(table: TableRecord) -> int:
    return table.rows * format_named(table.format).row_bytes(table.dim)


def _by_rows(table: TableRecord, shards: list[int]) -> Split:
    """TorchRec's blocks: rounded up, so the last ones may be short or empty."""
    block = -(-table.rows // len(shards))
    bounds = [min(shard * block, table.rows) for shard in range(len(shards) + 1)]
    pieces = [
        Piece(shard=shard, offsets=(start, 0), sizes=(stop - start, table.dim))
        for shard, (start, stop) in enumerate(itertools.pairwise(bounds))
    ]
    return Split(type="row_wise", pieces=pieces)


def _by_columns(table: TableRecord, shards: list[int]) -> Split:
    """As evenly as whole bytes or blocks allow."""
    step = format_named(table.format).column_step
    chosen = sorted(shards[: -(-table.dim // step)])
    each, extra = divmod(-(-table.dim // step), len(chosen))
    bounds = [min((n * each + min(n, extra)) * step, table.dim) for n in range(len(chosen) + 1)]
    pieces = [
        Piece(shard=shard, offsets=(0, start), sizes=(table.rows, stop - start))
        for shard, (start, stop) in zip(chosen, itertools.pairwise(bounds), strict=True)
    ]
    return Split(type="column_wise", pieces=pieces)


def _by_columns_if_wide(table: TableRecord, shards: list[int]) -> Split:
    """Columns keep a lookup's bits and spread hot rows, so they come first."""
    format = format_named(table.format)
    each, extra = divmod(-(-table.dim // format.column_step), len(shards))
    is_wide = each * format.column_step * format.bits >= 8 * _NARROWEST_BYTES
    return (_by_columns if is_wide and not extra else _by_rows)(table, shards)


def _arrange(tables: Tables, shards: int, to_split: int, splitter: Splitter) -> ShardLayout:
    """Split the `to_split` largest tables, then give each other one, largest first, to the emptiest shard."""
    names, splits, loads = sorted(tables, key=lambda name: -_nbytes(tables[name])), {}, [0] * shards
    for name in names[:to_split]:
        splits[name] = splitter(tables[name], sorted(range(shards), key=loads.__getitem__))
        for piece in splits[name].pieces:
            loads[piece.shard] += piece.nbytes(tables[name].format)
    emptiest = sorted((load, shard) for shard, load in enumerate(loads))
    for name in names[to_split:]:
        table, (load, shard) = tables[name], emptiest[0]
        splits[name] = whole(table.rows, table.dim, shard)
        heapq.heapreplace(emptiest, (load + _nbytes(table), shard))
    return ShardLayout(shards=shards, tables={name: splits[name] for name in tables})


def _candidates(tables: Tables, shards: int, by: str) -> Iterator[ShardLayout]:
    """In order of preference: a whole table costs a request the least."""
    if by != "auto":
        yield _arrange(tables, shards, 0 if by == "table" else len(tables), _by_rows if by == "row" else _by_columns)
        return
    count = 0
    while True:
        yield _arrange(tables, shards, count, _by_columns_if_wide)
        yield _arrange(tables, shards, count, _by_rows)  # without the copies of the headers
        if count == len(tables):
            return
        count = min(count + 1 + count // 8, len(tables))


def _best(tables: Tables, shards: int, by: str, limit: int | None) -> tuple[int, ShardLayout]:
    """The first layout that is balanced and fits, or else the one whose fullest shard is smallest; and that size."""
    tried = []
    for layout in _candidates(tables, shards, by):
        loads = layout.loads(tables)
        if max(loads) <= _BALANCED * sum(loads) / shards and (limit is None or max(loads) <= limit):
            return max(loads), layout
        tried.append((max(loads), layout))
    return min(tried, key=lambda entry: entry[0])


def plan_layout(tables: Tables, shards: int | None, by: str = "auto", limit: int | None = None) -> ShardLayout:
    """`limit` is for the bytes of rows on one shard. Without `shards`, it decides how many there are."""
    if by not in WAYS:
        raise unknown("way to shard", by, WAYS)
    total = sum(map(_nbytes, tables.values()))
    if limit is not None:
        as_count(limit, "the limit for a shard's bytes", 1, MAX_INT64)
    if shards is not None:
        count = most = as_count(shards, "the number of shards", 1, MAX_SHARDS)
    elif limit is not None:
        count, most = min(max(1, -(-total // limit)), MAX_SHARDS), MAX_SHARDS
    else:
        raise InvalidInput("give the number of shards (--shards), a limit for each (--max-shard-bytes), or both")
    while True:
        fullest, layout = _best(tables, count, by, limit)
        if limit is None or fullest <= limit:
            return layout
        if count == most:
            shard = layout.loads(tables).index(fullest)
            pieces = layout.on(shard)
            largest = max(pieces, key=lambda name: pieces[name].nbytes(tables[name].format))
            raise DoesNotFit(
                f"the tables' {total:,} bytes do not fit {count:,} shards of {limit:,}: shard {shard} would hold "
                f"{fullest:,}, with {pieces[largest].nbytes(tables[largest].format):,} of table {largest!r}; allow more"
                + (" shards or more bytes" if by in ("auto", "row") else ", or shard by auto or by row")
            )
        count = min(count + 1 + count // 32, most)
