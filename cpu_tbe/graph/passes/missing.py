"""A missing id reads no row, whatever the model adds to it on the way to its table."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cpu_tbe.graph.ir.arithmetic import TAKE, Check, apply, function_of
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.lookups import NO_ROW, Lookup
from cpu_tbe.graph.ir.values import BOOL, Value, make, rewrite
from cpu_tbe.graph.ir.views import Concat, Reshape, View, filled, under


def follow_missing(roots: Sequence[Value], no_row: Collection[str]) -> list[Value]:
    missing: dict[Value, Value] = {}  # where an integer comes from a -1 of such a feature

    def of(value: Value) -> Value:
        if value not in missing and isinstance(value.op, View) and value.args[0] in missing:
            return make(value.op, [missing[value.args[0]]], value.shape, BOOL, starts=value.starts)
        return missing.get(value) or filled(False, value.shape, BOOL)

    def rule(_: Value, value: Value) -> Value:
        op, name, args = value.op, function_of(value), value.args
        if isinstance(op, View) and under(value) not in missing and any(under(x) in missing for x in args[0].args):
            value = value.rebuilt([rule(args[0], args[0])])
        if isinstance(op, Read) and op.kind == "int" and op.feature in no_row:
            missing[value] = apply("equal", value, -1)
        elif not any(under(arg) in missing for arg in args):
            pass
        elif isinstance(op, Lookup):
            if isinstance(under(args[0]).op, Read):
                return value.rebuilt(args, op=replace(op, skips=True))
            return value.rebuilt([apply("where", of(args[0]), NO_ROW, args[0])])
        elif isinstance(op, Reshape | Concat):
            missing[value] = make(op, [of(arg) for arg in args], value.shape, BOOL)
        elif isinstance(name, Check):
            value = apply(name, args[0], apply("max", args[1], of(args[0])))
            missing[value] = of(args[0])
        elif name and value.dtype.kind in "iu":
            flags = [of(arg) for arg in args[name == TAKE :]]
            missing[value] = (
                apply("where", args[0], *flags[1:]) if name == "where" else apply("max", *flags[:1], flags[-1])
            )
        return value

    return rewrite(roots, rule) if no_row else list(roots)
