"""Filters, written as in MongoDB, as functions that clear the bits of the items which do not pass."""

import datetime
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.columns import Column, null_of
from cpu_tbe.catalogue.store import Catalogue
from cpu_tbe.catalogue.types import CAST_ERRORS, TEXT, times_from
from cpu_tbe.embedding.key_index import KeyIndex, among
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import BadValue, InvalidInput, shown, unknown
from cpu_tbe.system.arrays import Array, Bytes, Ints

MAX_DEPTH, MAX_CONDITIONS, MAX_VALUES = 16, 256, 1_000_000
# Takes a bitmap, and the row of each bit unless that is its position. The caller keeps writers out.
Filter: TypeAlias = Callable[[Array, Ints | None], None]
_Test: TypeAlias = Callable[[Array, Array], None]  # takes a bitmap, and the stored number of each bit
_ORDER = {"$gt": "greater", "$gte": "greater_equal", "$lt": "less", "$lte": "less_equal"}
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_ORDER, "$not")
_FEW_RANGES, _MOST_FLAGS = 2, 1 << 22
_LARGEST = {size: float(np.finfo(f"f{size}").max) for size in (4, 8)}
_NUMBERS = (int, float, np.integer, np.floating)
_OPERAND_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool, np.bool_),
    "text": (str,),
    "time": (str, datetime.date),
    "null": (str, *_NUMBERS, np.bool_, datetime.date),
}


def compile_filter(written: Any, catalogue: Catalogue) -> Filter:
    return _Compiler(catalogue).filter(written, 1)


class _Compiler:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._conditions, self._values = catalogue, 0, 0

    def _count(self, written: Any, depth: int, what: str) -> None:
        if not isinstance(written, dict | Mapping):
            raise InvalidInput(f'{what} must be an object, as in {{"price": {{"$lt": 20}}}}, not {shown(written)}')
        self._conditions += max(1, len(written))
        if depth > MAX_DEPTH:
            raise InvalidInput(f"the filter is nested more than {MAX_DEPTH} deep")
        if self._conditions > MAX_CONDITIONS:
            raise InvalidInput(
                f"the filter has more than {MAX_CONDITIONS} columns and operators; $in takes many values"
            )

    def filter(self, written: Any, depth: int) -> Filter:
        self._count(written, depth, "a filter")
        parts = []
        for name, value in written.items():
            if name in ("$and", "$or"):
                if not isinstance(value, list | tuple) or not value:
                    raise InvalidInput(f"{name} takes a list of one or more filters, not {shown(value)}")
                parts.append((_all if name == "$and" else _any)([self.filter(each, depth + 1) for each in value]))
            elif name == "$not":
                parts.append(_not(self.filter(value, depth + 1)))
            elif isinstance(name, str) and name.startswith("$"):
                raise unknown("operator", name, ("$and", "$or", "$not"))
            else:
                column = self._catalogue.column(name)
                is_plain = not isinstance(value, dict | Mapping)
                parts.append(_on(column, self._test(name, column, {"$eq": value} if is_plain else value, depth)))
        return _all(parts)

    def _test(self, name: str, column: Column, operators: Any, depth: int) -> _Test:
        self._count(operators, depth, f"the filter on column {name!r}")
        tests, bounds = [], []
        for operator, given in operators.items():
            what = f"filter: {operator} on column {name!r}"
            if operator not in _OPERATORS:
                raise unknown("operator", operator, _OPERATORS)
            if operator == "$not":
                tests.append(_not(self._test(name, column, given, depth + 1)))
            elif operator in _ORDER:
                bounds.append((operator, *_operands(what, column, [given])))
            else:
                listed = [given] if operator in ("$eq", "$ne") else self._listed(what, given)
                wanted = _operands(what, column, [value for value in listed if value is not None])
                test = _in_lists(column, _one_of(column, wanted, len(wanted) < len(listed)), len(wanted) < len(listed))
                tests.append(_not(test) if operator in ("$ne", "$nin") else test)
        if not operators:
            raise InvalidInput(f"the filter on column {name!r} has no operator")
        # In a list, each bound may be met by another element.
        for group in [[bound] for bound in bounds] if column.lists else filter(None, [bounds]):
            tests.append(_in_lists(column, _ordered(column, group), False))
        return _all(tests)

    def _listed(self, what: str, given: Any) -> list[Any]:
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, list | tuple | set | frozenset | range):
            raise BadValue(f"{what} takes a list, not {shown(given)}")
        self._values += len(given)
        if self._values > MAX_VALUES:
            raise InvalidInput(f"the filter lists more than {MAX_VALUES:,} values")
        return list(given)


