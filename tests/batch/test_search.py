"""`cpu-tbe index`, the model that it writes, and `cpu-tbe score --search`."""

import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe import Model
from cpu_tbe.graph.definition import LOOKUP, Input
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from tests.backends.sharding.models import split
from tests.batch import two_towers
from tests.batch.scoring import records
from tests.batch.two_towers import FILMS, assert_best, best, csv_of
from tests.graph.graphs import TABLE, model_of

NAMED = FILMS | {"film": [f"f{n}" for n in range(59)] + ["=1+1"]}
INDEX = ["--output", "item", "--key", "film", "--table", "films"]
SEARCH = ["--search", "films", "--model-output", "query", "--keep", "user"]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    return two_towers.indexed(folder, folder / "1")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    return two_towers.indexed(folder, folder / "1", NAMED)


def is_stale(model):
    return model.describe().vectors["films"].stale


def test_a_users_columns_give_the_best_items(films):
    model, seen = Model.load(films), best(7, 2)[0]
    ids, scores = model.search("films", {"user": [3, 7]}, output="query", k=5, exclude=[[], seen])
    assert_best(ids[0], scores[0], 3, 5)
    assert_best(ids[1], scores[1], 7, 5, seen)
    vectors = model.predict_all({"user": [3]}, outputs=["query"])["query"]
    assert (model.search("films", vectors=vectors, k=5).scores == scores[0]).all()
    assert model.search("films", {"user": []}, output="query", k=5).ids.shape == (0, 5)
    pair = {"user": [3], "genre": [4], "year": [1.5]}
    assert model.predict(pair) == two_towers.model().predict(pair)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": None}, r"such as \['query', 'item'\]"),
        ({"output": "score"}, "'score' has 1 values, but table 'films' has dim 6"),
        ({"output": "user"}, "unknown output"),
        ({"vectors": np.ones((1, 6))}, "either `vectors`"),
        ({"table": "film"}, "unknown table"),
    ],
)
def test_a_models_refusals(films, options, message):
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        Model.load(films).search(**{"table": "films", "columns": {"user": [1]}, "output": "query"} | options)


def test_an_item_is_added_from_its_columns(films):
    model, new = Model.load(films), {"film": [5], "genre": [2], "year": [-40.0]}
    assert model.add_items("films", new["film"], {"genre": new["genre"], "year": new["year"]}) == 1
    ids, scores = model.search("films", {"user": [3]}, output="query", k=61)
    assert_best(ids[0], scores[0], 3, 61, films={name: FILMS[name] + new[name] for name in FILMS})
    assert not is_stale(model)
    with pytest.raises(cpu_tbe.InvalidInput, match="'users' was not made by"):
        model.add_items("users", [1], {"user": [1]})


@pytest.mark.parametrize("update", [([1], [[0, 0, 0, 1]]), (np.array([1]), np.ones((1, 4), "f4"))])
def test_only_the_item_towers_tables_make_the_vectors_stale(films, tmp_path, update):
    model = Model.load(films)
    model.update({"users": update})
    model.save(tmp_path / "fresh")
    assert not is_stale(model) and not is_stale(Model.load(tmp_path / "fresh"))
    with pytest.raises(cpu_tbe.StaleVectors, match="rows of table 'genres', which the vectors of table 'films'"):
        model.update({"users": update, "genres": update})
    model.update({"genres": ([1], two_towers.GENRES[1:2])})
    assert model.revision == 2 and not is_stale(model)
    model.update({"genres": update}, allow_stale=True)
    model.save(tmp_path / "stale")
    sharded = split(tmp_path / "stale", tmp_path / "sharded", "row")
    assert all(
        map(is_stale, [model, pickle.loads(pickle.dumps(model)), *map(Model.load, [tmp_path / "stale", sharded])])
    )


def test_only_the_item_towers_weights_make_them_stale(films, tmp_path):
    model = Model.load(films)
    model.update(head={"query.0.bias": np.ones(6)})
    model.save(tmp_path / "fresh")
    assert not is_stale(model) and not is_stale(Model.load(tmp_path / "fresh"))
    with pytest.raises(cpu_tbe.StaleVectors, match="head weights behind output 'item'"):
        model.update(head={"item.0.bias": np.ones(6)})
    model.update(head=two_towers.HEAD)
    model.update(head={"item.0.bias": np.ones(6)}, allow_stale=True)
    model.save(tmp_path / "stale")
    assert is_stale(model) and is_stale(Model.load(tmp_path / "stale"))
    model.add_items("films", [5], {"genre": [2], "year": [1]})
    model.update(head={"item.0.bias": two_towers.HEAD["item.0.bias"]}, allow_stale=True)
    assert is_stale(model)  # item 5 is


