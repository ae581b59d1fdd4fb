"""Rows out of tables, and into shards' files. Bytes are only moved, so nothing is quantized again."""

from collections.abc import Callable, Iterator, Mapping

from cpu_tbe.backends.sharding.columns import cut
from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.table import Table
from cpu_tbe.snapshot.shard_layout import Piece, ShardLayout, piece_key, shard_file
from cpu_tbe.snapshot.tensor_file import Tensor
from cpu_tbe.system.arrays import UINT8, Bytes

Progress = Callable[[int], None]  # is told of bytes of rows as they are written


def piece_blocks(table: Table, piece: Piece, progress: Progress) -> Iterator[Bytes]:
    rows = piece.below(table.rows_to_save())
    for block in row_blocks(len(rows), table.dim):
        packed = cut(table.codec.format, table.block(rows[block]), piece.columns)
        yield packed
        progress(packed.size)


def shard_tensors(
    tables: Mapping[str, Table], layout: ShardLayout, progress: Progress = lambda _: None
) -> dict[str, list[Tensor]]:
    """The contents of each shard's file. Rows are read only as they are written. The caller keeps writers out."""
    files: dict[str, list[Tensor]] = {shard_file(shard): [] for shard in range(layout.shards)}
    for name, table in tables.items():
        saved = table.rows_to_save()
        for piece in layout.tables[name].pieces:
            shape = len(piece.below(saved)), table.codec.format.row_bytes(piece.sizes[1])
            tensor = Tensor(piece_key(piece.shard, name), UINT8, shape, piece_blocks(table, piece, progress))
            files[shard_file(piece.shard)].append(tensor)
    return files
