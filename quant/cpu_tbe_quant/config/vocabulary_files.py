"""Files that list a vocabulary or a table's keys.

Any line is a possible value, so a file of another shape would convert and then match nothing, or match the wrong rows.
The shapes that other tools write are therefore refused by name.
"""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from cpu_tbe.datafiles.text import is_unicode, read_text
from cpu_tbe.embedding.keys import SPACES
from cpu_tbe.errors import ConfigError, shown

_WANTED = "write only the values, one on each line, in the order of the table's rows"
_AS_JSON = "If these really are the values, give them as a list in a .json file"
_OTHER_FILES = {
    rb"PAR1[\x00-\x08\x0e-\x1f]": "Parquet. If NVTabular wrote it, each row before its first index needs a placeholder",
    rb"ARROW1\0": "an Arrow file",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed",
    rb"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the file",
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]{0,14})\.0+")  # as pandas writes integers beside a null
_NUMBER = r"[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_RESPELLED = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]+|-?[0-9]{1,3}(,[0-9]{3})+")
_HEADER = re.compile(r"(\w+[_ ])?id|(key|value|token|name|word|vocab)s?|vocabulary|(# |```).*", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"[<\[(_#].*|-[0-9]+|0|\W*|(unk(nown)?|oov|pad(ding)?|mask|null|none|nan|n/?a|missing|others?|rare)([_ ].*)?",
    re.IGNORECASE,
)


def is_placeholder(entry: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(entry))