def test_adding_every_item_again_makes_the_vectors_fresh(films, tmp_path):
    model, columns = Model.load(films), {"genre": FILMS["genre"], "year": FILMS["year"]}
    model.update(head={"item.0.bias": np.ones(6)}, allow_stale=True)
    model.add_items("films", FILMS["film"][1:], {name: column[1:] for name, column in columns.items()})
    assert is_stale(model)
    model.add_items("films", FILMS["film"], columns)
    model.save(tmp_path / "fresh")
    assert not is_stale(model) and not is_stale(Model.load(tmp_path / "fresh"))


def test_a_new_key_leaves_the_vectors_fresh(tmp_path):
    genres = cpu_tbe.Table.from_float("genres", two_towers.GENRES, "fp32", keys=range(30), capacity=31, evict="oldest")
    model = Model.load(two_towers.indexed(tmp_path, tmp_path / "1", towers=two_towers.model(genres)))
    model.update({"genres": {"keys": [77, 3], "rows": [[1] * 4, two_towers.GENRES[3]], "delete": [99]}})
    for update in ({"keys": [3], "rows": [[1] * 4]}, {"delete": [3]}, {"keys": [78], "rows": two_towers.GENRES[:1]}):
        with pytest.raises(cpu_tbe.StaleVectors):
            model.update({"genres": update})
    assert not is_stale(model) and model.tbe.tables["genres"].keys() == [*range(30), 77]


def test_a_new_key_makes_them_stale_if_an_item_could_have_been_computed_without_it(tmp_path):
    genres = cpu_tbe.Table.from_float("genres", two_towers.GENRES[:29], "fp32", keys=range(29), capacity=40)
    definition = (model := two_towers.model(genres)).definition
    features = definition.inputs.features | {"genre": FeatureConfig(table="genres", ids="key", unknown="skip")}
    inputs = InputConfig(features=features, dense=definition.inputs.dense)
    lenient = Model(model.tbe.tables.values(), Definition(inputs, head=definition.head))
    model = Model.load(two_towers.indexed(tmp_path, tmp_path / "1", towers=lenient))
    model.update({"genres": {"keys": [29], "rows": two_towers.GENRES[29:]}})
    assert is_stale(model)
    model.add_items("films", FILMS["film"], {name: FILMS[name] for name in ("genre", "year")})
    assert not is_stale(model)
    assert_best(*(found[0] for found in model.search("films", {"user": [3]}, output="query", k=60)), 3, 60)


def test_a_negative_scale_is_not_indexed(tmp_path):
    with pytest.raises(cpu_tbe.InvalidInput, match="scale is negative"):
        two_towers.indexed(tmp_path, tmp_path / "1", towers=two_towers.model(scale=-1.0))


def test_indexing_again_makes_them_fresh(films, command, caplog):
    (model := Model.load(films)).update({"genres": ([2], np.ones((1, 4)))}, allow_stale=True)
    model.save("stale")
    assert "films: stale vectors of output item" in command("inspect", "stale").out
    Path("users.csv").write_text("user\n1\n")
    command("score", "stale", "users.csv", "-", *SEARCH)
    assert "'films' are stale" in caplog.text
    run = command("index", split(Path("stale"), Path("sharded"), "row"), films.parent / "films.csv", "new", *INDEX)
    assert "60 vectors of dim 6 in int8, under int64 keys, with room for 120" in run.out
    new = Model.load("new")
    assert not is_stale(new)
    expected = model.predict_all({"genre": FILMS["genre"], "year": FILMS["year"]}, outputs=["item"])["item"]
    np.testing.assert_allclose(new.tbe.tables["films"].to_float(), expected, atol=abs(expected).max() / 200)


def test_a_report_leaves_out_the_vectors(films, command):
    Path("in.csv").write_text("user,genre,year\n1,2,0.5\n")
    run = command("report", films, films.parent / "towers", "in.csv", "--json")
    assert list(json.loads(run.out)["tables"]) == ["users", "genres"]


def test_no_delta_leads_to_vectors_of_another_output(films, command):
    Path("users.csv").write_text(csv_of({"film": FILMS["film"], "user": [1] * 60}))
    command("index", films, "users.csv", "other", *INDEX, "--output", "query", "--format", "fp32")
    assert "hold different outputs" in command("diff", films, "other", "delta").err


