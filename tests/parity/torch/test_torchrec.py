import copy

import numpy as np
import pytest
import torch
import torchrec
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.inference.modules import quantize_inference_model

import cpu_tbe
from cpu_tbe.bench.dlrm import SHAPES, random_state, torchrec_model
from cpu_tbe.torch import EmbeddingBagCollection, EmbeddingCollection, TableBatchedEmbeddings, to_tbe
from tests.reference import random_bags


def collection(weighted=False):
    torch.manual_seed(0)
    mean = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(30, 16, "users", feature_names=["user", "shared"]),
        torchrec.EmbeddingBagConfig(30, 8, "genres", feature_names=["genre"], pooling=mean),
        torchrec.EmbeddingBagConfig(30, 24, "films", feature_names=["shared"]),
    ]
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted).requires_grad_(False)


def quantized(module, **options):
    return quantize_inference_model(torch.nn.Sequential(copy.deepcopy(module)), **options)[0]


def batch(sizes=(6, 6, 6, 6), **options):
    ids, offsets = random_bags(np.random.default_rng(0), [30] * 4, sizes, padding=False)
    keys, weights = ["genre", "unused", "shared", "user"], torch.linspace(-1, 1, len(ids))
    return KeyedJaggedTensor(keys, torch.from_numpy(ids), weights, torch.from_numpy(offsets).diff(), **options)


def assert_same(ours, theirs):
    assert (ours.keys(), ours.length_per_key()) == (theirs.keys(), theirs.length_per_key())
    torch.testing.assert_close(ours.values(), theirs.values())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.float16])
def test_collections_float_and_quantized(weighted, dtype):
    floats = collection(weighted)
    assert_same(EmbeddingBagCollection(floats, "fp32")(batch()), floats(batch()))
    theirs = quantized(floats, quantization_dtype=dtype)
    ours = EmbeddingBagCollection(theirs)
    assert_same(ours(batch()), theirs(batch()))
    for name, table in ours.tbe.tables.items():  # quantizing ourselves gives TorchRec's bytes
        np.testing.assert_array_equal(to_tbe(floats, table.format).tables[name].packed(), table.packed())


def test_variable_strides():
    floats, sizes = collection(), [3, 1, 2, 1]
    strides = {"stride_per_key_per_rank": [[size] for size in sizes]}
    inverse = ["user", "genre", "shared", "unused"], torch.tensor([[0, 0, 0, 0], [2, 0, 1, 2], [1, 1, 0, 1], [0] * 4])
    ours = EmbeddingBagCollection(floats, "fp32")
    assert_same(*(module(batch(sizes, inverse_indices=inverse, **strides)) for module in (ours, floats)))
    with pytest.raises(cpu_tbe.InvalidInput, match="need inverse_indices"):
        ours(batch(sizes, **strides))


def test_unpooled_collections():
    tables = [
        torchrec.EmbeddingConfig(30, 16, name, feature_names=keys)
        for name, keys in (("a", ["user"]), ("b", ["genre", "shared"]))
    ]
    floats = torchrec.EmbeddingCollection(tables).requires_grad_(False)
    for theirs, format in ((floats, "fp32"), (quantized(floats), None)):
        found, expected = EmbeddingCollection(theirs, format)(batch()), theirs(batch())
        assert found.keys() == expected.keys()
        for key, jagged in found.items():
            torch.testing.assert_close(
                (jagged.values(), jagged.lengths()), (expected[key].values(), expected[key].lengths())
            )


def test_it_stands_in_inside_a_dlrm():
    shape = SHAPES["small"]
    model, dense = torchrec_model(shape, random_state(shape)), torch.rand(5, 13)
    sparse = KeyedJaggedTensor(list(shape.tables), torch.arange(130), lengths=torch.ones(130).int())
    expected = model(dense, sparse)
    model.sparse_arch.embedding_bag_collection = EmbeddingBagCollection(model.sparse_arch.embedding_bag_collection)
    torch.testing.assert_close(copy.deepcopy(model)(dense, sparse), expected)


def test_plain_embedding_bags():
    bags = {"a": torch.nn.EmbeddingBag(9, 5, mode="sum", padding_idx=2), "b": torch.nn.EmbeddingBag(9, 3, mode="mean")}
    bags["a"].weight.data[2] = 7  # PyTorch leaves it out all the same
    ids = torch.tensor([[1, 2, 3], [2, 2, 8]])
    found = TableBatchedEmbeddings(torch.nn.ModuleDict(bags), "fp32")(ids.repeat(2, 1).ravel(), torch.arange(0, 13, 3))
    torch.testing.assert_close(found, torch.cat([bag(ids) for bag in bags.values()], dim=1))
    for options in ({"mode": "max"}, {"max_norm": 1.0}, {"mode": "mean", "padding_idx": 0}):
        with pytest.raises(cpu_tbe.InvalidInput, match="table_0"):
            to_tbe([torch.nn.EmbeddingBag(9, 5, **options)])


def test_tensors_cross_without_a_copy_and_strides_are_honoured(monkeypatch):
    module, seen = TableBatchedEmbeddings(torch.nn.EmbeddingBag(9, 4)), []
    ids, offsets, run = torch.tensor([1, 8, 2, 8]), torch.tensor([0, 2, 4]), module.tbe.plan.run
    monkeypatch.setattr(module.tbe.plan, "run", lambda *arguments: seen.extend(arguments) or run(*arguments))
    pooled = module(ids, offsets)
    assert [seen[at].ctypes.data for at in (2, 3, 5)] == [ids.data_ptr(), offsets.data_ptr(), pooled.data_ptr()]
    assert torch.equal(module(ids[::2], offsets[:2]), module(torch.tensor([1, 2]), offsets[:2]))
