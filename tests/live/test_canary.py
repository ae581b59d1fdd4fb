"""A second snapshot beside the served one: loading it, promoting it and dropping it."""

import shutil
import weakref
from unittest import mock

import pytest

import cpu_tbe
from cpu_tbe.live import errors, history, loading, rewriting
from tests.backends.sharding.models import split
from tests.live import test_keys
from tests.live.faults import wait_until
from tests.live.models import ROWS, column, fill, opened, save
from tests.live.test_refresh import send


def canary_rows(live):
    """The first rows' values, and their revision."""
    model = live.canary().model
    result = model.run(model.encode({"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}), (), True)
    assert (result.embeddings["a"] == result.embeddings["b"]).all()
    return result.embeddings["a"][:, 0].tolist(), result.revision


@pytest.mark.parametrize("store", ["memory", "ssd", "shards"])
def test_promotion_replays_what_was_acknowledged_meanwhile(root, tmp_path, store):
    settings = {"storage": {"a": cpu_tbe.SSD(cache_sets=1)}} if store == "ssd" else {}
    with opened(root, **settings) as live:
        send(live, 0)
        whole = save(tmp_path / "whole", 2, producers={"p": 0})
        split(whole, root / "2", "row", shards=2) if store == "shards" else whole.rename(root / "2")
        done = live.load_canary()
        assert (done.snapshot, done.revision, done.canary, done.changed, done.pinned) == (1, 1, 2, True, True)
        assert not live.load_canary(2).changed
        send(live, 1, 2)
        send(live, 3, producer="unnamed")
        assert (canary_rows(live), column(live)[:4]) == (([2] * 4, 0), [100, 101, 102, 103])

        canary, replaced = live.canary().model, weakref.ref(live.current().model)
        done = live.promote()
        assert (done.snapshot, done.revision, done.replayed_updates, done.superseded_updates) == (2, 5, 2, 2)
        assert live.current().model is live.canary().model is canary
        assert (canary_rows(live), done.pinned, live.status().canary) == (([2, 101, 102, 2], 5), False, None)
        wait_until(lambda: replaced() is None)
        send(live, 3)
        assert not live.promote(discard_updates=True).changed
        assert live.drop_canary().changed and live.canary() is None
    with opened(root, **settings) as live:
        assert (live.status().revision, column(live)[:4]) == (6, [2, 101, 102, 103])


def test_each_step_of_a_promotion_is_a_revision_of_its_own(root, monkeypatch):
    seen, replay = [], rewriting.replay

    def watched(*arguments, **options):
        for record in replay(*arguments, **options):
            seen.append(canary_rows(live))
            yield record

    monkeypatch.setattr(rewriting, "replay", watched)
    with opened(root) as live:
        send(live, 0, 1, 2)
        save(root / "2", 2, producers={"p": 0})
        live.load_canary()
        live.promote()
        assert seen[-3:] == [([2] * 4, 0), ([2, 101, 2, 2], 1), ([2, 101, 102, 2], 2)]
        assert canary_rows(live) == ([2, 101, 102, 2], 4)


def test_keys_are_placed_in_the_canary_at_promotion(tmp_path):
    root = test_keys.save(tmp_path / "m/1", [10, 11], [1, 1], capacity=4).parent
    with opened(root) as live:
        test_keys.save(root / "2", [11, 12], [2, 2], producers={"p": 0}, capacity=4)
        live.load_canary()
        live.update({"t": {"keys": [13], "rows": test_keys.rows_of([7])}}, producer="p", sequence=1)
        live.update({"t": {"delete": [11]}}, producer="p", sequence=2)
        live.promote()
        assert test_keys.values_of(live, [12, 13]) == [2, 7] and test_keys.table_of(live).key_map.count == 2


def test_neither_the_watcher_nor_a_restart_promotes_a_canary(root):
    with opened(root) as live:
        save(root / "2", 2)
        live.load_canary()
        send(live, 0)
    with opened(root) as live:
        assert (live.status().snapshot, live.canary(), column(live)[0]) == (1, None, 100)
        with pytest.raises(errors.NoCanary):
            live.promote()
        live.load_canary()
        model = weakref.ref(live.canary().model)
        assert live.drop_canary().pinned and not live.drop_canary().changed
        wait_until(lambda: model() is None)
        live.refresher.take_watched(live.root.newest())
        assert live.status().snapshot == 1


def test_a_refresh_takes_the_canary_if_it_is_that_snapshot(root):
    with opened(root) as live:
        for number in (2, 3):
            save(root / str(number), number)
        live.load_canary(2)
        model = live.canary().model
        assert (live.refresh().snapshot, live.canary().model) == (3, model)
        assert (live.refresh(2).pinned, live.current().model) == (True, model)
        live.load_canary(1)
        assert (column(live), canary_rows(live)) == ([2] * ROWS, ([1] * 4, 0))

        shutil.rmtree(root / "1")
        with pytest.raises(errors.UnknownSnapshot):
            live.promote()
        save(root / "1", 9)
        with pytest.raises(cpu_tbe.SnapshotError, match="replaced on disk"):
            live.promote()
        live.refresh(1)
        assert (column(live), canary_rows(live)[0]) == ([9] * ROWS, [9] * 4)


def test_a_refused_canary_changes_nothing(root, monkeypatch):
    with opened(root) as live:
        with pytest.raises(errors.CanaryRefused, match="already being served"):
            live.load_canary()
        damaged = save(root / "2", 2) / "weights.safetensors"
        damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
        with pytest.raises(cpu_tbe.SnapshotError, match="checksum"):
            live.load_canary()
        assert (live.canary(), live.status().pinned, live.status().failed_refreshes) == (None, False, 1)
        for number in (3, 4):
            save(root / str(number), number)
        live.load_canary(3)
        for write in (live.load_canary, live.promote, live.drop_canary):
            with pytest.raises(errors.RevisionMismatch):
                write(if_revision=7)
        monkeypatch.setattr(loading, "available_bytes", lambda: 1 << 20)
        with pytest.raises(errors.NotEnoughMemory):
            live.load_canary(4)
        assert live.promote().snapshot == 3  # which needs no more memory


def test_a_server_with_shards_on_ray_refuses_a_canary(root):
    with opened(root) as live:
        save(root / "2", 2)
        live.refresher._loader.options = loading.StoreOptions(ray_address="unused")
        with pytest.raises(errors.CanaryRefused, match="--ray-shards"):
            live.load_canary()


def test_an_update_that_does_not_fit_leaves_the_canary_as_it_was(root):
    with opened(root) as live:
        save(root / "2", 2, rows=4, producers={"p": 0})
        live.load_canary()
        model = live.canary().model
        send(live, 1, 5)
        with pytest.raises(errors.ReplayConflict):
            live.promote()
        assert (canary_rows(live), column(live)[5]) == (([2] * 4, 0), 105)
        live.promote(discard_updates=True)
        assert (live.current().model, column(live)) == (model, [2] * 4)


def test_a_canary_whose_promotion_was_not_recorded_is_loaded_again(root):
    with opened(root) as live:
        save(root / "2", 2, producers={"p": 0})
        live.load_canary()
        send(live, 1)
        publish = history.LogFile.publish

        def all_but_the_checkpoint(file):
            if "checkpoint" in file.path.name:
                raise OSError(28, "No space left on device")
            return publish(file)

        with mock.patch.object(history.LogFile, "publish", all_but_the_checkpoint), pytest.raises(errors.StorageFailed):
            live.promote()
        assert (live.status().snapshot, live.status().canary.digest) == (1, None)
        live.rollback(0)
        live.update(fill([2], 7), producer="p", sequence=2)
        live.promote()
        assert column(live)[:4] == [2, 2, 7, 2]