def test_the_tower_and_the_scan_are_of_one_revision(films):
    """Each update flips the signs of both, so every score is the same in every revision."""
    model, stop = Model.load(films), threading.Event()
    bias = np.linalg.lstsq(two_towers.HEAD["query.0.weight"], two_towers.HEAD["query.0.bias"])[0]

    def flip(sign):
        user = {"users": ([0], [sign * 100 * np.ones(4) - bias])}
        model.update(user | {"films": {"keys": [1000], "rows": [sign * two_towers.HEAD["query.0.weight"].sum(1)]}})

    def write():
        while not stop.is_set():
            flip(1 if model.revision % 2 else -1)

    flip(-1)
    (writer := threading.Thread(target=write)).start()
    try:
        while model.revision < 200:
            assert model.search("films", {"user": [0]}, output="query", k=1, allow=[[1000]]).scores > 0
    finally:
        stop.set()
        writer.join()


def test_an_imported_model_needs_only_the_towers_columns(command):
    weight, rows = np.arange(8, dtype="f4").reshape(4, 2) - 3, {"table": "t", "shape": [4]}
    nodes = [(LOOKUP, "film", "row", rows), ("MatMul", "row w", "item"), ("Mul", "taste v", "query")]
    inputs = [Input("film", "int", "film"), Input("taste", "float", "taste", [2])]
    features = {"film": FeatureConfig(table="t", pooling="none", length=1)}
    features |= {"taste": FeatureConfig(ids="number", pooling="none", length=2)}
    model_of(nodes, inputs, features, {"w": weight, "v": np.ones(2, "f4")}, ("item", "query")).save("imported")
    pq.write_table(pa.table({"film": np.arange(10, 50)}), "films.parquet")
    assert command("index", "imported", "films.parquet", "1", *INDEX, "--format", "fp32").status == 0
    (record,) = (model := Model.load("1")).definition.vectors
    assert (record.tables, record.tensors) == (("t",), ("w",))
    ids, _ = model.search("films", {"taste": [[1, -2]]}, output="query", k=4)
    assert (ids[0] == 10 + np.argsort(-(TABLE[10:] @ weight @ [1, -2]))[:4]).all()


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        (["7", "-1"], [], [7, -1]),
        (["7", "007"], [], ["7", "007"]),
        (["7", str(2**63)], [], ["7", str(2**63)]),
        (["7", "8"], ["--key-type", "text"], ["7", "8"]),
        (["7.0", "008"], ["--key-type", "int64"], [7, 8]),
    ],
)
def test_keys(films, command, keys, flags, expected):
    Path("in.csv").write_text(csv_of({"film": keys, "genre": [1, 2], "year": [0, 0]}).replace(",", ";"))
    command("index", films, "in.csv", "out", *INDEX, *flags, "--separator", ";", "--capacity", 2)
    assert Model.load("out").tbe.tables["films"].keys() == expected


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("7,1,0\n7,2,0", [], "2 rows have 7 in column 'film'"),
        ("7,1,0\n,2,0", [], "line 3, column 'film': an item needs a key"),
        ("7,1,0\n8,99,0", [], "line 3, column 'genre'"),
        ("7.0,1,0", [], "--key-type"),
        ("", [], "has no rows"),
        ("7,1,0\n8,2,0", ["--capacity", 1], "capacity"),
        ("7,1,0", ["--table", "users"], "already has a table 'users'"),
        ("7,1,0", ["--output", "score"], "is one number"),
        ("7,1,0", ["--output", "query"], "lacks column 'user'"),
        ("7,1,0", ["--key", "id"], "lacks column 'id'"),
    ],
)
def test_a_bad_catalogue_writes_nothing(films, command, rows, flags, message):
    Path("in.csv").write_text(f"film,genre,year\n{rows}\n")
    run = command("index", films, "in.csv", "out", *INDEX, *flags)
    assert run.status == 1 and message in run.err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def assert_recommended(rows, excluded, k, films=FILMS):
    for user, seen in excluded.items():
        found = [row for row in rows if int(row["user"]) == user]
        assert [int(row["rank"]) for row in found] == list(range(1, len(found) + 1))
        ids = [type(films["film"][0])(row["item"]) for row in found]
        assert_best(ids, [float(row["score"]) for row in found], user, k, seen, films)


