"""Replicas on a real Valkey or Redis."""

import contextlib
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import redis
from safetensors.numpy import save_file

import cpu_tbe
from cpu_tbe import TBE, Client, Model, Table
from cpu_tbe.bench.replicas import broker
from cpu_tbe.bench.serve_load import free_port
from cpu_tbe.server.live import LiveSettings, open_live
from cpu_tbe.server.live.positions import stream_fields
from cpu_tbe.store.delta import encode_delta
from tests.serving import serving
from tests.test_bench import bench

if not (shutil.which("valkey-server") or shutil.which("redis-server")):
    pytest.skip("neither valkey-server nor redis-server is installed", allow_module_level=True)

KEY = "cpu-tbe:{m}"


def save(path, value=0, position=None):
    tables = [Table.from_float(name, np.full((50, 4), value), "fp32") for name in "ab"]
    Model.from_tbe(TBE(tables)).save(path, producers={} if position is None else {"stream": position})


def change(row, value):
    return dict.fromkeys("ab", ([row], np.full((1, 4), value)))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture
def url(tmp_path):
    save(tmp_path / "m/1")
    with broker(tmp_path, free_port()) as address:
        yield address


def publish(url, *rows, **options):
    """Entry n sets row n to n."""
    with Client("http://127.0.0.1", "m", stream=url) as client:
        return [client.update(change(row, row), **options) for row in rows][-1]


def replica(tmp_path, url, **options):
    return contextlib.closing(open_live(LiveSettings("m", tmp_path / "m", follow=url, **options)))


def reaches(live, position, problem=None):
    def there():
        stream = live.status().stream
        return stream.position == position and (problem in (stream.problem or "") if problem else not stream.stale)

    eventually(there)
    model = live.current().model
    eventually(lambda: stream_fields(model, model.revision) == {"position": position, "stale": bool(problem)})


def column(live, rows=6):
    return live.current().model.lookup({"a": list(range(rows))})["a"][:, 0].tolist()


def test_a_replica_resumes_and_survives_the_brokers_restart(tmp_path):
    save(tmp_path / "m/1")
    port = free_port()
    with broker(tmp_path, port) as url:
        publish(url, 1, 2)
        with replica(tmp_path, url) as live:
            reaches(live, 2)
        publish(url, 3)
    with replica(tmp_path, url.replace("redis://", "valkey://")) as live:
        reaches(live, 2, "refused")
        assert column(live) == [0, 1, 2, 0, 0, 0]
        for position in (4, 5):
            with broker(tmp_path, port):
                publish(url, position)
                reaches(live, position)
        assert (column(live), live.status().revision) == ([0, 1, 2, 3, 4, 5], 5)
        with pytest.raises(cpu_tbe.Error, match=r"stream cpu-tbe:\{m\} at 127\.0\.0\.1") as refused:
            publish(url.replace("//", "//user:secret@"), 6)
        assert "secret" not in str(refused.value)


@pytest.mark.parametrize("fault", ["cannot be applied", "was trimmed", "cannot read the delta"])
def test_it_halts_before_a_bad_or_missing_entry_until_a_snapshot_covers_it(tmp_path, url, fault):
    publish(url, 1, 50 if fault == "cannot be applied" else 2, 3, 4)
    with redis.Redis.from_url(url, protocol=2) as raw:
        if fault == "was trimmed":
            raw.xdel(KEY, "0-2")
        elif fault == "cannot read the delta":
            entries = raw.xrange(KEY)
            raw.delete(KEY)
            for name, fields in entries:
                raw.xadd(KEY, fields | ({b"delta": b"nonsense"} if name == b"0-2" else {}), name)
    with replica(tmp_path, url) as live:
        reaches(live, 1, fault)
        assert (column(live), live.status().stream.lag) == ([0, 1, 0, 0, 0, 0], 3)
        save(tmp_path / "m/2", 9, position=2)
        live.refresh()
        reaches(live, 4)
        assert column(live) == [9, 9, 9, 3, 4, 9]


def test_a_stream_trimmed_to_nothing_is_a_gap(tmp_path, url):
    publish(url, 1)
    with redis.Redis.from_url(url) as raw:
        raw.xtrim(KEY, 0, approximate=False)
    with replica(tmp_path, url) as live:
        reaches(live, 0, "entry 1 was trimmed")


@pytest.mark.parametrize("regrown", [0, 2, 3])
def test_a_broker_that_lost_entries_is_noticed(tmp_path, url, regrown):
    publish(url, 1, 2)
    with replica(tmp_path, url) as live:
        reaches(live, 2)
    with redis.Redis.from_url(url) as raw:
        raw.flushall()
    for _ in range(regrown):
        publish(url, 5)
    with replica(tmp_path, url) as live:
        reaches(live, 2, "the broker lost data")
        assert column(live) == [0, 1, 2, 0, 0, 0]
        live.refresh(discard_updates=True)
        reaches(live, regrown)
        assert column(live) == [0, 0, 0, 0, 0, 5 if regrown else 0]


