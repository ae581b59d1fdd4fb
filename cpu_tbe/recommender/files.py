"""A recommender's catalogue, from its file and to Parquet."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.files import digest_of, name_of, read_items
from cpu_tbe.catalogue.store import Catalogue
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.rows import BadFile, ReadOptions
from cpu_tbe.datafiles.sources import Source
from cpu_tbe.errors import Error, unknown
from cpu_tbe.recommender.config import RecommenderConfig
from cpu_tbe.recommender.messages import RecommenderInfo
from cpu_tbe.recommender.parts import RANK, RETRIEVE, Members, Parts, hints_of
from cpu_tbe.recommender.reading import BEHIND, Catalogued
from cpu_tbe.snapshot.folder import sync_folder


def first_items(config: RecommenderConfig, members: Members) -> ItemChange:
    settings, hints = config.catalogue, hints_of(config, (member.model for member in members.values()))
    try:
        items = read_items(settings.file, settings.key, hints, hints.options(ReadOptions(), is_own_file=True))
    except BadFile as error:
        where = " (for a catalogue, such a flag is a key of [catalogue.reading])" * (" --" in str(error))
        raise BadFile(f"{error}{where}") from None
    if absent := settings.types.keys() - {settings.key, *items.columns}:
        raise unknown("column in [catalogue.types]:", min(absent), [settings.key, *items.columns])
    return items


class FileWatch:
    """Whether a catalogue's file still has the contents that it was filled from. An unchanged file is read once."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._last: tuple[list[Source], str] = [], ""

    def differs_from(self, digest: str) -> bool:
        with contextlib.suppress(Error, OSError):  # it is needed no longer
            if (sources := find_sources(self._location)) != self._last[0]:
                self._last = sources, digest_of(sources)
            return self._last[1] != digest
        return False


def describe(readers: Catalogued, watch: FileWatch, digest: str) -> RecommenderInfo:
    parts: Parts
    with readers.lock.without_writers():
        parts, revision, behind = readers.current(), readers.lock.revision, readers.lock.spare[BEHIND]
        layout, count, words = parts.catalogue.layout, parts.catalogue.key_map.count, parts.catalogue.words
        with_vectors = int(np.bitwise_count(parts.vectors.held[:words]).sum()) if parts.vectors else count
    return RecommenderInfo(
        key=layout.key,
        key_type=layout.key_type,
        columns={name: column.type for name, column in layout.columns.items()},
        items=count,
        revision=revision,
        stale_vectors=min(behind, count),
        items_without_vectors=count - with_vectors,
        retrieve=parts.state_of(RETRIEVE),
        rank=parts.state_of(RANK),
        file=name_of(parts.config.catalogue.file),
        file_changed=watch.differs_from(digest),
        reading=msgspec.to_builtins(parts.hints),
    )


def write_parquet(catalogue: Catalogue, path: Path, metadata: Mapping[str, str]) -> None:
    """The file appears whole or not at all. The caller keeps writers out."""
    schema = pa.schema({name: column.type for name, column in catalogue.columns.items()}, dict(metadata))
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("wb") as file:
            with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
                for piece in catalogue.pieces():
                    writer.write_table(pa.table(catalogue.take(catalogue.rows(*piece)), schema))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        sync_folder(path.absolute().parent)
    finally:
        draft.unlink(missing_ok=True)
