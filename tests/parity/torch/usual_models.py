"""Models written the way that people write them. Each has `example(count, seed)`: its keyword arguments."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

ITEMS, DIM, LENGTH = 200, 16, 10


def randint(high, *shape, seed, low=0):
    return torch.from_numpy(np.random.default_rng([seed, high, *shape]).integers(low, high, shape))


def history(count, seed, left=False):
    """Ids padded with 0, and how many each row has."""
    lengths, steps = randint(LENGTH + 1, count, seed=seed, low=1), torch.arange(LENGTH)
    return randint(ITEMS, count, LENGTH, seed=seed, low=1) * (
        (steps.flip(0) if left else steps) < lengths[:, None]
    ), lengths


class NCF(nn.Module):
    def __init__(self):
        super().__init__()
        self.user_gmf, self.item_gmf = nn.Embedding(90, 8), nn.Embedding(ITEMS, 8)
        self.user_mlp, self.item_mlp = nn.Embedding(90, DIM), nn.Embedding(ITEMS, DIM)
        self.item_bias = nn.Parameter(torch.randn(ITEMS))
        self.mlp = nn.Sequential(
            nn.Linear(2 * DIM, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 8)
        )
        self.out = nn.Linear(16, 1)

    def forward(self, user, item):
        mlp = self.mlp(torch.cat([self.user_mlp(user), self.item_mlp(item)], -1))
        logit = self.out(torch.cat([self.user_gmf(user) * self.item_gmf(item), mlp], -1))
        return torch.sigmoid(logit.squeeze() + self.item_bias[item])

    def example(self, count, seed):
        return {"user": randint(90, count, seed=seed).int(), "item": randint(ITEMS, count, seed=seed).int()}


class FieldOffsets(nn.Module):
    """A factorization machine with one table for all its fields."""

    SIZES = (30, 2, 100, 7)

    def __init__(self):
        super().__init__()
        self.linear, self.embedding = nn.Embedding(sum(self.SIZES), 1), nn.Embedding(sum(self.SIZES), DIM)
        self.offsets = np.array((0, *np.cumsum(self.SIZES)[:-1]))

    def forward(self, x):
        x = x + x.new_tensor(self.offsets).unsqueeze(0)
        rows = self.embedding(x)
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1, keepdim=True)
        return torch.sigmoid((self.linear(x).sum(1) + 0.05 * pairs).squeeze(1))

    def example(self, count, seed):
        return {"x": torch.stack([randint(size, count, seed=seed) for size in self.SIZES], 1)}


class FloatMatrix(nn.Module):
    """Ids, a history and numbers, all in one matrix of floats."""

    def __init__(self):
        super().__init__()
        self.users, self.items, self.out = nn.Embedding(90, DIM), nn.Embedding(ITEMS, DIM), nn.Linear(2 * DIM + 2, 1)

    def forward(self, x):
        seen = x[:, 1:4].long()
        pooled = (self.items(seen) * (seen != 0).unsqueeze(-1)).sum(1)
        return self.out(torch.cat([self.users(x[:, 0].long()), pooled, torch.log1p(x[:, 4:])], 1))

    def example(self, count, seed):
        parts = randint(90, count, 1, seed=seed), history(count, seed)[0][:, :3], randint(99, count, 2, seed=seed) / 7
        return {"x": torch.cat(parts, 1)}


class TargetAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIM, padding_idx=0)
        self.attention, self.out = nn.MultiheadAttention(DIM, 2, batch_first=True), nn.Linear(2 * DIM, 2)

    def forward(self, item, seen):
        query, keys = self.items(item).unsqueeze(1), self.items(seen)
        interest, _ = self.attention(query, keys, keys, key_padding_mask=seen == 0)
        click, buy = self.out(torch.cat([interest[:, 0], query[:, 0]], 1)).sigmoid().unbind(1)
        return {"click": click, "buy": click * buy}

    def example(self, count, seed):
        return {"item": randint(ITEMS, count, seed=seed), "seen": history(count, seed)[0]}


class Encoder(nn.Module):
    """Sinusoidal positions, a mask as an input, and the mean over the steps."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIM)
        self.register_buffer("positions", torch.sin(torch.arange(64.0)[:, None] / torch.arange(1, DIM + 1)))
        layer = nn.TransformerEncoderLayer(DIM, 2, 32, activation="gelu", batch_first=True)
        self.encoder, self.out = nn.TransformerEncoder(layer, 2), nn.Linear(DIM, 1)

    def forward(self, seen, is_padding):
        steps = self.encoder(
            self.items(seen) * math.sqrt(DIM) + self.positions[: seen.size(1)], src_key_padding_mask=is_padding
        )
        return self.out(steps.masked_fill(is_padding[..., None], 0).sum(1) / (~is_padding).sum(1, keepdim=True))

    def example(self, count, seed):
        seen, _ = history(count, seed)
        return {"seen": seen, "is_padding": seen == 0}


