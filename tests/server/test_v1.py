import codecs
import gzip
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cpu_tbe.snapshot.delta import encode_delta
from tests.server import models
from tests.server.models import INSTANCE, T, refused
from tests.serving import serving

PREDICT, EDIT = "/v1/models/ctr:predict", "/v1/models/edit"


def row_of(http, model, id):
    return http.post(f"/v1/models/{model}:lookup", json={"instances": [{"t": id}]}).json()["embeddings"]["t"][0]


def test_the_real_dlrm_scores_as_pytorch_does(dlrm, holdout, expected, tmp_path):
    instances = [dict(zip(holdout, row, strict=True)) for row in zip(*holdout.values(), strict=True)]
    with serving(dlrm["int8"], dlrm["fp32"], "--state-dir", tmp_path) as server:

        def scores(format, rows):
            return server.http.post(f"/v1/models/{format}:predict", json={"instances": rows}).json()["predictions"]

        for format in ("int8", "fp32"):
            np.testing.assert_allclose(scores(format, instances), expected[format], atol=1e-6, rtol=0)
        with ThreadPoolExecutor(8) as pool:
            alone = list(pool.map(lambda row: scores("int8", [row])[0], instances[:64]))
        assert alone == scores("int8", instances[:64])


def test_predict_equals_the_library_bit_for_bit(http):
    instances = [INSTANCE | {"age": age, "history": list(range(age))} for age in range(5)]
    reply = http.post(PREDICT, json={"instances": instances}).json()
    assert reply == {"predictions": models.ranker().predict(instances).tolist(), "snapshot": 1, "revision": 0}
    candidates = [{name: value for name, value in row.items() if name != "user"} for row in instances]
    assert http.post(PREDICT, json={"instances": candidates, "context": {"user": "bob"}}).json() == reply
    assert http.post(PREDICT, json={"instances": []}).json()["predictions"] == []


@pytest.mark.parametrize("count", [1, 20_000])
def test_floats_parse_back_to_the_same_bits(http, count):
    reply = http.post("/v1/models/plain:lookup", json={"instances": [{"t": 2}] * count}).json()
    assert np.array(reply["embeddings"]["t"], np.float32).tobytes() == T[2].tobytes() * count


def test_describe(http):
    assert http.get("/v1/models").json() == {"models": ["ctr", "plain", "edit", "swap", "imported", "towers"]}
    info = http.get("/v1/models/ctr").json()
    assert (info["snapshot"], info["revision"], info["oldest_revision"], info["head"]) == (1, 0, 0, "dlrm")
    assert info["tables"]["items"] == {"format": "fp32", "rows": 300, "stored_rows": 300, "dim": 4, "bytes": 4800}
    assert list(info["features"]) == ["user", "history", "tags"]


