"""Modules that are easy to import almost right: windows, masks, times, ids as outputs, tied tables and bad rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cpu_tbe
from cpu_tbe.torch import exporting
from tests.parity.torch.test_convert import Lambda, assert_close, live
from tests.parity.torch.usual_models import randint
from tests.quant.commands import converted, normal, refused, run

pytestmark = pytest.mark.filterwarnings("ignore")
ITEMS, DIM, IDS = 100, 8, torch.tensor([1, 2, 3])


def module_of(forward, rows=ITEMS, buffers=(), **parts):
    torch.manual_seed(0)
    module = Lambda(forward, emb=nn.Embedding(rows, DIM), **parts).eval()
    for name, values in dict(buffers).items():
        module.register_buffer(name, values)
    return module


def exported(module, folder, *example, lengths=False):
    axes = {
        name: dict(enumerate(["batch", "steps"][: 1 + lengths][: x.dim()]))
        for name, x in zip("xyz", example, strict=False)
    }
    torch.onnx.export(module, example, folder / "m.onnx", input_names=[*axes], dynamic_axes=axes, dynamo=False)
    return folder / "m.onnx"


def imported(module, folder, *example, lengths=False, config=None):
    model = converted(exported(module, folder, *example, lengths=lengths), "--format", "fp32", config=config)
    assert model.describe().engine == "native", model.describe().engine_reason
    return model


def scores(model, *args):
    return model.predict({name: x.numpy() for name, x in zip("xyz", args, strict=False)})


def masked_mean(rows, kept):
    return (rows * kept[..., None]).sum(1) / kept.sum(1, keepdim=True).clamp(min=1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, h: self.emb(h[:, -50:]).mean(1),
        lambda self, h: self.emb(h[:, -10:]).mean(1),
        lambda self, h: masked_mean(self.emb(h), (torch.arange(-h.size(1), 0) >= -50) & (h > 0)),
    ],
)
def test_a_window_of_a_history(forward, tmp_path):
    model = imported(module := module_of(forward), tmp_path, randint(ITEMS, 3, 6, seed=0), lengths=True)
    for length in (1, 10, 80):
        assert_close(scores(model, h := randint(ITEMS, 4, length, seed=1)), module(h))


def test_one_blocked_id_among_many(tmp_path):
    allowed = {"allowed": torch.arange(100_000) != 777}
    module = module_of(lambda self, h: masked_mean(self.emb(h), self.allowed[h]), 100_000, allowed)
    h = torch.tensor([[5, 777, 9], [777] * 3])
    assert_close(scores(imported(module, tmp_path, h, lengths=True), h), module(h))


def test_a_bag_whose_weights_are_clamped(tmp_path):
    def forward(self, h, w):
        return self.bag(h, per_sample_weights=w.clamp(max=30))

    module, h = Lambda(forward, bag=nn.EmbeddingBag(ITEMS, DIM, mode="sum")).eval(), randint(ITEMS, 3, 4, seed=0)
    for model in (imported(module, tmp_path, h, h / 9), live(module, tmp_path, h, h / 9)):
        assert_close(scores(model, h, h / 2), module(h, h / 2), 1e-4)


@pytest.mark.parametrize("divisor", [lambda h: h.size(1), lambda h: (h > 0).sum(1, keepdim=True).clamp(1, 50)])
def test_a_bag_takes_other_lengths_only_if_the_whole_module_does(divisor, tmp_path):
    module = Lambda(
        lambda self, h: self.bag(h) / divisor(h), bag=nn.EmbeddingBag(ITEMS, DIM, mode="sum", padding_idx=0)
    )
    with pytest.raises(cpu_tbe.InvalidInput, match="uses the length of 'x'"):
        live(module, tmp_path, h := randint(ITEMS, 3, 4, seed=0))
    cpu_tbe.torch.convert(module, tmp_path / "1", h, format="fp32", dynamic=["x"])
    assert_close(scores(cpu_tbe.Model.load(tmp_path / "1"), h := randint(ITEMS, 3, 80, seed=0)), module(h))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_exported_bags_with_fixed_offsets(mode, tmp_path):
    def forward(self, h):
        return self.bag(h) + self.bag(h.flatten(), torch.arange(0, h.numel(), 4))

    module, h = Lambda(forward, bag=nn.EmbeddingBag(ITEMS, DIM, mode=mode)).eval(), randint(ITEMS, 9, 4, seed=0)
    assert_close(scores(imported(module, tmp_path, h[:3]), h), module(h))


@pytest.mark.parametrize(
    ("dtype", "age"),
    [
        (torch.float64, lambda now, then, m: (now - then) * m),
        (torch.int64, lambda now, then, m: (now.double() - then.double()) * m),
        (torch.int64, lambda now, then, m: (now - torch.where(m > 0, then, now)).float()),
    ],
)
def test_times_keep_their_digits(dtype, age, tmp_path):
    def forward(self, item, times, m):
        return self.emb(item) * torch.log1p(age(*times.unbind(1), m)).float()[:, None]

    module, times = module_of(forward), torch.tensor([[1_700_000_005, 1_700_000_000]] * 3, dtype=dtype)
    arguments = IDS, times, torch.tensor([1.0, 0.5, 0.0])
    assert_close(scores(imported(module, tmp_path, *arguments), *arguments), module(*arguments))


def test_ids_as_an_output(tmp_path):
    skus = {"skus": 100_000_001 + torch.arange(DIM) + 2**60 * (torch.arange(DIM) % 2)}
    module, items = module_of(lambda self, x: self.skus[self.emb(x).topk(2).indices], buffers=skus), torch.arange(ITEMS)
    np.testing.assert_array_equal(scores(imported(module, tmp_path, IDS), items), module(items).numpy(), strict=True)


def test_a_bucket_by_a_fourth_root(tmp_path):
    module = module_of(lambda self, x: self.emb(torch.floor(x.clamp(0, 1e6) ** 0.25).long()))
    x = torch.tensor([2400.0, 2401.0, 6561.0, 10_000.0])
    assert_close(scores(imported(module, tmp_path, x), x), module.emb(torch.tensor([6, 7, 9, 10])))


def test_raw_item_features_keep_their_digits_by_default(tmp_path):
    def forward(self, x):
        return torch.sigmoid(((self.facts[x] - self.facts.mean(0)) / self.facts.std(0)).sum(1) + self.emb(x).mean(1))

    facts = torch.rand(ITEMS, 16, generator=torch.manual_seed(1)) * torch.tensor([20_000, 0.1, *[5] * 14])
    module, items = module_of(forward, buffers={"facts": facts}), torch.arange(ITEMS)
    assert_close(scores(converted(exported(module, tmp_path, IDS)), items), module(items), 0.02)


@pytest.mark.parametrize("way", [imported, live])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.emb(x) @ self.emb.weight[10:].T,
        lambda self, x: nn.functional.linear(self.emb(x[:, None]), self.emb.weight),
        lambda self, x: (self.emb(torch.arange(ITEMS)) + self.side(self.facts))[x],
    ],
    ids=["a slice", "a tied output layer", "side features"],
)
def test_an_update_reaches_every_use_of_a_table(forward, way, tmp_path):
    module = module_of(forward, buffers={"facts": torch.from_numpy(normal(ITEMS, 3))}, side=nn.Linear(3, DIM))
    model, items = way(module, tmp_path, IDS), torch.tensor([3, 40])
    assert all(x.size < ITEMS for x in model.definition.head.tensors.values() if x.dtype == np.float32)
    (table,) = model.tbe.tables.keys() - {"facts"}  # the exporter names what it has folded
    model.update({table: ([40], row := normal(1, DIM))})
    module.emb.weight.data[40] = torch.from_numpy(row)
    assert_close(scores(model, items), module(items))


def test_each_items_genres_follow_its_key(tmp_path):
    genres = randint(12, ITEMS, 3, seed=0)
    module = module_of(
        lambda self, x: self.emb(x) + self.kinds(self.genres[x]).sum(1),
        buffers={"genres": genres},
        kinds=nn.Embedding(12, DIM),
    )
    keys = [f"film {n}" for n in range(ITEMS)]
    config = {"features": {"x": {"vocabulary": keys}}, "tables": {"emb": {"capacity": 200}}}
    model = live(module, tmp_path, IDS, config=config, format="int8")
    assert model.tbe.tables["genres"].format == "fp32"
    assert_close(model.predict({"x": keys}), module(torch.arange(ITEMS)), 0.05)
    row = normal(1, DIM)
    model.update({"emb": {"keys": ["new"], "rows": row}, "genres": {"keys": ["new"], "rows": [[11, 0, 4]]}})
    assert_close(
        model.predict({"x": ["new"]}), torch.from_numpy(row) + module.kinds(torch.tensor([11, 0, 4])).sum(0), 0.05
    )


@pytest.mark.parametrize("exporter", exporting.EXPORTERS)
def test_side_features_follow_a_key(exporter, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "EXPORTERS", {exporter: exporting.EXPORTERS[exporter]})

    def forward(self, x):
        return (self.emb(torch.arange(ITEMS)) + self.side(self.facts))[x]

    module = module_of(forward, buffers={"facts": torch.from_numpy(normal(ITEMS, 3))}, side=nn.Linear(3, DIM))
    config = {"features": {"x": {"vocabulary": list(range(500, 600))}}, "tables": {"emb": {"capacity": 200}}}
    model, rows = live(module, tmp_path, IDS, config=config), {"emb": normal(1, DIM), "facts": normal(1, 3)}
    model.update({name: {"keys": [7], "rows": row} for name, row in rows.items()})
    new = torch.from_numpy(rows["emb"]) + module.side(torch.from_numpy(rows["facts"]))
    assert_close(model.predict({"x": [7, 501, 502, 503]}), torch.cat([new, module(IDS)]))


def test_a_recurrent_model_that_scales_by_the_batch_is_refused(tmp_path):
    def forward(self, h, x):
        return self.gru(self.emb(h))[0][:, -1].sum(1) + (y := x / 1000) / y.abs().max().clamp(min=5)

    module = module_of(forward, gru=nn.GRU(DIM, DIM, batch_first=True))
    assert "rows are not independent" in refused(exported(module, tmp_path, randint(ITEMS, 3, 5, seed=0), IDS / 2))


def last_step(self, h, length):
    return self.emb(h).gather(1, (length - 1)[:, None, None].expand(-1, 1, DIM))


def packed(self, h, length):
    steps, state = self.gru(pack_padded_sequence(self.emb(h), length, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(steps)[0].sum(0) + state[-1]


@pytest.mark.parametrize(
    ("forward", "bad"), [(last_step, 0), (lambda self, h, n: self.emb(h // n[:, None]), 0), (packed, 6), (packed, 0)]
)
def test_a_row_on_which_the_module_fails_is_refused_alone(forward, bad, tmp_path):
    module, h = module_of(forward, gru=nn.GRU(DIM, DIM, batch_first=True)), randint(ITEMS, 3, 5, seed=0)
    model = imported(module, tmp_path, h, IDS)
    assert_close(scores(model, h, IDS), module(h, IDS))
    with pytest.raises(cpu_tbe.InvalidInput, match="column 'y', row 1"):
        scores(model, h, torch.tensor([1, bad, 5]))
    rows, out, rejects = (tmp_path / f"{name}.jsonl" for name in ("rows", "out", "rejects"))
    rows.write_text("".join(f'{{"x": [1, 2, 3, 4, 5], "y": {y}}}\n' for y in (1, bad, 5)))
    run("convert", tmp_path / "m.onnx", tmp_path / "1")
    run("score", tmp_path / "1", rows, out, "--rejects", rejects)
    assert [len(path.read_text().splitlines()) for path in (out, rejects)] == [2, 1]
