"""A recommender: what filters cost, the whole call beside an assembled service, changing a column, and memory."""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from typer import Option

from cpu_tbe import Client, Recommender
from cpu_tbe.bench import WrongResult
from cpu_tbe.bench import recommend_shop as shop
from cpu_tbe.bench.lab import Lab, running
from cpu_tbe.bench.memory import proportional_megabytes
from cpu_tbe.bench.options import Folder, Run
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import HOST, free_port
from cpu_tbe.bench.timing import Contender, in_turns, race, seconds_of
from cpu_tbe.embedding.key_map import resident_bytes
from cpu_tbe.embedding.stored_keys import KeySettings
from cpu_tbe.formats import format_named

_K, _BATCH, _ITEMS_A_SECOND, _MOST_FLAT = 100, 5000, 100_000, 1_000_000


def recommend(
    run: Run,
    items: Annotated[list[int] | None, Option(min=1000, help="Repeatable. Default: 10,000, a million and ten.")] = None,
    folder: Folder = None,
) -> Report:
    """Retrieval under filters, the whole call over HTTP beside Faiss and onnxruntime, updates, and memory."""
    notes = [
        f"Items and models are synthetic. Vectors are int8 of dim {shop.DIM}. Each server has one core.",
        f"Filters: the best {_K} through the library, with the query's tower. The whole call ranks {shop.CANDIDATES}.",
        "The assembled service takes the faster of Faiss's 8-bit and, up to a million items, flat indexes.",
        "Memory is a server's, less that of one with the same models and ten items.",
        f"Updates change the price, which the ranker reads, in batches of {_BATCH:,} through `Client`.",
    ]
    report = Report("A recommender", notes, plotted="ratio")
    with Lab(folder, apart=True) as lab:
        shop.write_models(lab.folder, run.seed)
        for name in ("cold", "warm"):  # compiling takes memory
            with Lab() as other:
                small = other.serve(shop.write_catalogue(lab.folder, name, shop.items(10, run.rng())), "--threads", 1)
                idle_megabytes = proportional_megabytes(small.process.pid, with_files=False)
        for count in items or [10_000, 1_000_000, 10_000_000]:
            _measure(lab, run, count, idle_megabytes, partial(_add, report, count))
    return report


def _add(report: Report, count: int, work: str, *figures: Any) -> None:
    report.compare(f"{count:,} items: {work}", *figures)


def _measure(lab: Lab, run: Run, count: int, idle_megabytes: float, add: Callable[..., None]) -> None:
    table = shop.items(count, rng := run.rng())
    path, keys = shop.write_catalogue(lab.folder, f"shop{count}", table), KeySettings("int64", count)
    needed = table.nbytes + resident_bytes(keys, count, count, 0) + count * format_named("int8").row_bytes(shop.DIM)
    del table

    def user() -> dict[str, Any]:
        return {"user": int(rng.integers(shop.IDS)), "history": rng.integers(shop.IDS, size=shop.HISTORY).tolist()}

    def ask(client: Client, context: dict[str, Any], seen: list[int], price: float) -> list[int | str]:
        wanted = {"filter": {"in_stock": True, "price": {"$lt": price}}, "exclude": seen}
        body = {"context": context, "k": 10, **wanted}
        return list(client._http.send("/v1/recommenders/shop:recommend", msgspec.json.encode(body))["ids"])

    def request() -> tuple[Any, ...]:
        return user(), rng.integers(count, size=shop.HISTORY).tolist(), rng.uniform(0.5, 1)

    _measure_filters(Recommender.load(path, threads=1), user, rng, run.seconds, add)
    with Lab() as own:
        own.core = lab.core
        server = own.serve(path, "--name", "shop", "--state-dir", own.folder, "--threads", 1)
        used = proportional_megabytes(server.process.pid, with_files=False) - idle_megabytes
        add("memory, MB", used, needed / 1e6, "the columns in Arrow, keys and vectors", "<= 1.5")
        add("first start, s", server.start_seconds, None, "-")
        client = own.enter_context(Client(f"http://{HOST}:{server.port}", "shop", timeout=600))
        contenders = {"us": Contender(partial(ask, client))}
        for kind in ["SQ8", "Flat"][: (1 + (count <= _MOST_FLAT)) * run.with_peer("faiss")]:
            contenders[kind] = Contender(partial(ask, _assembled(own, path, kind)))
            samples = [request() for _ in range(10)]
            if sum(len({*contenders[kind].call(*x)} & {*ask(client, *x)}) for x in samples) < 80:
                raise WrongResult(f"the service assembled on {kind} recommends other items")
        timings = {name: timing.p50 * 1e3 for name, timing in race(contenders, request, 3 * run.seconds).items()}
        ours = timings.pop("us")
        add("the whole call, ms", ours, min(timings.values(), default=None), "the assembled service", "<= 0.5")
        _measure_updates(client, count, lambda: ask(client, *request()), 5 * run.seconds, add)