def read_entries(path: Path, names: Collection[object]) -> list[Any]:
    """Row by row. `names` are what a header might call them."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # `read_text` reports the error
        start = file.read(32)
        if kind := next((kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start)), None):
            raise ConfigError(f"{path} is {kind}. For a vocabulary, {_WANTED}")
    text = read_text(path).rstrip(" \t\n")
    if "\0" in text or not text:
        raise ConfigError(f"{path} is {'not text' if text else 'empty'}; {_WANTED}")
    if path.suffix.lower() == ".json":
        return checked_entries(_json_entries(path, text), lambda row: f"row {row} of {path}")
    return checked_entries(_line_entries(path, text, names), lambda row: f"line {row + 1} of {path}")


def checked_entries(entries: list[Any], place: Callable[[int], str]) -> list[Any]:
    rows: dict[object, int] = {}
    spaces = SPACES.decode()
    for row, entry in enumerate(entries):
        if type(entry) is not type(entries[0]) or not (isinstance(entry, str) or _is_int64(entry)):
            raise ConfigError(
                f"{place(row)} is {shown(entry)}, but the values must be all texts or all integers that fit int64; "
                "put every one in quotes, with a placeholder such as <unknown> for a null"
            )
        if isinstance(entry, str) and not is_unicode(entry):
            raise ConfigError(f"{place(row)}, {shown(entry)}, is not UTF-8; save the file as UTF-8")
        if (first := rows.setdefault(entry.strip(spaces) if isinstance(entry, str) else entry, row)) != row:
            trimmed = "" if entry == entries[first] else ", as spaces around a value are trimmed"
            raise ConfigError(
                f"the vocabulary holds {shown(entry)} twice{trimmed}: at {place(first)}, and at {place(row)}. If each "
                "stands for a row, put a placeholder in place of one, so that the later values keep their rows"
            )
    return entries


def _is_int64(entry: object) -> bool:
    return type(entry) is int and -(2**63) <= entry < 2**63


def _line_entries(path: Path, text: str, names: Collection[object]) -> list[str] | list[int]:
    lines = [line.strip(" \t") for line in text.split("\n")]

    def refusal(row: int, problem: str, way_out: str = f"{_WANTED.capitalize()}. {_AS_JSON}") -> ConfigError:
        return ConfigError(f"line {row + 1} of {path}, {shown(lines[row])}, {problem}. {way_out}")

    if re.match(r"""\s*(\[\s*(["']|-?\d+,|\n)|\{\s*["'\d])""", text):
        raise refusal(0, "starts a list or a mapping", f"Name one JSON value .json, or {_WANTED}")
    if (row := _row_with_fields(lines)) is not None:
        raise refusal(row, "has more than one field, such as a count, a score or a row number")
    if path.suffix.lower() in (".csv", ".tsv"):
        for row, line in enumerate(lines):
            try:
                (lines[row],) = next(csv.reader([line], strict=True)) or [""]
            except (csv.Error, ValueError):
                raise refusal(row, "is not one field") from None
        if all(";" in line for line in lines):
            raise refusal(0, "is not one field")
    if "" in lines:
        way_out = "If it stands for a row, as Keras's mask does, write a placeholder such as <blank>; if not, remove it"
        raise ConfigError(f"line {lines.index('') + 1} of {path} is blank. {way_out}")
    if all(re.fullmatch(r"""b?(["']).*\1""", line) for line in lines):
        raise refusal(0, "is in quotes, as every line is")
    numbers = [found[1] if (found := _WHOLE_FLOAT.fullmatch(line)) else line for line in lines]
    is_integer = [bool(_INTEGER.fullmatch(number)) and _is_int64(int(number)) for number in numbers]
    respelled = [row for row, line in enumerate(lines) if _RESPELLED.fullmatch(line)]
    if respelled and len(respelled) + sum(is_integer[1:]) >= len(lines) - 1:
        raise refusal(respelled[0], "is an id as a spreadsheet shows it", f"Export the ids in plain digits. {_AS_JSON}")
    if _is_header(lines[0], is_integer[1:], [*names, path.stem]):
        raise refusal(0, "looks like a header", f"The first line is row 0, so remove a header. {_AS_JSON}")
    if all(is_integer):
        return [int(number) for number in numbers]
    return numbers if all(is_integer[1:]) else lines


def _is_header(first: str, integers_follow: list[bool], names: Collection[object]) -> bool:
    if _HEADER.fullmatch(first) or first.lower() in (str(name).lower() for name in names if name):
        return True
    if len(integers_follow) < 2:
        return False
    if first == "0":  # as pandas calls a column that has no name
        return not any(integers_follow)
    return all(integers_follow) and not is_placeholder(first) and not re.fullmatch(_NUMBER, first)


def _row_with_fields(lines: list[str]) -> int | None:
    """The first with a tab; or one of a file whose lines, after any header, each have a number beside their value."""
    if (row := next((row for row, line in enumerate(lines) if "\t" in line), None)) is not None:
        return row
    for gap in ",;| ":
        for pattern in map(re.compile, (f"(.+)[{gap}] *(?:{_NUMBER})?", f"{_NUMBER}[{gap}](.+)")):
            first = 0 if pattern.fullmatch(lines[0]) else 1
            values = {found[1] for found in itertools.takewhile(bool, map(pattern.fullmatch, lines[first:])) if found}
            # In "Store 1" and "Store 2" the number is part of the value, as the rest alone would repeat.
            if len(values) == len(lines) - first > 1:
                return first
    return None


def _json_entries(path: Path, text: str) -> list[Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}; it must be one list, or one object") from None
    if isinstance(content, list) and content and not isinstance(content[0], dict | list):
        return content
    if not isinstance(content, dict) or not content or any(isinstance(row, dict | list) for row in content.values()):
        tokenizer = isinstance(content, dict) and "added_tokens" in content
        raise ConfigError(
            f"{path} must be a list of values, or an object that maps each value to its row"
            + (". It is a Hugging Face tokenizer, whose get_vocab() is such an object" if tokenizer else "")
        )
    if all(isinstance(value, str) and str(row) in content for row, value in enumerate(content.values())) and any(
        value not in content for value in content.values()
    ):
        return [content[str(row)] for row in range(len(content))]  # from row to value, as pandas writes a column
    if odd := [value for value, row in content.items() if type(row) is not int]:
        raise ConfigError(f"{path} maps {shown(odd[0])} to {shown(content[odd[0]])}, which is not a row number")
    by_row = {row: value for value, row in content.items()}
    if absent := [row for row in range(len(content)) if row not in by_row]:
        raise ConfigError(
            f"{path} must map each value to a row of its own, from 0 with no gaps, but none has row {absent[0]}. If "
            f'training kept that row for padding or unknown values, add "<row {absent[0]}>": {absent[0]}. If the '
            "numbers are the values, or their counts, give a list of the values in the order of the table's rows"
        )
    return [by_row[row] for row in range(len(content))]
