"""What an export would get wrong without a word: Python branches, masked attention, dropout and fixed lengths."""

import inspect
import logging
import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cpu_tbe
import cpu_tbe.torch
from cpu_tbe.torch import exporting
from tests.parity.torch.test_convert import Lambda, assert_close

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [7, 0, 0, 0]])
CHEAP, DEAR = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, 9000.0, 3.0])


@pytest.fixture(params=exporting.EXPORTERS)
def exporter(request, monkeypatch):
    monkeypatch.setattr(exporting, "EXPORTERS", {request.param: exporting.EXPORTERS[request.param]})


@pytest.fixture
def torchscript(monkeypatch):
    monkeypatch.setattr(exporting, "EXPORTERS", {"TorchScript": exporting.with_torchscript})


def module_of(forward, **parts):
    torch.manual_seed(0)
    return Lambda(forward, rows=nn.Embedding(20, 8), **parts).eval()


def live(module, folder, *args, **options):
    cpu_tbe.torch.convert(module, folder / "1", args, format="fp32", **options)
    return cpu_tbe.Model.load(folder / "1")


def assert_scores(model, module, *args):
    assert_close(model.predict({name: x.numpy() for name, x in zip("xyz", args, strict=False)}), module(*args))


def line_of(function):
    """The place of the line that is marked, or else of the first."""
    lines, first = inspect.getsourcelines(function)
    return re.escape(f"{__file__}, line {first + next((n for n, x in enumerate(lines) if '# here' in x), 0)}:")


def doubled_if_dear(self, ids, price):
    score = self.rows(ids).sum(1)
    if (price > 5000).any():  # here
        score = score * 2
    return score


def only_if_both(self, ids, price):
    dear, free = bool((price > 5000).any()), bool((price < -5000).any())  # here
    return self.rows(ids).sum(1) * (2 if dear and free else 1)


def writes_under_another_mask(self, ids, price):
    score = self.rows(ids).sum(1)
    if (price > 5000).any():  # here
        score[price > 4000] = 0
    return score


def writes_through_a_view(self, ids, price):
    score = self.rows(ids).sum(1)
    if (price > 5000).any():  # here
        score[:, 0].zero_()
    return score


def catches_its_check(self, ids, price):
    try:
        assert price.max().item() < 5000  # here
    except AssertionError:
        return self.rows(ids).mean(1)
    return self.rows(ids).sum(1)


def counts_a_selection(self, ids, price):
    if price[price > 5000].shape[0] > 1:  # here
        return self.rows(ids).mean(1)
    return self.rows(ids).sum(1)