@pytest.mark.parametrize("source", ["csv", "lists.csv", "jsonl", "parquet"])
@pytest.mark.parametrize("text_keys", [False, True])
def test_bulk_recommendations_from_every_kind_of_file(films, named, score, source, text_keys):
    model, items = (named, NAMED) if text_keys else (films, FILMS)
    excluded = {3: best(3, 2, films=items)[0], 4: [], 5: items["film"][2:], 6: items["film"], 7: items["film"][:1]}
    users = [{"user": user, "seen": seen} for user, seen in excluded.items()]
    if source == "parquet":
        pq.write_table(pa.Table.from_pylist(users), "in")
    elif source == "jsonl":
        Path("in").write_text("\n".join(map(json.dumps, users)))
    else:
        cells = ["|".join(map(str, seen)) if source == "csv" else f'"{seen}"' for seen in excluded.values()]
        Path("in").write_text(csv_of({"user": list(excluded), "seen": cells}))
    flags = [*SEARCH, "--top", 4, "--exclude", "seen"]
    run = score(model, "in", "-", *flags)
    assert "Scored 5 rows" in run.err
    assert_recommended(records(run.out), excluded, 4, items)
    score(model, "in", "out.parquet", *flags)
    assert_recommended(pq.read_table("out.parquet").to_pylist(), excluded, 4, items)


def test_bad_rows_are_set_aside(films, named, score):
    Path("in.csv").write_text("user,seen\n1,1000.0\n99,\n2,x\n3,f1 f2\n4,\n")
    for model, items, bad, excluded in [
        (films, FILMS, "345", {1: [1000], 4: []}),
        (named, NAMED, "35", {2: [], 4: []}),
    ]:
        run = score(model, "in.csv", "-", *SEARCH, "--top", 60, "--exclude", "seen", "--rejects", "bad.csv")
        assert_recommended(records(run.out.replace("'=", "=")), excluded, 60, items)
        assert [row["line"] for row in records(Path("bad.csv").read_text())] == list(bad)
    assert "Put ' before 3 values" in run.err and run.out.count("'=1+1") == 3


def test_excluded_keys_that_the_table_lacks_are_refused_or_named(tmp_path, score):
    items = FILMS | {"film": [f"{n:04}" for n in range(50, 110)]}
    model = two_towers.indexed(tmp_path, tmp_path / "1", items)
    Path("in.csv").write_text("user,seen\n1,0052|gone\n2,52|107\n3,0107|0500\n")
    run = score(model, "in.csv", "-", *SEARCH, "--top", 60, "--exclude", "seen", "--rejects", "bad.csv")
    assert_recommended(records(run.out), {1: ["0052"], 3: ["0107"]}, 60, items)
    assert "--exclude has 2 keys not in the table, such as 'gone'." in run.err
    (bad,) = records(Path("bad.csv").read_text())
    assert bad["line"] == "3" and "'52' is no key of table 'films', but '0052' is" in bad["problem"]


@pytest.mark.parametrize("pruning", [None, cpu_tbe.Pruning.from_array([5, 4, 3, 2, 1, 0])])
@pytest.mark.parametrize(
    ("rule", "items"),
    [({"ids": "vocab", "unknown": 0}, [1, 2, 3]), ({"padding": 5, "missing": 1}, [0, 2, 3, 4])],
)
def test_rows_that_are_no_items_are_never_found(rule, items, pruning):
    table = cpu_tbe.Table.from_float("t", np.ones((6, 1)), "fp32", pruning=pruning)
    vocabularies = {"f": Vocabulary.of(["<unknown>", "a", "b", "c"])} if "ids" in rule else {}
    model = Model([table], Definition(InputConfig(features={"f": FeatureConfig(table="t", **rule)}), vocabularies))
    found = model.search("t", vectors=[[1], [1]], k=6, allow=[None, range(6)])
    assert found.ids.tolist() == [items + [-1] * (6 - len(items))] * 2


def test_a_file_with_no_good_row_gives_only_a_header(films, score):
    for content in ("user\n", "user\n99\n"):
        Path("in.csv").write_text(content)
        assert score(films, "in.csv", "-", *SEARCH, "--rejects", "bad.csv").out == "user,rank,item,score\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top", 3], "go with --search"),
        (["--search", "films"], "needs one --model-output"),
        (["--search", "film", "--model-output", "query"], "unknown table"),
        (["--search", "users", "--model-output", "query"], "has dim 4"),
        ([*SEARCH, "--top", 10_001], "--top must be"),
        ([*SEARCH, "--emit", "both"], "takes no --emit"),
        ([*SEARCH, "--exclude", "seen"], "lacks column 'seen'"),
        ([*SEARCH, "--ssd", "films=1MB"], "'films' is on SSD"),
    ],
)
def test_a_job_that_cannot_search_is_refused(films, score, flags, message):
    Path("in.csv").write_text("user\n1\n")
    run = score(films, "in.csv", "out.csv", *flags)
    assert run.status == 1 and message in run.err
