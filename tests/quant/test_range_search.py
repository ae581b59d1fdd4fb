"""The "search" method: the same bytes' layout, less error, and no row worse."""

import numpy as np
import pytest

import cpu_tbe
from tests.quant.commands import converted, normal, saved


def row_errors(weights, format, method):
    table = cpu_tbe.Table.from_float("t", weights, format, method=method)
    reread = cpu_tbe.Table.from_packed("t", table.packed(), table.dim, format)  # refuses a non-finite header
    return ((reread.to_float().astype(np.float64) - weights) ** 2).sum(axis=1)


@pytest.mark.parametrize("format", ["int8", "int4", "int2"])
@pytest.mark.parametrize("dim", [1, 2, 3, 17, 64, 1001])
def test_no_row_is_worse(format, dim):
    rng = np.random.default_rng(dim)
    sizes = 10.0 ** rng.uniform(-9, 4, (300, 1))
    rows = [normal(300, dim) * sizes, normal(300, dim) * sizes / 1000 + sizes, np.ones((300, dim)) * sizes]
    rows += [rng.integers(4, size=(50, dim)), np.zeros((1, dim)), rng.uniform(-65504, 65504, (50, dim))]
    weights = np.concatenate(rows).astype(np.float32)
    assert (row_errors(weights, format, "search") <= row_errors(weights, format, "minmax") * (1 + 1e-12)).all()


@pytest.mark.parametrize(("format", "levels"), [("int4", 15), ("int2", 3)])
def test_it_comes_near_an_exhaustive_search(format, levels):
    weights = np.random.default_rng(0).standard_t(6, (40, 128)).astype(np.float32)
    low, high = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
    best = np.inf
    for bias in (low * share for share in np.linspace(0.1, 1, 40)):
        for scale in ((high * share - bias) / levels for share in np.linspace(0.1, 1, 40)):
            stored = np.clip(np.rint((weights - bias) / scale), 0, levels) * scale + bias
            best = np.minimum(best, ((stored - weights) ** 2).sum(1))
    assert row_errors(weights, format, "search").sum() < 1.03 * best.sum()
    assert best.sum() < 0.85 * row_errors(weights, format, "minmax").sum()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -70000])
def test_it_refuses_what_min_and_max_do(bad):
    with pytest.raises(cpu_tbe.BadValue, match="row 1"):
        cpu_tbe.Table.from_float("t", [[1, 2, 3], [1, bad, 3]], "int4", method="search")


def test_updates_use_the_recorded_method(tmp_path):
    model = converted(saved(tmp_path, {"t": normal(20, 64)}), "--format", "int4", "--method", "search")
    model.warm()
    model.update({"t": (range(20), rows := normal(20, 64, seed=1))})
    searched, plain = (cpu_tbe.Table.from_float("t", rows, "int4", method=m).packed() for m in ("search", "minmax"))
    assert (model.tbe.tables["t"].packed() == searched).all() and (searched != plain).any()
