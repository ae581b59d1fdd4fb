"""The constants of a graph, which suggest the inputs and the sizes that are worth trying."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import NodeProto

from cpu_tbe_quant.onnx_import.source import Source, walk

_DECIDING = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Min", "Max", "Mod", "Where")
_FEW_VALUES = 64  # of a tensor of thresholds or offsets
_MOST_NUMBERS = 48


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
