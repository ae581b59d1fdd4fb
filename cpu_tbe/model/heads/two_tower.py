"""Two towers: `scale` times the dot product, or the cosine, of a `query` and an `item` stack. Either may be empty."""

import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import NetworkBuilder, Span
from cpu_tbe.graph.products import Dot
from cpu_tbe.model.heads.base import Activation, Head, HeadInputs, Scorer, add_layers, join_inputs
from cpu_tbe.snapshot.config import Settings


class _Tower(Settings, frozen=True, kw_only=True):
    inputs: list[str | int]
    relu_last: bool


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    query: _Tower
    item: _Tower
    normalize: bool
    scale: float


def build(head: Head, inputs: HeadInputs) -> Scorer:
    net, settings = NetworkBuilder(), head.parsed(_Settings)
    dense, pooled = net.span(inputs.dense_width), net.span(inputs.pooled_width)

    def tower(name: str, own: _Tower) -> Span:
        x = join_inputs(net, inputs, dense, pooled, own.inputs)
        if f"{name}.0.weight" in head.tensors:
            return add_layers(net, head, name, x, f"head.{name}.inputs", own.relu_last)
        if own.relu_last:
            raise ConfigError(f"head.{name}.relu_last needs head.{name}.layers")
        return x

    query, item = tower("query", settings.query), tower("item", settings.item)
    if query.width != item.width:
        raise ConfigError(f"head.query gives {query.width} values and head.item {item.width}; they must be equal")
    if not abs(settings.scale) <= float(np.finfo(np.float32).max):
        raise ConfigError(f"head.scale must be a finite float32, not {settings.scale}")
    dot = net.step(Dot(query.width, settings.normalize), net.span(1), query, item)
    score = net.linear(dot, np.full((1, 1), settings.scale, np.float32), np.zeros(1, np.float32), relu=False)
    return net.finish(dense, pooled, score, sigmoid=settings.activation == "sigmoid")
