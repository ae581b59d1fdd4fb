import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_asyncio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.server.models import T, infer_batch, infer_request, ranker, refused, sample, tensor

INFER, PLAIN = "/v2/models/ctr/infer", "/v2/models/plain/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def triton_inputs(inputs, binary=lambda number: True):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary(n)
        )
        for n, (name, array) in enumerate(inputs.items())
    ]


@pytest.mark.parametrize("size", [0, 1, 37, 6000])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_with_its_defaults(client, size, compression):
    inputs, want = sample(size, size)
    result = client.infer("ctr", triton_inputs(inputs), request_compression_algorithm=compression, request_id="a")
    np.testing.assert_allclose(result.as_numpy("score"), want["score"], atol=2e-6)
    reply = result.get_response()
    assert (reply["id"], reply["model_version"], reply["parameters"]) == ("a", "1", {"revision": 0})


@pytest.mark.parametrize("binary", [lambda n: False, lambda n: n % 2, lambda n: not n % 2])
@pytest.mark.parametrize("size", [0, 9])
def test_json_and_binary_tensors_mix(client, binary, size):
    inputs, want = sample(1, size)
    outputs = [triton.InferRequestedOutput(name, bool(binary(n))) for n, name in enumerate(want)]
    inputs = triton_inputs(dict(reversed(inputs.items())), binary)
    result = client.infer("ctr", inputs, "1", outputs, priority=1, timeout=5, sequence_id=3)
    for name, array in want.items():
        np.testing.assert_allclose(result.as_numpy(name), array, atol=2e-6)


def test_repeated_shapes_never_repeat_values_or_ids(client):
    for binary, request_id in [(lambda n: True, ""), (lambda n: n, ""), (lambda n: True, "a")] * 2:
        for ids in ([0, 1], [1, 0]):
            inputs = triton_inputs({"t": np.array(ids), "u": np.array(ids)}, binary)
            result = client.infer("plain", inputs, request_id=request_id)
            assert result.as_numpy("t").tolist() == T[ids].tolist() and result.as_numpy("u")[:, 0].tolist() == ids
            assert result.get_response().get("id", "") == request_id


def test_json_floats_are_read_exactly():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 0x7F000000, 20_000).astype(np.int32).view(np.float32) * rng.choice(np.float32([1, -1]))
    values[::2] = rng.normal(size=10_000)
    for spell in (lambda x: repr(float(x)), str, lambda x: np.format_float_positional(x, trim="0")):
        text = json.dumps(
            infer_request({"user": [0] * 10_000, "dense": np.zeros((10_000, 2))}, outputs=[{"name": "user"}])
        )
        text = text.replace(json.dumps([[0.0, 0.0]] * 10_000), f"[{','.join(map(spell, values))}]")
        batch = infer_batch(ranker(), text)
        assert batch.dense.tobytes() == values.tobytes()


def test_the_asyncio_client(server):
    inputs, want = sample(2, 3)

    async def ask():
        async with triton_asyncio.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            return await client.infer("ctr", triton_inputs(inputs, lambda n: False))

    np.testing.assert_allclose(asyncio.run(ask()).as_numpy("score"), want["score"], atol=2e-6)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_every_integer_type(client, dtype):
    ids = np.array([[1, 39], [7, 0 if dtype[0] == "u" else -1]], dtype)
    assert client.infer("plain", triton_inputs({"u": ids})).as_numpy("u")[:, 0].tolist() == [40, 7]
    with pytest.raises(InferenceServerException, match=r"outside|not a signed"):  # never wrapped to the padding id
        client.infer("plain", triton_inputs({"u": np.array([np.iinfo(dtype).max], dtype)}))


def test_doubles_and_the_packed_layout(client):
    inputs, want = sample(3, 5)
    history, tags = (inputs[f"{name}__values"] for name in ("history", "tags"))
    lengths = [np.ones(5), np.diff(inputs["history__offsets"]), np.diff(inputs["tags__offsets"])]
    packed = {
        "dense": inputs["dense"].astype(np.float64),
        "id_list_features__values": np.concatenate([inputs["user"], history, tags]),
        "id_list_features__lengths": np.concatenate(lengths).astype(np.int32),
        "id_list_features__weights": np.concatenate([np.ones(5 + len(history)), inputs["tags__weights"]]),
    }
    np.testing.assert_allclose(client.infer("ctr", triton_inputs(packed)).as_numpy("score"), want["score"], atol=2e-6)


