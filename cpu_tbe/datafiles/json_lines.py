"""JSON Lines: one object on each line. Values keep their JSON types, as they do in a request."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.datafiles.lines import TextChunk, cut, next_records
from cpu_tbe.datafiles.rows import BadFile, Chunks, ReadOptions, Reject, Rows, WantedColumns, normalized
from cpu_tbe.datafiles.sources import OpenFile
from cpu_tbe.errors import shown

# An extra column holds each value's JSON text, so that 1.10 and 10000169349117863715 stay as they are.
RAW_JSON = pa.json_()
MAX_DEPTH = 64
_decode = msgspec.json.Decoder(dict[str, Any]).decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]|\\.)*+")|-?Infinity|NaN')


def _decode_line(line: bytes) -> tuple[dict[str, Any], bytes]:
    """The object, and its line as strict JSON."""
    try:
        return _decode(line), line
    except msgspec.DecodeError:
        # Python writes NaN bare. It is kept as text, but read as a float: as text it would hash to an id.
        line = line.removeprefix(codecs.BOM_UTF8)
        strict = _STRING_OR_NAN.sub(lambda found: found[1] or b'"%s"' % found[0], line)
        value = _decode(strict)
        return value if strict == line else json.loads(line.decode()), strict


def _storable(value: Any, depth: int = 0) -> Any:
    """Integers beyond 64 bits as text, and deep nests cut short, so that each makes only one row bad."""
    if isinstance(value, list):
        return [_storable(item, depth + 1) for item in value] if depth < 2 else []
    if isinstance(value, dict):
        return {}
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


@dataclass(frozen=True)
class JsonChunk(TextChunk):
    present: frozenset[str] = frozenset()  # the wanted columns that the start of the file has

    def objects(self) -> tuple[list[int], list[bytes], list[dict[str, Any]], list[Reject]]:
        """The line numbers, texts and objects of the good lines, and a reject for each bad one."""
        numbers, texts, objects, rejects = [], [], [], []
        for number, line in enumerate(self.content.splitlines(), self.first_line):
            if not line.strip():
                continue
            try:
                value, line = _decode_line(line)
                if not line.isascii():
                    line.decode()
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                advice = "; name the file's encoding with --encoding" * isinstance(error, UnicodeError)
                text = line.decode(errors="backslashreplace")
                rejects.append(self._reject(number, f"{shown(text, 60)} is not a JSON object: {error}{advice}", text))
            else:
                numbers.append(number)
                texts.append(line)
                objects.append(value)
        return numbers, texts, objects, rejects

    def _reject(self, line: int, problem: str, text: str) -> Reject:
        return Reject(self.file, "line", line, None, problem, text)

    def parse(self) -> Rows:
        wanted, content = self.wanted, self.content
        numbers, texts, objects, rejects = self.objects()
        blank = len(content.splitlines()) - len(numbers) - len(rejects)
        renames = _renames(objects, wanted)
        if clashes := _rename(objects, renames):
            for row, name in clashes.items():
                rejects.append(self._reject(numbers[row], f"two keys both stand for {name!r}", texts[row].decode()))
            good = [row not in clashes for row in range(len(numbers))]
            numbers, texts = list(itertools.compress(numbers, good)), list(itertools.compress(texts, good))
            objects = list(itertools.compress(objects, good))
        columns = {}
        for name in (name for name in wanted.inputs if name in self.present or name not in wanted.partition):
            # An optional feature that is left out is an empty bag, which null is not.
            absent: Any = None if name in wanted.required or name in wanted.config.dense_columns else []
            columns[name] = [record.get(name, absent) for record in objects]
        if b"0" * 19 in content.translate(_DIGITS_AS_ZEROS) or any(map(_may_be_deep, texts)):
            columns = {name: list(map(_storable, values)) for name, values in columns.items()}
        if self.options.missing:
            columns = {name: _without_markers(values, self.options) for name, values in columns.items()}
        extra = self._extra(texts, renames)
        lines = np.array(numbers, np.int64)
        return Rows(self.file, "line", lines, columns, extra, lambda row: texts[row].decode(), rejects, blank)

    def _extra(self, texts: list[bytes], renames: dict[str, list[str]]) -> dict[str, pa.Array]:
        names = [name for name in (*self.wanted.extra, *self.wanted.optional) if name in self.present]
        objects = list(map(_decode_raw, texts)) if names else []
        _rename(objects, renames)
        values = {name: [bytes(record.get(name, b"null")) for record in objects] for name in names}
        return {name: pa.array(texts, pa.string()).cast(RAW_JSON) for name, texts in values.items()}


def _without_markers(values: list[Any], options: ReadOptions) -> list[Any]:
    numbers = options.missing_numbers
    has_nan = any(number != number for number in numbers)

    def is_marker(value: Any) -> bool:
        if isinstance(value, str):
            return value.strip() in options.missing
        return type(value) in (int, float) and (value in numbers or (has_nan and value != value))

    return [None if is_marker(value) else value for value in values]


def _may_be_deep(line: bytes) -> bool:
    return len(line) > 2 * MAX_DEPTH and line.count(b"[") + line.count(b"{") > MAX_DEPTH


def _renames(objects: Iterable[dict[str, Any]], wanted: WantedColumns) -> dict[str, list[str]]:
    """The wanted columns that each key stands for under another spelling."""
    alike: dict[str, list[str]] = {}
    for name in wanted.names:
        alike.setdefault(normalized(name), []).append(name)
    renames = {}
    for key in set[str]().union(*objects):
        others = (name for name in alike.get(normalized(key), ()) if name != key)
        if names := [name for name in others if not (name in wanted.inputs and key in wanted.inputs)]:
            renames[key] = names
    return renames


def _rename(objects: list[dict[str, Any]], renames: dict[str, list[str]]) -> dict[int, str]:
    """Add the wanted names to the objects. Returns the rows in which two keys claim one name."""
    clashes = {}
    for row, record in enumerate(objects if renames else ()):
        claims = [(name, value) for key, value in record.items() for name in renames.get(key, ()) if name not in record]
        for name, value in claims:
            if name in record:
                clashes[row] = name
            record[name] = value
    return clashes


def json_chunks(file: OpenFile, line: int, wanted: WantedColumns, options: ReadOptions) -> Chunks:
    name = file.source.name
    beginning = JsonChunk(name, wanted, options, 0, next_records(file, line, None), line)
    _, _, objects, rejects = beginning.objects()
    if not objects:
        raise BadFile(f"{rejects[0].error()}; JSON Lines has one whole object on each line")
    keys = list(dict.fromkeys(itertools.chain(*objects, options.columns or ())))
    spellings = {normalized(key): key for key in keys if key not in wanted.names}
    keys = [*(key for key in keys if key in wanted.names), *spellings.values()]
    advice = "A key that the first 2 MiB never have must be declared with --columns."
    present = frozenset(wanted.locate(keys, name, advice))
    yield from cut(file, replace(beginning, present=present), None)
