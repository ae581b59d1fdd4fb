"""`cpu_tbe.torch.convert`, and exports of models as people write them, against PyTorch."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import cpu_tbe
import cpu_tbe.torch
from cpu_tbe.model.heads import HeadInputs, build_head
from cpu_tbe.model.heads.imported import Imported
from tests.parity.quant.models import update_to
from tests.parity.torch import usual_models as usual
from tests.parity.torch.usual_models import ITEMS, assert_matches, built, export, history, randint
from tests.quant.commands import converted

pytestmark = pytest.mark.filterwarnings("ignore")


def live(module, folder, *args, format="fp32", config=None, **kwargs):
    cpu_tbe.torch.convert(module, folder / "live", args, kwargs, format=format, config=config)
    return cpu_tbe.Model.load(folder / "live")


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected.detach().float().reshape(found.shape), rtol=tolerance, atol=tolerance)


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None, z=None):
        return self.function(self, *(value for value in (x, y, z) if value is not None))


@pytest.mark.parametrize("batch", ["dynamic", 1, 16])
@pytest.mark.parametrize("kind", usual.MODELS, ids=lambda kind: kind.__name__)
def test_an_export_by_torchscript(kind, batch, tmp_path):
    module, sizes = built(kind), {} if batch == "dynamic" else {"batch": batch, "dynamic": False}
    model = converted(export(module, tmp_path / "m.onnx", **sizes), "--format", "fp32")
    assert model.describe().engine == "native"
    assert_matches(model, module)


@pytest.mark.parametrize(
    ("kind", "dynamic"), [(usual.NCF, True), (usual.SideTables, True), (usual.SASRec, True), (usual.Encoder, False)]
)
def test_an_export_by_dynamo(kind, dynamic, tmp_path):
    module = built(kind)
    model = converted(export(module, tmp_path / "m.onnx", dynamo=True, batch=8, dynamic=dynamic), "--format", "fp32")
    assert (model.describe().engine, list(model.outputs)) == ("native", ["score"])
    assert_matches(model, module)


@pytest.mark.parametrize(
    ("kind", "batch", "outputs"),
    [
        (usual.TargetAttention, 1, ["click", "buy"]),
        (usual.GRU4Rec, 3, ["output_0", "output_1"]),
        (usual.OneUser, 3, ["score"]),
    ],
)
def test_a_live_module(kind, batch, outputs, tmp_path):
    module = built(kind)
    model = live(module, tmp_path, **module.example(batch, 0))
    assert list(model.outputs) == outputs
    assert_matches(model, module)
    for values in module.state_dict().values():
        values.mul_(1 + torch.rand_like(values) if values.is_floating_point() else 1)
    update_to(model, module)
    assert_matches(model, module)


def test_a_batch_norm_takes_new_statistics_but_no_negative_variance(tmp_path):
    module = built(usual.NCF)
    model = live(module, tmp_path, **module.example(3, 0))
    with pytest.raises(cpu_tbe.BadValue, match="negative variance"):
        model.update(head={"mlp.1.running_var": -np.ones(24)})
    model.update(head={"mlp.1.running_var": module.mlp[1].running_var.mul_(3)})
    assert_matches(model, module)


def test_a_module_in_training_is_read_in_evaluation_mode_and_left_as_it_was(tmp_path):
    module = built(usual.NCF).train()
    module.out.eval()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = live(nn.DataParallel(module), tmp_path, *module.example(4, 0).values())
    assert [name for name, part in module.named_modules() if not part.training] == ["out"]
    assert all(torch.equal(before[key], x) for key, x in module.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    assert all(x.requires_grad and x.grad is None for x in module.parameters())
    assert_matches(model, module.eval())


def test_each_key_of_the_state_dict_leads_to_its_table_or_its_weight(tmp_path):
    module = built(usual.SASRec)
    head = live(module, tmp_path, **module.example(3, 0)).definition.head
    settings, dense = head.parsed(Imported), build_head(head, HeadInputs(0, {}))
    assert settings.state == {key: key for key in module.state_dict()} | {"out.weight": "items.weight"}
    assert (settings.tables, settings.copied) == ({"items.weight": "items"}, ())
    assert {*dense.graph.weights} == {*settings.state.values()} - {"items.weight"}
    for key in dense.graph.weights:
        np.testing.assert_array_equal(dense.tensors[key], module.state_dict()[key])


def test_a_config_as_a_dict_takes_raw_values(tmp_path):
    module, names = built(usual.TargetAttention), ["none", *(f"film {n}" for n in range(1, ITEMS))]
    film = {"vocabulary": names, "unknown": 0}
    features = {"item": film | {"column": "film"}, "seen": film | {"padding": 0, "pad": "right", "keep": "last"}}
    model = live(module, tmp_path, config={"features": features, "outputs": ["buy"]}, **module.example(3, 0))
    found = model.predict({"film": ["film 7", "film 9"], "seen": [["film 3", "new"], names[1:13]]})
    assert_close(found, module(torch.tensor([7, 9]), torch.tensor([[3] + [0] * 9, list(range(3, 13))]))["buy"])


def test_nested_arguments_and_results_are_named_after_their_keys(tmp_path):
    @dataclasses.dataclass
    class Batch:
        user: dict
        item: dict
        label: torch.Tensor

    def forward(self, batch, scale):
        user, item = self.rows(batch.user["id"]), self.rows(batch.item["id"]) * batch.item["boost"][0][:, None]
        return {"towers": {"user": user}, "score": (user * item).sum(1) * scale, "loss": user.square().mean()}

    module = Lambda(forward, rows=nn.Embedding(ITEMS, 4))
    ids, boost = randint(ITEMS, 5, seed=0), torch.rand(5)
    batch = Batch({"id": ids}, {"id": ids.flip(0), "boost": [boost]}, torch.ones(5))
    model = live(module, tmp_path, batch, 0.5)
    columns = {"x.user.id": ids.numpy(), "x.item.id": ids.flip(0).numpy(), "boost_0": boost.numpy()}
    assert model.outputs == {"user": 4, "score": 1}
    assert_close(model.predict_all(columns)["score"], module(batch, 0.5)["score"])
    assert_close(model.predict_all(columns | {"label": [1] * 5})["user"], module.rows(ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_floats(dtype, tmp_path):
    module = built(usual.NCF).to(dtype)
    model = live(module, tmp_path, **module.example(3, 0))
    assert_matches(model, module.float())


def test_embedding_bags_of_every_mode(tmp_path):
    def forward(self, ids, weights):
        return torch.cat([self.total(ids, per_sample_weights=weights), self.mean(ids), self.most(ids)], 1)

    bags = {"total": "sum", "mean": "mean", "most": "max"}
    module = Lambda(
        forward, **{name: nn.EmbeddingBag(ITEMS, 4, mode=mode, padding_idx=0) for name, mode in bags.items()}
    )
    ids, weights = history(9, 1)[0] * (torch.arange(9) > 0)[:, None], torch.randn(9, usual.LENGTH)
    model = live(module, tmp_path, ids[1:4], weights[:3])
    assert sorted(feature.pooling for feature in model.definition.inputs.features.values()) == ["mean", "none", "sum"]
    assert_close(model.predict({"x": ids.numpy(), "y": weights.numpy()}), module(ids, weights))


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("torchscript", {"mode": "mean"}),
        ("torchscript", {"mode": "sum", "include_last_offset": True}),
        ("torchscript", {"mode": "max"}),
        ("live", {"mode": "max", "padding_idx": 5}),
        ("live", {"mode": "sum"}),
        ("live", {"mode": "mean", "padding_idx": 5}),
    ],
)
def test_a_bag_with_offsets_becomes_a_list_for_each_row(way, options, tmp_path):
    def forward(self, ids, offsets, numbers):
        return self.out(torch.cat([self.bag(ids, offsets), numbers], 1))

    def arguments(lists):
        offsets = np.cumsum([0, *map(len, lists)])[: len(lists) + options.get("include_last_offset", 0)]
        return torch.tensor([id for ids in lists for id in ids]), torch.from_numpy(offsets), torch.ones(len(lists), 2)

    module = Lambda(forward, bag=nn.EmbeddingBag(ITEMS, 4, **options), out=nn.Linear(6, 1)).eval()
    example = arguments([[1, 2], [3], [4, 5, 6, 7]])
    if way == "live":
        model = live(module, tmp_path, *example)
    else:
        axes = {"x": [0], "y": [0], "z": [0]}
        torch.onnx.export(module, example, tmp_path / "m.onnx", input_names=[*axes], dynamic_axes=axes, dynamo=False)
        model = converted(tmp_path / "m.onnx", "--format", "fp32")
    lists = [[5, 9], [], list(range(100)), [5]]
    assert (list(model.describe().columns), model.describe().engine) == (["x", "z"], "native")
    assert_close(model.predict({"x": lists, "z": np.ones((4, 2))}), module(*arguments(lists)))


@pytest.mark.parametrize(("dynamo", "padding"), [(False, None), (True, 0)])
def test_the_loop_of_an_exported_bag_becomes_a_pooled_feature(dynamo, padding, tmp_path):
    module, ids = nn.EmbeddingBag(ITEMS, 4, padding_idx=padding).eval(), history(5, 0)[0]
    axes = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"ids": [0]}}
    torch.onnx.export(module, (ids,), tmp_path / "m.onnx", input_names=["ids"], dynamo=dynamo, verbose=False, **axes)
    model = converted(tmp_path / "m.onnx", "--format", "fp32")
    feature = model.definition.inputs.features["ids"]
    assert (feature.pooling, feature.padding) == ("mean", padding)
    assert_close(model.predict({"ids": ids[:, :3].numpy()}), module(ids[:, :3]))


@pytest.mark.parametrize(
    ("forward", "options", "reason"),
    [
        (lambda self, x: self.rows(x) - self.rows(x).mean(0), {}, "not independent"),
        (lambda self, x: self.rows(x), {"max_norm": 1.0}, "max_norm"),
        (lambda self, x: self.rows(x) * (2 if x.max().item() < 190 else 1), {}, "become Python numbers"),
        (lambda self, x: self.rows(torch.from_numpy(x.numpy() // 2)), {}, "cannot be converted"),
    ],
)
def test_what_cannot_be_served_is_refused(forward, options, reason, tmp_path):
    module = Lambda(forward, rows=nn.Embedding(ITEMS, 4, **options))
    before = module.rows.weight.clone()
    with pytest.raises(cpu_tbe.Error, match=reason):
        live(module, tmp_path, torch.tensor([1, 2, 3]))
    assert not list(tmp_path.iterdir()) and torch.equal(before, module.rows.weight) and module.training


def test_a_loop_over_the_rows_is_refused_by_its_line_and_the_way_out_converts(tmp_path):
    """As RecBole's BERT4Rec marks the end of each history."""

    def looped(self, x):
        marked = x.clone()
        for row, length in enumerate((x > 0).sum(1)):
            marked[row][length] = 1
        return self.rows(marked).sum((1, 2))

    def at_once(self, x):
        return self.rows(torch.where(torch.arange(4) == (x > 0).sum(1, keepdim=True), 1, x)).sum((1, 2))

    rows, ids = nn.Embedding(ITEMS, 4), torch.tensor([[5, 0, 0, 0], [2, 3, 4, 0], [7, 8, 0, 0]])
    line = looped.__code__.co_firstlineno + 3
    with pytest.raises(cpu_tbe.Error, match=f"test_convert.py, line {line} runs once for each row"):
        live(Lambda(looped, rows=rows), tmp_path, ids)
    model = live(Lambda(at_once, rows=rows), tmp_path, ids)
    assert_close(model.predict({"x": ids.numpy()}), Lambda(looped, rows=rows)(ids))
