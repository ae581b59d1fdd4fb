"""The types of a catalogue's columns, and fitting a caller's values to them. Needs no Numba."""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.errors import BadValue, InvalidInput, shown, unknown

TEXT, TIME = pa.large_string(), pa.timestamp("us", "UTC")
_SCALARS = {
    "boolean": pa.bool_(),
    "int32": pa.int32(),
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "text": TEXT,
    "time": TIME,
    "null": pa.null(),  # until it is given a value
}
TYPES = _SCALARS | {f"list of {name}": pa.large_list(kind) for name, kind in _SCALARS.items()}
NAMES = {kind: name for name, kind in TYPES.items()}
CAST_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_ZONE = r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$"
_KINDS: dict[str, tuple[type, ...]] = {
    "booleans": (bool, np.bool_),
    "numbers": (int, float, np.number),
    "text": (str,),
    "times": (datetime.date,),
    "lists": (list, tuple, set, np.ndarray),
}
_is = pa.types


def type_named(name: str) -> pa.DataType:
    if name not in TYPES:
        raise unknown("type", name, TYPES)
    return TYPES[name]


def is_list(kind: pa.DataType) -> bool:
    return bool(_is.is_large_list(kind))


def scalar_of(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    return bool(_is.is_integer(kind) or _is.is_floating(kind))


def with_elements(lists: pa.Array, elements: pa.Array) -> pa.Array:
    """Lists of the same lengths, made of these in place of `lists.flatten()`."""
    return _lists_of(pc.list_value_length(lists), elements)


def _lists_of(lengths: pa.Array, elements: pa.Array) -> pa.Array:
    ends = pc.cumulative_sum(lengths.fill_null(0).cast(pa.int64()))
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), ends])
    return pa.LargeListArray.from_arrays(offsets, elements, mask=lengths.is_null() if lengths.null_count else None)


def times_from(texts: pa.Array) -> pa.Array:
    """From ISO 8601. A time without a zone is in UTC."""
    has_zone, none = pc.match_substring_regex(texts, _ZONE), pa.scalar(None, texts.type)
    texts = pc.replace_substring_regex(texts, r"(\.\d{6})\d+", r"\1")
    plain = pc.if_else(has_zone, none, texts).cast(pa.timestamp("us")).cast(TIME)
    return pc.coalesce(pc.if_else(has_zone, texts, none).cast(TIME), plain)


def from_python(name: str, values: Sequence[Any]) -> pa.Array:
    """One column's values, which must be of one kind.

    Arrow would make the others fit the first: True as 1, a text as a list of its letters, a time as its date.
    """
    try:
        types = set(map(type, values)) - {type(None)}
        if len(set(map(_kind_of, types))) > 1:
            values = [None if is_missing(value) else value for value in values]
            types = set(map(type, values)) - {type(None)}
        if len(kinds := set(map(_kind_of, types))) > 1:
            raise TypeError(f"it has both {' and '.join(sorted(kinds))}")
        if kinds == {"lists"} and types != {np.ndarray}:
            lengths = pa.array([None if value is None else len(value) for value in values], pa.int64())
            return _lists_of(lengths, from_python(name, [x for value in values if value is not None for x in value]))
        if datetime.date in types and len(types) > 1:
            values = [datetime.datetime(x.year, x.month, x.day) if type(x) is datetime.date else x for x in values]
        return pa.array(values, from_pandas=True)
    except InvalidInput:
        raise
    except CAST_ERRORS as error:
        raise BadValue(f"column {shown(name)} needs values of one type: {shown(str(error), 200)}") from None


def _kind_of(python_type: type) -> str:
    return next((kind for kind, types in _KINDS.items() if issubclass(python_type, types)), python_type.__name__)


