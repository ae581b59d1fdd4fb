"""What onnxruntime computes, where the compiler has no operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from cpu_tbe.graph.definition import OnnxPart
from cpu_tbe.graph.ir.sizes import Scope
from cpu_tbe.graph.ir.values import Box, Op, Value


@dataclass(frozen=True)
class Foreign(Op):
    """One of a part's results. All of them come from one call."""

    part: OnnxPart
    result: int
    least_scope: ClassVar[Scope] = Scope.CONTEXT  # so that onnxruntime is called from one place
    is_cheap: ClassVar[bool] = False

    def whole_loops(self, value: Value) -> Iterable[int]:
        return range(len(value.shape))

    def reads(self, value: Value, box: Box) -> list[Box]:
        return [arg.box for arg in value.args]

    def __str__(self) -> str:
        return f"onnxruntime's {self.part.results[self.result].name!r}"
