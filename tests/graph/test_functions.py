"""Our vector forms of the usual functions, against float64."""

import math

import numpy as np
import pytest

from tests.graph.graphs import of_numbers

MAGNITUDES = np.concatenate([[0], np.geomspace(1e-37, 3e38, 1499), np.linspace(0, 12, 1500), np.arange(1000) / 2])
X = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype("f4").reshape(-1, 8)


def computed(operator, x):
    model = of_numbers(8, [(operator, "x", "y")])
    found = model.run(model.encode({"x": x}, outputs=["y"]), ["y"], check=False).outputs["y"]
    alone = [
        model.run(model.encode({"x": row[None]}, outputs=["y"]), ["y"], check=False).outputs["y"] for row in x[::9]
    ]
    np.testing.assert_array_equal(np.vstack(alone), found[::9])
    return found


@pytest.mark.parametrize(
    ("operator", "exact", "absolute"),
    [
        ("Exp", np.exp, 2e-38),
        ("Log", np.log, 1e-7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 2e-38),
        ("Tanh", np.tanh, 0),
        ("Erf", np.vectorize(math.erf), 2e-7),
        ("Sqrt", np.sqrt, 0),
        ("Softplus", lambda x: np.logaddexp(x, 0), 2e-7),
    ],
)
def test_a_function_is_within_a_few_roundings(operator, exact, absolute):
    with np.errstate(all="ignore"):
        expected = exact(X.astype("f8")).astype("f4")
    np.testing.assert_allclose(computed(operator, X), expected, rtol=5e-7, atol=absolute)


@pytest.mark.parametrize(("operator", "exact"), [("Round", np.rint), ("Floor", np.floor), ("Ceil", np.ceil)])
def test_rounding_is_exact(operator, exact):
    np.testing.assert_array_equal(computed(operator, X), exact(X))


@pytest.mark.parametrize("operator", ["Exp", "Log", "Sigmoid", "Tanh", "Erf", "Relu", "Floor", "Softmax"])
def test_no_function_hides_a_nan(operator):
    model = of_numbers(2, [("Sqrt", "x", "root"), (operator, "root", "y")])
    with pytest.raises(ValueError, match="row 1: output 'y' is NaN"):
        model.predict({"x": [[1, 2], [-1, 2]]})
