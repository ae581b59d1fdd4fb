"""A recommender's writer in this process: what its state folder keeps, and how it follows its models."""

import contextlib
import threading

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.live import errors
from cpu_tbe.live.history import History
from cpu_tbe.live.interface import LiveSettings
from cpu_tbe.live.recommender import RecommenderSettings
from cpu_tbe.live.writer import open_live
from cpu_tbe.model.item_tower import ItemTower
from cpu_tbe.recommender.config import read_config
from cpu_tbe.recommender.messages import RecommendRequest
from cpu_tbe_server.supervisor.workers import open_recommenders
from tests.recommender import shop
from tests.recommender.shop import assert_same, recommended, wait_for

W, NEW, ITEMS = shop.weights(1), shop.weights(2), shop.items()


class Shop:
    def __init__(self, writers, live):
        self.towers, self.ranker, self.live = writers["towers"], writers["ranker"], live

    def best(self, k=400):
        return self.live.readers.recommend(RecommendRequest({"user": 7}, k))

    def update(self, items=None, delete=None, producer=None, sequence=None, if_revision=None):
        return self.live.update(ItemChange.of("sku", items, delete), producer, sequence, if_revision)

    def settle(self):
        wait_for(lambda: not self.best(1).stale_vectors)


@contextlib.contextmanager
def opened(path, **options):
    config, names = read_config(path), {"retrieve": "towers", "rank": "ranker"}
    with contextlib.ExitStack() as stack:
        settings = [LiveSettings(n, path.parent / n, threads=1, in_recommender=True, **options) for n in names.values()]
        writers = {each.name: stack.enter_context(contextlib.closing(open_live(each))) for each in settings}
        own = RecommenderSettings("shop", path, config, {part: names[part] for part in config.roots}, log_bytes=1 << 16)
        yield Shop(writers, open_recommenders([own], writers, {}, stack)["shop"])


@pytest.fixture
def path(tmp_path):
    return shop.write(tmp_path)


@pytest.fixture
def computed(monkeypatch):
    """How many items each run of a tower had."""
    sizes, real = [], ItemTower.compute
    monkeypatch.setattr(ItemTower, "compute", lambda self, batch: sizes.append(batch.size) or real(self, batch))
    return sizes


def test_a_restart_has_every_change_and_computes_nothing(path, computed):
    frame = ITEMS.set_index("sku", drop=False)
    with opened(path) as store:
        for step in range(40):  # enough to compact several times
            new = shop.items(1, seed=step, first=1000 + step).set_index("sku", drop=False)
            frame.loc[f"s{step}", ["genre", "price"]] = step % 30, step / 2
            frame = pd.concat([frame.drop(f"s{100 + step}"), new])
            items = [{"sku": f"s{step}", "genre": step % 30, "price": step / 2}, *new.to_dict("records")]
            assert store.update(items, [f"s{100 + step}"], "feed", step).revision == step + 1
            if step % 10 == 0:
                store.live._compact()
        assert store.live._history.oldest.revision > 20
        store.towers.update({"genres": (np.arange(30), NEW["genres"])})
        store.settle()
        store.towers.update({"users": ([1], NEW["users"][:1])})
    computed.clear()
    (path.parent / "items.parquet").unlink()
    with opened(path) as store:
        assert_same(found := store.best(), recommended(W | {"genres": NEW["genres"]}, frame, 7, 400, W))
        assert (found.revisions["catalogue"], found.stale_vectors, computed) == (40, 0, [])
        assert store.update(items, ["s139"], "feed", 39).duplicate
        with pytest.raises(errors.SequenceConflict):
            store.update(items, [], "feed", 39)
        with pytest.raises(errors.RevisionMismatch, match="the catalogue is at revision 40"):
            store.update(items, if_revision=3)


def test_vectors_that_were_behind_at_a_stop_catch_up_afterwards(path):
    with opened(path) as store:
        store.live._editor.close()
        store.towers.update({"genres": (np.arange(30), NEW["genres"])})
        assert store.best().stale_vectors == 300
    with opened(path) as store:
        store.settle()
        assert_same(store.best(10), recommended(W | {"genres": NEW["genres"]}, ITEMS, 7, 10))


def test_items_that_changed_while_there_was_no_retriever_get_their_vectors(path):
    with opened(path):
        path.write_text(shop.CONFIG.partition("[retrieve]")[0] + '[rank]\nmodel = "ranker"')
    with opened(path) as store:
        store.update(frame := shop.items(310, seed=8))
        path.write_text(shop.CONFIG)
    with opened(path) as store:
        assert_same(store.best(10), recommended(W, frame, 7, 10))
        assert not store.live.status().items_without_vectors


