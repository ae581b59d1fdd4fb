"""Updates, retries, roll-back, export and the state folder, on a live model in this process."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.live import errors, producers, update_log
from cpu_tbe.live.state_folder import state_dirs
from cpu_tbe.snapshot.delta import encode_delta
from tests.live.faults import wait_until
from tests.live.models import DIM, ROWS, SMALL_LOG, column, files_in, fill, opened, save


def test_updates_survive_a_restart_and_leave_the_snapshot_alone(root):
    before = files_in(root / "1")
    with opened(root / "1") as live:
        assert live.update({"a": ([2, 2], [[7] * DIM, [8] * DIM]), "b": ([], [])}).revision == 1
    with opened(root / "1") as live:
        assert (live.status().revision, column(live)[:4]) == (1, [1, 1, 8, 1])
        assert live.status().state_dir == str(root / "1.state")
    assert files_in(root / "1") == before


def test_a_refused_update_changes_nothing(root):
    with opened(root) as live:
        for bad in (fill([ROWS], 2, "b"), fill([0], np.nan, "b"), fill([0], 2, "c"), fill([0], 2, "b", dim=4)):
            with pytest.raises(cpu_tbe.InvalidInput):
                live.update(fill([0], 2, "a") | bad, producer="p", sequence=1)
        for options in ({"producer": "p"}, {"sequence": 1}, {"producer": "", "sequence": 1}, {"if_revision": -1}):
            with pytest.raises(cpu_tbe.InvalidInput):
                live.update(fill([0], 2), **options)
        with pytest.raises(errors.RevisionMismatch):
            live.update(fill([0], 2), if_revision=1)
        assert (live.status().revision, column(live)) == (0, [1] * ROWS)
        assert live.update(fill([0], 2), producer="p", sequence=1, if_revision=0).revision == 1


def test_retries_through_compaction_refresh_and_restart(root):
    with opened(root, log_bytes=SMALL_LOG) as live:
        for sequence in range(0, 40, 2):
            live.update(fill([0], sequence), producer="p", sequence=sequence)
        wait_until(lambda: live.status().compactions)
    for snapshot, revision in ((1, 20), (2, 21)):
        with opened(root) as live:
            live.refresh()
            again = live.update(encode_delta(fill([0], 4, "ba")), producer="p", sequence=4, if_revision=2)
            assert (again.duplicate, again.snapshot, again.revision) == (True, snapshot, revision)
            for sequence in (3, 6, 38):
                with pytest.raises(errors.SequenceConflict, match="exceed 38"):
                    live.update(fill([0], 4), producer="p", sequence=sequence)
        save(root / str(snapshot + 1), dim=DIM + 1)  # which the retried rows no longer fit


def test_a_forgotten_sequence_is_a_conflict(root, monkeypatch):
    monkeypatch.setattr(producers, "REMEMBERED", 1)
    with opened(root) as live:
        for sequence in range(3):
            live.update(fill([0], 1), producer="p", sequence=sequence)
        assert live.update(fill([0], 1), producer="p", sequence=1).duplicate
        with pytest.raises(errors.SequenceConflict, match="not a remembered"):
            live.update(fill([0], 1), producer="p", sequence=0)


def test_waiting_updates_share_a_sync_and_are_judged_one_by_one(root, monkeypatch):
    with opened(root) as live, ThreadPoolExecutor(8) as pool:
        live.update(fill([0], 0))
        syncs, real, go = [], update_log._sync, threading.Event()
        monkeypatch.setattr(update_log, "_sync", lambda file: (syncs.append(file), go.wait(), real(file)))
        futures = [pool.submit(live.update, fill([1], 1))]
        wait_until(lambda: syncs)
        twice = {"producer": "p", "sequence": 1}
        for options in ({"if_revision": 2}, {"if_revision": 2}, {}, twice, twice):
            futures.append(pool.submit(live.update, fill([2], 2), **options))
            wait_until(lambda: len(live.commits.queue) == len(futures) - 1)
        assert live.status().revision == 1  # nothing is served before it is on disk
        go.set()
        assert isinstance(futures.pop(2).exception(), errors.RevisionMismatch)
        results = [(future.result().revision, future.result().duplicate) for future in futures]
        assert (results, len(syncs)) == ([(2, False), (3, False), (4, False), (5, False), (5, True)], 2)


@pytest.mark.parametrize("pruning", [None, "array", "hash"])
def test_random_histories_match_a_plain_list_of_states(tmp_path, pruning):
    rng = np.random.default_rng(5)
    stored = np.array([3, -1, 0, 0, 5, -1, 1, 2, 4, 5]) if pruning else np.arange(6)
    mapping = cpu_tbe.Pruning.from_array(stored, pruning) if pruning else None
    root = save(tmp_path / "m" / "1", np.arange(6) + 0.5, rows=6, pruning=mapping).parent
    states = [{"a": np.arange(6) + 0.5, "b": np.arange(6) + 0.5}]
    for _ in range(6):
        with opened(root, log_bytes=SMALL_LOG) as live:
            for _ in range(25):
                if rng.random() < 0.3:
                    target = int(rng.integers(max(0, len(states) - 4), len(states)))
                    done = live.rollback(target)
                    states.append(states[target])
                else:
                    table, ids, values = rng.choice(["a", "b"]), rng.integers(0, len(stored), 2), rng.integers(0, 99, 2)
                    done = live.update({str(table): (ids, np.repeat(values[:, None], DIM, 1))})
                    assert done.skipped_rows == (stored[ids] < 0).sum()
                    states.append({name: rows.copy() for name, rows in states[-1].items()})
                    for row, value in zip(stored[ids], values, strict=True):
                        if row >= 0:
                            states[-1][table][row] = value
                assert done.revision == len(states) - 1
                for name, rows in states[-1].items():
                    assert column(live, name) == np.where(stored < 0, 0, rows[stored]).tolist()
            wait_until(lambda: live.status().revision - live.status().oldest_revision <= 8)
    assert len(list((root / ".state").iterdir())) <= 11


def test_how_far_a_rollback_reaches(root):
    with opened(root) as live:
        live.update(fill([0], 5))
        save(root / "2", 2)
        live.refresh()
        live.update(fill([0], 6))
        assert live.status().oldest_revision == 2
        for target in (1, 4):
            with pytest.raises(errors.CannotRollBack, match=r"outside \[2, 3\]"):
                live.rollback(target)
        weights = root / "2" / "weights.safetensors"
        sound = weights.read_bytes()
        for harmed in (sound[:-1] + b"\xff", sound[:-70]):
            weights.write_bytes(harmed)
            with pytest.raises(errors.CannotRollBack, match="has changed"):
                live.rollback(2)
        weights.write_bytes(sound)
        done = live.rollback(2, if_revision=3)
        assert (done.revision, done.rows, done.undone_updates, column(live)) == (4, 2, 1, [2] * ROWS)


def test_an_export_is_a_snapshot_that_knows_its_producers(root):
    with opened(root) as live:
        live.update(fill([0], 5), producer="p", sequence=1)
        done = live.export()
        assert live.export() == done
        live.update(fill([1], 6), producer="p", sequence=2)
        shutil.copytree(root / ".state" / done.path, root / "2")
        assert cpu_tbe.Model.load(root / "2", verify=True).tbe.tables["b"].to_float()[:2, 0].tolist() == [5, 1]
        assert (live.refresh().replayed_updates, column(live)[:3]) == (1, [5, 6, 1])


def test_two_servers_cannot_share_a_state_folder(root):
    with opened(root), pytest.raises(errors.StateError, match="another server"):
        opened(root)


def test_state_is_never_inside_a_snapshot(root):
    with pytest.raises(errors.StateError, match="inside the snapshot"):
        opened(root, root / "1" / "state")
    assert not (root / "1" / "state").exists()


def test_with_nowhere_to_keep_state_reads_go_on(root, tmp_path, monkeypatch):
    def refuse(*_, **__):  # permissions do not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", refuse)
        with pytest.raises(errors.StateError, match="cannot be written"):
            opened(root, tmp_path / "chosen")
        serving = opened(root)
    with serving as live:
        for write in (lambda: live.update(fill([0], 2)), lambda: live.rollback(0), live.export):
            with pytest.raises(errors.ReadOnly, match="--state-dir"):
                write()
        save(root / "2", 2)
        assert (live.refresh().revision, column(live), live.status().writable) == (1, [2] * ROWS, False)


def test_a_deleted_state_folder_acknowledges_nothing(root):
    with opened(root) as old:
        old.update(fill([0], 2))
        shutil.rmtree(root / ".state")
        with opened(root) as new:
            with pytest.raises(errors.StorageFailed, match="deleted or moved"):
                old.update(fill([0], 3))
            assert new.update(fill([0], 4)).revision == 1


def test_nothing_builds_on_an_update_that_was_logged_but_not_served(root, monkeypatch):
    def no_descriptors(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with opened(root) as live:
        with monkeypatch.context() as patch, pytest.raises(errors.StorageFailed, match="restart"):
            patch.setattr(live.state.loaded.lock, "write", no_descriptors)
            live.update(fill([0], 2))
        with pytest.raises(errors.StorageFailed, match="restart"):
            live.update(fill([1], 3))
    with opened(root) as live:
        assert column(live)[:2] == [2, 1]


def test_converting_again_at_the_same_path(root, tmp_path):
    opened(root).thing.close()
    shutil.rmtree(root / "1")
    save(root / "1", 2)
    with opened(root) as live:  # there were no updates to lose
        assert column(live) == [2] * ROWS
        live.update(fill([0], 3))
    shutil.rmtree(root / "1")
    save(root / "1", 4)
    with pytest.raises(errors.StateError, match=r"different weights.*delete the state folder"):
        opened(root)
    with pytest.raises(errors.StateError, match="holds 1 update"):
        opened(save(tmp_path / "other" / "7").parent, root / ".state")
    shutil.rmtree(root)
    with opened(save(root / "1", 2).parent) as live:
        assert (live.status().revision, column(live)) == (0, [2] * ROWS)


def test_adding_or_removing_a_model_never_hides_state(root, tmp_path):
    assert state_dirs(tmp_path, ["x", "y"]) == {"x": tmp_path / "x", "y": tmp_path / "y"}
    opened(root, tmp_path / "x").thing.close()
    assert state_dirs(tmp_path, ["x"]) == {"x": tmp_path / "x"}
    with pytest.raises(errors.StateError, match="one model's state"):
        state_dirs(tmp_path / "x", ["x", "y"])