def is_missing(value: Any) -> bool:
    """None, or one of the marks that pandas has for a gap."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return type(value).__name__ in ("NoneType", "NAType", "NaTType")


def fitted(name: str, values: Any, wanted: pa.DataType | None = None) -> pa.Array:
    """Any Arrow column in one of `TYPES`: in `wanted`, or in a wider one if some value needs that. NaN becomes null."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if _is.is_dictionary(values.type):  # Arrow cannot take from the string views that Polars has
        known = values.dictionary
        values = (known.cast(TEXT) if _is.is_string_view(known.type) else known).take(values.indices)
    wanted = None if wanted == pa.null() else wanted
    if wanted is not None and values.null_count == len(values):
        return pa.nulls(len(values), wanted)
    has_lists = hasattr(values, "value_parent_indices") or hasattr(values.type, "value_type")
    try:
        if has_lists and not _is.is_map(values.type) and (wanted is None or is_list(wanted)):
            elements = fitted(name, values.flatten(), wanted and wanted.value_type)
            if is_list(elements.type):
                raise TypeError("lists cannot be nested")
            return with_elements(values, elements)
        values = _plain(values)
        return values if wanted is None or wanted == values.type else _as(values, wanted)
    except InvalidInput:
        raise
    except CAST_ERRORS as error:
        holds = f" holds {NAMES[wanted]}, and" if wanted else ""
        first = shown(values.drop_null()[:1].to_pylist())[1:-1]
        raise BadValue(f"column {shown(name)}{holds} cannot take values such as {first}: {error}") from None


def _plain(values: pa.Array) -> pa.Array:
    kind = values.type
    if _is.is_integer(kind):
        if (least := pc.min(values).as_py() or 0) == -(2**63):
            raise ValueError(f"{least} stands for null")
        is_narrow = kind.bit_width < 32 or (kind == pa.int32() and least > -(2**31))
        return values.cast(pa.int32() if is_narrow else pa.int64())
    if _is.is_decimal(kind):  # by way of text, which rounds correctly
        return values.cast(pa.int64()) if kind.scale <= 0 else values.cast(pa.string()).cast(pa.float64())
    if _is.is_floating(kind):
        values = values.cast(pa.float64() if kind.bit_width == 64 else pa.float32())
        if pc.any(pc.is_inf(values)).as_py():
            raise ValueError("a number must be finite")
        return pc.if_else(pc.is_nan(values), None, values)
    if _is.is_timestamp(kind) or _is.is_date(kind):
        return values.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False).cast(TIME)
    if _is.is_boolean(kind) or _is.is_null(kind):
        return values
    if "string" in str(kind).partition("<")[0] or "binary" in str(kind).partition("<")[0]:
        return values.cast(TEXT)
    raise TypeError(f"they are {kind}; a column has numbers, booleans, text, times, or lists of one of those")


def _as(values: pa.Array, wanted: pa.DataType) -> pa.Array:
    if values.type == TEXT and wanted == TIME:
        return times_from(values)
    if not (is_number(values.type) and is_number(wanted)):
        raise TypeError(f"they are {NAMES[values.type]}")
    for kind in (wanted, pa.int64()) if _is.is_integer(wanted) else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return _plain(values.cast(kind))
    return _plain(values.cast(pa.float64()).cast(wanted if _is.is_floating(wanted) else pa.float64()))


def refuse_rounded(name: str, given: pa.Array, kind: pa.DataType) -> None:
    """A data frame turns integers into floats in a column that has a gap, and large ones lose their last digits."""
    given = given.flatten() if is_list(given.type) else given
    if not (_is.is_integer(scalar_of(kind)) and _is.is_floating(given.type)):
        return
    if (most := pc.max(pc.abs(given)).as_py() or 0) >= 2 ** (53 if given.type == pa.float64() else 24):
        raise BadValue(
            f"column {shown(name)} holds integers, and the float {most} may be a rounded one; give it as an integer, "
            'as pandas does with the dtype "Int64"'
        )


def to_python(values: pa.Array) -> list[Any]:
    """As JSON holds them, so a time is ISO 8601 text."""
    if scalar_of(values.type) == TIME:
        times = values.flatten() if is_list(values.type) else values
        texts = pc.strftime(times.cast(pa.timestamp("us")), "%Y-%m-%dT%H:%M:%SZ")
        texts = pc.replace_substring(texts, ".000000", "")
        values = with_elements(values, texts) if is_list(values.type) else texts
    return list(values.to_pylist())
