"""An `mlp` stack over features and dense columns, joined in the order of the setting `inputs`."""

from cpu_tbe.graph.network import NetworkBuilder
from cpu_tbe.model.heads.base import Activation, Head, HeadInputs, Scorer, add_layers, join_inputs
from cpu_tbe.snapshot.config import Settings


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    inputs: list[str | int]


def build(head: Head, inputs: HeadInputs) -> Scorer:
    net, settings = NetworkBuilder(), head.parsed(_Settings)
    dense, pooled = net.span(inputs.dense_width), net.span(inputs.pooled_width)
    x = join_inputs(net, inputs, dense, pooled, settings.inputs)
    score = add_layers(net, head, "mlp", x, "head.inputs", relu_last=False, out=net.span(1))
    return net.finish(dense, pooled, score, sigmoid=settings.activation == "sigmoid")
