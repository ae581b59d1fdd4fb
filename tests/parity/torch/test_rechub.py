"""The models of torch-rechub, exported as they come, against PyTorch."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

import cpu_tbe
import cpu_tbe.torch
from tests.quant.commands import converted, refused

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, DIM, LENGTH, TASKS = 120, 8, 6, ["classification"] * 2


def mlp(*dims):
    return {"dims": list(dims), "dropout": 0.1, "activation": "relu"}


def sequence(name, shared_with=None, pooling="concat"):
    return SequenceFeature(name, ROWS, DIM, pooling=pooling, shared_with=shared_with, padding_idx=0)


def features():
    """Each model needs its own, as a feature keeps the table that is first made for it."""
    user, item = ([SparseFeature(f"{side}{n}", ROWS, DIM) for n in range(3)] for side in "ui")
    dense, sparse = [DenseFeature(f"d{n}") for n in range(3)], user + item
    return SimpleNamespace(
        user=user,
        item=item,
        dense=dense,
        sparse=sparse,
        flat=sparse + dense,
        rest=user + item[2:],
        linear=[SparseFeature(feature.name, ROWS, 1) for feature in sparse],
        crossed=[SparseFeature(feature.name, ROWS * len(sparse), DIM) for feature in sparse],
        history=[sequence(f"h{n}", f"i{n}") for n in range(2)],
        negatives=[sequence(f"n{n}", f"i{n}") for n in range(2)],
        pooled=[sequence("h0", "i0", "mean")],
    )


def towers(f):
    return f.user, f.history[:1], f.item[:1], f.negatives[:1]


MODELS = {
    "AFM": lambda f: ranking.AFM(f.sparse, DIM),
    "AutoInt": lambda f: ranking.AutoInt(f.sparse, f.dense, mlp_params=mlp(16)),
    "BST": lambda f: ranking.BST(f.rest, f.history, f.item[:2], mlp(16), nhead=2),
    "DCN": lambda f: ranking.DCN(f.flat, 2, {"dims": [16]}),
    "DCNv2": lambda f: ranking.DCNv2(f.flat, 2, mlp(16), use_low_rank_mixture=False),
    "DCNv2 mixture": lambda f: ranking.DCNv2(f.flat, 2, mlp(16), low_rank=8, num_experts=2),
    "DeepFFM": lambda f: ranking.DeepFFM(f.linear, f.crossed, DIM, mlp(16)),
    "DeepFM": lambda f: ranking.DeepFM(f.flat, f.sparse, mlp(16, 16)),
    "DIEN": lambda f: ranking.DIEN(f.rest, f.history, f.negatives, f.item[:2], {"dims": [16]}),
    "DIN": lambda f: ranking.DIN(f.rest, f.history, f.item[:2], {"dims": [16]}, {"dims": [8]}),
    "EDCN": lambda f: ranking.EDCN(f.sparse, 2, mlp(16)),
    "FatDeepFFM": lambda f: ranking.FatDeepFFM(f.linear, f.crossed, DIM, 2, mlp(16)),
    "FiBiNet": lambda f: ranking.FiBiNet(f.sparse, mlp(16)),
    "WideDeep": lambda f: ranking.WideDeep(f.dense, f.sparse, mlp(16)),
    "AITM": lambda f: multi_task.AITM(f.flat, 2, mlp(16), [mlp(8), mlp(8)]),
    "ESMM": lambda f: multi_task.ESMM(f.user, f.item, mlp(16), mlp(16)),
    "MMOE": lambda f: multi_task.MMOE(f.flat, TASKS, 3, mlp(16), [mlp(8), mlp(8)]),
    "PLE": lambda f: multi_task.PLE(f.flat, TASKS, 2, 2, 1, mlp(16), [mlp(8), mlp(8)]),
    "SharedBottom": lambda f: multi_task.SharedBottom(f.flat, TASKS, mlp(16), [mlp(8), mlp(8)]),
    "ComirecDR": lambda f: matching.ComirecDR(*towers(f), LENGTH),
    "ComirecSA": lambda f: matching.ComirecSA(*towers(f)),
    "DSSM": lambda f: matching.DSSM(f.user + f.pooled, f.item, mlp(16), mlp(16)),
    "FaceBookDSSM": lambda f: matching.FaceBookDSSM(f.user, f.item[:1], f.item[1:2], mlp(16), mlp(16)),
    "GRU4Rec": lambda f: matching.GRU4Rec(*towers(f), mlp(DIM)),
    "NARM": lambda f: matching.NARM(sequence("h0"), 8, 0.1, 0.1),
    "SASRec": lambda f: matching.SASRec([sequence("seq"), sequence("pos", "seq"), sequence("neg", "seq")], LENGTH),
    "SINE": lambda f: matching.SINE(["h0"], ["i0"], ["n0"], ROWS, DIM, 16, 5, 2, LENGTH),
    "STAMP": lambda f: matching.STAMP(sequence("h0"), 0.3, 0.3),
    "YoutubeDNN": lambda f: matching.YoutubeDNN(f.user + f.pooled, f.item[:1], f.negatives[:1], mlp(DIM)),
}


class Columns(dict):
    """Makes up each column that a model asks for."""

    def __init__(self, count, seed):
        self.count, self.rng = count, np.random.default_rng(seed)
        self.kept = np.arange(LENGTH) <= np.arange(count)[::-1, None] % LENGTH
        self.kept[0] = True

    def __missing__(self, name):
        if name[0] == "d":
            values = self.rng.random(self.count, np.float32)
        elif name[0] in "ui":
            values = self.rng.integers(ROWS, size=self.count)
        else:
            values = self.rng.integers(1, ROWS, (self.count, LENGTH)) * self.kept
        return self.setdefault(name, torch.from_numpy(values))


class Positional(torch.nn.Module):
    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values):
        return scores(self.module(dict(zip(self.names, values, strict=True))))


def scores(result):
    """Without DIEN's loss, which PyTorch cannot export."""
    return tuple(x for x in result if x.dim()) if isinstance(result, tuple) else (result,)


