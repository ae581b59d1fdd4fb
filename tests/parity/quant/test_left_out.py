"""No part of a model is left out in silence, and what is plainly separate stops nothing."""

import copy

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchrec.models.dlrm import DLRM
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingBagCollection

import cpu_tbe
from cpu_tbe.torch import EmbeddingBagCollection, TableBatchedEmbeddings, to_tbe
from tests.parity.quant.models import (
    BATCH,
    COLUMNS,
    INPUTS,
    Ranker,
    assert_scores,
    mlp_config,
    scores_of,
    torch_saved,
    trained,
)
from tests.quant.commands import converted, refused, run, write_csv


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verify_flags(folder, scores):
    np.save(folder / "scores.npy", scores)
    return "--verify", write_csv(folder / "rows.csv", COLUMNS), "--expect", folder / "scores.npy"


@pytest.mark.parametrize(
    "extra",
    [
        {"bias": torch.tensor(0.5)},
        {"wide.weight": torch.randn(11, 1)},
        {"aux.weight": torch.randn(1, 6), "aux.bias": torch.randn(1)},
        {"offsets": torch.tensor([0, 11])},
        {"lr": torch.randn(11)},
        {"scaler.mean": torch.randn(2)},
    ],
    ids=min,
)
def test_an_unused_tensor_stops_a_head_until_it_is_ignored_or_verified(tmp_path, extra):
    model, key = trained(Ranker()), next(iter(extra))
    checkpoint = torch_saved(tmp_path, model.state_dict() | extra)
    message = refused(checkpoint, config=mlp_config())
    assert f"ignore = ['{key}']" in message and "--verify" in message and all(name in message for name in extra)
    assert_scores(checkpoint, model, config=f'ignore = ["{key.partition(".")[0]}"]\n{mlp_config()}')
    assert_scores(checkpoint, model, *verify_flags(tmp_path, scores_of(model)))
    message = refused(checkpoint, *verify_flags(tmp_path, 1 - scores_of(model)), config=mlp_config())
    assert f"The likely cause: tensor '{key}'" in message
    assert converted(checkpoint, config=INPUTS).lookup({"user": [1]})  # without a head, nothing depends on it


def test_mistakes_with_ignore(tmp_path):
    checkpoint = torch_saved(tmp_path, Ranker(aux=nn.Linear(2, 2)).state_dict())
    assert "'aux.bias'" in refused(checkpoint, config='ignore = ["aux.weight"]\n' + mlp_config())
    assert "ignore: unknown tensor 'axu'" in refused(checkpoint, config='ignore = ["axu"]\n' + mlp_config())
    assert "move it above the first section" in refused(checkpoint, config=mlp_config(more='ignore = ["aux"]'))


def test_what_is_plainly_separate_is_only_listed(tmp_path):
    model = trained(Ranker(criterion=nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))))
    model.history, model.first = model.films, model.net[0]  # second names for the same modules
    optimizer = torch.optim.Adam(model.parameters(), 0)
    optimizer.step()
    content = {"network": model.state_dict(), "adam": optimizer.state_dict(), "rng_state": torch.get_rng_state()}
    content |= {"val_losses": [torch.rand(())], "best_score": torch.rand(()), "seen": torch.tensor(9)}
    assert_scores(torch_saved(tmp_path, content), model)


def test_an_average_is_separate_and_an_ensemble_is_not(tmp_path):
    model, other = trained(Ranker()), trained(Ranker())

    def config(prefix):
        return mlp_config(f'"{prefix}.net"').replace('table = "', f'table = "{prefix}.')

    checkpoint = torch_saved(tmp_path, nn.ModuleDict({"online": model, "ema": AveragedModel(other)}).state_dict())
    assert_scores(checkpoint, model, config=config("online"))
    assert_scores(checkpoint, other, config=config("ema"))
    checkpoint = torch_saved(tmp_path, nn.ModuleDict({"a": model, "b": other}).state_dict())
    assert "'b.users.weight'" in refused(checkpoint, config=config("a"))
    assert_scores(checkpoint, model, "--tensor", "a.*")


def test_selecting_tensors_cannot_drop_a_piece_of_a_layer(tmp_path):
    model = Ranker(nn.Linear(10, 6), nn.BatchNorm1d(6, affine=False), nn.ReLU(), nn.Linear(6, 1))
    checkpoint = torch_saved(tmp_path, model.state_dict())
    assert "'net.0.bias'" in refused(checkpoint, "--tensor", "*.weight", config=mlp_config())
    assert "'net.1.running_mean'" in refused(
        checkpoint, "--tensor", "*.weight", "--tensor", "*.bias", config=mlp_config()
    )


def bags(weighted=False):
    tables = [torchrec.EmbeddingBagConfig(11, 4, f"{name}s", feature_names=[name]) for name in ("user", "film")]
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)


def test_position_weights(tmp_path):
    positions = PositionWeightedModuleCollection({"user": 3, "film": 3})
    model = DLRM(bags(weighted=True), 2, [4], [5, 1])
    processed = FeatureProcessedEmbeddingBagCollection(model.sparse_arch.embedding_bag_collection, positions)
    model.sparse_arch.embedding_bag_collection = processed
    sparse = torchrec.KeyedJaggedTensor(["user", "film"], torch.cat(BATCH[1:]), lengths=torch.ones(96).int())
    assert_scores(torch_saved(tmp_path, model.state_dict()), lambda *_: model(BATCH[0], sparse), config=INPUTS)  # all 1
    positions.position_weights["film"].data = torch.tensor([2, 0.5, 0.1])
    checkpoint = torch_saved(tmp_path, model.state_dict())
    for flags, config in (((), INPUTS), ((), INPUTS + '[head]\nkind = "none"'), (("--tensor", "*.films"), None)):
        assert "position_weights.film' (float32 [3]) holds learnt weights" in refused(checkpoint, *flags, config=config)
    run("convert", checkpoint, "--write-config", tmp_path / "starter.toml")
    assert "Conversion will stop" in (text := (tmp_path / "starter.toml").read_text())
    assert text.index("\nusers = ") < text.index("\nfilms = ")  # the order of training, not of names
    for wrap in (EmbeddingBagCollection, to_tbe):
        with pytest.raises(cpu_tbe.InvalidInput, match="feature processors"):
            wrap(processed)


