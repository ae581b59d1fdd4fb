"""Tables on SSD against the same snapshot in memory, bit for bit."""

import errno
import logging
import os
import threading
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpu_tbe
from cpu_tbe import SSD, TBE, Feature, Model, Pruning, Table
from cpu_tbe.backends.ssd import direct_io, disk_table, parse_storage, row_file, updated_rows
from cpu_tbe.bench.cases import make_ids
from tests.reference import random_bags

ROWS = 3000
FEATURES = [Feature("a"), Feature("memory"), Feature("pruned", pooling="mean"), Feature("again", "a"), Feature("wide")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("ssd")
    pruning = Pruning.from_kept(rng.permutation(ROWS)[:1000], ROWS)
    tables = [
        Table.from_float("memory", rng.standard_normal((ROWS, 8)), "fp16"),
        Table.from_float("a", rng.standard_normal((ROWS, 64))),
        Table.from_float("pruned", rng.standard_normal((1000, 13)), "int4", pruning=pruning),
        Table.from_float("wide", rng.standard_normal((ROWS, 259)), "fp32"),
    ]
    Model.from_tbe(TBE(tables, FEATURES)).save(path)
    return path


def on_ssd(folder, ssd=None, **options):
    return Model.load(folder, storage=dict.fromkeys(("a", "pruned", "wide"), ssd or SSD(4, 4)), **options)


@pytest.fixture
def two_tables(tmp_path):
    Model.from_tbe(TBE([Table.from_float(name, np.zeros((ROWS, 8))) for name in "ab"])).save(tmp_path)
    return Model.load(tmp_path, storage={"a": SSD(16, 8)})


@given(
    sets=st.sampled_from([1, 3, 500]),
    ways=st.sampled_from([1, 5, 32, 70]),
    direct=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_cache_gives_the_bits_of_memory(folder, sets, ways, direct, seed):
    with pytest.MonkeyPatch.context() as patch:
        if not direct:
            patch.setattr(direct_io, "available", lambda: False)
        ssd, memory = on_ssd(folder, SSD(sets, ways), verify=seed % 2).tbe, Model.load(folder).tbe
    rng = np.random.default_rng(seed)
    for limit in (40, ROWS, 40, ROWS):
        sizes = rng.integers(0, 60, 5)
        ids, offsets = random_bags(rng, [limit] * 5, sizes, dtype=[np.int32, np.int64][seed % 2])
        weights = rng.standard_normal(len(ids)) if seed % 3 else None
        for found, expected in zip(
            *(tbe.lookup_variable(ids, offsets, sizes, weights) for tbe in (ssd, memory)), strict=True
        ):
            np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))
        update = {n: (rng.integers(0, limit, 30), rng.standard_normal((30, t.dim))) for n, t in memory.tables.items()}
        assert ssd.update(update) == memory.update(update)


def test_saving_merges_the_updates_and_the_snapshot_stays_as_it_was(folder, tmp_path):
    before, ssd, memory = (folder / "weights.safetensors").read_bytes(), on_ssd(folder), Model.load(folder)
    for name, model in (("ssd", ssd), ("memory", memory)):
        model.update({"a": ([0, ROWS - 1, 0], np.arange(192).reshape(3, 64)), "wide": ([7], np.ones((1, 259)))})
        model.save(tmp_path / name)
    assert (tmp_path / "ssd/manifest.json").read_text() == (tmp_path / "memory/manifest.json").read_text()
    np.testing.assert_array_equal(ssd.tbe.tables["a"].to_float(), memory.tbe.tables["a"].to_float())
    assert (folder / "weights.safetensors").read_bytes() == before


