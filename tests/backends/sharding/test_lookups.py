import pickle
import threading
from unittest import mock

import numpy as np
import pytest

import cpu_tbe
from cpu_tbe import TBE, Feature, Model, Table
from cpu_tbe.backends.sharding.errors import ShardSilent, ShardUnavailable
from cpu_tbe.backends.sharding.shard import Shard, Shards
from cpu_tbe.backends.sharding.store import ShardedStore
from cpu_tbe.snapshot.manifest import read_manifest
from tests.backends.sharding.models import WAYS, files, packed, random_bags, random_update, split


def pair(folders, by):
    return Model.load(folders["whole"], threads=1), Model.load(folders[by], threads=1)


def in_float64(tbe, ids, offsets, weights, batch):
    """The pooled values, and the error that each may have."""
    values, allowed = [], []
    for number, feature in enumerate(tbe.features):
        table = tbe.tables[feature.table]
        rows = np.vstack([table.to_float(), np.zeros(table.dim)])
        stored = np.append(np.arange(table.rows), -1)
        if table.pruning and table.pruning.kind == "array":
            stored[:-1] = table.pruning.entries
        elif table.pruning:
            stored[:] = -1
            stored[table.pruning.entries[:, 0]] = table.pruning.entries[:, 1]
        bags = [slice(*offsets[number * batch + bag :][:2]) for bag in range(batch)]
        terms = [rows[stored[ids[bag]]] * weights[bag, None] for bag in bags]
        values.append([bag.sum(0) / (max(len(bag), 1) if feature.pooling == "mean" else 1) for bag in terms])
        allowed.append([np.full(table.dim, 1e-5 * np.abs(bag).max(1, initial=0).sum()) for bag in terms])
    return np.hstack(values), np.hstack(allowed)


@pytest.mark.parametrize("by", WAYS)
@pytest.mark.parametrize("weighted", [False, True])
def test_lookups_are_right_and_tables_and_columns_keep_the_bits(folders, by, weighted):
    whole, sharded = pair(folders, by)
    ids, offsets, weights = random_bags(whole.tbe, [17] * len(whole.tbe.features), np.random.default_rng(1))
    arguments = ids.astype(np.int32), offsets, weights if weighted else None
    found = sharded.tbe.lookup(*arguments)
    expected, allowed = in_float64(whole.tbe, ids, offsets, weights if weighted else np.ones(len(ids)), 17)
    assert (np.abs(found - expected) <= allowed).all()
    if by in ("table", "column"):
        assert found.tobytes() == whole.tbe.lookup(*arguments).tobytes()
    assert sharded.tbe.lookup([], [0]).shape == (0, whole.tbe.total_dim)


@pytest.mark.parametrize("by", ["row", "column"])
def test_variable_batches_context_and_some_features(folders, by):
    whole, sharded = pair(folders, by)
    rng = np.random.default_rng(2)
    sizes = rng.integers(0, 4, (len(whole.tbe.features), 2))
    ids, offsets, _ = random_bags(whole.tbe, sizes.sum(1), rng)
    found, expected = (model.tbe.lookup_variable(ids, offsets, sizes) for model in (sharded, whole))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    request = {"int4_mean": [[1, 22, 9], [], [3]]}, {"large_sum": [899, 0, 450]}
    found, expected = sharded.lookup(*request), whole.lookup(*request)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("output", ["fp32", "fp16", "bf16"])
def test_a_tbe_of_sharded_and_ordinary_tables_with_every_option(folders, output):
    results = []
    for model in pair(folders, "column"):
        pruning = cpu_tbe.Pruning.from_array([1, -1, 0])
        local = Table.from_float("tiny", np.arange(22).reshape(2, 11), pruning=pruning)  # named as a sharded one is
        features = [Feature("a", "large", "mean"), Feature("b", "tiny"), Feature("c", "large", "none")]
        tbe = TBE([model.tbe.tables["large"], local], features, 1, output=output, on_bad_id="skip")
        tbe.update({"tiny": ([0], [[3.0] * 11]), "large": ([5], [np.arange(11.0)])})
        pooled = tbe.lookup_variable([5, 900, 7, 0, 1, 2, 5, 8], [0, 3, 6, 8], [1, 1, 1])
        results.append(([array.tobytes() for array in pooled], tbe.skipped_ids))
    assert results[0] == results[1]
    assert results[0][1] == 1