def _operands(what: str, column: Column, given: list[Any]) -> list[Any]:
    """Python's numbers or texts. A time is in microseconds."""
    scalar, allowed = column.kind, _OPERAND_TYPES.get(column.kind, _NUMBERS)
    for kind in set(map(type, given)):
        if not issubclass(kind, allowed) or (kind is bool and allowed is _NUMBERS):
            value = next(value for value in given if type(value) is kind)
            advice = "; $in takes a list" * isinstance(value, list | tuple)
            raise BadValue(f"{what}, which holds {column.layout.type}, cannot take {shown(value)}{advice}")
    if scalar == "null":  # nothing is known of its values, and none can match
        return [0] * len(given)
    try:
        if scalar == "time":
            texts = pa.array([value if isinstance(value, str) else value.isoformat() for value in given], TEXT)
            return list(times_from(texts).cast(pa.int64()).to_pylist())
        if scalar == "text":
            "".join(given).encode()
            return given
    except CAST_ERRORS as error:
        raise BadValue(f"{what}: {shown(str(error), 200)}") from None
    numbers = [value.item() if isinstance(value, np.generic) else value for value in given]
    if any(number != number for number in numbers):
        raise BadValue(f"{what} cannot take NaN; null stands for no value")
    return numbers


def _as_float(number: int | float, dtype: np.dtype[Any]) -> Any:
    """Rounded as the column's own values were, so that 19.99 equals a float32's 19.99."""
    largest = _LARGEST[dtype.itemsize]
    return dtype.type(number if -largest <= number <= largest else math.inf if number > 0 else -math.inf)


def _ordered(column: Column, bounds: Sequence[tuple[str, Any]]) -> _Test:
    if texts := column.texts:

        def test(bits: Array, numbers: Array) -> None:
            found = [pc.call_function(_ORDER[name], [texts.entries(TEXT), pa.scalar(x, TEXT)]) for name, x in bounds]
            _keep_entries(bits, numbers, np.logical_and.reduce([np.asarray(each) for each in found]), False)

        return test
    dtype = column.element
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (null_of(dtype) + 1, ~null_of(dtype))
    for name, number in bounds:
        if dtype.kind == "f":
            edge = _as_float(number, dtype)
            edge = (
                edge if name.endswith("e") else np.nextafter(edge, dtype.type(math.inf if name == "$gt" else -math.inf))
            )
        else:
            number = min(max(number, -(2**64)), 2**64)
            edge = (math.floor if name in ("$gt", "$lte") else math.ceil)(number) + {"$gt": 1, "$lt": -1}.get(name, 0)
        low, high = (max(low, edge), high) if name.startswith("$g") else (low, min(high, edge))
    return _between(dtype, low, high)


def _between(dtype: np.dtype[Any], low: Any, high: Any) -> _Test:
    bounds, kind = np.array([low, high] if low <= high else [1, 0], dtype).view(np.uint8), kernels.DTYPES.index(dtype)
    return lambda bits, numbers: kernels.keep_between(bits, numbers.view(np.uint8), kind, bounds)


def _one_of(column: Column, wanted: list[Any], or_null: bool) -> _Test:
    dtype = column.element
    if texts := column.texts:
        index = (_usual_index if sum(map(len, wanted)) + len(wanted) < 256 else _index_of)(tuple(wanted))
        return lambda bits, numbers: _keep_entries(bits, numbers, index.find(texts.as_keys()) >= 0, or_null)
    if dtype.kind == "f":
        test = _among(sorted({_as_float(number, dtype) for number in wanted}), dtype)
        return _any([test, _not(_between(dtype, -math.inf, math.inf))]) if or_null else test
    null = null_of(dtype)
    whole = {int(number) for number in wanted if null < number <= ~null and number == int(number)}
    return _among(sorted(whole | {null} if or_null else whole), dtype)


