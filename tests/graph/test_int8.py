"""Layers in 8-bit integers."""

import numpy as np
import pytest

from tests.graph.graphs import of_numbers


def layer(inputs, outputs, int8=("w",), extreme=False):
    rng = np.random.default_rng(inputs)
    weight = np.ones((outputs, inputs), "f4") if extreme else rng.standard_normal((outputs, inputs), "f4")
    tensors = {"w": weight, "b": rng.standard_normal(outputs, "f4")}
    return of_numbers(inputs, [("Gemm", "x w b", "y", {"transB": 1})], tensors, int8=int8), tensors


def results(inputs, outputs):
    x = np.random.default_rng(1).standard_normal((37, inputs), "f4") * np.geomspace(1e-3, 1e3, 37, dtype="f4")[:, None]
    model, tensors = layer(inputs, outputs)
    return x, model, tensors, model.predict({"x": x})


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (67, 131), (128, 72), (429, 70)])
def test_each_sample_has_its_own_scale(inputs, outputs):
    x, model, tensors, found = results(inputs, outputs)
    products = x.astype("f8") @ tensors["w"].T
    errors = np.linalg.norm(found - tensors["b"] - products, axis=1) / np.linalg.norm(products, axis=1)
    assert 0.002 < errors.min() < errors.max() < 0.03
    np.testing.assert_array_equal(found, np.vstack([model.predict({"x": row[None]}) for row in x]))


def test_the_largest_products_do_not_saturate():
    model, tensors = layer(128, 64, extreme=True)
    x = np.ones((20, 128), "f4")
    x[:, 0] = 0
    np.testing.assert_allclose(model.predict({"x": x}), np.tile(127 + tensors["b"], (20, 1)), rtol=0.02)


def test_a_sample_of_zeros_gives_the_bias():
    model, tensors = layer(70, 64)
    np.testing.assert_array_equal(model.predict({"x": np.zeros((1, 70))})[0], tensors["b"])


def test_only_wide_layers_are_offered():
    assert layer(64, 64, int8=())[0].wide_layers() == ["w"]
    assert layer(64, 8, int8=())[0].wide_layers() == []


@pytest.mark.parametrize("rows", [1, 20])
def test_an_overflow_before_the_layer_is_not_rounded_away(rows):
    tensors = {"w": np.ones((64, 64), "f4")}
    model = of_numbers(64, [("Exp", "x", "e"), ("MatMul", "e w", "y")], tensors, int8=["w"])
    x = np.zeros((rows, 64), "f4")
    x[-1, 5] = 1000
    with pytest.raises(ValueError, match=f"row {rows - 1}: "):
        model.predict({"x": x})


def test_a_slice_of_weights_leaves_the_others_out():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((5, 100), "f4"), rng.standard_normal((300, 64), "f4")
    nodes, ends = [("Slice", "w from to", "v"), ("MatMul", "x v", "y")], {"from": np.array([0]), "to": np.array([100])}
    found = of_numbers(100, nodes, {"w": w} | ends, int8=["w"]).predict({"x": x})
    assert 0.002 < np.linalg.norm(found - x @ w[:100]) / np.linalg.norm(found) < 0.03
