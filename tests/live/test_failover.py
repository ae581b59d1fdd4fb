"""Publishing to and following a real Cluster, and a primary that real Sentinels watch, through failovers."""

import contextlib
import subprocess

import pytest
import redis

import cpu_tbe
from cpu_tbe.bench.serve_load import HOST, free_port
from tests.live import test_replicas
from tests.live.test_replicas import KEY, change, client_of, column, publish, reaches, replica, save
from tests.released.broker import PROGRAM

checker = test_replicas.checker

pytestmark = pytest.mark.slow
NODE = 'save ""', "repl-diskless-sync-delay 0", "repl-ping-replica-period 1"


def eventually(probe):
    """A node drops its clients when it changes role, and is loading while it syncs. Both mean "not yet"."""

    def holds():
        with contextlib.suppress(redis.ConnectionError, ConnectionError):
            return probe()

    return test_replicas.eventually(holds)


class Node:
    def __init__(self, folder, *lines, password=None, flags=()):
        self.port = free_port()
        self.address, folder = f"{HOST}:{self.port}", folder / str(self.port)
        folder.mkdir()
        lines = [f"bind {HOST}", f"port {self.port}", f"dir {folder}", *lines]
        (folder / "conf").write_text("\n".join(lines + [f"requirepass {password}"] * bool(password)))
        self.process = subprocess.Popen([PROGRAM, folder / "conf", *flags], stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(f"redis://{self.address}", password=password, protocol=2)
        self.send = self.client.execute_command

    def answers(self):
        assert self.process.poll() is None
        return self.client.ping()

    def is_linked(self):
        return self.client.info("replication").get("master_link_status") == "up"

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    def start(*lines, **options):
        node = Node(tmp_path, *lines, **options)
        stack.callback(node.kill)
        eventually(node.answers)
        return node

    save(tmp_path / "m/1")
    with contextlib.ExitStack() as stack:
        yield start


def start_cluster(start):
    """The primary that has the stream's slot, its replica, and two other primaries."""
    options = *NODE, "cluster-enabled yes", "cluster-node-timeout 2000", "cluster-allow-replica-migration no"
    buses = [free_port() for _ in range(4)]
    nodes = owner, spare, *others = [start(*options, f"cluster-port {bus}") for bus in buses]
    slot = owner.send("CLUSTER", "KEYSLOT", KEY)
    for node, slots in zip([owner, *others], [(slot - 1, slot), (0, slot - 2), (slot + 1, 16383)], strict=True):
        node.send("CLUSTER", "ADDSLOTSRANGE", *slots)
    for node in nodes:
        node.id = node.send("CLUSTER", "MYID")
        node.send("CLUSTER", "MEET", HOST, owner.port, buses[0])
    eventually(lambda: all(b"cluster_state:ok" in node.send("CLUSTER", "INFO") for node in nodes))
    spare.send("CLUSTER", "REPLICATE", owner.id)
    eventually(lambda: spare.is_linked() and all(b"slave" in node.send("CLUSTER", "NODES") for node in nodes))
    return slot, *nodes


def test_a_cluster_through_a_failover_and_a_moved_slot(tmp_path, start):
    slot, owner, spare, other, last = start_cluster(start)
    assert publish(f"redis://{other.address}", 1)["position"] == 1
    assert publish(f"valkey://{HOST}:{free_port()},{spare.address}", 2)["position"] == 2
    url = f"redis://{owner.address}"  # the only node that they are told of is the one that will die
    with replica(tmp_path, url) as live, client_of(url) as client:
        assert client.update(change(3, 3))["position"] == 3
        reaches(live, 3)
        eventually(lambda: spare.client.info("replication")["master_repl_offset"] >= offset_of(owner))
        owner.kill()
        assert client.update(change(4, 4))["position"] == 4
        reaches(live, 4)

        other.send("CLUSTER", "SETSLOT", slot, "IMPORTING", spare.id)
        spare.send("CLUSTER", "SETSLOT", slot, "MIGRATING", other.id)
        spare.send("MIGRATE", HOST, other.port, "", 0, 5000, "KEYS", KEY, f"{KEY}:state")
        with client_of(f"redis://{last.address}", timeout=1) as hasty:
            with pytest.raises(cpu_tbe.Error) as refused:
                hasty.update(change(5, 50))
            assert refused.value.code == "stream_unavailable" and "may or may not" not in str(refused.value)
        for node in (other, spare, last):
            node.send("CLUSTER", "SETSLOT", slot, "NODE", other.id)
        assert client.update(change(5, 5))["position"] == 5
        reaches(live, 5)
        assert column(live) == [0, 1, 2, 3, 4, 5]


def offset_of(node):
    return node.client.info("replication")["master_repl_offset"]


def test_sentinels_through_a_planned_failover_and_a_crash(tmp_path, start):
    first = start(*NODE, "masterauth secret", password="secret")
    spares = [start(*NODE, "masterauth secret", f"replicaof {HOST} {first.port}", password="secret") for _ in "ab"]
    eventually(lambda: all(spare.is_linked() for spare in spares))
    watching = f"monitor ctr {HOST} {first.port} 1", "auth-pass ctr secret", "down-after-milliseconds ctr 2000"
    lines = [f"sentinel {line}" for line in (*watching, "failover-timeout ctr 5000")]
    sentinel = start(*lines, password="hidden", flags=["--sentinel"])
    eventually(lambda: [spare["flags"] for spare in sentinel.client.sentinel_slaves("ctr")] == ["slave"] * 2)
    url = f"redis+sentinel://:secret@{HOST}:{free_port()},{sentinel.address}/ctr/2?sentinel_password=hidden"

    def primary():
        port = sentinel.client.sentinel_master("ctr")["port"]
        return next(node for node in (first, *spares) if node.port == port)

    with replica(tmp_path, url) as live, client_of(url, broker_replicas=1) as client:
        client.update(change(1, 1))
        reaches(live, 1)
        assert list(first.client.info("keyspace")) == ["db2"]
        eventually(lambda: min(map(offset_of, spares)) >= offset_of(first))
        sentinel.send("SENTINEL", "FAILOVER", "ctr")
        eventually(lambda: primary() is not first)  # which lives on, and for some seconds still takes writes
        assert client.update(change(2, 2))["position"] == 2
        reaches(live, 2)
        eventually(lambda: all(node is primary() or node.is_linked() for node in (first, *spares)))
        eventually(lambda: len({offset_of(node) for node in (first, *spares)}) == 1)
        primary().kill()
        assert client.update(change(3, 3))["position"] == 3
        reaches(live, 3)
        assert column(live, 4) == [0, 1, 2, 3]
        sentinel.kill()
        reaches(live, 3, "no Sentinel names a working primary for 'ctr'")
        assert not {"secret", "hidden"} & set(live.status().stream.problem.replace("=", " ").replace(":", " ").split())


@pytest.mark.parametrize("url", ["redis+sentinel://host", "redis+other://host/x", "redis://:secret@a:1,b:x", "host:1"])
def test_a_url_that_cannot_work_is_refused_without_being_shown(url):
    with pytest.raises(cpu_tbe.InvalidInput, match="must look like") as refused:
        client_of(url)
    assert "secret" not in str(refused.value)
