"""Input transforms against Python's reader arithmetic and the xxhash package."""

import bisect
import datetime
import decimal
import math

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import InputConfig

ROWS = 1009
integers = st.integers(-(2**63), 2**64 - 1)
many = settings(max_examples=300)


def for_scores(reader, data, context=None, keep_faults=False):
    return reader.encode(data, context, reader.everything, keep_faults)


def encoder(vocabulary=None, dense=None, **feature):
    config = {"features": {"f": {"table": "t", **feature}}, "dense": dense and {"columns": ["d"], **dense}}
    vocabularies = {} if vocabulary is None else {"f": Vocabulary.of(vocabulary)}
    return Encoder(msgspec.convert(config, InputConfig), {"t": ROWS}, vocabularies)


def bags(column, context=None, others=None, **options):
    batch = encoder(**options).encode({"f": column, **(others or {})}, context)
    return [reader.tolist() for reader in np.split(batch.ids, batch.offsets[1:-1])]


def rows(column, **options):
    return [row for (row,) in bags(column, **options)]


def dense(column, **options):
    return for_scores(encoder(dense=options or {"shift": 0}, optional=True, missing=0), {"d": column}).dense[:, 0]


@many
@given(st.lists(integers, min_size=1))
def test_integers_modulo_rows(values):
    expected = [value % ROWS for value in values]
    for column in (values, [str(v) for v in values], [f" {v:+}.00\t" for v in values], pa.array(map(str, values))):
        assert rows(column, ids="int") == expected


@many
@given(st.lists(st.integers(0, 2**64 - 1), min_size=1))
def test_hex_modulo_rows(values):
    for pattern in ("{:x}", "{:016X}", " {:#x} "):
        assert rows([pattern.format(value) for value in values], ids="hex") == [value % ROWS for value in values]


@many
@given(st.lists(st.text(max_size=90).filter(lambda text: text.encode().strip()) | integers, min_size=1))
def test_the_hash_is_xxh64(values):
    assert rows(values, ids="hash") == [xxhash.xxh64_intdigest(str(v).encode().strip()) % ROWS for v in values]


@many
@given(
    st.floats(-1e250, 1e250).filter(lambda x: not 0 < abs(x) < 1e-250), st.sampled_from(["{!r}", "{:.17e}", "{:.6E}"])
)
def test_text_is_read_to_the_last_bit_of_a_float64(value, pattern):
    exact = float(text := pattern.format(value))
    assert rows([text], ids="bucket", boundaries=[exact, math.nextafter(exact, math.inf)]) == [1]


def test_long_and_halfway_decimals_round_as_in_python():
    rng, texts = np.random.default_rng(0), ["90071992547409930e-1", "0e400", "1e-400", "2.4703282292062328e-324"]
    with decimal.localcontext(prec=2000):
        for value in np.ldexp(1 + rng.random(400), [*rng.integers(-1074, 1022, 200), *range(-100, 100)]).tolist():
            halfway = (decimal.Decimal(value) + decimal.Decimal(math.nextafter(value, math.inf))) / 2
            for near in (halfway, halfway.next_plus(), -halfway.next_minus()):
                texts += [f"{near:e}", f"{near:f}", f"{near:.18e}", f"{near:.17e}"]
    batch = for_scores(encoder(table="", ids="double", length=1), {"f": texts})
    assert batch.ids.view("f8").tolist() == [*map(float, texts)]


def test_buckets():
    values, boundaries = [-5, 0, 0.1, 0.3, 9.99, 10, 1e9], [0, 0.1, 10]
    for column in (values, [str(value) for value in values], np.array(values)):
        assert rows(column, ids="bucket", boundaries=boundaries) == [bisect.bisect_right(boundaries, v) for v in values]


@pytest.mark.parametrize("written", [lambda b: b, lambda b: float(np.float32(b))], ids=["short", "from a tensor"])
def test_a_value_on_a_boundary_is_on_it_in_float32_and_as_text(written):
    steps = [step / 100 for step in range(-300, 300)]
    narrow, options = np.array(steps, np.float32), {"ids": "bucket", "boundaries": [written(step) for step in steps]}
    for column in (steps, narrow, narrow.tolist(), [str(value) for value in narrow]):
        assert rows(column, **options) == list(range(1, 601))
    assert rows(np.nextafter(narrow, np.float32(-9)), **options) == list(range(600))


