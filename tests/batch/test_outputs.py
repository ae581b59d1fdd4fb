"""Sequences and several outputs, in every kind of file."""

import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe.batch import BatchScorer, draft
from cpu_tbe.batch.metrics import auc, log_loss
from cpu_tbe.graph.definition import LOOKUP, Input
from cpu_tbe.snapshot.config import FeatureConfig
from tests.batch.scoring import records
from tests.graph.graphs import TABLE, model_of
from tests.server import models
from tests.server.models import ITEMS, as_lists, as_records, assert_outputs, imported_sample

COLUMNS, WANT = imported_sample([3, 1, 2, 3] * 5)
WRITERS = {
    "in.parquet": lambda path: pq.write_table(pa.table(as_lists(COLUMNS)), path),
    "in.jsonl": lambda path: path.write_text("".join(json.dumps(row) + "\n" for row in as_records(COLUMNS))),
    "in.csv": lambda path: pd.DataFrame(as_lists(COLUMNS)).to_csv(path, index=False),
}


def read_back(path):
    """Each output's values, by another library."""
    if path.suffix in (".parquet", ".jsonl"):
        return (pl.read_parquet if path.suffix == ".parquet" else pl.read_ndjson)(path).to_dict(as_series=False)
    frame = pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",")
    names = dict.fromkeys(re.sub(r"_\d+$", "", name) for name in frame)
    return {name: frame[name] if name in frame else frame.filter(regex=rf"^{name}_\d+$") for name in names}


@pytest.mark.parametrize(
    ("source", "output"),
    [("in.parquet", "o.csv.gz"), ("in.jsonl", "o.parquet"), ("in.csv", "o.jsonl"), ("in.parquet", "o.tsv")],
)
def test_every_output_from_and_to_each_kind_of_file(score, imported, tmp_path, source, output):
    WRITERS[source](tmp_path / source)
    run = score(imported, source, output)
    assert run.status == 0, run.err
    assert_outputs(read_back(tmp_path / output), WANT)


def test_chosen_outputs_need_only_their_columns_and_can_be_renamed(score_text, imported):
    flags = ["--model-output", "item=opposite", "--keep", "item", "--feature", "item"]
    (row,) = records(score_text("item\n7\n", *flags, model=imported).out)
    assert list(row) == ["item", *(f"{name}_{n}" for name in ("opposite", "item_embedding") for n in range(4))]
    np.testing.assert_array_equal(np.float32(list(row.values())), [7, *-ITEMS[7], *ITEMS[7]])
    assert score_text("item\n", *flags, model=imported).out == ",".join(row) + "\n"


def test_a_tower_is_an_output_only_if_asked_for(score_text, tmp_path):
    models.two_tower().save(tmp_path / "towers")
    want, model = models.towers([1], [3]), tmp_path / "towers"
    assert list(records(score_text("user,item\n1,3\n", model=model).out)[0]) == ["score"]
    run = score_text(
        "item\n3\n", "--model-output", "item", "--score-name", "v", "--output-format", "jsonl", model=model
    )
    np.testing.assert_allclose(json.loads(run.out)["v"], want["item"][0], atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model-output", "scores"], "did you mean 'score'"),
        (["--model-output", "score", "--model-output", "score=b"], "asked for twice"),
        (["--model-output", "score", "--emit", "embeddings"], "emit scores or both"),
        (["--model-output", "item", "--model-output", "priced", "--score-name", "s"], "no one score"),
        (["--model-output", "score=a", "--model-output", "priced=b", "--keep", "a"], "--model-output OUTPUT=COLUMN"),
        (["--model-output", "item", "--label", "y"], "only vectors"),
        (["--output-label", "priced=y"], "unknown output 'priced'"),
        (["--feature", "grid"], "unknown feature 'grid'"),
    ],
)
def test_refusals(score_text, imported, flags, message):
    assert message in score_text("item\n7\n", *flags, model=imported).err


