"""Lookups in one of two workers, whose tables are in shared memory, beside those of a lone worker."""

import contextlib
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import SEED, WrongResult
from cpu_tbe.bench import serve_load as load
from cpu_tbe.bench.cases import Case, make_tables
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import Request
from cpu_tbe.client import Client
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model

_TABLES, _DIM, _ROW_BYTES, _BATCH, _BAG = 8, 64, 68, 256, 20
_REQUESTS_PER_ROUND = 8
# PR_SET_THP_DISABLE, which a process passes on to all that it starts.
_WITHOUT_HUGE_PAGES = [
    sys.executable,
    "-c",
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])",
]
_SERVERS = {"a lone worker": (1, []), "one of two": (2, []), "the same, denied huge pages": (2, _WITHOUT_HUGE_PAGES)}


def _kernel_seconds(port: int) -> float:
    metrics = Request("/metrics", method="GET").send(port).text
    return sum(map(float, re.findall(r'stage_seconds_total\{.*"compute_infer".*\} (\S+)', metrics)))


def measure(gigabytes: float, rounds: int, folder: Path | None) -> Report:
    rng = np.random.default_rng(SEED)
    case = Case("int8", _TABLES, max(1, int(gigabytes * 1e9) // (_TABLES * _ROW_BYTES)), _DIM, _BAG)
    with contextlib.ExitStack() as stack:
        root, servers = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))), {}
        Model.from_tbe(TBE(make_tables(case, rng), threads=1)).save(root / "m")
        model, core = Model.load(root / "m", threads=1), min(os.sched_getaffinity(0))
        for name, (workers, prefix) in _SERVERS.items():
            port = load.free_port()
            flags = ["--port", port, "--workers", workers, "--threads", 1, "--state-dir", root / str(port)]
            process = stack.enter_context(load.running([*prefix, *load.SERVE, root / "m", *flags], port, core))
            stack.callback(process.wait)
            stack.callback(process.terminate)
            servers[name] = port, stack.enter_context(Client(f"http://{load.HOST}:{port}", "m"))
        times: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(rounds):
            for name, (port, client) in servers.items():
                before = _kernel_seconds(port)
                for _ in range(_REQUESTS_PER_ROUND):
                    ids = {table: rng.integers(0, case.rows, (_BATCH, _BAG), np.int32) for table in model.tbe.tables}
                    found = client.lookup(ids=ids).embeddings["t0"]
                times[name].append((_kernel_seconds(port) - before) / _REQUESTS_PER_ROUND)
                if not np.array_equal(found, model.lookup({"t0": ids["t0"]})["t0"]):
                    raise WrongResult(f"{name} gave other embeddings than the library")
        report = Report(f"Lookups in {gigabytes:g} GB of int8 tables", plotted="over a lone worker's")
        for name, (_, client) in servers.items():
            status, seconds = client.status(), statistics.median(times[name])
            row: dict[str, Any] = {"case": name, "kernel us": seconds * 1e6}
            row["over a lone worker's"] = seconds / statistics.median(times["a lone worker"])
            report.rows.append(row | {"% on huge pages": 100 * status["huge_page_bytes"] / status["resident_bytes"]})
    report.notes.append(
        f"A request has {_BATCH} samples of {_BAG} uniform ids in each of {_TABLES} tables of dim {_DIM}. Three real "
        "servers take turns; a time is what /metrics counts for the kernels, as the median of the rounds."
    )
    return report
