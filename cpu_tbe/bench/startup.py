"""What a process pays beyond its lookups: time to start, and memory over many calls."""

import itertools
import os
import sys
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
from typer import Option

from cpu_tbe import TBE
from cpu_tbe.bench import SEED, has
from cpu_tbe.bench.cases import Case, make_batch, make_tables
from cpu_tbe.bench.lab import Lab, output_of
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.options import Isa, IsaOption, Peer
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import seconds_of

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


def startup(
    calls: Annotated[int, Option(min=10, help="Lookups over which to watch memory.")] = 20_000,
    isa: IsaOption = Isa.native,
    peer: Peer = True,
    rounds: Annotated[int, Option(min=1, help="Of later runs; the best is reported.")] = 5,
) -> Report:
    """First and later runs of commands and lookups, beside importing what they need; and memory over many lookups."""
    notes = ["Each time is a whole process, exit included. A first run has an empty cache of compiled code."]
    report = Report("Start-up and memory", [*notes, "Batch sizes are random, from 1 to 2,000."], plotted="seconds")
    rng, baselines, best = np.random.default_rng(SEED), {_IMPORTS: ["-c", "import numba, pyarrow"]}, dict[str, float]()
    if peer and has("torch", "fbgemm_gpu"):
        baselines["import torch and FBGEMM"] = ["-c", "import torch, fbgemm_gpu"]
    with Lab() as lab:
        lab.save("tables", tables := make_tables(_CASE, rng))
        for run, (name, arguments) in itertools.product(range(rounds + 1), (baselines | _PROGRAMS).items()):
            # Each program has a cache of its own. Bytecode is kept, as it is for an installed package.
            settings = {"NUMBA_CACHE_DIR": str(lab.folder / "cache" / name), "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, *(part.replace("{run}", str(run)) for part in arguments)]
            seconds = seconds_of(partial(output_of, command, cwd=lab.folder, env=os.environ | settings))
            case = name if name in baselines else f"{name}, {'later runs' if run else 'first run'}"
            best[case] = min(seconds, best.get(case, seconds))
    report.rows = [
        {"case": case, "seconds": best[case], "x imports": best[case] / best[_IMPORTS]} for case in sorted(best)
    ]
    tbe = TBE(tables)
    for call in range(1, calls + 1):
        tbe.lookup(*make_batch(replace(_CASE, batch=int(rng.integers(1, 2000))), rng))
        if call in (calls // 10, calls):
            report.summary[f"peak MB after {call:,} lookups"] = peak_megabytes()
    return report
