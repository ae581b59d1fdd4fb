"""`:search` and `Client.search` on a real server with two workers, and the staleness that GET reports."""

import sys

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

import cpu_tbe
from tests.batch import two_towers
from tests.batch.two_towers import FILMS, assert_best, best
from tests.cli.test_warm import TRACED, code_in
from tests.server import models
from tests.server.models import refused
from tests.serving import serving

NAMED = FILMS | {"film": [f"f{n}" for n in range(60)]}
PATH, BY_USER = "/v1/models/films:search", {"table": "films", "output": "query", "instances": [{"user": 3}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    roots = {"films": FILMS, "named": NAMED, "edit": FILMS, "race": FILMS}
    for name, films in roots.items():
        two_towers.indexed(tmp_path_factory.mktemp(name), folder / name / "1", films)
    hashed = cpu_tbe.Table.from_float("t", [[9], [1]], "fp32", keys=["<unknown>", "0042"], capacity=9, fallback=0)
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE([hashed])).save(folder / "hashed" / "1")
    flags = ["--workers", 2, "--max-search-scores", 6000, "--log-bytes", "64KiB", "--state-dir", folder / "state"]
    with serving(*(folder / name for name in [*roots, "hashed"]), *flags) as server:
        server.folder = folder
        yield server
    assert "Traceback" not in server.log()


def test_instances_vectors_and_fewer_than_k(server):
    reply = server.http.post(PATH, json=BY_USER | {"k": 4}).json()
    assert_best(reply["ids"][0], reply["scores"][0], 3, 4)
    assert (reply["snapshot"], reply["revision"]) == (1, 0)
    query = server.http.post("/v1/models/films:predict", json={"instances": [{"user": 3}], "outputs": ["query"]})
    body = {"table": "films", "k": 4, "vectors": query.json()["predictions"] * 3}
    same = server.http.post(PATH, json=body | {"allow": [None, [*reply["ids"][0][:2], 5], []]}).json()
    for field in ("ids", "scores"):
        assert same[field] == [reply[field][0], reply[field][0][:2], []]
    assert 'route="search"' in server.http.get("/metrics").text


@pytest.mark.parametrize(("name", "films"), [("films", FILMS), ("named", NAMED)])
@pytest.mark.parametrize(
    "columns", [[{"user": 3}, {"user": 7}], {"user": [3, 7]}, pa.table({"user": [3, 7]})], ids=type
)
def test_the_client_answers_as_the_library_does(server, name, films, columns):
    model = cpu_tbe.Model.load(server.folder / name / "1")
    options = {"exclude": [set(best(3, 2, films=films)[0]), None], "allow": [None, np.array(films["film"][:3])]}
    asked = [
        options | {"columns": columns, "output": "query"},
        {"vectors": np.eye(2, 6), "metric": "cosine"},
        {"vectors": np.eye(1, 6), "allow": [[]]},
        {"vectors": np.eye(0, 6)},
    ]
    with cpu_tbe.Client(server.url, name) as client:
        for arguments in asked:
            found, expected = (side.search("films", k=5, **arguments) for side in (client, model))
            np.testing.assert_array_equal(found.ids, expected.ids, strict=True)
            np.testing.assert_array_equal(found.scores, expected.scores, strict=True)


@pytest.mark.parametrize(
    ("changes", "status", "code", "message"),
    [
        ({"table": "film"}, 400, "unknown_name", "did you mean 'films'"),
        ({"k": 10_001}, 400, "invalid_input", "10000"),
        ({"output": None}, 400, "invalid_input", "name the output"),
        ({"vectors": [[1] * 6]}, 400, "invalid_input", "either `vectors`"),
        ({"instances": None, "output": None, "vectors": [[1] * 6, [1]]}, 400, "invalid_input", "queries"),
        ({"instances": None, "output": None, "vectors": [[1e39] * 6]}, 400, "bad_value", "query 0"),
        ({"exclude": [[2**70]]}, 400, None, "exclude"),
        ({"exclude": [[], []]}, 400, "invalid_input", "each of the 1 queries"),
        ({"instances": [{"user": 3}] * 101}, 413, "too_large", "--max-search-scores"),
    ],
)
def test_refusals(server, changes, status, code, message):
    response = server.http.post(PATH, json=BY_USER | changes)
    refused(response, status, code or response.json()["code"])
    assert message in response.json()["error"]


def test_placeholders_unmatched_keys_and_keys_of_uint64(server):
    keys, path = [2**64 - 1, 2**63 + 1, 2**63, 7], "/v1/models/hashed"
    with cpu_tbe.Client(server.url, "hashed") as client:
        client.update({"t": {"keys": np.array(keys[::3], np.uint64), "rows": [[5], [2]]}})
        server.http.post(f"{path}:update", json={"tables": {"t": {"keys": keys[1:2], "rows": [[4]]}}})
        delta = {"t/keys": np.array(keys[2:3], np.uint64), "t/rows": np.full((1, 1), 3, "f4")}
        server.http.post(f"{path}:update", content=safetensors.numpy.save(delta))
        assert client.lookup({"t": np.array(keys, np.uint64)}).embeddings["t"].tolist() == [[5], [4], [3], [2]]
        found = client.search("t", vectors=[[1]], k=6)
        assert (found.ids.tolist(), found.unmatched) == ([[*map(str, keys), "0042", None]], 0)
        client.update({"t": {"delete": keys[:1]}})
        found = client.search("t", vectors=[[1]], k=1, exclude=[keys[:2]])
        assert (found.ids.tolist(), found.unmatched, found.unmatched_keys) == ([[str(2**63)]], 1, [str(keys[0])])
        with pytest.raises(cpu_tbe.BadId, match="'42' is no key of table 't', but '0042' is"):
            client.search("t", vectors=[[1]], exclude=[[42]])
    with cpu_tbe.Client(server.url, "films") as client, pytest.raises(cpu_tbe.BadId, match='key_type "text"'):
        client.update({"films": {"delete": keys}})


def test_an_item_is_computed_again_if_the_tower_changes_on_its_way(server):
    class Overtaken(cpu_tbe.Client):
        def predict(self, *arguments, **options):
            found = super().predict(*arguments, **options)
            if found.revision == 0:
                every_item = {"films": {"keys": FILMS["film"], "rows": np.zeros((60, 6))}}
                self.update(every_item, head={"item.0.weight": np.zeros((6, 5)), "item.0.bias": np.ones(6)})
            return found

    with Overtaken(server.url, "race") as client:
        client.add_items("films", [5], [{"genre": 2, "year": -40}])
        assert client.search("films", vectors=np.ones((1, 6)), k=1, allow=[[5]]).scores == 6
        assert not client.status()["vectors"]["films"]["stale"]


def test_long_keys_count_against_the_reply_limit(tmp_path):
    keys = [f"{number:01000}" for number in range(100)]
    table = cpu_tbe.Table.from_float("t", np.arange(100)[:, None], "fp32", keys=keys)
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE([table])).save(tmp_path / "m")
    with serving(tmp_path / "m", "--max-reply-bytes", "1MiB") as server:
        fits, too_large = (
            server.http.post("/v1/models/m:search", json={"table": "t", "vectors": [[1]] * count}) for count in (10, 11)
        )
    assert fits.json()["ids"] == [keys[::-1]] * 10
    refused(too_large, 413, "too_large")
    assert "--max-reply-bytes" in too_large.json()["error"]


