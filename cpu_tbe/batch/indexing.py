"""From a catalogue file to a snapshot that has each item's vector in a keyed table."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpu_tbe.batch.compute import with_flat_lists
from cpu_tbe.batch.outputs import Outputs
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.reading import chunks_of, data_files, rows_of
from cpu_tbe.datafiles.rows import BadFile, Faults, ReadOptions, Rows, WantedColumns
from cpu_tbe.datafiles.writing import as_text
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.keys import SPACES, KeyType
from cpu_tbe.embedding.stored_keys import MAX_CAPACITY, Evict, StoredKeys
from cpu_tbe.errors import InvalidInput, check_name, shown
from cpu_tbe.model.files import TableSource, write_snapshot
from cpu_tbe.model.item_tower import Computed
from cpu_tbe.model.item_vectors import MAX_TABLES
from cpu_tbe.model.reshard import sources_of
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.arrays import MAX_INT64, UINT8

_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,18}", re.ASCII)
_WHOLE_FLOAT = re.compile(r"(-?\d{1,15})\.0+", re.ASCII)  # which is still exact


@dataclass(frozen=True)
class IndexOptions:
    """The flags of `cpu-tbe index`."""

    output: str
    key: str
    table: str
    format: str = "int8"
    capacity: int | None = None
    evict: Evict | None = None
    key_type: KeyType | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    ignore_table_log: bool = False


class Indexed(NamedTuple):
    items: int
    dim: int
    key_type: KeyType
    capacity: int
    unknown_values: int


def write_index(model_dir: Path, catalogue: str, target: Path, options: IndexOptions) -> Indexed:
    """The snapshot is not sharded. An earlier table of vectors with the same name is replaced."""
    snapshot, name = Root(model_dir).newest(), check_name("table", options.table)
    manifest = snapshot.manifest
    others = tuple(record for record in manifest.vectors if record.table != name)
    if name in manifest.tables and len(others) == len(manifest.vectors):
        raise InvalidInput(f"the model already has a table {name!r}; give --table another name")
    if len(others) >= MAX_TABLES:
        raise InvalidInput(f"the model already has {MAX_TABLES} tables of vectors, which is the limit")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):  # before the long part
        raise InvalidInput(f"{target} already exists, and a snapshot is never modified; name a new folder")
    pinned = PinnedModel(snapshot, copy=False)
    (tower := pinned.model.item_tower(options.output)).check_searchable()
    record, dim = tower.record(name), tower.dim
    codec, outputs = RowCodec(name, dim, options.format), Outputs.of(snapshot, None, outputs={options.output: "vector"})
    texts, blocks, unknown_values = list[str](), [], 0
    for rows, computed in _computed(pinned, outputs, catalogue, options):
        texts += (keys := _key_texts(rows, options))
        blocks.append(np.empty((rows.size, codec.row_bytes), UINT8))
        codec.encode(computed.vectors, blocks[-1], lambda row, keys=keys: f"of key {shown(keys[row])}")  # type: ignore[misc]
        unknown_values += computed.unknown_values
    if not texts:
        raise BadFile(f"{catalogue} has no rows")
    capacity = options.capacity or min(2 * len(texts), MAX_CAPACITY)
    stored = StoredKeys.of(name, len(texts), _keys(texts, options), capacity, options.evict, None, options.key_type)
    if len(set(listed := stored.keys.tolist())) < len(listed):
        key, count = Counter[int | str](listed).most_common(1)[0]
        raise BadFile(f"{catalogue}: {count:,} rows have {shown(key)} in column {options.key!r}; each item needs one")
    tables = [table for table in pinned.model.tbe.tables.values() if table.name != name]
    sources = [*sources_of(tables, manifest), TableSource(codec, len(texts), blocks, keys=stored)]
    definition = replace(pinned.model.definition, vectors=(*others, record))
    write_snapshot(target, sources, definition, manifest.includes, lambda _: pinned.check_unchanged())
    return Indexed(len(texts), dim, stored.settings.type, capacity, unknown_values)


def _computed(
    pinned: PinnedModel, outputs: Outputs, catalogue: str, options: IndexOptions
) -> Iterator[tuple[Rows, Computed]]:
    wanted = WantedColumns(outputs.config, (options.key,), rows_per_chunk=outputs.rows_per_chunk)
    for source in data_files(find_sources(catalogue, options.ignore_table_log), wanted, options.reading):
        for chunk in chunks_of(source, wanted, options.reading):
            rows = rows_of(chunk, pinned.model.encoder.known_texts)
            faults, tower = Faults(), pinned.model.item_tower(options.output)
            computed = tower.compute(tower.encode(with_flat_lists(pinned.model, rows.columns, faults)))
            faults = {fault.row: (fault.column or None, fault.problem) for fault in computed.faults} | faults
            first = [rows.reject(row, *fault) for row, fault in sorted(faults.items())[:1]]
            if rejects := rows.rejects + first:
                raise min(rejects, key=lambda reject: reject.line).error()
            yield rows, computed
        if source.has_changed():
            raise BadFile(f"{source.name} changed while it was being read")


def _key_texts(rows: Rows, options: IndexOptions) -> list[str]:
    if (column := rows.extra[options.key]).type.num_fields:
        raise BadFile(f"{rows.file}: column {options.key!r} is {column.type}, and a key is an integer or text")
    texts = [(text or "").strip(SPACES.decode()) for text in as_text(column).to_pylist()]
    if "" in texts:
        raise rows.reject(texts.index(""), options.key, "an item needs a key").error()
    return texts


def _keys(texts: Sequence[str], options: IndexOptions) -> Sequence[int | str]:
    """Text such as 007 stays text, as its number would lose the zeros."""
    if options.key_type == "text":
        return texts
    whole = [found[1] if (found := _WHOLE_FLOAT.fullmatch(text)) else text for text in texts]
    if options.key_type == "int64":
        return whole
    if not all(_PLAIN_INTEGER.fullmatch(text) and -MAX_INT64 - 1 <= int(text) <= MAX_INT64 for text in whole):
        return texts
    if whole != texts:
        example = next(text for text, number in zip(texts, whole, strict=True) if text != number)
        raise BadFile(f"column {options.key!r}: {shown(example)} could be a number or text; say which with --key-type")
    return list(map(int, texts))
