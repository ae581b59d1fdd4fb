"""The map from keys to their positions in a list, for keyed tables, vocabularies and hashed pruning.

The keys stay in their list, and an index finds them. Each of its buckets is one cache line: 15 slots, and a count of
the keys that found it full and went on to the next. A slot has a position plus 1 in its low bits, and bits of the key's
hash in the rest. A removal lowers the counts that its key raised, so it leaves nothing behind.

A reader may see the map half written. It then finds a wrong position or none, but stays in bounds and ends.
"""

from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.intrinsics import (
    address,
    load_acquire,
    load_int32,
    load_int64,
    load_integer,
    load_uint8,
    operation,
    prefetch,
    store_int32,
)
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Value
from cpu_tbe.system.arrays import CACHE_LINE, Ints

ABSENT = -1

# A list of keys, as one int64 row. It has a word for each key: the key, where its text ends, or its text's span.
FORM, WORDS, STRIDE, COUNT, TEXT, TEXT_BYTES, LIST_COLUMNS = range(7)
INTEGERS, ENDS, SPANS = range(3)
SPAN_BITS = 16  # a span is the text's offset above its length
SPAN_LENGTH = (1 << SPAN_BITS) - 1
# A map is a list, the address of its index, and the size of the two areas in which its buckets can be.
INDEX, AREA_BYTES, MAP_COLUMNS = range(LIST_COLUMNS, LIST_COLUMNS + 3)
# An index starts with a line of words. SIZE is twice the number of buckets, plus the number of the area in use.
SIZE, SEED = range(2)
SEED_WORDS = 4

SLOTS = 15
_PASSED = 4 * SLOTS  # where a bucket's count is
_LOW_HALF = 0xFFFFFFFF
GAP = 24  # keys between two steps of a pipeline
_UNSURE = -2
_BLOCK = 2048  # keys that are hashed together


def _wide_product(e: Emitter, left: Value, right: Value) -> tuple[Value, Value]:
    wide = ir.IntType(128)
    product = e.ir.mul(e.ir.zext(left, wide), e.ir.zext(right, wide))
    return e.ir.trunc(e.ir.lshr(product, wide(64)), I64), e.ir.trunc(product, I64)


def _emit_matches(e: Emitter, bucket: Value, mask: Value, wanted: Value) -> Value:
    b, lanes = e.ir, SLOTS + 1
    mask, wanted = (e.splat(b.trunc(word, I32), lanes) for word in (mask, wanted))
    equal = b.icmp_unsigned("==", b.and_(e.load(bucket, I32, lanes), mask), wanted)
    return b.and_(b.zext(b.bitcast(equal, ir.IntType(lanes)), I64), I64((1 << SLOTS) - 1))


def _emit_least(e: Emitter, bucket: Value, tag: Value) -> Value:
    slots = e.ir.xor(e.load(bucket, I32, SLOTS + 1), e.splat(e.ir.trunc(tag, I32), SLOTS + 1))
    slots = e.ir.or_(slots, slots.type([0] * SLOTS + [-1]))
    return e.ir.zext(e.call(f"llvm.vector.reduce.umin.v{SLOTS + 1}i32", I32, [slots]), I64)


_int = numba.int64
_least = operation(_int(_int, _int), _emit_least)  # of a bucket's slots, each XOR a tag
_high_product = operation(_int(_int, _int), lambda e, x, y: _wide_product(e, x, y)[0])
_mix = operation(_int(_int, _int), lambda e, x, y: e.ir.xor(*_wide_product(e, x, y)))
_matches = operation(_int(_int, _int, _int), _emit_matches)  # a bit for each slot whose masked bits are those wanted
lowest_bit = operation(_int(_int), lambda e, x: e.ir.cttz(x, ir.IntType(1)(0)))
_leading_zeros = operation(_int(_int), lambda e, x: e.ir.ctlz(x, ir.IntType(1)(0)))


class KeyList(NamedTuple):
    form: int
    words: int
    stride: int
    length: int
    text: int
    text_bytes: int


class Index(NamedTuple):
    start: int
    buckets: int
    position_mask: int
    seeds: tuple[int, int, int, int]


@native(inline=True)
def list_at(row: int) -> KeyList:
    """From the address of its int64 row."""
    return KeyList(
        load_int64(row + 8 * FORM),
        load_int64(row + 8 * WORDS),
        load_int64(row + 8 * STRIDE),
        load_int64(row + 8 * COUNT),
        load_int64(row + 8 * TEXT),
        load_int64(row + 8 * TEXT_BYTES),
    )


