"""The native pass from cells to ids, offsets, weights and dense values, for all columns at once."""

import math
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import bits_double, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.inputs import values as v
from cpu_tbe.inputs.cells import FLOAT, INTEGER, NULL, TAG_BITS, TAG_MASK, TEXT, UNSIGNED
from cpu_tbe.inputs.text import MAX_INTEGER_LENGTH, trim
from cpu_tbe.inputs.values import Rule, as_number, as_row, rule_at
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints

# A dense column's rule, as one float64 row, with NaN for what is not set.
DENSE_SETTINGS = ("missing", "log_shift", "shift", "scale")
# `places` has a row for each dense column, then two for each feature: its ids, and its weights.
# A column's first slot is FIRST_SLOT + SLOTS_PER_ROW * rows, or -1 if it is absent. In `context`, its step is 0.
FIRST_SLOT, SLOTS_PER_ROW, SLOT_STEP = range(3)
# A row's first fault: why, which row of `places`, and the cell.
FAULT, FAULT_PLACE, FAULT_HEAD, FAULT_PAYLOAD = range(4)


class _Source(NamedTuple):
    cells: Ints
    bounds: Ints
    places: Ints
    faults: Ints


class _Made(NamedTuple):
    ids: Ints
    weights: Floats  # empty unless some feature has any
    key_heads: Ints  # likewise: the head of each key's cell, and NULL for any other id


@native(inline=True, borrows=True)
def _first_slot(source: _Source, place: int) -> int:
    return int(source.places[place, FIRST_SLOT] + len(source.faults) * source.places[place, SLOTS_PER_ROW])


@native(inline=True, borrows=True)
def _slot(source: _Source, place: int, row: int) -> tuple[int, int]:
    """The range of cells in one row of a column; empty if the column is absent."""
    if source.places[place, FIRST_SLOT] < 0:
        return 0, 0
    slot = _first_slot(source, place) + row * source.places[place, SLOT_STEP]
    return source.bounds[slot], source.bounds[slot + 1]


@native(borrows=True)
def blame(faults: Ints, row: int, fault: int, place: int, head: int, payload: int) -> None:
    if faults[row, FAULT] == v.OK:
        faults[row, FAULT], faults[row, FAULT_PLACE] = fault, place
        faults[row, FAULT_HEAD], faults[row, FAULT_PAYLOAD] = head, payload


@native(inline=True, borrows=True)
def _next_value(cells: Ints, cell: int, stop: int, skipped: int, separator: int) -> tuple[int, int, int, int]:
    """(head, payload, cell, skipped): the next value, or head -1, and where to go on from.

    Text is split and trimmed. Empty text is a NULL, but nothing between two separators is no value at all.
    """
    while cell < stop:
        head, payload = cells[cell, 0], cells[cell, 1]
        if head & TAG_MASK != TEXT:
            return head, payload, cell + 1, 0
        length = end = head >> TAG_BITS
        if separator != v.NOT_SET:
            end = skipped
            while end < length and load_uint8(payload + end) != separator:
                end += 1
        text, size = trim(payload + skipped, end - skipped)
        cell, skipped = (cell, end + 1) if end < length else (cell + 1, 0)
        if size or separator == v.NOT_SET:
            return TEXT | size << TAG_BITS if size else NULL, text, cell, skipped
    return -1, 0, cell, 0


@native(inline=True, borrows=True)
def _copy_floats(source: _Source, column: int, shift: float, scale: float, dense: Floats) -> bool:
    """The usual dense column, a finite float in each row, in a tight loop. False if it is anything else."""
    cells = source.cells
    bounds = source.bounds
    slot = _first_slot(source, column)
    step = source.places[column, SLOT_STEP]
    for row in range(len(dense)):
        cell = np.uint64(bounds[np.uint64(slot)])
        if np.uint64(bounds[np.uint64(slot + 1)] - 1) != cell or cells[cell, 0] & TAG_MASK != FLOAT:
            return False
        value = np.float32((bits_double(cells[cell, 1]) + shift) * scale)
        if not math.isfinite(value):
            return False
        dense[row, np.uint64(column)], slot = value, slot + step
    return True


@native(inline=True, borrows=True)
def _copy_rows(source: _Source, rule: Rule, place: int, offsets: Ints, ids: Ints) -> bool:
    """Likewise for the usual feature: row numbers, as many as it takes."""
    cells, bounds, slot, step = source.cells, source.bounds, _first_slot(source, place), source.places[place, SLOT_STEP]
    fewest, most, rows, count = max(1, rule.fewest), rule.most, np.uint64(rule.rows), offsets[0]
    for row in range(len(offsets) - 1):
        cell, stop = bounds[np.uint64(slot)], bounds[np.uint64(slot + 1)]
        if not fewest <= stop - cell <= most:
            return False
        while cell < stop:
            head, payload = cells[np.uint64(cell), 0], cells[np.uint64(cell), 1]
            if not INTEGER <= head <= UNSIGNED or np.uint64(payload) >= rows:
                return False
            ids[np.uint64(count)], count, cell = payload, count + 1, cell + 1
        offsets[row + 1], slot = count, slot + step
    return True


