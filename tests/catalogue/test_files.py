"""The same items from every kind of file."""

import gzip

import pandas as pd
import pytest

from cpu_tbe import InvalidInput
from cpu_tbe.catalogue.files import Hints, read_items
from cpu_tbe.catalogue.types import NAMES, fitted, to_python
from cpu_tbe.datafiles.rows import ReadOptions

FRAME = pd.DataFrame(
    {
        "sku": ["007", "12", "a,b"],
        "price": [1234.5, None, 3.25],
        "stock": [1, -2, 3],
        "zip": ["01234", "99999", None],
        "live": [True, False, True],
        "added": pd.to_datetime(["2026-01-01T10:00:00", None, "2026-03-04T00:00:00"]),
        "tags": [["x", "y z"], [], ["é"]],
        "title": ['He said "hi"', "Two\nlines", "=1+1"],
    }
)
TYPES = ["float64", "int64", "text", "boolean", "time", "list of text", "text"]
SAVERS = {
    "items.parquet": FRAME.to_parquet,
    "indexed.parquet": FRAME.set_index("sku").to_parquet,
    "items.csv": lambda path: FRAME.to_csv(path, index=False),
    "numbered.csv": FRAME.to_csv,
    "excel.csv": lambda path: FRAME.rename(columns={"sku": " SKU"}).to_csv(
        path, index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "items.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "items.csv.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_csv(index=False).encode())),
    "items.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
}


def read(path, hints=None, **options):
    change = read_items(str(path), "sku", hints or Hints(), ReadOptions(**options))
    columns = {name: fitted(name, values) for name, values in change.columns.items()}
    return change, {name: NAMES[x.type] for name, x in columns.items()}, {n: to_python(x) for n, x in columns.items()}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_file_gives_the_same_items(tmp_path, name):
    SAVERS[name](tmp_path / name)
    change, types, values = read(tmp_path / name, quoting=True)
    assert change.keys.tolist() == FRAME.sku.tolist() and list(types.values()) == TYPES
    assert values.pop("added") == ["2026-01-01T10:00:00Z", None, "2026-03-04T00:00:00Z"]
    assert values == {name: [None if x != x else x for x in FRAME[name]] for name in values}


def test_a_folders_names_are_columns(tmp_path):
    FRAME[["sku", "stock"]].assign(land=["DE", "DE", "FR"]).to_parquet(tmp_path / "items", partition_cols=["land"])
    assert read(tmp_path / "items")[2] == {"stock": [1, -2, 3], "land": ["DE", "DE", "FR"]}


def test_text_is_read_as_the_models_and_the_declared_types_say(tmp_path):
    (path := tmp_path / "items.csv").write_text(
        "sku,genres,site,shop,code,on,n\n1,a|b,10,3.0,12,1,n/a\n2,,1e5,,13,0,4\n3,c,20,4.0,,1,5\n"
    )
    hints = Hints({"code": "text", "on": "boolean"}, {"site": "hex", "shop": "integer"}, {"genres": "|"})
    change, _, values = read(path, hints)
    assert change.keys.tolist() == [1, 2, 3]
    assert values == {
        "genres": [["a", "b"], None, ["c"]],
        "site": ["10", "1e5", "20"],
        "shop": [3, None, 4],
        "code": ["12", "13", None],
        "on": [True, False, True],
        "n": [None, 4, 5],
    }


def test_the_key_takes_its_declared_type(tmp_path):
    pd.DataFrame({"sku": [1, 2]}).to_parquet(numbers := tmp_path / "items.parquet")
    assert read(numbers, Hints({"sku": "text"}))[0].keys.tolist() == ["1", "2"]
    (empty := tmp_path / "items.csv").write_text("sku,price\n")
    assert [read(empty, Hints(types))[0].keys.type for types in ({}, {"sku": "int64"})] == ["text", "int64"]


def test_an_object_has_only_the_columns_that_it_names(tmp_path):
    (path := tmp_path / "items.jsonl").write_text('{"sku": 1, "a": null}\n' * 1 + '{"sku": 2, "b": 2}\n')
    assert {name: given.tolist() for name, given in read(path)[0].given.items()} == {"a": [1, 0], "b": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sku,land\n1,DE\n2,NA\n", "column 'land': 'NA' could be an id"),
        ("sku,land\n1.0,DE\n", "column 'sku': '1.0' could be an id"),
        ("sku,land\n1,DE\n,FR\n", "item 1 has no key"),
        ("sku,land\n1,DE,3\n2,FR\n3,IT\n", "line 2"),
        ("sku;size\n1;1.234\n", "decimal point or a thousands separator"),
        ("sku,added\n1,15/01/2026\n2,\n", "column 'added' has dates such as '15/01/2026'"),
        ('{"sku": 1, "added": "Jan 5, 2026 10:00"}\n', "column 'added' has dates"),
        ("sku,$a\n1,2\n", r"starts with \$"),
        ("sku,a,a\n1,2,3\n", "both named"),
        ("id,land\n1,DE\n", "'sku'"),
        ('{"sku": 1, "a": {"b": 2}}\n', "column 'a'"),
        ("", "no header and no rows"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "items.csv").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read(path, Hints(ids={"land": "text"}))
