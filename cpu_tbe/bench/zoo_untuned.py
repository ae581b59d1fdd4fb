"""Models that the compiler was not tuned for: other spellings of attention, and sizes that are not powers of two."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from cpu_tbe.bench.zoo import Built, Column
from cpu_tbe.bench.zoo_modern import Net, Tensors, join_heads, mlp, normed, split_heads, weight


def bert4rec(rows: int) -> Built:
    """PyTorch's bidirectional encoder: two layers of 96 over a summary token and 150 items, padded on the right."""

    def forward(m: Net, given: Tensors) -> Tensor:
        ids = pad(given["uhistory"], (1, 0), value=1)
        states = m.encoder(m.items(ids) + m.positions, src_key_padding_mask=ids == 0)
        return (states[:, 0] * m.items(given["item"])).sum(1).sigmoid()

    layer = nn.TransformerEncoderLayer(96, 3, 384, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    net = Net(forward, items=nn.Embedding(rows, 96), positions=weight(151, 96), encoder=encoder)
    return net, {"uhistory": Column(rows, (150,), "right"), "item": Column(rows)}


def rotary_decoder(rows: int) -> Built:
    """Two Llama-style blocks of 144, with an added mask, over 180 items padded on the left and two candidate tokens."""

    def scaled(x: Tensor) -> Tensor:
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    def block(m: Net, x: Tensor, mask: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (split_heads(part, 3) for part in m.qkv(scaled(x) * m.gains[0]).chunk(3, 2))
        q, k = (y * angles.cos() + torch.cat([-y[..., 24:], y[..., :24]], 3) * angles.sin() for y in (q, k))
        x = x + m.out(join_heads((q @ k.transpose(2, 3) / 48**0.5 + mask).softmax(3) @ v))
        gate, up = m.up(scaled(x) * m.gains[1]).chunk(2, 2)
        return x + m.down(silu(gate) * up)

    def forward(m: Net, given: Tensors) -> Tensor:
        ids, at = torch.cat([given["uhistory"], given["item"]], 1), torch.arange(182)
        x, angles = m.items(ids), (at[:, None] * 1e4 ** -(torch.arange(24) / 24)).repeat(1, 2)
        mask = ((at[:, None] < at) | (ids == 0)[:, None, None]).float() * torch.finfo(torch.float32).min
        for each in m.blocks:
            x = each(x, mask, angles)
        return m.out(scaled(x)[:, -1])[:, 0].sigmoid()

    shapes = {"qkv": (144, 432), "out": (144, 144), "up": (144, 768), "down": (384, 144)}
    blocks = [
        Net(block, gains=weight(2, 144, scale=1), **{name: nn.Linear(*x, bias=False) for name, x in shapes.items()})
        for _ in range(2)
    ]
    net = Net(forward, items=nn.Embedding(rows, 144), blocks=blocks, out=nn.Linear(144, 1))
    return net, {"uhistory": Column(rows, (180,), "left"), "item": Column(rows, (2,))}


def prefix_ranker(rows: int) -> Built:
    """Two blocks of 80, in einsums with a mask that multiplies. 120 items, padded on the right, see one another, and
    the candidate's three tokens see everything."""

    def block(m: Net, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = m.qkv(x).unflatten(2, (3, 4, 20)).unbind(2)
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 20**0.5).exp() * visible
        x = x + m.out(torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(3, keepdim=True) + 1e-9), v).flatten(2))
        return x + m.feed(x)

    def forward(m: Net, given: Tensors) -> Tensor:
        x, at = torch.cat([m.items(given["uhistory"]), m.items(given["item"])], 1) + m.positions, torch.arange(123)
        is_real = pad((given["uhistory"] > 0).float(), (0, 3), value=1)
        visible = ((at[:, None] >= 120) | (at < 120)).float() * is_real[:, None, None]
        for each in m.blocks:
            x = each(x, visible)
        return m.out(x[:, 120:].flatten(1))[:, 0].sigmoid()

    blocks = [Net(block, qkv=normed(80, 240), out=nn.Linear(80, 80), feed=normed(80, 200, 80)) for _ in range(2)]
    net = Net(forward, items=nn.Embedding(rows, 80), positions=weight(123, 80), blocks=blocks, out=mlp(240, 100, 1))
    return net, {"uhistory": Column(rows, (120,), "right"), "item": Column(rows, (3,))}


def target_attention(rows: int) -> Built:
    """PyTorch's attention layer, from the candidate's two tokens to 600 items of 72, padded on the right."""

    def forward(m: Net, given: Tensors) -> Tensor:
        history, item = m.items(given["uhistory"]), m.items(given["item"])
        interest, _ = m.attention(item * 30, history, history, (given["uhistory"] == 0) * -1e4)
        return m.out(torch.cat([interest, item], 2).flatten(1))[:, 0].sigmoid()

    attention = nn.MultiheadAttention(72, 3, batch_first=True)
    net = Net(forward, items=nn.Embedding(rows, 72), attention=attention, out=mlp(288, 200, 80, 1))
    return net, {"uhistory": Column(rows, (600,), "right"), "item": Column(rows, (2,))}


def lstm(rows: int) -> Built:
    """Two layers of 100 over 75 items, padded on the right. It takes the state at the last real one."""

    def forward(m: Net, given: Tensors) -> Tensor:
        last = ((given["uhistory"] != 0).sum(1) - 1).clamp(min=0)
        state = m.lstm(m.items(given["uhistory"]))[0].gather(1, last[:, None, None].expand(-1, 1, 100))[:, 0]
        return m.out(torch.cat([state, m.items(given["item"])], 1))[:, 0].sigmoid()

    net = Net(forward, items=nn.Embedding(rows, 60), lstm=nn.LSTM(60, 100, 2, batch_first=True), out=mlp(160, 90, 1))
    return net, {"uhistory": Column(rows, (75,), "right"), "item": Column(rows)}


def plain_dien(rows: int) -> Built:
    """DIEN: a GRU of 36 over 50 items padded on the right, then a loop that the candidate's attention gates."""

    def forward(m: Net, given: Tensors) -> Tensor:
        (interests, _), item = m.gru(m.items(given["uhistory"])), m.items(given["item"])
        scores = (interests @ m.query(item)[:, :, None])[:, :, 0] * 30
        attention, state = torch.where(given["uhistory"] > 0, scores, -1e9).softmax(1), torch.zeros_like(item)
        for step, share in zip(m.inputs(interests).unbind(1), attention.unbind(1), strict=True):
            recurrent = m.recurrent(state)
            update, reset = (step[:, :72] + recurrent[:, :72]).sigmoid().chunk(2, 1)
            state = state + share[:, None] * update * ((step[:, 72:] + reset * recurrent[:, 72:]).tanh() - state)
        return m.out(torch.cat([state, item, state * item, m.users(given["user"])], 1))[:, 0].sigmoid()

    parts = {name: nn.Embedding(rows, 36) for name in ("items", "users")}
    parts |= {"query": nn.Linear(36, 36), "inputs": nn.Linear(36, 108), "recurrent": nn.Linear(36, 108, bias=False)}
    net = Net(forward, gru=nn.GRU(36, 36, batch_first=True), out=mlp(144, 200, 80, 1), **parts)
    return net, {"uhistory": Column(rows, (50,), "right"), "user": Column(rows), "item": Column(rows)}


UNTUNED = {x.__name__: x for x in (bert4rec, rotary_decoder, prefix_ranker, target_attention, lstm, plain_dien)}
