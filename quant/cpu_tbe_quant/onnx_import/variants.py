"""Changes to a model that bring out what its trained weights would hide."""

from dataclasses import replace

import numpy as np
from onnx import helper

from cpu_tbe.system.arrays import Floats
from cpu_tbe_quant.onnx_import.source import Source, needed

_LAST_BITS = 1e-6
_SQUASHING = ("Sigmoid", "Tanh")
_LAYERS = ("MatMul", "Gemm", "Einsum", "Conv")
_LEAST_SPREAD = 0.1


def jittered(values: Floats, rng: np.random.Generator) -> Floats:
    """Whole numbers stay, as they may be masks or sizes."""
    moved = values * (1 + _LAST_BITS * rng.standard_normal(values.shape, np.float32))
    return np.where(values == np.rint(values), values, moved)


def other_values(values: Floats, rng: np.random.Generator, is_table: bool = False) -> Floats:
    """Rows are drawn afresh. A weight keeps its sign, as a variance must, and one that is all zero stops being so."""
    noise = rng.standard_normal(values.shape, np.float32)
    if is_table:
        return noise * np.float32(np.clip(values.std() if values.size else 0, _LEAST_SPREAD, 1))
    if not values.any():
        return np.asarray(np.abs(noise) * np.float32(_LEAST_SPREAD))
    return values if (values == np.rint(values)).all() else np.asarray(values * np.exp(noise * np.float32(0.1)))


def without_last_squash(source: Source) -> Source:
    """The sigmoids and tanhs that no layer follows give their inputs as they are."""
    inner = needed(source.nodes, [name for node in source.nodes if node.op_type in _LAYERS for name in node.input])
    feeds_a_layer = {name for node in inner for name in node.output}
    kept_finite = {name for node in source.nodes if node.op_type in ("Log", "Sqrt", "Pow") for name in node.input}
    feeds_a_layer |= {name for node in needed(source.nodes, kept_finite) for name in node.output}
    nodes = [
        helper.make_node("Identity", node.input, node.output)
        if node.op_type in _SQUASHING and node.output[0] not in feeds_a_layer
        else node
        for node in source.nodes
    ]
    return replace(source, nodes=nodes)