@native(inline=True)
def index_of_size(map_row: int, size: int) -> Index:
    header = load_int64(map_row + 8 * INDEX)
    seeds = header + 8 * SEED
    return Index(
        header + CACHE_LINE + (size & 1) * load_int64(map_row + 8 * AREA_BYTES),
        size >> 1,
        (1 << 64 - _leading_zeros(load_int64(map_row + 8 * COUNT))) - 1,
        (load_int64(seeds), load_int64(seeds + 8), load_int64(seeds + 16), load_int64(seeds + 24)),
    )


@native(inline=True)
def index_at(map_row: int) -> Index:
    """From the address of a map's int64 row."""
    return index_of_size(map_row, load_acquire(load_int64(map_row + 8 * INDEX) + 8 * SIZE))


@native(inline=True)
def key_at(keys: KeyList, position: int) -> tuple[int, int]:
    """An integer and -1, or a text's address and its length."""
    word = load_int64(keys.words + position * keys.stride)
    if keys.form == INTEGERS:
        return word, -1
    if keys.form == SPANS:
        start, length = word >> SPAN_BITS, word & SPAN_LENGTH
    else:
        start = load_int64(keys.words + 8 * position - 8) if position else 0
        length = word - start
    inside = (start >= 0) & (length >= 0) & (length <= keys.text_bytes - start)
    return (keys.text + start, length) if inside else (keys.text, 0)


@native(inline=True)
def _hash_integer(index: Index, key: int) -> int:
    return int(_mix(_mix(key ^ index.seeds[0], index.seeds[1]), index.seeds[2]))


@native(inline=True)
def _short_text(text: int, length: int) -> int:
    """One word that tells apart the texts of one length, below 8."""
    if length >= 4:
        return int(load_int32(text) << 32 | load_int32(text + length - 4) & _LOW_HALF)
    if length:
        return int(load_uint8(text) << 16 | load_uint8(text + (length >> 1)) << 8 | load_uint8(text + length - 1))
    return 0


@native(inline=True)
def _four_words(text: int, length: int) -> tuple[int, int, int, int]:
    """All of 8 to 32 bytes, with no branch that lengths could make hard to predict."""
    end, inner = text + length - 8, min(8, length - 8)
    return load_int64(text), load_int64(text + inner), load_int64(end - inner), load_int64(end)


@native(inline=True)
def hash_of(index: Index, key: int, length: int) -> int:
    """Both factors of every product hold a secret, so no choice of keys collides under more than a few seeds."""
    if length < 0:
        return _hash_integer(index, key)
    state = _mix(length ^ index.seeds[3], index.seeds[1])
    if length < 8:
        return int(_mix(_mix(_short_text(key, length) ^ index.seeds[0], state), index.seeds[2]))
    while length > 32:
        state, key, length = _mix(load_int64(key) ^ index.seeds[0], load_int64(key + 8) ^ state), key + 16, length - 16
    a, b, c, d = _four_words(key, length)
    return int(_mix(_mix(c ^ index.seeds[0], d ^ _mix(a ^ index.seeds[0], b ^ state)), index.seeds[2]))


@native(inline=True)
def holds(keys: KeyList, position: int, key: int, length: int) -> bool:
    """Whether that is the key at this position."""
    found, found_length = key_at(keys, position)
    if length < 0 or length != found_length:
        return length == found_length and found == key
    if length < 8:
        return _short_text(found, length) == _short_text(key, length)
    while length > 32:
        if load_int64(found) != load_int64(key):
            return False
        found, key, length = found + 8, key + 8, length - 8
    (a, b, c, d), (e, f, g, h) = _four_words(found, length), _four_words(key, length)
    return not (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h)


@native(inline=True)
def home(index: Index, hashed: int) -> int:
    """The address of the first bucket in which a key may be."""
    return int(index.start + CACHE_LINE * _high_product(hashed, index.buckets))


@native(inline=True)
def _next(index: Index, bucket: int) -> int:
    return index.start if bucket + CACHE_LINE == index.start + CACHE_LINE * index.buckets else bucket + CACHE_LINE


