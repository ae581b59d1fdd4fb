"""Small batched products of two computed matrices, in tiles of dot products. Tiles that nothing needs are left out."""

from dataclasses import dataclass

import numpy as np

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import Emitter, Value, zeros
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, KernelCall, Memory, entry, read
from cpu_tbe.graph.steps import Product, separate

_SHORT_SIDE, _LONG_SIDE, _LONE_ROW = 3, 4, 8


@dataclass(frozen=True)
class Dots:
    """The table has both sides' offsets for each term; then for each tile its left rows, right rows and outputs."""

    rows: int
    columns: int
    left_in_lanes: bool
    right_in_lanes: bool
    wide: bool

    def emit(
        self, e: Emitter, shared: Value, samples: Value, table: Value, tiles: Value, terms: Value, _: Value
    ) -> None:
        b, lanes, sides = e.ir, e.target.lanes if self.wide else 1, self.rows + self.columns
        with e.loop(0, tiles) as number, e.loop(0, BLOCK * FLOAT if self.wide else 1, lanes * FLOAT) as part:
            tile = e.offset(e.offset(table, terms, 8), number, 4 * (sides + self.rows * self.columns))
            in_lanes = [self.left_in_lanes] * self.rows + [self.right_in_lanes] * self.columns
            starts = [
                e.offset(e.offset(samples, part) if whole else shared, entry(e, tile, at))
                for at, whole in enumerate(in_lanes)
            ]
            sums = [[e.variable(zeros(lanes)) for _ in range(self.columns)] for _ in range(self.rows)]
            with e.loop(0, terms) as term:
                # Steps may be negative, and wrap as 32-bit numbers.
                steps = [
                    b.ashr(b.shl(entry(e, e.offset(table, term, 8), side), term.type(32)), term.type(32))
                    for side in (0, 1)
                ]
                lefts = [read(e, e.offset(start, steps[0]), lanes, self.left_in_lanes) for start in starts[: self.rows]]
                for column, start in enumerate(starts[self.rows :]):
                    right = read(e, e.offset(start, steps[1]), lanes, self.right_in_lanes)
                    for left, slots in zip(lefts, sums, strict=True):
                        b.store(e.multiply_add(left, right, b.load(slots[column])), slots[column])
            for at, slot in enumerate(slot for slots in sums for slot in slots):
                e.store(e.offset(e.offset(samples, part), entry(e, tile, sides + at)), b.load(slot))


def lower_product(step: Product, memory: Memory, _target: Target) -> list[KernelCall]:
    out, left, right = step.out, step.left, step.right
    if out.shape[1] > out.shape[2]:
        out, left, right = out.swapaxes(1, 2), right, left
    batch, height, width = out.shape
    rows = min(height, _SHORT_SIDE)
    columns = min(width, _LONE_ROW if rows == 1 else _LONG_SIDE)
    # A tile that sticks out repeats the last row or column.
    down, across = (
        np.minimum(np.arange(size + -size % side), size - 1).reshape(-1, side)
        for size, side in ((height, rows), (width, columns))
    )
    tiles = out[:, down[:, None, :, None], across[None, :, None, :]]
    item, i, j = np.nonzero(tiles.any(axis=(3, 4)))
    offsets = memory.offsets(tiles[item, i, j].reshape(len(item), -1))
    needed = memory.offsets(out[out != 0])
    offsets[tiles[item, i, j].reshape(offsets.shape) == 0] = needed.max() + (BLOCK * FLOAT if memory.wide else FLOAT)
    starts, steps = [], []
    for side, picks in ((left, down[i]), (right, across[j])):
        separated = separate(memory.offsets(side.reshape(-1, side.shape[2])))
        assert separated is not None
        starts.append(separated[0].reshape(batch, -1)[item[:, None], picks])
        steps.append(separated[1])
    kernel = Dots(rows, columns, memory.in_lanes(left), memory.in_lanes(right), memory.wide)
    return [KernelCall(kernel, [np.stack(steps, axis=1), np.hstack([*starts, offsets])], len(item), left.shape[2])]
