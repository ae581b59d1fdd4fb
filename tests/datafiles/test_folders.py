"""A folder is not always its files: partitions, tables with a log, and what tools leave beside their data."""

import json
import os
import shutil

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cpu_tbe.datafiles.reading import read_batches
from cpu_tbe.snapshot.manifest import read_manifest
from tests.batch.scoring import hashed, records, rows_read

LANDS = ["DE", "007", "NA", "a/b c+é%", None]
TABLE = pa.table({"item": range(len(LANDS)), "land": LANDS})


@pytest.fixture(scope="module")
def model(model_of):
    return model_of(["item", "land"], item={"separator": "|"}, land={"ids": "hash", "optional": True, "missing": 0})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize("writer", ["Arrow", "pandas", "Polars"])
def test_partition_folders_give_columns(score, model, writer):
    {
        "Arrow": lambda: pq.write_to_dataset(TABLE, "logs", partition_cols=["land"]),
        "pandas": lambda: TABLE.to_pandas().to_parquet("logs", partition_cols=["land"]),
        "Polars": lambda: pl.from_arrow(TABLE).write_parquet("logs", partition_by="land"),
    }[writer]()
    run = score(model, "logs", "-", "--keep", "land")
    found = sorted(zip(rows_read(run, "item"), rows_read(run, "land"), records(run.out), strict=True))
    assert [(row, record["land"]) for _, row, record in found] == [(hashed(n) if n else 0, n or "") for n in LANDS]
    assert rows_read(score(model, "logs", "-", "--feature", "land"), "land") == rows_read(run, "land")
    batches = read_batches("logs", read_manifest(model).inputs)
    assert {value for rows in batches for value in rows.columns["land"].to_pylist()} == set(LANDS)


@pytest.mark.parametrize("content", ["item\n1|2\n", "3\n", "3\x01DE\n", '{"item": 3}\n'])
@pytest.mark.parametrize("location", ["logs", "logs/*/*/p*", "logs/_day=1/Land=DE/part", "link", "one.zip"])
def test_every_format_and_way_in(score, model, tmp_path, content, location):
    write(tmp_path, {"logs/_day=1/Land=DE/part": content})
    os.symlink("logs/_day=1/Land=DE", "link")
    shutil.make_archive("one", "zip", "logs")
    run = score(model, location, "-")
    assert (rows_read(run, "item"), rows_read(run, "land")) == ([3], [hashed("DE")])


def test_a_bag_is_not_split_to_fill_a_partitions_column(score, model, tmp_path):
    write(tmp_path, {"land=DE/part": "1|2\n"})
    assert "--separator" in score(model, "land=DE", "-").err
    assert rows_read(score(model, "land=DE", "-", "--separator", ","), "item") == [3]


def test_a_column_in_the_file_beats_a_folder(score, model, tmp_path):
    write(tmp_path, {"land=all/1.csv": "item,land\n1,FR\n", "land=all/2.csv": "1,IT\n"})
    assert rows_read(score(model, "land=all", "-"), "land") == [hashed("FR"), hashed("IT")]


def test_a_partition_by_floats(score, model, tmp_path):
    write(tmp_path, {"logs/land=1.2345678E7/part": "item\n1\n"})
    assert "--parse 'land'" in score(model, "logs", "-").err
    assert rows_read(score(model, "logs", "-", "--parse", "land"), "land") == [hashed("12345678")]


LOGS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5c1e0b7a.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_is_refused_however_it_is_reached(score, model, tmp_path, kind):
    write(tmp_path, {f"lake/t/{LOGS[kind]}": "{}", "lake/t/data/1.csv": "item\n1\n", "lake/other/1.csv": "item\n2\n"})
    os.symlink("lake/t/data", "link")
    for location in ("lake/t", "lake", "lake/t/data", "lake/**/*.csv", "lake/t/data/*", "link", f"file://{tmp_path}"):
        run = score(model, location, "-")
        assert (run.status, run.out) == (1, "") and f"{kind} table" in run.err
    assert rows_read(score(model, "lake/other", "-"), "item") == [2]
    assert rows_read(score(model, "lake/t/data/1.csv", "-"), "item") == [1]
    assert rows_read(score(model, "lake/t/data", "-", "--ignore-table-log"), "item") == [1]


def test_only_what_a_streaming_job_committed(score, model, tmp_path):
    log = "v1\n" + json.dumps({"path": "file:///elsewhere/part-1.csv", "action": "add"})
    files = {"_spark_metadata/0": log, "part-1.csv": "item\n1\n", "part-2.csv": "item\n2\n", "checkpoint/0": "v1"}
    write(tmp_path / "sink", files)
    assert rows_read(score(model, "sink", "-"), "item") == [1]


def test_files_beside_the_data_are_left_out(score, model, tmp_path):
    notes = ["README.md", "SHA256SUMS", "part-1.csv.crc", "part-1.csv.metadata", "Thumbs.db", "schema.pbtxt"]
    copies = ["part-2.csv._COPYING_", "part-1.csv~", "part-1.csv.bak", "part-3.csv.tmp"]
    described = ["0000manifest", "manifest.json", "schema.json", "dataset_info.json", "state.json"]
    write(tmp_path / "in", dict.fromkeys(notes, "some words\n") | dict.fromkeys(copies, "item\n9\n"))
    write(tmp_path / "in", dict.fromkeys(described, json.dumps({"entries": []}, indent=1)))
    write(tmp_path / "in", {"part-1.csv": "item\n1\n", "metadata.json": '{"item": 2}\n'})
    run = score(model, "in", "-")
    assert rows_read(run, "item") == [2, 1]
    assert "Left out 15 files" in run.err
    assert rows_read(score(model, "in/*.bak", "-"), "item") == [9]


def test_any_other_file_stops_the_job_before_its_first_row(score, model, tmp_path):
    write(tmp_path / "in", {"part-1.csv": "item\n1\n", "summary.json": '{"rows": 1}'})
    run = score(model, "in", "-", "--workers", 1)
    assert (run.status, run.out) == (1, "")
    assert "summary.json" in run.err and "glob" in run.err
