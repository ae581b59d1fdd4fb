"""`cpu-tbe bench serve`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.bench import Json, Plot, bench


@bench.command("serve")
def serve(
    mlserver: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A virtual environment with MLServer and TorchRec."),
    ] = None,
    connections: Annotated[int, typer.Option(min=1, max=256, help="That wrk keeps busy.")] = 16,
    seconds: Annotated[int, typer.Option(min=1, help="For each case in each round.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    overload_seconds: Annotated[float, typer.Option(min=0, help="Of ten times the load; 0 skips it.")] = 8,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Requests a second over HTTP, beside MLServer and an empty FastAPI route; then overload. Needs wrk."""
    from cpu_tbe.bench.report import show
    from cpu_tbe.bench.serve import measure

    show(measure(mlserver, connections, seconds, rounds, overload_seconds), as_json, plot)