def test_boundaries_finer_than_float32_stay_exact():
    boundaries = [1e-50, 0.69999999, 0.7, 1.000000001, 1_700_000_128, 1e300]
    values = [0, 0.69999998, 1, 1_700_000_127, 1_700_000_128]
    assert rows(values, ids="bucket", boundaries=boundaries) == [bisect.bisect_right(boundaries, v) for v in values]


@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_float_that_may_have_been_rounded_is_no_id_however_it_is_held(kind):
    limit = 2 ** (np.finfo(kind).nmant + 1)
    for hold in (lambda a: a, list, lambda a: [a], lambda a: [pd.Series(a)], lambda a: [pa.array(a)]):
        assert bags(hold(np.array([limit - 1], kind)), ids="int") == [[(limit - 1) % ROWS]]
        with pytest.raises(cpu_tbe.BadId, match=f"{limit}.0 is not an exact integer"):
            bags(hold(np.array([limit], kind)), ids="int")
    assert dense([kind(limit)]) == [limit]


def test_a_decimal_hashes_alike_beside_longer_ones():
    values = [decimal.Decimal("1"), decimal.Decimal("1.5")]
    assert rows(pd.Series(values), ids="hash") == rows(["1", "1.5"], ids="hash")


def test_vocabularies():
    words = ["Comedy", "Drama", "(no genres listed)", "Ü", "7"]
    assert rows([*reversed(words), 7, " Drama "], ids="vocab", vocabulary=words) == [4, 3, 2, 1, 0, 4, 1]
    numbers = [193609, -1, 0, -(2**63)]
    assert rows([-1, "193609.0", 0.0, -(2**63)], ids="vocab", vocabulary=numbers) == [1, 0, 2, 3]
    for unknown in (2**64 - 1, 2**63):  # the same bits as an entry
        with pytest.raises(cpu_tbe.BadId, match=f"row 0: {unknown} is not in the vocabulary"):
            rows([unknown], ids="vocab", vocabulary=numbers)


@pytest.mark.parametrize(("rule", "expected"), [("skip", [0]), (9, [0, 9, 9]), (-1, [0, -1, -1])])
def test_unknown_values_take_their_rule_and_are_counted(rule, expected):
    reader = encoder(["a"], ids="vocab", unknown=rule, missing=3)
    assert reader.encode({"f": [["a", "A", "ab"]]}).ids.tolist() == expected
    assert reader.unknown_values == 2
    with pytest.raises(cpu_tbe.BadId, match="not in the vocabulary"):  # or an update would overwrite the stand-in row
        reader.rows_for("f", ["b"])


@pytest.mark.parametrize(("missing", "empty"), [(None, []), (-1, []), (7, [7])])
def test_several_values_in_a_cell(missing, empty):
    expected = [[1, 2, 3], [4], empty, empty, [5, 6]]
    texts, lists = ["1|2|3", "4", "", None, " 5 ||6|"], [[1, 2, 3], [4], [], None, [5, 6]]
    kinds = (pa.list_(pa.int16()), pa.large_list(pa.uint64()), pa.list_view(pa.int64()))
    for column in (texts, lists, pa.array(texts), pl.Series(lists), *(pa.array([[0], *lists], k)[1:] for k in kinds)):
        assert bags(column, separator="|", missing=missing) == expected


def test_missing_values():
    assert bags([None, "", "  ", [], [3, None]], missing=7) == [[7], [7], [7], [7], [3, 7]]
    assert bags([[], [-1, 2]]) == [[], [-1, 2]]
    for column in ([1, None], ["1", ""], pa.array([1, None]), pd.Series([1, None]), pa.array([[1], None])):
        with pytest.raises(cpu_tbe.BadValue, match="column 'f', row 1: the value is null or empty"):
            bags(column)


def test_every_kind_of_column_reads_alike():
    values = [5, 0, 1008]
    columns = [tuple(values), [np.int8(5), np.float32(0), np.str_("1008")], [b"5", b"0", b"1008"]]
    columns += [np.array(values, dtype) for dtype in ("i2", ">u4", "f2", "f8", object, "U4", "S4")]
    columns += [np.array([5, 9, 0, 9, 1008])[::2], np.array(values)[:, None], pd.Series(values, dtype="category")]
    columns += [pa.chunked_array([[5], [], [0, 1008]]), pa.array(values).cast(pa.decimal128(22, 2)), pl.Series(values)]
    text = pa.array(["x", *map(str, values)])[1:]
    columns += [text, text.cast(pa.large_string()), text.cast(pa.string_view()), text.dictionary_encode()]
    for column in columns:
        assert rows(column) == values


