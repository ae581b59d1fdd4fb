"""`Recommender` against pandas and float64 NumPy."""

import datetime
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe import InvalidInput, Recommender
from cpu_tbe.catalogue.changes import ItemChange
from tests.recommender import shop
from tests.recommender.shop import assert_same, ranked, recommended, retrieved, wait_for

W, ITEMS, USER = shop.weights(1), shop.items(), {"user": 7}


@pytest.fixture
def store(tmp_path):
    return Recommender.load(shop.write(tmp_path), threads=1)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return Recommender.load(shop.write(tmp_path_factory.mktemp("shop")), threads=1)


def test_filters_and_exclusions_come_before_selection(unchanged):
    assert_same(unchanged.recommend(USER), recommended(W, ITEMS, 7, 10))
    cheap = ITEMS[ITEMS.in_stock & (ITEMS.price < 6)]
    seen = cheap.sku[:4].tolist()
    found = unchanged.recommend(
        USER | {"seen": [*seen[:2], None, pd.NA, np.nan, " ", "gone"]},
        k=100,
        filter={"in_stock": True, "price": {"$lt": 6}},
        exclude=seen[2:],
        exclude_columns=["seen"],
        fields=["price", "tags", "added"],
    )
    assert_same(found, expected := recommended(W, cheap[4:], 7, 100))
    assert 10 < len(found.ids) < 100
    assert found.fields["price"] == expected.price.tolist() and found.fields["tags"] == expected.tags.tolist()
    assert found.fields["added"] == expected.added.dt.strftime("%Y-%m-%dT%H:%M:%SZ").tolist()
    assert (found.revisions, found.stale_vectors) == ({"catalogue": 0, "retrieve": 0, "rank": 0}, 0)
    assert unchanged.recommend(USER, filter={"price": {"$lt": 0}}, fields=["brand"]).fields == {"brand": []}


def test_retrieval_alone_candidates_and_similar_items(unchanged):
    assert_same(unchanged.recommend(USER, k=5, rank=False), retrieved(W, ITEMS, 7, 5))
    some = ITEMS[20:90]
    given = [*some.sku, "nope", "s20"]
    found = unchanged.recommend(USER, candidates=given, filter={"in_stock": True}, exclude=["s21"], k=70)
    assert_same(found, ranked(W, some[some.in_stock & (some.sku != "s21")], 7, 70))
    assert found.unknown == ["nope"]
    assert_same(unchanged.recommend(USER, candidates=given, rank=False), retrieved(W, some, 7, 10))
    vectors = shop.vectors(W, ITEMS)
    alike = ITEMS.assign(score=vectors @ vectors[3]).drop(3)
    assert_same(unchanged.recommend(like="s3"), alike.nlargest(10, "score"))
    unseen = unchanged.recommend({"seen": ["s4"]}, 300, like="s3", exclude_columns=["seen"])
    assert_same(unseen, alike.drop(4).nlargest(300, "score"))
    assert_same(unchanged.recommend(USER, like="s3"), ranked(W, alike.nlargest(40, "score"), 7, 10))


def test_an_explanation_scores_the_same_in_the_ranker(unchanged):
    found = unchanged.recommend(USER, explain=True)
    assert unchanged.ranker.predict(found.explain.inputs, found.explain.context).tolist() == found.scores
    by_key = retrieved(W, ITEMS, 7, 40).set_index("sku").score
    np.testing.assert_allclose(found.explain.retrieval_scores, by_key[found.ids], atol=1e-3)


