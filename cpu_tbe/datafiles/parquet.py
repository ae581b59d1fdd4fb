"""Parquet. Columns keep the types that the file declares."""

import os
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cpu_tbe.datafiles import spelling
from cpu_tbe.datafiles.rows import BadFile, Chunk, Chunks, ReadOptions, Rows, WantedColumns
from cpu_tbe.datafiles.sources import OpenFile
from cpu_tbe.errors import printable

_CHUNK_BYTES, _SAMPLE_ROWS = 8 << 20, 256
_BUFFER_BYTES = 64 << 10  # for each column; without one, Arrow holds a whole row group


@dataclass(frozen=True)
class ParquetChunk(Chunk):
    batch: pa.RecordBatch
    first_row: int
    stored_names: dict[str, str]

    def parse(self) -> Rows:
        try:
            for column in self.batch.columns:  # Arrow's reader does not check that text is UTF-8
                if column.type not in (pa.string(), pa.large_string()) or not spelling.text_bytes(column).isascii():
                    column.validate(full=True)
        except pa.ArrowInvalid as error:
            cause = printable(str(error))
            raise BadFile(f"{self.file} is damaged at or after row {self.first_row:,}: {cause}") from None
        named = {name: self.batch.column(stored) for name, stored in self.stored_names.items()}
        columns, extra = self.wanted.split(named)
        if self.options.missing:
            columns = {name: _without_markers(column, self.options) for name, column in columns.items()}
        lines = np.arange(self.first_row, self.first_row + len(self.batch))
        return Rows(self.file, "row", lines, columns, extra, self._text_of)

    def _text_of(self, row: int) -> str:
        values = {name: as_python(self.batch.column(name)[row]) for name in self.batch.schema.names}
        return msgspec.json.encode(values, enc_hook=str).decode()


def _without_markers(column: pa.Array, options: ReadOptions) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return spelling.without_markers(column.cast(pa.large_string()), options.missing)
    if not (options.missing_numbers and (pa.types.is_integer(kind) or pa.types.is_floating(kind))):
        return column
    values, marked = np.asarray(pc.coalesce(column, pa.scalar(0).cast(kind))), np.asarray(column.is_null())
    for number in options.missing_numbers:
        with np.errstate(over="ignore"):
            marked = marked | (np.isnan(values) if number != number else values == number)
    return pa.array(values, mask=marked)


def as_python(value: pa.Scalar) -> object:
    try:
        return value.as_py()
    except (ValueError, OverflowError):  # nanoseconds, or a year that Python lacks
        return value.cast(pa.string()).as_py()


def _rows_per_chunk(reader: pq.ParquetFile, columns: list[str], most: int) -> int:
    """Fewer where rows are long, as with histories of thousands of ids.

    It measures some rows, as Arrow aborts the process when asked for a damaged column's metadata.
    """
    sizes = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
    if max(sizes, default=0) <= _SAMPLE_ROWS:
        return most
    sample = next(reader.iter_batches(_SAMPLE_ROWS, [sizes.index(max(sizes))], columns, use_threads=False), None)
    if sample is None:
        return most
    size = sum(column.nbytes for column in sample.columns if not pa.types.is_dictionary(column.type))
    return int(max(1, min(most, _CHUNK_BYTES * len(sample) // max(1, size))))


def _index_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps an index of evenly spaced integers in the metadata alone, even one that was a column of ids."""
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        return {name: values} if isinstance(name, str) and name not in schema.names and len(values) == rows > 0 else {}
    except (TypeError, KeyError, ValueError, OverflowError):  # no such index
        return {}


def parquet_chunks(file: OpenFile, wanted: WantedColumns, options: ReadOptions, threads: int) -> Chunks:
    name, content = file.source.name, file.seekable()
    if file.source.filesystem is None and getattr(content, "name", None) == file.source.path:
        content = pa.OSFile(os.fsencode(file.source.path))  # so that reading needs no GIL
    settings = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with content, pq.ParquetFile(content, **settings) as reader:
        schema, total = reader.schema_arrow, reader.metadata.num_rows
        ranges = _index_ranges(schema, total)
        names = [*schema.names, *ranges]
        stored = {column: names[position] for column, position in wanted.locate(names, name).items()}
        columns = [column for column in dict.fromkeys(stored.values()) if column not in ranges]
        size, done = _rows_per_chunk(reader, columns, wanted.rows_per_chunk), 0
        # Group by group: one reader over all of them keeps what it has read.
        for group in range(reader.num_row_groups):
            for batch in reader.iter_batches(size, [group], columns, use_threads=threads > 2):
                for column in ranges.keys() & stored.values():
                    batch = batch.append_column(column, pa.array(ranges[column][done : done + len(batch)]))
                yield ParquetChunk(name, wanted, options, (done + len(batch)) / max(1, total), batch, done + 1, stored)
                done += len(batch)
        if done != total:
            raise BadFile(f"{name} is damaged: it has {done:,} rows, but its footer says {total:,}")
        if not done:
            yield ParquetChunk(name, wanted, options, 1.0, pa.RecordBatch.from_pylist([], schema), 1, stored)