def test_weights_are_always_the_snapshot_plus_the_later_entries(tmp_path, url):
    publish(url, 1, 2, 3)
    with replica(tmp_path, url) as live:
        reaches(live, 3)
        save(tmp_path / "m/2", 7)
        with pytest.raises(cpu_tbe.Error, match="must record the last entry"):
            live.refresh()
        save(tmp_path / "m/3", 8, position=2)
        done = live.refresh()
        assert (done.replayed_updates, column(live)) == (1, [8, 8, 8, 3, 8, 8])
        reaches(live, 3)
        assert live.status().revision == done.revision
        save(tmp_path / "m/4", 9, position=1)
        with pytest.raises(cpu_tbe.Error, match="not all in this replica's log"):
            live.refresh()
        live.refresh(discard_updates=True)
        reaches(live, 3)
        assert column(live) == [9, 9, 2, 3, 9, 9]
        exported = json.loads((tmp_path / "m/.state" / live.export().path / "manifest.json").read_text())
        assert exported["producers"] == {"stream": 3}


def test_the_position_survives_compaction(tmp_path, url):
    publish(url, *[1, 2, 3] * 20)
    with replica(tmp_path, url, log_bytes=1 << 16) as live:
        reaches(live, 60)
        publish(url, 4)
        eventually(lambda: live.status().compactions)
    publish(url, 5)
    with replica(tmp_path, url, log_bytes=1 << 16) as live:
        reaches(live, 62)
        assert column(live) == [0, 1, 2, 3, 4, 5]


def test_direct_updates_cannot_be_mixed_in(tmp_path, url):
    with contextlib.closing(open_live(LiveSettings("m", tmp_path / "m"))) as live:
        live.update(change(1, 1))
    with pytest.raises(cpu_tbe.Error, match="came from no stream"):
        replica(tmp_path, url)


def test_publishing_again_and_refusals(url):
    options = {"producer": "trainer", "sequence": 2**62 + 1}
    assert [publish(url, 1, **options) for _ in range(2)] == [{"position": 1, "duplicate": d} for d in (False, True)]
    for row, sequence in ((2, 2**62 + 1), (1, 2**62)):
        with pytest.raises(cpu_tbe.Error, match=f"must exceed {2**62 + 1}"):
            publish(url, row, producer="trainer", sequence=sequence)
    with Client("http://127.0.0.1", "m", stream=url) as client:
        for update, more in ((change(1, np.nan), {}), (change(-1, 1), {}), (change(1, 1), {"if_revision": 0})):
            with pytest.raises(cpu_tbe.InvalidInput):
                client.update(update, **more)
    assert publish(url, 2, producer="trainer", sequence=2**62 + 2)["position"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
def test_from_the_command_line_to_every_worker(tmp_path, url):
    def command(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "cpu_tbe", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    (tmp_path / "delta").write_bytes(encode_delta(change(1, 1)))
    save_file(dict.fromkeys("ab", np.full((50, 4), 7, np.float32)), tmp_path / "new.safetensors")
    with serving(tmp_path / "m", "--follow", url, "--workers", 2) as server, Client(server.url, "m") as client:
        assert command("push", "delta", "--model", "m", "--stream", url).stdout == "published as entry 1\n"
        eventually(lambda: client.status()["stream"] == {"position": 1, "lag": 0, "stale": False, "problem": None})
        assert (
            command("convert", "new.safetensors", "m/2", "--format", "fp32", "--includes", "stream=0").returncode == 0
        )
        client.refresh()
        for _ in range(8):
            with Client(server.url, "m") as fresh:
                for answer in (fresh.lookup({"a": [0, 1]}), fresh.lookup(ids={"a": [0, 1]})):
                    assert (answer.position, answer.stale, answer.embeddings["a"][:, 0].tolist()) == (1, False, [7, 1])
        for write in (lambda: client.update(change(1, 2)), lambda: client.rollback(0)):
            with pytest.raises(cpu_tbe.Error, match="follows a stream") as refused:
                write()
            assert (refused.value.status, refused.value.code) == (409, "replica")
        assert 'cpu_tbe_stream_position{model="m"} 1.0' in server.http.get("/metrics").text


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_three_replicas_end_byte_identical_after_a_kill():
    report = json.loads(
        bench("replicas", "--rows", "500", "--rate", "400", "--batch", "20", "--seconds", "1", "--json")
    )
    assert [row["updates"] for row in report["rows"]] == [20, 20]
