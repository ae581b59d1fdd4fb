"""Output formats. Each batch is encoded by itself, on any core, and a file is those bytes end to end."""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cpu_tbe.datafiles.json_lines import RAW_JSON
from cpu_tbe.datafiles.parquet import as_python
from cpu_tbe.datafiles.spelling import text_bytes
from cpu_tbe.errors import InvalidInput, shown

_KINDS = {"csv": "csv", "tsv": "tsv", "jsonl": "jsonl", "ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
# Each of these formats reads members that follow one another as one stream.
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gz": lambda data: gzip.compress(data, 3, mtime=0),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=1),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
_ROW_GROUP_BYTES = 4 << 20
_FORMULA = r"^(\s*[=@]|[\t\r]|\s*[-+].)"
_NUMBER = r"^\s*[-+][\d.,]*([eE][-+]?\d+)?\s*$"
_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_to_json = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True)
class OutputFormat:
    kind: str
    compression: str | None = None
    escape_formulas: bool = False
    for_terminal: bool = False

    @classmethod
    def of(cls, path: str, kind: str | None = None, escape_formulas: bool = False) -> "OutputFormat":
        """By the file's extension, unless `kind` says."""
        suffixes = [suffix[1:].lower() for suffix in Path(path).suffixes]
        compression = suffixes.pop() if suffixes and suffixes[-1] in _COMPRESSORS else None
        kind = _KINDS.get(kind or "".join(suffixes[-1:]))
        if kind is None or (kind == "parquet" and compression):
            raise InvalidInput(
                f"cannot tell what to write to {shown(path)}: end its name in .parquet, or in .csv, .tsv or .jsonl "
                "with .gz, .zst, .bz2 or .xz after it if you like"
            )
        return cls(kind, compression, escape_formulas)

    @property
    def separator(self) -> str | None:
        return {"csv": ",", "tsv": "\t"}.get(self.kind)

    def header(self, schema: pa.Schema, vectors: frozenset[str]) -> bytes:
        if self.separator is None:
            return b"" if self.kind == "parquet" else self._packed(b"")
        names = [[name] for name in flat_names(schema, vectors)]
        return self.encode(pa.RecordBatch.from_arrays(names, [""] * len(names)), frozenset())

    def encode(self, batch: pa.RecordBatch, vectors: frozenset[str]) -> bytes:
        """`vectors` names the embeddings. For Parquet this is an Arrow stream, which `write_parquet` finishes."""
        if not len(batch):
            return b""
        if self.kind == "parquet":
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            return bytes(sink.getvalue())
        parts: list[Any] = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if self.separator is None:
                value = _join("[", _numbers(column, ","), "]") if name in vectors else _json(column)
                parts += [f"{',' if parts else '{'}{_to_json(name).decode()}:", value]
            else:
                value = _numbers(column, self.separator) if name in vectors else self._cells(column)
                parts += [self.separator, value] if parts else [value]
        lines = _join(*parts, "\n" if self.separator else "}\n")
        if self.for_terminal:
            lines = pc.replace_substring_regex(lines, _CONTROLS, "\ufffd")
        return self._packed(text_bytes(lines))

    def _cells(self, column: pa.Array) -> pa.Array:
        text = as_text(column).fill_null("")
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            return text
        if self.escape_formulas and (risky := formulas(text)) is not None:
            text = pc.if_else(risky, _join("'", text), text)
        content = text_bytes(text)
        if not any(mark in content for mark in f'"\r\n{self.separator}'.encode()):
            return text
        quoted = _join('"', pc.replace_substring(text, '"', '""'), '"')
        return pc.if_else(pc.match_substring_regex(text, f'["\r\n{self.separator}]'), quoted, text)

    def _packed(self, data: bytes) -> bytes:
        return _COMPRESSORS[self.compression](data) if self.compression else data


def flat_names(schema: pa.Schema, vectors: frozenset[str]) -> Iterator[str]:
    """In delimited text an embedding takes a column for each of its values."""
    for field in schema:
        yield from (f"{field.name}_{n}" for n in range(field.type.list_size)) if field.name in vectors else [field.name]


def formulas(text: pa.Array) -> pa.Array | None:
    """Which values a spreadsheet would run, not show; None if there is none."""
    content = text_bytes(text)
    if not any(mark in content for mark in b"=@+-\t\r"):
        return None
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return risky if pc.any(risky).as_py() else None


def _join(*parts: Any) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _numbers(vectors: pa.Array, separator: str) -> pa.Array:
    """Arrow writes the fewest digits that read back as the same float32."""
    bounds = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.type.list_size
    return pc.binary_join(pa.ListArray.from_arrays(bounds, vectors.flatten().cast(pa.string())), separator)


def _each_as_json(column: pa.Array) -> pa.Array:
    try:
        values = column.to_pylist()
    except (ValueError, OverflowError):
        values = list(map(as_python, column))
    return pa.array(list(map(_to_json, values)), pa.string())


def as_text(column: pa.Array) -> pa.Array:
    """Text as it is, numbers in full, and anything nested as JSON."""
    if column.type == RAW_JSON:
        raw = column.storage
        if b"\\" in text_bytes(raw):
            values = [msgspec.json.decode(item) if item and item[0] == '"' else item for item in raw.to_pylist()]
            text = pa.array(values, pa.string())
        else:
            text = pc.utf8_trim(raw, '"')
        return pc.if_else(pc.equal(raw, "null"), pa.scalar(None, pa.string()), text)
    if not isinstance(column.type, pa.BaseExtensionType):
        try:
            return column.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    return as_text(_each_as_json(column).cast(RAW_JSON))


def _json(column: pa.Array) -> pa.Array:
    kind, types = column.type, pa.types
    if kind == RAW_JSON:
        text = pc.replace_substring_regex(column.storage, "[\r\n]", " ")  # which JSON has only between tokens
    elif types.is_floating(kind):
        text = pc.if_else(pc.is_finite(column.cast(pa.float64())), as_text(column), pa.scalar(None, pa.string()))
    elif types.is_integer(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        text = as_text(column)
    elif types.is_nested(kind):
        text = _each_as_json(column)
    elif types.is_dictionary(kind):
        text = _json(column.dictionary_decode())
    else:
        text = as_text(column)
        needs_escapes = text_bytes(text).translate(None, _PLAIN_IN_JSON)
        text = _each_as_json(text) if needs_escapes else _join('"', text, '"')
    return text.fill_null("null")


_PLAIN_IN_JSON = bytes(byte for byte in range(32, 256) if byte not in b'"\\')


def spooled(path: Path) -> Iterator[pa.RecordBatch]:
    """The batches that `OutputFormat("parquet")` encoded into a file."""
    with pa.OSFile(os.fsencode(path)) as file:
        while file.tell() < file.size():
            yield from pa.ipc.open_stream(file)


def write_parquet(batches: Iterator[pa.RecordBatch], schema: pa.Schema, path: Path, floats: frozenset[str]) -> None:
    """`floats` names the columns of scores and embeddings, which repeat too little for a dictionary."""
    repeating = [name for name in schema.names if name not in floats]
    # As bytes, since Arrow takes any other path to be UTF-8.
    with (
        pa.OSFile(os.fsencode(path), "wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=repeating, write_page_checksum=True) as writer,
    ):
        group, size = [], 0
        for batch in batches:
            group.append(batch.cast(schema))
            size += batch.nbytes
            if size >= _ROW_GROUP_BYTES * min(len(schema), 16):
                writer.write_table(pa.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