@native(inline=True)
def _candidates(index: Index, bucket: int, hashed: int) -> int:
    return int(_matches(bucket, ~index.position_mask, hashed & ~index.position_mask))


@native(inline=True)
def _position(index: Index, bucket: int, candidates: int) -> int:
    """Of the first candidate, or anything if there is none. It has yet to be checked against the list's length."""
    return int((load_int32(bucket + 4 * lowest_bit(candidates | 1 << SLOTS)) & index.position_mask) - 1)


@native()
def probe(keys: KeyList, index: Index, hashed: int, key: int, length: int, exact: bool) -> int:
    """The key's position, or ABSENT. If `exact`, only a text at that very address counts."""
    bucket = home(index, hashed)
    for _ in range(index.buckets):
        candidates = _candidates(index, bucket, hashed)
        while candidates:
            position = _position(index, bucket, candidates)
            if 0 <= position < keys.length and (
                key_at(keys, position)[0] == key if exact else holds(keys, position, key, length)
            ):
                return position
            candidates &= candidates - 1
        if not load_int32(bucket + _PASSED):
            break
        bucket = _next(index, bucket)
    return ABSENT


@native()
def find(map_row: int, key: int, length: int) -> int:
    """The position of one key, given as `key_at` gives it, or ABSENT."""
    index = index_at(map_row)
    return probe(list_at(map_row), index, hash_of(index, key, length), key, length, False)


@native(inline=True)
def _guess(index: Index, hashed: int) -> int:
    """The position in a slot whose hash bits match, if there is one. It takes no branch, and may be out of range."""
    return int(_least(home(index, hashed), hashed & ~index.position_mask) - 1)


@native()
def _prepare_probe(map_row: int, key: int, length: int) -> int:
    """After a wrong guess: ABSENT if that is sure, or else _UNSURE, having asked for what a probe will read."""
    keys, index = list_at(map_row), index_at(map_row)
    hashed = hash_of(index, key, length)
    bucket = home(index, hashed)
    candidates = _candidates(index, bucket, hashed)
    if not candidates and not load_int32(bucket + _PASSED):
        return ABSENT
    prefetch(bucket + CACHE_LINE)
    while candidates:
        prefetch(keys.words + _position(index, bucket, candidates) * keys.stride)
        candidates &= candidates - 1
    return _UNSURE


@native(inline=True)
def _wanted_at(wanted: KeyList, at: int) -> tuple[int, int]:
    return (load_integer(wanted.words, wanted.stride, at), -1) if wanted.form == INTEGERS else key_at(wanted, at)


@native(inline=True, borrows=True)
def _find_many(map_row: int, wanted: KeyList, found: Ints, is_text: bool) -> None:
    """Each entry of `found` is a hash, a guess, then the answer.

    Each line is asked for twice, as a CPU that is short of buffers drops some.
    """
    keys, index = list_at(map_row), index_at(map_row)
    keys = KeyList(keys.form if is_text else INTEGERS, *keys[1:])
    count, known, gap = np.uint64(len(found)), np.uint64(keys.length), np.uint64(min(GAP, len(found)))
    soon = gap // np.uint64(3)
    for step in range(len(found) + (5 + is_text) * np.int64(gap)):
        at = np.uint64(step)  # unsigned, so that one test covers both ends
        if at < count:
            key, length = _wanted_at(wanted, step)
            found[at] = hashed = hash_of(index, key, length)
            prefetch(home(index, hashed))
        if (at := at - gap) < count:
            prefetch(home(index, found[at]))
        if (at := at - gap) < count:
            found[at] = _guess(index, found[at])
        if at - soon < count:  # not at once, as a prefetch that waits for its address holds up the others
            prefetch(keys.words + found[at - soon] * keys.stride)
        if (at := at - gap) < count:
            prefetch(keys.words + found[at] * keys.stride)
        if is_text and (at := at - gap) < count and np.uint64(found[at]) < known:
            key, length = key_at(keys, found[at])
            prefetch(key)
            prefetch(key + length - 1)
        if (at := at - gap) < count:
            key, length = _wanted_at(wanted, int(np.int64(at)))
            if np.uint64(found[at]) >= known or not holds(keys, found[at], key, length):
                found[at] = _prepare_probe(map_row, key, length)
        if (at := at - gap) < count and found[at] == _UNSURE:
            key, length = _wanted_at(wanted, int(np.int64(at)))
            found[at] = find(map_row, key, length)


