"""DLRM with low-rank cross layers (DCN v2) in place of the dot products.

x0 is the `bottom` stack's output, then the features. Layer n makes x = x0 * (up (down x) + bias) + x from the tensors
`cross.n.down`, `.up` and `.bias`, starting at x = x0. A `top` stack and a sigmoid follow. There may be no cross layer.
"""

import itertools

import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import NetworkBuilder
from cpu_tbe.graph.products import AddProduct
from cpu_tbe.model.heads.base import Head, HeadInputs, Scorer, add_layers
from cpu_tbe.model.heads.dlrm import common_dim


def build(head: Head, inputs: HeadInputs) -> Scorer:
    net, dim, features = NetworkBuilder(), common_dim(inputs), len(inputs.feature_dims)
    width, source = (1 + features) * dim, f"the dense part and {features} features of dim {dim}"
    dense, start, gate = net.span(inputs.dense_width), net.span(width), net.span(width)
    add_layers(net, head, "bottom", dense, "the dense columns", relu_last=True, out=start.part(0, dim))
    x = net.copy(start, net.span(width))
    for name in itertools.takewhile(
        lambda name: f"{name}.down" in head.tensors, map("cross.{}".format, itertools.count())
    ):
        down, up, bias = head.floats(f"{name}.down", 2), head.floats(f"{name}.up", 2), head.floats(f"{name}.bias", 1)
        rank = len(down)
        for part, tensor, shape in (("down", down, (rank, width)), ("up", up, (width, rank)), ("bias", bias, (width,))):
            if tensor.shape != shape:
                raise ConfigError(f"head tensor '{name}.{part}' has shape {tensor.shape}, but {source} need {shape}")
        net.linear(net.linear(x, down, np.zeros(rank, np.float32), relu=False), up, bias, relu=False, out=gate)
        net.step(AddProduct(width), x, start, gate)
    logit = add_layers(net, head, "top", x, source, relu_last=False, out=net.span(1))
    return net.finish(dense, start.part(dim, features * dim), logit, sigmoid=True)
