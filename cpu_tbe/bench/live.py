"""What live weights cost a real server: durable updates, lookups beside them, refresh, compaction, heads, memory."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from cpu_tbe import Client, Table
from cpu_tbe.bench import SEED, CannotMeasure, WrongResult, dlrm
from cpu_tbe.bench.cases import make_table
from cpu_tbe.bench.lab import Lab, Server, running
from cpu_tbe.bench.memory import proportional_megabytes
from cpu_tbe.bench.options import Folder
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import Outcome, Request, free_port, infer_request, json_request, open_loop, wrk
from cpu_tbe.bench.timing import T, in_turns, require_close
from cpu_tbe.embedding.change import Change, Updates
from cpu_tbe.snapshot.delta import encode_delta, read_delta

_NAME, _TABLES, _DIM, _ROW_BYTES = "live", [f"t{number}" for number in range(8)], 64, 68
_BATCH, _BAG = 64, 20
_BULK_ROWS, _STREAM_ROWS, _STREAM_RATE = 10_000, 1000, 50
_LOG_BYTES = 256 << 20
_LOG_LIMIT = "--log-bytes", _LOG_BYTES
_DISTINCT_REQUESTS, _ROUNDS, _WORKERS = 32, 3, 4
_MILLION_WEIGHTS = dlrm.Shape("head", 1000, (512, 256, 64), (768, 512, 256, 1))


def _update(change: Change | Updates) -> Request:
    return Request(f"/v1/models/{_NAME}:update", encode_delta(change), (("Content-Type", "application/octet-stream"),))


def _updates(rows: int, count: int, rng: np.random.Generator) -> list[Request]:
    packed = make_table("t0", count, _DIM, "int8", rng).packed()
    return [_update({"t0": (rng.integers(0, rows, count), packed)}) for _ in range(_DISTINCT_REQUESTS)]


def _lookup(rows: int, rng: np.random.Generator) -> Request:
    return infer_request(_NAME, {name: rng.integers(0, rows, (_BATCH, _BAG), np.int32) for name in _TABLES}, True)


def _check(client: Client, rng: np.random.Generator) -> None:
    table = Table.from_float("t0", rng.standard_normal((100, _DIM)))
    client.update({"t0": (np.arange(100), table.packed())})
    require_close("the server", client.lookup(ids={"t0": np.arange(100)}).embeddings["t0"], table.to_float(), 1e-5)


def _p99(outcomes: Sequence[Outcome]) -> float:
    """In milliseconds."""
    if failed := sum(outcome.status != 200 for outcome in outcomes):
        raise WrongResult(f"{failed} of {len(outcomes)} scheduled requests failed")
    return 1e3 * float(np.percentile([outcome.latency for outcome in outcomes], 99))


def _update_rate(report: Report, lab: Lab, server: Server, bulk: list[Request], rows: int, seconds: int) -> None:
    port = free_port()
    command = [sys.executable, "-m", "cpu_tbe.bench.live_bare", port, lab.folder / "bare.log", rows, _ROW_BYTES]
    with running(command, lambda _: bulk[0].is_answered(port), lab.core):
        rates = in_turns({each: partial(wrk, each, bulk, 1, seconds) for each in (server.port, port)}, _ROUNDS)
    ours, bare = (_BULK_ROWS * rate for rate, _, _ in rates.values())
    report.compare("durable updates, rows/s", ours, bare, "a bare upload, append, sync and scatter", ">= 0.5")


class _Traffic:
    """Reads at half of what the server can do, alone and beside other work."""

    def __init__(self, report: Report, server: Server, reads: list[Request], seconds: int) -> None:
        self._report, self._port, self._reads, self._seconds = report, server.port, reads, seconds
        self.rate = self._throughput() / 2
        self._quiet = _p99(self.scheduled())

    def _throughput(self) -> float:
        return wrk(self._port, self._reads, 8, self._seconds).per_second

    def scheduled(self, rounds: int = _ROUNDS) -> list[Outcome]:
        return asyncio.run(open_loop(self._port, self._reads, self.rate, rounds * self._seconds))

    def beside(self, updates: list[Request], rate: int, measure: Callable[[], T], rounds: int = _ROUNDS) -> T:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(asyncio.run, open_loop(self._port, updates, rate, rounds * self._seconds))
            result = measure()
        _p99(sending.result())
        return result

    def beside_stream(self, stream: list[Request]) -> None:
        busy = partial(self.beside, stream, _STREAM_RATE, self._throughput, 1)
        rates = in_turns({"busy": busy, "quiet": self._throughput}, _ROUNDS)
        p99 = _p99(self.beside(stream, _STREAM_RATE, self.scheduled))
        work = f"lookups beside {_STREAM_ROWS * _STREAM_RATE:,} rows/s"
        self._report.compare(f"{work}, requests/s", rates["busy"], rates["quiet"], "no updates", ">= 0.8")
        self._report.compare(f"{work}, p99 ms", p99, self._quiet, "no updates", "<= 2")

    def during(self, work: str, action: Callable[[], object]) -> None:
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
                outcomes += [outcome._replace(due=start + outcome.due) for outcome in self.scheduled(1)]
        began, ended = future.result()
        _p99(outcomes)
        if not (meanwhile := [outcome for outcome in outcomes if began <= outcome.due <= ended]):
            raise CannotMeasure(f"the {work} was over before a lookup was due; use a larger model")
        case = f"lookups during a {work} of {ended - began:.2f} s, p99 ms"
        self._report.compare(case, _p99(meanwhile), self._quiet, f"no {work}", "<= 3")


def _beside_new_heads(report: Report, lab: Lab, seconds: int, rng: np.random.Generator) -> None:
    """Quiet and busy rounds take turns."""
    model = dlrm.our_model(_MILLION_WEIGHTS, threads=1, raw=False)
    server, inputs = lab.serve(lab.save(f"head/{_NAME}/1", model).parent, *_LOG_LIMIT), model.definition.inputs
    heads = [{name: rng.normal(0, 0.05, shape) for name, shape in model.head_weights.items()} for _ in range(2)]
    columns = {name: rng.integers(0, _MILLION_WEIGHTS.rows, _BATCH).tolist() for name in inputs.features}
    columns |= {name: rng.random(_BATCH).round(3).tolist() for name in inputs.dense_columns}
    server.client.update(head=heads[0])
    model.update(head=heads[0])
    require_close("the server", server.client.predict(columns).predictions, model.predict(columns), 1e-5)
    traffic = _Traffic(report, server, [json_request(f"/v1/models/{_NAME}:predict", {"inputs": columns})], seconds)
    updates, quiet, busy = [_update(Change.of({}, head)) for head in heads], list[Outcome](), list[Outcome]()
    for _ in range(_ROUNDS):
        quiet += traffic.scheduled()
        busy += traffic.beside(updates, 1, traffic.scheduled)
    work = f"predictions beside a new head of {sum(x.size for x in heads[0].values()):,} weights a second, p99 ms"
    report.compare(work, _p99(busy), _p99(quiet), "no updates", "<= 2")
    server.stop()


def _ready_to_compact(server: Server, bulk: list[Request]) -> Callable[[], None]:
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


def _file_system(folder: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    kinds = {point: kind for _, point, kind, *_ in mounts if folder.is_relative_to(point)}
    return kinds[max(kinds, key=len)]


def live(
    gigabytes: Annotated[float, Option(min=0.01, help="The model's size; twice this must fit in memory.")] = 2,
    seconds: Annotated[int, Option(min=1, help="For each case in each of three rounds.")] = 1,
    refreshes: Annotated[int, Option(min=1, help="Before memory is compared.")] = 30,
    folder: Folder = None,
) -> Report:
    """Durable updates, lookups beside updates, refresh and compaction, and memory, on a real server. Needs wrk."""
    rng, rows = np.random.default_rng(SEED), int(gigabytes * 1e9 / len(_TABLES) / _ROW_BYTES)
    report = Report(f"Live weights: {gigabytes:g} GB of synthetic int8 tables of dim {_DIM}", plotted="ratio")
    bulk, lookups = _updates(rows, _BULK_ROWS, rng), [_lookup(rows, rng) for _ in range(16 * _DISTINCT_REQUESTS)]
    with Lab(folder, apart=True) as lab:
        root = lab.save(f"{_NAME}/1", [make_table(name, rows, _DIM, "int8", rng) for name in _TABLES]).parent
        shutil.copytree(root / "1", root / "2", copy_function=os.link)  # the two share their bytes on disk
        server = lab.serve(root, *_LOG_LIMIT)
        _check(server.client, rng)
        _update_rate(report, lab, server, bulk, rows, seconds)
        _swap(server.client)  # which empties the log
        traffic = _Traffic(report, server, lookups, seconds)
        traffic.beside_stream(_updates(rows, _STREAM_ROWS, rng))
        traffic.during("refresh", partial(_swap, server.client))
        traffic.during("compaction", _ready_to_compact(server, bulk))
        _swap(server.client)
        before = _resources(server.process.pid)
        for _ in range(refreshes):
            _swap(server.client)
        for name, after in _resources(server.process.pid).items():
            report.compare(f"after {refreshes} refreshes: {name}", after, before[name], "before", "<= 1.1")
        server.stop()
        _beside_new_heads(report, lab, seconds, rng)
        server = lab.serve(root, "--workers", _WORKERS, *_LOG_LIMIT)
        wrk(server.port, lookups, 4 * _WORKERS, seconds)
        sizes = proportional_megabytes(server.process.pid), 1e3 * gigabytes + 250 * _WORKERS
        work = f"{_WORKERS} workers and their supervisor, PSS in MB"
        report.compare(work, *sizes, "the tables, and 250 MB a worker", "<= 1")
        report.summary["file system"] = _file_system(root)
    report.notes.append(
        f"The server has one core, and the load another. A lookup is {_BATCH} samples of {_BAG} uniform ids in each of "
        f"8 tables, in binary. Latency is of {traffic.rate:,.0f} lookups a second on a fixed schedule; none failed. "
        f"Durable updates are {_BULK_ROWS:,} packed rows each, one at a time, with compaction running."
    )
    return report
