"""What PyTorch's exporters write, traced once and then run at several lengths, against PyTorch itself."""

import re

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.ir.arithmetic import Refused
from cpu_tbe.graph.tracing.trace import MAX_SAMPLE_VALUES as ANY
from cpu_tbe.graph.tracing.trace import trace
from tests.graph.exports import THOROUGH, compiled, graph_of, interpreted
from tests.parity.torch.exporters import exported

ITEMS, DIM, POSITIONS = 30, 8, 64


def batch_of(length, rows=3):
    """A history that is padded with 0 after its first `n` ids, and a number for each row."""
    rng = np.random.default_rng(length)
    n = np.append(length, rng.integers(1, length + 1, rows - 1))[rng.permutation(rows)]
    h = rng.integers(1, ITEMS, (rows, length)) * (np.arange(length) < n[:, None])
    return {"h": h, "n": n, "p": rng.standard_normal(rows).astype("f4")}


class Net(nn.Module):
    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.compute, self.items, self.places = compute, nn.Embedding(ITEMS, DIM), nn.Embedding(POSITIONS, DIM)
        self.gru, self.lstm, self.rnn = (kind(DIM, 5, 2, batch_first=True) for kind in (nn.GRU, nn.LSTM, nn.RNN))
        self.gru2, self.lstm2 = (kind(DIM, 5, 2, bidirectional=True) for kind in (nn.GRU, nn.LSTM))
        self.dense, self.conv = nn.Linear(DIM, DIM), nn.Conv1d(DIM, 4, 3, padding=1, dilation=2, groups=2)
        self.attention, self.groups = nn.MultiheadAttention(DIM, 2, batch_first=True), nn.GroupNorm(2, DIM)
        self.token = nn.Parameter(torch.randn(1, 1, DIM))

    def forward(self, h, n, p):
        return self.compute(self, self.items(h), h, n, p)


def packed(layer):
    def compute(m, x, h, n, p):
        steps, last = getattr(m, layer)(rnn.pack_padded_sequence(x, n, batch_first=True, enforce_sorted=False))
        last = last[1] if isinstance(last, tuple) else last
        return torch.cat([rnn.pad_packed_sequence(steps, batch_first=True)[0].sum(1), last[-1], last[0]], 1)

    return compute


@torch.jit.script_if_tracing
def gated_steps(x, gates, weight):
    state, states = torch.zeros(x.size(0), x.size(2)), torch.jit.annotate(list[torch.Tensor], [])
    for step in range(x.size(1)):
        gate = gates[:, step].unsqueeze(1)
        state = (1 - gate) * state + gate * torch.tanh(x[:, step] + state @ weight)
        states.append(state)
    return state + torch.stack(states, 1).mean(1)


@torch.jit.script_if_tracing
def written_steps(x):
    state, states = torch.zeros(x.size(0), x.size(2)), torch.zeros_like(x)
    for step in range(x.size(1)):
        state = torch.tanh(state + x[:, step])
        states[:, step] = state
    return states.sum(1)


@torch.jit.script_if_tracing
def by_length(x):
    if x.size(1) > 10:
        return x[:, -10:].sum(1)
    return x.mean(1)


@torch.jit.script_if_tracing
def top_of(x):
    return x.topk(min(5, x.size(1)), 1)[0].mean(1)


@torch.jit.script_if_tracing
def counted_steps(x, h):
    state, count = torch.zeros_like(x[:, 0]), torch.zeros_like(h[:, :1])
    for step in range(1, x.size(1)):
        count = count + (h[:, step : step + 1] > 0).long()
        state = state / 2 + x[:, step] * count
    return state


@torch.jit.script_if_tracing
def while_steps(x):
    state, step = torch.zeros_like(x[:, 0]), 0
    while step < x.size(1):
        state = state / 2 + x[:, step]
        step += 1
    return state


def written(index):
    def compute(m, x, h, n, p):
        x = x.clone()
        x[index(x, h, n)] = x[index(x, h, n)] * 2 + 1
        return (x * x.cumsum(1)).sum(1)

    return compute


def with_mask_token(m, x, h, n, p):
    h = h.clone()
    h[:, -1] = 7
    h[h == 3] = 4
    x = m.items(h)
    x[(h == 0)[..., None].expand_as(x)] = 0.5
    return x.sum(1)


def only_rows_with_a_history(m, x, h, n, p):
    result = torch.zeros_like(x[:, 0])
    result[n > 2] = m.dense(x[n > 2].sum(1))
    return result


