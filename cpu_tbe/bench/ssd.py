"""The SSD tier: memory, hit rate beside an exact LRU, hits beside memory, and misses beside fio."""

import functools
import itertools
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

import numpy as np
from typer import Option

from cpu_tbe import SSD, Model
from cpu_tbe.backends.ssd.direct_io import DEPTH
from cpu_tbe.backends.ssd.store import SsdStore
from cpu_tbe.bench import SEED
from cpu_tbe.bench.cases import Bags, Case, make_batch, make_table
from cpu_tbe.bench.lab import Lab, output_of
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.options import Folder, Peer, Run, Seconds, Seed, Threads
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, in_new_process, in_turns, race, require_close, seconds_of
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.files import WEIGHTS, TableSource, write_snapshot
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

_TABLE = "items"
_TABLE_OVER_CACHE = 20
_BLOCK_ROWS = 8191 * 8
_FIO_ROUNDS = 3


def ssd(
    rows: Annotated[int, Option(min=10_000, max=2**31 - 1, help="A twentieth of them are cached.")] = 2**24,
    dim: Annotated[int, Option(min=1, help="Values in a row.")] = 128,
    calls: Annotated[int, Option(min=2, help="Lookups of 512 bags of 20 Zipf ids.")] = 2000,
    folder: Folder = None,
    threads: Threads = 1,
    peer: Peer = True,
    seconds: Seconds = 2.0,
    seed: Seed = SEED,
) -> Report:
    """An int8 table on SSD: memory, hit rate, and the speed of hits and of misses, beside fio."""
    case, run = Case("int8", 1, rows, dim, 20, "zipf"), Run(threads, peer=peer, seconds=seconds, seed=seed)
    tier, rng = SSD(cache_bytes=(cache := rows * case.row_bytes // _TABLE_OVER_CACHE)), run.rng()
    note = f"Hit rates are of the second half of {calls:,} calls. fio: direct random reads, depth {DEPTH}."
    report = Report(f"SSD tier: {case.label}, a cache of {cache / 1e6:,.0f} MB", [note], plotted="ratio")
    block, traffic = make_table(_TABLE, _BLOCK_ROWS, dim, "int8", rng), [make_batch(case, rng) for _ in range(calls)]
    source = TableSource(block.codec, rows, (block.data[: rows - start] for start in range(0, rows, _BLOCK_ROWS)))
    with Lab(folder) as lab:
        definition = Definition(InputConfig(features={_TABLE: FeatureConfig(table=_TABLE)}))
        write_snapshot(snapshot := lab.folder / "1", [source], definition)
        np.save(lab.folder / "ids.npy", np.stack([ids for ids, _ in traffic]))
        megabytes, hit_rate, cached, taken = in_new_process(_serve, snapshot, tier, case.bag, threads)
        report.compare("peak resident MB", megabytes, cache / 1e6, "the cache's size")
        report.compare("hit rate %", 100 * hit_rate, 100 * _exact_hit_rate(traffic, cached), "an exact LRU")
        report.compare("million ids/s when all hit", *_all_hits(snapshot, tier, case, traffic, run), "memory")
        report.compare("thousand reads/s when all miss", *_all_misses(snapshot, case, run), "fio")
    report.summary["million ids/s on this traffic"] = case.batch * case.bag / taken / 1e6
    return report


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


def _all_hits(snapshot: Path, ssd: SSD, case: Case, traffic: list[Bags], run: Run) -> tuple[float, float]:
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
    contenders = {"us": Contender(cached.lookup), "memory": Contender(memory.lookup)}
    timings = race(contenders, itertools.cycle(fitting).__next__, run.seconds)
    return case.batch * case.bag / timings["us"].p50 / 1e6, case.batch * case.bag / timings["memory"].p50 / 1e6


def _all_misses(snapshot: Path, case: Case, run: Run) -> tuple[float, float | None]:
    tbe, rng = Model.load(snapshot, storage={_TABLE: SSD(1)}, threads=run.threads).tbe, run.rng()

    def ours() -> float:
        before, spent = tbe.cache_stats()[_TABLE]["misses"], 0.0
        while spent < run.seconds:
            spent += seconds_of(tbe.lookup, *make_batch(replace(case, distribution="uniform"), rng))
        return (tbe.cache_stats()[_TABLE]["misses"] - before) / spent / 1e3

    def fio() -> float:
        stats = tbe.cache_stats()[_TABLE]
        options: Row = {"name": "rows", "filename": str(snapshot / WEIGHTS).replace(":", r"\:"), "rw": "randread"}
        options |= {"bs": 512 if stats["bytes_read"] < 2048 * stats["misses"] else 4096, "ioengine": "libaio"}
        options |= {"iodepth": DEPTH, "iodepth_batch_submit": DEPTH // 4, "iodepth_batch_complete_max": DEPTH}
        options |= {"runtime": f"{int(run.seconds * 1000)}ms", "direct": 1, "output-format": "json"}
        command = ["fio", "--readonly", "--time_based", "--norandommap", *(f"--{k}={v}" for k, v in options.items())]
        return float(json.loads(output_of(command))["jobs"][0]["read"]["iops"]) / 1e3

    rates = in_turns({"us": ours} | ({"fio": fio} if run.peer and shutil.which("fio") else {}), _FIO_ROUNDS)
    return rates["us"], rates.get("fio")
