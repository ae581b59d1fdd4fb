"""Any input file as chunks or as rows. Its content, not its name, says what it is."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from cpu_tbe.datafiles.delimited import DelimitedChunk, delimited_chunks
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.json_lines import json_chunks
from cpu_tbe.datafiles.lines import CHUNK_BYTES, skip_lines
from cpu_tbe.datafiles.parquet import parquet_chunks
from cpu_tbe.datafiles.rows import BadFile, Chunk, Chunks, ReadOptions, Rows, WantedColumns, normalized
from cpu_tbe.datafiles.sources import Source, opened
from cpu_tbe.datafiles.text import is_unicode
from cpu_tbe.datafiles.typed_values import read_typed_values
from cpu_tbe.inputs.encoder import KnownTexts
from cpu_tbe.snapshot.config import InputConfig

# Checksums, notes, backups and unfinished copies.
_NEVER_DATA = re.compile(
    r"(readme|license|success|\w+sums)(\.txt)?|thumbs\.db|desktop\.ini|~\$.*|.*(~|\._copying_|:zone\.identifier)"
    r"|.*\.(crc|md5|sha\d+|md|pbtxt|metadata|dvc)|.*\.\w+\.(tmp|bak|inprogress|crdownload)"
)
_SELDOM_DATA = re.compile(
    r"(.*(manifest|schema|metadata)|dataset_info|state|mltable)(\.json|\.txt)?|.*(\.ya?ml|\.avsc|-manifest\.csv)"
)


def chunks_of(source: Source, wanted: WantedColumns, options: ReadOptions, threads: int = 1) -> Chunks:
    """A blank file has no chunks, and any other has at least one."""
    with opened(source) as file:
        folders = {normalized(name): value for name, value in file.partition.items()}
        partition = {name: folders[normalized(name)] for name in wanted.known if normalized(name) in folders}
        wanted = replace(wanted, partition=partition)
        if not all(is_unicode(value or "") for value in wanted.partition.values()):
            raise BadFile(f"{source.name}: a folder's name gives a column, but is not UTF-8; rename it")
        if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", file.stream.peek(5)):
            yield from parquet_chunks(file, wanted, options, threads)
            return
        file.as_text(options.encoding)
        skip_lines(file, options.skip_lines)
        beginning, line = file.stream.peek(CHUNK_BYTES), options.skip_lines + 1
        if re.match(rb"\s*\[\s*\{", beginning):
            raise BadFile(f"{source.name} is one JSON array; write one object on each line, as `jq -c '.[]'` does")
        if re.match(rb'\s*((//|#|```).*\s*)?\{\s*["}]', beginning):
            yield from json_chunks(file, line, wanted, options)
        elif beginning.strip() or len(beginning) == CHUNK_BYTES:
            yield from delimited_chunks(file, line, wanted, options)


def rows_of(chunk: Chunk, known_texts: Mapping[str, KnownTexts]) -> Rows:
    """A chunk's rows, with the columns that its folders give, and the same values whatever its format."""
    rows, wanted, options = chunk.parse(), chunk.wanted, chunk.options
    untyped = list(rows.columns) if isinstance(chunk, DelimitedChunk) else []
    for name, value in wanted.partition.items():
        if name in wanted.inputs and name not in rows.columns:
            rows.columns[name] = pa.repeat(pa.scalar(None if value in options.missing else value, "string"), rows.size)
            untyped.append(name)
        if name in (*wanted.extra, *wanted.optional) and name not in rows.extra:
            rows.extra[name] = pa.repeat(pa.scalar(value, "string"), rows.size)
    read_typed_values(rows, untyped, wanted.config, known_texts, options)
    return rows


def data_files(sources: Sequence[Source], wanted: WantedColumns, options: ReadOptions) -> list[Source]:
    """Without what tools leave beside their data. Any other stray file is refused now, not halfway through a job."""
    named = [(source, os.path.basename(source.path).lower()) for source in sources]
    named = [(source, name) for source, name in named if not _NEVER_DATA.fullmatch(name)] or named
    if all(_SELDOM_DATA.fullmatch(name) for _, name in named):
        return [source for source, _ in named]
    found, tried = [], set[str]()
    for source, name in named:
        # The parts of one data set differ only in the numbers in their names, so trying one is enough.
        pattern, seldom = re.sub(r"[0-9a-f]+", "", name), _SELDOM_DATA.fullmatch(name)
        try:
            if source.size and (seldom or (tried and pattern not in tried)):
                next(chunks_of(source, wanted, options), None)
        except BadFile as error:
            if not seldom:
                raise BadFile(f"{error} (if this file is not data, name the others with a glob)") from None
        else:
            found.append(source)
            tried.add(pattern)
    return found


def read_batches(
    location: str | os.PathLike[str],
    config: InputConfig,
    extra: Sequence[str] = (),
    optional: Sequence[str] = (),
    limit: int | None = None,
    known_texts: Mapping[str, KnownTexts] | None = None,
) -> Iterator[Rows]:
    """The first `limit` rows, or all, with a model's columns and the `extra` ones. A malformed line raises."""
    wanted, options = WantedColumns(config, tuple(extra), tuple(optional)), ReadOptions()
    for source in data_files(find_sources(os.fspath(location)), wanted, options):
        for chunk in chunks_of(source, wanted, options):
            rows = rows_of(chunk, known_texts or {})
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
    columns = {name: values[:count] for name, values in rows.columns.items()}
    extra = {name: values[:count] for name, values in rows.extra.items()}
    rejects = [reject for reject in rows.rejects if count and reject.line < rows.lines[count - 1]]
    return replace(rows, lines=rows.lines[:count], columns=columns, extra=extra, rejects=rejects)
