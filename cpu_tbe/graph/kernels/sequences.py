"""Counting, running sums and orders, one element at a time."""

from dataclasses import dataclass

import numpy as np

from cpu_tbe.codegen.vector_math import element_of
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Value
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.kernels.base import loop_arguments, outer_loops, read_arguments


@dataclass(frozen=True)
class Counting:
    def arguments(self) -> list[str]:
        return ["out", "size", "start"]

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        given = read_arguments(e, self, table, frame)
        with e.loop(0, given["size"]) as at:
            e.store(e.offset(given["out"], at, 8), e.ir.add(given["start"], at))


@dataclass(frozen=True)
class AlongAxis:
    """From `size` elements to `kept`."""

    kind: str
    dtype: str
    depth: int

    def arguments(self) -> list[str]:
        return ["size", "kept", "x step", "out step", *loop_arguments(self.depth, ["x", "out"])]

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        b, given, dtype = e.ir, read_arguments(e, self, table, frame), np.dtype(self.dtype)
        with outer_loops(e, given, self.depth, {"x": given["x"], "out": given["out"]}) as at:
            if self.kind != "running_sum":
                _Heap(e, given, at, dtype, self.kind == "descending").sort()
                return
            total = e.variable(e.splat(element_of(dtype)(0), 1))
            with e.loop(0, given["size"]) as index:
                term = e.load(e.offset(at["x"], index, given["x step"]), element_of(dtype), 1)
                b.store(FUNCTIONS["add"].emit(e, dtype, b.load(total), term), total)
                e.store(e.offset(at["out"], index, given["out step"]), b.load(total))


class _Heap:
    """The best positions so far, in the result itself, with the worst of them on top."""

    def __init__(
        self, e: Emitter, given: dict[str, Value], at: dict[str, Value], dtype: np.dtype, descends: bool
    ) -> None:
        self.e, self.given, self.at, self.dtype, self.descends = e, given, at, dtype, descends

    def _place(self, index: Value | int) -> Value:
        return self.e.offset(self.at["out"], index, self.given["out step"])

    def _is_after(self, left: Value, right: Value) -> Value:
        e, b = self.e, self.e.ir
        x, y = (
            e.load(e.offset(self.at["x"], at, self.given["x step"]), element_of(self.dtype), 1) for at in (left, right)
        )

        def is_less(x: Value, y: Value) -> Value:
            less, differs = (FUNCTIONS[name].emit for name in ("less", "differs"))
            only_nan = b.and_(differs(e, self.dtype, y, y), b.not_(differs(e, self.dtype, x, x)))
            return b.extract_element(b.or_(less(e, self.dtype, x, y), only_nan), I32(0))

        x, y = (x, y) if self.descends else (y, x)
        return b.or_(is_less(x, y), b.and_(b.not_(is_less(y, x)), b.icmp_signed(">", left, right)))

    def _sink(self, position: Value, hole: Value, count: Value) -> None:
        e, b, slot = self.e, self.e.ir, self.e.variable(hole)
        test, body, move, done = (b.append_basic_block() for _ in range(4))
        b.branch(test)
        b.position_at_end(test)
        child = e.offset(I64(1), b.load(slot), 2)
        b.cbranch(b.icmp_signed("<", child, count), body, done)
        b.position_at_end(body)
        other = e.minimum(e.offset(child, 1), e.offset(count, -1))
        child = b.select(self._is_after(e.load(self._place(other), I64), e.load(self._place(child), I64)), other, child)
        b.cbranch(self._is_after(worst := e.load(self._place(child), I64), position), move, done)
        b.position_at_end(move)
        e.store(self._place(b.load(slot)), worst)
        b.store(child, slot)
        b.branch(test)
        b.position_at_end(done)
        e.store(self._place(b.load(slot)), position)

    def sort(self) -> None:
        e, b, kept = self.e, self.e.ir, self.given["kept"]
        with e.loop(0, kept) as done:
            self._sink(position := b.sub(e.offset(kept, -1), done), position, kept)
        with (
            b.if_then(b.icmp_signed(">", kept, I64(0))),
            e.loop(kept, self.given["size"]) as position,
            b.if_then(self._is_after(e.load(self._place(0), I64), position)),
        ):
            self._sink(position, I64(0), kept)
        with e.loop(1, kept) as done:
            last = e.load(self._place(left := b.sub(kept, done)), I64)
            e.store(self._place(left), e.load(self._place(0), I64))
            self._sink(last, I64(0), left)
