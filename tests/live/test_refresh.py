"""Moving between snapshots: by request, by watching, and at a restart."""

import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

import cpu_tbe
from cpu_tbe.live import errors, history, loading
from tests.live.faults import wait_until
from tests.live.models import ROWS, SMALL_LOG, column, fill, opened, save


def send(live, *sequences, producer="p"):
    for sequence in sequences:
        live.update(fill([sequence % ROWS], 100 + sequence), producer=producer, sequence=sequence)


def test_a_new_snapshot_supersedes_updates_and_may_change_shape(root):
    with opened(root) as live:
        send(live, 0, 1)
        same = live.refresh()
        assert (same.changed, same.revision, column(live)[0]) == (False, 2, 100)
        save(root / "2", 2, rows=4, dim=9, format="fp16", names="ac")
        with pytest.raises(errors.RevisionMismatch):
            live.refresh(if_revision=1)
        with pytest.raises(errors.UnknownSnapshot, match="holds 1, 2"):
            live.refresh(3)
        done = live.refresh()
        assert (done.snapshot, done.revision, done.superseded_updates, column(live, "c")) == (2, 3, 2, [2] * 4)
        live.update(fill([0], 5, "c", dim=9))
        assert (live.refresh(discard_updates=True).superseded_updates, column(live, "c")) == (1, [2] * 4)


@pytest.mark.parametrize("watch", [0, 0.01])
def test_a_half_copied_snapshot(root, tmp_path, watch):
    source = save(tmp_path / "source", 2)
    whole, weights = (source / "weights.safetensors").read_bytes(), root / "2" / "weights.safetensors"
    with opened(root, watch_seconds=watch) as live:
        shutil.copytree(source, root / "2", ignore=shutil.ignore_patterns("*.safetensors"))
        for content in (None, whole[:-9], whole[:-9] + bytes(9)):
            if content:
                weights.write_bytes(content)
            with pytest.raises(cpu_tbe.SnapshotError, match=r"incomplete|checksum"):
                live.refresh()
            assert (live.status().revision, column(live)) == (0, [1] * ROWS)
        assert live.status().refresh_error
        weights.write_bytes(whole)
        wait_until(lambda: (live.status() if watch else live.refresh()).snapshot == 2)
        assert (live.status().revision, column(live)) == (1, [2] * ROWS)


def test_a_restart_serves_what_was_being_served(root):
    opened(root).thing.close()
    save(root / "2", 2)
    with opened(root) as live:
        assert (live.status().snapshot, live.status().revision) == (1, 0)
        send(live, 1)
    with opened(root) as live:
        assert (live.status().snapshot, live.status().revision, column(live)[:2]) == (1, 1, [1, 101])
    shutil.rmtree(root / "1")
    with pytest.raises(errors.StateError, match="Put that snapshot back, pass --watch"):
        opened(root)


def test_a_restart_that_watches_takes_the_newest_sound_snapshot(root):
    with opened(root) as live:
        send(live, 1, 2)
    save(root / "2", 2, producers={"p": 1})
    damaged = save(root / "3", 3) / "weights.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
    shutil.rmtree(root / "1")
    with opened(root, watch_seconds=60) as live:
        assert (live.status().snapshot, live.status().revision, column(live)[:4]) == (2, 3, [2, 2, 102, 2])
        assert "checksum" in live.status().refresh_error


def test_later_updates_are_replayed_but_not_rolled_back_ones(root):
    with opened(root) as live:
        send(live, 1, 2, 3, 4)
        live.rollback(3)
        send(live, 5)
        send(live, 6, producer="unnamed")
        save(root / "2", 2, producers={"p": 1, "new": 9})
        done = live.refresh()
        assert (done.replayed_updates, done.superseded_updates) == (3, 2)
        assert column(live)[:7] == [2, 2, 102, 103, 2, 105, 2]
        with pytest.raises(errors.SequenceConflict):
            send(live, 9, producer="new")
    with opened(root) as live:
        save(root / "3", 3, producers={"p": 3})
        assert (live.refresh().replayed_updates, column(live)[:7]) == (1, [3, 3, 3, 3, 3, 105, 3])


def test_a_pruned_row_is_replayed_onto_a_snapshot_that_keeps_it(tmp_path):
    root = save(tmp_path / "m" / "1", 1, rows=1, pruning=cpu_tbe.Pruning.from_array([0, -1])).parent
    with opened(root) as live:
        send(live, 1)
        assert (live.status().skipped_rows, column(live)) == (2, [1, 0])
        save(root / "2", 2, rows=2, producers={"p": 0})
        live.refresh()
        assert column(live) == [2, 101]


