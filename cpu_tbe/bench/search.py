"""Exact search beside Faiss's flat and 8-bit indexes, and beside a loop that only reads the table."""

import importlib.util
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from cpu_tbe.bench import RunOptions
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.memory import added_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race
from cpu_tbe.embedding.search import Metric
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.system.cgroups import usable_cpus

_K, _MANY = 100, 32
_UPDATED_ROWS, _UPDATES_PER_SECOND = 100, 100
_LARGER = 10


def measure(rows: int, dims: Sequence[int], format: str, metric: Metric, run: RunOptions) -> Report:
    report = Report(f"Top {_K} of {rows:,} {format} rows by {metric}, {run.threads} thread(s)", plotted="ms")
    with_peer = run.peer and importlib.util.find_spec("faiss") is not None
    for dim in dims:
        report.rows += _measure_dim(rows, dim, format, metric, run, with_peer)
    report.notes += [
        "Rows and queries are synthetic and normal. Ratios are speeds, but the larger table's is a time.",
        f"Beside updates: {_UPDATES_PER_SECOND} a second, of {_UPDATED_ROWS} rows each, from another thread.",
        "Faiss: IndexScalarQuantizer with QT_8bit, and IndexFlatIP with the faster of its two ways."
        if with_peer
        else "Faiss was not run.",
    ]
    return report


def _measure_dim(
    rows: int, dim: int, format: str, metric: Metric, run: RunOptions, with_peer: bool
) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(run.seed)
    table = Table.from_float("t", rng.standard_normal((rows, dim), np.float32), format)
    larger = Table.from_packed("t", np.tile(table.data, (_LARGER, 1)), dim, format)
    tbe, values, k = TBE([table], threads=run.threads), table.to_float(), min(_K, rows)
    if metric == "cosine":
        values /= np.linalg.norm(values, axis=1, keepdims=True)

    def ours(searched: TBE) -> Contender:
        return Contender(lambda queries: searched.search("t", queries, k, metric).scores)

    def make_queries(count: int) -> list[Floats]:
        queries = rng.standard_normal((count, dim), np.float32)
        return [queries / np.linalg.norm(queries, axis=1, keepdims=True)]

    words = table.data.reshape(-1)[: table.nbytes & -4].view(np.uint32)
    peers = dict(_faiss(values, k, run.threads)) if with_peer else {}
    for count in (1, _MANY):
        contenders = {"us": ours(tbe), "larger": ours(TBE([larger], threads=run.threads))} | peers
        contenders |= {"read": Contender(lambda _: words.max())} if count == 1 else {}
        contenders |= {"two": ours(TBE([table], threads=2))} if run.threads == 1 < usable_cpus() else {}
        (sample,) = make_queries(count)
        best = np.stack([-np.sort(-(values @ query))[:k] for query in sample])
        for name in ("us", *peers):
            require_close(name, contenders[name].result(sample), best, 0.1 if "8-bit" in name else 1e-4)
        seconds = {name: t.p50 for name, t in race(contenders, partial(make_queries, count), run.seconds).items()}
        row: dict[str, Any] = {"case": f"dim {dim}, {count} at once", "ms": seconds["us"] * 1e3}
        if peers:
            row["over Faiss 8-bit"] = seconds["8-bit"] / seconds["us"]
            row["over Faiss flat"] = min(seconds["flat"], seconds["flat, BLAS"]) / seconds["us"]
        row |= {"% of reading": 100 * seconds["read"] / seconds["us"]} if "read" in seconds else {}
        row |= {"two threads": seconds["us"] / seconds["two"]} if "two" in seconds else {}
        row["beside updates"] = _beside_updates(tbe, partial(contenders["us"].call, sample), run.seconds)
        row[f"{_LARGER} times the rows"] = seconds["larger"] / seconds["us"]
        yield row | {"its added MB": added_megabytes(partial(contenders["larger"].call, sample))}


def _faiss(values: Floats, k: int, threads: int) -> Iterator[tuple[str, Contender]]:
    import faiss

    faiss.omp_set_num_threads(threads)
    flat, dim = faiss.IndexFlatIP(values.shape[1]), values.shape[1]
    small = faiss.IndexScalarQuantizer(dim, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    small.train(values)
    for index in (flat, small):
        index.add(values)

    def search(index: Any, fewest_for_blas: int, queries: Floats) -> Array:
        faiss.cvar.distance_compute_blas_threshold = fewest_for_blas
        return np.asarray(index.search(queries, k)[0])

    yield "8-bit", Contender(partial(search, small, 1))
    yield "flat", Contender(partial(search, flat, 2**30))
    yield "flat, BLAS", Contender(partial(search, flat, 1))


def _beside_updates(tbe: TBE, search: Callable[[], object], seconds: float) -> float:
    """Searches a second with updates, over those without, in turns."""

    def rate() -> float:
        start, count = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < seconds or not count:
            search()
            count += 1
        return count / taken

    ratios = []
    for _ in range(3):
        alone = rate()
        with _updates(tbe):
            ratios.append(rate() / alone)
    return float(np.median(ratios))


@contextmanager
def _updates(tbe: TBE) -> Iterator[None]:
    """Those that fall due while a search keeps them waiting go in together, as a trainer's would."""
    stop, rng, table = threading.Event(), np.random.default_rng(0), tbe.tables["t"]

    def write() -> None:
        start, sent = time.perf_counter(), 0
        while not stop.wait(1 / _UPDATES_PER_SECOND):
            due = int((time.perf_counter() - start) * _UPDATES_PER_SECOND) - sent
            ids, sent = rng.integers(0, table.rows, due * _UPDATED_ROWS), sent + due
            tbe.update({"t": (ids, table.data[ids])})

    (writer := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        stop.set()
        writer.join()