def test_frames_may_have_further_columns_and_requests_may_not():
    columns = {"f": [3, 4], "note": ["a", "b"]}
    for frame in (pa.table(columns), pa.record_batch(columns), pd.DataFrame(columns), pl.DataFrame(columns)):
        assert encoder().encode(frame).ids.tolist() == [3, 4]
    with pytest.raises(cpu_tbe.UnknownName, match="unknown column 'note'"):
        encoder().encode(columns)
    with pytest.raises(cpu_tbe.InvalidInput, match="two columns are named 'f'"):
        encoder().encode(pa.table([[1], [2]], names=["f", "f"]))


def test_weights():
    reader = encoder(["a", "b"], ids="vocab", unknown="skip", separator="|", weights="w", missing=0)
    batch = reader.encode({"f": ["a|zzz|b", ["b"], None], "w": [[0.5, 9, -2], "1e1", ""]})
    assert (batch.ids.tolist(), batch.weights.tolist()) == ([0, 1, 1, 0], [0.5, -2, 10, 1])
    for weights, message in (("1", "exactly one weight"), ("1|2|3", "exactly one weight"), ("1|1e39", "not a finite")):
        with pytest.raises(cpu_tbe.BadValue, match=f"column 'w', row 0: .*{message}"):
            reader.encode({"f": ["a|b"], "w": [weights]})
    with pytest.raises(cpu_tbe.InvalidInput, match="column 'w' is absent"):
        encoder(weights="w", optional=True).encode({"f": [1]})


def test_dense_steps():
    found = dense([None, "", 3, "2.5e0", True], missing=1, log_shift=2, shift=-1, scale=[10])
    np.testing.assert_allclose(found, (np.log(np.array([1, 1, 3, 2.5, 1]) + 2) - 1) * 10, rtol=1e-7)
    assert dense([".5", "5.", "-0.001", "+1E3", "0" * 40 + "7", "1" + "0" * 30]).tolist() == pytest.approx(
        [0.5, 5, -0.001, 1000, 7, 1e30]
    )


@pytest.mark.parametrize(
    "value",
    ["nan", "inf", math.nan, math.inf, "1,5", "1 2", "e5", ".", "-", "1e", "5e1.", "1e999", 1e39, "0x1", [1, 2], {}],
)
def test_bad_dense_values(value):
    with pytest.raises(cpu_tbe.BadValue, match="column 'd', row 1: "):
        dense([1, value])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *(("row", v) for v in (ROWS, -2, 2**32 + 1, 2**64 - 1, "1.5", 1.5, True, "1e2", "\u0661", [[1]], {"a": [1]})),
        *(
            ("int", v)
            for v in (
                str(2**64),
                "9" * 30,
                2.0**53,
                math.nan,
                "--1",
                "+",
                2**64,
                datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
            )
        ),
        *(("hex", v) for v in ("1" * 17, "xyz", "0x", "-1", 1.0, "\ud800")),
        *(("hash", v) for v in (0.5, False, object())),
    ],
    ids=lambda value: ascii(value).partition(" at 0x")[0],
)
def test_bad_ids_name_their_column_and_row(kind, value):
    with pytest.raises(cpu_tbe.InvalidInput, match="column 'f', row 1: "):
        bags(["1", value, "2"], ids=kind)


def test_float32_ids_that_may_have_lost_digits_are_refused():
    with pytest.raises(cpu_tbe.BadId, match="not an exact integer"):
        rows(np.array([2**24 + 1], np.float32), ids="int")


def test_faults_can_be_kept_beside_the_good_rows():
    batch = encoder().encode({"f": [1, "x", 2, [3, 5000]]}, keep_faults=True)
    assert [(fault.row, fault.column) for fault in batch.faults] == [(1, "f"), (3, "f")]
    assert "id 5000 is outside table 't', [0, 1009)" in batch.faults[1].problem
    assert (batch.ids.tolist(), batch.offsets.tolist()) == ([1, 2, 3], [0, 1, 1, 2, 3])


