"""Slow, careless and greedy callers of a real server take nothing that small requests need."""

import contextlib
import gzip
import json
import re
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from cpu_tbe.bench.memory import reset_peak, resident_megabytes, resident_peak_megabytes
from cpu_tbe.bench.serve_stress import wide_model
from cpu_tbe.snapshot.delta import encode_delta
from cpu_tbe_server.service.settings import MIB
from tests.live.faults import wait_until
from tests.server.models import connect, refused, tensor, wire
from tests.server.test_operations import all_at_once, metric, paused, read_reply
from tests.serving import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
LOOKUP, INFER, LIVE = "/v1/models/plain:lookup", "/v2/models/plain/infer", b"GET /v2/health/live HTTP/1.1\r\n"
SMALL = {"instances": [{"t": 1}]}
BIG_REPLY = {"inputs": [tensor("u", np.zeros(48_000, int))], "parameters": {"binary_data_output": True}}  # of 12 MB
LIMITS = {"body-bytes": 4 * MIB, "reply-bytes": 16 * MIB, "delta-bytes": 4 * MIB, "json-values": 300_000}
LIMITS |= {"batch": 65_536, "ids": 300_000, "connections": 300, "queue": 8}


@pytest.fixture(scope="module")
def wide():
    return wide_model(np.random.default_rng(0))


