"""The native readers of JSON and of Arrow, against Python's and Arrow's own."""

import io
import json
import struct
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe_server.protocols.v1.arrow.stream import read_stream
from cpu_tbe_server.protocols.v1.bodies import LOOKUP, parse_body
from cpu_tbe_server.protocols.v1.json_cells import read_json_columns
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import finish
from tests.fuzz.targets import assert_same_values
from tests.server import models
from tests.server.models import INSTANCE, arrow_stream, refused

ranker = cache(models.ranker)
_TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters='"\\'), max_size=20)
_FLOATS = st.floats(1e-150, 1e150) | st.floats(-1e6, -1e-6) | st.floats(0, 1, width=32) | st.just(-0.0)
_SCALARS = st.none() | st.booleans() | st.integers(1 - 2**63, 2**64 - 1) | _FLOATS | _TEXTS


@settings(max_examples=150)
@given(
    st.data(),
    st.lists(_TEXTS, min_size=1, max_size=3, unique=True),
    st.integers(1, 3),
    st.sampled_from([None, 1, "\t"]),
)
def test_usual_json_is_read_natively_as_python_reads_it(data, names, rows, indent):
    cells = st.lists(_SCALARS | st.lists(_SCALARS, max_size=3), min_size=rows, max_size=rows)
    columns = {name: data.draw(cells) for name in names}
    records = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for body in ({"inputs": columns}, {"instances": records}):
        assert_same_values(
            read_json_columns(json.dumps(body, indent=indent, ensure_ascii=False).encode(), 3, 99)[0], columns
        )


@pytest.mark.parametrize(
    "value",
    [b"01", b"1.", b".5", b"-", b"+1", b"1e", b"1e999", b"1e-999", b"0x1", b"nul", b"nulll", b"False", b"NaN", b"1 2",
     b"[1,]", b"[,1]", b"[[1]]", b"{}", b'"\x01"', b'"\\n"', b'"\xc3"', b'"', b"", b"1,", b"18446744073709551616",
     b"-9223372036854775809", b"0.1234567890123456789012", b"1\x0c"],
)  # fmt: skip
def test_anything_else_is_left_to_msgspec(value):
    for body in (b'{"inputs": {"a": [1, %s]}}', b'{"instances": [{"a": 1}, {"a": %s}]}'):
        assert read_json_columns(body % value, 3, 99) is None


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (b'{"instances": [{"history": 1}], "instances": [{"history": 2}]}', [2]),
        (b'{"instances": [{"history": 1}], "\\u0069nstances": [{"history": 2}]}', [2]),
        (b'{"instances": [{"history": 1, "history": 2}]}', [2]),
        (b'{"instances": [{"history": 1, "user": "a"}, {"user": "b", "history": 2}]}', [1, 2]),
        (b'{"inputs": {"history": [1], "history": [2]}}', [2]),
        (b'{"context": {"user": "\\"inputs\\": {"}, "inputs": {"hist\\u006fry": [3]}}', [3]),
    ],
)
def test_keys_that_repeat_move_or_hide_mean_what_they_do_in_json(body, rows):
    result = finish(parse_body(ranker(), Limits(), LOOKUP, body)).query.run()
    np.testing.assert_array_equal(result.embeddings["history"], models.ITEMS[rows])


def read(stream, **limits):
    return finish(read_stream(memoryview(stream), frozenset("ab"), Limits(**limits)))[0]


