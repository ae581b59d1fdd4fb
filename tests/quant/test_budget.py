"""--budget: within the size, and never worse than the best single format that fits."""

import itertools
import re

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe_quant.precision.budget import cheapest_within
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
from tests.reference import FORMATS


def size(model):
    return sum(table.nbytes for table in model.tbe.tables.values())


def formats(model):
    return {name: table.format for name, table in model.tbe.tables.items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_is_optimal(seed):
    rng = np.random.default_rng(seed)
    sizes = {table: {option: int(rng.integers(1, 50)) for option in "wxyz"} for table in "abcde"}
    costs = {table: {option: float(rng.integers(20)) for option in "wxyz"} for table in "abcde"}

    def total(values, options):
        return sum(values[table][option] for table, option in zip("abcde", options, strict=True))

    budget = sum(min(by_format.values()) for by_format in sizes.values()) + int(rng.integers(80))
    best = min(total(costs, plan) for plan in itertools.product("wxyz", repeat=5) if total(sizes, plan) <= budget)
    plan = cheapest_within(sizes, costs, budget).values()
    assert total(costs, plan) == best and total(sizes, plan) <= budget


@pytest.mark.parametrize("budget", [3600, 5000, 6000, 9000, 12000, 10**19 - 1])
def test_score_drift_is_never_worse_than_a_single_format(tmp_path, budget):
    state, rows = dlrm_state(), dlrm_rows()
    checkpoint, sample = saved(tmp_path, state), write_csv(tmp_path / "rows.csv", rows)
    singles = [converted(checkpoint, "--format", format, config=CONFIG) for format in FORMATS]

    def drift(model):
        return np.sqrt(((model.predict(inputs_of(rows)) - dlrm_scores(state, rows)) ** 2).mean())

    flags = ["--config", tmp_path / "model.toml", "--budget", budget, "--sample", sample]
    out = run("convert", checkpoint, tmp_path / "fit", *flags)
    model = cpu_tbe.Model.load(tmp_path / "fit")
    assert size(model) <= budget
    assert drift(model) <= min(drift(single) for single in singles if size(single) <= budget)
    assert float(re.search(r"score drift (\S+)", out)[1]) == pytest.approx(drift(model), rel=0.01, abs=1e-7)


@pytest.mark.parametrize("sampled", [False, True])
def test_the_bytes_go_where_they_matter(tmp_path, sampled):
    state = {"loud": normal(100, 32) * 100, "quiet": normal(100, 32) / 100, "fixed": normal(10, 32)}
    sample = write_csv(tmp_path / "rows.csv", dict.fromkeys(state, range(10)))
    flags = ["--budget", 3600 + 1200 + 640, *(["--sample", sample] if sampled else [])]
    model = converted(saved(tmp_path, state), *flags, config='tables.fixed.format = "fp16"')
    assert formats(model) == {"loud": "int8", "quiet": "int2", "fixed": "fp16"}


@pytest.mark.parametrize("sampled", [False, True])
def test_a_format_that_cannot_hold_an_unsampled_row_is_not_chosen(tmp_path, sampled):
    weights = normal(100, 8)
    weights[77, 0] = -1e6
    flags = ["--budget", "2kB", *(["--sample", write_csv(tmp_path / "rows.csv", {"t": [1, 2]})] if sampled else [])]
    assert formats(converted(saved(tmp_path, {"t": weights}), *flags)) == {"t": "bf16"}
    weights[77, 0] = np.nan
    assert "row 77 holds nan" in refused(saved(tmp_path, {"t": weights}), *flags)


def test_refusals(tmp_path):
    checkpoint = saved(tmp_path, {"t": normal(100, 32)})
    assert "they take 1,200 bytes" in refused(checkpoint, "--budget", "1kB")
    assert "such as 2GB" in refused(checkpoint, "--budget", "1,5GB")
    assert "leave out --format" in refused(checkpoint, "--budget", "1GB", "--format", "int8")
    assert "needs --budget" in refused(checkpoint, "--sample", "rows.csv")
    assert "line 3" in refused(
        checkpoint, "--budget", "1GB", "--sample", write_csv(tmp_path / "r.csv", {"t": [1, 100]})
    )
