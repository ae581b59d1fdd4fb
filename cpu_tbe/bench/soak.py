"""A server under reads, updates and refreshes for a long time, and whether its memory and descriptors stay flat."""

import asyncio
import itertools
import shutil
import time
from collections import Counter
from dataclasses import replace
from typing import Annotated

import numpy as np
import uvloop
from typer import Option

from cpu_tbe.bench import SEED
from cpu_tbe.bench.dlrm import SHAPES, our_model
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.memory import open_descriptors, proportional_megabytes
from cpu_tbe.bench.options import Folder
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.serve_load import (
    Request,
    ask,
    json_request,
    open_loop,
    p99_ms,
)
from cpu_tbe.snapshot.delta import encode_delta

_SHAPE, _MODEL = replace(SHAPES["small"], rows=50_000), "/v1/models/soak"
_ROUND_SECONDS, _ROWS_SHOWN = 5.0, 10
_READS_PER_SECOND, _UPDATES_PER_SECOND = 300, 20
_SETTLING_SECONDS = 1.0  # for the replaced snapshot to be unmapped


def _reads(rng: np.random.Generator) -> list[tuple[Request, int]]:
    """Each with the status that it should get: mostly small, some large, some bad, and scrapes."""
    inputs = _SHAPE.inputs()

    def request(verb: str, size: int, **changed: object) -> Request:
        instances = [
            dict.fromkeys(inputs.dense_columns, 1) | {name: f"{rng.integers(2**32):x}" for name in inputs.features}
            for _ in range(size)
        ]
        return json_request(f"{_MODEL}:{verb}", {"instances": [row | changed for row in instances]})

    reads = [(request("predict", size), 200) for size in [1] * 250 + [20] * 40 + [2000]]
    reads += [(request("lookup", 200), 200), (request("predict", 1, C1="not hex"), 400)]
    reads += [(Request(path, method="GET"), 200) for path in ("/metrics", _MODEL, "/v2/health/ready")]
    return [reads[at] for at in rng.permutation(len(reads))]


def soak(
    minutes: Annotated[float, Option(min=0, help="It takes at least four rounds of six seconds.")] = 20,
    workers: Annotated[int, Option(min=1, max=16, help="All on one core.")] = 2,
    folder: Folder = None,
) -> Report:
    """Whether a server's memory and descriptors stay flat under reads, updates and refreshes."""
    model, rng = our_model(_SHAPE), np.random.default_rng(SEED)
    reads, statuses = zip(*_reads(rng), strict=True)
    changes = [
        {table: (rng.choice(_SHAPE.rows, 200, False), rng.random((200, _SHAPE.dim)))} for table in model.tbe.tables
    ]
    updates = [Request(f"{_MODEL}:update", encode_delta(change)) for change in changes]
    counts, rounds = Counter[str](), list[Row]()

    async def one_round(port: int) -> float | None:
        """On new connections, with a refresh in the middle."""

        async def refresh() -> int:
            await asyncio.sleep(_ROUND_SECONDS / 2)
            return await ask(port, Request(f"{_MODEL}:refresh").wire())

        read, updated, refreshed = await asyncio.gather(
            open_loop(port, reads, _READS_PER_SECOND, _ROUND_SECONDS),
            open_loop(port, updates, _UPDATES_PER_SECOND, _ROUND_SECONDS),
            refresh(),
        )
        failed = sum(outcome.status != status for outcome, status in zip(read, itertools.cycle(statuses)))
        failed += sum(outcome.status != 200 for outcome in updated) + (refreshed != 200)
        counts.update({"reads": len(read), "updates": len(updated), "refreshes": 1, "failed": failed})
        return p99_ms(read)

    with Lab(folder, apart=True) as lab:
        server = lab.serve(lab.save("soak/1", model).parent, "--workers", workers, "--log-bytes", "1MiB")
        start, pid = time.monotonic(), server.process.pid
        while len(rounds) < 4 or rounds[-1]["minute"] < minutes:
            lab.save(f"soak/{len(rounds) + 2}", model)
            p99 = uvloop.run(one_round(server.port))
            shutil.rmtree(lab.folder / f"soak/{len(rounds) + 1}")
            time.sleep(_SETTLING_SECONDS)
            row = {"minute": (time.monotonic() - start) / 60, "MB": proportional_megabytes(pid, with_files=False)}
            rounds.append(row | {"descriptors": open_descriptors(pid), "read p99 ms": p99})
    report = Report(f"A soak of {minutes:g} minutes: {workers} worker(s) on one core", summary={**counts}, plotted="MB")
    report.rows = rounds[:: -max(1, len(rounds) // _ROWS_SHOWN)][::-1]
    quarter = len(rounds) // 4
    for column in ("MB", "descriptors"):  # the first quarter is left for caches and pools to fill
        early, late = ([row[column] for row in part] for part in (rounds[quarter : 2 * quarter], rounds[-quarter:]))
        report.summary[f"{column}, last quarter's median less the second's"] = float(np.median(late) - np.median(early))
    return report
