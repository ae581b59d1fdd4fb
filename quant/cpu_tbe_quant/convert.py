"""Writing a checkpoint's model as a snapshot, a block of rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.model.files import TableSource, write_snapshot
from cpu_tbe.system.arrays import Bytes
from cpu_tbe_quant.original import Original
from cpu_tbe_quant.tables import Advance, ErrorTally, OriginalTable

DEFAULT_FORMAT = "int8"


def plain_codecs(original: Original, format: str | None, method: str) -> dict[str, RowCodec]:
    """Each table's own format, else `format`, else the one that it already has, else the default."""
    codecs = {}
    for name, table in original.tables.items():
        present = table.packed.codec.format.name if table.packed else DEFAULT_FORMAT
        codecs[name] = table.codec(table.config.format or format or present, method)
    return codecs


def write_model(
    original: Original,
    codecs: Mapping[str, RowCodec],
    path: Path,
    advance: Advance = lambda values: None,
    approve: Callable[[Path], None] = lambda draft: None,
    producers: Mapping[str, int | str] | None = None,
) -> None:
    sources = [_source(table, codecs[name], advance) for name, table in original.tables.items()]
    write_snapshot(path, sources, original.definition, producers, approve)


def _source(table: OriginalTable, codec: RowCodec, advance: Advance) -> TableSource:
    tally = ErrorTally()

    def blocks() -> Iterator[Bytes]:
        for block in table.encoded(codec, tally):
            yield block
            advance(len(block) * codec.dim)

    return TableSource(codec, table.rows, blocks(), quantization=lambda: table.record(tally))
