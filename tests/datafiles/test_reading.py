"""Files as people save them: each scores like the clean one, or stops and names the flag that settles it."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe.datafiles import lines
from cpu_tbe.datafiles.reading import read_batches
from tests.batch.scoring import NAMES, ROWS, SHAPE, many_rows, predicted, records, scores, text_of

TABLE = [NAMES, *ROWS]
CLEAN = text_of(TABLE)
OBJECTS = [
    {"label": 1, "I1": 260, "I2": None, "C1": "623049e6", "C2": "00000123"},
    {"label": 0, "I1": 1.5, "I2": -2, "C1": None, "C2": "68fd1e64"},
    {"label": 0, "I1": 17668, "I2": 0.25, "C1": "ffffffff", "C2": None},
]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in OBJECTS)


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def zipped(**files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def each(change):
    return [[change(value) for value in row] for row in TABLE]


SKIPPABLE = b"\x5a\x2a\x4d\x18\x03\0\0\0a\nc"
SAME = {
    "clean": CLEAN,
    "tabs": text_of(TABLE, "\t"),
    "semicolons": text_of(TABLE, ";"),
    "pipes": text_of(TABLE, "|"),
    "separator hint": "sep=:\n" + text_of(TABLE, ":"),
    "no header": text_of(ROWS),
    "no header, tabs": text_of(ROWS, "\t"),
    "column order": text_of(row[::-1] for row in TABLE),
    "letter case": CLEAN.swapcase(),
    "stray spaces": text_of(each(" {} ".format)),
    "no-break spaces": text_of(each("{}\u00a0".format)),
    "all quoted": text_of(each('"{}"'.format)),
    "space before quotes": text_of(each('"{}"'.format), ", "),
    "CRLF": text_of(TABLE, end="\r\n"),
    "CR": text_of(TABLE, end="\r"),
    "no last newline": CLEAN[:-1],
    "BOM": CLEAN.encode("utf-8-sig"),
    "BOM, no header": text_of(ROWS).encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank lines": "\n \n" + text_of(TABLE, end="\n\n"),
    "blank spreadsheet rows": text_of(TABLE, end="\n,,,,\n"),
    "title": "Clicks, by day; final\nExported,,,,\n\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "joined files": text_of([NAMES, ROWS[0], ["\ufefflabel", *NAMES[1:]], *ROWS[1:]]),
    "trailing separators": text_of(TABLE, end=",\n"),
    "trailing separators in rows": text_of([NAMES]) + text_of(ROWS, end=",\n"),
    "trailing separator in header": text_of([[*NAMES, ""], *ROWS]),
    "pandas index": text_of([str(n - 1) if n else "", *row] for n, row in enumerate(TABLE)),
    "notes": text_of([*row, '"a, ""b""\nc"' if n else "note"] for n, row in enumerate(TABLE)),
    "another encoding in a column that is not read": text_of([*row, "é"] for row in TABLE).encode("cp1252"),
    "a NUL in a note": text_of([*row, "a\0b" if n else "note"] for n, row in enumerate(TABLE)),
    "260.0": CLEAN.replace("260", "260.0"),
    "decimal commas": text_of(TABLE, ";").replace(".", ","),
    "decimal commas and points between thousands": text_of(TABLE, ";").replace(".", ",").replace("17668", "17.668"),
    "commas between thousands": CLEAN.replace("17668", '"17,668"'),
    "spaces between thousands": CLEAN.replace("17668", "17\u202f668"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "gzip": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode("utf-16")),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zstd after a skippable frame": SKIPPABLE * 2 + pa.compress(CLEAN.encode(), "zstd", asbytes=True) + SKIPPABLE,
    "lz4 after a skippable frame": SKIPPABLE + pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "xz, joined and padded": (lzma.compress(CLEAN[:30].encode()) + bytes(4) + lzma.compress(CLEAN[30:].encode())),
    "Hadoop's deflate": zlib.compress(CLEAN.encode()),
    "RecBole's header": text_of([[f"{name}:token" for name in NAMES], *ROWS], "\t"),
    "R's row numbers": text_of([NAMES, *([f'"{n}"', *row[:4], row[4] or '""'] for n, row in enumerate(ROWS, 1))]),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(**{"rows.csv": CLEAN, "__MACOSX/rows.csv": ""}),
    "JSON Lines": JSON_LINES,
    "JSON Lines, letter case": JSON_LINES.replace("I", "i").replace("label", "LABEL"),
    "JSON Lines, UTF-16, blank lines": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "JSON Lines, nulls left out": "\n".join(json.dumps({k: v for k, v in o.items() if v is not None}) for o in OBJECTS),
    "JSON Lines, numbers as text": "\n".join(json.dumps(dict(zip(NAMES, row, strict=True))) for row in ROWS),
    "JSON Lines, other keys": JSON_LINES.replace("}", ', "x": NaN, "y": {"z": [1e5, 123456789012345678901234]}}'),
    "Parquet": parquet(pa.Table.from_pylist(OBJECTS), row_group_size=2),
    "Parquet, gzipped": gzip.compress(parquet(pa.Table.from_pylist(OBJECTS))),
}


@pytest.mark.parametrize("name", SAME)
def test_scores_like_the_clean_file(score_text, ctr, name):
    run = score_text(SAME[name])
    assert run.status == 0, run.err
    np.testing.assert_array_equal(scores(run.out), predicted(ctr, ROWS))
    assert "over 3 labelled rows" in run.err


SETTLED = {
    "separator": (text_of(TABLE, "~"), ["--separator", "~"]),
    "a long separator": (text_of(TABLE, "::"), ["--separator", "::"]),
    "a separator outside ASCII": (text_of(TABLE, "§"), ["--separator", "§"]),
    "fewer columns and no header": (text_of(row[1:] for row in ROWS), ["--columns", "I1,I2,C1,C2"]),
    "another header": (text_of([list("vwxyz"), *ROWS]).replace("x", "I1"), ["--skip-lines", "1"]),
    "title and no header": ("Clicks\n" + text_of(ROWS), ["--skip-lines", "1"]),
    "padded title and no header": ("Clicks,,,,\n" + text_of(ROWS), ["--empty-rows", "skip"]),
    "padded note": (CLEAN + "Exported on Monday,,,,\n", ["--empty-rows", "skip"]),
    "NA": (CLEAN.replace(",,", ",NA,"), ["--missing", "NA"]),
    "NaN in JSON": (JSON_LINES.replace("null", "NaN"), ["--missing", "NaN"]),
    "both decimal marks": (text_of(TABLE, ";").replace("1.5", "1,5"), ["--decimal", ","]),
    "a lone quote": (text_of([*row, '"5 in' if row is ROWS[0] else "x"] for row in TABLE), ["--no-quoting"]),
    "quotes that would swallow a row": (
        text_of(([*row, note] for row, note in zip(TABLE, ["note", '"a', "b", '5"'], strict=True)), "\t"),
        ["--no-quoting"],
    ),
}


@pytest.mark.parametrize("name", SETTLED)
def test_stops_and_names_the_flag(score_text, ctr, name):
    content, flags = SETTLED[name]
    refused, run = score_text(content), score_text(content, *flags)
    assert (refused.status, refused.out) == (1, "")
    assert flags[0] in refused.err
    np.testing.assert_array_equal(scores(run.out), predicted(ctr, ROWS))


@pytest.mark.parametrize(("value", "point", "comma"), [("1.234", "1.234", "1234"), ("1,234", "1234", "1.234")])
def test_three_digits_after_a_mark_are_not_guessed(score_text, ctr, value, point, comma):
    content = text_of([NAMES, ["0", value, "1", "a", "b"]], ";")
    assert "--decimal" in score_text(content).err
    for mark, meant in ((".", point), (",", comma)):
        assert scores(score_text(content, "--decimal", mark).out) == predicted(ctr, [["0", meant, "1", "a", "b"]])


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("before", [1, 100])
def test_points_among_whole_numbers_may_group_thousands(score_text, ctr, small_chunks, separator, before):
    rows = [["0", value, "1", "a", "b"] for value in ["17"] * before + ["4.301", "17"]]
    assert "'4.301' could have a decimal point or a thousands separator" in score_text(text_of(rows, separator)).err
    rows[0][2] = "0.125"
    np.testing.assert_array_equal(scores(score_text(text_of(rows, separator)).out), predicted(ctr, rows))


def test_a_row_with_only_a_label_is_data(score_text, ctr):
    assert scores(score_text("1,,,,\n").out) == predicted(ctr, [[""] * 5])


def test_a_row_of_bare_separators_that_could_be_data(score_text, ctr):
    content = text_of(row[1:] for row in [NAMES, [""] * 5, ROWS[0]])
    assert "line 2: every value is empty" in score_text(content).err
    np.testing.assert_array_equal(
        scores(score_text(content, "--empty-rows", "score").out), predicted(ctr, [[""] * 5, ROWS[0]])
    )
    skipping = score_text(content, "--empty-rows", "skip")
    assert scores(skipping.out) == predicted(ctr, ROWS[:1])
    assert "Skipped 1 line" in skipping.err


def test_text_in_another_encoding_is_never_hashed_as_it_is(score_text, bags):
    content = "history,city\n1,Bern\n1,Zürich\n"
    refused = score_text(content.encode("cp1252"), model=bags)
    assert "line 3, column 'city'" in refused.err
    assert "--encoding" in refused.err
    found = records(score_text(content.encode("cp1252"), "--encoding", "cp1252", model=bags).out)
    assert float(found[1]["city_embedding_0"]) == cpu_tbe.Model.load(bags).rows_for("city", ["Zürich"])[0]


@pytest.mark.parametrize(
    "content",
    [
        "history,city\n1|2|4,\n,a\n",
        '{"history": [1, 2, 4], "city": null}\n{"history": [], "city": "a"}\n',
        parquet(pa.table({"History": [[1, 2, 4], []], "city": pa.array([None, "a"]).dictionary_encode()})),
    ],
    ids=["CSV", "JSON Lines", "Parquet"],
)
def test_lists_and_an_absent_optional_feature(score_text, bags, content):
    found = [json.loads(line) for line in score_text(content, "--output-format", "jsonl", model=bags).out.splitlines()]
    assert [record["history_embedding"] for record in found] == [[7, 3], [0, 0]]
    assert [record["extra_embedding"] for record in found] == [[0, 0], [0, 0]]


REFUSED = {
    "lacks column 'C2'; is 'C22' meant?": CLEAN.replace("C2", "C22"),
    "lacks column 'C2'": JSON_LINES.replace("C2", "x"),
    "columns 2 and 6 are both named 'I1'": text_of([*row, row[1]] for row in TABLE),
    "line 3: '0,1,5,-2,,68fd1e64' has 6 fields, not 5": CLEAN.replace("1.5", "1,5"),
    "line 4: '0,17668,0.25,fff' has 4 fields, not 5": CLEAN[:-7],
    "line 3: the row has a value beyond the last named column": text_of(TABLE, end=",\n").replace("64,", "64,x"),
    "line 1, column 'C1': 123 is not text of 1 to 16 hex digits": JSON_LINES.replace('"623049e6"', "123"),
    "line 1, column 'I1': a nested value": JSON_LINES.replace("260", "[" * 200 + "]" * 200),
    "line 2: ": JSON_LINES.replace("1.5", "[" * 100_000),
    'line 3: \'{"label": 0': JSON_LINES[:-9],
    "line 1: '// today' is not a JSON object": "// today\n" + JSON_LINES,
    "one JSON array": json.dumps(OBJECTS),
    "one whole object on each line": json.dumps(OBJECTS[0], indent=1),
    "row 2, column 'I2': -4.0 has no logarithm": parquet(pa.Table.from_pylist([OBJECTS[2], OBJECTS[0] | {"I2": -4}])),
    "cannot read input": gzip.compress(CLEAN.encode())[:-12],
    "cannot read input: Parquet": SAME["Parquet"][:-9],
    "spreadsheet workbook": zipped(**{"[Content_Types].xml": ""}),
    "a zip of 2 files": zipped(a=CLEAN, b=CLEAN),
    "is not CSV, TSV, JSON Lines or Parquet": bytes(range(256)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(score_text, message):
    run = score_text(REFUSED[message])
    assert (run.status, run.out) == (1, "")
    assert message in run.err


@pytest.mark.parametrize("name", ["Parquet", "gzip", "bzip2", "xz", "zip"])
def test_a_flipped_bit_never_changes_a_score(score_text, ctr, name):
    rows = many_rows(40)
    text, table = text_of(rows).encode(), pa.table(dict(zip(NAMES, zip(*rows, strict=True), strict=True)))
    halves = text[: len(text_of(rows[:20]))], text[len(text_of(rows[:20])) :]
    clean = {
        "Parquet": parquet(table, compression="none", write_page_checksum=True),
        "gzip": b"".join(gzip.compress(half, 0) for half in halves),
        "bzip2": b"".join(map(bz2.compress, halves)),
        "xz": b"".join(map(lzma.compress, halves)),
        "zip": zipped(rows=text),
    }[name]
    places = [clean.index(rows[7][3].encode()) + 7] if name == "Parquet" else range(60, len(clean) - 90, 97)
    for place in places:
        run = score_text(clean[:place] + bytes([clean[place] ^ 1]) + clean[place + 1 :], "--rejects", "bad.csv")
        assert run.status == 1 and "cannot read input" in run.err, place
    assert score_text(clean[:-5]).status == 1
    np.testing.assert_array_equal(scores(score_text(clean).out), predicted(ctr, rows))


def test_a_row_past_the_limit(score_text, small_chunks, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 1 << 20)
    assert "line 5: a row is longer than 1 MiB" in score_text(CLEAN + "x" * (1 << 21)).err


@pytest.mark.parametrize(
    "content",
    ["", "\n\n", text_of([NAMES]), ",".join(NAMES), ",,\n", parquet(pa.Table.from_pylist(OBJECTS).slice(0, 0))],
    ids=["empty", "blank", "header", "unended header", "separators", "Parquet"],
)
def test_no_rows(score_text, content):
    run = score_text(content, "--keep", "label")
    assert (run.status, run.out) == (0, "label,score\n")
    assert "no rows" in run.err


def test_damaged_files_are_scored_or_refused_but_never_crash(score_text):
    rng = np.random.default_rng(0)
    for name in ("notes", "title", "no header, tabs", "JSON Lines", "UTF-16", "gzip", "xz", "zip", "Parquet"):
        clean = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
        for _ in range(12):
            content = np.frombuffer(clean, np.uint8).copy()
            content[rng.integers(0, len(content), 2)] = rng.choice(list(b'",\n\r\t\0\xff{['), 2)
            run = score_text(content.tobytes(), "--keep", "label", "--rejects", "rejects.csv")
            assert run.status == 0 or run.err.startswith("error: ")


@pytest.mark.parametrize("rows", [2, 300])
def test_a_parquet_footer_that_contradicts_itself(score_text, rows):
    optional_text, clean = b"\x15\x0c%\x02", parquet(pa.table({"C1": ["68fd1e64", None] * (rows // 2)}))
    assert clean.count(optional_text) == 1
    run = score_text(clean.replace(optional_text, b"\x15\x0c%\x00"), "--feature", "C1")
    assert run.status == 1
    assert run.err.startswith("error: ")


def test_read_batches_stops_at_its_limit(tmp_path, small_chunks, ctr):
    rows, path = many_rows(50), tmp_path / "rows.csv"
    path.write_text(text_of(rows) + "cut short\n")
    batches = list(read_batches(path, SHAPE.inputs(), extra=["label"], limit=49))
    assert len(batches) > 3
    assert [label for batch in batches for label in batch.extra["label"].to_pylist()] == [row[0] for row in rows[:49]]
    with pytest.raises(cpu_tbe.Error, match="line 51"):
        list(read_batches(path, SHAPE.inputs()))


def test_markers_for_no_value_apply_to_every_type(score_text, ctr):
    columns = {"I1": [-999, 2], "I2": [float("nan"), -999.0], "C1": ["NA", "a"], "C2": ["b", "NA"]}
    objects = "".join(json.dumps({name: values[row] for name, values in columns.items()}) + "\n" for row in (0, 1))
    for content in (objects, parquet(pa.table(columns | {"C1": pa.array(columns["C1"]).dictionary_encode()}))):
        run = score_text(content, "--missing", "NA", "--missing", "NaN", "--missing", "-999")
        np.testing.assert_array_equal(scores(run.out), predicted(ctr, [["", "", "", "", "b"], ["", "2", "", "a", ""]]))


def test_a_bare_nan_in_json_is_not_hashed_as_text(score_text, bags):
    run = score_text('{"history": [1], "city": NaN}\n', model=bags)
    assert run.status == 1 and "column 'city': nan is neither" in run.err and "--missing" in run.err


def test_a_file_needs_one_of_the_columns_though_each_is_optional(score_text, bags):
    for content in ("id\n7\n", '{"id": 7}\n', parquet(pa.table({"id": [7]}))):
        run = score_text(content, "--feature", "extra", "--keep", "id", model=bags)
        assert run.status == 1 and "lacks column 'extra'" in run.err


def test_parquet_text_that_is_not_utf8(score_text, bags):
    content = parquet(pa.table({"history": [1], "city": pa.array([b"K\xf6ln"]).view(pa.string())}))
    assert "UTF8" in score_text(content, model=bags).err
