import copy
import pickle

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import TBE, Table
from cpu_tbe.formats import BY_NAME
from tests import reference
from tests.reference import FORMATS, HEADERLESS, T


def hard_rows(dim):
    rng = np.random.default_rng(dim)
    rows = [rng.standard_normal((200, dim)) * 10.0**power + shift for power in range(-9, 4) for shift in (0, 3)]
    rows += [-np.abs(rows[-1]), np.abs(rows[-2])]
    rows += [np.full((1, dim), constant) for constant in (0, 1, 0.3, -0.3, 1e-7, 65504)]
    rows += [rng.integers(0, 511, (300, dim)) / 2, rng.integers(0, 31, (300, dim)) / 2]  # ties
    return np.concatenate(rows).astype(np.float32)


def test_every_format_is_covered_here():
    assert sorted(BY_NAME) == sorted(FORMATS + HEADERLESS)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("dim", [1, 2, 3, 6, 8, 41, 64, 130, 287])
def test_integer_bytes_follow_the_recipe(bits, dim):
    values = hard_rows(dim)
    np.testing.assert_array_equal(
        Table.from_float("t", values, f"int{bits}").packed(), reference.quantize(values, bits)
    )


def test_fp16_rounds_as_numpy_does():
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    values = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519.9, 1e-30]])
    values = np.stack([values, -values], axis=1).astype(np.float32)
    table = Table.from_float("t", values, "fp16")
    np.testing.assert_array_equal(table.packed().view(np.uint16), values.astype(np.float16).view(np.uint16))
    rows = np.arange(len(values))
    np.testing.assert_array_equal(TBE([table]).lookup(rows, np.arange(len(rows) + 1)), values.astype(np.float16))


def test_fp8_takes_the_nearest_code_and_the_even_one_on_ties():
    sizes = reference.fp8_values()[:0x78]
    ties = ((sizes[1:] + sizes[:-1]) / 2).astype(np.float32)
    lower = np.arange(len(ties))
    values = np.stack([sizes[:-1], np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), -sizes[1:]], axis=1)
    expected = np.stack([lower, lower, lower + lower % 2, lower + 1, lower + 0x81], axis=1)
    np.testing.assert_array_equal(Table.from_float("t", values, "fp8").packed(), expected)


def test_every_fp8_code_is_looked_up_exactly():
    table = Table.from_packed("t", np.arange(256, dtype=np.uint8)[None], 256, "fp8")
    np.testing.assert_array_equal(TBE([table]).lookup([0], [0, 1])[0], reference.fp8_values())


def test_bf16_rounds_ties_to_even():
    values = np.array([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1 - 2**-8]])
    assert Table.from_float("t", values, "bf16").to_float().tolist() == [[1, 1 + 2**-6, 1 + 2**-7, -1]]


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_and_the_quantization_error(format):
    values = np.random.default_rng(0).standard_normal((100, 37)).astype(np.float32)
    table = Table.from_float("t", values, format)
    np.testing.assert_allclose(table.to_float(), reference.values_of(table), rtol=0, atol=1e-6)
    if format.startswith("int"):
        allowed = np.ptp(values, axis=1, keepdims=True) * (0.5 / (2 ** int(format[3:]) - 1) + 2**-10)
    else:
        allowed = np.maximum(abs(values), 2**-6) * {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-4}[format]
    assert (abs(table.to_float() - values) <= allowed).all()


def test_row_sizes():
    sizes = {format: Table.from_float("t", np.ones((1, 65)), format).nbytes for format in FORMATS}
    assert sizes == {"fp32": 260, "fp16": 130, "bf16": 130, "fp8": 65, "int8": 69, "int4": 37, "int2": 21}


def test_the_worked_row_of_the_specification():
    row = np.array([[0x00, 0x38, 0x00, 0xC4, 0xAA, 0x10]], np.uint8)
    assert TBE([Table.from_packed("t", row, 4, "int4")]).lookup([0], [0, 1]).tolist() == [[1, 1, -4, -3.5]]


