"""Respelling text the way the transforms read it: decimal commas, grouped digits, and markers for no value.

Nothing here reads a value. What is not clearly a local spelling is left alone, for the transforms to refuse.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SPACES = " \t\r\n\u00a0\u202f\u2009\ufeff"
_GROUPING = " \u00a0\u202f\u2009'\u2019"
_MINUS_SIGN = "\u2212"
_EXPONENT = r"([eE][-+]?\d+)?"
# With exactly three digits after it, a mark could be either kind.
_EITHER = r"^[-+]?[1-9]\d{0,2}[MARK]\d{3}$"
_FRACTION = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([OTHER{_GROUPING}]\d{{3}})+)[MARK]\d+{_EXPONENT}$"
_MILLIONS = r"^[-+]?[1-9]\d{0,2}([OTHER]\d{3}){2,}$"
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


def only_digits(column: pa.Array) -> bool:
    return not text_bytes(column).translate(None, b"0123456789-")


def _matching(values: pa.Array, pattern: str) -> pa.Array:
    return values.filter(pc.match_substring_regex(values, pattern))


def decimal_marks(columns: Iterable[tuple[pa.Array, str | None]], by_commas: bool) -> tuple[set[str], str | None]:
    """The marks that some value can only be using as its decimal one, and a value like 1.234 that is in doubt.

    Where commas separate the fields, a point is doubted only among whole numbers, as in 17, 260, 4.301.
    """
    marks, doubtful = set(), None
    for column, separator in columns:
        if not any(mark in text_bytes(column) for mark in b".,"):
            continue
        values = pc.utf8_trim(pc.split_pattern(column, separator).flatten() if separator else column, SPACES)
        for mark, other in (".,", ",."):
            either = _matching(values, _pattern(_EITHER, mark))
            if len(_matching(values, _pattern(_FRACTION, mark, other))) > len(either):
                marks.add(mark)
            if len(_matching(values, _pattern(_MILLIONS, mark, other))):
                marks.add(mark)
            if mark == "." and len(either) and not separator:
                if by_commas and len(_matching(values, r"^[-+]?\d{4,}$")):  # which would have been grouped too
                    marks.add(mark)
                elif not by_commas or len(_matching(values, r"^[-+]?\d+$")):
                    doubtful = either[0].as_py()
    return marks, doubtful


def plain_numbers(column: pa.Array, decimal: str | None, separator: str | None) -> pa.Array:
    """A column of numbers with a decimal point and no grouping. Without `decimal`, commas stay."""
    plain = b"0123456789-+eE" + (b"" if decimal == "," else b".") + (separator or "").encode()
    if not text_bytes(column).translate(None, plain):
        return column
    if separator:
        return pc.replace_substring(column, ",", ".") if decimal == "," and separator not in ",." else column
    column = pc.replace_substring(pc.utf8_trim(column, SPACES), _MINUS_SIGN, "-")
    grouping = _GROUPING + {".": ",", ",": ".", None: ""}[decimal]
    grouped = pc.match_substring_regex(column, _pattern(_GROUPED, decimal or ".", grouping))
    if pc.any(grouped).as_py():
        column = pc.if_else(grouped, pc.replace_substring_regex(column, f"[{grouping}]", ""), column)
    if decimal == ",":
        column = pc.replace_substring_regex(column, rf"^([-+]?\d*),(\d+{_EXPONENT})$", r"\1.\2")
    return column


def plain_spaces(column: pa.Array) -> pa.Array:
    """Without the no-break spaces that pasting leaves around a value; the transforms trim only ASCII ones."""
    return column if text_bytes(column).isascii() else pc.utf8_trim(column, SPACES)


def without_markers(column: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Null wherever the text is one of the user's markers for no value."""
    if not markers:
        return column
    marked = pc.is_in(pc.ascii_trim_whitespace(column), pa.array(markers, column.type))
    return pc.if_else(marked, pa.scalar(None, column.type), column)