@pytest.fixture(scope="module")
def target(roots, wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    wide.save(folder / "wide")
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    flags += ["--max-wait=0.001", "--transfer-timeout=600", "--access-log", "--state-dir", folder / "state"]
    with serving(roots["plain"], folder / "wide", *flags) as server:
        server.idle_megabytes, server.idle = (
            resident_megabytes(server.process.pid),
            psutil.Process(server.process.pid).memory_info(),
        )
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def call(target):
    """Opens a connection that lasts for the test, and sends on it as much as the server takes."""

    def call(data=b""):
        connection = stack.enter_context(connect(target))
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    with contextlib.ExitStack() as stack:
        yield call


def assert_ordinary_requests_are_served(server):
    medium, packed = {"instances": [{"t": 1}] * 2000}, gzip.compress(json.dumps(SMALL).encode())
    assert server.http.post(LOOKUP, json=SMALL).json()["embeddings"]["t"] == [[15, 0, 9, 12]]
    assert server.http.post(LOOKUP, json=medium).json()["embeddings"]["t"] == [[15, 0, 9, 12]] * 2000
    assert server.http.post(LOOKUP, content=packed, headers={"Content-Encoding": "gzip"}).is_success
    assert server.http.post("/v1/models/plain:rows", json={"feature": "t", "values": [2]}).json()["rows"] == [2]
    assert server.http.post("/v1/models/plain:refresh").is_success


def answered(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    ready = dict(poll.poll(0))
    return [connection for connection in connections if connection.fileno() in ready]


@pytest.mark.parametrize("path", [LOOKUP, "/v1/models/plain:update"])
def test_uploads_that_stop_a_byte_short(target, call, path):
    sizes = [4 * MIB] * 12 + [MIB] * 45 + [2**power for power in range(19, 8, -1) for _ in range(3)]
    stalled = [call(wire(path, bytes(size))[:-1]) for size in sizes]
    wait_until(lambda: len(answered(stalled)) >= 7)  # there is no room for them all
    assert_ordinary_requests_are_served(target)
    for connection in answered(stalled):
        refused(read_reply(connection), 503, "overloaded")
    wait_until(lambda: target.http.post(path, content=b"[".ljust(4 * MIB)).status_code == 400)  # nor for a large one


def test_replies_that_nobody_reads(target, call):
    before = metric(target, "request_seconds_count", route="infer")
    for _ in range(20):
        assert call(wire(INFER, BIG_REPLY)).recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 503")
        assert_ordinary_requests_are_served(target)
    assert metric(target, "request_seconds_count", route="infer") == before + 20
    wait_until(lambda: len(target.http.post(INFER, json=BIG_REPLY).content) > 48_000 * 256)


def test_the_limits_on_headers_are_exact_however_they_arrive(call):
    def status(request, piece):
        connection = call()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for part in (request[:-piece], request[-piece:]):
            connection.sendall(part)
            time.sleep(0.02)
        return read_reply(connection).status_code

    for piece in (1, 2, 3, 4, 1000):
        assert [status(LIVE + b"a:b\r\n" * count + b"\r\n", piece) for count in (256, 257)] == [200, 431]
        long = [(LIVE + b"a:").ljust(size - 4, b"b") + b"\r\n\r\n" for size in (65_536, 65_537)]
        assert [status(request, piece) for request in long] == [200, 431]
    chunked = b"POST %s HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n" % LOOKUP.encode()
    assert [status(chunked + b"a:b\r\n" * count + b"\r\n", 1) for count in (255, 256)] == [400, 431]


def test_floods_of_headers_are_refused_before_they_take_memory(target, call):
    reset_peak(target.process.pid)
    before, floods = resident_megabytes(target.process.pid), [call(LIVE + b"a:b\r\n" * 12_500) for _ in range(250)]
    for connection in floods:
        assert "more than 256 headers" in refused(read_reply(connection), 431, "headers_too_large")
    assert resident_peak_megabytes(target.process.pid) - before < 30


def test_pipelines_take_turns_with_other_callers(target, call):
    pipelines, other = [call(LIVE + b"\r\n") for _ in range(5)], call(LIVE + b"\r\n")
    assert all(read_reply(connection).is_success for connection in (*pipelines, other))
    with paused(target):
        logged = len(target.log())
        for connection in pipelines:
            connection.sendall((LIVE + b"\r\n") * 1500 + LIVE + b"Connection: close\r\n\r\n")
        other.sendall(wire(LOOKUP, SMALL))
    assert read_reply(other).is_success
    assert [connection.makefile("rb").read().count(b"HTTP/1.1 200") for connection in pipelines] == [1501] * 5
    assert re.findall(r'"route": "(\w+)"', target.log()[logged:]).index("lookup") < 40


def test_a_body_in_tiny_chunks_that_look_like_its_end(target, call):
    body = json.dumps(SMALL).encode() + b"\r\n" * 20_000
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in re.findall(b"(?s).{1,3}", body))
    head = b"POST %s HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" % LOOKUP.encode()
    replies = call(head + chunks + b"0\r\n\r\n" + wire(LOOKUP, SMALL, "Connection: close\r\n")).makefile("rb").read()
    assert replies.count(target.http.post(LOOKUP, json=SMALL).content) == 2


def test_a_wide_context_takes_memory_for_a_block_of_rows(target, call, wide):
    context, ids = {f"t{number}": 1 for number in range(1, 150)}, np.arange(65_536) % 100
    request = wire("/v1/models/wide:predict", {"instances": [{"t0": id} for id in ids.tolist()], "context": context})
    expected = wide.predict({"t0": list(range(100))}, context)[ids].tolist()
    assert read_reply(call(request)).json()["predictions"] == expected  # which also compiles for this context
    reset_peak(target.process.pid)
    before = resident_megabytes(target.process.pid)
    assert read_reply(call(request)).json()["predictions"] == expected
    assert resident_peak_megabytes(target.process.pid) - before < 100  # all its rows would take 2,500 MB


def test_large_requests_keep_no_thread_from_the_others(target, call):
    slow = wire(LOOKUP, b'{"instances": [{"t": [%s]}]}' % b",".join([b'{"b64": "MQ=="}'] * 140_000))
    large, rows = [call(slow) for _ in range(8)], wire("/v1/models/plain:rows", {"feature": "t", "values": [2]})
    wait_until(lambda: answered(large))  # so the others are at work, or in their queue
    assert read_reply(call(rows)).is_success and len(answered(large)) < 6
    assert all(read_reply(connection).json()["embeddings"]["t"] == [[2.1e6, 0, 1.26e6, 1.68e6]] for connection in large)


def test_an_instance_with_very_many_unknown_keys(target):
    for count, status, code in [(60_000, 400, "unknown_name"), (290_000, 413, "too_large")]:
        body = json.dumps({"instances": [dict.fromkeys(range(count), 1)]})
        assert "'0'" in refused(target.http.post(LOOKUP, content=body), status, code)


def test_under_overload_a_request_that_has_waited_too_long_is_refused(target):
    request = wire(LOOKUP, {"instances": [{"t": 1}] * 4000})
    replies = all_at_once(target, [request] * 40)
    reasons = [refused(reply, 503, "overloaded") for reply in replies if not reply.is_success]
    assert any("--max-queue" in why for why in reasons) and any("has waited for over 0.001 s" in why for why in reasons)
    assert all(reply.is_success for reply in all_at_once(target, [request] * 8))  # late too, but with no overload


def test_the_limit_on_connections(roots, tmp_path):
    with (
        serving(roots["plain"], "--max-connections=3", "--state-dir", tmp_path) as server,
        contextlib.ExitStack() as stack,
    ):

        def newcomer():
            (connection := stack.enter_context(connect(server))).sendall(LIVE + b"\r\n")
            return connection

        with paused(server):
            *first, fourth = [newcomer() for _ in range(4)]
        assert "--max-connections" in refused(read_reply(fourth), 503, "overloaded")
        assert all(read_reply(connection).is_success for connection in first)
        for connection in first[::-1]:
            connection.sendall(LIVE + b"\r\n")
            assert read_reply(connection).is_success
        time.sleep(1.1)  # by when they are idle, and the one that was used longest ago makes way
        assert read_reply(newcomer()).is_success
        assert answered(first) == first[2:]


def test_connections_leave_descriptors_for_everything_else(roots, tmp_path):
    command = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", sys.executable, "-m", "cpu_tbe")
    with serving(roots["plain"], "--state-dir", tmp_path, command=command) as server, contextlib.ExitStack() as stack:
        for _ in range(250):
            stack.enter_context(connect(server))

        def exports():
            with contextlib.suppress(httpx.TransportError):  # until the others have been idle for a second
                reply = server.http.post("/v1/models/plain:export")
                return reply.is_success or not refused(reply, 503, "overloaded")

        wait_until(exports)
        assert "lowers --max-connections to 100" in server.log() and "cannot accept" not in server.log()


def documented_bytes(columns):
    """The formula in the docs, less the idle worker."""
    text = (Path(__file__).parents[2] / "docs/guides/serve.md").read_text()
    formula = re.search(r"```text\n(.*?)```", text.partition("## Memory")[2], re.DOTALL)[1]
    names = {name.split("-")[name.startswith("json")]: value for name, value in LIMITS.items()}
    names |= {"MiB": MIB, "idle": 0, "columns": columns}
    exec(formula.replace(" MiB", " * MiB").replace("\N{MULTIPLICATION SIGN}", "*"), names)
    return int(names["peak"])


@pytest.mark.slow
def test_a_worker_keeps_to_the_documented_memory_under_a_cap(target, call):
    allowed, worker = documented_bytes(columns=2), psutil.Process(target.process.pid)
    nested = b'{"instances": [{"t": [%s]}]}' % b",".join([b'{"a":{"b":{"c":{"d":{}}}}}'] * 59_000)
    rows = {"tables": {"t": {"ids": [3] * 49_000, "rows": [[3e38, 0, 0, 0]] * 49_000}}}
    delta = encode_delta({"u": (np.zeros(15_000, int), np.zeros((15_000, 64), np.float32))})
    requests = [
        wire(LOOKUP, nested),
        wire(LOOKUP, gzip.compress(nested), "Content-Encoding: gzip\r\n"),
        wire(LOOKUP, {"instances": [{"u": 1}] * 10_000}),
        wire(INFER, BIG_REPLY),
        wire("/v1/models/plain:update", rows),
        wire("/v1/models/plain:update", delta),
        wire(LOOKUP, bytes(4 * MIB))[:-1],
        wire(LOOKUP, bytes(MIB))[:-1],
        wire(LOOKUP, {"instances": [{"u": 1}] * 40}) * 400,
    ]
    limit = worker.rlimit(psutil.RLIMIT_DATA)
    reset_peak(worker.pid)
    worker.rlimit(psutil.RLIMIT_DATA, (target.idle.data + allowed, limit[1]))
    try:
        with ThreadPoolExecutor(16) as senders:
            connections = list(senders.map(call, requests * 32))
        whole = [connection for number, connection in enumerate(connections) if number % 9 not in (6, 7)]
        statuses = [connection.recv(12)[9:] for connection in whole]
        assert {b"200", b"400", b"503"} == set(statuses)
        wait_until(lambda: target.http.post(LOOKUP, json=SMALL).is_success)
        assert not metric(target, "errors_total", code="not_enough_memory")
    finally:
        worker.rlimit(psutil.RLIMIT_DATA, limit)
    assert resident_peak_megabytes(worker.pid) - target.idle_megabytes < allowed / 1e6
