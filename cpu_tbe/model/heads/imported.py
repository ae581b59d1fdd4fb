"""A whole model that was imported: its own graph, in which lookups of our tables stand for its embeddings.

The tensor `graph` is the graph's JSON, and `tensors/<name>` are its weights and constants.
"""

from collections.abc import Mapping

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.definition import FOREIGN, Graph, Node, OnnxPart, Output, Port
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.model.heads.base import Head, HeadInputs
from cpu_tbe.snapshot.config import Settings
from cpu_tbe.system.arrays import Array

KIND = "imported"
TENSORS = "tensors/"
_MODEL = "onnx model"


class Fallback(Settings, frozen=True, kw_only=True):
    """In format version 2: the graph holds only the lookups, and the tensor `onnx` holds the rest."""

    reason: str  # why the compiler could not take the model
    outputs: dict[str, str]  # our name -> its name
    weights: tuple[str, ...] = ()  # that it names as external
    batch: int | None = None  # if it takes no other size
    fewest: int = 1  # samples in a batch


class Imported(Settings, frozen=True, kw_only=True):
    outputs: dict[str, int]  # each one's values for a sample
    onnxruntime: Fallback | None = None
    typed: bool = False  # from format version 3 on. A reader of version 2 would compute all of it in float32
    tables: dict[str, str] = msgspec.field(default_factory=dict)  # by the names of their tensors in the source
    copied: tuple[str, ...] = ()  # tables of which the head has a float copy, under that name
    # Only from a live module: each key of its state dict -> the name of that table's tensor, or of that weight of the
    # graph. Tied weights have one name. A file's weights may be folded together, whatever their names.
    state: dict[str, str] = msgspec.field(default_factory=dict)
    fixed: dict[str, str] = msgspec.field(default_factory=dict)  # a digest of each other tensor that the module read


def imported_head(graph: Graph, tensors: Mapping[str, Array], settings: Imported) -> Head:
    stored: dict[str, Array] = {"graph": np.frombuffer(msgspec.json.encode(graph), np.uint8)}
    stored |= {TENSORS + name: x for name, x in tensors.items()}
    return Head(KIND, stored, msgspec.to_builtins(msgspec.structs.replace(settings, typed=True)))


def build(head: Head, _inputs: HeadInputs) -> HeadGraph:
    settings = head.parsed(Imported)
    tensors = {name.removeprefix(TENSORS): x for name, x in head.tensors.items() if name.startswith(TENSORS)}
    try:
        graph = msgspec.json.decode(head.tensors["graph"].data, type=Graph)
        if fallback := settings.onnxruntime:
            return HeadGraph(
                _with_fallback(graph, fallback, settings.outputs), tensors | {_MODEL: head.tensors["onnx"]}
            )
    except (KeyError, msgspec.DecodeError) as error:
        raise ConfigError(f"the imported head is malformed: {error!r}") from None
    return HeadGraph(graph, tensors)


def _with_fallback(graph: Graph, fallback: Fallback, widths: Mapping[str, int]) -> Graph:
    """Its model's inputs are named after the graph's outputs, and after its inputs that are not pooled."""
    feeds = {input.name: Output(input.name) for input in graph.inputs if input.kind != "pooled"} | graph.outputs
    part = OnnxPart(
        model=_MODEL,
        feeds=tuple(Port(name, feed.batch_axis) for name, feed in feeds.items()),
        results=tuple(Port(fallback.outputs[name], 0, (width,)) for name, width in widths.items()),
        reason=fallback.reason,
        weights=fallback.weights,
        batch=fallback.batch,
        fewest=fallback.fewest,
    )
    outputs = {name: Output(f"{_MODEL} {name}") for name in widths}
    node = Node(
        FOREIGN, [x.value for x in feeds.values()], [x.value for x in outputs.values()], msgspec.to_builtins(part)
    )
    return msgspec.structs.replace(graph, nodes=[*graph.nodes, node], outputs=outputs)
