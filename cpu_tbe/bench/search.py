"""Exact search beside Faiss's flat and 8-bit indexes, and beside a loop that only reads the table."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from cpu_tbe import TBE, Table
from cpu_tbe.bench.memory import added_megabytes
from cpu_tbe.bench.options import Run
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, in_turns, race
from cpu_tbe.embedding.search import Metric
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.system.cgroups import usable_cpus

_K, _MANY = 100, 32
_UPDATED_ROWS, _UPDATES_PER_SECOND = 100, 100
_LARGER, _ALLOWED = 10, 0.8


def search(
    run: Run,
    rows: Annotated[int, Option(min=1, max=10**8, help="A second table has ten times as many.")] = 1_000_000,
    dim: Annotated[list[int] | None, Option(min=1, help="Repeatable. Default: 64 and 128.")] = None,
    format: Annotated[str, Option(help="Row format.")] = "int8",
    cosine: Annotated[bool, Option(help="In place of dot products.")] = False,
) -> Report:
    """The top 100 rows of a table, beside Faiss; then on two threads, beside updates, and in a larger table."""
    how = "Faiss: IndexScalarQuantizer with QT_8bit, and IndexFlatIP with the faster of its two ways."
    notes = [
        "Rows and queries are synthetic and normal. Ratios are speeds, but the larger table's and cosine's are times.",
        f"Beside updates: {_UPDATES_PER_SECOND} a second, of {_UPDATED_ROWS} rows each, from another thread.",
        f"Allow: the table has int64 keys, and an array of {_ALLOWED:.0%} of them, in no order, is allowed.",
        how if run.with_peer("faiss") else "Faiss was not run.",
    ]
    metric: Metric = "cosine" if cosine else "dot"
    found = [row for each in dim or [64, 128] for row in _measure_dim(rows, each, format, metric, run)]
    return Report(
        f"Top {_K} of {rows:,} {format} rows by {metric}, {run.threads} thread(s)", notes, found, plotted="ms"
    )


def _measure_dim(rows: int, dim: int, format: str, metric: Metric, run: Run) -> Iterator[Row]:
    rng = run.rng()
    table = Table.from_float("t", rng.standard_normal((rows, dim), np.float32), format)
    larger = TBE([Table.from_packed("t", np.tile(table.data, (_LARGER, 1)), dim, format)], threads=run.threads)
    tbe, values, k = TBE([table], threads=run.threads), table.to_float(), min(_K, rows)
    if metric == "cosine":
        values /= np.linalg.norm(values, axis=1, keepdims=True)

    def ours(searched: TBE, queries: Floats) -> Array:
        return searched.search("t", queries, k, metric).scores

    def make_queries(count: int) -> list[Floats]:
        queries = rng.standard_normal((count, dim), np.float32)
        return [queries / np.linalg.norm(queries, axis=1, keepdims=True)]

    def best(queries: Floats) -> Array:
        return np.stack([-np.sort(-(values @ query))[:k] for query in queries])

    keys = rng.permutation(rows)
    keyed = TBE([Table.from_packed("t", table.data, dim, format, keys=keys)], threads=run.threads)
    allowed = rng.choice(keys, int(_ALLOWED * rows), replace=False)
    others = {
        "allow": lambda queries: keyed.search("t", queries, k, metric, allow=[allowed] * len(queries)),
        "cosine": lambda queries: tbe.search("t", queries, k, "cosine"),
    }
    words = table.data.reshape(-1)[: table.nbytes & -4].view(np.uint32)
    peers = dict(_faiss(values, k, run.threads)) if run.with_peer("faiss") else {}
    for count in (1, _MANY):
        contenders = {"us": Contender(partial(ours, tbe)), "larger": Contender(partial(ours, larger), tolerance=np.inf)}
        contenders |= {"read": Contender(lambda _: words.max(), tolerance=np.inf)} if count == 1 else {}
        contenders |= {name: Contender(other, tolerance=np.inf) for name, other in others.items()}
        if run.threads == 1 < usable_cpus():
            contenders["two"] = Contender(partial(ours, TBE([table], threads=2)))
        timings = race(contenders | peers, partial(make_queries, count), run.seconds, best, 1e-4)
        seconds, (sample,) = {name: timing.p50 for name, timing in timings.items()}, make_queries(count)
        row: Row = {"case": f"dim {dim}, {count} at once", "ms": seconds["us"] * 1e3}
        if peers:
            row["over Faiss 8-bit"] = seconds["8-bit"] / seconds["us"]
            row["over Faiss flat"] = min(seconds["flat"], seconds["flat, BLAS"]) / seconds["us"]
        row |= {"% of reading": 100 * seconds["read"] / seconds["us"]} if "read" in seconds else {}
        row |= {"two threads": seconds["us"] / seconds["two"]} if "two" in seconds else {}
        row |= {"cosine's time": seconds["cosine"] / seconds["us"]} if metric == "dot" else {}
        row["allow, ms"] = seconds["allow"] * 1e3
        row["beside updates"] = _beside_updates(tbe, partial(ours, tbe, sample), run.seconds)
        row[f"{_LARGER} times the rows"] = seconds["larger"] / seconds["us"]
        yield row | {"its added MB": added_megabytes(partial(ours, larger, sample))}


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

    yield "8-bit", Contender(partial(search, small, 1), tolerance=0.1)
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

    def write(stop: threading.Event) -> None:
        """Those that fall due while a search keeps them waiting go in together, as a trainer's would."""
        start, sent, rng, table = time.perf_counter(), 0, np.random.default_rng(0), tbe.tables["t"]
        while not stop.wait(1 / _UPDATES_PER_SECOND):
            due = int((time.perf_counter() - start) * _UPDATES_PER_SECOND) - sent
            ids, sent = rng.integers(0, table.rows, due * _UPDATED_ROWS), sent + due
            tbe.update({"t": (ids, table.data[ids])})

    def busy_rate() -> float:
        (writer := threading.Thread(target=write, args=[stop := threading.Event()])).start()
        try:
            return rate()
        finally:
            stop.set()
            writer.join()

    rates = in_turns({"alone": rate, "busy": busy_rate}, 3)
    return float(rates["busy"] / rates["alone"])
