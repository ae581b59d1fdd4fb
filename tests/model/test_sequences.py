"""Columns that a graph reads value by value, and models with several outputs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cpu_tbe
from cpu_tbe.graph.definition import LOOKUP, Input
from cpu_tbe.snapshot.config import FeatureConfig
from tests.graph.graphs import TABLE, model_of

ROWS = {"table": "t", "shape": [4]}
NODES = [
    (LOOKUP, "history", "steps", ROWS),
    (LOOKUP, "item", "candidate", ROWS),
    ("Einsum", "steps candidate", "likeness", {"equation": "bld,bd->bl"}),
    ("Softmax", "likeness", "attention", {"axis": 1}),
    ("Einsum", "attention likeness", "score", {"equation": "bl,bl->b"}),
]


def attention_model(length=3, outputs=("score", "attention", "candidate"), **rules):
    inputs = [Input("history", "int", "history", [length or "steps"]), Input("item", "int", "item")]
    features = {
        "history": FeatureConfig(table="t", pooling="none", length=length, **rules),
        "item": FeatureConfig(table="t", pooling="none", length=1),
    }
    return model_of(NODES, inputs, features, outputs=outputs, lengths={} if length else {"steps": 3})


def expected(history, item):
    likeness = TABLE[history].astype("f8") @ TABLE[item]
    attention = np.exp(likeness) / np.exp(likeness).sum()
    return {"score": attention @ likeness, "attention": attention, "candidate": TABLE[item]}


@pytest.mark.parametrize(
    "given",
    [
        dict,
        pa.table,
        pd.DataFrame,
        lambda columns: {name: np.array(column) for name, column in columns.items()},
        lambda columns: pa.table(columns).to_pylist(),
    ],
)
def test_every_output_from_every_kind_of_columns(given):
    model, columns = attention_model(), {"history": [[1, 2, 3], [7, 0, 49]], "item": [4, 5]}
    found = model.predict_all(given(columns))
    assert {name: x.shape for name, x in found.items()} == {"score": (2,), "attention": (2, 3), "candidate": (2, 4)}
    for row, sample in enumerate(zip(*columns.values(), strict=True)):
        for name, value in expected(*sample).items():
            np.testing.assert_allclose(found[name][row], value, atol=1e-6)
    np.testing.assert_array_equal(model.predict(given(columns)), found["score"])


def test_an_output_needs_only_its_columns():
    model = attention_model()
    np.testing.assert_array_equal(model.predict_all({"item": [9]}, outputs=["candidate"])["candidate"], TABLE[[9]])
    with pytest.raises(cpu_tbe.InvalidInput, match="history"):
        model.predict({"item": [9]})
    with pytest.raises(cpu_tbe.InvalidInput, match="did you mean 'candidate'"):
        model.predict_all({"item": [9]}, outputs=["candidates"])


def test_a_history_in_the_context_serves_every_candidate():
    found = attention_model().predict({"item": np.arange(50)}, {"history": [3, 1, 4]})
    np.testing.assert_allclose(found, [expected([3, 1, 4], item)["score"] for item in range(50)], atol=2e-6)


@pytest.mark.parametrize(
    ("rules", "given", "read"),
    [
        ({"pad": "left", "padding": 0}, [7], [0, 0, 7]),
        ({"pad": "right", "padding": 9}, [7, 8], [7, 8, 9]),
        ({"pad": "right", "padding": 9}, [], [9, 9, 9]),
        ({"keep": "first"}, [1, 2, 3, 4, 5], [1, 2, 3]),
        ({"keep": "last"}, [1, 2, 3, 4, 5], [3, 4, 5]),
        ({"keep": "last", "separator": "|"}, "1|2|3|4", [2, 3, 4]),
    ],
)
def test_a_list_is_padded_or_cut_as_configured(rules, given, read):
    found = attention_model(**rules).predict_all({"history": [given], "item": [4]})["attention"]
    np.testing.assert_allclose(found[0], expected(read, 4)["attention"], atol=1e-6)


@pytest.mark.parametrize(
    ("column", "value"),
    [("history", [1, 2]), ("history", [1, 2, 3, 4]), ("history", [1, 2, 50]), ("item", [1, 2]), ("item", []),
     ("item", None), ("item", -1)],
)  # fmt: skip
def test_what_the_model_cannot_take_is_refused_by_column_and_row(column, value):
    good = {"history": [1, 2, 3], "item": 4}
    with pytest.raises(cpu_tbe.InvalidInput, match=f"column '{column}', row 1"):
        attention_model().predict([good, good | {column: value}])


def test_rows_of_different_lengths_share_a_batch():
    histories = [[1], [2, 3, 4, 5, 6], [7], [8, 9]]
    model = attention_model(length=None, outputs=["score"])
    found = model.predict({"history": histories, "item": [4] * 4})
    np.testing.assert_allclose(found, [expected(history, 4)["score"] for history in histories], atol=1e-6)
    with pytest.raises(cpu_tbe.InvalidInput, match="row 1: it has 0 values"):
        model.predict({"history": [[1], []], "item": [4, 4]})


def test_a_saved_model_gives_the_same_bits(tmp_path):
    model, columns = attention_model(pad="left", padding=0), {"history": [[1], [2, 3]], "item": [4, 5]}
    model.save(tmp_path / "1")
    loaded = cpu_tbe.Model.load(tmp_path / "1")
    assert loaded.describe() == model.describe()
    for name, found in loaded.predict_all(columns).items():
        np.testing.assert_array_equal(found, model.predict_all(columns)[name])


def test_a_small_request_reads_alike_however_often_it_is_made():
    """After the first few, most take one native call, and leave whatever is amiss to the separate ones."""
    model, columns = attention_model(), {"history": np.array([[1, 2, 3]]), "item": np.array([4])}
    first = model.predict(columns)
    for _ in range(70):
        np.testing.assert_array_equal(model.predict(columns), first)
    model.update({"t": ([4], np.full((1, 4), 3e38))})
    with pytest.raises(cpu_tbe.BadValue, match="row 0"):
        model.predict(columns)
    model.update({"t": ([4], TABLE[5:6])})
    result = model.run(model.encode(columns, outputs=["score"]), ["score"])
    assert result.revision == 2
    np.testing.assert_allclose(result.outputs["score"], [expected([1, 2, 3], 5)["score"]], atol=1e-6)