def _measure_filters(
    recommender: Recommender,
    user: Callable[[], Any],
    rng: np.random.Generator,
    seconds: float,
    add: Callable[..., None],
) -> None:
    cases: dict[str, tuple[Callable[[float], Any], str]] = {
        "no filter": (lambda x: None, "-"),
        "90% pass": (lambda x: {"in_stock": True}, "<= 1.25"),
        "a new range": (lambda x: {"price": {"$gte": x / 5, "$lt": 0.8 + x / 5}}, "<= 1.25"),
        "three columns": (lambda x: {"in_stock": True, "rating": {"$gt": x / 5}, "tags": {"$ne": "tag3"}}, "-"),
        "1% pass": (lambda x: {"colour": f"colour{int(x * shop.COLOURS)}"}, "<= 0.5"),
    }

    def retrieve(context: Any, written: Any) -> Any:
        return recommender.recommend(context, _K, filter=written, rank=False)

    contenders = {
        name: Contender(retrieve, lambda context, x, make=make: (context, make(x))) for name, (make, _) in cases.items()
    }
    timings = race(contenders, lambda: (user(), rng.random()), seconds)
    for name, (_, target) in list(cases.items())[1:]:
        add(f"retrieval where {name}, ms", timings[name].p50 * 1e3, timings["no filter"].p50 * 1e3, "no filter", target)


def _assembled(lab: Lab, path: Path, kind: str) -> Client:
    command = [sys.executable, "-m", shop.__name__, path.parent, path.stem, kind, port := free_port()]
    lab.enter_context(running(command, lambda log: b"Uvicorn running" in log, lab.core))
    return lab.enter_context(Client(f"http://{HOST}:{port}", "shop"))


def _measure_updates(
    client: Client, count: int, read: Callable[[], Any], seconds: float, add: Callable[..., None]
) -> None:
    rng, size = np.random.default_rng(0), min(_BATCH, count)
    batches = [
        pa.table({"sku": rng.choice(count, size, replace=False), "price": rng.random(size, np.float32)})
        for _ in range(20)
    ]

    def p99_ms(with_updates: bool) -> float:
        def write() -> None:
            began = time.perf_counter()
            for number in itertools.count():
                if stop.wait(max(0.0, began + number * size / _ITEMS_A_SECOND - time.perf_counter())):
                    rates.append(number * size / (time.perf_counter() - began))
                    return
                client.update(batches[number % len(batches)])

        stop, times, until = threading.Event(), list[float](), time.perf_counter() + seconds
        writer = threading.Thread(target=write if with_updates else None)
        writer.start()
        while time.perf_counter() < until or len(times) < 20:
            times.append(seconds_of(read))
        stop.set()
        writer.join()
        return float(np.percentile(times, 99)) * 1e3

    rates: list[float] = []
    fastest = size * len(batches) / seconds_of(lambda: [client.update(batch) for batch in batches])
    add("changing one column, items a second", fastest, _ITEMS_A_SECOND, "the target", ">= 1")
    p99 = in_turns({busy: partial(p99_ms, busy) for busy in (False, True)}, 3)
    add(f"reads' p99 beside {np.median(rates):,.0f} of those a second, ms", p99[True], p99[False], "no updates", "<= 2")
