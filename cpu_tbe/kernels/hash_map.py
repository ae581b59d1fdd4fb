"""An immutable map from 64-bit keys to row numbers, for pruning and vocabularies: open addressing, under half full."""

import numpy as np

from cpu_tbe.codegen.intrinsics import load_int64
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.system.arrays import Array, Ints

ABSENT = -1  # as a value, it also marks an empty slot


@native(inline=True)
def first_slot(key: int, slots: int) -> int:
    """Fibonacci hashing; `slots` is a power of two, at most 2^32."""
    return int(np.int64(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))) & slots - 1


@native(readonly("int64"), readonly("int64"), writable("int64", 2))
def _insert(keys: Ints, values: Ints, slots: Ints) -> None:
    for at in range(len(keys)):
        slot = first_slot(keys[at], len(slots))
        while slots[slot, 1] != ABSENT:
            slot = slot + 1 & len(slots) - 1
        slots[slot, 0], slots[slot, 1] = keys[at], values[at]


def build_hash_map(keys: Array, values: Array) -> Ints:
    """int64 [slots, 2] from distinct keys."""
    slots = np.full((1 << (2 * len(keys)).bit_length(), 2), ABSENT, np.int64)
    _insert(np.ascontiguousarray(keys, np.int64), np.ascontiguousarray(values, np.int64), slots)
    return slots


@native(inline=True)
def find(map_address: int, slots: int, key: int) -> int:
    slot = first_slot(key, slots)
    while True:
        value = load_int64(map_address + 16 * slot + 8)
        if value == ABSENT or load_int64(map_address + 16 * slot) == key:
            return int(value)
        slot = slot + 1 & slots - 1
