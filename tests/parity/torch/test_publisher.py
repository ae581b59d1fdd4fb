"""`cpu_tbe.torch.Publisher` against a real server, whose scores must equal PyTorch's after each publish."""

import contextlib
import copy
import shutil
import time

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import cpu_tbe
from cpu_tbe.bench.replicas import broker
from cpu_tbe.bench.serve_load import free_port
from cpu_tbe.client import ServerError, Unreachable
from cpu_tbe.torch import Publisher, RolledBack, convert
from tests.parity.torch import managed
from tests.parity.torch.test_convert import assert_close
from tests.parity.torch.test_convert_torchrec import jagged
from tests.quant.commands import run
from tests.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore")
USERS, FILMS, BODY_LIMIT = 30, 12, 20_000
NAMES = [f"tt{number}" for number in range(20)]
CONFIG = {
    "features": {"film": {"table": "films", "ids": "key", "unknown": 0}},
    "tables": {"films": {"keys": ["<unknown>", *NAMES[:3]], "capacity": 16}},
}


class Ranker(nn.Module):
    """With a tied table, two tables that one id reads, a BatchNorm, and a layer that the score does not need."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.films, self.film_bias = nn.Embedding(USERS, 8), nn.Embedding(FILMS, 8), nn.Embedding(FILMS, 1)
        self.friends = self.users
        self.mlp = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.aux = nn.Linear(8, 1)

    def forward(self, user, friend, film):
        joined = torch.cat([self.users(user), self.friends(friend), self.films(film)], 1)
        return (self.mlp(joined) + self.film_bias(film)).squeeze(1)


class Trainer:
    def __init__(self, client):
        self.module, self.client, self.rows = Ranker(), client, {name: row for row, name in enumerate(NAMES[:3], 1)}
        self.optimizer = torch.optim.AdamW(self.module.parameters(), 0.02, weight_decay=0.1)
        self.restart()

    def restart(self, **options):
        self.publisher = Publisher(self.module, self.client, keys={"films": self.rows}, **options)

    def step(self):
        self.optimizer.zero_grad()
        self.module.train()(*torch.randint(FILMS, (3, 4))).square().mean().backward()
        self.optimizer.step()

    def publish(self):
        published = self.publisher.publish()
        deadline = time.monotonic() + 60
        while published.position and self.client.status()["stream"]["position"] < published.position:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        user, films = torch.arange(USERS), (NAMES * 2)[:USERS]
        served = self.client.predict({"user": user.numpy(), "friend": user.flip(0).numpy(), "film": films})
        rows = torch.tensor([self.rows.get(film, 0) for film in films])
        assert_close(served.predictions, self.module.eval()(user, user.flip(0), rows))
        assert published.revision in (None, served.revision)
        return published


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "1"
    convert(Ranker(), path, tuple(torch.randint(FILMS, (3, 4))), format="fp32", config=CONFIG)
    return path


@pytest.fixture(scope="module")
def server(snapshot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(snapshot, folder / "m/1")
    module = managed.train(managed.Ranker(), managed.IDS[:9])
    convert(module, folder / "mch/1", (jagged(managed.columns_of(managed.IDS[:4])),), format="fp32")
    torch.save(nn.DataParallel(module).state_dict(), folder / "model.pt")
    (folder / "model.toml").write_text(managed.config_for())
    run("convert", folder / "model.pt", folder / "saved/1", "--format", "fp32", "--config", folder / "model.toml")
    torch.save(without_fallback().state_dict(), folder / "model.pt")
    (folder / "model.toml").write_text(managed.config_for(feature_settings=', unknown = "skip"'))
    run("convert", folder / "model.pt", folder / "mpzch/1", "--format", "fp32", "--config", folder / "model.toml")
    large = cpu_tbe.Table.from_float("items", Large().items.weight.detach(), "int4", method="search")
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE([large])).save(folder / "large/1")
    convert(Tied(), folder / "tied/1", (torch.arange(3),))
    torch.onnx.export(Tied(), (torch.arange(3),), folder / "tied.onnx", dynamo=False)
    run("convert", folder / "tied.onnx", folder / "file/1")
    convert(Towers(), folder / "towers", (torch.arange(3),) * 2, format="fp32")
    (folder / "items.csv").write_text("item\n" + "\n".join("0123456789"))
    naming = "--output", "item_vector", "--key", "item", "--table", "vectors", "--format", "fp32"
    run("index", folder / "towers", folder / "items.csv", folder / "indexed/1", *naming)
    models = [folder / name for name in ("m", "mch", "saved", "mpzch", "large", "tied", "file", "indexed")]
    with serving(*models, "--max-delta-bytes", BODY_LIMIT, "--workers", 2) as server:
        server.folder = folder
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def trainer(server):
    """Each test's trainer starts afresh, beside a server that holds whatever the last one left."""
    with cpu_tbe.Client(server.url, "m", retries=0) as client:
        (trainer := Trainer(client)).publish()
        yield trainer