def test_metadata_repository_and_statistics(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ctr", "1")
    assert not client.is_model_ready("ctr", "2") and not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("ctr")
    assert metadata["inputs"][0] == {"name": "dense", "datatype": "FP32", "shape": [-1, 2]}
    assert [output["name"] for output in metadata["outputs"]] == ["score", "user", "history", "tags"]
    assert client.get_model_config("ctr")["input"][1] == {
        "name": "user__values",
        "data_type": "TYPE_INT64",
        "dims": [-1],
    }
    assert {"name": "ctr", "version": "1", "state": "READY", "reason": ""} in client.get_model_repository_index()
    client.load_model("edit")
    with pytest.raises(InferenceServerException, match="no parameter"):
        client.load_model("edit", config="{}", files={"file:1/model": b"x"})
    with pytest.raises(InferenceServerException, match="cannot be unloaded"):
        client.unload_model("edit")

    (before,) = client.get_inference_statistics("ctr")["model_stats"]
    client.infer("ctr", triton_inputs(sample(0, 7)[0]))
    with pytest.raises(InferenceServerException, match="unknown input"):
        client.infer("ctr", triton_inputs({"x": np.zeros(1)}))
    after = client.get_inference_statistics()["model_stats"][0]
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [7, 1]
    for key in ("success", "fail", "compute_infer"):
        assert after["inference_stats"][key]["count"] == before["inference_stats"][key]["count"] + 1
        assert after["inference_stats"][key]["ns"] > before["inference_stats"][key]["ns"]


def test_what_kserve_sends(http):
    empty = tensor("t__values", np.zeros(0, int), data=None, parameters={"binary_data_size": 0})
    reply = http.post(PLAIN, json={"model_name": "plain", "inputs": [empty, tensor("t__offsets", [0, 0])]}).json()
    assert reply["outputs"] == [{"name": "t", "datatype": "FP32", "shape": [1, 4], "data": [0, 0, 0, 0]}]


def test_flat_nested_and_spaced_data_read_alike(http):
    for data in ([2, -1, 0, 1], [[2, -1], [0, 1]], [[2.0, -1], [0, 1]]):
        body = json.dumps({"inputs": [tensor("t", np.zeros((2, 2), int), data=data)]}, indent=1)
        assert http.post(PLAIN, content=body).json()["outputs"][0]["data"] == [*T[2].tolist(), *(T[0] + T[1]).tolist()]


def jagged(offsets, values=(0, 1, 2)):
    return [tensor("t__values", np.array(values, int)), tensor("t__offsets", np.array(offsets, int))]


def packed(lengths):
    return [tensor("id_list_features__values", [0, 1]), tensor("id_list_features__lengths", lengths)]


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        *((jagged(offsets), "bad_offsets") for offsets in ([0, 3, 1, 3], [0, 2], [1, 3], [0], [], [0, 2**62, 3])),
        (jagged([0, 2, 0], []), "bad_offsets"),
        *((packed(lengths), "bad_offsets") for lengths in ([1, 2], [3, -1], [1, 0], [2], [2**63 - 1, 3])),
        *(([tensor("t", [0], data=[id])], "bad_id") for id in (4, -2, 4294967297, 2**64 - 1, 2**64, 0.5, "0", None)),
        *(([tensor("t", [0, 1], data=data)], "invalid_input") for data in ([0], [0, 1, 2], [[0], [1]], 0, None, {})),
        *(
            ([tensor("t", [[0, 0, 0]] * 2, data=data)], "invalid_input")
            for data in ([[0, 0]] * 3, [[0, 0, 0], 0, 0, 0], [0, 0, 0, [0, 0, 0]], [[[0, 0, 0]]] * 2)
        ),
        ([{"name": "t", "datatype": "INT64", "shape": [1]}, tensor("u", [1])], "invalid_input"),
        ([tensor("t", [0], shape=[-1])], "invalid_input"),
        ([tensor("t", [0.0])], "invalid_input"),
        ([tensor("t", [0]), tensor("t", [0])], "invalid_input"),
        ([tensor("t", [0]), tensor("u", [0, 1])], "invalid_input"),
        ([tensor("t", [0]), *jagged([0, 3])], "invalid_input"),
        ([tensor("t", [0]), *packed([1, 1])], "invalid_input"),
        (jagged([0, 3])[:1], "invalid_input"),
        ([tensor("t", [0], parameters={"binary_data_size": 8})], "invalid_input"),
        ([tensor("t", [0], parameters={"binary_data_size": 0})], "invalid_input"),
        ([tensor("t", [0], parameters={"shared_memory_region": "r"})], "unsupported"),
        ([tensor("t", [0]), tensor("t__weights", [1.0])], "unknown_name"),
        ([], "invalid_input"),
    ],
)
def test_bad_tensors(http, inputs, code):
    refused(http.post(PLAIN, json={"inputs": inputs}), 400, code)


def test_a_score_needs_every_input_and_finite_floats(http):
    inputs, _ = sample(4, 3)
    for name in inputs:
        rest = {other: array for other, array in inputs.items() if other != name}
        assert name in refused(http.post(INFER, json=infer_request(rest)), 400, "invalid_input")
    refused(http.post(INFER, json=infer_request(inputs | {"dense": np.full((3, 2), 1e39)})), 400, "bad_value")
    refused(http.post(INFER, json=infer_request(inputs | {"dense": np.ones((2, 3))})), 400, "invalid_input")
    refused(http.post(INFER, json=infer_request(inputs, outputs=[{"name": "scores"}])), 400, "unknown_name")
    refused(http.post("/v2/models/ctr/versions/2/infer", json=infer_request(inputs)), 404, "unknown_version")
    for length in ("0", "-1", "x", "9" * 5000, "99999"):
        response = http.post(INFER, json=infer_request(inputs), headers={"Inference-Header-Content-Length": length})
        refused(response, 400, "invalid_input")


def test_binary_nan_is_refused(client):
    inputs, _ = sample(4, 3)
    inputs["dense"][2, 1] = np.nan
    with pytest.raises(InferenceServerException, match=r"'dense'.*position 5"):
        client.infer("ctr", triton_inputs(inputs))
