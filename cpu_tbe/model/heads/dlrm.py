"""DLRM: a `bottom` stack over the dense inputs, dot products of all pairs of vectors, a `top` stack, a sigmoid.

With the setting `self_products`, each vector's product with itself comes before those of the pairs.
"""

import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads.base import SCORE, GraphWriter, Head, HeadInputs, Value
from cpu_tbe.snapshot.config import Settings


class _Settings(Settings, frozen=True, kw_only=True):
    self_products: bool = False


def bottom_and_features(g: GraphWriter, inputs: HeadInputs) -> tuple[Value, Value]:
    """The bottom stack's output; and that, followed by the features."""
    (first, dim), *rest = inputs.feature_dims.items()
    for name, other in rest:
        if other != dim:
            raise ConfigError(f"a DLRM's features share one dim, but {first!r} has {dim} and {name!r} has {other}")
    dense = g.inputs(range(inputs.dense_width)) if inputs.dense_width else Value("", 0)
    bottom = g.layers("bottom", dense, "the dense columns", relu_last=True, outputs=dim)
    return bottom, g.join([bottom, g.inputs(list(inputs.feature_dims))])


def build(head: Head, inputs: HeadInputs) -> HeadGraph:
    g, count = GraphWriter(head, inputs), 1 + len(inputs.feature_dims)
    bottom, joined = bottom_and_features(g, inputs)
    vectors = g.add("Reshape", joined, np.array([-1, count, bottom.width]))
    dots = g.add("Flatten", g.add("MatMul", vectors, g.add("Transpose", vectors, perm=[0, 2, 1])))
    squares = np.arange(count if head.parsed(_Settings).self_products else 0) * (count + 1)
    pairs = np.concatenate([squares, np.ravel_multi_index(np.triu_indices(count, 1), (count, count))])
    interaction = g.join([bottom, g.add("Gather", dots, pairs, width=len(pairs), axis=1)])
    source = f"the interaction of {count - 1} features of dim {bottom.width}"
    return g.finish({SCORE: g.activated(g.layers("top", interaction, source, relu_last=False, outputs=1), "sigmoid")})
