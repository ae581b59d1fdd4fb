"""Layers in 16-bit integers. Their inputs are rows of an exact table, as raw numbers would stay in floats."""

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.ir.arithmetic import Product
from cpu_tbe.graph.ir.sizes import Scope
from cpu_tbe.graph.ir.values import in_order
from cpu_tbe.snapshot.config import FeatureConfig
from tests.graph.graphs import model_of

GEMM = [("Gemm", "x w b", "y")]
IDS = np.arange(37)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f4")


def over_rows(table, nodes, tensors, rows="x", numbers=0, int16=("w",), **settings):
    """Each letter of `rows` is a column of ids, and `n` is a list of numbers."""
    inputs = [Input(name, "pooled", name, [table.shape[1]]) for name in rows]
    features = {name: FeatureConfig(table="t") for name in rows}
    if numbers:
        inputs.append(Input("n", "float", "n", [numbers]))
        features["n"] = FeatureConfig(ids="number", pooling="none", length=numbers)
    return model_of(nodes, inputs, features, tensors, table=table, int16=int16, **settings)


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def products(model, context=()):
    """The format, the inputs and the scope of each one in the plan."""
    values = in_order(model.head_versions.current().network.program(model.warm_for(("y",), context)).values)
    return [(x.op.format, x.loops[-1], x.scope) for x in values if isinstance(x.op, Product)]


def results(inputs, outputs):
    x, w = normal(37, inputs) * np.geomspace(1e-12, 1e12, 37, dtype="f4")[:, None], normal(inputs, outputs)
    model = over_rows(x, [("MatMul", "x w", "y")], {"w": w})
    return model, x.astype("f8") @ w, model.predict({"x": IDS})


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (67, 131), (128, 72), (129, 65), (429, 70), (3456, 96)])
def test_each_row_has_its_own_scale(inputs, outputs):
    model, expected, found = results(inputs, outputs)
    assert 5e-5 < errors(found, expected).min() < errors(found, expected).max() < 4e-4
    np.testing.assert_array_equal(found, np.vstack([model.predict({"x": [row]}) for row in IDS]))


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("used", [1, 8, 9, 128, 256])
def test_the_largest_sums_do_not_overflow(used, rows):
    signs = np.sign(normal(256, 64))
    x, w = signs.T * np.float32(3e30), signs * (np.arange(256) < used)[:, None] * np.float32(0.99999)
    model = over_rows(x, [("MatMul", "x w", "y")], {"w": w})
    assert model.describe().int16_layers == ("w",)
    assert errors(model.predict({"x": IDS[:rows]}), x[:rows].astype("f8") @ w).max() < 3e-4


def test_a_row_of_zeros_gives_the_bias():
    model = over_rows(np.zeros((1, 70), "f4"), GEMM, tensors := {"w": normal(70, 64), "b": normal(64)})
    np.testing.assert_array_equal(model.predict({"x": [0]})[0], tensors["b"])


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("operator", "value"), [("Exp", 1000), ("Sqrt", -1)])
def test_infinity_and_nan_are_not_rounded_away(operator, value, rows):
    x = np.ones((rows, 131), "f4")
    x[-1, 130] = value
    nodes = [(operator, "x", "e"), ("MatMul", "e w", "h"), ("Relu", "h", "y")]
    model = over_rows(x, nodes, {"w": normal(131, 64)})
    found = model.run(model.encode({"x": IDS[:rows]}), ["y"], check=False)
    assert np.isnan(found.outputs["y"][-1]).all() and np.isfinite(found.outputs["y"][:-1]).all()


