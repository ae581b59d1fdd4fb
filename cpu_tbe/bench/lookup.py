"""Pooled lookups, with one batch size and with variable ones, and updates: beside FBGEMM and the floor."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import BadParameter, Option

from cpu_tbe import TBE, Model, Table
from cpu_tbe.bench import cases
from cpu_tbe.bench.cases import Case, make_batch, make_ids, make_tables, pooled_in_float64
from cpu_tbe.bench.floor import floor_contenders
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.options import Distribution, Run
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, fastest, race, require_close, versus
from cpu_tbe.system.arrays import Array

_shape = partial(Option, rich_help_panel="Shape (any of these measures that one case instead of the usual ones)")


@dataclass
class Shape:
    format: Annotated[str | None, _shape(help="Row format.")] = None
    tables: Annotated[int | None, _shape(min=1, help="Number of tables.")] = None
    rows: Annotated[int | None, _shape(min=1, max=2**31 - 1, help="Rows in each.")] = None
    dim: Annotated[int | None, _shape(min=1, help="Values in a row.")] = None
    batch: Annotated[int | None, _shape(min=1, help="Bags, or updated rows, for each table.")] = None
    distribution: Annotated[Distribution | None, _shape(help="How ids are drawn.")] = None

    def cases(self, usual: list[Case]) -> list[Case]:
        """The usual cases, or the first of them with the options that were given."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [replace(usual[0], **given)] if given else usual


@dataclass
class BagShape(Shape):
    bag: Annotated[int | None, _shape(min=1, help="Ids in a bag.")] = None
    ragged: Annotated[bool | None, _shape(help="Lengths from 0 to twice --bag.")] = None


def _fbgemm(run: Run) -> Any:
    """Our module for it, or None if it is not to be run."""
    if not run.with_peer("torch", "fbgemm_gpu"):
        return None
    from cpu_tbe.bench import fbgemm

    return fbgemm


def _fbgemm_note(run: Run, how: str) -> str:
    return f"FBGEMM: {how}." if _fbgemm(run) else "FBGEMM was not run."


def lookup(
    shape: BagShape,
    run: Run,
    drawn: Annotated[int, Option(min=0, help="Measure this many random shapes instead.")] = 0,
    snapshot: Annotated[bool, Option(help="Save the tables and measure them freshly loaded.")] = False,
) -> Report:
    """Pooled lookups, beside FBGEMM and beside a loop that only touches the rows."""
    if drawn and shape != BagShape():
        raise BadParameter("--drawn chooses the shapes, so it takes no shape option")
    source = "a freshly loaded snapshot" if snapshot else "tables in memory"
    notes = [
        "Floor: one thread that only touches the rows, prefetching at its best; '% of floor' is its time over ours.",
        "With output: the same for bags of one id, where the floor also writes as many bytes as we do.",
        _fbgemm_note(run, "bounds checks off, the fastest of module, TorchScript and bare operator, on any pages"),
        "Its module: checks off, the faster of eager and TorchScript, on its default pages. Its defaults: checks on.",
    ]
    rows = [_lookup(case, run, snapshot) for case in cases.drawn(drawn, run.seed) or shape.cases(cases.LOOKUPS)]
    report = Report(f"Lookup, {run.threads} thread(s), {source}, our checks on", notes, rows)
    return report.summarize("speedup", "vs its module", "vs its defaults")


def _lookup(case: Case, run: Run, from_snapshot: bool) -> Row:
    tables, start = make_tables(case, rng := run.rng()), time.perf_counter()
    tbe = TBE(tables, threads=run.threads)
    compile_seconds = time.perf_counter() - start
    with Lab() as lab:
        if from_snapshot:
            tbe = Model.load(lab.save("tables", tables), threads=run.threads, verify=False).tbe
            tables = list(tbe.tables.values())
        contenders = {"us": Contender(tbe.lookup)} | floor_contenders(tables)
        if (fbgemm := _fbgemm(run)) and fbgemm.supports(case.format, case.dim):
            contenders |= fbgemm.lookup_contenders(tables, run.threads)
        if case.bag == 1 and not case.ragged:  # the output is then larger than the rows
            contenders |= floor_contenders(tables, case.batch)
        make, answer = partial(make_batch, case, rng), lambda *bags: np.hstack(pooled_in_float64(tables, *bags))
        timings = race(contenders, make, run.seconds, answer, 1e-4 * case.bag)
    rows, us = case.tables * case.batch * case.bag, timings["us"].p50
    row = {"case": case.label, **versus(timings, "FBGEMM"), "ns/row": us / rows * 1e9}
    row |= {"GB/s": rows * case.row_bytes / us / 1e9, "compile ms": compile_seconds * 1e3}
    for column, prefix, scale in (
        ("% of floor", "floor", 100),
        ("% with output", "writing", 100),
        ("vs its module", "peer module", 1),
        ("vs its defaults", "default module", 1),
        (f"vs {run.threads} callers", "concurrent", 1),
    ):
        if other := fastest(timings, prefix):
            row[column] = scale * other.p50 / us
    return row


