"""`cpu-tbe index`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups
from cpu_tbe.cli.reading import Reading
from cpu_tbe.errors import printable

KeyType = StrEnum("KeyType", ["int64", "text"])
Evict = StrEnum("Evict", ["oldest"])


@app.command()
@with_groups
def index(
    model_dir: Annotated[Path, typer.Argument(help="A snapshot, or a folder of numbered ones for the newest.")],
    catalogue: Annotated[str, typer.Argument(help="A row for each item, in any form that `score` reads.")],
    out_dir: Annotated[Path, typer.Argument(help="A new folder.")],
    output: Annotated[str, typer.Option(help="The model's output that is an item's vector.", metavar="NAME")],
    key: Annotated[str, typer.Option(help="The column that names each item.", metavar="COLUMN")],
    table: Annotated[str, typer.Option(help="A name for the table of vectors.", metavar="NAME")],
    reading: Reading,
    format: Annotated[str, typer.Option(help="Row format.")] = "int8",
    capacity: Annotated[
        int | None, typer.Option(min=1, help="Items that it can grow to. Default: twice the catalogue's.", metavar="N")
    ] = None,
    evict: Annotated[Evict | None, typer.Option(help="Once it is full, let new items replace others.")] = None,
    key_type: Annotated[KeyType | None, typer.Option(help="Default: int64 if every key is a plain integer.")] = None,
) -> None:
    """Run an item tower over a catalogue, and save the model with the vectors as a keyed table to search."""
    from cpu_tbe.batch.indexing import IndexOptions, write_index

    settings = cast(Any, evict and evict.value), cast(Any, key_type and key_type.value)
    options = IndexOptions(output, key, table, format, capacity, *settings, reading.options(), reading.ignore_table_log)
    made = write_index(model_dir, catalogue, out_dir, options)
    print(
        f"{printable(str(out_dir))}: table {table!r} has {made.items:,} vectors of dim {made.dim} in {format}, "
        f"under {made.key_type} keys, with room for {made.capacity:,}"
    )
    if made.unknown_values:
        print(
            f"Values outside a vocabulary or keyed table, which took its rule for unknown ones: {made.unknown_values:,}"
        )
