"""Merging, limits, overload, metrics, logs, and starting and stopping."""

import contextlib
import gzip
import http.client
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.models import INSTANCE, connect, infer_request, refused, sample, tensor, wire
from tests.serving import serving

INFER, LOOKUP = "/v2/models/ctr/infer", "/v1/models/plain:lookup"


@pytest.fixture(scope="module")
def strict(roots, tmp_path_factory):
    limits = {"body-bytes": 20_000, "delta-bytes": 30_000, "reply-bytes": 10_000, "depth": 5, "json-values": 500}
    limits |= {"batch": 50, "ids": 100}
    flags = [f"--max-{name}={value}" for name, value in limits.items()]
    flags += ["--transfer-timeout=2", "--access-log", "--state-dir", tmp_path_factory.mktemp("state")]
    with serving(*roots.values(), *flags, env={"CPU_TBE_MAX_QUEUE": "4"}) as server:
        yield server
    assert "Traceback" not in server.log()


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


@contextlib.contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        while psutil.Process(server.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def all_at_once(server, requests):
    """The server is paused while they are sent, so it finds them all waiting."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in requests]
        for connection in connections:
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert all(read_reply(connection).is_success for connection in connections)
        with paused(server):
            for connection, request in zip(connections, requests, strict=True):
                connection.sendall(request)
        return [read_reply(connection) for connection in connections]


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"cpu_tbe_{name}"]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def test_waiting_requests_share_calls_and_keep_their_own_bits(server):
    bodies = [infer_request(sample(seed, seed % 4)[0]) for seed in range(24)]
    bodies += [body | {"outputs": [{"name": "tags"}, {"name": "score"}]} for body in bodies[:8]]
    requests = [(INFER, body) for body in bodies]
    requests += [("/v1/models/ctr:predict", {"instances": [INSTANCE | {"age": age}]}) for age in range(4)]
    requests += [(LOOKUP, {"instances": [{"u": n}, {"u": [n, 1]}], "context": {"t": n}}) for n in range(2)]
    requests += [(LOOKUP, {"instances": [{"u": n}]}) for n in range(3)]
    alone = [server.http.post(*request[:1], json=request[1]).raise_for_status().json() for request in requests]
    calls = metric(server, "merged_batch_size_count")
    assert [reply.json() for reply in all_at_once(server, [wire(*request) for request in requests])] == alone
    assert metric(server, "merged_batch_size_count") - calls < len(requests) / 3


def test_a_bad_request_among_merged_ones_fails_alone(server):
    bags = [[[0]], [[4]], [[1]], [[3, 3]], [[0]]]
    replies = all_at_once(server, [wire("/v2/models/plain/infer", {"inputs": [tensor("t", bag)]}) for bag in bags])
    assert "id 4 at position 0" in refused(replies[1], 400, "bad_id")
    assert "row 0" in refused(replies[3], 400, "bad_value")
    assert [reply.json()["outputs"][0]["data"][0] for reply in replies[::2]] == [0, 15, 0]


def test_overload_is_shed_while_health_and_writes_go_on(strict):
    others = [b"GET /v2/health/ready HTTP/1.1\r\n\r\n", wire("/v1/models/ctr:refresh", {})]
    *reads, health, write = all_at_once(strict, [wire(LOOKUP, {"instances": [{"t": 0}]})] * 30 + others)
    shed = [reply for reply in reads if not reply.is_success]
    assert 4 <= len(reads) - len(shed) <= 8
    for reply in shed:
        refused(reply, 503, "overloaded")
        assert reply.headers["retry-after"] == "1"
    assert health.is_success and write.is_success
    assert strict.http.post(LOOKUP, json={"instances": [{"t": 0}]}).is_success
    assert metric(strict, "errors_total", code="overloaded") == len(shed)


def test_each_limit(strict):
    def flag(response):
        return refused(response, 413, "too_large").rpartition("(--max-")[2].rstrip(")")

    post, spaces = strict.http.post, b'{"instances": []}'.ljust(20_001)
    assert post(LOOKUP, content=spaces[:-1]).is_success
    assert flag(post(LOOKUP, content=spaces)) == flag(post(LOOKUP, content=iter([spaces] * 3))) == "body-bytes"
    bomb = gzip.compress(b" " * 15_000_000)
    assert flag(post(LOOKUP, content=bomb, headers={"Content-Encoding": "gzip"})) == "body-bytes"
    assert flag(post("/v1/models/plain:update", content=spaces)) == "body-bytes"
    assert flag(post("/v1/models/plain:update", content=bytes(30_001))) == "delta-bytes"
    assert post(LOOKUP, json={"instances": [{"t": [0, 1]}] * 50}).is_success
    assert flag(post(LOOKUP, json={"instances": [{"t": 0}] * 51})) == "batch"
    assert flag(post(LOOKUP, json={"instances": [{"t": [0] * 101}]})) == "ids"
    assert flag(post(LOOKUP, json={"instances": [{"t": [0] * 501}]})) == "json-values"
    assert flag(post(LOOKUP, json={"instances": [{"u": 0}] * 10})) == "reply-bytes"
    for shape, limit in ([2**31 - 1, 0], "batch"), ([1, 2**31 - 1], "ids"):
        assert flag(post("/v2/models/plain/infer", json={"inputs": [tensor("t", [0], shape=shape)]})) == limit
    assert "max-depth" in refused(post(LOOKUP, json={"instances": [{"t": [[[0]]]}]}), 400, "bad_json")
    refused(post(LOOKUP, json={"instances": [{"t": '[[[[\\"[[[[' * 20}]}), 400, "bad_id")  # text does not nest


def test_each_limit_is_exact(strict):
    def past(at_the_limit, beyond, path=LOOKUP, **options):
        """What the first gets, once the second is known to be refused for its size."""
        first, second = (
            body if isinstance(body, bytes) else json.dumps(body).encode() for body in (at_the_limit, beyond)
        )
        assert "(--max-" in strict.http.post(path, content=second, **options).json()["error"]
        reply = strict.http.post(path, content=first, **options)
        return reply.status_code if reply.is_success else reply.json()["code"]

    def bag(*values):
        return {"instances": [{"t": list(values)}]}

    spaces = [b'{"instances": []}'.ljust(size) for size in (20_000, 20_001)]
    assert past(*map(gzip.compress, spaces), headers={"Content-Encoding": "gzip"}) == 200
    assert past(bytes(30_000), bytes(30_001), "/v1/models/plain:update") != "too_large"
    assert past(bag(*[0] * 100), bag(*[0] * 101)) == 200
    assert past(bag(*[[]] * 497), bag(*[[]] * 498)) == "bad_id"  # with `instances`, its row and the bag: 500 values
    assert past(bag([0]), bag([[0]])) == "bad_id"
    binary = [{"inputs": [tensor("u", [0] * n)], "parameters": {"binary_data_output": True}} for n in (39, 40)]
    assert past(*binary, "/v2/models/plain/infer") == 200  # 256 bytes a row


def test_slow_and_malformed_senders(strict):
    whole = wire(LOOKUP, {"instances": [{"t": 0}]})
    cases = [(whole[:-1], 408, "too_slow")] * 6 + [(whole[:20], 408, "too_slow"), (b"\x16\x03\x01", 400, "bad_http")]
    cases += [(b"POST " + LOOKUP.encode() + b" HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413, "too_large")]
    cases += [(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "bad_http")]
    cases += [(b"GET / HTTP/1.1\r\nX: ".ljust(65_537, b"x"), 431, "headers_too_large")]
    with contextlib.ExitStack() as stack:
        silent, *connections = (stack.enter_context(connect(strict)) for _ in range(len(cases) + 1))
        for connection, (sent, _, _) in zip(connections, cases, strict=True):
            connection.sendall(sent)
        assert strict.http.post(LOOKUP, json={"instances": [{"t": 0}]}).is_success  # they hold no place in the queue
        for connection, (_, status, code) in zip(connections, cases, strict=True):
            refused(read_reply(connection), status, code)
            assert connection.recv(1) == b""
        assert silent.recv(1) == b""


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored_and_the_body_kept(server, protocol):
    content, offer = {"instances": [{"t": 1}]}, f"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: {protocol}\r\n"
    expected, request = server.http.post(LOOKUP, json=content).json(), wire(LOOKUP, content, offer)
    head, body = request.split(b"\r\n\r\n")
    chunked = head.rpartition(b"\n")[0] + b"\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (
        len(body),
        body,
    )
    with connect(server) as connection:
        for pieces in ([request], [head + b"\r\n\r\n", body], [request[:30], request[30:]], [chunked]):
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.05)  # so that the server reads each alone
            assert read_reply(connection).json() == expected


@pytest.mark.parametrize(("path", "status"), [("/v1/models/nope:update", 404), ("/v1/models/ctr:predict", 413)])
def test_a_client_that_sends_everything_before_reading_sees_an_early_refusal(server, path, status):
    with pytest.raises(urllib.error.HTTPError) as caught:  # urllib asks for the connection to be closed
        urllib.request.urlopen(server.url + path, bytes(80 << 20))
    with caught.value as reply:
        assert (reply.status, set(json.load(reply))) == (status, {"error", "code"})


def test_pipelined_requests_are_answered_whole_and_in_order(server):
    requests = [wire(LOOKUP, {"instances": [{"t": id}]}) for id in (1, 99, 2)]
    requests[1:1] = [b"HEAD /v2/health/live HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n"]
    with connect(server) as connection:
        connection.sendall(b"".join(requests) + wire(LOOKUP, {"instances": []}, "Connection: close\r\n"))
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [int(reply[:3]) for reply in replies] == [200, 200, 400, 200, 200]
    assert replies[3].endswith(b"\r\n\r\n" + server.http.post(LOOKUP, json={"instances": [{"t": 2}]}).content)


def test_unread_replies_are_bounded_then_dropped(roots, tmp_path):
    flags = "--max-reply-bytes=17MB", "--max-body-bytes=1000000", "--transfer-timeout=3", "--state-dir", tmp_path
    body = {"inputs": [tensor("u", np.zeros(65_000, int))], "parameters": {"binary_data_output": True}}
    with serving(roots["plain"], *flags) as server, contextlib.ExitStack() as stack:
        statuses = []
        while b"HTTP/1.1 503" not in statuses:
            assert len(statuses) < 20
            connection = stack.enter_context(connect(server))
            connection.sendall(wire("/v2/models/plain/infer", body))
            statuses.append(connection.recv(12))
        deadline = time.monotonic() + 60
        while not server.http.post("/v2/models/plain/infer", json=body).is_success:
            assert time.monotonic() < deadline
            time.sleep(0.5)


def test_logs_are_json_and_hold_nothing_that_a_caller_wrote(strict):
    strict.http.get("/v1/models/sec%0Aret?sec=ret", headers={"Authorization": "Bearer secret"})
    last = json.loads(strict.log().splitlines()[-1])
    assert (last["message"], last["route"], last["status"], last["code"]) == (
        "request",
        "describe",
        404,
        "unknown_model",
    )
    assert "sec" not in json.dumps(last)


def test_metrics_add_up_over_workers(roots, tmp_path):
    with serving(roots["ctr"], "--workers", 2, "--state-dir", tmp_path) as server:
        body, once = {"instances": [INSTANCE | {"user": "stranger"}] * 3}, {"Connection": "close"}
        workers = [p for p in psutil.Process(server.process.pid).children() if p.net_connections("tcp")]
        assert len(workers) == 2
        for paused in workers:  # so that each surely serves some
            paused.suspend()
            try:
                for _ in range(5):
                    assert server.http.post("/v1/models/ctr:predict", json=body, headers=once).is_success
            finally:
                paused.resume()
        update = {"tables": {"users": {"ids": [0, 1], "rows": [[0] * 4] * 2}}}
        assert server.http.post("/v1/models/ctr:update", json=update).is_success
        assert metric(server, "request_seconds_count", route="predict", status="200") == 10
        assert metric(server, "batch_size_sum") == metric(server, "skipped_ids_total") == 30
        assert (metric(server, "revision"), metric(server, "updated_rows_total")) == (1, 2)
        assert metric(server, "log_bytes") > 0 and metric(server, "update_age_seconds") > 0
        assert server.http.get("/v2/models/ctr/stats").json()["model_stats"][0]["inference_count"] == 30
        assert server.stop() == 0


def test_an_ssd_table_answers_alike_and_is_counted(server, roots, tmp_path):
    body = {"instances": [{"u": [3, 5], "t": 1}]}
    with serving(*roots.values(), "--ssd", "u=4x2", "--state-dir", tmp_path) as on_disk:
        for _ in range(2):
            assert on_disk.http.post(LOOKUP, json=body).json() == server.http.post(LOOKUP, json=body).json()
        assert [metric(on_disk, f"ssd_{name}_total", model="plain", table="u") for name in ("misses", "hits")] == [2, 2]


def test_an_idle_connection_is_closed_and_one_in_use_is_not(roots, tmp_path):
    shorter = "import runpy, cpu_tbe_server.protocols.http.accepting as a; a._IDLE_SECONDS = 0.3"
    shorter += "; runpy.run_module('cpu_tbe', run_name='__main__')"
    request, command = wire(LOOKUP, {"instances": [{"t": 1}]}), (sys.executable, "-c", shorter)
    with (
        serving(roots["plain"], "--state-dir", tmp_path, command=command) as server,
        connect(server) as busy,
        connect(server) as idle,
    ):
        busy.sendall(request + request[:-1])
        idle.sendall(request)
        assert read_reply(busy).is_success and read_reply(idle).is_success and idle.recv(1) == b""
        busy.sendall(request[-1:])
        assert read_reply(busy).is_success


def test_sigterm_lets_a_request_in_progress_finish(roots, tmp_path):
    request = wire(LOOKUP, {"instances": [{"t": 1}]}, "Expect: 100-continue\r\n")
    with serving(roots["plain"], "--state-dir", tmp_path) as server, connect(server) as connection:
        connection.sendall(request[:-1])
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        with pytest.raises(ConnectionError):
            for _ in range(1200):
                connect(server).close()
                time.sleep(0.05)
        connection.sendall(request[-1:])
        assert read_reply(connection).json()["embeddings"]["t"] == [[15, 0, 9, 12]]
        assert server.process.wait(60) == 0


def test_a_start_that_cannot_work_says_why(server, roots, tmp_path):
    for arguments, env, words in [
        ([roots["ctr"], "--port", server.port], {}, "cannot listen"),
        ([tmp_path / "absent", "--port", 0], {}, "absent"),
        ([roots["ctr"], roots["ctr"]], {}, "two models are named"),
        ([roots["ctr"], "--name", "stats"], {}, "cannot name a model"),
        ([roots["ctr"]], {"CPU_TBE_WRITE_TOKEN": ""}, "not empty"),
    ]:
        command = [sys.executable, "-m", "cpu_tbe", "serve", *map(str, arguments)]
        result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
        assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr
