"""The tokenizer against Python's csv module."""

import csv
import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cpu_tbe.datafiles import tokenizer as t

VALUES = st.text('ab1 ,;\t"\r\né', max_size=20)
TABLES = st.lists(st.tuples(st.just("x"), VALUES, VALUES), max_size=8)
SLOTS = np.arange(3)


def written(rows, separator, end):
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line, delimiter=separator, lineterminator="\r\n").writerow(row)
        lines.append(line.getvalue()[:-2] + end)
    return "".join(lines)


def split(text, separator):
    records = t.Records(text, t.Dialect(ord(separator)), SLOTS)
    columns = [column.view("binary").to_pylist() for column in records.columns(np.arange(len(records.table)))]
    return records.table, list(zip(*columns, strict=True))


@settings(max_examples=300)
@given(TABLES, st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n", "\r"]))
def test_values_and_line_numbers_match_the_csv_module(rows, separator, end):
    text = written(rows, separator, end)
    table, found = split(text.encode(), separator)
    assert [tuple(value.decode() for value in row) for row in found] == rows
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    assert table[:, t.LINE].tolist() == [0, *(reader.line_num for _ in reader)][:-1]
    assert set(table[:, t.STATUS]) <= {t.DATA, t.FIRST_ONLY}


@given(st.lists(st.text('a,"\\\n', max_size=12), min_size=3, max_size=3))
def test_backslash_escapes_match_the_csv_module(row):
    line = io.StringIO()
    csv.writer(line, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL).writerow(row)
    assert t.fields_of(line.getvalue().encode(), t.Dialect(ord(","), t.ESCAPED_QUOTES)) == row


@settings(max_examples=500)
@given(st.text('a ,"\r\n', max_size=60).map(str.encode), st.integers(0, 60))
def test_a_cut_changes_no_record_even_of_malformed_text(text, size):
    end = t.whole_records(text[:size], t.Dialect(ord(",")))
    (whole, values), (first, before), (second, after) = (split(part, ",") for part in (text, text[:end], text[end:]))
    assert before + after == values
    assert [*first[:, t.STATUS], *second[:, t.STATUS]] == whole[:, t.STATUS].tolist()
    assert [*first[:, t.LINE], *(second[:, t.LINE] + t.count_lines(text[:end]))] == whole[:, t.LINE].tolist()
