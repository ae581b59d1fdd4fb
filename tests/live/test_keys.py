"""Keyed tables in a live model: every promise, against a Python dict."""

import contextlib
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import cpu_tbe
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.live import errors, loading, update_log
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.live.stream import Stream
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.id_rules import IdRuleChanged
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.snapshot.delta import encode_delta
from tests.backends.sharding.models import split
from tests.embedding.keyed import (
    DictTable,
    Full,
    by_key,
    contents,
    eviction_order,
    key_maker,
    keyed_table,
    random_update,
    rows_of,
)
from tests.live.faults import wait_until
from tests.live.models import SMALL_LOG, opened
from tests.model.test_keys import wide_and_deep
from tests.released.broker import PROGRAM, broker, read_stream


def save(folder, keys, values=None, producers=None, **settings):
    tables = [keyed_table(keys, values, **settings), cpu_tbe.Table.from_float("p", rows_of([0]), "fp32")]
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables, threads=1)).save(folder, producers=producers)
    return folder


def table_of(live):
    return live.current().model.tbe.tables["t"]


def values_of(live, keys):
    return live.current().model.lookup({"t": list(keys)})["t"][:, 0].tolist()


@pytest.mark.parametrize(
    ("key_type", "evict", "store"),
    [
        ("int64", "oldest", "memory"),
        ("text", "oldest", "memory"),
        ("text", None, "memory"),
        ("int64", "oldest", "ssd"),
        ("text", "oldest", "row"),
        ("int64", None, "column"),
    ],
)
def test_random_histories_match_a_list_of_dicts(tmp_path, key_type, evict, store):
    """With roll-backs, compactions, restarts and exports. Row 1 is the fallback row."""
    rng, make_key = random.Random(store), key_maker(key_type)
    keys, pool, root = [make_key(0), None, None, make_key(1)], [make_key(n) for n in range(30)], tmp_path / "m"
    first = save(
        tmp_path / "whole" if store in ("row", "column") else root / "1", keys, capacity=12, evict=evict, fallback=1
    )
    if store in ("row", "column"):
        split(first, root / "1", store, shards=2)
    settings = {"log_bytes": SMALL_LOG, "storage": {"t": cpu_tbe.SSD(2, 2)} if store == "ssd" else {}}
    states, compactions = [(DictTable(keys, [1, 2, 3, 4], 12, evict, {1}), 2)], 0

    def check(model):
        expected, fallback = states[-1]
        table = model.tbe.tables["t"]
        assert model.lookup({"t": pool})["t"][:, 0].tolist() == [expected.values.get(key, fallback) for key in pool]
        assert {key: row for row, key in enumerate(table.keys()) if key is not None} == expected.rows
        assert not evict or eviction_order(table) == list(expected.held)

    for _ in range(4):
        with opened(root, **settings) as live:
            for _ in range(25):
                check(live.current().model)
                if rng.random() < 0.25:
                    with live.state.maintenance.exclusive():
                        oldest = live.status().oldest_revision
                    target = rng.randint(oldest, len(states) - 1)
                    try:
                        live.rollback(target)
                        states.append(states[target])
                    except errors.CannotRollBack:
                        assert live.status().oldest_revision > target
                    continue
                written, values, delete = random_update(rng, make_key, 30, 9)
                fallback, update = states[-1][1], by_key(written, values, delete)
                if rng.random() < 0.2:
                    update |= {"ids": [1], "rows": rows_of([fallback := rng.randrange(99), *values])}
                try:
                    states.append((states[-1][0].after(written, values, delete), fallback))
                except Full:
                    with pytest.raises(cpu_tbe.TableFull):
                        live.update({"t": update})
                else:
                    done = live.update(rng.choice([encode_delta, dict])({"t": update}))
                    assert (done.evicted_keys or 0) == states[-1][0].evicted - states[-2][0].evicted
                    assert done.revision == len(states) - 1
            check(cpu_tbe.Model.load(root / ".state" / live.export().path, threads=1))
            compactions += live.status().compactions
    assert compactions > 3