def test_every_step_is_one_revision_with_only_what_changed(trainer):
    first = trainer.publish()
    assert (first.rows, first.head_weights) == (0, 0)
    for step in range(1, 4):
        trainer.step()
        published = trainer.publish()
        assert published.revision == first.revision + step
        assert published.rows == USERS + 2 * 4  # weight decay moves rows that no batch read
    with torch.no_grad():
        trainer.module.users.weight[7, 0] += 1
        trainer.module.mlp[1].running_mean += 1
    published = trainer.publish()
    assert (published.rows, published.head_weights) == (1, 1)


def test_keys_come_move_and_go(trainer):
    trainer.rows |= {"tt3": 4, "tt4": 11}
    assert trainer.publish().rows == 2 * 2
    trainer.rows |= {"tt0": 2, "tt1": 1, "tt5": trainer.rows.pop("tt2")}
    assert (published := trainer.publish()).rows == 2 * 3 and published.deleted_keys == 2
    by_row = [None] * FILMS
    for key, row in trainer.rows.items():
        by_row[row] = key
    assert Publisher(trainer.module, trainer.client, keys={"film_bias": lambda: by_row}).publish().rows == 0


def test_a_trainer_that_restarts_from_an_older_checkpoint(trainer):
    checkpoint = copy.deepcopy(trainer.module.state_dict())
    trainer.rows["tt9"] = 9
    trainer.step()
    trainer.publish()
    trainer.module.load_state_dict(checkpoint)
    del trainer.rows["tt9"]
    trainer.restart()
    assert trainer.publish().deleted_keys == 2


def test_a_server_that_is_changed_under_it(trainer, server, snapshot):
    client, before = trainer.client, trainer.publish().revision
    trainer.rows["tt9"] = 9
    trainer.step()
    trainer.publish()
    revision = client.rollback(before)["revision"]
    for _ in range(2):  # a trainer that restarts is held too
        with pytest.raises(RolledBack, match=f"revision {revision}.*resume"):
            trainer.publisher.publish()
        trainer.restart()
    assert client.status()["revision"] == revision
    trainer.publisher.resume()
    assert trainer.publish().rows > USERS
    client.update({"users": ([3], np.ones((1, 8)))})
    assert trainer.publish().rows == 1
    shutil.copytree(snapshot, server.folder / "m/2")
    client.refresh()
    assert trainer.publish().rows > USERS


def test_a_lost_reply_and_a_write_that_comes_between(trainer, monkeypatch):
    request, faults = httpx.Client.request, []

    def faulty(self, method, url, **options):
        fault = faults.pop() if faults and url.endswith(":update") else None
        if fault == "overtaken":
            trainer.client.update({"users": ([29], np.ones((1, 8)))})
        reply = request(self, method, url, **options)
        if fault == "lost":
            raise httpx.ReadError("the reply was lost")
        return reply

    monkeypatch.setattr(httpx.Client, "request", faulty)
    for fault in ("lost", "overtaken"):
        faults.append(fault)
        trainer.module.users.weight.data[0] += 1
        trainer.publish()
        assert not faults


def test_wrappers_are_seen_through(trainer, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(trainer.module), backend="eager")
        trainer.publisher = Publisher(wrapped, trainer.client, keys={"films": trainer.rows})
        trainer.step()
        assert trainer.publish().rows > USERS
    finally:
        torch.distributed.destroy_process_group()


def set_value(key, value):
    return lambda trainer: trainer.module.state_dict()[key].view(-1)[-1:].fill_(value)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (set_value("users.weight", torch.nan), "'users': row 29 holds nan"),
        (set_value("mlp.1.running_var", torch.inf), "'mlp.1.running_var' holds inf"),
        (set_value("aux.bias", 3), "'aux.bias' has changed"),
        (lambda t: t.module.register_buffer("new", torch.ones(1), persistent=False), "'new' has changed"),
        (lambda t: setattr(t.module, "friends", nn.Embedding(USERS, 8)), "untied|'friends.weight' has changed"),
        (lambda t: setattr(t.module.users.weight, "data", torch.ones(31, 8)), "takes 30 rows"),
        (lambda t: t.module.mlp.pop(3), "no tensor for the server's head weight"),
        (lambda t: t.rows.update(tt7=0), "cannot have row 0"),
        (lambda t: t.rows.update(tt7=FILMS), "row 12 is outside"),
        (lambda t: t.rows.update({" tt0": 5}), "'tt0' is given twice"),
        (lambda t: t.rows.update(dict.fromkeys(NAMES, 5)), "holds 16 keys at most"),
        (lambda t: setattr(t, "rows", pd.Series(t.rows)) or t.restart(), "could be read either way"),
        (lambda t: setattr(t, "publisher", Publisher(t.module, t.client)), "say which key each row has"),
    ],
)
def test_what_cannot_be_published_is_refused_and_changes_nothing(trainer, harm, message):
    revision = trainer.client.status()["revision"]
    trainer.step()
    harm(trainer)
    for _ in range(2):
        with pytest.raises(cpu_tbe.Error, match=message):
            trainer.publisher.publish()
    assert trainer.client.status()["revision"] == revision


