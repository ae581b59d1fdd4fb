"""The release's pickles load, and behave as their originals did.

A pickled Pruning or vocabulary holds the release's hash slots. They may be thrown away on loading, but never read
by another hash function, so every entry is looked up, and some absent ones.
"""

import pickle

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import SSD, TBE, Feature, Model, Pruning, Table
from tests.released.models import CASES, answers, convert, normal
from tests.released.pins import PINS, assert_kept, pinned

FORMATS = ("fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2")
MODELS = [f"model_{name}" for name in CASES]
OTHERS = ["features", "ssds", "prunings", "tables", "tbe", "model_pruned"]
_KEPT = [7 * n % 23 for n in range(12)] + [2**32, 2**32 + 7, 10**12, 2**40 - 1]
_PROBES = [*range(23), *_KEPT[12:], 2**32 + 1, 2**33]


def originals(folder):
    """What the release pickles."""
    prunings = {
        "hash": Pruning.from_kept(_KEPT, 2**40),
        "array": Pruning.from_kept(_KEPT[:12], 23, "array"),
        "hash with a shared row": Pruning.from_array([1, -1, 0, 1], "hash"),
    }

    def pruned():
        return [Table.from_float(kind, normal(16, 2), "fp32", pruning=prunings[kind]) for kind in ("hash", "array")]

    tables = [Table.from_float(format, normal(2, 3), format) for format in FORMATS]
    tables += [Table.from_float("searched", normal(2, 3), "int4", method="search"), *pruned()]
    features = [Feature("hash"), Feature("history", "array", "mean"), Feature("last", "array")]
    return {f"model_{name}": Model.load(convert(name, folder), threads=1) for name in CASES} | {
        "features": [*features, Feature("sequence", pooling="none")],
        "ssds": [SSD(4096, 8), SSD(cache_bytes=2**31)],
        "prunings": prunings,
        "tables": tables,
        "tbe": TBE(pruned(), features, 1, output="fp16", on_bad_id="skip"),
        "model_pruned": Model.from_tbe(TBE(pruned(), threads=1)),
    }


def _attributes(value, names):
    return {name: getattr(value, name) for name in names.split()}


def _probes(rows):
    return [probe for probe in _PROBES if probe < rows]


def _pruning(pruning):
    """Stored row n holds n + 1, so a pruned id reads 0."""
    table = Table.from_float("t", np.arange(1, 17).reshape(-1, 1), "fp32", pruning=pruning)
    ids = _probes(pruning.rows)
    read = TBE([table], threads=1).lookup(ids, np.arange(len(ids) + 1))
    return _attributes(pruning, "kind rows stored_rows_needed") | {"read": read.ravel().astype(int)}


def _table(table):
    found = _attributes(table, "format method dim rows stored_rows nbytes")
    found |= {"packed": table.packed().tobytes().hex(), "last row": table.to_float()[-1]}
    return found | {"pruning": table.pruning and _pruning(table.pruning)}


def _tbe(tbe):
    ids, offsets = [10**12, 1, 7, 1, 99, 14], [0, 2, 5, 6]
    before = tbe.lookup(ids, offsets)
    revision = tbe.update({"hash": ([10**12, 1], np.ones((2, 2))), "array": ([14], [[3, 4]])})
    found = {"dtype": before.dtype.name, "before": before, "revision": revision, "after": tbe.lookup(ids, offsets)}
    found["features"] = [_attributes(feature, "name table pooling") for feature in tbe.features]
    return found | _attributes(tbe, "total_dim threads skipped_ids skipped_rows")


def _pruned_model(model):
    model.update({name: ([7, 1], [[5, 6], [7, 8]]) for name in model.tbe.tables})
    return {name: model.lookup({name: _probes(table.rows)})[name][:, 0] for name, table in model.tbe.tables.items()}


def observe(name, value):
    if name in MODELS:
        return answers(name.removeprefix("model_"), value)
    return {
        "features": lambda: [_attributes(feature, "name table pooling") for feature in value],
        "ssds": lambda: [_attributes(ssd, "cache_sets ways cache_bytes") for ssd in value],
        "prunings": lambda: {key: _pruning(pruning) for key, pruning in value.items()},
        "tables": lambda: {table.name: _table(table) for table in value},
        "tbe": lambda: _tbe(value),
        "model_pruned": lambda: _pruned_model(value),
    }[name]()


def unpickled(name):
    return pickle.loads((PINS / f"pickles/{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", MODELS + OTHERS)
def test_a_pickle_and_its_copy_behave_as_they_did(name):
    value = unpickled(name)
    copy = pickle.loads(pickle.dumps(value))
    assert_kept(pinned("pickles")[name], observe(name, value))
    assert_kept(pinned("pickles")[name], observe(name, copy))


@pytest.mark.parametrize("name", [*MODELS, "model_pruned"])
def test_a_pickled_model_can_be_saved_and_loaded(name, tmp_path):
    model = unpickled(name)
    assert isinstance(model, Model)
    model.save(tmp_path / "saved")
    assert_kept(pinned("pickles")[name], observe(name, Model.load(tmp_path / "saved", threads=1)))


def test_pickled_settings_equal_new_ones_and_can_be_used(tmp_path):
    # A field that is added later is absent from these pickles, and equality reads every field.
    assert unpickled("features")[:2] == [Feature("hash"), Feature("history", "array", "mean")]
    assert unpickled("ssds") == [SSD(4096, 8), SSD(cache_bytes=2**31)]
    tbe = TBE(unpickled("tables")[-2:], unpickled("features")[:3], 1)
    Model.from_tbe(tbe).save(tmp_path / "saved")
    on_ssd = Model.load(tmp_path / "saved", storage={"array": unpickled("ssds")[0]}, threads=1)
    assert on_ssd.lookup({"last": [7]})["last"].tolist() == [normal(16, 2)[1].tolist()]
    assert on_ssd.tbe.cache_stats()["array"].keys() >= {"hits", "misses", "evictions", "bytes_read"}
    with pytest.raises(cpu_tbe.BadId):
        on_ssd.lookup({"last": [23]})
