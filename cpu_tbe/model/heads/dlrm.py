"""DLRM: a `bottom` stack over the dense inputs, dot products of all pairs of vectors, a `top` stack, a sigmoid.

With the setting `self_products`, each vector's product with itself comes before those of the pairs.
"""

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import NetworkBuilder
from cpu_tbe.graph.products import Dot
from cpu_tbe.model.heads.base import Head, HeadInputs, Scorer, add_layers
from cpu_tbe.snapshot.config import Settings


class _Settings(Settings, frozen=True, kw_only=True):
    self_products: bool = False


def common_dim(inputs: HeadInputs) -> int:
    (first, dim), *rest = inputs.feature_dims.items()
    for name, other in rest:
        if other != dim:
            raise ConfigError(f"a DLRM's features share one dim, but {first!r} has {dim} and {name!r} has {other}")
    return dim


def build(head: Head, inputs: HeadInputs) -> Scorer:
    net, dim, features = NetworkBuilder(), common_dim(inputs), len(inputs.feature_dims)
    dense, vectors = net.span(inputs.dense_width), net.vectors(1 + features, dim)
    bottom = add_layers(net, head, "bottom", dense, "the dense columns", relu_last=True, out=vectors.part(0, dim))
    squared = 1 + features if head.parsed(_Settings).self_products else 0
    interaction = net.pairwise_dots(vectors, dim, lead=dim + squared)
    for number in range(squared):
        net.step(Dot(dim), interaction.part(dim + number, 1), vectors.part(number * dim, dim))
    net.copy(bottom, interaction.part(0, dim))
    source = f"the interaction of {features} features of dim {dim}"
    logit = add_layers(net, head, "top", interaction, source, relu_last=False, out=net.span(1))
    return net.finish(dense, vectors.part(dim, features * dim), logit, sigmoid=True)
