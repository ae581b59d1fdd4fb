"""`cpu-tbe bench`: each command imports its benchmark only when it runs, so that `--isa` comes before Numba."""

import importlib.util
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from cpu_tbe.bench import SEED, RunOptions
from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups
from cpu_tbe.cli.shard import Way

if TYPE_CHECKING:
    from cpu_tbe.bench.cases import Case
    from cpu_tbe.bench.report import Report

bench = typer.Typer(help="Measure speed and memory, beside the peers where they are installed.", no_args_is_help=True)
app.add_typer(bench, name="bench")

Isa = StrEnum("Isa", ["native", "avx512", "avx2", "generic"])
Distribution = StrEnum("Distribution", ["uniform", "zipf"])
Size = StrEnum("Size", ["small", "large"])


def _use_isa(isa: Isa) -> Isa:
    """Numba and FBGEMM read these settings when they are imported, which is later."""
    if isa is Isa.generic:
        os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    elif isa is not Isa.native:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        if not features.get("avx512f" if isa is Isa.avx512 else "avx2"):
            raise typer.BadParameter(f"this CPU has no {isa.value}")
        if isa is Isa.avx2:
            features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
        os.environ.update(NUMBA_CPU_FEATURES=features.flatten(), FBGEMM_ENABLE_INSTRUCTIONS=isa.upper())
    return isa


def _can_plot(path: Path | None) -> Path | None:
    if path and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("plots need matplotlib, which the `plot` extra installs")
    return path


IsaOption = Annotated[Isa, typer.Option(callback=_use_isa, help="Instruction set, for the peer too unless generic.")]
Threads = Annotated[int, typer.Option(min=1, help="Threads for our side.")]
Seconds = Annotated[float, typer.Option(min=0.001, help="Timed work for each contender in each case.")]
Peer = Annotated[bool, typer.Option(help="Also run the peer, if it is installed.")]
Seed = Annotated[int, typer.Option(min=0, help="Of the synthetic tables, ids and drawn shapes.")]
Folder = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="On the disk to measure. Default: the temporary one.")
]
MlServer = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="A virtual environment with MLServer and TorchRec.")
]
Rounds = Annotated[int, typer.Option(min=1, help="The median is reported.")]


@dataclass
class _Output:
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False
    plot: Annotated[Path | None, typer.Option(callback=_can_plot, help="Also draw a .png or .svg.")] = None


@dataclass
class _Timing:
    threads: Threads = 1
    isa: IsaOption = Isa.native
    peer: Peer = True
    seconds: Seconds = 0.4
    seed: Seed = SEED

    @property
    def run(self) -> RunOptions:
        return RunOptions(self.threads, self.peer, self.seconds, self.seed)


_shape = partial(typer.Option, rich_help_panel="Shape (any of these measures that one case instead of the usual ones)")


