"""Rows out of tables, and into shards' files. Bytes are only moved, so nothing is quantized again."""

from collections.abc import Callable, Iterator, Mapping

from cpu_tbe.arrays import UINT8, Bytes, Ints
from cpu_tbe.sharding.columns import cut
from cpu_tbe.sharding.layout import Layout, Piece, piece_key, shard_file
from cpu_tbe.sharding.store import ShardedStore
from cpu_tbe.store.tensor_file import Tensor
from cpu_tbe.table import Table, row_blocks

Progress = Callable[[int], None]  # is told of bytes of rows as they are written


def rows_of(table: Table, stored: slice | Ints) -> Bytes:
    """Packed rows of a table that is sharded or in memory, and that nobody is updating."""
    if not isinstance(table._store, ShardedStore):
        return table._data[stored]
    if isinstance(stored, slice):
        return table._store.read(table, range(table.stored_rows)[stored], range(table.dim))
    return table._store.take(table, stored)


def piece_blocks(table: Table, piece: Piece, progress: Progress) -> Iterator[Bytes]:
    for block in row_blocks(len(piece.rows), table.dim):
        rows = piece.rows[block]
        if isinstance(table._store, ShardedStore):
            packed = table._store.read(table, rows, piece.columns)
        else:
            packed = cut(table._codec.format, table._data[rows.start : rows.stop], piece.columns)
        yield packed
        progress(packed.size)


def shard_tensors(
    tables: Mapping[str, Table], layout: Layout, progress: Progress = lambda _: None
) -> dict[str, list[Tensor]]:
    """The contents of each shard's file. Rows are read only as they are written."""
    files: dict[str, list[Tensor]] = {shard_file(shard): [] for shard in range(layout.shards)}
    for name, table in tables.items():
        for piece in layout.tables[name].pieces:
            shape = piece.sizes[0], table._codec.format.row_bytes(piece.sizes[1])
            tensor = Tensor(piece_key(piece.shard, name), UINT8, shape, piece_blocks(table, piece, progress))
            files[shard_file(piece.shard)].append(tensor)
    return files
