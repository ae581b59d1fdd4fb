"""The operations that the compiler knows, a module for each family. Each is written once, in the tracer's terms."""

from cpu_tbe.graph.operations import control, elementwise, indexing, layers, movement, reductions
from cpu_tbe.graph.operations.base import OPERATIONS, Call

__all__ = ["OPERATIONS", "Call", "control", "elementwise", "indexing", "layers", "movement", "reductions"]
