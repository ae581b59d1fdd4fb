"""Copying a snapshot into another layout."""

from functools import partial
from pathlib import Path

from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.model.manifest import read_manifest
from cpu_tbe.model.storage import TableSource, read_parts, read_tables, write_snapshot
from cpu_tbe.sharding.files import Progress, piece_blocks, shard_tensors
from cpu_tbe.sharding.layout import Layout, whole
from cpu_tbe.store.snapshot import load_tensors, map_verified


def reshard(source: Path, target: Path, layout: Layout | None, progress: Progress = lambda _: None) -> None:
    """Copy a snapshot, sharded or not, into another layout, or with None into an unsharded one."""
    manifest = read_manifest(source)
    tensors = load_tensors(source, manifest.files, map_verified)  # or damage would get a new, sound checksum
    try:
        tables, parts = {table.name: table for table in read_tables(manifest, tensors)}, read_parts(manifest, tensors)
    except Error as error:
        raise SnapshotError(f"snapshot {source} is unusable: {error}") from None
    sources = []
    for name, table in tables.items():
        blocks = piece_blocks(table, whole(table.stored_rows, table.dim, 0).pieces[0], progress)
        quantization = partial(getattr, manifest.tables[name], "quantization")
        sources.append(TableSource(table._codec, table.stored_rows, blocks, table.pruning, quantization))
    shards = (layout, shard_tensors(tables, layout, progress)) if layout else None
    write_snapshot(target, sources, parts, manifest.producers, shards=shards)
