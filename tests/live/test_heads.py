"""Head weights in updates: every promise, against a Python dict."""

import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import cpu_tbe
from cpu_tbe.client import Client
from cpu_tbe.embedding.change import Change
from cpu_tbe.live import errors
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.snapshot.delta import encode_delta
from tests.backends.sharding.models import split
from tests.live.faults import wait_until
from tests.live.models import DIM, ROWS, SMALL_LOG, TOWERS, fill, opened, tower_bias, with_towers
from tests.released.broker import PROGRAM, broker
from tests.serving import serving


def model_of(value):
    return with_towers([cpu_tbe.Table.from_float(name, np.full((ROWS, DIM), value), "fp32") for name in "ab"], value)


def save(folder, value, producers=None):
    model_of(value).save(folder, producers=producers)
    return folder


def biases(**values):
    return {f"{tower}.0.bias": tower_bias(value) for tower, value in values.items()}


def seen(model, rows=1):
    """Row 0 of table a, then each tower's bias."""
    found = model.predict_all({"a": [0] * rows, "b": [0] * rows}, outputs=list(TOWERS))
    assert all((values == values[0]).all() for values in found.values())
    return found["query"][0, 0], found["query"][0, 1], found["item"][0, 1]


def served(live):
    return seen(live.current().model)


def test_rows_and_weights_make_one_revision_that_is_saved_and_pickled(tmp_path):
    model, given = model_of(1), biases(query=5)
    assert model.head_weights == {f"{t}.0.{p}": s for t in TOWERS for p, s in [("weight", (3, 3)), ("bias", (3,))]}
    assert model.update(fill([0], 4), head=given) == 1
    given["query.0.bias"][:] = 0  # the model has a copy
    assert model.update(head={"item.0.bias": [0, 6, 0]}) == 2
    model.save(tmp_path / "m")
    for copy in (model, cpu_tbe.Model.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert seen(copy) == seen(copy, 40) == (4, 5, 6)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"query.0.bais": [0, 0, 0]}, "query.0.bais.*query.0.bias"),
        ({"query.0.bias": [0, 0]}, r"'query.0.bias' has shape \[3\], not \[2\]"),
        ({"query.0.weight": [0] * 9}, r"'query.0.weight' has shape \[3, 3\]"),
        ({"item.0.bias": [0, 0, 0], "query.0.bias": [0, np.nan, 0]}, "'query.0.bias' holds nan"),
        ({"query.0.bias": [0, 1e39, 0]}, "'query.0.bias' holds inf"),
        ({"query.0.bias": ["a", "b", "c"]}, "'query.0.bias' must be numbers"),
        ({"query.0.weight": [[0], [0, 0]]}, "'query.0.weight' is not a rectangular"),
        ([1], "maps the names"),
    ],
)
def test_a_bad_weight_is_refused_by_name_and_changes_nothing(head, message):
    model = model_of(1)
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        model.update(fill([0], 4), head=head)
    assert (model.revision, seen(model)) == (0, (1, 1, 1))


def test_a_bad_row_keeps_the_weights_out_and_a_model_needs_a_head():
    model = model_of(1)
    with pytest.raises(cpu_tbe.BadId):
        model.update(fill([ROWS], 4), head=biases(query=5))
    assert seen(model) == (1, 1, 1)
    with pytest.raises(cpu_tbe.InvalidInput, match="has no head"):
        cpu_tbe.Model.from_tbe(model.tbe).update(head=biases(query=5))


def test_no_request_mixes_revisions():
    model, done, found = model_of(0), threading.Event(), {rows: set() for rows in (1, 40, 200_000)}

    def read(rows):
        while not done.is_set():
            found[rows].add(seen(model, rows))

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, rows) for rows in found]
        while min(map(len, found.values())) < 10 and not any(reader.done() for reader in readers):
            value = model.revision + 1
            model.update(fill([0], value), head=biases(query=value, item=value))
        done.set()
    assert not any(reader.result() for reader in readers)
    assert all(len(set(values)) == 1 for each in found.values() for values in each)


@pytest.mark.parametrize("store", ["memory", "ssd", "shards"])
def test_restarts_roll_backs_compaction_and_export(tmp_path, store):
    rng, root = random.Random(0), tmp_path / "m"
    if store == "shards":
        split(save(tmp_path / "whole", 0), root / "1", "row", shards=2)
    else:
        save(root / "1", 0)
    settings = {"log_bytes": SMALL_LOG, "storage": {"a": cpu_tbe.SSD(2, 2)} if store == "ssd" else {}}
    states, compactions = [(0, 0, 0)], 0
    for _ in range(4):
        with opened(root, **settings) as live:
            assert (live.status().revision, served(live)) == (len(states) - 1, states[-1])
            for _ in range(15):
                if rng.random() < 0.3:
                    live.compact()
                    live.rollback(target := rng.randint(live.status().oldest_revision, len(states) - 1))
                    states.append(states[target])
                else:
                    value, (row, query, item) = len(states), (rng.random() < 0.4 for _ in range(3))
                    head = biases(**{tower: value for tower, is_new in [("query", query), ("item", item)] if is_new})
                    live.update(Change.of(fill([0] * row, value), head))
                    states.append(
                        tuple(value if new else old for new, old in zip((row, query, item), states[-1], strict=True))
                    )
                assert served(live) == states[-1]
                live.compact()
            assert seen(cpu_tbe.Model.load(root / ".state" / live.export().path)) == states[-1]
            compactions += live.status().compactions
    assert compactions


