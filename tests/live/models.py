"""Small synthetic models whose rows are easy to tell apart."""

import contextlib

import numpy as np

import cpu_tbe
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

ROWS, DIM = 16, 3
TOWERS = {"query": "a", "item": "b"}
SMALL_LOG = 1 << 16  # compaction comes after eight records


def save(folder, value=0, *, rows=ROWS, dim=DIM, format="fp32", names="ab", producers=None, pruning=None):
    weights = np.broadcast_to(np.reshape(value, (-1, 1)), (rows, dim))
    tables = [cpu_tbe.Table.from_float(name, weights, format, pruning=pruning) for name in names]
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables, threads=1)).save(folder, producers=producers)
    return folder


def tower_bias(value):
    return np.array([0, value, 0], np.float32)


def with_towers(tables, value):
    """Output "query" is [table a's value, its bias, 0], and "item" likewise for b. Both biases start at `value`."""
    tensors, settings = {}, {"activation": "none", "normalize": False, "scale": 1.0}
    for tower, table in TOWERS.items():
        tensors |= {f"{tower}.0.weight": np.diag(np.float32([1, 0, 0])), f"{tower}.0.bias": tower_bias(value)}
        settings[tower] = {"inputs": [table], "relu_last": False}
    inputs = cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables, threads=1)).definition.inputs
    return cpu_tbe.Model(tables, Definition(inputs, head=Head("two_tower", tensors, settings)), 1)


def save_words(folder, words=None, *, rows=4, producers=None, name="word", **feature):
    """One feature over table "t". With a vocabulary of letters, A's row is 1, B's 2 and so on."""
    values = [ord(word) - ord("A") + 1 for word in words or ""]
    table = cpu_tbe.Table.from_float("t", np.reshape((values + [0] * rows)[:rows], (-1, 1)), "fp32")
    inputs = InputConfig(features={name: FeatureConfig(table="t", **({"ids": "vocab"} | feature))})
    parts = Definition(inputs, {name: Vocabulary.of(list(words))} if words else {})
    cpu_tbe.Model([table], parts, 1).save(folder, producers=producers)
    return folder


def values_of(live, words, name="word"):
    return live.current().model.lookup({name: list(words)})[name][:, 0].tolist()


def opened(root, state=None, **settings):
    return contextlib.closing(open_live(LiveSettings("m", root, state, threads=1, **settings)))


def fill(ids, value, names="ab", dim=DIM):
    return {name: (list(ids), np.full((len(ids), dim), value, np.float32)) for name in names}


def column(live, table="a"):
    """Each row's value, as a lookup gives it."""
    model = live.current().model
    found = model.lookup({table: list(range(model.tbe.tables[table].rows))})[table]
    assert (found == found[:, :1]).all()
    return found[:, 0].tolist()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
