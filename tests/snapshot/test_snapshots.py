import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save

import cpu_tbe
from cpu_tbe import TBE, Feature, Model, Pruning, Table
from cpu_tbe.batch import BatchScorer
from cpu_tbe.bench.cases import make_table
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.files import TableSource, write_snapshot
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe_quant.report.summary import describe_interface
from tests.reference import FORMATS, T

COLUMNS = {"words": [["b", "a"], []], "numbers": [70, 50], "array": [[0, 1], [2]], "../hash": [2**40, 1]}


@pytest.fixture
def model():
    tables = [Table.from_float(format, T[:, :3], format) for format in FORMATS]
    tables.append(Table.from_float("array", T, pruning=Pruning.from_array([3, -1, 0])))
    tables.append(Table.from_float("../hash", T, pruning=Pruning.from_kept([2**40], 2**50)))
    features = {
        "words": FeatureConfig(table="fp16", ids="vocab", pooling="mean"),
        "numbers": FeatureConfig(table="int4", ids="vocab"),
        **{name: FeatureConfig(table=name) for name in ("array", "../hash")},
    }
    vocabularies = {"words": Vocabulary.of(["a", "b"]), "numbers": Vocabulary.of([50, 60, 70])}
    return Model(tables, Definition(InputConfig(features=features), vocabularies))


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "m" / "1")
    return tmp_path / "m" / "1"


def as_lists(embeddings):
    return {name: array.tolist() for name, array in embeddings.items()}


def test_a_snapshot_keeps_everything(model, folder):
    assert model.lookup(COLUMNS)["words"].tolist() == [[7.5, 7.5, 6], [0, 0, 0]]
    for loaded in (Model.load(folder), Model.load(str(folder), verify=False), pickle.loads(pickle.dumps(model))):
        assert as_lists(loaded.lookup(COLUMNS)) == as_lists(model.lookup(COLUMNS))
        assert loaded.tbe.features == model.tbe.features
        assert all(table.data.ctypes.data % 64 == 0 for table in loaded.tbe.tables.values())


def test_a_producers_sequence_is_any_kind_of_integer(model, tmp_path):
    model.save(tmp_path / "whole", producers={"trainer": np.int64(3)})
    assert json.loads((tmp_path / "whole/manifest.json").read_text())["producers"] == {"trainer": 3}
    with pytest.raises(cpu_tbe.SnapshotError, match="whole sequence numbers"):
        model.save(tmp_path / "part", producers={"trainer": 3.5})


def test_the_safetensors_library_opens_it(model, folder):
    assert sorted(path.name for path in folder.parent.rglob("*")) == ["1", "manifest.json", "weights.safetensors"]
    tensors = load_file(folder / "weights.safetensors")
    for name, table in model.tbe.tables.items():
        np.testing.assert_array_equal(tensors[f"tables/{name}"], table.packed(), strict=True)


def test_lookup_takes_only_the_features_named(model):
    assert as_lists(model.lookup({"numbers": [60]})) == {"numbers": [[15, 0, 9]]}
    found = model.lookup([{"numbers": 60}, {"numbers": 50}], context={"words": ["a"]})
    assert as_lists(found) == {"words": [[0, 15, 3]] * 2, "numbers": [[15, 0, 9], [0, 15, 3]]}
    assert model.lookup({"numbers": []})["numbers"].shape == (0, 3)
    with pytest.raises(cpu_tbe.InvalidInput, match="no head"):
        model.predict(COLUMNS)


