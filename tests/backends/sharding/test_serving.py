"""Real servers and jobs over sharded folders: in one process, in workers, and on a two-node Ray cluster."""

import json
import shutil
import threading
import time

import numpy as np
import psutil
import pytest

import cpu_tbe
from cpu_tbe import TBE, Model, Table
from cpu_tbe.backends.choose import StoreOptions
from cpu_tbe.backends.sharding.planner import plan_layout
from cpu_tbe.batch.on_ray import connected
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.model.reshard import reshard
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.snapshot.root import Root
from cpu_tbe.snapshot.shard_layout import ShardLayout
from tests.backends.sharding.models import packed
from tests.backends.sharding.test_layouts import command
from tests.serving import serving
from tests.system.ray_cluster import ray_cluster  # noqa: F401

TABLES = ("table", "row", "column")  # each is sharded as it is named
ROWS, DIM = 6, 4


def publish(root, number, value):
    tables = [Table.from_float(name, np.full((ROWS, DIM), value), "fp32") for name in TABLES]
    Model.from_tbe(TBE(tables)).save(whole := root.with_name(f"whole-{number}"))
    records = read_manifest(whole).tables
    layout = ShardLayout(shards=2, tables={by: plan_layout(records, 2, by).tables[by] for by in TABLES})
    reshard(whole, root / str(number), layout)
    return root / str(number)


def post(server, verb, **body):
    return server.http.post(f"/v1/models/m:{verb}", json=body)


def look(server, tables=TABLES):
    return post(server, "lookup", instances=[dict.fromkeys(tables, row) for row in range(ROWS)])


def value_of(reply):
    """The one value that all rows have, and the revision."""
    assert reply.status_code == 200, reply.text
    (value,) = np.unique(list(reply.json()["embeddings"].values()))
    return value, reply.json()["revision"]


def fill(server, value):
    rows = {"ids": list(range(ROWS)), "rows": [[value] * DIM] * ROWS}
    return post(server, "update", tables=dict.fromkeys(TABLES, rows)).raise_for_status().json()["revision"]


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def actors_on(node):
    def is_shard(worker):
        try:
            return "ShardActor" in str(worker.cmdline())
        except psutil.Error:
            return False

    return list(filter(is_shard, psutil.Process(node.all_processes["raylet"][0].process.pid).children()))


def actors_of(cluster):
    return [actor for node in cluster.list_all_nodes() for actor in actors_on(node)]


def live_a_life(server, root):
    """Updates under traffic, a roll-back, an export, a restart and a refresh."""
    assert value_of(look(server)) == (0, 0)
    writer = threading.Thread(target=lambda: [fill(server, value) for value in range(1, 41)])
    writer.start()
    while writer.is_alive():
        value, revision = value_of(look(server))
        assert value == revision
    for table in ("table", "row"):
        found = post(server, "search", table=table, vectors=[[1] * DIM], k=4, exclude=[[1]]).json()
        assert (found["ids"], found["scores"], found["revision"]) == ([[0, 2, 3, 4]], [[40 * DIM] * 4], 40)
    exported = post(server, "export").json()["path"]
    assert cpu_tbe.weights_spec(root / ".state" / exported) == cpu_tbe.weights_spec(root / "1")
    assert set(packed(Model.load(root / ".state" / exported)).values()) == {np.full((ROWS, DIM), 40, "f4").tobytes()}
    post(server, "rollback", revision=0).raise_for_status()
    assert value_of(look(server)) == (0, 41)
    fill(server, 7)
    server.kill()
    assert value_of(look(server.start())) == (7, 42)
    publish(root, 2, 9)
    post(server, "refresh").raise_for_status()
    assert value_of(look(server)) == (9, 43)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_sharded_folder_serves_like_any_model(tmp_path, workers):
    publish(root := tmp_path / "m", 1, 0)
    with serving(root, "--workers", workers) as server:
        live_a_life(server, root)


@pytest.mark.slow
def test_shards_on_ray_behind_two_workers(ray_cluster, tmp_path):  # noqa: F811
    publish(root := tmp_path / "m", 1, 0)
    with serving(root, "--workers", 2, "--ray-shards", ray_cluster.address) as server:
        live_a_life(server, root)
        eventually(lambda: len(actors_of(ray_cluster)) == 2)  # those of snapshot 1 have gone
        assert value_of(look(server)) == (9, 43)
    eventually(lambda: not actors_of(ray_cluster))


