"""Keyed tables in the library, against a Python dict."""

import copy
import pickle
import random
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cpu_tbe
from cpu_tbe import TBE, Feature, Table
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.updates import prepare
from cpu_tbe.kernels import hash_map
from cpu_tbe.system.huge_pages import HUGE_PAGE, memory_use
from tests.backends.sharding.models import split
from tests.embedding.keyed import (
    DIM,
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

KEY_TYPES = ["int64", "text"]


def check(table, expected, asked):
    found = table.key_map.find(Keys.of(asked, "keys")).tolist()
    assert found == [expected.rows.get(key, -1) for key in asked]
    assert contents(table) == expected.values and table.key_count == len(expected.held)
    assert not expected.evict or eviction_order(table) == list(expected.held)


@pytest.mark.parametrize("key_type", KEY_TYPES)
@pytest.mark.parametrize("evict", [None, "oldest"])
@pytest.mark.parametrize("seed", range(4))
def test_it_behaves_as_a_dict(key_type, evict, seed):
    """Updates are placed in groups, each before the ones ahead of it are applied, as in a group commit."""
    rng, make_key = random.Random(seed), key_maker(key_type)
    capacity, fallback = [5, 17, 70, 300][seed], [None, 1, 2, None][seed]
    keys, pool = [make_key(0), None, make_key(1), None], 2 * capacity
    table = keyed_table(keys, capacity=capacity, evict=evict, fallback=fallback)
    tbe, expected = TBE([table], threads=1), DictTable(keys, [1, 2, 3, 4], capacity, evict, {fallback} - {None})
    everything, refusals, evicted = [make_key(n) for n in range(pool)], 0, 0
    for _ in range(60):
        waiting, group = {}, []
        for _ in range(rng.choice([1, 1, 2, 6])):
            update = random_update(rng, make_key, pool, rng.choice([2, capacity // 2, 2 * capacity]), [keys[2]])
            prepared = prepare(tbe.tables, Change.of({"t": by_key(*update)}))
            try:
                expected = expected.after(*update)
            except Full:
                refusals += 1
                with pytest.raises(cpu_tbe.TableFull):
                    prepared.place(waiting)
            else:
                group.append((prepared.place(waiting), expected))
        for prepared, then in group:
            prepared.apply(tbe.plan.lock)
            evicted += prepared.key_counts.evicted if prepared.key_counts else 0
            check(table, then, everything)
    assert refusals and evicted == expected.evicted and bool(evicted) == bool(evict)


@pytest.mark.parametrize("key_type", KEY_TYPES)
def test_the_index_grows_and_churns(key_type):
    rng, make_key = random.Random(0), key_maker(key_type) if key_type == "int64" else lambda n: f"{n % 11 * 'k'}{n}"
    table = keyed_table([], capacity=40_000, evict="oldest", key_type=key_type)
    tbe, expected, sizes = TBE([table], threads=1), DictTable([], [], 40_000, "oldest"), set()
    for step in range(24):
        keys, values, delete = random_update(rng, make_key, 200_000, 12_000)
        expected = expected.after(keys, values, set(delete))
        tbe.update({"t": by_key(keys, values, delete)})
        sizes.add(int(table.key_map._header[hash_map.SIZE]))
        if step % 8 == 7:
            rows = expected.rows
            asked = [*rows, *delete]
            assert table.key_map.find(Keys.of(asked, "keys")).tolist() == [rows.get(key, -1) for key in asked]
    assert len(sizes) > 2 and tbe.evicted_keys == expected.evicted > 20_000
    assert contents(table) == expected.values and eviction_order(table) == list(expected.held)
    # With no key left, nothing is left in the index either.
    tbe.update({"t": {"delete": list(expected.held)}})
    size = int(table.key_map._header[hash_map.SIZE])
    assert not table.key_map._areas[size & 1].any() and table.keys() == []


def test_text_takes_no_more_memory_as_keys_come_and_go():
    table = keyed_table([], capacity=4000, evict="oldest", key_type="text")
    tbe, pages = TBE([table], threads=1), []
    for turn, length in enumerate([60, 20, 33, 8, 47, 60, 21, 59, 30, 60]):
        for first in range(0, 4000, 500):
            keys = [f"{turn}:{n}:".ljust(length, "x") for n in range(first, first + 500)]
            tbe.update({"t": by_key(keys, range(500))})
        pages.append(int(table.key_map._state[5]))
    assert pages[-1] <= 4000 * 60 + 4 * 16384 and table.key_count == 4000


@pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
@pytest.mark.parametrize("key_type", KEY_TYPES)
def test_spare_capacity_takes_no_memory(key_type):
    table = keyed_table([1, 2], capacity=500_000_000, evict="oldest", key_type=key_type)
    TBE([table], threads=1).update({"t": by_key(list(range(50_000)), range(50_000))})
    assert memory_use([table.data, table.key_map.memory]).resident_bytes <= 10 * HUGE_PAGE


@pytest.mark.parametrize("key_type", KEY_TYPES)
def test_a_map_of_arbitrary_bytes_is_read_in_bounds(key_type):
    """No write could tear it worse."""
    rng, keys = np.random.default_rng(0), Keys.of([key_maker(key_type)(n) for n in range(300)], "keys")
    key_map = keyed_table(keys.tolist(), capacity=400).key_map
    for part in (key_map._words.view(np.uint8), key_map._areas.reshape(-1)):
        part[:] = rng.integers(0, 256, len(part))
        found = key_map.find(keys)
        assert ((found >= -1) & (found < 400)).all() and len(key_map.keys_at(np.arange(400))) == 400


def test_text_is_compared_and_not_trusted_to_its_hash():
    """With seeds of zero, every key has the same hash."""
    texts = [b"a" * length + tail for length in (0, 3, 7, 8, 16, 17, 40) for tail in (b"x", b"y", b"xa")]
    index = KeyIndex(Keys.of_texts(texts[::2]))
    header = index._memory[:64].view(np.int64)
    index._memory[64:], header[hash_map.SEED :] = 0, 0
    assert not len(hash_map.build(index.descriptor, header[hash_map.SIZE], len(index.keys), 0, True))
    assert index.find(Keys.of_texts(texts)).tolist() == [-1 if n % 2 else n // 2 for n in range(len(texts))]


@pytest.mark.parametrize(
    "keys",
    [
        np.arange(20_000),
        np.arange(20_000) << 44,
        np.arange(20_000) * 0x3779B97F4A7C15 % 2**61,
        [f"{n:08}" * 4 for n in range(20_000)],
        ["x" * 100 + str(n) + "x" * 100 for n in range(20_000)],
    ],
)
def test_regular_keys_spread_evenly_and_differently_each_time(keys):
    first, second = (KeyIndex(Keys.of(keys, "keys"))._memory[64:].view(np.uint32).reshape(-1, 16) for _ in range(2))
    assert first[:, 15].sum() < 0.03 * len(keys) and (first[:, 0] != second[:, 0]).mean() > 0.9


def test_lookups_take_keys_beside_row_numbers():
    keyed, plain = keyed_table([-1, 2**63 - 1, 7], [1, 10, 100]), Table.from_float("p", rows_of([5, 6]), "fp32")
    tbe = TBE([keyed, plain], [Feature("sum", "t"), Feature("p"), Feature("mean", "t", "mean")], threads=1)
    ids, offsets = [-1, 2**63 - 1, 1, -1, 7, -1], [0, 2, 4, 6]
    assert tbe.lookup(ids, offsets)[0, ::DIM].tolist() == [11, 6, 50.5]
    assert tbe.lookup(ids, offsets, [2, 1, 1, 1, 1, 1])[0, 0] == 12
    assert tbe.lookup(np.array([7, 0, -1], np.int32), [0, 1, 2, 3])[0, ::DIM].tolist() == [100, 5, 1]
    assert [x[:, 0].tolist() for x in tbe.lookup_variable([7, -1, 0], [0, 1, 2, 3], [2, 1, 0])] == [[100, 1], [5], []]
    assert TBE([keyed], [Feature("t", pooling="none")], 1).lookup([7, -1], [0, 2])[:, 0].tolist() == [100, 1]
    out = np.full((1, 3 * DIM), 9, np.float32)
    with pytest.raises(cpu_tbe.BadId, match="feature 'mean', table 't': key 0 at position 2 is not in the table"):
        tbe.lookup([7, 0, 0], [0, 1, 2, 3], out=out)
    with pytest.raises(cpu_tbe.BadId, match=r"table 'p': id 7 at position 1 is outside \[0, 2\)"):
        tbe.lookup([7, 7, 7], [0, 1, 2, 3])
    with pytest.raises(cpu_tbe.BadOffsets, match="must end at the number of ids"):
        tbe.lookup([7, 0, 7], [0, 1, 2, 4])
    assert (out == 9).all() and tbe.lookup([7, 0, 7], [0, 1, 2, 3], out=out) is out and out[0, 0] == 100


def test_a_large_lookup_on_threads_equals_one_by_row():
    rng = np.random.default_rng(0)
    weights, keys = rng.standard_normal((5000, 8)), rng.permutation(10**6)[:5000] - 500_000
    rows, offsets = rng.integers(0, 5000, 60_000), np.arange(0, 60_001, 20)
    features = [Feature("a", "t"), Feature("b", "t", "mean")]
    found = TBE([Table.from_float("t", weights, keys=keys)], features, 2).lookup(keys[rows], offsets)
    np.testing.assert_array_equal(found, TBE([Table.from_float("t", weights)], features, 1).lookup(rows, offsets))


def test_unknown_keys_read_the_fallback_row_or_are_skipped_and_are_counted():
    tbe = TBE([keyed_table([None, 5, None], [1, 2, 40], fallback=2, capacity=4, evict="oldest")], threads=1)
    assert tbe.lookup([5, 6, 0], [0, 3])[0, 0] == 82 and (tbe.unknown_keys, tbe.skipped_ids) == (2, 0)
    tbe.update({"t": {"ids": [2], "keys": [6, 7, 8], "rows": rows_of([50, 6, 7, 8])}})
    assert tbe.tables["t"].keys() == [6, 8, None, 7] and tbe.lookup([5], [0, 1])[0, 0] == 50
    skipping = TBE([keyed_table([5])], threads=1, on_bad_id="skip")
    assert skipping.lookup([5, 6, -1], [0, 3])[0, 0] == 1 and skipping.skipped_ids == 2


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (([0], rows_of([9])), cpu_tbe.BadId, "is keyed, so row number 0 is refused"),
        (([1], rows_of([9])), cpu_tbe.BadId, "row number 1 is refused"),
        (by_key(["c", "d"], [9, 9]), cpu_tbe.TableFull, "holds 2 keys of 3, and has room for 1 of the update's 2 new"),
        (by_key(["c"], [9], ["c"]), cpu_tbe.InvalidInput, "key 'c' is both written and deleted"),
        (by_key([], [], ["b"]), cpu_tbe.BadId, "key 'b' cannot be deleted"),
        (by_key(["c"], [9, 9]), cpu_tbe.InvalidInput, "1 keys but 2 rows"),
        (by_key(["c"], [np.nan]), cpu_tbe.BadValue, "row of key 'c' holds nan"),
        (by_key([" "], [9]), cpu_tbe.BadId, "has 0 bytes"),
        (by_key(["é" * 513], [9]), cpu_tbe.BadId, "has 1,026 bytes, and a key has 1 to 1,024"),
        (by_key(["\ud800"], [9]), cpu_tbe.BadId, "not valid Unicode"),
        (by_key([b"\xc3", b"\xa9"], [9, 9]), cpu_tbe.BadId, "is not UTF-8"),
        (by_key([1.5], [9]), cpu_tbe.BadId, "1.5 is neither text nor an integer"),
        (by_key([None], [9]), cpu_tbe.BadId, "None is neither"),
        (by_key([True], [9]), cpu_tbe.BadId, "True is neither"),
        (by_key([2**64], [9]), cpu_tbe.BadId, "does not fit a signed 64-bit integer"),
        (by_key("c", [9]), cpu_tbe.InvalidInput, "must be a list"),
        ({"key": ["c"]}, cpu_tbe.UnknownName, "did you mean 'keys'"),
    ],
)
def test_a_refused_update_changes_no_table(update, error, message):
    table, other = keyed_table(["a", "b"], capacity=3, fallback=1), keyed_table([1], name="other", capacity=2)
    tbe = TBE([other, table], threads=1)
    with pytest.raises(error, match=message):
        tbe.update({"other": by_key([1, 2], [9, 9]), "t": update})
    assert (contents(table), contents(other), tbe.revision) == ({"a": 1, "b": 2}, {1: 1}, 0)


def test_keys_are_read_as_a_lookup_reads_them():
    texts, integers = keyed_table(["a"], capacity=9), keyed_table([1], name="n", capacity=9)
    tbe = TBE([texts, integers, Table.from_float("p", rows_of([1]))], threads=1)
    tbe.update({"t": by_key([" a\n", 7, np.int64(8)], [2, 3, 4]), "n": by_key(["-05", 1], [2, 3])})
    for keys in (np.array([7], np.uint8), pd.Series(["7"]), pa.array([7]), np.array(["7"]), range(7, 8)):
        tbe.update({"t": by_key(keys, [5])})
    assert (contents(texts), contents(integers)) == ({"a": 2, "7": 5, "8": 4}, {1: 3, -5: 2})
    with pytest.raises(cpu_tbe.BadId, match="must be integers, and 'a' is not"):
        tbe.update({"n": {"delete": ["a"]}})
    with pytest.raises(cpu_tbe.InvalidInput, match="table 'p' has no keys"):
        tbe.update({"p": by_key([0], [1])})
    with pytest.raises(cpu_tbe.InvalidInput, match="its keys are text"):
        tbe.lookup([7, 1, 0], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ([3, 4, 3], {}, "rows 0 and 2 have one key, 3"),
        (["a", None, "a "], {}, "rows 0 and 2 have one key, 'a'"),
        ([1, 2], {}, "there are 2 for 3 rows"),
        ([None] * 3, {}, "key_type must say"),
        ([1, 2, 3], {"capacity": 2}, "capacity, which counts its 3 rows, must be a whole number from 3"),
        ([1, 2, 3], {"evict": "lru"}, "unknown evict"),
        ([1, 2, 3], {"fallback": 3}, "fallback"),
        ([1, 2, 3], {"key_type": "str"}, "unknown key_type"),
        ([1, 2, 3], {"pruning": cpu_tbe.Pruning.from_array([0, 1, 2])}, "both keys and pruning"),
        (None, {"capacity": 5}, "need keys"),
    ],
)
def test_bad_tables_are_refused(keys, settings, message):
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        Table.from_float("t", np.ones((3, 2)), keys=keys, **settings)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tbe: pickle.loads(pickle.dumps(tbe))])
def test_a_copy_has_the_keys_their_order_and_the_room(duplicate):
    tbe = TBE([keyed_table(["a", "b", "c", "d"], capacity=5, evict="oldest")], threads=1)
    tbe.update({"t": by_key(["a"], [9], ["c"])})
    twin = duplicate(tbe)
    assert twin.tables["t"].to_float()[:, 0].tolist() == [9, 2, 0, 4]  # nothing is left of the deleted row
    for each in (tbe, twin):
        each.update({"t": by_key(["e", "f", "g"], [5, 6, 7])})
        assert each.tables["t"].keys() == ["a", "g", "e", "d", "f"]


