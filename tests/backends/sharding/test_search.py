"""Shards give the very answer that the whole table does."""

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import TBE, Model, Table
from tests.backends.sharding.models import random_update, split


def assert_same(found, expected):
    assert found.ids.tolist() == expected.ids.tolist()
    np.testing.assert_array_equal(found.scores, expected.scores)


@pytest.mark.parametrize("by", ["table", "row"])
def test_shards_answer_as_the_whole_does(folders, by):
    whole, sharded = (Model.load(folders[name], threads=1).tbe for name in ("whole", by))
    rng = np.random.default_rng(0)
    update = random_update(whole, rng)
    for tbe in (whole, sharded):
        tbe.update(update)
    for name in ("large", "mapped", "hashed", "tiny", "emptied"):
        table = whole.tables[name]
        queries, some = rng.standard_normal((3, table.dim)), rng.integers(0, table.rows, (2, table.rows // 2))
        options = {"k": 12, "exclude": [some[0], [], some[0]], "allow": [None, some[1], some[1]]}
        assert_same(sharded.search(name, queries, **options), whole.search(name, queries, **options))


def test_keys_in_row_shards(tmp_path):
    rng = np.random.default_rng(1)
    table = Table.from_float("t", rng.standard_normal((50, 11)), keys=[f"k{n}" for n in range(50)], capacity=100)
    (whole := Model.from_tbe(TBE([table]))).save(tmp_path / "whole")
    sharded, queries = Model.load(split(tmp_path / "whole", tmp_path / "rows", "row")), rng.standard_normal((2, 11))
    update = {"keys": [f"new{n}" for n in range(30)], "rows": rng.standard_normal((30, 11)), "delete": ["k3", "k40"]}
    for model in (whole, sharded):
        model.update({"t": update})
        model.update({"t": {"delete": ["k35", "new29"]}})
    found = sharded.tbe.search("t", queries, 90, exclude=[["k7"], []])
    assert_same(found, whole.tbe.search("t", queries, 90, exclude=[["k7"], []]))
    assert np.isfinite(found.scores).sum(axis=1).tolist() == [75, 76]


def test_column_shards_are_refused(folders):
    with pytest.raises(cpu_tbe.InvalidInput, match="'large' is sharded by columns"):
        Model.load(folders["column"]).tbe.search("large", np.ones((1, 11)))