def test_records_and_context():
    reader = encoder(dense={"missing": 9, "optional": True})
    batch = for_scores(reader, [{"d": 1}, {}, {"d": 3}], {"f": [4, 5]})
    assert (batch.dense.ravel().tolist(), batch.bags.tolist(), batch.ids.tolist()) == ([1, 9, 3], [1], [4, 5])
    assert for_scores(reader, []).size == for_scores(reader, [], {"f": 1}).size == reader.encode([]).size == 0
    with pytest.raises(cpu_tbe.InvalidInput, match="row 1 lacks column 'f'"):
        for_scores(reader, [{"f": 1, "d": 1}, {"d": 1}])
    with pytest.raises(cpu_tbe.BadId, match="context column 'f': 'x'"):
        for_scores(reader, [{}], {"f": "x"}, keep_faults=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"f": [1], "d": [1, 2]}, "has 1 rows, but 'd' has 2"),
        ({"f": "12", "d": [1, 2]}, "must be a list with a value for each row"),
        ({"f": 1, "d": 1}, "must be a list"),
        ([{"f": 1, "d": 1}, 5], "row 1 must map column names"),
        ({"f": pa.array([{"a": 1}]), "d": [1]}, "holds struct"),
        ({1: [1]}, "unknown column 1"),
        (None, "expected a mapping"),
        (pl.LazyFrame({"f": [1], "d": [1]}), "not LazyFrame"),
        ({"f": pd.DataFrame({"a": [1]}), "d": [1]}, "must be a list"),
    ],
)
def test_malformed_batches(data, message):
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        for_scores(encoder(dense={"missing": 0}), data)


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("0123456789|.e- a\0é", max_size=300)
    | st.binary(),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(), inner),
)


@many
@given(st.lists(st.tuples(anything, anything), max_size=5), st.sampled_from(["row", "int", "hex", "hash"]))
def test_any_value_gives_rows_in_range_or_a_refusal_and_spoils_no_neighbour(pairs, kind):
    reader = encoder(ids=kind, separator="|", weights="w", missing=0)
    records = [{"f": value, "w": weight} for value, weight in [*pairs, ("1", 2)]]
    try:
        batch = reader.encode(records, keep_faults=True)
    except cpu_tbe.InvalidInput as error:
        assert "integers must fit 64 bits" in str(error)
        return
    assert ((batch.ids >= -1) & (batch.ids < ROWS)).all()
    assert np.isfinite(batch.weights).all()
    assert (batch.ids[batch.offsets[-2] :].tolist(), batch.weights[-1]) == (rows(["1"], ids=kind), 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": ROWS}, "features.f.missing is 1009"),
        ({"separator": "||"}, "one ASCII character"),
        ({"ids": "vocab"}, "a vocabulary go together"),
        ({"ids": "vocab", "vocabulary": ["a", " a"]}, "holds 'a' twice"),
        ({"ids": "vocab", "vocabulary": list(range(ROWS + 1))}, "has 1010 entries"),
        ({"ids": "bucket", "boundaries": [2, 1]}, "finite and increasing"),
        ({"unknown": "skip"}, "applies only to"),
        ({"dense": {"missing": 0, "log_shift": 0}}, "must be above 0"),
        ({"dense": {"scale": [1, 2]}}, "2 entries for 1 columns"),
    ],
)
def test_config_mistakes(options, message):
    with pytest.raises(cpu_tbe.ConfigError, match=message):
        encoder(**options)


TEXTS, BAGS = ["a", None, "bb", "a"], [["a", "b"], None, [], ["c", None]]
CODED = pa.dictionary(pa.int8(), pa.string())
NUMERALS = [str(number) for number in range(200)]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (pd.Series(TEXTS, dtype="category")[::-1], TEXTS[::-1]),
        (pd.Series([2**63 + 5, "a", math.nan, pd.NA], dtype=object), [2**63 + 5, "a", None, None]),
        (pd.Series([2**60 + 1, None], dtype="Int64").tolist(), [2**60 + 1, None]),
        (pd.Series([1, 0], dtype="Sparse[int]"), [1, 0]),
        (pl.Series(TEXTS, dtype=pl.Object), TEXTS),
        (pl.Series([2**63, None], dtype=pl.Int128), [2**63, None]),
        (pl.Series(BAGS, dtype=pl.List(pl.Categorical))[1:], BAGS[1:]),
        (pa.array(BAGS, pa.list_(pa.string_view())), BAGS),
        (pa.chunked_array([pa.array(NUMERALS[:100], CODED), pa.array(NUMERALS[100:], CODED)]), NUMERALS),
        (np.array(["a", "bb"], "T"), ["a", "bb"]),
    ],
)
def test_a_column_of_any_type_reads_as_its_values(column, values):
    assert bags(column, ids="hash", missing=3) == bags(values, ids="hash", missing=3)


def test_decimal_ids():
    assert rows(pa.array([0, 5], pa.decimal128(38, 10)), ids="int") == [0, 5]