def test_an_ignored_tensor_may_change(trainer):
    trainer.restart(ignore=["aux"])
    trainer.module.aux.bias.data += 1
    trainer.step()
    trainer.publish()


@pytest.mark.parametrize("name", ["mch", "saved"])
def test_managed_collisions_publish_by_raw_id(server, name):
    module, ids, columns = managed.Ranker(), managed.IDS, managed.columns_of(managed.IDS)
    with cpu_tbe.Client(server.url, name) as client:
        publisher, deleted = Publisher(module, client), []
        for batch in (ids[:15], ids[10:30], ids[40:60], ids[:20]):
            managed.train(module, batch)
            deleted.append(publisher.publish().deleted_keys)
            assert_close(client.predict(columns).predictions, module(jagged(columns)))
        assert all(deleted[1:])


def without_fallback():
    return managed.Ranker(lambda: managed.mpzch(max_probe=4, disable_fallback=True)).eval()


def test_mpzch_publishes_by_raw_id(server):
    module, columns = without_fallback(), managed.columns_of(managed.IDS, single=True)
    with cpu_tbe.Client(server.url, "mpzch") as client:
        publisher, deleted = Publisher(module, client), []
        for ids in (managed.IDS[:12], managed.IDS[6:20][::-1]):
            for each in module.maps.values():
                each._hash_zch_identities.data.fill_(-1)
                managed.claim(each, ids.tolist())
            deleted.append(publisher.publish().deleted_keys)
            assert_close(client.predict(columns).predictions, module(jagged(columns)))
        assert deleted[1] > deleted[0] == 0


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(5, 8), nn.Embedding(10, 8)
        self.user_tower, self.item_tower = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, user, item):
        return {"query": self.user_tower(self.users(user)), "item_vector": self.item_tower(self.items(item))}


def test_item_vectors_are_left_alone_and_go_stale_only_if_allowed(server):
    with cpu_tbe.Client(server.url, "indexed") as client:
        publisher = Publisher(module := Towers(), client)
        for weight in (module.users.weight, module.user_tower.weight):
            weight.data.neg_()[1] += 1
        publisher.publish()
        towers = module(torch.tensor([1]), torch.arange(10))
        best = (towers["query"] @ towers["item_vector"].T).topk(3)
        found = client.search("vectors", [{"user": 1}], output="query", k=3)
        assert found.ids.tolist() == best.indices.tolist()
        assert not client.status()["vectors"]["vectors"]["stale"]
        module.item_tower.bias.data += 1
        with pytest.raises(cpu_tbe.StaleVectors, match="allow_stale"):
            publisher.publish()
        assert client.status()["revision"] == found.revision
        Publisher(module, client, allow_stale=True).publish()
        assert client.status()["vectors"]["vectors"]["stale"]
        client.add_items("vectors", range(10), {"item": list(range(10))})
        towers = module(torch.tensor([1]), torch.arange(10))
        found = client.search("vectors", [{"user": 1}], output="query", k=3)
        assert_close(found.scores, (towers["query"] @ towers["item_vector"].T).topk(3).values)
        assert not client.status()["vectors"]["vectors"]["stale"]


def test_keys_of_uint64(tmp_path):
    keys, module = np.array([2**64 - 1, 7, 2**63], np.uint64), nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 1))
    (tmp_path / "keys.txt").write_text("\n".join(map(str, keys)))
    config = {"features": {"input": {"ids": "key"}}, "tables": {"0": {"keys": str(tmp_path / "keys.txt")}}}
    convert(module, tmp_path / "m", (torch.arange(3),), format="fp32", config=config)
    with serving(tmp_path / "m") as server, cpu_tbe.Client(server.url, "m") as client:
        keys[2] += 1
        module[0].weight.data[0] += 1
        published = Publisher(module, client, keys={"0": keys}).publish()
        assert (published.rows, published.deleted_keys) == (2, 1)
        assert_close(client.predict({"input": keys}).predictions, module(torch.arange(3))[:, 0])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(10, 8)

    def forward(self, item):
        return self.items(item) @ self.items.weight.T