@native(inline=True, borrows=True)
def _one_id_each(source: _Source, rule: Rule, place: int, offsets: Ints, ids: Ints, digits: Bytes) -> bool:
    """Likewise for a single id that is wrapped or hashed into its table."""
    if rule.separator != v.NOT_SET or not rule.fewest <= 1 <= rule.most:
        return False
    bounds, slot, step = source.bounds, _first_slot(source, place), source.places[place, SLOT_STEP]
    for row in range(len(offsets) - 1):
        cell, stop = bounds[np.uint64(slot)], bounds[np.uint64(slot + 1)]
        head, payload, _, _ = _next_value(source.cells, cell, stop, 0, v.NOT_SET)
        fault, found = (v.OK, rule.missing) if head <= NULL else as_row(rule, head, payload, digits)
        if stop - cell != 1 or fault != v.OK or found < 0:
            return False
        ids[np.uint64(offsets[row])], offsets[row + 1], slot = found, offsets[row] + 1, slot + step
    return True


@native(borrows=True)
def _fill_dense(source: _Source, rules: Array, dense: Floats) -> None:
    for column in range(len(rules)):
        missing, log_shift, shift, scale = rules[column, 0], rules[column, 1], rules[column, 2], rules[column, 3]
        is_plain = source.places[column, FIRST_SLOT] >= 0 and math.isnan(log_shift)
        if is_plain and _copy_floats(source, column, shift, scale, dense):
            continue
        for row in range(len(dense)):
            start, stop = _slot(source, column, row)
            head, payload, _, _ = _next_value(source.cells, start, stop, 0, v.NOT_SET)
            value, fault = (missing, v.IS_MISSING) if head <= NULL else (as_number(head, payload), v.NOT_A_NUMBER)
            if math.isfinite(value):
                fault = v.NO_LOGARITHM if value + log_shift <= 0 else v.TOO_LARGE
                value = ((value if math.isnan(log_shift) else math.log(value + log_shift)) + shift) * scale
            dense[row, column] = value
            if stop - start > 1 or not math.isfinite(dense[row, column]):
                dense[row, column] = 0
                blame(source.faults, row, v.NOT_ONE_VALUE if stop - start > 1 else fault, column, head, payload)
            elif not source.places[column, SLOT_STEP]:  # every row has this value
                for other in range(row, len(dense)):
                    dense[other, column] = value
                break


@native(inline=True, borrows=True)
def _most_ids(source: _Source, place: int, separator: int, bags: int, fewest: int) -> int:
    if source.places[place, SLOT_STEP] == 1 and separator == v.NOT_SET and bags:
        return _slot(source, place, bags - 1)[1] - _slot(source, place, 0)[0] + bags * max(1, fewest)
    most = 0
    for row in range(bags):
        start, stop = _slot(source, place, row)
        most += max(1, fewest, stop - start)
        for cell in range(start, stop if separator != v.NOT_SET else start):
            if source.cells[cell, 0] & TAG_MASK == TEXT:
                most += source.cells[cell, 0] >> TAG_BITS + 1  # a value and its separator take two bytes or more
    return most


@native(borrows=True)
def fit(rule: Rule, ids: Ints, weights: Floats, first: int, count: int) -> tuple[int, int]:
    """Cut or pad the list at `first` in place. One that is refused still gets a length that the model takes."""
    if count > rule.most:
        shift = count - rule.most if rule.keep == v.AT_END else 0
        for at in range(first, first + rule.most):
            ids[at] = ids[at + shift]
            if len(weights):
                weights[at] = weights[at + shift]
        return v.TOO_MANY if rule.keep == v.REFUSE else v.OK, rule.most
    shift = rule.fewest - count if rule.pad == v.AT_START else 0
    for at in range(first + rule.fewest - 1, first - 1, -1):
        moved = first <= at - shift < first + count
        ids[at] = ids[at - shift] if moved else rule.fill
        if len(weights):
            weights[at] = weights[at - shift] if moved else 0
    return v.TOO_FEW if rule.pad == v.REFUSE else v.OK, rule.fewest