def rows(x):
    return torch.arange(x.size(0))


def steps(x):
    return torch.arange(x.size(1))


def causal(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def with_a_fixed_mask(m, x):
    """As in HSTU. The range that the mask leaves is known before any request."""
    return ((F.silu(x @ x.transpose(1, 2)) * m.dense.weight.gt(-9).tril()) @ x)[:, 5]


def rotary(m, x, h, n, p):
    angles = steps(x)[:, None] / 10 ** torch.arange(DIM // 2)
    left, right = x.chunk(2, -1)
    return (x * angles.cos().repeat(1, 2) + torch.cat([-right, left], -1) * angles.sin().repeat(1, 2)).sum(1)


INDEPENDENT = {
    "gru": lambda m, x, h, n, p: m.gru(x)[0][:, -1] + m.gru(x)[1][0],
    "lstm": lambda m, x, h, n, p: m.lstm(x)[0].mean(1) + m.lstm(x)[1][1][-1],
    "rnn": lambda m, x, h, n, p: m.rnn(x)[0].amax(1),
    "both ways": lambda m, x, h, n, p: m.gru2(x.transpose(0, 1))[0].sum(0) + m.lstm2(x.transpose(0, 1))[0][0],
    "first state": lambda m, x, h, n, p: m.gru(x, x[:, 0, :5].expand(2, -1, -1).contiguous())[1].sum(0),
    "packed gru": packed("gru"),
    "packed both ways": packed("lstm2"),
    "scripted loop": lambda m, x, h, n, p: gated_steps(x, x.sum(2).sigmoid(), m.dense.weight),
    "scripted writes": lambda m, x, h, n, p: written_steps(x),
    "window": lambda m, x, h, n, p: m.items(h[:, -50:]).mean(1) + x[:, -2:].sum(1) + x[:, :5].mean(1),
    "all but the ends": lambda m, x, h, n, p: (x[:, 1:] * x[:, :-1]).sum(1) + x[:, 1:-1].sum(1) + x[:, 1::2].sum(1),
    "mask from the end": lambda m, x, h, n, p: (x * (steps(x) - x.size(1) >= -10)[:, None]).sum(1),
    "flipped": lambda m, x, h, n, p: (x.flip(1) * x.cumsum(1)).sum(1) + (x.roll(1, 1) * x).sum(1),
    "positions": lambda m, x, h, n, p: (x * m.places(steps(x)) + m.places.weight[: x.size(1)]).sum(1),
    "positions from the end": lambda m, x, h, n, p: (
        x * m.places.weight[-x.size(1) :] * m.places(steps(x).flip(0))
    ).sum(1),
    "positions of ids": lambda m, x, h, n, p: (x * m.places((h > 0).cumsum(1) - 1)).sum(1),
    "distances": lambda m, x, h, n, p: (m.places((steps(x)[:, None] - steps(x)).clamp(-5, 5) + 5).sum(2) @ x).sum(1),
    "last by rows": lambda m, x, h, n, p: x[rows(x), n - 1] + x[rows(x), (h != 0).sum(1) - 1, :],
    "last by gather": lambda m, x, h, n, p: x.gather(1, (n - 1).view(-1, 1, 1).expand(-1, -1, DIM)).squeeze(1),
    "last of flat": lambda m, x, h, n, p: x.reshape(-1, DIM)[rows(x) * x.size(1) + n - 1],
    "write last": written(lambda x, h, n: (slice(None), -1)),
    "write window": written(lambda x, h, n: (slice(None), slice(-3, None), slice(2, 4))),
    "write by rows": written(lambda x, h, n: (rows(x), n - 1)),
    "write ids": with_mask_token,
    "scatter": lambda m, x, h, n, p: (
        torch.zeros(h.size(0), ITEMS).scatter_add(1, h, x[..., 0]).scatter(1, n[:, None] % 5, 3.0)
    ),
    "filtered rows": only_rows_with_a_history,
    "top": lambda m, x, h, n, p: x.topk(2, 1)[0].flatten(1)[:, :2] + h.gather(1, x[..., 0].topk(2)[1]),
    "sorted": lambda m, x, h, n, p: (x.sort(1, descending=True)[0] * steps(x)[:, None]).sum(1),
    "max bag": lambda m, x, h, n, p: x.masked_fill((h == 0)[..., None], -torch.inf).max(1)[0],
    "convolution": lambda m, x, h, n, p: m.conv(F.pad(x.transpose(1, 2), (2, 1))).relu().amax(2),
    "group norm": lambda m, x, h, n, p: m.groups(x.transpose(1, 2)).amax(2),
    "token": lambda m, x, h, n, p: (
        y := torch.cat([m.token.expand(x.size(0), -1, -1), x], 1),
        (y @ y.transpose(1, 2)).softmax(2) @ y,
    )[1][:, 0],
    "attention": lambda m, x, h, n, p: m.attention(x, x, x, h == 0, False, causal(x))[0].sum(1),
    "attention weights": lambda m, x, h, n, p: m.attention(x[:, :1], x, x, h == 0)[1].amax(2),
    "scaled attention": lambda m, x, h, n, p: F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True).sum(2),
    "rotary": rotary,
    "flat batch": lambda m, x, h, n, p: m.dense(x.reshape(-1, DIM)).view(x.size(0), -1, DIM).sum(1) / x.size(1) ** 0.5,
    "repeated rows": lambda m, x, h, n, p: (
        (x.flatten(0, 1) * p.repeat_interleave(x.size(1))[:, None]).view_as(x).sum(1)
    ),
    "joined rows": lambda m, x, h, n, p: torch.mul(*m.dense(torch.cat([x[:, 0], x[:, -1]])).chunk(2)),
    "stacked rows": lambda m, x, h, n, p: (
        m.dense(torch.stack([x[:, 0], x[:, -1]]).flatten(0, 1)).view(2, -1, DIM).sum(0)
    ),
    "tied output": lambda m, x, h, n, p: x.mean(1) @ m.items.weight[10:].T,
    "diagonal": lambda m, x, h, n, p: (
        (x @ x.transpose(1, 2)).diagonal(dim1=1, dim2=2).sum(1)
        + (x @ x.transpose(1, 2) * torch.eye(x.size(1))).sum((1, 2))
    ),
    "halves": lambda m, x, h, n, p: x[:, : x.size(1) // 2].sum(1) + x[:, x.size(1) // 2] + x.chunk(2, 1)[0].sum(1),
    "pooling": lambda m, x, h, n, p: F.avg_pool1d(F.max_pool1d(x.transpose(1, 2), 2, 2, 1), 3, 2, 1).sum(2),
    "padded to a length": lambda m, x, h, n, p: F.pad(x, (0, 0, 20 - x.size(1), 0)).flatten(1),
    "padded at the end": lambda m, x, h, n, p: torch.cat([h, h.new_zeros(h.size(0), POSITIONS - h.size(1))], 1),
    "decay": lambda m, x, h, n, p: (
        x * torch.linspace(0, 1, x.size(1) + 1)[1:, None] * 0.9 ** torch.arange(x.size(1), 0, -1)[:, None]
    ).sum(1),
    "branch on the length": lambda m, x, h, n, p: by_length(x),
    "counter": lambda m, x, h, n, p: counted_steps(x, h),
    "while": lambda m, x, h, n, p: while_steps(x),
    "pairs of steps": lambda m, x, h, n, p: F.pad(x, (0, 0, 0, x.size(1) % 2)).view(x.size(0), -1, 2 * DIM).amax(1),
    "some of the top": lambda m, x, h, n, p: top_of(x),
    "small softplus": lambda m, x, h, n, p: F.softplus(x[:, 0] * 10 - 20).log(),
    "fixed mask": lambda m, x, h, n, p: with_a_fixed_mask(m, F.pad(x, (0, 0, 8 - x.size(1), 0))),
    "one hot": lambda m, x, h, n, p: F.one_hot(h, ITEMS).float().mean(1),
}


def shifted_write(m, x, h, n, p):
    result = x[:, 0].clone()
    result[rows(x).flip(0)] = x[:, -1]
    return result


def first_row_written(m, x, h, n, p):
    p = p.clone()
    p[0] = 1
    return p


def unless_any(mask_of):
    def compute(m, x, h, n, p):
        mask, result = mask_of(h, n), x.clone()
        result[mask] = 0 if mask.ndim > 1 else x[mask] * 2
        return result.sum(1) * (mask.sum() > 0) if mask.ndim > 1 else result.sum(1) * mask.any()

    return compute


MIXING = {
    "filtered rows, if any": unless_any(lambda h, n: n > 2),
    "written, if any": unless_any(lambda h, n: (h > 0)[..., None].expand(-1, -1, DIM)),
    "mean": lambda m, x, h, n, p: p - p.mean(),
    "largest": lambda m, x, h, n, p: p / (p / 1000).abs().max().clamp(min=5),
    "softmax": lambda m, x, h, n, p: p.softmax(0),
    "running sum": lambda m, x, h, n, p: p.cumsum(0),
    "flip": lambda m, x, h, n, p: p + p.flip(0),
    "roll": lambda m, x, h, n, p: p.roll(1, 0),
    "first row": lambda m, x, h, n, p: p - p[0],
    "first rows": lambda m, x, h, n, p: p - p[:1],
    "count": lambda m, x, h, n, p: p / p.size(0),
    "place": lambda m, x, h, n, p: p + rows(p),
    "pairs": lambda m, x, h, n, p: (x[:, 0] @ x[:, -1].T).sum(1),
    "sorted": lambda m, x, h, n, p: p.sort()[0],
    "sorted with others": lambda m, x, h, n, p: p.sort()[0] + p,
    "ranks": lambda m, x, h, n, p: p.argsort().float(),
    "by another's order": lambda m, x, h, n, p: p[n.argsort()],
    "by id": lambda m, x, h, n, p: p[n % 2],
    "reshaped": lambda m, x, h, n, p: x[:, 0].reshape(DIM, -1).T,
    "transposed": lambda m, x, h, n, p: x[:, 0].T.reshape(-1, DIM),
    "tiled": lambda m, x, h, n, p: (x.flatten(0, 1) * p.repeat(x.size(1))[:, None]).view_as(x).sum(1),
    "next row's step": lambda m, x, h, n, p: x.reshape(-1, DIM)[rows(x) * (x.size(1) - 1) + n - 1],
    "longest": lambda m, x, h, n, p: x.sum(1) / n.max(),
    "steps are rows": lambda m, x, h, n, p: m.gru2(x)[0].sum(1),
    "write": shifted_write,
    "write first": first_row_written,
    "segments": lambda m, x, h, n, p: torch.zeros_like(p).scatter_add(0, n % 2, p),
    "batch norm": lambda m, x, h, n, p: (x[:, 0] - x[:, 0].mean(0)) / x[:, 0].std(0),
}


def exported_graph(compute, exporter, fixed_batch=False):
    net, example = Net(compute), batch_of(6)
    model = exported(net, example, exporter, {"h": "length"}, fixed_batch)
    return net, graph_of(model, example, {"items.weight"} & {x.name for x in model.graph.initializer})


def traced(compute, exporter, fixed_batch=False):
    net, stored = exported_graph(compute, exporter, fixed_batch)
    found = trace(*stored[:2])
    return net, found, lambda row: interpreted(found, *stored, row)[0]


def batches(net, limits):
    """Each with PyTorch's answer."""
    for length in sorted({min(max(length, limits.low), limits.high) for length in (1, 6, 13, 61)}):
        yield (batch := batch_of(length)), net(*map(torch.as_tensor, batch.values())).detach().reshape(3, -1).numpy()


def assert_scores(net, found, run):
    for batch, expected in batches(net, found.lengths["length"]):
        rows = [run({name: x[row] for name, x in batch.items()}) for row in range(3)]
        np.testing.assert_allclose(rows, expected, 1e-4, 1e-4)


# `torch.export` cannot take the first, or writes a broken graph. It is slow, so by default it gets only the second.
NOT_FOR_EXPORT = "rnn|both ways|packed|scripted|repeated rows|joined rows|branch|counter|while|some of"
NOT_FOR_EXPORT += "|pooling|halves|pairs of|padded|decay|gru|lstm|first state|steps are rows"
FOR_EXPORT = "flipped|writ|filtered rows|last by rows|window"
FOR_KERNELS = ["packed gru", "counter", "write by rows", "top", "convolution", "scatter", "fixed mask"]
# The least and the most, if not any. TorchScript writes the example's length into nn.MultiheadAttention.
LIMITS = {"positions": (1, POSITIONS), "positions from the end": (1, POSITIONS), "padded at the end": (1, POSITIONS)}
LIMITS |= {"top": (2, ANY), "attention script": (6, 6), "attention weights script": (6, 6)}


def forms(names):
    for name in names:
        yield from ((name, "script", fixed) for fixed in (False, True))
        if (THOROUGH or re.match(FOR_EXPORT, name)) and not re.match(NOT_FOR_EXPORT, name):
            yield from [(name, "raw export", False), *[(name, "export", False)] * THOROUGH]


@pytest.mark.parametrize(("name", "exporter", "fixed_batch"), list(forms(INDEPENDENT)))
def test_one_trace_serves_every_length(name, exporter, fixed_batch):
    net, found, run = traced(INDEPENDENT[name], exporter, fixed_batch)
    length = found.lengths["length"]
    assert (length.low, length.high) == LIMITS.get(name, LIMITS.get(f"{name} {exporter}", (1, ANY)))
    assert_scores(net, found, run)


@pytest.mark.parametrize(
    ("name", "exporter", "fixed_batch"), [x for x in forms(MIXING) if x != ("count", "script", True)]
)
def test_mixing_rows_is_refused(name, exporter, fixed_batch):
    with pytest.raises(MixesSamples):
        traced(MIXING[name], exporter, fixed_batch)


@pytest.mark.parametrize(
    ("name", "n"), [("packed gru", 0), ("packed gru", 7), ("last by gather", 0), ("last by rows", 7)]
)
def test_a_length_that_the_list_does_not_have_refuses_the_row(name, n):
    with pytest.raises(Refused) as refusal:
        traced(INDEPENDENT[name], "script")[2]({"h": np.ones(6, int), "n": np.array(n), "p": np.array(0.0)})
    assert refusal.value.args[0].columns == ("n",)


@torch.jit.script_if_tracing
def last_or_default(x, n, default):
    if bool(n[0] > 0):
        return x.gather(1, (n - 1).view(-1, 1, 1).expand(-1, -1, x.size(2)))[:, 0]
    return default[0]


def test_a_batch_of_one_may_branch_on_its_values():
    net, example = Net(lambda m, x, h, n, p: last_or_default(x, n, m.token) + p), batch_of(6, rows=1)
    graph, *stored = graph_of(exported(net, example, "script", {"h": "length"}, fixed_batch=True), example)
    for n in (0, 1, 4):  # at 0, the branch that is not taken would refuse the row
        batch = example | {"n": np.array([n])}
        (found,) = interpreted(trace(graph, stored[0]), graph, *stored, {name: x[0] for name, x in batch.items()})
        np.testing.assert_allclose(found, net(*map(torch.as_tensor, batch.values()))[0].detach(), 1e-5)


def test_copies_of_one_row_stand_in_for_a_batch_that_cannot_be_followed():
    """As in a stored graph that takes a user's values from the first row, or that loops over an EmbeddingBag's bags."""
    bag = nn.EmbeddingBag(ITEMS, DIM).requires_grad_(False)
    net, example = Net(lambda m, x, h, n, p: bag(h) * p[0]), batch_of(6)
    graph, *stored = graph_of(exported(net, example, "script", {"h": "length"}), example)
    graph = msgspec.structs.replace(graph, batch=2)
    with pytest.raises(MixesSamples):
        trace(graph, stored[0])
    row = {name: x[0] for name, x in batch_of(9).items()}
    (found,) = interpreted(trace(graph, stored[0], copies=True), graph, *stored, row)
    np.testing.assert_allclose(found, bag(torch.as_tensor(row["h"])[None])[0] * row["p"], 1e-5)


@pytest.mark.parametrize("name", INDEPENDENT if THOROUGH else FOR_KERNELS)
def test_the_kernels_serve_rows_of_several_lengths_at_once(name):
    net, stored = exported_graph(INDEPENDENT[name], "script")
    run, read = compiled(*stored), [input.name for input in stored[0].inputs]
    cases = list(batches(net, trace(*stored[:2]).lengths["length"]))
    for some in (cases, cases[-1:] * 7):  # the second fills a block
        columns = {name: [value.tolist() for batch, _ in some for value in batch[name]] for name in read}
        expected = np.concatenate([answer for _, answer in some])
        np.testing.assert_allclose(run(columns)[0].reshape(expected.shape), expected, 1e-4, 1e-4)
    batch, expected = cases[-1]
    for shared in read if read[1:] else ():
        columns = {name: batch[name][[1, 1]] for name in read if name != shared}
        (found,) = run(columns, {shared: batch[shared][1].tolist()})
        np.testing.assert_allclose(found.reshape(2, -1), expected[[1, 1]], 1e-4, 1e-4)
