"""model.toml: however it was saved, and with each mistake named."""

import json
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cpu_tbe import BadId
from tests.quant.commands import (
    CONFIG,
    converted,
    dlrm_rows,
    dlrm_scores,
    dlrm_state,
    normal,
    refusal,
    refused,
    run,
    saved,
)

GENRES = '# caf\u00e9\n[features]\ngenre = { table = "t", vocabulary = ["Drama", "Com\u00e9die"], first_row = 0 }\n'
FROM_FILE = '[features]\ngenre = {{ table = "t", vocabulary = "{}", first_row = 0 }}'


@pytest.fixture
def table(tmp_path):
    return saved(tmp_path, {"t": normal(3, 4)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_any_encoding_and_line_ending(table, encoding, newline):
    (table.parent / "v.txt").write_bytes(f"Drama {newline}Com\u00e9die{newline}{newline}".encode(encoding))
    for config in (GENRES, FROM_FILE.format("v.txt")):
        model = converted(table, config=config.replace("\n", newline).encode(encoding))
        assert model.rows_for("genre", ["Com\u00e9die", "Drama"]).tolist() == [1, 0]


def test_a_legacy_encoding_is_fine_only_in_comments(table):
    assert (
        converted(table, config=GENRES.replace("Com\u00e9", "Come").encode("cp1252")).rows_for("genre", ["Drama"]) == 0
    )
    assert "save the file as UTF-8" in refused(table, config=GENRES.encode("cp1252"))


@pytest.mark.parametrize(
    ("name", "content", "raw"),
    [
        ("v.txt", "30\n-7\n", ["-7.0", 30]),
        ("v.txt", "007\n7", ["7", "007"]),
        ("v.json", json.dumps([5, 9]), [9, 5]),
        ("v.json", json.dumps({"b": 1, "a": 0}), ["b", "a"]),
        ("v.json", '{"0":"a","1":"b"}', ["b", "a"]),  # pandas: Series.to_json
        ("v.csv", '"Paris, TX"\r\n"5"" disk"\r\n', ['5" disk', "Paris, TX"]),  # Excel
        ("v.txt", "30.0\n7.0", [7, 30]),  # pandas, from a column that had a null
        ("v.txt", "<unknown>\n7.0\n8.0", [7, "<unknown>"]),
        ("v.txt", "Store 1\nStore 2\nStore 3", ["Store 2", "Store 1"]),
        ("v.txt", '[PAD]\n"\n##s', ['"', "[PAD]"]),  # Hugging Face: vocab.txt
        ("v.json", '["red\\t1", "blue 2"]', ["blue 2", "red\t1"]),
    ],
)
def test_vocabulary_files(table, name, content, raw):
    (table.parent / name).write_text(content)
    assert converted(table, config=FROM_FILE.format(name)).rows_for("genre", raw).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "a\n\nb", "line 2"),
        ("v.txt", "a\nb\na", "'a' twice"),
        ("v.txt", "a\nb\nc\nd", "4 entries"),
        ("v.json", '{"a": 1, "b": 2}', "none has row 0"),
        ("v.json", "[1,", "not valid JSON"),
        ("v.vocab", "<unk>\t0\nred\t-3.5", "more than one field"),  # SentencePiece
        ("v", "9 red\n4 blue", "more than one field"),  # TF Transform, with frequencies
        ("v.txt", "red 9\nblue 4", "more than one field"),  # gensim, with counts
        ("v.txt", "2 2\nred 0.5 -1\nblue 2 1e-05", "more than one field"),  # gensim, with vectors
        ("v.csv", ",0\n0,red\n1,blue", "more than one field"),  # pandas, with its index
        ("v.csv", "red;\nblue;", "more than one field"),  # Excel, with an empty column
        ("v.csv", "red,rouge\nblue,bleu", "is not one field"),
        ("v.csv", "genre\nred\nblue", "looks like a header"),
        ("v.csv", "0\nred\nblue", "looks like a header"),
        ("v.txt", "# Exported today\nred", "looks like a header"),
        ("v.csv", "movieId\n5\n7", "looks like a header"),
        ("v.csv", "17\n1.23457E+11", "as a spreadsheet shows it"),
        ("v.txt", "b'red'\nb'blue'", "in quotes"),  # TensorFlow's strings, printed
        ("v.txt", "['red', 'blue']", "starts a list"),
        ("v.txt", "\n[UNK]\nred", "If it stands for a row"),  # Keras: get_vocabulary()
        ("v.txt", "", "is empty"),
        ("v.txt", "a\nb\na", "at line 3 of"),
        ("v.json", '["a", null]', "row 1 of"),
        ("v.json", '[{"genre": "a"}]', "must be a list of values"),
        ("v.json", '{"added_tokens": [], "model": {"vocab": {"a": 0}}}', "get_vocab()"),
        ("v.xlsx", "PK\x03\x04", "a workbook"),
    ],
)
def test_bad_vocabulary_files(table, name, content, message):
    (table.parent / name).write_text(content)
    error = refused(table, config=FROM_FILE.format(name))
    assert "features.genre" in error and message in error and "UTF-8" not in error


