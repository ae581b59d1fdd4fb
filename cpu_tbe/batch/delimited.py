"""CSV, TSV and their relatives. Every column is read as text."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cpu_tbe.arrays import Array, Ints
from cpu_tbe.batch import spelling
from cpu_tbe.batch import tokenizer as t
from cpu_tbe.batch.layout import Layout, find_layout
from cpu_tbe.batch.lines import Text, cut, next_records
from cpu_tbe.batch.rows import BadFile, Pieces, ReadOptions, Reject, Rows, Wanted
from cpu_tbe.batch.sources import OpenFile
from cpu_tbe.errors import shown

_SENTENCE = re.compile(rb"[A-Za-z\x80-\xff:#] |^\"?(?i:total)")
_NUMBER_OR_ID = re.compile(rb"\S*\d\S*")
_PROBLEMS = {
    t.OPEN_QUOTE: "a quote opens a value and does not close it; if quotes are ordinary characters, pass --no-quoting",
    t.QUOTED_ROWS: "a quoted value holds what look like whole rows; pass --quoting if it does, or else --no-quoting",
    t.SURPLUS: "the row has a value beyond the last named column",
    t.EMPTY: "every value is empty; say whether such a row is data with --empty-rows score or --empty-rows skip",
    t.LONE: "this looks like a title or a note; say whether it is data with --empty-rows score or --empty-rows skip",
}


@dataclass(frozen=True)
class DelimitedPiece:
    file: str
    text: Text
    layout: Layout
    wanted: Wanted
    options: ReadOptions
    title_lines: int = 0

    @property
    def share(self) -> float:
        return self.text.share

    def parse(self) -> Rows:
        rows, numeric = self.unchanged(), self.wanted.numeric
        columns = rows.columns
        if not self.text.content.isascii():
            columns |= {name: spelling.plain_spaces(own) for name, own in columns.items()}
        columns |= {name: spelling.without_markers(own, self.options.missing) for name, own in columns.items()}
        numbers = {name: own for name, own in columns.items() if name in numeric and not spelling.only_digits(own)}
        decimal = self.decimal_mark(numbers)
        columns |= {name: spelling.plain_numbers(own, decimal, numeric[name]) for name, own in numbers.items()}
        rows.columns = pa.table(rows.columns)
        return rows

    def decimal_mark(self, columns: dict[str, pa.Array]) -> str | None:
        """The one that was given, or that these numbers prove it to be."""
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

    def unchanged(self) -> Rows:
        """The rows with their text as it came, and the model's columns as {name: array}."""
        layout = self.layout
        used = sorted(set(layout.positions.values()))
        slots = np.full(max(layout.widths), t.UNNAMED)
        slots[: len(layout.names)], slots[used] = t.UNWANTED, np.arange(len(used))
        records = t.Records(self.text.content, layout.dialect, slots, layout.header)
        status, lines = records.table[:, t.STATUS], records.table[:, t.LINE] + self.text.first_line
        fits = np.isin(records.table[:, t.FIELDS], layout.widths)
        self._settle_empty_rows(records, fits)
        good = (status == t.DATA) & fits

        def reject(record: int, column: str | None, problem: str) -> Reject:
            text = records.raw(record).decode(errors="backslashreplace")
            return Reject(self.file, "line", int(lines[record]), column, problem, text)

        malformed = np.flatnonzero(~good & (status != t.BLANK)).tolist()
        rejects = [reject(record, None, self._problem(records, record)) for record in malformed]
        chosen = np.flatnonzero(good)
        columns = records.columns(chosen)
        if not self.text.content.isascii() and (spoiled := _not_utf8(columns, chosen)):
            for record, (slot, value) in spoiled.items():
                problem = f"{shown(value)} is not UTF-8; name the file's encoding, as in --encoding cp1252"
                rejects.append(reject(record, layout.names[used[slot]].strip(), problem))
            chosen = np.setdiff1d(chosen, list(spoiled))
            columns = records.columns(chosen)
        by_position = dict(zip(used, columns, strict=True))
        named = {name: by_position[position] for name, position in layout.positions.items()}
        return Rows(
            self.file,
            "line",
            lines[chosen],
            {name: named[name] for name in self.wanted.inputs if name in named},
            {name: named[name] for name in (*self.wanted.extra, *self.wanted.optional) if name in named},
            lambda row: records.raw(chosen[row]).decode(errors="backslashreplace"),
            rejects,
            self.title_lines + int((status == t.BLANK).sum()),
        )

    def _settle_empty_rows(self, records: t.Records, fits: Array) -> None:
        """Spreadsheets pad blank rows and titles with separators, so that they look like data that is all missing."""
        status, layout, asked = records.table[:, t.STATUS], self.layout, self.options.empty_rows
        inputs = {layout.positions.get(name) for name in self.wanted.inputs} - {None}
        for record in np.flatnonzero(status == t.LONE).tolist():
            value = records.raw(record).rstrip(bytes([layout.dialect.separator])).strip()
            is_note = _SENTENCE.search(value) if layout.header else not _NUMBER_OR_ID.fullmatch(value)
            if 0 in inputs or not is_note or not self.wanted.may_all_be_missing or not fits[record]:
                status[record] = t.DATA
        status[(status == t.EMPTY) & ~fits] = t.BLANK
        if asked:
            status[(status == t.EMPTY) | (status == t.LONE)] = t.DATA if asked == "score" else t.BLANK
        elif len(inputs) < len(layout.names) or not self.wanted.may_all_be_missing:
            status[status == t.EMPTY] = t.BLANK

    def _problem(self, records: t.Records, record: int) -> str:
        fields, status = records.table[record, [t.FIELDS, t.STATUS]].tolist()
        if status == t.OPEN_QUOTE or (fields in self.layout.widths and status in _PROBLEMS):
            return _PROBLEMS[status]
        found = shown(records.raw(record)[:100].decode(errors="replace"), 60)
        advice = "; --skip-lines passes over a title" * (not self.layout.header and fields == 1)
        return f"{found} has {fields} field{'s' * (fields != 1)}, not {max(self.layout.widths)}{advice}"


def _not_utf8(columns: list[pa.Array], records: Ints) -> dict[int, tuple[int, bytes]]:
    """{record: (slot, value)}. Such a value would hash or match as another id, silently."""
    spoiled: dict[int, tuple[int, bytes]] = {}
    for slot, column in enumerate(columns):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            for record, value in zip(records.tolist(), column.view(pa.binary()).to_pylist(), strict=True):
                if value.decode(errors="ignore").encode() != value:
                    spoiled.setdefault(record, (slot, value))
    return spoiled


def delimited_pieces(file: OpenFile, line: int, wanted: Wanted, options: ReadOptions) -> Pieces:
    name = file.source.name
    head = next_records(file, line, None)
    layout = find_layout(head, name, line, wanted, options)
    file.stream.skip(layout.data_start)
    line += t.count_lines(head[: layout.data_start])
    first = DelimitedPiece(name, Text(head[layout.data_start :], line, 0), layout, wanted, options)
    options = replace(options, decimal=first.decimal_mark(first.unchanged().columns))
    quoted_by = layout.dialect.separator if layout.dialect.quoting else None
    for number, text in enumerate(cut(file, line, quoted_by, wanted.rows_per_piece)):
        yield DelimitedPiece(name, text, layout, wanted, options, 0 if number else layout.title_lines)