@dataclass
class _Shape:
    format: Annotated[str | None, _shape(help="Row format.")] = None
    tables: Annotated[int | None, _shape(min=1, help="Number of tables.")] = None
    rows: Annotated[int | None, _shape(min=1, max=2**31 - 1, help="Rows in each.")] = None
    dim: Annotated[int | None, _shape(min=1, help="Values in a row.")] = None
    batch: Annotated[int | None, _shape(min=1, help="Bags, or updated rows, for each table.")] = None
    distribution: Annotated[Distribution | None, _shape(help="How ids are drawn.")] = None

    def cases(self, usual: "list[Case]") -> "list[Case]":
        """The usual cases, or the first of them with the options that were given."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [replace(usual[0], **given)] if given else usual


@dataclass
class _BagShape(_Shape):
    bag: Annotated[int | None, _shape(min=1, help="Ids in a bag.")] = None
    ragged: Annotated[bool | None, _shape(help="Lengths from 0 to twice --bag.")] = None


def _benchmark(measure: "Callable[..., Report]") -> None:
    """Add a command that prints the report."""

    def command(output: _Output, **options: Any) -> None:
        from cpu_tbe.bench.report import print_report

        print_report(measure(**options), output.as_json, output.plot)

    last = inspect.Parameter("output", inspect.Parameter.KEYWORD_ONLY, annotation=_Output)
    command.__signature__ = inspect.Signature([*inspect.signature(measure).parameters.values(), last])  # type: ignore[attr-defined]
    bench.command(measure.__name__, help=measure.__doc__)(with_groups(command))


@_benchmark
def lookup(
    shape: _BagShape,
    timing: _Timing,
    drawn: Annotated[int, typer.Option(min=0, help="Measure this many random shapes instead.")] = 0,
    snapshot: Annotated[bool, typer.Option(help="Save the tables and measure them freshly loaded.")] = False,
) -> "Report":
    """Pooled lookups, beside FBGEMM and beside a loop that only touches the rows."""
    from cpu_tbe.bench import cases, lookup

    if drawn and shape != _BagShape():
        raise typer.BadParameter("--drawn chooses the shapes, so it takes no shape option")
    return lookup.measure(
        cases.drawn(drawn, timing.seed) if drawn else shape.cases(cases.LOOKUPS), timing.run, snapshot
    )


@_benchmark
def headerless(
    timing: _Timing,
    rows: Annotated[int, typer.Option(min=1, max=2**31 - 1, help="In each table.")] = 2**20,
    ratings: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="MovieLens's CSV, to train embeddings on.")
    ] = None,
) -> "Report":
    """int8x and int4x beside our int8 and int4: speed in and out of cache, and error."""
    from cpu_tbe.bench.headerless import measure

    return measure(timing.run, rows, ratings)


@_benchmark
def workers(
    gigabytes: Annotated[float, typer.Option(min=0.001, help="Of tables; three servers each load them.")] = 2,
    rounds: Rounds = 30,
    folder: Folder = None,
) -> "Report":
    """Lookups in one of two workers, beside a lone worker's, with and without huge pages. Needs Linux."""
    from cpu_tbe.bench.workers import measure

    return measure(gigabytes, rounds, folder)


@_benchmark
def vbe(shape: _BagShape, timing: _Timing) -> "Report":
    """Variable batch sizes, beside FBGEMM's CPU training module."""
    from cpu_tbe.bench import cases, lookup

    return lookup.measure_variable(shape.cases(cases.VARIABLE_LOOKUPS), timing.run)


@_benchmark
def update(shape: _Shape, timing: _Timing) -> "Report":
    """Updates from floats, beside FBGEMM's quantize and scatter."""
    from cpu_tbe.bench import cases, update

    return update.measure(shape.cases(cases.UPDATES), timing.run)


@_benchmark
def model(
    timing: _Timing,
    zoo: Annotated[
        list[str] | None,
        typer.Option(help="A model, or modern, split, untuned, six (the default) or others; repeatable."),
    ] = None,
    float_layers: Annotated[bool, typer.Option(help="Use --dense-format fp32, and keep the peers to floats.")] = False,
    int8_layers: Annotated[bool, typer.Option(help="Use --dense-format int8, and let the peers use int8.")] = False,
    size: Annotated[list[Size] | None, typer.Option(help="A DLRM instead, beside TorchRec; repeatable.")] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="One user's candidates, or a DLRM's rows; repeatable.")
    ] = None,
    users: Annotated[list[int] | None, typer.Option(min=2, help="A batch with a row for each; repeatable.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in each table.")] = None,
    distribution: Annotated[Distribution, typer.Option(help="How ids are drawn.")] = Distribution.zipf,
    exports: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Keep ONNX files here, for runs with the same --rows and --seed."),
    ] = None,
) -> "Report":
    """Whole models through `Model.predict`, beside onnxruntime and OpenVINO. Without torch-rechub, both DLRMs."""
    has_zoo, drawn = importlib.util.find_spec("torch_rechub"), cast(Any, distribution.value)
    if (zoo or float_layers or int8_layers or users or exports) and (size or not has_zoo):
        raise typer.BadParameter("--zoo and its options need torch-rechub, and do not go with --size")
    if float_layers and int8_layers:
        raise typer.BadParameter("give --float-layers or --int8-layers, not both")
    if has_zoo and not size:
        from cpu_tbe.bench import zoo_race

        requests = [*((n, 1) for n in batch or ()), *((n, n) for n in users or ())]
        layers = "fp32" if float_layers else "int8" if int8_layers else "default"
        workload = zoo_race.Workload(max(2, rows or 100_000), requests, drawn, layers, exports)
        return zoo_race.measure(zoo or ["six"], workload, timing.run)
    from cpu_tbe.bench import dlrm, dlrm_race

    shapes = [replace(dlrm.SHAPES[name], rows=rows or dlrm.SHAPES[name].rows) for name in size or Size]
    return dlrm_race.measure(shapes, batch or [1, 32, 512], drawn, timing.run)


