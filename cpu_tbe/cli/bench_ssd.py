"""`cpu-tbe bench ssd`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.bench import SEED, Run
from cpu_tbe.cli.bench import Json, Peer, Plot, Seconds, Seed, Threads, bench


@bench.command()
def ssd(
    rows: Annotated[int, typer.Option(min=10_000, max=2**31 - 1, help="Of the table; its cache gets a twentieth.")] = 2
    ** 24,
    dim: Annotated[int, typer.Option(min=1, help="Values in a row.")] = 128,
    calls: Annotated[int, typer.Option(min=2, help="Lookups of 512 bags of 20 Zipf ids.")] = 2000,
    folder: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="On the disk to measure. Default: the temporary one."),
    ] = None,
    threads: Threads = 1,
    peer: Peer = True,
    seconds: Seconds = 2.0,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """An int8 table on SSD: memory, hit rate, and the speed of hits and of misses, beside fio."""
    from cpu_tbe.bench.cases import Case
    from cpu_tbe.bench.report import show
    from cpu_tbe.bench.ssd import measure

    show(
        measure(Case("int8", 1, rows, dim, 20, "zipf"), folder, calls, Run(threads, peer, seconds, seed)), as_json, plot
    )
