"""What live weights cost a real server: durable updates, lookups beside them, refresh, compaction, heads, memory."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import SEED, WrongResult, dlrm
from cpu_tbe.bench import serve_load as load
from cpu_tbe.bench.cases import make_table
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.memory import proportional_megabytes
from cpu_tbe.bench.report import Report, against_baseline
from cpu_tbe.bench.serve_load import CannotMeasure, Outcome, Request
from cpu_tbe.client import Client
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.delta import encode_delta, read_delta

_NAME, _TABLES, _DIM, _ROW_BYTES = "live", [f"t{number}" for number in range(8)], 64, 68
_BATCH, _BAG = 64, 20
_BULK_ROWS, _STREAM_ROWS, _STREAM_RATE = 10_000, 1000, 50
_LOG_BYTES = 256 << 20
_DISTINCT_REQUESTS, _ROUNDS, _WORKERS = 32, 3, 4
_BINARY = (("Content-Type", "application/octet-stream"),)
_MILLION_WEIGHTS = dlrm.Shape("head", 1000, (512, 256, 64), (768, 512, 256, 1))


@dataclass(frozen=True)
class _Server:
    port: int
    pid: int
    client: Client


@contextlib.contextmanager
def _serving(root: Path, core: int, workers: int) -> Iterator[_Server]:
    port = load.free_port()
    flags = ["--port", port, "--workers", workers, "--log-bytes", _LOG_BYTES]
    with (
        load.running([*load.SERVE, root, *flags], port, core) as process,
        Client(f"http://{load.HOST}:{port}", _NAME, timeout=600) as client,
    ):
        yield _Server(port, process.pid, client)
        process.terminate()
        process.wait()


def _write_model(root: Path, rows: int, rng: np.random.Generator) -> None:
    """Snapshots 1 and 2, which share their bytes on disk."""
    Model.from_tbe(TBE([make_table(name, rows, _DIM, "int8", rng) for name in _TABLES], threads=1)).save(root / "1")
    shutil.copytree(root / "1", root / "2", copy_function=os.link)


def _updates(rows: int, count: int, rng: np.random.Generator) -> list[Request]:
    packed = make_table("t0", count, _DIM, "int8", rng).packed()
    bodies = (encode_delta({"t0": (rng.integers(0, rows, count), packed)}) for _ in range(_DISTINCT_REQUESTS))
    return [Request(f"/v1/models/{_NAME}:update", body, _BINARY) for body in bodies]


def _lookup(rows: int, rng: np.random.Generator) -> Request:
    ids = rng.integers(0, rows, (len(_TABLES), _BATCH, _BAG), np.int32)
    tensor = {"datatype": "INT32", "shape": [_BATCH, _BAG], "parameters": {"binary_data_size": ids[0].nbytes}}
    inputs = [{"name": name} | tensor for name in _TABLES]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    length = ("Inference-Header-Content-Length", str(len(header)))
    return Request(f"/v2/models/{_NAME}/infer", header + ids.tobytes(), (length,))


def _check(client: Client, rng: np.random.Generator) -> None:
    table = Table.from_float("t0", rng.standard_normal((100, _DIM)))
    client.update({"t0": (np.arange(100), table.packed())})
    require_close("the server", client.lookup(ids={"t0": np.arange(100)}).embeddings["t0"], table.to_float(), 1e-5)


def _p99(outcomes: Sequence[Outcome]) -> float:
    """In milliseconds."""
    if failed := sum(outcome.status != 200 for outcome in outcomes):
        raise WrongResult(f"{failed} of {len(outcomes)} scheduled requests failed")
    return 1e3 * float(np.percentile([outcome.latency for outcome in outcomes], 99))


def _update_rate(server: _Server, bulk: list[Request], bare: list[Any], core: int, seconds: int) -> dict[str, Any]:
    port = load.free_port()
    with load.running([sys.executable, "-m", "cpu_tbe.bench.live_bare", port, *bare], port, core):
        bulk[0].send(port).raise_for_status()
        rates = [[load.wrk(each, bulk, 1, seconds).per_second for each in (server.port, port)] for _ in range(_ROUNDS)]
    ours, theirs = _BULK_ROWS * np.median(rates, axis=0)
    return against_baseline(
        "durable updates, rows/s", ours, theirs, "a bare upload, append, sync and scatter", ">= 0.5"
    )


class _Traffic:
    """Lookups at half of what the server can do, alone and beside other work."""

    def __init__(self, server: _Server, lookups: list[Request], seconds: int) -> None:
        self._server, self._lookups, self._seconds = server, lookups, seconds
        self.rate = self._throughput() / 2
        self._quiet = _p99(self._scheduled(_ROUNDS * seconds))

    def _throughput(self) -> float:
        return load.wrk(self._server.port, self._lookups, 8, self._seconds).per_second

    def _scheduled(self, seconds: float) -> list[Outcome]:
        return asyncio.run(load.open_loop(self._server.port, self._lookups, self.rate, seconds))

    def beside_updates(self, stream: list[Request]) -> list[dict[str, Any]]:
        def beside(measure: Callable[[], float], seconds: int) -> float:
            with ThreadPoolExecutor(1) as pool:
                updates = pool.submit(asyncio.run, load.open_loop(self._server.port, stream, _STREAM_RATE, seconds))
                result = measure()
            _p99(updates.result())
            return result

        rates = [(beside(self._throughput, self._seconds), self._throughput()) for _ in range(_ROUNDS)]
        busy, quiet = np.median(rates, axis=0)
        p99 = beside(lambda: _p99(self._scheduled(_ROUNDS * self._seconds)), _ROUNDS * self._seconds)
        work = f"lookups beside {_STREAM_ROWS * _STREAM_RATE:,} rows/s"
        return [
            against_baseline(f"{work}, requests/s", busy, quiet, "no updates", ">= 0.8"),
            against_baseline(f"{work}, p99 ms", p99, self._quiet, "no updates", "<= 2"),
        ]

    def during(self, work: str, action: Callable[[], object]) -> dict[str, Any]:
        def timed() -> tuple[float, float]:
            time.sleep(0.1)
            began = time.perf_counter()
            action()
            return began, time.perf_counter()

        outcomes = []
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(timed)
            while not future.done():
                start = time.perf_counter()
                outcomes += [outcome._replace(due=start + outcome.due) for outcome in self._scheduled(self._seconds)]
        began, ended = future.result()
        _p99(outcomes)
        if not (meanwhile := [outcome for outcome in outcomes if began <= outcome.due <= ended]):
            raise CannotMeasure(f"the {work} was over before a lookup was due; use a larger model")
        case = f"lookups during a {work} of {ended - began:.2f} s, p99 ms"
        return against_baseline(case, _p99(meanwhile), self._quiet, f"no {work}", "<= 3")


def _beside_new_heads(root: Path, core: int, seconds: int, rng: np.random.Generator) -> dict[str, Any]:
    """Quiet and busy rounds take turns."""
    model = dlrm.our_model(_MILLION_WEIGHTS, dlrm.random_state(_MILLION_WEIGHTS), 1, raw=False)
    model.save(root / "1")
    heads = [{name: rng.normal(0, 0.05, shape) for name, shape in model.head_weights.items()} for _ in range(2)]
    updates = [Request(f"/v1/models/{_NAME}:update", encode_delta(Change.of({}, head)), _BINARY) for head in heads]
    inputs = model.definition.inputs
    columns = {name: rng.integers(0, _MILLION_WEIGHTS.rows, _BATCH).tolist() for name in inputs.features}
    columns |= {name: rng.random(_BATCH).round(3).tolist() for name in inputs.dense_columns}
    predictions = [Request(f"/v1/models/{_NAME}:predict", json.dumps({"inputs": columns}).encode())]
    with _serving(root, core, 1) as server, ThreadPoolExecutor(1) as pool:
        server.client.update(head=heads[0])
        model.update(head=heads[0])
        require_close("the server", server.client.predict(columns).predictions, model.predict(columns), 1e-5)
        rate, span = load.wrk(server.port, predictions, 8, seconds).per_second / 2, _ROUNDS * seconds
        quiet, busy = list[Outcome](), list[Outcome]()
        for _ in range(_ROUNDS):
            quiet += asyncio.run(load.open_loop(server.port, predictions, rate, span))
            sending = pool.submit(asyncio.run, load.open_loop(server.port, updates, 1, span))
            busy += asyncio.run(load.open_loop(server.port, predictions, rate, span))
            _p99(sending.result())
    work = f"predictions beside a new head of {sum(x.size for x in heads[0].values()):,} weights a second, p99 ms"
    return against_baseline(work, _p99(busy), _p99(quiet), "no updates", "<= 2")


def _ready_to_compact(server: _Server, bulk: list[Request]) -> Callable[[], None]:
    """Fill the log almost to its limit. The returned function passes the limit, and waits for the compaction."""
    client, changes = server.client, [read_delta(np.frombuffer(request.body, np.uint8)) for request in bulk]
    while (status := client.status())["log_bytes"] + 1.5 * len(bulk[0].body) < _LOG_BYTES:
        client.update(changes[status["revision"] % len(changes)])

    def compact() -> None:
        for change in changes[:2]:
            client.update(change)
        while client.status()["oldest_revision"] == status["oldest_revision"]:
            time.sleep(0.05)

    return compact


def _swap(client: Client) -> None:
    client.refresh(3 - client.status()["snapshot"])


def _resources(pid: int) -> dict[str, float]:
    time.sleep(1)  # replaced weights are unmapped in the background
    return {
        "memory, MB": proportional_megabytes(pid),
        "mappings": len(Path(f"/proc/{pid}/maps").read_text().splitlines()),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def _after_refreshes(server: _Server, count: int) -> list[dict[str, Any]]:
    before = _resources(server.pid)
    for _ in range(count):
        _swap(server.client)
    after = _resources(server.pid)
    return [
        against_baseline(f"after {count} refreshes: {name}", after[name], before[name], "before", "<= 1.1")
        for name in before
    ]


def _file_system(folder: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    kinds = {point: kind for _, point, kind, *_ in mounts if folder.is_relative_to(point)}
    return kinds[max(kinds, key=len)]


def measure(gigabytes: float, seconds: int, refreshes: int, folder: Path | None) -> Report:
    rng, rows = np.random.default_rng(SEED), int(gigabytes * 1e9 / len(_TABLES) / _ROW_BYTES)
    table_megabytes = len(_TABLES) * rows * _ROW_BYTES / 1e6
    title = f"Live weights: {len(_TABLES)} synthetic int8 tables, dim {_DIM}, {gigabytes:g} GB"
    report = Report(title, plotted="ratio")
    with load.separate_cores() as core, tempfile.TemporaryDirectory(dir=folder) as temporary:
        root = Path(temporary, _NAME).resolve()
        _write_model(root, rows, rng)
        bulk, lookups = _updates(rows, _BULK_ROWS, rng), [_lookup(rows, rng) for _ in range(16 * _DISTINCT_REQUESTS)]
        with _serving(root, core, 1) as server:
            _check(server.client, rng)
            report.rows.append(_update_rate(server, bulk, [root / "bare.log", rows, _ROW_BYTES], core, seconds))
            _swap(server.client)  # which empties the log
            traffic = _Traffic(server, lookups, seconds)
            report.rows += traffic.beside_updates(_updates(rows, _STREAM_ROWS, rng))
            report.rows.append(traffic.during("refresh", lambda: _swap(server.client)))
            report.rows.append(traffic.during("compaction", _ready_to_compact(server, bulk)))
            _swap(server.client)
            report.rows += _after_refreshes(server, refreshes)
        report.rows.append(_beside_new_heads(Path(temporary, "head", _NAME), core, seconds, rng))
        with _serving(root, core, _WORKERS) as server:
            load.wrk(server.port, lookups, 4 * _WORKERS, seconds)
            total, allowed = proportional_megabytes(server.pid), table_megabytes + 250 * _WORKERS
            work = f"{_WORKERS} workers and their supervisor, PSS in MB"
            report.rows.append(against_baseline(work, total, allowed, "the tables, and 250 MB a worker", "<= 1"))
        report.summary["file system"] = _file_system(root)
    report.notes.append(
        f"The server has one core, and the load another. A lookup is {_BATCH} samples of {_BAG} uniform ids in each "
        f"table, in binary. Latency is of {traffic.rate:,.0f} lookups a second on a fixed schedule; none failed. "
        f"Durable updates are {_BULK_ROWS:,} packed rows each, one at a time, with compaction running."
    )
    return report
