"""Two towers: `scale` times the dot product, or the cosine, of a `query` and an `item` stack. Either may be empty.

Each tower is an output too, of length 1 where the score is a cosine.
"""

import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads.base import SCORE, Activation, GraphWriter, Head, HeadInputs, Value
from cpu_tbe.snapshot.config import Settings

_SMALLEST_NORM = 1e-12  # as in torch.nn.functional.normalize


class _Tower(Settings, frozen=True, kw_only=True):
    inputs: list[str | int]
    relu_last: bool


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    query: _Tower
    item: _Tower
    normalize: bool
    scale: float


def build(head: Head, inputs: HeadInputs) -> HeadGraph:
    g, settings = GraphWriter(head, inputs), head.parsed(_Settings)

    def tower(name: str, tower: _Tower) -> Value:
        x = g.inputs(tower.inputs)
        if f"{name}.0.weight" in head.tensors:
            x = g.layers(name, x, f"head.{name}.inputs", tower.relu_last)
        elif tower.relu_last:
            raise ConfigError(f"head.{name}.relu_last needs head.{name}.layers")
        if not settings.normalize:
            return x
        norm = g.add("Max", g.add("ReduceL2", x, axes=[1]), np.array(_SMALLEST_NORM, np.float32))
        return g.add("Div", x, g.unless_overflowed(norm, norm))

    query, item = tower("query", settings.query), tower("item", settings.item)
    if query.width != item.width:
        raise ConfigError(f"head.query gives {query.width} values and head.item {item.width}; they must be equal")
    if not abs(settings.scale) <= float(np.finfo(np.float32).max):
        raise ConfigError(f"head.scale must be a finite float32, not {settings.scale}")
    logit = g.add("Mul", g.add("ReduceSum", g.add("Mul", query, item), axes=[1]), np.array(settings.scale, np.float32))
    return g.finish({SCORE: g.activated(logit, settings.activation), "query": query, "item": item})
