"""Servers on one core and load from another: wrk for throughput, and a fixed schedule for latency."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httptools
import httpx
import numpy as np

from cpu_tbe.bench.timing import no_collections
from cpu_tbe.errors import Error

HOST = "127.0.0.1"
SERVE = [sys.executable, "-m", "cpu_tbe", "serve"]
_START_SECONDS = 300
_WRK_SCRIPT = """
local requests, count = {}, 0
function init(files)
  for number, name in ipairs(files) do
    local file = io.open(name, "rb")
    requests[number] = file:read("*a")
    file:close()
  end
end
function request()
  count = count + 1
  return requests[count % #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n[%f, %f, %f, %d]", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e6, latency:percentile(99) / 1e6, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


class CannotMeasure(Error):
    code = "cannot_measure"


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = (("Content-Type", "application/json"),)
    method: str = "POST"

    def wire(self) -> bytes:
        headers = [("Host", HOST), ("Content-Length", len(self.body)), *self.headers]
        lines = [f"{self.method} {self.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "", ""]
        return "\r\n".join(lines).encode() + self.body

    def send(self, port: int) -> httpx.Response:
        url = f"http://{HOST}:{port}{self.path}"
        return httpx.request(self.method, url, content=self.body, headers=self.headers, trust_env=False, timeout=60)


READY = Request("/v2/health/ready", method="GET")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def separate_cores() -> Iterator[int]:
    """Keeps this process, and the load it starts, off the core that it yields for the server."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if len(cores) < 2 or not shutil.which("wrk") or not shutil.which("taskset"):
        raise CannotMeasure("this benchmark needs Linux, two cores, and the programs wrk and taskset")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, cores - {min(cores)})
    try:
        with no_collections():
            yield min(cores)
    finally:
        os.sched_setaffinity(0, cores)


def default_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("CPU_TBE_")}


@contextlib.contextmanager
def running(
    command: Sequence[Any], port: int, core: int, ready: Request = READY, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A server on `core`, once it answers `ready` on `port`. The options go to Popen."""
    options.setdefault("env", default_environment())
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(["taskset", "-c", str(core), *map(str, command)], stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port, ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise CannotMeasure(f"{command[0]} did not start:\n{log.read().decode(errors='replace')[-3000:]}")
                time.sleep(0.3)
            yield process
        finally:
            process.kill()
            process.wait()


def _answers(port: int, request: Request) -> bool:
    try:
        return request.send(port).is_success
    except httpx.TransportError:
        return False


class Throughput(NamedTuple):
    per_second: float
    p50: float  # seconds
    p99: float

    @classmethod
    def median(cls, rounds: Sequence["Throughput"]) -> "Throughput":
        return cls(*np.median(rounds, axis=0).tolist())

    def columns(self) -> dict[str, Any]:
        return {"requests/s": self.per_second, "p50 ms": self.p50 * 1e3, "p99 ms": self.p99 * 1e3}


def wrk(port: int, requests: Sequence[Request], connections: int, seconds: int) -> Throughput:
    """Each connection sends its next request as soon as the last is answered."""
    with tempfile.TemporaryDirectory() as name:
        script, files = Path(name, "load.lua"), [Path(name, str(number)) for number in range(len(requests))]
        script.write_text(_WRK_SCRIPT)
        for file, request in zip(files, requests, strict=True):
            file.write_bytes(request.wire())
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", script]
        result = subprocess.run([*map(str, command), f"http://{HOST}:{port}", "--", *files], capture_output=True)
    if result.returncode:
        raise CannotMeasure(f"wrk failed: {result.stderr.decode(errors='replace')}")
    *figures, failures = json.loads(result.stdout.splitlines()[-1])
    if failures or not figures[0]:
        raise CannotMeasure(f"{failures} requests to {requests[0].path} failed under wrk, or none was answered")
    return Throughput(*figures)


class Outcome(NamedTuple):
    due: float  # seconds after the start
    latency: float  # from when it was due, so a slow server cannot slow the schedule
    status: int  # 0 if the connection failed
    lateness: float = 0.0  # the part of the latency for which the sender was at fault


def p99_ms(outcomes: Sequence[Outcome], start: float = 0) -> float | None:
    """Of the accepted requests that were due from `start` on."""
    accepted = [outcome.latency for outcome in outcomes if outcome.status == 200 and outcome.due >= start]
    return float(np.percentile(accepted, 99)) * 1e3 if accepted else None


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def ask(self, wire: bytes) -> asyncio.Future[int]:
        self._status = asyncio.get_running_loop().create_future()
        self.transport.write(wire)
        return self._status

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._finish(self._parser.get_status_code())

    def connection_lost(self, _error: Exception | None) -> None:
        self._finish(0)

    def _finish(self, status: int) -> None:
        if self._status and not self._status.done():
            self._status.set_result(status)


async def ask(port: int, wire: bytes) -> int:
    """The status of one request, on a connection of its own."""
    transport, connection = await asyncio.get_running_loop().create_connection(_Connection, HOST, port)
    with contextlib.closing(transport):
        return await connection.ask(wire)


async def open_loop(
    port: int, requests: Sequence[Request], rate: float, seconds: float, delay: float = 0, opened: int = 0
) -> list[Outcome]:
    """Send on a fixed schedule whatever the replies do, opening a connection whenever none is idle.

    So many connections are `opened` first, and the schedule starts after the `delay`.
    """
    loop, wires = asyncio.get_running_loop(), [request.wire() for request in requests]
    idle = [(await loop.create_connection(_Connection, HOST, port))[1] for _ in range(opened)]
    start = time.perf_counter() + delay

    async def send(number: int) -> Outcome:
        lateness = time.perf_counter() - start - number / rate
        try:
            connection = idle.pop() if idle else (await loop.create_connection(_Connection, HOST, port))[1]
            if status := 0 if connection.transport.is_closing() else await connection.ask(wires[number % len(wires)]):
                idle.append(connection)
        except OSError:
            status = 0
        return Outcome(number / rate, time.perf_counter() - start - number / rate, status, lateness)

    tasks = []
    for number in range(max(1, round(rate * seconds))):
        await asyncio.sleep(max(0, start + number / rate - time.perf_counter()))
        tasks.append(loop.create_task(send(number)))
    outcomes = await asyncio.gather(*tasks)
    for connection in idle:
        connection.transport.close()
    return outcomes
