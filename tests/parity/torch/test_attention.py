"""Attention against PyTorch: at real sizes with every kind of padding, and where a mask is not what it seems."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cpu_tbe
from tests.graph.exports import compiled, graph_of
from tests.parity.torch.exporters import exported
from tests.parity.torch.test_convert import Lambda
from tests.parity.torch.test_exports import live, torchscript  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
ITEMS, DIM, LENGTH = 300, 128, 200
WEIGHTS = {
    "boolean": lambda scores, seen: scores.masked_fill(~seen, -1e9).softmax(-1),
    "additive": lambda scores, seen: (scores + (1 - seen.float()) * torch.finfo(torch.float32).min).softmax(-1),
    "infinite": lambda scores, seen: (scores + torch.where(seen, 0, -math.inf)).softmax(-1).nan_to_num(),
    "multiplied": lambda scores, seen: F.silu(scores) * seen / LENGTH,
}


def padded(length):
    """Nowhere, on the left, on the right, in the middle, everywhere, but for either end, and here and there."""
    rng, at = np.random.default_rng(length), np.arange(length)
    middle, scattered = (at > length * 0.2) & (at < length * 0.8), rng.random(length) < 0.5
    padding = np.stack([at < 0, at < length * 0.6, at > length * 0.3, middle, at >= 0, at < at[-1], at > 0, scattered])
    return {"history": rng.integers(1, ITEMS, padding.shape) * ~padding, "item": rng.integers(1, ITEMS, len(padding))}


def tensors(columns):
    return [torch.as_tensor(x) for x in columns.values()]


def assert_like_pytorch(predict, module, columns):
    """As it is, and with each history in `context`."""
    candidates = columns["item"][:2]
    with torch.no_grad():
        np.testing.assert_allclose(predict(columns, None), module(*tensors(columns)), atol=5e-5)
        for history in columns["history"]:
            found = predict({"item": candidates}, {"history": history.tolist()})
            repeated = {"history": np.tile(history, (2, 1)), "item": candidates}
            np.testing.assert_allclose(found, module(*tensors(repeated)), atol=5e-5)


class Transformer(nn.Module):
    """A causal one reads the last position, and any other the mean of the real ones."""

    def __init__(self, mask, causal):
        super().__init__()
        self.weights, self.causal = WEIGHTS[mask], causal
        self.items, self.positions = nn.Embedding(ITEMS, DIM), nn.Embedding(LENGTH, DIM)
        self.inward = nn.ModuleList(nn.Linear(DIM, 3 * DIM) for _ in range(2))
        self.outward = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(2))
        self.norm, self.score = nn.LayerNorm(DIM), nn.Linear(DIM, 2)

    def forward(self, history, item):
        (batch, length), is_real = history.shape, history != 0
        at, seen = torch.arange(length), is_real[:, None, None]
        seen = seen & (at <= at[:, None]) if self.causal else seen
        x = self.items(history) + self.positions(at)
        for inward, outward in zip(self.inward, self.outward, strict=True):
            q, k, v = inward(x).view(batch, length, 3, 2, DIM // 2).permute(2, 0, 3, 1, 4)
            mixed = self.weights(q @ k.transpose(-1, -2) / 8, seen) @ v
            x = self.norm(x + outward(mixed.transpose(1, 2).reshape(batch, length, DIM)).relu())
        mean = (x * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True).clamp(min=1)
        return self.score((x[:, -1] if self.causal else mean) * self.items(item))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", WEIGHTS)
def test_real_sizes_with_any_padding(mask, causal, torchscript, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    module, columns = Transformer(mask, causal).eval(), padded(LENGTH)
    varies = causal != (mask in ("boolean", "multiplied"))
    model = live(module, tmp_path, *(x[:2] for x in tensors(columns)), dynamic=["history"] * varies)
    assert_like_pytorch(model.predict, module, columns)

    rows = [{name: x[row : row + 1] for name, x in columns.items()} for row in range(8)]
    if varies:
        rows += [{name: x[length % 8 :][:1] for name, x in padded(length).items()} for length in range(1, LENGTH, 11)]
    batch = {name: [row[name][0].tolist() for row in rows] for name in columns}
    found = model.predict(batch)
    np.testing.assert_allclose(found, torch.cat([module(*tensors(row)) for row in rows]).detach(), atol=5e-5)
    np.testing.assert_array_equal(np.concatenate([model.predict(row) for row in rows]), found)
    np.testing.assert_array_equal(cpu_tbe.Model.load(tmp_path / "1", threads=2).predict(batch), found)


def pairs(self, history, item):
    """The rows of a history and a candidate, their scores, and which of those a causal mask keeps."""
    ids = torch.cat([history, item[:, None]], 1)
    x, at = self.rows(ids), torch.arange(ids.size(1))
    return x, x @ x.transpose(1, 2) / 8, (ids != 0)[:, None] & (at <= at[:, None])


def summed_over_queries(self, history, item):
    x, scores, seen = pairs(self, history, item)
    return (WEIGHTS["boolean"](scores, seen).transpose(1, 2) @ x).tanh().mean(1)


def paid_to_the_candidate(self, history, item):
    x, scores, seen = pairs(self, history, item)
    return (WEIGHTS["boolean"](scores, seen).transpose(1, 2) @ x)[:, -1]


def only_earlier(x, layers):
    """The first position has no key, whatever the row holds."""
    at = torch.arange(x.size(1))
    for _ in range(layers):
        x = (WEIGHTS["boolean"](x @ x.transpose(1, 2) / 8, at < at[:, None]) @ x).tanh()
    return x


def first_of_only_earlier(self, history, item):
    return only_earlier(self.rows(history), 1)[:, 0] * self.rows(item)


def candidate_first(self, history, item):
    x = only_earlier(self.rows(torch.cat([item[:, None], history], 1)), 2)
    return x[:, 0] + x[:, -1]


def all_pairs_at_once(self, history, item):
    _, scores, seen = pairs(self, history, item)
    return (WEIGHTS["boolean"](scores, seen).flatten(1) * scores.flatten(1)).mean(1)


def routed(self, history, item):
    """As capsules: each position is shared out among interests, and padding evenly."""
    x = self.rows(history)
    shares = (x * self.rows(item)[:, None]).masked_fill(history[..., None] == 0, -1e9).softmax(2)
    return (shares.transpose(1, 2) @ x).flatten(1) / 10


def decayed(self, history, item):
    """A bias that is no mask, on both sides of what would be one."""
    weights = (-(9998 + history % 5).float().clamp(max=86_400)).softmax(1)
    return (weights[..., None] * self.rows(history)).sum(1) * self.rows(item)


def below_the_mask(self, history, item):
    x = self.rows(history)
    weights = (x[..., 0].sign() - 20_000).masked_fill(history == 0, -1e4).softmax(1)
    return (weights[..., None] * x).sum(1) * self.rows(item)


@pytest.mark.parametrize("lengths", [None, {"history": "length"}], ids=["fixed", "varying"])
@pytest.mark.parametrize(
    "forward",
    [
        summed_over_queries,
        paid_to_the_candidate,
        first_of_only_earlier,
        candidate_first,
        all_pairs_at_once,
        routed,
        decayed,
        below_the_mask,
    ],
)
def test_masked_positions_that_still_have_weight(forward, lengths):
    torch.manual_seed(0)
    module, columns = Lambda(forward, rows=nn.Embedding(ITEMS, 8)), padded(75)
    run = compiled(*graph_of(exported(module, columns, "script", lengths), columns, ["rows.weight"]))
    assert_like_pytorch(lambda *request: run(*request)[0], module, columns)
