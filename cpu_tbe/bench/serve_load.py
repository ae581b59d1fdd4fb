"""Requests, and ways to send them: wrk for throughput, and a fixed schedule for latency."""

import asyncio
import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httptools
import httpx
import numpy as np

from cpu_tbe.bench import CannotMeasure
from cpu_tbe.system.arrays import Array

HOST = "127.0.0.1"
JSON_LENGTH = "Inference-Header-Content-Length"
_HTTP = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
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
        return _HTTP.request(self.method, url, content=self.body, headers=self.headers)

    def is_answered(self, port: int) -> bool:
        try:
            return self.send(port).is_success
        except httpx.TransportError:
            return False


READY = Request("/v2/health/ready", method="GET")


def json_request(path: str, content: object) -> Request:
    return Request(path, json.dumps(content, separators=(",", ":")).encode())


def infer_request(model: str, arrays: Mapping[str, Array], binary: bool) -> Request:
    """By the Open Inference Protocol, for float32 and int32 tensors as the layers take them."""
    inputs = [
        {"name": name, "datatype": "FP32" if array.dtype.kind == "f" else "INT32", "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in arrays.items()
    ]
    options = {"inputs_are": "transformed"} | ({"binary_data_output": True} if binary else {})
    request = json_request(f"/v2/models/{model}/infer", {"inputs": inputs, "parameters": options})
    if not binary:
        return request
    body = b"".join([request.body, *map(np.ndarray.tobytes, arrays.values())])
    return Request(request.path, body, ((JSON_LENGTH, str(len(request.body))),))


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Throughput(NamedTuple):
    per_second: float
    p50: float  # seconds
    p99: float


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
