"""Layers. Every output starts from its initial value and adds its inputs in order, whichever kernel runs it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import I64, Emitter, Value, lanes_of, zeros
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, LINE, KernelCall, Memory, Packing, entry, read
from cpu_tbe.graph.steps import Linear

SUMS_FOR_ONE_ROW = 8  # enough independent sums to hide a multiply-add's latency
_UNROLLED_INPUTS = 4
_INPUTS_IN_L1 = 256  # of a block; a layer with many more takes them in several passes


def panel_width(target: Target, wide: bool) -> int:
    """The outputs whose sums stay in registers together."""
    vectors = BLOCK // target.lanes
    return min(12, (target.registers - vectors - 1) // vectors) if wide else SUMS_FOR_ONE_ROW * target.lanes


@dataclass(frozen=True)
class Layer:
    """The table has the number of whole panels; then for each row its output, its initial values and its inputs.

    A block multiplies a vector of samples by one weight at a time. A lone sample multiplies one input by a vector of
    weights.
    """

    wide: bool
    whole_panels: bool
    last_panel: int  # outputs
    initial_in_lanes: bool
    relu: bool

    def emit(
        self, e: Emitter, shared: Value, samples: Value, table: Value, rows: Value, inputs: Value, weights: Value
    ) -> None:
        width, panels = panel_width(e.target, self.wide), entry(e, table)

        def tile(row: Value, panel: Value, outputs: int) -> None:
            entries = e.offset(e.offset(table, 4), e.ir.mul(row, e.offset(inputs, 2)), 4)
            out = e.offset(e.offset(samples, entry(e, entries)), panel, width * (LINE if self.wide else FLOAT))
            initial = e.offset(samples if self.initial_in_lanes else shared, entry(e, entries, 1))
            initial = e.offset(initial, panel, width * (LINE if self.initial_in_lanes else FLOAT))
            packed = e.offset(weights, e.ir.mul(panel, inputs), width * FLOAT)
            self._tile(e, samples, e.offset(entries, 8), inputs, packed, initial, out, outputs)

        def across(run: Callable[[Value, int], None]) -> None:
            if self.whole_panels:
                with e.loop(0, panels) as panel:
                    run(panel, width)
            if self.last_panel:
                run(panels, self.last_panel)

        def down(panel: Value, outputs: int) -> None:
            with e.loop(0, rows) as row:
                tile(row, panel, outputs)

        if self.wide:  # whichever is larger, a row's inputs or a panel's weights, stays in the L1 cache
            with e.loop(0, rows) as row:
                across(lambda panel, outputs: tile(row, panel, outputs))
        else:
            across(down)

    def _tile(
        self,
        e: Emitter,
        samples: Value,
        xs: Value,
        inputs: Value,
        weights: Value,
        initial: Value,
        out: Value,
        outputs: int,
    ) -> None:
        b, lanes = e.ir, BLOCK if self.wide else e.target.lanes
        starts = range(0, outputs, 1 if self.wide else lanes)
        whole, stride = self.initial_in_lanes or not self.wide, LINE if self.initial_in_lanes else FLOAT
        sums = [e.variable(read(e, e.offset(initial, start, stride), lanes, whole)) for start in starts]

        def add_input(index: Value) -> None:
            x = read(e, e.offset(samples, entry(e, xs, index)), lanes, self.wide)
            row = e.offset(weights, index, (starts[-1] + starts.step) * FLOAT)
            for start, slot in zip(starts, sums, strict=True):
                weight = read(e, e.offset(row, start, FLOAT), lanes, not self.wide)
                b.store(e.multiply_add(x, weight, b.load(slot)), slot)

        unrolled = b.and_(inputs, I64(-_UNROLLED_INPUTS))
        with e.loop(0, unrolled, _UNROLLED_INPUTS) as first:
            for step in range(_UNROLLED_INPUTS):
                add_input(e.offset(first, step))
        with e.loop(unrolled, inputs) as index:
            add_input(index)
        for start, slot in zip(starts, sums, strict=True):
            values = e.at_least(b.load(slot), zeros(lanes)) if self.relu else b.load(slot)
            if not self.wide:
                values = e.take(values, range(min(lanes_of(values), outputs - start)))
            e.store(e.offset(out, start, LINE if self.wide else FLOAT), values)


def lower_linear(step: Linear, memory: Memory, target: Target) -> list[KernelCall]:
    (rows, inputs), width = step.x.shape, panel_width(target, memory.wide)
    panels, rest = divmod(step.out.shape[1], width)
    passes = -(-inputs // _INPUTS_IN_L1) if memory.wide and panels > 1 else 1
    calls, initial = [], step.initial
    for number, part in enumerate(np.array_split(np.arange(inputs), passes)):
        kernel = Layer(memory.wide, panels > 0, rest, memory.in_lanes(initial), step.relu and number == passes - 1)
        entries = memory.offsets(np.hstack([step.out[:, :1], initial[:, :1], step.x[:, part]]))
        packing = Packing(
            step.weight_rows[part], step.weight_columns, step.scale, width, 1 if memory.wide else target.lanes
        )
        calls.append(KernelCall(kernel, [[panels], entries], rows, len(part), packing))
        initial = step.out
    return calls
