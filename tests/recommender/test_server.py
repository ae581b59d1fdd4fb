"""A real server with two workers, `Client`, `push` and `score`, against the library and pandas."""

import contextlib
import datetime
import itertools
import random
import threading
import time

import msgspec
import numpy as np
import pandas as pd
import pytest

import cpu_tbe
from cpu_tbe import Client, Recommender
from cpu_tbe.bench.replicas import broker
from cpu_tbe.bench.serve_load import free_port
from cpu_tbe.client.errors import OutcomeUnknown, Unreachable
from tests.batch.scoring import command  # noqa: F401
from tests.recommender import shop
from tests.recommender.shop import assert_same, recommended, wait_for
from tests.serving import serving

W, NEW, ITEMS, USER, SHOP = shop.weights(1), shop.weights(2), shop.items(), {"user": 7}, "/v1/recommenders/shop"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return shop.write(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--workers", 2, "--max-batch", 500) as started:
        yield started


def fresh(server, name="shop", **options):
    """A new connection, which may reach either worker."""
    return Client(server.url, name, **options)


def test_every_interface_gives_the_same_answers(path, server, command):  # noqa: F811
    library, client = Recommender.load(path), fresh(server)
    recent = {"added": {"$gte": datetime.date(2026, 6, 1)}, "brand": {"$in": {"acme", "bolt"}}}
    for options in (
        {"filter": recent, "fields": ["added", "tags", "price"], "explain": True, "exclude": {"s1"}},
        {"candidates": np.array(["s4", "s5", "none"]), "k": np.int64(1)},
        {"like": "s9", "rank": False},
    ):
        found = client.recommend({"user": np.int64(7)}, **options)
        assert msgspec.structs.replace(found, request_id=None) == library.recommend(USER, **options)
    found = client.recommend(USER, explain=True)
    ranked = fresh(server, "ranker").predict(found.explain.inputs, found.explain.context, top=3)
    assert ranked.predictions.tolist() == found.scores[:3] and ranked.indices.tolist() == [0, 1, 2]
    assert client.item("s3") == library.item("s3") and client.describe() == library.describe()

    users = pd.DataFrame({"user": [7, 99, 3], "seen": [f"{found.ids[0]}|gone", "", ""]})
    users.to_csv("users.csv", index=False)
    flags = ["--top", "4", "--keep", "user", "--exclude", "seen", "--rejects", "bad.csv", "--filter"]
    run = command("score", path, "users.csv", "best.parquet", *flags, '{"price": {"$gt": 5}}')
    best = pd.read_parquet("best.parquet")
    assert list(best) == ["user", "rank", "item", "score"] and "1 key not in the table, such as 'gone'" in run.err
    assert pd.read_csv("bad.csv").line.tolist() == [3] and best["rank"].tolist() == [1, 2, 3, 4] * 2
    for user, seen in ((7, found.ids[:1]), (3, [])):
        expected = library.recommend({"user": user}, 4, filter={"price": {"$gt": 5}}, exclude=seen)
        assert best[best.user == str(user)][["item", "score"]].to_dict("list") == {
            "item": expected.ids,
            "score": expected.scores,
        }


def test_predict_gives_only_the_top_rows(server):
    body = {"context": USER, "inputs": {"tags": [[1], [2], [1], [3]], "price": [1, 2, 1, 3]}}
    scores = server.http.post("/v1/models/ranker:predict", json=body).json()["outputs"]
    order = sorted(range(4), key=lambda row: -scores[row])
    for top in (3, 9):
        reply = server.http.post("/v1/models/ranker:predict", json=body | {"top": top}).json()
        assert (reply["indices"], reply["outputs"]) == (order[:top], [scores[row] for row in order[:top]])
    refused = server.http.post("/v1/models/ranker:predict", json=body | {"top": 1, "outputs": ["item"]})
    assert "not one number" in refused.json()["error"]


@pytest.mark.parametrize(
    ("route", "body", "status", "text"),
    [
        (":recommend", {"context": USER, "filter": {"cost": 1}}, 400, "unknown column 'cost'"),
        (":recommend", {"context": USER, "top": 3}, 400, "top"),
        (":recommend", {"context": USER, "k": 501}, 413, "--max-batch"),
        (":recommend", {"like": "none"}, 404, "no item 'none'"),
        (":update", {"items": [{"sku": "s1", "genre": 77}]}, 400, "the retriever cannot read item 's1'"),
        (":update", {"delete": ["s1"], "if_revision": 99}, 409, "revision"),
        (":update", b"\xff\xff\xff\xffnot Arrow", 400, "not a readable Arrow stream"),
        (":refresh", {"rank": 9}, 404, "no snapshot 9"),
        ("s:recommend", {}, 404, "unknown recommender 'shops'"),
    ],
)
def test_refusals(server, route, body, status, text):
    reply = server.http.post(SHOP + route, **{"content" if isinstance(body, bytes) else "json": body})
    assert reply.status_code == status and text in reply.json()["error"]


def test_a_models_methods_say_that_it_is_a_recommender(server):
    (client := fresh(server)).status()
    with pytest.raises(cpu_tbe.InvalidInput, match="weights go to a client of its model"):
        client.update(head={"item.0.bias": W["item.0.bias"]})
    for call in (lambda c: c.add_items("items", [1], {}), lambda c: c.update(head={"item.0.bias": [1.0]})):
        with pytest.raises(cpu_tbe.Error, match="'shop' is a recommender"):
            call(fresh(server))


def test_the_docs_examples_work_and_metrics_count_them(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for verb in ("recommend", "check"):
        body = paths[f"/v1/recommenders/{{name}}:{verb}"]["post"]["requestBody"]["content"]["application/json"]
        assert server.http.post(f"{SHOP}:{verb}", json=body["examples"]["shop"]["value"]).status_code == 200
    metrics = server.http.get("/metrics").text
    assert 'cpu_tbe_items{model="shop"} 300' in metrics and 'cpu_tbe_stale_vectors{model="shop"} 0' in metrics
    assert 'cpu_tbe_request_stage_seconds_count{model="shop",route="recommend",stage="search"}' in metrics


def test_changes_reach_every_worker(path, server, command):  # noqa: F811
    def everywhere(frame, w=W):
        for _ in range(6):
            with fresh(server) as reader:
                assert_same(reader.recommend(USER), recommended(w, frame, 7, 10))

    client, more = fresh(server), shop.items(20_000, seed=5, first=300)
    assert client.update(more, delete=["s0"])["inserted"] == 20_000  # which needs new memory
    everywhere(frame := pd.concat([ITEMS[1:], more]))
    odd = shop.items(3).assign(sku=["a/b c?", "..", "é%2F"])
    assert client.update(odd.to_dict("records"), producer="feed", sequence=1)["revision"] == 2
    assert client.update(odd.to_dict("records"), producer="feed", sequence=1)["duplicate"]
    assert [client.item(key)["sku"] for key in odd.sku] == odd.sku.tolist()
    assert server.http.post(f"{SHOP}:update", json={"delete": odd.sku.tolist()}).json()["deleted"] == 3
    with pytest.raises(cpu_tbe.UnknownItem):
        client.item("..")

    fresh(server, "towers").update(head={"item.0.weight": NEW["item.0.weight"]})
    wait_for(lambda: not client.status()["stale_vectors"])
    assert_same(client.recommend(USER), recommended(W | {"item.0.weight": NEW["item.0.weight"]}, frame, 7, 10, W))
    shop.towers(NEW).save(path.parent / "towers" / "2")
    shop.ranker(NEW).save(path.parent / "ranker" / "2")
    assert {part: done["snapshot"] for part, done in fresh(server).refresh().items()} == {"retrieve": 2, "rank": 2}
    everywhere(frame, NEW)

    push = ["push", "--recommender", "shop", "--url", server.url]
    pd.DataFrame({"sku": ["s1", "s2"], "price": [1, None], "tags": ["3|4", "5"]}).to_csv("prices.csv", index=False)
    assert "0 items added, 2 updated" in command(*push, "prices.csv").out
    assert [client.item(key)[name] for key in ("s1", "s2") for name in ("price", "tags")] == [1, [3, 4], None, [5]]
    (frame := shop.items(50, seed=6).assign(colour="red")).to_parquet(path.parent / "items.parquet")
    assert client.status()["file_changed"]
    assert "50 items, in place of 20,299" in command(*push, path.parent / "items.parquet", "--replace").out
    assert not client.status()["file_changed"] and client.item("s1")["colour"] == "red"
    everywhere(frame, NEW)
    assert len(pd.read_parquet(client.export()["path"])) == 50


def test_two_recommenders_share_a_model_that_both_retrieves_and_ranks(tmp_path):
    """The second has a file that needs flags, which a push of that file must use too."""
    path, frame = shop.write(tmp_path), ITEMS[["sku", "genre", "brand", "year"]].assign(stock=-1)
    flags = '[catalogue.reading]\nseparator = "tab"\nmissing = ["-1"]\nskip_lines = 1\n[retrieve]'
    config = shop.CONFIG.replace("items.parquet", "items.txt").replace('"ranker"', '"towers"')
    (other := tmp_path / "other.toml").write_text(config.replace("[retrieve]", flags))
    (file := tmp_path / "items.txt").write_text(
        "sku\tgenre\tbrand\tyear\tstock\n" + frame.to_csv(sep="\t", index=False)
    )
    with serving(path, other, env={"CPU_TBE_READ_TOKEN": "r", "CPU_TBE_WRITE_TOKEN": "w"}) as server:
        first, second = fresh(server, token="w"), fresh(server, "other", token="w")
        assert server.http.get(f"{SHOP}/items/s1").status_code == 401
        with pytest.raises(cpu_tbe.client.errors.ServerError, match="token"):
            fresh(server, token="r").update(delete=["s1"])
        assert second.push_items(file, replace=True)["inserted"] == 300 and second.item("s1")["stock"] is None
        shop.towers(NEW).save(tmp_path / "towers" / "2")
        second.refresh()
        fresh(server, "towers", token="w").update({"genres": (np.arange(30), W["genres"])})
        wait_for(lambda: not first.describe().stale_vectors and not second.describe().stale_vectors)
        now = NEW | {"genres": W["genres"]}
        assert_same(first.recommend(USER), recommended(now, ITEMS, 7, 10, W))
        assert_same(second.recommend(USER), shop.retrieved(now, frame, 7, 10))


@pytest.mark.slow
def test_kills_during_updates_recomputation_and_refreshes(tmp_path):
    """Update n sets every price of one block to n, adds an item and deletes another."""
    frame, rng = shop.items(20_000).assign(price=0.0), random.Random(0)
    path, sent, answered = shop.write(tmp_path, frame), [0], [0]
    shop.towers(NEW).save(tmp_path / "spare" / "towers")
    shop.ranker(NEW).save(tmp_path / "spare" / "ranker")

    def write_items(client):
        for n in itertools.count(answered[0] + 1):
            items = [{"sku": f"s{at}", "price": n, "genre": n % 30} for at in range(50)]
            items.append(frame.iloc[99].to_dict() | {"sku": f"new{n}"})
            sent[0] = n
            client.update(items, delete=[f"new{n - 1}"], producer="feed", sequence=n)
            answered[0] = n

    def write_weights(client):
        while True:
            client.update({"genres": (np.arange(30), rng.choice([W, NEW])["genres"])})
            time.sleep(rng.random() / 10)

    def refresh(client):
        while True:
            client.refresh(retrieve=(number := rng.choice([1, 2])), rank=number, discard_updates=True)
            time.sleep(rng.random() / 5)

    def until_killed(work, name):
        with contextlib.suppress(Unreachable, OutcomeUnknown), Client(server.url, name, retries=0) as client:
            work(client)

    with serving(path, "--log-bytes", 65536) as server:
        for name in ("towers", "ranker"):
            (tmp_path / "spare" / name).rename(tmp_path / name / "2")
        for _ in range(6):
            jobs = (write_items, "shop"), (write_weights, "towers"), (refresh, "shop")
            threads = [threading.Thread(target=until_killed, args=job) for job in jobs]
            for thread in threads:
                thread.start()
            wait_for(lambda before=answered[0]: answered[0] > before)
            time.sleep(rng.uniform(0.1, 1.5))
            server.kill()
            for thread in threads:
                thread.join()
            client = Client(server.start().url, "shop")
            wait_for(lambda client=client: not client.status()["stale_vectors"])
            kept = pd.read_parquet(client.export()["path"])
            (n,) = set(kept.set_index("sku").price[[f"s{at}" for at in range(50)]])
            assert answered[0] <= n <= sent[0] and set(kept.sku) == {*frame.sku, f"new{n:.0f}"}
            found = client.recommend(USER)
            assert found.snapshots["retrieve"] == found.snapshots["rank"]
            w = [W, NEW][found.snapshots["rank"] - 1]
            genres = Client(server.url, "towers").lookup({"genre": list(range(30))}).embeddings["genre"]
            expected = shop.retrieved(w | {"genres": genres}, kept, 7, 200)
            np.testing.assert_allclose(client.recommend(USER, 200, rank=False).scores, expected.score, atol=1e-3)


@pytest.mark.slow
def test_a_stream_carries_items_to_replicas(tmp_path):
    path, more = shop.write(tmp_path), shop.items(5, seed=7, first=300)
    with broker(tmp_path, free_port()) as url, serving(path, "--follow", url) as first:
        publisher = fresh(first, stream=url)
        with pytest.raises(cpu_tbe.Error, match="follows a stream"):
            fresh(first).update(delete=["s0"])
        assert publisher.update(more, delete=["s0"], producer="feed", sequence=1)["position"] == 1
        assert publisher.update([{"sku": "s300", "price": 0.25}])["position"] == 2
        assert publisher.update(more, delete=["s0"], producer="feed", sequence=1)["duplicate"]
        with pytest.raises(cpu_tbe.BadId, match="cannot read item 's1'"):
            publisher.update([{"sku": "s1", "genre": 77}])
        path.with_name("later.toml").write_text(shop.CONFIG.replace("items.parquet", publisher.export()["path"]))
        publisher.update(delete=["s1"])
        frame = pd.concat([ITEMS[2:], more.assign(price=[0.25, *more.price[1:]])])
        flags = "--name", "shop", "--follow", url, "--state-dir", tmp_path / "other", "--workers", 2
        with serving(path.with_name("later.toml"), *flags) as second:
            first.kill()
            for client in map(fresh, (first.start(), second)):
                wait_for(lambda client=client: (x := client.recommend(USER)).position == 3 and not x.stale)
                assert_same(client.recommend(USER, 400), recommended(W, frame, 7, 400))
            assert client.describe().revision == 1  # it read only the entry after its export
