"""A feature's `padding` row is left out of its bags, on every way into a model."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from tests.quant.commands import converted, normal, refused, run, saved
from tests.server.models import infer_batch

TABLE, LAYER = normal(9, 4), normal(1, 8)
CONFIG = """
[features]
history = { table = "films", pooling = "mean", padding = 0 }
film = { table = "films" }

[head]
kind = "mlp"
activation = "none"
layers = ["fc"]
"""
COLUMNS = {"history": [[3, 5, 0, 0], [0, 0, 0, 0], [0, 2, 0, 2]], "film": [0, 1, 2]}
MEANS = np.stack([TABLE[[3, 5]].mean(0), np.zeros(4), TABLE[2]])
SCORES = np.hstack([MEANS, TABLE[:3]]) @ LAYER[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint = saved(tmp_path_factory.mktemp("padded"), {"films": TABLE, "fc.weight": LAYER})
    converted(checkpoint, "--format", "fp32", config=CONFIG).save(checkpoint.parent / "1")
    return checkpoint.parent / "1"


def test_the_library(folder):
    for model in (loaded := cpu_tbe.Model.load(folder), pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_allclose(model.predict(COLUMNS), SCORES, atol=1e-6)
    np.testing.assert_allclose(model.lookup({"history": np.array(COLUMNS["history"])})["history"], MEANS, atol=1e-6)
    np.testing.assert_array_equal(model.lookup({"film": [0]})["film"], TABLE[:1])  # the other feature's row 0 counts
    shared = model.lookup({"film": [0, 1, 2]}, context={"history": [0, 3, 5]})
    np.testing.assert_allclose(shared["history"], MEANS[[0, 0, 0]], atol=1e-6)
    assert model.rows_for("history", [0, 3]).tolist() == [0, 3]
    assert model.predict({"history": [], "film": []}).shape == (0,)


def test_tensors_of_row_numbers(folder):
    model = cpu_tbe.Model.load(folder)

    def pooled(columns):
        inputs = [{"name": n, "datatype": "INT64", "shape": np.shape(v), "data": v} for n, v in columns.items()]
        batch = infer_batch(model, json.dumps({"inputs": inputs}))
        return np.hstack([*model.run(batch, embeddings=True).embeddings.values()])

    np.testing.assert_allclose(pooled(COLUMNS)[:, :4], MEANS, atol=1e-6)
    for bad in (9, -2):
        with pytest.raises(cpu_tbe.BadId, match=f"id {bad} at position 13 "):
            pooled(COLUMNS | {"film": [0, bad, 2]})


def test_scoring_a_file(folder, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet")
    run("score", folder, tmp_path / "rows.parquet", tmp_path / "scores.parquet")
    np.testing.assert_allclose(pq.read_table(tmp_path / "scores.parquet")["score"], SCORES, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "columns", "wanted"),
    [
        ("padding = -1", {"f": [[3, -1, 5]]}, TABLE[[3, 5]].mean(0)),
        ("padding = 0", {"f": [[3, -1, 0]]}, TABLE[3] / 2),
        ("padding = 0, missing = 0", {"f": [[None, 3]]}, TABLE[3]),
        ("padding = 0, missing = 7", {"f": [[0, 0]]}, np.zeros(4)),
        ('padding = 8, ids = "int"', {"f": [[-1, 17, 3]]}, TABLE[3]),
        ('padding = 0, vocabulary = ["<pad>", "a"], unknown = 0, separator = "|"', {"f": ["a|<pad>|new"]}, TABLE[1]),
        ('padding = 0, weights = "w"', {"f": [[0, 3, 0, 5]], "w": [[9, 2, 9, 4]]}, TABLE[3] + 2 * TABLE[5]),
    ],
)
def test_with_other_settings(tmp_path, settings, columns, wanted):
    config = f'features.f = {{ table = "films", pooling = "mean", {settings} }}'
    model = converted(saved(tmp_path, {"films": TABLE}), "--format", "fp32", config=config)
    np.testing.assert_allclose(model.lookup(columns)["f"][0], wanted, atol=1e-6)


def test_it_must_be_a_row(tmp_path):
    config = 'features.f = { table = "films", padding = 9 }'
    assert "features.f.padding is 9, but must be a row" in refused(saved(tmp_path, {"films": TABLE}), config=config)
