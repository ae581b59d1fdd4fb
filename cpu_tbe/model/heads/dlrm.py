"""DLRM: a `bottom` stack over the dense inputs, dot products of all pairs of vectors, a `top` stack, a sigmoid."""

from cpu_tbe.errors import ConfigError
from cpu_tbe.kernels.network import NetworkBuilder
from cpu_tbe.model.heads.base import Head, HeadInputs, Scorer, add_layers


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
    interaction = net.pairwise_dots(vectors, dim, lead=dim)
    net.copy(bottom, interaction.part(0, dim))
    source = f"the interaction of {features} features of dim {dim}"
    logit = add_layers(net, head, "top", interaction, source, relu_last=False, out=net.span(1))
    return net.finish(dense, vectors.part(dim, features * dim), logit, sigmoid=True)
