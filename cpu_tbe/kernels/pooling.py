"""Pooling kernels, one for each (format, dim, output type, variant).

A kernel is given the addresses of its rows, not ids: the driver has checked them, applied pruning and
pointed padding at a row of zeros. Column j of a bag is always computed as

    (sum of weight * scale * code[j], in id order  +  sum of weight * bias, in id order) * factor

so neither the variant, the tiling nor the other columns can change its bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from cpu_tbe.codegen.vectors import F32, I16, I32, I64, Emitter, Value, constant_like, lanes_of, shaped_like, zeros
from cpu_tbe.formats import Format
from cpu_tbe.kernels.tiling import Tile, Tiling, Vector, tiling_for
from cpu_tbe.system.arrays import CACHE_LINE

OUTPUT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
_FEW_SUMS = 3


class Variant(IntEnum):
    CACHED = 0  # any bags; prefetches each row once
    STREAMING = 1  # any bags; prefetches each row twice, because a CPU that is short of buffers drops prefetches
    WEIGHTED = 2  # STREAMING with a weight for each id
    ONE_ID = 3  # every bag holds exactly one id, so there is no inner loop


@dataclass(frozen=True)
class _Bag:
    """What a pass over one bag needs. The three lists are indexed by position."""

    rows: Value
    rows_to_prefetch: list[Value]
    weights: Value
    start: Value
    stop: Value | None  # None: one id
    mean: Value  # 0 or 1
    one: Value  # 1.0, where LLVM cannot see it
    out: Value


@dataclass(frozen=True)
class Pooling:
    format: Format
    dim: int
    output: str
    variant: Variant

    def emit(
        self,
        e: Emitter,
        rows: Value,
        offsets: Value,
        bags: Value,
        weights: Value,
        out: Value,
        out_stride: Value,
        ahead: Value,
        mean: Value,
        next_ids: Value,
        id_bytes: Value,
    ) -> None:
        """Pool `bags` bags. `rows` (int64 addresses) and `weights` (float32) are indexed by `offsets` (int64).

        `rows` must be readable `ahead` entries past the last bag: prefetching runs on across bag ends.
        `mean` is 0 or 1. `next_ids` is only prefetched from, so that the driver finds its next chunk in cache.
        """
        b = e.ir
        tiling = tiling_for(self.format, self.dim, e.target)
        twice = self.variant in (Variant.STREAMING, Variant.WEIGHTED)
        later = [e.offset(rows, distance, 8) for distance in ([ahead, b.lshr(ahead, I64(1))] if twice else [ahead])]
        first, one = e.load(offsets, I64), b.sitofp(b.or_(mean, I64(1)), F32)
        with e.loop(0, bags) as number:
            if self.variant is Variant.ONE_ID:
                start, stop = e.offset(first, number), None
            else:
                start, stop = (e.load(e.offset(offsets, e.offset(number, side), 8), I64) for side in (0, 1))
                e.prefetch_span(e.offset(next_ids, start, id_bytes), 2 * CACHE_LINE, CACHE_LINE)
            bag = _Bag(rows, later, weights, start, stop, mean, one, e.offset(out, number, out_stride))
            if tiling.repeats:
                with e.loop(0, tiling.repeats) as turn:
                    self._pool_tile(e, bag, tiling, tiling.repeated, turn)
            self._pool_tile(e, bag, tiling, tiling.last, I64(tiling.repeats))

    def _pool_tile(self, e: Emitter, bag: _Bag, tiling: Tiling, tile: Tile, turn: Value) -> None:
        b, item = e.ir, OUTPUT_BYTES[self.output]
        first_byte, first_column = b.mul(turn, I64(tiling.step_bytes)), b.mul(turn, I64(tiling.repeated.columns))
        sums, lists = _Sums(e, self.format, tile, first_byte), bag.rows_to_prefetch
        if tiling.shares_lines and len(lists) == 2:
            lists = [b.select(b.icmp_signed("!=", b.and_(turn, I64(1)), I64(0)), *reversed(lists))]

        def add_row(position: Value) -> None:
            for rows in lists if tile.lines else ():
                later = b.add(e.load(e.offset(rows, position, 8), I64), first_byte)
                for offset in tile.lines:
                    e.prefetch(e.offset(later, offset))
            sums.add(e.load(e.offset(bag.rows, position, 8), I64), self._weight(e, bag, tile, position))

        if bag.stop is None:
            add_row(bag.start)
            sums.add_biases()
        else:
            with e.loop(bag.start, bag.stop) as position:
                add_row(position)
            sums.add_biases()
            with b.if_then(b.icmp_signed("!=", bag.mean, I64(0))):
                sums.multiply(_mean_factor(e, b.sub(bag.stop, bag.start)))
        out = e.offset(bag.out, first_column, item)
        for vector in tile.vectors:
            values, column = _narrow(e, sums.pooled(vector), self.output), vector[0] * self.format.per_unit
            if column + lanes_of(values) > tile.columns:  # the last byte of an odd row has unused codes
                values = e.take(values, range(tile.columns - column))
            e.store(e.offset(out, column, item), values)

    def _weight(self, e: Emitter, bag: _Bag, tile: Tile, position: Value) -> Value | None:
        if self.variant is Variant.WEIGHTED:
            return e.load(e.offset(bag.weights, position, 4), F32)
        # On Zen, adds share their ports with conversions, so a multiply-add by 1 runs twice as fast.
        # But it takes longer to finish, which is all that counts where there are few sums.
        return bag.one if e.target.has_fma and not self.format.scaled and len(tile.vectors) > _FEW_SUMS else None


class _Sums:
    """The running sums of one tile. Small codes are summed in planes, and interleaved once at the bag's end."""

    def __init__(self, e: Emitter, format: Format, tile: Tile, first_byte: Value) -> None:
        self._e, self._format, self._first_byte = e, format, first_byte
        self._planes = {
            vector: [e.variable(zeros(vector[1])) for _ in range(format.per_unit)] for vector in tile.vectors
        }
        self._headers = e.variable(zeros(2))  # lane 1 sums the biases; extracting it first would cost a shuffle
        self._block_start = e.ir.and_(first_byte, I64(-format.row_bytes(format.block) if format.block else 0))

    def add(self, row: Value, weight: Value | None) -> None:
        e, b, format = self._e, self._e.ir, self._format
        scale = weight
        if format.scaled:
            scale, header = format.emit_header(e, b.add(row, self._block_start))
            if weight is not None:
                header = b.fmul(header, e.splat(weight, 2))
                scale = b.extract_element(header, I32(0))
            # LLVM fuses this only with a product that allows it too.
            b.store(b.fadd(b.load(self._headers), header, flags=["contract"] * (weight is None)), self._headers)
        units = b.add(e.offset(row, format.header_bytes), self._first_byte)
        for (unit, lanes), slots in self._planes.items():
            loaded = format.emit_load(e, e.offset(units, unit, format.unit_bytes), lanes)
            for values, slot in zip(loaded, slots, strict=True):
                if scale is None:
                    b.store(b.fadd(values, b.load(slot)), slot)
                else:
                    b.store(e.multiply_add(values, e.splat(scale, lanes), b.load(slot)), slot)

    def add_biases(self) -> None:
        if self._format.scaled:
            self._combine(self._e.ir.fadd, self._e.ir.extract_element(self._e.ir.load(self._headers), I32(1)))

    def multiply(self, factor: Value) -> None:
        self._combine(self._e.ir.fmul, factor)

    def _combine(self, operation: Callable[[Value, Value], Value], scalar: Value) -> None:
        for (_, lanes), slots in self._planes.items():
            for slot in slots:
                self._e.ir.store(operation(self._e.ir.load(slot), self._e.splat(scalar, lanes)), slot)

    def pooled(self, vector: Vector) -> Value:
        """The columns of one vector of units, in order."""
        return self._e.interleave([self._e.ir.load(slot) for slot in self._planes[vector]])


def _mean_factor(e: Emitter, length: Value) -> Value:
    return e.ir.fdiv(F32(1), e.ir.sitofp(e.call("llvm.smax.i64", I64, [length, I64(1)]), F32))


def _narrow(e: Emitter, values: Value, output: str) -> Value:
    if output == "fp32":
        return values
    if output == "fp16":
        return e.to_half(values)
    bits = e.ir.bitcast(values, shaped_like(values, I32))  # ties go away from zero, as in FBGEMM's bf16 output
    rounded = e.ir.lshr(e.ir.add(bits, constant_like(bits, 0x8000)), constant_like(bits, 16))
    return e.ir.trunc(rounded, shaped_like(values, I16))
