"""Item vectors in a live model: their staleness through its history, and their items through a refresh."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.embedding.change import Change
from cpu_tbe.live.diffing import write_diff
from cpu_tbe.live.errors import ReplayConflict
from cpu_tbe.live.stream import Stream
from cpu_tbe.snapshot.delta import encode_delta
from tests.batch import two_towers
from tests.batch.two_towers import FILMS
from tests.live.faults import wait_until
from tests.live.models import opened
from tests.released.broker import PROGRAM, broker
from tests.serving import serving

GENRE, ROW = {"genres": ([0], np.ones((1, 4)))}, np.ones((1, 6))
EDIT = {"films": {"keys": [5], "rows": ROW, "delete": [1000]}}
EDITED = FILMS | {"film": [5, *FILMS["film"][1:]]}


def index(target, films=FILMS, trained=False, producers=None):
    towers = two_towers.model()
    towers.update(GENRE if trained else {})
    with tempfile.TemporaryDirectory() as scratch:
        made = two_towers.indexed(Path(scratch), Path(scratch, "indexed"), films, towers)
        cpu_tbe.Model.load(made).save(target, producers=producers)
    return target


@pytest.fixture
def root(tmp_path):
    return index(tmp_path / "m" / "1").parent


def is_stale(live):
    return live.current().model.describe().vectors["films"].stale


def items(live):
    return set(live.current().model.search("films", vectors=ROW, k=100).ids[0]) - {-1}


def compact(live):
    revision = live.status().revision
    while live.status().oldest_revision < revision:
        live.update({"users": (np.arange(1000) % 2, np.ones((1000, 4)))})
        live.compact()


@pytest.mark.parametrize("change", [Change.of(GENRE), Change.of({}, {"item.0.bias": np.ones(6)})])
def test_staleness_is_asked_for_and_follows_roll_backs_and_restarts(root, change):
    with opened(root) as live:
        with pytest.raises(cpu_tbe.StaleVectors):
            live.update(change)
        assert live.update(Change.of(change, allow_stale=True)).revision == 1
        live.rollback(0)
        assert not is_stale(live)
    with opened(root, log_bytes=65536) as live:
        assert not is_stale(live)
        live.rollback(1)
        assert is_stale(live)
        live.update(Change.of({"genres": ([0], two_towers.GENRES[:1])}, two_towers.HEAD, allow_stale=True))
        compact(live)
    with opened(root) as live:
        assert is_stale(live)
        index(root / "2")
        live.refresh()
        assert not is_stale(live)
        live.refresh(1)
        assert is_stale(live)
    with opened(root) as live:
        assert is_stale(live)


def test_a_delta_that_brings_its_vectors_is_taken(root, tmp_path):
    trained = index(tmp_path / "trained", trained=True)
    write_diff(root / "1", trained, tmp_path / "any", any_base=True)
    write_diff(root / "1", trained, tmp_path / "exact")
    with opened(root) as live:
        with pytest.raises(cpu_tbe.StaleVectors):
            live.update((tmp_path / "any").read_bytes())
        live.update((tmp_path / "exact").read_bytes())
        assert not is_stale(live)
    with opened(root) as live:
        assert not is_stale(live)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_refresh_neither_drops_an_added_item_nor_brings_back_a_deleted_one(root, compacted):
    with opened(root, log_bytes=65536) as live:
        live.update({"films": {"keys": [6, 1001], "rows": np.ones((2, 6))}})
        live.update({"films": {"delete": [6]}})
        live.update(EDIT)
        if compacted:
            compact(live)
        index(root / "2")
        with pytest.raises(ReplayConflict, match=r"drop 1 .* such as 5, and bring back 1 .* such as 1000"):
            live.refresh()
        live.load_canary()
        with pytest.raises(ReplayConflict, match="replace_items"):
            live.promote()
        assert items(live) == set(EDITED["film"])
        live.promote(replace_items=True)
        assert items(live) == set(FILMS["film"])
        live.refresh(1)
        index(root / "3", EDITED, trained=True)
        assert live.refresh().snapshot == 3 and items(live) == set(EDITED["film"])


def test_nor_does_a_start_that_watches(root):
    with opened(root) as live:
        live.update(EDIT)
    index(root / "2")
    with opened(root, watch_seconds=1000) as live:
        assert live.status().snapshot == 1 and "such as 5" in live.status().refresh_error
        shutil.rmtree(root / "1")
        with pytest.raises(ReplayConflict, match="put that snapshot back"):
            live.refresh()


def test_edits_that_were_rolled_back_do_not_hold_up_a_refresh(root):
    with opened(root) as live:
        live.update(EDIT)
        live.rollback(0)
        index(root / "2")
        assert live.refresh().snapshot == 2


@pytest.mark.parametrize("trained", [False, True])
def test_replayed_items_are_kept_and_are_stale_under_another_tower(root, trained):
    with opened(root) as live:
        live.update(EDIT, producer="shop", sequence=1)
        index(root / "2", trained=trained, producers={"shop": 0})
        assert live.refresh().replayed_updates == 1
        assert items(live) == set(EDITED["film"]) and is_stale(live) == trained
    with opened(root) as live:
        assert is_stale(live) == trained


@pytest.mark.skipif(not PROGRAM, reason="neither valkey-server nor redis-server is installed")
def test_a_stream_takes_only_what_is_allowed_and_no_replica_halts(root, tmp_path):
    def is_stale_at(position):
        wait_until(lambda: client.status()["stream"]["position"] == position)
        return client.status()["vectors"]["films"]["stale"]

    (delta := tmp_path / "delta").write_bytes(encode_delta(GENRE))
    with (
        broker() as (url, _),
        serving(root, "--follow", url, "--threads", 1) as server,
        cpu_tbe.Client(server.url, "m", stream=url) as client,
        contextlib.closing(Stream(url, "m", 5)) as stream,
    ):
        with pytest.raises(cpu_tbe.StaleVectors):
            client.push(delta)
        assert server.http.post("/v1/models/m:check?allow_stale=true", content=delta.read_bytes()).status_code == 200
        client.push(delta, allow_stale=True)
        assert is_stale_at(1)
        client.add_items("films", FILMS["film"], {"genre": FILMS["genre"], "year": FILMS["year"]})
        assert not is_stale_at(2)
        stream.publish(encode_delta({"genres": ([1], np.ones((1, 4)))}), None, None)  # as an earlier release would
        assert is_stale_at(3)
