"""What earlier releases stored opens whole, with the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.model import manifest
from cpu_tbe.server.live import errors
from cpu_tbe.store import delta, update_log
from tests.live.models import ROWS, column, fill, opened

VERSIONS = range(1, max(module.FORMAT_VERSION for module in (manifest, delta, update_log)) + 1)


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    """A copy of one version's samples. A new version fails here until `write.py` has made its own."""
    return shutil.copytree(Path(__file__).with_name(f"version_{request.param}"), tmp_path / "stored")


def test_snapshots(stored):
    for answer in json.loads((stored / "answers.json").read_text()):
        for name in answer["snapshots"]:
            model = cpu_tbe.Model.load(stored / name)
            if "scores" in answer:
                np.testing.assert_allclose(model.predict(answer["raw"]), answer["scores"], atol=1e-6, err_msg=name)
            else:
                assert {f: values.tolist() for f, values in model.lookup(answer["raw"]).items()} == answer["embeddings"]


def test_a_state_folder(stored):
    updated = [1, *range(101, 111), *[1] * (ROWS - 11)]
    with opened(stored / "live") as live:
        status = live.status()
        assert (status.snapshot, status.pinned, status.revision) == (1, True, 13)
        assert column(live, "a") == column(live, "b") == updated
        assert live.update(fill([2], 102), producer="trainer", sequence=2).duplicate
        with pytest.raises(errors.SequenceConflict):
            live.update(fill([2], 0), producer="trainer", sequence=10)
        live.rollback(12)
    with opened(stored / "live") as live:
        assert (live.status().revision, column(live)) == (14, [-1, *updated[1:]])


def test_a_delta(stored):
    with opened(stored / "live/1") as live:
        live.update((stored / "delta.safetensors").read_bytes())
        assert column(live) == [1, 2] * (ROWS // 2)
        assert live.status().digest == manifest.read_manifest(stored / "live/2").digest
