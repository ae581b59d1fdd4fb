"""`cpu-tbe shard`."""

from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import printable

Way = StrEnum("Way", ["auto", "table", "row", "column"])


@app.command()
def shard(
    model_dir: Annotated[Path, typer.Argument(help="A snapshot folder, sharded or not.")],
    out_dir: Annotated[Path, typer.Argument(help="A new folder.")],
    shards: Annotated[int | None, typer.Option(help="How many. 1 merges a sharded model.", metavar="N")] = None,
    by: Annotated[Way, typer.Option(help="auto splits only the tables that it must, to balance bytes.")] = Way.auto,
    max_shard_bytes: Annotated[
        str | None, typer.Option(help="The most in a shard, such as 64GB. Sets --shards if absent.", metavar="SIZE")
    ] = None,
) -> None:
    """Split a model's tables over shards, or merge them again. No row is quantized anew."""
    from cpu_tbe.backends.sharding.planner import plan_layout
    from cpu_tbe.model.reshard import reshard
    from cpu_tbe.snapshot.manifest import read_manifest
    from cpu_tbe.system.sizes import parse_size
    from cpu_tbe_quant.terminal import print_table, progress, size_text

    limit = None if max_shard_bytes is None else parse_size(max_shard_bytes, "--max-shard-bytes")
    tables = read_manifest(model_dir).tables
    layout = plan_layout(tables, shards, by.value, limit)
    loads = layout.loads(tables)
    with progress("writing", sum(loads)) as advance:
        reshard(model_dir, out_dir, layout if layout.shards > 1 else None, advance)
    form = f"in {layout.shards} shards" if layout.shards > 1 else "unsharded"
    print(f"{printable(str(out_dir))}: {size_text(sum(loads))} of rows, {form}")
    if layout.shards > 1:
        rows = []
        for number, load in enumerate(loads):
            kinds = Counter(layout.tables[name].type for name, piece in layout.on(number).items() if piece.rows)
            counts = kinds["table_wise"], kinds["row_wise"], kinds["column_wise"]
            rows.append([str(number), size_text(load), *map(str, counts)])
        print_table(("shard", "size", "whole tables", "row pieces", "column pieces"), rows)
