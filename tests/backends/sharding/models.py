"""Small synthetic models, and the steps that most tests share."""

import numpy as np

import cpu_tbe
from cpu_tbe.backends.sharding.planner import plan_layout
from cpu_tbe.formats import BY_NAME
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.manifest import read_manifest

WAYS = ["table", "row", "column", "auto"]


def mixed_model(seed=0):
    """Every format at an odd width, a table with fewer rows and columns than shards, and both kinds of pruning."""
    rng = np.random.default_rng(seed)

    def table(name, rows, dim, format, pruning=None):
        return cpu_tbe.Table.from_float(name, rng.standard_normal((rows, dim)), format, pruning=pruning)

    tables = [table(name, 23, 3 * format.block or 11, name) for name, format in BY_NAME.items()]
    tables += [
        table("tiny", 2, 1, "int8"),
        table("large", 900, 11, "int8"),
        table("mapped", 9, 11, "int4", cpu_tbe.Pruning.from_kept(rng.permutation(30)[:9], 30, "array")),
        table("hashed", 9, 11, "int8", cpu_tbe.Pruning.from_kept(rng.permutation(30)[:9], 30, "hash")),
        table("emptied", 0, 11, "int8", cpu_tbe.Pruning.from_array([-1, -1, -1])),
    ]
    features = [cpu_tbe.Feature(f"{t.name}_{way}", t.name, way) for way in ("mean", "sum") for t in tables]
    return cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables, features, threads=1))


def split(source, target, by, shards=3):
    reshard(source, target, plan_layout(read_manifest(source).tables, shards, by))
    return target


def random_bags(tbe, sizes, rng):
    """Ids, offsets and weights for so many bags of each feature, with empty bags and padding."""
    lengths = [rng.integers(0, 6, size) for size in sizes]
    ids = [rng.integers(-1, tbe.tables[f.table].rows, n.sum()) for f, n in zip(tbe.features, lengths, strict=True)]
    ids = np.concatenate(ids)
    return ids, np.concatenate([[0], np.concatenate(lengths).cumsum()]), rng.standard_normal(len(ids), np.float32)


def random_update(tbe, rng):
    return {n: (rng.integers(0, t.rows, 12), rng.standard_normal((12, t.dim))) for n, t in tbe.tables.items()}


def packed(model):
    return {name: table.packed().tobytes() for name, table in model.tbe.tables.items()}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