@native(inline=True, borrows=True)
def _fill_bag(
    source: _Source, rule: Rule, place: int, row: int, made: _Made, count: int, digits: Bytes
) -> tuple[int, int]:
    """Append one row's ids at `count`. Returns the new count, and how many values took the rule for unknown ones."""
    cells, faults, separator, ids, weights = source.cells, source.faults, rule.separator, made.ids, made.weights
    weighted = source.places[place + 1, FIRST_SLOT] >= 0
    (cell, stop), (weight_cell, weight_stop) = _slot(source, place, row), _slot(source, place + 1, row)
    alone, skipped, weight_skipped, values, unknown, first = stop - cell == 1, 0, 0, 0, 0, count
    while True:
        head, payload, cell, skipped = _next_value(cells, cell, stop, skipped, separator)
        if head < 0 or (head == NULL and alone and (separator != v.NOT_SET or rule.pad != v.REFUSE)):
            break
        values += 1
        if head == NULL:
            fault, found = v.IS_MISSING if rule.missing == v.NOT_SET else v.OK, rule.missing
        else:
            fault, found = as_row(rule, head, payload, digits)
        skip, key_head = False, head
        if fault == v.NOT_IN_VOCABULARY and rule.unknown != v.NOT_SET:
            fault, found, unknown, skip = v.OK, rule.unknown, unknown + 1, rule.unknown == v.SKIP
        if fault != v.OK:
            blame(faults, row, fault, place, head, payload)
        weight = np.float32(1)
        if weighted:
            no_id = head == NULL
            head, payload, weight_cell, weight_skipped = _next_value(
                cells, weight_cell, weight_stop, weight_skipped, separator
            )
            weight = np.float32(1 if no_id and head <= NULL else as_number(head, payload))
            if not math.isfinite(weight):
                fault = v.WEIGHT_COUNT if head <= NULL else v.NOT_A_NUMBER
                blame(faults, row, fault, place + 1, head, payload)
        if fault == v.OK and not skip:
            ids[count] = found
            if rule.kind == v.KEY:
                made.key_heads[count] = key_head
            if len(weights):
                weights[count] = weight
            count += 1
    if weighted:
        head, payload, _, _ = _next_value(cells, weight_cell, weight_stop, weight_skipped, separator)
        if head > NULL:
            blame(faults, row, v.WEIGHT_COUNT, place + 1, head, payload)
    if not values and (rule.missing >= 0 or (rule.missing == -1 and rule.fewest == 1)):
        ids[count] = rule.missing
        if len(weights):
            weights[count] = 1
        count += 1
    if not rule.fewest <= count - first <= rule.most and rule.kind != v.KEY:
        fault, length = fit(rule, ids, weights, first, count - first)
        if fault != v.OK:
            blame(faults, row, fault, place, INTEGER, count - first)
        count = first + length
    return count, unknown


@native(inline=True, borrows=True)
def _bags(source: _Source, place: int) -> int:
    rows = len(source.faults)
    return rows if source.places[place, SLOT_STEP] or source.places[place + 1, SLOT_STEP] else min(rows, 1)


@native(borrows=True)
def _measure(source: _Source, rules: Ints, place: int) -> tuple[int, int, bool, bool]:
    """The number of bags, the most ids that they can have, and whether any have weights, and any have keys."""
    bags, most, weighted, keyed = 0, 0, False, False
    for feature in range(len(rules)):
        rule = rule_at(rules, feature)
        keyed |= rule.kind == v.KEY
        bags += _bags(source, place)
        most += _most_ids(source, place, rule.separator, _bags(source, place), rule.fewest)
        weighted, place = weighted or source.places[place + 1, FIRST_SLOT] >= 0, place + 2
    return bags, most, weighted, keyed


@native(borrows=True)
def _fill_features(source: _Source, rules: Ints, place: int, offsets: Ints, made: _Made, digits: Bytes) -> int:
    offsets[0] = first = unknown = 0
    for feature in range(len(rules)):
        rule, ends = rule_at(rules, feature), offsets[first : first + _bags(source, place) + 1]
        is_done = source.places[place, FIRST_SLOT] >= 0 and not len(made.weights)
        if rule.kind == v.ROW:
            is_done = is_done and _copy_rows(source, rule, place, ends, made.ids)
        elif is_done:
            is_done = rule.kind in (v.HEX, v.HASH, v.INT) and _one_id_each(source, rule, place, ends, made.ids, digits)
        if not is_done:
            for row in range(len(ends) - 1):
                ends[row + 1], count = _fill_bag(source, rule, place, row, made, ends[row], digits)
                unknown += count
        first, place = first + len(ends) - 1, place + 2
    return unknown


_MATRIX = readonly("int64", 2)


@native(_MATRIX, readonly("int64"), _MATRIX, readonly("float64", 2), _MATRIX, numba.int64)
def transform(
    cells: Ints, bounds: Ints, places: Ints, dense_rules: Array, rules: Ints, rows: int
) -> tuple[Ints, Ints, Floats, Floats, Ints, int, Ints | None]:
    """(ids, offsets, weights, dense, faults, unknown values, the heads of the keys' cells if there are any).

    A feature whose columns are the same for every row gets one bag. A faulty value is left out and recorded
    against its row; `faults` is empty if there is none. `weights` is empty if no feature has any.
    """
    source = _Source(cells, bounds, places, np.zeros((rows, 4), np.int64))
    dense = np.empty((rows, len(dense_rules)), np.float32)
    _fill_dense(source, dense_rules, dense)
    bags, most, weighted, keyed = _measure(source, rules, len(dense_rules))
    ids, weights = np.empty(most, np.int64), np.empty(most if weighted else 0, np.float32)
    offsets, digits = np.empty(bags + 1, np.int64), np.empty(MAX_INTEGER_LENGTH, np.uint8)
    heads = np.zeros(most, np.int64) if keyed else ids[:0]
    unknown = _fill_features(source, rules, len(dense_rules), offsets, _Made(ids, weights, heads), digits)
    faults = source.faults if source.faults[:, FAULT].any() else source.faults[:0]
    count = offsets[-1]
    return ids[:count], offsets, weights[:count], dense, faults, unknown, heads[:count] if keyed else None
