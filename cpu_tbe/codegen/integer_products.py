"""Sums of products of 8-bit and 16-bit integers, which come out the same on every CPU."""

from collections.abc import Sequence

from llvmlite import ir

from cpu_tbe.codegen.vectors import I8, I16, I32, Emitter, Value, constant_like, lanes_of

LARGEST_SUM = 128  # of the signed bytes of one sign that meet in a 16-bit sum; times 255, it still fits
_AVX2_LANES = 8


def add_byte_products(e: Emitter, total: Value, unsigned: Sequence[Value], signed: Sequence[Value]) -> Value:
    """Adds to each 32-bit lane the products of its four bytes, in each pair of vectors.

    AVX2 first sums two neighbouring bytes' products, over all the vectors, in 16 bits.
    """
    b, lanes = e.ir, lanes_of(total)
    if e.target.byte_products == "avx2" and lanes > _AVX2_LANES:
        halves = [
            add_byte_products(e, e.take(total, half), *([e.take(x, half) for x in side] for side in (unsigned, signed)))
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        ]
        return e.shuffle(halves[0], halves[1], range(lanes))
    pairs = [[b.bitcast(x, ir.VectorType(I8, 4 * lanes)) for x in pair] for pair in zip(unsigned, signed, strict=True)]
    if e.target.byte_products == "vnni":
        for pair in pairs:
            total = e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, [total, *pair])
        return total
    if e.target.byte_products == "avx2":
        sums, *others = (e.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 2 * lanes), pair) for pair in pairs)
        for other in others:
            sums = b.add(sums, other)
        return b.add(total, e.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, lanes), [sums, constant_like(sums, 1)]))
    for x, y in zip(unsigned, signed, strict=True):
        for shift in range(0, 32, 8):
            left = b.and_(b.lshr(x, constant_like(x, shift)), constant_like(x, 0xFF))
            right = b.ashr(b.shl(y, constant_like(x, 24 - shift)), constant_like(x, 24))
            total = b.add(total, b.mul(left, right))
    return total


def add_word_products(e: Emitter, total: Value, left: Value, right: Value) -> Value:
    """Adds to each 32-bit lane the products of its two signed halves."""
    b, lanes = e.ir, lanes_of(total)
    pair = [b.bitcast(x, ir.VectorType(I16, 2 * lanes)) for x in (left, right)]
    if e.target.byte_products == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.type, [total, left, right])
    if e.target.byte_products == "avx2" and lanes == _AVX2_LANES:
        return b.add(total, e.call("llvm.x86.avx2.pmadd.wd", total.type, pair))
    # Each CPU's own instruction is found in this spelling.
    products = b.mul(*(b.sext(x, ir.VectorType(I32, 2 * lanes)) for x in pair))
    return b.add(total, b.add(*(e.take(products, range(first, 2 * lanes, 2)) for first in (0, 1))))