@_benchmark
def startup(
    calls: Annotated[int, typer.Option(min=10, help="Lookups over which to watch memory.")] = 20_000,
    isa: IsaOption = Isa.native,
    peer: Peer = True,
    rounds: Annotated[int, typer.Option(min=1, help="Of later runs; the best is reported.")] = 5,
) -> "Report":
    """First and later runs of commands and lookups, beside importing what they need; and memory over many lookups."""
    from cpu_tbe.bench.startup import measure

    return measure(calls, peer, rounds)


@_benchmark
def serve(
    mlserver: MlServer = None,
    connections: Annotated[int, typer.Option(min=1, max=256, help="That wrk keeps busy.")] = 16,
    seconds: Annotated[int, typer.Option(min=1, help="For each case in each round.")] = 2,
    rounds: Rounds = 3,
    overload_seconds: Annotated[float, typer.Option(min=0, help="Of ten times the load; 0 skips it.")] = 8,
    stress_seconds: Annotated[float, typer.Option(min=0, help="Of small requests beside each stress; 0 skips.")] = 10,
) -> "Report":
    """Requests a second over HTTP, beside MLServer and an empty FastAPI route; then overload and stress. Needs wrk."""
    from cpu_tbe.bench.serve import measure

    return measure(mlserver, connections, seconds, rounds, overload_seconds, stress_seconds)


@_benchmark
def soak(
    minutes: Annotated[float, typer.Option(min=0, help="It takes at least four rounds of six seconds.")] = 20,
    workers: Annotated[int, typer.Option(min=1, max=16, help="All on one core.")] = 2,
    folder: Folder = None,
) -> "Report":
    """Whether a server's memory and descriptors stay flat under reads, updates and refreshes."""
    from cpu_tbe.bench.soak import measure

    return measure(minutes, workers, folder)


@_benchmark
def grpc(
    mlserver: MlServer = None,
    callers: Annotated[int, typer.Option(min=1, max=256, help="Each with one call in progress.")] = 16,
    seconds: Annotated[float, typer.Option(min=0.01, help="For each case in each round.")] = 1,
    rounds: Rounds = 3,
) -> "Report":
    """Requests a second over gRPC, beside MLServer's. Needs the `grpc` extra."""
    if not importlib.util.find_spec("grpc"):
        raise typer.BadParameter("this benchmark needs gRPC, which the `grpc` extra installs")
    from cpu_tbe.bench.serve_grpc import measure

    return measure(mlserver, callers, seconds, rounds)


@_benchmark
def client(
    candidates: Annotated[int, typer.Option(min=1, max=65_536, help="In each request.")] = 500,
    seconds: Annotated[float, typer.Option(min=0.001, help="For each contender in each case.")] = 2,
) -> "Report":
    """Raw columns through `Client` and a real server, beside the same call on the `Model`."""
    from cpu_tbe.bench.client import measure

    return measure(candidates, seconds)


@_benchmark
def live(
    gigabytes: Annotated[float, typer.Option(min=0.01, help="The model's size; twice this must fit in memory.")] = 2,
    seconds: Annotated[int, typer.Option(min=1, help="For each case in each of three rounds.")] = 1,
    refreshes: Annotated[int, typer.Option(min=1, help="Before memory is compared.")] = 30,
    folder: Folder = None,
) -> "Report":
    """Durable updates, lookups beside updates, refresh and compaction, and memory, on a real server. Needs wrk."""
    from cpu_tbe.bench.live import measure

    return measure(gigabytes, seconds, refreshes, folder)


@_benchmark
def keys(
    timing: _Timing,
    count: Annotated[int, typer.Option("--keys", min=1000, max=10**8, help="In the table, whose dim is 64.")] = 10**7,
    folder: Folder = None,
) -> "Report":
    """Keyed tables: lookups beside row numbers and TorchRec, memory, start-up, inserts and eviction. Needs Linux."""
    from cpu_tbe.bench.keys import measure

    return measure(count, timing.run, folder)


