import contextlib
import gc
import threading
import time

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import TBE, Pruning, Table
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.snapshot.delta import encode_delta, read_delta
from cpu_tbe.system.locks import ThreadLock
from tests.reference import FORMATS, T


@pytest.fixture
def tbe():
    return TBE([Table.from_float("T", T, "fp16"), Table.from_float("N", np.full((4, 4), 99))])


def contents(tbe):
    return [table.packed().tolist() for table in tbe.tables.values()]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packed", [False, True])
def test_an_update_equals_quantizing_afresh(format, packed):
    rng = np.random.default_rng(0)
    values, ids, rows = rng.standard_normal((300, 21)), rng.integers(0, 300, 400), rng.standard_normal((400, 21))
    tbe, given = TBE([Table.from_float("t", values, format)]), ids.copy()
    as_packed = {"ids": given, "rows": Table.from_float("t", rows, format).packed(), "format": format}
    assert tbe.update({"t": as_packed if packed else (given, rows)}) == 1
    for row, new in zip(ids, rows, strict=True):  # the last of a repeated id wins
        values[row] = new
    np.testing.assert_array_equal(tbe.tables["t"].packed(), Table.from_float("t", values, format).packed())
    np.testing.assert_array_equal(given, ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (([0, 4], np.ones((2, 4))), r"table 'T': id 4 is outside \[0, 4\)"),
        (([0, -1], np.ones((2, 4))), "id -1 is outside"),
        (([2**32], np.ones((1, 4))), "id 4294967296 is outside"),
        (([0, 3], [[1] * 4, [1, np.nan, 1, 1]]), "table 'T': row 3 holds nan"),
        (([0, 2], [[1] * 4, [-70000] * 4]), "row 2 spans -70000"),
        ({"ids": [1], "rows": np.full((1, 8), 255, np.uint8), "format": "fp16"}, "row 1 has a non-finite value"),
        ({"ids": [1], "rows": np.ones((1, 8), np.uint8), "format": "bf16"}, "is fp16, but the update's rows are"),
        ({"ids": [1], "rows": np.ones((1, 4)), "format": "fp16"}, "must be uint8"),
        (([0], np.ones((1, 5))), "rows have 5 values, but its dim is 4"),
        (([0], np.ones((1, 4), np.uint8)), "a packed fp16 row of dim 4 is 8"),
        (([0, 1], np.ones((1, 4))), "2 ids but 1 rows"),
        (([0.5], np.ones((1, 4))), "must be integers"),
        (np.ones((2, 4)), "a pair"),
    ],
)
def test_a_bad_update_changes_nothing(tbe, change, message):
    before = contents(tbe)
    with pytest.raises(cpu_tbe.InvalidInput, match=message):
        tbe.update({"N": ([0], np.zeros((1, 4))), "T": change})
    assert (contents(tbe), tbe.revision) == (before, 0)


@pytest.mark.parametrize("sent", [False, True])
@pytest.mark.parametrize(
    ("format", "dim", "other"),
    [("fp8", 8, "plain numbers"), ("int4", 8, "plain"), ("fp16", 8, "bf16"), ("int8", 8, "")],
)
def test_bare_bytes_are_packed_rows_only_if_they_can_be_nothing_else(format, dim, other, sent):
    tbe = TBE([Table.from_float("t", np.zeros((2, dim)), format)])
    update = {"t": ([0], Table.from_float("t", np.ones((1, dim)), format).packed())}
    update = read_delta(np.frombuffer(encode_delta(update), np.uint8)) if sent else update
    with pytest.raises(cpu_tbe.InvalidInput, match=other) if other else contextlib.nullcontext():
        tbe.update(update)
    assert tbe.tables["t"].to_float()[0].tolist() == [0 if other else 1] * dim


def test_revisions_count_updates(tbe):
    assert [tbe.update({"T": ([], [])}), tbe.update({"T": ([0], [[1] * 4]), "N": ([1], [[2] * 4])})] == [1, 2]
    with pytest.raises(cpu_tbe.UnknownName, match="unknown table 'X'"):
        tbe.update({"X": ([0], [[1] * 4])})
    assert tbe.revision == 2


@pytest.mark.parametrize("kind", ["array", "hash"])
def test_updates_honour_pruning(kind):
    tbe = TBE([Table.from_float("T", T, "fp16", pruning=Pruning.from_array([3, -1, -1, 2, 1, 0], kind))])
    tbe.update({"T": ([5, 1, 0], np.array([[5], [1], [7]]) * np.ones(4))})
    np.testing.assert_array_equal(tbe.tables["T"].to_float(), [[5] * 4, T[1], T[2], [7] * 4])
    assert tbe.skipped_rows == 1


def test_tbes_over_one_table_share_its_lock_or_are_refused(tbe):
    second, apart = TBE([tbe.tables["T"]]), TBE([Table.from_float("A", T)])
    second.update({"T": ([0], [[1] * 4])})
    assert tbe.revision == 1
    tables = [tbe.tables["T"], apart.tables["A"]]
    with pytest.raises(cpu_tbe.InvalidInput, match="belongs to a TBE with another lock"):
        TBE(tables)
    del apart
    gc.collect()
    assert TBE(tables).revision == 1


def test_readers_see_whole_revisions_and_nobody_starves():
    rows = 20_000
    tbe = TBE([Table.from_float(name, np.zeros((rows, 32)), format) for name, format in (("a", "int8"), ("b", "fp32"))])
    ids, offsets, done, mixed, reads = np.tile(np.arange(rows), 2), np.arange(2 * rows + 1), threading.Event(), [], []

    def read():
        for _ in range(100):
            pooled = tbe.lookup(ids, offsets)
            reads.append(pooled[0, 0])
            if pooled.min() != pooled.max():
                mixed.append(pooled)

    def write(parity):
        value = parity
        while not done.is_set():
            value = (value + 2) % 2000
            tbe.update(dict.fromkeys("ab", (ids[:rows], np.full((rows, 32), value, np.float32))))

    writers = [threading.Thread(target=write, args=(parity,)) for parity in (0, 1)]
    readers = [threading.Thread(target=read) for _ in range(3)]
    for thread in writers + readers:
        thread.start()
    for thread in readers:
        thread.join()
    done.set()
    for thread in writers:
        thread.join()
    assert not mixed
    assert len(reads) == 300
    assert len(set(reads)) > 3


def test_a_read_that_keeps_being_overtaken_shuts_writers_out():
    lock, runs, writers = SequenceLock(), [], []

    def read():
        runs.append(lock.revision)
        writers.append(threading.Thread(target=lock.write, args=(lambda: None,)))
        writers[-1].start()
        writers[-1].join(0.2 if len(runs) == 3 else None)
        return lock.revision

    assert lock.read(read) == (2, 2)
    writers[-1].join()
    assert (runs, lock.revision) == ([0, 1, 2], 3)


def test_the_gate_serves_in_order_of_arrival():
    gate, order, threads = ThreadLock(), [], []

    def enter(kind):
        with getattr(gate, kind)():
            order.append(kind)

    with gate.shared():
        for kind in ("exclusive", "shared", "exclusive"):
            threads.append(threading.Thread(target=enter, args=(kind,)))
            threads[-1].start()
            while len(gate._queue) <= len(threads):
                time.sleep(0.001)
        assert not order
    for thread in threads:
        thread.join()
    assert order == ["exclusive", "shared", "exclusive"]
