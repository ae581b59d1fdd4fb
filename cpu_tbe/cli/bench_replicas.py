"""`cpu-tbe bench replicas`."""

from typing import Annotated

import typer

from cpu_tbe.cli.bench import Json, Plot, Seconds, bench


@bench.command()
def replicas(
    rows: Annotated[int, typer.Option(min=1, help="Of the int8 table, whose dim is 64.")] = 1_000_000,
    rate: Annotated[int, typer.Option(min=1, help="Updated rows a second.")] = 10_000,
    batch: Annotated[int, typer.Option(min=1, help="Rows in an update.")] = 200,
    seconds: Seconds = 12.0,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """From publishing an update until replicas serve it, beside the broker's own round trip. Needs Linux."""
    from cpu_tbe.bench.replicas import measure
    from cpu_tbe.bench.report import show

    show(measure(rows, rate, batch, seconds), as_json, plot)
