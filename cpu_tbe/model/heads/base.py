"""What all heads share: their stored form, what they are given, and stacks of linear layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from cpu_tbe.arrays import Array, Floats
from cpu_tbe.errors import ConfigError
from cpu_tbe.kernels.network import NetworkBuilder, Span


@dataclass(frozen=True, eq=False)
class Head:
    """A head as a snapshot keeps it. Settings are JSON values."""

    kind: str
    tensors: Mapping[str, Array]
    settings: Mapping[str, Any] = field(default_factory=dict)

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


class Scorer(Protocol):
    def warm(self, threads: int) -> None:
        """Compile whatever a call will need."""

    def __call__(self, dense: Floats, pooled: Floats, threads: int) -> Floats:
        """[batch, dense width] and [batch, total dim] -> [batch]. Safe from any thread."""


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
