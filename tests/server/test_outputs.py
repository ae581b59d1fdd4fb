"""Sequences and several outputs, through /v1, /v2 and the client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

import cpu_tbe
from cpu_tbe.graph.definition import Graph, Input, Node, Output
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.json_codec import encode_json
from cpu_tbe_server.protocols.v1.bodies import PREDICT, parse_body
from cpu_tbe_server.protocols.v2.signature import signature_of
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import finish
from tests.model.test_sequences import attention_model
from tests.server import models
from tests.server.models import (
    ITEMS,
    as_lists,
    as_records,
    assert_outputs,
    imported_sample,
    infer_request,
    refused,
    tensor,
    towers,
)
from tests.server.test_v2 import triton_inputs

V1, V2 = "/v1/models/imported:predict", "/v2/models/imported/infer"


def outputs_in(reply):
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in reply.json()["outputs"]}


@pytest.mark.parametrize("lengths", [[2], [3, 1, 3, 7], [2] * 9000])
def test_v1_gives_every_output_by_row_and_by_column(http, lengths):
    columns, want = imported_sample(lengths)
    rows = http.post(V1, json={"instances": as_records(columns)}).json()["predictions"]
    assert_outputs({name: [row[name] for row in rows] for name in rows[0]}, want)
    assert_outputs(http.post(V1, json={"inputs": as_lists(columns)}).json()["outputs"], want)


def test_v1_gives_the_outputs_asked_for_from_only_their_columns(http):
    reply = http.post(V1, json={"instances": [{"item": 3}], "outputs": ["item"]}).json()
    assert (reply["predictions"], reply["output_names"]) == ([(-ITEMS[3]).tolist()], ["item"])
    body = {"inputs": {"item": [3, 4]}, "context": {"history": [1, 2, 3]}, "outputs": ["item", "score"]}
    want = {"item": -ITEMS[3:5], "score": ITEMS[3:5] @ ITEMS[1:4].sum(0)}
    assert_outputs(http.post(V1, json=body).json()["outputs"], want)
    assert "did you mean 'score'" in refused(http.post(V1, json=body | {"outputs": ["scores"]}), 400, "unknown_name")
    refused(http.post(V1, json=body | {"outputs": []}), 400, "invalid_input")
    refused(http.post("/v1/models/imported:lookup", json=body), 400, "invalid_input")


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"item": [1, 2]}, "takes exactly one"),
        ({"item": []}, "takes exactly one"),
        ({"item": -1}, "outside"),
        ({"history": []}, "one or more"),
        ({"grid": [[1, 2, 3, 4]]}, "shape [2, 2]"),
        ({"grid": [[1, 2], 3, 4]}, "shape [2, 2]"),
        ({"grid": [1, 2, [3, 4]]}, "nested"),
    ],
)
def test_v1_refuses_what_the_model_cannot_take(http, changed, words):
    (good,) = as_records(imported_sample([2])[0])
    reply = http.post(V1, json={"instances": [good, good | changed]})
    assert reply.status_code == 400 and words in reply.text and f"column '{next(iter(changed))}', row 1" in reply.text


def test_padding_counts_as_ids_before_it_is_made():
    model, body = attention_model(10_000, ["score"], pad="left", padding=0), {"inputs": {"history": [[]] * 60_000}}
    with pytest.raises(TooLarge, match="600,000,000 ids"):
        finish(parse_body(model, Limits(), PREDICT, encode_json(body | {"context": {"item": 1}})))


def test_requests_of_many_lengths_at_once_each_get_their_own_answer(http):
    def ask(length):
        columns, want = imported_sample([length, 1 + length % 3])
        reply = http.post(V1, json={"inputs": as_lists(columns), "outputs": ["score"]})
        np.testing.assert_allclose(reply.json()["outputs"], want["score"], atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, [1, 2, 3, 4, 5, 6] * 20))


def test_get_describes_columns_and_outputs(http):
    info = http.get("/v1/models/imported").json()
    shapes = {"score": [-1], "priced": [-1, 2], "item": [-1, 4]}
    assert info["outputs"] == {name: {"shape": shape, "type": "float32"} for name, shape in shapes.items()}
    assert (info["default_outputs"], info["engine"]) == (["score", "priced", "item"], "native")
    assert [(c["type"], c["list"], c["length"]) for c in map(info["columns"].get, ("history", "item", "grid"))] == [
        ("integer", True, None),
        ("integer", False, None),
        ("number", True, 4),
    ]
    assert (info["features"]["grid"]["table"], info["features"]["item"]["dim"]) == (None, 4)
    assert http.get("/v1/models/ctr").json()["columns"]["user"]["unknown"] == 0


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("lengths", [[1], [5] * 20])
def test_tritonclient_sends_an_imported_model_its_own_tensors(server, binary, lengths):
    columns, want = imported_sample(lengths)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("imported", triton_inputs(columns, lambda _: binary))
        metadata = client.get_model_metadata("imported")
    assert_outputs({output["name"]: result.as_numpy(output["name"]) for output in metadata["outputs"]}, want)
    assert [tuple(tensor.values()) for tensor in metadata["inputs"]] == [
        ("history", "INT64", [-1, -1]),
        ("item", "INT64", [-1]),
        ("grid", "FP32", [-1, 2, 2]),
        ("mask", "BOOL", [-1, 2]),
        ("price", "FP32", [-1]),
    ]


def test_v2_takes_several_lengths_and_other_shapes_of_the_same_values(http):
    columns, want = imported_sample([3, 1, 2])
    histories = columns.pop("history")
    columns |= {"history__values": np.concatenate(histories), "history__offsets": [0, 3, 4, 6]}
    assert_outputs(outputs_in(http.post(V2, json=infer_request(columns))), want)
    columns |= {"grid": columns["grid"].reshape(3, 4).astype("f8"), "mask": columns["mask"].astype("u1")}
    columns |= {"item": columns["item"][:, None], "price": columns["price"][:, None]}
    assert_outputs(outputs_in(http.post(V2, json=infer_request(columns))), want)
    asked = [{"name": "item__embedding"}, {"name": "item"}]
    found = outputs_in(http.post(V2, json=infer_request({"item": [7]}, outputs=asked)))
    assert_outputs(found, {"item__embedding": ITEMS[[7]], "item": -ITEMS[[7]]})


@pytest.mark.parametrize(
    ("changed", "code", "words"),
    [
        ([tensor("item", [[1, 2]])], "invalid_input", "it has 2 values, and the model takes exactly one"),
        ([tensor("item", np.zeros((1, 0), int))], "invalid_input", "it has 0 values"),
        ([tensor("item", [-1])], "bad_id", "-1 is outside [0, 99]"),
        ([tensor("item", [100])], "bad_id", "100 is outside [0, 99]"),
        ([tensor("item", [1.0])], "invalid_input", "must be INT64"),
        ([tensor("history", [[1, -1]])], "bad_id", "-1 is outside"),
        ([tensor("history", np.zeros((1, 0), int))], "invalid_input", "one or more"),
        ([tensor("history", [[[1, 2]]])], "invalid_input", "must have shape [-1, -1]"),
        ([tensor("grid", np.ones((1, 4, 1)))], "invalid_input", "must have shape [-1, 2, 2]"),
        ([tensor("grid", np.ones((1, 2, 2)), data=[[1, 2, 3, 4]])], "invalid_input", "fits shape"),
        ([tensor("grid", np.ones((1, 2, 2)), data=[[[1, 2, 3], [4]]])], "invalid_input", "fits shape"),
        ([tensor("grid", np.full((1, 4), 1e39))], "bad_value", "finite"),
        ([tensor("grid", np.ones((1, 4), int))], "invalid_input", "must be FP32"),
        ([tensor("mask", [[1, 2]])], "bad_id", "2 is outside [0, 1]"),
        ([tensor("price", [[1.0, 2.0]])], "invalid_input", "must have shape [batch]"),
        ([tensor("price", [1.0, 2.0])], "invalid_input", "samples"),
    ],
)
def test_v2_refuses_what_the_model_cannot_take(http, changed, code, words):
    inputs = {given["name"]: given for given in [*infer_request(imported_sample([2])[0])["inputs"], *changed]}
    assert words in refused(http.post(V2, json={"inputs": list(inputs.values())}), 400, code)


def test_v2_takes_minus_one_where_the_feature_has_it():
    model, body = attention_model(missing=-1), infer_request({"history": [[1, -1, 2]], "item": [4]})
    found = model.run(models.infer_batch(model, encode_json(body)), ["score"]).outputs["score"]
    assert found == model.predict({"history": [[1, None, 2]], "item": [4]})


def test_v2_feeds_one_input_to_each_feature_of_its_column_and_takes_dense_columns_by_name():
    inputs = [
        Input("a", "pooled", "a", [4]),
        Input("b", "pooled", "b", [4]),
        Input("x", "dense", 0),
        Input("y", "dense", 1),
    ]
    nodes = [Node("Mul", ["a", "b"], ["both"]), Node("Sub", ["x", "y"], ["gap"])]
    graph = Graph(inputs=inputs, nodes=nodes, outputs={name: Output(name) for name in ("both", "gap")})
    features = {
        "a": FeatureConfig(table="t", column="ids"),
        "b": FeatureConfig(table="t", column="ids", pooling="mean"),
    }
    config = InputConfig(features=features, dense=DenseConfig(columns=["x", "y"]))
    definition = Definition(config, head=imported_head(graph, {}, Imported(outputs={})))
    model = cpu_tbe.Model([cpu_tbe.Table.from_float("t", ITEMS, "fp32")], definition)
    assert [tensor.name for tensor in signature_of(model).listed_inputs] == ["ids", "x", "y"]
    ids = np.array([[1, 2], [3, 4], [5, 6]])
    body = infer_request({"y": [1.0, 2, 3], "ids": ids, "x": [10.0, 20, 30]})
    found = model.run(models.infer_batch(model, encode_json(body)), ["both", "gap"]).outputs
    assert_outputs(found, {"both": ITEMS[ids].sum(1) ** 2 / 2, "gap": np.array([9, 18, 27])})


def test_two_towers_give_their_score_unless_asked_for_more(http):
    want, columns = towers([1, 2], [3, 4]), {"user": [1, 2], "item": [3, 4]}
    reply = http.post("/v1/models/towers:predict", json={"instances": as_records(columns)}).json()
    assert list(reply) == ["snapshot", "revision", "predictions"]
    np.testing.assert_allclose(reply["predictions"], want["score"], atol=1e-6)
    reply = http.post("/v1/models/towers:predict", json={"inputs": {"user": [1, 2]}, "outputs": ["query"]}).json()
    np.testing.assert_allclose(reply["outputs"], want["query"], atol=1e-6)

    infer = "/v2/models/towers/infer"
    assert_outputs(outputs_in(http.post(infer, json=infer_request(columns))), {"score": want["score"]})
    listed = [output["name"] for output in http.get("/v2/models/towers").json()["outputs"]]
    assert listed == ["score", "user", "item", "query", "item__output"]
    body = infer_request({"item": [3, 4]}, outputs=[{"name": "item"}, {"name": "item__output"}])
    assert_outputs(outputs_in(http.post(infer, json=body)), {"item": ITEMS[3:5], "item__output": want["item"]})


@pytest.mark.parametrize("lengths", [[], [2, 5], [3] * 100])
def test_the_client_gives_every_output(server, lengths):
    columns, want = imported_sample(lengths)
    with cpu_tbe.Client(server.url, "imported") as client:
        for given in (columns, as_lists(columns), as_records(columns)):
            result = client.predict(given)
            assert_outputs(result.outputs, want)
            assert result.predictions is result.outputs["score"]
        assert_outputs(client.predict({"item": columns["item"]}, outputs="item").outputs, {"item": want["item"]})
        if len(set(lengths)) == 1:
            dense = {name: columns.pop(name) for name in ("grid", "price")}
            assert_outputs(client.predict(ids=columns, dense=dense).outputs, want)


def test_the_client_never_takes_an_embedding_for_an_output_of_the_same_name(server):
    with cpu_tbe.Client(server.url, "towers") as client, cpu_tbe.Client(server.url, "imported") as other:
        assert_outputs(client.predict(ids={"item": [3]}, outputs=["item"]).outputs, {"item": towers([0], [3])["item"]})
        for either in (client, other):
            assert_outputs(either.lookup(ids={"item": [3]}).embeddings, {"item": ITEMS[[3]]})
    with cpu_tbe.Client(server.url, "plain") as client, pytest.raises(cpu_tbe.UnknownName, match="no head"):
        client.predict(ids={"t": [0]})


@pytest.mark.parametrize("inputs_are", ["raw", "transformed"])
def test_a_history_in_the_context_of_tensors_is_shared(http, inputs_are):
    columns, want = models.imported_sample([3] * 5)
    sent = columns | {name: columns[name][:1] for name in ("history", "price")}
    body = models.infer_request(sent, parameters={"context": "history, price", "inputs_are": inputs_are})
    assert models.infer_batch(models.imported(), json.dumps(body)).shared == (-1, 0)
    score, priced, _ = (
        output["data"] for output in http.post("/v2/models/imported/infer", json=body).json()["outputs"]
    )
    history = models.ITEMS[columns["history"][0]].sum(0)
    np.testing.assert_allclose(score, models.ITEMS[columns["item"]] @ history, atol=1e-5)
    np.testing.assert_allclose(priced, (want["priced"] / columns["price"][:, None] * sent["price"]).ravel(), atol=1e-5)
