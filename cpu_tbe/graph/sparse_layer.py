"""A wide layer behind a ReLU. About half of its inputs are zeros, so it visits only the others.

It sums in the order of the inputs, as `Linear` does, one sample at a time.
"""

import math
from dataclasses import dataclass

from llvmlite import ir

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I64, Emitter, Value, zeros
from cpu_tbe.graph.dense import SUMS_FOR_ONE_ROW, Linear
from cpu_tbe.system.arrays import CACHE_LINE

_FLOAT = 4
_WEIGHTS_IN_L1 = 16 * 1024  # bytes; the samples stream through the rest of it
_FEWEST_INPUTS = 128  # below this, finding the zeros costs what skipping them saves
_LINES_PREFETCHED = 6  # for each sample, which covers the next weights within a full block of samples


@dataclass(frozen=True)
class SparseLinear(Linear):
    """`y` is room for `mask_columns` columns, where it notes which of a sample's inputs are not zero."""

    def pays(self, target: Target) -> bool:
        wide = self.inputs >= _FEWEST_INPUTS and self.outputs >= self._panel_width(target)
        return wide and self.outputs % target.lanes == 0

    def mask_columns(self, target: Target) -> int:
        return 2 * math.ceil(self.inputs / self._group(target))

    def _panel_width(self, target: Target) -> int:
        return SUMS_FOR_ONE_ROW * target.lanes

    def _group(self, target: Target) -> int:
        """How many inputs share a 64-bit mask."""
        return min(64, _WEIGHTS_IN_L1 // (_FLOAT * self._panel_width(target)))

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, masks: Value, packed: Value) -> None:
        b, width, group = e.ir, self._panel_width(e.target), self._group(e.target)

        def mask_at(row: Value, first: Value) -> Value:
            return e.offset(e.offset(masks, row, stride), b.udiv(first, I64(group)), 8)

        with e.loop(0, rows) as row:

            def note(first: Value, count: int) -> None:
                values = e.load(e.offset(e.offset(x, row, stride), first, _FLOAT), F32, count)
                used = b.bitcast(b.fcmp_unordered("!=", values, zeros(count)), ir.IntType(count))  # NaN is kept
                e.store(mask_at(row, first), b.zext(used, I64))

            e.in_steps(self.inputs, group, note)

        def across(column: Value, columns: int) -> None:
            bias = e.offset(packed, column, (1 + self.inputs) * _FLOAT)
            with e.loop(0, self.inputs, group) as first:
                weights = e.offset(bias, e.offset(first, 1), width * _FLOAT)
                is_first = b.icmp_signed("==", first, I64(0))
                rectify = b.icmp_signed(">=", first, I64(self.inputs - group if self.relu else self.inputs))
                floor = e.splat(b.select(rectify, F32(0), F32(-math.inf)), e.target.lanes)
                with e.loop(0, rows) as row:
                    ahead = e.offset(e.offset(weights, group * width, _FLOAT), row, _LINES_PREFETCHED * CACHE_LINE)
                    e.prefetch_span(ahead, _LINES_PREFETCHED * CACHE_LINE, CACHE_LINE)
                    outs = e.offset(e.offset(out, row, stride), column, _FLOAT)
                    xs, mask = e.offset(e.offset(x, row, stride), first, _FLOAT), e.load(mask_at(row, first), I64)
                    self._add_group(e, b.select(is_first, bias, outs), xs, mask, weights, floor, outs, columns)

        e.in_steps(self.outputs, width, across)

    def _add_group(
        self, e: Emitter, so_far: Value, xs: Value, mask: Value, weights: Value, floor: Value, out: Value, columns: int
    ) -> None:
        b, lanes = e.ir, e.target.lanes
        starts = range(0, columns * _FLOAT, lanes * _FLOAT)
        sums = [e.variable(e.load(e.offset(so_far, start), F32, lanes)) for start in starts]
        with e.set_bits(mask) as index:
            value = e.splat(e.load(e.offset(xs, index, _FLOAT), F32), lanes)
            row = e.offset(weights, index, self._panel_width(e.target) * _FLOAT)
            for start, slot in zip(starts, sums, strict=True):
                b.store(e.multiply_add(value, e.load(e.offset(row, start), F32, lanes), b.load(slot)), slot)
        for start, slot in zip(starts, sums, strict=True):
            e.store(e.offset(out, start), e.at_least(b.load(slot), floor))
