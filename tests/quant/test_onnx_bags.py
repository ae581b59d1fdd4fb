"""Sums and means of rows, however a graph spells them, and what only looks like one."""

import numpy as np
import pytest

import cpu_tbe
from tests.quant.commands import normal, refused
from tests.quant.onnx_models import DIM, ROWS, Graph, assert_same, exact, histories, ids

LENGTH = 6


def mask(g, padding=0):
    return g.Cast(g.Not(g.Equal("x", padding)), to=1)


def total(g, values):
    return g.ReduceSum(values, [1], keepdims=0)


def masked_sum(g, rows, kept=None):
    return total(g, g.Mul(rows, g.Unsqueeze(kept or mask(g), [2])))


def count(g):
    return g.ReduceSum(mask(g), [1])


def saved(folder, pool, length=LENGTH, engine="native"):
    """The batch size is read from the ids, as exporters do."""
    g = Graph()
    pooled = pool(g, g.Gather(g.table("t"), g.input("x", length)))
    shape = g.Concat(g.Shape("x", end=1), [DIM], axis=0)
    return g.save(folder, y=g.Tanh(g.on(engine, g.layer(g.Reshape(pooled, shape), DIM, 3))))


BAGS = {
    "mask": ("sum", 0, masked_sum),
    "another padding": ("sum", 41, lambda g, rows: masked_sum(g, rows, mask(g, 41))),
    "matmul": ("sum", 0, lambda g, rows: g.MatMul(g.Unsqueeze(mask(g), [1]), rows)),
    "where": ("sum", 0, lambda g, rows: total(g, g.Where(g.Unsqueeze(g.Greater("x", 0), [2]), rows, 0.0))),
    "epsilon": ("mean", 0, lambda g, rows: g.Div(masked_sum(g, rows), g.Add(count(g), 1e-8))),
    "clip": ("mean", 0, lambda g, rows: g.Div(masked_sum(g, rows), g.Max(count(g), 1.0))),
    "shares": ("mean", 0, lambda g, rows: g.Einsum(g.Div(mask(g), count(g)), rows, equation="bl,bld->bd")),
    "minus one": ("sum", -1, lambda g, _: masked_sum(g, g.Gather("t.weight", g.Max("x", 0)), mask(g, -1))),
}


@pytest.mark.parametrize("name", BAGS)
def test_a_bag_takes_a_list_without_its_padding(name, tmp_path):
    pooling, padding, pool = BAGS[name]
    model = exact(path := saved(tmp_path, pool))
    (feature,) = model.definition.inputs.features.values()
    assert (feature.pooling, feature.padding, feature.length) == (pooling, padding, LENGTH)
    x = histories(9, LENGTH, padding=padding)
    assert_same(model, path, {"x": x})
    assert_same(model, path, {"x": x}, {"x": [row[row != padding].tolist() for row in x]})
    assert_same(model, path, {"x": x}, {"x": np.where(x == padding, -1, x)})
    np.testing.assert_allclose(model.predict({"x": [[]]})[0], np.tanh(normal(3, seed=1) / 4), atol=1e-6)
    with pytest.raises(cpu_tbe.InvalidInput, match="has 7 values"):
        model.predict({"x": [[1] * 7]})


