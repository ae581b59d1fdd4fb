"""DLRM with low-rank cross layers (DCN v2) in place of the dot products.

x0 is the `bottom` stack's output, then the features. Layer n makes x = x0 * (up (down x) + bias) + x from the tensors
`cross.n.down`, `.up` and `.bias`, starting at x = x0. A `top` stack and a sigmoid follow. There may be no cross layer.
"""

import itertools

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads.base import SCORE, GraphWriter, Head, HeadInputs
from cpu_tbe.model.heads.dlrm import bottom_and_features


def build(head: Head, inputs: HeadInputs) -> HeadGraph:
    g = GraphWriter(head, inputs)
    bottom, start = bottom_and_features(g, inputs)
    x, source = start, f"the dense part and {len(inputs.feature_dims)} features of dim {bottom.width}"
    for name in itertools.takewhile(
        lambda name: f"{name}.down" in head.tensors, map("cross.{}".format, itertools.count())
    ):
        rank, parts = len(head.floats(f"{name}.down", 2)), []
        for part, needed in (("down", (rank, x.width)), ("up", (x.width, rank)), ("bias", (x.width,))):
            weight, shape = g.weight(f"{name}.{part}", len(needed))
            if shape != needed:
                raise ConfigError(f"head tensor '{name}.{part}' has shape {shape}, but {source} need {needed}")
            parts.append(weight)
        gate = g.add("Gemm", g.add("Gemm", x, parts[0], transB=1), *parts[1:], transB=1)
        x = g.add("Add", g.add("Mul", start, gate), x)
    return g.finish({SCORE: g.activated(g.layers("top", x, source, relu_last=False, outputs=1), "sigmoid")})
