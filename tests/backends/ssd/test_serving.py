"""The SSD tier behind the real commands."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from cpu_tbe import TBE, Client, Model, Table
from tests.bench.commands import quick
from tests.serving import serving

ROWS = 5000


def save(path, start):
    values = (start + np.arange(ROWS))[:, None] * np.ones(4)
    Model.from_tbe(TBE([Table.from_float(name, values, "fp32") for name in ("disk", "memory")])).save(path)


def served(server, row):
    """From new connections, so that every worker answers."""
    answers = set()
    for _ in range(12):
        with Client(server.url, "m") as client:
            answers |= {
                float(rows[0, 0]) for rows in client.lookup(ids={"disk": [row], "memory": [row]}).embeddings.values()
            }
    return answers


@pytest.mark.parametrize(
    "workers",
    [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="memfd")])],
)
def test_updates_restarts_rollback_export_and_refresh(tmp_path, workers):
    save(tmp_path / "m/1", 0)
    with serving(tmp_path / "m", "--ssd", "disk=8x4", "--workers", workers) as server:
        assert "table 'disk' on SSD: 8 sets, 4 ways" in server.log()
        assert served(server, 70) == {70}
        Client(server.url, "m").update(dict.fromkeys(("disk", "memory"), ([70], np.full((1, 4), -1))))
        assert served(server, 70) == {-1}
        server.kill()
        client = Client(server.start().url, "m")
        assert served(server, 70) == {-1}
        exported = Model.load(tmp_path / "m/.state" / client.export()["path"])
        assert exported.lookup({"disk": [70, 71]})["disk"][:, 0].tolist() == [-1, 71]
        client.rollback(0)
        assert served(server, 70) == {70}
        counters = [line for line in server.http.get("/metrics").text.splitlines() if 'table="disk"' in line]
        assert any("misses" in line and float(line.split()[-1]) > 0 for line in counters)

        save(tmp_path / "m/2", 1000)
        client.refresh()
        shutil.rmtree(tmp_path / "m/1")
        assert served(server, 70) == {1070}
        (tmp_path / "m/2/weights.safetensors").write_bytes(b"")
        failed = server.http.post("/v1/models/m:lookup", json={"instances": [{"disk": 4000}]})
        assert (failed.status_code, failed.json()["code"]) == (503, "storage_unavailable")
        assert client.lookup(ids={"memory": [1]}).embeddings["memory"][0, 0] == 1001


def test_scoring_a_file(dlrm, data, expected, tmp_path):
    command = ["score", dlrm["int8"], data / "dlrm/holdout.tsv", tmp_path / "out.csv", "--ssd", "t_cat_2=4x8"]
    subprocess.run([sys.executable, "-m", "cpu_tbe", *command], check=True)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.csv", skiprows=1), expected["int8"], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    report = quick("ssd", "--rows", "50000", "--dim", "16", "--calls", "4", "--folder", str(tmp_path), peer=True)
    assert "int8 1x50000x16" in report["title"]
    assert [row["measured"] > 0 for row in report["rows"]] == [True] * 4
    assert (report["rows"][-1]["baseline"] is not None) == bool(shutil.which("fio"))