def test_an_update_reaches_a_tied_output_layer(server):
    with cpu_tbe.Client(server.url, "tied") as client:
        publisher = Publisher(module := Tied(), client)
        module.items.weight.data[2] += 1
        assert publisher.publish().rows == 1
        expected = module(torch.tensor([1, 2])).detach()
        np.testing.assert_allclose(client.predict({"item": [1, 2]}).predictions, expected, atol=0.1)  # int8


def test_a_snapshot_that_an_update_could_make_wrong_is_refused(server):
    with cpu_tbe.Client(server.url, "file") as client:
        publisher = Publisher(module := Tied(), client)
        module.items.weight.data[2] += 1
        with pytest.raises(cpu_tbe.InvalidInput, match="came from ONNX"):
            publisher.publish()


class Large(nn.Module):
    """Several pages of digests."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(70_000, 8)


def test_quantized_rows_are_sent_only_if_their_bytes_change_and_never_in_pieces(server, tmp_path):
    module = Large()
    with cpu_tbe.Client(server.url, "large") as client:
        publisher, weight = Publisher(module, client), module.items.weight.data
        assert publisher.publish().rows == 0
        weight[[5, 69_999]] *= 2
        weight[6] *= 1 + 2e-7
        assert publisher.publish().rows == 2
        found = client.lookup({"items": [5, 69_999]}).embeddings["items"]
        expected = cpu_tbe.Table.from_float("items", weight[[5, 69_999]], "int4", method="search").to_float()
        np.testing.assert_allclose(found, expected, atol=1e-6)
        weight *= 2
        with pytest.raises(ServerError, match=r"must be one update.*--max-delta-bytes"):
            publisher.publish()
        assert client.status()["revision"] == 1


def test_a_snapshot_with_another_id_rule_is_refused(server):
    module, table = Large(), cpu_tbe.Table.from_float("items", np.zeros((70_000, 8)))
    with cpu_tbe.Client(server.url, "large") as client:
        (publisher := Publisher(module, client)).publish()
        torch.save({"items": torch.from_numpy(table.to_float())}, checkpoint := server.folder / "large.pt")
        (config := server.folder / "large.toml").write_text('[features]\nitems = { table = "items", ids = "hash" }')
        run("convert", checkpoint, server.folder / "large/2", "--config", config)
        client.refresh()
        with pytest.raises(cpu_tbe.InvalidInput, match="another rule"):
            publisher.publish()


@pytest.mark.slow
def test_a_server_that_is_killed_and_then_loses_its_state(snapshot, tmp_path):
    with serving(snapshot, "--state-dir", tmp_path / "state", "--name", "m") as server:
        trainer = Trainer(cpu_tbe.Client(server.url, "m", retries=0))
        for keeps_state in (True, False):
            trainer.step()
            trainer.publish()
            server.kill()
            trainer.module.users.weight.data[0] += 1
            with pytest.raises(Unreachable):
                trainer.publisher.publish()
            if not keeps_state:
                shutil.rmtree(tmp_path / "state")
            server.start()
            assert (trainer.publish().rows == 1) == keeps_state


@pytest.mark.slow
def test_a_stream(snapshot, tmp_path):
    if not (shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("neither valkey-server nor redis-server is installed")
    shutil.copytree(snapshot, tmp_path / "m/1")
    with contextlib.ExitStack() as cleanup:
        url = cleanup.enter_context(broker(tmp_path, free_port()))
        server = cleanup.enter_context(serving(tmp_path / "m", "--follow", url))
        trainer = Trainer(cleanup.enter_context(cpu_tbe.Client(server.url, "m", stream=url, retries=0)))
        trainer.rows["tt9"] = 9
        trainer.step()
        assert trainer.publish().position == trainer.publish().position == 1
        server.kill()
        trainer.step()
        with pytest.raises(Unreachable):
            trainer.publisher.publish()
        server.start()
        with cpu_tbe.Client(server.url, "m", stream=url, broker_replicas=1, timeout=1) as unsure:
            publisher = Publisher(trainer.module, unsure, keys={"films": trainer.rows})
            with pytest.raises(cpu_tbe.Error, match="entry 2 was added"):
                publisher.publish()
            with pytest.raises(cpu_tbe.Error, match="entry 3 was added"):  # it knows the last one for its own
                publisher.publish()
        with pytest.raises(RolledBack, match="entry 2 "):
            trainer.publisher.publish()
        trainer.publisher.resume()
        trainer.client.update({"users": ([3], np.ones((1, 8)))})
        with pytest.raises(RolledBack, match="entry 4 "):
            trainer.publisher.publish()
        trainer.publisher.resume()
        assert trainer.publish().rows == 1
        trainer = Trainer(trainer.client)
        assert trainer.publish().deleted_keys == 2
