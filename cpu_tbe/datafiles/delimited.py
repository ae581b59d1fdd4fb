"""CSV, TSV and their relatives. Every column is read as text."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.datafiles import spelling
from cpu_tbe.datafiles import tokenizer as t
from cpu_tbe.datafiles.layout import HIVE_SEPARATOR, STAND_IN, TextLayout, find_layout
from cpu_tbe.datafiles.lines import TextChunk, cut, next_records
from cpu_tbe.datafiles.rows import BadFile, Chunks, ReadOptions, Reject, Rows, WantedColumns
from cpu_tbe.datafiles.sources import OpenFile, Peekable
from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array, Ints

_SENTENCE = re.compile(rb"[A-Za-z\x80-\xff:#] |^\"?(?i:total)")
_NUMBER_OR_ID = re.compile(rb"\S*\d\S*")
_ESCAPES = (
    "if a backslash escapes quotes, as in Spark's files, pass --backslash-escapes, or else --no-backslash-escapes"
)
_NAME_ENCODING = "name the file's encoding, as in --encoding cp1252"
_STATUS_MESSAGES = {
    t.OPEN_QUOTE: "a quote opens a value and does not close it; if quotes are ordinary characters, pass --no-quoting",
    t.QUOTED_ROWS: "a quoted value holds what look like whole rows; pass --quoting if it does, or else --no-quoting",
    t.EXTRA_VALUE: "the row has a value beyond the last named column",
    t.EMPTY: "every value is empty; say whether such a row is data with --empty-rows score or --empty-rows skip",
    t.FIRST_ONLY: "this looks like a title or a note; say if it is data with --empty-rows score or --empty-rows skip",
}


@dataclass(frozen=True)
class DelimitedChunk(TextChunk):
    layout: TextLayout
    title_lines: int = 0

    def parse(self) -> Rows:
        rows, numeric = self.raw_rows(), self.wanted.numeric
        columns = rows.columns
        if not self.content.isascii():
            columns |= {name: spelling.plain_spaces(columns[name]) for name in columns.keys() - self.wanted.textual}
        columns |= {name: spelling.without_markers(column, self.options.missing) for name, column in columns.items()}
        numbers = {name: text for name, text in columns.items() if name in numeric and not spelling.only_digits(text)}
        decimal = self.decimal_mark(numbers)
        columns |= {name: spelling.plain_numbers(column, decimal, numeric[name]) for name, column in numbers.items()}
        return rows

    def decimal_mark(self, columns: dict[str, pa.Array]) -> str | None:
        """The decimal mark that the user gave, or that these numbers prove."""
        if self.options.decimal:
            return self.options.decimal
        numeric = self.wanted.numeric
        numbers = [(columns[name], numeric[name]) for name in numeric if name in columns]
        marks, doubtful = spelling.decimal_marks(numbers, self.layout.dialect.separator == ord(","))
        if len(marks) == 1:
            return marks.pop()
        if doubtful:
            raise BadFile(
                f"{self.file}: {shown(doubtful)} could have a decimal point or a thousands separator; "
                "say which mark is the decimal one with --decimal . or --decimal ,"
            )
        return None

    def raw_rows(self) -> Rows:
        """The rows with their text as it came, and the model's columns as {name: array}."""
        layout = self.layout
        used = sorted(set(layout.positions.values()))
        slots = np.full(max(layout.widths), t.UNNAMED)
        slots[: len(layout.names)], slots[used] = t.UNWANTED, np.arange(len(used))
        records = t.Records(self.content, layout.dialect, slots, layout.header)
        status, lines = records.table[:, t.STATUS], records.table[:, t.LINE] + self.first_line
        fits = np.isin(records.table[:, t.FIELDS], layout.widths)
        self._classify_empty_rows(records, fits)
        good = (status == t.DATA) & fits

        def reject(record: int, column: str | None, problem: str) -> Reject:
            return Reject(self.file, "line", int(lines[record]), column, problem, self._raw(records, record))

        malformed = np.flatnonzero(~good & (status != t.BLANK)).tolist()
        rejects = [reject(record, None, self._problem(records, record)) for record in malformed]
        chosen = np.flatnonzero(good)
        columns = records.columns(chosen)
        invalid: dict[int, Reject] = {}
        for slot, row, problem in (*self._not_utf8(columns), *self._quoted_in_doubt(columns, records, chosen)):
            invalid.setdefault(chosen[row], reject(chosen[row], layout.names[used[slot]].strip(), problem))
        if invalid:
            rejects += invalid.values()
            chosen = np.setdiff1d(chosen, list(invalid))
            columns = records.columns(chosen)
        if separator := _long_separator(self.options):
            columns = [pc.replace_substring(column, STAND_IN, separator) for column in columns]
        by_position = dict(zip(used, columns, strict=True))
        named = {name: by_position[position] for name, position in layout.positions.items()}
        inputs, extra = self.wanted.split(named)
        skipped = self.title_lines + int((status == t.BLANK).sum())

        def text_of(row: int) -> str:
            return self._raw(records, chosen[row])

        return Rows(self.file, "line", lines[chosen], inputs, extra, text_of, rejects, skipped)

    def _raw(self, records: t.Records, record: int) -> str:
        text = records.raw(record).decode(errors="backslashreplace")
        return text.replace(STAND_IN, _long_separator(self.options) or STAND_IN)

    def _not_utf8(self, columns: list[pa.Array]) -> Iterator[tuple[int, int, str]]:
        """(slot, row, problem). Such a value would hash or match as another id, silently."""
        for slot, column in enumerate(() if self.content.isascii() else columns):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid:
                for row, value in enumerate(column.view(pa.binary()).to_pylist()):
                    if value.decode(errors="ignore").encode() != value:
                        yield slot, row, f"{shown(value)} is not UTF-8; {_NAME_ENCODING}"

    def _quoted_in_doubt(
        self, columns: list[pa.Array], records: t.Records, chosen: Ints
    ) -> Iterator[tuple[int, int, str]]:
        """(slot, row, problem) for values that Spark or Hive would have meant otherwise."""
        content, dialect = self.content, self.layout.dialect
        if not dialect.quoting or b'"' not in content:
            return
        for slot, column in enumerate(column.view(pa.binary()) for column in columns):
            if self.options.backslash_escapes is None and b"\\" in content:
                for row in pc.indices_nonzero(pc.match_substring(column, "\\")).to_pylist():
                    value, raw = column[row].as_py(), records.raw(chosen[row])
                    all_doubled = b"\\" not in value.replace(b"\\\\", b"") and b'"%s"' % value in raw
                    if all_doubled or (re.match(rb' *".*\\"', value) and value in raw):
                        yield slot, row, f"its quotes hold a backslash; {_ESCAPES}"
            if dialect.separator == HIVE_SEPARATOR and self.options.quoting is None and not self.layout.header:
                for row, value in enumerate(column.to_pylist()):
                    if value and b'"%s"' % value in records.raw(chosen[row]).split(b"\x01"):
                        yield slot, row, "it is in quotes; pass --no-quoting if Hive wrote it, or else --quoting"

    def _classify_empty_rows(self, records: t.Records, fits: Array) -> None:
        """Spreadsheets pad blank rows and titles with separators, so that they look like data that is all missing."""
        status, layout, asked = records.table[:, t.STATUS], self.layout, self.options.empty_rows
        inputs = {layout.positions.get(name) for name in self.wanted.inputs} - {None}
        may_all_be_missing = self.wanted.may_all_be_missing(layout.positions)
        if layout.widths == (1,) and may_all_be_missing:  # Spark and Polars write a lone null as an empty line
            status[records.table[:, t.START] == records.table[:, t.STOP]] = t.EMPTY
        for record in np.flatnonzero(status == t.FIRST_ONLY).tolist():
            value = records.raw(record).rstrip(bytes([layout.dialect.separator])).strip()
            is_note = _SENTENCE.search(value) if layout.header else not _NUMBER_OR_ID.fullmatch(value)
            if 0 in inputs or not is_note or not may_all_be_missing or not fits[record]:
                status[record] = t.DATA
        status[(status == t.EMPTY) & ~fits] = t.BLANK
        if asked:
            status[(status == t.EMPTY) | (status == t.FIRST_ONLY)] = t.DATA if asked == "score" else t.BLANK
        elif len(inputs) < len(layout.names) or not may_all_be_missing:
            status[status == t.EMPTY] = t.BLANK

    def _problem(self, records: t.Records, record: int) -> str:
        fields, status = records.table[record, [t.FIELDS, t.STATUS]].tolist()
        if self.options.backslash_escapes is None and self.layout.dialect.quoting and b'\\"' in records.raw(record):
            return f"its quotes do not pair up into {max(self.layout.widths)} fields; {_ESCAPES}"
        if status == t.OPEN_QUOTE or (fields in self.layout.widths and status in _STATUS_MESSAGES):
            return _STATUS_MESSAGES[status]
        found = shown(self._raw(records, record)[:100], 60)
        advice = "; --skip-lines passes over a title" * (not self.layout.header and fields == 1)
        return f"{found} has {fields} field{'s' * (fields != 1)}, not {max(self.layout.widths)}{advice}"


