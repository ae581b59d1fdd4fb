"""A reply's id and stage times, the log of slow requests, and the histograms of stages."""

import json
import re

import grpc
import numpy as np
import pytest

import cpu_tbe
from cpu_tbe_server.service.tracing import SlowLog
from tests.server.models import INSTANCE, connect, grpc_request
from tests.server.test_grpc import INFER, OPTIONS
from tests.server.test_operations import metric, read_reply
from tests.serving import serving

STAGES = ["waiting", "parsing", "lookup", "head", "search", "reply"]
PREDICT, TRACEPARENT = "/v1/models/ctr:predict", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def busy_stages(headers):
    times = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", headers["server-timing"])}
    total = times.pop("total")
    assert list(times) == STAGES and sum(times.values()) <= total + 0.004  # each is rounded
    return {name for name, ms in times.items() if ms} - {"waiting"}


@pytest.mark.parametrize(
    ("path", "body", "stages"),
    [
        (PREDICT, {"instances": [INSTANCE] * 30}, {"lookup", "head"}),
        (PREDICT, {"instances": [INSTANCE] * 20_000}, {"lookup", "head"}),  # in threads
        ("/v1/models/plain:lookup", {"inputs": {"t": [1]}}, {"lookup"}),
        ("/v1/models/plain:search", {"table": "t", "vectors": [[1, 0, 0, 0]]}, {"search"}),
    ],
)
def test_a_reply_has_the_stages_that_it_went_through_and_they_are_counted(server, path, body, stages):
    def counts():
        route = path.partition(":")[2]
        return {stage: metric(server, "request_stage_seconds_count", route=route, stage=stage) for stage in STAGES}

    before, reply = counts(), server.http.post(path, json=body).raise_for_status()
    assert busy_stages(reply.headers) == {"parsing", *stages, "reply"}
    assert {name for name, count in counts().items() if count == before[name] + 1} == {
        "waiting",
        "parsing",
        *stages,
        "reply",
    }


def test_every_reply_has_the_callers_id_if_that_is_sane(server):
    for method, path in [
        ("POST", PREDICT),
        ("GET", PREDICT),
        ("GET", "/v3"),
        ("GET", "/v1/models/x"),
        ("GET", "/docs"),
    ]:
        given = ["a-1.B", "", "two words", 'a"b', "x" * 129]
        replies = [server.http.request(method, path, headers={"X-Request-ID": id}) for id in given]
        kept, *made = [reply.headers["x-request-id"] for reply in replies]
        assert kept == "a-1.B" and len(set(made)) == 4 and all(re.fullmatch("[0-9a-f]{16}", id) for id in made)
        assert busy_stages(replies[0].headers) <= {"parsing"}
    with connect(server) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX-Request-ID: a\r\nb: c\r\nnot a header\r\n\r\n")
        reply = read_reply(connection)
    assert (reply.status_code, reply.headers["x-request-id"], busy_stages(reply.headers)) == (400, "a", set())


def test_grpc_has_them_as_metadata(server):
    good, bad = (grpc_request("plain", {"t": np.array([id])}).SerializeToString() for id in (1, 99))
    with grpc.insecure_channel(server.grpc_address, OPTIONS) as channel:
        calls = [channel.unary_unary(INFER).future(body, metadata=[("x-request-id", "a")]) for body in (good, bad)]
        answered, refused = (dict(call.trailing_metadata()) for call in calls)
    assert answered["x-request-id"] == refused["x-request-id"] == "a" and refused["cpu-tbe-code"] == "bad_id"
    assert busy_stages(answered) == {"parsing", "lookup", "reply"} and "parsing" in busy_stages(refused)


def test_a_slow_request_is_logged_with_no_value_and_the_client_knows_its_id(roots, tmp_path):
    with serving(roots["ctr"], "--slow-request", 1e-6, "--state-dir", tmp_path) as server:
        body = json.dumps({"instances": [INSTANCE | {"user": "secret"}] * 3})
        reply = server.http.post(PREDICT, content=body, headers={"traceparent": TRACEPARENT})
        server.http.post(PREDICT, content=body, headers={"traceparent": "secret"})
        with cpu_tbe.Client(server.url, "ctr") as client:
            ids = [client.predict([INSTANCE]).request_id, client.lookup(ids={"history": [1]}).request_id]
            ids += [client.search("users", vectors=[[1, 0, 0, 0]]).request_id]
            ids += [client.update({"users": ([0], [[1.0] * 4])}).request_id]
            for fails in (lambda: client.lookup(ids={"history": [300]}), lambda: client.rollback(99)):
                with pytest.raises(cpu_tbe.Error) as caught:
                    fails()
                ids.append(caught.value.request_id)
        first, _, *others = [json.loads(line) for line in server.log().splitlines() if "slow request" in line]
    assert [line["id"] for line in others] == ids and "secret" not in server.log()
    expected = {"id": reply.headers["x-request-id"], "traceparent": TRACEPARENT, "route": "predict", "samples": 3}
    assert first.items() >= (expected | {"body_bytes": len(body), "reply_bytes": len(reply.content)}).items()
    assert f"parsing;dur={first['parsing_ms']:.3f}" in reply.headers["server-timing"]


def test_a_flood_of_slow_requests_does_not_flood_the_log(monkeypatch, caplog):
    now, log = 0, SlowLog()
    monkeypatch.setattr("cpu_tbe_server.service.tracing.perf_counter", lambda: now)
    for now in [0] * 25 + [1]:  # noqa: B007
        log.write({})
    assert [record.fields for record in caplog.records] == [{}] * 10 + [{"left_out": 15}]
