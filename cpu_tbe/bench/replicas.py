"""Three replicas on one broker: time from publishing an update until a replica's answers show it."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from cpu_tbe import Client
from cpu_tbe.bench import SEED, CannotMeasure, WrongResult
from cpu_tbe.bench.cases import make_table
from cpu_tbe.bench.lab import Lab, Server, running
from cpu_tbe.bench.options import Seconds
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import (
    HOST,
    free_port,
)
from cpu_tbe.bench.timing import no_collections
from cpu_tbe.embedding.change import Updates
from cpu_tbe.live.stream import Stream, StreamError
from cpu_tbe.snapshot.delta import encode_delta
from cpu_tbe.snapshot.manifest import read_manifest

_NAME, _TABLE, _DIM, _REPLICAS = "bench", "items", 64, 3
_PATIENCE_SECONDS = 60.0


@contextlib.contextmanager
def broker(folder: Path, port: int, *flags: str) -> Iterator[str]:
    """A Valkey or Redis on loopback that syncs every entry. Yields its URL."""
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise CannotMeasure("this needs the program valkey-server or redis-server")
    options = {"bind": HOST, "port": port, "dir": folder, "save": "", "appendonly": "yes", "appendfsync": "always"}
    command = [program, *(str(word) for name, value in options.items() for word in (f"--{name}", value))]
    with contextlib.closing(Stream(url := f"redis://{HOST}:{port}", "", 5)) as probe:

        def answers(_log: bytes) -> bool:
            with contextlib.suppress(StreamError):
                return bool(probe.read(0, 1, 0))
            return False

        with running([*command, *flags], answers):
            yield url


def _wait_until_visible(client: Client, position: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (client.lookup(ids={_TABLE: [0]}).position or 0) < position:
        if time.monotonic() > deadline:
            raise WrongResult(f"a replica never showed entry {position}")


def replicas(
    rows: Annotated[int, Option(min=1, help="Of the int8 table, whose dim is 64.")] = 1_000_000,
    rate: Annotated[int, Option(min=1, help="Updated rows a second.")] = 10_000,
    batch: Annotated[int, Option(min=1, help="Rows in an update.")] = 200,
    seconds: Seconds = 12.0,
) -> Report:
    """From publishing an update until replicas serve it, beside the broker's round trip. Needs Linux."""
    rng, cores = np.random.default_rng(SEED), sorted(os.sched_getaffinity(0))
    with Lab() as lab, no_collections():
        snapshot = lab.save(_NAME, [make_table(_TABLE, rows, _DIM, "int8", rng)])
        url = lab.enter_context(broker(lab.folder, free_port()))

        def start(replica: int) -> Server:
            flags = "--follow", url, "--state-dir", lab.folder / f"state{replica}"
            return lab.serve(snapshot, *flags, core=cores[replica % len(cores)])

        servers = [start(replica) for replica in range(_REPLICAS)]
        publisher = lab.enter_context(Client(f"http://{HOST}:{servers[0].port}", _NAME, stream=url))
        alone = lab.enter_context(contextlib.closing(Stream(url, "unfollowed", _PATIENCE_SECONDS)))

        def update() -> Updates:
            return {_TABLE: (rng.integers(0, rows, batch), rng.standard_normal((batch, _DIM), np.float32))}

        def on_schedule() -> Iterator[float]:
            """When each update is due. One that is sent late is charged for the wait."""
            first = time.perf_counter()
            for number in range(max(1, int(seconds * rate / batch))):
                time.sleep(max(0.0, (due := first + number * batch / rate) - time.perf_counter()))
                yield due

        round_trips, visible = list[float](), list[float]()
        for due in on_schedule():
            alone.publish(encode_delta(update()), None, None)
            alone.read(len(round_trips), 1, 0)
            round_trips.append(time.perf_counter() - due)
        for number, due in enumerate(on_schedule()):
            _wait_until_visible(servers[number % _REPLICAS].client, publisher.update(update())["position"])
            visible.append(time.perf_counter() - due)

        servers[-1].process.kill()
        last = [publisher.update(update())["position"] for _ in range(50)][-1]
        servers[-1], digests = start(_REPLICAS - 1), set()
        for replica, server in enumerate(servers):
            _wait_until_visible(server.client, last)
            digests.add(read_manifest(lab.folder / f"state{replica}" / server.client.export()["path"]).digest)
    if len(digests) > 1:
        raise WrongResult("the replicas ended with different bytes")
    note = "Replicas are asked in turn. The broker and each replica sync every entry, on this one machine."
    report = Report(f"{_REPLICAS} replicas, {rate:,} rows a second in updates of {batch:,}", [note], plotted="p99 ms")
    timings = {"publish until a replica's answer shows it": visible, "the broker alone: publish, read": round_trips}
    for work, times in timings.items():
        p50, p99 = np.percentile(times, [50, 99]) * 1e3
        report.rows.append({"work": work, "p50 ms": p50, "p99 ms": p99, "updates": len(times)})
    report.summary["byte-identical after one was killed and restarted"] = "yes"
    return report
