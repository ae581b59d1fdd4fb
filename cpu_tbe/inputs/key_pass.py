"""The native passes over a batch's keys: keeping their text, and later, inside a revision, turning them into rows."""

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, copy_bytes
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.embedding.keys import MAX_KEY_BYTES
from cpu_tbe.inputs import values as v
from cpu_tbe.inputs.batch import INTEGER_KEY, NOT_A_KEY, TEXT_KEY
from cpu_tbe.inputs.cells import INTEGER, TAG_BITS, TEXT
from cpu_tbe.inputs.native_pass import FAULT, blame, fit
from cpu_tbe.inputs.text import MAX_INTEGER_LENGTH
from cpu_tbe.inputs.values import Rule, as_text, rule_at, takes_text
from cpu_tbe.kernels.hash_map import ABSENT, SPAN_BITS, SPANS, KeyList, find_integers, find_texts, key_at
from cpu_tbe.system.arrays import Bytes, Floats, Ints

_MATRIX, _INTS = readonly("int64", 2), readonly("int64")
_KEPT_BYTES = MAX_KEY_BYTES + 1  # of a longer text, enough to show that it is no key


@native(borrows=True)
def _keep_texts(ids: Ints, kinds: Ints, text: Bytes, size: int, digits: Bytes) -> int:
    for at in range(len(ids)):
        if kinds[at] != NOT_A_KEY:
            start, length = as_text(kinds[at], ids[at], digits)
            copy_bytes(address(text) + size, start, min(length, _KEPT_BYTES))
            ids[at], kinds[at] = size << SPAN_BITS | min(length, _KEPT_BYTES), TEXT_KEY
            size += min(length, _KEPT_BYTES)
    return size


@native(_MATRIX, _INTS, _INTS, writable("int64"), writable("int64"))
def keep_keys(rules: Ints, bags: Ints, offsets: Ints, ids: Ints, kinds: Ints) -> Bytes:
    """Turn the heads and payloads that `transform` gave into the kinds and ids of `BatchKeys`, and return its text."""
    most = size = bag = 0
    for head in kinds:
        most += 0 if head == NOT_A_KEY else min(max(head >> TAG_BITS, MAX_INTEGER_LENGTH), _KEPT_BYTES)
    text, digits = np.empty(most, np.uint8), np.empty(MAX_INTEGER_LENGTH, np.uint8)
    for feature in range(len(rules)):
        start, stop, bag = offsets[bag], offsets[bag + bags[feature]], bag + bags[feature]
        rule = rule_at(rules, feature)
        if rule.kind == v.KEY and takes_text(rule):
            size = _keep_texts(ids[start:stop], kinds[start:stop], text, size, digits)
        elif rule.kind == v.KEY:
            for at in range(start, stop):
                kinds[at] = NOT_A_KEY if kinds[at] == NOT_A_KEY else INTEGER_KEY
    return text[:size]


@native(borrows=True)
def _fill_rows(
    feature: int,
    rule: Rule,
    given: tuple[Ints, Ints, Floats, Ints],
    texts: KeyList,
    found: Ints,
    made: tuple[Ints, Ints, Floats, Ints],
) -> int:
    """One feature's bags of rows. Returns how many keys took its rule for unknown ones."""
    (ids, offsets, weights, kinds), (rows, ends, new_weights, faults), unknown = given, made, 0
    for bag in range(len(offsets) - 1):
        count = first = ends[bag]
        for at in range(offsets[bag], offsets[bag + 1]):
            row = found[at] - rule.first_row
            if rule.kind != v.KEY or (len(kinds) and kinds[at] == NOT_A_KEY):
                row = ids[at]
            elif found[at] == ABSENT:
                row, unknown = rule.unknown, unknown + int(rule.unknown != v.NOT_SET)
                if row == v.NOT_SET:
                    text, length = key_at(texts, at)
                    head, payload = (TEXT | length << TAG_BITS, text) if takes_text(rule) else (INTEGER, ids[at])
                    blame(faults, bag, v.UNKNOWN_KEY, feature, head, payload)
                if row in (v.NOT_SET, v.SKIP):
                    continue
            rows[count] = row
            if len(weights):
                new_weights[count] = weights[at]
            count += 1
        if rule.kind == v.KEY and not rule.fewest <= count - first <= rule.most:
            fault, length = fit(rule, rows, new_weights, first, count - first)
            if fault != v.OK:
                blame(faults, bag, fault, feature, INTEGER, count - first)
            count = first + length
        ends[bag + 1] = count
    return unknown


@native(_MATRIX, _INTS, _INTS, _INTS, readonly("float32"), _INTS, readonly("uint8"), numba.int64)
def resolve_keys(
    rules: Ints, bags: Ints, ids: Ints, offsets: Ints, weights: Floats, kinds: Ints, text: Bytes, size: int
) -> tuple[Ints, Ints, Floats, Ints, int]:
    """(rows, offsets, weights, faults, unknown keys). A fault's place is its feature's position among the `rules`.

    A list is cut or padded only now, as unknown keys may first be left out. The maps may be half written.
    """
    most = len(ids)
    for feature in range(len(rules)):
        rule = rule_at(rules, feature)
        most += bags[feature] * rule.fewest if rule.kind == v.KEY else 0
    rows, new_weights = np.empty(most, np.int64), np.empty(most if len(weights) else 0, np.float32)
    ends, found, faults = np.zeros(len(offsets), np.int64), np.empty(len(ids), np.int64), np.zeros((size, 4), np.int64)
    texts, unknown, bag = KeyList(SPANS, address(ids), 8, len(ids), address(text), len(text)), 0, 0
    for feature in range(len(rules)):
        rule, last = rule_at(rules, feature), bag + bags[feature]
        start, stop = offsets[bag], offsets[last]
        if rule.kind == v.KEY and takes_text(rule):
            wanted = KeyList(SPANS, address(ids) + 8 * start, 8, stop - start, address(text), len(text))
            find_texts(rule.known, wanted, found[start:stop])
        elif rule.kind == v.KEY:
            find_integers(rule.known, address(ids) + 8 * start, 8, found[start:stop])
        given, made = (ids, offsets[bag : last + 1], weights, kinds), (rows, ends[bag : last + 1], new_weights, faults)
        unknown, bag = unknown + _fill_rows(feature, rule, given, texts, found, made), last
    return rows[: ends[-1]], ends, new_weights[: ends[-1]], faults if faults[:, FAULT].any() else faults[:0], unknown