@pytest.mark.slow
def test_new_items_and_staleness_through_compaction_restart_export_and_refresh(server):
    def stale():
        (answer,) = {  # each new connection may reach either worker
            server.http.get("/v1/models/edit", headers={"Connection": "close"}).json()["vectors"]["films"]["stale"]
            for _ in range(12)
        }
        return answer

    def fill_the_log():
        for _ in range(12):
            client.update({"users": (np.arange(1000) % 2, np.ones((1000, 4)))})

    new = {"film": [5], "genre": [2], "year": [-40.0]}
    with cpu_tbe.Client(server.url, "edit") as client:
        assert client.add_items("films", [5], [{"genre": 2, "year": -40}])["inserted_keys"] == 1
        fill_the_log()
        found = client.search("films", [{"user": 3}], output="query", k=61)
        assert_best(found.ids[0], found.scores[0], 3, 61, films={name: FILMS[name] + new[name] for name in FILMS})
        assert not stale()
        with pytest.raises(cpu_tbe.StaleVectors):
            client.update(head={"item.0.bias": np.ones(6)})
        body = {"tables": {"genres": {"ids": [0], "rows": [[1] * 4]}}}
        refused(server.http.post("/v1/models/edit:update", json=body), 409, "stale_vectors")
        revision = server.http.post("/v1/models/edit:update", json=body | {"allow_stale": True}).json()["revision"]
        assert stale() and 'cpu_tbe_stale_vectors{model="edit"} 1' in server.http.get("/metrics").text
        client.add_items("films", [5, *FILMS["film"]], {name: new[name] + FILMS[name] for name in ("genre", "year")})
        assert not stale()
        client.rollback(revision - 1)
        assert not stale()
        revision = client.update({"genres": ([0], np.ones((1, 4)))}, allow_stale=True)["revision"]
        assert stale()
        while client.status()["oldest_revision"] <= revision:
            fill_the_log()
        server.stop()
        server.start()
        assert stale()
        (export,) = (server.folder / "state").rglob(client.export()["path"])
        assert cpu_tbe.Model.load(export).describe().vectors["films"].stale
        two_towers.indexed(server.folder, server.folder / "edit" / "2")
        refused(server.http.post("/v1/models/edit:refresh", json={}), 409, "replay_conflict")
        client.refresh(replace_items=True)
        assert not stale()


def test_the_first_search_needs_no_code_that_was_not_loaded_before_ready(server, roots, tmp_path):
    models.two_tower().save(tmp_path / "towers")
    served = server.folder / "named", roots["plain"], tmp_path / "towers", roots["ctr"]
    flags = "--allow-search", "users", "--state-dir", tmp_path / "state"
    with serving(*served, *flags, command=(sys.executable, "-c", TRACED)) as fresh:
        before = code_in(fresh.log())
        for name, body in [
            ("named", BY_USER | {"exclude": [NAMED["film"][:2]], "allow": [NAMED["film"][:9]]}),
            ("plain", {"table": "u", "vectors": [[1] * 64] * 2, "exclude": [[1], []]}),
            ("towers", {"table": "items", "vectors": [[1] * 4]}),
            ("ctr", {"table": "users", "vectors": [[1] * 4]}),
        ]:
            for metric in ("dot", "cosine"):
                fresh.http.post(f"/v1/models/{name}:search", json=body | {"metric": metric}).raise_for_status()
        assert before and code_in(fresh.log()) == before