def test_bad_input_is_refused_as_in_memory(folder):
    tbe = on_ssd(folder).tbe
    with pytest.raises(cpu_tbe.BadId, match=f"table 'a': id {ROWS} at position 3"):
        tbe.lookup([0, 0, 0, ROWS, 0], range(6))
    with pytest.raises(cpu_tbe.BadId, match="table 'memory'"):
        tbe.lookup([0, -2, 0, 0, 0], range(6))
    for offsets in ([0, 2, 1, 3, 4, 5], [0, 1, 2, 3, 4, 9], [0, 9, 1, *range(2, 6), 5, 5, 5, 5]):
        with pytest.raises(cpu_tbe.BadOffsets):
            tbe.lookup([0] * 5, offsets)
    skipping = TBE([tbe.tables["a"]], on_bad_id="skip")
    np.testing.assert_array_equal(skipping.lookup([5, ROWS, -9], [0, 3]), tbe.tables["a"].to_float()[5:6])
    assert skipping.skipped_ids == 2


def test_the_least_recently_used_row_goes_and_misses_are_read_once(folder):
    model = Model.load(folder, storage={"a": SSD(1, 2)})
    for bag, counts in (
        ([1, 1, 2], (1, 2, 0)),
        ([1], (2, 2, 0)),
        ([3], (2, 3, 1)),
        ([1, 3, -1], (4, 3, 1)),
        ([2], (4, 4, 2)),
    ):
        model.lookup({"a": [bag]})
        stats = model.tbe.cache_stats()["a"]
        assert (stats["hits"], stats["misses"], stats["evictions"]) == counts
    assert 4 * 68 <= stats["bytes_read"] <= 4 * 8192


def test_the_hit_rate_is_near_an_exact_lrus(folder):
    model, exact, hits = Model.load(folder, storage={"a": SSD(8, 32)}), OrderedDict(), 0
    for ids in make_ids(ROWS, "zipf", 20_000, np.random.default_rng(0)).reshape(-1, 40).tolist():
        model.lookup({"a": ids})
        for row in ids:
            hits += exact.pop(row, 0)
            exact[row] = 1
            if len(exact) > 256:
                exact.popitem(last=False)
    assert abs(model.tbe.cache_stats()["a"]["hits"] - hits) < 0.02 * 20_000


def test_a_read_that_races_an_update_is_discarded(two_tables, monkeypatch):
    read, values = disk_table.DiskTable.read, iter(range(1, 4))

    def overtaken(disk, rows):
        found = read(disk, rows)
        if value := next(values, 0):
            two_tables.update(dict.fromkeys("ab", ([5], np.full((1, 8), value))))
        return found

    monkeypatch.setattr(disk_table.DiskTable, "read", overtaken)
    for _ in range(2):  # the second comes from the cache
        assert two_tables.tbe.lookup([5, 5], [0, 1, 2]).tolist() == [[3] * 16]


def test_a_cache_that_falls_a_whole_ring_behind_starts_again(two_tables):
    assert not two_tables.lookup({"a": [5]})["a"].any()
    two_tables.update({"a": ([5], np.ones((1, 8)))})
    two_tables.tbe.tables["a"].store._tables["a"].updated.record(np.zeros(updated_rows.RING_ROWS, np.int64))
    assert two_tables.lookup({"a": [5]})["a"].all()


def test_readers_see_whole_revisions_beside_a_writer(two_tables):
    done, seen = threading.Event(), []

    def read(seed):
        rng = np.random.default_rng(seed)
        for _ in range(60):
            oldest = two_tables.revision
            pooled = two_tables.tbe.lookup(rng.integers(0, 400, 400), np.arange(401))
            seen.append((oldest, pooled.min(), pooled.max()))

    def write():
        while not done.is_set() and two_tables.revision < 2000:  # fp16 biases count that far exactly
            two_tables.update(dict.fromkeys("ab", (np.arange(400), np.full((400, 8), two_tables.revision + 1.0))))

    threads = [threading.Thread(target=read, args=(seed,)) for seed in range(3)] + [threading.Thread(target=write)]
    for thread in threads:
        thread.start()
    for thread in threads[:-1]:
        thread.join()
    done.set()
    threads[-1].join()
    assert len(seen) == 180
    assert all(oldest <= low == high for oldest, low, high in seen)
    assert len({low for _, low, _ in seen}) > 1