LOOKALIKES = {
    "no mask": total,
    "two ids masked": lambda g, rows: masked_sum(g, rows, g.Mul(mask(g), mask(g, 37))),
    "clipped rows": lambda g, rows: masked_sum(g, g.Clip(rows, -500.0, 500.0)),
    "by position": lambda g, rows: masked_sum(g, rows, g.Mul(mask(g), [1.0] * 5 + [0.99])),
    "by length": lambda g, rows: masked_sum(g, rows, g.Cast(g.Less(np.arange(6.0), count(g)), to=1)),
    "hashed": lambda g, _: masked_sum(g, g.Gather("t.weight", g.Mod("x", ROWS))),
    "clipped ids": lambda g, _: masked_sum(g, g.Gather("t.weight", g.Min("x", ROWS - 1))),
    "-1 reads a row": lambda g, _: masked_sum(g, g.Gather("t.weight", g.Max("x", 0)), mask(g, 41)),
    "a range of ids": lambda g, rows: masked_sum(g, rows, g.Cast(g.Less("x", 50), to=1)),
    "a list of ids": lambda g, rows: masked_sum(g, rows, g.Cast(g.Gather(np.arange(ROWS) % 37 > 0, "x"), to=1)),
    "largest": lambda g, rows: g.ReduceMax(rows, [1], keepdims=0),
    "a weight that is still 1": lambda g, rows: masked_sum(g, g.Mul(rows, g.weight("scale", np.ones(DIM, "f4")))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_is_not_a_bag_stays_plain_lookups(name, tmp_path):
    model = exact(path := saved(tmp_path, LOOKALIKES[name]))
    assert [feature.pooling for feature in model.definition.inputs.features.values()] == ["none"]
    assert_same(model, path, {"x": np.vstack([ids(20, LENGTH), [[0, 37, 1, 0, 2, 3]]])})


def test_a_mask_along_the_rows_own_axis_is_not_one_along_the_list(tmp_path):
    path = saved(tmp_path, lambda g, rows: total(g, g.Mul(rows, g.Unsqueeze(mask(g), [1]))), DIM)
    assert_same(exact(path), path, {"x": histories(9, DIM)})


@pytest.mark.parametrize(
    "pool",
    [
        lambda g, rows: g.Div(masked_sum(g, rows), g.Clip(count(g), 1.0, 5000.0)),
        lambda g, rows: g.Div(masked_sum(g, rows), g.Cast(g.Shape("x", start=1), to=1)),
        lambda g, rows: g.ReduceMean(g.Slice(rows, [-5000], [2**62], [1]), [1], keepdims=0),
        lambda g, rows: g.Where(g.IsNaN(mean := g.Div(masked_sum(g, rows), count(g))), 1.0, mean),
    ],
    ids=["a count that is clipped", "padding that counts", "a window", "a stand-in for 0 / 0"],
)
def test_what_is_a_mean_for_most_lists_is_right_for_all(pool, tmp_path):
    model = exact(path := saved(tmp_path, pool, "n"))
    for x in (ids(2, 6000), np.zeros((2, 3), int), histories(5, 5)):
        assert_same(model, path, {"x": x})


def test_a_sum_that_is_scaled_by_its_count_keeps_the_list_too(tmp_path):
    path = saved(tmp_path, lambda g, rows: g.Div(masked_sum(g, rows), g.Sqrt(g.Add(count(g), 1.0))))
    model = exact(path, '[features]\nx = { ids = "int", pad = "right", keep = "last" }')
    assert [feature.pooling for feature in model.definition.inputs.features.values()] == ["none", "sum"]
    tensors = {"x": np.array([[1, 2, 0, 0, 0, 0], [2, 3, 4, 5, 6, 7]])}
    assert_same(model, path, tensors, {"x": [[ROWS + 1, 2], list(range(8))]})


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_weights_and_any_length_on_both_engines(engine, tmp_path):
    path = saved(tmp_path, lambda g, rows: masked_sum(g, rows, g.input("w", "n", dtype="f4")), "n", engine)
    model = exact(path, '[features]\nw = { column = "ratings" }', engine)
    (feature,) = model.definition.inputs.features.values()
    assert (feature.pooling, feature.weights, feature.length) == ("sum", "ratings", None)
    x, w = ids(4, 90), normal(4, 90)
    assert_same(model, path, {"x": x, "w": w}, {"x": x, "ratings": w})


def test_a_length_that_the_graph_reads_is_not_lost(tmp_path):
    path = saved(tmp_path, lambda g, rows: g.Div(total(g, rows), g.Sqrt(g.Cast(g.Shape("x", start=1), to=1))), "n")
    model = exact(path)
    for length in (2, 11):
        assert_same(model, path, {"x": ids(3, length)})


def test_a_config_may_lengthen_a_bag_but_not_contradict_it(tmp_path):
    path = saved(tmp_path, BAGS["clip"][2])
    model = exact(path, '[features]\nx = { length = 8, keep = "last", separator = "|" }')
    assert_same(model, path, {"x": np.array([[5] * LENGTH])}, {"x": ["9|9|" + "5|" * 8]})
    assert "in the model it is 0" in refused(path, config="[features]\nx = { padding = 1 }")
    assert "in the model it is 'mean'" in refused(path, config='[features]\nx = { pooling = "sum" }')