def test_managed_collisions(tmp_path):
    plain, policy = bags(), mc_modules.LFU_EvictionPolicy
    maps = {
        name: mc_modules.MCHManagedCollisionModule(11, torch.device("cpu"), policy(), 1) for name in ("users", "films")
    }
    collisions = mc_modules.ManagedCollisionCollection(maps, plain.embedding_bag_configs())
    module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(plain, collisions)
    module(torchrec.KeyedJaggedTensor(["user", "film"], torch.arange(1, 6).repeat(2), lengths=torch.ones(10).int()))
    twin = copy.deepcopy(module)
    observers = (torch.ao.quantization.PlaceholderObserver.with_args(dtype=kind) for kind in (torch.float, torch.qint8))
    twin.qconfig = torch.ao.quantization.QConfig(*observers)
    twin = QuantManagedCollisionEmbeddingBagCollection.from_float(twin)
    for mapped in (module, twin):
        checkpoint = torch_saved(tmp_path, nn.ModuleDict({"mapped": mapped, "plain": bags()}).state_dict())
        for flags in ((), ("--tensor", "mapped.*.users")):
            assert "map from ids to rows" in refused(checkpoint, *flags)
        assert len(converted(checkpoint, "--tensor", "plain.*").tbe.tables) == 2
        for wrap in (EmbeddingBagCollection, TableBatchedEmbeddings, to_tbe, lambda module: to_tbe([module])):
            with pytest.raises(cpu_tbe.InvalidInput, match="maps ids to rows"):
                wrap(mapped)
    assert len(converted(torch_saved(tmp_path, module.state_dict()), config='ignore = ["_managed*"]').tbe.tables) == 2


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("zch._hash_zch_identities", torch.arange(11)[:, None]),
        ("_itep_module.users_itp_address_lookup", torch.arange(11)),
        ("user_id_map", torch.arange(11)),
        ("id_to_row", torch.arange(11)),
        ("v_W_l.0", torch.rand(11)),
        ("history.position_weight", torch.rand(3)),
        ("users.lora_embedding_A.default", torch.rand(2, 11)),
    ],
)
def test_other_parts_of_a_lookup_stop_plain_tables(tmp_path, key, tensor):
    assert f"tensor '{key}'" in refused(torch_saved(tmp_path, {"users.weight": torch.rand(11, 4), key: tensor}))


class Remapped(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(5, 4)
        self.register_buffer("slots", torch.randperm(5), persistent=False)

    def forward(self, ids, offsets=None):
        return super().forward(self.slots[ids], offsets)


def test_a_live_module_with_an_id_map_of_its_own():
    with pytest.raises(cpu_tbe.InvalidInput, match="the tensor 'slots'"):
        to_tbe(Remapped())


class Dense(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, dense, pooled):
        return self.net(torch.cat([dense, pooled], 1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(2, 1, batch_first=True)

    def forward(self, x):
        tokens = x.reshape(-1, 5, 2)
        return self.attention(tokens[:, :1], tokens, tokens)[0].flatten(1).repeat(1, 5) + x


ONNX = INPUTS + '[head]\nkind = "onnx"\nfile = "head.onnx"\nactivation = "sigmoid"'


def export(net, folder):
    pytest.importorskip("onnxruntime")
    names = ["dense", "pooled"]
    options = {"input_names": names, "dynamic_axes": {name: {0: "batch"} for name in names}, "dynamo": False}
    torch.onnx.export(Dense(net).eval(), (BATCH[0], torch.zeros(48, 8)), folder / "head.onnx", **options)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_head_must_agree_with_the_checkpoint(tmp_path):
    layers = [Attention(), nn.Linear(10, 6, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 1)]
    nn.utils.parametrizations.weight_norm(layers[-1])
    model = trained(Ranker(*layers))
    export(model.net, tmp_path)
    assert_scores(torch_saved(tmp_path, model.state_dict()), model, config=ONNX)
    checkpoint = torch_saved(tmp_path, model.state_dict() | {"wide.weight": torch.rand(11, 1)})
    assert "'wide.weight' (float32 [11, 1]) is in neither" in refused(checkpoint, config=ONNX)
    checkpoint = torch_saved(tmp_path, trained(model, steps=1).state_dict())
    for flags in ((), ("--tensor", "users", "--tensor", "films")):
        assert "disagrees with the ONNX head" in refused(checkpoint, *flags, config=ONNX)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_head_may_fuse_a_norm_and_keep_more_bits(tmp_path):
    model = trained(Ranker(nn.Linear(10, 6), nn.BatchNorm1d(6, eps=1e-3), nn.ReLU(), nn.Linear(6, 1)))
    export(nn.Sequential(nn.utils.fuse_linear_bn_eval(*model.net[:2]), *model.net[2:]), tmp_path)
    assert_scores(torch_saved(tmp_path, model.state_dict()), model, config=ONNX)
    halves = converted(torch_saved(tmp_path, copy.deepcopy(model).half().state_dict()), config=ONNX)
    np.testing.assert_allclose(halves.predict(COLUMNS), scores_of(model), atol=0.01)
    model.net[1].running_mean += 0.01
    assert "ONNX head" in refused(torch_saved(tmp_path, model.state_dict()), config=ONNX)
