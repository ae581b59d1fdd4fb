"""Updates from floats beside FBGEMM's quantizer and its unchecked scatter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.bench import RunOptions, has_fbgemm
from cpu_tbe.bench.cases import Case, make_ids, make_tables
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, versus
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.system.arrays import Array


def measure(cases: Sequence[Case], run: RunOptions) -> Report:
    report = Report(f"Update from floats, {run.threads} thread(s)", [_measure_case(case, run) for case in cases])
    report.summarize("speedup")
    report.notes.append(run.fbgemm_note("with the faster of its two quantizers and its scatter operator, unchecked"))
    return report


def _measure_case(case: Case, run: RunOptions) -> dict[str, Any]:
    rng = np.random.default_rng(run.seed)
    tables = make_tables(case, rng)
    tbe, count = TBE(tables, threads=run.threads), case.tables * case.batch
    values = rng.standard_normal((count, case.dim), np.float32)

    def by_table(ids: Array) -> list[Any]:
        pairs = zip(np.split(ids, case.tables), np.split(values, case.tables), strict=True)
        return [dict(zip(tbe.tables, pairs, strict=True))]

    def make_input() -> list[Array]:
        return [make_ids(case.rows, case.distribution, count, rng).astype(np.int64)]

    contenders, (ids,) = {"us": Contender(tbe.update, by_table)}, make_input()
    if with_peer := run.peer and has_fbgemm() and case.format.startswith("int") and case.dim % 8 == 0:
        from cpu_tbe.bench import fbgemm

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
