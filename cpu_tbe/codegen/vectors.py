"""Small emitters that every vector kernel is made of.

Addresses are 64-bit integers and nothing is assumed to be aligned. Each load and store touches exactly the
bytes of its lanes. No fast-math flag is set, so LLVM cannot reorder or fuse what is written here: that is
why every variant of a kernel gives the same bits.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from cpu_tbe.codegen.target import Target
from cpu_tbe.system.arrays import CACHE_LINE, Array

Value: TypeAlias = Any  # llvmlite ships no types
Type: TypeAlias = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


def lanes_of(value: Value) -> int:
    return int(value.type.count)


def shaped_like(value: Value, element: Type) -> Type:
    """The scalar or vector type with the shape of `value` and another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant_like(value: Value, number: float) -> Value:
    if isinstance(value.type, ir.VectorType):
        return ir.Constant(value.type, [number] * value.type.count)
    return ir.Constant(value.type, number)


def zeros(lanes: int) -> Value:
    return ir.Constant(ir.VectorType(F32, lanes), None)


def cover(count: int, lanes: int) -> list[tuple[int, int]]:
    """(start, width) of power-of-two vectors over `count` items. Other widths compile to far slower code.

    The last vector overlaps the one before it rather than reach past the end.
    """
    widest = min(lanes, 1 << count.bit_length() - 1)
    blocks = [(start, widest) for start in range(0, count - widest + 1, widest)]
    if rest := count % widest:
        width = max(1 << (rest - 1).bit_length(), min(widest, 4))
        blocks.append((count - width, width))
    return blocks


def line_offsets(size: int, alignment: int) -> list[int]:
    """An offset into every cache line that `size` bytes can touch when they start at a multiple of `alignment`."""
    lines = math.ceil((size + CACHE_LINE - math.gcd(alignment, CACHE_LINE)) / CACHE_LINE)
    return [min(line * CACHE_LINE, size - 1) for line in range(lines)]


