"""`cpu-tbe diff`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import InvalidInput

_DEFAULT_OUTPUT = Path("delta.safetensors")


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(help="The snapshot that is being served.")],
    new: Annotated[Path, typer.Argument(help="A snapshot that differs from it only in rows, keys and head weights.")],
    output: Annotated[Path, typer.Argument(help="The delta to write.")] = _DEFAULT_OUTPUT,
    any_base: Annotated[
        bool, typer.Option("--any-base", help="Let it apply to a model that has had other updates, or other weights.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUTPUT if it exists.")] = False,
) -> None:
    """Write the rows, keys and head weights that changed between two snapshots, for `cpu-tbe push`."""
    if output.is_file() and not overwrite:
        raise InvalidInput(f"{output} exists; name another file, or pass --overwrite")
    from cpu_tbe.live.diffing import write_diff

    difference = write_diff(old, new, output, any_base)
    for table, rows in difference.rows.items():
        deleted = f", {difference.deleted[table]:,} keys deleted" if table in difference.deleted else ""
        print(f"{table}: {rows:,} rows changed{deleted}")
    if difference.head_weights:
        print(f"the head: {difference.head_weights:,} weights changed")
    print(f"wrote {output}: {sum(difference.rows.values()):,} rows, {difference.bytes:,} bytes")
