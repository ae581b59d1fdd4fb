"""Pooled lookups beside FBGEMM and the floor, with one batch size and with variable ones."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import RunOptions, has_fbgemm
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.floor import floor_contenders
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, fastest, race, versus
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model


def measure(cases: Sequence[Case], run: RunOptions, from_snapshot: bool) -> Report:
    source = "a freshly loaded snapshot" if from_snapshot else "tables in memory"
    report = Report(f"Lookup, {run.threads} thread(s), {source}, our checks on")
    for case in cases:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) if from_snapshot else None
            report.rows.append(_measure_case(case, run, folder))
    for column in ("speedup", "vs its module", "vs its defaults"):
        report.summarize(column)
    report.notes += [
        "Floor: one thread that only touches the rows, prefetching at its best; '% of floor' is its time over ours.",
        "With output: the same for bags of one id, where the floor also writes as many bytes as we do.",
        run.fbgemm_note("bounds checks off, the fastest of module, TorchScript and bare operator, on any pages"),
        "Its module: checks off, the faster of eager and TorchScript, on its default pages. Its defaults: checks on.",
    ]
    return report


def _measure_case(case: Case, run: RunOptions, folder: Path | None) -> dict[str, Any]:
    rng = np.random.default_rng(run.seed)
    tables = make_tables(case, rng)
    start = time.perf_counter()
    tbe = TBE(tables, threads=run.threads)
    compile_seconds = time.perf_counter() - start
    if folder:
        Model.from_tbe(tbe).save(folder)
        tbe = Model.load(folder, threads=run.threads, verify=False).tbe
        tables = list(tbe.tables.values())

    contenders = {"us": Contender(tbe.lookup)}
    if run.peer and has_fbgemm():
        from cpu_tbe.bench import fbgemm

        contenders |= fbgemm.lookup_contenders(tables, run.threads) if fbgemm.supports(case.format, case.dim) else {}
    ids, offsets = make_batch(case, rng)
    expected = np.hstack(pooled_in_float64(tables, ids, offsets, [case.batch] * case.tables))
    for name, contender in contenders.items():
        require_close(name, contender.result(ids, offsets), expected, 1e-4 * case.bag)

    if case.bag == 1 and not case.ragged:  # the output is then larger than the rows
        contenders |= floor_contenders(tables, case.batch)
    timings = race(contenders | floor_contenders(tables), lambda: make_batch(case, rng), run.seconds)
    rows, us = case.tables * case.batch * case.bag, timings["us"]
    floor = min(timing.p50 for name, timing in timings.items() if name.startswith("floor"))
    row: dict[str, Any] = {
        "case": case.label,
        "p50 us": us.p50 * 1e6,
        "p99 us": us.p99 * 1e6,
        "ns/row": us.p50 / rows * 1e9,
        "GB/s": rows * case.row_bytes / us.p50 / 1e9,
        "% of floor": 100 * floor / us.p50,
        "compile ms": compile_seconds * 1e3,
    }
    if writing := fastest(timings, "writing"):
        row["% with output"] = 100 * writing.p50 / us.p50
    if peer := fastest(timings, "peer"):
        row |= {"FBGEMM ns/row": peer.p50 / rows * 1e9, "FBGEMM p99 us": peer.p99 * 1e6, "speedup": peer.p50 / us.p50}
    if module := fastest(timings, "peer module"):
        row["vs its module"] = module.p50 / us.p50
        row["vs its defaults"] = timings["default module"].p50 / us.p50
    if concurrent := fastest(timings, "concurrent"):
        row[f"vs {run.threads} callers"] = concurrent.p50 / us.p50
    return row


def measure_variable(cases: Sequence[Case], run: RunOptions) -> Report:
    """FBGEMM's training module is the only one of its CPU modules with variable batch sizes."""
    report = Report(f"Variable batch sizes, {run.threads} thread(s)", [_variable_case(case, run) for case in cases])
    report.summarize("speedup")
    report.notes += [
        "Every second feature has one bag, as a user's would; the others have the whole batch, as candidates' would.",
        run.fbgemm_note("on as many threads, bounds checks off, holding fp32 rows for our fp32 and fp16 for the rest"),
    ]
    return report


def _variable_case(case: Case, run: RunOptions) -> dict[str, Any]:
    rng = np.random.default_rng(run.seed)
    tables = make_tables(case, rng)
    sizes = [1 if feature % 2 else case.batch for feature in range(case.tables)]
    per_rank, tbe = [[size] for size in sizes], TBE(tables, threads=run.threads)
    contenders = {"us": Contender(lambda ids, offsets: tbe.lookup_variable(ids, offsets, per_rank))}
    if run.peer and has_fbgemm() and case.dim % 4 == 0:
        from cpu_tbe.bench import fbgemm

        contenders["peer"] = fbgemm.variable_contender(tables, per_rank, run.threads)
    ids, offsets = make_batch(case, rng, sum(sizes))
    expected = np.concatenate([bags.ravel() for bags in pooled_in_float64(tables, ids, offsets, sizes)])
    for name, contender in contenders.items():  # the peer's fp16 copy of a quantized row is rounded again
        require_close(name, contender.result(ids, offsets), expected, (1e-4 if name == "us" else 4e-3) * case.bag)
    timings = race(contenders, lambda: make_batch(case, rng, sum(sizes)), run.seconds)
    moved = sum(sizes) * case.bag * case.row_bytes
    return {"case": case.label, **versus(timings, "FBGEMM"), "GB/s": moved / timings["us"].p50 / 1e9}
