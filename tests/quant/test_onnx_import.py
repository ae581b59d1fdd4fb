"""Whole models from ONNX: their tables, columns and outputs, and the engine that runs them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import cpu_tbe
from cpu_tbe.batch.metrics import auc
from cpu_tbe.graph import network
from cpu_tbe.graph.tracing.operations import OPERATIONS
from tests.quant.commands import converted, normal, refused, run, write_csv
from tests.quant.onnx_models import DIM, ROWS, Graph, assert_same, exact, ids, in_onnxruntime, ranker, ranker_rows


def test_one_command_converts_a_whole_model(tmp_path):
    g, logit = ranker()
    path, rows = g.save(tmp_path, score=g.Sigmoid(logit)), ranker_rows()
    assert_same(exact(path), path, rows)
    printed = run("convert", path, tmp_path / "1")
    assert "engine: native" in printed and "proved the float form against onnxruntime" in printed
    model = converted(path)
    assert {name: table.format for name, table in model.tbe.tables.items()} == {"users": "int8", "items": "int8"}
    np.testing.assert_allclose(model.predict(rows), in_onnxruntime(path, rows)["score"][:, 0], atol=2e-3)
    interface = json.loads(run("inspect", tmp_path / "1", "--json"))["interface"]
    assert {name: column["type"] for name, column in interface["columns"].items()} == {
        "price": "number",
        "user": "integer",
        "item": "integer",
    }
    assert interface["outputs"] == {"score": {"shape": [-1], "type": "float32"}}
    assert "outputs: score [batch]" in run("inspect", tmp_path / "1")


def fields_model(folder, dtype="i8"):
    """One table with an offset for each of three fields, of 10, 2 and 48 rows."""
    g = Graph()
    x = g.Add(g.Cast(g.input("x", 3, dtype=dtype), to=7), [0, 10, 12])
    rows, linear = g.Gather(g.table("fields"), x), g.Gather(g.table("linear", dim=1), x)
    return g.save(folder, score=g.Add(g.layer(g.Flatten(rows), 3 * DIM, 1), g.ReduceSum(linear, [1], keepdims=0)))


@pytest.mark.parametrize("dtype", ["i8", "i4", "f4"])
def test_an_id_cannot_stray_into_another_field(dtype, tmp_path):
    model = exact(path := fields_model(tmp_path, dtype))
    assert_same(model, path, {"x": np.array([[9, 1, 47], [0, 0, 0]], dtype)})
    for bad, position, rows in (([10, 0, 0], 0, 10), ([0, 2, 0], 1, 2), ([0, 0, -1], 2, 48)):
        with pytest.raises(cpu_tbe.BadId, match=rf"'x', row 1: the id at position {position} is outside \[0, {rows}\)"):
            model.predict({"x": [[0, 0, 0], bad]})


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_a_config_splits_an_input_into_columns_with_transforms(dtype, tmp_path):
    config = """
    [inputs]
    x = ["age", "sex", "city"]
    [features]
    age = { ids = "bucket", boundaries = [18, 65] }
    sex = { vocabulary = ["f", "m"], column = "gender" }
    city = { ids = "hash" }
    """
    model = exact(path := fields_model(tmp_path, dtype), config)
    city = xxhash.xxh64_intdigest(b"Oslo") % 48
    columns = {"age": [70, 5], "gender": ["m", "f"], "city": ["Oslo", "Oslo"]}
    assert_same(model, path, {"x": np.array([[2, 1, city], [0, 0, city]], dtype)}, columns)
    assert model.rows_for("city", ["Oslo"]).tolist() == [12 + city]
    model.update({"fields": ([12 + city], normal(1, DIM))})
    assert not np.allclose(model.predict(columns)[0], exact(path, config).predict(columns)[0])


def test_a_table_that_would_not_shrink_stays_exact_unless_the_config_says_otherwise(tmp_path):
    path = fields_model(tmp_path)
    assert {name: t.format for name, t in converted(path).tbe.tables.items()} == {"fields": "int8", "linear": "fp32"}
    config = '[tables.wide]\ntensor = "linear"\nformat = "int8"\n[tables."f*"]\nformat = "int4"'
    assert {name: t.format for name, t in converted(path, config=config).tbe.tables.items()} == {
        "fields": "int4",
        "wide": "int8",
    }


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ('[features]\nx = { ids = "hash" }', "name each under [inputs]"),
        ('[features]\ny = { ids = "hash" }', "unknown column 'y'"),
        ("[features]\nx = { length = 4 }", "in the model it is 3"),
        ('[features]\nx = { pooling = "mean" }', "in the model it is 'none'"),
        ('[features]\nx = { ids = "number" }', "takes integers"),
        ('[inputs]\nx = ["a", "b"]', "names 2 values"),
        ('[inputs]\nx = ["a", "b", "a"]', "two columns are named 'a'"),
        ('[inputs]\ny = ["a"]', "unknown input 'y'"),
        ('[inputs]\nx = ["a", "b", "c"]\n[features]\nb = { vocabulary = [1, 2, 3] }', "3 entries"),
        ('[inputs]\nx = ["a", "b", "c"]\n[features]\nb = { rows = 3 }', "in the model it is 2"),
        ('[dense]\ncolumns = ["x"]', "is a list"),
        ('[head]\nkind = "none"', "remove [head]"),
        ('outputs = ["scor"]', "did you mean 'score'"),
        ('[tables.field]\nformat = "int4"', "did you mean 'fields'"),
    ],
)
def test_a_config_that_does_not_fit_the_graph_is_refused(config, reason, tmp_path):
    assert reason in refused(fields_model(tmp_path), config=config)


def test_dense_transforms_and_the_starter_config(tmp_path):
    g = Graph()
    joined = g.Concat(g.Gather(g.table("users"), g.input("user")), g.input("counts", 2, dtype="f4"), axis=1)
    path = g.save(tmp_path, score=g.Add(g.layer(joined, DIM + 2, 1), g.input("bias", 1, dtype="f4")))
    tensors = {"user": ids(2), "counts": np.log(np.array([[2, 1], [3, 4]], "f4")), "bias": np.ones((2, 1), "f4")}
    model = exact(path, '[dense]\ncolumns = ["clicks", "buys"]\nmissing = 0\nlog_shift = 1')
    assert_same(model, path, tensors, {"user": ids(2), "clicks": [1, 2], "buys": [None, 3], "bias": [1, 1]})
    run("convert", path, "--write-config", tmp_path / "start.toml")
    assert exact(path, (tmp_path / "start.toml").read_text()).definition.inputs == exact(path).definition.inputs


def test_tied_tables_are_one_whatever_their_shape(tmp_path):
    g, matrices = Graph(), normal(ROWS, 2, 3)
    table = g.weight("matrices", matrices)
    first, second = g.Gather(table, g.input("a")), g.Gather(g.Identity(g.Cast(table, to=1)), g.input("b"), axis=-3)
    constant = g.Mul(g.Gather(table, 7), g.Cast(g.Gather(g.Shape(table), 0), to=1))
    bias = g.Unsqueeze(g.Gather(g.weight("bias", normal(ROWS)), "a"), [1, 2])
    model = exact(path := g.save(tmp_path, y=g.Sum(g.Mul(first, second), constant, bias)))
    assert {name: (t.rows, t.dim) for name, t in model.tbe.tables.items()} == {"matrices": (ROWS, 6), "bias": (ROWS, 1)}
    assert model.outputs == {"y": 6} and not model.definition.head.settings.get("copied")
    assert_same(model, path, {"a": ids(9), "b": ids(9, seed=1)})


def test_ids_that_the_model_hashes_or_shifts_keep_their_range(tmp_path):
    g = Graph()
    table = g.table("t")
    hashed = g.Gather(g.table("hashed"), g.Mod(g.input("raw"), ROWS))
    shifted, plain = g.Gather(table, g.Add(g.input("or_none"), 1)), g.Gather(table, g.input("plain"))
    model = exact(path := g.save(tmp_path, y=g.Sum(hashed, shifted, plain)))
    assert_same(
        model,
        path,
        {"raw": np.array([2**60, -5]), "or_none": np.array([-1, ROWS - 2]), "plain": np.array([ROWS - 1, 0])},
    )


def test_ids_beyond_a_table_may_be_hashed_into_it(tmp_path):
    g = Graph()
    x = g.Where(g.Less(g.input("x"), ROWS), "x", g.Mod("x", 7))
    y = g.Where(g.Less(ROWS - 1, g.input("y")), g.Mod("y", 7), "y")
    path = g.save(tmp_path, z=g.Add(g.Gather(table := g.table("t"), x), g.Gather(table, y)))
    assert_same(exact(path), path, {"x": np.array([50, 1000]), "y": np.array([1000, 50])})


def test_the_fields_of_a_sequence_keep_their_rows_at_any_length(tmp_path):
    g = Graph()
    rows = g.Gather(g.table("t"), g.Add(g.input("x", "steps", 2), [0, 10]))
    model = exact(path := g.save(tmp_path, y=g.ReduceMax(rows, [1], keepdims=0)))
    assert_same(model, path, {"x": np.array([[[9, 49]] * 11])}, {"x": [[9, 49] * 11]})
    with pytest.raises(cpu_tbe.BadId, match="'x', row 0"):
        model.predict({"x": [[9, 49] * 11 + [10, 0]]})


def sequence_model(folder, engine="native"):
    """Two lists of one length that may vary, weighed by their likeness to an item."""
    g = Graph()
    table = g.table("items")
    steps = g.Add(g.Gather(table, g.input("seen", "steps")), g.Gather(g.table("kinds"), g.input("kinds", "more_steps")))
    steps = g.on(engine, steps)
    likeness = g.Einsum(steps, g.Gather(table, g.input("item")), equation="bld,bd->bl")
    return g.save(
        folder,
        score=g.ReduceLogSumExp(likeness, [1], keepdims=0),
        likeness=likeness,
        loss=g.ReduceMean(likeness, keepdims=0),
    )


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_lists_of_any_length_on_both_engines(engine, tmp_path):
    path = sequence_model(tmp_path, engine)
    printed, model = run("convert", path, tmp_path / "1"), exact(path, engine=engine)
    assert "left out output 'loss': it has no batch axis" in printed and "left out output 'likeness'" in printed
    assert (
        ("no operator 'Det'" in printed)
        == ("no operator 'Det'" in run("inspect", tmp_path / "1"))
        == (engine != "native")
    )
    for length in (1, 5, 33):
        assert_same(model, path, {"seen": ids(3, length), "kinds": ids(3, length, seed=1), "item": ids(3)})
    with pytest.raises(cpu_tbe.InvalidInput, match="to match 'seen'"):
        model.predict({"seen": [[1, 2]], "kinds": [[1]], "item": [1]})
    rules = '{ length = 3, padding = 0, pad = "left", keep = "last" }'
    model = exact(path, f"[features]\nseen = {rules}\nkinds = {rules}", engine)
    assert model.outputs == {"score": 1, "likeness": 3}
    tensors = {"seen": np.array([[0, 0, 7], [2, 3, 4]]), "kinds": np.array([[0, 0, 1], [5, 6, 7]]), "item": ids(2)}
    assert_same(model, path, tensors, {"seen": [[7], [1, 2, 3, 4]], "kinds": [[1], [5, 6, 7]], "item": ids(2)})
    before = model.predict(tensors)
    model.update({"items": ([7], normal(1, DIM))})
    assert (model.predict(tensors) != before).tolist() == [True, False]


def test_a_length_that_is_declared_free_but_is_not_gets_fixed(tmp_path):
    g = Graph()
    path = g.save(tmp_path, score=g.layer(g.Flatten(g.Gather(g.table("t"), g.input("x", "fields"))), 5 * DIM, 1))
    model = exact(path)
    assert model.describe().columns["x"].length == 5
    assert_same(model, path, {"x": ids(4, 5)})


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
@pytest.mark.parametrize("batch", [1, 3, 32, "batch"])
def test_a_fixed_batch_and_a_bare_squeeze_take_any_number_of_rows(engine, batch, tmp_path):
    g = Graph()
    rows = g.Gather(g.table("t"), g.input("x", 1, batch=batch))
    rows = g.Reshape(g.Transpose(g.Squeeze(rows), perm=[1, 0]), [DIM, -1]) if batch != 1 else rows
    rows = g.Transpose(rows, perm=[1, 0]) if batch == "batch" else g.Reshape(g.Transpose(rows), [batch, DIM])
    path = g.save(tmp_path, y=g.Tanh(g.on(engine, rows)))
    model = exact(path, engine=engine)
    for x in (ids(1), ids(50)):
        np.testing.assert_allclose(model.predict({"x": x}), np.tanh(normal(ROWS, DIM)[x] / 2), atol=1e-6)


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
@pytest.mark.parametrize(
    "mix",
    [
        lambda g, rows: g.Sub(rows, g.ReduceMean(rows, [0])),
        lambda g, rows: g.MatMul(rows, g.Transpose(rows)),
        lambda g, rows: g.CumSum(rows, 0),
        lambda g, rows: g.Div(rows, g.Cast(g.Shape(rows, end=1), to=1)),
        lambda g, rows: g.Add(rows, g.Mul(g.weight("gate", np.zeros(DIM, "f4")), g.ReduceMax(rows, [0]))),
        lambda g, rows: g.Div(rows, g.Max(g.ReduceMax(g.Abs(rows)), 5000.0)),
    ],
    ids=["mean", "pairs", "order", "size", "behind a weight that is still zero", "large values"],
)
def test_a_row_that_depends_on_its_batch_mates_is_refused_on_both_engines(mix, engine, tmp_path):
    g = Graph()
    path = g.save(tmp_path, y=mix(g, g.on(engine, g.Gather(g.table("t"), g.input("x")))))
    assert "rows are not independent" in refused(path)


@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        ("Equal", lambda t, _, x, y: t("less", x, 0)),  # shows only for the id 41
        ("Neg", lambda t, _, x: x),  # shows only behind a weight that is still zero
        ("Abs", lambda t, _, x: t("mul", t("abs", x), 1.5)),  # shows only before the saturated sigmoid
    ],
)
def test_the_proof_notices_a_fault_that_random_rows_would_miss(op, wrong, tmp_path, monkeypatch):
    g = Graph()
    rows = g.Gather(g.table("t", rows=50_000), g.input("x"))
    special = g.Where(g.Unsqueeze(g.Equal("x", 41), [1]), 0.0, rows)
    gated = g.Add(special, g.Mul(g.Neg(rows), g.weight("gate", np.zeros(DIM, "f4"))))
    path = g.save(tmp_path, y=gated, z=g.Sigmoid(g.Add(g.Abs(rows), 40.0)))
    exact(path)
    monkeypatch.setitem(OPERATIONS, op, wrong)
    for cache in ("_traces", "_compiled"):  # so that the right trace and the wrong one are never shared
        monkeypatch.setattr(network, cache, {})
    assert "on a generated row" in refused(path)


def test_integers_and_doubles_are_computed_in_their_own_types(tmp_path):
    g = Graph()
    hashed = g.Mod(g.Mul(g.input("x", dtype="i4"), np.int32(1_000_003)), np.int32(ROWS))  # which wraps at 32 bits
    carried = g.Mod(g.Cast(g.input("id", dtype="f8"), to=7), ROWS)
    path = g.save(tmp_path, y=g.Add(g.Gather(table := g.table("t"), hashed), g.Gather(table, carried)))
    assert_same(model := exact(path), path, {"x": np.array([5, 2**31 - 1], "i4"), "id": np.array([7, 2.0**50 + 1])})
    with pytest.raises(cpu_tbe.InvalidInput, match=r"'x', row 1: .*int32"):
        model.predict({"x": [1, 2**31], "id": [1, 1]})
    assert "rounded to float32" in refused(path, config='[dense]\ncolumns = ["id"]')


def test_a_tensor_of_doubles_is_a_table_only_if_float32_holds_it(tmp_path):
    g, times = Graph(), 1.7e9 + np.arange(ROWS)
    ages = g.Sub(g.input("now", dtype="f8"), g.Gather(g.weight("times", times), g.input("x")))
    model = converted(g.save(tmp_path, ages=ages, rows=g.Gather(g.table("t"), "x")))
    assert list(model.tbe.tables) == ["t"]
    assert model.predict_all({"now": [1.7e9 + 5.5] * 2, "x": [0, 3]})["ages"].tolist() == [5.5, 2.5]


def test_ids_as_keras_exports_them(tmp_path):
    g = Graph()
    x = g.Cast(g.input("x", 3, dtype="f4"), to=6)
    x = g.Where(g.Less(g.Cast(x, to=1), 0.0), g.Add(x, np.int32(ROWS)), x)
    path = g.save(tmp_path, y=g.layer(g.Flatten(g.Gather(g.table("t"), x)), 3 * DIM, 1))
    model = exact(path, '[features]\nx = { vocabulary = ["a", "b", "c"], first_row = 0 }')
    assert_same(model, path, {"x": np.array([[2, 0, 1]], "f4")}, {"x": [["c", "a", "b"]]})


def test_a_small_tensor_that_is_read_for_each_pair_of_positions_stays_a_weight(tmp_path):
    g = Graph()
    gaps = g.Min(g.Abs(g.Sub(g.Unsqueeze(g.input("times", 10), [1]), g.Unsqueeze("times", [2]))), 15)
    mixed = g.MatMul(g.Gather(g.weight("bias", normal(16)), gaps), g.Gather(g.table("t"), g.input("x", 10)))
    model = exact(path := g.save(tmp_path, y=mixed))
    assert list(model.tbe.tables) == ["t"]
    assert_same(model, path, {"times": ids(4, 10), "x": ids(4, 10, seed=1)})


TABLE = normal(ROWS, DIM)


@pytest.mark.parametrize(
    ("copy", "first"),
    [
        (TABLE.T, 0),
        (TABLE[10:].T, 10),
        (TABLE[20:25].T, 20),
        (TABLE[20:25].T / 3, None),
        (TABLE[::-2].T, None),
        ((TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)).T, None),
        ((TABLE[1:] * normal(DIM, seed=1)).T, None),
        (np.tile(TABLE[10:, :4].T, (2, 1)), None),
    ],
)
def test_an_update_reaches_a_folded_copy_of_a_table_or_is_refused(copy, first, tmp_path):
    g = Graph()
    path = g.save(tmp_path, y=g.MatMul(g.Gather(g.weight("t.weight", TABLE), g.input("x")), g.weight("folded", copy)))
    assert_same(model := exact(path), path, {"x": ids(3)})
    change, table = {"t": ([22], normal(1, DIM, seed=2))}, TABLE.copy()
    if first is None:
        assert "folded a copy of it into 'folded'" in run("convert", path, tmp_path / "1")
        with pytest.raises(cpu_tbe.InvalidInput, match="'t' takes no updates"):
            model.update(change)
    else:
        model.update(change)
        table[22] = change["t"][1]
        expected = table[[3, 22]] @ table[first : first + copy.shape[1]].T
        np.testing.assert_allclose(model.predict({"x": [3, 22]}), expected, atol=1e-5)


def test_a_folded_part_of_a_bias_stops_its_updates_and_an_untied_layer_does_not(tmp_path):
    g, bias = Graph(), normal(ROWS, seed=3)
    scores = g.MatMul(g.Gather(g.weight("t.weight", TABLE), g.input("x")), g.weight("out", normal(DIM, ROWS, seed=1)))
    own = g.Unsqueeze(g.Gather(g.weight("bias", bias), "x"), [1])
    model = exact(g.save(tmp_path, y=scores, z=g.Add(own, g.weight("folded", 2 * bias[13:33]))))
    model.update({"t": ([1], normal(1, DIM))})
    with pytest.raises(cpu_tbe.InvalidInput, match="'bias' takes no updates"):
        model.update({"bias": ([1], normal(1, 1))})


def test_a_folded_copy_that_is_looked_up_too_stops_updates(tmp_path):
    g, unit = Graph(), TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)
    rows = g.Gather(g.weight("t.weight", TABLE), g.input("x")), g.Gather(g.weight("onnx::Gather_7", unit), g.input("y"))
    with pytest.raises(cpu_tbe.InvalidInput, match="'t' takes no updates"):
        exact(g.save(tmp_path, z=g.Mul(*rows))).update({"t": ([1], normal(1, DIM))})


def islands(model):
    nodes = json.loads(model.definition.head.tensors["graph"].tobytes())["nodes"]
    return [node["attributes"].get("batch") for node in nodes if node["op"] == "Onnx"], {node["op"] for node in nodes}


@pytest.mark.parametrize("batch", ["batch", 1, 4])
def test_only_what_the_compiler_lacks_is_left_to_onnxruntime(batch, tmp_path):
    g = Graph()
    user = g.LRN(g.Unsqueeze(g.Gather(g.table("users"), g.input("user", batch=batch)), [2, 3]), size=3, alpha=1.0)
    user = g.layer(g.Flatten(user), DIM, DIM)
    item = g.MeanVarianceNormalization(g.Gather(g.table("items"), g.input("item", batch=batch)), axes=[1])
    path = g.save(tmp_path, y=g.Softplus(g.Mul(user, item)))
    model, rows = exact(path, engine="onnxruntime"), {"user": np.full(12, 7), "item": ids(12)}
    sizes, native = islands(model)
    assert sizes == [1 if batch == 1 else None, 1] and {"Gemm", "Softplus"} <= native
    count = 12 if batch == "batch" else batch
    expected = in_onnxruntime(path, {name: x[:count] for name, x in rows.items()})["y"]
    for found in (model.predict(rows), model.predict({"item": rows["item"]}, {"user": 7})):
        np.testing.assert_allclose(found[:count], expected, atol=1e-5)


@pytest.mark.parametrize("batch", ["batch", 1, 4])
def test_an_island_of_unknown_shape_takes_along_what_follows_it(batch, tmp_path):
    g = Graph()
    rows = g.Tanh(g.Gather(g.table("t"), g.input("x", batch=batch)))
    places = g.Transpose(g.NonZero(g.Greater(rows, 0.0)))
    doubled = g.ScatterND(rows, places, g.Mul(g.GatherND(rows, places), 2.0))
    model = exact(g.save(tmp_path, y=g.Reshape(doubled, g.Shape(rows)), rows=rows), engine="onnxruntime")
    assert islands(model)[0] == [1] and {"Tanh", "Mul"} & islands(model)[1] == {"Tanh"}
    found = model.predict_all({"x": ids(7)})
    np.testing.assert_allclose(found["y"], np.where(found["rows"] > 0, 2, 1) * found["rows"], atol=1e-6)


def test_an_operator_of_onnxruntime_that_works_along_the_batch_is_refused(tmp_path):
    g = Graph()
    mixed = g.MeanVarianceNormalization(g.Gather(g.table("t"), g.input("x")), axes=[0, 1])
    assert "rows are not independent" in refused(g.save(tmp_path, y=mixed))


def test_a_model_without_tables_or_with_dropout_is_refused(tmp_path):
    g = Graph()
    assert "no embedding table" in refused(g.save(tmp_path, y=g.layer(g.input("x", 4, dtype="f4"), 4, 1)))
    g, logit = ranker()
    assert "training mode" in refused(g.save(tmp_path, y=g.Dropout(logit, 0.5, True)))
    assert "leave out --tensor" in refused(g.save(tmp_path, y=logit), "--tensor", "users")


def test_a_position_that_leads_into_another_row_is_refused_by_name(tmp_path):
    g = Graph()
    steps = g.Reshape(g.Gather(g.table("t"), g.input("seen", 4)), [-1, DIM])
    starts = g.Mul(g.Range(0, g.Gather(g.Shape("seen"), 0), 1), 4)
    model = exact(path := g.save(tmp_path, y=g.Gather(steps, g.Add(starts, g.Sub(g.input("length"), 1)))))
    assert_same(model, path, {"seen": ids(3, 4), "length": np.array([4, 1, 2])})
    for length in (0, 5):
        with pytest.raises(cpu_tbe.BadId, match="column 'length', row 1"):
            model.predict({"seen": ids(3, 4), "length": [1, length, 1]})


@pytest.fixture
def two_outputs(tmp_path):
    g, logit = ranker()
    path, rows = g.save(tmp_path, click=g.Sigmoid(logit), vector=g.Gather("users.weight", "user")), ranker_rows()
    return path, write_csv(tmp_path / "rows.csv", rows | {"label": ids(40, rows=2)}), in_onnxruntime(path, rows)


def test_verify_takes_vectors_and_several_outputs(two_outputs, tmp_path):
    path, rows, expected = two_outputs
    np.savez(tmp_path / "all.npz", **expected)
    np.save(tmp_path / "all.npy", np.hstack([*expected.values()]))
    np.save(tmp_path / "first.npy", expected["click"])
    columns = {
        "click": expected["click"][:, 0],
        "vector": expected["vector"].tolist(),
        "other": expected["vector"][::-1].tolist(),
    }
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    flags = ["--format", "fp32", "--tolerance", "1e-6", "--verify", rows, "--expect"]
    for number, (name, count) in enumerate(
        {"all.npz": 360, "all.npy": 360, "first.npy": 40, "all.parquet": 360}.items()
    ):
        assert f"verified {count} scores" in run("convert", path, tmp_path / str(number), *flags, tmp_path / name)
    assert "verified 320" in run(
        "convert", path, tmp_path / "u", *flags, tmp_path / "all.parquet", "--expect-column", "vector"
    )
    np.savez(tmp_path / "off.npz", click=expected["click"], vector=expected["vector"] + (np.arange(40) == 7)[:, None])
    assert re.search("8 of 320 values of 'vector' differ.*row 7", refused(path, *flags, tmp_path / "off.npz"))
    np.save(tmp_path / "wide.npy", expected["vector"])
    assert "8 values for each row, but 'click' has 1" in refused(path, *flags, tmp_path / "wide.npy")


def test_a_budget_and_a_report(two_outputs, tmp_path):
    path, rows, expected = two_outputs
    assert "RMS score drift" in run("convert", path, tmp_path / "1", "--budget", "1300B", "--sample", rows)
    model = cpu_tbe.Model.load(tmp_path / "1")
    assert sum(table.nbytes for table in model.tbe.tables.values()) <= 1300
    facts = json.loads(run("report", tmp_path / "1", path, rows, "--json", "--html", tmp_path / "r.html"))
    for name, found in model.predict_all(ranker_rows()).items():
        worst = np.abs(found - expected[name].reshape(found.shape)).max()
        assert facts["drift_by_output"][name]["max"] == pytest.approx(worst, abs=1e-6) and worst > 1e-5
    assert facts["auc"]["original"] == auc(ids(40, rows=2), expected["click"][:, 0])
    assert "of 'vector': mean" in run("report", tmp_path / "1", path, rows)
    assert json.loads(run("report", tmp_path / "1", path, rows, "--json", "--output", "vector"))["auc"] is None


def test_a_report_reads_the_rows_that_the_graph_computes(tmp_path):
    path, rows = fields_model(tmp_path), tmp_path / "rows.jsonl"
    rows.write_text('{"x": [9, 1, 47]}\n{"x": [3, 0, 5]}\n')
    run("convert", path, tmp_path / "1", "--format", "fp32")
    assert json.loads(run("report", tmp_path / "1", path, rows, "--json"))["drift"]["max"] == 0