@pytest.mark.parametrize("part", ["retrieve", "rank"])
def test_either_model_may_be_left_out(tmp_path, part):
    sections = {
        "retrieve": '[retrieve]\nmodel = "towers"\nmetric = "cosine"\nformat = "fp32"',
        "rank": '[rank]\nmodel = "ranker"',
    }
    store = Recommender.load(shop.write(tmp_path, config=shop.CONFIG.partition("[retrieve]")[0] + sections[part]))
    kept = ITEMS[ITEMS.in_stock][1:]
    expected = ranked(W, kept, 7, 10)
    if part == "retrieve":
        query, every = W["query.0.weight"] @ W["users"][7] + W["query.0.bias"], retrieved(W, kept, 7, 300)
        cosines = every.score / np.linalg.norm(shop.vectors(W, every), axis=1) / np.linalg.norm(query)
        expected = every.assign(score=cosines).nlargest(10, "score")
    assert_same(store.recommend(USER, filter={"in_stock": True}, exclude=ITEMS[ITEMS.in_stock].sku[:1]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": {"usr": 7}}, "unknown column 'usr'; did you mean 'user'"),
        ({"context": {}}, "column 'user' is absent"),
        ({"context": {"user": 99}}, "context column 'user'.* outside"),
        ({"k": 0}, "k"),
        ({"fields": ["cost"]}, "unknown column 'cost'"),
        ({"fields": "price"}, "fields must be a list"),
        ({"exclude_columns": ["seen"]}, "exclude_columns: 'seen'"),
        ({"exclude": "s1"}, "exclude must be a list"),
        ({"like": "nope"}, "no item 'nope'"),
        ({"context": USER | {"seen": "s1|s2"}, "exclude_columns": ["seen"]}, "is no key, but its parts are"),
        ({"context": USER | {"seen": '["s1", "s2"]'}, "exclude_columns": ["seen"]}, "is no key, but its parts are"),
    ],
)
def test_a_bad_request_is_refused_by_name(unchanged, options, message):
    with pytest.raises(InvalidInput, match=message):
        unchanged.recommend(**{"context": USER} | options)


def test_partial_updates_additions_and_deletions(store):
    frame, new = ITEMS.copy(), shop.items(5, seed=2, first=1000)
    frame.loc[1, "genre"], frame.loc[2, "price"], frame.loc[3, "price"] = 9, 0.5, np.nan
    changes = [{"sku": "s1", "genre": 8}, {"sku": "s2", "price": 0.5}, {"sku": "s3", "price": None}]
    done = store.update([*changes, {"sku": "s1", "genre": 9}, *new.to_dict("records")], delete=["s4", "s5", "gone"])
    assert (done.revision, done.inserted, done.updated, done.deleted) == (1, 5, 3, 2)
    frame = pd.concat([frame.drop([4, 5]), new])
    assert_same(store.recommend(USER, k=400), recommended(W, frame, 7, 400))
    assert store.item("s2") == ITEMS.iloc[2].to_dict() | {"price": 0.5, "added": f"{ITEMS.added[2]:%Y-%m-%dT%H:%M:%SZ}"}
    store.update([{"sku": "s4", "genre": 1, "brand": "acme", "year": 0, "tags": []}])
    assert [name for name, value in store.item("s4").items() if value is None] == ["price", "in_stock", "added"]
    with pytest.raises(cpu_tbe.UnknownItem):
        store.item("s5")


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"sku": "s1", "genre": 30}, "the retriever cannot read item 's1', column 'genre': id 30"),
        ({"sku": "s1", "tags": [50]}, "the ranker cannot read item 's1', column 'tags'"),
        ({"sku": "new", "price": 3}, "cannot read item 'new', column 'year'.*null"),
        ({"sku": "s1", "prize": 3}, "unknown column 'prize'; did you mean 'price'"),
        ({"sku": "s1", "price": "3"}, "column 'price' holds float64"),
        ({"sku": "s1", "price": float("inf")}, "finite"),
        ({"sku": "s1", "in_stock": 1}, "column 'in_stock' needs values of one type"),
        ({"sku": "s1", "tags": 3}, "holds list of int64"),
        ({"sku": "s1", "added": "yesterday"}, "column 'added' holds time"),
        ({"sku": "s9"}, "both written and deleted"),
        ({"price": 3}, "item 1 must be an object with an integer or a text under 'sku'"),
    ],
)
def test_a_bad_item_changes_nothing(unchanged, item, message):
    before = unchanged.item("s0")
    with pytest.raises(InvalidInput, match=message):
        unchanged.update([{"sku": "s0", "in_stock": not before["in_stock"]}, item], delete=["s9"])
    assert unchanged.item("s0") == before and unchanged.describe().items == 300 and not unchanged.describe().revision


DAY, NOON = datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 2, 12)
GAPS = {"sku": ["s1", "s2", "s3"], "note": ["a", np.nan, pd.NA], "in_stock": [True, np.nan, np.False_]}
GAPS["added"] = [DAY, NOON, pd.NaT]
IN_POLARS = pl.DataFrame(GAPS | {"note": ["a", None, None], "in_stock": [True, None, False], "added": [None] * 3})


