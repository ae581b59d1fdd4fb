"""Six models of the kinds and sizes that teams train now, after their papers. Histories are padded on the left."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from cpu_tbe.bench.zoo import Built, Column, Columns, Module

Tensors = dict[str, Tensor]


class Net(Module):
    """A module whose parts are given by name, and whose `forward` is a function of it and its inputs."""

    def __init__(self, forward: Callable[..., Tensor], **parts: object) -> None:
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, nn.ModuleList(part) if isinstance(part, list) else part)

    def forward(self, *inputs: object) -> Tensor:
        return self._forward(self, *inputs)


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[part for pair in pairwise(widths) for part in (nn.ReLU(), nn.Linear(*pair))][1:])


def weight(*shape: int, scale: float = 0.1) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * scale)


def split_heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def dlrm_v2(rows: int) -> Built:
    """MLPerf's layers and bag sizes, with three low-rank cross layers. Its 26 tables have a fifth of the rows."""
    bags, rows = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1), rows // 5 + 1

    def forward(m: Net, given: Tensors) -> Tensor:
        pooled = [table(given[f"bag{n}"]).sum(1) for n, table in enumerate(m.tables)]
        crossed = features = torch.cat([m.bottom(given["dense"]).relu(), *pooled], 1)
        for down, up in zip(m.downs, m.ups, strict=True):
            crossed = crossed + features * up(down(crossed))
        return m.top(crossed)[:, 0].sigmoid()

    return Net(
        forward,
        tables=[nn.Embedding(rows, 128) for _ in bags],
        bottom=mlp(13, 512, 256, 128),
        downs=[nn.Linear(3456, 512, bias=False) for _ in range(3)],
        ups=[nn.Linear(512, 3456) for _ in range(3)],
        top=mlp(3456, 1024, 1024, 512, 256, 1),
    ), {"dense": Column(0, (13,))} | {f"bag{n}": Column(rows, (size,)) for n, size in enumerate(bags)}


def rankmixer(rows: int) -> Built:
    """32 features make 8 tokens of 256. In each of two blocks they trade slices, and each has its own network."""
    columns = {f"{side}{n}": Column(rows) for side in "ui" for n in range(16)}

    def block(m: Net, x: Tensor) -> Tensor:
        x = m.first(x + split_heads(x, 8).flatten(2))
        return m.second(x + (gelu(x.transpose(0, 1) @ m.up) @ m.down).transpose(0, 1))

    def forward(m: Net, given: Tensors) -> Tensor:
        features = torch.cat([table(given[name]) for name, table in zip(columns, m.tables, strict=True)], 1)
        return m.out(m.blocks(m.tokens(features.unflatten(1, (8, 128)))).mean(1))[:, 0].sigmoid()

    def parts() -> dict[str, object]:
        layers = {"up": weight(8, 256, 512, scale=0.06), "down": weight(8, 512, 256, scale=0.03)}
        return layers | {"first": nn.LayerNorm(256), "second": nn.LayerNorm(256)}

    tables, blocks = [nn.Embedding(rows, 32) for _ in columns], nn.Sequential(*(Net(block, **parts()) for _ in "12"))
    return Net(forward, tables=tables, tokens=nn.Linear(128, 256), blocks=blocks, out=nn.Linear(256, 1)), columns


