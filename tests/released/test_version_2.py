"""Stored keys, head weights and item vectors, which came with version 2."""

import json
import shutil

import numpy as np
import pytest

import cpu_tbe
from tests.live.models import opened
from tests.released.broker import PROGRAM, broker, restore_stream, wait_until
from tests.released.pins import SAMPLES

STORED = SAMPLES.with_name("version_2")


def towers(live, text, number):
    found = live.current().model.predict_all({"a": [text], "b": [number]}, outputs=["query", "item"])
    return [*found["query"][0, :2], *found["item"][0, :2]]


def test_a_state_folder_and_a_delta(tmp_path):
    with opened(shutil.copytree(STORED / "online", tmp_path / "m")) as live:
        assert towers(live, "key 7", 10 << 40) == [7, 1, 10, 10]
        live.update((STORED / "online.safetensors").read_bytes())
        assert towers(live, "key 11", 8 << 40) == [11, 1, 8, 11]
        for gone in ("key 6", "key 9"):  # evicted, and deleted
            with pytest.raises(cpu_tbe.InvalidInput, match=gone):
                towers(live, gone, 8 << 40)


def test_item_vectors_are_still_fresh():
    model = cpu_tbe.Model.load(STORED / "indexed")
    assert not model.describe().vectors["films"].stale
    assert sorted(model.search("films", {"user": [3]}, output="query", k=3).ids[0]) == [1000, 1001, 1002]
    model.update({"genres": ([0], np.ones((1, 4)))}, allow_stale=True)
    assert model.describe().vectors["films"].stale


@pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")
def test_a_stream_entry(tmp_path):
    root = shutil.copytree(STORED / "online/1", tmp_path / "m/1").parent
    with broker() as (url, connection):
        restore_stream(connection, "m", json.loads((STORED / "online_stream.json").read_text()))
        with opened(root, follow=url) as live:
            wait_until(lambda: live.status().stream.position == 1)
            assert towers(live, "key 11", -1) == [11, 0, 0, 11]


def test_a_recipe():
    model = cpu_tbe.Model.load(STORED / "recipe")
    before = model.predict({"t": [0, 5]})
    model.update(head={"bn.running_var": [8]})
    np.testing.assert_allclose(model.predict({"t": [0, 5]}), before / 2, rtol=1e-5)
