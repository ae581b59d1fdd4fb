"""Whole models through `Model.predict`. The built-in DLRMs race TorchRec here; imported models are in `zoo_race`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

from cpu_tbe.bench import dlrm, has
from cpu_tbe.bench.options import Run, Zoo
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, race, versus
from cpu_tbe.system.arrays import Array, Floats

Size = StrEnum("Size", ["small", "large"])


def model(
    run: Run,
    zoo: Zoo,
    size: Annotated[list[Size] | None, Option(help="A DLRM instead, beside TorchRec; repeatable.")] = None,
) -> Report:
    """Whole models through `Model.predict`, beside onnxruntime and OpenVINO. Without torch-rechub, both DLRMs."""
    if has("torch_rechub") and not size:
        from cpu_tbe.bench import zoo_race

        return zoo_race.measure(zoo, run)
    if zoo != Zoo(batch=zoo.batch, rows=zoo.rows, distribution=zoo.distribution):
        raise BadParameter("--zoo and its options need torch-rechub, and do not go with --size")
    how = "TorchRec: its quantized model in inference mode, the faster of eager and TorchScript, given a ready batch."
    note = how if run.with_peer("torchrec") else "TorchRec was not run."
    report = Report(f"DLRM, ids to scores, int8 tables, {zoo.distribution} ids, {run.threads} thread(s)", [note])
    for shape in (dlrm.SHAPES[name] for name in size or Size):
        report.rows += _dlrm(
            replace(shape, rows=zoo.rows or shape.rows), zoo.batch or [1, 32, 512], zoo.distribution, run
        )
    return report.summarize("speedup")


def _dlrm(shape: dlrm.Shape, batches: Sequence[int], distribution: str, run: Run) -> Iterator[Row]:
    """We are given NumPy columns of row numbers and floats."""
    state, start = dlrm.random_state(shape, run.seed), time.perf_counter()
    ours = dlrm.our_model(shape, state, run.threads, raw=False)
    ours.warm()
    start_up = {"quantize and compile ms": (time.perf_counter() - start) * 1e3}
    names = ours.definition.inputs.used_columns()

    def as_columns(dense: Floats, ids: Array, _offsets: Array) -> list[dict[str, Array]]:
        return [dict(zip(names, [*np.ascontiguousarray(dense.T), *ids.reshape(-1, len(dense))], strict=True))]

    contenders = {"us": Contender(ours.predict, as_columns)}
    contenders |= dlrm.torchrec_contenders(shape, state, run.threads) if run.with_peer("torchrec") else {}
    for batch in batches:
        make = partial(shape.draw, batch, distribution, run.rng())
        timings = race(contenders, make, run.seconds, partial(dlrm.scores_in_float64, shape, state, ours), 1e-5)
        yield {
            "case": f"{shape.name}, {shape.rows} rows a table, batch {batch}",
            **versus(timings, "TorchRec"),
        } | start_up
