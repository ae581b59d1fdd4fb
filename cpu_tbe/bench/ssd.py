"""The SSD tier: memory, hit rate beside an exact LRU, hits beside memory, and misses beside fio."""

import functools
import json
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from cpu_tbe.backends.ssd import SSD
from cpu_tbe.backends.ssd.direct_io import DEPTH
from cpu_tbe.backends.ssd.store import SsdStore
from cpu_tbe.bench import RunOptions
from cpu_tbe.bench.cases import Bags, Case, make_batch, make_table
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.files import WEIGHTS, TableSource, write_snapshot
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

_TABLE = "items"
_TABLE_OVER_CACHE = 20
_BLOCK_ROWS = 8191 * 8
_FIO_ROUNDS = 3


def measure(case: Case, folder: Path | None, calls: int, run: RunOptions) -> Report:
    ssd = SSD(cache_bytes=case.rows * case.row_bytes // _TABLE_OVER_CACHE)
    report = Report(f"SSD tier: {case.label}, a cache of {(ssd.cache_bytes or 0) / 1e6:,.0f} MB", plotted="ratio")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        snapshot = _write(case, Path(scratch), run)
        rng = np.random.default_rng(run.seed)
        traffic = [make_batch(case, rng) for _ in range(calls)]
        np.save(snapshot.with_name("ids.npy"), np.stack([ids for ids, _ in traffic]))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            megabytes, hit_rate, rows, seconds = fresh.submit(_serve, snapshot, ssd, case.bag, run.threads).result()
        figures = {
            "peak resident MB, beside the cache's size": (megabytes, (ssd.cache_bytes or 0) / 1e6),
            "hit rate %, beside an exact LRU": (100 * hit_rate, 100 * _exact_hit_rate(traffic, rows)),
            "million ids/s when all hit, beside memory": _all_hits(snapshot, ssd, case, traffic, run),
            "thousand reads/s when all miss, beside fio": _all_misses(snapshot, case, run),
        }
    for name, (ours, other) in figures.items():
        report.rows.append({"measure": name, "ours": ours, "yardstick": other, "ratio": other and ours / other})
    report.summary["million ids/s on this traffic"] = case.batch * case.bag / seconds / 1e6
    report.notes += [f"Hit rates are of the second half of {calls:,} calls. fio: direct random reads, depth {DEPTH}."]
    return report


def _write(case: Case, scratch: Path, run: RunOptions) -> Path:
    block = make_table(_TABLE, _BLOCK_ROWS, case.dim, case.format, np.random.default_rng(run.seed))
    blocks = (block.data[: case.rows - start] for start in range(0, case.rows, _BLOCK_ROWS))
    definition = Definition(InputConfig(features={_TABLE: FeatureConfig(table=_TABLE)}))
    write_snapshot(scratch / "1", [TableSource(block.codec, case.rows, blocks)], definition)
    return scratch / "1"


def _serve(snapshot: Path, ssd: SSD, bag: int, threads: int) -> tuple[float, float, int, float]:
    """In a process of its own: (peak MB, hit rate, rows cached, seconds for a call)."""
    tbe = Model.load(snapshot, storage={_TABLE: ssd}, threads=threads).tbe
    shape = np.load(snapshot.with_name("ids.npy"), mmap_mode="r")
    (calls, count), offsets = shape.shape, np.arange(0, shape.shape[1] + 1, bag)
    for call in range(calls):
        if call == calls // 2:
            before, start = tbe.cache_stats()[_TABLE]["hits"], time.perf_counter()
        at = shape.offset + 4 * count * call  # read, as mapped pages would count as resident
        tbe.lookup(np.fromfile(snapshot.with_name("ids.npy"), np.int32, count, offset=at), offsets)
    later, geometry = calls - calls // 2, cast(SsdStore, tbe.tables[_TABLE].store).locations[0].geometry
    hit_rate = (tbe.cache_stats()[_TABLE]["hits"] - before) / (later * count)
    return peak_megabytes(), hit_rate, geometry.sets * geometry.ways, (time.perf_counter() - start) / later


def _exact_hit_rate(traffic: list[Bags], capacity: int) -> float:
    lru, hits = functools.lru_cache(capacity)(int), []
    for ids, _ in traffic:
        before = lru.cache_info().hits
        list(map(lru, ids.tolist()))
        hits.append(lru.cache_info().hits - before)
    return float(np.mean(hits[len(hits) // 2 :])) / len(traffic[0][0])


def _all_hits(snapshot: Path, ssd: SSD, case: Case, traffic: list[Bags], run: RunOptions) -> tuple[float, float]:
    cached = Model.load(snapshot, storage={_TABLE: ssd}, threads=run.threads).tbe
    memory = Model.load(snapshot, threads=run.threads, verify=True).tbe
    fitting: list[Bags] = []  # as much of the traffic as the cache holds without an eviction
    for batch in traffic:
        require_close("the SSD tier", cached.lookup(*batch), memory.lookup(*batch), 0)
        if fitting and cached.cache_stats()[_TABLE]["evictions"]:
            break
        fitting.append(batch)
    for batch in fitting:
        cached.lookup(*batch)
    rng = np.random.default_rng(run.seed)
    contenders = {"us": Contender(cached.lookup), "memory": Contender(memory.lookup)}
    timings = race(contenders, lambda: fitting[rng.integers(len(fitting))], run.seconds)
    return case.batch * case.bag / timings["us"].p50 / 1e6, case.batch * case.bag / timings["memory"].p50 / 1e6


def _all_misses(snapshot: Path, case: Case, run: RunOptions) -> tuple[float, float | None]:
    tbe = Model.load(snapshot, storage={_TABLE: SSD(1)}, threads=run.threads).tbe
    uniform, ours, theirs = replace(case, distribution="uniform"), [], []
    for round_number in range(_FIO_ROUNDS):
        ours.append(_misses_per_second(tbe, uniform, run.seed + round_number, run.seconds))
        if run.peer and shutil.which("fio"):
            stats = tbe.cache_stats()[_TABLE]
            block = 512 if stats["bytes_read"] < 2048 * stats["misses"] else 4096
            theirs.append(_fio_reads_per_second(snapshot / WEIGHTS, block, run.seconds))
    return float(np.median(ours)) / 1e3, float(np.median(theirs)) / 1e3 if theirs else None


def _misses_per_second(tbe: TBE, case: Case, seed: int, seconds: float) -> float:
    rng, before, spent = np.random.default_rng(seed), tbe.cache_stats()[_TABLE]["misses"], 0.0
    while spent < seconds:
        batch, start = make_batch(case, rng), time.perf_counter()
        tbe.lookup(*batch)
        spent += time.perf_counter() - start
    return (tbe.cache_stats()[_TABLE]["misses"] - before) / spent


def _fio_reads_per_second(path: Path, block: int, seconds: float) -> float:
    options = {"name": "rows", "filename": os.fspath(path).replace(":", r"\:"), "rw": "randread", "bs": block}
    options |= {"direct": 1, "ioengine": "libaio", "iodepth": DEPTH, "runtime": f"{int(seconds * 1000)}ms"}
    options |= {"iodepth_batch_submit": DEPTH // 4, "iodepth_batch_complete_max": DEPTH, "output-format": "json"}
    command = ["fio", "--readonly", "--time_based", "--norandommap", *(f"--{k}={v}" for k, v in options.items())]
    return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["jobs"][0]["read"]["iops"])
