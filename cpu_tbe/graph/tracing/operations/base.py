"""What an operation is given: the tracer, its node's attributes, and then its inputs, with None for one left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cpu_tbe.graph.definition import Node
from cpu_tbe.graph.tracing.known import numbers
from cpu_tbe.graph.tracing.tensor import Rows, Tensor


@dataclass(frozen=True)
class Call:
    node: Node
    opset: int
    run_body: Callable[[str, Sequence[Any]], list[Any]]  # one of the node's bodies, by name, on these inputs
    rows: Rows | None  # the batch, if it is followed
    batch: int  # as in `Graph`

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def integers(self, attribute: str, given: Tensor | None) -> list[Any] | None:
        """What older opsets have as an attribute, and newer ones as an input."""
        found: list[Any] | None = self.get(attribute) if given is None else numbers(given, attribute)
        return found


# Gives a tensor, or a tuple of them for a node with several outputs. A list is an ONNX sequence.
Operation: TypeAlias = Callable[..., Any]
OPERATIONS: dict[str, Operation] = {}


def operation(*names: str) -> Callable[[Operation], Operation]:
    def register(function: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register