FROZEN = {
    "any": doubled_if_dear,
    "both": only_if_both,
    "mask": writes_under_another_mask,
    "view": writes_through_a_view,
    "caught": catches_its_check,
    "shape": counts_a_selection,
    "item": lambda self, ids, price: self.rows(ids).sum(1) * max(1, price.max().item() // 5000),
    "int": lambda self, ids, _: self.rows(ids[:, : int((ids > 0).sum(1).max())]).sum(1),
    "tolist": lambda self, ids, price: self.rows(ids).sum(1) * torch.tensor([[x // 5000 + 1] for x in price.tolist()]),
    "len": lambda self, ids, price: self.rows(ids).sum(1) * (1 + len(price[price > 5000])),
    "loop": lambda self, ids, price: sum((x for x in price[price > 5000]), self.rows(ids).sum(1)),
    "ways": lambda self, ids, _: self.rows(ids).sum(1) * sum(1 for id in ids.ravel() if id == 19),
    "unique": lambda self, ids, price: self.rows(ids).sum(1) * math.sqrt((price > 5000).unique().numel()),
    "data": lambda self, ids, price: self.rows(ids).sum(1) * (price.data[:, None] < 5000),
}


@pytest.mark.parametrize("price", [CHEAP, DEAR], ids=["cheap", "dear"])
@pytest.mark.parametrize("name", FROZEN)
def test_what_a_trace_would_freeze_is_refused_by_its_line(name, price, torchscript, tmp_path):
    with pytest.raises(cpu_tbe.InvalidInput, match=f"{line_of(FROZEN[name])}.*torch.where"):
        live(module_of(FROZEN[name]), tmp_path, IDS, price)
    assert not list(tmp_path.iterdir())


def test_neither_exporter_takes_a_branch_but_the_advice_works(tmp_path):
    def chosen(self, ids, price):
        return self.rows(ids).sum(1) * torch.where(price > 5000, 2, 1)[:, None]

    with pytest.raises(cpu_tbe.InvalidInput, match=line_of(doubled_if_dear)):
        live(module_of(doubled_if_dear), tmp_path, IDS, CHEAP)
    assert_scores(live(module := module_of(chosen), tmp_path, IDS, CHEAP), module, IDS, DEAR)


@pytest.mark.parametrize("price", [CHEAP, DEAR], ids=["cheap", "dear"])
def test_a_shortcut_around_a_masked_write_is_always_taken(price, torchscript, tmp_path):
    def forward(self, ids, price):
        score, dear = self.rows(ids).sum(1), price > 5000
        if dear.any():
            score[dear] = 0.5
        return score

    model = live(module := module_of(forward), tmp_path, IDS, price)
    for prices in (CHEAP, DEAR):
        assert_scores(model, module, IDS, prices)


def test_checks_and_branches_that_reach_no_output_convert(torchscript, tmp_path, caplog):
    def fail():
        raise ValueError("NaN")

    def forward(self, ids, price):
        assert ids.min() >= 0 and int(ids.max()) < 20, "no such id"
        highest = price.max().item()
        if highest > 1e30:
            raise ValueError(f"{highest} is too much")
        if price.isnan().any():
            fail()
        loss = price.sum() if (price > 5000).any() else price.mean()
        return self.rows(ids).sum(1) * price[:, None].sign(), loss

    with caplog.at_level(logging.INFO, "cpu_tbe"):
        model = live(module := module_of(forward), tmp_path, IDS, CHEAP)
    assert_close(model.predict({"x": IDS.numpy(), "y": DEAR.numpy()}), module(IDS, DEAR)[0])
    assert caplog.text.count("does not repeat that check") == 3


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (lambda self, x: F.scaled_dot_product_attention(*[self.rows(x)] * 3, dropout_p=0.3).sum(1), "dropout_p=0.3"),
        (lambda self, x: F.dropout(self.rows(x), 0.25).sum(1), "dropout with p=0.25"),
    ],
)
def test_dropout_that_ignores_evaluation_mode_is_named(forward, named, tmp_path):
    with pytest.raises(cpu_tbe.InvalidInput, match=f"{line_of(forward)}.*{named}.*self.training"):
        live(module_of(forward), tmp_path, IDS)


def encoded(self, ids):
    causal = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool).triu(1)
    return self.encoder(self.rows(ids), causal, ids == 0)[:, -1]


def attended(self, ids):
    return self.attention(*[self.rows(ids)] * 3, key_padding_mask=ids == 0, need_weights=False)[0].sum(1)


def scaled(self, ids):
    return F.scaled_dot_product_attention(*[self.rows(ids)] * 3, (ids != 0)[:, None], scale=0.2).sum(1)


@pytest.mark.parametrize("forward", [encoded, attended, scaled])
def test_attention_over_nothing_but_padding_is_as_in_pytorch(forward, exporter, tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    module = module_of(forward, encoder=encoder, attention=nn.MultiheadAttention(8, 2, batch_first=True))
    ids = torch.tensor([[0, 0, 0, 0], [0, 0, 3, 4], [1, 0, 2, 0], [5, 6, 7, 8]])
    assert module(ids).isfinite().all()
    assert_scores(live(module, tmp_path, IDS), module, ids)


def test_a_row_of_the_example_that_we_refuse_fails_the_conversion(torchscript, tmp_path):
    ids = torch.arange(100) % 20
    ids[77] = -2
    with pytest.raises(cpu_tbe.InvalidInput, match=r"refuses the example.*77"):
        live(module_of(lambda self, x: self.rows.weight[x]), tmp_path, ids)


@pytest.mark.parametrize(
    ("forward", "other"),
    [
        (
            lambda self, x, t: self.rows(x)[:, 0] + torch.log1p((t[:, 0] - t[:, 1]).abs()),
            torch.tensor([[1.7e9 + 5, 1.7e9]], dtype=torch.float64),
        ),
        (lambda self, x, sku: (self.rows(x)[:, 0] > -99) * sku[:, 0], torch.tensor([[100_000_005, 0]])),
    ],
    ids=["float64", "int64"],
)
def test_the_example_is_compared_whole_and_in_its_own_types(forward, other, torchscript, tmp_path):
    ids, values = torch.arange(100) % 20, torch.cat([torch.ones_like(other)] * 99 + [other])
    try:
        model = live(module := module_of(forward), tmp_path, ids, values)
    except cpu_tbe.InvalidInput as error:
        assert "row 99 of the example" in str(error)
    else:
        found = model.predict({"x": ids.numpy(), "y": values.numpy()})
        np.testing.assert_allclose(found.astype(np.float64), module(ids, values).detach(), rtol=0, atol=1e-5)


def test_lengths_that_vary(exporter, tmp_path):
    def forward(self, ids, weights, item):
        batch, length = ids.shape
        assert length <= 5000
        steps = self.rows(ids) * weights.view(batch, length, 1) / (1 + torch.arange(length))[:, None]
        attention = (steps @ self.rows(item)[..., None] / math.sqrt(steps.size(-1))).softmax(1)
        return (attention * steps).sum(1)

    model = live(module := module_of(forward), tmp_path, IDS, torch.rand(3, 4), IDS[:, 0], dynamic=["x", "y"])
    for length in (1, 4, 33):
        assert_scores(model, module, torch.randint(20, (5, length)), torch.rand(5, length), torch.arange(5))


@pytest.mark.parametrize(
    ("forward", "dynamic", "reason"),
    [
        (lambda self, x: self.rows(x).sum(1), "history", "column 'history'"),
        (lambda self, x: self.rows(x).sum(1) / (2 if x.size(1) > 900 else 1), "x", "takes a branch"),
        (lambda self, x: sum(self.rows(x[:, n]) for n in range(x.shape[1])), "x", "count of a loop"),
        (lambda self, x: self.rows(x).flatten(1) @ torch.ones(32), "x", "only at the example's length"),
    ],
)
def test_a_length_that_cannot_vary_is_refused(forward, dynamic, reason, torchscript, tmp_path):
    with pytest.raises(cpu_tbe.InvalidInput, match=reason):
        live(module_of(forward), tmp_path, IDS, dynamic=[dynamic])
