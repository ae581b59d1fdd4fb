"""A wide layer behind a ReLU. About half of a row's inputs are zeros, so it visits only the others."""

from dataclasses import dataclass

from llvmlite import ir

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, constant_like, zeros
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE, loop_arguments, outer_loops, read_arguments, transposed

_WEIGHTS_IN_L1 = 16 * 1024  # bytes
_FEWEST_INPUTS, _MOST_INPUTS = 128, 1 << 14  # below the first, finding the zeros costs what skipping them saves
_HALF = 32  # bits of a mask that one vector lane holds
_SUMS = 8  # vectors; enough to hide a multiply-add's latency


def skipping_pays(inputs: int, outputs: int, target: Target) -> bool:
    return _FEWEST_INPUTS <= inputs <= _MOST_INPUTS and outputs >= _SUMS * target.lanes and not outputs % target.lanes


@dataclass(frozen=True)
class SparseLayer:
    """Its inputs and its outputs lie side by side, and its start is the same for all rows."""

    inputs: int
    outputs: int
    panel: int  # bytes from one panel of weights to the next
    in_lanes: bool
    relu: bool
    depth: int

    def arguments(self) -> list[str]:
        return loop_arguments(self.depth, ["x", "weights", "out", "start"])

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        given, width, lanes = (
            read_arguments(e, self, table, frame),
            _SUMS * e.target.lanes,
            LANES if self.in_lanes else 1,
        )
        halves = -(-self.inputs // _HALF) + 1
        masks, sums = e.stack_bytes(halves * lanes * 4), e.stack_bytes(lanes * width * FLOAT)
        e.store(e.offset(masks, halves - 1, lanes * 4), ir.Constant(ir.VectorType(I32, lanes), None))
        with outer_loops(e, given, self.depth, {name: given[name] for name in ("x", "weights", "out", "start")}) as at:
            e.in_steps(self.inputs, _HALF, lambda first, count: self._note_inputs(e, at["x"], masks, first, count))

            def panels(first: Value, outputs: int) -> None:
                packed = e.offset(at["weights"], e.ir.udiv(first, I64(LANES)), self.panel)
                self._sum_panels(e, at["x"], masks, packed, e.offset(at["start"], first, FLOAT), sums, outputs)
                self._store_panels(e, sums, e.offset(at["out"], first, lanes * FLOAT), outputs)

            e.in_steps(self.outputs, width, panels)

    def _note_inputs(self, e: Emitter, x: Value, masks: Value, first: Value, count: int) -> None:
        """A bit for each input that is not zero. NaN is kept."""
        b = e.ir
        if self.in_lanes:
            bits = ir.Constant(ir.VectorType(I32, LANES), None)
            for bit in range(count):
                used = b.fcmp_unordered("!=", e.load(e.offset(x, e.offset(first, bit), LINE), F32, LANES), zeros(LANES))
                bits = b.or_(bits, b.and_(b.sext(used, bits.type), constant_like(bits, 1 << bit)))
        else:
            used = b.fcmp_unordered("!=", e.load(e.offset(x, first, FLOAT), F32, count), zeros(count))
            bits = b.zext(b.bitcast(used, ir.IntType(count)), I32)
        e.store(e.offset(masks, b.udiv(first, I64(_HALF)), LINE if self.in_lanes else 4), bits)

    def _sum_panels(
        self, e: Emitter, x: Value, masks: Value, weights: Value, start: Value, sums: Value, outputs: int
    ) -> None:
        """A group of inputs at a time, so that its weights stay in the L1 cache for all the rows."""
        b, vector, lanes = e.ir, e.target.lanes, LANES if self.in_lanes else 1
        group = 2 * _HALF if 2 * _HALF * outputs * FLOAT <= _WEIGHTS_IN_L1 else _HALF
        columns, share = range(0, outputs, vector), group * LINE // LANES
        with e.loop(0, self.inputs, group) as first, e.loop(0, lanes) as lane:
            rows, kept = e.offset(weights, first, LINE), e.offset(sums, lane, outputs * FLOAT)
            for panel in range(-(-outputs // LANES) if self.in_lanes else 0):
                e.prefetch_span(e.offset(e.offset(rows, panel * self.panel + group * LINE), lane, share), share, LINE)
            at = e.offset(e.offset(masks, b.udiv(first, I64(_HALF)), lanes * 4), lane, 4)
            low, high = (b.zext(e.load(e.offset(at, half * lanes * 4), I32), I64) for half in (0, 1))
            so_far = b.select(b.icmp_signed("==", first, I64(0)), start, kept)
            slots = [e.variable(e.load(e.offset(so_far, column * FLOAT), F32, vector)) for column in columns]
            xs = e.offset(e.offset(x, first, lanes * FLOAT), lane, FLOAT)
            with e.set_bits(b.or_(low, b.shl(high, I64(_HALF))) if group > _HALF else low) as index:
                value, row = (
                    e.splat(e.load(e.offset(xs, index, lanes * FLOAT), F32), vector),
                    e.offset(rows, index, LINE),
                )
                for column, slot in zip(columns, slots, strict=True):
                    weight = e.load(e.offset(row, column // LANES * self.panel + column % LANES * FLOAT), F32, vector)
                    b.store(e.multiply_add(value, weight, b.load(slot)), slot)
            for column, slot in zip(columns, slots, strict=True):
                e.store(e.offset(kept, column * FLOAT), b.load(slot))

    def _store_panels(self, e: Emitter, sums: Value, out: Value, outputs: int) -> None:
        lanes, step = (LANES, 4) if self.in_lanes else (e.target.lanes, e.target.lanes)
        with e.loop(0, outputs, step) as column:
            first = e.offset(sums, column, FLOAT)
            rows = [e.offset(first, lane, outputs * FLOAT) for lane in range(LANES)]
            for at, values in enumerate(transposed(e, rows) if self.in_lanes else [e.load(first, F32, lanes)]):
                place = e.offset(out, e.offset(column, at), LINE if self.in_lanes else FLOAT)
                e.store(place, e.at_least(values, zeros(lanes)) if self.relu else values)
