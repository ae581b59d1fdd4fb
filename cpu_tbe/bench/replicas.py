"""Three replicas on one broker: time from publishing an update until a replica's answers show it."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cpu_tbe.bench import SEED, WrongResult
from cpu_tbe.bench.cases import make_table
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.serve_load import HOST, SERVE, CannotMeasure, free_port, running
from cpu_tbe.bench.timing import no_collections
from cpu_tbe.client import Client
from cpu_tbe.embedding.change import Updates
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.live.stream import Stream, StreamError
from cpu_tbe.model.model import Model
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
    command += flags
    url = f"redis://{HOST}:{port}"
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        contextlib.closing(Stream(url, "", 5)) as probe,
    ):
        try:
            while not _answers(probe):
                if process.poll() is not None:
                    raise CannotMeasure(f"{program} did not start")
                time.sleep(0.02)
            yield url
        finally:
            process.kill()


def _answers(stream: Stream) -> bool:
    with contextlib.suppress(StreamError):
        return bool(stream.read(0, 1, 0))
    return False


def _wait_until_visible(client: Client, position: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (client.lookup(ids={_TABLE: [0]}).position or 0) < position:
        if time.monotonic() > deadline:
            raise WrongResult(f"a replica never showed entry {position}")


def measure(rows: int, rate: int, batch: int, seconds: float) -> Report:
    rng, cores = np.random.default_rng(SEED), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack, no_collections():
        folder, ports = Path(name), [free_port() for _ in range(_REPLICAS)]
        Model.from_tbe(TBE([make_table(_TABLE, rows, _DIM, "int8", rng)])).save(folder / _NAME)
        url = stack.enter_context(broker(folder, free_port()))

        def start(replica: int) -> "subprocess.Popen[bytes]":
            flags = ["--port", ports[replica], "--follow", url, "--state-dir", folder / f"state{replica}"]
            core = cores[replica % len(cores)]
            return stack.enter_context(running([*SERVE, folder / _NAME, *flags], ports[replica], core))

        processes = [start(replica) for replica in range(_REPLICAS)]
        clients = [stack.enter_context(Client(f"http://{HOST}:{port}", _NAME, stream=url)) for port in ports]
        alone = stack.enter_context(contextlib.closing(Stream(url, "unfollowed", _PATIENCE_SECONDS)))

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
            _wait_until_visible(clients[number % _REPLICAS], clients[0].update(update())["position"])
            visible.append(time.perf_counter() - due)

        processes[-1].kill()
        last = [clients[0].update(update())["position"] for _ in range(50)][-1]
        start(_REPLICAS - 1)
        digests = set()
        for replica, client in enumerate(clients):
            _wait_until_visible(client, last)
            digests.add(read_manifest(folder / f"state{replica}" / client.export()["path"]).digest)
    if len(digests) > 1:
        raise WrongResult("the replicas ended with different bytes")
    report = Report(f"{_REPLICAS} replicas, {rate:,} rows a second in updates of {batch:,}", plotted="p99 ms")
    timings = {"publish until a replica's answer shows it": visible, "the broker alone: publish, read": round_trips}
    for work, times in timings.items():
        p50, p99 = np.percentile(times, [50, 99]) * 1e3
        report.rows.append({"work": work, "p50 ms": p50, "p99 ms": p99, "updates": len(times)})
    report.summary["byte-identical after one was killed and restarted"] = "yes"
    report.notes.append(
        "Replicas are asked in turn. The broker and each replica sync every entry, on this one machine."
    )
    return report
