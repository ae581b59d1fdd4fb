"""Any input file as pieces or as rows. Its content, not its name, says what it is."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from cpu_tbe.batch.delimited import delimited_pieces
from cpu_tbe.batch.json_lines import json_pieces
from cpu_tbe.batch.lines import PIECE_BYTES, skip_lines
from cpu_tbe.batch.parquet import parquet_pieces
from cpu_tbe.batch.rows import BadFile, Pieces, ReadOptions, Rows, Wanted
from cpu_tbe.batch.sources import Source, find_sources, opened
from cpu_tbe.model.config import InputConfig


def pieces_of(source: Source, wanted: Wanted, options: ReadOptions, threads: int = 1) -> Pieces:
    """None for a blank file, and at least one for any other."""
    with opened(source) as file:
        if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", file.stream.peek(5)):
            yield from parquet_pieces(file, wanted, options, threads)
            return
        file.as_text(options.encoding)
        skip_lines(file, options.skip_lines)
        head, line = file.stream.peek(PIECE_BYTES), options.skip_lines + 1
        if re.match(rb"\s*\[\s*\{", head):
            raise BadFile(f"{source.name} is one JSON array; write one object on each line, as `jq -c '.[]'` does")
        if re.match(rb'\s*((//|#|```).*\s*)?\{\s*["}]', head):
            yield from json_pieces(file, line, wanted, options)
        elif head.strip() or len(head) == PIECE_BYTES:
            yield from delimited_pieces(file, line, wanted, options)


def read_batches(
    location: str | os.PathLike[str],
    config: InputConfig,
    extra: Sequence[str] = (),
    optional: Sequence[str] = (),
    limit: int | None = None,
) -> Iterator[Rows]:
    """The first `limit` rows, or all, with a model's columns and the `extra` ones. A malformed line raises."""
    wanted = Wanted(config, tuple(extra), tuple(optional))
    for source in find_sources(os.fspath(location)):
        for piece in pieces_of(source, wanted, ReadOptions()):
            rows = piece.parse()
            last = limit is not None and rows.size >= limit
            if last:
                rows = _first(rows, limit or 0)
            if rows.rejects:
                raise min(rows.rejects, key=lambda reject: reject.line).error()
            if rows.size:
                yield rows
            if last:
                return
            limit = None if limit is None else limit - rows.size


def _first(rows: Rows, count: int) -> Rows:
    if isinstance(rows.columns, pa.Table):
        columns = rows.columns.slice(0, count)
    else:
        columns = {name: values[:count] for name, values in rows.columns.items()}
    extra = {name: values[:count] for name, values in rows.extra.items()}
    rejects = [reject for reject in rows.rejects if count and reject.line < rows.lines[count - 1]]
    return replace(rows, lines=rows.lines[:count], columns=columns, extra=extra, rejects=rejects)
