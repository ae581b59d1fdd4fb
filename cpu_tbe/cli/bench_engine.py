"""`cpu-tbe bench lookup`, `vbe`, `update`, `model` and `startup`."""

from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cpu_tbe.bench import SEED, Run
from cpu_tbe.cli.bench import Isa, IsaOption, Json, Peer, Plot, Seconds, Seed, Threads, bench

if TYPE_CHECKING:
    from cpu_tbe.bench.cases import Case
    from cpu_tbe.bench.report import Report


class Distribution(StrEnum):
    UNIFORM = "uniform"
    ZIPF = "zipf"


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"


_SHAPE = "Shape (any of these measures that one case instead of the usual ones)"
Format = Annotated[str | None, typer.Option(help="Row format.", rich_help_panel=_SHAPE)]
Tables = Annotated[int | None, typer.Option(min=1, help="Number of tables.", rich_help_panel=_SHAPE)]
Rows = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Rows in each.", rich_help_panel=_SHAPE)]
Dim = Annotated[int | None, typer.Option(min=1, help="Values in a row.", rich_help_panel=_SHAPE)]
Bag = Annotated[int | None, typer.Option(min=1, help="Ids in a bag.", rich_help_panel=_SHAPE)]
Batch = Annotated[
    int | None, typer.Option(min=1, help="Bags, or updated rows, for each table.", rich_help_panel=_SHAPE)
]
Ragged = Annotated[bool | None, typer.Option(help="Lengths from 0 to twice --bag.", rich_help_panel=_SHAPE)]
Ids = Annotated[Distribution | None, typer.Option(help="How ids are drawn.", rich_help_panel=_SHAPE)]


def _cases(usual: "list[Case]", **shape: Any) -> "list[Case]":
    """The usual cases, or the first of them with the options that were given."""
    given = {name: value for name, value in shape.items() if value is not None}
    return [replace(usual[0], **given)] if given else usual


def _show(report: "Report", as_json: bool, plot: Plot) -> None:
    from cpu_tbe.bench.report import show

    show(report, as_json, plot)


@bench.command()
def lookup(
    format: Format = None,
    tables: Tables = None,
    rows: Rows = None,
    dim: Dim = None,
    bag: Bag = None,
    batch: Batch = None,
    ragged: Ragged = None,
    distribution: Ids = None,
    drawn: Annotated[int, typer.Option(min=0, help="Measure this many random shapes instead.")] = 0,
    snapshot: Annotated[bool, typer.Option(help="Save the tables and measure them freshly loaded.")] = False,
    threads: Threads = 1,
    isa: IsaOption = Isa.NATIVE,
    peer: Peer = True,
    seconds: Seconds = 0.4,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Pooled lookups, beside FBGEMM and beside a loop that only touches the rows."""
    from cpu_tbe.bench import cases
    from cpu_tbe.bench.lookup import measure

    shape = {"format": format, "tables": tables, "rows": rows, "dim": dim, "bag": bag, "batch": batch}
    chosen = _cases(list(cases.STANDARD), **shape, ragged=ragged, distribution=distribution)
    if drawn and len(chosen) == 1:
        raise typer.BadParameter("--drawn chooses its own shapes, so it takes no shape option")
    run = Run(threads, peer, seconds, seed)
    _show(measure(cases.drawn(drawn, seed) if drawn else chosen, run, snapshot), as_json, plot)


@bench.command()
def vbe(
    format: Format = None,
    tables: Tables = None,
    rows: Rows = None,
    dim: Dim = None,
    bag: Bag = None,
    batch: Batch = None,
    ragged: Ragged = None,
    distribution: Ids = None,
    threads: Threads = 1,
    isa: IsaOption = Isa.NATIVE,
    peer: Peer = True,
    seconds: Seconds = 0.4,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Variable batch sizes, beside FBGEMM's CPU training module."""
    from cpu_tbe.bench.vbe import CASES, measure

    shape = {"format": format, "tables": tables, "rows": rows, "dim": dim, "bag": bag, "batch": batch}
    chosen = _cases(CASES, **shape, ragged=ragged, distribution=distribution)
    _show(measure(chosen, Run(threads, peer, seconds, seed)), as_json, plot)


@bench.command()
def update(
    format: Format = None,
    tables: Tables = None,
    rows: Rows = None,
    dim: Dim = None,
    batch: Batch = None,
    distribution: Ids = None,
    threads: Threads = 1,
    isa: IsaOption = Isa.NATIVE,
    peer: Peer = True,
    seconds: Seconds = 0.4,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Updates from floats, beside FBGEMM's quantize and scatter."""
    from cpu_tbe.bench.update import CASES, measure

    chosen = _cases(CASES, format=format, tables=tables, rows=rows, dim=dim, batch=batch, distribution=distribution)
    _show(measure(chosen, Run(threads, peer, seconds, seed)), as_json, plot)


@bench.command()
def model(
    size: Annotated[list[Size] | None, typer.Option(help="Which DLRM; repeatable. Default: both.")] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1, 32 and 512.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in each table.")] = None,
    distribution: Annotated[Distribution, typer.Option(help="How ids are drawn.")] = Distribution.ZIPF,
    threads: Annotated[int, typer.Option(min=1, help="Threads, for both sides.")] = 1,
    isa: IsaOption = Isa.NATIVE,
    peer: Peer = True,
    seconds: Seconds = 0.4,
    seed: Seed = SEED,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Whole DLRMs, from ids to scores, beside TorchRec's int8 model."""
    from cpu_tbe.bench.dlrm import SHAPES
    from cpu_tbe.bench.model import measure

    shapes = [replace(SHAPES[name], rows=rows or SHAPES[name].rows) for name in size or Size]
    run = Run(threads, peer, seconds, seed)
    _show(measure(shapes, batch or [1, 32, 512], distribution.value, run), as_json, plot)


@bench.command()
def startup(
    calls: Annotated[int, typer.Option(min=10, help="Lookups over which to watch memory.")] = 20_000,
    isa: IsaOption = Isa.NATIVE,
    peer: Peer = True,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time from start to the first lookup, beside importing FBGEMM; and memory over many batch sizes."""
    from cpu_tbe.bench.startup import measure

    _show(measure(calls, peer), as_json, plot)