def _long_separator(options: ReadOptions) -> str | None:
    return options.separator if options.separator and len(options.separator.encode()) > 1 else None


def _shorten_separator(file: OpenFile, separator: str) -> None:
    """The tokenizer takes a separator of one byte."""
    original = copy.copy(file)

    def read(size: int) -> bytes:
        text = next_records(original, 1, None)
        if STAND_IN.encode() in text:
            raise BadFile(f"{file.source.name} holds the byte 0x1f, so its separator must be one ASCII character")
        return original.stream.read(len(text)).replace(separator.encode(), STAND_IN.encode())

    file.stream = Peekable(read)


def delimited_chunks(file: OpenFile, line: int, wanted: WantedColumns, options: ReadOptions) -> Chunks:
    name, splitting = file.source.name, options
    if separator := _long_separator(options):
        _shorten_separator(file, separator)
        splitting = replace(options, separator=STAND_IN)
    beginning = next_records(file, line, None)
    layout = find_layout(beginning, name, line, wanted, splitting)
    file.stream.skip(layout.data_start)
    line += t.count_lines(beginning[: layout.data_start])
    first = DelimitedChunk(name, wanted, options, 0, beginning[layout.data_start :], line, layout)
    options = replace(options, decimal=first.decimal_mark(first.raw_rows().columns))
    for number, chunk in enumerate(cut(file, replace(first, options=options), layout.dialect)):
        yield chunk if number else replace(chunk, title_lines=layout.title_lines)