def test_parquet_is_named_as_a_vocabulary_and_as_keys(table):
    pq.write_table(pa.table({"genre": ["red", "blue"]}), table.parent / "v.parquet")
    for config in (FROM_FILE.format("v.parquet"), '[tables.t]\nkeys = "v.parquet"\n[features]\nf = { table = "t" }'):
        assert "v.parquet is Parquet" in refused(table, config=config)


def test_a_vocabulary_that_leaves_out_the_reserved_rows(table):
    config = '[features]\ngenre = {{ table = "t", vocabulary = {}, unknown = 0 }}'
    assert "If training gave 'red' the first row" in refused(table, config=config.format(["red", "blue"]))
    for entries, rows in [(["[UNK]", "red", "blue"], [1, 2, 0]), (["red", "blue", "<spare>"], [0, 1, 0])]:
        model = converted(table, config=config.format(entries))
        found = model.lookup({"genre": ["red", "blue", "green"]})["genre"]
        np.testing.assert_allclose(found, normal(3, 4)[rows], atol=0.02)
    with pytest.raises(BadId, match=r"'green' is not in the vocabulary$"):  # whatever `unknown` says
        model.rows_for("genre", ["green"])


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ("red\nblue", "", "2 entries for 3 rows"),  # rows that Keras reserved
        ("(none listed)\nred", "", "2 entries for 3 rows"),
        ("<mask>\nred", "padding = 0\nunknown = 1", "2 entries for 3 rows"),
        ("colour\nred", "unknown = 1", "If training gave 'colour' the first row"),  # a header of any name
        ("colour\nred\nblue", "unknown = 2", "the reserved last row would hold 'blue'"),
        ("colour\nred\nblue\ngreen", "", "if its first line is a header"),
    ],
)
@pytest.mark.parametrize("section", ['vocabulary = "v.txt"\n{}', '{}\n[tables.t]\nkeys = "v.txt"'])
def test_a_vocabulary_that_may_be_shifted(table, lines, settings, message, section):
    (table.parent / "v.txt").write_text(lines)
    assert message in refused(table, config='[features.genre]\ntable = "t"\n' + section.format(settings))


