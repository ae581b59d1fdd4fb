"""What a process pays beyond its lookups: time to start, and memory over many calls."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpu_tbe.bench import SEED, has_fbgemm
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model

_CASE = Case("int8", 8, 2048, 64, 4, ragged=True)
_IMPORTS = "import Numba and Arrow"
_FIRST_LOOKUP = "import cpu_tbe; cpu_tbe.Model.load('tables').tbe.lookup([0] * 8, range(9))"
_MANY_DIMS = """
import cpu_tbe
tbe = cpu_tbe.TBE(cpu_tbe.Table.from_float(str(dim), [[1.0] * dim]) for dim in range(4, 244, 4))
tbe.lookup([0] * 60, range(61))
"""
# In order, as `score` reads what `demo` leaves.
_PROGRAMS = {
    "demo": ["-m", "cpu_tbe", "demo", "demo {run}"],
    "score on three rows": ["-m", "cpu_tbe", "score", "demo 0/ctr", "demo 0/visits.csv", "scores.csv"],
    "start to first lookup": ["-c", _FIRST_LOOKUP],
    "a TBE over 60 dims": ["-c", _MANY_DIMS],
}


def _seconds(arguments: list[str], folder: Path, cache: str = "unused") -> float:
    # Bytecode is kept, as it is for an installed package.
    settings = {"NUMBA_CACHE_DIR": str(folder / "cache" / cache), "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | settings, check=True, capture_output=True)
    return time.perf_counter() - start


def _times(folder: Path, rounds: int, peer: bool) -> dict[str, float]:
    """Each program starts with an empty cache of its own. Later runs take turns with the baselines."""
    baselines = {_IMPORTS: "import numba, pyarrow"} | (
        {"import torch and FBGEMM": "import torch, fbgemm_gpu"} if peer else {}
    )
    times: dict[str, list[float]] = {}
    for run in range(rounds + 1):
        for name, code in baselines.items():
            times.setdefault(name, []).append(_seconds(["-c", code], folder))
        for name, arguments in _PROGRAMS.items():
            seconds = _seconds([part.replace("{run}", str(run)) for part in arguments], folder, name)
            times.setdefault(f"{name}, {'later runs' if run else 'first run'}", []).append(seconds)
    return {name: min(seconds) for name, seconds in sorted(times.items())}


def measure(calls: int, peer: bool, rounds: int) -> Report:
    rng = np.random.default_rng(SEED)
    tbe, report = TBE(make_tables(_CASE, rng)), Report("Start-up and memory", plotted="seconds")
    with tempfile.TemporaryDirectory() as folder:
        Model.from_tbe(tbe).save(Path(folder, "tables"))
        times = _times(Path(folder), rounds, peer and has_fbgemm())
    report.rows += [
        {"case": name, "seconds": times[name], "x imports": times[name] / times[_IMPORTS]} for name in times
    ]
    for call in range(calls):
        if call == calls // 10:
            report.summary[f"peak MB after {call:,} lookups"] = peak_megabytes()
        tbe.lookup(*make_batch(replace(_CASE, batch=int(rng.integers(1, 2000))), rng))
    report.summary[f"peak MB after {calls:,} lookups"] = peak_megabytes()
    report.notes.append("Each time is a whole process, exit included. A first run has an empty cache of compiled code.")
    report.notes.append("Batch sizes are random, from 1 to 2,000.")
    return report
