"""`cpu-tbe bench convert`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.bench import SEED
from cpu_tbe.cli.bench import Json, Seed, bench


@bench.command("convert")
def convert(
    checkpoint: Annotated[Path | None, typer.Option(help="Take the matrix from here. Default: synthetic.")] = None,
    tensor: Annotated[str | None, typer.Option(help="Its key. Default: the largest matrix.")] = None,
    gigabytes: Annotated[float, typer.Option(min=0, max=1e4, help="Of the file to convert; 0 skips that.")] = 1.0,
    seed: Seed = SEED,
    as_json: Json = False,
) -> None:
    """The range search's error on a matrix, and the peak memory of converting a large checkpoint."""
    from cpu_tbe.bench.convert import measure_error, measure_memory, read_matrix
    from cpu_tbe.bench.report import show

    if tensor and not checkpoint:
        raise typer.BadParameter("--tensor needs --checkpoint")
    report = measure_error(*read_matrix(checkpoint, tensor, seed))
    if gigabytes > 0:
        report.summary |= measure_memory(gigabytes, seed)
    show(report, as_json)
