"""Outputs, read back by other libraries."""

import datetime
import decimal
import io
import json
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe.datafiles.writing import OutputFormat
from cpu_tbe.snapshot.manifest import read_manifest
from tests.batch.scoring import NAMES, ROWS, many_rows, predicted, records, text_of

AWKWARD = ["10000169349117863715", "007", " a ", "", "NA", "1e5", 'say "hi", ok', "two\r\nlines", "é\t\\", "[b]x\x1b"]


def with_notes(notes):
    quoted = ['"' + note.replace('"', '""') + '"' for note in notes]
    return text_of([[*NAMES, "Note"], *([*ROWS[0], note] for note in quoted)]).encode()


def read_back(path):
    if ".parquet" in path.name:
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xz":
        text = lzma.decompress(path.read_bytes()).decode()
    else:
        text = pa.input_stream(path).read().decode()
    if ".jsonl" in path.name:
        return [json.loads(line) for line in text.split("\n")[:-1]]
    return records(text, "\t" if ".tsv" in path.name else ",")


@pytest.mark.parametrize("name", ["o.csv", "o.tsv.gz", "o.jsonl", "o.jsonl.zst", "o.csv.bz2", "o.csv.xz", "o.parquet"])
def test_kept_text_comes_back_as_it_came(score, ctr, tmp_path, small_chunks, name):
    (tmp_path / "in.csv").write_bytes(with_notes(AWKWARD * 3))
    assert score(ctr, "in.csv", name, "--keep", "note", "--keep", "C2").status == 0
    found = read_back(tmp_path / name)
    assert list(found[0]) == ["note", "C2", "score"]
    assert [(row["note"], row["C2"]) for row in found] == [(note, "00000123") for note in AWKWARD * 3]
    assert {np.float32(row["score"]) for row in found} == set(predicted(ctr, ROWS[:1]))


def test_kept_json_keeps_its_spelling(score_text):
    values = ["1.10", "100001693491178637150", '"a\\"\\u00e9"', "null", '{"a": [1.0]}', '"null"']
    content = "".join(f'{{"I1": 1, "I2": 2, "C1": "a", "C2": "b", "id": {value}}}\n' for value in values)
    lines = score_text(content, "--keep", "id", "--output-format", "jsonl").out.splitlines()
    assert [line[6 : line.index(',"score"')] for line in lines] == values
    found = [row["id"] for row in records(score_text(content, "--keep", "id").out)]
    assert found == ["1.10", "100001693491178637150", 'a"é', "", '{"a": [1.0]}', "null"]


def test_kept_parquet_columns_keep_their_types(score, ctr, tmp_path):
    kept = {
        "id": pa.array([10000169349117863715, None], pa.uint64()),
        "price": [decimal.Decimal("1.10"), None],
        "day": [datetime.date(2024, 1, 2), None],
        "tags": [["a", 'b"'], None],
        "kind": pa.array(["x,y", None]).dictionary_encode(),
        "ratio": [0.1, float("nan")],
        "at": pa.array([1, None], pa.timestamp("ns")),
    }
    pq.write_table(pa.table({"I1": [1, 2], "I2": [1, 2], "C1": ["a", "b"], "C2": ["a", "b"], **kept}), "in.parquet")
    for name in ("o.parquet", "o.jsonl", "o.csv"):
        assert score(ctr, "in.parquet", name, *(f"--keep={name}" for name in kept)).status == 0
    exact = [name for name in kept if name != "ratio"]  # NaN equals nothing
    assert pq.read_table("o.parquet").select(exact).equals(pq.read_table("in.parquet").select(exact))
    first, second = ([row[name] for name in kept] for row in read_back(tmp_path / "o.jsonl"))
    moment = "1970-01-01 00:00:00.000000001"
    assert first == [10000169349117863715, 1.1, "2024-01-02", ["a", 'b"'], "x,y", 0.1, moment]
    assert second == [None] * 7
    cells = [read_back(tmp_path / "o.csv")[0][name] for name in kept]
    assert cells == ["10000169349117863715", "1.10", "2024-01-02", '["a","b\\""]', "x,y", "0.1", moment]


def test_kept_types_that_differ_between_files(score, ctr, tmp_path):
    (tmp_path / "in").mkdir()
    for number, ids in enumerate([pa.array([1], pa.int8()), pa.array([None]), pa.array([2**40]), pa.array([0.5])]):
        pq.write_table(pa.table({"I1": [1], "I2": [1], "C1": ["a"], "C2": ["a"], "id": ids}), f"in/{number}.parquet")
    assert "'id' is double here but int64" in score(ctr, "in", "o.parquet", "--keep", "id").err
    assert score(ctr, "in/[012].parquet", "o.parquet", "--keep", "id").status == 0
    assert pq.read_table("o.parquet")["id"].to_pylist() == [1, None, 2**40]


def test_embeddings_have_the_librarys_bits(score, ctr, tmp_path):
    rows = many_rows(40)
    (tmp_path / "in.csv").write_text(text_of(rows))
    expected = cpu_tbe.Model.load(ctr).lookup({"C2": [row[4] for row in rows]})["C2"]
    for name in ("o.parquet", "o.jsonl"):
        score(ctr, "in.csv", name, "--emit", "both")
        found = read_back(tmp_path / name)
        assert list(found[0]) == ["score", "C1_embedding", "C2_embedding"]
        np.testing.assert_array_equal(np.float32([row["C2_embedding"] for row in found]), expected)
    (tmp_path / "in.csv").write_text(text_of([["C2"], *(row[4:] for row in rows)]))
    frame = pd.read_csv(io.StringIO(score(ctr, "in.csv", "-", "--feature", "C2").out), dtype=np.float32)
    assert list(frame) == [f"C2_embedding_{n}" for n in range(4)]
    np.testing.assert_array_equal(frame.to_numpy(), expected)


def test_parquet_records_the_snapshot(score_text, ctr):
    table = pq.read_table(io.BytesIO(score_text(text_of(ROWS), "--output-format", "parquet").raw))
    assert table.schema.metadata[b"cpu_tbe.snapshot"].decode() == str(ctr)
    assert table.schema.metadata[b"cpu_tbe.snapshot_digest"].decode() == read_manifest(ctr).digest


def test_a_changed_score_in_parquet_is_noticed(score_text):
    content = bytearray(score_text(text_of(ROWS), "--output-format", "parquet").raw)
    column = pq.read_metadata(io.BytesIO(content)).row_group(0).column(0)
    content[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    with pytest.raises(OSError, match="checksum"):
        pq.read_table(io.BytesIO(content), page_checksum_verification=True)


def test_formulas_are_escaped_and_counted_unless_asked_not_to(score_text):
    risky, harmless = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", " =A1", "\tx"], ["-1", "+1.5e3", "-", "a=b"]
    escaped = score_text(with_notes(risky + harmless), "--keep", "Note", "--score-name", "=2+2")
    assert [row["Note"] for row in records(escaped.out)] == ["'" + note for note in risky] + harmless
    assert escaped.out.startswith("Note,'=2+2\n") and "Put ' before 6 values" in escaped.err
    plain = score_text(with_notes(risky + harmless), "--keep", "Note", "--no-escape-formulas")
    assert [row["Note"] for row in records(plain.out)] == risky + harmless
    assert "formula" not in plain.err


def test_a_terminal_gets_no_control_characters():
    batch = pa.record_batch({"note": ["a\x1b[2J\x9bb"]})
    assert OutputFormat("csv", for_terminal=True).encode(batch, frozenset()).decode() == "a\ufffd[2J\ufffdb\n"
