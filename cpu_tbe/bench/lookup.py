"""Pooled lookups beside FBGEMM and the floor."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import Run, fbgemm
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.floor import floor_contenders
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, fastest, race
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model


def measure(cases: Sequence[Case], run: Run, from_snapshot: bool) -> Report:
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
        fbgemm.note(run, "bounds checks off, the fastest of module, TorchScript and bare operator, on any pages"),
        "Its module: checks off, the faster of eager and TorchScript, in its own memory. Its defaults: checks on.",
    ]
    return report


def _measure_case(case: Case, run: Run, folder: Path | None) -> dict[str, Any]:
    rng = np.random.default_rng(run.seed)
    tables = make_tables(case, rng)
    start = time.perf_counter()
    tbe = TBE(tables, threads=run.threads)
    compile_seconds = time.perf_counter() - start
    if folder:
        Model.from_tbe(tbe).save(folder)
        tbe = Model.load(folder, threads=run.threads).tbe
        tables = list(tbe.tables.values())

    contenders = {"us": Contender(tbe.lookup)}
    if run.peer and fbgemm.installed() and fbgemm.supports(case.format, case.dim):
        contenders |= fbgemm.lookup_contenders(tables, callers=run.threads)
    ids, offsets = make_batch(case, rng)
    expected = np.hstack(pooled_in_float64(tables, ids, offsets, [case.batch] * case.tables))
    for name, contender in contenders.items():
        require_close(name, np.asarray(contender.call(*contender.convert(ids, offsets))), expected, 1e-4 * case.bag)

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
    if peer := fastest(timings, "peer"):
        row |= {"FBGEMM ns/row": peer.p50 / rows * 1e9, "FBGEMM p99 us": peer.p99 * 1e6, "speedup": peer.p50 / us.p50}
    if module := fastest(timings, "peer module"):
        row["vs its module"] = module.p50 / us.p50
        row["vs its defaults"] = timings["default module"].p50 / us.p50
    if concurrent := fastest(timings, "concurrent"):
        row[f"vs {run.threads} callers"] = concurrent.p50 / us.p50
    return row
