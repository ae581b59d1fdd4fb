"""A division by a constant becomes a multiplication, where the dividend's last bit is in doubt anyway."""

from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import apply, function_of
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.values import FLOAT32, Value, rewrite
from cpu_tbe.graph.ir.views import under, uniform


def multiply_by_reciprocals(roots: Sequence[Value]) -> list[Value]:
    inexact: set[Value] = set()

    def rule(_: Value, value: Value) -> Value:
        inner = under(value)
        name, args = function_of(inner), inner.args
        if name not in FUNCTIONS or value.dtype != FLOAT32 or value.is_cheap:
            return value
        if FUNCTIONS[name].approximate or (name == "mul" and not inexact.isdisjoint(map(under, args))):
            inexact.add(inner)
        elif name == "div" and inner is value and under(args[0]) in inexact and 1e-30 < (uniform(args[1]) or 0) < 1e30:
            return apply("mul", args[0], 1 / uniform(args[1]))
        return value

    return rewrite(roots, rule)