WORDS = ["é", None, "", "a text of more than twelve bytes", "\U0010ffff"]
ARRAYS = [
    *(pa.array([np.iinfo(t).min, None, np.iinfo(t).max, 0, 1], pa.from_numpy_dtype(t)) for t in "bhiqBHIQ"),
    *(pa.array(np.array([-1.5, 6e-8, 65504, np.inf, np.nan], t)) for t in ("f2", "f4", "f8")),
    *(pa.array(WORDS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *(pa.array([b"\xff", None, b"", b"\0" * 13, b"a"], t) for t in (pa.binary(), pa.large_binary(), pa.binary_view())),
    pa.array([True, None, False, True, True]),
    pa.nulls(5),
    pa.array(WORDS).dictionary_encode(null_encoding="encode"),
    pa.DictionaryArray.from_arrays(pa.array([1, None, 0, 1, 1], pa.uint8()), [7.5, 8]),
]  # fmt: skip


@pytest.mark.parametrize("values", ARRAYS, ids=lambda array: str(array.type))
def test_each_arrow_type_reads_as_arrow_reads_it(values):
    mask = pa.array([False, True, False, False])
    lists = [kind.from_arrays([0, 2, 3, 3, 5], values, mask=mask) for kind in (pa.ListArray, pa.LargeListArray)]
    for column in (values, *lists, pa.FixedSizeListArray.from_arrays(values[1:], 2, mask=mask[:2])):
        for table in (pa.table({"a": column, "b": column}), pa.table({"b": column[1:]}), pa.table({"a": column[:0]})):
            for rows in (None, 2):
                assert_same_values(read(arrow_stream(table, max_chunksize=rows)), table.to_pydict())


def test_each_batch_may_have_another_dictionary():
    table = pa.table(
        {"a": pa.chunked_array([pa.array(words).dictionary_encode() for words in (["x", "y"], ["y", "z"])])}
    )
    assert_same_values(read(arrow_stream(table)), {"a": list("xyyz")})


def test_streams_from_pandas_and_polars_score_as_in_the_library(http):
    columns = {name: [value] * 3 for name, value in INSTANCE.items()} | {"user": ["cy", "eve", "ann"]}
    want, written = ranker().predict(columns).tolist(), io.BytesIO()
    pl.DataFrame(columns).with_columns(pl.col("user").cast(pl.Categorical)).write_ipc_stream(written)
    for body in (
        written.getvalue(),
        arrow_stream(pa.Table.from_pandas(pd.DataFrame(columns).astype({"user": "category"}))),
    ):
        assert http.post("/v1/models/ctr:predict", content=body).json()["outputs"] == want
    options = json.dumps({"context": {"age": columns.pop("age")[0]}, "outputs": ["score"]}).encode()
    assert (
        http.post("/v1/models/ctr:predict", content=options + arrow_stream(pa.table(columns))).json()["outputs"] == want
    )
    assert "stream format" in refused(
        http.post("/v1/models/ctr:predict", content=b"ARROW1\0\0" + body), 400, "invalid_input"
    )


def repeated_views(count, size):
    views = pa.py_buffer(struct.pack("<i4sii", size, b"aaaa", 0, 0) * count)
    return pa.Array.from_buffers(pa.string_view(), count, [None, views, pa.py_buffer(b"a" * size)])


def one_column(array, **options):
    return arrow_stream(pa.table({"a": array}), pa.ipc.IpcWriteOptions(**options))


def nested(depth):
    return pa.int8() if not depth else pa.list_(nested(depth - 1))


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (lambda: one_column(pa.nulls(10**6)), "max-batch"),
        (lambda: one_column(pa.ListArray.from_arrays([0, 5 * 10**6], pa.nulls(5 * 10**6))), "max-json-values"),
        (lambda: one_column(pa.DictionaryArray.from_arrays(np.zeros(60_000, "i1"), ["a" * 10**5])), "max-body-bytes"),
        (lambda: one_column(repeated_views(60_000, 10**5)), "max-body-bytes"),
        (lambda: one_column(np.zeros(60_000), compression="zstd"), "compressed"),
        (lambda: one_column([1], metadata_version=pa.ipc.MetadataVersion.V4), "version 5"),
        (lambda: one_column(pa.RunEndEncodedArray.from_arrays([60_000], ["a" * 10**5])), "not taken"),
        (lambda: one_column(pa.array([None], nested(2))), "not taken"),
        (lambda: one_column(pa.array([None], nested(60))), "not taken"),
        (lambda: one_column(pa.ListViewArray.from_arrays([0, 0], [1, 1], [1])), "not taken"),
        (lambda: one_column([{"x": 1}]), "not taken"),
        (lambda: one_column(np.array([1], "M8[s]")), "not taken"),
        (lambda: one_column(pa.array([1], pa.int8()).cast(pa.bool8())), "not taken"),
        (lambda: arrow_stream(pa.table({"a": np.arange(5000)}), max_chunksize=1), "4,096 messages"),
        (lambda: arrow_stream(pa.table([[1], [2]], ["a", "a"])), "two columns"),
        (lambda: arrow_stream(pa.table({"c": [1]})), "unknown column"),
        (lambda: one_column(["abc"]).replace(b"abc", b"\xed\xa0\x80"), "not UTF-8"),
        (lambda: one_column(["abc"]).replace(b"abc", b"\xe0\x80\x80"), "not UTF-8"),
        (lambda: one_column(["a" * 77]).replace(b"\x4d\0\0\0a", b"\x63\0\0\0a"), "offset"),
        (lambda: one_column(pa.DictionaryArray.from_arrays([0, 2], ["x", "y"], safe=False)), "index"),
        (lambda: one_column([1]) * 2, "follows"),
        (lambda: one_column([1])[:-9], "cut short"),
    ],
)  # fmt: skip
def test_a_stream_that_is_unsound_or_would_grow_is_refused(stream, words):
    with pytest.raises(cpu_tbe.Error, match=words):
        read(stream())


def test_texts_that_repeat_are_read_off_the_event_loop_and_up_to_the_limit():
    stream = one_column(repeated_views(1000, 10_000))
    costs = list(read_stream(memoryview(stream), frozenset("a"), Limits()))
    assert max(costs[1:]) == np.inf
    assert read(stream, max_body_bytes=10**7).rows == 1000
    with pytest.raises(cpu_tbe.Error, match="max-body-bytes"):
        read(stream, max_body_bytes=10**7 - 1)