@pytest.mark.parametrize("change", [{"rows": 2}, {"dim": 4}, {"format": "int8"}, {"names": "a"}, "compacted"])
def test_a_replay_that_cannot_be_made_is_refused(root, change):
    with opened(root, log_bytes=SMALL_LOG) as live:
        send(live, *range(1, 13 if change == "compacted" else 4))
        wait_until(lambda: change != "compacted" or live.status().compactions)
        save(root / "2", 2, producers={"p": 1}, **({} if change == "compacted" else change))
        before = column(live)
        with pytest.raises(errors.ReplayConflict, match="discard_updates"):
            live.refresh()
    with opened(root, watch_seconds=60) as live:
        assert (live.status().snapshot, column(live)) == (1, before)
        assert (live.refresh(discard_updates=True).snapshot, set(column(live))) == (2, {2})


def test_going_back_pins_until_the_next_request(root):
    save(root / "2", 2, producers={"p": 0})
    save(root / "3", 3)
    with opened(root) as live:
        send(live, 1)
        done = live.refresh(2)
        assert (done.pinned, done.replayed_updates, column(live)) == (True, 0, [2] * ROWS)
    with opened(root, watch_seconds=0.01) as live:
        live.refresher.take_watched(live.root.newest())
        assert (live.status().snapshot, live.status().pinned, live.status().revision) == (2, True, 2)
        assert not live.refresh().pinned
        save(root / "4", 4)
        wait_until(lambda: live.status().snapshot == 4)
    save(root / "5", 5)
    with opened(root) as live:
        live.refresh()
        send(live, 2)
        save(root / "6", 6)
        assert live.refresh(5).pinned
    with opened(root) as live:
        assert (live.status().snapshot, column(live)[2]) == (5, 102)


def test_too_little_memory_is_a_refusal(root, monkeypatch):
    with opened(root) as live:
        save(root / "2", 2)
        monkeypatch.setattr(loading, "available_bytes", lambda: 1 << 20)
        with pytest.raises(errors.NotEnoughMemory, match="delta"):
            live.refresh()
        assert column(live) == [1] * ROWS


def test_a_snapshot_that_does_not_suit_the_settings_stops_neither_serving_nor_a_restart(root):
    storage = {"b": cpu_tbe.SSD(cache_sets=1)}
    with opened(root, storage=storage) as live:
        send(live, 0)
        save(root / "2", 2, names="a")
        with pytest.raises(cpu_tbe.SnapshotError, match=r"snapshot 2 does not suit.*'b'"):
            live.refresh()
    with opened(root, storage=storage, watch_seconds=60) as live:
        assert (live.status().snapshot, column(live, "b")[0]) == (1, 100)


def test_a_restart_passes_over_a_newer_snapshot_that_is_too_large(root, monkeypatch):
    with opened(root) as live:
        send(live, 0)
    save(root / "2", 2, rows=100_000)
    monkeypatch.setattr(loading, "available_bytes", lambda: 65 << 20)
    with opened(root, watch_seconds=60) as live:
        assert (live.status().snapshot, column(live)[0]) == (1, 100)


def test_a_restart_does_not_go_back_on_a_refresh_that_may_have_been_committed(root):
    with opened(root) as live:
        send(live, 0)
    save(root / "2", 2)
    after_the_rename = [None, None, OSError(5, "Input/output error")]
    with mock.patch.object(history, "sync_folder", side_effect=after_the_rename), pytest.raises(errors.StorageFailed):
        opened(root, watch_seconds=60)
    with opened(root) as live:
        assert (live.status().snapshot, live.status().revision, column(live)[0]) == (2, 2, 2)


def test_fifty_swaps_under_traffic_never_mix(root):
    save(root / "2", 2)
    done = threading.Event()

    def read(live):
        while not done.wait(0.0005):
            model, snapshot = live.current()
            assert {*np.concatenate([*model.lookup({"a": [0, 1], "b": [2, 3]}).values()]).flat} == {snapshot}

    with opened(root) as live, ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read, live) for _ in range(2)]
        try:
            assert [live.refresh(1 + swap % 2).revision for swap in range(50)] == list(range(1, 51))
        finally:
            done.set()
        assert [reader.result() for reader in readers] == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's mappings")
def test_thirty_refreshes_give_their_memory_back(tmp_path):
    for number in (1, 2):
        save(tmp_path / str(number), number, rows=50_000, dim=250, names="a")
    process = psutil.Process()
    with opened(tmp_path) as live:
        memory, descriptors = process.memory_info().rss, process.num_fds()
        for swap in range(30):
            live.refresh(1 + swap % 2)
            with pytest.raises(cpu_tbe.BadId):
                live.update(fill([-1], 0, "a", dim=250))
        wait_until(lambda: process.memory_info().rss < memory + 25e6)
        assert process.num_fds() <= descriptors
