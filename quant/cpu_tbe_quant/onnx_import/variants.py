"""Changes to a model that bring out what its trained weights would hide."""

from dataclasses import replace

import numpy as np
from onnx import helper

from cpu_tbe.system.arrays import Floats
from cpu_tbe_quant.onnx_import.source import Source, needed

JITTER = 1e-6  # relative: a float32's last few bits
_SQUASHING = ("Sigmoid", "Tanh")
_LAYERS = ("MatMul", "Gemm", "Einsum", "Conv")
_LEAST_SPREAD = 0.1
_MIXER = np.int32(0x5BD1E995)


def jittered(values: Floats, rng: np.random.Generator) -> Floats:
    """Whole numbers stay, as they may be masks or sizes."""
    moved = values * (1 + JITTER * rng.standard_normal(values.shape, np.float32))
    return np.where(values == np.rint(values), values, moved)


def other_rows(rows: Floats, rng: np.random.Generator) -> Floats:
    if rows.any() and (rows == np.rint(rows)).all():  # ids, or a mask
        return rows
    spread = np.clip(rows.std(dtype=np.float64) if rows.size else 0, _LEAST_SPREAD, 1)
    return rng.standard_normal(rows.shape, np.float32) * np.float32(spread)


def other_weights(values: Floats) -> Floats:
    """Signs stay, as a variance's must. So do equal values, as an exporter may repeat a weight along the batch."""
    if not values.any():
        return np.full_like(values, _LEAST_SPREAD)
    if (values == np.rint(values)).all():
        return values
    hashes = np.multiply(values.view(np.int32), _MIXER)
    return np.asarray(values * (1 + hashes.astype(np.float32) / 2**34), np.float32)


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
