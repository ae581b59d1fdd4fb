"""Replicas on a real Valkey or Redis."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import redis
from safetensors.numpy import save_file

import cpu_tbe
from cpu_tbe import TBE, Client, Model, Table
from cpu_tbe.bench.replicas import broker
from cpu_tbe.bench.serve_load import free_port
from cpu_tbe.embedding.change import Change
from cpu_tbe.errors import TableFull
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.positions import stream_fields
from cpu_tbe.live.stream import Stream
from cpu_tbe.live.writer import open_live
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.delta import encode_delta
from tests.bench.commands import bench
from tests.live.models import save_words, values_of, with_towers
from tests.serving import serving

if not (shutil.which("valkey-server") or shutil.which("redis-server")):
    pytest.skip("neither valkey-server nor redis-server is installed", allow_module_level=True)

KEY = "cpu-tbe:{m}"
CHECKER = types.SimpleNamespace(url=None)


@pytest.fixture(scope="module", autouse=True)
def checker(tmp_path_factory):
    """A server for clients to check their entries with, since the replicas under test come and go."""
    save(path := tmp_path_factory.mktemp("checker") / "m")
    with serving(path, "--threads", 1) as server:
        CHECKER.url = server.url
        yield


def client_of(url, **options):
    return Client(CHECKER.url, "m", stream=url, **options)


def save(path, value=0, position=None):
    """A position without a token is stored as an earlier release could."""
    tables = [Table.from_float(name, np.full((50, 4), value), "fp32") for name in "ab"]
    Model.from_tbe(TBE(tables)).save(
        path, producers={} if position is None else {"stream": position if ":" in str(position) else f"{position}:"}
    )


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
    with client_of(url) as client:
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
    with contextlib.closing(Stream(url, "m", 5)) as stream:
        rows = 1, 50 if fault == "cannot be applied" else 2, 3, 4
        _, second, *_ = (str(stream.publish(encode_delta(change(row, row)), None, None)[0]) for row in rows)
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
        save(tmp_path / "m/2", 9, position=second)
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
    with contextlib.closing(Stream(url, "m", 5)) as stream:
        first = str(stream.read(0, 1, 0).entries[0].position)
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
        save(tmp_path / "m/4", 9, position=first)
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
    with client_of(url) as client:
        for update, more in ((change(1, np.nan), {}), (change(-1, 1), {}), (change(1, 1), {"if_revision": 0})):
            with pytest.raises(cpu_tbe.InvalidInput):
                client.update(update, **more)
    assert publish(url, 2, producer="trainer", sequence=2**62 + 2)["position"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="several workers need Linux")
@pytest.mark.slow
def test_from_the_command_line_to_every_worker(tmp_path, url):
    def command(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "cpu_tbe", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    (tmp_path / "delta").write_bytes(encode_delta(change(1, 1)))
    save_file(dict.fromkeys("ab", np.full((50, 4), 7, np.float32)), tmp_path / "new.safetensors")
    with serving(tmp_path / "m", "--follow", url, "--workers", 2) as server, Client(server.url, "m") as client:
        assert (
            command("push", "delta", "--model", "m", "--stream", url, "--url", server.url).stdout
            == "published as entry 1\n"
        )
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
@pytest.mark.slow
def test_three_replicas_end_byte_identical_after_a_kill():
    report = json.loads(
        bench("replicas", "--rows", "500", "--rate", "400", "--batch", "20", "--seconds", "1", "--json")
    )
    assert [row["updates"] for row in report["rows"]] == [20, 20]


@contextlib.contextmanager
def copy_of(url, folder):
    """A broker that replicates the one at `url`."""
    folder.mkdir()
    with redis.Redis.from_url(url) as primary:
        primary.config_set("repl-diskless-sync-delay", 0)
    with (
        broker(folder, free_port(), "--replicaof", *url.removeprefix("redis://").split(":")) as address,
        redis.Redis.from_url(address) as raw,
    ):
        eventually(lambda: raw.info("replication")["master_link_status"] == "up")
        yield address, raw


@pytest.mark.parametrize("recorded_by", ["export", "trainer", "resharding"])
def test_a_snapshot_notices_a_failover_that_lost_its_entries(tmp_path, url, recorded_by):
    with copy_of(url, tmp_path / "copy") as (standby, raw):
        with client_of(url, broker_replicas=1) as client:
            client.update(change(1, 1))
        raw.replicaof("NO", "ONE")
        with client_of(url) as client:
            for row in (2, 3):
                client.update(change(row, row))
        with replica(tmp_path, url) as live:
            reaches(live, 3)
            exported = tmp_path / "m/.state" / live.export().path
        if recorded_by == "export":
            shutil.copytree(exported, tmp_path / "new/m/1")
        elif recorded_by == "trainer":
            Model.load(exported).save(tmp_path / "new/m/1", producers={"stream": client.last_published})
        else:
            reshard(exported, tmp_path / "new/m/1", None)
        publish(standby, 4, 5, 5)
        with replica(tmp_path / "new", standby) as live:
            reaches(live, 3, "the broker lost data")
            assert column(live) == [0, 1, 2, 3, 0, 0]
        with replica(tmp_path / "new", url) as live:
            reaches(live, 3)


def test_a_refresh_to_another_streams_snapshot_is_refused(tmp_path, url):
    publish(url, 1, 2)
    with replica(tmp_path, url) as live:
        reaches(live, 2)
        save(tmp_path / "m/2", 7, position="1:0123456789abcdef")
        with pytest.raises(cpu_tbe.Error, match="another entry 1"):
            live.refresh()


def test_publishing_can_wait_for_the_brokers_replicas(tmp_path, url):
    with client_of(url, broker_replicas=1, timeout=1) as client:
        with pytest.raises(cpu_tbe.Error, match="entry 1 was added, but only 0 of the 1"):
            client.update(change(1, 1), producer="p", sequence=1)
        with copy_of(url, tmp_path / "copy") as (_, raw):

            def sent_again():
                with contextlib.suppress(cpu_tbe.Error):  # a new replica first acknowledges within a second
                    return client.update(change(1, 1), producer="p", sequence=1)

            assert eventually(sent_again) == {"position": 1, "duplicate": True}
            assert client.last_published == "1:" + raw.xrange(KEY)[0][1][b"token"].decode()


def test_a_broker_that_is_cut_off_from_its_primary_makes_replicas_stale(tmp_path, url):
    with copy_of(url, tmp_path / "copy") as (standby, raw), replica(tmp_path, standby) as live:
        publish(url, 1)
        reaches(live, 1)
        raw.replicaof("127.0.0.1", free_port())
        publish(url, 2)
        reaches(live, 1, "link to its primary is down")
        raw.replicaof(*url.removeprefix("redis://").split(":"))
        reaches(live, 2)


@pytest.mark.parametrize("pushed", [False, True])
def test_an_entry_is_not_applied_under_another_id_rule(tmp_path, url, pushed):
    save_words(tmp_path / "old/m/1", "AC")
    (tmp_path / "delta").write_bytes(encode_delta(update := {"t": ([1], [[99.0]])}))
    with serving(tmp_path / "old/m", "--follow", url) as server, Client(server.url, "m", stream=url) as client:
        client.push(tmp_path / "delta") if pushed else client.update(update)
        eventually(lambda: client.lookup({"word": ["C"]}).embeddings["word"][0, 0] == 99)
        server.kill()
        with pytest.raises(cpu_tbe.Error, match="nothing was published"):
            client.push(tmp_path / "delta") if pushed else client.update(update)
        assert client.stream_end().number == 1
    for words, problem, values in (("ABC", "another rule", [1, 2, 3]), ("ACB", None, [1, 99, 2])):
        save_words(tmp_path / words / "m/1", words, producers={"stream": 0})
        with replica(tmp_path / words, url) as live:
            reaches(live, 0 if problem else 1, problem)
            assert values_of(live, words) == values


def test_a_canary_on_a_replica_has_a_position_only_once_promoted(tmp_path, url):
    with replica(tmp_path, url) as live:
        save(tmp_path / "m/2", 9, position=1)
        live.load_canary()
        publish(url, 1, 2)
        reaches(live, 2)
        model = live.canary().model
        assert stream_fields(model, model.revision) == {}
        live.promote()
        assert stream_fields(model, 0) == {}  # a reply that was already on its way
        publish(url, 3)
        reaches(live, 3)
        assert column(live, 4) == [9, 9, 2, 3]


def test_no_entry_of_a_client_halts_a_replica(tmp_path, url):
    tables = [Table.from_float(name, np.zeros((4, 3)), "fp16") for name in "ab"]
    with_towers([*tables, Table.from_float("k", [[0]], "fp32", keys=[7], capacity=3)], 0).save(tmp_path / "m/2")
    row = np.ones((1, 3))
    bad = {
        "outside": {"a": ([4], row)},
        "unknown table": {"c": ([0], row)},
        "its dim is 3": {"a": ([0], np.ones((1, 4)))},
        "fp16 holds": {"a": ([0], row * 1e6)},
        "has no keys": {"a": {"keys": [1], "rows": row}},
        "is keyed": {"k": ([0], [[1]])},
        "both written and deleted": {"k": {"keys": [7], "rows": [[1]], "delete": [7]}},
        "has shape": Change.of({}, {"query.0.bias": [1]}),
        "applies to the weights": Change(Change.of({"a": ([0], row)}).tables, base="0" * 32),
    }
    with serving(tmp_path / "m", "--follow", url) as server, Client(server.url, "m", stream=url) as client:
        for message, update in bad.items():
            with pytest.raises(cpu_tbe.Error, match=message):
                client.update(update)
        assert client.stream_end().number == 0

        delta = Change(Change.of({"a": ([0], row)}).tables, base=client.status()["digest"])
        assert [client.update(delta, producer="p", sequence=1)["duplicate"] for _ in range(2)] == [False, True]
        with pytest.raises(cpu_tbe.Error, match="ends at entry 1"):
            client.update({"a": ([0], row)}, if_position=0)

        def insert(key):
            with contextlib.suppress(TableFull):
                return client.update({"k": {"keys": [key], "rows": [[key]]}})

        with ThreadPoolExecutor(6) as pool:  # each would fit alone
            assert sum(map(bool, pool.map(insert, range(6)))) == 2
        client.update({"k": {"delete": [7]}})
        assert insert(8)["position"] == 5
        eventually(lambda: client.status()["stream"] == {"position": 5, "lag": 0, "stale": False, "problem": None})


def test_a_snapshot_must_record_its_entrys_token(tmp_path):
    save(tmp_path / "stored", position=2)
    with pytest.raises(cpu_tbe.SnapshotError, match="needs its token"):
        Model.load(tmp_path / "stored").save(tmp_path / "new", producers={"stream": 2})
    reshard(tmp_path / "stored", tmp_path / "new", None)
    assert Model.load(tmp_path / "new").manifest.producers == {"stream": 2}


def test_going_back_needs_no_entry_that_was_trimmed(tmp_path, url):
    publish(url, 1, 2)
    with replica(tmp_path, url) as live, redis.Redis.from_url(url) as raw:
        reaches(live, 2)
        save(tmp_path / "m/2", 9, position=2)
        live.refresh()
        raw.xtrim(KEY, 0, approximate=False)
        publish(url, 3)
        reaches(live, 3)
        assert live.refresh(1).restored_updates == 2
        publish(url, 4)
        reaches(live, 4)
        assert column(live) == [0, 1, 2, 3, 4, 0]
        raw.xtrim(KEY, 0, approximate=False)
        live.refresh()
        reaches(live, 4)
        assert column(live) == [9, 9, 9, 3, 4, 9]


def as_an_earlier_release_published(url):
    with redis.Redis.from_url(url) as raw:
        raw.hdel(f"{KEY}:state", "checked_from")


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_stored_snapshot_without_a_token_follows_no_rebuilt_stream(tmp_path, url, rebuilt):
    save(tmp_path / "m/2", 9, position=2)
    publish(url, 1, 2)
    if not rebuilt:
        as_an_earlier_release_published(url)
    publish(url, 3)
    with replica(tmp_path, url) as live:
        reaches(live, *((2, "without its token") if rebuilt else (3,)))
        assert column(live, 4) == [9, 9, 9, 9 if rebuilt else 3]


def test_only_stored_entries_may_lack_an_id_rule(tmp_path, url):
    save_words(tmp_path / "m/2", "BA")
    with contextlib.closing(Stream(url, "m", 5)) as stream:
        stream.publish(encode_delta({"t": ([1], [[50.0]])}), None, None)
        as_an_earlier_release_published(url)
        stream.publish(encode_delta({"t": ([0], [[99.0]])}), None, None)
    with replica(tmp_path, url) as live:
        reaches(live, 1, "entry 2 names no id rule")
        assert values_of(live, "AB") == [50, 2]
