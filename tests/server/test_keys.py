"""Keys over both protocols and through the client, from two workers that share one map."""

import re
import sys

import msgspec
import numpy as np
import pytest
import tritonclient.http as triton

import cpu_tbe
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v2.signature import example_request
from cpu_tbe_server.service.merging import merge
from tests.embedding.keyed import by_key, keyed_table
from tests.server.test_grpc import connect, tensors
from tests.server.test_v2 import triton_inputs
from tests.serving import serving

MODEL, INFER = "/v1/models/m", "/v2/models/m/infer"


def keyed_model():
    films = keyed_table([None, "a", "Zoë"], [1, 10, 100], "films", capacity=4, evict="oldest", fallback=0)
    users = keyed_table([-1, -(2**63)], [5, 6], "users", capacity=3)
    features = {
        "film": FeatureConfig(table="films", ids="key", unknown=0, missing=-1),
        "user": FeatureConfig(table="users", ids="key"),
    }
    return cpu_tbe.Model([films, users], Definition(InputConfig(features=features)), 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """No test may change `m`."""
    folder = tmp_path_factory.mktemp("keyed")
    for name in ("m", "edit"):
        keyed_model().save(folder / name)
    workers = 2 if sys.platform == "linux" else 1
    with serving(folder / "m", folder / "edit", "--workers", workers, "--grpc-port", 0) as server:
        yield server
    assert "Traceback" not in server.log()


def metric(server, name, model):
    return float(re.search(rf'cpu_tbe_{name}_total{{model="{model}"}} (\S+)', server.http.get("/metrics").text)[1])


def test_updates_by_key_reach_every_worker(server):
    def values(**columns):
        found = []
        for _ in range(8):  # a new connection each time
            with cpu_tbe.Client(server.url, "edit") as reader:
                found.append({name: x[:, 0].tolist() for name, x in reader.lookup(columns).embeddings.items()})
        assert found == found[:1] * 8
        return found[0]

    films = {"keys": ["b", "c"], "rows": [[2, 2], [3, 3]]}
    reply = server.http.post("/v1/models/edit:update", json={"tables": {"films": films, "users": {"delete": [-1]}}})
    assert reply.json().items() >= {"rows": 2, "inserted_keys": 2, "deleted_keys": 1, "evicted_keys": 1}.items()
    assert values(film=["a", "b", "c", "Zoë"]) == {"film": [1, 2, 3, 100]}
    with cpu_tbe.Client(server.url, "edit") as client:
        client.update({"users": by_key(np.array([7, 8]), [70, 80])})
        with pytest.raises(cpu_tbe.TableFull, match="holds 3 keys of 3"):
            client.update({"users": by_key([9], [90])})
        with pytest.raises(cpu_tbe.BadId, match="key -1 is not in table 'users'"):
            client.lookup(ids={"user": [-1]})
        with pytest.raises(cpu_tbe.InvalidInput, match="update it with keys"):
            client.rows_for("user", [7])
        status = client.status()
    assert values(user=[[7, 8], -(2**63)]) == {"user": [150, 6]}
    full = server.http.post("/v1/models/edit:update", json={"tables": {"users": {"keys": [9], "rows": [[9, 9]]}}})
    assert (full.status_code, full.json()["code"]) == (409, "table_full")
    keys = {"type": "text", "held": 3, "capacity": 3, "evict": "oldest", "keyless_rows": [0], "linked": []}
    assert (status["tables"]["films"]["keys"], status["evicted_keys"]) == (keys, 1)
    assert [metric(server, name, "edit") for name in ("evicted_keys", "inserted_keys")] == [1, 4]


@pytest.mark.parametrize("unknown", [3, 60_000], ids=["on the event loop", "in a thread"])
def test_unknown_keys_are_counted(server, unknown):
    before = metric(server, "skipped_ids", "m")
    server.http.post(f"{MODEL}:lookup", json={"inputs": {"film": ["a", *["new"] * unknown]}}).raise_for_status()
    assert metric(server, "skipped_ids", "m") - before == unknown


@pytest.mark.parametrize(
    "table",
    [{}, {"keys": ["b"]}, {"rows": [[1, 1]]}, {"keys": [1.5], "rows": [[1, 1]]}, {"ids": [1], "rows": [[1, 1]]}],
)
def test_a_bad_update_is_refused(server, table):
    assert server.http.post(f"{MODEL}:update", json={"tables": {"films": table}}).status_code == 400


@pytest.mark.parametrize("binary", [lambda n: True, lambda n: False, lambda n: n % 2])
def test_tensors_of_keys(server, binary):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for films, expected in ((["Zoë", " a", "x" * 70_000, ""], [110, 1]), (["a", "a", "", "Zoë"], [20, 100])):
            inputs = {"film": np.array(films, object).reshape(2, 2), "user": np.array([-(2**63), -1])}
            result = client.infer("m", triton_inputs(inputs, binary))
            assert (result.as_numpy("film")[:, 0].tolist(), result.as_numpy("user")[:, 0].tolist()) == (
                expected,
                [6, 5],
            )
        assert client.get_model_metadata("m")["inputs"][0]["datatype"] == "BYTES"
        assert client.get_model_config("m")["input"][0]["data_type"] == "TYPE_STRING"


def test_tensors_of_keys_over_grpc(server):
    inputs = {"film": np.array([["Zoë", "a"], ["new", ""]], object), "user": np.array([-(2**63), -1])}
    with connect(server) as client:
        result = client.infer("m", tensors(inputs))
        assert [result.as_numpy(name)[:, 0].tolist() for name in inputs] == [[110, 1], [6, 5]]
        assert client.get_model_config("m", as_json=True)["config"]["input"][0]["data_type"] == "TYPE_STRING"


def test_bad_tensors_of_keys_are_refused(server):
    film = {"name": "film", "datatype": "BYTES", "shape": [2, 1]}
    assert server.http.post(INFER, json={"inputs": [film | {"data": [["a"], ["b"]]}]}).json()["outputs"][0]["data"][
        ::2
    ] == [10, 1]
    for changes, message in [
        ({"data": ["a"]}, "fits shape"),
        ({"data": [["a", "b"]]}, "fits shape"),
        ({}, "fits shape"),
        ({"data": ["a", 7]}, "must be text"),
        ({"datatype": "INT64", "data": [1, 2]}, "must be BYTES"),
    ]:
        assert message in server.http.post(INFER, json={"inputs": [film | changes]}).json()["error"]
    for data in (b"\1\0\0\0a", b"\1\0\0\0a\xff\xff\xff\xffb", b"\1\0\0\0a\1\0\0\0bc"):
        text = msgspec.json.encode({"inputs": [film | {"parameters": {"binary_data_size": len(data)}}]})
        reply = server.http.post(
            INFER, content=text + data, headers={"Inference-Header-Content-Length": str(len(text))}
        )
        assert "each after its 4-byte length" in reply.json()["error"]


def test_the_examples_work(server):
    model = keyed_model()
    assert server.http.post(INFER, json=example_request(model)).status_code == 200
    assert server.http.post(f"{MODEL}:lookup", json=examples.lookup(model)).status_code == 200
    assert model.update(examples.update(model)["tables"]) == 1


def test_merged_requests_keep_their_keys():
    model = keyed_model()
    requests = [([["a", "Zoë"], None], [-1, -1]), (["new"], [[-1, -(2**63)]]), ([[None, "Zoë"]], [-(2**63)])]
    result = model.run(
        merge([model.encode({"film": films, "user": users}) for films, users in requests]), embeddings=True
    )
    assert [found[:, 0].tolist() for found in result.embeddings.values()] == [[110, 0, 1, 100], [5, 5, 11, 6]]
    assert result.unknown_keys == 1
