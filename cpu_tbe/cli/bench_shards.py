"""`cpu-tbe bench shards`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.bench import SEED, Run
from cpu_tbe.cli.bench import Json, Plot, Seconds, Seed, bench
from cpu_tbe.cli.shard import Way


@bench.command("shards")
def shards(
    shards: Annotated[int, typer.Option(min=2, max=64, help="How many.")] = 2,
    by: Annotated[list[Way] | None, typer.Option(help="Repeatable. Default: table, row and column.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="In each of the 26 tables.")] = 100_000,
    ray: Annotated[bool, typer.Option(help="Also put the shards in Ray actors, if Ray is installed.")] = True,
    ray_address: Annotated[
        str | None, typer.Option(help="A running cluster; by default Ray starts here.", metavar="HOST:PORT")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="For the snapshots; every node must see it.")
    ] = None,
    seconds: Seconds = 1.0,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """The time and CPU that shards add to a request, in this process and in Ray actors."""
    from cpu_tbe.bench.report import show
    from cpu_tbe.bench.shards import measure

    ways = list(dict.fromkeys(way.value for way in by)) if by else ["table", "row", "column"]
    show(measure(ways, shards, rows, ray, ray_address, folder, Run(1, False, seconds, seed)), as_json, plot)