def test_a_group_is_placed_in_order_and_a_full_table_refuses_before_the_log(tmp_path, monkeypatch):
    root = save(tmp_path / "m/1", ["a"], capacity=3).parent
    with opened(root) as live, ThreadPoolExecutor(8) as pool:
        live.update({"t": by_key(["a"], [1])})
        syncs, real, go = [], update_log._sync, threading.Event()
        monkeypatch.setattr(update_log, "_sync", lambda file: (syncs.append(file), go.wait(), real(file)))
        futures = [pool.submit(live.update, {"p": ([0], rows_of([1]))})]
        wait_until(lambda: syncs)
        for keys, delete in ((["b", "c"], []), (["d"], []), (["c"], ["b"]), (["e"], []), (["b"], [])):
            futures.append(pool.submit(live.update, {"t": by_key(keys, [len(futures)] * len(keys), delete)}))
            wait_until(lambda: len(live.commits.queue) == len(futures) - 1)
        go.set()
        assert [isinstance(future.exception(), cpu_tbe.TableFull) for future in futures] == [0, 0, 1, 0, 0, 1]
        assert len(syncs) == 2 and table_of(live).keys() == ["a", "e", "c"]
        assert (live.status().inserted_keys, live.status().deleted_keys) == (3, 1)
    with opened(root) as live:
        assert (contents(table_of(live)), live.status().revision) == ({"a": 1, "e": 4, "c": 3}, 5)


def test_a_failed_append_gives_no_key_a_row(tmp_path):
    with opened(save(tmp_path / "m/1", ["a"], capacity=2, evict="oldest").parent) as live:
        with mock.patch.object(update_log, "write_all", side_effect=OSError), pytest.raises(errors.StorageFailed):
            live.update({"t": by_key(["b", "c"], [2, 3])})
        live.update({"t": by_key(["d"], [4])})
        assert table_of(live).keys() == ["a", "d"]


def test_a_retry_is_known_by_its_keys(tmp_path):
    with opened(save(tmp_path / "m/1", [1], capacity=2, evict="oldest").parent) as live:
        once = {"producer": "p", "sequence": 1}
        live.update({"t": by_key([2], [5], [9])}, **once)
        live.update({"t": by_key([3, 4], [6, 7])})
        assert live.update(encode_delta({"t": by_key(np.array([2], np.int32), [5], [9])}), **once).duplicate
        for other in (by_key([3], [5], [9]), by_key([2], [5], [8]), by_key([2], [5])):
            with pytest.raises(errors.SequenceConflict):
                live.update({"t": other}, **once)
        with pytest.raises(errors.RevisionMismatch):
            live.update({"t": by_key([8], [8])}, if_revision=1)
        assert contents(table_of(live)) == {3: 6, 4: 7}


def test_each_file_has_the_lowest_version_that_holds_it(tmp_path):
    def versions():
        files = sorted(path for path in (tmp_path / "m/.state").iterdir() if path.name not in ("lock", "reserve"))
        return [struct.unpack_from("<I", path.read_bytes(), 8)[0] for path in files]

    with opened(save(tmp_path / "m/1", [1], capacity=2).parent) as live:
        live.update({"p": ([0], rows_of([1]))})
        assert versions() == [1, 1]
        live.update({"t": by_key([2], [5])}, producer="p", sequence=1)
        assert versions() == [1, 1, 2]
        save(tmp_path / "m/2", [1], capacity=2, producers={"p": 0})
        live.refresh()
        assert versions() == [2, 1, 1, 2, 1]  # with the three files of the superseded history
        live.update({"t": {"delete": [1]}})
        assert versions() == [2, 1, 1, 2, 2]
    with opened(tmp_path / "m") as live:
        assert contents(table_of(live)) == {2: 5}


def test_a_refresh_replays_by_key_onto_other_rows_and_a_larger_capacity(tmp_path):
    root = save(tmp_path / "m/1", ["a", "b"], evict="oldest").parent
    with opened(root) as live:
        for sequence, update in enumerate([by_key(["c"], [3]), by_key(["d"], [4], ["z"]), by_key(["c"], [30])], 1):
            live.update({"t": update}, producer="p", sequence=sequence)
        save(root / "2", ["z", "c", None, "b"], [9, 3, 0, 2], {"p": 1}, capacity=4, evict="oldest")
        assert live.refresh().replayed_updates == 2
        # An eviction is not replayed, but a deletion is, even of a key that was absent then.
        assert (table_of(live).keys(), values_of(live, "bcd")) == (["d", "c", None, "b"], [2, 30, 4])
    save(root / "3", ["x", "y", "z"], producers={"p": 1}, capacity=3)
    with opened(root, watch_seconds=60) as live:
        assert eviction_order(table_of(live)) == ["b", "d", "c"]
        assert "has room for 0" in live.status().refresh_error
        save(root / "4", ["x", "y", "z"], producers={"p": 1}, capacity=4)
        assert live.refresh().replayed_updates == 2 and table_of(live).keys() == ["x", "y", "d", "c"]