def vbe(shape: BagShape, run: Run) -> Report:
    """Variable batch sizes, beside FBGEMM's CPU training module, the only one of its CPU modules that has them."""
    notes = [
        "Every second feature has one bag, as a user's would; the others have the whole batch, as candidates' would.",
        _fbgemm_note(run, "on as many threads, bounds checks off, holding fp32 rows for our fp32 and fp16 for others"),
    ]
    rows = [_variable(case, run) for case in shape.cases(cases.VARIABLE_LOOKUPS)]
    return Report(f"Variable batch sizes, {run.threads} thread(s)", notes, rows).summarize("speedup")


def _variable(case: Case, run: Run) -> Row:
    tables = make_tables(case, rng := run.rng())
    sizes = [1 if feature % 2 else case.batch for feature in range(case.tables)]
    per_rank, tbe = [[size] for size in sizes], TBE(tables, threads=run.threads)
    contenders = {"us": Contender(lambda ids, offsets: tbe.lookup_variable(ids, offsets, per_rank))}
    if (fbgemm := _fbgemm(run)) and case.dim % 4 == 0:  # its fp16 copy of a quantized row is rounded again
        contenders["peer"] = fbgemm.variable_contender(tables, per_rank, run.threads, 4e-3 * case.bag)

    def answer(ids: Array, offsets: Array) -> Array:
        return np.concatenate(pooled_in_float64(tables, ids, offsets, sizes), axis=None)

    timings = race(contenders, partial(make_batch, case, rng, sum(sizes)), run.seconds, answer, 1e-4 * case.bag)
    moved = sum(sizes) * case.bag * case.row_bytes
    return {"case": case.label, **versus(timings, "FBGEMM"), "GB/s": moved / timings["us"].p50 / 1e9}


def update(shape: Shape, run: Run) -> Report:
    """Updates from floats, beside FBGEMM's quantize and scatter."""
    note = _fbgemm_note(run, "with the faster of its two quantizers and its scatter operator, unchecked")
    rows = [_update(case, run) for case in shape.cases(cases.UPDATES)]
    return Report(f"Update from floats, {run.threads} thread(s)", [note], rows).summarize("speedup")


def _update(case: Case, run: Run) -> Row:
    tables = make_tables(case, rng := run.rng())
    tbe, count = TBE(tables, threads=run.threads), case.tables * case.batch
    values = rng.standard_normal((count, case.dim), np.float32)

    def by_table(ids: Array) -> list[Any]:
        pairs = zip(np.split(ids, case.tables), np.split(values, case.tables), strict=True)
        return [dict(zip(tbe.tables, pairs, strict=True))]

    def make_input() -> list[Array]:
        return [make_ids(case.rows, case.distribution, count, rng).astype(np.int64)]

    contenders, (ids,) = {"us": Contender(tbe.update, by_table)}, make_input()
    if with_peer := (fbgemm := _fbgemm(run)) and case.format.startswith("int") and case.dim % 8 == 0:
        module = fbgemm.on_huge_pages(fbgemm.inference_module(tables))
        contenders |= fbgemm.update_contenders(module, tables, values)
    for contender in reversed(contenders.values()):  # the last to write the peer's rows has TorchRec's recipe
        contender.result(ids)
    last = Table.from_float("last", values[-1:], case.format).packed()[0]
    require_close("our update", tables[-1].data[ids[-1]], last, 0)
    if with_peer:
        theirs = module.split_embedding_weights(split_scale_shifts=False)[-1][0].numpy()
        require_close("FBGEMM's update", theirs[ids[-case.batch :]], tables[-1].data[ids[-case.batch :]], 0)
    timings = race(contenders, make_input, run.seconds)
    return {
        "case": f"{case.format} {case.tables}x{case.rows}x{case.dim}, {case.batch} {case.distribution} rows each",
        **versus(timings, "FBGEMM"),
        "million rows/s": count / timings["us"].p50 / 1e6,
        "GB/s": values.nbytes / timings["us"].p50 / 1e9,
    }