@pytest.mark.slow
def test_a_dead_shard_gives_503_and_returns_with_its_updates(ray_cluster, tmp_path):  # noqa: F811
    folder = publish(tmp_path / "m", 1, 0)
    with serving(tmp_path / "m", "--ray-shards", ray_cluster.address, "--log-bytes", 1 << 16) as server:
        assert [len(actors_on(node)) for node in ray_cluster.list_all_nodes()] == [1, 1]
        post(server, "update", tables={"row": {"ids": [0, 5], "rows": [[3] * DIM] * 2}}).raise_for_status()
        while not server.http.get("/v1/models/m").json()["oldest_revision"]:
            rows = {"ids": [1] * 500, "rows": [[4] * DIM] * 500}  # until the first is only in the log's checkpoint
            post(server, "update", tables={"column": rows}).raise_for_status()

        # Each opens only its own file, so shard 0 comes back while shard 1's is away.
        shutil.move(folder / "shard-1.safetensors", tmp_path / "away")
        for actor in actors_of(ray_cluster):
            actor.kill()
        refused = look(server)
        assert (refused.status_code, refused.json()["code"]) == (503, "shard_unavailable")
        change = {name: {"ids": [4], "rows": [[5] * DIM]} for name in TABLES}
        revision = post(server, "update", tables=change).json()["revision"]
        eventually(lambda: look(server, ["table"]).status_code == 200)
        eventually(lambda: "shard 1 cannot load" in look(server).text)
        health = [server.http.get(path) for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready")]
        assert [reply.status_code for reply in health] == [200, 503, 503] and "shard 1" in health[2].text

        shutil.move(tmp_path / "away", folder / "shard-1.safetensors")
        eventually(lambda: look(server).status_code == 200)
        assert server.http.get("/v2/health/ready").is_success
        reply = look(server).json()
        expected = {"table": [0, 0, 0, 0, 5, 0], "row": [3, 0, 0, 0, 5, 3], "column": [0, 4, 0, 0, 5, 0]}
        assert reply["embeddings"] == {name: [[value] * DIM for value in values] for name, values in expected.items()}
        assert reply["revision"] == revision

        damaged = publish(tmp_path / "m", 2, 9) / "shard-0.safetensors"
        damaged.write_bytes(damaged.read_bytes()[:-1] + b"\1")
        assert "shard-0.safetensors is damaged" in post(server, "refresh").json()["error"]
        assert look(server).json() == reply


@pytest.mark.slow
def test_score_gives_the_same_file(ray_cluster, folders, tmp_path):  # noqa: F811
    rows = [{"large_mean": [n, 899 - n, 7], "int4_sum": [n % 23]} for n in range(300)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def score(folder, output, *flags):
        features = "--feature", "large_mean", "--feature", "int4_sum"
        return command("score", folders[folder], tmp_path / "in.jsonl", tmp_path / output, *features, *flags)

    for done in score("whole", "a.csv"), score("column", "b.csv", "--ray-shards", ray_cluster.address):
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    assert "is not sharded" in score("whole", "c.csv", "--ray-shards", ray_cluster.address).stderr


@pytest.mark.slow
def test_a_job_waits_for_a_shard_to_restart(ray_cluster, tmp_path):  # noqa: F811
    with connected(ray_cluster.address, None):
        options = StoreOptions(ray_address=ray_cluster.address, await_restarts=True)
        model = PinnedModel(Root(publish(tmp_path / "m", 1, 2)).newest(), True, options).model
        for actor in actors_of(ray_cluster):
            actor.kill()
        assert model.lookup({"row": [[0, 5]]})["row"].tolist() == [[4] * DIM]


@pytest.mark.slow
def test_the_benchmark(ray_cluster):  # noqa: F811
    flags = "--by", "row", "--rows", 50, "--seconds", 0.01, "--ray-address", ray_cluster.address, "--json"
    done = command("bench", "shards", *flags)
    assert done.returncode == 0, done.stderr
    assert all(row["shard CPU us"] > 0 for row in json.loads(done.stdout)["rows"])
