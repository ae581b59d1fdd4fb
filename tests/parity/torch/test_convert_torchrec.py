"""`cpu_tbe.torch.convert` on modules that take a KeyedJaggedTensor."""

import tomllib

import numpy as np
import pytest
import torch
import torchrec
from safetensors.torch import load_file
from torchrec.models.dlrm import DLRM

import cpu_tbe
from tests.parity.torch.test_convert import Lambda, assert_close, live

pytestmark = pytest.mark.filterwarnings("ignore")


def jagged(columns, weighted=False):
    bags = [bag for column in columns.values() for bag in column]
    values = torch.tensor([id for bag in bags for id in bag])
    weights = values / 10 if weighted else None
    return torchrec.KeyedJaggedTensor(list(columns), values, weights, torch.tensor([len(bag) for bag in bags]))


def test_the_criteo_dlrm_scores_raw_rows_with_its_checkpoints_config(data, holdout, expected, tmp_path):
    state, config = load_file(data / "dlrm/model.safetensors"), data / "dlrm/model.toml"
    features = tomllib.loads(config.read_text())["features"]
    rows = {key.split(".")[-2]: len(weight) for key, weight in state.items()}
    tables = [
        torchrec.EmbeddingBagConfig(
            name=f["table"], embedding_dim=16, num_embeddings=rows[f["table"]], feature_names=[name]
        )
        for name, f in features.items()
    ]
    module = DLRM(torchrec.EmbeddingBagCollection(tables), 13, [64, 16], [64, 32, 1])
    module.load_state_dict(state)
    model = live(module, tmp_path, torch.rand(2, 13), jagged({name: [[0], [1]] for name in features}), config=config)
    assert model.describe().engine == "native" and list(model.tbe.tables) == [table.name for table in tables]
    np.testing.assert_allclose(1 / (1 + np.exp(-model.predict(holdout))), expected["fp32"], atol=2e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_bags_of_any_length(weighted, tmp_path):
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(
            name="a", embedding_dim=8, num_embeddings=30, feature_names=["seen", "liked"], pooling=pooling
        ),
        torchrec.EmbeddingBagConfig(name="b", embedding_dim=4, num_embeddings=30, feature_names=["seen"]),
    ]
    module = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)
    model = live(module, tmp_path, jagged({"seen": [[1, 2]], "liked": [[3]]}, weighted))
    columns = {"seen": [[], list(range(30)), [0]], "liked": [[4, 4], [], [29]]}
    weights = {f"{name}_weights": [[id / 10 for id in bag] for bag in bags] for name, bags in columns.items()}
    found, wanted = (
        model.predict_all(columns | (weights if weighted else {})),
        module(jagged(columns, weighted)).to_dict(),
    )
    assert list(found) == list(wanted)
    for name in wanted:
        assert_close(found[name], wanted[name])


def test_sequences_are_padded_and_cut_as_the_module_does(tmp_path):
    def forward(self, batch):
        rows = self.collection(batch)
        steps = rows["seen"].to_padded_dense(3)
        return (steps @ rows["item"].values()[..., None]).squeeze(2) + rows["item"].lengths()[:, None]

    table = torchrec.EmbeddingConfig(name="films", embedding_dim=8, num_embeddings=30, feature_names=["seen", "item"])
    module = Lambda(forward, collection=torchrec.EmbeddingCollection([table]))
    model = live(module, tmp_path, jagged({"seen": [[1, 2], [3]], "item": [[4], [5]]}))
    columns = {"seen": [[], [9, 8, 7, 6, 5], [0]], "item": [[1], [2], [29]]}
    assert_close(model.predict(columns), module(jagged(columns)))
    with pytest.raises(cpu_tbe.InvalidInput, match="exactly one"):
        model.predict(columns | {"item": [[1], [2, 3], [4]]})
