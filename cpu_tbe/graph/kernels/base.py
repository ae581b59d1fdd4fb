"""What all of the graph's kernels share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.vector_math import element_of
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, constant_like, lanes_of, shaped_like

LANES = 16  # rows in a group of a block, and columns in a panel of packed weights
FLOAT = 4  # bytes
LINE = LANES * FLOAT
SLOT_BITS = 20  # an argument is a slot of the frame, in its low bits, plus a constant, in the others
FAULT_BYTES = 16  # for each row: which problem it has, or 0, and a value that goes with that


class GraphKernel(Protocol):
    """`emit` takes an emitter, the address of its arguments and that of the frame."""

    def __hash__(self) -> int: ...

    def arguments(self) -> list[str]:
        """Their names, in order."""

    def emit(self, e: Emitter, table: Value, frame: Value) -> None: ...


def read_arguments(e: Emitter, kernel: GraphKernel, table: Value, frame: Value) -> dict[str, Value]:
    b, found = e.ir, {}
    for number, name in enumerate(kernel.arguments()):
        word = e.load(e.offset(table, 8 * number), I64)
        slot = b.and_(word, I64((1 << SLOT_BITS) - 1))
        found[name] = b.add(e.load(e.offset(frame, slot, 8), I64), b.ashr(word, I64(SLOT_BITS)))
    return found


def loop_arguments(depth: int, operands: Sequence[str]) -> list[str]:
    """Each operand's address; and for each outer loop, its count and each operand's stride."""
    return [*operands, *(f"{name} {level}" for level in range(depth) for name in ("count", *operands))]


@contextmanager
def outer_loops(e: Emitter, given: dict[str, Value], depth: int, at: dict[str, Value]) -> Iterator[dict[str, Value]]:
    """Gives the operands' addresses, from those in `at`."""
    with ExitStack() as loops:
        for level in range(depth):
            index = loops.enter_context(e.loop(0, given[f"count {level}"]))
            at = {name: e.offset(address, index, given.get(f"{name} {level}", 0)) for name, address in at.items()}
        yield at


def read(e: Emitter, address: Value, lanes: int, whole: bool, element: Any = F32) -> Value:
    """A `whole` vector, or one element in every lane."""
    return e.load(address, element, lanes) if whole else e.splat(e.load(address, element), lanes)


def from_memory(e: Emitter, vector: Value, dtype: np.dtype[Any]) -> Value:
    return e.ir.icmp_unsigned("!=", vector, constant_like(vector, 0)) if dtype.kind == "b" else vector


def to_memory(e: Emitter, vector: Value, dtype: np.dtype[Any]) -> Value:
    return e.ir.zext(vector, shaped_like(vector, element_of(dtype))) if dtype.kind == "b" else vector


def first_lanes(e: Emitter, count: Value, lanes: int) -> Value:
    """A truth for each lane."""
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return e.ir.icmp_signed("<", numbers, e.splat(e.ir.trunc(e.minimum(count, I64(lanes)), I32), lanes))


def store_first(e: Emitter, address: Value, vector: Value, count: Value, size: int = FLOAT) -> None:
    """No more than `count` lanes, each of `size` bytes."""
    b, lanes = e.ir, lanes_of(vector)
    with b.if_else(b.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
        with whole:
            e.store(address, vector)
        with part:  # a half, a quarter and so on, as masked stores are slow on some CPUs and absent on others
            for width in (lanes >> shift for shift in range(1, lanes.bit_length())):
                is_set = b.icmp_signed("!=", b.and_(count, I64(width)), I64(0))
                low, high = e.take(vector, range(width)), e.take(vector, range(width, 2 * width))
                with b.if_then(is_set):
                    e.store(address, low)
                address, vector = (
                    b.select(is_set, e.offset(address, width * size), address),
                    b.select(is_set, high, low),
                )


def transposed(e: Emitter, rows: Sequence[Value]) -> Iterator[Value]:
    """Four columns, from four floats at each of LANES addresses. Every shuffle stays within 128 bits."""

    def join(parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
        return e.shuffle(low, high, range(4 * len(parts)))

    def mix(left: Value, right: Value, pattern: Sequence[int]) -> Value:
        return e.shuffle(left, right, [group + lane for group in range(0, LANES, 4) for lane in pattern])

    a, b, c, d = (join([e.load(row, F32, 4) for row in rows[first::4]]) for first in range(4))
    for half in (0, 2):
        low, high = (mix(*pair, (half, LANES + half, half + 1, LANES + half + 1)) for pair in ((a, b), (c, d)))
        yield from (mix(low, high, (side, side + 1, LANES + side, LANES + side + 1)) for side in (0, 2))
