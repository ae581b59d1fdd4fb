"""Respelling text the way the transforms read it: decimal commas, grouped digits, and markers for no value.

Nothing here reads a value. What is not clearly a local spelling is left alone, for the transforms to refuse.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SPACES = " \t\r\n\u00a0\u202f\u2009"
_GROUPING = " \u00a0\u202f\u2009'\u2019"
_MINUS_SIGN = "\u2212"
_EXPONENT = r"([eE][-+]?\d+)?"
# With exactly three digits after it, a mark could be either kind.
_EITHER = r"^[-+]?[1-9]\d{0,2}[MARK]\d{3}$"
_FRACTION = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([OTHER{_GROUPING}]\d{{3}})+)[MARK]\d+{_EXPONENT}$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}([OTHER]\d{3})+([MARK]\d*)?$"


def _pattern(template: str, mark: str, other: str = "") -> str:
    return template.replace("MARK", mark).replace("OTHER", other)


def text_bytes(column: pa.Array) -> bytes:
    """All the text of a string array, end to end."""
    _, offsets, text = column.buffers()
    if not len(column) or text is None:
        return b""
    bounds = np.frombuffer(offsets, np.int64 if column.type == pa.large_string() else np.int32)
    return bytes(memoryview(text)[bounds[column.offset] : bounds[column.offset + len(column)]])


def _values(columns: Iterable[tuple[pa.Array, str | None]]) -> pa.Array:
    parts = [pc.split_pattern(column, separator).flatten() if separator else column for column, separator in columns]
    return pc.utf8_trim(pa.concat_arrays(parts or [pa.array([], pa.string())]), _SPACES)


def decimal_marks(columns: Iterable[tuple[pa.Array, str | None]]) -> tuple[set[str], str | None]:
    """The marks that some value can only be using as its decimal one, and a value like 1.234 if there is any."""
    values = _values((column, own) for column, own in columns if re.search(b"[.,]", text_bytes(column)))
    marks, doubtful = set(), None
    for mark, other in (".,", ",."):
        either = pc.match_substring_regex(values, _pattern(_EITHER, mark))
        fraction = pc.and_not(pc.match_substring_regex(values, _pattern(_FRACTION, mark, other)), either)
        millions = pc.match_substring_regex(values, rf"^[-+]?[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}$")
        if pc.any(pc.or_(fraction, millions)).as_py():
            marks.add(mark)
        if mark == "." and pc.any(either).as_py():
            doubtful = values.filter(either)[0].as_py()
    return marks, doubtful


def plain_numbers(column: pa.Array, decimal: str | None, separator: str | None) -> pa.Array:
    """A column of numbers with a decimal point and no grouping. Without `decimal`, commas stay."""
    plain = b"0123456789-+eE" + (b"" if decimal == "," else b".") + (separator or "").encode()
    if not text_bytes(column).translate(None, plain):
        return column
    if separator:
        return pc.replace_substring(column, ",", ".") if decimal == "," and separator not in ",." else column
    column = pc.replace_substring(pc.utf8_trim(column, _SPACES), _MINUS_SIGN, "-")
    grouping = _GROUPING + {".": ",", ",": ".", None: ""}[decimal]
    grouped = pc.match_substring_regex(column, _pattern(_GROUPED, decimal or ".", grouping))
    if pc.any(grouped).as_py():
        column = pc.if_else(grouped, pc.replace_substring_regex(column, f"[{grouping}]", ""), column)
    if decimal == ",":
        column = pc.replace_substring_regex(column, rf"^([-+]?\d*),(\d+{_EXPONENT})$", r"\1.\2")
    return column


def plain_spaces(column: pa.Array) -> pa.Array:
    """Without the no-break spaces that pasting leaves around a value; the transforms trim only ASCII ones."""
    return column if text_bytes(column).isascii() else pc.utf8_trim(column, _SPACES)


def without_markers(column: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Null wherever the text is one of the user's markers for no value."""
    if not markers:
        return column
    marked = pc.is_in(pc.ascii_trim_whitespace(column), pa.array(markers, column.type))
    return pc.if_else(marked, pa.scalar(None, column.type), column)
