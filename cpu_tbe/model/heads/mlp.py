"""An `mlp` stack over features and dense columns, joined in the order of the setting `inputs`."""

from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads.base import SCORE, Activation, GraphWriter, Head, HeadInputs
from cpu_tbe.snapshot.config import Settings


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    inputs: list[str | int]


def build(head: Head, inputs: HeadInputs) -> HeadGraph:
    g, settings = GraphWriter(head, inputs), head.parsed(_Settings)
    logit = g.layers("mlp", g.inputs(settings.inputs), "head.inputs", relu_last=False, outputs=1)
    return g.finish({SCORE: g.activated(logit, settings.activation)})