def test_rows_that_the_model_cannot_take_are_set_aside(score, imported, tmp_path):
    rows = as_records(COLUMNS)
    changes = {2: {"item": [1, 2]}, 5: {"history": []}, 6: {"grid": [[1, 2, 3], [4]]}, 9: {"item": -1}}
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps(row | changes.get(n, {})) + "\n" for n, row in enumerate(rows))
    )
    assert score(imported, "in.jsonl", "o.jsonl", "--rejects", "bad.csv").status == 0
    bad = [(int(row["line"]) - 1, row["column"]) for row in records((tmp_path / "bad.csv").read_text())]
    assert bad == [(row, *change) for row, change in changes.items()]
    assert_outputs(read_back(tmp_path / "o.jsonl"), {name: np.delete(x, list(changes), 0) for name, x in WANT.items()})


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Two probabilities from the row before `n`, which only the graph can find to be outside its table."""
    nodes = [("Sub", "n one", "row"), (LOOKUP, "row", "x", {"table": "t", "shape": [4]})]
    nodes += [
        ("Gather", "x one", "a", {"axis": 1}),
        ("Sigmoid", "a", "click"),
        ("Neg", "a", "b"),
        ("Sigmoid", "b", "buy"),
    ]
    features, path = (
        {"n": FeatureConfig(ids="integer", pooling="none", length=1)},
        tmp_path_factory.mktemp("tasks") / "1",
    )
    model_of(nodes, [Input("n", "int", "n")], features, {"one": np.array(1)}, ["click", "buy"]).save(path)
    return path


def test_metrics_by_output_are_those_of_an_unbroken_run_after_resuming(
    score, tasks, tmp_path, small_chunks, monkeypatch
):
    monkeypatch.setattr(draft, "CHECKPOINT_SECONDS", 0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"n": rng.integers(1, 51, 200), "clicked": rng.integers(2, size=200), "buy": rng.integers(2, size=200)}
    )
    frame.loc[[150, 151, 170], "n"] = 0, 99, 51
    frame.to_csv(tmp_path / "in.csv", index=False)
    assert "--output-label OUTPUT=COLUMN" in score(tasks, "in.csv", "o.csv", "--label", "clicked").err
    arguments = [tasks, "in.csv", "o.parquet", "--output-label", "click=clicked", "--label", "buy"]
    assert "line 152, column 'n': it leads to row -1" in score(*arguments).err
    assert "the options changed" in score(*arguments[:-2], "--resume").err
    run = score(*arguments, "--resume", "--rejects", "bad.csv")
    assert "before resuming" in run.err and "Rejected 3 rows" in run.err
    frame = frame.drop([150, 151, 170])
    click = 1 / (1 + np.exp(-TABLE[frame["n"] - 1, 1].astype("f8")))
    assert_outputs(read_back(tmp_path / "o.parquet"), {"click": click, "buy": 1 - click})
    for output, labels, values in (("click", frame["clicked"], click), ("buy", frame["buy"], 1 - click)):
        found = re.search(rf"^{output}: AUC (\S+), log-loss (\S+), over 197", run.err, re.MULTILINE).groups()
        np.testing.assert_allclose(
            np.float64(found), [f(labels.to_numpy(), values) for f in (auc, log_loss)], atol=2e-6
        )


@pytest.mark.parametrize("kind", [dict, pa.table, pd.DataFrame, pl.DataFrame])
def test_the_callable_adds_each_output(imported, kind):
    batch = COLUMNS if kind is dict else kind(as_lists(COLUMNS))
    with pytest.raises(cpu_tbe.InvalidInput, match="already has a column named 'item'"):
        BatchScorer(imported)(batch)
    result = BatchScorer(imported, outputs={"item": "opposite", "priced": "priced"})(batch)
    found = {name: np.stack(np.asarray(result[name])) for name in ("opposite", "priced")}
    assert_outputs(found, {"opposite": WANT["item"], "priced": WANT["priced"]})
