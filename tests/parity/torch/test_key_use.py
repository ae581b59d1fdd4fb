"""What a graph may do with the row of a key."""

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from cpu_tbe.embedding.stored_keys import KeySettings
from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.definition import FOREIGN, Graph, Input, Node, OnnxPart, Output, Port
from cpu_tbe.graph.key_use import KeyedFeature, TableNeedsKeys, linked_tables
from cpu_tbe.graph.tracing.trace import trace
from tests.graph.exports import graph_of
from tests.parity.torch.exporters import exported

ROWS = 40
EXAMPLE = {"h": np.ones((3, 6), "i8"), "i": np.ones(3, "i8"), "c": np.ones(3, "i8")}


class Net(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.a, self.b, self.genres = (nn.Embedding(ROWS, 4) for _ in range(3))
        self.register_buffer("allowed", torch.arange(ROWS) % 3)
        self.compute = compute

    def forward(self, h, i, c):
        return self.compute(self, h, i, c)


def links(compute, keyed=("a",), capacity=ROWS):
    """`h` and `i` are keys of table `a`, whose row 0 is their padding. `c` is a plain id."""
    model = exported(Net(compute), EXAMPLE, "script", {"h": "length"})
    tables = [each.name for each in model.graph.initializer if each.name.endswith(".weight")]
    graph, tensors, _ = graph_of(model, EXAMPLE, tables)
    settings = {f"{name}.weight": KeySettings("int", capacity, None, (0,)) for name in keyed}
    found = linked_tables(trace(graph, tensors), dict.fromkeys("hi", KeyedFeature("a.weight", 0, [0])), settings)
    return {(first[0], second.split(".")[0]) for first, second in found}


def keras(ids):
    ids = ids.float().int()
    return torch.where(ids.float() < 0, ids + ROWS, ids)


def beside_a_plain_id(m, h, i, c):
    both = torch.stack([i, c + 1], 1) - torch.tensor([0, 1])
    return m.a(both[:, 0]) + m.b(both[:, 1])


@pytest.mark.parametrize(
    "compute",
    [
        lambda m, h, i, c: (m.a(h) * (h != 0)[..., None]).sum(1) / (h > 0).sum(1, keepdim=True) + m.b(c),
        lambda m, h, i, c: m.a(torch.cat([h, i[:, None]], 1)[:, -3:]).sum(1),
        lambda m, h, i, c: m.a(keras(h)).sum(1),
        lambda m, h, i, c: m.a(h.gather(1, c[:, None])),
        lambda m, h, i, c: m.a(h * (h != i[:, None])).sum(1),
        lambda m, h, i, c: m.a(i.clamp(min=0)) * h.bool().float().sum(1, keepdim=True),
        beside_a_plain_id,
    ],
)
def test_a_row_may_be_read_and_told_from_padding(compute):
    assert links(compute, capacity=1000) == {("a", "a")}


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (lambda m, h, i, c: m.a(i) * (i == 7)[:, None], "'equal' of that id and 7"),
        (lambda m, h, i, c: m.a(i % 7), "of that id and 7"),
        (lambda m, h, i, c: m.a(i + 1), "at that row plus 1"),
        (lambda m, h, i, c: m.a(i) * i[:, None], "as a number"),
        (lambda m, h, i, c: m.a(i) + h[:, 50:].float().sum(1, keepdim=True), "as a number"),  # only in long lists
        (lambda m, h, i, c: m.a(h.sort(1)[0][:, 0]), "as a number"),
        (lambda m, h, i, c: m.a(i) * m.allowed[i][:, None], "picks from a fixed list"),
        (lambda m, h, i, c: h[:, 0], "an output holds that id"),
        (lambda m, h, i, c: m.a(torch.where(i == 0, 5, i)), "at row 5, which is not reserved"),
        (lambda m, h, i, c: m.a(i) + m.a(c), "with ids that are not keys"),
        (lambda m, h, i, c: m.a(m.b(c)[:, 0].abs().long()), "with ids that are not keys"),
        (lambda m, h, i, c: (m.a(i)[:, None] * m.a.weight).sum(2), "as a tied output layer does"),
    ],
)
def test_any_other_use_is_refused(compute, problem):
    with pytest.raises(ConfigError, match=problem):
        links(compute)


def test_a_cast_must_hold_every_row():
    with pytest.raises(ConfigError, match="as a number"):
        links(lambda m, h, i, c: m.a(keras(i)), capacity=1 << 25)


def test_a_table_that_is_read_by_a_key_shares_the_keys():
    def compute(m, h, i, c):
        return m.a(i) + m.b(m.genres(i).abs().long()).sum(1)

    with pytest.raises(TableNeedsKeys, match=r"genres\.weight"):
        links(compute)
    assert links(compute, keyed=("a", "genres")) == {("a", "a"), ("a", "genres")}


def test_onnxruntime_may_read_a_key_only_in_a_stored_snapshot():
    part = OnnxPart(model="bytes", feeds=(Port("i"),), results=(Port("y", shape=(1,)),), reason="")
    nodes = [Node(FOREIGN, ["i"], ["y"], msgspec.to_builtins(part))]
    graph = Graph(inputs=[Input("i", "int", "i")], nodes=nodes, outputs={"y": Output("y")}, batch=0)
    given = trace(graph, {}), {"i": KeyedFeature("a", 0, [])}, {"a": KeySettings("int", ROWS, None, ())}
    assert linked_tables(*given, is_stored=True) == set()
    with pytest.raises(ConfigError, match="onnxruntime runs a part"):
        linked_tables(*given)