class SASRec(nn.Module):
    """It scores every item by the table that it reads, from the step that a length picks."""

    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, DIM, padding_idx=0), nn.Embedding(LENGTH, DIM)
        self.norm, self.qkv, self.mix = nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM), nn.Conv1d(DIM, DIM, 1)
        self.out = nn.Linear(DIM, ITEMS, bias=False)
        self.out.weight = self.items.weight

    def forward(self, seen, length):
        x = self.items(seen) + self.positions(torch.arange(seen.size(1)).expand_as(seen))
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1), is_causal=True)[:, 0]
        x = x + self.mix(x.transpose(1, 2)).transpose(1, 2)
        return self.out(x[torch.arange(x.size(0)), length - 1]) / 16

    def example(self, count, seed):
        return dict(zip(("seen", "length"), history(count, seed), strict=True))


class GRU4Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(ITEMS, DIM, padding_idx=0), nn.GRU(DIM, DIM, 2, batch_first=True)

    def forward(self, seen, length, item):
        _, state = self.gru(pack_padded_sequence(self.items(seen), length, batch_first=True, enforce_sorted=False))
        return (state[-1] * self.items(item)).sum(-1), state[-1]

    def example(self, count, seed):
        return dict(zip(("seen", "length"), history(count, seed), strict=True), item=randint(ITEMS, count, seed=seed))


class StepsFirst(nn.Module):
    """An LSTM that takes [steps, batch], as PyTorch's layers do by default."""

    def __init__(self):
        super().__init__()
        self.items, self.lstm, self.out = nn.Embedding(ITEMS, DIM), nn.LSTM(DIM, DIM), nn.Linear(DIM, 1)

    def forward(self, seen):
        return self.out(self.lstm(self.items(seen))[0][-1])

    def example(self, count, seed):
        return {"seen": history(count, seed, left=True)[0].T.contiguous()}


class Caser(nn.Module):
    """Convolutions over the history, with the last id picked out by a gather."""

    def __init__(self):
        super().__init__()
        self.items, self.out = nn.Embedding(ITEMS, DIM), nn.Linear(3 * 4 + DIM, 1)
        self.convolutions = nn.ModuleList(nn.Conv2d(1, 4, (height, DIM)) for height in (2, 3))

    def forward(self, seen):
        maps = [F.relu(convolution(self.items(seen).unsqueeze(1)).squeeze(3)) for convolution in self.convolutions]
        pooled = [F.max_pool1d(x, int(x.size(2))).squeeze(2) for x in maps] + [
            F.adaptive_avg_pool1d(maps[0], 1)[..., 0]
        ]
        last = seen.gather(1, (seen != 0).sum(1, keepdim=True).clamp(min=1) - 1).squeeze(1)
        return self.out(torch.cat([*pooled, self.items(last)], 1))

    def example(self, count, seed):
        return {"seen": history(count, seed)[0]}


class SideTables(nn.Module):
    """A hashed user, a category found from the item, and a price put into buckets."""

    def __init__(self):
        super().__init__()
        self.users, self.categories, self.prices = nn.Embedding(97, DIM), nn.Embedding(12, DIM), nn.Embedding(4, DIM)
        self.register_buffer("category_of", randint(12, 5000, seed=0))
        self.register_buffer("edges", torch.tensor([1.0, 5.0, 9.0]))

    def forward(self, user, item, price):
        wanted = self.categories(self.category_of[item]) + self.prices((price[:, None] >= self.edges).sum(1))
        return F.cosine_similarity(self.users(user % 97), wanted)

    def example(self, count, seed):
        user, item, price = (randint(high, count, seed=seed) for high in (10**15, 5000, 12))
        return {"user": user, "item": item, "price": price.float()}


class OneUser(nn.Module):
    """It takes one user, and any number of candidates."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIM)

    def forward(self, seen, item):
        return self.items(item) @ torch.tanh(self.items(seen)).mean(1)[0]

    def example(self, count, seed):
        return {"seen": history(1, seed)[0], "item": randint(ITEMS, count, seed=seed)}


MODELS = [
    NCF,
    FieldOffsets,
    FloatMatrix,
    TargetAttention,
    Encoder,
    SASRec,
    GRU4Rec,
    StepsFirst,
    Caser,
    SideTables,
    OneUser,
]


def built(kind):
    torch.manual_seed(0)
    return kind().eval()


def batch_axes(module):
    """Of each argument that has one."""
    small, large = module.example(3, 0), module.example(4, 0)
    return {
        name: axis for name, x in small.items() for axis in range(x.dim()) if x.shape[axis] != large[name].shape[axis]
    }


def export(module, path, dynamo=False, batch=3, dynamic=True):
    example, axes = module.example(batch, 0), {name: {axis: "batch"} for name, axis in batch_axes(module).items()}
    shapes = {"dynamic_shapes": [axes.get(name) for name in example]} if dynamo else {"dynamic_axes": axes}
    options = shapes if dynamic else {}
    torch.onnx.export(
        module, tuple(example.values()), path, input_names=list(example), dynamo=dynamo, verbose=False, **options
    )
    return path


def assert_matches(model, module, count=37):
    arguments, axes = module.example(count, 1), batch_axes(module)
    result = module(**arguments)
    expected = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    columns = {name: arguments[name].movedim(axis, 0).numpy() for name, axis in axes.items()}
    context = {name: x[0].tolist() for name, x in arguments.items() if name not in axes}
    for found, wanted in zip(model.predict_all(columns, context).values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach().reshape(found.shape), rtol=2e-5, atol=2e-5)
