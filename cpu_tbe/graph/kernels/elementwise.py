"""A fused expression, or the reduction of one. The kernel knows no shape, so models and lengths share it."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I32, Emitter, Value
from cpu_tbe.graph.functions import FUNCTIONS
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, KernelCall, Memory, entry, read
from cpu_tbe.graph.steps import Expression, Map, evaluate
from cpu_tbe.system.arrays import Array

# How an operand is read: one float for the whole step; one for each vector; a whole vector; or one for each lane.
Access: TypeAlias = Literal["same", "splat", "vector", "gather"]
_NEUTRAL = {"add": -0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}


@dataclass(frozen=True)
class Elementwise:
    """The table has the output, the operands that are "same", and then for each vector and term the others."""

    expression: Expression
    reduce: str | None
    access: tuple[Access, ...]
    lanes: int

    def emit(
        self, e: Emitter, shared: Value, samples: Value, table: Value, count: Value, terms: Value, _: Value
    ) -> None:
        b, lanes, out = e.ir, self.lanes, e.offset(samples, entry(e, table))
        same = [number for number, access in enumerate(self.access) if access == "same"]
        values = {n: read(e, e.offset(shared, entry(e, table, 1 + at)), lanes, False) for at, n in enumerate(same)}
        cursor = e.variable(e.offset(table, 1 + len(same), 4))

        def next_term() -> Value:
            entries, used = b.load(cursor), 0
            for number, access in enumerate(self.access):
                if access == "gather":
                    values[number] = ir.Constant(ir.VectorType(F32, lanes), None)
                    for lane in range(lanes):
                        one = e.load(e.offset(samples, entry(e, entries, used + lane)), F32)
                        values[number] = b.insert_element(values[number], one, I32(lane))
                    used += lanes
                elif access != "same":
                    address = e.offset(samples if access == "vector" else shared, entry(e, entries, used))
                    values[number], used = read(e, address, lanes, access == "vector"), used + 1
            b.store(e.offset(entries, used, 4), cursor)
            return evaluate(self.expression, values.__getitem__, lambda name, *operands: _apply(e, name, *operands))

        with e.loop(0, count) as at:
            if self.reduce:
                total = e.variable(ir.Constant(ir.VectorType(F32, lanes), [_NEUTRAL[self.reduce]] * lanes))
                with e.loop(0, terms):
                    b.store(_apply(e, self.reduce, b.load(total), next_term()), total)
            e.store(e.offset(out, at, lanes * FLOAT), b.load(total) if self.reduce else next_term())


def _apply(e: Emitter, name: str, *operands: Value) -> Value:
    emit = FUNCTIONS[name].emit
    assert emit is not None
    return emit(e, *operands)


def _across_elements(offsets: Array, lanes: int) -> tuple[Access, Array]:
    """For a lone sample: [vectors, terms, entries] from [outputs, terms]. Lanes past the end repeat the last output."""
    count = len(offsets)
    grouped = offsets[np.minimum(np.arange(count + -count % lanes), count - 1)].reshape(-1, lanes, offsets.shape[1])
    apart = (grouped - grouped[:, :1]).reshape(-1, offsets.shape[1])[:count]
    if (apart == (np.arange(count) % lanes * FLOAT)[:, None]).all():
        return "vector", grouped[:, 0, :, None]
    return ("gather", grouped.transpose(0, 2, 1)) if apart.any() else ("splat", grouped[:, 0, :, None])


def lower_map(step: Map, memory: Memory, target: Target) -> list[KernelCall]:
    count, terms = step.operands[0].shape
    lanes = BLOCK if memory.wide else 1 if count < 3 else target.lanes
    accesses: list[Access] = []
    same, entries = [], []
    for operand in step.operands:
        offsets = memory.offsets(operand)
        access: Access = "vector" if memory.in_lanes(operand) else "splat"
        if access == "splat" and (offsets == offsets[0, 0]).all():
            access = "same"
            same.append(offsets[0, 0])
        elif memory.wide:
            entries.append(offsets[:, :, None])
        else:
            access, grouped = _across_elements(offsets, lanes)
            entries.append(grouped)
        accesses.append(access)
    table = [np.array([*memory.offsets(step.out[:1]), *same]), *([np.concatenate(entries, axis=2)] if entries else [])]
    kernel = Elementwise(step.expression, step.reduce, tuple(accesses), lanes)
    return [KernelCall(kernel, table, count if memory.wide else -(-count // lanes), terms)]