def sasrec(rows: int) -> Built:
    """Two causal blocks of 128 over 200 items, under a boolean mask. The last position meets the candidate."""

    def block(m: Net, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (split_heads(part, 2) for part in m.qkv(x).chunk(3, 2))
        x = x + m.out(join_heads(scaled_dot_product_attention(q, k, v, visible)))
        return x + m.feed(x)

    def forward(m: Net, given: Tensors) -> Tensor:
        x, at = m.items(given["uhistory"]) + m.positions, torch.arange(200)
        visible = (at[:, None] >= at) & (given["uhistory"] != 0)[:, None, None] | (at[:, None] == at)
        for each in m.blocks:
            x = each(x, visible)
        return (m.norm(x[:, -1]) * m.items(given["item"])).sum(1).sigmoid()

    blocks = [Net(block, qkv=normed(128, 384), out=nn.Linear(128, 128), feed=normed(128, 512, 128)) for _ in range(2)]
    net = Net(forward, items=nn.Embedding(rows, 128), positions=weight(200, 128), blocks=blocks, norm=nn.LayerNorm(128))
    return net, {"uhistory": Column(rows, (200,), "left"), "item": Column(rows)}


def normed(*widths: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(widths[0]), mlp(*widths))


def hstu(rows: int) -> Built:
    """Three blocks of 128 over 256 items and then the candidate: gated attention, with a mask that multiplies."""

    def block(m: Net, x: Tensor, distance: Tensor, visible: Tensor) -> Tensor:
        gate, v, q, k = _gate_and_heads(m, x)
        return x + _gated(m, gate, (silu(q @ k.transpose(2, 3) + m.bias[distance]) * visible / 257) @ v)

    def forward(m: Net, given: Tensors) -> Tensor:
        ids = torch.cat([given["uhistory"], given["item"][:, None]], 1)
        x, visible = m.items(ids), m.causal * (ids != 0)[:, None, None]
        for each in m.blocks:
            x = each(x, m.distance, visible)
        return m.out(x[:, -1])[:, 0].sigmoid()

    blocks = [
        Net(block, uvqk=normed(128, 512), bias=weight(257), norm=nn.LayerNorm(128), out=nn.Linear(128, 128))
        for _ in range(3)
    ]
    steps = torch.arange(257)[:, None] - torch.arange(257)
    fixed = {"distance": nn.Buffer(steps.clamp(min=0)), "causal": nn.Buffer((steps >= 0).float())}
    net = Net(forward, items=nn.Embedding(rows, 128), blocks=blocks, out=mlp(128, 256, 1), **fixed)
    return net, {"uhistory": Column(rows, (256,), "left"), "item": Column(rows)}


def _gate_and_heads(block: Net, x: Tensor) -> tuple[Tensor, ...]:
    gate, *others = silu(block.uvqk(x)).chunk(4, 2)
    return gate, *(split_heads(part, 4) for part in others)


def _gated(block: Net, gate: Tensor, attended: Tensor) -> Tensor:
    return block.out(gate * block.norm(join_heads(attended)))


def split_hstu(whole: Net) -> Net:
    """As an expert would rewrite it for one user: the history runs once, without its padding. See `split_columns`."""

    def forward(net: Net, given: Tensors) -> Tensor:
        m, n = net.whole, given["uhistory"].shape[0]
        history, x = m.items(given["uhistory"])[None], m.items(given["item"])[None]
        for block in m.blocks:
            (gates, values, queries, keys), (gate, v, q, k) = _gate_and_heads(block, history), _gate_and_heads(block, x)
            itself = silu((q * k).sum(3, keepdim=True) + block.bias[0]) * v
            x = x + _gated(
                block, gate, (silu(q @ keys.transpose(2, 3) + block.bias[m.distance[n, :n]]) @ values + itself) / 257
            )
            if block is not m.blocks[-1]:
                weights = silu(queries @ keys.transpose(2, 3) + block.bias[m.distance[:n, :n]]) * m.causal[:n, :n]
                history = history + _gated(block, gates, weights @ values / 257)
        return m.out(x[0])[:, 0].sigmoid()

    return Net(forward, whole=whole)


def split_columns(columns: Columns) -> Columns:
    history = columns["uhistory"][0]
    return {"uhistory": history[history != 0], "item": columns["item"]}


def long_history(rows: int) -> Built:
    """The candidate attends to 1,000 items of 64, with four heads and a mask that is filled in."""

    def forward(m: Net, given: Tensors) -> Tensor:
        history, item = m.items(given["uhistory"]), m.items(given["item"])
        q, k, v = (split_heads(x, 4) for x in (m.q(item)[:, None], m.k(history), m.v(history)))
        weights = (q @ k.transpose(2, 3) * 8).masked_fill((given["uhistory"] == 0)[:, None, None], -1e9).softmax(3)
        return m.out(torch.cat([(weights @ v).flatten(1), m.users(given["user"]), item], 1))[:, 0].sigmoid()

    parts = {name: nn.Linear(64, 64) for name in "qkv"} | {name: nn.Embedding(rows, 64) for name in ("items", "users")}
    columns = {"uhistory": Column(rows, (1000,), "left"), "user": Column(rows), "item": Column(rows)}
    return Net(forward, out=mlp(192, 256, 128, 1), **parts), columns


def gru4rec(rows: int) -> Built:
    """A GRU of 128 over 100 items."""

    def forward(m: Net, given: Tensors) -> Tensor:
        states, _ = m.gru(m.items(given["uhistory"]))
        return m.out(torch.cat([states[:, -1], m.items(given["item"])], 1))[:, 0].sigmoid()

    net = Net(forward, items=nn.Embedding(rows, 128), gru=nn.GRU(128, 128, batch_first=True), out=mlp(256, 128, 1))
    return net, {"uhistory": Column(rows, (100,), "left"), "item": Column(rows)}


MODERN = {build.__name__: build for build in (dlrm_v2, rankmixer, sasrec, hstu, long_history, gru4rec)}