def test_items_outlive_refreshes_and_roll_backs(path, computed):
    shop.towers(NEW).save(path.parent / "later")
    with opened(path) as store:
        store.towers.update({"genres": (np.arange(30), NEW["genres"])})
        store.update(delete=["s0"])
        store.towers.rollback(0)
        store.settle()
        assert_same(store.best(10), recommended(W, ITEMS[1:], 7, 10))
        (path.parent / "later").rename(path.parent / "towers" / "2")
        store.towers.load_canary()
        store.towers.promote()
        assert_same(found := store.best(10), recommended(NEW, ITEMS[1:], 7, 10, W))
        assert found.snapshots == {"retrieve": 2, "rank": 1} and not found.stale_vectors
        computed.clear()
    with opened(path) as store:
        assert_same(store.best(10), recommended(NEW, ITEMS[1:], 7, 10, W))
        assert not computed


def test_a_refresh_computes_vectors_with_the_updates_that_it_replays_and_the_items_written_meanwhile(path, monkeypatch):
    more, real = shop.items(20_000, seed=4, first=300), ItemTower.compute
    with opened(path) as store:
        store.towers.update({"genres": (np.arange(30), W["genres"] * 2)}, producer="trainer", sequence=2)
        store.settle()
        shop.towers(NEW).save(path.parent / "towers" / "2", producers={"trainer": 1})
        writer = threading.Thread(target=store.update, args=(more, ["s1"]))

        def compute(self, batch):
            if not writer.ident:
                writer.start()
                wait_for(lambda: len(store.live._editor.writes._queue) > 1)
            return real(self, batch)

        monkeypatch.setattr(ItemTower, "compute", compute)
        assert store.towers.refresh().replayed_updates == 1
        frame = pd.concat([ITEMS.drop(1), more])
        assert_same(found := store.best(), recommended(NEW | {"genres": W["genres"] * 2}, frame, 7, 400, W))
        assert not found.stale_vectors and not writer.is_alive()


def test_a_model_that_cannot_read_the_catalogue_never_takes_over(path):
    with opened(path) as store:
        shop.towers(NEW).save(path.parent / "towers" / "2")
        shop.ranker(NEW, tags=10).save(path.parent / "ranker" / "2")
        for refresh in (lambda: store.live.refresh({}, False), store.ranker.refresh):
            with pytest.raises(errors.CatalogueConflict, match="recommender 'shop': the ranker cannot read item"):
                refresh()
        assert store.towers.current().snapshot == store.ranker.current().snapshot == 1
    with opened(path, watch_seconds=0.05) as store:
        wait_for(lambda: store.ranker.status().refresh_error and store.best().snapshots["retrieve"] == 2)
        assert_same(store.best(10), recommended(NEW, ITEMS, 7, 10, W))


def test_a_refresh_that_stopped_between_two_commits_is_finished_at_the_next_start(path, monkeypatch):
    with monkeypatch.context() as patch, opened(path) as store:
        shop.towers(NEW).save(path.parent / "towers" / "2")
        shop.ranker(NEW).save(path.parent / "ranker" / "2")
        store.live._jobs[1].stop()

        def full_disk(*_):
            raise errors.StorageFailed("no room")

        patch.setattr(store.ranker.state.history, "restart", full_disk)
        with pytest.raises(errors.StorageFailed):
            store.live.refresh({}, False)
        assert_same(store.best(10), recommended(NEW, ITEMS, 7, 10, W))  # it follows the one that did commit
        patch.setattr(History, "append", full_disk)
    with opened(path) as store:
        assert_same(store.best(10), recommended(NEW, ITEMS, 7, 10))


def test_an_item_that_a_model_stops_reading_is_named_and_comes_back(path):
    model, definition = shop.towers(W), shop.towers(W).definition
    strict = {"brand": shop.FeatureConfig(table="brands", ids="key")}
    inputs = shop.InputConfig(features=definition.inputs.features | strict, dense=definition.inputs.dense)
    shop.cpu_tbe.Model(model.tbe.tables.values(), shop.Definition(inputs, head=definition.head)).save(
        path.parent / "towers/2"
    )
    (frame := ITEMS[ITEMS.brand != "flux"]).to_parquet(path.parent / "items.parquet")
    with opened(path) as store:
        store.towers.update({"brands": {"delete": ["acme"]}})
        store.settle()
        assert_same(store.best(), recommended(W, frame[frame.brand != "acme"], 7, 400))
        lost = frame.sku[frame.brand == "acme"].tolist()
        assert (
            store.live.readers.recommend(RecommendRequest({"user": 7}, candidates=lost, rank=False)).unreadable == lost
        )
    with opened(path) as store:
        assert store.live.status().items_without_vectors == len(lost)
        store.towers.update({"brands": {"keys": ["acme"], "rows": W["brands"][:1]}})
        store.settle()
        assert_same(store.best(), recommended(W, frame, 7, 400))


def test_a_changed_file_is_reported_and_not_loaded(path, caplog):
    with opened(path) as store:
        assert not store.live.status().file_changed
    ITEMS[:5].to_parquet(path.parent / "items.parquet")
    with opened(path) as store:
        assert store.live.status().file_changed and "items.parquet has changed" in caplog.text
        assert pq.read_table(store.live.export().path)["sku"].to_pylist() == ITEMS.sku.tolist()