def test_an_export_with_more_capacity_takes_over_and_loses_nothing(tmp_path):
    root = tmp_path / "m"
    split(save(tmp_path / "whole", [1], capacity=2), root / "1", "row", shards=2)
    with opened(root) as live:
        live.update({"t": by_key([2], [2])}, producer="p", sequence=1)
        exported = cpu_tbe.Model.load(root / ".state" / live.export().path)
        live.update({"t": by_key([2], [20])}, producer="p", sequence=2)
        exported.save(root / "2", producers=exported.manifest.includes, capacity={"t": 1000})
        live.refresh()
        live.update({"t": by_key(range(3, 1001), range(3, 1001))})
        assert values_of(live, [1, 2, 1000]) == [1, 20, 1000]


def save_words(folder, words, producers=None, keyed=False, unknown=3):
    """Four rows, of which the last is for unknown words."""
    keys = {"keys": [*words, *[None] * (4 - len(words))], "capacity": 9, "fallback": unknown} if keyed else {}
    table = cpu_tbe.Table.from_float("t", rows_of([1, 2, 3, 4]), "fp32", **keys)
    inputs = InputConfig(features={"t": FeatureConfig(table="t", ids="key" if keyed else "vocab", unknown=unknown)})
    cpu_tbe.Model([table], Definition(inputs, {} if keyed else {"t": Vocabulary.of(words)}), 1).save(
        folder, producers=producers
    )
    return folder


@pytest.mark.parametrize("restart", [False, True])
def test_rows_of_a_vocabulary_are_replayed_as_keys(tmp_path, restart):
    root = save_words(tmp_path / "m/1", ["a", "b"]).parent
    with opened(root) as live:
        live.update({"t": ([3, 1], rows_of([40, 20]))}, producer="p", sequence=1)
        stale = Change.of({"t": ([0], rows_of([7]))}).under(live.current().model.id_rules.describe_all())
        save_words(root / "2", ["b", "a"], {"p": 0}, keyed=True, unknown=2)
        with pytest.raises(errors.ReplayConflict, match="no longer stands for unknown"):
            live.refresh()
        save_words(root / "3", ["b", "a"], {"p": 0}, keyed=True)
        assert restart or live.refresh().replayed_updates == 1
    with opened(root, watch_seconds=60) as live:
        assert (values_of(live, "bac"), live.status().snapshot) == ([20, 2, 40], 3)
        with pytest.raises(IdRuleChanged, match='went from ids = "vocab" to "key"'):
            live.update(stale)
        with pytest.raises(cpu_tbe.BadId, match="row number 0 is refused"):
            live.update({"t": ([0], rows_of([7]))})


def test_diff_compares_by_key(tmp_path):
    old = save(tmp_path / "m/1", ["a", None, "b", "c"], [1, 9, 2, 3], capacity=5, fallback=1)
    new = save(tmp_path / "new", ["c", None, "e", "d", "a"], [3, 8, 5, 4, 10], capacity=5, fallback=1)
    difference = write_diff(old, new, delta := tmp_path / "delta")
    assert (difference.rows, difference.deleted) == ({"t": 4}, {"t": 1})
    assert safetensors.numpy.load_file(delta)["t/keys_text"].tobytes() == b"eda"
    with opened(old.parent) as live:
        live.update(delta.read_bytes())
        assert values_of(live, "abcde") == [10, 8, 3, 4, 5]
        assert live.status().digest == cpu_tbe.Model.load(new).manifest.digest
    for settings, message in (({"capacity": 6, "fallback": 1}, "went from 5"), ({"capacity": 5}, "reserved rows")):
        with pytest.raises(cpu_tbe.InvalidInput, match=message):
            write_diff(old, save(tmp_path / message, ["a", None], **settings), delta)


def test_diff_writes_the_same_keys_to_tables_that_one_key_reads(tmp_path):
    wide_and_deep().save(tmp_path / "m/1")
    wide_and_deep(wide=(50, 20), deep=(1, 7)).save(tmp_path / "new")
    write_diff(tmp_path / "m/1", tmp_path / "new", tmp_path / "delta")
    with opened(tmp_path / "m") as live:
        live.update((tmp_path / "delta").read_bytes())
        assert live.current().model.predict({"f": ["a", "b"]})[:, 0].tolist() == [51, 27]


TEXT, ROW = np.frombuffer(b"ab", np.uint8), rows_of([5])


