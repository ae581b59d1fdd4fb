"""What a refresh supersedes is kept, and comes back with its snapshot. A roll-back is remembered for publishers."""

import errno
import os
from unittest import mock

import pytest

from cpu_tbe.live import errors
from tests.live.faults import wait_until
from tests.live.models import ROWS, SMALL_LOG, column, fill, opened, save
from tests.live.test_refresh import send


@pytest.mark.parametrize("links", [True, False])
def test_updates_come_back_with_their_snapshot_across_restarts(root, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "no links")))
    with opened(root, log_bytes=SMALL_LOG) as live:
        send(live, *range(12))
        wait_until(lambda: live.status().compactions)
        live.rollback(11)
        save(root / "2", 2)
        live.refresh()
        live.update(fill([0], 7))
    first = [*range(100, 111), *[1] * (ROWS - 11)]
    with opened(root) as live:
        done = live.refresh(1)
        assert (done.revision, done.restored_updates, done.superseded_updates, column(live)) == (16, 11, 1, first)
    with opened(root) as live:
        assert (live.status().revision, column(live)) == (16, first)
        send(live, 15)
        live.rollback(16)
        assert column(live) == first
        assert (live.refresh().restored_updates, column(live)[:2]) == (1, [7, 2])
        save(root / "3", 3, producers={"p": 0})
        live.refresh(1)
        with pytest.raises(errors.ReplayConflict, match="no longer in the log"):
            live.refresh()


def test_going_forward_again_replays_only_what_came_since(root):
    with opened(root) as live:
        send(live, 1, 2)
        live.rollback(1)
        save(root / "2", 2, producers={"p": 0})
        live.refresh()
        live.update(fill([1], 50), producer="p", sequence=3)
        live.refresh(1)
        assert column(live)[:5] == [1, 101, 1, 1, 1]
        send(live, 4)
        done = live.refresh()
        assert (done.restored_updates, done.replayed_updates, column(live)[:5]) == (2, 1, [2, 50, 2, 2, 104])
        live.refresh(1)
        save(root / "3", 3, producers={"p": 0})
        live.refresh()
        assert column(live)[:5] == [3, 101, 3, 3, 104]


def test_the_last_two_histories_are_kept_until_they_are_discarded(root):
    with opened(root) as live:
        for number in (2, 3, 4, 5):
            if number < 5:  # a snapshot without updates takes no place
                live.update(fill([0], 10 * (number - 1)))
            save(root / str(number), number)
            live.refresh()
        assert len(list((root / ".state").glob("checkpoint*"))) == 3
        assert [(live.refresh(number).restored_updates, column(live)[0]) for number in (3, 2, 1)] == [
            (1, 30),
            (1, 20),
            (0, 1),
        ]
        live.refresh(2, discard_updates=True)
        assert (column(live)[0], live.refresh(3).restored_updates) == (2, 0)
        assert len(list((root / ".state").glob("[cl]*-*"))) == 1


def test_a_canary_gets_its_updates_back_when_it_is_promoted(root):
    with opened(root) as live:
        send(live, 0)
        save(root / "2", 2)
        live.refresh()
        live.load_canary(1)
        assert (live.promote().restored_updates, column(live)[:2]) == (1, [100, 1])
        assert live.canary() == live.current()


def test_damaged_updates_stop_only_the_refresh_that_needs_them(root):
    with opened(root) as live:
        send(live, 0)
        save(root / "2", 2)
        live.refresh()
    (root / ".state/checkpoint-000000000000").unlink()
    with opened(root) as live:
        with pytest.raises(errors.ReplayConflict, match=r"is missing.*discard_updates"):
            live.refresh(1)
        assert (live.refresh(1, discard_updates=True).snapshot, column(live)[0]) == (1, 1)


@pytest.mark.parametrize("way", ["rollback", "older snapshot", "discard"])
def test_a_rollback_is_remembered_until_publishers_may_resume(root, way):
    save(root / "2", 2)
    with opened(root, log_bytes=SMALL_LOG) as live:
        send(live, 0)
        assert live.status().rolled_back is None
        if way == "rollback":
            live.rollback(0)
        else:
            live.refresh(1 if way == "older snapshot" else 2, discard_updates=way == "discard")
        send(live, *range(1, 14))
        wait_until(lambda: live.status().oldest_revision > 2)
    with opened(root) as live:
        save(root / "3", 3)
        live.refresh()
        assert live.status().rolled_back == 2
        assert [live.resume().changed for _ in range(2)] == [True, False]
    with opened(root) as live:
        assert live.status().rolled_back is None
        assert live.rollback(16).revision == live.status().rolled_back
