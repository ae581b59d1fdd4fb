"""`cpu-tbe bench score`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.bench import Json, Peer, bench


@bench.command("score")
def score(
    data: Annotated[Path | None, typer.Option(help="A raw Criteo TSV to repeat; by default synthetic rows.")] = None,
    model: Annotated[Path | None, typer.Option(help="A snapshot for Criteo's columns; by default synthetic.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="In each timed file.")] = 1_000_000,
    long_rows: Annotated[int, typer.Option(min=0, help="In the long job, at 240 bytes of disk each.")] = 10_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Of each case; the fastest counts.")] = 3,
    peer: Peer = True,
    as_json: Json = False,
) -> None:
    """Files to scores, beside TorchRec, Arrow's readers and the model alone."""
    from cpu_tbe.bench.report import show
    from cpu_tbe.bench.score import measure

    show(measure(data, model, rows, long_rows, runs, peer), as_json)
