"""A fused expression of any types, or the reduction of one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.vector_math import element_of
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Value
from cpu_tbe.graph.ir.arithmetic import TAKE, Expression, fold
from cpu_tbe.graph.ir.functions import FUNCTIONS, neutral
from cpu_tbe.graph.kernels.base import (
    FAULT_BYTES,
    LANES,
    first_lanes,
    from_memory,
    loop_arguments,
    outer_loops,
    read,
    read_arguments,
    store_first,
    to_memory,
)

# How the lanes of an operand lie: one element for the whole call; one for each vector; side by side; or apart.
Access: TypeAlias = Literal["same", "splat", "vector", "strided"]
# What the lanes are: rows of a block; an axis of the result; or the axis that is reduced.
Lanes: TypeAlias = Literal["rows", "result", "terms"]
CHECK = "check "  # and its number, as a function's name


class Operand(NamedTuple):
    dtype: str
    access: Access
    is_choices: bool = False  # that `take` picks from


class _Term(NamedTuple):
    dtype: np.dtype[Any]
    value: Value  # or the number of the choices
    is_splat: bool


@dataclass(frozen=True)
class Elementwise:
    """The last operand is the result. Loads may read past an operand's end, but stores never write there.

    Only a block's spare lanes are written, with copies of its last row.
    """

    expression: Expression
    reduce: str | None
    interleaved: bool
    operands: tuple[Operand, ...]
    lanes: Lanes
    width: int  # of a vector
    depth: int

    @property
    def _moving(self) -> list[str]:
        return [str(number) for number, operand in enumerate(self.operands) if operand.access != "same"]

    def arguments(self) -> list[str]:
        names = ["size", *["terms"] * bool(self.reduce), *loop_arguments(self.depth, self._moving)]
        for number, (_, access, is_choices) in enumerate(self.operands):
            own = [str(number)] if access == "same" else [f"{number} term"] * bool(self.reduce)
            own += [f"{number} step"] * (self.lanes == "rows" and access in ("vector", "strided"))
            own += [f"{number} lane"] * (access == "strided")
            names += [*own, *[f"{number} choice", f"{number} choices"] * is_choices]
        return names + ["faults", "rows", "problem"] * (CHECK in repr(self.expression))

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        _Emitting(e, self, read_arguments(e, self, table, frame)).all(dict.fromkeys(self._moving))


class _Emitting:
    def __init__(self, e: Emitter, kernel: Elementwise, given: dict[str, Value]) -> None:
        self.e, self.kernel, self.given = e, kernel, given
        self.dtypes = [np.dtype(operand.dtype) for operand in kernel.operands]
        self.same = {n: self._load(n, given[str(n)]) for n, x in enumerate(kernel.operands) if x.access == "same"}
        self.first = self.left = I64(0)  # of the current vector: its first lane's number, and how many there still are

    def all(self, moving: dict[str, Any]) -> None:
        e, kernel, given = self.e, self.kernel, self.given
        at = {name: given[name] for name in moving}
        if kernel.lanes == "rows":
            with self._vectors(at, given["size"]) as at, outer_loops(e, given, kernel.depth, at) as at:
                self._store(at, self._result(at))
            return
        with outer_loops(e, given, kernel.depth, at) as at:
            if kernel.lanes == "terms":
                e.store(at[str(len(self.dtypes) - 1)], to_memory(e, self._along(at), self.dtypes[-1]))
                return
            with self._vectors(at, given["size"]) as at:
                self._store(at, self._result(at))

    @contextmanager
    def _vectors(self, at: dict[str, Value], size: Value) -> Iterator[dict[str, Value]]:
        e, kernel, moved = self.e, self.kernel, dict(at)
        with e.loop(0, size, kernel.width) as self.first:
            self.left = e.ir.sub(size, self.first)
            for name in at:
                if f"{name} step" in self.given:
                    moved[name] = e.offset(at[name], e.ir.udiv(self.first, I64(LANES)), self.given[f"{name} step"])
                elif kernel.operands[int(name)].access != "splat":
                    moved[name] = e.offset(at[name], self.first, self._lane(int(name)))
            yield moved

    def _lane(self, number: int) -> Value:
        access = self.kernel.operands[number].access
        return (
            self.given[f"{number} lane"] if access == "strided" else self.dtypes[number].itemsize * (access == "vector")
        )

    def _each_lane(self, number: int, address: Value) -> Iterator[tuple[Value, Value]]:
        """Its number and its address. Those past the end repeat the last."""
        e, last = self.e, self.e.offset(self.left, -1)
        for lane in range(self.kernel.width):
            yield I32(lane), e.offset(address, e.minimum(I64(lane), last), self._lane(number))

    def _load(self, number: int, address: Value, moved: Callable[[Value], Value] | None = None) -> Value:
        e, access, element = self.e, self.kernel.operands[number].access, element_of(self.dtypes[number])
        if access != "strided" and not moved:
            vector = read(e, address, self.kernel.width, access == "vector", element)
        else:
            vector = ir.Constant(ir.VectorType(element, self.kernel.width), None)
            for lane, own in self._each_lane(number, address):
                vector = e.ir.insert_element(
                    vector, e.load(e.ir.add(own, moved(lane)) if moved else own, element), lane
                )
        return from_memory(e, vector, self.dtypes[number])

    def _store(self, at: dict[str, Value], vector: Value) -> None:
        e, number = self.e, len(self.dtypes) - 1
        vector, address = to_memory(e, vector, self.dtypes[-1]), at[str(number)]
        if self.kernel.operands[-1].access == "strided":
            for lane, own in reversed(list(self._each_lane(number, address))):
                e.store(own, e.ir.extract_element(vector, lane))
        elif self.kernel.lanes == "rows" or self.kernel.width == 1:
            e.store(address, vector)
        else:
            store_first(e, address, vector, self.left, self.dtypes[-1].itemsize)

    def _term(self, at: dict[str, Value]) -> Value:
        def operand(number: int) -> _Term:
            _, access, is_choices = self.kernel.operands[number]
            value = (
                number if is_choices else self.same[number] if access == "same" else self._load(number, at[str(number)])
            )
            return _Term(self.dtypes[number], value, access in ("same", "splat"))

        return fold(self.kernel.expression, operand, partial(self._apply, at)).value

    def _apply(self, at: dict[str, Value], name: str, *terms: _Term) -> _Term:
        is_splat = all(term.is_splat for term in terms)
        if name == TAKE:
            return _Term(terms[0].dtype, self._take(terms[0].value, at, terms[1]), is_splat)
        if name.startswith(CHECK):
            self._check(terms[1].value, int(name.removeprefix(CHECK)))
            return terms[0]
        function = FUNCTIONS[name]
        value = function.emit(self.e, terms[-1].dtype, *(term.value for term in terms))
        return _Term(function.result or terms[-1].dtype, value, is_splat)

    def _take(self, number: int, at: dict[str, Value], index: _Term) -> Value:
        """An index is kept inside, so that no row reads wildly before its check is looked at."""
        e, address, last = self.e, at[str(number)], self.e.offset(self.given[f"{number} choices"], -1)

        def moved(lane: Value) -> Value:
            position = e.minimum(e.ir.extract_element(index.value, lane), last)
            return e.ir.mul(e.call("llvm.smax.i64", I64, [position, I64(0)]), self.given[f"{number} choice"])

        return (
            self._load(number, e.ir.add(address, moved(I32(0))))
            if index.is_splat
            else self._load(number, address, moved)
        )

    def _check(self, is_valid: Value, number: int) -> None:
        e, b, width = self.e, self.e.ir, self.kernel.width
        bad = b.zext(b.bitcast(b.and_(b.not_(is_valid), first_lanes(e, self.left, width)), ir.IntType(width)), I64)
        by_lane = self.kernel.lanes == "rows"
        with (
            b.if_then(b.icmp_signed("!=", bad, I64(0)), likely=False),
            e.set_bits(bad) if by_lane else e.loop(0, self.given["rows"]) as row,
        ):
            fault = e.offset(self.given["faults"], b.add(self.first, row) if by_lane else row, FAULT_BYTES)
            with b.if_then(b.icmp_signed("==", e.load(fault, I64), I64(0))):
                e.store(fault, e.offset(self.given["problem"], number))

    def _combined(self, left: Value, right: Value) -> Value:
        return FUNCTIONS[str(self.kernel.reduce)].emit(self.e, self.dtypes[-1], left, right)

    def _nothing(self) -> Value:
        dtype = self.dtypes[-1]
        element = ir.IntType(1) if dtype.kind == "b" else element_of(dtype)
        return ir.Constant(
            ir.VectorType(element, self.kernel.width), [neutral(str(self.kernel.reduce), dtype)] * self.kernel.width
        )

    def _reduced(self, at: dict[str, Value], first: Value | int, step: int) -> Value:
        e, total = self.e, self.e.variable(self._nothing())
        with e.loop(first, self.given["terms"], step) as term:
            moved = {name: e.offset(address, term, self.given[f"{name} term"]) for name, address in at.items()}
            e.ir.store(self._combined(e.ir.load(total), self._term(moved)), total)
        return e.ir.load(total)

    def _result(self, at: dict[str, Value]) -> Value:
        e, kernel = self.e, self.kernel
        if not kernel.reduce:
            return self._term(at)
        if not kernel.interleaved:
            return self._reduced(at, 0, 1)
        element, size = element_of(self.dtypes[-1]), kernel.width * self.dtypes[-1].itemsize
        kept = e.stack_bytes(LANES * size)
        with e.loop(0, LANES) as part:
            e.store(e.offset(kept, part, size), self._reduced(at, part, LANES))
        sums = [e.load(e.offset(kept, part, size), element, kernel.width) for part in range(LANES)]
        while (half := len(sums) // 2) > 0:
            sums = list(map(self._combined, sums[:half], sums[half:]))
        return sums[0]

    def _along(self, at: dict[str, Value]) -> Value:
        """A vector of partial results, whose halves are then combined."""
        e, b, total = self.e, self.e.ir, self.e.variable(self._nothing())
        with self._vectors(at, self.given["terms"]) as moved:
            term = e.variable(self._term(moved))
            with b.if_then(b.icmp_signed("<", self.left, I64(self.kernel.width)), likely=False):
                b.store(b.select(first_lanes(e, self.left, self.kernel.width), b.load(term), self._nothing()), term)
            b.store(self._combined(b.load(total), b.load(term)), total)
        result, half = b.load(total), self.kernel.width
        while half := half // 2:
            result = self._combined(e.take(result, range(half)), e.take(result, range(half, 2 * half)))
        return result