def _index_of(texts: tuple[str, ...]) -> KeyIndex:
    return KeyIndex(Keys.of_texts([text.encode() for text in texts]))


_usual_index = functools.lru_cache(1024)(_index_of)  # building one takes as long as a scan of 10,000 items


def _among(listed: list[Any], dtype: np.dtype[Any]) -> _Test:
    """They ascend."""
    if len(listed) <= _FEW_RANGES:
        return _any([_between(dtype, number, number) for number in listed])
    wanted, is_whole = np.array(listed, dtype), dtype.kind == "i"
    is_first = np.diff(wanted, prepend=wanted[:1]) != 1 if is_whole else np.ones(len(wanted), bool)
    starts = np.flatnonzero(is_first)
    if len(starts) <= _FEW_RANGES or wanted.itemsize == 1:
        ends = [*starts[1:], len(wanted)][: len(starts)]
        return _any([_between(wanted.dtype, wanted[at], wanted[end - 1]) for at, end in zip(starts, ends, strict=True)])
    if is_whole and (span := int(wanted[-1]) - (first := int(wanted[0]))) < _MOST_FLAGS:
        flags = np.zeros(span + 2, np.uint8)
        flags[wanted - wanted[0]] = 1
        return lambda bits, numbers: kernels.keep_flagged(bits, numbers.view(np.uint8), numbers.itemsize, first, flags)

    def as_keys(numbers: Array) -> Ints:
        return numbers.astype(np.int64) if is_whole else (numbers.astype(np.float64) + 0.0).view(np.int64)  # -0 is 0

    def test(bits: Array, numbers: Array) -> None:
        found = among(as_keys(numbers[: kernels.WORD * len(bits)]), as_keys(wanted))
        bits &= np.packbits(found, bitorder="little").view(np.uint64)

    return test


def _keep_entries(bits: Array, numbers: Array, passes: Array, or_null: bool) -> None:
    """`passes` has a flag for each entry of a heap."""
    if not or_null and np.count_nonzero(passes) <= _FEW_RANGES:
        _among(passes.nonzero()[0].tolist(), numbers.dtype)(bits, numbers)
    else:
        flags: Bytes = np.concatenate([passes.view(np.uint8), np.array([or_null], np.uint8)])
        kernels.keep_flagged(bits, numbers.view(np.uint8), numbers.itemsize, 0, flags)


def _in_lists(column: Column, of_elements: _Test, or_null: bool) -> _Test:
    """A list passes if one of its elements does."""
    if (lists := column.lists) is None:
        return of_elements

    def test(bits: Array, numbers: Array) -> None:
        ends, width = lists.ends[: lists.count + 1], column.element.itemsize
        elements = np.full(-(-ends[-1] // width // kernels.WORD), 2**64 - 1, np.uint64)
        of_elements(elements, lists.bytes.view(column.element))
        _keep_entries(bits, numbers, kernels.any_in_spans(elements, ends, width), or_null)

    return test


def _on(column: Column, test: _Test) -> Filter:
    return lambda bits, rows: test(bits, column.values if rows is None else column.values[rows])


def _all(parts: Sequence[Callable[[Array, Any], None]]) -> Callable[[Array, Any], None]:
    def keep(bits: Array, source: Any) -> None:
        for part in parts:
            part(bits, source)

    return parts[0] if len(parts) == 1 else keep


def _not(part: Callable[[Array, Any], None]) -> Callable[[Array, Any], None]:
    def keep(bits: Array, source: Any) -> None:
        part(passed := bits.copy(), source)
        bits ^= passed

    return keep


def _any(parts: Sequence[Callable[[Array, Any], None]]) -> Callable[[Array, Any], None]:
    return parts[0] if len(parts) == 1 else _not(_all([*map(_not, parts)]))


def passing(keep: Filter, rows: Ints) -> Ints:
    """Those of some rows that pass, in order."""
    padded = np.concatenate([rows, np.zeros(-len(rows) % kernels.WORD, np.int64)])
    bits = np.packbits(np.arange(len(padded)) < len(rows), bitorder="little").view(np.uint64)
    keep(bits, padded)
    return rows[kernels.rows_of(bits)]