@_benchmark
def search(
    timing: _Timing,
    rows: Annotated[int, typer.Option(min=1, max=10**8, help="A second table has ten times as many.")] = 1_000_000,
    dim: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. Default: 64 and 128.")] = None,
    format: Annotated[str, typer.Option(help="Row format.")] = "int8",
    cosine: Annotated[bool, typer.Option(help="In place of dot products.")] = False,
) -> "Report":
    """The top 100 rows of a table, beside Faiss; then on two threads, beside updates, and in a larger table."""
    from cpu_tbe.bench.search import measure

    return measure(rows, dim or [64, 128], format, "cosine" if cosine else "dot", timing.run)


@_benchmark
def replicas(
    rows: Annotated[int, typer.Option(min=1, help="Of the int8 table, whose dim is 64.")] = 1_000_000,
    rate: Annotated[int, typer.Option(min=1, help="Updated rows a second.")] = 10_000,
    batch: Annotated[int, typer.Option(min=1, help="Rows in an update.")] = 200,
    seconds: Seconds = 12.0,
) -> "Report":
    """From publishing an update until replicas serve it, beside the broker's round trip. Needs Linux."""
    from cpu_tbe.bench.replicas import measure

    return measure(rows, rate, batch, seconds)


@_benchmark
def score(
    data: Annotated[Path | None, typer.Option(help="A raw Criteo TSV to repeat; by default synthetic rows.")] = None,
    model: Annotated[Path | None, typer.Option(help="A snapshot for Criteo's columns; by default synthetic.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="In each timed file.")] = 1_000_000,
    long_rows: Annotated[int, typer.Option(min=0, help="In the long job, at 240 bytes of disk each.")] = 10_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Of each case; the fastest counts.")] = 3,
    peer: Peer = True,
) -> "Report":
    """Files to scores, beside TorchRec, Arrow's readers and the model alone."""
    from cpu_tbe.bench.score import measure

    return measure(data, model, rows, long_rows, runs, peer)


@_benchmark
def convert(
    checkpoint: Annotated[Path | None, typer.Option(help="Take the matrix from here. Default: synthetic.")] = None,
    tensor: Annotated[str | None, typer.Option(help="Its key. Default: the largest matrix.")] = None,
    gigabytes: Annotated[float, typer.Option(min=0, max=1e4, help="Of the file to convert; 0 skips that.")] = 1.0,
    seed: Seed = SEED,
) -> "Report":
    """The range search's error on a matrix, and the peak memory of converting a large checkpoint."""
    from cpu_tbe.bench.convert import measure_error, measure_memory, read_matrix

    if tensor and not checkpoint:
        raise typer.BadParameter("--tensor needs --checkpoint")
    report = measure_error(*read_matrix(checkpoint, tensor, seed))
    if gigabytes > 0:
        report.summary |= measure_memory(gigabytes, seed)
    return report


@_benchmark
def ssd(
    rows: Annotated[int, typer.Option(min=10_000, max=2**31 - 1, help="A twentieth of them are cached.")] = 2**24,
    dim: Annotated[int, typer.Option(min=1, help="Values in a row.")] = 128,
    calls: Annotated[int, typer.Option(min=2, help="Lookups of 512 bags of 20 Zipf ids.")] = 2000,
    folder: Folder = None,
    threads: Threads = 1,
    peer: Peer = True,
    seconds: Seconds = 2.0,
    seed: Seed = SEED,
) -> "Report":
    """An int8 table on SSD: memory, hit rate, and the speed of hits and of misses, beside fio."""
    from cpu_tbe.bench.cases import Case
    from cpu_tbe.bench.ssd import measure

    case = Case("int8", 1, rows, dim, 20, "zipf")
    return measure(case, folder, calls, RunOptions(threads, peer, seconds, seed))


@_benchmark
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
) -> "Report":
    """The time and CPU that shards add to a request, in this process and in Ray actors."""
    from cpu_tbe.bench.shards import measure

    ways = list(dict.fromkeys(way.value for way in by)) if by else ["table", "row", "column"]
    return measure(ways, shards, rows, ray, ray_address, folder, RunOptions(1, False, seconds, seed))
