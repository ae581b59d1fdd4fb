"""The requests and the replies that TensorFlow Serving's REST API documents, and KServe's first protocol."""

import base64

import numpy as np
import pytest

from tests.server import models
from tests.server.models import INSTANCE, T, refused

CTR = "/v1/models/ctr"
SCORE = models.ranker().predict([INSTANCE]).tolist()
AVAILABLE = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}


def b64(text):
    return {"b64": base64.b64encode(text.encode()).decode()}


@pytest.mark.parametrize("path", [CTR, f"{CTR}/versions/1", f"{CTR}/labels/stable"])
def test_each_route_answers_at_each_name_of_the_version(http, path):
    body = {"signature_name": "serving_default", "instances": [INSTANCE]}
    assert http.post(f"{path}:predict", json=body).json()["predictions"] == SCORE
    assert (
        http.post(f"{path}:lookup", json={"inputs": {"user": ["cy"]}}).json()["embeddings"]["user"][0][0]
        == models.USERS[2, 0]
    )
    status = http.get(path).json()
    assert (status["model_version_status"], status["name"], status["ready"]) == ([AVAILABLE], "ctr", True)
    assert http.get(f"{path}/metadata").json()["model_spec"] == {"name": "ctr", "signature_name": "", "version": "1"}


@pytest.mark.parametrize("other", ["versions/2", "versions/stable", "labels/1", "labels/canary"])
def test_any_other_version_is_not_found(http, other):
    for reply in (
        http.get(f"{CTR}/{other}"),
        http.get(f"{CTR}/{other}/metadata"),
        http.post(f"{CTR}/{other}:predict", json={"instances": [INSTANCE]}),
    ):
        assert "is serving version 1 (label 'stable')" in refused(reply, 404, "unknown_version")
    refused(http.get(f"/v1/models/other/{other}"), 404, "unknown_model")
    refused(http.post(f"{CTR}/{other}:update"), 404, "unknown_route")


def test_columns_are_answered_with_outputs(http):
    reply = http.post(f"{CTR}:predict", json={"inputs": {name: [value] * 2 for name, value in INSTANCE.items()}})
    assert reply.json() == {"outputs": SCORE * 2, "snapshot": 1, "revision": 0}


def test_bare_values_are_for_the_one_column(http):
    context = {name: value for name, value in INSTANCE.items() if name != "user"}
    for field, answer in (("instances", "predictions"), ("inputs", "outputs")):
        body = {field: [b64("bob"), "bob", ["bob"]], "context": context}
        assert http.post(f"{CTR}:predict", json=body).json()[answer] == SCORE * 3
    reply = http.post("/v1/models/plain:lookup", json={"instances": [[0, 1], [2]], "context": {"u": 0}}).json()
    assert np.array_equal(reply["embeddings"]["t"], [T[0] + T[1], T[2]])


def test_base64_is_text_wherever_a_value_can_be(http):
    others = {name: value for name, value in INSTANCE.items() if name != "user"}
    for body in (
        {"instances": [INSTANCE | {"user": b64("bob"), "history": [b64("1"), {"b64": "Mg"}]}]},
        {"instances": [others], "context": {"user": b64("bob")}},
        {"inputs": {"user": [[b64("bob")]]}, "context": others},
    ):
        reply = http.post(f"{CTR}:predict", json=body).json()
        assert reply.get("predictions", reply.get("outputs")) == SCORE


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"instances": [INSTANCE], "signature_name": "regress"}, "unknown_name", "serving_default"),
        ({"instances": [INSTANCE], "inputs": {"age": [1]}}, "invalid_input", "either"),
        ({"instances": [1, 2]}, "invalid_input", "names of their columns"),
        ({"instances": [INSTANCE, 2]}, "invalid_input", "row 1 must map"),
        ({"inputs": {name: [value] for name, value in INSTANCE.items()} | {"age": [1, 2]}}, "invalid_input", "rows"),
        ({"inputs": INSTANCE}, "invalid_input", "a value for each row"),
        (
            {"instances": [INSTANCE | {"user": {"b64": "b*b"}}]},
            "bad_value",
            "column 'user', row 0: 'b*b' is not base64",
        ),
        ({"instances": [INSTANCE | {"user": b64("bob") | {"x": 1}}]}, "bad_id", "nested"),
    ],
)
def test_bad_requests(http, body, code, words):
    assert words in refused(http.post(f"{CTR}:predict", json=body), 400, code)


def test_metadata_is_a_signature(http):
    def signature(model):
        return http.get(f"/v1/models/{model}/metadata").json()["metadata"]["signature_def"]["signature_def"][
            "serving_default"
        ]

    def summary(tensors):
        return {
            name: (t["dtype"], *(int(dim["size"]) for dim in t["tensor_shape"]["dim"])) for name, t in tensors.items()
        }

    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    assert signature("ctr")["outputs"] == {"score": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "score:0"}}
    assert signature("ctr")["method_name"] == "tensorflow/serving/predict"
    assert summary(signature("ctr")["inputs"])["user"] == ("DT_STRING", -1, -1)
    assert summary(signature("imported")["inputs"]) == {
        "price": ("DT_FLOAT", -1),
        "history": ("DT_INT64", -1, -1),
        "item": ("DT_INT64", -1),
        "grid": ("DT_FLOAT", -1, 2, 2),
        "mask": ("DT_BOOL", -1, 2),
    }
    assert summary(signature("imported")["outputs"])["priced"] == ("DT_FLOAT", -1, 2)
