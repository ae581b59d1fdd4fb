"""A canary on a real server with two workers, by every protocol."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families

import cpu_tbe
from tests.live.faults import wait_until, workers_of
from tests.live.models import ROWS, fill, save
from tests.server.models import refused
from tests.serving import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
M, EVERY_ROW = "/v1/models/m", dict.fromkeys("ab", range(ROWS))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = save(tmp_path_factory.mktemp("canary") / "m/1", 1).parent
    with serving(root, "--workers", 2, "--grpc-port", 0) as server:
        save(root / "2", 2, producers={"p": 0})
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def client(running):
    """Snapshot 1 is served as it is on disk, and 2 is its canary."""
    with cpu_tbe.Client(running.url, "m") as client:
        client.refresh(1, discard_updates=True)
        assert client.load_canary()["canary"] == 2
        yield client


def metric(http, name, **labels):
    samples = [
        sample for family in text_string_to_metric_families(http.get("/metrics").text) for sample in family.samples
    ]
    return sum(s.value for s in samples if s.name == f"cpu_tbe_{name}" and labels.items() <= s.labels.items())


def test_each_protocol_reaches_each_version(running, client):
    ids = triton.InferInput("a", [1], "INT64").set_data_from_numpy(np.array([3]))
    for number, named in [
        (1, {}),
        (1, {"version": 1}),
        (1, {"label": "stable"}),
        (2, {"version": 2}),
        (2, {"label": "canary"}),
    ]:
        with cpu_tbe.Client(running.url, "m", **named) as reader:
            for found in (reader.lookup({"a": [3]}), reader.lookup(ids={"a": reader.rows_for("a", [3])})):
                assert (found.snapshot, found.embeddings["a"][0, 0]) == (number, number)
            assert reader.status()["snapshot"] == number
            if named:
                with pytest.raises(cpu_tbe.InvalidInput, match="updates go to the stable snapshot"):
                    reader.update(fill([0], 5))
    with triton.InferenceServerClient(running.grpc_address) as grpc:
        assert [grpc.infer("m", [ids], version).as_numpy("a")[0, 0] for version in ("", "1", "2")] == [1, 1, 2]
        assert list(grpc.get_model_metadata("m").versions) == ["1", "2"]
        assert [entry.state for entry in grpc.get_model_repository_index().models] == ["READY"] * 2
        client.drop_canary()
        assert not grpc.is_model_ready("m", "2")
    refused(running.http.get(f"{M}/labels/canary"), 404, "unknown_version")
    refused(running.http.post(f"{M}:promote"), 409, "no_canary")
    refused(running.http.post(f"{M}:load_canary", json={"snapshot": 1}), 409, "canary_refused")


def test_status_and_metrics_tell_the_two_apart(running, client):
    def versions(status):
        return [entry["version"] for entry in status["model_version_status"]]

    http, revision = running.http, client.update(fill([0], 5))["revision"]
    stable, canary = http.get(M).json(), http.get(f"{M}/labels/canary").json()
    assert (versions(stable), versions(canary), stable["labels"]) == (["1", "2"], ["2"], {"stable": 1, "canary": 2})
    fields = "snapshot", "revision", "writable", "updates_go_to"
    assert [[status[field] for field in fields] for status in (stable, canary)] == [
        [1, revision, True, 1],
        [2, 0, False, 1],
    ]
    assert canary["digest"] == stable["canary"]["digest"] is not None
    assert "updates go to snapshot 1" in canary["why_not_writable"]
    assert '"canary":{"value":"canary"}' in http.get("/openapi.json").text

    def counts():
        return np.array(
            [metric(http, f"{name}_seconds_count", route="lookup") for name in ("request", "canary_request")]
        )

    before = counts()
    for path in ("", "/versions/1", "/versions/2", "/labels/canary"):
        http.post(f"{M}{path}:lookup", json={"inputs": {"a": [0]}}).raise_for_status()
    assert ((counts() - before).tolist(), metric(http, "snapshot"), metric(http, "canary_snapshot")) == ([4, 2], 1, 2)
    client.promote()
    status = http.get(f"{M}/labels/canary").json()
    assert (versions(http.get(M).json()), status["canary"], status["writable"]) == (["2"], None, True)
    assert (metric(http, "snapshot"), metric(http, "canary_snapshot")) == (2, 0)


@pytest.mark.slow
def test_new_workers_serve_the_canary(running, client):
    old = set(workers_of(running))
    for worker in old:
        worker.kill()
    wait_until(lambda: len(set(workers_of(running)) - old) == 2)
    with cpu_tbe.Client(running.url, "m", label="canary", retries=12) as canary:
        assert canary.lookup({"a": [0]}).embeddings["a"][0, 0] == 2
    running.http.close()
    running.http = type(running.http)(base_url=running.url, timeout=120, trust_env=False)
    wait_until(lambda: running.http.get("/v2/health/ready").is_success)


def test_a_promotion_under_traffic_fails_no_request_and_loses_no_update(running, client):
    done, loads, acknowledged, answers = threading.Event(), running.log().count("MB of memory"), [], {}

    def read(**named):
        with cpu_tbe.Client(running.url, "m", retries=0, **named) as reader:
            while not done.is_set():
                found = reader.lookup(ids={name: np.array(rows) for name, rows in EVERY_ROW.items()})
                a, b = (found.embeddings[name][:, 0].tolist() for name in "ab")
                assert a == b == answers.setdefault((found.snapshot, found.revision), a)
                assert found.snapshot == 2 or not named

    def write():
        while not done.is_set():
            sequence = len(acknowledged) + 1
            client.update(fill([sequence % ROWS], 100 + sequence), producer="p", sequence=sequence)
            acknowledged.append(sequence)

    with ThreadPoolExecutor(4) as threads:
        jobs = [
            threads.submit(write),
            *(threads.submit(read, **named) for named in ({}, {"version": 2}, {"label": "canary"})),
        ]
        try:
            wait_until(lambda: len(acknowledged) > 100 and (2, 0) in answers)
            promoted, count = client.promote(), len(acknowledged)
            wait_until(lambda: len(acknowledged) > count + 3)
        finally:
            done.set()
        for job in jobs:
            job.result()
    assert promoted["replayed_updates"] > 100 and promoted["superseded_updates"] == 0
    assert (answers[2, 0], running.log().count("MB of memory")) == ([2] * ROWS, loads)
    expected = {sequence % ROWS: 100 + sequence for sequence in acknowledged}
    assert dict(enumerate(client.lookup({"a": list(range(ROWS))}).embeddings["a"][:, 0].tolist())) == expected
