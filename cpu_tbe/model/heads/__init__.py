"""Heads: the dense part of a model. Each kind writes a graph, which `cpu_tbe.graph` compiles."""

from collections.abc import Callable

import msgspec

from cpu_tbe.errors import ConfigError, unknown
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads import dcn, dlrm, imported, mlp, onnx_graph, two_tower
from cpu_tbe.model.heads.base import Head, HeadInputs

__all__ = ["Head", "HeadInputs", "build_head"]

_BUILDERS: dict[str, Callable[[Head, HeadInputs], HeadGraph]] = {
    "dlrm": dlrm.build,
    "dcn": dcn.build,
    "mlp": mlp.build,
    "two_tower": two_tower.build,
    onnx_graph.KIND: onnx_graph.build,
    imported.KIND: imported.build,
}


def build_head(head: Head, inputs: HeadInputs) -> HeadGraph:
    """Raises ConfigError, naming the tensor, if the weights are not finite or do not fit the inputs."""
    if head.kind not in _BUILDERS:
        raise ConfigError(str(unknown("kind of head", head.kind, _BUILDERS)))
    dense = _BUILDERS[head.kind](head, inputs)
    return dense._replace(graph=msgspec.structs.replace(dense.graph, int8=head.int8_layers, int16=head.int16_layers))