@pytest.mark.parametrize("format", FORMATS)
def test_odd_dims(format):
    assert TBE([Table.from_float("t", [[0.5], [-2], [3]], format)]).lookup([0, 2], [0, 2]).tolist() == [[3.5]]


def test_odd_int4_rows_are_exact():
    rows = [[0, 15, 5], [100, 130, 110]]
    assert TBE([Table.from_float("t", rows, "int4")]).lookup([0, 1], [0, 1, 2]).tolist() == rows


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1e39])
@pytest.mark.parametrize("column", [0, 40, 69])
def test_non_finite_weights_name_their_row(format, bad, column):
    values = np.ones((3, 70))
    values[2, column] = bad
    with pytest.raises(cpu_tbe.BadValue, match="table 't': row 2 "):
        Table.from_float("t", values, format)


@pytest.mark.parametrize(
    ("format", "value"),
    [("int8", -70000), ("fp16", -70000), ("int8", 2e7), ("int2", 2e5), ("fp8", 248), ("bf16", 3.4e38)],
)
def test_weights_that_a_format_cannot_hold(format, value):
    values = np.zeros((300_000, 4), np.float32)  # beyond the first block
    values[-1, 1] = value
    with pytest.raises(cpu_tbe.BadValue, match=f"row 299999 spans .*; {format} holds"):
        Table.from_float("t", values, format)


def test_a_maximum_above_fp16_is_fine_while_the_scale_fits():
    assert Table.from_float("t", [[0, 255 * 1024]]).to_float().tolist() == [[0, 255 * 1024]]


@pytest.mark.parametrize("format", ["fp32", "fp16", "bf16", "int8", "int4"])
def test_packed_rows_must_be_finite(format):
    packed = Table.from_float("t", T, format).packed()
    packed[1, 2:4] = 0xFF
    with pytest.raises(cpu_tbe.BadValue, match="row 1 has a non-finite"):
        Table.from_packed("t", packed, 4, format)


@pytest.mark.parametrize("view", [T[:, :3], np.asfortranarray(T), T[::-1], T.astype(">f8"), T.astype(int), T.tolist()])
def test_views_and_other_types_read_like_a_contiguous_copy(view):
    expected = Table.from_float("t", np.array(view, np.float32, order="C"))
    np.testing.assert_array_equal(Table.from_float("t", view).packed(), expected.packed())


def test_tables_own_their_rows_and_start_on_a_cache_line():
    packed = Table.from_float("t", T).packed()
    table = Table.from_packed("t", packed, 4)
    packed[:] = table.packed()[:] = 0
    for twin in (table, copy.copy(table), pickle.loads(pickle.dumps(table))):
        np.testing.assert_allclose(TBE([twin]).lookup([1], [0, 1]), T[1:2], atol=0.04)
        assert twin.data.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table.from_float("t", np.ones(4)), "must have 2 axes"),
        (lambda: Table.from_float("t", [[1, 2], [3]]), "not a rectangular array"),
        (lambda: Table.from_float("t", [["a"]]), "must be numbers"),
        (lambda: Table.from_float("t", np.ones((2, 2), complex)), "must be numbers"),
        (lambda: Table.from_float("t", np.ones((0, 4))), "number of rows must be"),
        (lambda: Table.from_float("t", np.ones((1, 0))), "dim must be a whole number from 1 to 8,192, not 0"),
        (lambda: Table.from_float("t", np.ones((1, 8193))), "not 8193"),
        (lambda: Table.from_float("t", T, "int9"), "unknown format 'int9'; did you mean"),
        (lambda: Table.from_float("t", T, method="best"), "unknown method"),
        (lambda: Table.from_float("", T), "name must be"),
        (lambda: Table.from_float("a\nb", T), "name must be"),
        (lambda: Table.from_packed("t", np.zeros((2, 16), np.uint8), 8), "is 12 uint8 values without padding, not 16"),
        (lambda: Table.from_packed("t", np.zeros((2, 12), np.int8), 8), "not 12 of int8"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(cpu_tbe.Error, match=message):
        make()
