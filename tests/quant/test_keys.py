"""Keyed tables from a config, and `score` and `report` over them."""

import json

import numpy as np
import pytest

import cpu_tbe
from tests.quant.commands import (
    CONFIG,
    converted,
    dlrm_rows,
    dlrm_scores,
    dlrm_state,
    inputs_of,
    normal,
    refused,
    run,
    saved,
    write_csv,
)
from tests.quant.onnx_models import DIM, ROWS, Graph, exact, in_onnxruntime

TABLE = normal(4, 4)
VOCABULARY = '[features]\nfilm = { table = "t", vocabulary = ["<unk>", "a", "b"], unknown = 0 }\n'
FILM = '[features]\nfilm = { table = "t", ids = "key", first_row = 0 }\n[tables.t]\n'


@pytest.fixture
def table(tmp_path):
    return saved(tmp_path, {"t": TABLE})


def test_keys_capacity_and_evict(table):
    (table.parent / "films.txt").write_text("-1\n7\n")
    model = converted(table, "--format", "fp32", config=FILM + 'keys = "films.txt"\ncapacity = 5\nevict = "oldest"')
    np.testing.assert_array_equal(model.lookup({"film": [7, -1]})["film"], TABLE[[1, 0]])
    model.update({"t": {"keys": [1, 2, 3, 4], "rows": np.ones((4, 4))}})
    assert model.tbe.tables["t"].keys() == [4, 7, 1, 2, 3]
    assert "t: 2 keys; at 5 rows it evicts the oldest key" in run(
        "convert", table, table.parent / "1", "--config", table.parent / "model.toml"
    )
    for keys in ('keys = []\nkey_type = "text"', 'keys = "films.txt"\nkey_type = "text"'):
        assert converted(table, config=FILM + keys).tbe.tables["t"].key_type == "text"