def test_an_interrupted_update_is_still_whole(monkeypatch):
    table = keyed_table([1], evict="oldest")
    tbe, write, calls = TBE([table], threads=1), table.key_map.write, []

    def interrupted_once(*arguments):
        if len(calls.append(1) or calls) == 1:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(table.key_map, "write", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tbe.update({"t": by_key([2], [20])})
    assert contents(table) == {2: 20}


def test_readers_never_get_another_keys_row_or_miss_a_key_that_stays():
    """Each row holds its own key. Two writers evict, and the index is rebuilt meanwhile."""
    staying = np.arange(1, 2001)
    table = keyed_table([None, *staying], [0, *staying], capacity=30_000, evict="oldest", fallback=0)
    tbe, done, wrong = TBE([table], threads=1), threading.Event(), []

    def write(first):
        for start in range(first, first + 150_000, 1000):
            keys = np.concatenate([staying, np.arange(start, start + 1000)])
            tbe.update({"t": by_key(keys, keys)})

    def read():
        asked = np.concatenate([staying, np.arange(10_000, 400_000, 37)])
        while not done.is_set():
            found = tbe.lookup(asked, np.arange(len(asked) + 1))[:, 0]
            wrong.extend(asked[(found != asked) & ((found != 0) | (asked <= 2000))])

    writers, reader = (
        [threading.Thread(target=write, args=(n,)) for n in (10_000, 200_000)],
        threading.Thread(target=read),
    )
    for thread in (reader, *writers):
        thread.start()
    for thread in writers:
        thread.join()
    done.set()
    reader.join()
    assert not wrong and tbe.revision == 300 and all(key == value for key, value in contents(table).items())


@pytest.mark.parametrize("store", ["ssd", "shards"])
def test_every_store_is_looked_up_by_key(store, tmp_path):
    tables = [
        Table.from_float(name, np.arange(3000)[:, None] * np.ones(4), "fp32", keys=np.arange(3000) * -7, fallback=row)
        for name, row in (("lenient", 2), ("strict", None))
    ]
    cpu_tbe.Model.from_tbe(TBE(tables)).save(folder := tmp_path / "whole")
    if store == "ssd":
        tbe = cpu_tbe.Model.load(folder, storage=dict.fromkeys(["lenient", "strict"], cpu_tbe.SSD(1 << 12))).tbe
    else:
        tbe = cpu_tbe.Model.load(split(folder, tmp_path / "rows", "row")).tbe
    assert tbe.lookup([-7, 1, -1, -70, -14_000], [0, 3, 5])[0, ::4].tolist() == [1 + 2 + 2, 10 + 2000]
    assert (tbe.unknown_keys, tbe.skipped_ids) == (2, 0)
    with pytest.raises(cpu_tbe.BadId, match="'strict': key 5 at position 2 is not in the table"):
        tbe.lookup([1, 0, 5], [0, 1, 3])
    assert tbe.unknown_keys == 2
