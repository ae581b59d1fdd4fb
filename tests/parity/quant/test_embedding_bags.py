"""The loops that PyTorch's exporters write for an EmbeddingBag."""

import functools

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from cpu_tbe.graph.tracing.trace import trace
from cpu_tbe_quant.onnx_import.embedding_bags import as_masked_rows, read_embedding_bags
from cpu_tbe_quant.onnx_import.source import read_source, walk
from tests.graph.exports import graph_of, interpreted
from tests.parity.torch.exporters import exported

FLAT = {"ids": np.array([1, 2, 0, 4, 5, 6, 7]), "offsets": np.array([0, 2, 2, 7]), "w": np.arange(7, dtype="f4")}
GRID = {
    "ids": np.array([[1, 2, 0, 4, 5], [0, 0, 0, 0, 0], [9, 0, 3, 3, 8]]),
    "w": np.arange(15, dtype="f4").reshape(3, 5),
}
KINDS = [("sum", None, False), ("sum", None, True), ("mean", None, True), ("max", None, False), ("max", None, True)]
PADDED = [("sum", 0, False), ("mean", 0, True), ("max", 3, False)]
FORMS = [("script", False), ("script", True), ("export", False), ("export", True), ("raw export", False)]


class Bags(nn.Module):
    """One of each kind in one model, as an export is slow."""

    def __init__(self, exporter, flat):
        super().__init__()
        torch.manual_seed(0)
        self.kinds = [(mode, pad, last and flat) for mode, pad, last in KINDS + PADDED * (exporter != "script")]
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(2500, 4, mode=mode, padding_idx=padding, include_last_offset=last)
            for mode, padding, last in self.kinds
        )

    def pooled(self, ids, offsets, w):
        return tuple(bag(ids, offsets, w if bag is self.bags[0] else None) for bag in self.bags)


class Flat(Bags):
    def forward(self, ids, offsets, w):
        return self.pooled(ids, offsets, w)


class Grid(Bags):
    def forward(self, ids, w):
        return self.pooled(ids, None, w)


class ItemFeatures(Bags):
    def __init__(self, exporter):
        super().__init__(exporter, False)
        for name, values in (FLAT | {"offsets": np.array([2, 0, 4, 1])}).items():
            self.register_buffer(name, torch.as_tensor(values))

    def forward(self, item):
        starts = torch.cat([torch.tensor([0]), self.offsets.cumsum(0)[:-1]])
        return tuple(each[item] for each in self.pooled(self.ids, starts, self.w))


@functools.cache
def flat_model(exporter, fixed):
    return exported(Flat(exporter, True), FLAT, exporter, fixed_batch=fixed)


@pytest.mark.parametrize(("exporter", "fixed"), FORMS)
def test_ids_with_offsets(exporter, fixed):
    source = read_source(flat_model(exporter, fixed), None)
    bags = read_embedding_bags(source)
    assert [(bag.mode, bag.padding, bag.include_last_offset) for bag in bags] == Flat(exporter, True).kinds
    assert [bag.table for bag in bags] == [f"bags.{number}.weight" for number in range(len(bags))]
    assert [bag.weights for bag in bags] == ["w"] + [None] * (len(bags) - 1)
    assert {(bag.ids, bag.offsets, bag.is_fixed) for bag in bags} == {("ids", "offsets", False)}


@pytest.mark.parametrize("exporter", ["script", "export"])
def test_a_loop_that_differs_in_one_operator_is_no_bag(exporter):
    changes = {"ReduceSum": "ReduceProd", "Mul": "Div", "Less": "LessOrEqual", "Equal": "Greater", "Add": "Sub"}
    model, changed = onnx.ModelProto(), 0
    model.CopyFrom(flat_model(exporter, False))
    loop = next(node for node in model.graph.node if node.op_type == "Loop")
    for node in (node for node in walk([loop]) if node.op_type in changes):
        before, node.op_type = node.op_type, changes[node.op_type]
        assert "bags.0.weight" not in [bag.table for bag in read_embedding_bags(read_source(model, None))], before
        node.op_type, changed = before, changed + 1
    assert changed > 1


def assert_rewritten(module, model, example, rows):
    source = read_source(model, None)
    bags = read_embedding_bags(source)
    assert len(bags) == len(module.bags)
    for bag in bags:
        as_masked_rows(source, bag)
    assert "Loop" not in {node.op_type for node in source.nodes}
    arrays = [onnx.numpy_helper.from_array(source.array(name), name) for name in source.tensors]
    outputs = [onnx.ValueInfoProto(name=name) for name in source.outputs.values()]
    model.graph.CopyFrom(onnx.helper.make_graph(source.nodes, "plain", source.inputs, outputs, arrays))
    graph, *stored = graph_of(model, example, [bag.table for bag in bags])
    traced, expected = trace(graph, stored[0]), module(*map(torch.as_tensor, rows.values()))
    for row in range(len(expected[0])):
        found = interpreted(traced, graph, *stored, {name: x[row] for name, x in rows.items()})
        np.testing.assert_allclose(found, [each[row].detach() for each in expected], atol=1e-5)


@pytest.mark.parametrize(("exporter", "fixed"), FORMS)
def test_ids_of_two_axes(exporter, fixed):
    module, lengths = Grid(exporter, False), {} if fixed else dict.fromkeys(GRID, "length")
    rows = GRID if fixed else {name: x[:, 1:] for name, x in GRID.items()}
    assert_rewritten(module, exported(module, GRID, exporter, lengths, fixed), GRID, rows)


@pytest.mark.parametrize("exporter", ["script", "export", "raw export"])
def test_constant_ids(exporter):
    module, example = ItemFeatures(exporter), {"item": np.array([3, 1, 0, 2, 2])}
    assert_rewritten(module, exported(module, example, exporter), example, example)
