"""What all heads share: their stored form, what they are given, and stacks of linear layers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import NetworkBuilder, Span
from cpu_tbe.system.arrays import Array, Floats

Activation = Literal["sigmoid", "none"]
Parsed = TypeVar("Parsed")


@dataclass(frozen=True, eq=False)
class Head:
    """A head as a snapshot keeps it. Settings are JSON values."""

    kind: str
    tensors: Mapping[str, Array]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def parsed(self, kind: type[Parsed]) -> Parsed:
        try:
            return msgspec.convert(dict(self.settings), kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"the {self.kind} head's settings are malformed: {error}") from None

    def floats(self, name: str, ndim: int) -> Floats:
        if name not in self.tensors:
            raise ConfigError(f"the {self.kind} head lacks its tensor {name!r}")
        tensor = self.tensors[name]
        if tensor.ndim != ndim or not tensor.size or tensor.dtype != np.float32:
            raise ConfigError(
                f"head tensor {name!r} must be float32 with {ndim} axes, not {tensor.dtype} {tensor.shape}"
            )
        if not np.isfinite(tensor).all():
            raise ConfigError(f"head tensor {name!r} holds NaN or infinity")
        return tensor


@dataclass(frozen=True)
class HeadInputs:
    dense_width: int
    feature_dims: Mapping[str, int]  # in the order of the pooled columns

    @property
    def pooled_width(self) -> int:
        return sum(self.feature_dims.values())

    def columns(self) -> dict[str, slice]:
        """Each feature's place among the pooled columns."""
        edges = itertools.pairwise(itertools.accumulate(self.feature_dims.values(), initial=0))
        return {name: slice(*own) for name, own in zip(self.feature_dims, edges, strict=True)}


class Scorer(Protocol):
    def warm(self, threads: int) -> None:
        """Compile whatever a call will need."""

    def __call__(self, dense: Floats, pooled: Floats, threads: int) -> Floats:
        """[batch, dense width] and [batch, total dim] -> [batch]. Safe from any thread."""


def join_inputs(net: NetworkBuilder, inputs: HeadInputs, dense: Span, pooled: Span, names: Sequence[str | int]) -> Span:
    """Features, by name, and dense columns, by position, side by side."""
    known: dict[str | int, Span] = {column: dense.part(column, 1) for column in range(dense.width)}
    known |= {name: pooled.part(own.start, own.stop - own.start) for name, own in inputs.columns().items()}
    if not names or not known.keys() >= set(names):
        raise ConfigError(f"the head's inputs, {list(names)}, must be some of the model's features and dense columns")
    runs: list[Span] = []  # neighbours are copied together, and a single run not at all
    for part in map(known.__getitem__, names):
        if runs and runs[-1].start + runs[-1].width == part.start:
            runs[-1] = runs[-1].part(0, runs[-1].width + part.width)
        else:
            runs.append(part)
    if len(runs) == 1:
        return runs[0]
    joined, at = net.span(sum(run.width for run in runs)), 0
    for run in runs:
        at += net.copy(run, joined.part(at, run.width)).width
    return joined


def add_layers(
    net: NetworkBuilder, head: Head, stack: str, x: Span, source: str, relu_last: bool, out: Span | None = None
) -> Span:
    """Add `<stack>.0.weight`, `<stack>.0.bias`, `<stack>.1.weight` and so on, with ReLU between them.

    `source` says where the first layer's inputs come from, for the error when their number is wrong.
    """
    depth = 1
    while f"{stack}.{depth}.weight" in head.tensors:
        depth += 1
    for layer in range(depth):
        name, last = f"{stack}.{layer}", layer == depth - 1
        weight, bias = head.floats(f"{name}.weight", 2), head.floats(f"{name}.bias", 1)
        if weight.shape[1] != x.width:
            raise ConfigError(f"head layer {name!r} takes {weight.shape[1]} inputs, but gets {x.width} from {source}")
        needed = out.width if last and out else len(bias)
        if not len(weight) == len(bias) == needed:
            raise ConfigError(
                f"head layer {name!r} has {len(weight)} outputs and {len(bias)} biases; it needs {needed}"
            )
        x, source = net.linear(x, weight, bias, relu_last or not last, out if last else None), f"layer {name!r}"
    return x