def test_rows(http):
    reply = http.post("/v1/models/ctr:rows", json={"feature": "user", "values": ["cy", "ann"]}).json()
    assert (reply["table"], reply["rows"]) == ("users", [2, 0])
    refused(http.post("/v1/models/ctr:rows", json={"feature": "user", "values": ["eve"]}), 400, "bad_id")


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b"{", "bad_json", "not JSON"),
        (b"", "invalid_input", "instances"),
        (b'{"instances": [{"user": "\xff"}]}', "bad_json", "UTF-8"),
        (b'{"instances": [{"age": NaN}]}', "bad_json", "has NaN at byte 23"),
        (b'{"inputs": {"age": [1, -Infinity]}}', "bad_json", "has Infinity at byte 24"),
        pytest.param(b'{"inputs": {"age": [' + b"1, " * 10**5 + b"NaN]}}", "bad_json", "NaN at byte 300020", id="long"),
        (b'{"instances": [{"age": Nil}]}', "bad_json", "not JSON"),
        (b"[" * 100_000, "bad_json", "max-depth"),
        ({"instances": [INSTANCE], "contxt": {}}, "invalid_input", "contxt"),
        ({"instances": [INSTANCE | {"agee": 1}]}, "unknown_name", "did you mean 'age'"),
        ({"instances": [INSTANCE | {"history": [300]}]}, "bad_id", "300"),
        ({"instances": [INSTANCE | {"history": [2**70]}]}, "invalid_input", "history"),
        ({"instances": [INSTANCE | {"age": {"a": 1}}]}, "bad_value", "age"),
        ({"instances": [INSTANCE], "context": {"age": 1}}, "invalid_input", "both"),
        ({"instances": [{"age": 1}]}, "invalid_input", "absent"),
    ],
)
def test_bad_requests(http, body, code, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert words in refused(http.post(PREDICT, content=content), 400, code)


def test_other_refusals(http):
    assert "'ctr'" in refused(http.get("/v1/models/ctrr"), 404, "unknown_model")
    refused(http.post("/v1/models/ctr:classify"), 404, "unknown_route")
    refused(http.get(PREDICT), 405, "wrong_method")
    assert "no head" in refused(http.post("/v1/models/plain:predict", json={"instances": []}), 400, "invalid_input")
    overflow = http.post("/v1/models/plain:lookup", json={"instances": [{"t": [3, 3]}]})
    assert "overflows" in refused(overflow, 400, "bad_value")


def test_a_body_reads_the_same_however_it_is_packed(http):
    body = json.dumps({"instances": [INSTANCE]}).encode()
    want = http.post(PREDICT, content=body).json()
    for content, encoding in [
        (codecs.BOM_UTF8 + body, "identity"),
        (iter([body[:9], body[9:]]), "identity"),
        (gzip.compress(body[:9]) + gzip.compress(body[9:]), "GZIP"),
        (zlib.compress(body), "deflate"),
    ]:
        assert http.post(PREDICT, content=content, headers={"Content-Encoding": encoding}).json() == want
    for content, encoding in [(gzip.compress(body)[:-3], "gzip"), (body, "gzip"), (body, "br")]:
        refused(http.post(PREDICT, content=content, headers={"Content-Encoding": encoding}), 400, "bad_encoding")


def test_update_retry_roll_back_and_export(server, http):
    before, old = http.get(EDIT).json()["revision"], row_of(http, "edit", 1)
    body = {"tables": {"t": {"ids": [1], "rows": [[1, 2, 3, 4.5]]}}, "producer": "json", "sequence": 7}
    assert http.post(f"{EDIT}:update", json=body).json()["revision"] == before + 1
    assert http.post(f"{EDIT}:update", json=body).json()["duplicate"] is True
    assert row_of(http, "edit", 1) == [1, 2, 3, 4.5]

    delta = encode_delta({"t": ([1], np.full((1, 4), 9.0))})
    refused(http.post(f"{EDIT}:update?producer=json&sequence=7", content=delta), 409, "sequence_conflict")
    refused(http.post(f"{EDIT}:update?if_revision={before}", content=delta), 409, "revision_mismatch")
    assert http.post(f"{EDIT}:update?if_revision={before + 1}", content=delta).json()["revision"] == before + 2
    assert row_of(http, "edit", 1) == [9] * 4

    assert http.post(f"{EDIT}:rollback", json={"revision": before}).json()["revision"] == before + 3
    assert row_of(http, "edit", 1) == old
    exported = http.post(f"{EDIT}:export").json()["path"]
    assert (server.folder / "state/edit" / exported / "manifest.json").is_file()


def test_a_refused_write_changes_nothing(http):
    before, good = http.get(EDIT).json()["revision"], {"t": {"ids": [0], "rows": [[7, 7, 7, 7]]}}
    for target, body, code in [
        ("update", {"tables": good | {"u": {"ids": [40], "rows": [[0] * 64]}}}, "bad_id"),
        ("update", {"tables": {"t": {"ids": [0, 1], "rows": [[1, 2, 3, 4], [1]]}}}, "invalid_input"),
        ("update", {"tables": {"t": {"ids": [0], "rows": [[1e39, 0, 0, 0]]}}}, "bad_value"),
        ("update", {"tables": good, "if_revison": 0}, "invalid_input"),
        ("update?if_revison=0", {"tables": good}, "invalid_input"),
        ("update?if_revision=null", {"tables": good}, "invalid_input"),
        ("update?producer=a&sequence=1", {"tables": good, "sequence": 2}, "invalid_input"),
        ("rollback?if_revision=0", {"revision": before}, "invalid_input"),
        ("refresh", {"snapshot": "../plain"}, "invalid_input"),
        ("export", {"path": "out"}, "invalid_input"),
    ]:
        refused(http.post(f"{EDIT}:{target}", json=body), 400, code)
    assert http.post(f"{EDIT}:update", content=encode_delta({"t": ([0], T[:1])})[:-1]).status_code == 400
    assert http.get(EDIT).json()["revision"] == before


def test_refresh_under_traffic_fails_and_mixes_nothing(server, http):
    for number in (2, 3):
        models.plain(fill=number).save(server.folder / "swap" / str(number))
    assert http.post("/v1/models/swap:refresh").json()["snapshot"] == 3
    done, seen = threading.Event(), set()

    def read():
        while not done.is_set():
            reply = http.post("/v1/models/swap:lookup", json={"instances": [{"t": 0, "u": 5}]}).json()
            assert {*reply["embeddings"]["t"][0], *reply["embeddings"]["u"][0]} == {reply["snapshot"]}
            seen.add(reply["snapshot"])

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for number in [2, 3] * 25:
                assert http.post("/v1/models/swap:refresh", json={"snapshot": number}).json()["snapshot"] == number
                assert row_of(http, "swap", 0) == [number] * 4
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None, None]
    assert seen == {2, 3}
    refused(http.post("/v1/models/swap:refresh", json={"snapshot": 9}), 404, "unknown_snapshot")