def test_updates_never_reach_the_files(folder):
    before, loaded = (folder / "weights.safetensors").read_bytes(), Model.load(folder, verify=False)
    loaded.update({"fp16": (loaded.rows_for("words", ["b"]), [[1, 2, 3]])})
    assert loaded.lookup({"words": ["b"]})["words"].tolist() == [[1, 2, 3]]
    assert (folder / "weights.safetensors").read_bytes() == before
    with pytest.raises(cpu_tbe.SnapshotError, match="already exists"):
        loaded.save(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_unverified_reads_no_table(tmp_path):
    table = make_table("t", 1_000_000, 64, "int8", np.random.default_rng(0))
    Model.from_tbe(TBE([table], [Feature("f", "t", "mean")])).save(tmp_path)
    loaded = Model.load(tmp_path, verify=False)
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "weights.safetensors"))[2]
    assert int(mapping.partition("Rss:")[2].split()[0]) * 1024 < table.nbytes / 10
    assert loaded.tbe.features[0].pooling == "mean"


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "manifest.json").unlink(), "has no manifest.json"),
        (lambda f: (f / "weights.safetensors").unlink(), "incomplete: weights.safetensors"),
        (lambda f: cut(f / "weights.safetensors", -1), "incomplete: weights.safetensors has"),
        (lambda f: cut(f / "manifest.json", 200), "cut short"),
        (lambda f: (f / "manifest.json").write_text("[]"), "not a cpu-tbe manifest"),
        (lambda f: (f / "manifest.json").write_text("[" * 100_000), "not a cpu-tbe manifest"),
        (lambda f: edit_manifest(f, format_version=4), "format version 4; upgrade"),
        (lambda f: edit_manifest(f, tables={}), "edited or damaged"),
    ],
)
def test_incomplete_and_damaged_snapshots(folder, damage, message):
    damage(folder)
    with pytest.raises(cpu_tbe.SnapshotError, match=message):
        Model.load(folder)


def test_a_manifest_survives_reformatting(folder):
    edit_manifest(folder)
    assert len(Model.load(folder).tbe.tables) == 9


def test_every_way_to_open_a_snapshot_finds_one_changed_bit(folder, monkeypatch):
    loaded, file = Model.load(folder), folder / "weights.safetensors"
    before = [table.packed().tobytes() for table in loaded.tbe.tables.values()]
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    assert before == [table.packed().tobytes() for table in loaded.tbe.tables.values()]
    for way in (Model.load, BatchScorer, describe_interface):
        with pytest.raises(cpu_tbe.SnapshotError, match="checksum"):
            way(folder)
    monkeypatch.setattr("cpu_tbe.snapshot.manifest.available_bytes", lambda: 0)  # so that it is mapped
    with pytest.raises(cpu_tbe.SnapshotError, match="checksum"):
        Model.load(folder)
    assert Model.load(folder, verify=False).revision == 0


def test_wrong_paths_say_what_to_do(folder):
    for path, message in (
        (folder.parent, "name one, such as .*1"),
        (folder / "manifest.json", "is a file"),
        (folder / "x", "no such"),
    ):
        with pytest.raises(cpu_tbe.SnapshotError, match=message):
            Model.load(path)


def test_an_interrupted_write_leaves_nothing(model, tmp_path):
    def blocks():
        yield np.zeros((1, 12), np.uint8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_snapshot(tmp_path / "1", [TableSource(model.tbe.tables["fp32"].codec, 2, blocks())], model.definition)
    assert not list(tmp_path.iterdir())


SAMPLE = save({"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.zeros((0, 2), "i8"), "c": np.ones((), "u1")})


def test_files_from_the_safetensors_library_are_read():
    file = np.frombuffer(SAMPLE, np.uint8)
    header = read_header(file)
    assert {name: header.tensor(file, name).tolist() for name in header.entries} == {
        "a": [[0, 1, 2], [3, 4, 5]],
        "b": [],
        "c": 1,
    }
    for size in range(len(file)):
        with pytest.raises(cpu_tbe.InvalidInput, match=r"cut short|not a safetensors file"):
            read_header(file[:size])


@settings(max_examples=400)
@given(st.integers(0, len(SAMPLE) - 1), st.sampled_from(b'0129-",[]{}\xff\0'))
def test_a_damaged_header_is_refused_or_still_describes_the_file(at, byte):
    file = np.frombuffer(SAMPLE, np.uint8).copy()
    file[at] = byte
    try:
        header = read_header(file)
    except cpu_tbe.InvalidInput:
        return
    assert sum(header.tensor(file, name).nbytes for name in header.entries) == len(file) - header.size