@pytest.mark.parametrize(
    "config", [VOCABULARY + "[tables.t]\ncapacity = 4", VOCABULARY.replace("= 0", '= 0, ids = "key"')]
)
def test_one_line_turns_a_vocabulary_into_keys(table, config):
    before, after, columns = (
        converted(table, config=VOCABULARY),
        converted(table, config=config),
        {"film": [*"abc", "<unk>"]},
    )
    np.testing.assert_array_equal(after.lookup(columns)["film"], before.lookup(columns)["film"])
    after.update({"t": {"keys": ["c"], "rows": np.ones((1, 4))}})
    assert after.tbe.tables["t"].keys() == ["<unk>", *"abc"]
    with pytest.raises(cpu_tbe.BadId, match="cannot be deleted"):
        after.update({"t": {"delete": ["<unk>"]}})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FILM, "needs a `table` that has `keys`"),
        (FILM + "keys = []", "key_type must say"),
        (FILM + 'keys = ["a", "a"]', "holds 'a' twice"),
        (FILM + "keys = [1, 2, 3, 4, 5]", "has 5 entries, but table 't' has 4 rows"),
        (FILM + "keys = [1]\ncapacity = 3", "capacity, which counts its 4 rows, must be"),
        (FILM + 'keys = [1]\nevict = "lru"', "tables.t.evict"),
        (FILM + 'keys = ["a"]\nkey_type = "int64"', "must be integers"),
        (FILM + 'keys = ["7", "07"]\nkey_type = "int64"', "have one key, 7"),
        (FILM + f'keys = ["{"a" * 1025}"]', "a key has 1 to 1,024"),
        (FILM.replace('"key"', '"hash"') + "keys = [1]", 'features.film needs ids = "key"'),
        ("[tables.t]\ncapacity = 9", 'features.t needs ids = "key"'),
        (VOCABULARY + "[tables.t]\nkeys = [1]", "give only one"),
        (
            VOCABULARY + 'seen = { table = "t", vocabulary = ["a"], first_row = 0 }\n[tables.t]\ncapacity = 9',
            "can have one set of keys",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_settings_are_refused_by_name(table, config, message):
    assert message in " ".join(refused(table, config=config).split())


def test_a_keyed_model_is_fitted_verified_reported_and_scored(tmp_path):
    state, rows = dlrm_state(), dlrm_rows(40)
    checkpoint, expected = saved(tmp_path, state), dlrm_scores(state, rows)
    data = write_csv(tmp_path / "rows.csv", rows | {"item": [f"i{item}" for item in rows["item"]]})
    np.save(tmp_path / "scores.npy", expected)
    (tmp_path / "model.toml").write_text(
        f"{CONFIG}[tables.items]\nkeys = {[f'i{n}' for n in range(400)]}\ncapacity = 900"
    )
    flags = "--budget", "1MB", "--sample", data, "--verify", data, "--expect", tmp_path / "scores.npy"
    run("convert", checkpoint, tmp_path / "1", "--config", tmp_path / "model.toml", *flags)
    assert json.loads(run("report", tmp_path / "1", checkpoint, data, "--json"))["drift"]["max"] == 0
    assert json.loads(run("inspect", tmp_path / "1", "--json"))["interface"]["columns"]["item"]["type"] == "text"
    write_csv(data, inputs_of(rows) | {"item": ["i400", *(f"i{item}" for item in rows["item"][1:])]})
    run("score", tmp_path / "1", data, tmp_path / "out.csv", "--rejects", tmp_path / "bad.csv")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.csv", skiprows=1), expected[1:], atol=1e-6)
    assert "key 'i400' is not in table 'items'" in (tmp_path / "bad.csv").read_text()


def test_an_imported_model_shares_keys_between_the_tables_that_one_id_reads(tmp_path):
    g = Graph()
    item, seen = g.input("item"), g.input("seen", 3)
    deep, wide = g.table("deep"), g.table("wide", dim=1)
    mask = g.Unsqueeze(g.Cast(g.Not(g.Equal(seen, 0)), to=1), [2])
    history = g.ReduceMax(g.Mul(g.Gather(deep, seen), mask), [1], keepdims=0)
    path = g.save(tmp_path, score=g.Add(g.layer(g.Mul(g.Gather(deep, item), history), DIM, 1), g.Gather(wide, item)))
    config = f"""[features]
item = {{ ids = "key" }}
seen = {{ ids = "key", padding = 0, pad = "left" }}
[tables.deep]
keys = {[f"i{n}" for n in range(ROWS)]}
capacity = 100
"""
    model = exact(path, config)
    expected = in_onnxruntime(path, {"item": np.array([5]), "seen": np.array([[0, 7, 9]])})["score"][0]
    np.testing.assert_allclose(model.predict({"item": ["i5"], "seen": [["i7", "i9"]]}), expected, atol=1e-6)
    twins = {name: {"keys": ["x", "y"], "rows": table.to_float()[[5, 9]]} for name, table in model.tbe.tables.items()}
    model.update(twins)
    np.testing.assert_allclose(model.predict({"item": ["x"], "seen": [["i7", "y"]]}), expected, atol=1e-6)
    assert "computes 'equal' of that id and 0" in " ".join(
        refused(path, config=config.replace(', padding = 0, pad = "left"', "")).split()
    )


def test_score_reads_text_keys_as_it_reads_a_vocabulary(table):
    words = '["?", "12", "7.0", "7", "[CLS]"]'
    checkpoint, data = saved(table.parent, {"t": np.arange(5.0)[:, None]}), table.with_name("in.csv")
    data.write_text("n,film\n1,12.0\n1,7.0\n1,[CLS]\n1,13.0\n")
    (config := table.with_name("m.toml")).write_text(FILM.replace('"key"', '"key", unknown = 0') + f"keys = {words}")
    run("convert", checkpoint, table.with_name("1"), "--config", config, "--format", "fp32")
    run("score", table.with_name("1"), data, table.with_name("out.csv"))
    assert np.loadtxt(table.with_name("out.csv"), skiprows=1).tolist() == [1, 2, 4, 0]
