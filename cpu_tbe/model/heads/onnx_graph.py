"""A dense network that was exported without its tables: the bytes of the tensor `graph`, run by onnxruntime.

The network's inputs are matched by name: `dense`, `pooled` (all the features), or a feature's own name.
"""

import math
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import BadValue, ConfigError, shown, unknown
from cpu_tbe.graph.definition import FOREIGN, OnnxPart, Port
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.graph.onnx_runtime import open_session, run_part
from cpu_tbe.model.heads.base import SCORE, Activation, GraphWriter, Head, HeadInputs, Value
from cpu_tbe.snapshot.config import Settings

KIND = "onnx"
_MODEL, _REASON = "onnx model", "the config names an ONNX file as the head"


class _Settings(Settings, frozen=True, kw_only=True):
    activation: Activation
    output: str | None = None


def _feed(g: GraphWriter, inputs: HeadInputs, declared: Any) -> tuple[Value, list[int]]:
    """What one of its inputs gets, and the shape of one sample."""
    name, shape = declared.name, declared.shape or [None, None]
    known: dict[str, list[str | int]] = {"dense": [*range(inputs.dense_width)], "pooled": [*inputs.feature_dims]}
    known |= {feature: [feature] for feature in inputs.feature_dims}
    if name not in known:
        raise ConfigError(f"the ONNX head has an {unknown('input', name, known)}; set input_names when exporting")
    if isinstance(shape[0], int):
        raise ConfigError(f"the ONNX head's input {name!r} takes batches of {shape[0]}; export axis 0 as dynamic")
    x = g.inputs(known[name]) if known[name] else Value("", 0)
    sample = shape[1:] if all(isinstance(size, int) for size in shape[1:]) else [x.width]
    if declared.type != "tensor(float)" or math.prod(sample) != x.width or not x.width:
        raise ConfigError(
            f"the ONNX head's input {name!r} is {declared.type} {shape}, but the model gives it {x.width} floats"
        )
    return g.add("Reshape", x, np.array([-1, *sample])), sample


def build(head: Head, inputs: HeadInputs) -> HeadGraph:
    if "graph" not in head.tensors:
        raise ConfigError("the onnx head lacks its tensor 'graph'")
    g, settings, model = GraphWriter(head, inputs), head.parsed(_Settings), head.tensors["graph"].tobytes()
    session = open_session(model, 1)
    feeds = {declared.name: _feed(g, inputs, declared) for declared in session.get_inputs()}
    outputs = [output.name for output in session.get_outputs()]
    if settings.output is None and len(outputs) != 1:
        raise ConfigError(f"the ONNX head has the outputs {shown(outputs)}; name the score with head.output")
    if (output := settings.output or outputs[0]) not in outputs:
        raise ConfigError(f"head.output: {unknown('output', output, outputs)}")
    part = OnnxPart(model=_MODEL, feeds=tuple(map(Port, feeds)), results=(Port(output, 0, (1,)),), reason=_REASON)
    try:
        run_part(part, session, [np.zeros((3, 1, *sample)) for _, sample in feeds.values()], [np.empty((3, 1))])
    except BadValue as error:
        raise ConfigError(f"the ONNX head cannot score a batch: {error}") from None
    graph, tensors = _scored(g, part, [value for value, _ in feeds.values()], settings)
    return HeadGraph(graph, {**tensors, _MODEL: head.tensors["graph"]})


def outline(head: Head, inputs: HeadInputs) -> HeadGraph:
    """To describe, and never to run. Only onnxruntime can read which columns the network takes, so it gets all."""
    g, settings = GraphWriter(head, inputs), head.parsed(_Settings)
    result = Port(settings.output or SCORE, 0, (1,))
    part = OnnxPart(model=_MODEL, feeds=(Port("columns"),), results=(result,), reason=_REASON)
    return _scored(g, part, [g.inputs([*range(inputs.dense_width), *inputs.feature_dims])], settings)


def _scored(g: GraphWriter, part: OnnxPart, feeds: list[Value], settings: _Settings) -> HeadGraph:
    logit = g.add(FOREIGN, *feeds, width=1, **msgspec.to_builtins(part))
    return g.finish({SCORE: g.activated(logit, settings.activation)})