@pytest.mark.parametrize(
    "items",
    [
        GAPS,
        pd.DataFrame(GAPS, dtype=object).to_dict("records"),
        pd.DataFrame(GAPS, dtype=object).set_index("note"),
        IN_POLARS.cast({pl.String: pl.Categorical}).with_columns(
            added=pl.Series(["2026-01-01", NOON.isoformat(), None])
        ),
    ],
    ids=["columns", "records", "pandas", "polars"],
)
def test_every_kind_of_frame_gives_the_same_items(tmp_path, items):
    store = Recommender.load(shop.write(tmp_path, ITEMS[:9].assign(note="old")), threads=1)
    sent = ItemChange.of("sku", items, frozenset(["s0"])).to_bytes("sku")  # as a client does
    assert ItemChange.from_bytes("sku", sent).columns["note"].to_pylist() == ["a", None, None]
    store.update(items)
    assert [[store.item(key)[name] for key in GAPS["sku"]] for name in ("note", "in_stock", "added")] == [
        ["a", None, None],
        [True, None, False],
        ["2026-01-01T00:00:00Z", "2026-01-02T12:00:00Z", None],
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"brand": "ab"}, "column 'brand' needs a list"),
        ({"genre": {0: 5, 1: 6}}, "column 'genre' needs a list"),
        ({"price": [1.5, True]}, "both booleans and numbers"),
        ({"tags": [[1.0, True], []]}, "both booleans and numbers"),
        ({"added": [NOON, 5]}, "both numbers and times"),
        ({"genre": pd.Series([2**60 + 1, None])}, "may be a rounded one"),
    ],
)
def test_no_value_is_bent_to_fit_its_neighbours(unchanged, columns, message):
    with pytest.raises(InvalidInput, match=message):
        unchanged.update({"sku": ["s1", "s2"]} | columns)


def test_a_catalogue_may_start_empty(tmp_path):
    (tmp_path / "items.csv").write_text(",".join(ITEMS.columns) + "\n")
    path = shop.write(tmp_path, ITEMS[:0])
    for file in ("items.parquet", "items.csv"):
        path.write_text(shop.CONFIG.replace("items.parquet", file))
        store = Recommender.load(path, threads=1)
        assert store.recommend(USER, exclude=["s1"]).ids == []
        store.update(ITEMS)
        assert_same(store.recommend(USER), recommended(W, ITEMS, 7, 10))


def test_an_item_without_a_finite_score_is_named_and_the_others_are_ranked(store):
    worst = int(np.abs(W["item.0.weight"][:4, 4] @ W["r_users"].T).argmax())
    store.update([{"sku": "s1", "price": 3.4e38}])
    assert_same(found := store.recommend({"user": worst}, 300), ranked(W, ITEMS.drop(1), worst, 300))
    assert found.unreadable == ["s1"]
    with pytest.raises(InvalidInput, match="item 's1' is not finite"):
        store.recommend({"user": worst}, candidates=["s1"])


def test_it_grows_and_widens_its_columns_beside_readers(tmp_path):
    frame = ITEMS.assign(stock=np.int32(1), note=None, title="short")
    store, stop, seen = Recommender.load(shop.write(tmp_path, frame), threads=1), threading.Event(), set()

    def read():
        while not stop.is_set():
            found = store.recommend(USER, k=3, filter={"stock": {"$gt": 0}}, fields=["stock"])
            seen.add((len(found.ids), len(set(found.fields["stock"]))))

    (reader := threading.Thread(target=read)).start()
    try:
        more = shop.items(40_000, seed=3, first=300).assign(stock=1, title=[f"{n:080}" for n in range(40_000)])
        for at in range(0, len(more), 10_000):
            store.update(more[at : at + 10_000])
        frame = pd.concat([frame, more])
        for value, kind in ((2**40, "int64"), (0.5, "float64")):
            store.update({"sku": frame.sku, "stock": [value] * len(frame)})
            assert store.describe().columns["stock"] == kind
    finally:
        stop.set()
        reader.join()
    assert seen == {(3, 1)}
    store.update([{"sku": "s1", "note": ["a", None]}])
    assert_same(store.recommend(USER), recommended(W, frame, 7, 10))
    store.export(tmp_path / "out.parquet")
    exported = pq.read_table(tmp_path / "out.parquet")
    assert exported["note"][:3].to_pylist() == [None, ["a", None], None]
    for name in ("sku", "title", "tags", "price", "added"):
        assert exported[name].to_pylist() == pa.array(frame[name], from_pandas=True).to_pylist()


