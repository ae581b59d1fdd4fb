"""Small synthetic models, and `cpu-tbe score` run in this process."""

import csv
import io
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash

import cpu_tbe
from cpu_tbe.bench.dlrm import Shape, our_model, random_state
from cpu_tbe.cli import main
from cpu_tbe.datafiles import lines
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from tests.server import models

SHAPE = Shape("tiny", 97, (8, 4), (8, 1), sparse=2, dense=2)
NAMES = ["label", "I1", "I2", "C1", "C2"]
ROWS = [
    ["1", "260", "", "623049e6", "00000123"],
    ["0", "1.5", "-2", "", "68fd1e64"],
    ["0", "17668", "0.25", "ffffffff", ""],
]


def text_of(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def many_rows(count):
    rng = np.random.default_rng(0)
    numbers = rng.integers(0, [2, 1000, 50, 2**32, 2**32], (count, 5)).tolist()
    return [[str(a), str(b), str(c), f"{d:08x}", f"{e:08x}"] for a, b, c, d, e in numbers]


def predicted(model, rows):
    """The library's scores, from Python lists and so without any reader."""
    return cpu_tbe.Model.load(model).predict({name: [row[n] for row in rows] for n, name in enumerate(NAMES)})


def records(text, separator=","):
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=separator))


def scores(text):
    return np.array([record["score"] for record in records(text)], np.float32)


@pytest.fixture(scope="session")
def ctr(tmp_path_factory):
    path = tmp_path_factory.mktemp("ctr") / "1"
    our_model(SHAPE, random_state(SHAPE)).save(path)
    return path


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    path = tmp_path_factory.mktemp("imported") / "1"
    models.imported().save(path)
    return path


@pytest.fixture(scope="session")
def bags(tmp_path_factory):
    """No head. Row i of its one table is [i, 1]."""
    path = tmp_path_factory.mktemp("bags") / "1"
    table = cpu_tbe.Table.from_float("t", np.stack([np.arange(2000), np.ones(2000)], 1), "fp32")
    features = {
        "history": FeatureConfig(table="t", separator="|"),
        "city": FeatureConfig(table="t", ids="hash", missing=0),
        "extra": FeatureConfig(table="t", optional=True),
    }
    cpu_tbe.Model([table], Definition(InputConfig(features=features))).save(path)
    return path


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Makes a model with no head from {feature: its settings}. Row i of its one table is [i, 1]."""
    table = cpu_tbe.Table.from_float("t", np.stack([np.arange(100_003), np.ones(100_003)], 1), "fp32")

    def make(columns=None, **features):
        words = {name: Vocabulary.of(f.pop("vocabulary")) for name, f in features.items() if "vocabulary" in f}
        configs = {name: FeatureConfig(table="t", **settings) for name, settings in features.items()}
        path = tmp_path_factory.mktemp("model") / "1"
        cpu_tbe.Model([table], Definition(InputConfig(features=configs, columns=columns), vocabularies=words)).save(
            path
        )
        return path

    return make


def hashed(text):
    """The documented hash, for a model of `model_of`."""
    return xxhash.xxh64_intdigest(text.encode()) % 100_003


def rows_read(run, feature):
    """For each scored row, the sum of the table rows that the feature read."""
    assert run.status == 0, run.err
    return [float(record[f"{feature}_embedding_0"]) for record in records(run.out)]


@pytest.fixture
def command(capsysbinary, monkeypatch, tmp_path):
    """Runs a command in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cpu-tbe", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsysbinary.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out.decode(errors="replace"), err=err.decode(), raw=out)

    return run


@pytest.fixture
def score(command):
    return partial(command, "score")


@pytest.fixture
def score_text(score, ctr, tmp_path):
    """Scores the given content to standard output."""

    def run(content, *flags, model=ctr):
        (tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        return score(model, "input", "-", *flags)

    return run


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 256)