def test_neither_large_inputs_nor_large_outputs_drown_the_others():
    of_inputs, of_outputs = np.where(np.arange(128) % 9, 1, 1e6).astype("f4"), np.ones(64, "f4")
    of_outputs[[3, 40]], of_outputs[10:30] = 1e5, 1e-9
    x, w = normal(37, 128) * of_inputs, normal(128, 64) / of_inputs[:, None] * of_outputs
    found = over_rows(x, [("MatMul", "x w", "y")], {"w": w}).predict({"x": IDS})
    gaps = errors(found.T.astype("f8"), (x.astype("f8") @ w).T)
    assert 5e-5 < np.median(gaps) < 4e-4 and gaps[of_outputs >= 1].max() < 4e-4


@pytest.mark.parametrize(("first", "column"), [(0, 0), (128, 16), (5, 3)])
def test_slices_of_weights(first, column):
    x, w = normal(37, 100), normal(300, 96)
    ends = {"from": np.array([first, column]), "to": np.array([first + 100, column + 70])}
    model = over_rows(x, [("Slice", "w from to", "v"), ("MatMul", "x v", "y")], {"w": w} | ends)
    gaps = errors(model.predict({"x": IDS}), x.astype("f8") @ w[first : first + 100, column : column + 70])
    assert 5e-5 < gaps.min() < gaps.max() < 4e-4


@pytest.mark.parametrize("shape", [(70, 66), (3, 70, 66)])
def test_tokens_with_shared_weights_and_with_their_own(shape):
    x, w = normal(37, 210), normal(*shape)
    nodes = [("Reshape", "x s", "k"), ("MatMul", "k w", "h"), ("Flatten", "h", "y")]
    model = over_rows(x, nodes, {"w": w, "s": np.array([-1, 3, 1, 70])}, batch=0)
    gaps = errors(found := model.predict({"x": IDS}), (x.astype("f8").reshape(-1, 3, 1, 70) @ w).reshape(37, -1))
    assert 5e-5 < gaps.min() < gaps.max() < 4e-4
    np.testing.assert_array_equal(model.predict({"x": [5]}), found[5:6])


def beside_raw_numbers(order, before=(), **settings):
    """A count, a year and a Unix time, whose weights and bias standardize them, beside two rows of 160."""
    rng, table = np.random.default_rng(0), normal(37, 160)
    n = np.float32([rng.lognormal(5, 3, 37), rng.integers(1990, 2025, 37), rng.uniform(1.7e9, 1.72e9, 37)]).T
    columns = {"u": np.full(37, 3), "i": IDS, "n": n}
    x = np.hstack([n if name == "n" else table[columns[name]] for name in order.split()]).astype("f8")
    is_raw = x.max(0) > 100
    w = (normal(x.shape[1], 80) / np.where(is_raw, x.std(0), 1)[:, None]).astype("f4")
    b = (-x.mean(0)[is_raw] @ w[is_raw]).astype("f4")
    nodes = [("Concat", order, "x", {"axis": 1}), *before, ("Gemm", f"{before[-1][2] if before else 'x'} w b", "h")]
    tensors = {"w": w, "b": b, "ones": np.ones(x.shape[1], "f4")}
    model = over_rows(table, [*nodes, ("Relu", "h", "y")], tensors, "ui", 3, **settings)
    return model, columns, np.maximum(x @ w + b, 0)


@pytest.mark.parametrize("order", ["u i n", "n u i", "u n i", "n u n i n"])
@pytest.mark.parametrize("before", [(), [("Mul", "x ones", "scaled")]])
def test_raw_numbers_have_a_product_of_floats(order, before):
    model, columns, expected = beside_raw_numbers(order, before)
    gaps = errors(model.predict(columns), expected)
    assert 5e-5 < gaps.min() < gaps.max() < 4e-4
    assert [format for format, _, _ in products(model)] == ["int16", "fp32"]
    assert products(model)[1][1] == 3 * order.count("n")


@pytest.mark.parametrize("order", ["u i n", "u n i"])
def test_context_shares_whole_blocks_and_changes_no_bit(order):
    model, columns, _ = beside_raw_numbers(order, keep_order=True)
    assert products(model, ["u"])[0] == ("int16", 128, Scope.CONTEXT)
    found = model.predict({name: columns[name] for name in "in"}, {"u": 3})
    np.testing.assert_array_equal(found, model.predict(columns))