def test_vectors_follow_their_model(store):
    w, model = shop.weights(2), store.retriever
    now, brands = dict(W), shop.BRANDS

    def settles():
        wait_for(lambda: not store.recommend(USER).stale_vectors)
        assert_same(store.recommend(USER, k=300, rank=False), retrieved(now, ITEMS, 7, 300, brands))

    with store._editor.writes.exclusive():  # which holds the pass back
        model.update({"users": ([7], w["users"][:1])})
        assert store.recommend(USER).stale_vectors == 0
        model.update({"genres": ([3], w["genres"][:1])})
        assert store.recommend(USER).stale_vectors == store.describe().stale_vectors == 300
    now["users"], now["genres"] = W["users"].copy(), W["genres"].copy()
    now["users"][7], now["genres"][3] = w["users"][0], w["genres"][0]
    settles()
    model.update(head={"item.0.weight": w["item.0.weight"]})
    now["item.0.weight"] = w["item.0.weight"]
    settles()
    model.update({"brands": {"keys": ["flux"], "rows": w["brands"][:1]}})  # which some items had all along
    now["brands"], brands = np.vstack([W["brands"], w["brands"][:1]]), [*brands, "flux"]
    settles()
    model.update({"brands": {"delete": ["acme"]}})
    now["brands"], brands = now["brands"][1:], brands[1:]
    settles()


def test_only_the_items_that_read_a_changed_row_are_computed(store, monkeypatch):
    tower, computed = store.retriever.item_tower("item"), []
    monkeypatch.setattr(tower, "compute", lambda batch, real=tower.compute: computed.append(batch.size) or real(batch))
    store.retriever.update({"genres": ([3], np.ones((1, 4))), "brands": {"keys": ["bolt"], "rows": np.ones((1, 4))}})
    wait_for(lambda: not store.describe().stale_vectors)
    assert sum(computed) == ((ITEMS.genre == 3) | (ITEMS.brand == "bolt")).sum()


def test_no_vector_waits_more_than_two_passes_of_continuous_updates(tmp_path):
    frame = shop.items(5000)
    store = Recommender.load(shop.write(tmp_path, frame), threads=1)
    editor, bias = store._editor, np.zeros(6, "f4")
    with editor.writes.exclusive():  # the test takes the steps, with an update before each
        backlog, first_updates = editor.backlog, []
        for number in range(1, 60):
            store.retriever.update(head={"item.0.bias": bias + number})
            first_updates += [number] * (not backlog.in_pass)
            editor._step = 512
            editor._recompute_some(backlog)
            if len(first_updates) > 1:
                stored = editor.parts.vectors.rows[:5000].view("f4") - shop.vectors(W | {"item.0.bias": bias}, frame)
                assert stored.min() > first_updates[-2] - 0.01
    assert len(first_updates) > 3


def test_a_refresh_takes_both_models_or_neither(store, tmp_path):
    w = shop.weights(2)
    shop.towers(w).save(tmp_path / "towers" / "2")
    shop.ranker(w, tags=10).save(tmp_path / "ranker" / "2")
    with pytest.raises(InvalidInput, match="the ranker cannot read item"):
        store.refresh()
    assert_same(store.recommend(USER), recommended(W, ITEMS, 7, 10))
    shop.ranker(w).save(tmp_path / "ranker" / "3")
    store.update(delete=["s0"])
    assert store.refresh() == {"retrieve": 2, "rank": 3}
    assert_same(store.recommend(USER, k=400), recommended(w, ITEMS[1:], 7, 400))
    assert store.refresh(retrieve=1) == {"retrieve": 1, "rank": 3}
    assert_same(store.recommend(USER), recommended(W, ITEMS[1:], 7, 10, w))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('key = "sku"', 'key = "id"', "'id'"),
        ('key = "sku"', 'key = "genre"', "two items have the key"),
        ('key = "sku"', 'key = "sku"\ntypes = { prise = "text" }', "'prise'; did you mean 'price'"),
        ('key = "sku"', 'key = "sku"\ntypes = { sku = "time" }', "is the key"),
        ("count = 40", "cont = 40", "cont"),
        ("count = 40", 'item = "vector"', "unknown output 'vector'"),
        ("count = 40", 'query = "score"', "output 'score' has 1 values"),
        ("count = 40", 'item = "query"', "reads column 'user', which the catalogue lacks"),
        ('model = "ranker"', 'model = "ranker"\noutput = "item"', "not one float"),
        ('format = "fp32"', 'format = "fp31"', "fp31"),
    ],
)
def test_parts_that_do_not_fit_are_refused(tmp_path, old, new, message):
    with pytest.raises(cpu_tbe.Error, match=message):
        Recommender.load(shop.write(tmp_path, config=shop.CONFIG.replace(old, new)))
