"""`cpu-tbe diff`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import InvalidInput, printable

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
    """Write the rows, keys and head weights that changed between two snapshots, for `cpu-tbe push`.

    It also lists the tables, rows and head weights that moved furthest.
    """
    if output.is_file() and not overwrite:
        raise InvalidInput(f"{output} exists; name another file, or pass --overwrite")
    from cpu_tbe.live.diffing import write_diff
    from cpu_tbe_quant.terminal import print_table

    difference = write_diff(old, new, output, any_base)
    for table, rows in difference.rows.items():
        deleted = f", {difference.deleted[table]:,} keys deleted" if table in difference.deleted else ""
        print(f"{printable(table)}: {rows:,} rows changed{deleted}")
    if difference.head_weights:
        print(f"the head: {difference.head_weights:,} weights changed")
    for kind, moves in difference.moves.items():
        cells = [(name, f"{far:.3g}", f"{far / length:.1%}" if length else "-") for name, far, length in moves]
        if cells:
            print()
            print_table((f"{kind} that moved most", "distance", "of the old length"), cells)
    print(f"\nwrote {output}: {sum(difference.rows.values()):,} rows, {difference.bytes:,} bytes")