def built(make):
    torch.manual_seed(0)
    module = make(features())
    with torch.no_grad():  # the library starts its rows near zero, which would hide mistakes
        for part in module.modules():
            if isinstance(part, torch.nn.Embedding):
                part.weight.normal_(0, 0.3)
            if isinstance(part, torch.nn.BatchNorm1d):
                part.running_mean.normal_(0, 0.1), part.running_var.uniform_(0.2, 0.6)
            if isinstance(getattr(part, "w", None), torch.nn.Parameter):  # which it leaves as the memory was
                part.w.normal_(0, 0.3)
    module.eval()(example := Columns(3, 0))
    return module, dict(example)


def exported(module, example, folder):
    names, axes = list(example), {name: {0: "batch"} for name in example}
    arguments = tuple(example.values())
    torch.onnx.export(
        Positional(module, names).eval(),
        arguments,
        folder / "m.onnx",
        input_names=names,
        dynamic_axes=axes,
        dynamo=False,
    )
    return folder / "m.onnx"


def assert_matches(model, module, columns):
    expected, known = scores(module(columns)), model.describe().columns
    found = model.predict_all({name: x.numpy() for name, x in columns.items() if name in known})
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().reshape(ours.shape), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_an_export_converts_with_no_glue(name, tmp_path):
    module, example = built(MODELS[name])
    model = converted(exported(module, example, tmp_path), "--format", "fp32")
    assert model.describe().engine == "native", model.describe().engine_reason
    assert_matches(model, module, Columns(37, 1))


def test_routing_from_random_numbers_is_refused(tmp_path):
    assert "random numbers" in refused(exported(*built(lambda f: matching.MIND(*towers(f), LENGTH)), tmp_path))


def test_in_batch_negatives_are_refused_but_a_tower_converts(tmp_path):
    module, example = built(lambda f: matching.YoutubeSBC(f.user, f.item, f.dense[:1], mlp(8), mlp(8), 3, 1))
    refused(exported(module, example, tmp_path))
    module.mode = "user"
    assert_matches(converted(exported(module, example, tmp_path), "--format", "fp32"), module, Columns(37, 1))


@pytest.mark.parametrize("name", ["DSSM", "DIEN", "FatDeepFFM"])
def test_a_live_module_converts_by_whichever_exporter_can_take_it(name, tmp_path):
    module, example = built(MODELS[name])
    cpu_tbe.torch.convert(module, tmp_path / "1", args=(example,), format="fp32")
    model, columns = cpu_tbe.Model.load(tmp_path / "1"), Columns(37, 1)
    assert (model.outputs, model.describe().engine) == ({"score": 1}, "native")
    assert_matches(model, module, columns)
    columns["h0"] = torch.zeros_like(columns["h0"])  # no row has a history
    assert_matches(model, module, Columns(37, 1) | {k: v for k, v in columns.items() if k in example})


def test_every_model_is_here_and_in_the_docs():
    assert {*ranking.__all__, *multi_task.__all__, *matching.__all__} <= {*MODELS, "MIND", "YoutubeSBC"}
    words = (Path(__file__).parents[3] / "docs/guides/bring-a-model.md").read_text().replace(",", " ").split()
    assert {name.split()[0] for name in MODELS} <= {*words}
