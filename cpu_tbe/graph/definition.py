"""A graph as a snapshot keeps it. Operations have the names and meanings that ONNX gives them."""

from typing import Any, Literal

import msgspec

from cpu_tbe.errors import ConfigError

LOOKUP = "Lookup"  # our one addition: the rows of the table that its attribute `table` names, each of `shape`


class Unsupported(ConfigError):
    """A sound graph that the compiler cannot run, though onnxruntime may."""


class MixesSamples(ConfigError):
    """A graph in which one sample's result depends on the others in its batch."""


class _Stored(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Node(_Stored, frozen=True):
    op: str
    inputs: list[str]  # an optional one that is left out is ""
    outputs: list[str]
    attributes: dict[str, Any] = {}
    bodies: dict[str, "Body"] = {}  # of a loop or a branch


class Body(_Stored, frozen=True):
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]


class Input(_Stored, frozen=True):
    """A value that each sample brings, with the batch as its first axis.

    "pooled" is a feature's pooled rows, "dense" is a dense column, and the other kinds are a feature's own values.
    """

    name: str
    kind: Literal["int", "bool", "float", "double", "pooled", "dense"]
    feature: str | int  # or the position of the dense column
    shape: list[int | str] = []  # of one sample; a name stands for a length that varies
    # How many ids each of its values has, or 0 for any, so that none reads another field's rows. The list repeats.
    limits: tuple[int, ...] = ()


class Output(_Stored, frozen=True):
    value: str
    batch_axis: int = 0


class Graph(_Stored, frozen=True, kw_only=True):
    """A name that no node or input defines is one of the tensors that are stored beside the graph."""

    inputs: list[Input]
    nodes: list[Node]
    outputs: dict[str, Output]
    weights: list[str] = []  # the tensors that an update may replace; the others are constants
    lengths: dict[str, int] = {}  # a usual number for each length that varies
    int8: tuple[str, ...] = ()  # the weights whose layers compute in 8-bit integers
    opset: int = 20
    batch: int = 2  # to trace with: an export may fix it, and at 1 a Squeeze would take the batch axis too
    keep_order: bool = False  # of sums, so that not even `context` changes a result's bits
