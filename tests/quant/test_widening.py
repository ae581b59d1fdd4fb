"""Tables that the format for all tables would ruin, and the drift that a conversion prints. The data is synthetic."""

import re

import numpy as np
import pytest

from cpu_tbe import Model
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
from tests.quant.onnx_models import ROWS, Graph, in_onnxruntime

_RANDOM = np.random.default_rng(0)
FACTS = _RANDOM.uniform([5, 0, 1], [20_000, 0.1, 5], (ROWS, 3)).astype(np.float32)  # price, click rate, rating
ITEMS = {"item": np.arange(ROWS)}


def formats(model):
    return {name: table.format for name, table in model.tbe.tables.items()}


def ranker(folder, facts, use=None):
    g = Graph()
    looked_up = g.Gather(g.weight("facts.weight", facts), g.input("item"))
    used = use(g, looked_up) if use else g.Div(g.Sub(looked_up, facts.mean(0)), facts.std(0))
    joined = g.Concat(g.Gather(g.table("items"), "item"), used, axis=1)
    return g.save(folder, score=g.Sigmoid(g.layer(joined, 8 + facts.shape[1], 1)))


def assert_close(model, path):
    np.testing.assert_allclose(model.predict(ITEMS).ravel(), in_onnxruntime(path, ITEMS)["score"].ravel(), atol=3e-3)


@pytest.mark.parametrize(
    ("facts", "format"),
    [(FACTS, "fp16"), (FACTS * np.float32([1e5, 1, 1]), "fp32"), (normal(ROWS, 3) * np.float32(1e-8), "fp32")],
    ids=["prices", "beyond fp16", "below fp16"],
)
def test_features_that_are_standardised_after_their_lookup(tmp_path, facts, format):
    model = converted(path := ranker(tmp_path, facts))
    assert formats(model) == {"facts": format, "items": "int8"}
    assert_close(model, path)


def test_a_format_for_the_table_holds_and_its_drift_is_shown(tmp_path):
    (tmp_path / "m.toml").write_text('tables.facts.format = "int8"')
    printed = run("convert", ranker(tmp_path, FACTS), tmp_path / "1", "--config", tmp_path / "m.toml")
    assert formats(Model.load(tmp_path / "1"))["facts"] == "int8"
    assert float(re.search(r"drift of score .* \((.*)% of its spread", printed)[1]) > 20


def test_whole_numbers_stay_exact(tmp_path):
    flags = (normal(ROWS, 4) > 0).astype(np.float32)
    model = converted(path := ranker(tmp_path, flags, lambda g, x: g.Cast(g.Equal(x, 1.0), to=1)))
    assert formats(model) == {"facts": "fp16", "items": "int8"}
    assert_close(model, path)


def test_drift_widens_a_table_whose_columns_look_sound(tmp_path):
    facts = normal(ROWS, 4)
    facts[:, 1] = facts[:, 0] + normal(ROWS) / 100  # the model magnifies their difference
    mix = np.float32([[100, 0, 0, 0], [-100, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])[:, [0, 0, 2, 3]]
    path = ranker(tmp_path, facts, lambda g, x: g.MatMul(x, mix))
    assert "table 'facts' stays fp16: in int8, the outputs would drift" in run("convert", path, tmp_path / "1")
    model = Model.load(tmp_path / "1")
    assert formats(model) == {"facts": "fp16", "items": "int8"}
    np.testing.assert_allclose(model.predict(ITEMS).ravel(), in_onnxruntime(path, ITEMS)["score"].ravel(), atol=0.03)


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
def test_without_a_head_each_column_is_kept_and_ordinary_tables_are_not_widened(tmp_path, format):
    ordinary = {f"t{rows}": normal(rows, 64) for rows in (1, 2, 3, 5, 300)}
    model = converted(saved(tmp_path, ordinary | {"facts": FACTS / [100, 100, 5]}), "--format", format)
    assert {name for name, found in formats(model).items() if found != format} == {"facts"}
    assert (np.abs(model.tbe.tables["facts"].to_float() * [100, 100, 5] - FACTS) < FACTS.std(0) / 100).all()


def test_a_budget_ruins_no_table(tmp_path):
    checkpoint = saved(tmp_path, {"facts": np.tile(FACTS, 8), "users": normal(ROWS, 24) * 1000})
    assert formats(converted(checkpoint, "--budget", f"{ROWS * 64}B"))["facts"] in ("fp16", "bf16")
    assert "would ruin a table" in refused(checkpoint, "--budget", f"{ROWS * 40}B")


def test_the_printed_drift_is_that_of_the_snapshot(tmp_path):
    state, rows = dlrm_state(), inputs_of(dlrm_rows())
    (tmp_path / "m.toml").write_text(CONFIG)
    flags = "--config", tmp_path / "m.toml", "--format", "int4", "--sample", write_csv(tmp_path / "rows.csv", rows)
    printed = run("convert", saved(tmp_path, state), tmp_path / "1", *flags)
    expected = dlrm_scores(state, rows)
    gaps = np.abs(Model.load(tmp_path / "1").predict(rows) - expected)
    found = re.search(r"on 300 rows: RMS (\S+) \((\S+)% of its spread\), at most (\S+)", printed).groups()
    rms = np.sqrt(np.square(gaps).mean())
    np.testing.assert_allclose(np.float64(found), [rms, 100 * rms / expected.std(), gaps.max()], rtol=0.05)
