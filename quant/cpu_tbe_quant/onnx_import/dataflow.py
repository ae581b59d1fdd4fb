"""What can be told of a graph without running it: what its values depend on, its gathers and its notable numbers."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto

from cpu_tbe.formats import MAX_DIM
from cpu_tbe_quant.onnx_import.source import Source, attribute, bodies, reads, walk

SHAPE_OPERATORS = ("Shape", "Size")
_DECIDING = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Min", "Max", "Mod", "Where")
_FEW_VALUES = 64  # of a tensor of thresholds or offsets
_MOST_NUMBERS = 48


def dependencies(source: Source, roots: Sequence[str]) -> dict[str, int]:
    """For each value, a bit for each of the `roots` whose values it depends on. Reading a shape does not count."""
    found = {name: 1 << number for number, name in enumerate(roots)}
    for node in source.nodes:
        if node.op_type not in SHAPE_OPERATORS:
            bits = functools.reduce(operator.or_, (found.get(name, 0) for name in reads(node)), 0)
            for inner in walk([node]):
                found |= dict.fromkeys([*inner.output, *(x.name for body in bodies(inner) for x in body.input)], bits)
    return found


def gathers(source: Source) -> dict[str, str]:
    """The nodes that take whole rows of a tensor of floats that the inputs index: each one's output, and the tensor."""
    makers = {name: node for node in walk(source.nodes) for name in node.output}

    def is_one_index(name: str) -> bool:
        """Whether GatherND's indices were just given a last axis of size 1, as for `weight[ids]`."""
        while (node := makers.get(name)) and node.op_type in ("Cast", "Concat") and len(node.input) == 1:
            name = node.input[0]
        axes = node.input[-1] if node and node.op_type == "Unsqueeze" else ""
        return axes in source.tensors and source.array(axes).ravel().tolist() == [-1]

    def takes_rows(node: NodeProto) -> bool:
        if node.domain or len(node.input) != 2 or not source.is_float(node.input[0]):
            return False
        shape, ids = source.tensors[node.input[0]].shape, node.input[1]
        if not shape or not shape[0] or not 0 < math.prod(shape[1:]) <= MAX_DIM:
            return False
        if node.op_type == "GatherND":
            return not attribute(node, "batch_dims") and is_one_index(ids)
        from_the_end = ids in source.tensors and source.array(ids).min(initial=0) < 0
        return node.op_type == "Gather" and attribute(node, "axis", 0) in (0, -len(shape)) and not from_the_end

    nodes = [node for node in walk(source.nodes) if node.op_type.startswith("Gather") and takes_rows(node)]
    varies = dependencies(source, [value.name for value in source.inputs])
    indexed = {node.input[0] for node in nodes if varies.get(node.input[1])}
    return {node.output[0]: node.input[0] for node in nodes if node.input[0] in indexed}


def notable_numbers(source: Source, nodes: Iterable[NodeProto]) -> list[float]:
    """The constants of these nodes, at which random inputs would miss a change of course. Those compared come first."""
    nodes = list(walk(nodes))
    copied = {node.output[0]: node.input[0] for node in nodes if node.op_type in ("Cast", "CastLike") and node.input}
    found: dict[float, None] = {}
    for node in sorted(nodes, key=lambda node: node.op_type not in _DECIDING):
        for name in (copied.get(name, name) for name in node.input):
            is_small = name in source.tensors and math.prod(source.tensors[name].shape) <= _FEW_VALUES
            if is_small and (name not in source.parameters or node.op_type in _DECIDING):
                values = source.array(name).ravel() + 0
                found |= dict.fromkeys(values[np.abs(values) < 2.0**62].tolist())
    return list(found)[:_MOST_NUMBERS]


def whole_numbers_near(numbers: Iterable[float]) -> list[int]:
    return list(dict.fromkeys(math.floor(number) + step for number in numbers for step in (0, 1, -1)))
