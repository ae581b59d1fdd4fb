"""The released PyTorch modules keep their names and arguments, and their pickles behave as they did."""

import io
import pickle

import pytest
import torch
import torchrec

from cpu_tbe.torch import EmbeddingBagCollection, EmbeddingCollection, TableBatchedEmbeddings
from tests.released.pins import PINS, assert_kept, pinned
from tests.released.test_names import assert_name_is_kept, released_names

NAMES = ["table_batched", "bags", "weighted_bags", "sequences"]


def originals():
    """What the release pickles."""
    torch.manual_seed(0)
    bags = [
        torchrec.EmbeddingBagConfig(4, 4, "users", feature_names=["user", "shared"]),
        torchrec.EmbeddingBagConfig(4, 8, "films", feature_names=["shared"], pooling=torchrec.PoolingType.MEAN),
    ]
    sequences = [torchrec.EmbeddingConfig(4, 4, "users", feature_names=["user", "shared"])]
    plain = [torch.nn.EmbeddingBag(4, 4, mode="sum", padding_idx=2), torch.nn.EmbeddingBag(4, 4, mode="mean")]
    return {
        "table_batched": TableBatchedEmbeddings(plain, threads=1),
        "bags": EmbeddingBagCollection(torchrec.EmbeddingBagCollection(bags), "int4", threads=1),
        "weighted_bags": EmbeddingBagCollection(torchrec.EmbeddingBagCollection(bags[:1], True), threads=1),
        "sequences": EmbeddingCollection(torchrec.EmbeddingCollection(sequences, need_indices=True), threads=1),
    }


def observe(name, module):
    ids, offsets = torch.tensor([1, 2, 3, 0, 1]), torch.tensor([0, 2, 3, 3, 5])
    batch = torchrec.KeyedJaggedTensor(["shared", "user"], ids, torch.linspace(1, 2, 5), offsets.diff())
    found = {"class": type(module).__name__, "tables": list(module.tbe.tables), "state": list(module.state_dict())}
    if name == "table_batched":
        before, padded = module(ids, offsets).tolist(), torch.arange(16, dtype=torch.uint8).reshape(1, 16) + 48
        module.embedding_inplace_update([0], [[1]], [padded])
        return found | {"before": before, "after": module(ids, offsets).tolist()}
    if name == "sequences":
        parts = {key: (rows.values(), rows.lengths(), rows.weights()) for key, rows in module(batch).items()}
        found["configs"] = [config.name for config in module.embedding_configs()]
        return found | {key: [part.tolist() for part in three] for key, three in parts.items()}
    found |= {"configs": [config.name for config in module.embedding_bag_configs()], "weighted": module.is_weighted()}
    return found | {key: pooled.tolist() for key, pooled in module(batch).to_dict().items()}


def test_names(subtests):
    for module, name, entry in released_names(with_torch=True):
        with subtests.test(f"{module}.{name}"):
            assert_name_is_kept(module, name, entry)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_and_its_copy_behave_as_they_did(name):
    module, saved = pickle.loads((PINS / f"pickles/torch_{name}.pickle").read_bytes()), io.BytesIO()
    torch.save(module, saved)
    assert_kept(pinned("torch")[name], observe(name, module))
    assert_kept(pinned("torch")[name], observe(name, torch.load(io.BytesIO(saved.getvalue()), weights_only=False)))
