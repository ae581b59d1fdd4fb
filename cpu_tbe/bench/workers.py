"""Lookups in one of two workers, whose tables are in shared memory, beside those of a lone worker."""

import os
import re
import sys
from functools import partial
from typing import Annotated

import numpy as np
from typer import Option

from cpu_tbe import Model
from cpu_tbe.bench import SEED
from cpu_tbe.bench.cases import Case, make_tables
from cpu_tbe.bench.lab import Lab, Server
from cpu_tbe.bench.options import Folder, Rounds
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import Request
from cpu_tbe.bench.timing import in_turns, require_close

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


def workers(
    gigabytes: Annotated[float, Option(min=0.001, help="Of tables; three servers each load them.")] = 2,
    rounds: Rounds = 30,
    folder: Folder = None,
) -> Report:
    """Lookups in one of two workers, beside a lone worker's, with and without huge pages. Needs Linux."""
    note = (
        f"A request has {_BATCH} samples of {_BAG} uniform ids in each of {_TABLES} tables of dim {_DIM}. Three real "
        "servers take turns; a time is what /metrics counts for the kernels, as the median of the rounds."
    )
    report = Report(f"Lookups in {gigabytes:g} GB of int8 tables", [note], plotted="over a lone worker's")
    rng, rows = np.random.default_rng(SEED), max(1, int(gigabytes * 1e9) // (_TABLES * _ROW_BYTES))

    def one_round(server: Server) -> float:
        before = _kernel_seconds(server.port)
        for _ in range(_REQUESTS_PER_ROUND):
            ids = {table: rng.integers(0, rows, (_BATCH, _BAG), np.int32) for table in model.tbe.tables}
            found = server.client.lookup(ids=ids).embeddings["t0"]
        require_close("the server", found, model.lookup({"t0": ids["t0"]})["t0"], 0)
        return (_kernel_seconds(server.port) - before) / _REQUESTS_PER_ROUND

    with Lab(folder) as lab:
        snapshot, servers = lab.save("m", make_tables(Case("int8", _TABLES, rows, _DIM, _BAG), rng)), {}
        model, lab.core = Model.load(snapshot, threads=1), min(os.sched_getaffinity(0))
        for name, (count, prefix) in _SERVERS.items():
            flags = "--workers", count, "--threads", 1, "--state-dir", lab.folder / name
            servers[name] = lab.serve(snapshot, *flags, prefix=prefix)
        times = in_turns({name: partial(one_round, server) for name, server in servers.items()}, rounds)
        for name, seconds in times.items():
            status = servers[name].client.status()
            row = {"case": name, "kernel us": seconds * 1e6, "over a lone worker's": seconds / times["a lone worker"]}
            report.rows.append(row | {"% on huge pages": 100 * status["huge_page_bytes"] / status["resident_bytes"]})
    return report