@native(borrows=True)
def find_integers(map_row: int, wanted: int, width: int, found: Ints) -> None:
    """The positions of the integers at address `wanted`."""
    _find_many(map_row, KeyList(INTEGERS, wanted, width, len(found), 0, 0), found, False)


@native(borrows=True)
def find_texts(map_row: int, wanted: KeyList, found: Ints) -> None:
    _find_many(map_row, wanted, found, True)


@native(readonly("int64"), readonly("int64"), writable("int64"))
def find_all(map_row: Ints, wanted: Ints, found: Ints) -> None:
    """`wanted` is a list of the same kind of key, with an entry of `found` for each."""
    if wanted[FORM] == INTEGERS:
        find_integers(address(map_row), wanted[WORDS], 8, found)
    else:
        find_texts(address(map_row), list_at(address(wanted)), found)


@native(inline=True)
def add(index: Index, hashed: int, position: int) -> None:
    """There must be a free slot somewhere. The same key may be added for several positions."""
    bucket = home(index, hashed)
    while not _matches(bucket, _LOW_HALF, 0):
        store_int32(bucket + _PASSED, load_int32(bucket + _PASSED) + 1)
        bucket = _next(index, bucket)
    store_int32(bucket + 4 * lowest_bit(_matches(bucket, _LOW_HALF, 0)), hashed & ~index.position_mask | position + 1)


@native(inline=True)
def remove(index: Index, hashed: int, position: int) -> None:
    """It must have been added."""
    bucket, slot = home(index, hashed), hashed & ~index.position_mask | position + 1
    while not _matches(bucket, _LOW_HALF, slot):
        store_int32(bucket + _PASSED, load_int32(bucket + _PASSED) - 1)
        bucket = _next(index, bucket)
    store_int32(bucket + 4 * lowest_bit(_matches(bucket, _LOW_HALF, slot)), 0)


@native(inline=True)
def is_set(bits: int, position: int) -> bool:
    return bool(load_uint8(bits + (position >> 3)) >> (position & 7) & 1)


@native(borrows=True)
def _hash_block(keys: KeyList, index: Index, stop: int, chosen: int, hashes: Ints) -> None:
    """Of the keys before `stop`, last first."""
    for at in range(len(hashes)):
        if not chosen or is_set(chosen, stop - 1 - at):
            key, length = key_at(keys, stop - 1 - at)
            hashes[np.uint64(at)] = hash_of(index, key, length)


@native(borrows=True)
def _add_block(keys: KeyList, index: Index, stop: int, chosen: int, hashes: Ints, repeats: Ints) -> int:
    """With room for `repeats`, it lists those instead of adding them, and returns their number."""
    found, last = 0, len(hashes) - 1
    for at in range(-2 * GAP, len(hashes)):
        prefetch(home(index, hashes[np.uint64(min(at + 2 * GAP, last))]))
        prefetch(home(index, hashes[np.uint64(min(max(at + GAP, 0), last))]))
        if at < 0 or (chosen and not is_set(chosen, stop - 1 - at)):
            continue
        hashed, position = hashes[np.uint64(at)], stop - 1 - at
        bucket = home(index, hashed)
        if len(repeats) and (_candidates(index, bucket, hashed) or load_int32(bucket + _PASSED)):
            key, length = key_at(keys, position)
            if probe(keys, index, hashed, key, length, False) != ABSENT:
                repeats[found], found = position, found + 1
                continue
        add(index, hashed, position)
    return found


@native(readonly("int64"), numba.int64, numba.int64, numba.int64, numba.boolean)
def build(map_row: Ints, size: int, count: int, chosen: int, may_repeat: bool) -> Ints:
    """Index the first `count` keys in zeroed buckets; or with the address of a bitmap, just those `chosen` among them.

    If keys `may_repeat`, only the last of each is indexed. Returns the positions of the others, descending.
    """
    keys, index = list_at(address(map_row)), index_of_size(address(map_row), size)
    hashes, repeats, found = np.zeros(min(count, _BLOCK), np.int64), np.empty(count if may_repeat else 0, np.int64), 0
    for stop in range(count, 0, -_BLOCK):
        _hash_block(keys, index, stop, chosen, hashes[:stop])
        found += _add_block(keys, index, stop, chosen, hashes[:stop], repeats[found:])
    return repeats[:found].copy()
