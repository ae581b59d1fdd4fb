"""What earlier releases stored opens whole, with the answers that it gave then."""

import contextlib
import json
import shutil
import sys

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.writer import open_live
from tests.released.pins import SAMPLES

VERSIONS = sorted(int(path.name.removeprefix("version_")) for path in SAMPLES.parent.glob("version_*"))
ROWS = 16


@pytest.fixture(params=[path.parent.name for path in sorted(SAMPLES.parent.glob("version_*/live"))])
def stored(request, tmp_path):
    """A copy of the samples of a version that has a state folder and a delta."""
    return shutil.copytree(SAMPLES.with_name(request.param), tmp_path / "stored")


def opened(root):
    return contextlib.closing(open_live(LiveSettings("m", root, threads=1)))


def fill(ids, value):
    return dict.fromkeys("ab", (ids, np.full((len(ids), 3), value, np.float32)))


def column(live, table="a"):
    found = live.current().model.lookup({table: list(range(ROWS))})[table]
    assert (found == found[:, :1]).all()
    return found[:, 0].tolist()


def test_every_format_version_has_samples():
    """A new version fails here until `write.py` has made its own."""
    modules = [module for name, module in sys.modules.items() if name.startswith("cpu_tbe.")]
    newest = max(int(vars(module).get("FORMAT_VERSION", 0)) for module in modules)
    assert list(range(1, newest + 1)) == VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_snapshots(version):
    stored = SAMPLES.with_name(f"version_{version}")
    answers = [answer for path in stored.glob("*answers.json") for answer in json.loads(path.read_text())]
    assert answers
    for answer in answers:
        for name in answer["snapshots"]:
            model = cpu_tbe.Model.load(stored / name)
            if "scores" in answer:
                np.testing.assert_allclose(model.predict(answer["raw"]), answer["scores"], atol=1e-6, err_msg=name)
            elif "outputs" in answer:
                for output, found in model.predict_all(answer["raw"]).items():
                    assert found.dtype.kind == np.array(answer["outputs"][output]).dtype.kind
                    np.testing.assert_allclose(found, answer["outputs"][output], 0, 1e-6, err_msg=name)
            else:
                assert {f: values.tolist() for f, values in model.lookup(answer["raw"]).items()} == answer["embeddings"]


@pytest.mark.parametrize(("version", "name"), [(2, "imported"), (3, "typed")])
def test_an_imported_graph_keeps_its_version_when_it_is_saved_again(version, name, tmp_path):
    cpu_tbe.Model.load(SAMPLES.with_name(f"version_{version}") / name).save(tmp_path / "1")
    assert json.loads((tmp_path / "1/manifest.json").read_text())["format_version"] == version


def test_a_state_folder(stored):
    updated = [1, *range(101, 111), *[1] * (ROWS - 11)]
    with opened(stored / "live") as live:
        status = live.status()
        assert (status.snapshot, status.pinned, status.revision) == (1, True, 13)
        assert column(live, "a") == column(live, "b") == updated
        assert live.update(fill([2], 102), producer="trainer", sequence=2).duplicate
        with pytest.raises(cpu_tbe.Error) as refused:
            live.update(fill([2], 0), producer="trainer", sequence=10)
        assert refused.value.code == "sequence_conflict"
        live.rollback(12)
    with opened(stored / "live") as live:
        assert (live.status().revision, column(live)) == (14, [-1, *updated[1:]])


def test_a_delta(stored):
    with opened(stored / "live/1") as live:
        live.update((stored / "delta.safetensors").read_bytes())
        assert column(live) == [1, 2] * (ROWS // 2)
        assert live.status().digest == json.loads((stored / "live/2/manifest.json").read_text())["digest"]
