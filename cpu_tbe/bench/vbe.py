"""Variable batch sizes beside FBGEMM's CPU training module, the only one of its CPU modules that has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.bench import Run, fbgemm
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.checks import pooled_in_float64, require_close
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, versus
from cpu_tbe.embedding.tbe import TBE

CASES = [
    Case("fp16", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("fp32", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("int8", 16, 2**18, 64, 20, "zipf", ragged=True),
    Case("fp16", 16, 2**18, 64, 20, "uniform", ragged=True),
    Case("fp16", 26, 2**18, 64, 1, "zipf", batch=200),
]


def measure(cases: Sequence[Case], run: Run) -> Report:
    report = Report(f"Variable batch sizes, {run.threads} thread(s)", [_measure_case(case, run) for case in cases])
    report.summarize("speedup")
    report.notes += [
        "Every second feature has one bag, as a user's would; the others have the whole batch, as candidates' would.",
        fbgemm.note(run, "on as many threads, bounds checks off, holding fp32 rows for our fp32 and fp16 for the rest"),
    ]
    return report


def _measure_case(case: Case, run: Run) -> dict[str, Any]:
    rng = np.random.default_rng(run.seed)
    tables = make_tables(case, rng)
    sizes = [1 if feature % 2 else case.batch for feature in range(case.tables)]
    per_rank, tbe = [[size] for size in sizes], TBE(tables, threads=run.threads)
    contenders = {"us": Contender(lambda ids, offsets: tbe.lookup_variable(ids, offsets, per_rank))}
    if run.peer and fbgemm.installed() and case.dim % 4 == 0:
        contenders["peer"] = fbgemm.variable_contender(tables, per_rank, run.threads)
    ids, offsets = make_batch(case, rng, sum(sizes))
    expected = np.concatenate([bags.ravel() for bags in pooled_in_float64(tables, ids, offsets, sizes)])
    for name, contender in contenders.items():  # the peer's fp16 copy of a quantized row is rounded again
        found = np.asarray(contender.call(*contender.convert(ids, offsets)))
        require_close(name, found, expected, (1e-4 if name == "us" else 4e-3) * case.bag)
    timings = race(contenders, lambda: make_batch(case, rng, sum(sizes)), run.seconds)
    moved = sum(sizes) * case.bag * case.row_bytes
    return {"case": case.label, **versus(timings, "FBGEMM"), "GB/s": moved / timings["us"].p50 / 1e9}
