"""`cpu-tbe bench live`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.bench import Json, Plot, bench


@bench.command("live")
def live(
    gigabytes: Annotated[float, typer.Option(min=0.01, help="The model's size; twice this must fit in memory.")] = 2,
    seconds: Annotated[int, typer.Option(min=1, help="For each case in each of three rounds.")] = 1,
    refreshes: Annotated[int, typer.Option(min=1, help="Before memory is compared.")] = 30,
    folder: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="On the disk to measure. Default: the temporary one."),
    ] = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Durable updates, lookups beside updates, refresh and compaction, and memory, on a real server. Needs wrk."""
    from cpu_tbe.bench.live import measure
    from cpu_tbe.bench.report import show

    show(measure(gigabytes, seconds, refreshes, folder), as_json, plot)
