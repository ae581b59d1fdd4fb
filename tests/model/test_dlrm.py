"""The trained DLRM against PyTorch's own scores, from raw Criteo rows."""

import numpy as np
import pyarrow as pa
import pytest

import cpu_tbe


@pytest.fixture(scope="module")
def model(dlrm):
    return cpu_tbe.Model.load(dlrm["int8"])


def first(holdout, rows):
    return {name: values[:rows] for name, values in holdout.items()}


@pytest.mark.parametrize("format", ["fp32", "int8"])
@pytest.mark.parametrize("verify", [False, True])
def test_scores_match_pytorch(dlrm, holdout, expected, format, verify):
    scores = cpu_tbe.Model.load(dlrm[format], verify=verify).predict(holdout)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected[format], rtol=0, atol=1e-6)


def test_every_shape_of_input_gives_the_same_bits(model, holdout):
    columns = first(holdout, 100)
    typed = {n: [int(v) if v and n[0] != "C" else v or None for v in values] for n, values in columns.items()}
    records = [dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)]
    arrays = {name: np.array(values) if name[0] == "C" else values for name, values in columns.items()}
    reverse = dict(reversed(columns.items()))
    for other in (typed, records, arrays, reverse, pa.table(typed), pa.table(holdout).slice(0, 100)):
        np.testing.assert_array_equal(model.predict(other), model.predict(columns))


def test_a_score_depends_on_neither_its_batch_nor_the_threads(dlrm, model, holdout):
    whole = model.predict(holdout)
    assert whole[0] == pytest.approx(0.065526, abs=1e-6)
    for rows in (0, 1, 2, 5, 6, 7, 49, 53):
        np.testing.assert_array_equal(model.predict(first(holdout, rows)), whole[:rows])
    for threads in (1, 2):
        np.testing.assert_array_equal(cpu_tbe.Model.load(dlrm["int8"], threads=threads).predict(holdout), whole)


def test_context_equals_repeating_the_values(model, holdout):
    columns = first(holdout, 9)
    context = {name: columns.pop(name)[0] for name in ("I1", "I5", "C1", "C7", "C26")}
    repeated = columns | {name: [value] * 9 for name, value in context.items()}
    np.testing.assert_array_equal(model.predict(columns, context), model.predict(repeated))
    with pytest.raises(cpu_tbe.InvalidInput, match="'C1' is both in the context and in the instances"):
        model.predict(repeated, {"C1": "00"})


def test_log_of_zero(model, holdout):
    columns = first(holdout, 2)
    assert model.encode(columns | {"I2": [0, -3]}, outputs=["score"]).dense[1, 1] == 0
    with pytest.raises(cpu_tbe.BadValue, match="column 'I2', row 1: -4 has no logarithm; it must be above -4"):
        model.predict(columns | {"I2": [0, -4]})


def test_hex_ids_that_look_like_numbers(model):
    assert model.rows_for("C3", ["623049e6", "00000123"]).tolist() == [0x623049E6 % 1999, 0x123 % 1999]
    with pytest.raises(cpu_tbe.BadId, match="123 is not text of 1 to 16 hex digits"):
        model.rows_for("C3", [123])


def test_unknown_and_absent_columns(model, holdout):
    columns = first(holdout, 2)
    with pytest.raises(cpu_tbe.UnknownName, match="unknown column 'C27'"):
        model.predict(columns | {"C27": ["", ""]})
    del columns["C4"]
    with pytest.raises(cpu_tbe.InvalidInput, match="column 'C4' is absent"):
        model.predict(columns)


def test_an_update_moves_the_score_and_survives_a_save(dlrm, holdout, tmp_path):
    model, columns = cpu_tbe.Model.load(dlrm["int8"]), first(holdout, 1)
    before = model.predict(columns)
    assert model.update({"t_cat_0": (model.rows_for("C1", columns["C1"]), np.ones((1, 16)))}) == 1
    assert model.predict(columns) != before
    assert cpu_tbe.Model.load(dlrm["int8"]).predict(columns) == before
    model.save(tmp_path / "next")
    assert cpu_tbe.Model.load(tmp_path / "next").predict(columns) == model.predict(columns)


def test_an_overflow_is_an_error_not_a_score(dlrm, holdout):
    model = cpu_tbe.Model.load(dlrm["fp32"])
    model.update({name: (range(t.rows), np.full((t.rows, 16), 1e30)) for name, t in model.tbe.tables.items()})
    with pytest.raises(cpu_tbe.BadValue, match="row 0: the score is NaN: the model overflows float32"):
        model.predict(first(holdout, 3))
