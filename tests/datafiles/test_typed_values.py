"""A value means the same in CSV as in Parquet, or the job stops and names the flag that settles it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from cpu_tbe import Model
from cpu_tbe_quant.precision.sample import read_batches_for
from tests.batch.scoring import hashed, rows_read, scores


@pytest.fixture(scope="module")
def models(model_of):
    words = ["?", "12", "100000", "12345678", "7.0", "7", "red", "NA", "[CLS]"]
    return {
        "hash": model_of(x={"ids": "hash", "missing": 0}),
        "bag": model_of(x={"ids": "hash", "separator": ","}),
        "vocab": model_of(x={"ids": "vocab", "vocabulary": words, "unknown": 0, "missing": 99}),
        "integers": model_of(x={"ids": "vocab", "vocabulary": [5, 100000], "unknown": 9}),
        "int": model_of(x={"ids": "int", "missing": 0}),
        "no header": model_of(["film", "title"], film={"ids": "hash"}, title={"ids": "hash"}),
    }


def file_of(cells):
    return "n,x\n" + "".join(f"1,{cell}\n" for cell in cells)


READ = [
    ("vocab", ["12.0", "", "13.0", "1e+05", "1.2345678E7", "7.0", "12.00"], [1, 99, 0, 2, 3, 4, 1]),
    ("vocab", ["NA", "red\u00a0", "[CLS]"], [7, 6, 8]),
    ("integers", ["1e+05", "5\u00a0"], [1, 0]),
    ("int", ["1e+05", "1.2345678E7", "1.200000000000000000e+01"], [100000, 12345678 % 100003, 12]),
    ("int", ['"[11, 12]"', "[]", "[ 1 22]", "[np.int64(3)]", "[1. 2.]"], [23, 0, 23, 3, 3]),
    ("hash", ['"NA"', '"C:\\dir\\"', '"{""a"":""\\""}"'], list(map(hashed, ["NA", "C:\\dir\\", '{"a":"\\"}']))),
]
PLAIN = ["12.0", "4.4.2", "1.5", "007", "623049e6", "[deleted]", "(not set)", "{1-2}", "None", "True", "a\\\\b", "é"]
READ.append(("hash", PLAIN, list(map(hashed, PLAIN))))


@pytest.mark.parametrize(("model", "cells", "rows"), READ)
def test_read_with_no_flag(score_text, models, tmp_path, model, cells, rows):
    assert rows_read(score_text(file_of(cells), model=models[model]), "x") == rows
    loaded = Model.load(models[model])
    ((_, batch),) = read_batches_for(str(tmp_path / "input"), loaded.encoder)
    assert batch.ids.sum() == sum(rows)


RED_AND_BLUE = hashed("red") + hashed("blue")
IN_DOUBT = [
    ("hash", "12.0", ["--parse", "x"], hashed("12")),
    ("hash", "12.0", ["--verbatim", "x"], hashed("12.0")),
    ("hash", "1e+05", ["--parse", "x"], hashed("100000")),
    ("hash", '"12,0"', ["--parse", "x"], hashed("12")),
    ("hash", "red\u00a0", ["--parse", "x"], hashed("red")),
    ("hash", "red\u00a0", ["--verbatim", "x"], hashed("red\u00a0")),
    ("hash", "NA", ["--missing", "NA"], 0),
    ("hash", "NA", ["--verbatim", "x"], hashed("NA")),
    ("hash", "\\N", ["--missing", "\\N"], 0),
    ("vocab", "NaN", ["--missing", "NaN"], 99),
    ("vocab", "\"['red', '12']\"", ["--parse", "x"], 7),
    ("bag", "\"['red', 'blue']\"", ["--parse", "x"], RED_AND_BLUE),
    ("bag", "['red' 'blue']", ["--parse", "x"], RED_AND_BLUE),
    ("bag", '"[""red"",""blue""]"', ["--parse", "x"], RED_AND_BLUE),
    ("bag", '"[11, 12]"', ["--parse", "x"], hashed("11") + hashed("12")),
    ("bag", "[]", ["--parse", "x"], 0),
    ("hash", '"27\\" monitor"', ["--backslash-escapes"], hashed('27" monitor')),
    ("hash", '"27\\""', ["--backslash-escapes"], hashed('27"')),
    ("hash", '"a\\",b"', ["--backslash-escapes"], hashed('a",b')),
    ("hash", '"x, y\\\\"', ["--backslash-escapes"], hashed("x, y\\")),
    ("hash", '"x, y\\\\"', ["--no-backslash-escapes"], hashed("x, y\\\\")),
]


@pytest.mark.parametrize(("model", "cell", "flags", "row"), IN_DOUBT)
def test_stops_and_names_the_flag(score_text, models, model, cell, flags, row):
    refused = score_text(file_of([cell]), model=models[model])
    assert (refused.status, refused.out) == (1, "")
    assert "line 2" in refused.err and flags[0] in refused.err
    assert rows_read(score_text(file_of([cell]), *flags, model=models[model]), "x") == [row]


@pytest.mark.parametrize(
    ("model", "cell"),
    [
        *(("bag", cell) for cell in ('"[red, blue]"', '"c(""a"", ""b"")"', "[0 1 ... 8 9]", '"{a,b}"', "a\x02b")),
        *((model, "1.23457E+11") for model in ("hash", "vocab", "int")),
        ("int", "1.234568e+07"),
        ("int", "9007199254740992.0"),
        ("hash", "1e+16"),
    ],
)
def test_what_has_lost_part_of_its_value_is_refused(score_text, models, model, cell):
    for flags in ([], ["--parse", "x"]):
        run = score_text(file_of([cell]), *flags, model=models[model])
        assert run.status == 1 and "line 2, column 'x'" in run.err


@pytest.mark.parametrize("model", ["bag", "vocab"])
@pytest.mark.parametrize(
    "values",
    [
        [12, None, 12345678],
        [["red", "it's", 'a"b', "é\t\\"], [], None],
        [np.array(["red", "b c"]), np.array(["12"] * 40)],
        [np.arange(60), np.array([12])],
    ],
)
def test_what_pandas_writes(score, models, model, values):
    frame = pd.DataFrame({"n": 1, "x": values})
    frame.to_csv("rows.csv")
    frame.to_parquet("rows.parquet")
    expected = rows_read(score(models[model], "rows.parquet", "-"), "x")
    assert rows_read(score(models[model], "rows.csv", "-", "--parse", "x"), "x") == expected


def test_ids_that_pandas_keeps_as_a_range(score, models):
    pd.DataFrame({"n": 1}, index=pd.RangeIndex(10, 16, 2, name="x")).to_parquet("rows.parquet", row_group_size=2)
    assert rows_read(score(models["int"], "rows.parquet", "-"), "x") == [10, 12, 14]


def test_booleans_are_numbers(score, ctr):
    frame = pl.DataFrame({"I1": [True, False], "I2": [None, True], "C1": "a", "C2": "b"})
    frame.write_parquet("rows.parquet")
    frame.write_csv("polars.csv")
    frame.to_pandas().to_csv("pandas.csv")
    expected = scores(score(ctr, "rows.parquet", "-").out).tolist()
    assert len(set(expected)) == 2
    assert [scores(score(ctr, name, "-").out).tolist() for name in ("polars.csv", "pandas.csv")] == [expected] * 2


def test_a_null_in_a_file_of_one_column(score_text, models):
    content = pl.DataFrame({"x": ["a", None, "b"]}).write_csv()
    assert "--empty-rows score" in score_text(content, model=models["hash"]).err
    run = score_text(content, "--empty-rows", "score", model=models["hash"])
    assert rows_read(run, "x") == [hashed("a"), 0, hashed("b")]


def test_hive_does_not_quote(score_text, models):
    content = '1\x01"Heroes"\n'
    assert "--no-quoting" in score_text(content, model=models["no header"]).err
    assert rows_read(score_text(content, "--no-quoting", model=models["no header"]), "title") == [hashed('"Heroes"')]


def test_a_long_separator(score_text, models, small_chunks):
    titles = ["Harbour: The Return (1995)", '"Pier" Nine:', "a::b"] * 20
    content = "".join(f"1::{title}\n" for title in titles).replace("a::b", '"a::b"')
    run = score_text(content, "--separator", "::", model=models["no header"])
    assert rows_read(run, "title") == list(map(hashed, titles))


@pytest.mark.parametrize("header", ["t.film,t.title", "filmId,Title text", "item,name", "_c0,_c1", '"V1","V2"', "0,1"])
def test_a_header_with_other_names_is_not_scored(score_text, models, header):
    content, model = f"{header}\n1,Harbour\n2,Pier\n", models["no header"]
    assert "--skip-lines 1" in score_text(content, model=model).err
    assert rows_read(score_text(content, "--skip-lines", 1, model=model), "film") == [hashed("1"), hashed("2")]
    assert len(rows_read(score_text(content, "--columns", "film,title", model=model), "film")) == 3


@pytest.mark.parametrize("first", ["film:token\ttitle:token_seq\n1\tA", "film_1\ttitle_2", "7\tThe Film", "up\tUp"])
def test_first_rows_that_need_no_flag(score_text, models, first):
    assert len(rows_read(score_text(f"{first}\nb\tB\n", model=models["no header"]), "film")) == 2
