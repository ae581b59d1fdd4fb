"""Each kind of head, converted from a real module's state, against that module's own output."""

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection
from torchrec.modules.mlp import MLP

from tests.quant.commands import converted, refused

NAMES, ROWS, BATCH = ["c", "a", "b"], 20, 37  # not in sorted order, so that the config's order must be used
IDS = torch.randint(ROWS, (3, BATCH, 2), generator=torch.Generator().manual_seed(0))
DENSE = torch.randn(BATCH, 2, generator=torch.Generator().manual_seed(1))
COLUMNS = {"x": DENSE[:, 0].tolist(), "y": DENSE[:, 1].tolist()} | dict(zip(NAMES, IDS.tolist(), strict=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def config(tables=NAMES, head=""):
    features = "".join(
        f'{name} = {{ table = "{table}", pooling = "sum" }}\n' for name, table in zip(NAMES, tables, strict=True)
    )
    return f'[dense]\ncolumns = ["x", "y"]\n[features]\n{features}{head}'


def check(tmp_path, module, theirs, config):
    torch.save(module.state_dict(), tmp_path / "model.pt")
    model = converted(tmp_path / "model.pt", "--format", "fp32", config=config)
    assert theirs.std() > 1e-3  # a saturated or constant score would prove nothing
    np.testing.assert_allclose(model.predict(COLUMNS), theirs.flatten(), rtol=1e-5, atol=1e-6)
    model.update(head={name: np.full(shape, 0.01) for name, shape in model.head_weights.items()})
    assert not np.allclose(model.predict(COLUMNS), theirs.flatten(), atol=1e-3)
    state = module.state_dict()  # an ONNX head was exported on its own, so its names lack "head."
    model.update(head={name: state.get(name, state.get(f"head.{name}")) for name in model.head_weights})
    np.testing.assert_allclose(model.predict(COLUMNS), theirs.flatten(), rtol=1e-5, atol=1e-6)


def collection(dim):
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, dim, name, feature_names=[name]) for name in NAMES])


def bags(dim):
    return nn.ModuleList(nn.EmbeddingBag(ROWS, dim, mode="sum") for _ in NAMES)


def pool(tables):
    return [table(ids) for table, ids in zip(tables, IDS, strict=True)]


@pytest.mark.parametrize("dim", [5, 16])
@pytest.mark.parametrize("cross_layers", [0, 1, 3])
def test_torchrec(tmp_path, dim, cross_layers):
    shape = (collection(dim), 2, [9, dim], [12, 7, 1])
    module = DLRM_DCN(*shape, cross_layers, 6) if cross_layers else DLRM(*shape)
    for parameter in module.parameters():
        parameter.normal_(0, 0.35)
    sparse = KeyedJaggedTensor(NAMES, IDS.flatten(), lengths=torch.full((3 * BATCH,), 2))
    check(tmp_path, module, module(DENSE, sparse).sigmoid(), config())


def test_a_dlrm_variant_that_we_lack_is_refused(tmp_path):
    torch.save(DLRM_Projection(collection(4), 2, [4], [8, 1], [8], [12]).state_dict(), tmp_path / "model.pt")
    assert "ONNX" in refused(tmp_path / "model.pt", config=config())


@pytest.mark.parametrize("interaction", ["dot", "dot with itself", "cat"])
def test_the_original_dlrms_keys(tmp_path, interaction):
    module = nn.Module()
    module.emb_l, module.bot_l = bags(6), nn.Sequential(nn.Linear(2, 9), nn.ReLU(), nn.Linear(9, 6), nn.ReLU())
    vectors = torch.stack([module.bot_l(DENSE), *pool(module.emb_l)], dim=1)
    row, column = torch.tril_indices(4, 4, offset=-1 if interaction == "dot" else 0)
    x = (
        vectors.flatten(1)
        if interaction == "cat"
        else torch.cat([vectors[:, 0], (vectors @ vectors.mT)[:, row, column]], 1)
    )
    module.top_l = nn.Sequential(nn.Linear(x.shape[1], 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    check(tmp_path, module, module.top_l(x), config([f"emb_l.{number}" for number in range(3)]))
    assert "expects emb_l.1" in refused(tmp_path / "model.pt", config=config(["emb_l.0", "emb_l.2", "emb_l.1"]))


TABLES = [f"tables.{number}" for number in range(3)]


@pytest.mark.parametrize("activation", ["sigmoid", "none"])
def test_mlp(tmp_path, activation):
    module = nn.Module()
    module.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, dim, mode="sum") for dim in (3, 8, 17))
    hidden = [layer for _ in range(4) for layer in (nn.Linear(30, 30), nn.ReLU(), nn.Dropout())]  # numbers pass 10
    module.net = nn.Sequential(*hidden, nn.Linear(30, 1, bias=False)).eval()
    for layer in hidden[::3]:
        nn.init.kaiming_normal_(layer.weight)
    logits = module.net(torch.cat([DENSE, *pool(module.tables)], 1))
    head = f'[head]\nkind = "mlp"\nlayers = "net"\nactivation = "{activation}"\nhidden_activation = "relu"\n'
    head += f"inputs = {['dense', *NAMES]}"
    check(tmp_path, module, logits.sigmoid() if activation == "sigmoid" else logits, config(TABLES, head))


@pytest.mark.parametrize("normalize", [False, True])
def test_two_towers(tmp_path, normalize):
    module = nn.Module()
    module.tables, module.query_proj = bags(8), MLP(18, [12, 7])
    module.item = nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 7))
    c, a, b = pool(module.tables)
    towers = [module.query_proj(torch.cat([b, c, DENSE], 1)), module.item(a)]
    query, item = map(nn.functional.normalize, towers) if normalize else towers
    head = f"""
    [head]
    kind = "two_tower"
    activation = "sigmoid"
    normalize = {str(normalize).lower()}
    scale = 3
    hidden_activation = "relu"
    query = {{ inputs = ["b", "c", "dense"], layers = "query_proj", relu_last = true }}
    item = {{ inputs = ["a"], layers = ["item.0", "item.2"] }}
    """
    check(tmp_path, module, (3 * (query * item).sum(1)).sigmoid(), config(TABLES, head))
    unsaid = config(TABLES, head.replace(", relu_last = true", ""))
    assert "head.query.relu_last is missing" in refused(next(tmp_path.glob("*.pt")), config=unsaid)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.out = nn.LayerNorm(8), nn.Linear(2, 8), nn.Linear(8, 1)

    def forward(self, dense, pooled, a):
        return self.out(nn.functional.gelu(self.norm(pooled).mean(1)) * self.gate(dense).tanh() + a)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    module = nn.Module()
    module.tables, module.head = bags(8), Gated()
    pooled = torch.stack(pool(module.tables), 1)
    inputs, names = (DENSE, pooled, pooled[:, 1]), ["dense", "pooled", "a"]
    axes = {name: {0: "batch"} for name in names}
    torch.onnx.export(module.head, inputs, tmp_path / "head.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    head = '[head]\nkind = "onnx"\nfile = "head.onnx"\nactivation = "sigmoid"'
    check(tmp_path, module, module.head(*inputs).sigmoid(), config(TABLES, head))
