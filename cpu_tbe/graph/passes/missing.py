"""A missing id reads no row, whatever the model adds to it on the way to its table."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cpu_tbe.graph.ir.arithmetic import TAKE, Check, apply, function_of, seen_like
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.lookups import NO_ROW, Lookup
from cpu_tbe.graph.ir.values import BOOL, Value, make, rewrite
from cpu_tbe.graph.ir.views import Concat, Reshape, View, filled, under


class _Follower:
    def __init__(self, no_row: Collection[str]) -> None:
        self._no_row, self._missing = no_row, dict[Value, Value]()  # where an integer comes from such a feature's -1

    def _of(self, value: Value) -> Value:
        if value not in self._missing and under(value) in self._missing:
            return seen_like(value, self._missing[under(value)])
        return self._missing.get(value) or filled(False, value.shape, BOOL)

    def __call__(self, old: Value, value: Value) -> Value:
        op, name, args, missing = value.op, function_of(value), value.args, self._missing
        if isinstance(op, View):
            return value if isinstance(old.op, View) or args[0] in missing else value.rebuilt([self(old, args[0])])
        if isinstance(op, Read) and op.kind == "int" and op.feature in self._no_row:
            missing[value] = apply("equal", value, -1)
        if not any(under(arg) in missing for arg in args):
            return value
        flags = list(map(self._of, args))
        if isinstance(op, Lookup) and isinstance(under(args[0]).op, Read):
            return value.rebuilt(args, op=replace(op, skips=True))
        if isinstance(op, Lookup):
            return value.rebuilt([apply("where", flags[0], NO_ROW, args[0])])
        if isinstance(op, Reshape | Concat):
            missing[value] = make(op, flags, value.shape, BOOL)
        elif isinstance(name, Check):
            value = apply(name, args[0], apply("max", args[1], flags[0]))
            missing[value] = flags[0]
        elif name == "where" and value.dtype.kind in "iu":
            missing[value] = apply("where", args[0], *flags[1:])
        elif name and value.dtype.kind in "iu":
            missing[value] = flags[1] if name == TAKE else apply("max", flags[0], flags[-1])
        return value


def follow_missing(roots: Sequence[Value], no_row: Collection[str]) -> list[Value]:
    return rewrite(roots, _Follower(no_row)) if no_row else list(roots)
