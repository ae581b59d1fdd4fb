"""A graph as a snapshot keeps it. Operations have the names and meanings that ONNX gives them."""

from typing import Any, Literal

import msgspec

from cpu_tbe.errors import ConfigError

# Our additions to ONNX's operators.
LOOKUP = "Lookup"  # the rows that its input names, each of `shape`, of the table that its attribute `table` names
TABLE = "Table"  # all of `table`, as a tensor of `shape`. Only the rows that an output needs are read
OWN_ROW = "OwnRow"  # its input without the batch axis, for a model that takes one value for the whole batch
FOREIGN = "Onnx"  # what onnxruntime makes of its inputs; see `OnnxPart`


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
    may_be_empty: bool = False  # if its length varies, and is no other input's


class Output(_Stored, frozen=True):
    value: str
    batch_axis: int = 0


class Port(_Stored, frozen=True):
    """An input or an output of an ONNX model. The rows' shares lie one after another along `batch_axis`."""

    name: str
    batch_axis: int | None = 0  # None: it does not depend on the row
    shape: tuple[int | str, ...] = ()  # of an output's share, with the batch axis kept
    dtype: str = "float32"  # of an output


class OnnxPart(_Stored, frozen=True, kw_only=True):
    """The attributes of a FOREIGN node. Its inputs and outputs are the feeds and the results, in order."""

    model: str  # the tensor that holds the model's bytes
    feeds: tuple[Port, ...]
    results: tuple[Port, ...]
    reason: str  # why the compiler cannot run it
    weights: tuple[str, ...] = ()  # the tensors that the model names as external
    batch: int | None = None  # if it takes no other size. With 1, rows cannot depend on each other
    fewest: int = 1  # rows in a batch, as a Squeeze may break it on one alone


class Graph(_Stored, frozen=True, kw_only=True):
    """A name that no node or input defines is one of the tensors that are stored beside the graph."""

    inputs: list[Input]
    nodes: list[Node]
    outputs: dict[str, Output]
    weights: list[str] = []  # the tensors that an update may replace; the others are constants
    lengths: dict[str, int] = {}  # a usual number for each length that varies
    int8: tuple[str, ...] = ()  # the weights whose layers compute in 8-bit integers
    int16: tuple[str, ...] = ()  # likewise
    opset: int = 20
    batch: int = 2  # the size that its constants take the batch to have, or 0 if they take any
    keep_order: bool = False  # of sums, so that not even `context` changes a result's bits