def test_deltas_from_the_safetensors_library(tmp_path):
    with opened(save(tmp_path / "m/1", ["7"], capacity=2).parent) as live:
        live.update(
            safetensors.numpy.save({"t/keys_text": TEXT, "t/keys_ends": np.array([2], np.int32), "t/rows": ROW})
        )
        live.update(safetensors.numpy.save({"t/delete": np.array([7], np.uint8)}))
        assert contents(table_of(live)) == {"ab": 5}
        for tensors, cause in [
            ({"t/keys": np.array([1])}, "either rows or packed"),
            ({"t/keys_text": TEXT, "t/rows": ROW}, "cannot be made of"),
            ({"t/keys_text": TEXT, "t/keys_ends": np.array([3]), "t/rows": ROW}, "do not divide"),
            ({"t/delete_text": TEXT, "t/delete_ends": np.array([-1, 2])}, "do not divide"),
            ({"t/delete_text": TEXT, "t/delete_ends": np.array([0, 2])}, "has 0 bytes"),
            ({"t/delete_text": np.frombuffer(b"a ", np.uint8), "t/delete_ends": np.array([2])}, "ends with a space"),
            ({"t/delete_text": TEXT + 100, "t/delete_ends": np.array([2])}, "not UTF-8"),
            ({"t/delete": np.array([1]), "t/rows": ROW}, "0 ids but 1 rows"),
        ]:
            with pytest.raises(cpu_tbe.InvalidInput, match=cause):
                live.update(safetensors.numpy.save(tensors))
        assert live.status().revision == 2


@pytest.mark.skipif(not PROGRAM, reason="neither valkey-server nor redis-server is installed")
def test_replicas_agree_whatever_snapshot_each_started_from(tmp_path):
    rng, make_key = random.Random(0), key_maker("text")
    root, expected = (
        save(tmp_path / "m/1", ["a"], capacity=9, evict="oldest").parent,
        DictTable(["a"], [1], 9, "oldest"),
    )
    with broker() as (url, connection), contextlib.closing(Stream(url, "m", 5)) as stream:

        def publish(count):
            nonlocal expected
            for update in (random_update(rng, make_key, 25, 5) for _ in range(count)):
                expected, delta = expected.after(*update), encode_delta({"t": by_key(*update)})
                stream.publish(delta, None, None)

        publish(30)
        with opened(root, follow=url) as first:
            wait_until(lambda: first.status().stream.position == 30)
            export = root / ".state" / first.export().path
            publish(30)
            with opened(export, tmp_path / "second", follow=url) as second:
                wait_until(lambda: first.status().stream.position == second.status().stream.position == 60)
                for table in map(table_of, (first, second)):
                    assert (contents(table), eviction_order(table)) == (expected.values, list(expected.held))
                    assert table.keys() == table_of(first).keys()
        assert read_stream(connection, "m")["entries"]["0-1"]["version"] == "2"


def test_the_check_before_a_refresh_counts_maps_and_no_spare_row(tmp_path, monkeypatch):
    count, needed = 100_000, []
    monkeypatch.setattr(loading, "_require_free_memory", lambda size, what: needed.append(size))
    save(tmp_path / "keyed", range(count), np.ones(count), capacity=10**9, evict="oldest")
    table = cpu_tbe.Table.from_float("t", rows_of(np.ones(count)), "fp32")
    inputs = InputConfig(features={"t": FeatureConfig(table="t", ids="vocab")})
    cpu_tbe.Model([table], Definition(inputs, {"t": Vocabulary.of(list(range(count)))}), 1).save(tmp_path / "known")
    for name in ("keyed", "known"):
        with opened(tmp_path / name):
            pass
    # The rows, the map, and the file of keys that it is filled from; the rows, the entries and their index.
    np.testing.assert_allclose(np.array(needed) / count, [8 + 23.4 + 12, 8 + 8 + 7.3], atol=0.2)


def test_no_write_follows_one_that_was_logged_and_not_served(tmp_path):
    save(tmp_path / "m/1", ["a"], [1], capacity=4)
    with opened(tmp_path / "m") as live:
        no_memory = mock.patch.object(KeyMap, "make_room", side_effect=MemoryError)
        with no_memory, pytest.raises(errors.StorageFailed, match="may be kept"):
            live.update({"t": by_key(["b"], [2])})
        with pytest.raises(errors.StorageFailed, match="a restart will apply it"):
            live.update({"t": by_key(["c"], [3])})
        assert values_of(live, "a") == [1]
    with opened(tmp_path / "m") as live:
        assert values_of(live, "ab") == [1, 2] and table_of(live).key_count == 2
