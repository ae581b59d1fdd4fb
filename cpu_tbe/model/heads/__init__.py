"""Heads: the dense part of a model. Each kind writes a graph, which `cpu_tbe.graph` compiles."""

from collections.abc import Callable

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError, unknown
from cpu_tbe.graph.lookups import RequestKind, Sources
from cpu_tbe.graph.network import HeadGraph, Network
from cpu_tbe.graph.weights import Weights
from cpu_tbe.model.heads import dcn, dlrm, imported, mlp, onnx_graph, two_tower
from cpu_tbe.model.heads.base import SCORE, Head, HeadInputs, Scorer
from cpu_tbe.system.arrays import Floats

__all__ = ["Head", "HeadInputs", "Scorer", "compile_head"]

_BUILDERS: dict[str, Callable[[Head, HeadInputs], HeadGraph]] = {
    "dlrm": dlrm.build,
    "dcn": dcn.build,
    "mlp": mlp.build,
    "two_tower": two_tower.build,
    "onnx": onnx_graph.build,
    imported.KIND: imported.build,
}


def build_head(head: Head, inputs: HeadInputs) -> HeadGraph:
    """Raises ConfigError, naming the tensor, if the weights are not finite or do not fit the inputs."""
    if head.kind not in _BUILDERS:
        raise ConfigError(str(unknown("kind of head", head.kind, _BUILDERS)))
    dense = _BUILDERS[head.kind](head, inputs)
    return dense._replace(graph=msgspec.structs.replace(dense.graph, int8=head.int8_layers))


class _HeadAlone:
    def __init__(self, head: Head, inputs: HeadInputs) -> None:
        features, self._inputs = list(inputs.feature_dims), inputs
        sources = Sources(features, frozenset(), dict.fromkeys(features, 0), {})
        self._network = Network(dense := build_head(head, inputs), sources)
        self._request = RequestKind(tuple(range(len(features))), (), tuple(range(inputs.dense_width)), (), (SCORE,))
        self._weights = Weights(dense.tensors)

    def warm(self, threads: int) -> None:
        self._network.program(self._request).prepare(self._weights, threads)

    def __call__(self, dense: Floats, pooled: Floats, threads: int) -> Floats:
        rows, widths = len(pooled), (self._inputs.dense_width, self._inputs.pooled_width)
        if (dense.shape, pooled.shape) != ((rows, widths[0]), (rows, widths[1])):
            raise ValueError(f"a network of widths {widths} cannot take {dense.shape} and {pooled.shape}")
        program, columns = self._network.program(self._request), self._inputs.columns()
        needed = np.hstack(
            [np.empty((rows, 0), np.float32), *(pooled[:, columns[name]] for name in program.pooled_features)]
        )
        no_bags = np.zeros(rows * len(columns) + 1, np.int64)
        floats = program.lookups.call(rows, no_bags[:0], no_bags, needed[:0].ravel(), np.ascontiguousarray(dense))[1]
        values = self._network.finish(program, self._weights, threads, (SCORE,), rows, needed.ravel(), floats, {})[0]
        return values[:, 0]


def compile_head(head: Head, inputs: HeadInputs) -> Scorer:
    """A built-in or an ONNX head on its own. Raises as `build_head` does."""
    return _HeadAlone(head, inputs)