class Emitter:
    """An LLVM builder that knows the target's vector operations."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.ir = builder
        self.target = target

    def offset(self, address: Value, index: Value | int, step: Value | int = 1) -> Value:
        """address + index * step"""
        index, step = (I64(term) if isinstance(term, int) else term for term in (index, step))
        return self.ir.add(address, self.ir.mul(index, step))

    def load(self, address: Value, element: Type, lanes: int | None = None) -> Value:
        kind = element if lanes is None else ir.VectorType(element, lanes)
        return self.ir.load(self.ir.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.ir.store(value, self.ir.inttoptr(address, value.type.as_pointer()), align=1)

    def variable(self, initial: Value) -> Value:
        """A mutable slot, set here, that LLVM turns into a register."""
        slot = cgutils.alloca_once(self.ir, initial.type)
        self.ir.store(initial, slot)
        return slot

    def stack_bytes(self, size: int) -> Value:
        """The address of scratch that starts on a cache line."""
        slot = cgutils.alloca_once(self.ir, ir.ArrayType(I8, size))
        slot.align = CACHE_LINE
        return self.ir.ptrtoint(slot, I64)

    def constants(self, table: Array) -> Value:
        """The address of a copy that is part of the code."""
        content, module = bytearray(table.tobytes()), self.ir.module
        name = f"constants_{zlib.crc32(content):x}"
        while (stored := module.globals.get(name)) and stored.initializer.constant != content:
            name += "_"
        if stored is None:
            stored = cgutils.global_constant(module, name, ir.Constant(ir.ArrayType(I8, len(content)), content))
            stored.align = CACHE_LINE
        return self.ir.ptrtoint(stored, I64)

    def opaque(self, value: Value, in_order: bool = False) -> Value:
        """The same address or whole vector, but LLVM cannot tell.

        It would keep a pointer for each access of a loop, or regroup sums of integers, and run out of registers.
        `in_order` also keeps it from moving loads past this place.
        """
        kind = "r" if value.type == I64 else "v" if self.target.triple.startswith("x86") else "w"
        return self.ir.asm(ir.FunctionType(value.type, [value.type]), "", f"={kind},0", [value], side_effect=in_order)

    def minimum(self, left: Value, right: Value) -> Value:
        return self.call("llvm.smin.i64", I64, [left, right])

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        start, stop, step = (I64(bound) if isinstance(bound, int) else bound for bound in (start, stop, step))
        with cgutils.for_range_slice(self.ir, start, stop, step) as (index, _):
            yield index

    def in_steps(self, count: int, step: int, body: Callable[[Value, int], None]) -> None:
        """Calls `body(start, size)` for a loop over whole steps, then for the rest."""
        whole = count // step * step
        if whole:
            with self.loop(0, whole, step) as start:
                body(start, step)
        if whole < count:
            body(I64(whole), count - whole)

    @contextmanager
    def set_bits(self, mask: Value) -> Iterator[Value]:
        """A loop over the positions of a 64-bit integer's ones, lowest first."""
        b, left = self.ir, self.variable(mask)
        body, done = b.append_basic_block(), b.append_basic_block()
        b.cbranch(b.icmp_signed("!=", mask, I64(0)), body, done)
        b.position_at_end(body)
        bits = b.load(left)
        yield b.cttz(bits, ir.IntType(1)(1))
        b.store(bits := b.and_(bits, b.sub(bits, I64(1))), left)
        b.cbranch(b.icmp_signed("!=", bits, I64(0)), body, done)
        b.position_at_end(done)

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        return self.ir.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def take(self, vector: Value, lanes: Sequence[int]) -> Value:
        return self.shuffle(vector, vector, lanes)

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.ir.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
        return self.take(single, [0] * lanes)

    def interleave(self, planes: Sequence[Value]) -> Value:
        """One vector that takes a lane from each plane in turn. There are 1, 2 or 4 planes."""
        if len(planes) == 1:
            return planes[0]
        even, odd = self.interleave(planes[::2]), self.interleave(planes[1::2])
        lanes = lanes_of(even)
        return self.shuffle(even, odd, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        if not self.target.has_fma:
            return self.ir.fadd(self.ir.fmul(left, right), addend)
        bits = 32 if left.type.element == F32 else 64
        return self.call(f"llvm.fma.v{lanes_of(left)}f{bits}", left.type, [left, right, addend])

    def at_least(self, values: Value, floor: Value) -> Value:
        """Keeps NaN, so that an overflow reaches the check at the end."""
        return self.ir.select(self.ir.fcmp_ordered("<", values, floor), floor, values)

    def prefetch(self, address: Value, write: bool = False, far: bool = False) -> None:
        """Ask for one cache line, in the second level if it is `far` ahead. No address makes it fault."""
        pointer = self.ir.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), [pointer, I32(int(write)), I32(3 - far), I32(1)])

    def prefetch_span(self, address: Value, size: int, alignment: int, write: bool = False) -> None:
        for offset in line_offsets(size, alignment):
            self.prefetch(self.offset(address, offset), write)

    def from_half(self, bits: Value) -> Value:
        """float32 from the 16 bits of a finite fp16."""
        b, floats = self.ir, shaped_like(bits, F32)
        if self.target.has_half:
            return b.fpext(b.bitcast(bits, shaped_like(bits, F16)), floats)
        wide = b.zext(bits, shaped_like(bits, I32))
        magnitude = b.and_(wide, constant_like(wide, 0x7FFF))
        normal = b.add(b.shl(magnitude, constant_like(wide, 13)), constant_like(wide, (127 - 15) << 23))
        steps = b.sitofp(magnitude, floats)
        subnormal = b.bitcast(b.fmul(steps, constant_like(steps, 2.0**-24)), wide.type)
        unsigned = b.select(b.icmp_signed("<", magnitude, constant_like(wide, 0x400)), subnormal, normal)
        return b.bitcast(b.or_(unsigned, b.shl(b.xor(wide, magnitude), constant_like(wide, 16))), floats)

    def to_half(self, value: Value) -> Value:
        """The 16 bits of the nearest fp16, ties to even. Overflow and NaN set every exponent bit."""
        b, halves = self.ir, shaped_like(value, I16)
        if self.target.has_half:
            return b.bitcast(b.fptrunc(value, shaped_like(value, F16)), halves)
        bits = b.bitcast(value, shaped_like(value, I32))

        def number(n: int) -> Value:
            return constant_like(bits, n)

        magnitude = b.and_(bits, number(0x7FFFFFFF))
        # Next to 0.5, float32 steps by fp16's smallest subnormal, so the addition does the rounding.
        beside_half = b.fadd(b.bitcast(magnitude, value.type), constant_like(value, 0.5))
        subnormal = b.sub(b.bitcast(beside_half, bits.type), number(0x3F000000))
        odd = b.and_(b.lshr(magnitude, number(13)), number(1))
        normal = b.lshr(b.add(b.add(magnitude, number(0xFFF - ((127 - 15) << 23))), odd), number(13))
        finite = b.select(b.icmp_signed("<", magnitude, number((127 - 14) << 23)), subnormal, normal)
        unsigned = b.select(b.icmp_signed("<", magnitude, number((127 + 16) << 23)), finite, number(0x7C00))
        return b.trunc(b.or_(unsigned, b.lshr(b.xor(bits, magnitude), number(16))), halves)

    def call(self, name: str, result: Type, arguments: Sequence[Value]) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, signature, name), arguments)
