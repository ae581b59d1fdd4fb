"""Small synthetic models with TorchRec's managed collisions."""

import numpy as np
import torch
import torchrec
from torch import nn
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from tests.parity.torch.test_convert_torchrec import jagged

ROWS, CPU = 24, torch.device("cpu")
FEATURES = {"users": ["user"], "films": ["film", "seen"]}
IDS = np.array([-(2**63), -5, 0, 1, ROWS - 1, 2**63 - 2, *(10**12 + 7919 * np.arange(60))])


def mch(**options):
    return mc_modules.MCHManagedCollisionModule(ROWS, CPU, mc_modules.LRU_EvictionPolicy(), 1, **options)


def mpzch(**options):
    return HashZchManagedCollisionModule(ROWS, CPU, 2, is_inference=True, **options)


def claim(module, ids):
    """As training would, which only runs on a GPU: each id takes the first free slot that its lookup finds."""
    identities = module._hash_zch_identities.data
    for id in ids:
        values, sizes, offsets = module.input_mapper(torch.tensor([id]))
        for row in np.random.default_rng(abs(int(id))).permutation(np.flatnonzero(identities[:, 0] == -1)):
            identities[row] = id
            found, _ = torch.ops.fbgemm.zero_collision_hash(
                values, identities, module.max_probe, True, readonly=True, local_sizes=sizes, offsets=offsets,
                disable_fallback=True,
            )  # fmt: skip
            if found.item() == row:
                break
            identities[row] = -1


def collection(make_map, pooled=True):
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    tables = [config(ROWS, 8, name, feature_names=keys) for name, keys in FEATURES.items()]
    maps = mc_modules.ManagedCollisionCollection({name: make_map() for name in FEATURES}, tables)
    if not pooled:
        return mc_embedding_modules.ManagedCollisionEmbeddingCollection(torchrec.EmbeddingCollection(tables), maps)
    tables[1].pooling = torchrec.PoolingType.MEAN
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(torchrec.EmbeddingBagCollection(tables), maps)


class Ranker(nn.Module):
    def __init__(self, make_map=mch):
        super().__init__()
        torch.manual_seed(0)
        self.sparse = collection(make_map)
        self.mlp = nn.Sequential(nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, batch):
        return self.mlp(self.sparse(batch)[0].values()).squeeze(1)

    @property
    def maps(self):
        return self.sparse._managed_collision_collection._managed_collision_modules


def columns_of(ids, seed=0, single=False):
    """A sample for each id."""
    rng = np.random.default_rng(seed)
    seen = [rng.choice(ids, 1 if single else rng.integers(4)).tolist() for _ in ids]
    return {"user": [[int(id)] for id in ids], "film": [[int(id)] for id in rng.permutation(ids)], "seen": seen}


def train(module, ids):
    module.train().zero_grad()
    module(jagged(columns_of(ids))).square().sum().backward()
    torch.optim.SGD([x for x in module.parameters() if x.requires_grad], 0.02).step()
    return module.eval()


def config_for(table_settings="raw_ids = true", feature_settings=""):
    return f"""
[features]
user = {{ table = "users", ids = "key"{feature_settings} }}
film = {{ table = "films", pooling = "mean"{feature_settings} }}
seen = {{ table = "films", pooling = "mean"{feature_settings} }}

[tables."*"]
{table_settings}

[head]
kind = "mlp"
layers = "mlp"
hidden_activation = "relu"
activation = "none"
"""
