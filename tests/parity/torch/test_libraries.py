"""Small rebuilds of what the models of RecTools, RePlay, RecBole and Keras do that others do not, against PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cpu_tbe
import cpu_tbe.torch
from tests.parity.quant.models import update_to

pytestmark = pytest.mark.filterwarnings("ignore")
ITEMS, DIM, LENGTH = 40, 8, 6


def batch_of(rows):
    """Padded with 0 on the left, so that a causal mask leaves the first positions nothing to see."""
    rng = np.random.default_rng(rows)
    lengths = np.append(LENGTH, rng.integers(1, LENGTH + 1, rows - 1))
    history = rng.integers(1, ITEMS, (rows, LENGTH)) * (np.arange(LENGTH)[::-1] < lengths[:, None])
    times = np.sort(rng.integers(1_600_000_000, 1_700_000_000, (rows, LENGTH)))
    columns = {"history": history, "times": times, "item": rng.integers(1, ITEMS, rows)}
    return {name: torch.as_tensor(x) for name, x in columns.items()}


class CatalogFirst(nn.Module):
    """As RecTools' HSTU: every item's vector is made, with a bag of its genres, before a history picks any."""

    def __init__(self):
        super().__init__()
        self.items, self.genres = nn.Embedding(ITEMS, DIM), nn.EmbeddingBag(7, DIM, mode="sum")
        self.by_time, self.by_distance = nn.Parameter(torch.randn(65)), nn.Parameter(torch.randn(2 * LENGTH - 1))
        self.register_buffer("counts", torch.arange(ITEMS) % 4)
        self.register_buffer("starts", self.counts.cumsum(0) - self.counts)
        self.register_buffer("listed", torch.randint(7, [int(self.counts.sum())]))

    def catalog(self):
        every, places = torch.arange(ITEMS), torch.arange(self.counts.max().item())
        ids = self.listed[(self.starts[every, None] + places)[places < self.counts[every, None]]]
        return self.items(every) + self.genres(ids, torch.cat([torch.tensor([0]), self.counts[every].cumsum(0)[:-1]]))

    def forward(self, history, times):
        x = (catalog := self.catalog())[history] * (history != 0)[..., None]
        buckets = ((times[:, :, None] - times[:, None]).abs().clamp(min=1).float().log() / 0.301).long().clamp(0, 64)
        bias = self.by_time.index_select(0, buckets.view(-1)).view(-1, LENGTH, LENGTH)
        skewed = F.pad(self.by_distance, [0, LENGTH]).repeat(LENGTH)[:-LENGTH].reshape(1, LENGTH, -1)
        scores = F.silu(x @ x.transpose(1, 2) + bias + skewed[:, :, LENGTH - 1 : 1 - LENGTH]) / LENGTH
        return ((scores * torch.ones(LENGTH, LENGTH).tril()) @ x)[:, -1] @ catalog.T


class MaskToken(nn.Module):
    """As RePlay's models: one learned row replaces some items, and each head has its own copy of a float mask."""

    def __init__(self):
        super().__init__()
        self.items, self.token = nn.Embedding(ITEMS, DIM), nn.Embedding(1, DIM)
        self.attention = nn.MultiheadAttention(DIM, 2, batch_first=True)

    def forward(self, history, item):
        is_kept = (history % 5 != 1)[..., None]
        x = self.items(history) * is_kept + self.token.weight * ~is_kept
        sees = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & (history != 0)[:, None]
        sees = sees | torch.diag(torch.ones(LENGTH, dtype=torch.bool))
        mask = torch.zeros_like(sees, dtype=torch.float32).masked_fill(~sees, torch.finfo(torch.float32).min)
        x = self.attention(x, x, x, attn_mask=mask[:, None].repeat(1, 2, 1, 1).flatten(0, 1), need_weights=False)[0]
        return (x[:, -1] * self.items(item)).sum(1)


class ItemColumns(nn.Module):
    """As RecBole's models: a plain attribute has each item's tags, whose rows are averaged without the padding."""

    def __init__(self):
        super().__init__()
        self.items, self.tags, self.gru = nn.Embedding(ITEMS, DIM), nn.Embedding(9, DIM), nn.GRU(DIM, DIM, bias=False)
        self.tags_of = torch.arange(3 * ITEMS).view(ITEMS, 3) % 9

    def forward(self, history, item):
        history = history.flip(1)
        mask = ((tags := self.tags_of[history]) != 0).float()
        x = self.items(history) + (self.tags(tags) * mask[..., None]).sum(2) / (mask.sum(2, keepdim=True) + 1e-8)
        states, last = self.gru(x.transpose(0, 1))[0].transpose(0, 1), (history != 0).sum(1) - 1
        return (states.gather(1, last.view(-1, 1, 1).expand(-1, -1, DIM)).squeeze(1) * self.items(item)).sum(1)


class Variable:
    def __init__(self, *shape):
        self.value = nn.Parameter(torch.randn(shape))


class Variables(nn.Module):
    """As Keras: layers reach their weights through objects of their own, and a negative id counts from the end."""

    def __init__(self):
        super().__init__()
        self.table, self.kernel = Variable(ITEMS, DIM), Variable(DIM, 1)
        self.tracked = nn.ParameterDict({"item/rows": self.table.value, "dense/kernel": self.kernel.value})

    def forward(self, history):
        ids = torch.where(history.float() < 0, history + ITEMS, history).long()
        return F.embedding(ids, self.table.value).mean(1) @ self.kernel.value


def given(module, rows):
    code = module.forward.__code__
    return {name: batch_of(rows)[name] for name in code.co_varnames[1 : code.co_argcount]}


@pytest.mark.parametrize("kind", [CatalogFirst, MaskToken, ItemColumns, Variables])
def test_it_converts_and_takes_updates(kind, tmp_path):
    torch.manual_seed(0)
    module = kind().eval()
    cpu_tbe.torch.convert(module, tmp_path / "model", (), given(module, 4), format="fp32")
    model, batch = cpu_tbe.Model.load(tmp_path / "model"), given(module, 20)
    assert model.describe().engine == "native"
    for _ in range(2):
        found = model.predict({name: x.numpy() for name, x in batch.items()})
        np.testing.assert_allclose(found, module(**batch).detach().reshape(found.shape), rtol=1e-4, atol=1e-4)
        for weight in module.parameters():
            nn.init.normal_(weight, std=0.5)
        update_to(model, module)


def test_a_python_loop_over_the_rows_is_named(tmp_path):
    class RowByRow(Variables):
        def forward(self, history, item):
            history = history.clone()
            for row, place in enumerate(item % LENGTH):
                history[row][place] = 1
            return super().forward(history)

    with pytest.raises(cpu_tbe.ConfigError, match="runs once for each row"):
        cpu_tbe.torch.convert(module := RowByRow(), tmp_path / "model", (), given(module, 4))
