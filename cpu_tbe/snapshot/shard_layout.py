"""Which part of each table lies on which shard: the `sharding` key of a manifest."""

from collections.abc import Container, Mapping
from typing import Literal, TypeAlias

from msgspec.structs import replace

from cpu_tbe.errors import SnapshotError, shown
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.config import Settings
from cpu_tbe.snapshot.table_record import TableRecord

MAX_SHARDS = 1024
ShardingType: TypeAlias = Literal["table_wise", "row_wise", "column_wise"]


class Piece(Settings, frozen=True, kw_only=True):
    """A rectangle of one table: stored rows, by columns counted in values."""

    shard: int
    offsets: tuple[int, int]
    sizes: tuple[int, int]

    @property
    def rows(self) -> range:
        return range(self.offsets[0], self.offsets[0] + self.sizes[0])

    @property
    def columns(self) -> range:
        return range(self.offsets[1], self.offsets[1] + self.sizes[1])

    def below(self, stop: int) -> range:
        """Its rows before that one, from which a keyed table's are spare."""
        return range(self.rows.start, min(self.rows.stop, stop))

    def nbytes(self, format: str) -> int:
        return self.sizes[0] * format_named(format).row_bytes(self.sizes[1])


class Split(Settings, frozen=True, kw_only=True):
    """A table's pieces, in order and each on a shard of its own."""

    type: ShardingType
    pieces: list[Piece]


class ShardLayout(Settings, frozen=True, kw_only=True):
    shards: int
    tables: dict[str, Split]

    def on(self, shard: int) -> dict[str, Piece]:
        """The shard's piece of each table that it has."""
        return {name: piece for name, split in self.tables.items() for piece in split.pieces if piece.shard == shard}

    def with_rows(self, table: str, rows: int) -> "ShardLayout":
        """The table grown to so many rows: its last piece of rows does, or each piece of columns."""
        split = self.tables[table]
        kept = len(split.pieces) - 1 if split.type == "row_wise" else 0
        grown = [replace(piece, sizes=(int(rows) - piece.offsets[0], piece.sizes[1])) for piece in split.pieces[kept:]]
        return replace(self, tables=self.tables | {table: replace(split, pieces=split.pieces[:kept] + grown)})

    def loads(self, tables: Mapping[str, TableRecord]) -> list[int]:
        """The bytes of rows on each shard."""
        loads = [0] * self.shards
        for name, split in self.tables.items():
            for piece in split.pieces:
                loads[piece.shard] += piece.nbytes(tables[name].format)
        return loads


def shard_file(shard: int) -> str:
    return f"shard-{shard}.safetensors"


def piece_key(shard: int, table: str) -> str:
    return f"shards/{shard}/{table}"


def whole(rows: int, dim: int, shard: int) -> Split:
    return Split(type="table_wise", pieces=[Piece(shard=shard, offsets=(0, 0), sizes=(rows, dim))])


def check_layout(layout: ShardLayout, tables: Mapping[str, TableRecord], files: Container[str]) -> None:
    """Raise unless every value of every table is on exactly one shard."""
    if not 1 <= layout.shards <= MAX_SHARDS:
        raise SnapshotError(f"it has {shown(layout.shards)} shards, outside [1, {MAX_SHARDS}]")
    for shard in range(layout.shards):
        if shard_file(shard) not in files:
            raise SnapshotError(f"shard {shard} is missing: the manifest does not list {shard_file(shard)}")
    for name in layout.tables.keys() ^ tables.keys():
        raise SnapshotError(f"table {shown(name)} {'is on no shard' if name in tables else 'is unknown'}")
    for name, split in layout.tables.items():
        try:
            _check_split(split, tables[name], layout.shards)
        except SnapshotError as error:
            raise SnapshotError(f"table {shown(name)}: {error}") from None


def _check_split(split: Split, table: TableRecord, shards: int) -> None:
    along, unit, other = (1, "columns", "rows") if split.type == "column_wise" else (0, "rows", "columns")
    shape, end, used = (table.rows, table.dim), 0, set()
    if not split.pieces or (split.type == "table_wise" and len(split.pieces) > 1):
        raise SnapshotError(f"it is {split.type}, and cannot have {len(split.pieces)} pieces")
    for piece in split.pieces:
        start, size, where = piece.offsets[along], piece.sizes[along], f"its piece on shard {piece.shard}"
        if not 0 <= piece.shard < shards:
            raise SnapshotError(f"shard {piece.shard} is missing: the shards are [0, {shards})")
        if piece.shard in used:
            raise SnapshotError(f"it has two pieces on shard {piece.shard}")
        if (piece.offsets[1 - along], piece.sizes[1 - along]) != (0, shape[1 - along]):
            raise SnapshotError(f"it is {split.type}, but {where} does not have exactly its {shape[1 - along]} {other}")
        if start > end:
            raise SnapshotError(f"a gap: {unit} [{end}, {start}), before {where}, are on no shard")
        if start < end:
            raise SnapshotError(f"an overlap: {where} starts at {start}, but {unit} up to {end} come before it")
        if piece.sizes[0] < 0 or piece.sizes[1] < 1 or piece.offsets[1] % format_named(table.format).column_step:
            raise SnapshotError(f"{where} has impossible sizes, {piece.sizes}, or starts inside a byte or a block")
        end = start + size
        used.add(piece.shard)
    if end < shape[along]:
        raise SnapshotError(f"a gap: {unit} [{end}, {shape[along]}) are on no shard")
    if end > shape[along]:
        raise SnapshotError(f"its pieces have {end} {unit}, but it has {shape[along]}")
