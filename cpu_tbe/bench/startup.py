"""What a process pays beyond its lookups: time to start, and memory over many calls."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

from cpu_tbe.bench import SEED, has_fbgemm
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model

_CASE = Case("int8", 8, 2048, 64, 4, ragged=True)
_FIRST_LOOKUP = "import sys, cpu_tbe; cpu_tbe.Model.load(sys.argv[1]).tbe.lookup([0] * 8, range(9))"


def _best_seconds(runs: int, *arguments: str, **environment: str) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", *arguments], check=True, env=os.environ | environment)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(calls: int, peer: bool) -> Report:
    rng = np.random.default_rng(SEED)
    tbe = TBE(make_tables(_CASE, rng))
    with tempfile.TemporaryDirectory() as snapshot, tempfile.TemporaryDirectory() as cache:
        Model.from_tbe(tbe).save(snapshot)
        times = {
            "start to first lookup, first run": _best_seconds(1, _FIRST_LOOKUP, snapshot, NUMBA_CACHE_DIR=cache),
            "start to first lookup, later runs": _best_seconds(3, _FIRST_LOOKUP, snapshot, NUMBA_CACHE_DIR=cache),
        }
    if peer and has_fbgemm():
        times["import torch and FBGEMM"] = _best_seconds(4, "import torch, fbgemm_gpu")
    report = Report("Start-up and memory", [{"case": name, "seconds": times[name]} for name in times])
    for call in range(calls):
        if call == calls // 10:
            report.summary[f"peak MB after {call:,} lookups"] = peak_megabytes()
        tbe.lookup(*make_batch(replace(_CASE, batch=int(rng.integers(1, 2000))), rng))
    report.summary[f"peak MB after {calls:,} lookups"] = peak_megabytes()
    report.notes.append("Each time is a whole process, exit included. Batch sizes are random, from 1 to 2,000.")
    return report
