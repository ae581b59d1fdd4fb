"""What all heads share: their stored form, what they are given, and the writing of their graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgspec
import numpy as np

from cpu_tbe.errors import ConfigError, unknown
from cpu_tbe.graph.definition import Graph, Input, Node, Output
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.system.arrays import Array, Floats

Activation = Literal["sigmoid", "none"]
HiddenActivation = Literal["relu", "tanh", "sigmoid", "gelu", "silu", "leaky_relu", "none"]
Parsed = TypeVar("Parsed")
SCORE = "score"
INT8, INT16 = "int8_layers", "int16_layers"  # settings that any kind of head may have
HIDDEN = "hidden_activation"  # a setting of any built-in head, left out for ReLU
_OPERATORS = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "gelu": "Gelu", "leaky_relu": "LeakyRelu"}


@dataclass(frozen=True, eq=False)
class Head:
    """A head as a snapshot keeps it. Settings are JSON values."""

    kind: str
    tensors: Mapping[str, Array]
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def int8_layers(self) -> tuple[str, ...]:
        return tuple(self.settings.get(INT8, ()))

    @property
    def int16_layers(self) -> tuple[str, ...]:
        return tuple(self.settings.get(INT16, ()))

    def with_integer_layers(self, int8: Sequence[str] = (), int16: Sequence[str] = ()) -> "Head":
        """The same, with the layers of these weights computed in integers. The weights stay stored as floats."""
        listed = {key: list(names) for key, names in ((INT8, int8), (INT16, int16)) if names}
        return Head(self.kind, self.tensors, self._own_settings() | listed)

    def _own_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in (INT8, INT16)}

    def parsed(self, kind: type[Parsed]) -> Parsed:
        try:
            return msgspec.convert({key: x for key, x in self._own_settings().items() if key != HIDDEN}, kind)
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


class Value(NamedTuple):
    """A [batch, width] value of the graph that is being written."""

    name: str
    width: int


class GraphWriter:
    def __init__(self, head: Head, inputs: HeadInputs) -> None:
        self._head, self._nodes = head, list[Node]()
        self._weights: dict[str, Array] = {}
        self._constants: dict[str, Array] = {}
        self._inputs = [Input(f"dense {n}", "dense", n, [1]) for n in range(inputs.dense_width)]
        self._inputs += [Input(f"feature {name}", "pooled", name, [dim]) for name, dim in inputs.feature_dims.items()]
        self._values = {input.feature: Value(input.name, int(input.shape[0])) for input in self._inputs}

    def add(self, op: str, *inputs: Value | Array, width: int | None = None, **attributes: Any) -> Value:
        """A node whose result is as wide as its first input, unless `width` says otherwise."""
        names = [x.name if isinstance(x, Value) else self._constant(x) for x in inputs]
        self._nodes.append(Node(op, names, [name := f"value {len(self._nodes)}"], attributes))
        return Value(name, next(x.width for x in inputs if isinstance(x, Value)) if width is None else width)

    def _constant(self, array: Array) -> str:
        self._constants[name := f"constant {len(self._constants)}"] = array
        return name

    def weight(self, name: str, ndim: int) -> tuple[Value, tuple[int, ...]]:
        self._weights[name] = tensor = self._head.floats(name, ndim)
        return Value(name, len(tensor)), tensor.shape

    def join(self, parts: Sequence[Value]) -> Value:
        return self.add("Concat", *parts, width=sum(part.width for part in parts), axis=1)

    def inputs(self, names: Sequence[str | int]) -> Value:
        """Features, by name, and dense columns, by position, side by side."""
        if not names or not self._values.keys() >= set(names):
            raise ConfigError(
                f"the head's inputs, {list(names)}, must be some of the model's features and dense columns"
            )
        return self.join([self._values[name] for name in names])

    def layers(self, stack: str, x: Value, source: str, relu_last: bool, outputs: int | None = None) -> Value:
        """`<stack>.0.weight`, `<stack>.0.bias`, `<stack>.1.weight` and so on, with the activation between them.

        `source` says where the first layer's inputs come from, for the error when their number is wrong.
        """
        depth = 1
        while f"{stack}.{depth}.weight" in self._head.tensors:
            depth += 1
        for layer in range(depth):
            name, last = f"{stack}.{layer}", layer == depth - 1
            (weight, shape), (bias, _) = self.weight(f"{name}.weight", 2), self.weight(f"{name}.bias", 1)
            if shape[1] != x.width:
                raise ConfigError(f"head layer {name!r} takes {shape[1]} inputs, but gets {x.width} from {source}")
            needed = outputs if last and outputs else bias.width
            if not weight.width == bias.width == needed:
                raise ConfigError(
                    f"head layer {name!r} has {weight.width} outputs and {bias.width} biases; it needs {needed}"
                )
            x, source = self.add("Gemm", x, weight, bias, width=needed, transB=1), f"layer {name!r}"
            x = self._hidden(x) if relu_last or not last else x
        return x

    def _hidden(self, x: Value) -> Value:
        if (name := self._head.settings.get(HIDDEN, "relu")) not in get_args(HiddenActivation):
            raise ConfigError(f"head.{HIDDEN}: {unknown('value', name, get_args(HiddenActivation))}")
        if name == "silu":
            return self.add("Mul", x, self.add("Sigmoid", x))
        return x if name == "none" else self.add(_OPERATORS[name], x)

    def unless_overflowed(self, x: Value, witness: Value) -> Value:
        """`x`, but NaN where `witness` is infinite."""
        return self.add("Add", x, self.add("Sub", witness, witness))

    def activated(self, logit: Value, activation: Activation) -> Value:
        return self.add("Sigmoid", self.unless_overflowed(logit, logit)) if activation == "sigmoid" else logit

    def finish(self, outputs: Mapping[str, Value]) -> HeadGraph:
        named = {name: Output(value.name) for name, value in outputs.items()}
        graph = Graph(
            inputs=self._inputs, nodes=self._nodes, outputs=named, weights=list(self._weights), keep_order=True, batch=0
        )
        return HeadGraph(graph, self._weights | self._constants)