def test_what_shows_where_a_short_vocabulary_starts(table):
    config = '[features.genre]\ntable = "t"\nvocabulary = ["{}", "blue"]\n{}'
    for first, setting in [("red", "first_row = 0"), ("red", "unknown = 2"), ("<unk>", "unknown = 0")]:
        assert converted(table, config=config.format(first, setting)).rows_for("genre", ["blue"]).tolist() == [1]
    assert "first_row must be 0" in refused(table, config=config.format("red", "first_row = 1\nrows = 2"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[features]", "[feature]", "unknown key 'feature'; did you mean 'features'?"),
        ('table = "users"', 'tabel = "users"', "features.user: unknown key 'tabel'; did you mean 'table'?"),
        ('table = "users"', 'ids = "int"', "features.user.table is missing"),
        ('"users"', '"user"', "features.user.table: unknown tensor 'user'; did you mean 'users'?"),
        ('"users"', '"users", ids = "hashed"', "features.user.ids: unknown value 'hashed'; did you mean 'hash'?"),
        ('"users"', '"users", missing = "0"', "features.user.missing must be a whole number, not '0'"),
        ('"users"', '"users", missing = 50', "features.user.missing is 50"),
        ('"users"', '"users", vocabulary = "absent.txt"', "features.user.vocabulary: cannot read"),
        ('"users"', "users", "put text in quotes"),
        ('"users"', "\u201cusers\u201d", "use straight quotes"),
        ('{ table = "users" }', '"users"', "features.user must be a section"),
        ('"y"', "2", "dense.columns[1] must be text in quotes, not 2"),
        (', "y"', "", "takes 2 inputs, but gets 1 from the dense columns"),
        ("[features]", "scale = [1.0]\n[features]", "dense.scale has 1 entries for 2 columns"),
        ("[dense]", '[tables.users]\nformat = "int5"\n[dense]', "tables.users.format: unknown value 'int5'"),
        ("[dense]", '[tables.usres]\nformat = "int4"\n[dense]', "did you mean 'users'?"),
        ("[dense]", '[head]\nkind = "mlp"\nlayers = "a"\n[dense]', "head.activation is missing"),
        ("[dense]", '[head]\nkind = "dlrm"\nfile = "a"\n[dense]', "head.file does not apply"),
        ("[dense]", "a = " + "[" * 5000 + "\n[dense]", "nests too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_key(tmp_path, old, new, message):
    assert message in refused(saved(tmp_path, dlrm_state()), config=CONFIG.replace(old, new))


def test_settings_for_each_table(tmp_path):
    checkpoint = saved(tmp_path, {name: normal(5, 8) for name in ("a1", "a2", "b", "long.name.weight")})
    config = """
    tables.a2 = { format = "fp16" }
    tables."a*" = { format = "int4", method = "search" }
    tables.short = { tensor = "long.name" }
    """
    tables = converted(checkpoint, "--format", "int2", config=config).tbe.tables.values()
    assert {table.name: (table.format, table.method) for table in tables} == {
        "a1": ("int4", "search"),
        "a2": ("fp16", "minmax"),
        "b": ("int2", "minmax"),
        "short": ("int2", "minmax"),
    }


def test_the_starter_config_works_as_written_and_is_never_overwritten(tmp_path):
    state = {key.replace("users", "t_2").replace("items", "t_10"): tensor for key, tensor in dlrm_state().items()}
    checkpoint, path, rows = saved(tmp_path, state), tmp_path / "starter.toml", dlrm_rows()
    run("convert", checkpoint, "--write-config", path)
    assert "CHECK THE ORDER" in path.read_text()
    columns = {"dense_0": rows["x"], "dense_1": rows["y"], "t_2": rows["user"], "t_10": rows["item"]}
    scores = converted(checkpoint, "--config", path, "--format", "fp32").predict(columns)
    np.testing.assert_allclose(scores, dlrm_scores(dlrm_state(), rows), atol=1e-6)
    assert "already exists" in refusal("convert", checkpoint, "--write-config", path)


def test_the_starter_config_quotes_odd_names(tmp_path):
    names = ["a.b", 'say "x"', "caf\u00e9"]
    run("convert", saved(tmp_path, {name: normal(2, 2) for name in names}), "--write-config", tmp_path / "s.toml")
    assert set(tomllib.loads((tmp_path / "s.toml").read_text(encoding="utf-8"))["features"]) == set(names)
