"""Chains of elementwise maps become one kernel, also inside the reduction that ends them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from cpu_tbe.graph.ir.arithmetic import TAKE, Expression, Map, fold, operands_of
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.sizes import largest, typical
from cpu_tbe.graph.ir.values import Value, is_fixed, readers, rewrite
from cpu_tbe.graph.ir.views import View, under, uniform, varying_axes
from cpu_tbe.graph.passes.tile import has_two_lengths

_MOST_OPERANDS, _MOST_FUNCTIONS = 12, 96  # of a fused expression
_MOST_REPEATED = 3  # cheap functions, that are computed twice rather than stored
_FEWEST_INTERLEAVED = 64  # terms of a sum


def _functions(expression: Expression) -> list[object]:
    found: list[object] = []
    fold(expression, lambda _: None, lambda name, *_: found.append(name))
    return found


def _is_cheap(expression: Expression) -> bool:
    names = _functions(expression)
    return len(names) <= _MOST_REPEATED and all(isinstance(x, str) and x != TAKE and FUNCTIONS[x].cheap for x in names)


def _kernels(roots: Sequence[Value]) -> dict[Value, set[Value]]:
    """For each map that could be computed where it is read, the kernels that would then compute it."""
    read_by, kernels = readers(roots), dict[Value, set[Value]]()
    for value in reversed(read_by):
        if is_fixed(value) or not isinstance(value.op, Map) or value.op.reduce:
            continue
        uses = [
            (seen, reader)
            for first in read_by[value]
            for seen, reader in (
                [(first, x) for x in read_by[first]] if isinstance(first.op, View) else [(value, first)]
            )
        ]
        if any(not isinstance(x.op, Map) or seen not in x.args or len(seen.shape) > len(x.loops) for seen, x in uses):
            continue
        found = {kernel for _, reader in uses for kernel in kernels.get(reader, [reader])}
        if value.is_cheap and has_two_lengths(value):  # a mask, which would take memory for each pair of positions
            kernels[value] = found
        elif all((x.scope, x.steps) == (value.scope, value.steps) for x in found):
            # Loops that it does not vary along would repeat it.
            repeats = sum(typical(seen.shape) for seen in {seen for seen, _ in uses}) > typical(value.shape)
            if not repeats and (len(found) == 1 or (len(found) == 2 and _is_cheap(value.op.expression))):
                kernels[value] = found
    return kernels


def _inlined(value: Value, inline: set[Value]) -> Value:
    assert isinstance(value.op, Map)
    operands: dict[Value, int] = {}

    def operand(arg: Value) -> int:
        return operands.setdefault(arg, len(operands))

    def expanded(number: int) -> Expression:
        arg, op = value.args[number], under(value.args[number]).op
        if under(arg) not in inline or not isinstance(op, Map) or op.reduce or len(arg.shape) > len(value.loops):
            return operand(arg)
        inner = operands_of(arg)
        if sum(uniform(x) is None for x in {*operands, *inner, *value.args}) > _MOST_OPERANDS:
            return operand(arg)
        fused: Expression = fold(op.expression, lambda at: operand(inner[at]), lambda *part: cast(Expression, part))
        return fused

    expression = fold(value.op.expression, expanded, lambda *part: part)
    if len(_functions(expression)) > _MOST_FUNCTIONS:
        return value
    args = list(operands)
    lead = max(args, key=lambda arg: len(varying_axes(arg)))
    is_along = value.op.reduce == "add" and varying_axes(lead)[-1:] == (len(value.shape),)
    interleaved = is_along and largest(value.loops[-1]) >= _FEWEST_INTERLEAVED
    return value.rebuilt(args, op=replace(value.op, expression=expression, interleaved=interleaved))


def fuse(roots: Sequence[Value]) -> list[Value]:
    kernels, inline = _kernels(roots), set[Value]()

    def rule(old: Value, value: Value) -> Value:
        if not isinstance(old.op, Map) or not isinstance((inner := under(value)).op, Map):
            return value
        fused = _inlined(inner, inline)
        op = under(fused).op
        is_mask = old.is_cheap and has_two_lengths(old)
        if old in kernels and isinstance(op, Map) and (len(kernels[old]) == 1 or _is_cheap(op.expression) or is_mask):
            inline.add(under(fused))
        return fused if inner is value else value.rebuilt([fused])

    return rewrite(roots, rule)