@pytest.mark.parametrize(
    ("ids", "offsets", "weights"),
    [
        ([900], [0, 1], None),
        ([-2], [0, 1], None),
        ([2**32 + 1], [0, 1], None),
        ([1, 2], [0, 3, 2], None),
        ([1, 2], [0, 1], None),
        ([1], [0, 1], [np.nan]),
    ],
)
def test_bad_input_gets_the_unsharded_error_and_leaves_out_alone(folders, ids, offsets, weights):
    errors = []
    for model in pair(folders, "row"):
        out = np.full((len(offsets) - 1, 11), 7, np.float32)
        with pytest.raises(cpu_tbe.InvalidInput) as caught:
            TBE([model.tbe.tables["large"]], threads=1).lookup(ids, offsets, weights, out=out)
        assert (out == 7).all()
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("by", WAYS)
def test_updates_and_saving(folders, by, tmp_path):
    whole, sharded = pair(folders, by)
    before, update = files(folders[by]), random_update(whole.tbe, np.random.default_rng(3))
    assert whole.update(update) == sharded.update(update) == 1
    with pytest.raises(cpu_tbe.BadId):
        sharded.update({"large": ([0], np.ones((1, 11))), "tiny": ([2], [[1.0]])})
    assert packed(sharded) == packed(whole) == packed(pickle.loads(pickle.dumps(sharded)))
    assert files(folders[by]) == before
    sharded.save(tmp_path / "saved")
    whole.save(tmp_path / "whole")
    assert cpu_tbe.weights_spec(tmp_path / "saved") == cpu_tbe.weights_spec(folders[by])
    assert packed(Model.load(tmp_path / "saved", verify=True)) == packed(whole)


def test_one_call_for_each_shard_and_sums_come_back(folders, monkeypatch):
    model, asked, ask = Model.load(folders["row"], threads=1), [], Shards.ask
    monkeypatch.setattr(Shards, "ask", lambda *arguments: asked.append(ask(*arguments)) or asked[-1])
    model.lookup({"large_sum": [list(range(900)), [0]]})
    assert [{shard: sums.size for shard, (_, sums) in replies.items()} for replies in asked] == [{0: 22, 1: 11, 2: 11}]


def test_a_lookup_whose_shards_name_two_revisions_is_made_again(folders, monkeypatch):
    model, named, ask = Model.load(folders["row"], threads=1), [], Shards.ask

    def update_after_the_first_shard(self, method, calls):
        if method is not Shard.pool:
            return ask(self, method, calls)
        replies = ask(self, method, {0: calls[0]})
        if not named:
            model.update({"large": ([0, 899], np.full((2, 11), 4.0))})
        replies |= ask(self, method, {1: calls[1], 2: calls[2]})
        named.append([revision for revision, _ in replies.values()])
        return replies

    monkeypatch.setattr(Shards, "ask", update_after_the_first_shard)
    assert model.lookup({"large_sum": [[0, 899]]})["large_sum"].tolist() == [[8.0] * 11]
    assert named == [[0, 1, 1], [1, 1, 1]]


def test_a_silent_shard_is_waited_for_once(folders, monkeypatch):
    model, asked, ask = Model.load(folders["row"], threads=1), [], Shards.ask

    def silent_through_an_update(self, method, calls):
        if method is not Shard.pool:
            return ask(self, method, calls)
        if not asked:
            model.update({"large": ([0], np.ones((1, 11)))})
        asked.append(method)
        return dict.fromkeys(calls, ShardSilent("no answer"))

    monkeypatch.setattr(Shards, "ask", silent_through_an_update)
    with pytest.raises(ShardSilent):
        model.lookup({"large_sum": [[0]]})
    assert len(asked) == 1


def test_no_process_waits_for_a_shard_that_the_writer_found_silent(folders):
    shards, shared = mock.Mock(), np.zeros(8 + 3, np.uint8)
    writer, worker = (
        ShardedStore(folders["row"], read_manifest(folders["row"]), shards, lambda _: shared) for _ in range(2)
    )
    shards.ask.return_value = {0: 0, 1: ShardSilent("no answer"), 2: 0}
    writer.health_check()
    assert "shard 1 is away" in str(worker.answers(Shard.pool, {1: ()}))
    with pytest.raises(ShardUnavailable, match="no answer"):
        writer.original_rows({"large": np.array([450])})
    assert shards.ask.call_count == 1


def test_no_reader_sees_part_of_an_update(tmp_path):
    Model.from_tbe(TBE([Table.from_float(name, np.zeros((9, 11)), "fp32") for name in "ab"])).save(tmp_path / "m")
    model = Model.load(split(tmp_path / "m", tmp_path / "s", "row"), threads=1)

    def write():
        for value in range(1, 400):
            model.update({name: (range(9), np.full((9, 11), float(value))) for name in "ab"})

    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        assert len(np.unique(model.tbe.lookup([*range(9)] * 2, range(19)))) == 1
    assert (model.tbe.lookup([0, 8], [0, 1, 2]) == 399).all()


@pytest.mark.parametrize("by", WAYS)
def test_the_dlrm_scores_alike(dlrm, holdout, expected, by, tmp_path):
    scores = Model.load(split(dlrm["int8"], tmp_path / "s", by, 4)).predict(
        columns := {name: values for name, values in holdout.items() if name != "label"}
    )
    np.testing.assert_allclose(scores, expected["int8"], atol=1e-5)
    assert scores.tobytes() == Model.load(dlrm["int8"]).predict(columns).tobytes()  # one id a bag: even rows agree
