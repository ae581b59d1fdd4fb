"""A wide layer behind a ReLU. About half of a sample's inputs are zeros, so it visits only the others."""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, constant_like, zeros
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, LINE, KernelCall, Memory, Packing, entry, transposed
from cpu_tbe.graph.kernels.linear import panel_width
from cpu_tbe.graph.steps import Linear

_WEIGHTS_IN_L1 = 16 * 1024  # bytes
_FEWEST_INPUTS = 128  # below this, finding the zeros costs what skipping them saves
_HALF = 32  # bits of a mask that one vector lane holds


@dataclass(frozen=True)
class SparseLayer:
    """For each row the table has its output, its initial values, which are shared, and its first input."""

    inputs: int
    outputs: int
    wide: bool
    relu: bool

    def emit(
        self, e: Emitter, shared: Value, samples: Value, table: Value, rows: Value, _: Value, weights: Value
    ) -> None:
        width, lanes = panel_width(e.target, wide=False), BLOCK if self.wide else 1
        halves = -(-self.inputs // _HALF) + 1
        masks, sums = e.stack_bytes(halves * lanes * 4), e.stack_bytes(lanes * width * FLOAT)
        e.store(e.offset(masks, halves - 1, lanes * 4), ir.Constant(ir.VectorType(I32, lanes), None))
        with e.loop(0, rows) as row:
            entries = e.offset(table, row, 12)
            out, initial, x = (
                e.offset(base, entry(e, entries, at)) for at, base in enumerate((samples, shared, samples))
            )
            e.in_steps(self.inputs, _HALF, lambda first, count: self._note_inputs(e, x, masks, first, count))

            def panel(first: Value, outputs: int, out: Value = out, initial: Value = initial, x: Value = x) -> None:
                packed = e.offset(weights, first, self.inputs * FLOAT)
                self._sum_panel(e, x, masks, packed, e.offset(initial, first, FLOAT), sums, outputs)
                self._store_panel(e, sums, e.offset(out, first, lanes * FLOAT), outputs)

            e.in_steps(self.outputs, width, panel)

    def _note_inputs(self, e: Emitter, x: Value, masks: Value, first: Value, count: int) -> None:
        """A bit for each input that is not zero. NaN is kept."""
        b = e.ir
        if self.wide:
            bits = ir.Constant(ir.VectorType(I32, BLOCK), None)
            for bit in range(count):
                used = b.fcmp_unordered("!=", e.load(e.offset(x, e.offset(first, bit), LINE), F32, BLOCK), zeros(BLOCK))
                bits = b.or_(bits, b.and_(b.sext(used, bits.type), constant_like(bits, 1 << bit)))
        else:
            used = b.fcmp_unordered("!=", e.load(e.offset(x, first, FLOAT), F32, count), zeros(count))
            bits = b.zext(b.bitcast(used, ir.IntType(count)), I32)
        e.store(e.offset(masks, b.udiv(first, I64(_HALF)), LINE if self.wide else 4), bits)

    def _sum_panel(
        self, e: Emitter, x: Value, masks: Value, weights: Value, initial: Value, sums: Value, outputs: int
    ) -> None:
        """A group of inputs at a time, so that its weights stay in the L1 cache for all the samples."""
        b, vector, lanes = e.ir, e.target.lanes, BLOCK if self.wide else 1
        group = 2 * _HALF if 2 * _HALF * outputs * FLOAT <= _WEIGHTS_IN_L1 else _HALF
        starts, share = range(0, outputs * FLOAT, vector * FLOAT), group * outputs * FLOAT // lanes
        with e.loop(0, self.inputs, group) as first, e.loop(0, lanes) as lane:
            rows, kept = e.offset(weights, first, outputs * FLOAT), e.offset(sums, lane, outputs * FLOAT)
            if self.wide:
                e.prefetch_span(e.offset(e.offset(rows, group * outputs, FLOAT), lane, share), share, LINE)
            at = e.offset(e.offset(masks, b.udiv(first, I64(_HALF)), lanes * 4), lane, 4)
            mask = b.or_(entry(e, at), b.shl(entry(e, at, lanes), I64(_HALF))) if group > _HALF else entry(e, at)
            so_far = b.select(b.icmp_signed("==", first, I64(0)), initial, kept)
            slots = [e.variable(e.load(e.offset(so_far, start), F32, vector)) for start in starts]
            xs = e.offset(e.offset(x, first, lanes * FLOAT), lane, FLOAT)
            with e.set_bits(mask) as index:
                value, row = (
                    e.splat(e.load(e.offset(xs, index, lanes * FLOAT), F32), vector),
                    e.offset(rows, index, outputs * FLOAT),
                )
                for start, slot in zip(starts, slots, strict=True):
                    b.store(e.multiply_add(value, e.load(e.offset(row, start), F32, vector), b.load(slot)), slot)
            for start, slot in zip(starts, slots, strict=True):
                e.store(e.offset(kept, start), b.load(slot))

    def _store_panel(self, e: Emitter, sums: Value, out: Value, outputs: int) -> None:
        lanes, step = (BLOCK, 4) if self.wide else (e.target.lanes, e.target.lanes)
        with e.loop(0, outputs, step) as column:
            first = e.offset(sums, column, FLOAT)
            rows = [e.offset(first, lane, outputs * FLOAT) for lane in range(BLOCK)]
            for at, values in enumerate(transposed(e, rows) if self.wide else [e.load(first, F32, lanes)]):
                place = e.offset(out, e.offset(column, at), LINE if self.wide else FLOAT)
                e.store(place, e.at_least(values, zeros(lanes)) if self.relu else values)


def lower_sparse(step: Linear, memory: Memory, target: Target) -> list[KernelCall] | None:
    """None where it would not pay. The caller knows that the inputs come from a ReLU."""
    (rows, inputs), outputs, width = step.x.shape, step.out.shape[1], panel_width(target, wide=False)
    if inputs < _FEWEST_INPUTS or outputs < width or outputs % target.lanes or memory.in_lanes(step.initial):
        return None
    if (np.diff(memory.offsets(step.x)) != (LINE if memory.wide else FLOAT)).any():
        return None
    entries = memory.offsets(np.hstack([step.out[:, :1], step.initial[:, :1], step.x[:, :1]]))
    packing = Packing(step.weight_rows, step.weight_columns, step.scale, width, target.lanes)
    return [KernelCall(SparseLayer(inputs, outputs, memory.wide, step.relu), [entries], rows, packing=packing)]