@pytest.mark.parametrize(
    ("nodes", "is_raw"),
    [
        ([("Identity", "n", "z")], True),
        ([("Log", "n", "z")], True),
        ([("Add", "n x", "z")], True),
        ([("CumSum", "n axis", "z")], True),
        ([("ReduceMax", "n axes", "m"), ("Mul", "x m", "z")], True),
        ([("Concat", "x n", "c", {"axis": 1}), ("LayerNormalization", "c wide", "z")], True),
        ([("Tanh", "n", "z")], False),
        ([("MatMul", "n v", "z")], False),
        ([("Div", "x n", "z")], False),
        ([("Greater", "n ones", "g"), ("Where", "g x ones", "z")], False),
        ([("Add", "n x", "s"), ("LayerNormalization", "s ones", "z")], False),
    ],
)
def test_what_counts_as_raw(nodes, is_raw):
    width = 128 if nodes[0][0] == "Concat" else 64
    tensors = {"w": normal(width, 64), "v": normal(64, 64), "ones": np.ones(64, "f4")}
    tensors |= {"wide": np.ones(128, "f4"), "axis": np.array(1), "axes": np.array([1])}
    model = over_rows(normal(37, 64), [*nodes, ("MatMul", "z w", "y")], tensors, numbers=64)
    assert model.describe().int16_layers == (() if is_raw else ("w",))


@pytest.mark.parametrize(("first", "int16"), [("x", ("w",)), ("n", ())])
def test_a_recurrent_state_is_raw_if_it_starts_so(first, int16):
    nodes = [
        ("Reshape", "x steps", "s"),
        ("Transpose", "s", "t", {"perm": [1, 0, 2]}),
        ("Unsqueeze", f"{first} axes", "h"),
    ]
    tensors = {"v": normal(1, 192, 16), "w": normal(1, 192, 64), "steps": np.array([-1, 4, 16]), "axes": np.array([0])}
    tensors |= {"b": normal(1, 384), "lengths": np.array([4, 4], "i4")}
    nodes += [
        ("GRU", "t v w b lengths h", "all", {"hidden_size": 64}),
        ("Transpose", "all", "y", {"perm": [2, 0, 1, 3]}),
    ]
    assert over_rows(normal(37, 64), nodes, tensors, numbers=64).describe().int16_layers == int16


def cancelled_mean():
    """The table's first column is a year, which the bias cancels."""
    x, w = normal(37, 128), normal(128, 64)
    x[:, 0] += 2000
    return x, {"w": w, "b": -2000 * w[0]}


def uneven_weights():
    """Half of the outputs read an input by weights a thousand times the others, and the other half ignore it."""
    x, w = normal(37, 128), normal(128, 64)
    w[0, :32], w[0, 32:] = 1e3, 0
    return x, {"w": w, "b": normal(64)}


@pytest.mark.parametrize("case", [cancelled_mean, uneven_weights])
def test_a_layer_is_in_floats_while_its_weights_would_lose_too_much(case, tmp_path):
    x, harmful = case()
    model = over_rows(x, GEMM, usual := {"w": normal(128, 64), "b": normal(64)})
    model.warm()
    before, exact = model.predict({"x": IDS}), over_rows(x, GEMM, harmful, int16=()).predict({"x": IDS})
    model.update(head=harmful)
    model.save(tmp_path / "1")
    for each in (model, cpu_tbe.Model.load(tmp_path / "1")):
        assert each.describe().int16_layers == ()
        np.testing.assert_array_equal(each.predict({"x": IDS}), exact)
        each.update(head=usual)
        assert each.describe().int16_layers == ("w",)
        np.testing.assert_array_equal(each.predict({"x": IDS}), before)