def test_heads_that_wait_together_build_on_each_other(tmp_path):
    with opened(save(tmp_path / "m/1", 0).parent) as live, ThreadPoolExecutor(2) as pool:
        with live.state.writes.exclusive():
            waiting = [pool.submit(live.update, Change.of({}, biases(**{t: 7}))) for t in TOWERS]
            wait_until(lambda: len(live.commits.queue) == 2)
        assert {each.result().revision for each in waiting} == {1, 2} and served(live) == (0, 7, 7)


def test_retries_and_replay_after_a_refresh(tmp_path):
    root = save(tmp_path / "m/1", 0).parent
    with opened(root) as live:
        for sequence, head in enumerate([biases(query=5), biases(item=6)], 1):
            live.update(Change.of({}, head), producer="p", sequence=sequence)
        assert live.update(encode_delta(Change.of({}, biases(item=6))), producer="p", sequence=2).duplicate
        with pytest.raises(errors.SequenceConflict):
            live.update(Change.of({}, biases(item=7)), producer="p", sequence=2)
        cpu_tbe.Model.from_tbe(model_of(2).tbe).save(root / "2", producers={"p": 1})
        with pytest.raises(errors.ReplayConflict, match="has no head"):
            live.refresh()
        save(root / "3", 3, {"p": 1})
        assert live.refresh().replayed_updates == 1 and served(live) == (3, 3, 6)
    with opened(root) as live:
        assert served(live) == (3, 3, 6)


def test_a_diff_carries_only_the_weights_that_changed(tmp_path):
    root, model = save(tmp_path / "m/1", 1).parent, model_of(1)
    model.update(fill([0], 2, "a"), head=biases(item=3))
    model.save(tmp_path / "new")
    assert write_diff(root / "1", tmp_path / "new", tmp_path / "delta").head_weights == 1
    parts = {name for name in safetensors.numpy.load_file(tmp_path / "delta") if not name.startswith("__")}
    assert parts == {"a/ids", "a/packed", "item.0.bias/head"}
    with opened(root) as live:
        live.update((tmp_path / "delta").read_bytes())
        assert served(live) == (2, 1, 3)
        assert live.status().digest == cpu_tbe.Model.load(tmp_path / "new").manifest.digest
        live.update(Change.of({}, biases(item=4)))
        assert live.status().digest is None


@pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")
def test_a_replica_follows_heads(tmp_path):
    root = save(tmp_path / "m/1", 0).parent
    with serving(root) as server, broker() as (url, _), opened(root, tmp_path / "state", follow=url) as live:
        with Client(server.url, "m", stream=url) as client:
            client.update(fill([0], 2), head=biases(query=3))
        wait_until(lambda: live.status().revision == 1)
        assert served(live) == (2, 3, 0)


@pytest.mark.slow
def test_over_http_with_two_workers(tmp_path):
    def answers(server):
        found = set()
        for _ in range(8):  # each on a new connection, and so from either worker
            with Client(server.url, "m") as client:
                outputs = client.predict({"a": [0], "b": [0]}, outputs=list(TOWERS)).outputs
            found.add((outputs["query"][0, 0], outputs["query"][0, 1], outputs["item"][0, 1]))
        return found

    with serving(save(tmp_path / "m/1", 0).parent, "--workers", 2) as server, Client(server.url, "m") as client:
        assert client.status()["head_weights"]["query.0.weight"] == [3, 3]
        body = {"tables": {"a": {"ids": [0], "rows": [[2] * DIM]}}, "head": {"query.0.bias": [0, 3, 0]}}
        assert server.http.post("/v1/models/m:update", json=body).json()["revision"] == 1
        assert answers(server) == {(2, 3, 0)}
        client.update(head=biases(item=4))
        for bad, named in [
            ({"head": {"x": 1}}, "'x'"),
            ({"head": {"item.0.bias": [True] * 3}}, "bool"),
            ({}, "tables"),
        ]:
            reply = server.http.post("/v1/models/m:update", json=bad)
            assert reply.status_code == 400 and named in reply.json()["error"]
        assert answers(server) == {(2, 3, 4)}
        server.kill()
        assert answers(server.start()) == {(2, 3, 4)}
    assert "Traceback" not in server.log()
