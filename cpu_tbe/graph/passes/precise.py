"""A function of the inputs that is then rounded or compared is computed in float64.

A bucket such as floor(log(x)) jumps by a whole step where the last bit of the logarithm is off.
"""

from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import apply, cast, function_of
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.values import FLOAT32, FLOAT64, Value, in_order, rewrite


def _jumps(value: Value) -> bool:
    name = function_of(value)
    return bool(name) and value.is_cheap and (name in ("floor", "round") or value.dtype.kind != "f")


def make_thresholds_precise(roots: Sequence[Value]) -> list[Value]:
    before_a_jump = set(in_order(filter(_jumps, in_order(roots))))

    def rule(old: Value, value: Value) -> Value:
        name = function_of(value)
        if old in before_a_jump and value.dtype == FLOAT32 and name in FUNCTIONS and FUNCTIONS[name].approximate:
            return cast(apply(name, cast(value.args[0], FLOAT64)), FLOAT32)
        return value

    return rewrite(roots, rule)
