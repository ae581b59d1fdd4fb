"""`cpu-tbe score`."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.cli.option_groups import with_groups
from cpu_tbe.cli.reading import Reading, option_in
from cpu_tbe.errors import InvalidInput, printable
from cpu_tbe.system.imports import importing, never_import

if TYPE_CHECKING:
    from cpu_tbe.batch.job import Summary

_LOG_SECONDS = 30  # between progress lines where there is no terminal
Emit = StrEnum("Emit", ["scores", "embeddings", "both"])
Kind = StrEnum("Kind", ["csv", "tsv", "jsonl", "parquet"])
Metric = StrEnum("Metric", ["dot", "cosine"])
Engine = StrEnum("Engine", ["local", "ray"])
_output, _search, _running = (functools.partial(option_in, name) for name in ("Output", "Recommending", "Running"))


@app.command()
@with_groups
def score(
    model_dir: Annotated[
        Path,
        typer.Argument(help="A snapshot, a folder of numbered ones for the newest, or a recommender's .toml file."),
    ],
    input: Annotated[str, typer.Argument(help="A file, a folder, a quoted glob, a URL, or - for standard input.")],
    output: Annotated[str, typer.Argument(help="A .csv, .tsv, .jsonl or .parquet file, or - for standard output.")],
    keep: Annotated[list[str] | None, _output("Copy this column as it came. Repeatable.", metavar="COLUMN")] = None,
    emit: Annotated[Emit | None, _output("By default scores, or embeddings if the model has no head.")] = None,
    feature: Annotated[list[str] | None, _output("Emit only this one's embedding. Repeatable.", metavar="NAME")] = None,
    model_output: Annotated[
        list[str] | None,
        _output("Emit this output of the model, under any name. Repeatable.", metavar="OUTPUT[=COLUMN]"),
    ] = None,
    score_name: Annotated[str, _output("Another name for the `score` column.", metavar="NAME")] = "score",
    label: Annotated[
        str | None, _output("0/1 column for AUC and log-loss; by default `label`.", metavar="COLUMN")
    ] = None,
    output_label: Annotated[
        list[str] | None, _output("The same for one of several outputs. Repeatable.", metavar="OUTPUT=COLUMN")
    ] = None,
    rejects: Annotated[str | None, _output("Write bad rows here and go on.", metavar="FILE")] = None,
    output_format: Annotated[Kind | None, _output("In place of the extension; csv for standard output.")] = None,
    escape_formulas: Annotated[
        bool, _output("In CSV and TSV, put ' before text that a spreadsheet would run. On by default.")
    ] = True,
    search: Annotated[str | None, _search("Write each row's best items of this table.", metavar="TABLE")] = None,
    top: Annotated[int | None, _search("Items for each row; 10 by default.", min=1, metavar="K")] = None,
    metric: Annotated[Metric | None, _search("How to compare vectors; dot by default.")] = None,
    exclude: Annotated[str | None, _search("Lists the items to leave out for each row.", metavar="COLUMN")] = None,
    filter: Annotated[str | None, _search("Which of a recommender's items may come back.", metavar="JSON")] = None,
    *,
    reading: Reading,
    resume: Annotated[bool, _running("Go on from where this job was stopped, if it was.", "--resume")] = False,
    workers: Annotated[
        int | None, _running("Threads, or Ray actors; by default one a core.", min=1, metavar="N")
    ] = None,
    ssd: Annotated[
        list[str] | None, _running("Leave a table on disk, behind a cache. Repeatable.", metavar="TABLE=SIZE")
    ] = None,
    engine: Annotated[Engine, _running("local, or ray for a Ray Data actor pool.")] = Engine.local,
    ray_address: Annotated[
        str | None, _running("A running cluster; by default Ray starts here.", metavar="HOST:PORT")
    ] = None,
    ray_shards: Annotated[
        str | None, _running("Keep a sharded model's shards in actors on this Ray cluster.", metavar="HOST:PORT")
    ] = None,
    quiet: Annotated[bool, _running("Print no progress and no summary, only warnings.", "--quiet")] = False,
) -> None:
    """Score a CSV, TSV, JSON Lines or Parquet file, row by row, in order."""
    if engine is Engine.local and not ray_shards and "pyarrow" not in sys.modules:
        never_import("pandas", "scipy")
    if quiet:
        logging.getLogger("cpu_tbe").setLevel(logging.WARNING)
    with importing():
        from cpu_tbe.batch.job import Job, JobOptions
        from cpu_tbe.batch.local import run_locally
        from cpu_tbe.batch.recommending import TopK
        from cpu_tbe.live.state_folder import default_state_dir
        from cpu_tbe.recommender.config import is_recommender
        from cpu_tbe.snapshot.root import Root
        from cpu_tbe.system.cgroups import usable_cpus

    if ray_address and engine is not Engine.ray:
        raise InvalidInput("--ray-address goes with --engine ray")
    if ray_shards and engine is Engine.ray:
        raise InvalidInput("--ray-shards goes with the local engine; --engine ray maps all shards on every node")
    if (recommends := is_recommender(model_dir)) and (search or metric):
        raise InvalidInput("a recommender's own file says what it searches, so it takes no --search or --metric")
    if not recommends and (filter or (search is None and (top or metric or exclude))):
        raise InvalidInput(
            "--top, --metric and --exclude go with --search or a recommender, and --filter with the latter"
        )
    chosen: dict[str, Any] = {"k": top, "metric": metric and metric.value, "exclude": exclude, "filter": filter}
    top_k = TopK(search or "", **{n: x for n, x in chosen.items() if x}) if recommends or search is not None else None
    options = JobOptions(
        model_dir,
        input,
        output,
        keep=keep or (),
        emit=emit and emit.value,
        features=feature or (),
        score_name=score_name,
        label=label,
        rejects=rejects,
        output_format=output_format and output_format.value,
        escape_formulas=escape_formulas,
        resume=resume,
        ignore_table_log=reading.ignore_table_log,
        ssd=ssd or (),
        ray_shards=ray_shards,
        reading=reading.options(),
        model_outputs=model_output or (),
        output_labels=output_label or (),
        search=top_k,
    )
    if (state := default_state_dir(Root(model_dir))).exists():
        print(f"Live updates in {printable(str(state))} are not scored; for those, score an export.", file=sys.stderr)
    job, start = Job(options), time.perf_counter()
    run = functools.partial(run_locally, threads=workers or usable_cpus())
    if engine is Engine.ray:
        from cpu_tbe.batch.on_ray import run_on_ray

        run = functools.partial(run_on_ray, address=ray_address, actors=workers)
    with _progress(hidden=quiet or (output == "-" and sys.stdout.isatty())) as watch:
        summary = job.run(run, watch)
    lines = [] if quiet else list(_report(summary, time.perf_counter() - start))
    for line in [*lines, *_warnings(summary, rejects, escape_formulas)]:
        print(line, file=sys.stderr)


@contextlib.contextmanager
def _progress(hidden: bool) -> Iterator[Callable[[float | None, int], None]]:
    """A bar on a terminal, and otherwise a line now and then for the log."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    parts = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}", progress.TimeRemainingColumn()
    bar = progress.Progress(*parts, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
    task = bar.add_task("starting", total=None)
    first: tuple[float, int] | None = None  # a resumed job's earlier rows took none of this run's time
    logged: float | None = None

    def watch(share: float | None, rows: int) -> None:
        nonlocal first, logged
        now = time.monotonic()
        first, logged = first or (now, rows), logged or now  # one chunk gives no rate, however long it took to start
        text = f"{rows:,} rows, {(rows - first[1]) / max(now - first[0], 1e-3):,.0f} a second"
        bar.update(task, total=None if share is None else 1, completed=share, description=text)
        if not hidden and not console.is_terminal and now - logged > _LOG_SECONDS:
            left, logged = bar.tasks[0].time_remaining, now
            print(text + (f", {share:.0%}, {left:,.0f} s left" if share and left else ""), file=sys.stderr)

    with bar if console.is_terminal and not hidden else contextlib.nullcontext():
        yield watch


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _report(summary: "Summary", seconds: float) -> Iterator[str]:
    resumed = f" ({summary.resumed_rows:,} before resuming)" if summary.resumed_rows else ""
    snapshot = printable(str(summary.snapshot))
    yield f"Scored {_count(summary.counts.scored, 'row')}{resumed} in {seconds:,.1f} s with {snapshot}."
    for output, found in summary.measures.items():
        if found.rows:
            auc = "undefined (every label is the same)" if found.auc is None else f"{found.auc:.6f}"
            loss = "undefined (the scores are not probabilities)" if found.log_loss is None else f"{found.log_loss:.6f}"
            which = "" if summary.has_one_output else f"{printable(output)}: "
            yield f"{which}AUC {auc}, log-loss {loss}, over {_count(found.rows, 'labelled row')}."
    if summary.counts.not_labels:
        yield f"AUC and log-loss leave out {_count(summary.counts.not_labels, 'row')} with a label other than 0 or 1."


def _warnings(summary: "Summary", rejects: str | None, escaped: bool) -> Iterator[str]:
    counts = summary.counts
    if not counts.scored and not counts.rejected:
        yield "The input has no rows."
    if counts.rejected:
        yield f"Rejected {_count(counts.rejected, 'row')}; see {printable(rejects or '')}."
    if summary.left_out:
        yield f"Left out {_count(len(summary.left_out), 'file')} with no data, such as {summary.left_out[0]}."
    if counts.skipped:
        yield f"Skipped {_count(counts.skipped, 'line')} with no data: blank, above the header, or the header again."
    if counts.unmatched:
        yield f"--exclude has {_count(counts.unmatched, 'key')} not in the table, such as {counts.first_unmatched}."
    if counts.unknown_values:
        values = _count(counts.unknown_values, "value")
        yield f"{values} outside a vocabulary or keyed table took its rule for unknown ones."
    if counts.formulas and escaped:
        yield (
            f"Put ' before {_count(counts.formulas, 'value')} that a spreadsheet would run as a formula; "
            "--no-escape-formulas writes them as they came."
        )
