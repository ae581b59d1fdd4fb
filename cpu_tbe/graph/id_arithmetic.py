"""Exact arithmetic on ids, before the lookups: an interpreter whose registers hold one value for each sample.

It is a few hundred instructions at most in real models: offsets, masks and casts.
"""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.codegen.intrinsics import bits_float, float_bits, load_int64
from cpu_tbe.codegen.jit import native
from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.steps import Flags, Integers, Map, Step, Take
from cpu_tbe.system.arrays import Array, Ints, address_of

NO_ID = -(2**63)  # a missing or unknown value that reads no row, whatever is added to it on the way

# Those before "where" give NO_ID if they are given one.
_NAMES = [
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "max",
    "min",
    "relu",
    "quotient",
    "mod",
    "fmod",
    "pow",
    "bit_and",
    "bit_or",
    "bit_xor",
    "copy",
]
_NAMES += ["where", "equal", "differs", "less", "at_most", "to_bits", "from_bits", "checked", "take"]
_NAMES += ["constant", "spread"]
ADD, SUB, MUL, NEG, ABS, MAX, MIN, RELU, QUOTIENT, MOD, FMOD, POW, AND, OR, XOR, COPY = range(16)
WHERE, EQUAL, DIFFERS, LESS, AT_MOST, TO_BITS, FROM_BITS, CHECKED, TAKE, CONSTANT, SPREAD = range(16, 27)
OPCODE, OUT, X, Y, Z, SHARED, INSTRUCTION_COLUMNS = range(7)


@native(inline=True)
def _divide(opcode: int, x: int, y: int) -> int:
    if y in (0, -1):  # the CPU would trap on the first, and on the second for the lowest x
        return -x if y and opcode == QUOTIENT else 0
    rest = x % y
    if opcode == MOD:
        return rest
    rest -= y if rest and (x < 0) != (y < 0) else 0
    return rest if opcode == FMOD else (x - rest) // y


@native(inline=True)
def _arithmetic(opcode: int, x: int, y: int) -> int:
    if opcode <= MUL:
        return x + y if opcode == ADD else x - y if opcode == SUB else x * y
    if opcode <= ABS:
        return -x if opcode == NEG else abs(x)
    if opcode <= RELU:
        return min(x, y) if opcode == MIN else max(x, y if opcode == MAX else 0)
    if opcode <= FMOD:
        return _divide(opcode, x, y)
    if opcode == POW:
        return int(x ** max(0, y))
    return x & y if opcode == AND else x | y if opcode == OR else x ^ y if opcode == XOR else x


@native(inline=True)
def _other(opcode: int, x: int, y: int, z: int) -> int:
    if opcode == WHERE:
        return y if x else z
    if opcode <= AT_MOST:
        return int(x == y if opcode == EQUAL else x != y if opcode == DIFFERS else x < y if opcode == LESS else x <= y)
    if opcode == TO_BITS:
        return int(np.int64(float_bits(np.float32(-1 if x == NO_ID else x))))
    value = bits_float(np.int32(x))
    return int(np.int64(value)) if abs(value) < 2.0**62 else -1


@native(borrows=True)
def interpret(instructions: Ints, registers: Ints) -> tuple[int, int]:
    """Returns the instruction that finds a position out of range, or -1, and the row.

    What all samples share is computed for the first alone, and spread where the others need it.
    """
    for at in range(len(instructions)):
        opcode, out = instructions[at, OPCODE], instructions[at, OUT]
        x, y, z = instructions[at, X], instructions[at, Y], instructions[at, Z]
        rows = 1 if instructions[at, SHARED] else registers.shape[1]
        if opcode >= CONSTANT:
            value = x if opcode == CONSTANT else registers[out, 0]
            for row in range(rows):
                registers[out, row] = value
        elif opcode == TAKE:  # from the z values at address y
            for row in range(rows):
                value = registers[x, row]
                if value != NO_ID and not -z <= value < z:
                    return at, row
                registers[out, row] = value if value == NO_ID else load_int64(y + 8 * (value % z))
        elif opcode == CHECKED:
            for row in range(rows):
                if not registers[y, row]:
                    return at, row
                registers[out, row] = registers[x, row]
        elif opcode >= WHERE:
            for row in range(rows):
                registers[out, row] = _other(opcode, registers[x, row], registers[y, row], registers[z, row])
        else:
            for row in range(rows):
                left, right = registers[x, row], registers[y, row]
                registers[out, row] = NO_ID if NO_ID in (left, right) else _arithmetic(opcode, left, right)
    return -1, 0


def instructions_for(steps: Sequence[Step], register_of: Array, varies: Flags) -> Ints:
    """From exact steps, whose expressions are one function of their operands, or a reduction of one operand."""
    listed, spread = [np.empty((0, INSTRUCTION_COLUMNS), np.int64)], np.zeros(len(varies), bool)

    def add(name: str, out: Array, *operands: Array, shared: bool) -> None:
        if name not in _NAMES:
            raise Unsupported(f"there is no instruction for {name} of integers")
        x, y, z = (*operands, operands[0], operands[0])[:3]
        listed.append(np.stack(np.broadcast_arrays(_NAMES.index(name), register_of[out], x, y, z, shared), axis=1))

    for step in steps:
        if isinstance(step, Integers):
            add("constant", step.out, step.values, shared=True)
        elif isinstance(step, Map):
            shared = not varies[step.out[0]]
            for read in () if shared else map(np.unique, step.operands):
                fresh = read[~varies[read] & ~spread[read]]
                add("spread", fresh, fresh, shared=False)
                spread[fresh] = True
            operands = [register_of[elements] for elements in step.operands]
            if isinstance(step, Take):
                place = np.array([address_of(step.values), len(step.values)])
                add("take", step.out, operands[0][:, 0], *place, shared=shared)
                continue
            if isinstance(step.expression, tuple):
                add(step.expression[0], step.out, *(terms[:, 0] for terms in operands), shared=shared)
                continue
            add("copy", step.out, operands[0][:, 0], shared=shared)
            for terms in operands[0].T[1:]:
                add(step.reduce or "", step.out, register_of[step.out], terms, shared=shared)
    return np.concatenate(listed, dtype=np.int64)
