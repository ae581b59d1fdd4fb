"""Copying a snapshot into another layout."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from cpu_tbe.backends.choose import open_store
from cpu_tbe.backends.sharding.files import Progress, piece_blocks, shard_tensors
from cpu_tbe.embedding.table import Table
from cpu_tbe.model.files import TableSource, load_contents, write_snapshot
from cpu_tbe.snapshot.folder import map_verified
from cpu_tbe.snapshot.manifest import Manifest, read_manifest
from cpu_tbe.snapshot.shard_layout import ShardLayout, whole


def sources_of(tables: Iterable[Table], manifest: Manifest, progress: Progress = lambda _: None) -> list[TableSource]:
    """To copy a snapshot's unchanged tables, with what it says of their conversion."""
    sources = []
    for table in tables:
        blocks = piece_blocks(table, whole(table.stored_rows, table.dim, 0).pieces[0], progress)
        quantization = partial(getattr, manifest.tables[table.name], "quantization")
        sources.append(replace(TableSource.of(table), blocks=blocks, quantization=quantization))
    return sources


def reshard(source: Path, target: Path, layout: ShardLayout | None, progress: Progress = lambda _: None) -> None:
    """Copy a snapshot, sharded or not, into another layout, or with None into an unsharded one."""
    manifest = read_manifest(source)
    listed, definition = load_contents(
        open_store(source, manifest), map_verified
    )  # or damage would get a new, sound checksum
    tables = {table.name: table for table in listed}
    shards = (layout, shard_tensors(tables, layout, progress)) if layout else None
    write_snapshot(target, sources_of(listed, manifest, progress), definition, manifest.includes, shards=shards)