@pytest.mark.parametrize("damage", ["cut", "overwrite"])
def test_a_damaged_file_fails_the_request_and_not_the_process(two_tables, tmp_path, damage):
    two_tables.lookup({"a": [1]})
    with (tmp_path / "weights.safetensors").open("r+b") as file:
        file.truncate(8192) if damage == "cut" else file.write(b"x")
    os.utime(tmp_path / "weights.safetensors", ns=(0, 0))  # the clock may not have ticked
    with pytest.raises(cpu_tbe.StorageError, match="table 'a': cannot read its rows"):
        two_tables.lookup({"a": [ROWS - 1]})
    assert not two_tables.lookup({"a": [1]})["a"].any()


def test_a_deleted_snapshot_serves_on(two_tables, tmp_path):
    (tmp_path / "weights.safetensors").unlink()
    assert two_tables.lookup({"a": [ROWS - 1]})["a"].shape == (1, 8)


def test_a_full_disk_refuses_the_update_and_a_failed_write_stops_lookups(two_tables, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    update = dict.fromkeys("ba", ([5], np.ones((1, 8))))
    with monkeypatch.context() as patch, pytest.raises(cpu_tbe.StorageError, match=r"cannot make room.*No space"):
        patch.setattr(row_file.RowFile, "reserve", full)
        two_tables.update(update)
    assert (two_tables.revision, two_tables.tbe.lookup([5, 5], [0, 1, 2]).any()) == (0, False)
    monkeypatch.setattr(row_file.RowFile, "write", full)
    two_tables.update(update)
    with pytest.raises(cpu_tbe.StorageError, match="could not be written"):
        two_tables.lookup({"a": [5]})


def test_a_forked_child_is_refused(two_tables):
    if (child := os.fork()) == 0:
        try:
            two_tables.update({"a": ([5], np.ones((1, 8)))})
        except cpu_tbe.StorageError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_verifying_covers_the_rows_that_stay_on_disk(two_tables, tmp_path):
    start = two_tables.tbe.tables["a"].store.locations[0].start
    with (tmp_path / "weights.safetensors").open("r+b") as file:
        os.pwrite(file.fileno(), b"x", start + 100)
    with pytest.raises(cpu_tbe.SnapshotError, match="checksum"):
        Model.load(tmp_path, storage={"a": SSD(1)})


def test_opening_logs_one_line(folder, caplog):
    with caplog.at_level(logging.INFO):
        Model.load(folder, storage=parse_storage(["a=10kB"]))
    (line,) = caplog.messages
    assert line.startswith(f"table 'a' on SSD: 4 sets, 32 ways, cache {4 * 32 * 76} bytes, table {ROWS * 68} bytes")
    assert line.endswith(str(folder / "weights.safetensors"))
    assert parse_storage(["a=b=64x8"]) == {"a=b": SSD(64, 8)}


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        (lambda: {"a": SSD(0)}, "cache_sets must be a whole number from 1"),
        (lambda: {"a": SSD(4, -1)}, "ways must be"),
        (lambda: {"a": SSD(1.5)}, "cache_sets must be"),
        (lambda: {"a": SSD()}, "either cache_sets or cache_bytes"),
        (lambda: {"a": SSD(cache_bytes=100)}, "has 0 sets of 2,432 bytes"),
        (lambda: {"a": SSD(2**32, 1024)}, "MB are free"),
        (lambda: {"b": SSD(1)}, "unknown table for the SSD tier 'b'"),
        (lambda: {"a": 4096}, "must map table names to cpu_tbe.SSD"),
        (lambda: parse_storage(["a"]), "TABLE=2GB"),
        (lambda: parse_storage(["a=lots"]), "a size such as"),
    ],
)
def test_refusals(folder, storage, message):
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        Model.load(folder, storage=storage())
